//! Runs the real catalogue and election against models of etcd and the replicas, under faults that a
//! seed chooses. `SEEDS=N` or `SEEDS=FIRST..END` chooses the seeds, and a single one prints its story.
//!
//! `tercet handover` and the file as the store are not simulated. `healing` has placement and changes of members.

mod checks;
mod etcd;
mod healing;
mod relay;
mod replicas;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::future::poll_fn;
use std::ops::Range;
use std::panic::catch_unwind;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tercet_protocol::VolumeId;

use crate::catalog::Origin;
use crate::config::{ReplicaAddress, Size, VolumeConfig};
use etcd::Etcd;
use relay::{Directory, Relay};

const TICK: Duration = Duration::from_millis(250);
const FAULTY_TICKS: u32 = 100;
const HEALING_TICKS_MAX: u32 = 240;
/// Longer than any of the election's timers.
const QUIET_TICKS: u32 = 16;
const SIZE: Size = Size(1 << 20);
/// Every relay's config lists the first.
const NAMES: [&str; 2] = ["a", "b"];
/// What any 1,000 seeds must reach between them.
const PATHS: [&str; 14] = [
    "adopted",
    "conflict",
    "crash in a creation",
    "creation undone",
    "failover",
    "false alarm",
    "lease lost",
    "name shared",
    "record given back",
    "stale record forgotten",
    "stranded owner probed",
    "takeover",
    "term fenced",
    "used copy spared",
];

/// All that is outside the relays.
#[derive(Default)]
struct World {
    rng: RefCell<Rng>,
    now: Cell<Duration>,
    loss_percent: Cell<u32>,
    etcd: RefCell<Etcd>,
    addresses: Vec<ReplicaAddress>,
    images: RefCell<Vec<replicas::Image>>,
    histories: RefCell<BTreeMap<VolumeId, checks::History>>,
    reached: RefCell<BTreeSet<&'static str>>,
    is_verbose: bool,
}

impl World {
    fn now(&self) -> Duration {
        self.now.get()
    }

    fn below(&self, end: u32) -> u32 {
        self.rng.borrow_mut().u32(..end)
    }

    fn id(&self) -> [u8; 16] {
        self.rng.borrow_mut().u128(..).to_le_bytes()
    }

    fn log(&self, line: fmt::Arguments<'_>) {
        if self.is_verbose {
            println!("{:?}: {line}", self.now());
        }
    }

    fn reach(&self, path: &'static str) {
        self.reached.borrow_mut().insert(path);
    }

    fn delay(&self) -> Duration {
        TICK * self.below(8).saturating_sub(5)
    }

    async fn until(&self, timeout: Duration, holds: impl Fn() -> bool) {
        let end = self.now() + timeout;
        poll_fn(|context| {
            if end <= self.now() || holds() {
                return Poll::Ready(());
            }
            // `FuturesUnordered` polls only the futures that were woken.
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }

    async fn sleep(&self, time: Duration) {
        self.until(time, || false).await;
    }

    /// One message's way. Returns whether it arrives.
    async fn travel(&self) -> bool {
        self.sleep(self.delay()).await;
        self.below(100) >= self.loss_percent.get()
    }

    /// There are two sets of three hosts, so that a name is not always defended by its replicas. The
    /// volumes of the second prefer a relay.
    fn config(&self, name: u32, set: u32) -> VolumeConfig {
        let name = NAMES[name as usize].parse().expect("a valid name");
        let replicas = self.addresses[set as usize * 3..][..3].to_vec();
        let prefer = (set == 1).then(|| "relay 0".into());
        VolumeConfig { prefer, ..VolumeConfig::new(name, Some(SIZE), replicas) }
    }
}

struct Simulation {
    world: Rc<World>,
    relays: Vec<Rc<Relay>>,
    /// Each relay's. A crash drops them wherever they are.
    tasks: Vec<Vec<LocalBoxFuture<'static, ()>>>,
    etcd_backup: Etcd,
    directory_backup: Directory,
}

impl Simulation {
    fn start(&mut self, index: usize, directory: Directory) {
        if self.relays[index].is_creating() {
            self.world.reach("crash in a creation");
        }
        self.report(index, true);
        let relay = Rc::new(Relay::new(self.world.clone(), format!("relay {index}"), directory));
        self.world.log(format_args!("relay {index} starts as {}", relay.run));
        self.tasks[index] = vec![
            relay.clone().keep_session().boxed_local(),
            relay.clone().keep_up().boxed_local(),
            relay.clone().apply_config(self.world.config(0, 0)).boxed_local(),
        ];
        self.relays[index] = relay;
    }

    /// Hosts tell each other relay that they have lost this one, or hear it again. Some reports are lost.
    fn report(&self, index: usize, is_lost: bool) {
        for relay in self.relays.iter().filter(|relay| Rc::ptr_eq(&relay.world, &self.world)) {
            let hosts = self.world.below(64) | self.world.below(64);
            relay.hear_reports(hosts as u8, self.relays[index].run, is_lost);
        }
    }

    fn tick(&mut self) {
        let (world, mut context) = (&self.world, Context::from_waker(Waker::noop()));
        world.now.set(world.now() + TICK);
        world.etcd.borrow_mut().expire(world.now());
        let first = world.below(self.relays.len() as u32) as usize;
        for index in (first..self.relays.len()).chain(0..first) {
            if self.relays[index].stalled_until.get() == world.now() {
                self.report(index, false);
            }
            if self.relays[index].stalled_until.get() <= world.now() {
                self.relays[index].take_over();
                self.relays[index].step_terms();
                self.tasks[index].retain_mut(|task| task.poll_unpin(&mut context).is_pending());
            }
        }
    }

    fn command(&mut self, index: usize, is_creation: bool) {
        let (world, relay) = (&self.world, self.relays[index].clone());
        let config = world.config(world.below(2), world.below(2));
        let command = async move {
            _ = match is_creation {
                true => relay.create(&config, Origin::Command).await,
                false => relay.delete(&config.name).await,
            };
        };
        self.tasks[index].push(command.boxed_local());
    }

    fn fault(&mut self, index: usize, kind: u32) {
        let (world, relay) = (self.world.clone(), self.relays[index].clone());
        let (now, time) = (world.now(), TICK * world.below(32));
        let restore = |backup| world.note_rollback(|| world.etcd.borrow_mut().restore(backup, now));
        let names = [
            "crash",
            "stall",
            "partition",
            "blank",
            "clone",
            "wipe",
            "restore",
            "alarm",
            "disaster",
        ];
        world.log(format_args!("fault: {}, relay {index}, {time:?}", names[kind as usize]));
        match names[kind as usize] {
            "crash" => self.start(index, relay.directory()),
            "stall" => {
                relay.stalled_until.set(now + time);
                self.report(index, true);
            }
            "alarm" => {
                world.reach("false alarm");
                self.report(index, true);
            }
            "partition" => relay.partition.set((now + time, world.below(64) as u8)),
            "blank" => self.start(index, Directory::default()),
            "clone" => self.start(index, self.directory_backup.clone()),
            "wipe" => restore(Etcd::default()),
            "restore" => restore(self.etcd_backup.clone()),
            _ => {
                restore(if world.below(2) == 0 {
                    Etcd::default()
                } else {
                    self.etcd_backup.clone()
                });
                (0..self.relays.len()).for_each(|index| self.start(index, Directory::default()));
            }
        }
        world.note_losses(&self.relays);
    }

    fn run_with_faults(&mut self) {
        let world = self.world.clone();
        world.loss_percent.set([0, 1, 3, 10][world.below(4) as usize]);
        // Each seed leaves some kinds out, so that the others get far.
        let (kinds, deletion_odds) = (world.below(512), 3 << world.below(3));
        for _ in 0..FAULTY_TICKS {
            let (index, kind) = (world.below(self.relays.len() as u32) as usize, world.below(9));
            match world.below(40) {
                0..10 => self.command(index, world.below(deletion_odds) > 0),
                10..14 if kinds & (1 << kind) != 0 => self.fault(index, kind),
                14 | 15 => self.etcd_backup = world.etcd.borrow().clone(),
                16 | 17 => self.directory_backup = self.relays[index].directory(),
                _ => {}
            }
            self.tick();
        }
        world.loss_percent.set(0);
        for relay in &self.relays {
            relay.stalled_until.take();
            relay.partition.take();
        }
    }

    /// etcd must stop changing, and with it the owners, in a state that keeps the promises.
    fn come_to_rest(&mut self) {
        let (mut quiet_ticks, mut outcome) = (0, Ok(()));
        for _ in 0..HEALING_TICKS_MAX {
            let revision = self.world.etcd.borrow().revision();
            self.tick();
            let is_quiet = self.world.etcd.borrow().revision() == revision;
            quiet_ticks = if is_quiet { quiet_ticks + 1 } else { 0 };
            if quiet_ticks >= QUIET_TICKS {
                outcome = self.world.check_rest(&self.relays);
                if outcome.is_ok() {
                    return;
                }
            }
        }
        outcome.unwrap_or_else(|error| panic!("{error}"));
        panic!("etcd keeps changing");
    }
}

/// Returns the paths that the seed has reached.
fn simulate(seed: u64, is_verbose: bool) -> BTreeSet<&'static str> {
    let addresses = (0..6).map(|host| ReplicaAddress::Local(format!("/{host}").into())).collect();
    let rng = Rng::with_seed(seed).into();
    let world = Rc::new(World { rng, addresses, is_verbose, ..World::default() });
    let count = 2 + world.below(2) as usize;
    let mut simulation = Simulation {
        world: world.clone(),
        relays: vec![Rc::default(); count],
        tasks: (0..count).map(|_| Vec::new()).collect(),
        etcd_backup: Etcd::default(),
        directory_backup: Directory::default(),
    };
    (0..count).for_each(|index| simulation.start(index, Directory::default()));
    simulation.run_with_faults();
    simulation.come_to_rest();
    world.reached.take()
}

fn seeds(default_count: usize) -> Range<u64> {
    let text = std::env::var("SEEDS").unwrap_or_else(|_| format!("0..{default_count}"));
    let number = |text: &str| text.parse().expect("SEEDS is N or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn the_catalogue_and_the_election_keep_their_promises() {
    run_seeds(1000, &PATHS, simulate);
}

/// Any `default_count` seeds must reach all the `paths` between them.
fn run_seeds(
    default_count: usize,
    paths: &[&str],
    simulate: fn(u64, bool) -> BTreeSet<&'static str>,
) {
    let (seeds, mut reached, mut failed) =
        (seeds(default_count), BTreeMap::<_, u64>::new(), Vec::new());
    let count = seeds.clone().count();
    assert!(count > 0, "SEEDS chooses no seed");
    for seed in seeds {
        match catch_unwind(|| simulate(seed, count == 1)) {
            Ok(paths) => paths.into_iter().for_each(|path| *reached.entry(path).or_default() += 1),
            Err(_) => {
                eprintln!("seed {seed} has failed; SEEDS={seed} repeats it");
                failed.push(seed);
            }
        }
    }
    println!("seeds that reached each path: {reached:?}");
    assert!(failed.is_empty(), "these seeds have failed: {failed:?}");
    let missed: Vec<_> = paths.iter().filter(|path| !reached.contains_key(*path)).collect();
    assert!(count < default_count || missed.is_empty(), "no seed has reached {missed:?}");
}
