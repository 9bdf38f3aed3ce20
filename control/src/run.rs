//! A process from its start to its stop.

use std::rc::Rc;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tercet_engine::{Command, RelayKey};
use tercet_fabric::{Address, Listener, Readiness};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{LocalSet, spawn_local};
use tracing::info;

use crate::config::{Config, NbdAddress};
use crate::doors::Door;
use crate::node::Node;
use crate::status::Status;
use crate::{admin, events, host, volume};

/// What a process serves, once it does. Addresses have their real ports.
#[derive(Debug)]
pub struct Ready {
    pub status: Status,
    pub nbd: Vec<NbdAddress>,
    pub listeners: Vec<Address>,
}

/// Makes this thread the control thread, and serves until SIGTERM or SIGINT.
pub fn run(config: Config, on_ready: impl FnOnce(Ready)) -> Result<()> {
    // Each client costs a descriptor, and the soft limit is low only for the sake of `select`.
    let limit = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_name("control-io")
        .build()?;
    let tasks = LocalSet::new();
    let result = tasks.block_on(&runtime, serve(config, on_ready));
    // Dropping the tasks removes the sockets. A name lookup that hangs is not waited for.
    runtime.block_on(async { drop(tasks) });
    runtime.shutdown_background();
    result
}

async fn serve(config: Config, on_ready: impl FnOnce(Ready)) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let cores = config.check()?;
    let node = Rc::new(Node::new(config, cores)?);
    for (number, core) in node.cores.iter().enumerate() {
        spawn_local(events::follow(node.clone(), number, Readiness::new(core.event_fd())?));
    }
    spawn_local(admin::listen(node.clone(), admin::bind(&node.config.dir)?));
    let (listeners, nbd) = open_listeners(&node).await?;
    for key in (0..node.volumes.len()).map(RelayKey) {
        node.spawn(volume::start(node.clone(), key));
    }

    let serving = async {
        node.until(|| node.volumes.iter().all(|volume| volume.has_started.get())).await;
        on_ready(Ready { status: Status::of(&node), nbd, listeners });
        std::future::pending().await
    };
    tokio::select! {
        _ = terminate.recv() => info!("stopping, on SIGTERM"),
        _ = interrupt.recv() => info!("stopping, on SIGINT"),
        () = node.until(|| node.failure.borrow().is_some()) => {}
        () = serving => {}
    }
    stop(&node).await;
    node.failure.take().map_or(Ok(()), Err)
}

/// Binds them all before any takes a peer, so that a failure here leaves nothing to stop.
async fn open_listeners(node: &Rc<Node>) -> Result<(Vec<Address>, Vec<NbdAddress>)> {
    let config = &node.config;
    let mut listeners = Vec::new();
    for replica in &config.replicas {
        let address = &replica.listen.0;
        listeners.push(
            Listener::bind(address, node.secret.clone())
                .await
                .with_context(|| format!("listener {address}"))?,
        );
    }
    let default = node.volumes.first().map(|_| NbdAddress::Unix(config.dir.join("nbd.sock")));
    let mut doors = Vec::new();
    for address in config.nbd.as_deref().unwrap_or(default.as_slice()) {
        doors.push(Door::bind(address, &config.allow).await?);
    }

    let addresses = listeners.iter().map(|listener| listener.address().clone()).collect();
    for (listener, &host) in listeners.into_iter().zip(&node.listening_hosts) {
        node.spawn(host::listen(node.clone(), host, listener));
    }
    let (doors, nbd): (Vec<_>, _) = doors.into_iter().unzip();
    doors.into_iter().for_each(|door| node.spawn(door.listen(node.clone())));
    Ok((addresses, nbd))
}

/// Relays first, since their last flush may need this process's replicas.
async fn stop(node: &Node) {
    node.is_stopping.set(true);
    node.announce_change();
    tell_all_cores(node, || Command::StopRelays).await;
    // An image that is being opened must reach its core, and none may follow.
    let mut locks = Vec::new();
    for host in &node.hosts {
        locks.push(host.open.lock().await);
    }
    tell_all_cores(node, || Command::StopReplicas).await;
}

async fn tell_all_cores(node: &Node, command: impl Fn() -> Command) {
    node.stop_answers.set(0);
    for core in 0..node.cores.len() {
        node.send(core, command()).await;
    }
    node.until(|| node.stop_answers.get() == node.cores.len()).await;
}
