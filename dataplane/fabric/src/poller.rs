//! A core's view of everything that can bring it work, and the only way for it to sleep.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::time::Duration;

use crate::shm::Rings;
use crate::socket::Sources;
#[cfg(feature = "verbs")]
use crate::verbs;
use crate::{Socket, Waker, Watch};

/// The control thread's end of one core's [`Poller`].
#[derive(Clone, Debug)]
pub struct PollerHandle {
    waker: Arc<Waker>,
    has_poller: Arc<AtomicBool>,
    #[cfg(feature = "verbs")]
    pub(crate) queues: Arc<verbs::QueueCache>,
}

impl PollerHandle {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            waker: Arc::new(Waker::new()?),
            has_poller: Arc::default(),
            #[cfg(feature = "verbs")]
            queues: Arc::default(),
        })
    }

    pub fn waker(&self) -> &Arc<Waker> {
        &self.waker
    }
}

/// What is left of a closed endpoint. Dropping it blocks, so do that on the control thread.
pub type Remains = Box<dyn Send>;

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
    pub(crate) rings: Vec<Weak<Rings>>,
    #[cfg(feature = "verbs")]
    pub(crate) verbs: verbs::Hub,
    may_have_slept: bool,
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
            rings: Vec::new(),
            #[cfg(feature = "verbs")]
            verbs: verbs::Hub::default(),
            may_have_slept: false,
        })
    }

    pub fn socket(&self, fd: OwnedFd) -> io::Result<Socket> {
        Socket::new(&self.sources, fd)
    }

    /// For a source that is polled in memory and has a descriptor only to end a sleep.
    pub fn watch(&self, fd: BorrowedFd<'_>) -> io::Result<Watch> {
        Watch::new(&self.sources, fd.try_clone_to_owned()?)
    }

    /// Starts a turn: collects completions and readiness. Returns whether there were any. It makes
    /// no system call unless the core has sockets or has just slept.
    pub fn poll(&mut self) -> bool {
        let has_slept = std::mem::take(&mut self.may_have_slept);
        if has_slept {
            self.set_armed(false);
        }
        let found = (has_slept || self.sources.has_data_sockets())
            && self.sources.gather(Some(Duration::ZERO));
        #[cfg(feature = "verbs")]
        let found = found | self.verbs.poll();
        found
    }

    /// Arms every source and then calls `look_again`, which must run one whole turn, starting with
    /// [`poll`](Self::poll), and say whether anything happened. Whatever arrives later than the
    /// arming signals the descriptor, and whatever arrived earlier is found by that turn.
    pub fn try_wait(&mut self, look_again: impl FnOnce(&mut Self) -> bool) -> Wait<'_> {
        if self.may_have_slept {
            return Wait::WorkIsPending;
        }
        self.set_armed(true);
        #[cfg(feature = "verbs")]
        self.verbs.arm();
        fence(Ordering::SeqCst);
        let ring_count = self.rings.len();
        // A ring that was attached meanwhile is not armed.
        if look_again(self) || self.rings.len() != ring_count {
            self.set_armed(false);
            return Wait::WorkIsPending;
        }
        self.may_have_slept = true;
        Wait::BlockOn(self.sources.fd())
    }

    /// Blocks, if [`try_wait`](Self::try_wait) has just allowed it.
    pub fn sleep(&mut self, timeout: Option<Duration>) {
        if std::mem::take(&mut self.may_have_slept) {
            self.sources.gather(timeout);
            self.set_armed(false);
        }
    }

    fn set_armed(&mut self, armed: bool) {
        self.waker.set_armed(armed);
        self.rings
            .retain(|rings| rings.upgrade().inspect(|rings| rings.set_asleep(armed)).is_some());
    }

    pub fn take_remains(&mut self) -> Option<Remains> {
        #[cfg(feature = "verbs")]
        return self.verbs.take_remains();
        #[cfg(not(feature = "verbs"))]
        None
    }
}
