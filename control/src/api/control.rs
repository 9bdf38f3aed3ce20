//! The way from the API's thread to the control thread, which owns all state.

use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::body::Bytes;
use axum::http::StatusCode;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{from_value, to_value};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::failure::Failure;
use crate::admin::{ErrorCode, Request, VolumeChange};
use crate::commands::{Source, carry_out};
use crate::config::{ReplicaAddress, VolumeName};
use crate::observe::Parts;
use crate::runtime::Caller;
use crate::status::{Query, Status};
use crate::support::off_thread;
use crate::support::refusal::{refusal, require};

const COMMANDS_MAX: usize = 128;
/// The answers that may list every volume or event, from their gathering until they are sent.
const LISTINGS_MAX: usize = 8;
const JOBS_QUEUED_MAX: usize = 16;
pub(super) const PROGRESS_EVERY: Duration = Duration::from_millis(250);

type Job = Box<dyn FnOnce(Parts) -> Pin<Box<dyn Future<Output = ()>>> + Send>;

#[derive(Clone)]
pub(super) struct Control {
    jobs: mpsc::Sender<Job>,
    commands: Arc<Semaphore>,
    listings: Arc<Semaphore>,
    /// Who gives the commands, for their events.
    who: Arc<str>,
    /// Others on the network can read the answers.
    is_overheard: bool,
}

/// A command's view of the process, on the control thread.
pub(super) struct Command {
    pub parts: Parts,
    pub caller: Caller,
}

/// A command as the API's thread sees it. Dropping this cancels nothing.
pub(super) struct Running<T> {
    progress: watch::Receiver<String>,
    answer: oneshot::Receiver<Result<T>>,
}

/// The right to hold one long list in memory.
pub(super) struct Listing(Option<OwnedSemaphorePermit>);

fn stopped<Cause>(_: Cause) -> anyhow::Error {
    refusal!(Interrupted, "the process is stopping; a change that it has begun goes on later")
}

impl Control {
    /// Call on the control thread. Jobs go on while the process stops, as `status` does.
    pub(super) fn start(parts: Parts) -> Self {
        let (jobs, mut queue) = mpsc::channel::<Job>(JOBS_QUEUED_MAX);
        spawn_local(async move {
            while let Some(job) = queue.recv().await {
                spawn_local(job(parts.clone()));
            }
        });
        let [commands, listings] = [COMMANDS_MAX, LISTINGS_MAX].map(Semaphore::new).map(Arc::new);
        Self { jobs, commands, listings, who: "the API".into(), is_overheard: true }
    }

    /// For the requests of one connection.
    pub(super) fn for_peer(self, peer: IpAddr, has_tls: bool) -> Self {
        let who = format!("the API's token at {peer}").into();
        Self { who, is_overheard: !has_tls && !peer.is_loopback(), ..self }
    }

    /// Ends when the control thread has.
    pub(super) async fn ended(self) {
        self.jobs.closed().await;
    }

    /// Runs work that changes nothing, and ends soon.
    pub(super) async fn look<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(Parts) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let job: Job = Box::new(|parts| Box::pin(async { _ = reply.send(work(parts).await) }));
        self.jobs.send(job).await.map_err(stopped)?;
        answer.await.map_err(stopped)?
    }

    pub(super) async fn begin_listing(&self) -> Listing {
        Listing(self.listings.clone().acquire_owned().await.ok())
    }

    pub(super) async fn status(&self, query: Query) -> Result<(Status, Listing)> {
        let listing =
            if query.volume.is_some() { Listing(None) } else { self.begin_listing().await };
        self.look(async move |parts| Ok((parts.answer_status(&query).await?, listing))).await
    }

    /// Starts a command, which runs to its end whatever becomes of the request. Once nobody has
    /// waited for it for `patience`, it stops waiting for what the relay goes on with by itself.
    pub(super) async fn begin<T: Send + 'static>(
        &self,
        patience: Duration,
        work: impl AsyncFnOnce(&Command) -> Result<T> + Send + 'static,
    ) -> Result<Running<T>, Failure> {
        let permit = self.commands.clone().try_acquire_owned().map_err(|_| {
            let message = format!("{COMMANDS_MAX} commands are under way already; try again");
            Failure::new(StatusCode::TOO_MANY_REQUESTS, ErrorCode::Busy, message)
        })?;
        let ((reply, answer), (report, progress)) =
            (oneshot::channel(), watch::channel(String::new()));
        let caller = Caller::new(self.who.to_string()).overheard(self.is_overheard);
        let run = async move |parts| {
            let (command, _permit) = (Command { parts, caller }, permit);
            let (mut work, mut wanted_at) = (pin!(work(&command)), Instant::now());
            loop {
                if let Ok(answer) = timeout(PROGRESS_EVERY, &mut work).await {
                    _ = reply.send(answer);
                    return;
                }
                if report.send(command.caller.progress()).is_ok() {
                    wanted_at = Instant::now();
                } else if wanted_at.elapsed() >= patience {
                    command.caller.note_gone();
                }
                command.parts.runtime.announce_change();
            }
        };
        self.jobs.send(Box::new(|parts| Box::pin(run(parts)))).await.map_err(stopped)?;
        Ok(Running { progress, answer })
    }
}

impl Listing {
    /// Encodes on a further thread, so that a probe need not wait for it.
    pub(super) async fn encode(
        self,
        encode: impl FnOnce() -> Result<Vec<u8>> + Send + 'static,
    ) -> Result<Bytes> {
        struct Held {
            bytes: Vec<u8>,
            _permit: Option<OwnedSemaphorePermit>,
        }

        impl AsRef<[u8]> for Held {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }

        off_thread(|| Ok(Bytes::from_owner(Held { bytes: encode()?, _permit: self.0 }))).await
    }

    pub(super) async fn encode_json(self, value: impl Serialize + Send + 'static) -> Result<Bytes> {
        self.encode(move || Ok(serde_json::to_vec(&value)?)).await
    }
}

impl<T> Running<T> {
    /// Returns a function that gives the latest progress. The command counts as wanted while it lives.
    pub(super) fn follow_progress(&self) -> impl Fn() -> String + use<T> {
        let progress = self.progress.clone();
        move || progress.borrow().clone()
    }

    /// Must not be called again once it has returned.
    pub(super) async fn answer(&mut self) -> Result<T> {
        (&mut self.answer).await.map_err(stopped)?
    }
}

impl Command {
    /// Does what the admin socket would.
    pub(super) async fn carry_out<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        let new_replicas = match &request {
            Request::Clone { wanted, .. }
            | Request::Create { wanted, .. }
            | Request::Import { wanted, .. } => &wanted.replicas[..],
            Request::Change { change: VolumeChange::Members { add, .. }, .. } => add.as_slice(),
            _ => &[],
        };
        new_replicas.iter().try_for_each(|address| self.check_directory(address))?;
        let answer = carry_out(&self.parts, to_value(request)?, &self.caller, Source::Socket);
        Ok(from_value(Box::pin(answer).await?)?)
    }

    pub(super) async fn change<T: DeserializeOwned>(
        &self,
        volume: &VolumeName,
        change: VolumeChange,
    ) -> Result<T> {
        self.carry_out(Request::Change { volume: Some(volume.clone()), change }).await
    }

    /// The token is for managing volumes, and not for making files anywhere on the relay's host.
    fn check_directory(&self, address: &ReplicaAddress) -> Result<()> {
        let volumes = self.parts.runtime.config.volumes.iter();
        let mut listed = volumes.flat_map(|volume| &volume.replicas);
        require!(
            !matches!(address, ReplicaAddress::Local(_))
                || listed.any(|listed| listed.absolute() == *address),
            InvalidArgument,
            "the API takes only the local: directories that the relay's config lists, by their \
             absolute paths; for {address}, run the command on the relay's host, with --dir"
        );
        Ok(())
    }
}
