//! The client's own control thread: it finds a relay, watches connections and keeps time.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use tercet_fabric::{Connection, DeferredDrop, EndpointContext};
use tercet_native::{HEARTBEAT, Welcome};
use tercet_scheduler::Waker;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::search::Search;
use crate::{Error, Identity, Options};

/// The outcome of one pass over the addresses.
pub(crate) type Found = Result<(Connection, Welcome), Error>;

/// A panic of the thread goes on in the application's, whose requests would otherwise wait for ever.
type Report = thread::Result<Found>;

enum Job {
    /// `after` counts the connections that the session has been given.
    Find {
        after: u64,
    },
    Dispose(DeferredDrop),
}

pub(crate) struct Dialer {
    jobs: Option<UnboundedSender<Job>>,
    /// The latest only, so an application that was away finds no stale error.
    found: Arc<(Mutex<Option<Report>>, Condvar)>,
    /// Whether `found` holds anything, which each poll asks.
    has_found: Arc<AtomicBool>,
    connections: Cell<u64>,
    /// As [`note_progress`](Self::note_progress) has it.
    progress: Arc<AtomicU64>,
    ticks: Arc<AtomicU64>,
    thread: Option<JoinHandle<()>>,
}

impl Dialer {
    pub(crate) fn spawn(
        options: &Options,
        identity: &Identity,
        endpoint_context: EndpointContext,
        waker: Arc<Waker>,
    ) -> Result<Self, Error> {
        let progress = Arc::<AtomicU64>::default();
        let search = Search::new(options, identity, endpoint_context, progress.clone())?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let (runtime, ticks) = (runtime.map_err(Error::resources)?, Arc::<AtomicU64>::default());
        let ((jobs, inbox), found) = (unbounded_channel(), Arc::<(Mutex<_>, Condvar)>::default());
        let (shared, has_found) = (found.clone(), Arc::<AtomicBool>::default());
        let is_filled = has_found.clone();
        runtime.spawn(keep_time(ticks.clone(), waker.clone()));
        let thread = thread::Builder::new().name("tercet-client".into()).spawn(move || {
            let report = |outcome| {
                let mut slot = shared.0.lock().expect("no holder panics");
                *slot = Some(outcome);
                is_filled.store(true, Relaxed);
                drop(slot);
                shared.1.notify_one();
                waker.wake();
            };
            let work = || runtime.block_on(execute(inbox, search, |found| report(Ok(found))));
            if let Err(cause) = catch_unwind(AssertUnwindSafe(work)) {
                report(Err(cause));
            }
            // A name lookup that hangs is not waited for.
            runtime.shutdown_background();
        });
        Ok(Self {
            jobs: Some(jobs),
            found,
            has_found,
            connections: Cell::new(0),
            progress,
            ticks,
            thread: Some(thread.map_err(Error::resources)?),
        })
    }

    fn submit(&self, submit: Job) {
        self.jobs.iter().zip([submit]).for_each(|(jobs, submit)| _ = jobs.send(submit));
    }

    /// Starts a search that goes on until it has found a relay, whether or not the application
    /// polls.
    pub(crate) fn find(&self) {
        self.submit(Job::Find { after: self.connections.get() });
    }

    /// Says that requests are waiting, with a number that changes at each answer; or with 0, that none
    /// is. If the number stands still, the other relays are asked whether they have taken over.
    #[inline]
    pub(crate) fn note_progress(&self, progress: u64) {
        self.progress.store(progress, Relaxed);
    }

    /// A successor's connection comes without a call of [`find`](Self::find).
    #[inline]
    pub(crate) fn take_found(&self) -> Option<Found> {
        // Whoever holds the lock wakes the poller afterwards.
        self.has_found.load(Relaxed).then(|| self.take_from(&mut *self.found.0.try_lock().ok()?))?
    }

    fn take_from(&self, slot: &mut Option<Report>) -> Option<Found> {
        self.has_found.store(false, Relaxed);
        slot.take()
            .map(|report| report.unwrap_or_else(|cause| resume_unwind(cause)))
            .inspect(|found| self.connections.update(|count| count + u64::from(found.is_ok())))
    }

    pub(crate) fn await_found(&self) -> Found {
        let slot = self.found.0.lock().expect("no holder panics");
        let slot = self.found.1.wait_while(slot, |found| found.is_none());
        self.take_from(&mut slot.expect("no holder panics")).expect("it was waited for")
    }

    pub(crate) fn dispose(&self, deferred_drop: DeferredDrop) {
        self.submit(Job::Dispose(deferred_drop));
    }

    /// Rises once a heartbeat, which spares each poll a look at the clock.
    pub(crate) fn ticks(&self) -> u64 {
        self.ticks.load(Relaxed)
    }
}

impl Drop for Dialer {
    fn drop(&mut self) {
        self.jobs = None;
        self.thread.take().into_iter().for_each(|thread| _ = thread.join());
    }
}

/// Also ends each sleep of the application's, so that it needs no timeout of its own.
async fn keep_time(ticks: Arc<AtomicU64>, waker: Arc<Waker>) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        ticks.fetch_add(1, Relaxed);
        waker.wake();
    }
}

async fn execute(mut inbox: UnboundedReceiver<Job>, mut search: Search, report: impl Fn(Found)) {
    let (mut last_found, mut connections) = (None::<Instant>, 0);
    loop {
        let successor = tokio::select! {
            order = next_search(&mut inbox, connections) => match order {
                Some(()) => None,
                None => return,
            },
            found = search.until_successor() => Some(found),
        };
        let until_found = async {
            match successor {
                Some(found) => found,
                None => search.until_found(last_found, &report).await,
            }
        };
        tokio::select! {
            biased;
            found = until_found => report(Ok(found)),
            // No second search is ordered meanwhile, so this ends only with the client.
            _ = next_search(&mut inbox, connections + 1) => return,
        }
        (last_found, connections) = (Some(Instant::now()), connections + 1);
    }
}

/// An order from before the last of `connections` was found is answered by that one.
async fn next_search(inbox: &mut UnboundedReceiver<Job>, connections: u64) -> Option<()> {
    loop {
        match inbox.recv().await? {
            Job::Find { after } if after == connections => return Some(()),
            Job::Find { .. } => {}
            Job::Dispose(deferred_drop) => drop(deferred_drop),
        }
    }
}

#[cfg(test)]
mod tests {
    use tercet_fabric::PollerHandle;
    use tercet_memory::Arena;

    use super::*;

    struct PanicsOnDrop;

    impl Drop for PanicsOnDrop {
        fn drop(&mut self) {
            panic!("in the dialer");
        }
    }

    #[test]
    #[should_panic(expected = "in the dialer")]
    fn a_panic_of_the_thread_reaches_the_application() {
        let (options, handle) = (Options::new(["shm:unused"]), PollerHandle::new().unwrap());
        let region = Arena::new(options.pool_bytes).unwrap().region().clone();
        let context = EndpointContext::new(handle.clone(), region, options.settings);
        let identity = Identity::random().unwrap();
        let dialer = Dialer::spawn(&options, &identity, context, handle.waker().clone()).unwrap();
        dialer.dispose(Box::new(PanicsOnDrop));
        _ = dialer.await_found();
    }
}
