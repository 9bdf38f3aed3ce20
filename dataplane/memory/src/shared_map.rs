//! A file mapped into memory, which other processes may change at any moment.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;
/// From Linux 6.1. The libc crate has it only for glibc.
const MADV_COLLAPSE: i32 = 25;

/// Asks for huge pages behind a part of a map of a file in memory, which allocates all of that part.
/// It blocks. A kernel that cannot do it leaves the part as it was.
pub fn collapse(part: NonNull<[u8]>) {
    // SAFETY: this advice changes no content and no address, whatever lies there.
    unsafe { libc::madvise(part.as_ptr().cast(), part.len(), MADV_COLLAPSE) };
}

/// No reference to the plain bytes is ever made: they are copied in or out, once, so that a writer
/// elsewhere can spoil the copy's content but nothing else. Every method checks its range.
///
/// Touching a page that the file cannot supply raises SIGBUS. Seal the file or reserve its space.
#[derive(Debug)]
pub struct SharedMap {
    start: NonNull<u8>,
    length: usize,
    /// Addresses around it too, so that it can start where a huge page does.
    reserved: NonNull<[u8]>,
}

// SAFETY: the mapping belongs to no thread. It is not Sync, so one thread copies at a time.
unsafe impl Send for SharedMap {}

impl SharedMap {
    pub fn new(file: impl AsFd, length: usize) -> io::Result<Self> {
        let room = length.next_multiple_of(HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES;
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let base =
            unsafe { mmap_anonymous(null_mut(), room, ProtFlags::empty(), MapFlags::PRIVATE)? };
        let base = NonNull::new(base.cast::<u8>()).expect("mmap never chooses 0");
        // SAFETY: there is a huge page of addresses to spare.
        let start = unsafe { base.add(base.addr().get().wrapping_neg() % HUGE_PAGE_BYTES) };
        let map = Self { start, length, reserved: NonNull::slice_from_raw_parts(base, room) };
        map.map_file(file, 0, length)?;
        Ok(map)
    }

    /// Puts the file behind a part that starts at a page. After an error, do not touch that part.
    pub(crate) fn map_file(&self, file: impl AsFd, offset: usize, length: usize) -> io::Result<()> {
        let start = self.address_of(offset, length).as_ptr().cast();
        let (access, kind) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: this replaces only addresses that `new` reserved, and nothing borrows from them.
        unsafe { mmap(start, length, access, kind, file, offset as u64)? };
        Ok(())
    }

    /// # Panics
    /// If the range is not inside the mapping.
    #[inline]
    pub fn address_of(&self, offset: usize, length: usize) -> NonNull<u8> {
        assert!(offset <= self.length && length <= self.length - offset);
        // SAFETY: the offset was just checked to be inside the mapping.
        unsafe { self.start.add(offset) }
    }

    pub fn part(&self, offset: usize, length: usize) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.address_of(offset, length), length)
    }

    #[inline]
    pub fn copy_in(&self, offset: usize, bytes: &[u8]) {
        let target = self.address_of(offset, bytes.len()).as_ptr();
        // SAFETY: the range is mapped, and `bytes` cannot lie in it, as nothing borrows from it.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    #[inline]
    pub fn copy_out(&self, offset: usize, bytes: &mut [u8]) {
        let source = self.address_of(offset, bytes.len()).as_ptr();
        // SAFETY: as in `copy_in`; any bit pattern is a valid byte.
        unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Starts to fetch the first page of a range that will soon be copied.
    #[inline]
    pub fn prefetch(&self, offset: usize, length: usize) {
        super::streaming::prefetch_bytes(
            self.address_of(offset, length).as_ptr().cast(),
            length.min(4096),
        );
    }

    pub fn zero(&self, offset: usize, length: usize) {
        // SAFETY: the range is mapped and writable.
        unsafe { self.address_of(offset, length).write_bytes(0, length) }
    }

    #[inline]
    pub fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.word(offset).load(order)
    }

    #[inline]
    pub fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.word(offset).store(value, order);
    }

    #[inline]
    pub fn swap(&self, offset: usize, value: u64, order: Ordering) -> u64 {
        self.word(offset).swap(value, order)
    }

    /// Never lent out, since another thread could then use it during a copy to the same bytes.
    #[inline]
    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(size_of::<u64>()));
        // SAFETY: the word is mapped for as long as `self` lives, and aligned, as the mapping is.
        // An atomic may change under a shared reference.
        unsafe { AtomicU64::from_ptr(self.address_of(offset, size_of::<u64>()).as_ptr().cast()) }
    }
}

impl Drop for SharedMap {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` reserved, and every borrow of it has ended.
        _ = unsafe { munmap(self.reserved.as_ptr().cast(), self.reserved.len()) };
    }
}
