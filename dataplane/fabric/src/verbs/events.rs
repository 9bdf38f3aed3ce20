//! Waiting for events, and the threads that do so for all connections.

use std::ops::{Deref, DerefMut};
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

/// For watching devices, which all of a process's control threads share.
pub(super) fn lasting_runtime() -> Result<Handle, Error> {
    static STARTED: Mutex<Option<Handle>> = Mutex::new(None);
    start_once(&STARTED, "tercet-devices")
}

/// A card makes and destroys its objects by commands to its firmware, each of which takes a good part
/// of a millisecond. So that is done here, where no lease or keep-alive waits for it.
fn setup_runtime() -> Result<Handle, Error> {
    static STARTED: Mutex<Option<Handle>> = Mutex::new(None);
    start_once(&STARTED, "tercet-rdma")
}

/// Dropping the result cancels the work.
pub(super) async fn on_setup_thread<T: Send + 'static>(
    work: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<T, Error> {
    let running = setup_runtime()?.spawn(work);
    let _task = Task(running.abort_handle());
    running.await.map_err(|_| Error::Closed)?
}

/// Holds a card's objects, and has the set-up thread destroy them.
#[derive(Debug)]
pub(crate) struct DroppedOnSetupThread<T: Send + 'static>(Option<T>);

impl<T: Send> From<T> for DroppedOnSetupThread<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for DroppedOnSetupThread<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only a drop takes it")
    }
}

impl<T: Send> DerefMut for DroppedOnSetupThread<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("only a drop takes it")
    }
}

impl<T: Send> Drop for DroppedOnSetupThread<T> {
    fn drop(&mut self) {
        if let (Some(value), Ok(runtime)) = (self.0.take(), setup_runtime()) {
            runtime.spawn(async move { drop(value) });
        }
    }
}

/// The runtime's thread starts at the first call, and stays.
fn start_once(started: &Mutex<Option<Handle>>, name: &str) -> Result<Handle, Error> {
    let mut started = started.lock().expect("no holder panics");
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
    let spawned = thread::Builder::new().name(name.into()).spawn(run);
    let handle = spawned.and_then(|_| built.recv().expect("it reports either way"));
    Ok(started.insert(handle.during("starting a thread for RDMA")?).clone())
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
