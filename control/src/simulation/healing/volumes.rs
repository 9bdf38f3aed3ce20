//! A model of the data path and the election: who serves each volume, and how far each copy has got.

use std::collections::BTreeSet;
use std::rc::Rc;

use tercet_protocol::{
    Epoch, LINEAGE_MAX, Origin, Rank, ReplicaId, RunId, Seq, VolumeId, VolumeState,
};

use super::Ground;
use super::hosts::{Copy, Host, place_of};
use super::relay::Relay;
use crate::catalog::{Environment, VolumeRecord};
use crate::config::ReplicaAddress;
use crate::election::{Key, Lease, Owner, Service, Transaction, Value};
use crate::placement::Standing;
use crate::simulation::TICK;
use crate::status::ClusterView;

#[derive(Default)]
pub(super) struct Volume {
    pub members: Rc<Vec<ReplicaId>>,
    /// That of the last answered write.
    pub rank: Rank,
    /// No rollback goes back beyond this, which is the last change of members or epoch.
    floor: Rank,
    origins: Rc<Vec<Origin>>,
    /// Each host that has ever had a copy.
    pub hosts: BTreeSet<usize>,
    /// The relay that has it, and whether that has begun its epoch.
    pub server: Option<(RunId, bool)>,
    /// The replicas that follow the stream, members or not.
    pub current: Vec<(ReplicaAddress, ReplicaId)>,
    pub is_serving: bool,
    /// What etcd was last told: its incarnation, the relay's lease, and the view.
    told: Option<(u32, i64, ClusterView)>,
}

impl Volume {
    pub(super) fn of(record: &VolumeRecord) -> Self {
        Self {
            members: Rc::new(record.replicas.iter().filter_map(|replica| replica.id).collect()),
            hosts: record.addresses().map(|address| place_of(address).0).collect(),
            ..Self::default()
        }
    }

    fn current_members(&self) -> impl Iterator<Item = &ReplicaAddress> {
        self.current.iter().filter(|(_, id)| self.members.contains(id)).map(|(address, _)| address)
    }

    /// A member that the record has lost track of, once all that it lists are current.
    pub(super) fn stray(&self, record: &VolumeRecord) -> Option<ReplicaId> {
        let is_listed = |id: &ReplicaId| record.replicas.iter().any(|it| it.id == Some(*id));
        let is_settled =
            record.is_at_rest() && self.current_members().count() == record.replicas.len();
        self.members.iter().copied().find(|id| is_settled && !is_listed(id))
    }

    fn bring_up_to_date(&self, copy: &mut Copy) {
        (copy.rank, copy.ready_at) = (self.rank, None);
        (copy.members, copy.origins) = (self.members.clone(), self.origins.clone());
    }

    /// A write, or with `members` a change of them.
    pub(super) fn append(
        &mut self,
        id: VolumeId,
        hosts: &mut [Host],
        members: Option<Vec<ReplicaId>>,
    ) {
        let before = self.rank;
        self.rank.seq.0 += 1;
        if let Some(members) = members {
            (self.members, self.floor) = (members.into(), self.rank);
        }
        for (address, _) in &self.current {
            let copy = hosts[place_of(address).0].copies.get_mut(&id);
            copy.filter(|it| it.rank == before)
                .into_iter()
                .for_each(|it| self.bring_up_to_date(it));
        }
    }

    /// Like the real lineage, it keeps the origins that absent members need, and the latest.
    fn begin_epoch(&mut self, id: VolumeId, hosts: &[Host], epoch: Epoch) {
        let copies = self.hosts.iter().filter_map(|&host| hosts[host].copies.get(&id));
        let members: Vec<_> = copies.filter(|copy| self.members.contains(&copy.replica)).collect();
        let mut origins = (*self.origins).clone();
        if origins.len() == LINEAGE_MAX {
            let is_needed =
                |origin: &Origin| members.iter().any(|it| it.rank.epoch == origin.rank.epoch);
            origins.remove(origins.iter().position(|origin| !is_needed(origin)).unwrap_or(0));
        }
        origins.push(Origin { epoch, run: epoch.0 as u32, rank: self.rank });
        (self.origins, self.rank) = (origins.into(), Rank { epoch, seq: Seq(0) });
        self.floor = self.rank;
    }
}

impl Ground {
    pub(super) fn wake_all(&self) {
        self.awake.borrow_mut().extend(self.volumes.borrow().keys());
    }

    pub(super) fn write(&self, id: VolumeId) {
        let mut volumes = self.volumes.borrow_mut();
        if let Some(volume) = volumes.get_mut(&id).filter(|volume| volume.is_serving) {
            volume.append(id, &mut self.hosts.borrow_mut(), None);
        }
    }

    /// The members that are there go back in time, and the volume goes on from that. An absent member
    /// that had got further is then the only witness.
    pub(super) fn roll_back(&self, id: VolumeId) {
        let (mut volumes, mut hosts) = (self.volumes.borrow_mut(), self.hosts.borrow_mut());
        let volume = volumes.get_mut(&id).expect("it exists");
        let is_whole = volume.current_members().count() == volume.current.len();
        if !volume.is_serving || !is_whole || volume.current.len() + 1 != volume.members.len() {
            return;
        }
        for &host in &volume.hosts {
            let Some(copy) = hosts[host].copies.get_mut(&id) else { continue };
            if volume.current.iter().any(|(_, replica)| *replica == copy.replica) {
                copy.rank = volume.floor;
            } else if copy.rank > volume.floor
                && (!copy.was_target || volume.members.contains(&copy.replica))
            {
                self.world.log(format_args!("{id} loses {}, which host {host} has", copy.rank));
                copy.is_evidence = true;
            }
        }
        (volume.rank, volume.is_serving) = (volume.floor, false);
        volume.server = volume.server.map(|(run, _)| (run, false));
        self.awake.borrow_mut().insert(id);
    }

    /// Returns each volume that has a move for its relay to take up, with that relay.
    pub(super) fn step_volumes(&self, relays: &[Rc<Relay>]) -> Vec<(usize, VolumeId)> {
        let (mut volumes, mut moves) = (self.volumes.borrow_mut(), Vec::new());
        for id in self.awake.take() {
            let Some(volume) = volumes.get_mut(&id) else { continue };
            let is_able =
                |relay: &Rc<Relay>| relay.is_running() && relay.catalog().get(id).is_some();
            let own = relays.iter().position(|it| Some(it.run) == volume.server.map(|it| it.0));
            let first = usize::from(id.0[0]);
            let others = (first..first + relays.len()).map(|index| index % relays.len());
            let Some(index) = own.into_iter().chain(others).find(|&it| is_able(&relays[it])) else {
                volume.is_serving = false;
                self.awake.borrow_mut().insert(id);
                continue;
            };
            let relay = &relays[index];
            if own != Some(index) {
                volume.server = Some((relay.run, false));
            }
            let record = relay.catalog().get(id).expect("it is able");
            let is_repairing = self.step_copies(volume, &record);
            let is_told = self.report(volume, relay, id);
            let has_work = record.open_move().is_some() || volume.stray(&record).is_some();
            if has_work && relay.moving.borrow_mut().insert(id) {
                moves.push((index, id));
            }
            if is_repairing || !is_told || has_work {
                self.awake.borrow_mut().insert(id);
            }
        }
        moves
    }

    /// Returns whether a repair is under way.
    fn step_copies(&self, volume: &mut Volume, record: &VolumeRecord) -> bool {
        let (id, now, mut hosts) = (record.id, self.world.now(), self.hosts.borrow_mut());
        let mut linked = Vec::new();
        for (address, (host, port)) in record.addresses().map(|it| (it, place_of(it))) {
            let is_joining = record.joining.as_ref() == Some(address);
            // The real relay tells a member's fork by the lineage, which a former member may be too old for.
            let is_wanted = |copy: &&Copy| match volume.members.contains(&copy.replica) {
                true => !copy.is_evidence,
                false => is_joining,
            };
            let copy = hosts[host].copies.get(&id).filter(is_wanted);
            linked.extend(
                copy.filter(|_| hosts[host].serves(port)).map(|it| (address, host, it.clone())),
            );
        }
        let members =
            || linked.iter().map(|it| &it.2).filter(|it| volume.members.contains(&it.replica));
        let (before, sound) = (volume.rank, members().filter(|it| it.rank == volume.rank));
        let is_damaged = sound.clone().all(|copy| copy.is_damaged);
        (volume.is_serving, volume.current) = (false, Vec::new());
        if members().count() <= volume.members.len() / 2 || sound.count() == 0 {
            return false;
        }
        if let Some((run, false)) = volume.server {
            let newest = linked.iter().map(|it| it.2.promised).max().unwrap_or(0);
            self.world.log(format_args!(
                "{id} goes on from {} in epoch {}",
                volume.rank,
                newest + 1
            ));
            volume.begin_epoch(id, &hosts, Epoch(newest + 1));
            volume.server = Some((run, true));
        }
        for &(address, host, _) in &linked {
            volume.hosts.insert(host);
            let copy = hosts[host].copies.get_mut(&id).expect("it is linked");
            assert!(!copy.is_evidence, "a repair overwrites the evidence of a fork of {id}");
            (copy.promised, copy.is_superseded) = (volume.rank.epoch.0, false);
            copy.was_target = !volume.members.contains(&copy.replica);
            let time = if copy.rank == Rank::default() { self.assumed.copy_time } else { TICK };
            if copy.rank == before || *copy.ready_at.get_or_insert(now + time) <= now {
                // A bad block is mended from a good copy, and otherwise stays bad in a new one too.
                copy.is_damaged = is_damaged && (copy.is_damaged || copy.rank == Rank::default());
                volume.bring_up_to_date(copy);
                volume.current.push((address.clone(), copy.replica));
            }
        }
        volume.is_serving = volume.current_members().count() > volume.members.len() / 2;
        if volume.current_members().count() == volume.members.len() && !is_damaged {
            for &host in &volume.hosts {
                let copy = hosts[host].copies.get_mut(&id).into_iter();
                copy.for_each(|it| it.is_superseded |= !volume.members.contains(&it.replica));
            }
        }
        volume.current.len() < linked.len()
    }

    /// Tells the volume's relay and etcd how it stands. Returns false if etcd is out of reach.
    fn report(&self, volume: &mut Volume, relay: &Relay, id: VolumeId) -> bool {
        let (hosts, current): (_, Vec<_>) =
            (self.hosts.borrow(), volume.current_members().cloned().collect());
        let is_bad = |at: &ReplicaAddress| hosts[place_of(at).0].copies[&id].is_damaged;
        let (members, is_in_doubt) = (volume.members.len(), current.iter().any(is_bad));
        let view = ClusterView {
            state: if volume.is_serving { VolumeState::Serving } else { VolumeState::NoQuorum },
            reason: None,
            degraded: current.len() < members || is_in_doubt,
            members,
            current_members: current.len(),
            failures_tolerated: current.len().saturating_sub(members / 2 + 1),
        };
        let standing = Standing {
            epoch: volume.rank.epoch,
            members: volume.members.to_vec(),
            current,
            is_in_doubt,
        };
        relay.standings.borrow_mut().insert(id, Some(standing).filter(|_| volume.is_serving));
        let Some((incarnation, lease)) = relay.connection.get() else { return false };
        if volume.told == Some((incarnation, lease, view.clone())) {
            return true;
        }
        let service = if volume.is_serving { Service::Serving } else { Service::Waiting };
        let owner =
            Value::Owner(Owner { service, view: Some(view.clone()), ..Owner::new(relay.run) });
        let writes = vec![(Key::Owner(id), Some(owner), Lease::OfRelay(lease))];
        let change = Transaction { writes, ..Transaction::default() };
        let is_told = self.world.etcd.borrow_mut().commit(change, self.world.now()).is_ok();
        volume.told = is_told.then_some((incarnation, lease, view));
        is_told
    }
}
