//! The state of one process, which the control thread's tasks share.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_engine::{Command, CoreHandle, CoreSettings};
use tercet_fabric::{Arena, Backing, Owner, Secret, Settings};
use tercet_protocol::RunId;
use tercet_store::Directory;
use tokio::sync::watch;
use tracing::info;

use crate::config::{Config, ReplicaAddress, VolumeName};
use crate::host::{Host, Image};
use crate::journal::Journal;
use crate::ledger::Ledger;
use crate::throttle::Throttle;
use crate::volume::{Peer, Volume};

/// How soon control looks again at a core's full queue.
const COMMAND_RETRY: Duration = Duration::from_millis(1);

pub(crate) struct Node {
    pub config: Config,
    pub secret: Secret,
    pub run: RunId,
    pub cores: Vec<CoreHandle>,
    /// Only a process that relays has one.
    pub ledger: Option<Ledger>,
    /// Indexed by `RelayKey`.
    pub volumes: Vec<Volume>,
    pub hosts: Vec<Host>,
    /// The host of each `[[replica]]`.
    pub listening_hosts: Vec<usize>,
    /// Indexed by `ReplicaKey`.
    pub images: RefCell<Vec<Rc<Image>>>,
    pub throttle: Throttle,
    pub journal: Journal,
    /// Its listeners are open.
    pub is_listening: Cell<bool>,
    /// The first error that must end the process.
    pub failure: RefCell<Option<anyhow::Error>>,
    pub is_stopping: Cell<bool>,
    /// How many cores have answered a command to stop.
    pub stop_answers: Cell<usize>,
    /// One name has one core, so a relay and its local replicas can share buffers.
    placement: RefCell<HashMap<VolumeName, usize>>,
    changes: watch::Sender<()>,
    has_mentioned_hugepages: Cell<bool>,
    directory: Arc<Directory>,
}

impl Node {
    /// Locks the directories and starts the cores.
    pub(crate) fn new(config: Config, cores: Vec<CoreSettings>) -> Result<Self> {
        let secret = config.read_secret()?;
        let directory = Arc::new(Directory::lock(&config.dir)?);
        let ledger =
            (!config.volumes.is_empty()).then(|| Ledger::open(directory.clone())).transpose()?;
        let cores = cores.into_iter().map(CoreHandle::spawn).collect::<Result<_, _>>();
        let mut node = Self {
            config: config.clone(),
            secret,
            run: RunId(random_id()?),
            cores: cores.context("starting a core")?,
            ledger,
            volumes: Vec::new(),
            hosts: Vec::new(),
            listening_hosts: Vec::new(),
            images: RefCell::default(),
            throttle: Throttle::new(),
            journal: Journal::open(&config.dir)?,
            is_listening: Cell::new(false),
            failure: RefCell::default(),
            is_stopping: Cell::new(false),
            stop_answers: Cell::new(0),
            placement: RefCell::default(),
            changes: watch::Sender::new(()),
            has_mentioned_hugepages: Cell::new(false),
            directory,
        };
        node.add_roles(&config)?;
        Ok(node)
    }

    fn add_roles(&mut self, config: &Config) -> Result<()> {
        for replica in &config.replicas {
            let host = self.host_of(replica.dir.as_ref().unwrap_or(&config.dir))?;
            self.listening_hosts.push(host);
        }
        let chosen =
            config.volumes.iter().filter_map(|volume| Some((volume.name.clone(), volume.core?)));
        self.placement.get_mut().extend(chosen);
        for volume in &config.volumes {
            let peers = volume
                .replicas
                .iter()
                .map(|address| self.peer_at(address))
                .collect::<Result<_>>()?;
            let core = self.core_of(&volume.name);
            let (arena, owner) = self.new_pool(core)?;
            self.volumes.push(Volume::new(volume.clone(), core, peers, arena, owner));
        }
        Ok(())
    }

    fn peer_at(&mut self, address: &ReplicaAddress) -> Result<Peer> {
        Ok(match address {
            ReplicaAddress::Local(dir) => Peer::Local(self.host_of(dir)?),
            ReplicaAddress::Fabric(address) => {
                let own =
                    self.config.replicas.iter().position(|replica| replica.listen.0 == *address);
                own.map_or_else(
                    || Peer::Remote(address.clone()),
                    |index| Peer::Local(self.listening_hosts[index]),
                )
            }
        })
    }

    /// The host of this directory, which is locked if it is new.
    fn host_of(&mut self, dir: &Path) -> Result<usize> {
        let real = |path: &Path| -> Option<PathBuf> { path.canonicalize().ok() };
        let is_same =
            |other: &Directory| real(dir).is_some_and(|dir| Some(dir) == real(other.path()));
        if let Some(index) = self.hosts.iter().position(|host| is_same(&host.directory)) {
            return Ok(index);
        }
        let directory = if is_same(&self.directory) {
            self.directory.clone()
        } else {
            Directory::lock(dir)?.into()
        };
        self.hosts.push(Host::new(directory)?);
        Ok(self.hosts.len() - 1)
    }

    pub(crate) fn core_of(&self, volume: &VolumeName) -> usize {
        let mut placement = self.placement.borrow_mut();
        let load = |core: &usize| placement.values().filter(|&placed| placed == core).count();
        let idlest = (0..self.cores.len()).min_by_key(load).expect("at least one core");
        *placement.entry(volume.clone()).or_insert(idlest)
    }

    pub(crate) fn new_pool(&self, core: usize) -> Result<(Arena, Owner)> {
        let size = self.config.pool;
        let arena =
            Arena::new(size.0 as usize).with_context(|| format!("allocating a pool of {size}"))?;
        if arena.region().backing() == Backing::Transparent
            && !self.has_mentioned_hugepages.replace(true)
        {
            info!(
                "no reserved hugepages are free, so buffers use transparent ones (see vm.nr_hugepages)"
            );
        }
        let owner = self.owner_of(core, &arena);
        Ok((arena, owner))
    }

    pub(crate) fn owner_of(&self, core: usize, arena: &Arena) -> Owner {
        let Config { relaxed_ordering, traffic_class, .. } = self.config;
        let settings = Settings { relaxed_ordering, traffic_class, ..Settings::default() };
        Owner::new(self.cores[core].poller().clone(), arena.region().clone(), settings)
    }

    pub(crate) async fn send(&self, core: usize, mut command: Command) {
        while let Some(refused) = self.cores[core].try_send(command) {
            command = refused;
            tokio::time::sleep(COMMAND_RETRY).await;
        }
    }

    /// Call after changing anything that a task may be waiting for.
    pub(crate) fn announce_change(&self) {
        self.changes.send_replace(());
    }

    pub(crate) async fn until(&self, mut holds: impl FnMut() -> bool) {
        self.changes.subscribe().wait_for(|()| holds()).await.expect("the sender is ours");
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
                () = node.until(|| node.is_stopping.get()) => {}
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
