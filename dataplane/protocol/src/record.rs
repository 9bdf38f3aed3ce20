//! What a replica remembers about its volume, and the bytes that say so on disk and on the wire.

use arrayvec::ArrayVec;
use serde::Deserialize;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Epoch, MEMBERS_MAX, Rank, RelayName, ReplicaId, RunId, Seq, VolumeId};

pub type Members = ArrayVec<ReplicaId, MEMBERS_MAX>;

/// When a write must survive power loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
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
    pub size_bytes: u64,
    pub promise: Promise,
    /// Every sector holds the value it had at this point, or a later one.
    pub rank: Rank,
    /// The last write before the rank's epoch began.
    pub base: Rank,
    pub members: Members,
    pub durability: Durability,
}

impl Record {
    /// The record of a replica that holds only zeros and has promised nothing.
    pub fn new(volume: VolumeId, replica: ReplicaId, size_bytes: u64, members: Members) -> Self {
        Self {
            volume,
            replica,
            size_bytes,
            promise: Promise::default(),
            rank: Rank::default(),
            base: Rank::default(),
            members,
            durability: Durability::default(),
        }
    }

    /// Names the content at `seq` of the rank's epoch. Epochs without writes do not change it, so
    /// a start that reached only some replicas does not make them look different.
    pub fn last_write(&self, seq: Seq) -> Rank {
        if seq == Seq(0) { self.base } else { Rank { epoch: self.rank.epoch, seq } }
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
    base: [U64; 2],
    members: [ReplicaId; MEMBERS_MAX],
    member_count: u8,
    durability: u8,
}

impl StoredRecord {
    pub fn encode(record: &Record) -> Self {
        let rank = |rank: Rank| [rank.epoch.0.into(), rank.seq.0.into()];
        let mut members = [ReplicaId::default(); MEMBERS_MAX];
        members[..record.members.len()].copy_from_slice(&record.members);
        Self {
            volume: record.volume,
            replica: record.replica,
            size_bytes: record.size_bytes.into(),
            promise_epoch: record.promise.epoch.0.into(),
            promise_name: record.promise.name,
            promise_run: record.promise.run,
            rank: rank(record.rank),
            base: rank(record.base),
            members,
            member_count: record.members.len() as u8,
            durability: u8::from(record.durability == Durability::Always),
        }
    }

    /// `None` if a field holds a value that [`encode`](Self::encode) never writes.
    pub fn decode(&self) -> Option<Record> {
        let rank = |[epoch, seq]: [U64; 2]| Rank { epoch: Epoch(epoch.get()), seq: Seq(seq.get()) };
        let members = self.members.get(..self.member_count.into()).filter(|ids| !ids.is_empty())?;
        Some(Record {
            volume: self.volume,
            replica: self.replica,
            size_bytes: self.size_bytes.get(),
            promise: Promise {
                epoch: Epoch(self.promise_epoch.get()),
                name: self.promise_name,
                run: self.promise_run,
            },
            rank: rank(self.rank),
            base: rank(self.base),
            members: members.iter().copied().collect(),
            durability: *[Durability::Flush, Durability::Always]
                .get(usize::from(self.durability))?,
        })
    }
}
