//! Carries the end of a connection from the control thread to its core.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use tercet_scheduler::Waker;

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
        self.waker.raise_alarm();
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
