//! Waiting for events on the control thread.

use std::os::fd::BorrowedFd;
use std::sync::{Mutex, mpsc};
use std::thread;

use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;

use super::raw::CmEvent;
use crate::error::During;
use crate::{Error, Readiness};

/// A task that ends with its owner.
#[derive(Debug)]
pub(super) struct Task(AbortHandle);

impl Task {
    pub(super) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }

    pub(super) fn abort(&self) {
        self.0.abort();
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// For what all of a process's control threads share. Its thread starts at the first call, and stays.
pub(super) fn lasting_runtime() -> Result<Handle, Error> {
    static STARTED: Mutex<Option<Handle>> = Mutex::new(None);
    let mut started = STARTED.lock().expect("no holder panics");
    if let Some(handle) = &*started {
        return Ok(handle.clone());
    }
    // Built over there, since a runtime may not be dropped in a task, as a failed spawn would do.
    let (report, built) = mpsc::channel();
    let run = move || match Builder::new_current_thread().enable_io().build() {
        Ok(runtime) => {
            _ = report.send(Ok(runtime.handle().clone()));
            runtime.block_on(std::future::pending())
        }
        Err(error) => _ = report.send(Err(error)),
    };
    let spawned = thread::Builder::new().name("tercet-devices".into()).spawn(run);
    let handle = spawned.and_then(|_| built.recv().expect("it reports either way"));
    Ok(started.insert(handle.during("starting to watch devices")?).clone())
}

pub(super) fn watch_fd(fd: BorrowedFd<'_>) -> Result<Readiness, Error> {
    Readiness::new(fd).during("watching for RDMA events")
}

impl Readiness {
    /// Calls `fetch`, and again whenever the descriptor turns readable, until it has something.
    pub(super) async fn until<T>(
        &self,
        mut fetch: impl FnMut() -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        loop {
            if let Some(found) = fetch()? {
                return Ok(found);
            }
            self.changed().await.during("waiting for an RDMA event")?;
        }
    }

    /// Waits for the step of set-up that `is_awaited` picks. `next` reads the id's events.
    pub(super) async fn step(
        &self,
        mut next: impl FnMut() -> Result<Option<CmEvent>, Error>,
        is_awaited: fn(&CmEvent) -> bool,
    ) -> Result<(), Error> {
        loop {
            match self.until(&mut next).await? {
                CmEvent::Ended(error) => return Err(error),
                event if is_awaited(&event) => return Ok(()),
                _ => {}
            }
        }
    }
}
