//! Wakes a core that may be asleep, at no cost to one that is not.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use rustix::event::{EventfdFlags, eventfd};

/// Each side writes, fences, then reads what the other writes: the producer its work and then the
/// flag, the core the flag and then its queues. So one of them always sees the other.
#[derive(Debug)]
pub struct Waker {
    is_armed: AtomicBool,
    /// Watched edge-triggered, so it never needs to be read.
    event: OwnedFd,
}

impl Waker {
    pub(crate) fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { is_armed: AtomicBool::new(false), event })
    }

    /// Call after publishing work.
    pub fn wake(&self) {
        fence(Ordering::SeqCst);
        if self.is_armed.load(Ordering::Relaxed) && self.is_armed.swap(false, Ordering::Relaxed) {
            rustix::io::write(&self.event, &1u64.to_ne_bytes()).expect("under 2^64 wake-ups");
        }
    }

    pub(crate) fn set_armed(&self, armed: bool) {
        self.is_armed.store(armed, Ordering::Relaxed);
    }

    pub(crate) fn event(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// Tells an endpoint, without a system call on its core, that its peer is gone.
#[derive(Debug)]
pub(crate) struct Severance {
    has_happened: AtomicBool,
    waker: Arc<Waker>,
}

impl Severance {
    pub(crate) fn new(waker: &Arc<Waker>) -> Arc<Self> {
        Self { has_happened: AtomicBool::new(false), waker: waker.clone() }.into()
    }

    pub(crate) fn announce(&self) {
        self.has_happened.store(true, Ordering::Release);
        self.waker.wake();
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn wakes(&self, waker: &Arc<Waker>) -> bool {
        Arc::ptr_eq(&self.waker, waker)
    }

    pub(crate) fn has_happened(&self) -> bool {
        self.has_happened.load(Ordering::Acquire)
    }
}
