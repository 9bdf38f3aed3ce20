//! The election: what a relay does about each volume, given what etcd says and the time.
//!
//! It is a pure function. etcd only decides who tries to serve a volume. Epochs keep the data safe
//! whatever it says, so no relay stops serving because it has lost etcd.

#![cfg_attr(
    not(feature = "etcd"),
    allow(dead_code, reason = "only etcd's client has keys to read")
)]

mod keys;
mod snapshot;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tercet_protocol::{RunId, VolumeId};

use crate::catalog::Catalog;
use crate::status::ClusterView;
pub(crate) use keys::{Key, Owner, PassedCommand, RunningRelay, Service, Value, hash_of};
pub(crate) use snapshot::{Lease, Snapshot, Transaction};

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
}

/// Returns at most one action for each volume. Nothing is lost if one fails or is not carried out.
pub(crate) fn decide(
    situation: &Situation<'_>,
    memory: &mut Memory,
    now: Duration,
) -> Vec<(VolumeId, Action)> {
    let Situation { me, snapshot, catalog, terms } = *situation;
    let owned = snapshot.owners().filter(|(_, owner)| owner.relay == me).map(|(id, _)| id);
    let known = catalog.entries().map(|entry| entry.record.id);
    let ids: BTreeSet<_> = known.chain(owned).chain(terms.keys().copied()).collect();
    memory.volumes.retain(|id, _| ids.contains(id));
    let may_claim = memory.claims_from <= now && !snapshot.is_settling();
    let (mut loads, mut actions) = (snapshot.loads(), Vec::new());
    for id in ids.into_iter().filter(|&id| snapshot.can_read(id)) {
        let timers = memory.volumes.entry(id).or_default();
        let mut ballot = Ballot { situation, id, timers, now };
        actions.extend(ballot.decide(may_claim, &mut loads).map(|action| (id, action)));
    }
    actions
}

/// The decision on one volume.
struct Ballot<'a> {
    situation: &'a Situation<'a>,
    id: VolumeId,
    timers: &'a mut Timers,
    now: Duration,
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
        let is_active = record.is_some_and(|record| record.is_active());
        let free_since = self.timers.free_since.take();
        match (owner, term) {
            (_, Some(term)) if term.is_ending => None,
            (_, Some(_)) if !is_active => Some(Action::End),
            (Some(owner), None) if !is_active && owner.relay == me => self.set_owner(None),
            (_, None) if !is_active => None,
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
                let (load, idlest) = loads.iter_mut().min_by_key(|(load, _)| *load)?;
                *load += 1;
                (*idlest == me || since + CLAIM_TURN <= self.now).then(|| self.claim())?
            }
        }
    }

    fn set_owner(&self, owner: Option<Owner>) -> Option<Action> {
        self.situation.snapshot.set_owner(self.id, owner).map(Action::Commit)
    }

    fn claim(&self) -> Option<Action> {
        self.set_owner(Some(Owner::new(self.situation.me)))
    }

    /// This relay has the key, and no term.
    fn take_up(&mut self, owner: &Owner) -> Option<Action> {
        let snapshot = self.situation.snapshot;
        if let Some(successor) = owner.successor {
            self.timers.next_term = Duration::ZERO;
            let is_running = snapshot.relay(successor).is_some();
            self.set_owner(Some(Owner::new(if is_running { successor } else { owner.relay })))
        } else if std::mem::take(&mut self.timers.has_failed_to_start)
            && owner.service != Service::Stranded
        {
            self.set_owner(Some(Owner { service: Service::Stranded, ..Owner::new(owner.relay) }))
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
        if service == owner.service && (term.view == owner.view || *now < timers.next_view) {
            return None;
        }
        timers.next_view = *now + VIEW_EVERY;
        self.set_owner(Some(Owner { service, view: term.view.clone(), ..owner.clone() }))
    }

    /// Another relay has the key. This one takes it if that one is cut off from replicas which this
    /// one reaches.
    fn stand_by(&mut self, owner: &Owner) -> Option<Action> {
        self.timers.next_term = Duration::ZERO;
        if owner.service != Service::Stranded {
            self.timers.probes = 0;
            None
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
