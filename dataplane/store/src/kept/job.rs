//! What a store asks of its [`Keeper`], and what comes back.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use tercet_protocol::{BlockSums, Blocks, FANOUT_MAX, Geometry, SnapshotQuery, Step};

use super::{Keeper, KeptMedium, Tables};

/// What the store knows of some blocks of the image.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ImageSums {
    pub chunk: u64,
    pub blocks: Blocks,
    /// The blocks that must have their checksums. For the others, those are only the last saved.
    pub known: Blocks,
    pub sums: BlockSums,
    /// The chunk holds only zeros, whatever the disk has.
    pub is_zeros: bool,
    /// The chunk has yet to get its first checksums.
    pub is_unsummed: bool,
    /// Otherwise the replica is being repaired, and goes by holes and the last saved checksums, as it
    /// does after a crash.
    pub is_current: bool,
}

/// What a replica does with another's description of the blocks that it keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It becomes equal, but gives up no good block for a lost one.
    Target,
    /// It adds what it lacks.
    Source,
    /// It replaces what it has lost.
    Current,
}

#[derive(Clone, Debug)]
pub(crate) enum Order {
    /// Keeps the job's blocks for the newest snapshot, durably, unless they are kept already.
    Keep,
    StoreTables(Tables),
    /// Does a little of what is due: frees space, or shortens the map.
    Upkeep,
    /// The job has the checksums for a query of data, and the chunks that are not zeros for a map.
    Query {
        id: u64,
        query: SnapshotQuery,
        bytes: Range<u64>,
    },
    Describe(Step),
    Match {
        step: Step,
        stamp: u64,
        role: Role,
    },
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Outcome {
    /// Of the answer.
    pub length: usize,
    pub stamp: u64,
    /// A query has met a block that the replica cannot vouch for, or a snapshot that it lacks.
    pub is_bad: bool,
    pub is_unsummed: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Summary {
    /// How many changes the map has had.
    pub records: u64,
    pub lost_blocks: u64,
    pub needs_upkeep: bool,
    /// A write to the map has failed, so a restart might find other tables.
    pub is_unsure: bool,
    /// Some of what a repair has brought is not durable yet.
    pub has_deferred: bool,
}

/// It is used again and again, so that a core allocates nothing for it.
#[derive(Debug)]
pub struct KeptJob {
    keeper: Arc<Mutex<Keeper>>,
    pub(crate) geometry: Geometry,
    pub(crate) order: Order,
    /// Of the operation that waits for it.
    pub(crate) number: Option<u64>,
    pub(crate) image: Vec<ImageSums>,
    pub(crate) data_chunks: Vec<bool>,
    /// Memory that would take a core too long to free.
    pub(crate) garbage: Vec<Blocks>,
    pub(crate) outcome: Outcome,
    /// `None` until it has run.
    pub(crate) summary: Option<Summary>,
}

impl KeptJob {
    pub(crate) fn new(keeper: Arc<Mutex<Keeper>>, geometry: Geometry) -> Self {
        Self {
            keeper,
            geometry,
            order: Order::Upkeep,
            number: None,
            // A read touches two chunks at most, and a map one more than a region has.
            image: Vec::with_capacity(2),
            data_chunks: Vec::with_capacity(FANOUT_MAX + 1),
            garbage: Vec::new(),
            outcome: Outcome::default(),
            summary: None,
        }
    }

    pub(crate) fn swap_list_if_keeping(&mut self, list: &mut Vec<ImageSums>) {
        if matches!(self.order, Order::Keep) {
            std::mem::swap(&mut self.image, list);
        }
    }

    /// Whether later jobs may overtake it. A query has the same answer at any time, and a client's write
    /// must not wait for a backup.
    pub fn may_wait(&self) -> bool {
        matches!(self.order, Order::Query { .. })
    }

    /// How much of the buffer its answer has filled.
    pub fn answer_bytes(&self) -> usize {
        self.outcome.length
    }

    /// `input` is the description that it is to match, and `answer` has room for its own.
    pub fn run(
        &mut self,
        medium: &mut dyn KeptMedium,
        input: &[u8],
        answer: &mut [u8],
    ) -> io::Result<()> {
        let keeper = &mut *self.keeper.lock().expect("a panic aborts the process");
        keeper.geometry = self.geometry;
        self.garbage = Vec::new();
        // A write relies on what is kept, and a new map or table must not get ahead of it.
        let needs_all = match self.order {
            Order::Keep | Order::StoreTables(_) | Order::Upkeep => true,
            Order::Match { role, .. } => role != Role::Target,
            _ => false,
        };
        let stored = if needs_all { keeper.store_deferred(medium) } else { Ok(()) };
        let result = stored.and_then(|()| match self.order {
            Order::Keep => keeper.keep(medium, &mut self.image).map(|()| Outcome::default()),
            Order::StoreTables(ref tables) => {
                keeper.store_tables(medium, tables.clone()).map(|()| Outcome::default())
            }
            Order::Upkeep => {
                keeper.do_upkeep(medium);
                Ok(Outcome::default())
            }
            Order::Query { query, ref bytes, .. } => {
                Ok(keeper.answer(medium, query, bytes, &self.image, &self.data_chunks, answer))
            }
            Order::Describe(step) => Ok(keeper.describe(medium, step, answer)),
            Order::Match { step, stamp, role } => {
                keeper.match_step(medium, (step, stamp), role, input, answer)
            }
        });
        keeper.slots.free(keeper.index.freed.drain(..));
        self.summary = Some(keeper.summary());
        result.map(|outcome| self.outcome = outcome)
    }
}
