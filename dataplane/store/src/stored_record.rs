//! A replica's [`Record`] as the bytes of its superblock.

use tercet_protocol::{
    Durability, Epoch, Geometry, Lineage, Origin, Promise, Rank, Record, RelayName, ReplicaId,
    RunId, Seq, VolumeId,
};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Log2 of the block's size in every real volume.
const BLOCK_SHIFT: u8 = 12;

/// The part that format 1 has too.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct StoredRecord {
    volume: [u8; 16],
    replica: [u8; 16],
    size_bytes: U64,
    promise_epoch: U64,
    promise_name: [u8; 16],
    promise_run: [u8; 16],
    rank: StoredRank,
    mixed: U64,
    members: [[u8; 16]; 7],
    member_count: u8,
    durability: u8,
    chunk_shift: u8,
    fanout_shift: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct StoredAdditions {
    /// How many times a block is halved from 4 KiB.
    block_halvings: u8,
    /// One more than the position, or 0.
    committed: U64,
    origin_count: u8,
    origins: [StoredOrigin; 6],
    absences: [u8; 7],
    reconciled: StoredRank,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct StoredOrigin {
    epoch: U64,
    run: U32,
    rank: StoredRank,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct StoredRank {
    epoch: U64,
    seq: U64,
}

impl StoredRank {
    fn encode(Rank { epoch, seq }: Rank) -> Self {
        Self { epoch: epoch.0.into(), seq: seq.0.into() }
    }

    fn decode(&self) -> Rank {
        Rank { epoch: Epoch(self.epoch.get()), seq: Seq(self.seq.get()) }
    }
}

impl StoredAdditions {
    pub(crate) fn encode(record: &Record) -> Self {
        let mut stored = Self {
            block_halvings: BLOCK_SHIFT - record.geometry.block_shift,
            committed: record.committed.map_or(0, |seq| seq.0.wrapping_add(1)).into(),
            origin_count: record.lineage.origins.len() as u8,
            absences: record.lineage.absences_of(&record.members),
            reconciled: StoredRank::encode(record.lineage.reconciled),
            ..Self::new_zeroed()
        };
        for (place, &Origin { epoch, run, rank }) in
            stored.origins.iter_mut().zip(&record.lineage.origins)
        {
            *place = StoredOrigin {
                epoch: epoch.0.into(),
                run: run.into(),
                rank: StoredRank::encode(rank),
            };
        }
        stored
    }
}

impl StoredRecord {
    pub(crate) fn encode(record: &Record) -> Self {
        Self {
            volume: record.volume.0,
            replica: record.replica.0,
            size_bytes: record.geometry.size_bytes.into(),
            promise_epoch: record.promise.epoch.0.into(),
            promise_name: record.promise.name.0,
            promise_run: record.promise.run.0,
            rank: StoredRank::encode(record.rank),
            mixed: record.mixed.unwrap_or_default().0.into(),
            members: std::array::from_fn(|index| {
                record.members.get(index).map_or([0; 16], |id| id.0)
            }),
            member_count: record.members.len() as u8,
            durability: u8::from(record.durability == Durability::Always),
            chunk_shift: record.geometry.chunk_shift,
            fanout_shift: record.geometry.fanout_shift,
        }
    }

    /// `None` if a field holds a value that [`encode`](Self::encode) never writes.
    pub(crate) fn decode(&self, additions: &StoredAdditions) -> Option<Record> {
        let geometry = Geometry {
            size_bytes: self.size_bytes.get(),
            block_shift: BLOCK_SHIFT.checked_sub(additions.block_halvings)?,
            chunk_shift: self.chunk_shift,
            fanout_shift: self.fanout_shift,
        };
        let origins = additions.origins.get(..additions.origin_count.into())?.iter();
        let origin = |stored: &StoredOrigin| Origin {
            epoch: Epoch(stored.epoch.get()),
            run: stored.run.get(),
            rank: stored.rank.decode(),
        };
        let members = self.members.get(..self.member_count.into())?;
        let members = members.iter().copied().map(ReplicaId).collect();
        Some(Record {
            volume: VolumeId(self.volume),
            replica: ReplicaId(self.replica),
            geometry: geometry.is_valid().then_some(geometry)?,
            promise: Promise {
                epoch: Epoch(self.promise_epoch.get()),
                name: RelayName(self.promise_name),
                run: RunId(self.promise_run),
            },
            rank: self.rank.decode(),
            lineage: Lineage::new(
                origins.map(origin).collect(),
                additions.reconciled.decode(),
                &members,
                additions.absences,
            )?,
            members,
            durability: *[Durability::Flush, Durability::Always]
                .get(usize::from(self.durability))?,
            committed: additions.committed.get().checked_sub(1).map(Seq),
            mixed: (self.mixed != 0).then_some(Epoch(self.mixed.get())),
        })
    }
}
