//! Handles to buffers, counted by reference.
//!
//! Whoever lets a card, the kernel or a thread touch a buffer keeps a handle to it meanwhile. So a
//! buffer returns to its pool exactly once, and only when nothing can reach it any more.

use std::cell::Cell;
use std::num::NonZeroU32;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use crate::quota::{Quota, Slab};
use crate::{Region, SMALL_BUFFER_BYTES};

/// Bytes that no longer change. Clones share them.
#[derive(Debug)]
pub struct Buffer {
    quota: Rc<Quota>,
    start: NonNull<u8>,
    index: u32,
    length: u32,
}

impl Buffer {
    fn references(&self) -> &Cell<u32> {
        let (slab, number) = self.quota.locate(self.index);
        &slab.references[number]
    }

    pub(crate) fn is_of(&self, quota: &Rc<Quota>) -> bool {
        Rc::ptr_eq(&self.quota, quota)
    }

    /// Counts it as another quota's from now on, if it is the only handle and that quota may borrow it.
    #[inline]
    pub(crate) fn move_to(&mut self, quota: &Rc<Quota>, keep: usize) -> bool {
        let has_moved =
            self.references().get() == 1 && quota.take_over(&self.quota, self.index, keep);
        if has_moved {
            self.quota = quota.clone();
        }
        has_moved
    }

    /// A handle to part of it, which keeps the whole.
    #[must_use]
    pub fn slice(&self, range: Range<usize>) -> Self {
        let mut part = self.clone();
        part.length = self[range.clone()].len() as u32;
        // SAFETY: the indexing above has checked that the range lies inside this buffer.
        part.start = unsafe { self.start.add(range.start) };
        part
    }

    /// Succeeds once no clone or slice is left.
    pub fn thaw(self) -> Result<BufferMut, Self> {
        if self.references().get() == 1 { Ok(BufferMut(self)) } else { Err(self) }
    }

    pub fn is_in(&self, region: &Arc<Region>) -> bool {
        Arc::ptr_eq(&self.quota.locate(self.index).0.region, region)
    }

    pub fn is_large(&self) -> bool {
        self.len() > SMALL_BUFFER_BYTES
    }

    /// Whether most of its pool's buffers of its size are in use.
    pub fn is_scarce(&self) -> bool {
        self.quota.is_scarce()
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        self.references().set(self.references().get().checked_add(1).expect("under 2^32 clones"));
        Self { quota: self.quota.clone(), ..*self }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.references().set(self.references().get() - 1);
        if self.references().get() == 0 {
            self.quota.give_back(self.index);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is inside the region, which the slab keeps mapped and which began
        // initialised. Only a `BufferMut` writes there, and none exists while a `Buffer` does.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.length as usize) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// The only handle to a buffer that is being filled.
#[derive(Debug)]
pub struct BufferMut(Buffer);

impl BufferMut {
    /// `None` if the quota has no more than `keep` left.
    #[inline]
    pub(crate) fn take(quota: &Rc<Quota>, length: usize, keep: usize) -> Option<Self> {
        quota.take(keep).map(|index| Self::at(quota, index, length))
    }

    /// `None` also if the buffer would be of the quota's own slab.
    #[inline]
    pub(crate) fn take_borrowed(quota: &Rc<Quota>, length: usize, keep: usize) -> Option<Self> {
        quota.take_borrowed(keep).map(|index| Self::at(quota, index, length))
    }

    /// The quota has just given out this index.
    #[inline]
    fn at(quota: &Rc<Quota>, index: u32, length: usize) -> Self {
        let (slab, number) = quota.locate(index);
        assert!(length <= slab.buffer_bytes);
        slab.references[number].set(1);
        let offset = slab.first_offset + number * slab.buffer_bytes;
        // SAFETY: `Slab::new` asserted that all its buffers lie inside the region.
        let start = unsafe { slab.region.start().add(offset) };
        Self(Buffer { quota: quota.clone(), start, index, length: length as u32 })
    }

    /// Divides an application's memory into buffers, and leaves what does not fill one. Each is
    /// handed out this once. The memory is dropped with the last handle to it or to its region.
    pub fn divide(
        memory: impl AsMut<[u8]> + Send + 'static,
        buffer_bytes: NonZeroU32,
    ) -> (Arc<Region>, Vec<Self>) {
        let (region, length) = (Arc::new(Region::lent(memory)), buffer_bytes.get());
        let count = (region.size_bytes() / length as usize).min(i32::MAX as usize);
        let quota = Quota::whole(Slab::new(&region, 0, length as usize, count));
        let buffers = std::iter::from_fn(|| Self::take(&quota, length as usize, 0)).collect();
        (region, buffers)
    }

    pub fn is_in(&self, region: &Arc<Region>) -> bool {
        self.0.is_in(region)
    }

    pub fn is_scarce(&self) -> bool {
        self.0.is_scarce()
    }

    pub fn freeze(self) -> Buffer {
        self.0
    }

    /// Can only shorten.
    pub fn truncate(&mut self, length: usize) {
        self.0.length = length.min(self.0.length as usize) as u32;
    }

    /// Where a card, the kernel or a thread may write. Until it is done, keep this handle and do
    /// not look at the bytes.
    pub fn as_raw(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.0.start, self.0.length as usize)
    }
}

impl Deref for BufferMut {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for BufferMut {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: valid as for `Buffer`, and exclusive: a region is divided once, a `BufferMut` is
        // made only as the one handle to its index, and it cannot be cloned.
        unsafe { self.as_raw().as_mut() }
    }
}
