//! Healing under faults that a seed chooses, and in a few fixed cases.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::FutureExt;
use tercet_protocol::LINEAGE_MAX;

use super::hosts::place_of;
use super::volumes::Volume;
use super::{Assumptions, Cluster};
use crate::catalog::{self, Destination, Environment, Stage, VolumeRecord};
use crate::config::VolumeConfig;
use crate::placement::{self, MOVES_PER_HOST, Need};
use crate::simulation::etcd::Etcd;
use crate::simulation::{TICK, run_seeds};

const SMALL: Assumptions = Assumptions {
    rebuild_after: Duration::from_secs(4),
    disk_bytes: 100 << 30,
    volume_bytes: 10 << 30,
    copy_time: Duration::from_secs(2),
};
const FAULTY_TICKS: u32 = 600;
const LONG: Duration = Duration::from_secs(600);
const PATHS: [&str; 9] = [
    "blank copy forgotten",
    "copy deleted",
    "evidence kept",
    "former member rejoins",
    "healing-held",
    "healing-resumed",
    "host-lost",
    "member replaced",
    "move given up",
];

impl Cluster {
    /// All relays create at once. Returns how many volumes there then are.
    fn create(&mut self, counts: impl IntoIterator<Item = usize>) -> usize {
        let idle: Vec<_> = self.tasks.iter().map(Vec::len).collect();
        let counts: Vec<_> = counts.into_iter().enumerate().collect();
        for (index, relay) in self.relays.iter().enumerate() {
            let own: Vec<_> =
                counts.iter().copied().skip(index).step_by(self.relays.len()).collect();
            let (relay, ground) = (relay.clone(), self.ground.clone());
            let create = async move {
                let need = Need { bytes: ground.assumed.volume_bytes, is_thick: false };
                for (number, copies) in own {
                    let config =
                        VolumeConfig::new(format!("v{number}").parse().unwrap(), None, vec![]);
                    if let Ok(record) =
                        placement::create(&*relay, &config, (copies, need), |_| {}).await
                    {
                        catalog::finish_creation(&*relay, &record).await.unwrap();
                        ground.volumes.borrow_mut().insert(record.id, Volume::of(&record));
                        ground.awake.borrow_mut().insert(record.id);
                    }
                }
            };
            self.tasks[index].push(create.boxed_local());
        }
        self.run_until("the creations", LONG, |it| it.tasks.iter().map(Vec::len).eq(idle.clone()));
        self.run_for(TICK * 16);
        self.records().len()
    }

    /// An operator alone can say what is to become of a fork or a lost block.
    fn awaits_operator(&self, record: &VolumeRecord) -> bool {
        let (volumes, hosts) = (self.ground.volumes.borrow(), self.ground.hosts.borrow());
        let copy_on = |&host: &usize| hosts[host].copies.get(&record.id);
        let mut copies = volumes[&record.id].hosts.iter().filter_map(copy_on);
        copies.any(|it| it.is_evidence || it.is_damaged)
    }

    /// Changes with each write to etcd, but for the moves that such a volume tries again and again.
    fn progress(&self) -> u64 {
        let records = self.records();
        let (stuck, others): (Vec<_>, _) = records.iter().partition(|it| self.awaits_operator(it));
        match stuck.is_empty() {
            true => self.revision() as u64,
            false => others.iter().map(|record| record.revision).sum(),
        }
    }

    /// What is left to do, if each host that is not running stays away.
    fn unfinished(&self) -> Option<String> {
        let (volumes, hosts) = (self.ground.volumes.borrow(), self.ground.hosts.borrow());
        let listed = self.world().etcd.borrow().list();
        self.records().iter().filter(|it| !self.awaits_operator(it)).find_map(|record| {
            let (volume, name) = (&volumes[&record.id], &record.name);
            let is_left = |(address, it): (_, &catalog::Cleanup)| {
                let (host, record) = (&hosts[place_of(address).0], listed.host(&it.host));
                // If etcd has lost its record, a host without copies may be one whose disk is not mounted.
                let is_doubted = host.copies.is_empty()
                    && record.is_some_and(|it| it.registration.disk.is_none());
                it.kept_because.is_none() && host.process.is_some() && !is_doubted
            };
            let count = volume.members.len();
            match () {
                () if !record.is_at_rest() => Some(format!("{name} is changing: {record:?}")),
                () if Some(count) != record.copies => Some(format!("{name} has {count} members")),
                () if volume.current.len() < count => {
                    Some(format!("{name} is degraded: {record:?}"))
                }
                () if record.cleanups().any(is_left) => {
                    Some(format!("{name} is not cleaned: {record:?}"))
                }
                () => None,
            }
        })
    }

    #[track_caller]
    fn come_to_rest(&mut self) {
        let (began, mut seen) = (self.world().now(), None);
        // Longer than a lease and `rebuild_after` together.
        while seen.replace(self.progress()) != seen || self.unfinished().is_some() {
            assert!(self.world().now() < began + LONG, "no rest: {:?}", self.unfinished());
            self.run_for(Duration::from_secs(12));
        }
    }

    fn fault(&mut self, kind: &str) {
        let (ground, world) = (self.ground.clone(), &self.ground.clone().world);
        let (host, relay) =
            (world.below(self.host_count() as u32) as usize, world.below(2) as usize);
        let records = self.records();
        let id = records[world.below(records.len() as u32) as usize].id;
        world.log(format_args!("fault: {kind}, host {host}, relay {relay}, volume {id}"));
        let cut = |is_reachable, has_etcd| {
            if let Some(process) = &mut ground.hosts.borrow_mut()[host].process {
                (process.is_reachable, process.has_etcd) = (is_reachable, has_etcd);
            }
        };
        match kind {
            "death" => ground.stop_host(host),
            "unmounted" => ground.start_host(host, false),
            "new address" => {
                ground.hosts.borrow_mut()[host].port += 1;
                ground.start_host(host, true);
            }
            "partition" => cut(world.below(2) == 0, world.below(2) == 0),
            "drain" => self.edit_host(host, |it| it.draining_since_unix_ms = Some(0)),
            "crash" => self.restart_relay(relay),
            "stall" => self.relays[relay].stalled_until.set(world.now() + TICK * world.below(60)),
            "wipe" => world.etcd.borrow_mut().restore(Etcd::default(), world.now()),
            "rollback" => records.iter().for_each(|record| ground.roll_back(record.id)),
            _ => {
                let mut hosts = ground.hosts.borrow_mut();
                for (address, _) in &ground.volumes.borrow()[&id].current {
                    let copy = hosts[place_of(address).0].copies.get_mut(&id);
                    copy.into_iter().for_each(|copy| copy.is_damaged = true);
                }
            }
        }
        ground.wake_all();
    }

    fn mend(&self, host: usize) {
        let is_sound = |it: &super::hosts::Process| it.is_mounted && it.is_reachable && it.has_etcd;
        if !self.ground.hosts.borrow()[host].process.as_ref().is_some_and(is_sound) {
            self.ground.start_host(host, true);
        }
        self.edit_host(host, |record| record.draining_since_unix_ms = None);
    }
}

fn simulate(seed: u64, _: bool) -> BTreeSet<&'static str> {
    let hosts = 5 + seed as usize % 4;
    let mut cluster = Cluster::new(seed, (hosts, 3), 2, SMALL);
    let ground = cluster.ground.clone();
    let world = &ground.world;
    assert_eq!(cluster.create([3, 3, 3, 3]), 4);
    world.loss_percent.set([0, 1, 3, 10][world.below(4) as usize]);
    // Each seed leaves some kinds out, so that the others get far. An etcd that has lost a host's record
    // cannot tell its disk from another.
    let first = if world.below(2) == 0 { "unmounted" } else { "wipe" };
    let optional =
        [first, "new address", "partition", "drain", "crash", "stall", "rollback", "bad block"];
    let chosen = optional.into_iter().filter(|_| world.below(2) == 0);
    let kinds: Vec<_> = chosen.chain(["death", "death"]).collect();
    for _ in 0..FAULTY_TICKS {
        match world.below(64) {
            0 | 1 => cluster.fault(kinds[world.below(kinds.len() as u32) as usize]),
            2..6 => cluster.mend(world.below(hosts as u32) as usize),
            6..22 => cluster.records().iter().for_each(|record| ground.write(record.id)),
            _ => {}
        }
        cluster.tick();
    }
    world.loss_percent.set(0);
    cluster.relays.iter().for_each(|relay| _ = relay.stalled_until.take());
    for _ in 0..2 {
        (0..hosts).for_each(|host| cluster.mend(host));
        cluster.run_for(Duration::from_secs(12));
    }
    cluster.come_to_rest();
    ground.stop_host(world.below(hosts as u32) as usize);
    cluster.come_to_rest();
    world.reached.take()
}

#[test]
fn healing_deletes_no_copy_that_is_needed_and_ends_with_whole_volumes() {
    run_seeds(150, &PATHS, simulate);
}

/// A member's host stops, and the volume goes back in time while that member is being replaced. Returns
/// the place of its copy, which stays stopped.
fn fork_during_a_move() -> (Cluster, Destination) {
    let mut cluster = Cluster::new(3, (4, 4), 1, SMALL);
    assert_eq!(cluster.create([3]), 1);
    let (record, ground) = (cluster.records().remove(0), cluster.ground.clone());
    let host = place_of(&record.replicas[0].address).0;
    let place = cluster.fleet().hosts[host].destination().unwrap();
    ground.write(record.id);
    ground.stop_host(host);
    cluster.run_until("the move", LONG, |it| it.records()[0].joining.is_some());
    ground.roll_back(record.id);
    assert!(ground.hosts.borrow()[host].copies[&record.id].is_evidence);
    cluster.run_until("its end", LONG, |it| it.records()[0].is_at_rest());
    cluster.run_for(TICK * 16);
    (cluster, place)
}

#[test]
fn a_fork_during_a_move_is_kept_after_the_lineage_has_forgotten_it() {
    let (mut cluster, place) = fork_during_a_move();
    for _ in 0..=LINEAGE_MAX {
        cluster.restart_relay(0);
        cluster.run_for(TICK * 16);
    }
    cluster.ground.start_host(place_of(&place.address).0, true);
    cluster.run_until("the verdict", LONG, |cluster| {
        let is_kept = |cause: &String| cause.contains("flushed writes");
        cluster.records()[0].cleanups().any(|(_, it)| it.kept_because.iter().any(is_kept))
    });
}

#[test]
fn a_disk_that_is_not_mounted_does_not_pass_for_one_without_a_copy() {
    let (mut cluster, place) = fork_during_a_move();
    let (relay, record) = (cluster.relays[0].clone(), cluster.records().remove(0));
    let standing = relay.standings.borrow()[&record.id].clone().unwrap();
    cluster.ground.start_host(place_of(&place.address).0, false);
    let (tasks, check) = (cluster.tasks[0].len(), async move {
        let history = placement::history_of(&*relay, &record, &standing).await.unwrap();
        let found = placement::check_reusable(&*relay, &record, &place, (&standing, &history));
        assert!(found.await.unwrap_err().to_string().contains("another directory"));
    });
    cluster.tasks[0].push(check.boxed_local());
    cluster.run_until("the check", LONG, |it| it.tasks[0].len() <= tasks);
}

#[test]
fn losing_half_the_hosts_at_once_starts_no_storm() {
    let mut cluster = Cluster::new(1, (12, 3), 2, SMALL);
    assert_eq!(cluster.create([3; 24]), 24);
    let revision = cluster.revision();
    (0..6).for_each(|host| cluster.ground.stop_host(host));
    cluster.run_for(SMALL.rebuild_after * 20);
    assert!(cluster.moves_since(revision).is_empty());
    assert!(cluster.fleet().hold().is_some_and(|cause| cause.contains("6 of 12 hosts")));
    // They come back one after another, each within `rebuild_after` of the one before.
    for host in 0..6 {
        cluster.ground.start_host(host, true);
        cluster.run_for(TICK * 3);
    }
    cluster.come_to_rest();
    assert_eq!(cluster.moves_since(revision), []);
}

#[test]
fn the_volumes_with_fewest_copies_go_first_and_each_host_has_few_moves() {
    let mut cluster = Cluster::new(2, (8, 8), 1, Assumptions { disk_bytes: 1 << 40, ..SMALL });
    assert_eq!(cluster.create([5; 30]), 30);
    let revision = cluster.revision();
    let hit_by = |record: &VolumeRecord| record.addresses().filter(|it| place_of(it).0 < 2).count();
    assert!(
        [1, 2]
            .iter()
            .all(|&hit| cluster.records().iter().filter(|it| hit_by(it) == hit).count() > 4)
    );
    (0..2).for_each(|host| cluster.ground.stop_host(host));
    let most = std::cell::Cell::new(0);
    cluster.run_until("healing", LONG, |cluster| {
        let records = cluster.records();
        for host in 2..8 {
            let takes_part = |record: &&std::rc::Rc<VolumeRecord>| {
                let to = record.open_move().and_then(|order| order.to.as_ref());
                to.is_some_and(|to| {
                    record.addresses().chain([&to.address]).any(|it| place_of(it).0 == host)
                })
            };
            most.set(most.get().max(records.iter().filter(takes_part).count()));
        }
        records.iter().all(|record| hit_by(record) == 0)
    });
    assert_eq!(most.get(), MOVES_PER_HOST);
    let orders = cluster.moves_since(revision);
    let orders =
        orders.iter().filter(|it| it.open_move().is_some_and(|it| it.stage == Stage::Ordered));
    let hits: Vec<_> = orders.map(|record| hit_by(record)).collect();
    // A less needy volume goes first only where the hosts of the others are busy.
    let last = hits.iter().rposition(|&hit| hit == 2).unwrap();
    assert!(last < hits.len() / 2, "{hits:?}");
}

#[test]
fn relays_that_create_at_once_promise_no_more_than_the_limit() {
    for seed in 0..10 {
        let mut cluster =
            Cluster::new(seed, (3, 3), 4, Assumptions { disk_bytes: 25 << 30, ..SMALL });
        assert_eq!(cluster.create([3; 12]), 5);
        assert!(
            cluster.relays[0].catalog().index().by_host.values().all(|it| it.bytes == 50 << 30)
        );
    }
}
