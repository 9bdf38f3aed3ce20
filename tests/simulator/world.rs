//! The hosts, the routes between them, and the loop that gives a turn to whichever is due.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use tercet_protocol::{
    Durability, Epoch, Floor, Geometry, Members, Mismatch, Record, RelayConfig, RelayName,
    ReplicaId, ReplicaState, RunId, Tag, Violation, VolumeId, VolumeState,
};
use tercet_store::{DirtyLimits, LogKind};

use crate::context::{Context, SECTOR};
use crate::damage::Sectors;
use crate::network::{self, Route};
use crate::oracle::{Client, Oracle};
use crate::relay_host::{Action, Outcome, RelayHost};
use crate::replica_host::{Meanings, ReplicaHost};
use crate::reservations::Hosts;
use crate::snapshots::History;

pub(crate) const RELAYS: usize = 2;
const VOLUME: VolumeId = VolumeId([0x77; 16]);
/// A simulation that takes more turns than this is spinning.
const TURNS_MAX: u64 = 3_000_000;

/// Correct peers break no rule of the protocol, whatever else goes wrong.
pub(crate) fn expect_only_corruption(context: &Context, violation: &Violation) {
    let is_corruption = matches!(violation, Violation::HeaderChecksum | Violation::PayloadChecksum);
    assert!(is_corruption || !context.are_peers_honest(), "a peer broke the protocol: {violation}");
    context.reach(if is_corruption {
        "a corrupt message was caught"
    } else {
        "a forged message was refused"
    });
}

#[derive(Clone, Debug)]
pub(crate) struct Setup {
    pub members: usize,
    /// Blank replicas, which may become members.
    pub spares: usize,
    /// What the disks have room for.
    pub geometry: Geometry,
    /// How much less the volume has at first.
    pub growth_sectors: usize,
    pub limits: DirtyLimits,
    pub log: LogKind,
    pub durability: Durability,
    pub no_quorum_timeout: Option<Duration>,
    pub recovery_grace: Duration,
    pub repair_rate: u64,
    pub window_writes: usize,
    /// Messages in flight on a connection, each way.
    pub capacity: usize,
}

impl Setup {
    /// A relay's record may never learn of a growth, so every relay starts with this too.
    pub(crate) fn first_geometry(&self) -> Geometry {
        let size_bytes = self.geometry.size_bytes - (self.growth_sectors * SECTOR) as u64;
        Geometry { size_bytes, ..self.geometry }
    }
}

/// Knows what really happened, and so which losses the promises allow.
pub(crate) struct Judge {
    pub oracle: Oracle,
    pub snapshots: History,
    pub hosts: Hosts,
    /// That the disks have room for.
    pub sectors: usize,
    pub outcomes: HashMap<u64, Outcome>,
    /// Each list of members that there has been.
    pub lists: Vec<Vec<ReplicaId>>,
    pub members_min: usize,
    /// A majority has been damaged since the last epoch that is known to have kept everything.
    pub may_lose: bool,
    pub is_always_durable: bool,
    /// The links that were chosen as sources, for as long as they are in doubt.
    pub sources: Vec<usize>,
    /// Reads of these are not judged.
    pub excused: Sectors,
    /// These could not be checked while a source was in doubt, and so may have no checksums.
    pub was_in_doubt: Sectors,
    /// The blocks that one replica had marked over damage while a crash had cost another its checksums.
    pub unvouched: Sectors,
    /// A script knows that the copies can tell, so nothing is excused.
    pub is_strict: bool,
    pub harm_of_the_wiped: Sectors,
    pub has_wiped_kept_harm: bool,
    /// A member has lost the map of its snapshots.
    pub has_lost_a_map: bool,
    /// Each with the links that were current throughout.
    pub failed_reads: Vec<(Range<usize>, Vec<usize>)>,
    pub has_gone_back: bool,
    /// By a sector that it could not write. That replica has then lost votes.
    pub has_cut_a_replay_short: bool,
    /// The largest that any relay has served.
    pub size_bytes: u64,
    pub mismatches: Vec<Mismatch>,
    /// How many of those have been judged.
    pub mismatches_judged: usize,
    are_peers_honest: bool,
    last_damaged: u64,
    pub last_served: Epoch,
}

impl Judge {
    pub(crate) fn serve(&mut self, server: Client, recovered: u64, size_bytes: u64) {
        if server.epoch > self.last_served {
            assert!(
                size_bytes >= self.size_bytes || !self.are_peers_honest,
                "the volume has shrunk"
            );
            self.size_bytes = size_bytes;
            self.last_served = server.epoch;
            self.oracle.serve(server, recovered, self.may_lose && !self.is_always_durable);
            self.may_lose &= recovered < self.last_damaged;
        }
    }
}

pub(crate) struct World {
    pub context: Rc<Context>,
    pub setup: Setup,
    pub judge: Judge,
    pub replicas: Vec<ReplicaHost>,
    pub relays: [Option<RelayHost>; RELAYS],
    /// What each relay's directory holds.
    pub relay_records: [(RelayName, Epoch); RELAYS],
    pub floors: [Vec<Floor>; RELAYS],
    /// By relay and replica: there, and back.
    pub routes: [Vec<[Rc<Route>; 2]>; RELAYS],
    /// The replica that each link leads to.
    pub addresses: Vec<usize>,
    pub has_had_rivals: bool,
    meanings: Meanings,
    tags: u64,
    turns: u64,
}

impl World {
    pub(crate) fn new(context: Rc<Context>, setup: Setup) -> Self {
        let members: Members = (0..setup.members).map(|_| ReplicaId(context.id())).collect();
        let count = setup.members + setup.spares;
        let mut world = Self {
            judge: Judge {
                oracle: Oracle::new(setup.geometry.size_bytes as usize / SECTOR),
                outcomes: HashMap::new(),
                snapshots: History::default(),
                hosts: Hosts::default(),
                sectors: setup.geometry.size_bytes as usize / SECTOR,
                lists: vec![members.to_vec()],
                members_min: 1,
                may_lose: false,
                is_always_durable: true,
                sources: Vec::new(),
                excused: 0,
                was_in_doubt: 0,
                unvouched: 0,
                is_strict: false,
                harm_of_the_wiped: 0,
                has_wiped_kept_harm: false,
                has_lost_a_map: false,
                failed_reads: Vec::new(),
                has_gone_back: false,
                has_cut_a_replay_short: false,
                size_bytes: setup.first_geometry().size_bytes,
                mismatches: Vec::new(),
                mismatches_judged: 0,
                are_peers_honest: context.are_peers_honest(),
                last_damaged: 0,
                last_served: Epoch(0),
            },
            replicas: Vec::new(),
            relays: Default::default(),
            relay_records: [(); RELAYS].map(|()| (RelayName(context.id()), Epoch(0))),
            floors: Default::default(),
            routes: [(); RELAYS].map(|()| (0..count).map(|_| Default::default()).collect()),
            addresses: (0..count).collect(),
            has_had_rivals: false,
            meanings: Meanings::new(),
            tags: 0,
            turns: 0,
            context,
            setup,
        };
        for &id in &members {
            world.replicas.push(world.new_replica(VOLUME, id, members.clone()));
        }
        while world.replicas.len() < count {
            world.replicas.push(world.new_non_member());
        }
        world
    }

    pub(crate) fn new_replica(
        &self,
        volume: VolumeId,
        id: ReplicaId,
        members: Members,
    ) -> ReplicaHost {
        let record = Record::new(volume, id, self.setup.first_geometry(), members);
        ReplicaHost::new(self.context.clone(), record, &self.setup)
    }

    pub(crate) fn new_non_member(&self) -> ReplicaHost {
        self.new_replica(VOLUME, ReplicaId(self.context.id()), Members::new())
    }

    pub(crate) fn sectors(&self) -> usize {
        self.judge.size_bytes as usize / SECTOR
    }

    /// As far as that relay knows.
    pub(crate) fn sectors_of(&self, relay: usize) -> usize {
        let size_bytes = self.relays[relay].as_ref().map_or(0, |host| host.status.size_bytes);
        size_bytes.clamp(self.setup.first_geometry().size_bytes, self.setup.geometry.size_bytes)
            as usize
            / SECTOR
    }

    pub(crate) fn start_relay(&mut self, index: usize, takeover: bool) {
        let (setup, (name, last_served)) = (&self.setup, self.relay_records[index]);
        self.context
            .trace(format_args!("relay {index} starts after {last_served:?}, takeover {takeover}"));
        let config = RelayConfig {
            volume: VOLUME,
            geometry: setup.first_geometry(),
            link_count: self.addresses.len(),
            name,
            run: RunId(self.context.id()),
            last_served,
            floors: self.floors[index].clone(),
            takeover,
            durability: setup.durability,
            no_quorum_timeout: setup.no_quorum_timeout,
            recovery_grace: setup.recovery_grace,
            repair_rate: setup.repair_rate,
            window_writes: setup.window_writes,
        };
        self.has_had_rivals |= index > 0;
        self.judge.is_always_durable &= setup.durability == Durability::Always;
        self.relays[index] = Some(RelayHost::new(self.context.clone(), index, config));
    }

    pub(crate) fn relay(&self, index: usize) -> &RelayHost {
        self.relays[index].as_ref().expect("it runs")
    }

    /// For a change from outside its turn.
    pub(crate) fn relay_mut(&mut self, index: usize) -> &mut RelayHost {
        let host = self.relays[index].as_mut().expect("it runs");
        host.wake_at = Some(self.context.now());
        if !host.is_frozen {
            host.relay.handle_time(self.context.now());
        }
        host
    }

    pub(crate) fn is_serving(&self, relay: usize) -> bool {
        self.relay(relay).is_in(VolumeState::Serving)
    }

    pub(crate) fn state_of(&self, relay: usize, link: usize) -> ReplicaState {
        self.relay(relay).status.replicas[link].state
    }

    /// Returns its number, which is also the value that a write writes.
    pub(crate) fn plan(&mut self, relay: usize, pause: Duration, action: Action) -> u64 {
        self.tags += 1;
        let tag = self.tags;
        self.relay_mut(relay).plan(pause, Tag(tag), action);
        tag
    }

    /// A member whose disk was wiped is on no host.
    pub(crate) fn host_of(&self, id: ReplicaId) -> Option<usize> {
        self.replicas.iter().position(|host| host.record.replica == id)
    }

    fn assess_damage(&mut self) {
        self.judge.has_cut_a_replay_short |=
            self.replicas.iter().any(|host| host.hardware().has_refused_a_replay);
        let is_damaged =
            |id: &&ReplicaId| self.host_of(**id).is_none_or(|host| self.replicas[host].is_damaged);
        let has_damaged_majority =
            |list: &Vec<_>| list.iter().filter(is_damaged).count() > list.len() / 2;
        if self.judge.lists.iter().any(has_damaged_majority) {
            (self.judge.may_lose, self.judge.last_damaged) = (true, self.judge.oracle.tick());
        }
    }

    pub(crate) fn check_stamps(&mut self) {
        (0..self.replicas.len()).for_each(|index| self.check_stamps_of(index));
    }

    fn check_stamps_of(&mut self, index: usize) {
        let harmed = self.harmed_anywhere();
        self.replicas[index].check_stamps(index, &mut self.meanings, harmed);
    }

    /// Returns whether the condition came to hold in time.
    pub(crate) fn run_until(
        &mut self,
        timeout: Duration,
        mut holds: impl FnMut(&Self) -> bool,
    ) -> bool {
        let end = self.context.now() + timeout;
        loop {
            self.assess_damage();
            self.excuse_the_undecidable();
            if holds(self) {
                return true;
            }
            let relays = self.relays.iter().map(|host| host.as_ref()?.next_due());
            let dues = relays.chain(self.replicas.iter().map(ReplicaHost::next_due));
            let next = dues.enumerate().filter_map(|(actor, due)| Some((due?, actor))).min();
            let Some((due, actor)) = next.filter(|(due, _)| *due <= end) else {
                self.context.now.set(end);
                return false;
            };
            self.context.now.set(due.max(self.context.now()));
            self.turns += 1;
            assert!(self.turns < TURNS_MAX, "host {actor} never goes quiet");
            match actor.checked_sub(RELAYS) {
                None => self.relay_turn(actor),
                Some(index) => {
                    self.replicas[index].turn(index, &mut self.judge);
                    if self.turns.is_multiple_of(8) {
                        self.check_stamps_of(index);
                    }
                }
            }
        }
    }

    pub(crate) fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, what: &str, holds: impl FnMut(&Self) -> bool) {
        let has_come = self.run_until(Duration::from_secs(60), holds);
        let statuses = || self.relays.iter().flatten().map(|host| &host.status).collect::<Vec<_>>();
        assert!(has_come, "waited in vain for {what}: {:?}", statuses());
    }

    fn relay_turn(&mut self, index: usize) {
        let (host, now) = (self.relays[index].as_mut().expect("it was due"), self.context.now());
        host.relay.handle_time(now);
        host.turn(&mut self.judge);
        for (link, &address) in self.addresses.iter().enumerate() {
            if host.links[link].is_some()
                || now < host.dial_at[link]
                || host.is_in(VolumeState::Fenced)
            {
                continue;
            }
            let (replica, routes) = (&mut self.replicas[address], &self.routes[index][address]);
            if replica.is_listening() && routes.iter().all(|route| !route.is_blocked.get()) {
                let [near, far] = network::connect(&self.context, routes, self.setup.capacity);
                replica.accept(far);
                host.relay.handle_connect(link, replica.record.replica);
                (host.links[link], host.wake_at) = (Some(near), Some(now));
            } else {
                host.close(link, false);
            }
        }
        // The control thread writes it down a little later.
        if self.context.chance(0.05) {
            self.relay_records[index].1 = host.status.last_served;
            self.save_floors(index);
        }
        self.judge_failed_reads();
        self.judge_failed_snapshot_reads();
        self.judge_mismatches();
    }

    pub(crate) fn save_floors(&mut self, relay: usize) {
        for floor in self.relays[relay].iter().flat_map(|host| host.relay.floors()).flatten() {
            self.floors[relay].retain(|other| other.replica != floor.replica);
            self.floors[relay].push(floor);
        }
    }
}
