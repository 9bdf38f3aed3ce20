//! The payloads of the messages that carry a structure, as bytes.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{
    Durability, Epoch, Geometry, LINEAGE_MAX, Lineage, MEMBERS_MAX, Members, Origin, Promise, Rank,
    Record, RelayName, ReplicaId, RunId, Seq, SnapshotId, SnapshotQuery, SnapshotState, Snapshots,
    Terms, VolumeId,
};

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Candidate {
    pub name: RelayName,
    pub run: RunId,
    pub size_bytes: U64,
}

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct SentOrigin {
    epoch: U64,
    run: U32,
    rank: [U64; 2],
}

fn encode_rank(rank: Rank) -> [U64; 2] {
    [rank.epoch.0.into(), rank.seq.0.into()]
}

fn decode_rank([epoch, seq]: [U64; 2]) -> Rank {
    Rank { epoch: Epoch(epoch.get()), seq: Seq(seq.get()) }
}

/// What a replica stores with a rank.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct SentTerms {
    member_count: u8,
    origin_count: u8,
    is_always_durable: u8,
    members: [ReplicaId; MEMBERS_MAX],
    origins: [SentOrigin; LINEAGE_MAX],
    absences: [u8; MEMBERS_MAX],
    reconciled: [U64; 2],
}

impl SentTerms {
    pub(super) fn encode(members: &Members, durability: Durability, lineage: &Lineage) -> Self {
        let origin = |&Origin { epoch, run, rank }: &Origin| SentOrigin {
            epoch: epoch.0.into(),
            run: run.into(),
            rank: encode_rank(rank),
        };
        Self {
            member_count: members.len() as u8,
            origin_count: lineage.origins.len() as u8,
            is_always_durable: (durability == Durability::Always).into(),
            members: std::array::from_fn(|index| members.get(index).copied().unwrap_or_default()),
            origins: std::array::from_fn(|index| {
                lineage.origins.get(index).map(origin).unwrap_or_default()
            }),
            absences: lineage.absences_of(members),
            reconciled: encode_rank(lineage.reconciled),
        }
    }

    pub(super) fn decode(&self, is_source: bool) -> Option<Terms> {
        let origins = self.origins.get(..self.origin_count.into())?.iter().map(|origin| Origin {
            epoch: Epoch(origin.epoch.get()),
            run: origin.run.get(),
            rank: decode_rank(origin.rank),
        });
        let members = self.members.get(..self.member_count.into())?.iter().copied().collect();
        Some(Terms {
            lineage: Lineage::new(
                origins.collect(),
                decode_rank(self.reconciled),
                &members,
                self.absences,
            )?,
            members,
            durability: *[Durability::Flush, Durability::Always]
                .get(usize::from(self.is_always_durable))?,
            is_source,
        })
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct SentRecord {
    volume: VolumeId,
    replica: ReplicaId,
    holder: Candidate,
    promise_epoch: U64,
    rank: [U64; 2],
    mixed: U64,
    /// One more than the position, or 0.
    committed: U64,
    shifts: [u8; 3],
    terms: SentTerms,
}

impl SentRecord {
    pub(super) fn encode(record: &Record) -> Self {
        let Geometry { size_bytes, block_shift, chunk_shift, fanout_shift } = record.geometry;
        let Promise { epoch, name, run } = record.promise;
        Self {
            volume: record.volume,
            replica: record.replica,
            holder: Candidate { name, run, size_bytes: size_bytes.into() },
            promise_epoch: epoch.0.into(),
            rank: encode_rank(record.rank),
            mixed: record.mixed.unwrap_or_default().0.into(),
            committed: record.committed.map_or(0, |seq| seq.0.wrapping_add(1)).into(),
            shifts: [block_shift, chunk_shift, fanout_shift],
            terms: SentTerms::encode(&record.members, record.durability, &record.lineage),
        }
    }

    pub(super) fn decode(&self) -> Option<Record> {
        let (Candidate { name, run, size_bytes }, [block_shift, chunk_shift, fanout_shift]) =
            (&self.holder, self.shifts);
        let geometry =
            Geometry { size_bytes: size_bytes.get(), block_shift, chunk_shift, fanout_shift };
        let Terms { members, durability, lineage, .. } = self.terms.decode(false)?;
        geometry.is_valid().then(|| Record {
            volume: self.volume,
            replica: self.replica,
            geometry,
            promise: Promise { epoch: Epoch(self.promise_epoch.get()), name: *name, run: *run },
            rank: decode_rank(self.rank),
            members,
            durability,
            lineage,
            committed: self.committed.get().checked_sub(1).map(Seq),
            mixed: (self.mixed != 0).then_some(Epoch(self.mixed.get())),
        })
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct SentQuery {
    kind: u8,
    /// 0 stands for none.
    ids: [U32; 2],
}

impl SentQuery {
    pub(super) fn encode(query: SnapshotQuery) -> Self {
        let kind = match query {
            SnapshotQuery::Data(_) => 0,
            SnapshotQuery::Salvage(_) => 1,
            SnapshotQuery::Map(_) => 2,
            SnapshotQuery::Changes { .. } => 3,
            SnapshotQuery::Usage => 4,
        };
        let mut ids = query.subjects();
        Self { kind, ids: [(); 2].map(|()| ids.next().unwrap_or_default().0.into()) }
    }

    pub(super) fn decode(&self) -> Option<SnapshotQuery> {
        let ids = self.ids.map(|id| (id != 0).then(|| SnapshotId(id.get())));
        Some(match (self.kind, ids) {
            (0, [Some(id), None]) => SnapshotQuery::Data(id),
            (1, [Some(id), None]) => SnapshotQuery::Salvage(id),
            (2, [Some(id), None]) => SnapshotQuery::Map(id),
            (3, [Some(older), newer]) => SnapshotQuery::Changes { older, newer },
            (4, [None, None]) => SnapshotQuery::Usage,
            _ => return None,
        })
    }
}

/// Appends nothing for a replica whose table is blank.
pub(super) fn encode_snapshots(state: &SnapshotState, bytes: &mut Vec<u8>) {
    if !state.table.is_blank() || state.has_unfinished || state.is_lost {
        state.table.encode(bytes);
        bytes.extend([state.has_unfinished, state.is_lost].map(u8::from));
    }
}

pub(super) fn decode_snapshots(bytes: &[u8]) -> Option<SnapshotState> {
    if bytes.is_empty() {
        return Some(SnapshotState::default());
    }
    let (table, &[unfinished @ 0..=1, lost @ 0..=1]) = Snapshots::decode(bytes)? else {
        return None;
    };
    Some(SnapshotState { table: table.into(), has_unfinished: unfinished == 1, is_lost: lost == 1 })
}
