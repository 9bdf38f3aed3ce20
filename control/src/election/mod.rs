//! The election: what a relay does about each volume, given what etcd says and the time.
//!
//! It is a pure function. etcd only decides who tries to serve a volume. Epochs keep the data safe
//! whatever it says, so no relay stops serving because it has lost etcd.

#![cfg_attr(
    not(feature = "etcd"),
    allow(dead_code, reason = "only etcd's client has keys to read")
)]

mod keys;
mod nvme_ports;
mod snapshot;
mod succession;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tercet_protocol::{RunId, VolumeId};

use crate::catalog::{Catalog, VolumeRecord};
use crate::status::ClusterView;
pub(crate) use keys::{Key, Owner, PassedCommand, RunningRelay, Service, Value, hash_of};
pub(crate) use nvme_ports::NvmePorts;
pub(crate) use snapshot::{Lease, Snapshot, Transaction};
pub(crate) use succession::take_over;
use succession::{REPORT_LIFE, Reports};

/// How long relays that find etcd empty, or back after an outage, leave to those that still serve.
pub(crate) const SETTLING_TIME: Duration = Duration::from_secs(3);
/// The idlest relay claims a free volume at once, and the others if it has not after this long.
const CLAIM_TURN: Duration = Duration::from_millis(500);
/// So that two relays which both believe they are elected leave each other time to serve.
const BETWEEN_TERMS: Duration = Duration::from_secs(1);
/// How long a relay is without a majority of addresses before it says so.
const STRANDED_AFTER: Duration = Duration::from_secs(2);
/// Replicas that come back answer a standby a moment before their relay serves again, so one look
/// at them is not enough.
const PROBES_NEEDED: u32 = 2;
pub(crate) const PROBE_EVERY: Duration = Duration::from_secs(1);
/// How long a preferred relay has run before it gets its volumes back, so that one which keeps
/// crashing does not.
const RETURN_AFTER: Duration = Duration::from_secs(3);
/// A replica that flaps must not keep etcd busy.
const VIEW_EVERY: Duration = Duration::from_millis(500);

/// What the election must know of this relay's term for one volume.
#[derive(Clone, Debug, Default)]
pub(crate) struct TermState {
    pub is_ending: bool,
    pub is_serving: bool,
    /// Too few of the replicas' addresses answer.
    pub is_cut_off: bool,
    /// The term must start again, to take up a change of its volume's settings.
    pub is_outdated: bool,
    pub view: Option<ClusterView>,
}

/// All that a decision depends on, apart from the time.
pub(crate) struct Situation<'a> {
    pub me: RunId,
    pub snapshot: &'a Snapshot,
    pub catalog: &'a Catalog,
    /// This relay's terms, for the volumes that are decided on at least.
    pub terms: &'a BTreeMap<VolumeId, TermState>,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Commit(Transaction),
    /// Begin a term, if the owner's key in etcd still has this revision. Call
    /// [`Memory::note_failed_start`] if the term cannot begin.
    Begin {
        revision: i64,
    },
    End,
    /// Ask the replicas whether a majority is within reach, and tell [`Memory::note_probe`].
    Probe,
}

/// What the election remembers between decisions. Times count from any fixed moment.
#[derive(Debug, Default)]
pub(crate) struct Memory {
    /// No free volume is claimed before this time.
    claims_from: Duration,
    volumes: BTreeMap<VolumeId, Timers>,
    /// The volumes for which the passing of time alone may bring an action.
    unsettled: BTreeSet<VolumeId>,
    /// When each running relay was first seen.
    relays: BTreeMap<RunId, Duration>,
    reports: Reports,
}

#[derive(Debug, Default)]
struct Timers {
    free_since: Option<Duration>,
    cut_off_since: Option<Duration>,
    next_term: Duration,
    next_probe: Duration,
    next_view: Duration,
    /// The probes in a row that have reached a majority.
    probes: u32,
    has_failed_to_start: bool,
    /// The lost relay that this one has taken the volume from, and when, until etcd knows of that.
    took_from: Option<(RunId, Duration)>,
}

impl Memory {
    /// After an outage of etcd, the relays that still serve get the first claim on their volumes.
    pub(crate) fn delay_claims(&mut self, until: Duration) {
        self.claims_from = self.claims_from.max(until);
    }

    pub(crate) fn note_probe(&mut self, id: VolumeId, has_majority: bool) {
        if let Some(timers) = self.volumes.get_mut(&id) {
            timers.probes = if has_majority { timers.probes + 1 } else { 0 };
        }
    }

    pub(crate) fn note_failed_start(&mut self, id: VolumeId) {
        self.volumes.entry(id).or_default().has_failed_to_start = true;
    }

    /// Another relay has ended this one's term, and may be about to tell etcd.
    pub(crate) fn note_deposed(&mut self, id: VolumeId, now: Duration) {
        self.volumes.entry(id).or_default().next_term = now + BETWEEN_TERMS;
    }

    /// These need another decision soon, even if nothing changes.
    pub(crate) fn unsettled(&self) -> impl Iterator<Item = VolumeId> {
        self.unsettled.iter().copied()
    }
}

/// Every volume that a decision could concern, given those that this relay has terms for.
pub(crate) fn all_volumes(
    snapshot: &Snapshot,
    catalog: &Catalog,
    terms: impl Iterator<Item = VolumeId>,
) -> BTreeSet<VolumeId> {
    let known = catalog.entries().map(|entry| entry.record.id);
    known.chain(snapshot.owners().map(|(id, _)| id)).chain(terms).collect()
}

/// Decides on all volumes.
#[cfg(test)]
pub(crate) fn decide(
    situation: &Situation<'_>,
    memory: &mut Memory,
    now: Duration,
) -> Vec<(VolumeId, Action)> {
    let Situation { snapshot, catalog, terms, .. } = *situation;
    decide_on(&all_volumes(snapshot, catalog, terms.keys().copied()), situation, memory, now)
}

/// Returns at most one action for each volume. Nothing is lost if one fails or is not carried out.
///
/// A volume needs a decision when its record, its key or its term has changed, when the relays have,
/// and while it is [unsettled](Memory::unsettled).
pub(crate) fn decide_on(
    ids: &BTreeSet<VolumeId>,
    situation: &Situation<'_>,
    memory: &mut Memory,
    now: Duration,
) -> Vec<(VolumeId, Action)> {
    let Situation { snapshot, catalog, terms, .. } = *situation;
    let Memory { claims_from, volumes, unsettled, relays, reports } = memory;
    *relays = snapshot.relays().map(|(run, _)| (run, *relays.get(&run).unwrap_or(&now))).collect();
    reports.expire(now);
    let may_claim = *claims_from <= now && !snapshot.is_settling();
    let (mut loads, mut actions) = (snapshot.loads(), Vec::new());
    for &id in ids {
        let timers = volumes.entry(id).or_default();
        let mut ballot = Ballot { situation, id, timers, relays, reports, now, is_settled: false };
        let action = snapshot.can_read(id).then(|| ballot.decide(may_claim, &mut loads)).flatten();
        if action.is_none() && (ballot.is_settled || !snapshot.can_read(id)) {
            unsettled.remove(&id);
        } else {
            unsettled.insert(id);
        }
        if catalog.entry(id).is_none() && !terms.contains_key(&id) {
            volumes.remove(&id);
        }
        actions.extend(action.map(|action| (id, action)));
    }
    actions
}

/// The decision on one volume.
struct Ballot<'a> {
    situation: &'a Situation<'a>,
    id: VolumeId,
    timers: &'a mut Timers,
    relays: &'a BTreeMap<RunId, Duration>,
    reports: &'a Reports,
    now: Duration,
    /// Without an action: none will be due until something changes.
    is_settled: bool,
}

impl Ballot<'_> {
    fn decide(&mut self, may_claim: bool, loads: &mut [(usize, RunId)]) -> Option<Action> {
        let Situation { me, snapshot, catalog, terms } = *self.situation;
        let (record, listed) = (catalog.get(self.id), snapshot.volume(self.id));
        // etcd was restored from a backup, or filled by a relay that had missed something.
        if listed.is_some() && listed != record.as_ref() {
            let record = record.as_deref();
            return snapshot.swap(catalog, record, record.cloned()).map(Action::Commit);
        }
        let (owner, term) = (snapshot.owner(self.id), terms.get(&self.id));
        let is_active = record.as_ref().is_some_and(|record| record.is_active());
        let is_over = |&mut (relay, at): &mut (RunId, Duration)| {
            owner.is_some_and(|owner| owner.relay != relay)
                || (term.is_none() && at + REPORT_LIFE <= self.now)
        };
        self.timers.took_from.take_if(is_over);
        let free_since = self.timers.free_since.take();
        match (owner, term) {
            (_, Some(term)) if term.is_ending => None,
            (_, Some(_)) if !is_active => Some(Action::End),
            (Some(owner), None) if !is_active && owner.relay == me => self.set_owner(None),
            (_, None) if !is_active => self.settle(),
            (_, Some(_)) if self.timers.took_from.is_some() && listed.is_some() => self.claim(),
            (Some(owner), Some(term))
                if owner.relay != me && owner.service == Service::Stranded && term.is_serving =>
            {
                self.claim()
            }
            (Some(owner), Some(term))
                if owner.relay != me || owner.successor.is_some() || term.is_outdated =>
            {
                Some(Action::End)
            }
            (Some(owner), Some(term)) => self.report(owner, term),
            (None, Some(term)) if term.is_serving => self.claim(),
            // Upkeep first finds out whether the volume still exists.
            _ if listed.is_none() => None,
            (Some(owner), None) if owner.relay == me => self.take_up(owner),
            (Some(owner), None) => self.stand_by(owner),
            (None, _) if !may_claim => None,
            (None, _) => {
                let since = *self.timers.free_since.insert(free_since.unwrap_or(self.now));
                let preferred = self.relay_of_source().or_else(|| self.preferred(&*record?));
                let rank = |&(load, relay): &(usize, RunId)| (Some(relay) != preferred, load);
                let (load, idlest) = loads.iter_mut().min_by_key(|candidate| rank(candidate))?;
                *load += 1;
                (*idlest == me || since + CLAIM_TURN <= self.now).then(|| self.claim())?
            }
        }
    }

    fn set_owner(&self, owner: Option<Owner>) -> Option<Action> {
        self.situation.snapshot.set_owner(self.id, owner).map(Action::Commit)
    }

    fn claim(&self) -> Option<Action> {
        self.set_owner(Some(self.new_owner(self.situation.me)))
    }

    fn settle(&mut self) -> Option<Action> {
        self.is_settled = true;
        None
    }

    /// The run of the volume's preferred relay, if there is one that its replicas have not lost.
    fn preferred(&self, record: &VolumeRecord) -> Option<RunId> {
        let name = record.settings.prefer.as_ref()?;
        let named = self.situation.snapshot.relays().filter(|(_, relay)| relay.name == *name);
        let living = named.map(|(run, _)| run).filter(|&run| !self.reports.is_lost(run, record));
        // The one that serves already, or else the one that has started last.
        living.max_by_key(|run| (*run == self.situation.me, self.relays.get(run)))
    }

    /// For a clone that is being filled, the relay that serves its source. It fills the clone too.
    fn relay_of_source(&self) -> Option<RunId> {
        let (source, _) = self.situation.catalog.get(self.id)?.clone_source()?;
        let is_steady =
            |owner: &&Owner| owner.service == Service::Serving && owner.successor.is_none();
        let relay = self.situation.snapshot.owner(source).filter(is_steady)?.relay;
        self.situation.snapshot.relay(relay).map(|_| relay)
    }

    /// The clone stays unsettled, since no change of its own tells that its source has moved.
    fn follow_source(&self, owner: &Owner) -> Option<Action> {
        let record = self.situation.catalog.get(self.id)?;
        let is_other = |&run: &RunId| run != owner.relay && !self.reports.is_lost(run, &record);
        let successor = Some(self.relay_of_source().filter(is_other)?);
        self.set_owner(Some(Owner { successor, ..owner.clone() }))
    }

    /// A preferred relay that has lost the volume, or handed it over, gets it back only as a new run.
    fn new_owner(&self, relay: RunId) -> Owner {
        let Situation { snapshot, catalog, .. } = *self.situation;
        // A clone that only follows its source is to return once it is full.
        let record = catalog.get(self.id).filter(|record| record.clone_source().is_none());
        let prefer = record.and_then(|record| record.settings.prefer.clone());
        let predecessor = snapshot.owner(self.id).and_then(|owner| {
            let was_preferred =
                owner.relay != relay && Some(snapshot.name_of(owner.relay)) == prefer;
            if was_preferred { Some(owner.relay) } else { owner.predecessor }
        });
        Owner { predecessor: predecessor.filter(|&run| run != relay), ..Owner::new(relay) }
    }

    /// This relay has the key, and no term.
    fn take_up(&mut self, owner: &Owner) -> Option<Action> {
        let snapshot = self.situation.snapshot;
        if let Some(successor) = owner.successor {
            self.timers.next_term = Duration::ZERO;
            let is_running = snapshot.relay(successor).is_some();
            self.set_owner(Some(self.new_owner(if is_running { successor } else { owner.relay })))
        } else if std::mem::take(&mut self.timers.has_failed_to_start)
            && owner.service != Service::Stranded
        {
            self.set_owner(Some(Owner {
                service: Service::Stranded,
                ..self.new_owner(owner.relay)
            }))
        } else if self.timers.next_term <= self.now {
            (self.timers.next_term, self.timers.cut_off_since) = (self.now + BETWEEN_TERMS, None);
            Some(Action::Begin { revision: snapshot.revision_of(&Key::Owner(self.id)) })
        } else {
            None
        }
    }

    /// This relay has the key and a term, and keeps the key up to date.
    fn report(&mut self, owner: &Owner, term: &TermState) -> Option<Action> {
        let Self { timers, now, .. } = self;
        timers.cut_off_since = term.is_cut_off.then(|| timers.cut_off_since.unwrap_or(*now));
        let service = match timers.cut_off_since {
            _ if term.is_serving => Service::Serving,
            Some(since) if since + STRANDED_AFTER <= *now => Service::Stranded,
            _ => Service::Waiting,
        };
        if service == owner.service && term.view == owner.view {
            let record = self.situation.catalog.get(self.id);
            return match service {
                Service::Serving if record.is_some_and(|it| it.clone_source().is_some()) => {
                    self.follow_source(owner)
                }
                Service::Serving => self.return_to_preferred(owner),
                Service::Waiting if term.is_cut_off => None,
                Service::Waiting | Service::Stranded => self.settle(),
            };
        } else if service == owner.service && owner.view.is_some() && *now < timers.next_view {
            return None;
        }
        timers.next_view = *now + VIEW_EVERY;
        self.set_owner(Some(Owner { service, view: term.view.clone(), ..owner.clone() }))
    }

    fn return_to_preferred(&mut self, owner: &Owner) -> Option<Action> {
        let preferred = self.situation.catalog.get(self.id).and_then(|it| self.preferred(&it));
        match preferred.filter(|&run| run != owner.relay && Some(run) != owner.predecessor) {
            Some(run) if self.now < self.relays[&run] + RETURN_AFTER => None,
            Some(run) => self.set_owner(Some(Owner { successor: Some(run), ..owner.clone() })),
            None => self.settle(),
        }
    }

    /// Another relay has the key. This one takes it if that one is cut off from replicas which this
    /// one reaches.
    fn stand_by(&mut self, owner: &Owner) -> Option<Action> {
        self.timers.next_term = Duration::ZERO;
        if owner.service != Service::Stranded {
            self.timers.probes = 0;
            self.settle()
        } else if self.timers.probes >= PROBES_NEEDED {
            self.timers.probes = 0;
            self.claim()
        } else if self.timers.next_probe <= self.now {
            self.timers.next_probe = self.now + PROBE_EVERY;
            Some(Action::Probe)
        } else {
            None
        }
    }
}
