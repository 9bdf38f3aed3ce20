//! Buffers of one size, and how many of them each pool may take.
//!
//! A pool has some that are its own, and borrows the rest from a stock that it shares with others. It
//! may hold no more of those than are left. So busy pools get equal parts, and one that stalls keeps at
//! most half of what it found.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use crate::Region;

/// Buffers of each size that only work in progress may take: one for each replica, and one more.
pub(crate) const HEADROOM: usize = 8;

/// A part of a region, divided into buffers of one size.
#[derive(Debug)]
pub(crate) struct Slab {
    pub region: Arc<Region>,
    pub first_offset: usize,
    pub buffer_bytes: usize,
    pub references: Box<[Cell<u32>]>,
    /// A stack, so that the next buffer out is the one most likely to be in the cache.
    free: RefCell<Vec<u32>>,
    /// How many of the free ones are no pool's own.
    pub lendable: Cell<usize>,
}

impl Slab {
    pub(crate) fn new(
        region: &Arc<Region>,
        first_offset: usize,
        buffer_bytes: usize,
        count: usize,
    ) -> Rc<Self> {
        assert!(first_offset + count * buffer_bytes <= region.size_bytes());
        Rc::new(Self {
            region: region.clone(),
            first_offset,
            buffer_bytes,
            references: vec![Cell::new(0); count].into(),
            free: RefCell::new((0..count as u32).rev().collect()),
            lendable: Cell::new(0),
        })
    }
}

/// One pool's claim on a slab.
#[derive(Debug)]
pub(crate) struct Quota {
    pub slab: Rc<Slab>,
    own: usize,
    own_free: Cell<usize>,
    borrowed: Cell<usize>,
    borrowed_max: usize,
    /// Counts the pool's place in its arena as taken, until its last buffer is back.
    _place: Option<Arc<()>>,
}

impl Quota {
    pub(crate) fn new(
        slab: Rc<Slab>,
        own: usize,
        borrowed_max: usize,
        place: Option<Arc<()>>,
    ) -> Rc<Self> {
        let (own_free, borrowed) = (Cell::new(own), Cell::new(0));
        Rc::new(Self { slab, own, own_free, borrowed, borrowed_max, _place: place })
    }

    /// For a pool that has the slab to itself.
    pub(crate) fn whole(slab: Rc<Slab>) -> Rc<Self> {
        let count = slab.references.len();
        Self::new(slab, count, 0, None)
    }

    /// How many more it could borrow at present.
    fn borrowable(&self) -> usize {
        let borrowed = self.borrowed.get();
        let fair = self.slab.lendable.get().saturating_sub(borrowed).div_ceil(2);
        fair.min(self.borrowed_max - borrowed)
    }

    /// The headroom is taken last, so that no other pool can keep work in progress from finishing.
    #[inline]
    pub(crate) fn take(&self, keep: usize) -> Option<u32> {
        let own_free = self.own_free.get();
        if own_free <= keep.max(HEADROOM) && own_free >= keep && self.borrowable() > 0 {
            self.borrowed.set(self.borrowed.get() + 1);
            self.slab.lendable.set(self.slab.lendable.get() - 1);
        } else if own_free > keep {
            self.own_free.set(own_free - 1);
        } else {
            return None;
        }
        Some(self.slab.free.borrow_mut().pop().expect("the quotas add up to the slab"))
    }

    #[inline]
    pub(crate) fn give_back(&self, index: u32) {
        if self.borrowed.get() > 0 && self.own_free.get() >= HEADROOM {
            self.borrowed.set(self.borrowed.get() - 1);
            self.slab.lendable.set(self.slab.lendable.get() + 1);
        } else {
            self.own_free.set(self.own_free.get() + 1);
        }
        self.slab.free.borrow_mut().push(index);
    }

    pub(crate) fn in_use(&self) -> usize {
        self.own - self.own_free.get() + self.borrowed.get()
    }

    pub(crate) fn is_scarce(&self) -> bool {
        let left = self.own_free.get() + self.borrowable();
        left < HEADROOM + (left + self.in_use()) / 4
    }

    /// Whether it has run out below its cap, because other pools hold the rest.
    pub(crate) fn is_contended(&self) -> bool {
        self.own_free.get() <= HEADROOM
            && self.borrowed.get() < self.borrowed_max
            && self.borrowable() == 0
    }
}
