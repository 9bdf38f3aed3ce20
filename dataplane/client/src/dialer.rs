//! The client's own control thread: it finds a relay, watches connections and keeps time.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tercet_fabric::{
    self as fabric, Address, Connection, DeferredDrop, EndpointContext, Secret, dial,
};
use tercet_native::{Admission, Caller, HEARTBEAT, Hello, NATIVE_VERSION, Welcome};
use tercet_protocol::RunId;
use tercet_scheduler::Waker;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::{Error, Options};

/// A frozen relay's kernel takes the connection, and then nothing more comes. A relay that has just
/// started may keep a client waiting for 2 s.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(2500);

/// When looking for one of several relays again, so that a frozen one does not hide its successor
/// for long. It grows each time that it runs out.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_millis(400);

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// The outcome of one pass over the addresses.
pub(crate) type Found = Result<(Connection, Welcome), Error>;

enum Job {
    Find,
    Dispose(DeferredDrop),
}

pub(crate) struct Dialer {
    jobs: Option<UnboundedSender<Job>>,
    /// The latest only, so an application that was away finds no stale error.
    found: Arc<(Mutex<Option<Found>>, Condvar)>,
    ticks: Arc<AtomicU64>,
    thread: Option<JoinHandle<()>>,
}

struct Search {
    addresses: Vec<Address>,
    secret: Secret,
    hello: Hello,
    endpoint_context: EndpointContext,
    answer_timeout: Duration,
}

impl Dialer {
    pub(crate) fn spawn(
        options: &Options,
        endpoint_context: EndpointContext,
        waker: Arc<Waker>,
    ) -> Result<Self, Error> {
        let addresses = options.addresses.iter().map(|address| address.trim().parse());
        let addresses: Vec<_> = addresses.collect::<Result<_, _>>().map_err(Error::invalid)?;
        if addresses.is_empty() {
            return Err(Error::invalid("no relay address was given"));
        }
        let mut client = RunId::default();
        getrandom::fill(&mut client.0).map_err(Error::resources)?;
        let (volume, caller) = (options.volume.clone(), Caller { client, attempt: 0 });
        let hello =
            Hello { native: NATIVE_VERSION, volume, volume_id: None, caller, describe: false };
        let search = Search {
            addresses,
            secret: options.secret.clone(),
            hello,
            endpoint_context,
            answer_timeout: ANSWER_TIMEOUT,
        };

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let (runtime, ticks) = (runtime.map_err(Error::resources)?, Arc::<AtomicU64>::default());
        let ((jobs, inbox), found) = (unbounded_channel(), Arc::<(Mutex<_>, Condvar)>::default());
        let shared = found.clone();
        runtime.spawn(keep_time(ticks.clone(), waker.clone()));
        let thread = thread::Builder::new().name("tercet-client".into()).spawn(move || {
            let report = |outcome| {
                *shared.0.lock().expect("no holder panics") = Some(outcome);
                shared.1.notify_one();
                waker.wake();
            };
            runtime.block_on(execute(inbox, search, report));
            // A name lookup that hangs is not waited for.
            runtime.shutdown_background();
        });
        Ok(Self { jobs: Some(jobs), found, ticks, thread: Some(thread.map_err(Error::resources)?) })
    }

    fn submit(&self, submit: Job) {
        self.jobs.iter().zip([submit]).for_each(|(jobs, submit)| _ = jobs.send(submit));
    }

    /// Starts a search that goes on until it has found a relay, whether or not the application
    /// polls.
    pub(crate) fn find(&self) {
        self.submit(Job::Find);
    }

    pub(crate) fn take_found(&self) -> Option<Found> {
        // Whoever holds the lock wakes the poller afterwards.
        self.found.0.try_lock().ok()?.take()
    }

    pub(crate) fn await_found(&self) -> Found {
        let slot = self.found.0.lock().expect("no holder panics");
        let slot = self.found.1.wait_while(slot, |found| found.is_none());
        slot.expect("no holder panics").take().expect("it was waited for")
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
    let mut last_found = None::<Instant>;
    while next_search(&mut inbox).await.is_some() {
        let until_found = async {
            // A connection that ends at once must not be made again at once.
            let is_flapping = last_found.is_some_and(|found| found.elapsed() < LONGEST_PAUSE);
            let mut pause = if is_flapping { LONGEST_PAUSE / 4 } else { Duration::ZERO };
            let is_failing_over = last_found.is_some() && search.addresses.len() > 1;
            search.answer_timeout =
                if is_failing_over { FIRST_ANSWER_TIMEOUT } else { ANSWER_TIMEOUT };
            loop {
                tokio::time::sleep(pause).await;
                match search.pass().await {
                    Ok(found) => return found,
                    Err(error) => report(Err(error)),
                }
                pause = (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            }
        };
        tokio::select! {
            found = until_found => report(Ok(found)),
            // No second search is ordered meanwhile, so this ends only with the client.
            _ = next_search(&mut inbox) => return,
        }
        last_found = Some(Instant::now());
    }
}

async fn next_search(inbox: &mut UnboundedReceiver<Job>) -> Option<()> {
    loop {
        match inbox.recv().await? {
            Job::Find => return Some(()),
            Job::Dispose(deferred_drop) => drop(deferred_drop),
        }
    }
}

impl Search {
    /// The relay that was used last is tried last.
    async fn pass(&mut self) -> Found {
        let (mut reasons, mut is_final) = (Vec::new(), true);
        for _ in 0..self.addresses.len() {
            let address = self.addresses[0].clone();
            self.addresses.rotate_left(1);
            let reason = match self.try_relay(&address).await {
                Ok(Ok(found)) => return Ok(found),
                Err(error @ (fabric::Error::Rejected(_) | fabric::Error::Refused(_))) => {
                    reasons.push(format!("{address}: {error}"));
                    continue;
                }
                Ok(Err(reason)) => reason,
                Err(error) => error.to_string(),
            };
            reasons.push(format!("{address}: {reason}"));
            is_final = false;
        }
        let reason = reasons.join("; ");
        Err(if is_final { Error::Refused { reason } } else { Error::Unreachable { reason } })
    }

    /// The inner error is why a relay that would take the client cannot at present.
    async fn try_relay(
        &mut self,
        address: &Address,
    ) -> Result<Result<(Connection, Welcome), String>, fabric::Error> {
        self.hello.caller.attempt += 1;
        let hello = serde_json::to_vec(&self.hello).expect("plain data");
        let offer =
            tokio::time::timeout(self.answer_timeout, dial(address, &self.secret, &hello)).await;
        if offer.is_err() {
            self.answer_timeout = (self.answer_timeout * 3 / 2).min(ANSWER_TIMEOUT);
        }
        let offer = offer.map_err(|_| fabric::Error::Timeout("connecting to the relay"))??;
        let admission = serde_json::from_slice(offer.reply());
        let welcome = match admission.map_err(|_| fabric::Error::Malformed("a malformed reply"))? {
            Admission::Welcome(welcome) => welcome,
            Admission::Later(reason) => return Ok(Err(reason)),
        };
        let connection = offer.open(&self.endpoint_context).await?;
        (self.hello.volume, self.hello.volume_id) =
            (Some(welcome.volume.clone()), Some(welcome.volume_id));
        Ok(Ok((connection, welcome)))
    }
}
