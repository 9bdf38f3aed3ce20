//! A mapped image, written around the cache with one fence for a batch.
//!
//! A copy that meets a page which the file cannot supply returns false. What it was to do must then
//! be done by a system call, which can say what is wrong, and the map must be restored.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use crate::bus_guard::BusGuard;
use crate::{SharedMap, streaming};

const PAGE_BYTES: usize = 4096;

#[derive(Debug)]
pub struct ImageMap {
    map: SharedMap,
    guard: BusGuard,
    /// A bit for each page that has been written since the last fence, by its number's remainder.
    unfenced: Cell<u64>,
    /// The part that a fault has cut off from the file. While there is one, every copy fails.
    lost: Option<Range<usize>>,
}

impl ImageMap {
    pub fn new(file: impl AsFd, length: usize) -> io::Result<Self> {
        SharedMap::new(file, length).map(Self::of)
    }

    pub fn of(map: SharedMap) -> Self {
        Self { map, guard: BusGuard::install(), unfenced: Cell::new(0), lost: None }
    }

    pub fn length(&self) -> usize {
        self.map.length()
    }

    /// A handle that keeps the mapping, and through which another thread can release its pages.
    pub fn share(&self) -> SharedMap {
        self.map.clone()
    }

    /// After a copy has failed, puts the file behind the whole map again.
    #[inline]
    pub fn restore(&mut self, file: impl AsFd) {
        if let Some(lost) = self.lost.clone() {
            self.settle();
            if self.map.map_file(file, lost.start, lost.len()).is_ok() {
                self.lost = None;
            }
        }
    }

    /// Until the next [`settle`](Self::settle), other threads and the kernel may see old bytes.
    #[must_use]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) -> bool {
        let count = (offset % PAGE_BYTES + bytes.len()).div_ceil(PAGE_BYTES).clamp(1, 64);
        let pages = (u64::MAX >> (64 - count)).rotate_left((offset / PAGE_BYTES % 64) as u32);
        if self.unfenced.get() & pages != 0 {
            self.settle();
        }
        self.unfenced.set(self.unfenced.get() | pages);
        self.guarded(offset, bytes.len(), |map| {
            // SAFETY: the range is mapped, and nothing borrows from it. Each way to these bytes
            // fences first. Like another process, another thread can only get old content.
            unsafe { streaming::copy(bytes, map.address_of(offset, bytes.len()).as_ptr()) }
        })
    }

    #[inline]
    pub fn prefetch(&self, offset: usize, length: usize) {
        self.map.prefetch(offset, length);
    }

    /// Stores little-endian words at its start, each whole and in order.
    #[must_use]
    #[inline]
    pub fn write_words<const COUNT: usize>(&mut self, words: [u64; COUNT]) -> bool {
        self.settle();
        self.guarded(0, size_of_val(&words), |map| {
            for (index, word) in words.into_iter().enumerate() {
                map.store(index * size_of::<u64>(), word.to_le(), Ordering::Release);
            }
        })
    }

    #[must_use]
    pub fn read(&mut self, offset: usize, bytes: &mut [u8]) -> bool {
        self.settle();
        self.guarded(offset, bytes.len(), |map| map.copy_out(offset, bytes))
    }

    #[must_use]
    pub fn zero(&mut self, offset: usize, length: usize) -> bool {
        self.settle();
        self.guarded(offset, length, |map| map.zero(offset, length))
    }

    /// Addresses to give the kernel advice about.
    pub fn part(&self, offset: usize, length: usize) -> NonNull<[u8]> {
        self.settle();
        self.map.part(offset, length)
    }

    /// Shows every write so far to other threads and the kernel.
    #[inline]
    pub fn settle(&self) {
        if self.unfenced.take() != 0 {
            streaming::fence();
        }
    }

    #[inline]
    fn guarded(&mut self, offset: usize, length: usize, copy: impl FnOnce(&SharedMap)) -> bool {
        if self.lost.is_some() {
            return false;
        }
        // SAFETY: the map lends nothing, and neither does a clone of it.
        let survived =
            unsafe { self.guard.survive(self.map.part(offset, length), || copy(&self.map)) };
        if !survived {
            self.lost = Some(self.guard.pages(offset..offset + length).start..offset + length);
        }
        survived
    }
}

impl Drop for ImageMap {
    fn drop(&mut self) {
        self.settle();
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use rustix::fs::{MemfdFlags, memfd_create};
    use rustix::mm::{Advice, madvise};

    use super::*;
    use crate::{HUGE_PAGE_BYTES, collapse};

    const SIZE: usize = HUGE_PAGE_BYTES;

    fn image() -> File {
        let file = File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(SIZE as u64).unwrap();
        file
    }

    #[test]
    fn a_copy_past_the_end_fails_and_leaves_the_file_mapped() {
        let file = image();
        let mut map = ImageMap::new(&file, SIZE).unwrap();
        for (offset, length) in [(65536, 4096), (65536 - 512, 1024), (0, 128 << 10), (SIZE - 7, 7)]
        {
            let mut bytes = vec![1; length];
            file.set_len(65536).unwrap();
            assert!(!map.write(offset, &bytes));
            assert!(!map.write(0, &[1]), "nothing is copied until the map is restored");
            map.restore(&file);
            assert!(!map.read(offset, &mut bytes));
            map.restore(&file);
            assert!(!map.zero(offset, length));
            map.restore(&file);

            file.set_len(SIZE as u64).unwrap();
            file.write_all_at(&vec![2; length], offset as u64).unwrap();
            assert!(map.read(offset, &mut bytes) && bytes == vec![2; length]);
            assert!(map.write(offset, &vec![3; length]));
            map.settle();
            file.read_exact_at(&mut bytes, offset as u64).unwrap();
            assert_eq!(bytes, vec![3; length]);
        }
    }

    #[test]
    fn a_map_grows_without_a_descriptor() {
        let (file, mut bytes) = (image(), [0; 3]);
        let mut map = ImageMap::new(file.try_clone().unwrap(), 512).unwrap();
        assert!(map.write(0, b"old"));
        map = ImageMap::of(map.share().with_length(SIZE).unwrap());
        assert!(map.write(SIZE - 3, b"new"));
        map.share().release_pages();
        assert!(map.read(0, &mut bytes) && bytes == *b"old");
        file.read_exact_at(&mut bytes, SIZE as u64 - 3).unwrap();
        assert_eq!(bytes, *b"new");
    }

    #[test]
    fn advice_past_the_end_raises_no_signal() {
        let file = image();
        let map = ImageMap::new(&file, SIZE).unwrap();
        file.set_len(0).unwrap();
        let part = map.part(0, SIZE);
        collapse(part);
        // SAFETY: the range is mapped, and this advice changes no content.
        unsafe { madvise(part.as_ptr().cast(), SIZE, Advice::LinuxPopulateWrite) }.unwrap_err();
        assert_eq!(file.metadata().unwrap().len(), 0);
    }

    /// The test runs itself again, to be the process that dies.
    #[test]
    fn any_other_bus_error_still_ends_the_process() {
        const CAUSE: &str = "TERCET_TEST_BUS_ERROR";
        let Ok(cause) = std::env::var(CAUSE) else {
            for cause in ["fault", "signal"] {
                let mut child = Command::new(std::env::current_exe().unwrap());
                child.arg("any_other_bus_error_still_ends_the_process").env(CAUSE, cause);
                assert_eq!(child.output().unwrap().status.signal(), Some(libc::SIGBUS), "{cause}");
            }
            return;
        };
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)
            .unwrap();
        let file = image();
        let mut map = ImageMap::new(&file, SIZE).unwrap();
        file.set_len(0).unwrap();
        assert!(!map.zero(0, 512));
        map.restore(&file);
        if cause == "fault" {
            map.map.zero(0, 512);
        } else {
            // SAFETY: it touches no memory.
            unsafe { libc::raise(libc::SIGBUS) };
        }
    }
}
