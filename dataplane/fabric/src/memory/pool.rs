//! Fixed buffers in three sizes, counted by reference.
//!
//! Whoever lets a card, the kernel or a thread touch a buffer keeps a handle to it meanwhile. So a
//! buffer returns to its pool exactly once, and only when nothing can reach it any more.

use std::cell::{Cell, RefCell};
use std::io;
use std::num::NonZeroU32;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use super::Region;

pub const BUFFER_BYTES_MAX: usize = 128 << 10;
pub const SMALL_BUFFER_BYTES: usize = 4 << 10;
pub const POOL_BYTES_MIN: usize = 16 << 20;
/// What a relay keeps for one client: six large payloads at a time besides the reserve.
pub const CLIENT_POOL_BYTES: usize = 4 << 20;
const BACKLOG_BYTES: usize = 128 << 20;
/// As [`CLASSES`]. The middle size is that of databases' pages.
const BACKLOG_CLASSES: [(usize, usize); 3] =
    [(SMALL_BUFFER_BYTES, 4), (16 << 10, 5), (BUFFER_BYTES_MAX, 7)];
/// The most buffers above the smallest size that an endpoint keeps for a peer that takes nothing.
/// The volume needs the rest to go on without that peer.
pub(crate) const LARGE_SENDS_MAX: usize = 24;

/// Each size, and the sixteenths of the pool that it gets.
const CLASSES: [(usize, usize); 3] =
    [(SMALL_BUFFER_BYTES, 7), (32 << 10, 2), (BUFFER_BYTES_MAX, 7)];

/// Buffers of each size that [`Pool::keeping_reserve`] leaves: one for each replica, and one more.
const RESERVE: usize = 8;

/// The memory of a pool, before it moves to its core.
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

    /// How many buffers of the smallest size the pool will have.
    pub fn small_buffers(&self) -> usize {
        buffer_count(self.0.size_bytes(), CLASSES[0])
    }
}

fn buffer_count(pool_bytes: usize, (buffer_bytes, sixteenths): (usize, usize)) -> usize {
    pool_bytes / 16 * sixteenths / buffer_bytes
}

#[derive(Debug)]
struct Class {
    region: Arc<Region>,
    first_offset: usize,
    buffer_bytes: usize,
    references: Box<[Cell<u32>]>,
    /// A stack, so that the next buffer out is the one most likely to be in the cache.
    free: RefCell<Vec<u32>>,
}

/// A handle to one core's buffers for one volume. Clones share them.
#[derive(Clone, Debug)]
pub struct Pool {
    classes: [Rc<Class>; 3],
    keep: usize,
}

impl Pool {
    pub fn new(Arena(region): Arena) -> Self {
        Self::with_classes(&region, CLASSES)
    }

    fn with_classes(region: &Arc<Region>, classes: [(usize, usize); 3]) -> Self {
        let mut next_offset = 0;
        let classes = classes.map(|class @ (buffer_bytes, _)| {
            let count = buffer_count(region.size_bytes(), class);
            let first_offset = next_offset;
            next_offset += count * buffer_bytes;
            Rc::new(Class {
                region: region.clone(),
                first_offset,
                buffer_bytes,
                references: vec![Cell::new(0); count].into(),
                free: RefCell::new((0..count as u32).rev().collect()),
            })
        });
        assert!(next_offset <= region.size_bytes());
        Self { classes, keep: 0 }
    }

    /// A handle that leaves the last few buffers of each size. Use it to admit new work, so that
    /// work in progress can always finish.
    #[must_use]
    pub fn keeping_reserve(&self) -> Self {
        Self { classes: self.classes.clone(), keep: RESERVE }
    }

    /// A handle for work that must get past the clients, and yet may never finish.
    #[must_use]
    pub fn keeping_half_reserve(&self) -> Self {
        Self { classes: self.classes.clone(), keep: RESERVE / 2 }
    }

    /// A page-aligned buffer with old content. `None` if none of that size is free.
    pub fn allocate(&self, length: usize) -> Option<BufferMut> {
        let class = self.classes.iter().find(|class| length <= class.buffer_bytes)?;
        let mut free = class.free.borrow_mut();
        let index = if free.len() > self.keep { free.pop()? } else { return None };
        class.references[index as usize].set(1);
        let offset = class.first_offset + index as usize * class.buffer_bytes;
        // SAFETY: `with_classes` asserted that every class lies inside the region.
        let start = unsafe { class.region.start().add(offset) };
        Some(BufferMut(Buffer { class: class.clone(), start, index, length: length as u32 }))
    }

    pub fn copy_of(&self, bytes: &[u8]) -> Option<Buffer> {
        let mut buffer = self.allocate(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Some(buffer.freeze())
    }

    pub fn buffers_in_use(&self) -> usize {
        self.classes.iter().map(|class| class.references.len() - class.free.borrow().len()).sum()
    }

    pub fn region(&self) -> &Arc<Region> {
        &self.classes[0].region
    }
}

/// One core's memory for the writes that stalled replicas have missed. It is registered nowhere, and
/// takes pages only while it is in use.
#[derive(Clone, Debug)]
pub struct Backlog {
    pool: Pool,
    has_pages: Rc<Cell<bool>>,
}

impl Backlog {
    pub fn new() -> io::Result<Self> {
        let pool = Pool::with_classes(&Arc::new(Region::ordinary(BACKLOG_BYTES)?), BACKLOG_CLASSES);
        Ok(Self { pool, has_pages: Rc::default() })
    }

    pub fn copy_of(&self, bytes: &[u8]) -> Option<Buffer> {
        self.has_pages.set(true);
        self.pool.copy_of(bytes)
    }

    pub fn holds(&self, buffer: &Buffer) -> bool {
        buffer.is_in(self.pool.region())
    }

    pub fn release_if_empty(&self) {
        if self.has_pages.get() && self.pool.buffers_in_use() == 0 {
            self.has_pages.set(false);
            // SAFETY: only a buffer can reach the memory, since the region is never handed out.
            unsafe { self.pool.region().release() };
        }
    }
}

/// Bytes that no longer change. Clones share them.
#[derive(Debug)]
pub struct Buffer {
    class: Rc<Class>,
    start: NonNull<u8>,
    index: u32,
    length: u32,
}

impl Buffer {
    fn references(&self) -> &Cell<u32> {
        &self.class.references[self.index as usize]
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
        Arc::ptr_eq(&self.class.region, region)
    }

    pub(crate) fn is_large(&self) -> bool {
        self.len() > SMALL_BUFFER_BYTES
    }

    /// Whether most of its pool's buffers of its size are in use.
    pub fn is_scarce(&self) -> bool {
        self.class.free.borrow().len() < RESERVE + self.class.references.len() / 4
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        self.references().set(self.references().get().checked_add(1).expect("under 2^32 clones"));
        Self { class: self.class.clone(), ..*self }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.references().set(self.references().get() - 1);
        if self.references().get() == 0 {
            self.class.free.borrow_mut().push(self.index);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is inside the region, which `class` keeps mapped and which began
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
    /// Divides an application's memory into buffers, and leaves what does not fill one. Each is
    /// handed out this once. The memory is dropped with the last handle to it or to its region.
    pub fn divide(
        memory: impl AsMut<[u8]> + Send + 'static,
        buffer_bytes: NonZeroU32,
    ) -> (Arc<Region>, Vec<Self>) {
        let (region, length) = (Arc::new(Region::lent(memory)), buffer_bytes.get());
        let count = u32::try_from(region.size_bytes() / length as usize).unwrap_or(u32::MAX);
        let class = Rc::new(Class {
            region: region.clone(),
            first_offset: 0,
            buffer_bytes: length as usize,
            references: vec![Cell::new(1); count as usize].into(),
            free: RefCell::new(Vec::with_capacity(count as usize)),
        });
        let buffer = |index: u32| {
            // SAFETY: `count` whole buffers fit in the region.
            let start = unsafe { region.start().add(index as usize * length as usize) };
            Self(Buffer { class: class.clone(), start, index, length })
        };
        let buffers = (0..count).map(buffer).collect();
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

#[cfg(test)]
mod tests {
    use super::*;

    fn pool() -> Pool {
        Pool::new(Arena::new(POOL_BYTES_MIN + 12345).unwrap())
    }

    #[test]
    fn buffers_are_aligned_disjoint_and_inside_the_region() {
        let pool = pool();
        let all = CLASSES.map(|(bytes, _)| std::iter::from_fn(|| pool.allocate(bytes)).collect());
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
    fn a_backlog_gives_its_pages_back_only_when_no_buffer_is_left() {
        let backlog = Backlog::new().unwrap();
        let buffer = backlog.copy_of(b"block").unwrap();
        backlog.release_if_empty();
        assert_eq!(&*buffer, b"block");
        drop(buffer);
        backlog.release_if_empty();
        assert_eq!(*backlog.pool.allocate(5).unwrap(), [0; 5]);
    }

    #[test]
    fn the_reserve_is_left_for_the_full_handle() {
        let pool = pool();
        let admission = pool.keeping_reserve();
        let _taken: Vec<_> = std::iter::from_fn(|| admission.allocate(65536)).collect();
        let rest: Vec<_> = std::iter::from_fn(|| pool.allocate(65536)).collect();
        assert_eq!(rest.len(), RESERVE);
    }
}
