//! A large cluster loses one host, and then half of them. It prints what that costs etcd, and how long
//! healing takes. `tests/soak scale` runs it with 1,000 hosts.

use std::rc::Rc;
use std::time::{Duration, Instant};

use tercet_protocol::{ReplicaId, VolumeId};

use super::hosts::{Copy, name_of};
use super::volumes::Volume;
use super::{Assumptions, Cluster};
use crate::catalog::{Environment, Origin, Settings, VolumeRecord};
use crate::election::{Key, Lease, Transaction, Value};
use crate::placement::{self, Memory, Need, Situation};
use crate::rpc::Identity;

const VOLUMES_PER_HOST: usize = 100;
const ZONES: usize = 10;
/// A third of each volume holds data, which is copied at the default `repair_rate` of 512 MiB/s.
const LARGE: Assumptions = Assumptions {
    rebuild_after: Duration::from_secs(600),
    disk_bytes: 32 << 40,
    volume_bytes: 96 << 30,
    copy_time: Duration::from_secs(64),
};
const HOUR: Duration = Duration::from_secs(3600);
/// The length of the default `etcd_prefix`, with its slash.
const PREFIX_BYTES: usize = 8;

fn bytes_of(key: &Key, value: Option<&Value>) -> usize {
    PREFIX_BYTES + key.to_string().len() + value.map_or(0, |value| value.encode().len())
}

impl Cluster {
    /// Places the volumes as a creation does, but without its round trips.
    fn populate(&mut self, count: usize) {
        let (ground, mut fleet) = (self.ground.clone(), self.fleet());
        let (world, need) = (&ground.world, Need { bytes: LARGE.volume_bytes, is_thick: false });
        for number in 0..count {
            let mut chosen = Vec::new();
            (0..3).for_each(|_| chosen.push(fleet.choose(need, &chosen, |_| true).unwrap()));
            assert!(chosen.iter().all(|&host| fleet.neighbours(host, &chosen) == 0));
            let identity = Identity { id: VolumeId(world.id()), size_bytes: need.bytes };
            let addresses: Vec<_> = chosen
                .iter()
                .map(|&host| fleet.hosts[host].registration().address.clone())
                .collect();
            let name = format!("volume-{number}").parse().unwrap();
            let mut record =
                VolumeRecord::new(identity, name, Origin::Command, &addresses, Settings::default());
            (record.copies, record.scrub) = (Some(3), Some(Default::default()));
            for (replica, &host) in record.replicas.iter_mut().zip(&chosen) {
                let id = ReplicaId(world.id());
                (replica.id, replica.host) = (Some(id), Some(name_of(host)));
                let copy = Copy { replica: id, ..Copy::default() };
                ground.hosts.borrow_mut()[host].add(&record.name, record.id, copy);
                fleet.promise(host, need);
            }
            ground.volumes.borrow_mut().insert(record.id, Volume::of(&record));
            let writes =
                vec![(Key::Volume(record.id), Some(Value::Volume(Rc::new(record))), Lease::None)];
            let change = Transaction { writes, ..Transaction::default() };
            world.etcd.borrow_mut().commit(change, world.now()).unwrap();
        }
        self.run_for(Duration::from_secs(30));
    }

    /// Runs until the condition holds, prints etcd's writes meanwhile, and returns how many there were.
    fn measure(&mut self, what: &str, is_over: impl Fn(&Self, Duration) -> bool) -> usize {
        let (began, mut writes, mut bytes, mut peak) = (self.world().now(), 0, 0, 0);
        while !is_over(self, self.world().now() - began) {
            assert!(self.world().now() < began + HOUR, "{what} does not end");
            let revision = self.revision();
            self.run_for(Duration::from_secs(1));
            let etcd = self.world().etcd.borrow();
            let changes = etcd.changes_since(revision);
            (writes, peak) = (writes + changes.len(), peak.max(changes.len()));
            bytes += changes.iter().map(|it| bytes_of(&it.0, it.1.as_ref())).sum::<usize>();
        }
        let time = self.world().now() - began;
        println!("{what}: {time:?}, {writes} writes of {bytes} bytes, at most {peak} in a second");
        writes
    }

    /// How many members and leftovers the catalogue has on the host.
    fn copies_on(&self, host: usize) -> (usize, usize) {
        let catalog = self.relays[0].catalog();
        let usage = catalog.index().by_host.get(&name_of(host));
        usage.map_or((0, 0), |usage| (usage.members.len(), usage.leftovers.len()))
    }

    fn time_one_plan(&self, what: &str) {
        let (relay, began) = (&self.relays[0], Instant::now());
        let (snapshot, catalog) = (&*relay.snapshot.borrow(), &*relay.catalog());
        let situation = Situation {
            me: relay.run,
            snapshot,
            catalog,
            rebuild_after: LARGE.rebuild_after,
            unix_ms: 0,
        };
        placement::plan(situation, &mut Memory::default(), Duration::ZERO);
        println!("one plan {what} takes {:?} of real time in this build", began.elapsed());
    }
}

#[test]
fn a_large_cluster_costs_etcd_nothing_at_rest_and_heals_a_host_in_parallel() {
    let hosts = std::env::var("HOSTS").map_or(20, |text| text.parse().expect("HOSTS is a number"));
    let mut cluster = Cluster::new(1, (hosts, ZONES), 1, LARGE);
    cluster.populate(hosts * VOLUMES_PER_HOST);
    let sizes: Vec<_> =
        cluster.world().etcd.borrow().values().map(|(key, it)| bytes_of(key, Some(it))).collect();
    let (keys, bytes, volumes) =
        (sizes.len(), sizes.iter().sum::<usize>(), hosts * VOLUMES_PER_HOST);
    println!("{hosts} hosts and {volumes} volumes: {keys} keys of {bytes} bytes");
    assert_eq!(cluster.measure("at rest", |_, time| time.as_secs() >= 30), 0);
    cluster.time_one_plan("at rest");

    let (copies, revision) = (cluster.copies_on(0).0, cluster.revision());
    assert!(copies.abs_diff(3 * VOLUMES_PER_HOST) <= 1, "{copies}");
    cluster.ground.stop_host(0);
    cluster.measure("one host away", |_, time| time >= LARGE.rebuild_after);
    assert_eq!(cluster.moves_since(revision), []);
    let began = cluster.world().now();
    let writes =
        cluster.measure(&format!("rebuilding {copies} copies"), |it, _| it.copies_on(0).0 == 0);
    assert!(writes < 12 * copies, "{writes}");
    assert!(cluster.world().now() - began < LARGE.copy_time * copies as u32 / 10);
    cluster.ground.start_host(0, true);
    cluster.measure("cleaning it", |it, _| it.copies_on(0) == (0, 0));
    assert!(cluster.ground.hosts.borrow()[0].copies.is_empty());

    let revision = cluster.revision();
    (0..hosts / 2).for_each(|host| cluster.ground.stop_host(hosts - 1 - host));
    cluster.measure("half the hosts away", |_, time| time >= LARGE.rebuild_after * 2);
    cluster.time_one_plan("with half the hosts away");
    assert!(cluster.moves_since(revision).is_empty());
}
