//! A file mapped into memory, which other processes may change at any moment.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

/// No reference to the plain bytes is ever made: they are copied in or out, once, so that a writer
/// elsewhere can spoil the copy's content but nothing else. Every method checks its range.
///
/// Touching a page that the file cannot supply raises SIGBUS. Seal the file or reserve its space.
#[derive(Debug)]
pub struct SharedMap {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: the mapping belongs to no thread. It is not Sync, so one thread copies at a time.
unsafe impl Send for SharedMap {}

impl SharedMap {
    pub fn new(file: impl AsFd, length: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let start = unsafe { mmap(null_mut(), length, access, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap never chooses 0"), length })
    }

    /// # Panics
    /// If the range is not inside the mapping.
    pub fn address_of(&self, offset: usize, length: usize) -> NonNull<u8> {
        assert!(offset <= self.length && length <= self.length - offset);
        // SAFETY: the offset was just checked to be inside the mapping.
        unsafe { self.start.add(offset) }
    }

    pub fn copy_in(&self, offset: usize, bytes: &[u8]) {
        let target = self.address_of(offset, bytes.len()).as_ptr();
        // SAFETY: the range is mapped, and `bytes` cannot lie in it, as nothing borrows from it.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    pub fn copy_out(&self, offset: usize, bytes: &mut [u8]) {
        let source = self.address_of(offset, bytes.len()).as_ptr();
        // SAFETY: as in `copy_in`; any bit pattern is a valid byte.
        unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    pub fn zero(&self, offset: usize, length: usize) {
        // SAFETY: the range is mapped and writable.
        unsafe { self.address_of(offset, length).write_bytes(0, length) }
    }

    /// The word at this offset. Do not also copy in or out of it.
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(size_of::<u64>()));
        // SAFETY: the word is mapped for as long as `self` lives, and aligned, as the mapping is.
        // An atomic may change under a shared reference.
        unsafe { AtomicU64::from_ptr(self.address_of(offset, size_of::<u64>()).as_ptr().cast()) }
    }
}

impl Drop for SharedMap {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and every borrow of it has ended.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.length) };
    }
}
