//! Private, page-aligned memory, on huge pages where the machine has them.

use std::alloc::Layout;
use std::io;
use std::ptr::{NonNull, null_mut};

use super::lent::Lent;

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
}

// SAFETY: a region never touches its bytes, and any thread may unmap or drop them. Whoever uses the raw
// pointer answers for races.
unsafe impl Send for Region {}
// SAFETY: as for Send; the methods on a shared reference only read fields that never change.
unsafe impl Sync for Region {}

impl Region {
    pub(crate) fn huge(bytes: usize) -> io::Result<Self> {
        let layout = Self::layout(bytes)?;
        // hugepage-rs panics on a kernel without hugetlb, which it tells by this line.
        let has_hugetlb = std::fs::read_to_string("/proc/meminfo")
            .is_ok_and(|text| text.contains("Hugepagesize:"));
        // SAFETY: the layout's size is not zero.
        let reserved = has_hugetlb.then(|| unsafe { hugepage_rs::alloc(layout) });
        if let Some(start) = reserved.and_then(NonNull::new) {
            return Ok(Self { start, layout, backing: Backing::ReservedHugePages, _lent: None });
        }
        let region = Self::ordinary(bytes)?;
        // SAFETY: the range is our own mapping, and this advice changes no content. It fails only
        // where transparent huge pages are off, and then small pages do.
        unsafe { libc::madvise(region.start.as_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
        Ok(region)
    }

    pub(crate) fn ordinary(bytes: usize) -> io::Result<Self> {
        let layout = Self::layout(bytes)?;
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses the address, so no existing memory is replaced.
        let start = unsafe { libc::mmap(null_mut(), bytes, access, kind, -1, 0) };
        match NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED) {
            Some(start) => Ok(Self { start, layout, backing: Backing::Transparent, _lent: None }),
            None => Err(io::Error::last_os_error()),
        }
    }

    pub(super) fn lent(owner: impl AsMut<[u8]> + Send + 'static) -> Self {
        let (lent, bytes) = Lent::new(owner);
        let layout = Layout::array::<u8>(bytes.len()).expect("it exists");
        Self { start: bytes.cast(), layout, backing: Backing::Lent, _lent: Some(lent) }
    }

    fn layout(bytes: usize) -> io::Result<Layout> {
        assert!(bytes > 0);
        Layout::from_size_align(bytes, PAGE_BYTES).map_err(io::Error::other)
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
