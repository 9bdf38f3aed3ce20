//! Runs the real placement, registration and cleaning against models of etcd, the hosts and the data
//! path. The steps of a change of members are modelled too, on the real record.

mod hosts;
mod relay;
mod scale;
mod scenarios;
mod volumes;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tercet_protocol::VolumeId;

use super::{TICK, World};
use crate::catalog::{Catalog, Environment, HostRecord, VolumeRecord};
use crate::election::{Key, Value};
use crate::placement::Fleet;
use hosts::Host;
use relay::Relay;
use volumes::Volume;

/// The figures that a run assumes.
#[derive(Clone, Copy)]
struct Assumptions {
    rebuild_after: Duration,
    disk_bytes: u64,
    volume_bytes: u64,
    /// How long one new copy takes.
    copy_time: Duration,
}

/// All that is outside the relays.
struct Ground {
    world: World,
    assumed: Assumptions,
    hosts: RefCell<Vec<Host>>,
    volumes: RefCell<BTreeMap<VolumeId, Volume>>,
    /// The volumes that may have something to do.
    awake: RefCell<BTreeSet<VolumeId>>,
}

struct Cluster {
    ground: Rc<Ground>,
    relays: Vec<Rc<Relay>>,
    /// Each relay's. A crash drops them wherever they are.
    tasks: Vec<Vec<LocalBoxFuture<'static, ()>>>,
}

impl Cluster {
    /// Host `n` is in zone `n % zones`.
    fn new(seed: u64, (hosts, zones): (usize, usize), relays: usize, assumed: Assumptions) -> Self {
        let is_verbose = std::env::var("SEEDS").is_ok_and(|seeds| !seeds.contains(".."));
        let world = World { rng: Rng::with_seed(seed).into(), is_verbose, ..World::default() };
        let hosts: Vec<_> = (0..hosts).map(|it| Host::new(&world, it, it % zones)).collect();
        let (volumes, awake) = Default::default();
        let ground = Rc::new(Ground { world, assumed, hosts: hosts.into(), volumes, awake });
        let relay = |_| Rc::new(Relay::new(ground.clone(), Catalog::default()));
        let (relays, tasks) = (0..relays).map(|it| (relay(it), Vec::new())).unzip();
        let mut cluster = Self { ground, relays, tasks };
        (0..cluster.relays.len()).for_each(|index| cluster.restart_relay(index));
        (0..cluster.host_count()).for_each(|host| cluster.ground.start_host(host, true));
        cluster.run_until("the start", Duration::from_secs(30), |cluster| {
            let is_ready = |relay: &Rc<Relay>| {
                let snapshot = relay.snapshot.borrow();
                snapshot.placer().is_some() && snapshot.hosts().count() == cluster.host_count()
            };
            cluster.relays.iter().all(is_ready)
        });
        cluster
    }

    fn world(&self) -> &World {
        &self.ground.world
    }

    fn host_count(&self) -> usize {
        self.ground.hosts.borrow().len()
    }

    fn restart_relay(&mut self, index: usize) {
        let relay = Rc::new(Relay::new(self.ground.clone(), self.relays[index].catalog().clone()));
        self.tasks[index] = vec![
            relay.clone().keep_session().boxed_local(),
            relay.clone().keep_planning().boxed_local(),
            relay.clone().keep_cleaning().boxed_local(),
        ];
        self.relays[index] = relay;
        self.ground.wake_all();
    }

    fn tick(&mut self) {
        let (ground, mut context) = (self.ground.clone(), Context::from_waker(Waker::noop()));
        let world = &ground.world;
        world.now.set(world.now() + TICK);
        world.etcd.borrow_mut().expire(world.now());
        ground.step_hosts();
        for (index, id) in ground.step_volumes(&self.relays) {
            self.tasks[index].push(self.relays[index].clone().carry(id).boxed_local());
        }
        for (relay, tasks) in self.relays.iter().zip(&mut self.tasks) {
            if relay.is_running() {
                tasks.retain_mut(|task| task.poll_unpin(&mut context).is_pending());
            }
        }
    }

    fn run_for(&mut self, time: Duration) {
        (0..time.div_duration_f64(TICK) as u64).for_each(|_| self.tick());
    }

    /// Returns how long it took.
    #[track_caller]
    fn run_until(
        &mut self,
        what: &str,
        limit: Duration,
        holds: impl Fn(&Self) -> bool,
    ) -> Duration {
        let began = self.world().now();
        while !holds(self) {
            assert!(self.world().now() < began + limit, "gave up waiting for {what}");
            self.tick();
        }
        self.world().now() - began
    }

    /// As the first relay sees it.
    fn fleet(&self) -> Fleet {
        Fleet::new(&self.relays[0].snapshot.borrow(), &self.relays[0].catalog())
    }

    fn records(&self) -> Vec<Rc<VolumeRecord>> {
        self.relays[0].catalog().volumes().collect()
    }

    /// What an operator's command does to a host's record.
    fn edit_host(&self, host: usize, change: impl FnOnce(&mut HostRecord)) {
        let (world, name) = (self.world(), hosts::name_of(host));
        let keys = [Key::Cluster, Key::Host(name.clone()), Key::Presence(name.clone())];
        let snapshot = world.etcd.borrow().list_only(&keys);
        let Some(mut record) = snapshot.host(&name).map(|record| (**record).clone()) else {
            return;
        };
        change(&mut record);
        _ = world.etcd.borrow_mut().commit(snapshot.set_host(&name, Some(record)), world.now());
    }

    /// Each record that etcd has been given after this revision, and that has an open move.
    fn moves_since(&self, revision: i64) -> Vec<Rc<VolumeRecord>> {
        let etcd = self.world().etcd.borrow();
        let with_move = |(_, value, _): &(Key, Option<Value>, i64)| match value {
            Some(Value::Volume(record)) => record.open_move().map(|_| record.clone()),
            _ => None,
        };
        etcd.changes_since(revision).iter().filter_map(with_move).collect()
    }

    fn revision(&self) -> i64 {
        self.world().etcd.borrow().revision()
    }
}
