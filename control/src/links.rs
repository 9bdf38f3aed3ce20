//! One address of a volume's replicas, and the task that keeps it connected.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use tercet_engine::{Command, VolumeCommand};
use tercet_protocol::{LINKS_MAX, ReplicaState, VolumeState};

use crate::config::ReplicaAddress;
use crate::greeting::{Greeting, Opened, Peer, Wish};
use crate::images::{close_image, open_image};
use crate::integrity::Reported;
use crate::node::Node;
use crate::service::is_vital;
use crate::status::word;
use crate::volume::Volume;

const LONGEST_PAUSE_WITHOUT_MAJORITY: Duration = Duration::from_millis(250);
/// A replica that has been current for this long starts the back-off afresh.
const FORGIVEN_AFTER: Duration = Duration::from_secs(1);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

struct Backoff {
    first: Duration,
    factor: u32,
    longest: Duration,
}

/// Trying costs the volume nothing.
const AFTER_ABSENCE: Backoff =
    Backoff { first: Duration::from_millis(10), factor: 2, longest: Duration::from_secs(1) };
/// Each try costs a repair, and may cost the clients a pause. The first comes soon, since a replica
/// that has only stalled misses more with each moment.
const AFTER_DISMISSAL: Backoff =
    Backoff { first: Duration::from_millis(20), factor: 4, longest: Duration::from_secs(5) };

impl Backoff {
    /// Counts one more failure, and returns the pause after it.
    fn after(&self, failures: &mut u32) -> Duration {
        let growth = self.factor.saturating_pow(*failures);
        *failures = failures.saturating_add(1);
        self.first.saturating_mul(growth).min(self.longest)
    }
}

pub(crate) struct Link {
    /// Its number on the core.
    pub slot: usize,
    pub address: ReplicaAddress,
    pub peer: Peer,
    /// Whether the core has a connection for it.
    pub is_attached: Cell<bool>,
    /// Its address has turned out to lead to this very process.
    pub is_own: Cell<bool>,
    /// The last attempt to connect failed.
    pub is_unreachable: Cell<bool>,
    /// It has said what it holds, while the volume was being looked for.
    pub is_surveyed: Cell<bool>,
    /// The relay ended the last connection.
    pub was_dismissed: Cell<bool>,
    /// Why it was last taken out, until it is current again.
    pub trouble: RefCell<Option<String>>,
    pub disconnections: Cell<u64>,
    /// As its last connection said.
    pub store: RefCell<Option<String>>,
    /// The state that the journal last heard of.
    pub recorded: Cell<Option<ReplicaState>>,
    pub since: Cell<SystemTime>,
    pub reported: Cell<Reported>,
    /// How often it was found to have gone back in time, and to have a changed image.
    pub rollbacks: Cell<u64>,
    pub image_changes: Cell<u64>,
    /// The core has been told to repair it though it is no member.
    pub is_nominated: Cell<bool>,
    is_dropped: Cell<bool>,
}

impl Link {
    pub(crate) fn new(slot: usize, address: ReplicaAddress, peer: Peer) -> Self {
        Self {
            slot,
            address,
            peer,
            is_attached: Cell::new(false),
            is_own: Cell::new(false),
            is_unreachable: Cell::new(false),
            is_surveyed: Cell::new(false),
            was_dismissed: Cell::new(false),
            trouble: RefCell::default(),
            disconnections: Cell::new(0),
            store: RefCell::default(),
            recorded: Cell::new(None),
            since: Cell::new(SystemTime::now()),
            reported: Cell::default(),
            rollbacks: Cell::new(0),
            image_changes: Cell::new(0),
            is_nominated: Cell::new(false),
            is_dropped: Cell::new(false),
        }
    }

    /// A reason is logged once, however often it recurs.
    pub(crate) fn note_trouble(&self, node: &Node, volume: &Volume, state: &str, reason: String) {
        if self.trouble.replace(Some(reason.clone())).as_ref() != Some(&reason) {
            node.throttle.warn(format!(
                "{}: replica {} is {state}: {reason}",
                volume.name(),
                self.address
            ));
        }
    }

    /// Not that of an earlier connection.
    pub(crate) fn present_trouble(&self) -> Option<String> {
        self.trouble.borrow().clone().filter(|_| !self.is_attached.get())
    }

    /// Call when its state may have changed.
    pub(crate) fn note_state(&self, node: &Node, volume: &Volume) {
        let (state, trouble) = (volume.replica_state(self), self.present_trouble());
        let is_out = matches!(state, ReplicaState::Stale | ReplicaState::Down);
        // A link passes through those states whenever an epoch begins, which is no news.
        if (trouble.is_some() || !is_out) && self.recorded.replace(Some(state)) != Some(state) {
            self.since.set(SystemTime::now());
            node.record_state(volume.entry(
                Some(&self.address),
                &word(state),
                trouble.filter(|_| is_out),
            ));
        }
    }
}

/// Gives a volume that is on its core one more link. The caller holds `changing`.
pub(crate) async fn add(
    node: &Rc<Node>,
    volume: &Rc<Volume>,
    address: ReplicaAddress,
    peer: Peer,
) -> Result<()> {
    let slot = (0..LINKS_MAX)
        .find(|&slot| volume.link_in(slot).is_none())
        .context("too many addresses")?;
    volume.order(node, VolumeCommand::ResetLink(slot)).await??;
    let link = Rc::new(Link::new(slot, address, peer));
    volume.links.borrow_mut().push(link.clone());
    start(node, volume, link);
    Ok(())
}

/// The caller holds `changing`. The replica's files stay as they are.
pub(crate) async fn remove(node: &Node, volume: &Volume, link: &Link) -> Result<()> {
    link.is_dropped.set(true);
    volume.links.borrow_mut().retain(|other| other.slot != link.slot);
    node.announce_change_of(volume);
    volume.order(node, VolumeCommand::ResetLink(link.slot)).await??;
    if let (Peer::Local(host), ReplicaAddress::Local(_)) = (&link.peer, &link.address) {
        // Its disk may well be hung, and the volume has no more need of it.
        _ = tokio::time::timeout(CLOSE_TIMEOUT, close_image(node, host, volume.name())).await;
    }
    Ok(())
}

pub(crate) fn start(node: &Rc<Node>, volume: &Rc<Volume>, link: Rc<Link>) {
    let (for_node, for_volume) = (node.clone(), volume.clone());
    volume.spawn(node, async move {
        tokio::select! {
            biased;
            () = for_volume.until(|| link.is_dropped.get()) => Ok(()),
            result = keep_connected(&for_node, &for_volume, &link) => result,
        }
    });
}

async fn keep_connected(node: &Rc<Node>, volume: &Volume, link: &Link) -> Result<()> {
    let (mut absences, mut dismissals) = (0, 0);
    while !volume.is_in(VolumeState::Fenced) {
        let attempt = connect(node, volume, link).await;
        if link.is_unreachable.replace(attempt.is_err()) != attempt.is_err() {
            node.announce_change_of(volume);
        }
        match attempt {
            Ok(command) => {
                link.is_attached.set(true);
                node.send(volume.core, command).await;
                tokio::select! {
                    () = volume.until(|| !link.is_attached.get()) => {}
                    () = proves_itself(volume, link) => (absences, dismissals) = (0, 0),
                }
                volume.until(|| !link.is_attached.get()).await;
            }
            Err(error) if cannot_start(volume) && is_vital(node, volume) => return Err(error),
            Err(error) => {
                link.note_trouble(node, volume, "down", format!("{error:#}"));
                link.note_state(node, volume);
            }
        }
        let pause = if link.was_dismissed.take() {
            AFTER_DISMISSAL.after(&mut dismissals)
        } else {
            AFTER_ABSENCE.after(&mut absences)
        };
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = async {
                tokio::time::sleep(LONGEST_PAUSE_WITHOUT_MAJORITY).await;
                volume.until(|| !volume.is_in(VolumeState::Serving)).await;
            } => {}
        }
    }
    Ok(())
}

async fn proves_itself(volume: &Volume, link: &Link) {
    volume.until(|| volume.replica_state(link) == ReplicaState::Current).await;
    tokio::time::sleep(FORGIVEN_AFTER).await;
}

/// Whether this process's own replicas leave no majority to wait for.
fn cannot_start(volume: &Volume) -> bool {
    let links = volume.links.borrow();
    let failed = links
        .iter()
        .filter(|link| matches!(link.peer, Peer::Local(_)) && link.is_unreachable.get());
    links.len() - failed.count() <= links.len() / 2
}

async fn connect(node: &Rc<Node>, volume: &Volume, link: &Link) -> Result<Command> {
    let (relay, name) = (volume.key, volume.name());
    let identity = volume.identity(node).context("the volume is not created yet")?;
    match &link.peer {
        Peer::Local(host) => {
            let image = open_image(node, host, name, identity).await?;
            link.store.replace(Some(image.store.name().into()));
            Ok(Command::ConnectLoopback { relay, link: link.slot, replica: image.key })
        }
        Peer::Unusable(reason) => bail!("{reason}; restart the relay when it works again"),
        Peer::Remote(address) => {
            let wish = Wish::Open { identity, process: node.id };
            let offer = Greeting::new(name, wish).send(address, &node.secret).await?;
            let Opened { replica, store, local_key } =
                serde_json::from_slice(offer.reply()).context("a malformed reply")?;
            link.store.replace(Some(store));
            link.is_own.set(local_key.is_some());
            if let Some(key) = local_key {
                let replica = node.images.borrow().get(&key).context("its image has closed")?.key;
                return Ok(Command::ConnectLoopback { relay, link: link.slot, replica });
            }
            let connection = offer.open(&volume.owner).await?;
            Ok(Command::ConnectLink { relay, link: link.slot, replica, connection })
        }
    }
}
