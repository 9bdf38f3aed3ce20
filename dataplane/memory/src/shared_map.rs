//! A file mapped into memory, which other processes may change at any moment.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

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
///
/// It takes one of the process's mappings, which its clones share. It keeps the file open, and so its
/// lock, without a descriptor.
#[derive(Clone, Debug)]
pub struct SharedMap {
    start: NonNull<u8>,
    length: usize,
    _addresses: Arc<Addresses>,
}

// SAFETY: the mapping belongs to no thread. It is not Sync, so one thread copies at a time through
// each handle. What a clone does to the bytes, another process could do too.
unsafe impl Send for SharedMap {}

/// A range of addresses, which is unmapped when this is dropped.
#[derive(Debug)]
struct Addresses(NonNull<[u8]>);

// SAFETY: it gives no access to the bytes.
unsafe impl Send for Addresses {}
// SAFETY: as above.
unsafe impl Sync for Addresses {}

impl Drop for Addresses {
    fn drop(&mut self) {
        // SAFETY: the range is this value's alone, and every map that used it has been dropped.
        _ = unsafe { munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

impl SharedMap {
    pub fn new(file: impl AsFd, length: usize) -> io::Result<Self> {
        let map = Self::reserve(length)?;
        map.map_file(file, 0, length)?;
        Ok(map)
    }

    /// Takes addresses with nothing behind them yet. They start where a huge page does, if one fits.
    fn reserve(length: usize) -> io::Result<Self> {
        // SAFETY: it touches no memory.
        let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let alignment = if length < HUGE_PAGE_BYTES { page_bytes } else { HUGE_PAGE_BYTES };
        let (kept, spare) = (length.next_multiple_of(page_bytes), alignment - page_bytes);
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let base = unsafe {
            mmap_anonymous(null_mut(), kept + spare, ProtFlags::empty(), MapFlags::PRIVATE)?
        };
        let base = NonNull::new(base.cast::<u8>()).expect("mmap never chooses 0");
        let before = base.addr().get().wrapping_neg() % alignment;
        let part = |offset, length| {
            // SAFETY: each offset below lies within what has just been mapped, or at its end.
            Addresses(NonNull::slice_from_raw_parts(unsafe { base.add(offset) }, length))
        };
        // The ends would each count as a mapping, of which a process may have only so many.
        drop((part(0, before), part(before + kept, spare - before)));
        let addresses = part(before, kept);
        Ok(Self { start: addresses.0.cast(), length, _addresses: addresses.into() })
    }

    pub(crate) fn length(&self) -> usize {
        self.length
    }

    /// Maps the same file again with another length, which needs no descriptor.
    pub fn with_length(&self, length: usize) -> io::Result<Self> {
        let map = Self::reserve(length)?;
        let (from, to) = (self.start.as_ptr().cast(), map.start.as_ptr().cast::<libc::c_void>());
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: with an old length of 0, mremap(2) leaves a shared mapping as it is and makes a
        // second one. That replaces only addresses that have just been reserved.
        if unsafe { libc::mremap(from, 0, length, flags, to) } == libc::MAP_FAILED {
            let cause = io::Error::last_os_error();
            // The kernel may have freed the addresses already, and given them to somebody else.
            std::mem::forget(map);
            return Err(cause);
        }
        Ok(map)
    }

    /// Takes the file's pages out of the process, until they are touched again. They keep their content.
    pub fn release_pages(&self) {
        // SAFETY: the range is mapped, and nothing borrows from it.
        _ = unsafe { madvise(self.start.as_ptr().cast(), self.length, Advice::LinuxDontNeed) };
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
