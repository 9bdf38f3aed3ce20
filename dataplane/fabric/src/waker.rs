//! Wakes a core that may be asleep, at no cost to one that is not.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, OnceLock};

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
    pub(crate) fn new() -> io::Result<Self> {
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

    pub(crate) fn take_alarm(&self) -> bool {
        self.is_alarmed.load(Ordering::Relaxed) && self.is_alarmed.swap(false, Ordering::Acquire)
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
pub(crate) struct DisconnectSignal {
    has_happened: AtomicBool,
    cause: OnceLock<Option<String>>,
    waker: Arc<Waker>,
}

impl DisconnectSignal {
    pub(crate) fn new(waker: &Arc<Waker>) -> Arc<Self> {
        Self { has_happened: AtomicBool::new(false), cause: OnceLock::new(), waker: waker.clone() }
            .into()
    }

    /// Without a cause, the peer closed the connection. The first cause counts.
    pub(crate) fn announce(&self, cause: Option<String>) {
        _ = self.cause.set(cause);
        self.has_happened.store(true, Ordering::Release);
        self.waker.is_alarmed.swap(true, Ordering::Release);
        self.waker.wake();
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn wakes(&self, waker: &Arc<Waker>) -> bool {
        Arc::ptr_eq(&self.waker, waker)
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn error(&self) -> crate::Error {
        self.cause.get().cloned().flatten().map_or(crate::Error::Closed, crate::Error::Rdma)
    }

    pub(crate) fn has_happened(&self) -> bool {
        self.has_happened.load(Ordering::Acquire)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;
    use std::thread;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::{Poller, PollerHandle, Wait};

    const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

    /// Two cores pass a count back and forth, as a core and the control thread pass mail.
    #[test]
    fn no_wake_up_is_lost_between_threads() {
        let (handles, count) = ([(); 2].map(|()| PollerHandle::new().unwrap()), AtomicU64::new(0));
        let play = |side: usize| {
            let mut poller = Poller::new(&handles[side]).unwrap();
            for turn in (side as u64..200_000).step_by(2) {
                let is_due = || count.load(Ordering::Acquire) == turn;
                while !is_due() {
                    if let Wait::BlockOn(_) = poller.try_wait(|poller| poller.poll() | is_due()) {
                        let start = Instant::now();
                        poller.sleep(Some(WAIT_TIMEOUT));
                        assert!(start.elapsed() < WAIT_TIMEOUT, "a wake-up was lost");
                    }
                }
                count.store(turn + 1, Ordering::Release);
                handles[1 - side].waker().wake();
            }
        };
        thread::scope(|scope| {
            scope.spawn(|| play(1));
            play(0);
        });
    }
}
