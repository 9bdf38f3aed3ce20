//! Wakes a core that may be asleep, at no cost to one that is not.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};

use rustix::event::{EventfdFlags, eventfd};

/// Each side writes, fences, then reads what the other writes: the producer its work and then the
/// flag, the core the flag and then its queues. So one of them always sees the other.
#[derive(Debug)]
pub struct Waker {
    is_armed: AtomicBool,
    /// Something rare has happened that raises no wake flag of its own, so all are to be raised.
    is_alarmed: AtomicBool,
    /// Watched edge-triggered, so it never needs to be read.
    event: OwnedFd,
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { is_armed: AtomicBool::new(false), is_alarmed: AtomicBool::new(false), event })
    }

    /// Call after publishing work.
    pub fn wake(&self) {
        fence(Ordering::SeqCst);
        if self.is_armed.load(Ordering::Relaxed) && self.is_armed.swap(false, Ordering::Relaxed) {
            rustix::io::write(&self.event, &1u64.to_ne_bytes()).expect("under 2^64 wake-ups");
        }
    }

    /// Wakes the core, and has it raise the wake flags of all its endpoints.
    pub fn raise_alarm(&self) {
        self.is_alarmed.swap(true, Ordering::Release);
        self.wake();
    }

    pub fn take_alarm(&self) -> bool {
        self.is_alarmed.load(Ordering::Relaxed) && self.is_alarmed.swap(false, Ordering::Acquire)
    }

    pub fn set_armed(&self, armed: bool) {
        self.is_armed.store(armed, Ordering::Relaxed);
    }

    pub fn event(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}
