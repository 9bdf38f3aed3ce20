//! An allocator that counts the calls of cores, and of other threads that ask to be watched.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
pub(crate) static CORES_SEEN: AtomicU64 = AtomicU64::new(0);

thread_local! {
    pub(crate) static IS_WATCHED: Cell<bool> = const { Cell::new(false) };
    /// While the thread runs code that stands in for hardware.
    pub(crate) static IS_EXEMPT: Cell<bool> = const { Cell::new(false) };
}

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged, and the counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut name = [0_u8; 16];
        // SAFETY: a thread's name has at most 16 bytes.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        if name.starts_with(b"core-") && !IS_WATCHED.replace(true) {
            CORES_SEEN.fetch_add(1, Relaxed);
        }
        ALLOCATIONS.fetch_add((IS_WATCHED.get() && !IS_EXEMPT.get()).into(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;
