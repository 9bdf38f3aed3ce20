//! The relay role: one volume from its creation on, and the epochs that it serves.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tercet_engine::{Command, LinkCounters, RelayKey};
use tercet_fabric::{Address, Arena, LANDING_SMALL_BUFFERS, Landing, Owner, Region};
use tercet_protocol::{
    Geometry, LINKS_MAX, READS_MAX, RelayConfig, RelayStatus, ReplicaState, VolumeState,
};
use tracing::warn;

use crate::config::{Rate, Size, VolumeConfig, check_volume_size};
use crate::greeting::Identity;
use crate::ledger::Known;
use crate::node::Node;
use crate::{links, provision};

/// Small buffers that a relay's RDMA links may keep posted or in their send queues.
const LINK_BUFFERS: usize = 512;

/// The RDMA clients of a volume whose writes land in its pool, and so are never copied. Each keeps
/// some of that pool for as long as it is connected.
const LANDING_CLIENTS: usize = 4;

/// How long `ready` waits for the rest once a majority serves.
const STRAGGLER_PATIENCE: Duration = Duration::from_millis(300);

pub(crate) enum Peer {
    /// By its index among the node's hosts.
    Local(usize),
    Remote(Address),
}

pub(crate) struct Link {
    pub peer: Peer,
    /// Whether the core has a connection for it.
    pub is_attached: Cell<bool>,
    /// The last attempt to connect failed.
    pub is_unreachable: Cell<bool>,
    /// The relay ended the last connection.
    pub was_dismissed: Cell<bool>,
    /// Why it was last taken out, until it is current again.
    pub trouble: RefCell<Option<String>>,
    pub disconnections: Cell<u64>,
    /// As its last connection said.
    pub store: RefCell<Option<String>>,
}

pub(crate) struct Volume {
    pub config: VolumeConfig,
    pub core: usize,
    pub links: Vec<Link>,
    pub memory: Arc<Region>,
    pub owner: Owner,
    landings: RefCell<Vec<Weak<Landing>>>,
    pub counters: Arc<[LinkCounters; LINKS_MAX]>,
    /// Set once the volume is on its core.
    pub identity: Cell<Option<Identity>>,
    /// The core's last word.
    pub status: RefCell<Option<RelayStatus>>,
    pub has_served: Cell<bool>,
    pub is_logged_as_out: Cell<bool>,
    /// It serves, and the replicas that were right behind the majority have joined too.
    pub has_started: Cell<bool>,
    pub repair_rate: Cell<Rate>,
    pub clients: Cell<usize>,
    arena: Cell<Option<Arena>>,
}

impl Volume {
    pub(crate) fn new(
        config: VolumeConfig,
        core: usize,
        peers: Vec<Peer>,
        arena: Arena,
        owner: Owner,
    ) -> Self {
        let link = |peer| Link {
            peer,
            is_attached: Cell::new(false),
            is_unreachable: Cell::new(false),
            was_dismissed: Cell::new(false),
            trouble: RefCell::default(),
            disconnections: Cell::new(0),
            store: RefCell::default(),
        };
        Self {
            repair_rate: Cell::new(config.repair_rate),
            config,
            core,
            landings: RefCell::default(),
            counters: Arc::default(),
            links: peers.into_iter().map(link).collect(),
            memory: arena.region().clone(),
            owner,
            identity: Cell::new(None),
            status: RefCell::default(),
            has_served: Cell::new(false),
            is_logged_as_out: Cell::new(true),
            has_started: Cell::new(false),
            clients: Cell::new(0),
            arena: Cell::new(Some(arena)),
        }
    }

    pub(crate) fn take_landing(&self) -> Option<Arc<Landing>> {
        let mut taken = self.landings.borrow_mut();
        taken.retain(|landing| landing.strong_count() > 0);
        let landing =
            (taken.len() < LANDING_CLIENTS).then(|| Arc::new(Landing(self.memory.clone())))?;
        taken.push(Arc::downgrade(&landing));
        Some(landing)
    }

    pub(crate) fn is_in(&self, state: VolumeState) -> bool {
        self.status.borrow().as_ref().is_some_and(|status| status.state == state)
    }

    pub(crate) fn replica_state(&self, link: usize) -> ReplicaState {
        let status = self.status.borrow();
        let status = status.as_ref().filter(|_| !self.links[link].is_unreachable.get());
        status.map_or(ReplicaState::Down, |status| status.replicas[link].state)
    }

    /// A reason is logged once, however often it recurs.
    pub(crate) fn note_trouble(&self, node: &Node, link: usize, state: &str, reason: String) {
        let (name, address) = (&self.config.name, &self.config.replicas[link]);
        if self.links[link].trouble.replace(Some(reason.clone())).as_ref() != Some(&reason) {
            node.throttle.warn(format!("{name}: replica {address} is {state}: {reason}"));
        }
    }
}

pub(crate) async fn start(node: Rc<Node>, key: RelayKey) -> Result<()> {
    let name = node.volumes[key.0].config.name.clone();
    bring_up(node, key).await.with_context(|| format!("volume {name}"))
}

async fn bring_up(node: Rc<Node>, key: RelayKey) -> Result<()> {
    let volume = &node.volumes[key.0];
    let (config, ledger) = (&volume.config, node.ledger.as_ref().expect("a relay has one"));
    let known = match ledger.get(&config.name).await {
        Some(known) => check_against_config(config, known)?,
        None => {
            let identity = provision::find_or_create(&node, key).await?;
            let known =
                check_against_config(config, Known { identity, last_served: Default::default() })?;
            ledger.set(&config.name, known).await?;
            known
        }
    };

    let arena = volume.arena.take().expect("a volume starts once");
    let has_rdma_door =
        node.config.native.iter().flatten().any(|door| matches!(door.0, Address::Rdma(_)));
    let landed = if has_rdma_door { LANDING_CLIENTS * LANDING_SMALL_BUFFERS } else { 0 };
    let config = RelayConfig {
        volume: known.identity.id,
        geometry: Geometry::standard(known.identity.size_bytes),
        link_count: volume.links.len(),
        name: ledger.name,
        run: node.run,
        last_served: known.last_served,
        takeover: node.config.takeover,
        durability: config.durability,
        no_quorum_timeout: config.no_quorum_timeout.map(|timeout| timeout.0),
        recovery_grace: config.recovery_grace.0,
        repair_rate: volume.repair_rate.get().bytes_per_second(),
        window_writes: arena.small_buffers() - READS_MAX - LINK_BUFFERS - landed,
    };
    let counters = volume.counters.clone();
    node.send(volume.core, Command::AddRelay { key, config, arena, counters }).await;
    volume.identity.set(Some(known.identity));
    for link in 0..volume.links.len() {
        node.spawn(links::keep_connected(node.clone(), key, link, known.identity));
    }

    node.spawn(record_epochs(node.clone(), key, known));

    node.until(|| volume.has_served.get()).await;
    let is_settled = |link: usize| {
        volume.replica_state(link) == ReplicaState::Current
            || volume.links[link].is_unreachable.get()
    };
    let all_settled = node.until(|| (0..volume.links.len()).all(is_settled));
    _ = tokio::time::timeout(STRAGGLER_PATIENCE, all_settled).await;
    volume.has_started.set(true);
    node.announce_change();
    Ok(())
}

async fn record_epochs(node: Rc<Node>, key: RelayKey, mut known: Known) -> Result<()> {
    let (volume, ledger) = (&node.volumes[key.0], node.ledger.as_ref().expect("a relay has one"));
    let served = || volume.status.borrow().as_ref().map(|status| status.last_served);
    loop {
        node.until(|| served() > Some(known.last_served)).await;
        known.last_served = served().expect("it has served");
        // An old number can only make a later start too modest, so this is no reason to stop.
        if let Err(error) = ledger.set(&volume.config.name, known).await {
            node.throttle.warn(format!("{error:#}"));
        }
    }
}

fn check_against_config(config: &VolumeConfig, known: Known) -> Result<Known> {
    let Identity { size_bytes, replica_count, .. } = known.identity;
    check_volume_size(size_bytes)?;
    let given = config.replicas.len();
    ensure!(given == replica_count, "it has {replica_count} replicas, but {given} were given");
    if let Some(asked) = config.size.filter(|asked| asked.0 != size_bytes) {
        warn!("{}: it exists and keeps its size of {}, not {asked}", config.name, Size(size_bytes));
    }
    Ok(known)
}
