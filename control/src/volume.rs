//! The relay role: one volume from its creation to its first served epoch.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tercet_engine::{Command, RelayKey};
use tercet_fabric::{Address, Arena, Owner, Region};
use tercet_protocol::{READS_MAX, RelayConfig, RelayStatus, ReplicaState, VolumeState};
use tracing::warn;

use crate::config::{Size, VolumeConfig, check_volume_size};
use crate::greeting::Identity;
use crate::ledger::Known;
use crate::node::Node;
use crate::{links, provision};

/// Small buffers that a relay's RDMA links may keep posted or in their send queues.
const LINK_BUFFERS: usize = 512;

pub(crate) enum Peer {
    /// By its index among the node's hosts.
    Local(usize),
    Remote(Address),
}

pub(crate) struct Link {
    pub peer: Peer,
    /// Whether the core has a connection for it.
    pub is_attached: Cell<bool>,
    /// Why it is down.
    pub trouble: RefCell<Option<String>>,
}

pub(crate) struct Volume {
    pub config: VolumeConfig,
    pub core: usize,
    pub links: Vec<Link>,
    pub memory: Arc<Region>,
    pub owner: Owner,
    /// Set once the volume is on its core.
    pub identity: Cell<Option<Identity>>,
    /// The core's last word.
    pub status: RefCell<Option<RelayStatus>>,
    pub has_started: Cell<bool>,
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
        let link = |peer| Link { peer, is_attached: Cell::new(false), trouble: RefCell::default() };
        Self {
            config,
            core,
            links: peers.into_iter().map(link).collect(),
            memory: arena.region().clone(),
            owner,
            identity: Cell::new(None),
            status: RefCell::default(),
            has_started: Cell::new(false),
            clients: Cell::new(0),
            arena: Cell::new(Some(arena)),
        }
    }

    pub(crate) fn is_in(&self, state: VolumeState) -> bool {
        self.status.borrow().as_ref().is_some_and(|status| status.state == state)
    }

    /// Records why a link is down. A reason is logged once, however often it recurs.
    pub(crate) fn note_trouble(&self, node: &Node, link: usize, reason: String) {
        let (name, address) = (&self.config.name, &self.config.replicas[link]);
        if self.links[link].trouble.replace(Some(reason.clone())).as_ref() != Some(&reason) {
            node.throttle.warn(format!("{name}: replica {address} is down: {reason}"));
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
            let identity = provision::find_or_create(&node, volume).await?;
            let known =
                check_against_config(config, Known { identity, last_served: Default::default() })?;
            ledger.set(&config.name, known).await?;
            known
        }
    };

    let arena = volume.arena.take().expect("a volume starts once");
    let relay_config = RelayConfig {
        volume: known.identity.id,
        size_bytes: known.identity.size_bytes,
        member_count: volume.links.len(),
        name: ledger.name,
        run: node.run,
        last_served: known.last_served,
        takeover: node.config.takeover,
        durability: config.durability,
        no_quorum_timeout: config.no_quorum_timeout.map(|timeout| timeout.0),
        window_writes: arena.small_buffers() - READS_MAX - LINK_BUFFERS,
    };
    node.send(volume.core, Command::AddRelay { key, config: relay_config, arena }).await;
    volume.identity.set(Some(known.identity));
    for link in 0..volume.links.len() {
        node.spawn(links::keep_connected(node.clone(), key, link, known.identity));
    }

    node.until(|| volume.status.borrow().as_ref().is_some_and(has_settled)).await;
    let RelayStatus { refusal, epoch, .. } =
        volume.status.borrow().clone().expect("it has settled");
    if let Some(reason) = refusal {
        let listed = config
            .replicas
            .iter()
            .enumerate()
            .map(|(link, address)| format!("\n  replica {link} is {address}"));
        bail!("refusing to serve: {reason}.{}", listed.collect::<String>());
    }
    ledger.set(&config.name, Known { last_served: epoch, ..known }).await?;
    volume.has_started.set(true);
    node.announce_change();
    Ok(())
}

/// Refused, or serving with no replica still on its way in.
fn has_settled(status: &RelayStatus) -> bool {
    let is_joining = |replica: &tercet_protocol::ReplicaStatus| {
        replica.state == ReplicaState::Stale && replica.exclusion.is_none()
    };
    status.refusal.is_some()
        || (status.state == VolumeState::Serving && !status.replicas.iter().any(is_joining))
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
