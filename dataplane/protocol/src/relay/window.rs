//! The writes that some replica may still need, in stream order. The oldest may lie in the
//! [backlog](super::backlog).

use std::collections::VecDeque;
use std::sync::Arc;

use crate::request::Waiter;
use crate::{BLOCK_BYTES, CHUNK_BYTES, Instant, Members, Seq, Snapshots};

/// The backlog holds this many times the window's writes, up to a limit.
const BACKLOG_FACTOR: usize = 8;
const BACKLOG_WRITES_MAX: usize = 8192;
/// For each four writes that leave the backlog, three may enter. So a replica that has resumed
/// catches up even if it is no quicker than the others, and clients keep most of their pace.
const CREDIT_FOR_LEAVING: usize = 3;
const COST_OF_ENTERING: usize = 4;

#[derive(Debug)]
pub(super) enum Change<P> {
    Write { payload: P, checksum: u32 },
    Zero { punch: bool },
    Members(Box<Members>),
    Snapshots(Arc<Snapshots>),
}

#[derive(Debug)]
pub(super) struct Entry<P> {
    pub offset: u64,
    pub length: u32,
    pub change: Change<P>,
    /// Kept until it is durable, so that a recovery can send it again.
    pub fua: bool,
    /// Replicas are to sync after this entry.
    pub flush: bool,
    /// The write has failed, and is not sent again in a later epoch.
    pub is_given_up: bool,
    /// The volume may have a snapshot, for which replicas keep what this replaces.
    pub keeps_blocks: bool,
    /// Answered when a majority has applied this entry.
    pub waiter: Option<Waiter>,
    pub submitted: Instant,
}

impl<P> Entry<P> {
    /// The most space that it can take on a replica's disk. A zeroing can do without, but for what it keeps,
    /// and a long one is [split](super::zeroing) where that matters.
    fn disk_bytes(&self) -> u64 {
        let (block, end) = (u64::from(BLOCK_BYTES), self.offset + u64::from(self.length));
        let takes_space = match self.change {
            Change::Write { .. } => true,
            Change::Zero { .. } => self.keeps_blocks && self.length <= CHUNK_BYTES,
            _ => false,
        };
        if takes_space { end.next_multiple_of(block) - self.offset / block * block } else { 0 }
    }

    pub(super) fn zeroing_bytes(&self) -> u64 {
        if matches!(self.change, Change::Zero { .. }) { self.length.into() } else { 0 }
    }
}

#[derive(Debug)]
pub(super) struct Window<P> {
    backlog: VecDeque<Entry<P>>,
    backlog_capacity: usize,
    backlog_credit: usize,
    /// The entries after the backlog.
    entries: VecDeque<Entry<P>>,
    capacity: usize,
    /// The last write that is no longer kept.
    retired: Seq,
    pub disk_bytes: u64,
}

impl<P> Window<P> {
    pub(super) fn new(capacity: usize) -> Self {
        let backlog_capacity = BACKLOG_WRITES_MAX.min(BACKLOG_FACTOR * capacity);
        Self {
            backlog: VecDeque::with_capacity(backlog_capacity),
            backlog_capacity,
            backlog_credit: 0,
            entries: VecDeque::with_capacity(capacity),
            capacity,
            retired: Seq(0),
            disk_bytes: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.backlog.len() + self.entries.len()
    }

    pub(super) fn queues(&mut self) -> [&mut VecDeque<Entry<P>>; 2] {
        [&mut self.backlog, &mut self.entries]
    }

    /// The last write submitted.
    pub(super) fn head(&self) -> Seq {
        Seq(self.retired.0 + self.len() as u64)
    }

    pub(super) fn has_room(&self) -> bool {
        self.entries.len() < self.capacity
    }

    pub(super) fn push(&mut self, entry: Entry<P>) {
        assert!(self.has_room());
        self.disk_bytes += entry.disk_bytes();
        self.entries.push_back(entry);
    }

    pub(super) fn get(&self, seq: Seq) -> Option<&Entry<P>> {
        let index = seq.0.checked_sub(self.retired.0 + 1)? as usize;
        match index.checked_sub(self.backlog.len()) {
            Some(index) => self.entries.get(index),
            None => self.backlog.get(index),
        }
    }

    pub(super) fn get_mut(&mut self, seq: Seq) -> Option<&mut Entry<P>> {
        let index = seq.0.checked_sub(self.retired.0 + 1)? as usize;
        match index.checked_sub(self.backlog.len()) {
            Some(index) => self.entries.get_mut(index),
            None => self.backlog.get_mut(index),
        }
    }

    pub(super) fn oldest(&self) -> Option<&Entry<P>> {
        self.backlog.front().or(self.entries.front())
    }

    /// Whether enough has left the backlog for one more write to enter.
    pub(super) fn is_backlog_shrinking(&self) -> bool {
        self.backlog_credit >= COST_OF_ENTERING
    }

    /// Moves the next entry there, if the majority is done with it. Returns the bytes copied.
    pub(super) fn move_to_backlog(
        &mut self,
        acknowledged: Seq,
        durable: Seq,
        copy: impl FnOnce(&P) -> Option<P>,
    ) -> Option<u32> {
        let seq = Seq(self.retired.0 + self.backlog.len() as u64).next();
        let entry = self.entries.front_mut()?;
        if seq > acknowledged
            || (entry.fua && seq > durable)
            || self.backlog.len() == self.backlog_capacity
        {
            return None;
        }
        let mut copied = 0;
        if let Change::Write { payload, .. } = &mut entry.change {
            (*payload, copied) = (copy(payload)?, entry.length);
        }
        self.backlog.extend(self.entries.pop_front());
        self.backlog_credit = self.backlog_credit.saturating_sub(COST_OF_ENTERING);
        Some(copied)
    }

    fn pop_oldest(&mut self) -> Option<Entry<P>> {
        let Some(entry) = self.backlog.pop_front() else { return self.entries.pop_front() };
        let credit = self.backlog_credit + CREDIT_FOR_LEAVING;
        self.backlog_credit = if self.backlog.is_empty() { 0 } else { credit };
        Some(entry)
    }

    /// Whether the oldest entry waits for nothing but to be applied.
    pub(super) fn can_retire(&self, durable: Seq) -> bool {
        self.oldest().is_some_and(|oldest| !oldest.fua || self.retired < durable)
    }

    pub(super) fn retire(&mut self, applied: Seq, durable: Seq) {
        while self.retired < applied && self.can_retire(durable) {
            self.disk_bytes -= self.pop_oldest().map_or(0, |entry| entry.disk_bytes());
            self.retired = self.retired.next();
        }
    }

    pub(super) fn clear(&mut self) {
        self.retired = self.head();
        self.backlog.clear();
        self.entries.clear();
        (self.disk_bytes, self.backlog_credit) = (0, 0);
    }

    /// Also the changes of snapshots. Each keeps its number, as a change that changes nothing.
    pub(super) fn blank_given_up(&mut self) {
        for entry in self
            .backlog
            .iter_mut()
            .chain(&mut self.entries)
            .filter(|entry| entry.is_given_up || matches!(entry.change, Change::Snapshots(_)))
        {
            self.disk_bytes -= entry.disk_bytes();
            (entry.offset, entry.length, entry.change) = (0, 0, Change::Members(Box::default()));
        }
    }

    /// Makes the oldest entry the first. Returns by how much each number has fallen.
    pub(super) fn renumber(&mut self) -> Seq {
        std::mem::take(&mut self.retired)
    }

    pub(super) fn entries_mut(&mut self) -> impl Iterator<Item = &mut Entry<P>> {
        self.backlog.iter_mut().chain(&mut self.entries)
    }

    /// The last write after `after`, up to `through`, that touches the range.
    pub(super) fn last_overlap(
        &self,
        after: Seq,
        through: Seq,
        offset: u64,
        length: u32,
    ) -> Option<Seq> {
        (after.0 + 1..=through.0).rev().map(Seq).find(|&seq| {
            self.get(seq).is_some_and(|entry| {
                entry.offset < offset + u64::from(length)
                    && offset < entry.offset + u64::from(entry.length)
            })
        })
    }

    pub(super) fn take_waiters(&mut self) -> impl Iterator<Item = Waiter> {
        self.entries_mut().filter_map(|entry| entry.waiter.take())
    }
}
