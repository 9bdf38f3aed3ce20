//! Fixed buffers in three sizes.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use crate::quota::{HEADROOM, Quota, Slab};
use crate::{Buffer, BufferMut, Region};

pub const BUFFER_BYTES_MAX: usize = 128 << 10;
pub const SMALL_BUFFER_BYTES: usize = 4 << 10;
/// As large as a database's page.
pub const MEDIUM_BUFFER_BYTES: usize = 16 << 10;
pub const POOL_BYTES_MIN: usize = 16 << 20;
/// What a relay keeps for one client: six large payloads at a time besides the headroom.
pub const CLIENT_POOL_BYTES: usize = 4 << 20;
/// The most buffers above the smallest size that an endpoint keeps for a peer that takes nothing.
/// The volume needs the rest to go on without that peer.
pub const LARGE_SENDS_MAX: usize = 24;

pub(crate) const SIZES: [usize; 3] = [SMALL_BUFFER_BYTES, MEDIUM_BUFFER_BYTES, BUFFER_BYTES_MAX];
/// The part of a pool that each size gets.
pub(crate) const SIXTEENTHS: [usize; 3] = [7, 2, 7];

/// How many buffers of each size fill these parts of so many bytes.
pub(crate) fn buffer_counts(bytes: usize, sixteenths: [usize; 3]) -> [usize; 3] {
    std::array::from_fn(|class| bytes / 16 * sixteenths[class] / SIZES[class])
}

/// The largest buffers come first, so each lies at a multiple of its size.
pub(crate) fn slabs(region: &Arc<Region>, counts: [usize; 3]) -> [Rc<Slab>; 3] {
    std::array::from_fn(|class| {
        let first_offset = (class + 1..3).map(|larger| counts[larger] * SIZES[larger]).sum();
        Slab::new(region, first_offset, SIZES[class], counts[class])
    })
}

/// The memory of a pool that shares none, before it moves to its thread.
#[derive(Debug)]
pub struct Arena(Arc<Region>);

impl Arena {
    /// # Panics
    /// Below [`POOL_BYTES_MIN`].
    pub fn new(bytes: usize) -> io::Result<Self> {
        assert!(bytes >= POOL_BYTES_MIN);
        Ok(Self(Arc::new(Region::huge(bytes)?)))
    }

    pub fn for_client() -> io::Result<Self> {
        Ok(Self(Arc::new(Region::huge(CLIENT_POOL_BYTES)?)))
    }

    /// For registering with a card or with io_uring.
    pub fn region(&self) -> &Arc<Region> {
        &self.0
    }
}

/// A handle to the buffers that one volume, image or client may take. Clones share them.
#[derive(Clone, Debug)]
pub struct Pool {
    quotas: [Rc<Quota>; 3],
    keep: usize,
}

impl Pool {
    pub fn new(Arena(region): Arena) -> Self {
        Self::dividing(&region, SIXTEENTHS)
    }

    pub(crate) fn dividing(region: &Arc<Region>, sixteenths: [usize; 3]) -> Self {
        let counts = buffer_counts(region.size_bytes(), sixteenths);
        Self::with_quotas(slabs(region, counts).map(Quota::whole))
    }

    pub(crate) fn with_quotas(quotas: [Rc<Quota>; 3]) -> Self {
        Self { quotas, keep: 0 }
    }

    /// A handle that leaves the last few buffers of each size. Use it to admit new work, so that
    /// work in progress can always finish.
    #[must_use]
    pub fn keeping_headroom(&self) -> Self {
        Self { quotas: self.quotas.clone(), keep: HEADROOM }
    }

    /// A handle for work that must get past the clients, and yet may never finish.
    #[must_use]
    pub fn keeping_half_headroom(&self) -> Self {
        Self { quotas: self.quotas.clone(), keep: HEADROOM / 2 }
    }

    /// A page-aligned buffer with old content. `None` if none of that size is free.
    pub fn allocate(&self, length: usize) -> Option<BufferMut> {
        BufferMut::take(self.quota_for(length)?, length, self.keep)
    }

    /// Allocates only from the core's stock, which cards have registered.
    pub fn allocate_from_stock(&self, length: usize) -> Option<BufferMut> {
        BufferMut::take_borrowed(self.quota_for(length)?, length, self.keep)
    }

    #[inline]
    fn quota_for(&self, length: usize) -> Option<&Rc<Quota>> {
        SIZES.iter().position(|&bytes| length <= bytes).map(|class| &self.quotas[class])
    }

    /// Whether the buffer counts as this pool's.
    #[inline]
    pub fn holds(&self, buffer: &Buffer) -> bool {
        self.quotas.iter().any(|quota| buffer.is_of(quota))
    }

    /// Makes the buffer this pool's, by a copy only if it cannot be borrowed from the same stock. False
    /// if the pool has no room.
    #[inline]
    pub fn adopt(&self, buffer: &mut Buffer) -> bool {
        self.holds(buffer)
            || self.quota_for(buffer.len()).is_some_and(|quota| buffer.move_to(quota, self.keep))
            || self.copy_of(buffer).map(|copy| *buffer = copy).is_some()
    }

    /// Gives the pages of its own memory back to the kernel, if no buffer there is in use.
    pub fn release_unused(&self) {
        let has_pages = self.quotas.iter().any(|quota| quota.has_used_own.get());
        if has_pages && self.quotas.iter().all(|quota| quota.own_in_use() == 0) {
            self.quotas.iter().for_each(|quota| quota.has_used_own.set(false));
            // SAFETY: whoever touches the memory holds a buffer of it.
            unsafe { self.quotas[0].own().region.release() };
        }
    }

    pub fn copy_of(&self, bytes: &[u8]) -> Option<Buffer> {
        let mut buffer = self.allocate(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Some(buffer.freeze())
    }

    pub fn buffers_in_use(&self) -> usize {
        self.quotas.iter().map(|quota| quota.in_use()).sum()
    }

    /// Whether it has run out of some size below its cap, because other pools hold the rest.
    pub fn is_contended(&self) -> bool {
        self.quotas.iter().any(|quota| quota.is_contended())
    }

    /// Where its buffers lie while the core has enough: the stock, or the arena of a pool that shares none.
    pub fn region(&self) -> &Arc<Region> {
        &self.quotas[0].stock().region
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool() -> Pool {
        Pool::new(Arena::new(POOL_BYTES_MIN + 12345).unwrap())
    }

    #[test]
    fn buffers_are_aligned_disjoint_and_inside_the_region() {
        let pool = pool();
        let all = SIZES.map(|bytes| std::iter::from_fn(|| pool.allocate(bytes)).collect());
        let mut all: Vec<BufferMut> = all.into_iter().flat_map(|class: Vec<_>| class).collect();
        all.sort_by_key(|buffer| buffer.as_ptr());
        let start = pool.region().start().as_ptr().cast_const();
        assert_eq!(all[0].as_ptr(), start);
        assert!(all.iter().all(|buffer| buffer.as_ptr().addr() % 4096 == 0));
        assert!(all.windows(2).all(|pair| pair[0].as_ptr_range().end <= pair[1].as_ptr()));
        let end = all.last().unwrap().as_ptr_range().end.addr();
        assert!(end <= start.addr() + pool.region().size_bytes());
        assert!(pool.allocate(BUFFER_BYTES_MAX + 1).is_none());
    }

    #[test]
    fn a_buffer_returns_with_its_last_clone() {
        let pool = pool();
        let first = pool.copy_of(b"block").unwrap();
        let second = first.clone();
        drop(first);
        assert_eq!((pool.buffers_in_use(), &*second), (1, &b"block"[..]));
        drop(second);
        assert_eq!(pool.buffers_in_use(), 0);
    }

    #[test]
    fn the_headroom_is_left_for_the_full_handle() {
        let pool = pool();
        let admission = pool.keeping_headroom();
        let _taken: Vec<_> = std::iter::from_fn(|| admission.allocate(65536)).collect();
        let rest: Vec<_> = std::iter::from_fn(|| pool.allocate(65536)).collect();
        assert_eq!(rest.len(), HEADROOM);
    }
}
