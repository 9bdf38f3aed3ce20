//! What a [`Replica`](crate::Replica) needs from the store beneath it.

use crate::{ChunkHash, Differences, Durability, Members, Promise, Rank, Record, Seq, Step};

/// One item of the stream.
#[derive(Debug)]
pub enum Operation<P> {
    Write {
        seq: Seq,
        offset: u64,
        payload: P,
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
    /// The source's half of a repair step.
    Describe(Step),
    /// The target's half.
    Match {
        step: Step,
        stamp: u64,
        description: Option<P>,
    },
    /// Sync, store the rank reached with these terms, and be current from then on.
    Join(Box<Terms>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Terms {
    pub members: Members,
    pub durability: Durability,
    /// The epoch starts from this replica's image, whatever that holds.
    pub is_source: bool,
}

#[derive(Debug)]
pub enum Answer<P> {
    Read {
        id: u64,
        data: P,
    },
    /// `stamp` is the chunk's, if the step is about one.
    Step {
        id: u32,
        stamp: u64,
        finding: Finding<P>,
    },
}

#[derive(Debug)]
pub enum Finding<P> {
    Nothing,
    Bytes(P),
    Hash(ChunkHash),
    Differences(Differences),
}

/// What a replica can vouch for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// What it has applied as a current replica if it is intact, and what it stored if not.
    pub rank: Rank,
    /// Nothing that it voted for is lost.
    pub intact: bool,
}

/// How far the present stream has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub applied: Seq,
    /// The stored rank. `None` until the replica is current; only then is this a vote.
    pub durable: Option<Seq>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// A write found no space. Nothing was lost.
    Full,
    /// The disk failed, and may have lost anything that was not durable.
    Disk,
    /// The relay's message was refused.
    Protocol,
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
    fn standing(&self) -> Standing;
    fn progress(&self) -> Progress;
    /// How many chunks a repair from this replica would have to hash.
    fn unknown_chunks(&self) -> u64;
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
    /// If current, raises the stored rank to `seq` or beyond, once that is applied and synced.
    fn flush(&mut self, seq: Seq);
    /// The oldest that is ready.
    fn answer(&self) -> Option<&Answer<Self::Payload>>;
    fn discard_answer(&mut self);
}
