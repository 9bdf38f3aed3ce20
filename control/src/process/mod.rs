//! A process from its start to its stop.

mod core_events;
mod listeners;

use std::cell::Cell;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tercet_engine::Command;
use tercet_fabric::{Address, Readiness};
use tercet_protocol::VolumeState;
use tercet_store::Directory;
use tokio::task::{LocalSet, spawn_local};

use crate::config::{Config, NbdAddress, VolumeName};
use crate::frontends::nvme::Target;
use crate::log::events::Entry;
use crate::observe::{Parts, metrics, systemd};
use crate::registration::Registered;
use crate::relay::{Relay, StateFile};
use crate::replica::Replicas;
use crate::runtime::{Credentials, Runtime};
use crate::status::Status;
use crate::support::signals::stop_signal;
use crate::{api, commands};
use listeners::Bound;

/// How often the process drops what it has kept by name for volumes that are gone.
const SWEEP_EVERY: Duration = Duration::from_secs(5);

/// What a process serves, once it does. Addresses have their real ports.
#[derive(Debug)]
pub struct Ready {
    pub status: Status,
    pub nbd: Vec<NbdAddress>,
    pub native: Vec<Address>,
    pub nvme: Vec<Address>,
    pub listeners: Vec<Address>,
    pub mirror: Vec<Address>,
    pub metrics: Option<SocketAddr>,
    pub api: Option<SocketAddr>,
}

/// Makes this thread the control thread, and serves until SIGTERM, SIGINT or SIGHUP.
pub fn run(config: Config, on_ready: impl FnOnce(Ready)) -> Result<()> {
    run_until(config, on_ready, stop_signal)
}

/// Serves until the future that `end` returns has ended. `end` is called first, on the control thread.
pub fn run_until<End: Future<Output = ()>>(
    config: Config,
    on_ready: impl FnOnce(Ready),
    end: impl FnOnce() -> Result<End>,
) -> Result<()> {
    run_boxed(config, Box::new(on_ready), Box::new(|| Ok(Box::pin(end()?))))
}

type Ending<'a> = Pin<Box<dyn Future<Output = ()> + 'a>>;

/// Were this generic, each caller's crate would compile the whole control thread again.
fn run_boxed<'a>(
    config: Config,
    on_ready: Box<dyn FnOnce(Ready) + '_>,
    end: Box<dyn FnOnce() -> Result<Ending<'a>> + '_>,
) -> Result<()> {
    // Each client costs a descriptor, and the soft limit is low only for the sake of `select`.
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_name("control-io")
        .build()?;
    let tasks = LocalSet::new();
    let result = tasks.block_on(&runtime, async { serve(config, on_ready, end()?).await });
    // Dropping the tasks removes the sockets. A name lookup that hangs is not waited for.
    runtime.block_on(async { drop(tasks) });
    runtime.shutdown_background();
    result
}

/// Locks the directories, and starts the cores.
async fn assemble(mut config: Config) -> Result<Parts> {
    config.merge_listeners();
    let (cores, credentials) = (config.check()?, Credentials::read_at_start(&config)?);
    let directory = Arc::new(Directory::lock(&config.dir)?);
    let file = StateFile::open(directory.clone(), &config)?;
    let runtime = Rc::new(Runtime::new(config, directory, credentials, cores)?);
    let replicas = Rc::new(Replicas::new(runtime.clone()).await?);
    let relay = Rc::new(Relay::new(runtime.clone(), replicas.clone(), file)?);
    let nvme = Rc::new(Target::new(relay.clone()));
    Ok(Parts { runtime, replicas, relay, nvme, registered: Rc::default() })
}

async fn serve(
    config: Config,
    on_ready: impl FnOnce(Ready),
    end: impl Future<Output = ()>,
) -> Result<()> {
    let (parts, stop_answers) = (assemble(config).await?, Rc::<Cell<usize>>::default());
    let Parts { runtime, replicas, relay, .. } = &parts;
    for (number, core) in runtime.cores.iter().enumerate() {
        spawn_local(core_events::follow(
            parts.clone(),
            number,
            Readiness::new(core.event_fd())?,
            stop_answers.clone(),
        ));
    }
    spawn_local(commands::listen(parts.clone(), commands::bind(runtime)?));
    spawn_local(systemd::report(parts.clone()));
    let mut end = std::pin::pin!(end);
    tokio::select! {
        prepared = replicas.prepare_devices() => prepared?,
        () = &mut end => return Ok(()),
    }
    let metrics = metrics::start(&parts).await?;
    let api = api::start(&parts).await?;
    let Bound { listeners, nbd, native, nvme, mirror } = listeners::open(&parts).await?;
    let registered = Registered::start(runtime, replicas, listeners.first()).await?;
    if let Some(registered) = &registered {
        _ = parts.registered.set(registered.clone());
    }
    runtime.begin_to_listen();
    runtime.log.record(Entry { event: "started".into(), ..Entry::default() });
    if runtime.config.is_relay() {
        relay.start();
        runtime.spawn(commands::take_passed(parts.clone()));
    }

    let serving = async {
        until_ready(relay).await;
        if let Some(registered) = &registered {
            registered.until_tried().await;
        }
        runtime.note_ready();
        on_ready(Ready {
            status: parts.status(),
            nbd,
            native,
            nvme,
            listeners,
            mirror,
            metrics,
            api,
        });
        std::future::pending().await
    };
    tokio::select! {
        () = runtime.until(|| runtime.has_failed()) => {}
        () = runtime.log.release_periodically() => {}
        () = sweep_periodically(&parts) => {}
        () = serving => {}
        () = end => {}
    }
    tokio::join!(stop(&parts, &stop_answers), async {
        if let Some(registered) = &registered {
            registered.leave().await;
        }
    });
    if runtime.config.is_relay() {
        relay.save_last_notes().await;
    }
    runtime.log.finish().await;
    runtime.take_outcome()
}

/// A fenced volume does not keep the others from being announced.
async fn until_ready(relay: &Relay) {
    let is_fenced = |label: &VolumeName| {
        relay.term_of(label).is_some_and(|term| term.is_in(VolumeState::Fenced))
    };
    let has_started = |label: &VolumeName| match relay.term_of(label) {
        Some(term) => term.has_started(),
        None => relay.server_of(label).is_some(),
    };
    relay.runtime.until(|| relay.has_looked()).await;
    relay.until_each_volume(|label| is_fenced(label) || has_started(label)).await;
    let serves_any = || {
        let labels = relay.labels();
        labels.is_empty() || !labels.iter().all(is_fenced)
    };
    relay.runtime.until(serves_any).await;
}

async fn sweep_periodically(parts: &Parts) {
    loop {
        tokio::time::sleep(SWEEP_EVERY).await;
        parts.runtime.release_cores(|name| parts.relay.knows_name(name));
        parts.relay.sweep_peers();
        parts.nvme.forget_deleted_volumes();
    }
}

/// Relays stop first, since their last flush may need this process's replicas.
async fn stop(Parts { runtime, replicas, relay, .. }: &Parts, answers: &Cell<usize>) {
    let tell_all_cores = async |command: fn() -> Command| {
        answers.set(0);
        for core in 0..runtime.cores.len() {
            runtime.send(core, command()).await;
        }
        runtime.until(|| answers.get() == runtime.cores.len()).await;
    };
    runtime.begin_to_stop();
    tell_all_cores(|| Command::StopRelays).await;
    relay.resign().await;
    replicas.with_all_locked(tell_all_cores(|| Command::StopReplicas)).await;
}
