//! Runs a stream's operations side by side, except where they overlap.

use std::collections::VecDeque;
use std::ops::Range;

use tercet_protocol::{Answer, ChunkHash, Operation, Seq, Step};

use crate::Stamp;
use crate::disk::{RUNNING_MAX, ZEROING_GRAIN_BYTES};

/// Operations that wait, run, or have finished behind an earlier one; and answers not yet sent.
const CAPACITY: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    Change(Seq),
    Read {
        id: u64,
    },
    /// A source reads a chunk, to hash it or send it.
    Describe(Step, Stamp),
    /// A target reads a chunk, and takes the stamp if it has this hash.
    Verify(Step, Stamp, ChunkHash),
    /// A target overwrites a chunk.
    Copy(Step, Stamp),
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
pub(crate) struct Running {
    number: u64,
    claim: Claim,
    pub bytes: Range<u64>,
    pub purpose: Purpose,
}

#[derive(Debug)]
pub(crate) struct Queue<P> {
    pub waiting: VecDeque<Operation<P>>,
    /// In stream order. The first has the number `first_number`.
    started: VecDeque<Started>,
    first_number: u64,
    running: Vec<Running>,
    pub answers: VecDeque<Answer<P>>,
}

impl<P> Queue<P> {
    pub(crate) fn new() -> Self {
        Self {
            waiting: VecDeque::with_capacity(CAPACITY),
            started: VecDeque::with_capacity(CAPACITY),
            first_number: 0,
            running: Vec::with_capacity(RUNNING_MAX),
            answers: VecDeque::with_capacity(CAPACITY),
        }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.waiting.len() + self.started.len() + self.answers.len() < CAPACITY
    }

    pub(crate) fn is_running(&self) -> bool {
        !self.running.is_empty()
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
            matches!(purpose, Purpose::Change(_) | Purpose::Copy(..))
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
        let seq = if let Purpose::Change(seq) = purpose { Some(seq) } else { None };
        self.started.push_back(Started { seq, is_done: false });
        self.running.push(Running { number, claim, bytes, purpose });
        number
    }

    /// Unless [`complete`](Self::complete) follows, nothing behind it ever counts as applied.
    pub(crate) fn stop(&mut self, number: u64) -> Running {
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
