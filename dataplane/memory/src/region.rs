//! Private, page-aligned memory, on huge pages where the machine has them.

use std::alloc::Layout;
use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use crate::lent::Lent;

const PAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    ReservedHugePages,
    /// Ordinary memory, which the kernel is asked to back with transparent huge pages.
    Transparent,
    /// An application's own, with any alignment and content.
    Lent,
}

/// Initialised memory that stays at one address. It hands out only a raw pointer.
#[derive(Debug)]
pub struct Region {
    start: NonNull<u8>,
    layout: Layout,
    backing: Backing,
    _lent: Option<Lent>,
    is_claimed: AtomicBool,
    pages: AtomicU8,
}

// What may happen to a region's pages.
const RELEASABLE: u8 = 0;
const BEING_RELEASED: u8 = 1;
const PINNED: u8 = 2;

// SAFETY: a region never touches its bytes, and any thread may unmap or drop them. Whoever uses the raw
// pointer answers for races.
unsafe impl Send for Region {}
// SAFETY: as for Send; the methods on a shared reference only read fields that never change, or are atomic.
unsafe impl Sync for Region {}

impl Region {
    pub fn huge(bytes: usize) -> io::Result<Self> {
        let layout = Self::layout(bytes)?;
        let meminfo = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
        // SAFETY: the layout's size is not zero.
        let reserved =
            fills_a_reserved_page(&meminfo, bytes).then(|| unsafe { hugepage_rs::alloc(layout) });
        if let Some(start) = reserved.and_then(NonNull::new) {
            return Ok(Self::at(start, layout, Backing::ReservedHugePages, None));
        }
        let region = Self::ordinary(bytes)?;
        // SAFETY: the range is our own mapping, and this advice changes no content. It fails only
        // where transparent huge pages are off, and then small pages do.
        unsafe { libc::madvise(region.start.as_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
        Ok(region)
    }

    pub fn ordinary(bytes: usize) -> io::Result<Self> {
        Self::map(bytes, 0)
    }

    /// For memory that is seldom touched. Thousands of these together may exceed the machine's.
    pub(crate) fn seldom_used(bytes: usize) -> io::Result<Self> {
        Self::map(bytes, libc::MAP_NORESERVE)
    }

    fn map(bytes: usize, flags: i32) -> io::Result<Self> {
        let layout = Self::layout(bytes)?;
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | flags);
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let start = unsafe { libc::mmap(null_mut(), bytes, access, kind, -1, 0) };
        match NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED) {
            Some(start) => Ok(Self::at(start, layout, Backing::Transparent, None)),
            None => Err(io::Error::last_os_error()),
        }
    }

    pub(crate) fn lent(owner: impl AsMut<[u8]> + Send + 'static) -> Self {
        let (lent, bytes) = Lent::new(owner);
        let layout = Layout::array::<u8>(bytes.len()).expect("it exists");
        Self::at(bytes.cast(), layout, Backing::Lent, Some(lent))
    }

    fn at(start: NonNull<u8>, layout: Layout, backing: Backing, lent: Option<Lent>) -> Self {
        let (is_claimed, pages) = (AtomicBool::new(false), AtomicU8::new(RELEASABLE));
        Self { start, layout, backing, _lent: lent, is_claimed, pages }
    }

    /// Call before dividing a region that several could reach, since each would hand out the same bytes.
    ///
    /// # Panics
    /// The second time.
    pub(crate) fn claim(&self) {
        assert!(!self.is_claimed.swap(true, Ordering::Relaxed), "a region is divided once");
    }

    fn layout(bytes: usize) -> io::Result<Layout> {
        assert!(bytes > 0);
        Layout::from_size_align(bytes, PAGE_BYTES).map_err(io::Error::other)
    }

    /// Asks for its pages to lie on this NUMA node, if that has room. It binds only pages that have
    /// not been touched or registered yet.
    pub fn prefer_node(&self, node: u32) -> io::Result<()> {
        const WORD_BITS: usize = libc::c_ulong::BITS as usize;
        let node = node as usize;
        let mut mask: Vec<libc::c_ulong> = vec![0; node / WORD_BITS + 1];
        mask[node / WORD_BITS] = 1 << (node % WORD_BITS);
        // The kernel reads one bit less than it is told.
        let (start, bits) = (self.start.as_ptr(), mask.len() * WORD_BITS + 1);
        // SAFETY: the mask has that many bits, and a policy changes no content.
        let result = unsafe {
            libc::syscall(
                libc::SYS_mbind,
                start,
                self.size_bytes(),
                libc::MPOL_PREFERRED,
                mask.as_ptr(),
                bits,
                0,
            )
        };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Call before a card or a ring registers it, since either would go on using released pages.
    pub fn pin(&self) {
        let pin =
            || self.pages.compare_exchange(RELEASABLE, PINNED, Ordering::AcqRel, Ordering::Acquire);
        while pin() == Err(BEING_RELEASED) {
            std::thread::yield_now();
        }
    }

    /// Gives its pages back to the kernel, which makes them zeros, unless it has been pinned.
    ///
    /// # Safety
    /// Nothing is using the memory.
    pub(crate) unsafe fn release(&self) {
        let (success, failure) = (Ordering::AcqRel, Ordering::Acquire);
        if self.pages.compare_exchange(RELEASABLE, BEING_RELEASED, success, failure).is_ok() {
            // SAFETY: the caller's promise.
            unsafe {
                libc::madvise(self.start.as_ptr().cast(), self.size_bytes(), libc::MADV_DONTNEED)
            };
            self.pages.store(RELEASABLE, Ordering::Release);
        }
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn size_bytes(&self) -> usize {
        self.layout.size()
    }

    pub fn backing(&self) -> Backing {
        self.backing
    }
}

/// hugepage-rs rounds up to the default size, which may be 1 GiB, and panics on a kernel without one.
fn fills_a_reserved_page(meminfo: &str, bytes: usize) -> bool {
    let size = meminfo.lines().find_map(|line| line.strip_prefix("Hugepagesize:"));
    let kibibytes = size.and_then(|size| size.trim().strip_suffix(" kB")?.parse::<usize>().ok());
    kibibytes.is_some_and(|kibibytes| (1..=bytes >> 10).contains(&kibibytes))
}

impl Drop for Region {
    fn drop(&mut self) {
        let start = self.start.as_ptr();
        // SAFETY: each arm frees what its constructor mapped, with the same size. Everything that
        // points into a region holds an `Arc` of it, so nothing is left to use the memory.
        unsafe {
            match self.backing {
                Backing::ReservedHugePages => hugepage_rs::dealloc(start, self.layout),
                Backing::Transparent => _ = libc::munmap(start.cast(), self.layout.size()),
                Backing::Lent => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_takes_no_reserved_page_that_is_larger_than_itself() {
        let fills =
            |line: &str, bytes| fills_a_reserved_page(&format!("Hugetlb: 0 kB\n{line}\n"), bytes);
        assert!(fills("Hugepagesize:       2048 kB", 4 << 20));
        assert!(!fills("Hugepagesize:    1048576 kB", 16 << 20));
        assert!(fills("Hugepagesize:    1048576 kB", 1 << 30));
        assert!(!fills("", 1 << 30));
    }
}
