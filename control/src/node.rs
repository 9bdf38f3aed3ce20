//! The state of one process, which the control thread's tasks share.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_engine::{Command, CoreHandle, CoreSettings, RelayKey};
use tercet_fabric::Secret;
use tercet_protocol::RunId;
use tercet_store::Directory;
use tokio::sync::Mutex;

use crate::config::{Config, ReplicaAddress, VolumeName};
use crate::failover::Failover;
use crate::flapping::Flapping;
use crate::greeting::Peer;
use crate::host::Host;
use crate::images::Image;
use crate::journal::Journal;
use crate::ledger::Ledger;
use crate::nvme::Target;
use crate::pools::Pools;
use crate::scrub::Permits;
use crate::throttle::Throttle;
use crate::volume::Volume;
use crate::waiting::Waiters;

/// How soon control looks again at a core's full queue.
const COMMAND_RETRY: Duration = Duration::from_millis(1);

pub(crate) struct Node {
    /// Tells this process from others, whatever their addresses.
    pub id: RunId,
    pub config: Config,
    pub secret: Secret,
    pub cores: Vec<CoreHandle>,
    pub pools: Pools,
    /// Only a process that relays writes it.
    pub ledger: Rc<Ledger>,
    pub failover: Failover,
    pub nvme: Target,
    /// Those that it has a term for.
    pub volumes: RefCell<HashMap<VolumeName, Rc<Volume>>>,
    /// The host of each `[[replica]]`.
    pub listening_hosts: Vec<Rc<Host>>,
    /// By their keys.
    pub images: RefCell<BTreeMap<usize, Rc<Image>>>,
    /// Held while a volume is created or deleted.
    pub creating: Mutex<()>,
    pub scrub_permits: Permits,
    pub throttle: Throttle,
    pub journal: Journal,
    pub flapping: RefCell<Flapping>,
    /// Its listeners are open.
    pub is_listening: Cell<bool>,
    /// The first error that must end the process.
    pub failure: RefCell<Option<anyhow::Error>>,
    pub is_stopping: Cell<bool>,
    /// How many cores have answered a command to stop.
    pub stop_answers: Cell<usize>,
    /// One name has one core, so a relay and its local replicas can share buffers.
    placement: RefCell<HashMap<VolumeName, usize>>,
    /// A directory is unlocked when nothing uses it any more.
    hosts: RefCell<Vec<Weak<Host>>>,
    numbers: Cell<usize>,
    waiters: Waiters,
    /// Every task is one, so they are kept apart.
    stop_waiters: Waiters,
    pub directory: Arc<Directory>,
}

impl Node {
    /// Locks the directories and starts the cores.
    pub(crate) async fn new(config: Config, cores: Vec<CoreSettings>) -> Result<Self> {
        let secret = config.read_secret()?;
        let directory = Arc::new(Directory::lock(&config.dir)?);
        let ledger = Rc::new(Ledger::open(directory.clone())?);
        let pools = Pools::new(&config, cores.len());
        let cores = cores.into_iter().map(CoreHandle::spawn).collect::<Result<_, _>>();
        let mut node = Self {
            id: RunId(random_id()?),
            config: config.clone(),
            secret,
            cores: cores.context("starting a core")?,
            pools,
            ledger,
            failover: Failover::new(&config)?,
            nvme: Target::new(),
            volumes: RefCell::default(),
            hosts: RefCell::default(),
            numbers: Cell::new(0),
            listening_hosts: Vec::new(),
            images: RefCell::default(),
            creating: Mutex::default(),
            scrub_permits: Permits::default(),
            throttle: Throttle::new(),
            journal: Journal::open(&config.dir)?,
            flapping: RefCell::default(),
            is_listening: Cell::new(false),
            failure: RefCell::default(),
            is_stopping: Cell::new(false),
            stop_answers: Cell::new(0),
            placement: RefCell::default(),
            waiters: Waiters::default(),
            stop_waiters: Waiters::default(),
            directory,
        };
        for replica in &config.replicas {
            let host = node.host_of(replica.dir.as_ref().unwrap_or(&config.dir)).await?;
            node.listening_hosts.push(host);
        }
        let chosen =
            config.volumes.iter().filter_map(|volume| Some((volume.name.clone(), volume.core?)));
        node.placement.get_mut().extend(chosen);
        Ok(node)
    }

    pub(crate) fn has_etcd(&self) -> bool {
        !self.config.etcd.is_empty()
    }

    /// Never the same twice.
    pub(crate) fn next_number(&self) -> usize {
        self.numbers.replace(self.numbers.get() + 1)
    }

    pub(crate) fn volume(&self, name: &VolumeName) -> Option<Rc<Volume>> {
        self.volumes.borrow().get(name).cloned()
    }

    pub(crate) fn volume_with(&self, key: RelayKey) -> Option<Rc<Volume>> {
        self.volumes.borrow().values().find(|volume| volume.key == key).cloned()
    }

    pub(crate) fn hosts(&self) -> Vec<Rc<Host>> {
        self.hosts.borrow_mut().retain(|host| host.strong_count() > 0);
        self.hosts.borrow().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) async fn peer_at(&self, address: &ReplicaAddress) -> Result<Peer> {
        Ok(match address {
            ReplicaAddress::Local(dir) => Peer::Local(self.host_of(dir).await?),
            ReplicaAddress::Fabric(address) => {
                let own =
                    self.config.replicas.iter().position(|replica| replica.listen.0 == *address);
                own.map_or_else(
                    || Peer::Remote(address.clone()),
                    |index| Peer::Local(self.listening_hosts[index].clone()),
                )
            }
        })
    }

    /// The host of this directory, which is locked if it is new.
    async fn host_of(&self, dir: &Path) -> Result<Rc<Host>> {
        let real = |path: &Path| -> Option<PathBuf> { path.canonicalize().ok() };
        let is_same =
            |other: &Directory| real(dir).is_some_and(|dir| Some(dir) == real(other.path()));
        if let Some(host) = self.hosts().into_iter().find(|host| is_same(&host.directory)) {
            return Ok(host);
        }
        let directory = if is_same(&self.directory) {
            self.directory.clone()
        } else {
            let dir = dir.to_owned();
            off_thread(move || Directory::lock(&dir)).await?.into()
        };
        let host = Rc::new(Host::new(directory)?);
        self.hosts.borrow_mut().push(Rc::downgrade(&host));
        Ok(host)
    }

    pub(crate) fn core_of(&self, volume: &VolumeName) -> usize {
        let mut placement = self.placement.borrow_mut();
        if let Some(&core) = placement.get(volume) {
            return core;
        }
        let load = |core: &usize| placement.values().filter(|&placed| placed == core).count();
        let idlest = (0..self.cores.len()).min_by_key(load).expect("at least one core");
        placement.insert(volume.clone(), idlest);
        idlest
    }

    pub(crate) async fn send(&self, core: usize, mut command: Command) {
        while let Some(refused) = self.cores[core].try_send(command) {
            command = refused;
            tokio::time::sleep(COMMAND_RETRY).await;
        }
    }

    /// Call after changing anything that a task may be waiting for.
    pub(crate) fn announce_change(&self) {
        self.waiters.announce();
        self.volumes.borrow().values().for_each(|volume| volume.waiters.announce());
    }

    /// The same for a change of one volume alone. Waking all would make a start quadratic.
    pub(crate) fn announce_change_of(&self, volume: &Volume) {
        self.waiters.announce();
        volume.waiters.announce();
    }

    /// A task of each volume's own waits on that volume instead.
    pub(crate) async fn until(&self, holds: impl FnMut() -> bool) {
        self.waiters.until(holds).await;
    }

    /// Ends with the first change after this call.
    #[cfg(feature = "etcd")]
    pub(crate) fn next_change(&self) -> impl Future<Output = ()> + use<> {
        self.waiters.next()
    }

    pub(crate) fn begin_to_stop(&self) {
        self.is_stopping.set(true);
        self.stop_waiters.announce();
        self.announce_change();
    }

    pub(crate) fn fail(&self, error: anyhow::Error) {
        self.failure.borrow_mut().get_or_insert(error);
        self.announce_change();
    }

    /// Runs a task until the process begins to stop. Its error stops the process.
    pub(crate) fn spawn(self: &Rc<Self>, task: impl Future<Output = Result<()>> + 'static) {
        let node = self.clone();
        tokio::task::spawn_local(async move {
            tokio::select! {
                biased;
                () = node.stop_waiters.until(|| node.is_stopping.get()) => {}
                result = task => result.unwrap_or_else(|error| node.fail(error)),
            }
        });
    }
}

pub(crate) fn random_id() -> Result<[u8; 16]> {
    let mut id = [0; 16];
    getrandom::fill(&mut id).context("drawing random bytes")?;
    Ok(id)
}

/// For work that waits for a disk.
pub(crate) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("a panic aborts the process")
}
