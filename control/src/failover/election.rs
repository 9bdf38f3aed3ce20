//! What this relay does about each volume, given the board.

use std::cell::Cell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tercet_protocol::{Cause, Epoch, RelayStatus, ReplicaState, RunId, VolumeState};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tracing::info;

use super::board::{Owner, Service};
use super::session::Session;
use super::why_standby;
use crate::catalogue::Publish;
use crate::config::{VolumeConfig, VolumeName};
use crate::known::Known;
use crate::node::Node;
use crate::service;
use crate::volume::{Life, Volume};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// The idlest relay claims a free volume at once, and the others if it has not after this long.
const CLAIM_TURN: Duration = Duration::from_millis(500);
/// So that two relays which both believe they are elected leave each other time to serve.
const BETWEEN_TERMS: Duration = Duration::from_secs(1);
/// How long a relay is without a majority of addresses before it says so.
const STRANDED_AFTER: Duration = Duration::from_secs(2);
/// Replicas that come back answer a standby a moment before their relay serves again, so one look
/// at them is not enough.
const PROBES_NEEDED: u32 = 2;
const PROBE_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Election {
    pub claims_from: Option<Instant>,
    volumes: HashMap<VolumeName, Notes>,
}

#[derive(Default)]
struct Notes {
    free_since: Option<Instant>,
    cut_off_since: Option<Instant>,
    next_term: Option<Instant>,
    next_probe: Option<Instant>,
    /// In a row, that reached a majority.
    probes: Rc<Cell<u32>>,
}

/// Without etcd, tries the volumes that this relay has served. That is no takeover, so the replicas
/// refuse if another has served since.
pub(super) async fn resume(node: &Rc<Node>) {
    for name in node.names() {
        if node.ledger.last_served(&name) > Epoch(0) && !node.failover.has_looked.get() {
            begin(node, &name, false).await;
        }
    }
}

async fn begin(node: &Rc<Node>, name: &VolumeName, takeover: bool) {
    match service::begin(node, name, takeover).await {
        Ok(volume) => volume.spawn(node, end_when_deposed(node.clone(), volume.clone())),
        Err(error) => node.throttle.warn(format!("{name}: {error:#}")),
    }
}

/// If this relay is still the elected one, its next term takes the volume back.
async fn end_when_deposed(node: Rc<Node>, volume: Rc<Volume>) -> Result<()> {
    let is_deposed = |status: &RelayStatus| {
        let is_claimed = status
            .replicas
            .iter()
            .any(|replica| matches!(replica.dismissal, Some(Cause::Promised(_))));
        status.state == VolumeState::Fenced || (status.state == VolumeState::NoQuorum && is_claimed)
    };
    volume.until(|| volume.reported(is_deposed) == Some(true)).await;
    end(&node, &volume);
    Ok(())
}

fn end(node: &Rc<Node>, volume: &Rc<Volume>) {
    let (for_task, volume) = (node.clone(), volume.clone());
    node.spawn(async move {
        let (node, name) = (for_task, volume.name());
        if volume.life.get() <= Life::OnCore {
            service::end(&node, &volume).await;
            if node.has_name(name) {
                info!("{name}: standby");
                volume.record(&node, None, "standby", Some(why_standby(&node, name)));
            }
        }
        Ok(())
    });
}

impl Election {
    pub(super) async fn run(&mut self, node: &Rc<Node>, session: &Session) -> Result<Infallible> {
        loop {
            let changed = node.next_change();
            let mut loads = node.failover.board.borrow().loads();
            for name in node.all_names() {
                if node.failover.board.borrow().can_read(&name) && !node.is_stopping.get() {
                    let notes = self.volumes.entry(name.clone()).or_default();
                    let may_claim = self.claims_from.is_none_or(|from| from <= Instant::now());
                    Look { node, session, name: &name, notes }.act(may_claim, &mut loads).await?;
                }
            }
            _ = timeout(LOOK_EVERY, changed).await;
        }
    }
}

/// One look at one volume.
struct Look<'a> {
    node: &'a Rc<Node>,
    session: &'a Session,
    name: &'a VolumeName,
    notes: &'a mut Notes,
}

impl Look<'_> {
    async fn act(mut self, may_claim: bool, loads: &mut [(usize, RunId)]) -> Result<()> {
        let (node, name, me) = (self.node, self.name, self.node.failover.run);
        let (owner, listed) = {
            let board = node.failover.board.borrow();
            (board.owners.get(name).copied(), board.volumes.get(name).cloned())
        };
        let stored = node.ledger.look(name, |known| known.map_or(0, |known| known.version));
        let has_term = node.volume(name).is_some();
        let Some(listed) = listed.filter(|listed| has_term || stored <= listed.version) else {
            return self.seed().await;
        };
        // So that any relay can fill an etcd that has lost its keys.
        if !has_term && stored < listed.version {
            node.ledger.set(name, listed.clone());
            let node = node.clone();
            self.node.spawn(async move {
                node.ledger
                    .save()
                    .await
                    .unwrap_or_else(|error| node.throttle.warn(format!("{error:#}")));
                Ok(())
            });
        }
        let (volume, is_deleted) = (node.volume(name), node.known(name).deleted.is_some());
        if owner.is_some() {
            self.notes.free_since = None;
        }
        match (owner, volume) {
            (Some(owner), None) if owner.relay == me && is_deleted => {
                _ = self.session.release(node, name, owner).await?
            }
            (_, None) if is_deleted => {}
            (_, Some(volume)) if volume.life.get() > Life::OnCore => {}
            (_, Some(volume)) if is_deleted => end(node, &volume),
            (Some(owner), Some(volume))
                if owner.relay != me
                    && owner.service == Service::Stranded
                    && volume.is_in(VolumeState::Serving) =>
            {
                self.claim(owner.revision).await?;
            }
            (Some(owner), Some(volume)) if owner.relay != me || owner.successor.is_some() => {
                end(node, &volume)
            }
            (Some(owner), Some(volume)) => self.report(owner, &volume, &listed).await?,
            (Some(owner), None) if owner.relay == me => self.take_up(owner).await?,
            (Some(owner), None) => self.stand_by(owner).await?,
            (None, Some(volume)) if volume.is_in(VolumeState::Serving) => self.claim(0).await?,
            (None, _) => {
                let since = *self.notes.free_since.get_or_insert_with(Instant::now);
                let idlest = loads.iter_mut().min_by_key(|(load, _)| *load).map(|(load, relay)| {
                    *load += 1;
                    *relay
                });
                if may_claim && (idlest == Some(me) || since.elapsed() >= CLAIM_TURN) {
                    self.claim(0).await?;
                }
            }
        }
        Ok(())
    }

    /// Puts a volume into the catalogue, which lacks it or has only an older version.
    async fn seed(&self) -> Result<()> {
        let mut known = self.node.known(self.name);
        known.version = known.version.max(Known::FIRST_VERSION);
        if let Some(configured) = self.node.configured(self.name).filter(|_| !known.is_commanded) {
            // Another relay has another working directory.
            let replicas = configured.replicas.iter().map(|address| address.absolute()).collect();
            known.settings = Some(VolumeConfig { replicas, ..configured.clone() }.into());
        }
        self.session.publish(self.node, self.name, known.version - 1, &known, false).await.map(drop)
    }

    async fn claim(&self, revision: i64) -> Result<()> {
        let owner = Owner {
            relay: self.node.failover.run,
            service: Service::Waiting,
            successor: None,
            revision,
        };
        self.session.set_owner(self.node, self.name, owner).await.map(drop)
    }

    /// This relay has the key, and no term.
    async fn take_up(&mut self, owner: Owner) -> Result<()> {
        let (node, name) = (self.node, self.name);
        if let Some(successor) = owner.successor {
            let is_there = node.failover.board.borrow().relay(successor).is_some();
            let relay = if is_there { successor } else { owner.relay };
            let next = Owner { relay, service: Service::Waiting, successor: None, ..owner };
            self.notes.next_term = None;
            self.session.set_owner(node, name, next).await?;
        } else if self.notes.next_term.is_none_or(|due| due <= Instant::now())
            && self.session.confirms(name, owner).await?
        {
            (self.notes.next_term, self.notes.cut_off_since) =
                (Some(Instant::now() + BETWEEN_TERMS), None);
            if node.volume(name).is_none() && !node.is_stopping.get() {
                info!("{name}: this relay is elected");
                begin(node, name, true).await;
                if node.volume(name).is_none() && owner.service != Service::Stranded {
                    self.session
                        .set_owner(node, name, Owner { service: Service::Stranded, ..owner })
                        .await?;
                }
            }
        }
        Ok(())
    }

    /// This relay has the key and a term. Keeps the key and the catalogue up to date.
    async fn report(&mut self, owner: Owner, volume: &Rc<Volume>, listed: &Known) -> Result<()> {
        let (node, links) = (self.node, volume.links());
        let is_down = |link| {
            volume.status.borrow().is_some() && volume.replica_state(link) == ReplicaState::Down
        };
        let reachable =
            links.iter().filter(|link| !link.is_unreachable.get() && !is_down(link)).count();
        let is_cut_off = reachable <= links.len() / 2 || volume.obstacle.borrow().is_some();
        self.notes.cut_off_since =
            is_cut_off.then(|| self.notes.cut_off_since.unwrap_or_else(Instant::now));
        let service = match self.notes.cut_off_since {
            _ if volume.is_in(VolumeState::Serving) => Service::Serving,
            Some(since) if since.elapsed() >= STRANDED_AFTER => Service::Stranded,
            _ => Service::Waiting,
        };
        if service != owner.service {
            self.session.set_owner(node, self.name, Owner { service, ..owner }).await?;
            return Ok(());
        }
        let own = volume.known(node);
        let settings = listed.settings_under(node.configured(self.name));
        if (own == *listed && settings == listed.settings) || volume.amending.try_lock().is_err() {
            return Ok(());
        }
        let is_same_but_for_settings =
            Known { settings: listed.settings.clone(), ..own.clone() } == *listed;
        if is_same_but_for_settings && own != *listed {
            node.ledger.set(self.name, listed.clone());
        } else if own.version < listed.version {
            // Another relay has changed it, so this term's list of replicas may be out of date.
            end(node, volume);
        } else {
            let (node, volume, settings) = (node.clone(), volume.clone(), listed.settings.clone());
            // Apart from the session, whose end must not cut it short.
            let published = tokio::task::spawn_local(async move {
                let set = |known: &mut Known| {
                    known.settings = known.settings.take().or(settings);
                    known.settings = known.settings_under(node.configured(volume.name()));
                };
                if let Err(error) = volume.amend(&node, Publish::First, set).await {
                    node.throttle.warn(format!("{}: {error:#}", volume.name()));
                    tokio::time::sleep(LOOK_EVERY).await;
                }
            });
            published.await?;
        }
        Ok(())
    }

    /// Another relay has the key. Takes it if that one is cut off from replicas that this one reaches.
    async fn stand_by(&mut self, owner: Owner) -> Result<()> {
        self.notes.next_term = None;
        if owner.service != Service::Stranded {
            (self.notes.probes, self.notes.next_probe) = Default::default();
        } else if self.notes.probes.get() >= PROBES_NEEDED {
            self.notes.probes = Rc::default();
            self.claim(owner.revision).await?;
        } else if self.notes.next_probe.is_none_or(|due| due <= Instant::now()) {
            self.notes.next_probe = Some(Instant::now() + PROBE_EVERY);
            self.node.spawn(probe(self.node.clone(), self.name.clone(), self.notes.probes.clone()));
        }
        Ok(())
    }
}

async fn probe(node: Rc<Node>, name: VolumeName, probes: Rc<Cell<u32>>) -> Result<()> {
    let known = node.known(&name);
    let addresses =
        known.config(node.configured(&name)).map(|config| config.replicas).unwrap_or_default();
    let (mut asking, majority) = (JoinSet::new(), addresses.len() / 2 + 1);
    for address in addresses {
        let (node, name) = (node.clone(), name.clone());
        let ask = async move { node.peer_at(&address).await?.survey(&node, &name).await };
        asking.spawn_local(timeout(PROBE_EVERY, ask));
    }
    let id = |identity: Option<crate::greeting::Identity>| identity.map(|identity| identity.id);
    let surveys = asking.join_all().await.into_iter().flatten().flatten();
    let holders = surveys.filter(|survey| id(survey.holds) == id(known.identity)).count();
    probes.set(if holders >= majority { probes.get() + 1 } else { 0 });
    Ok(())
}
