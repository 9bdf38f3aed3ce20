//! The hosts as one snapshot shows them, and the choice of a host for a copy.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use tercet_protocol::{VolumeId, checksum};

use super::MOVES_PER_HOST;
use crate::catalog::{
    Catalog, Destination, HostRecord, HostSpace, Move, Presence, Purpose, Registration, Replica,
    Stage, VolumeRecord,
};
use crate::config::Size;
use crate::election::Snapshot;
use crate::status::HostState;

/// Rebuilding waits while this share of the hosts is away, and more than one.
const HOLD_AT_PERCENT: usize = 30;

pub(crate) struct Host {
    pub name: String,
    pub record: Rc<HostRecord>,
    pub presence: Option<Rc<Presence>>,
    /// Why the cluster does not use it though it runs.
    pub trouble: Option<String>,
    /// Its own figures, with what the catalogue has given it since.
    pub space: HostSpace,
    /// The members that the cluster has placed on it, and those that an operator has.
    pub placed: usize,
    pub pinned: usize,
    /// The sizes of all those members.
    pub member_bytes: u64,
    /// Hosts of one zone have the same number. A host without a zone has one to itself.
    zone: usize,
    moves: usize,
}

/// What a copy asks of a host.
#[derive(Clone, Copy)]
pub(crate) struct Need {
    pub bytes: u64,
    pub is_thick: bool,
}

/// Nearly full disks come last, and otherwise the most room comes first. Ties are scattered, so that
/// the volumes of a lost host have many different sources.
type Rank = (bool, Reverse<u64>, u32, usize);

pub(crate) struct Fleet {
    /// In the order of their names. A host's place here is its number.
    pub hosts: Vec<Host>,
    by_address: BTreeMap<String, usize>,
    /// The hosts that take copies.
    ranking: BTreeSet<Rank>,
}

impl Need {
    pub(crate) fn of(record: &VolumeRecord) -> Self {
        Self { bytes: record.promised_bytes(), is_thick: record.is_thick }
    }
}

impl Host {
    pub(crate) fn registration(&self) -> &Registration {
        &self.record.registration
    }

    pub(crate) fn is_up(&self) -> bool {
        self.presence.is_some() && self.trouble.is_none() && !self.record.is_removed
    }

    /// An operator wants its copies elsewhere.
    pub(crate) fn is_leaving(&self) -> bool {
        self.record.draining_since_unix_ms.is_some() || self.record.is_removed
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.record.is_lost && !self.is_up()
    }

    pub(crate) fn takes_copies(&self) -> bool {
        self.is_up() && !self.is_leaving()
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.moves >= MOVES_PER_HOST
    }

    pub(crate) fn state(&self) -> HostState {
        match () {
            () if self.is_leaving() && self.placed == 0 => HostState::Drained,
            () if self.is_leaving() => HostState::Draining,
            () if self.is_up() => HostState::Up,
            () if self.is_lost() => HostState::Lost,
            () => HostState::Away,
        }
    }

    /// What may still be promised.
    pub(crate) fn room_bytes(&self) -> u64 {
        self.space.limit_bytes.saturating_sub(self.space.promised_bytes)
    }

    pub(crate) fn has_room(&self, need: Need) -> bool {
        let at_once = if need.is_thick { need.bytes } else { 1 };
        need.bytes <= self.room_bytes() && at_once <= self.space.usable_bytes()
    }

    /// Why it cannot take this copy.
    pub(crate) fn objection(&self, need: Need) -> Option<String> {
        let HostSpace { free_bytes, promised_bytes, limit_bytes, .. } = self.space;
        Some(match () {
            () if !self.takes_copies() => format!("is {}", crate::support::word(self.state())),
            () if self.has_room(need) => return None,
            () if need.bytes > self.room_bytes() => format!(
                "has promised {} of the {} that its overcommit limit allows",
                Size(promised_bytes),
                Size(limit_bytes)
            ),
            () => format!("has only {} free", Size(free_bytes)),
        })
    }

    pub(crate) fn destination(&self) -> Option<Destination> {
        let Registration { address, disk, .. } = self.registration();
        Some(Destination {
            host: Some(self.name.clone()),
            address: address.clone(),
            disk: (*disk)?,
        })
    }
}

fn trouble_of(record: &HostRecord, presence: &Presence, catalog: &Catalog) -> Option<String> {
    let running = &presence.registration;
    match (running.cluster, catalog.cluster) {
        _ if presence.fault.is_some() => presence.fault.clone(),
        (Some(theirs), Some(own)) if theirs != own => {
            Some(format!("wrong cluster: its copies belong to cluster {theirs}"))
        }
        _ if running.disk.is_none() || running.disk != record.registration.disk => Some(
            "its directory is not the one that it had; mount its disk and restart it, or if the \
             disk is new, run `tercet host refill`"
                .into(),
        ),
        _ => None,
    }
}

impl Fleet {
    pub(crate) fn new(snapshot: &Snapshot, catalog: &Catalog) -> Self {
        let (index, mut zones) = (catalog.index(), BTreeMap::new());
        let mut fleet =
            Self { hosts: Vec::new(), by_address: BTreeMap::new(), ranking: BTreeSet::new() };
        for (number, (name, record)) in snapshot.hosts().enumerate() {
            let (presence, address) =
                (snapshot.presence(name), record.registration.address.to_string());
            let (placed, pinned) = (index.by_host.get(name), index.by_address.get(&address));
            let usages = || placed.into_iter().chain(pinned);
            let trouble = presence.and_then(|presence| trouble_of(record, presence, catalog));
            let current = presence.filter(|_| trouble.is_none());
            let mut space = current.map_or(&record.registration, |it| &it.registration).space;
            let member_bytes = usages().fold(0, |sum: u64, usage| sum.saturating_add(usage.bytes));
            let thick_bytes = usages().map(|usage| usage.thick_bytes).fold(0, u64::saturating_add);
            let unreported = member_bytes.saturating_sub(space.promised_bytes);
            space.free_bytes = space.free_bytes.saturating_sub(unreported.min(thick_bytes));
            space.promised_bytes =
                if current.is_some() { space.promised_bytes + unreported } else { member_bytes };
            let zone = record.registration.zone.as_ref();
            let mut host = Host {
                name: name.into(),
                record: record.clone(),
                presence: presence.cloned(),
                trouble,
                space,
                placed: placed.map_or(0, |usage| usage.members.len()),
                pinned: pinned.map_or(0, |usage| usage.members.len()),
                member_bytes,
                zone: zone.map_or(number, |zone| *zones.entry(zone).or_insert(number)),
                moves: 0,
            };
            match fleet.by_address.get(&address).map(|&other| &fleet.hosts[other]) {
                Some(other) if other.is_up() && host.is_up() => {
                    let advice = "give each its own --advertise";
                    host.trouble = Some(format!("{} has the same address; {advice}", other.name));
                }
                Some(_) if !host.is_up() => {}
                _ => _ = fleet.by_address.insert(address, number),
            }
            fleet.hosts.push(host);
            fleet.ranking.extend(fleet.rank(number));
        }
        fleet
    }

    fn rank(&self, number: usize) -> Option<Rank> {
        let host = Some(&self.hosts[number]).filter(|host| host.takes_copies())?;
        let (space, room) = (host.space, host.room_bytes());
        // Without the shift, all hosts with one room would stand in the same order at every room.
        let stir = |bits: u64| (bits ^ (bits >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let scatter = stir(stir(stir(room) ^ u64::from(checksum(host.name.as_bytes()))));
        let is_tight = space.free_bytes < space.capacity_bytes / 10;
        Some((is_tight, Reverse(room), (scatter >> 32) as u32, number))
    }

    pub(crate) fn number_of(&self, name: &str) -> Option<usize> {
        self.hosts.binary_search_by(|host| host.name.as_str().cmp(name)).ok()
    }

    pub(crate) fn number_at(&self, address: &str) -> Option<usize> {
        self.by_address.get(address).copied()
    }

    /// The registered host that has this replica, whoever has placed it.
    pub(crate) fn number_with(&self, replica: &Replica) -> Option<usize> {
        match &replica.host {
            Some(name) => self.number_of(name),
            None => self.number_at(&replica.address.to_string()),
        }
    }

    /// How many of the `others` are in this host's zone.
    pub(crate) fn neighbours(&self, number: usize, others: &[usize]) -> usize {
        let is_neighbour = |&&other: &&usize| self.hosts[other].zone == self.hosts[number].zone;
        others.iter().filter(|&&other| other != number).filter(is_neighbour).count()
    }

    /// The best host for a copy that is to stand `beside` others. It is a busy one only if no idle one
    /// would spread the volume over the zones as well.
    pub(crate) fn choose(
        &self,
        need: Need,
        beside: &[usize],
        is_allowed: impl Fn(&Host) -> bool,
    ) -> Option<usize> {
        let mut best = None::<((usize, bool), usize)>;
        for &(.., number) in &self.ranking {
            let host = &self.hosts[number];
            let cost = (self.neighbours(number, beside), host.is_busy());
            let is_better = best.is_none_or(|(least, _)| cost < least);
            if is_better && !beside.contains(&number) && host.has_room(need) && is_allowed(host) {
                best = Some((cost, number));
                if cost == (0, false) {
                    break;
                }
            }
        }
        best.map(|(_, number)| number)
    }

    /// Counts a copy that the catalogue does not have yet.
    pub(crate) fn promise(&mut self, number: usize, need: Need) {
        self.rank(number).into_iter().for_each(|rank| _ = self.ranking.remove(&rank));
        let space = &mut self.hosts[number].space;
        space.promised_bytes = space.promised_bytes.saturating_add(need.bytes);
        space.free_bytes = space.free_bytes.saturating_sub(need.bytes * u64::from(need.is_thick));
        self.ranking.extend(self.rank(number));
    }

    /// Counts the open moves of the volumes that `is_counted` picks against their hosts.
    pub(crate) fn count_moves(&mut self, catalog: &Catalog, is_counted: impl Fn(VolumeId) -> bool) {
        for record in catalog.index().moving.iter().filter_map(|&id| catalog.get(id)) {
            // A refill is ordered for all volumes at once, and they then take turns.
            let is_queued =
                |order: &&Move| order.purpose == Purpose::Refill && order.stage == Stage::Ordered;
            if let Some(order) = record.open_move().filter(|order| !is_queued(order))
                && is_counted(record.id)
            {
                self.count_move(&record, order);
            }
        }
    }

    pub(crate) fn count_move(&mut self, record: &VolumeRecord, order: &Move) {
        let target = order.target_host().and_then(|name| self.number_of(name));
        let members = record.replicas.iter().filter_map(|replica| self.number_with(replica));
        for number in members.chain(target).collect::<BTreeSet<_>>() {
            let host = &mut self.hosts[number];
            host.moves += usize::from(host.is_up());
        }
    }

    /// Why no lost host's copies are rebuilt at present. So many hosts seldom fail for good at once, and
    /// copying all their data would swamp the rest.
    pub(crate) fn hold(&self) -> Option<String> {
        let is_missing = |host: &&Host| !host.is_up() && !host.is_leaving() && host.placed > 0;
        let missing = self.hosts.iter().filter(is_missing).count();
        let all = missing + self.hosts.iter().filter(|host| host.is_up()).count();
        (missing > 1 && missing * 100 >= all * HOLD_AT_PERCENT).then(|| {
            format!(
                "{missing} of {all} hosts are away, which looks like a fault of the network or the \
                 power, so no copy is rebuilt; run `tercet host drain` for each that will not return"
            )
        })
    }
}
