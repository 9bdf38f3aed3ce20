//! What a replica remembers about its volume, and the bytes that say so on disk and on the wire.

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Epoch, Geometry, MEMBERS_MAX, Rank, RelayName, ReplicaId, RunId, Seq, VolumeId};

pub type Members = ArrayVec<ReplicaId, MEMBERS_MAX>;

/// When a write must survive power loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// Once a flush covers it, or if it was sent with FUA.
    #[default]
    Flush,
    /// Once it is answered.
    Always,
}

/// The relay that a replica obeys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Promise {
    pub epoch: Epoch,
    pub name: RelayName,
    pub run: RunId,
}

/// The durable state of one replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub volume: VolumeId,
    pub replica: ReplicaId,
    pub geometry: Geometry,
    pub promise: Promise,
    /// Every sector holds the value it had at this point, or a later one.
    pub rank: Rank,
    /// The list and the mode at that point. A stranger's list is empty.
    pub members: Members,
    pub durability: Durability,
    /// The epoch of a repair that changed the image and has not ended. Such an image still
    /// witnesses its rank, but is not the volume as it was at any one moment.
    pub mixed: Option<Epoch>,
}

impl Record {
    /// The record of a replica that holds only zeros and has promised nothing.
    pub fn new(volume: VolumeId, replica: ReplicaId, geometry: Geometry, members: Members) -> Self {
        Self {
            volume,
            replica,
            geometry,
            promise: Promise::default(),
            rank: Rank::default(),
            members,
            durability: Durability::default(),
            mixed: None,
        }
    }
}

/// A [`Record`] as bytes. It is part of both the metadata format and the wire protocol.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct StoredRecord {
    volume: VolumeId,
    replica: ReplicaId,
    size_bytes: U64,
    promise_epoch: U64,
    promise_name: RelayName,
    promise_run: RunId,
    rank: [U64; 2],
    mixed: U64,
    members: [ReplicaId; MEMBERS_MAX],
    member_count: u8,
    durability: u8,
    chunk_shift: u8,
    fanout_shift: u8,
}

impl StoredRecord {
    pub fn encode(record: &Record) -> Self {
        let mut members = [ReplicaId::default(); MEMBERS_MAX];
        members[..record.members.len()].copy_from_slice(&record.members);
        Self {
            volume: record.volume,
            replica: record.replica,
            size_bytes: record.geometry.size_bytes.into(),
            promise_epoch: record.promise.epoch.0.into(),
            promise_name: record.promise.name,
            promise_run: record.promise.run,
            rank: [record.rank.epoch.0.into(), record.rank.seq.0.into()],
            mixed: record.mixed.unwrap_or_default().0.into(),
            members,
            member_count: record.members.len() as u8,
            durability: u8::from(record.durability == Durability::Always),
            chunk_shift: record.geometry.chunk_shift,
            fanout_shift: record.geometry.fanout_shift,
        }
    }

    /// `None` if a field holds a value that [`encode`](Self::encode) never writes.
    pub fn decode(&self) -> Option<Record> {
        let Self { chunk_shift, fanout_shift, .. } = *self;
        let geometry = Geometry { size_bytes: self.size_bytes.get(), chunk_shift, fanout_shift };
        Some(Record {
            volume: self.volume,
            replica: self.replica,
            geometry: geometry.is_valid().then_some(geometry)?,
            promise: Promise {
                epoch: Epoch(self.promise_epoch.get()),
                name: self.promise_name,
                run: self.promise_run,
            },
            rank: Rank { epoch: Epoch(self.rank[0].get()), seq: Seq(self.rank[1].get()) },
            members: self.members.get(..self.member_count.into())?.iter().copied().collect(),
            durability: *[Durability::Flush, Durability::Always]
                .get(usize::from(self.durability))?,
            mixed: (self.mixed != 0).then_some(Epoch(self.mixed.get())),
        })
    }
}
