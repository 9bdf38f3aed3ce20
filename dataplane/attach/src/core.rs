//! The polling thread: it connects a client, and serves one device with it.

use std::mem::{Discriminant, discriminant};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tercet_client::{self as client, Client, Error, Options};
use tercet_fabric::{Poller, PollerHandle, Wait, Watch};
use tracing::{error, info, warn};

use crate::requests::{Failure, LOG_AGAIN_AFTER, POOL_BYTES, Requests, Tag};
use crate::state_file::StateFile;
use crate::{Settings, Volume};

/// How long a start waits for a relay that serves, unless the disk is in use.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// The same for a new guest or client. A volume with one writer is kept 30 s for its last.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);
const CONNECT_EVERY: Duration = Duration::from_millis(50);

/// What uses the volume on this host.
pub(crate) trait Device {
    /// Its tags are below this.
    const TAGS: usize;

    /// Submits new requests. Returns whether it did anything.
    fn take_requests(&mut self, requests: &mut Requests, poller: &Poller, now: Instant) -> bool;

    /// Fills `data` from this position in a write's data.
    fn copy_from(&mut self, tag: Tag, position: u64, data: &mut [u8]) -> Result<(), Failure>;

    fn copy_to(&mut self, tag: Tag, position: u64, data: &[u8]) -> Result<(), Failure>;

    fn complete(&mut self, tag: Tag, result: Result<(), Failure>);

    /// Tells its user of what has completed. Returns whether it did anything.
    fn send_replies(&mut self) -> bool;

    /// While it is armed, any new work must end the poller's sleep.
    fn set_armed(&mut self, _is_armed: bool) {}

    fn grow(&mut self, size_bytes: u64);

    /// `Ok` once its user has left for good.
    fn take_outcome(&mut self) -> Option<Result<()>>;
}

pub(crate) struct Core {
    pub poller: Poller,
    settings: Settings,
    pub state: Arc<StateFile>,
    /// Before the last connection.
    was_in_use: bool,
}

/// Looks at the volume as a reader, so a host that only stands by takes no writer's place.
pub(crate) fn probe(
    options: &Options,
    state: Option<&StateFile>,
    is_in_use: impl Fn() -> bool,
) -> Result<Volume> {
    let goes_on = |waited| waited < START_TIMEOUT || is_in_use();
    Ok((&connect(options.clone().read_only(), state, goes_on)?).into())
}

fn connect(
    mut options: Options,
    state: Option<&StateFile>,
    goes_on: impl Fn(Duration) -> bool,
) -> Result<Client> {
    let identity = state.map(StateFile::load).transpose()?.flatten();
    let advice = state.filter(|_| identity.is_some()).map_or_else(String::new, |state| {
        format!(
            ". The disk was in use when `tercet attach` last ended. If nothing uses it any more, \
             remove {}, and start again",
            state.path().display()
        )
    });
    if let Some(identity) = identity {
        options = options.resume(identity);
    }
    let (start, mut logged_at) = (Instant::now(), None::<Instant>);
    loop {
        match options.connect() {
            Ok(client) => return Ok(client),
            Err(error @ Error::Unreachable { .. }) if goes_on(start.elapsed()) => {
                if logged_at.is_none_or(|at| at.elapsed() > LOG_AGAIN_AFTER) {
                    logged_at = Some(Instant::now());
                    warn!("waiting: {error}{advice}");
                }
                thread::sleep(CONNECT_EVERY);
            }
            Err(error) => bail!("{error}{advice}"),
        }
    }
}

/// Starts the core's thread. `run` ends only with the process, or for want of more work.
pub(crate) fn spawn(
    settings: &Settings,
    state: Arc<StateFile>,
    run: impl FnOnce(Core) + Send + 'static,
) -> Result<PollerHandle> {
    let (handle, settings) = (PollerHandle::new()?, settings.clone());
    let for_core = handle.clone();
    let start = move || match Poller::new(&for_core) {
        Ok(poller) => run(Core { poller, settings, state, was_in_use: false }),
        Err(cause) => error!("starting the core: {cause}"),
    };
    thread::Builder::new().name("core-0".into()).spawn(start).context("starting the core")?;
    Ok(handle)
}

impl Core {
    /// The identity is stored before any request can leave.
    pub(crate) fn connect(&mut self, waits_for_ever: bool) -> Result<Client> {
        let options = self.settings.options.clone().pool_bytes(POOL_BYTES).wait_while_refused();
        self.was_in_use = self.state.is_in_use()?;
        let client = connect(options, Some(&self.state), |waited| {
            waits_for_ever || waited < CONNECT_TIMEOUT
        })?;
        self.state.store(Some(client.identity()))?;
        Ok(client)
    }

    /// Runs until the device has an outcome.
    pub(crate) fn serve<D: Device>(&mut self, client: Client, device: &mut D) -> Result<()> {
        // Only meanwhile, since the next client's own thread would inherit it.
        let unpinned = sched_getaffinity(None)?;
        if !self.settings.cpus.is_empty() {
            let mut cpus = CpuSet::new();
            self.settings.cpus.iter().for_each(|&cpu| cpus.set(cpu));
            sched_setaffinity(None, &cpus).context("pinning the core")?;
        }
        let mut session = Session {
            size_bytes: client.size_bytes(),
            requests: Requests::new(client, D::TAGS),
            device,
            state: &self.state,
            client_watch: None,
            outage_logged: None,
        };
        let outcome = session.run(&mut self.poller, &self.settings);
        sched_setaffinity(None, &unpinned)?;
        outcome?;
        // That may have been a health check, with the disk's user still to return.
        if self.was_in_use && !session.requests.has_had_any {
            return Ok(());
        }
        // The next client keeps the name, so that abandoned writes cannot land on what it writes.
        let client = &session.requests.client;
        self.state.store((client.in_flight() > 0).then(|| client.identity().without_history()))
    }
}

struct Session<'a, D> {
    requests: Requests,
    device: &'a mut D,
    state: &'a StateFile,
    client_watch: Option<Watch>,
    size_bytes: u64,
    /// While there is an outage: its kind, and when that was last logged. Its cause may change.
    outage_logged: Option<(Discriminant<Error>, Instant)>,
}

impl<D: Device> Session<'_, D> {
    fn run(&mut self, poller: &mut Poller, settings: &Settings) -> Result<()> {
        let mut last_work = Instant::now();
        loop {
            let now = Instant::now();
            if self.turn(poller, now) {
                last_work = now;
            } else if settings.spin.is_some_and(|spin| now - last_work >= spin) {
                if !self.sleep(poller)? {
                    last_work = now;
                }
            } else if settings.cpus.is_empty() {
                // What it waits for, a guest's CPU or a relay, may be waiting for this very CPU.
                thread::yield_now();
            }
            if let Some(outcome) = self.device.take_outcome() {
                return outcome;
            }
        }
    }

    #[inline]
    fn turn(&mut self, poller: &mut Poller, now: Instant) -> bool {
        poller.poll();
        let worked = self.device.take_requests(&mut self.requests, poller, now)
            | self.requests.advance(self.device)
            | self.device.send_replies();
        let Requests { client, has_reported_loss, .. } = &self.requests;
        if *has_reported_loss
            || client.size_bytes() != self.size_bytes
            || self.has_news_of_outage(now)
        {
            self.follow_client(now);
            return true;
        }
        worked
    }

    /// Returns false if it found work for the device instead.
    fn sleep(&mut self, poller: &mut Poller) -> Result<bool> {
        let (mut worked, mut watching) = (false, Ok(()));
        self.device.set_armed(true);
        let wait = poller.try_wait(|poller| {
            worked = self.turn(poller, Instant::now());
            if worked {
                return true;
            }
            let client::Wait::BlockOn(fd) = self.requests.client.try_wait() else { return true };
            if self.client_watch.is_none() {
                watching = poller.watch(fd).map(|watch| self.client_watch = Some(watch));
            }
            watching.is_err()
        });
        if matches!(wait, Wait::BlockOn(_)) {
            poller.sleep(None);
        }
        self.device.set_armed(false);
        watching.map(|()| !worked).context("watching the client")
    }

    #[inline]
    fn has_news_of_outage(&self, now: Instant) -> bool {
        match (self.requests.client.outage(), self.outage_logged) {
            (Some(cause), Some((kind, at))) => {
                discriminant(cause) != kind || now - at > LOG_AGAIN_AFTER
            }
            (cause, logged) => cause.is_some() != logged.is_some(),
        }
    }

    #[cold]
    fn follow_client(&mut self, now: Instant) {
        let has_news = self.has_news_of_outage(now);
        let Requests { client, has_reported_loss, .. } = &mut self.requests;
        if std::mem::take(has_reported_loss)
            && let Err(cause) = self.state.store(Some(client.identity()))
        {
            warn!("{cause:#}");
        }
        if client.size_bytes() != self.size_bytes {
            self.size_bytes = client.size_bytes();
            info!("the volume has grown to {} bytes", self.size_bytes);
            self.device.grow(self.size_bytes);
        }
        if has_news {
            self.outage_logged = client.outage().map(|cause| (discriminant(cause), now));
            match client.outage() {
                Some(cause) => warn!("requests wait: {cause}"),
                None => info!("a relay serves the volume again"),
            }
        }
    }
}
