//! Buffers of one size, and how many of them each pool may take.
//!
//! A pool borrows from a stock that it shares with others, and may hold no more of those than are
//! left. So busy pools get equal parts, and one that stalls keeps at most half of what it found. When
//! it may borrow no more, it falls back on a slab of its own.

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
        })
    }
}

/// Set in the index of a buffer that is of the stock.
const BORROWED: u32 = 1 << 31;

/// One pool's claim on the buffers of one size.
#[derive(Debug)]
pub(crate) struct Quota {
    /// The pool's own, and the stock. A pool that shares nothing has its own twice.
    slabs: [Rc<Slab>; 2],
    has_stock: bool,
    cap: usize,
    in_use: Cell<usize>,
    borrowed: Cell<usize>,
    /// Its own slab may have pages.
    pub has_used_own: Cell<bool>,
}

impl Quota {
    pub(crate) fn new(own: Rc<Slab>, stock: Rc<Slab>, cap: usize) -> Rc<Self> {
        let (in_use, borrowed, has_used_own) = Default::default();
        let has_stock = !Rc::ptr_eq(&own, &stock);
        assert!(own.references.len().max(stock.references.len()) < BORROWED as usize);
        Rc::new(Self { slabs: [own, stock], has_stock, cap, in_use, borrowed, has_used_own })
    }

    /// For a pool that has the slab to itself.
    pub(crate) fn whole(slab: Rc<Slab>) -> Rc<Self> {
        let count = slab.references.len();
        Self::new(slab.clone(), slab, count)
    }

    pub(crate) fn own(&self) -> &Slab {
        &self.slabs[0]
    }

    pub(crate) fn stock(&self) -> &Slab {
        &self.slabs[1]
    }

    /// The slab of a buffer that `take` has given, and the buffer's number in that.
    #[inline]
    pub(crate) fn locate(&self, index: u32) -> (&Slab, usize) {
        (&self.slabs[usize::from(index & BORROWED != 0)], (index & !BORROWED) as usize)
    }

    /// How many more it could borrow at present, were there no cap.
    #[inline]
    fn borrowable(&self) -> usize {
        let left = if self.has_stock { self.stock().free.borrow().len() } else { 0 };
        left.saturating_sub(self.borrowed.get()).div_ceil(2)
    }

    #[inline]
    fn is_below_cap(&self, keep: usize) -> bool {
        self.in_use.get() + keep < self.cap
    }

    /// Counts one more buffer of the stock as this pool's, if it may have one.
    #[inline]
    fn count_borrowed(&self, keep: usize) -> bool {
        let may = self.is_below_cap(keep) && self.borrowable() > 0;
        self.in_use.set(self.in_use.get() + usize::from(may));
        self.borrowed.set(self.borrowed.get() + usize::from(may));
        may
    }

    #[inline]
    pub(crate) fn take_borrowed(&self, keep: usize) -> Option<u32> {
        let pop = || self.stock().free.borrow_mut().pop().expect("some are left") | BORROWED;
        self.count_borrowed(keep).then(pop)
    }

    /// The headroom lies in the pool's own slab, so that no other pool can keep work in progress from
    /// finishing.
    #[inline]
    pub(crate) fn take(&self, keep: usize) -> Option<u32> {
        self.take_borrowed(keep).or_else(|| {
            let mut free = self.own().free.borrow_mut();
            (self.is_below_cap(keep) && free.len() > keep).then(|| {
                self.in_use.set(self.in_use.get() + 1);
                self.has_used_own.set(true);
                free.pop().expect("some are left")
            })
        })
    }

    /// Takes over a buffer that `other` has borrowed from the same stock. False if it may not.
    #[inline]
    pub(crate) fn take_over(&self, other: &Self, index: u32, keep: usize) -> bool {
        let is_taken = index & BORROWED != 0
            && Rc::ptr_eq(&self.slabs[1], &other.slabs[1])
            && self.count_borrowed(keep);
        if is_taken {
            other.uncount(index);
        }
        is_taken
    }

    #[inline]
    fn uncount(&self, index: u32) {
        self.in_use.set(self.in_use.get() - 1);
        self.borrowed.set(self.borrowed.get() - usize::from(index & BORROWED != 0));
    }

    #[inline]
    pub(crate) fn give_back(&self, index: u32) {
        self.uncount(index);
        let (slab, number) = self.locate(index);
        slab.free.borrow_mut().push(number as u32);
    }

    pub(crate) fn in_use(&self) -> usize {
        self.in_use.get()
    }

    pub(crate) fn own_in_use(&self) -> usize {
        self.in_use.get() - self.borrowed.get()
    }

    fn available(&self) -> usize {
        self.own().free.borrow().len() + self.borrowable()
    }

    pub(crate) fn is_scarce(&self) -> bool {
        let left = self.available().min(self.cap - self.in_use());
        left < HEADROOM + (left + self.in_use()) / 4
    }

    /// Whether it has run out below its cap, because other pools hold the rest.
    pub(crate) fn is_contended(&self) -> bool {
        self.is_below_cap(HEADROOM) && self.borrowable() == 0 && self.available() <= HEADROOM
    }
}
