//! The writes that some replica may still need, in stream order.

use std::collections::VecDeque;

use crate::request::Waiter;
use crate::{BLOCK_BYTES, Instant, Members, Seq};

#[derive(Debug)]
pub(super) enum Change<P> {
    Write { payload: P, checksum: u32 },
    Zero { punch: bool },
    Members(Box<Members>),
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
    /// It has failed, and is not sent again in a later epoch.
    pub is_given_up: bool,
    /// Answered when a majority has applied this entry.
    pub waiter: Option<Waiter>,
    pub submitted: Instant,
}

impl<P> Entry<P> {
    /// The most space that it can take on a replica's disk. A zeroing can do without.
    fn disk_bytes(&self) -> u64 {
        let (block, end) = (u64::from(BLOCK_BYTES), self.offset + u64::from(self.length));
        let is_write = matches!(self.change, Change::Write { .. });
        if is_write { end.next_multiple_of(block) - self.offset / block * block } else { 0 }
    }

    pub(super) fn zeroing_bytes(&self) -> u64 {
        if matches!(self.change, Change::Zero { .. }) { self.length.into() } else { 0 }
    }
}

#[derive(Debug)]
pub(super) struct Window<P> {
    entries: VecDeque<Entry<P>>,
    capacity: usize,
    /// The last write that is no longer kept.
    retired: Seq,
    pub disk_bytes: u64,
}

impl<P> Window<P> {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            entries: VecDeque::with_capacity(capacity),
            capacity,
            retired: Seq(0),
            disk_bytes: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// The last write submitted.
    pub(super) fn head(&self) -> Seq {
        Seq(self.retired.0 + self.entries.len() as u64)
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
        self.entries.get(seq.0.checked_sub(self.retired.0 + 1)? as usize)
    }

    pub(super) fn get_mut(&mut self, seq: Seq) -> Option<&mut Entry<P>> {
        self.entries.get_mut(seq.0.checked_sub(self.retired.0 + 1)? as usize)
    }

    /// Whether the oldest entry waits for nothing but to be applied.
    pub(super) fn can_retire(&self, durable: Seq) -> bool {
        self.entries.front().is_some_and(|oldest| !oldest.fua || self.retired < durable)
    }

    pub(super) fn retire(&mut self, applied: Seq, durable: Seq) {
        while self.retired < applied && self.can_retire(durable) {
            self.disk_bytes -= self.entries.pop_front().map_or(0, |entry| entry.disk_bytes());
            self.retired = self.retired.next();
        }
    }

    pub(super) fn clear(&mut self) {
        self.retired = self.head();
        self.entries.clear();
        self.disk_bytes = 0;
    }

    /// Each keeps its number, as a change that changes nothing.
    pub(super) fn blank_given_up(&mut self) {
        for entry in self.entries.iter_mut().filter(|entry| entry.is_given_up) {
            self.disk_bytes -= entry.disk_bytes();
            (entry.offset, entry.length, entry.change) = (0, 0, Change::Members(Box::default()));
        }
    }

    /// Makes the oldest entry the first. Returns by how much each number has fallen.
    pub(super) fn renumber(&mut self) -> Seq {
        std::mem::take(&mut self.retired)
    }

    pub(super) fn entries_mut(&mut self) -> impl Iterator<Item = &mut Entry<P>> {
        self.entries.iter_mut()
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
        self.entries.iter_mut().filter_map(|entry| entry.waiter.take())
    }
}
