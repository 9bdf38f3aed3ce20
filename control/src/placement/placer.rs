//! What the placer does, as a pure function of etcd's keys and the time.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use tercet_protocol::{RunId, VolumeId};

use super::needs::{eviction_of, good_copies, view_of};
use super::{Fleet, Need, Obstacle, next_move};
use crate::catalog::{Catalog, HostRecord, HostSpace, Presence, Registration, VolumeRecord};
use crate::config::ReplicaAddress;
use crate::election::{Key, Lease, Snapshot, Transaction, Value};

/// The most changes of records in one plan, so that a plan is never far behind.
const ORDERS_MAX: usize = 256;
/// After this long, hosts to which a move has failed are tried again.
const RETRY_AFTER: Duration = Duration::from_secs(20);
/// After this long, the move of a volume that nobody serves no longer keeps others waiting.
const STALLED_AFTER: Duration = Duration::from_secs(30);

/// All that a plan depends on, apart from the steady clock.
#[derive(Clone, Copy)]
pub(crate) struct Situation<'a> {
    pub me: RunId,
    pub snapshot: &'a Snapshot,
    pub catalog: &'a Catalog,
    pub rebuild_after: Duration,
    /// Only shown, never compared.
    pub unix_ms: u64,
}

/// What a relay remembers between plans. Each relay keeps it, so a new placer goes on at once.
#[derive(Default)]
pub(crate) struct Memory {
    away_since: BTreeMap<String, Duration>,
    /// Each host's record as it last was, for an etcd that loses it.
    hosts: BTreeMap<String, Rc<HostRecord>>,
    failed_since: BTreeMap<VolumeId, Duration>,
    unserved_since: BTreeMap<VolumeId, Duration>,
    is_held: bool,
    /// When to plan again even if nothing changes.
    pub wake_at: Option<Duration>,
}

#[derive(Debug)]
pub(crate) struct Event {
    pub replica: Option<ReplicaAddress>,
    pub name: &'static str,
    pub cause: String,
    pub is_bad: bool,
}

/// Nothing is lost if an order fails or is not carried out.
#[derive(Debug)]
pub(crate) struct Order {
    pub transaction: Option<Transaction>,
    /// To be recorded unless the transaction fails.
    pub event: Option<Event>,
}

impl Memory {
    /// A relay that was out of touch with etcd cannot know how long a host has been away.
    pub(crate) fn restart_clocks(&mut self, now: Duration) {
        self.away_since.values_mut().for_each(|since| *since = now);
    }
}

pub(crate) fn plan(situation: Situation<'_>, memory: &mut Memory, now: Duration) -> Vec<Order> {
    let Situation { me, snapshot, catalog, .. } = situation;
    memory.wake_at = None;
    let fleet = Fleet::new(snapshot, catalog);
    if snapshot.is_settling() || (fleet.hosts.is_empty() && catalog.index().by_host.is_empty()) {
        return Vec::new();
    }
    let mut plan = Plan { situation, memory, now, fleet, orders: Vec::new(), changed: [].into() };
    plan.follow_hosts();
    match snapshot.placer() {
        Some(placer) if placer == me => {
            plan.restore_hosts();
            (0..plan.fleet.hosts.len()).for_each(|number| plan.tend_host(number));
            plan.move_copies();
            plan.orders
        }
        Some(_) => Vec::new(),
        None => {
            let claim = snapshot.relay(me).map(|relay| {
                snapshot.write(Key::Placer, Some(Value::Placer(me)), Lease::OfRelay(relay.lease))
            });
            vec![Order { transaction: claim, event: None }]
        }
    }
}

struct Plan<'a> {
    situation: Situation<'a>,
    memory: &'a mut Memory,
    now: Duration,
    fleet: Fleet,
    orders: Vec<Order>,
    /// The volumes that have an order already.
    changed: BTreeSet<VolumeId>,
}

impl Plan<'_> {
    fn is_due(&mut self, at: Duration) -> bool {
        if at > self.now {
            self.memory.wake_at = Some(self.memory.wake_at.map_or(at, |other| other.min(at)));
        }
        at <= self.now
    }

    fn order(&mut self, mut transaction: Transaction, event: Option<Event>) {
        transaction
            .unchanged
            .push((Key::Placer, self.situation.snapshot.revision_of(&Key::Placer)));
        self.orders.push(Order { transaction: Some(transaction), event });
    }

    fn announce(&mut self, replica: Option<ReplicaAddress>, name: &'static str, cause: String) {
        let is_bad = replica.is_none() && self.memory.is_held;
        let event = Some(Event { replica, name, cause, is_bad });
        self.orders.push(Order { transaction: None, event });
    }

    /// Orders a change of a record, and returns whether it has.
    fn change(&mut self, id: VolumeId, change: impl FnOnce(&mut VolumeRecord)) -> bool {
        let Situation { snapshot, catalog, .. } = self.situation;
        let old = catalog.get(id).filter(|old| snapshot.volume(id) == Some(old));
        let Some(old) = old.filter(|_| self.changed.len() < ORDERS_MAX) else { return false };
        let mut new = (*old).clone();
        change(&mut new);
        if new == *old || !self.changed.insert(id) {
            return false;
        }
        new.revision += 1;
        let swap = snapshot.swap(catalog, Some(&old), Some(new));
        swap.map(|swap| self.order(swap, None)).is_some()
    }

    fn follow_hosts(&mut self) {
        let hold = self.fleet.hold();
        let was_held = std::mem::replace(&mut self.memory.is_held, hold.is_some());
        match hold {
            Some(cause) if !was_held => self.announce(None, "healing-held", cause),
            None if was_held => {
                // Those that are still away are likely just behind the others.
                self.memory.restart_clocks(self.now);
                self.announce(None, "healing-resumed", "enough hosts are up again".into());
            }
            _ => {}
        }
        let (before, mut returned) = (std::mem::take(&mut self.memory.away_since), Vec::new());
        for host in &self.fleet.hosts {
            let since = before.get(&host.name).copied();
            if !host.is_up() {
                self.memory.away_since.insert(host.name.clone(), since.unwrap_or(self.now));
            } else if since.is_some() {
                returned.push((host.registration().address.clone(), host.name.clone()));
            }
            self.memory.hosts.insert(host.name.clone(), host.record.clone());
        }
        let (fleet, index) = (&self.fleet, self.situation.catalog.index());
        let is_wanted = |name: &str| fleet.number_of(name).is_some();
        self.memory.hosts.retain(|name, _| is_wanted(name) || index.by_host.contains_key(name));
        for (address, name) in returned {
            self.announce(Some(address), "host-up", format!("{name} is back"));
        }
    }

    /// Gives etcd a record for each host that it has lost, and that volumes still name.
    fn restore_hosts(&mut self) {
        let Situation { snapshot, catalog, .. } = self.situation;
        for (name, usage) in &catalog.index().by_host {
            if self.fleet.number_of(name).is_some() || !snapshot.can_read_host(name) {
                continue;
            }
            let made_up = || {
                let (address, space) =
                    (usage.addresses.keys().next()?.parse().ok()?, HostSpace::default());
                let unknown =
                    Registration { zone: None, address, disk: None, cluster: None, space };
                Some(HostRecord::new(unknown))
            };
            let remembered = self.memory.hosts.get(name).map(|record| (**record).clone());
            if let Some(record) = remembered.or_else(made_up) {
                let record = HostRecord { away_since_unix_ms: None, is_lost: false, ..record };
                self.order(snapshot.set_host(name, Some(record)), None);
            }
        }
    }

    fn tend_host(&mut self, number: usize) {
        let Situation { snapshot, catalog, rebuild_after, unix_ms, .. } = self.situation;
        let host = &self.fleet.hosts[number];
        let (name, record, trouble) =
            (host.name.clone(), host.record.clone(), host.trouble.clone());
        let (usage, address) = (catalog.index().by_host.get(&name), &record.registration.address);
        let event =
            |name, cause| Some(Event { replica: Some(address.clone()), name, cause, is_bad: true });
        if record.is_removed {
            let is_itself = |it: &Rc<Presence>| it.registration.disk == record.registration.disk;
            if usage.is_none() && !host.presence.as_ref().is_some_and(is_itself) {
                self.order(snapshot.set_host(&name, None), None);
            }
            for &id in usage.iter().flat_map(|usage| &usage.leftovers) {
                self.change(id, |record| record.forget_leftovers_on(&name));
            }
        } else if host.is_up() {
            let text = address.to_string();
            let moved = usage.filter(|usage| usage.addresses.keys().any(|known| *known != text));
            for &id in moved.iter().flat_map(|usage| usage.members.union(&usage.leftovers)) {
                let Some(mut record) = catalog.get(id).map(|it| (*it).clone()) else { continue };
                record.follow_hosts(|name| {
                    let host = &self.fleet.hosts[self.fleet.number_of(name)?];
                    host.is_up().then(|| host.registration().address.clone())
                });
                self.change(id, |old| *old = record);
            }
        } else if record.away_since_unix_ms.is_none() {
            let away = HostRecord { away_since_unix_ms: Some(unix_ms), ..(*record).clone() };
            let cause = format!("{name}: {}", trouble.as_deref().unwrap_or("its lease has ended"));
            self.order(snapshot.set_host(&name, Some(away)), event("host-away", cause));
        } else if !record.is_lost
            && !self.memory.is_held
            && self.is_due(self.memory.away_since[&name].saturating_add(rebuild_after))
        {
            let lost = HostRecord { is_lost: true, ..(*record).clone() };
            let time = humantime::format_duration(rebuild_after);
            let cause =
                format!("{name} has been away for {time}; its copies are rebuilt elsewhere");
            self.order(snapshot.set_host(&name, Some(lost)), event("host-lost", cause));
        }
    }

    /// Counts the open moves against their hosts, apart from those that have long been stuck.
    fn count_moves(&mut self) {
        let Situation { snapshot, catalog, .. } = self.situation;
        let (before, mut stalled) = (std::mem::take(&mut self.memory.unserved_since), Vec::new());
        for record in catalog.index().moving.iter().filter_map(|&id| catalog.get(id)) {
            if view_of(snapshot, &record).is_none() {
                let since = before.get(&record.id).copied().unwrap_or(self.now);
                self.memory.unserved_since.insert(record.id, since);
                stalled.extend(self.is_due(since + STALLED_AFTER).then_some(record.id));
            }
        }
        self.fleet.count_moves(catalog, |id| stalled.binary_search(&id).is_err());
    }

    fn move_copies(&mut self) {
        let (Situation { snapshot, catalog, .. }, is_held) = (self.situation, self.memory.is_held);
        let (index, failed_since) =
            (catalog.index(), std::mem::take(&mut self.memory.failed_since));
        let evicted = self.fleet.hosts.iter().filter(|host| eviction_of(host, is_held).is_some());
        let usages = evicted.filter_map(|host| index.by_host.get(&host.name));
        let ids: BTreeSet<_> = usages.flat_map(|it| &it.members).chain(&index.miscounted).collect();
        let mut records: Vec<_> = ids.into_iter().filter_map(|&id| catalog.get(id)).collect();
        if records.is_empty() {
            return;
        }
        self.count_moves();
        records.sort_by_cached_key(|record| good_copies(&self.fleet, snapshot, record));
        for record in records {
            match next_move(&self.fleet, snapshot, &record, is_held) {
                Ok(order) => {
                    if !self.change(record.id, |it| it.last_move = Some(order.clone().into())) {
                        continue;
                    }
                    self.fleet.count_move(&record, &order);
                    let target = order.target_host().and_then(|name| self.fleet.number_of(name));
                    target.into_iter().for_each(|it| self.fleet.promise(it, Need::of(&record)));
                }
                Err(obstacle) if record.failed_move().is_some() => {
                    let since = failed_since.get(&record.id).copied().unwrap_or(self.now);
                    self.memory.failed_since.insert(record.id, since);
                    if matches!(obstacle, Obstacle::Failed(_)) && self.is_due(since + RETRY_AFTER) {
                        self.change(record.id, |record| record.last_move = None);
                    }
                }
                Err(_) => {}
            }
        }
    }
}
