//! A process from its start to its stop.

use std::net::SocketAddr;
use std::rc::Rc;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use tercet_engine::{Command, RelayKey};
use tercet_fabric::{Address, CLIENT_POOL_BYTES, Listener, Readiness};
use tercet_protocol::VolumeState;
use tokio::task::{LocalSet, spawn_local};
use tracing::warn;

use crate::config::{Config, ListenAddress, NbdAddress, Size};
use crate::doors::Door;
use crate::journal::Entry;
use crate::node::Node;
use crate::status::Status;
use crate::{admin, devices, events, host, metrics, native, stop_signal, systemd, volume};

/// What a process serves, once it does. Addresses have their real ports.
#[derive(Debug)]
pub struct Ready {
    pub status: Status,
    pub nbd: Vec<NbdAddress>,
    pub native: Vec<Address>,
    pub listeners: Vec<Address>,
    pub metrics: Option<SocketAddr>,
}

/// Makes this thread the control thread, and serves until SIGTERM, SIGINT or SIGHUP.
pub fn run(config: Config, on_ready: impl FnOnce(Ready)) -> Result<()> {
    run_until(config, on_ready, stop_signal)
}

/// The same, until what `end` returns has come. That is called first, on the control thread.
pub fn run_until<End: Future<Output = ()>>(
    config: Config,
    on_ready: impl FnOnce(Ready),
    end: impl FnOnce() -> Result<End>,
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

async fn serve(
    config: Config,
    on_ready: impl FnOnce(Ready),
    end: impl Future<Output = ()>,
) -> Result<()> {
    let cores = config.check()?;
    let node = Rc::new(Node::new(config, cores)?);
    for (number, core) in node.cores.iter().enumerate() {
        spawn_local(events::follow(node.clone(), number, Readiness::new(core.event_fd())?));
    }
    spawn_local(admin::listen(node.clone(), admin::bind(&node.config.dir)?));
    spawn_local(systemd::report(node.clone()));
    let mut end = std::pin::pin!(end);
    tokio::select! {
        prepared = devices::prepare(&node) => prepared?,
        () = &mut end => return Ok(()),
    }
    let metrics = metrics::start(&node).await?;
    let (listeners, nbd, native) = open_listeners(&node).await?;
    node.is_listening.set(true);
    node.announce_change();
    node.journal.record(Entry { event: "started".into(), ..Entry::default() });
    for key in (0..node.volumes.len()).map(RelayKey) {
        node.spawn(volume::start(node.clone(), key));
    }

    let serving = async {
        node.until(|| is_ready(&node)).await;
        on_ready(Ready { status: Status::of(&node), nbd, native, listeners, metrics });
        std::future::pending().await
    };
    tokio::select! {
        () = node.until(|| node.failure.borrow().is_some()) => {}
        () = serving => {}
        () = end => {}
    }
    stop(&node).await;
    node.journal.finish().await;
    node.failure.take().map_or(Ok(()), Err)
}

/// A fenced volume does not keep the others from being announced.
fn is_ready(node: &Node) -> bool {
    let started = node.volumes.iter().filter(|volume| volume.has_started.get()).count();
    let is_decided =
        |volume: &volume::Volume| volume.has_started.get() || volume.is_in(VolumeState::Fenced);
    node.volumes.iter().all(is_decided) && (started > 0 || node.volumes.is_empty())
}

async fn bind(node: &Node, address: &Address, pool: Size) -> Result<Listener> {
    let memlock = getrlimit(Resource::Memlock).current.filter(|&limit| limit < pool.0);
    if let (Address::Rdma(_), Some(limit), false) = (address, memlock, geteuid().is_root()) {
        warn!(
            "{address}: each peer needs up to {pool} of locked memory, and the limit is {}; raise it \
             with `ulimit -l unlimited` or LimitMEMLOCK=infinity",
            Size(limit)
        );
    }
    Listener::bind(address, node.secret.clone())
        .await
        .with_context(|| format!("listener {address}"))
}

/// Binds them all before any takes a peer, so that a failure here leaves nothing to stop. Returns
/// the addresses for relays, for NBD and for native clients.
async fn open_listeners(node: &Rc<Node>) -> Result<(Vec<Address>, Vec<NbdAddress>, Vec<Address>)> {
    let config = &node.config;
    let mut listeners = Vec::new();
    for replica in &config.replicas {
        listeners.push(bind(node, &replica.listen.0, config.pool).await?);
    }
    let default =
        node.volumes.first().map(|_| ListenAddress(Address::Shm(config.dir.join("native.sock"))));
    let mut natives = Vec::new();
    for address in config.native.as_deref().unwrap_or(default.as_slice()) {
        natives.push(bind(node, &address.0, Size(CLIENT_POOL_BYTES as u64)).await?);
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
    let native = natives.iter().map(|listener| listener.address().clone()).collect();
    natives.into_iter().for_each(|listener| node.spawn(native::listen(node.clone(), listener)));
    Ok((addresses, nbd, native))
}

/// Relays first, since their last flush may need this process's replicas.
async fn stop(node: &Node) {
    node.is_stopping.set(true);
    node.announce_change();
    tell_all_cores(node, || Command::StopRelays).await;
    node.volumes.iter().for_each(|volume| _ = volume.status.take());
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
