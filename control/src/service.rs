//! Begins and ends a term as a volume's relay, and writes down what the term learns.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use tercet_engine::{Command, RelayKey, VolumeCommand};
use tercet_memory::Share;
use tercet_protocol::{Geometry, LINKS_MAX, READS_MAX, RelayConfig, ReplicaState, RunId};
use tracing::{info, warn};

use crate::catalogue::Publish;
use crate::config::{Size, VolumeName, check_volume_size};
use crate::greeting::{Identity, Peer};
use crate::known::Known;
use crate::links::{self, Link};
use crate::node::{Node, random_id};
use crate::pools::Allotment;
use crate::scrub::{self, Scrub};
use crate::volume::{Life, Volume};
use crate::{integrity, members, notes, provision};

/// Small buffers that a relay's RDMA links may keep posted or in their send queues.
const LINK_BUFFERS: usize = 512;

/// How long `ready` waits for the rest once a majority serves.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(300);
const RETRY_EVERY: Duration = Duration::from_secs(1);

/// There must be no term for this name.
pub(crate) async fn begin(
    node: &Rc<Node>,
    name: &VolumeName,
    takeover: bool,
) -> Result<Rc<Volume>> {
    let known = node.known(name);
    let config = known.config(node.configured(name)).context("it is not configured")?;
    let count = config.replicas.len();
    ensure!(
        (1..=LINKS_MAX).contains(&count),
        "with the changes that `tercet member` has made it would have {count} replicas; correct its list"
    );
    if node.configured(name).is_some_and(|given| given.replicas != config.replicas) {
        let list: Vec<_> = config.replicas.iter().map(ToString::to_string).collect();
        info!("{name}: commands have changed its replicas to {}", list.join(", "));
    }
    let mut links = Vec::new();
    for (slot, address) in config.replicas.iter().enumerate() {
        let is_configured =
            node.configured(name).is_some_and(|given| given.replicas.contains(address));
        let peer = match node.peer_at(address).await {
            // No edit of the config could get the relay past this one.
            Err(error) if !is_configured => Peer::Unusable(format!("{error:#}")),
            peer => peer?,
        };
        links.push(Rc::new(Link::new(slot, address.clone(), peer)));
    }
    let core = node.core_of(name);
    let Allotment { share, owner, .. } = node.pools.allot(&node.cores[core])?;
    let key = RelayKey(node.next_number());
    let shared_record = known.scrub;
    if known.version > 0 {
        node.ledger.set(name, known);
    }
    let scrub = Scrub::new(config.scrub_every, [node.ledger.notes(name).scrub, shared_record]);
    let volume = Rc::new(Volume::new(key, config, core, share.region().clone(), owner, scrub));
    volume.links.replace(links);
    node.volumes.borrow_mut().insert(name.clone(), volume.clone());
    volume.spawn(node, bring_up(node.clone(), volume.clone(), share, takeover));
    node.announce_change_of(&volume);
    Ok(volume)
}

/// Lets its clients finish, flushes, and returns when it has left its core.
pub(crate) async fn end(node: &Node, volume: &Volume) {
    if volume.life.get() == Life::Starting {
        close(node, volume);
    } else if volume.life.get() == Life::OnCore {
        volume.life.set(Life::Retiring);
        node.announce_change_of(volume);
        node.send(volume.core, Command::RemoveRelay(volume.key)).await;
    }
    node.until(|| volume.life.get() == Life::Over || node.is_stopping.get()).await;
}

/// Once the core has said its last about the volume.
pub(crate) fn wind_up(node: &Node, volume: &Volume) {
    notes::take(node, volume);
    integrity::report_last_sums(node, volume);
}

pub(crate) fn close(node: &Node, volume: &Volume) {
    wind_up(node, volume);
    volume.life.set(Life::Over);
    node.volumes.borrow_mut().remove(volume.name());
    node.failover.standby_since.borrow_mut().insert(volume.name().clone(), SystemTime::now());
    node.announce_change_of(volume);
}

/// Whether the process has no reason to live if this volume cannot start.
pub(crate) fn is_vital(node: &Node, volume: &Volume) -> bool {
    !node.has_etcd() && !node.known(volume.name()).is_commanded && !volume.has_served.get()
}

async fn bring_up(node: Rc<Node>, volume: Rc<Volume>, share: Share, takeover: bool) -> Result<()> {
    let identity = loop {
        match establish(&node, &volume, takeover).await {
            Ok(identity) => break identity,
            Err(error) if is_vital(&node, &volume) => return Err(error),
            Err(error) => {
                node.throttle.warn(format!("{}: {error:#}", volume.name()));
                volume.obstacle.replace(Some(format!("{error:#}")));
                node.announce_change_of(&volume);
            }
        }
        tokio::time::sleep(RETRY_EVERY).await;
    };
    volume.obstacle.take();
    let notes = node.ledger.notes(volume.name());
    let config = RelayConfig {
        volume: identity.id,
        geometry: Geometry::standard(identity.size_bytes),
        link_count: volume.config.replicas.len(),
        name: node.ledger.name,
        // An epoch belongs to one run, and a later term knows nothing of this one's.
        run: RunId(random_id()?),
        last_served: node.ledger.last_served(volume.name()),
        floors: notes.floors(),
        takeover,
        durability: volume.config.durability(),
        no_quorum_timeout: volume.config.no_quorum_timeout.map(|timeout| timeout.0),
        recovery_grace: volume.config.recovery_grace.0,
        repair_rate: volume.repair_rate.get().bytes_per_second(),
        window_writes: node.config.share_size().small_buffers() - READS_MAX - LINK_BUFFERS,
    };
    let (key, counters) = (volume.key, volume.counters.clone());
    node.send(volume.core, Command::AddRelay { key, config, share, counters }).await;
    volume.life.set(Life::OnCore);
    volume.scrub.has_forgotten_damage.set(notes.has_more_damage);
    for &offset in &notes.damaged_chunks {
        // The term has ended already.
        if volume.order(&node, VolumeCommand::Inspect(offset)).await.is_err() {
            return Ok(());
        }
    }
    volume.has_recalled_damage.set(true);
    volume.links().into_iter().for_each(|link| links::start(&node, &volume, link));
    volume.spawn(&node, keep_learning(node.clone(), volume.clone()));
    volume.spawn(&node, members::drive(node.clone(), volume.clone()));
    volume.spawn(&node, integrity::report_sums(node.clone(), volume.clone()));

    volume.until(|| volume.has_served.get()).await;
    let is_settled = |link: &Rc<Link>| {
        volume.replica_state(link) == ReplicaState::Current || link.is_unreachable.get()
    };
    let all_settled = volume.until(|| volume.links.borrow().iter().all(is_settled));
    _ = tokio::time::timeout(STRAGGLER_TIMEOUT, all_settled).await;
    volume.has_started.set(true);
    node.announce_change_of(&volume);
    volume.spawn(&node, scrub::run(node.clone(), volume.clone()));
    if node.has_etcd() {
        volume.spawn(&node, scrub::share(node.clone(), volume.clone()));
    }
    Ok(())
}

/// The identity is stored before any promise, so that a volume in use is never created again.
async fn establish(node: &Rc<Node>, volume: &Rc<Volume>, takeover: bool) -> Result<Identity> {
    let (known, given) = (volume.known(node), volume.config.replicas.len());
    let mut identity = match known.identity.or(volume.found.get()) {
        Some(identity) => identity,
        None => provision::find_or_create(node, volume, takeover).await?,
    };
    volume.found.set(Some(identity));
    check_volume_size(identity.size_bytes)?;
    if known.is_as_configured() && identity.replica_count != given {
        let count = identity.replica_count;
        // After another relay, this one's count may be the one that is out of date.
        ensure!(
            takeover || node.has_etcd(),
            "it has {count} replicas, but {given} were given; `tercet member` changes them"
        );
        warn!("{}: it had {count} replicas, and {given} are given", volume.name());
        identity.replica_count = given;
    }
    if let Some(asked) = volume.config.size.filter(|asked| asked.0 > identity.size_bytes) {
        let (name, size) = (volume.name(), Size(identity.size_bytes));
        warn!(
            "{name}: it exists and keeps its size of {size}, not {asked}; see `tercet volume grow`"
        );
    }
    if known.identity != Some(identity) {
        volume.amend(node, Publish::First, |known| known.identity = Some(identity)).await?;
    } else if node.ledger.last_served(volume.name()).0 == 0 && !node.has_etcd() {
        // An earlier try may have got it no further than memory.
        node.ledger.save().await?;
    }
    Ok(identity)
}

/// Brings `known` up to date with the status.
fn learn(volume: &Volume, known: &mut Known) {
    let is_as_configured = known.is_as_configured();
    let Some((size_bytes, members)) =
        volume.reported(|status| (status.size_bytes, status.members.len()))
    else {
        return;
    };
    if let Some(identity) = &mut known.identity {
        identity.size_bytes = size_bytes;
        if is_as_configured {
            identity.replica_count = members;
        }
    }
    for link in volume.links() {
        let member = volume.report_of(&link).filter(|_| volume.is_current_member(&link));
        if let Some(id) = member.and_then(|member| member.replica) {
            known.edits.note_id(&link.address, id);
        }
    }
}

async fn keep_learning(node: Rc<Node>, volume: Rc<Volume>) -> Result<()> {
    let has_learnt = || {
        let (known, mut learnt) = (volume.known(&node), volume.known(&node));
        learn(&volume, &mut learnt);
        volume.check_serving().is_ok() && learnt != known
    };
    let new_epoch = || {
        let served = volume.reported(|status| status.last_served);
        served.filter(|&served| served > node.ledger.last_served(volume.name()))
    };
    let mut seen = 0;
    loop {
        volume.until(|| std::mem::replace(&mut seen, volume.reports.get()) != seen).await;
        let mut saved = Ok(());
        if let Some(epoch) = new_epoch() {
            node.ledger.set_last_served(volume.name(), epoch);
            saved = node.ledger.save().await;
        }
        if has_learnt() {
            saved = volume.amend(&node, Publish::Later, |known| learn(&volume, known)).await;
        }
        // An old ledger can only make a later start too modest, so this is no reason to stop.
        if let Err(error) = saved {
            node.throttle.warn(format!("{error:#}"));
        }
    }
}
