//! Evens out the copies among the hosts, and the volumes among the relays.

use std::collections::BTreeMap;
use std::rc::Rc;

use tercet_protocol::{RunId, VolumeId};

use super::needs::view_of;
use super::{Fleet, Host, Need, Obstacle};
use crate::catalog::{Catalog, Move, Purpose, VolumeRecord};
use crate::election::Snapshot;

/// One copy's way from a host to another.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Transfer {
    pub id: VolumeId,
    pub from: String,
    pub to: String,
}

struct Volume {
    record: Rc<VolumeRecord>,
    /// The numbers of its hosts, after the transfers so far.
    hosts: Vec<usize>,
}

/// Yields `None` for a step that has found no transfer. Each step is short, so that its caller can let
/// other work run. Copies first leave zones that have several, and then the fullest hosts.
pub(crate) struct Balancer {
    fleet: Fleet,
    volumes: Vec<Volume>,
    /// For each host, the volumes whose copies it may still give away.
    movable: Vec<Vec<usize>>,
    /// The volumes whose zones are still to be looked at.
    unspread: Vec<usize>,
}

/// The part of the host's disk that these bytes are.
fn share(host: &Host, bytes: u64) -> f64 {
    bytes as f64 / host.space.capacity_bytes.max(1) as f64
}

impl Balancer {
    /// Leaves out each volume that is not sound, or is changing already.
    pub(crate) fn new(snapshot: &Snapshot, catalog: &Catalog) -> Self {
        let fleet = Fleet::new(snapshot, catalog);
        let (mut volumes, mut movable) = (Vec::new(), vec![Vec::new(); fleet.hosts.len()]);
        for record in catalog.entries().map(|entry| &entry.record) {
            let hosts: Vec<_> =
                record.replicas.iter().filter_map(|it| fleet.number_with(it)).collect();
            if !is_sound(snapshot, record)
                || hosts.iter().any(|&it| !fleet.hosts[it].takes_copies())
            {
                continue;
            }
            let placed = record.replicas.iter().filter_map(|it| fleet.number_of(it.host.as_ref()?));
            placed.for_each(|number| movable[number].push(volumes.len()));
            volumes.push(Volume { record: record.clone(), hosts });
        }
        Self { unspread: (0..volumes.len()).collect(), fleet, volumes, movable }
    }

    fn fullest(&self, numbers: impl Iterator<Item = usize>) -> Option<usize> {
        let fullness = |&number: &usize| {
            let host = &self.fleet.hosts[number];
            share(host, host.member_bytes)
        };
        numbers.max_by(|one, other| fullness(one).total_cmp(&fullness(other)))
    }

    /// Takes one of the volume's copies out of a zone that has several.
    fn spread(&mut self, index: usize) -> Option<Transfer> {
        let (fleet, Volume { record, hosts }) = (&self.fleet, &self.volumes[index]);
        let placed = record.replicas.iter().filter_map(|it| fleet.number_of(it.host.as_ref()?));
        let crowded = placed.filter(|&it| hosts.contains(&it) && fleet.neighbours(it, hosts) > 0);
        let transfer = self.transfer(self.fullest(crowded)?, index, true)?;
        self.unspread.push(index);
        Some(transfer)
    }

    /// The emptiest host that can take the copy from `from`. Unless it has fewer `neighbours`, it must
    /// end up no fuller than that, so that no later run takes the copy back.
    fn target(&self, from: usize, volume: &Volume, must_spread: bool) -> Option<usize> {
        let (fleet, need) = (&self.fleet, Need::of(&volume.record));
        let staying: Vec<_> = volume.hosts.iter().copied().filter(|&it| it != from).collect();
        let (source, neighbours) = (&fleet.hosts[from], fleet.neighbours(from, &staying));
        let left = share(source, source.member_bytes.saturating_sub(need.bytes));
        let offers = fleet.hosts.iter().enumerate().filter_map(|(number, host)| {
            let (after, theirs) =
                (share(host, host.member_bytes + need.bytes), fleet.neighbours(number, &staying));
            let is_gain =
                theirs < neighbours || (!must_spread && theirs == neighbours && after <= left);
            let is_able = host.takes_copies() && host.has_room(need);
            (is_gain && is_able && !volume.hosts.contains(&number))
                .then_some((theirs, after, number))
        });
        let best = offers.min_by(|one, other| one.0.cmp(&other.0).then(one.1.total_cmp(&other.1)));
        best.map(|(.., number)| number)
    }

    fn transfer(&mut self, from: usize, index: usize, must_spread: bool) -> Option<Transfer> {
        let volume = Some(&self.volumes[index]).filter(|volume| volume.hosts.contains(&from))?;
        let (to, need) = (self.target(from, volume, must_spread)?, Need::of(&volume.record));
        let Volume { record, hosts } = &mut self.volumes[index];
        hosts.iter_mut().filter(|host| **host == from).for_each(|host| *host = to);
        self.fleet.promise(to, need);
        let all = &mut self.fleet.hosts;
        all[from].member_bytes = all[from].member_bytes.saturating_sub(need.bytes);
        all[to].member_bytes += need.bytes;
        Some(Transfer { id: record.id, from: all[from].name.clone(), to: all[to].name.clone() })
    }
}

impl Iterator for Balancer {
    type Item = Option<Transfer>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Some(volume) = self.unspread.pop() {
            return Some(self.spread(volume));
        }
        let givers = (0..self.movable.len()).filter(|&number| !self.movable[number].is_empty());
        let from = self.fullest(givers)?;
        let volume = self.movable[from].pop()?;
        Some(self.transfer(from, volume, false))
    }
}

fn is_sound(snapshot: &Snapshot, record: &VolumeRecord) -> bool {
    record.is_at_rest()
        && record.copies == Some(record.replicas.len())
        && view_of(snapshot, record).is_some_and(|view| view.current_members == view.members)
}

impl Transfer {
    /// The order for it, as things stand now.
    pub(crate) fn order(&self, fleet: &Fleet, record: &VolumeRecord) -> Result<Move, Obstacle> {
        if !record.is_at_rest() {
            return Err(if record.is_active() { Obstacle::Changing } else { Obstacle::NotNeeded });
        }
        let on = |name: &str| record.replicas.iter().find(|it| it.host.as_deref() == Some(name));
        let from = on(&self.from).filter(|_| on(&self.to).is_none()).ok_or(Obstacle::NotNeeded)?;
        let target = fleet.number_of(&self.to).map(|number| &fleet.hosts[number]);
        let target = target.filter(|host| host.objection(Need::of(record)).is_none());
        let target = target.ok_or(Obstacle::NoRoom)?;
        let members = record.replicas.iter().filter_map(|replica| fleet.number_with(replica));
        if members.map(|number| &fleet.hosts[number]).chain([target]).any(Host::is_busy) {
            return Err(Obstacle::Busy);
        }
        Ok(Move::new(Purpose::Rebalance, Some(from.address.clone()), target.destination()))
    }
}

/// The handovers that take each volume to the relay that it prefers, and then leave the relays' loads as
/// even as they can be.
pub(crate) fn balance_relays(snapshot: &Snapshot, catalog: &Catalog) -> Vec<(VolumeId, RunId)> {
    let mut relays: BTreeMap<_, (usize, Vec<VolumeId>)> =
        snapshot.relays().map(|(run, _)| (run, Default::default())).collect();
    let by_name: BTreeMap<_, _> = snapshot.relays().map(|(run, it)| (&it.name, run)).collect();
    let mut handovers = Vec::new();
    for (id, owner) in snapshot.owners() {
        let Some(record) = catalog.get(id).filter(|record| record.is_active()) else { continue };
        let is_preferred = |run| Some(snapshot.name_of(run)) == record.settings.prefer;
        let own = Some(owner.next_relay()).filter(|&run| is_preferred(run));
        let preferred = own.or_else(|| by_name.get(record.settings.prefer.as_ref()?).copied());
        let can_move = owner.successor.is_none() && view_of(snapshot, &record).is_some();
        if let Some((load, movable)) = relays.get_mut(&preferred.unwrap_or(owner.next_relay())) {
            *load += 1;
            match preferred {
                Some(run) if can_move && run != owner.relay => handovers.push((id, run)),
                None if can_move => movable.push(id),
                _ => {}
            }
        }
    }
    while let Some((&idlest, &(least, _))) = relays.iter().min_by_key(|(_, (load, _))| *load) {
        let givers = relays.values_mut().filter(|(load, own)| *load > least + 1 && !own.is_empty());
        let Some((load, movable)) = givers.max_by_key(|(load, _)| *load) else { break };
        *load -= 1;
        handovers.extend(movable.pop().map(|id| (id, idlest)));
        relays.entry(idlest).or_default().0 += 1;
    }
    handovers
}
