//! A core's view of everything that can bring it work, and the only way for it to sleep.

use std::io;
use std::os::fd::BorrowedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::time::Duration;

use tercet_scheduler::Waker;

use crate::shm::Watchlist;
use crate::socket::Sources;
#[cfg(feature = "verbs")]
use crate::verbs;
use crate::{Counters, DataSocket, Socket, Watch};

/// The control thread's end of one core's [`Poller`].
#[derive(Clone, Debug)]
pub struct PollerHandle {
    waker: Arc<Waker>,
    has_poller: Arc<AtomicBool>,
    counters: Arc<Counters>,
    #[cfg(feature = "verbs")]
    pub(crate) queues: Arc<verbs::QueueCache>,
}

impl PollerHandle {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            waker: Arc::new(Waker::new()?),
            has_poller: Arc::default(),
            counters: Arc::default(),
            #[cfg(feature = "verbs")]
            queues: Arc::default(),
        })
    }

    pub fn waker(&self) -> &Arc<Waker> {
        &self.waker
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }
}

/// What is left of a closed endpoint. Dropping it blocks, so do that on the control thread.
pub type DeferredDrop = Box<dyn Send>;

#[derive(Debug)]
pub enum Wait<'a> {
    WorkIsPending,
    /// Becomes readable when there is work. Call [`Poller::poll`] afterwards.
    BlockOn(BorrowedFd<'a>),
}

#[derive(Debug)]
pub struct Poller {
    pub(crate) sources: Rc<Sources>,
    pub(crate) waker: Arc<Waker>,
    pub(crate) rings: Rc<Watchlist>,
    pub(crate) counters: Arc<Counters>,
    #[cfg(feature = "verbs")]
    pub(crate) verbs: verbs::PollGroup,
    may_have_slept: bool,
    /// The sleep that has just ended brought events, so the next poll need not ask for them.
    has_gathered: bool,
    _waker_watch: Watch,
}

impl Poller {
    /// # Panics
    /// If the handle already has a poller.
    pub fn new(handle: &PollerHandle) -> io::Result<Self> {
        assert!(!handle.has_poller.swap(true, Ordering::Relaxed));
        let sources = Sources::new()?;
        Ok(Self {
            _waker_watch: Watch::new(&sources, handle.waker.event().try_clone_to_owned()?)?,
            sources,
            waker: handle.waker.clone(),
            rings: Rc::default(),
            counters: handle.counters.clone(),
            #[cfg(feature = "verbs")]
            verbs: verbs::PollGroup::default(),
            may_have_slept: false,
            has_gathered: false,
        })
    }

    pub fn counters(&self) -> &Arc<Counters> {
        &self.counters
    }

    pub fn socket(&self, socket: impl Into<DataSocket>) -> io::Result<Socket> {
        Socket::new(&self.sources, socket.into())
    }

    /// For a source that is polled in memory and has a descriptor only to end a sleep.
    pub fn watch(&self, fd: BorrowedFd<'_>) -> io::Result<Watch> {
        Watch::new(&self.sources, fd.try_clone_to_owned()?)
    }

    /// Starts a turn: collects completions and readiness. Returns whether there were any. It makes
    /// no system call unless the core has sockets or has just slept.
    pub fn poll(&mut self) -> bool {
        self.poll_sources(true)
    }

    /// How many events its descriptors have had.
    pub fn descriptor_events(&self) -> u64 {
        self.sources.events.get()
    }

    /// Polls as [`poll`](Self::poll) does, but can skip sockets. What is left in sockets stays
    /// there, and still ends a sleep.
    #[inline]
    pub fn poll_sources(&mut self, with_sockets: bool) -> bool {
        let has_slept = std::mem::take(&mut self.may_have_slept);
        if has_slept {
            self.set_armed(false);
        }
        let with_sockets = with_sockets & !std::mem::take(&mut self.has_gathered);
        let found = (has_slept || (with_sockets && self.sources.has_data_sockets()))
            && self.sources.gather(Some(Duration::ZERO));
        #[cfg(feature = "verbs")]
        let found = found | self.verbs.poll(&self.counters);
        if self.waker.take_alarm() {
            self.sources.raise_all();
            #[cfg(feature = "verbs")]
            self.verbs.raise_all();
        }
        found
    }

    /// Looks at the next few shared-memory rings, and raises the wake flags of those that are parked and have a
    /// message. Whoever parks endpoints must call it now and then while it does not sleep.
    pub fn sweep(&self, count: usize) {
        self.rings.sweep(count);
    }

    /// Arms every source and then calls `look_again`, which must run one whole turn, starting with
    /// [`poll`](Self::poll), and say whether anything happened. Whatever arrives later than the
    /// arming signals the descriptor, and whatever arrived earlier is found by that turn.
    pub fn try_wait(&mut self, look_again: impl FnOnce(&mut Self) -> bool) -> Wait<'_> {
        if self.may_have_slept {
            return Wait::WorkIsPending;
        }
        self.has_gathered = false;
        self.set_armed(true);
        #[cfg(feature = "verbs")]
        self.verbs.arm();
        fence(Ordering::SeqCst);
        self.rings.arm_parked();
        if look_again(self) || self.rings.has_unarmed() {
            self.set_armed(false);
            return Wait::WorkIsPending;
        }
        self.may_have_slept = true;
        Wait::BlockOn(self.sources.fd())
    }

    /// Blocks, if [`try_wait`](Self::try_wait) has just allowed it.
    pub fn sleep(&mut self, timeout: Option<Duration>) {
        if std::mem::take(&mut self.may_have_slept) {
            self.has_gathered = self.sources.gather(timeout);
            self.set_armed(false);
        }
    }

    fn set_armed(&mut self, armed: bool) {
        self.waker.set_armed(armed);
        self.rings.set_armed(armed);
    }

    pub fn take_deferred_drop(&mut self) -> Option<DeferredDrop> {
        #[cfg(feature = "verbs")]
        return self.verbs.take_deferred_drop();
        #[cfg(not(feature = "verbs"))]
        None
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU64;
    use std::thread;
    use std::time::Instant;

    use super::*;

    const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

    /// Two cores pass a count back and forth, as a core and the control thread pass messages.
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
