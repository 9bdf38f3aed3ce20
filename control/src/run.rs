//! A process from its start to its stop.

use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use tercet_engine::Command;
use tercet_fabric::{Address, Listener, Readiness};
use tercet_memory::CLIENT_POOL_BYTES;
use tercet_protocol::VolumeState;
use tokio::task::{LocalSet, spawn_local};
use tracing::warn;

use crate::config::{Config, ListenAddress, NbdAddress, Size, VolumeName};
use crate::doors::Door;
use crate::journal::Entry;
use crate::node::Node;
use crate::status::Status;
use crate::{
    admin, devices, events, failover, flapping, host, metrics, native, notes, nvme, service,
    stop_signal, systemd,
};

/// What a process serves, once it does. Addresses have their real ports.
#[derive(Debug)]
pub struct Ready {
    pub status: Status,
    pub nbd: Vec<NbdAddress>,
    pub native: Vec<Address>,
    pub nvme: Vec<Address>,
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

async fn serve(
    config: Config,
    on_ready: impl FnOnce(Ready),
    end: impl Future<Output = ()>,
) -> Result<()> {
    let cores = config.check()?;
    let node = Rc::new(Node::new(config, cores).await?);
    for (number, core) in node.cores.iter().enumerate() {
        spawn_local(events::follow(node.clone(), number, Readiness::new(core.event_fd())?));
    }
    spawn_local(admin::listen(node.clone(), admin::bind(&node)?));
    spawn_local(systemd::report(node.clone()));
    let mut end = std::pin::pin!(end);
    tokio::select! {
        prepared = devices::prepare(&node) => prepared?,
        () = &mut end => return Ok(()),
    }
    let metrics = metrics::start(&node).await?;
    let Bound { listeners, nbd, native, nvme } = open_listeners(&node).await?;
    node.is_listening.set(true);
    node.announce_change();
    node.journal.record(Entry { event: "started".into(), ..Entry::default() });
    node.spawn(flapping::release_periodically(node.clone()));
    if node.config.is_relay() {
        node.spawn(notes::keep(node.clone()));
    }
    node.spawn(start_volumes(node.clone()));

    let serving = async {
        until_ready(&node).await;
        on_ready(Ready { status: Status::of(&node), nbd, native, nvme, listeners, metrics });
        std::future::pending().await
    };
    tokio::select! {
        () = node.until(|| node.failure.borrow().is_some()) => {}
        () = serving => {}
        () = end => {}
    }
    stop(&node).await;
    notes::save_last(&node).await;
    node.record_held_states();
    node.journal.finish().await;
    node.failure.take().map_or(Ok(()), Err)
}

async fn start_volumes(node: Rc<Node>) -> Result<()> {
    for name in node.all_names() {
        match node.known(&name).deleted.as_deref() {
            Some([_, ..]) => {
                warn!("{name}: some replicas still hold it; run `tercet volume delete` again")
            }
            Some([]) if node.configured(&name).is_some() => {
                warn!(
                    "{name}: it has been deleted, and only `tercet volume create` makes it again"
                );
            }
            _ => {}
        }
    }
    if node.has_etcd() {
        spawn_local(failover::run(node));
        return Ok(());
    }
    for name in node.names() {
        let begun = service::begin(&node, &name, node.config.takeover).await;
        begun.with_context(|| format!("volume {name}"))?;
    }
    Ok(())
}

/// A fenced volume does not keep the others from being announced.
async fn until_ready(node: &Node) {
    let is_fenced = |name: &VolumeName| {
        node.volume(name).is_some_and(|volume| volume.is_in(VolumeState::Fenced))
    };
    let has_started = |name: &VolumeName| match node.volume(name) {
        Some(volume) => volume.has_started.get(),
        None => failover::server_of(node, name).is_some(),
    };
    node.until(|| !node.has_etcd() || node.failover.has_looked.get()).await;
    node.until_each_volume(|name| is_fenced(name) || has_started(name)).await;
    node.until(|| {
        let names = node.names();
        names.is_empty() || !names.iter().all(is_fenced)
    })
    .await;
}

fn warn_of_memlock(address: &Address, pool: Size) {
    let memlock = getrlimit(Resource::Memlock).current.filter(|&limit| limit < pool.0);
    if let (Address::Rdma(_), Some(limit), false) = (address, memlock, geteuid().is_root()) {
        warn!(
            "{address}: its peers need at least {pool} of locked memory, and the limit is {}; raise it \
             with `ulimit -l unlimited` or LimitMEMLOCK=infinity",
            Size(limit)
        );
    }
}

async fn bind(node: &Node, address: &Address, pool: Size) -> Result<Listener> {
    warn_of_memlock(address, pool);
    Listener::bind(address, node.secret.clone())
        .await
        .with_context(|| format!("listener {address}"))
}

/// As in [`Ready`].
struct Bound {
    listeners: Vec<Address>,
    nbd: Vec<NbdAddress>,
    native: Vec<Address>,
    nvme: Vec<Address>,
}

/// Binds them all before any takes a peer, so that a failure here leaves nothing to stop.
async fn open_listeners(node: &Rc<Node>) -> Result<Bound> {
    let config = &node.config;
    let pool = Size(config.share_size().segments_for(1).sum::<usize>() as u64);
    let mut listeners = Vec::new();
    for replica in &config.replicas {
        listeners.push(bind(node, &replica.listen.0, pool).await?);
    }
    let default =
        config.is_relay().then(|| ListenAddress(Address::Shm(config.dir.join("native.sock"))));
    let mut natives = Vec::new();
    for address in config.native.as_deref().unwrap_or(default.as_slice()) {
        natives.push(bind(node, &address.0, Size(CLIENT_POOL_BYTES as u64)).await?);
    }
    let default = config.is_relay().then(|| NbdAddress::Unix(config.dir.join("nbd.sock")));
    let mut doors = Vec::new();
    for address in config.nbd.as_deref().unwrap_or(default.as_slice()) {
        doors.push(Door::bind(address, &config.allow).await?);
    }
    let mut targets = Vec::new();
    for address in &config.nvme {
        warn_of_memlock(&address.to_address(), pool);
        targets.push(nvme::Listener::bind(address, config).await?);
    }
    if !targets.is_empty() {
        nvme::start(node).await?;
    }

    let addresses = listeners.iter().map(|listener| listener.address().clone()).collect();
    for (host, listener) in listeners.into_iter().enumerate() {
        node.spawn(host::listen(node.clone(), host, listener));
    }
    let (doors, nbd): (Vec<_>, _) = doors.into_iter().unzip();
    doors.into_iter().for_each(|door| node.spawn(door.listen(node.clone())));
    let native = natives.iter().map(|listener| listener.address().clone()).collect();
    natives.into_iter().for_each(|listener| node.spawn(native::listen(node.clone(), listener)));
    let (targets, nvme): (Vec<_>, _) = targets.into_iter().unzip();
    for (listener, number) in targets.into_iter().zip(1..=u16::MAX) {
        node.spawn(listener.listen(node.clone(), number));
    }
    Ok(Bound { listeners: addresses, nbd, native, nvme })
}

/// Relays first, since their last flush may need this process's replicas.
async fn stop(node: &Node) {
    node.begin_to_stop();
    tell_all_cores(node, || Command::StopRelays).await;
    for volume in node.volumes.borrow().values() {
        service::wind_up(node, volume);
        volume.status.take();
    }
    failover::resign(node).await;
    // An image that is being opened must reach its core, and none may follow.
    let (hosts, mut locks) = (node.hosts(), Vec::new());
    for host in &hosts {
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
