//! Runs a stream's operations side by side, except where they overlap.

use std::collections::VecDeque;
use std::ops::Range;

use tercet_protocol::{Operation, Seq};

use crate::Disk;
use crate::disk::{RUNNING_MAX, ZEROING_GRAIN_BYTES};

/// Operations that wait, run, or have finished behind an earlier one; and reads not yet sent.
const CAPACITY: usize = 256;

#[derive(Debug)]
struct Started {
    purpose: Purpose,
    is_done: bool,
}

#[derive(Clone, Copy, Debug)]
enum Purpose {
    Change(Seq),
    Read { id: u64 },
}

#[derive(Debug)]
struct Running {
    number: u64,
    range: Range<u64>,
    is_read: bool,
}

#[derive(Debug)]
pub(crate) struct Queue<P> {
    waiting: VecDeque<Operation<P>>,
    /// In stream order. The first has the number `first_number`.
    started: VecDeque<Started>,
    first_number: u64,
    running: Vec<Running>,
    pub finished_reads: VecDeque<(u64, P)>,
}

impl<P: AsRef<[u8]>> Queue<P> {
    pub(crate) fn new() -> Self {
        Self {
            waiting: VecDeque::with_capacity(CAPACITY),
            started: VecDeque::with_capacity(CAPACITY),
            first_number: 0,
            running: Vec::with_capacity(RUNNING_MAX),
            finished_reads: VecDeque::with_capacity(CAPACITY),
        }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.waiting.len() + self.started.len() + self.finished_reads.len() < CAPACITY
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    pub(crate) fn push(&mut self, operation: Operation<P>) {
        assert!(self.has_room());
        self.waiting.push_back(operation);
    }

    /// Starts the next operation if it can. `announce` hears of a change before the disk does.
    pub(crate) fn start_next<D: Disk<Payload = P>>(
        &mut self,
        disk: &mut D,
        announce: impl FnOnce(&mut D, Seq),
    ) -> bool {
        let Some(next) = self.waiting.front() else { return false };
        let (range, purpose) = footprint(next);
        let is_read = matches!(purpose, Purpose::Read { .. });
        let conflicts = |other: &Running| {
            !(is_read && other.is_read)
                && other.range.start < range.end
                && range.start < other.range.end
        };
        if self.running.len() == RUNNING_MAX || self.running.iter().any(conflicts) {
            return false;
        }
        let number = self.first_number + self.started.len() as u64;
        if let Operation::Read { offset, length, .. } = *next
            && !disk.read(number, offset, length)
        {
            return false;
        }
        if let Purpose::Change(seq) = purpose {
            announce(disk, seq);
        }
        match self.waiting.pop_front() {
            Some(Operation::Write { offset, payload, .. }) => disk.write(number, offset, payload),
            Some(Operation::Zero { offset, length, punch, .. }) => {
                disk.zero(number, offset, length, punch)
            }
            _ => {}
        }
        self.started.push_back(Started { purpose, is_done: false });
        self.running.push(Running { number, range, is_read });
        true
    }

    /// Returns the last change that is now applied with all before it, if that has moved.
    pub(crate) fn finish(&mut self, number: u64, data: Option<P>) -> Option<Seq> {
        self.stop_running(number);
        let entry = &mut self.started[(number - self.first_number) as usize];
        entry.is_done = true;
        if let (Purpose::Read { id }, Some(data)) = (entry.purpose, data) {
            self.finished_reads.push_back((id, data));
        }
        // A slow read holds up no vote.
        let mut applied = None;
        for entry in &self.started {
            match entry.purpose {
                Purpose::Change(seq) if entry.is_done => applied = Some(seq),
                Purpose::Change(_) => break,
                Purpose::Read { .. } => {}
            }
        }
        while self.started.front().is_some_and(|first| first.is_done) {
            self.started.pop_front();
            self.first_number += 1;
        }
        applied
    }

    /// For an operation that failed. Nothing behind it ever counts as applied.
    pub(crate) fn stop_running(&mut self, number: u64) {
        let index = self.running.iter().position(|running| running.number == number);
        self.running.swap_remove(index.expect("the disk finishes each operation once"));
    }

    pub(crate) fn drop_waiting(&mut self) {
        self.waiting.clear();
    }

    /// Forgets a stream that ended in a failure. Only when idle.
    pub(crate) fn reset(&mut self) {
        assert!(self.is_idle());
        self.started.clear();
    }
}

fn footprint<P: AsRef<[u8]>>(operation: &Operation<P>) -> (Range<u64>, Purpose) {
    match *operation {
        Operation::Write { seq, offset, ref payload } => {
            (offset..offset + payload.as_ref().len() as u64, Purpose::Change(seq))
        }
        Operation::Zero { seq, offset, length, .. } => {
            let end = (offset + u64::from(length)).next_multiple_of(ZEROING_GRAIN_BYTES);
            (offset - offset % ZEROING_GRAIN_BYTES..end, Purpose::Change(seq))
        }
        Operation::Read { id, offset, length } => {
            (offset..offset + u64::from(length), Purpose::Read { id })
        }
    }
}
