//! Runs a stream's operations side by side, except where they overlap.

use std::collections::VecDeque;
use std::ops::Range;

use tercet_protocol::{Answer, Blocks, ChunkHash, Operation, Seq, Step};

use crate::Stamp;
use crate::disk::{RUNNING_MAX, ZEROING_GRAIN_BYTES};

/// Operations that wait, run, or have finished behind an earlier one; and answers not yet sent.
const CAPACITY: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    Change(Seq),
    /// A change that has yet to check the blocks which it covers in part.
    Edges(Edges),
    Read(Reading),
    Describe(Step),
    /// A target reads a chunk, and takes the stamp if it has this hash.
    Verify(Step, Stamp, ChunkHash),
    /// A target overwrites a chunk.
    Copy(Step, Stamp),
    /// A target reads a chunk, to see which of its blocks a copy must spare.
    Salvage(Step, Stamp),
    /// A target reads a chunk that it could not write whole, to note which blocks are bad.
    Recheck(Step, Stamp),
    Mend,
    /// A job of the keeper's, with its place in the stream if it changes the snapshots.
    Kept(Option<Seq>),
}

impl Purpose {
    /// Whether its I/O is a write that must not fail.
    pub(crate) fn is_writing(self) -> bool {
        matches!(
            self,
            Self::Change(_) | Self::Copy(..) | Self::Edges(Edges { stage: EdgeStage::Marking, .. })
        )
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    pub id: u64,
    /// Where the blocks begin that are being read, and how many bytes of them have been checked.
    pub start: u64,
    pub checked: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Edges {
    pub seq: Seq,
    /// What the first and the last block must have before the change, until each has been checked.
    pub sums: [Option<u32>; 2],
    pub punch: bool,
    pub stage: EdgeStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EdgeStage {
    Reading,
    /// After an I/O error, which may have been a passing one.
    Rereading,
    /// The block was bad, and is being written with markers around the change.
    Marking,
}

/// A running operation that has no I/O under way.
#[derive(Debug)]
pub(crate) enum Parked<P> {
    /// With what its read has brought.
    ForSums {
        number: u64,
        data: Option<P>,
        unreadable: Blocks,
    },
    ForBuffer {
        number: u64,
        bytes: Range<u64>,
        is_thorough: bool,
    },
}

/// What an operation keeps others from.
#[derive(Debug)]
pub(crate) struct Claim {
    range: Range<u64>,
    is_shared: bool,
}

impl Claim {
    pub(crate) fn shared(range: Range<u64>) -> Self {
        Self { range, is_shared: true }
    }

    pub(crate) fn exclusive(range: Range<u64>) -> Self {
        Self { range, is_shared: false }
    }

    pub(crate) fn for_zeroing(Range { start, end }: Range<u64>) -> Self {
        let grain = ZEROING_GRAIN_BYTES;
        Self::exclusive(start - start % grain..end.next_multiple_of(grain))
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        !(self.is_shared && other.is_shared)
            && other.range.start < self.range.end
            && self.range.start < other.range.end
    }
}

#[derive(Debug)]
struct Started {
    seq: Option<Seq>,
    is_done: bool,
}

#[derive(Debug)]
pub(crate) struct Running<P> {
    number: u64,
    claim: Claim,
    pub bytes: Range<u64>,
    pub purpose: Purpose,
    /// Data that a later stage needs.
    pub held: Option<P>,
}

#[derive(Debug)]
pub(crate) struct Queue<P> {
    pub waiting: VecDeque<Operation<P>>,
    /// In stream order. The first has the number `first_number`.
    started: VecDeque<Started>,
    first_number: u64,
    running: Vec<Running<P>>,
    pub parked: VecDeque<Parked<P>>,
    pub answers: VecDeque<Answer<P>>,
}

impl<P> Queue<P> {
    pub(crate) fn new() -> Self {
        Self {
            waiting: VecDeque::with_capacity(CAPACITY),
            started: VecDeque::with_capacity(CAPACITY),
            first_number: 0,
            running: Vec::with_capacity(RUNNING_MAX),
            parked: VecDeque::with_capacity(RUNNING_MAX),
            answers: VecDeque::with_capacity(CAPACITY),
        }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.waiting.len() + self.started.len() + self.answers.len() < CAPACITY
    }

    pub(crate) fn is_running(&self) -> bool {
        !self.running.is_empty()
    }

    /// Whether anything runs that may change the image.
    pub(crate) fn is_changing(&self) -> bool {
        self.running.iter().any(|running| !running.claim.is_shared)
    }

    pub(crate) fn writes_longer_than(&self, length: usize) -> usize
    where
        P: AsRef<[u8]>,
    {
        let waiting = self.waiting.iter().filter(|operation| match operation {
            Operation::Write { payload, .. }
            | Operation::Match { description: Some(payload), .. } => {
                payload.as_ref().len() > length
            }
            _ => false,
        });
        let running = self.running.iter().filter(|Running { purpose, bytes, .. }| {
            matches!(purpose, Purpose::Change(_) | Purpose::Edges(_) | Purpose::Copy(..))
                && bytes.end - bytes.start > length as u64
        });
        waiting.count() + running.count()
    }

    pub(crate) fn next_number(&self) -> u64 {
        self.first_number + self.started.len() as u64
    }

    /// Every operation with a lower number has ended.
    pub(crate) fn first_unfinished(&self) -> u64 {
        self.first_number
    }

    pub(crate) fn can_grant(&self, claim: &Claim) -> bool {
        self.running.len() < RUNNING_MAX
            && !self.running.iter().any(|other| other.claim.conflicts_with(claim))
    }

    /// Returns its number.
    pub(crate) fn start(&mut self, claim: Claim, bytes: Range<u64>, purpose: Purpose) -> u64 {
        let number = self.next_number();
        let seq = match purpose {
            Purpose::Change(seq) => Some(seq),
            Purpose::Kept(seq) => seq,
            _ => None,
        };
        self.started.push_back(Started { seq, is_done: false });
        self.running.push(Running { number, claim, bytes, purpose, held: None });
        number
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, number: u64) -> &mut Running<P> {
        self.running.iter_mut().find(|running| running.number == number).expect("it is running")
    }

    /// For news that nobody has asked for, and that a later read would bring too.
    pub(crate) fn report_damage(&mut self, answer: Answer<P>) {
        if self.has_room() {
            self.answers.push_back(answer);
        }
    }

    /// Unless [`complete`](Self::complete) follows, nothing behind it ever counts as applied.
    pub(crate) fn stop(&mut self, number: u64) -> Running<P> {
        let index = self.running.iter().position(|running| running.number == number);
        self.running.swap_remove(index.expect("the disk finishes each operation once"))
    }

    /// Returns the last change that is now applied with all before it, if that may have moved.
    pub(crate) fn complete(&mut self, number: u64) -> Option<Seq> {
        // A store in memory runs one at a time.
        if self.started.len() == 1 {
            self.first_number += 1;
            return self.started.pop_front()?.seq;
        }
        self.started[(number - self.first_number) as usize].is_done = true;
        // A slow read holds up no vote.
        let changes = self.started.iter().filter(|entry| entry.seq.is_some());
        let applied = changes.take_while(|entry| entry.is_done).last().and_then(|entry| entry.seq);
        while self.started.front().is_some_and(|first| first.is_done) {
            self.started.pop_front();
            self.first_number += 1;
        }
        applied
    }

    /// Forgets what is left of an old stream. Only when nothing runs.
    pub(crate) fn reset(&mut self) {
        assert!(!self.is_running());
        self.first_number = self.next_number();
        self.started.clear();
        self.answers.clear();
    }
}
