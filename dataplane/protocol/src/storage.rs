//! What a [`Replica`](crate::Replica) needs from the store beneath it.

use std::sync::Arc;

use crate::{
    Blocks, ChunkHash, Differences, Durability, Lineage, Members, Promise, Rank, Record,
    ReplicaCondition, ReplicaId, Seq, SnapshotQuery, Snapshots, Step,
};

/// One item of the stream.
#[derive(Debug)]
pub enum Operation<P> {
    Write {
        seq: Seq,
        offset: u64,
        payload: P,
        /// Of the payload, as the relay took it.
        checksum: u32,
    },
    Zero {
        seq: Seq,
        offset: u64,
        length: u32,
        punch: bool,
    },
    Read {
        id: u64,
        offset: u64,
        length: u32,
    },
    /// Answered as a read is; see [`Request::Map`](crate::Request::Map).
    Map {
        id: u64,
        offset: u64,
        length: u32,
    },
    /// A current replica stores the list before it applies anything later.
    Members {
        seq: Seq,
        members: Box<Members>,
    },
    /// The table from here on. A current replica makes all before it durable, and then the table.
    Snapshots {
        seq: Seq,
        table: Arc<Snapshots>,
    },
    /// Answered as a read is.
    Query {
        id: u64,
        query: SnapshotQuery,
        offset: u64,
        length: u32,
    },
    /// A question about the image. In a repair, it is the source's half of a step.
    Describe(Step),
    /// The target's half.
    Match {
        step: Step,
        stamp: u64,
        description: Option<P>,
    },
    /// Replaces bad blocks with those of the payload, which is the whole chunk, or with zeros.
    Mend {
        chunk: u64,
        blocks: Blocks,
        /// Those of them that may bring a write which the image never had, so that no snapshot may get it.
        newer: Blocks,
        payload: Option<P>,
    },
    /// Gives blocks the checksums that they must have. `sums` holds [`BlockSums`](crate::BlockSums).
    /// A replica that is not current also adopts the chunk, as part of the image that the epoch
    /// starts from.
    SetSums {
        chunk: u64,
        blocks: Blocks,
        sums: P,
        adoption: Adoption,
    },
    /// Sync, store the rank reached with these terms, and be current from then on.
    Join(Box<Terms>),
}

/// What a chunk is adopted as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Adoption {
    /// Blocks that get no checksum could not be read. They are believed once they can.
    Plain,
    Zeros,
    /// Blocks that get no checksum differ between the copies, so none is believed alone.
    Disputed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Terms {
    pub members: Members,
    pub durability: Durability,
    pub lineage: Lineage,
    /// The epoch starts from this replica's image, whatever that holds.
    pub is_source: bool,
}

#[derive(Debug)]
pub enum Answer<P> {
    Read {
        id: u64,
        data: P,
        /// Of the data.
        checksum: u32,
    },
    /// The read, or with no id a write, met a block that this replica cannot vouch for.
    Bad {
        id: Option<u64>,
        offset: u64,
        length: u32,
        /// The block has no checksum yet, which is no sign of damage.
        is_unsummed: bool,
    },
    /// `stamp` is the chunk's, if the step is about one.
    Step { id: u32, stamp: u64, finding: Finding<P> },
}

#[derive(Debug)]
pub enum Finding<P> {
    Nothing,
    Bytes(P),
    Hash(ChunkHash),
    Differences(Differences),
    Holes([u8; size_of::<Blocks>()]),
    /// The source of a repair cannot vouch for all of the chunk.
    Damaged,
}

/// What a replica can vouch for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaProgress {
    /// What it has applied as a current replica if it is intact, and what it stored if not.
    pub rank: Rank,
    /// Nothing that it voted for is lost.
    pub intact: bool,
}

/// The snapshots that a replica can vouch for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SnapshotState {
    pub table: Arc<Snapshots>,
    /// A repair has begun to give it others.
    pub has_unfinished: bool,
    /// Their map was damaged, so the table lacks some that its rank stands for.
    pub is_lost: bool,
}

/// How far the present stream has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub applied: Seq,
    /// What a power loss would not take. `None` until the replica is current; only then is this a vote.
    pub durable: Option<Seq>,
}

impl Progress {
    /// The write whose time an acknowledgement of this reports: the last that has become durable, or
    /// else the last that is applied.
    pub(crate) fn timed_since(self, before: Option<Self>) -> Seq {
        let before = before.and_then(|before| before.durable);
        self.durable.filter(|_| before.is_some() && before < self.durable).unwrap_or(self.applied)
    }

    /// The last write that it has done all for that an answer needs.
    pub(crate) fn confirmed(self, durability: Durability) -> Seq {
        self.durable.filter(|_| durability == Durability::Always).unwrap_or(self.applied)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// A write found no space. Nothing was lost.
    Full,
    /// The disk works, but would not take this write, or with 0 a repair's. Nothing was lost.
    Unwritable(Seq),
    /// The disk failed, and may have lost anything that was not durable.
    Disk,
    /// The relay's message was refused.
    Protocol,
    /// The copy's files are no longer in its directory, so a restart would lose them.
    Missing,
}

/// Why a replica stopped following its stream.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct Fault {
    pub kind: FaultKind,
    pub text: String,
}

/// Every method returns at once. The work shows later, in `progress`, `record` and `answer`.
pub trait Storage {
    type Payload: AsRef<[u8]>;

    /// What is durable.
    fn record(&self) -> &Record;
    fn standing(&self) -> ReplicaProgress;
    fn progress(&self) -> Progress;
    /// How many writes beyond its rank it may have voted durable, and then lost with its log.
    fn lost_votes(&self) -> u32;
    /// How many chunks a repair from this replica would have to hash.
    fn unknown_chunks(&self) -> u64;
    /// Whether a crash or a disk error has left it unsure what some blocks should hold.
    fn has_doubts(&self) -> bool;
    /// Whether it is intact, and no change has begun beyond its rank. Two such replicas of one rank
    /// hold the same bytes, unless a disk has done harm.
    fn is_exact(&self) -> bool;
    fn snapshot_state(&self) -> SnapshotState;

    fn lost_snapshot_blocks(&self) -> u64;
    /// Whether its condition limits the writes on their way to it.
    fn has_allowance(&self) -> bool;

    fn is_full(&self) -> bool;
    /// Up to a heartbeat old, but for `is_full` and `lost_snapshot_blocks`.
    fn condition(&self) -> ReplicaCondition;
    fn fault(&self) -> Option<&Fault>;
    /// Whether everything that was asked for has ended, well or badly.
    fn is_idle(&self) -> bool;
    fn has_room(&self) -> bool;

    /// Also gives a disk that failed another chance, and grows to a larger size if there is room.
    /// Only when idle.
    fn store_promise(&mut self, promise: Promise, size_bytes: u64);
    /// Starts a stream of the promised epoch after `position`. The rank is frozen until it joins.
    /// Only when idle.
    fn begin(&mut self, position: Seq);
    /// Operations that overlap take effect in the order given. Needs room.
    fn push(&mut self, operation: Operation<Self::Payload>);
    /// If current, makes the stream durable up to `seq` or beyond, once that is applied.
    fn flush(&mut self, seq: Seq);
    /// A majority has made the stream durable up to here. It is stored within a second.
    fn note_committed(&mut self, seq: Seq);
    /// The member has joined the present epoch. That is stored within a second too.
    fn note_joined(&mut self, member: ReplicaId);
    /// All its data has been verified since its condition had this count of changes.
    fn note_verified(&mut self, changes: u32);
    /// The oldest that is ready.
    fn answer(&self) -> Option<&Answer<Self::Payload>>;
    fn discard_answer(&mut self);
}
