//! The writes that some replica may still need, in stream order.

use std::collections::VecDeque;

use crate::{Seq, Ticket};

#[derive(Debug)]
pub(super) enum Change<P> {
    Write { payload: P, checksum: u32 },
    Zero { punch: bool },
}

#[derive(Debug)]
pub(super) struct Entry<P> {
    pub offset: u64,
    pub length: u32,
    pub change: Change<P>,
    /// Replicas are to sync after this entry.
    pub flush: bool,
    /// Answered when a majority has applied this entry.
    pub waiter: Option<Ticket>,
}

#[derive(Debug)]
pub(super) struct Window<P> {
    entries: VecDeque<Entry<P>>,
    capacity: usize,
    retired: Seq,
}

impl<P> Window<P> {
    pub(super) fn new(capacity: usize) -> Self {
        Self { entries: VecDeque::with_capacity(capacity), capacity, retired: Seq(0) }
    }

    /// The last write that is no longer kept.
    pub(super) fn retired(&self) -> Seq {
        self.retired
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
        self.entries.push_back(entry);
    }

    pub(super) fn get(&self, seq: Seq) -> Option<&Entry<P>> {
        self.entries.get(seq.0.checked_sub(self.retired.0 + 1)? as usize)
    }

    pub(super) fn get_mut(&mut self, seq: Seq) -> Option<&mut Entry<P>> {
        self.entries.get_mut(seq.0.checked_sub(self.retired.0 + 1)? as usize)
    }

    pub(super) fn retire(&mut self, through: Seq) {
        while self.retired < through {
            self.entries.pop_front().expect("only submitted writes are retired");
            self.retired = self.retired.next();
        }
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

    pub(super) fn take_waiters(&mut self) -> impl Iterator<Item = Ticket> {
        self.entries.iter_mut().filter_map(|entry| entry.waiter.take())
    }
}
