//! The part of a run that the seed makes up: the set-up, the load and the faults.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use tercet_protocol::{
    Durability, Geometry, Instant, MemberChange, Pass, Rank, Storage, VolumeState,
};
use tercet_store::{DirtyLimits, KeptFile, LogKind, LogLimits};

use crate::context::{Context, SECTOR};
use crate::damage::ROT;
use crate::hardware::{Files, Health, Kind, Mishap};
use crate::relay_host::Action;
use crate::reservations::HostAction;
use crate::snapshot_client::SnapshotAction;
use crate::world::{RELAYS, Setup, World};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Block,
    Isolate,
    SlowRoute,
    Cut,
    Corrupt,
    Kill,
    Stop,
    Freeze,
    PowerLoss,
    PowerLossEverywhere,
    SickDisk,
    FailingDisk,
    KillRelay,
    FreezeRelay,
    SecondRelay,
    SplitBrain,
    ChangeMembers,
    Wipe,
    Grow,
    Verify,
    Rot,
    BadSector,
    Unwritable,
    BadWrite,
    BadSums,
    FullDisks,
    GoBack,
    RotKept,
    LoseMap,
}

const FAULTS: [Fault; 29] = {
    use Fault::*;
    [
        Block,
        Isolate,
        SlowRoute,
        Cut,
        Corrupt,
        Kill,
        Stop,
        Freeze,
        PowerLoss,
        PowerLossEverywhere,
        SickDisk,
        FailingDisk,
        KillRelay,
        FreezeRelay,
        SecondRelay,
        SplitBrain,
        ChangeMembers,
        Wipe,
        Grow,
        Verify,
        Rot,
        BadSector,
        Unwritable,
        BadWrite,
        BadSums,
        FullDisks,
        GoBack,
        RotKept,
        LoseMap,
    ]
};

type Remedy = Box<dyn FnOnce(&mut World)>;

pub(crate) struct Chaos {
    pub world: World,
    context: Rc<Context>,
    /// Each seed has only some kinds, so that no kind always hides another's effects.
    faults: Vec<Fault>,
    remedies: Vec<(Instant, Remedy)>,
    /// Of a flush or FUA.
    sync_probability: f64,
    /// That a request is about snapshots. Reservations come with them, since both change the table.
    snapshot_probability: f64,
    hot_sectors: usize,
    longest_pause_micros: u64,
    /// A replica, and its files and rank at some moment.
    backup: Option<(usize, Files, Rank)>,
}

fn random_log(context: &Context) -> LogKind {
    if context.chance(0.1) {
        return LogKind::Mark;
    }
    LogKind::Records(LogLimits {
        write_bytes: context.pick(&[0, 1, 2, 4, 4]) * SECTOR,
        record_bytes: context.pick(&[4, 16, 16]) * SECTOR,
        half_bytes: context.pick(&[3, 8, 16]) * 4096,
    })
}

fn random_snapshot_action(
    context: &Context,
    sectors: Range<usize>,
    total: usize,
) -> SnapshotAction {
    let number = context.below(60);
    match context.below(27) {
        24.. => SnapshotAction::Revoke(1),
        0..6 => SnapshotAction::Take,
        6..10 => SnapshotAction::Delete(number),
        10 => SnapshotAction::RollBack(number),
        11 => SnapshotAction::Map(number, 0..total),
        12..15 => SnapshotAction::Compare([number, context.below(60)], 0..total),
        15..19 => SnapshotAction::Read(number, 0..total),
        _ => SnapshotAction::Read(number, sectors),
    }
}

fn random_setup(context: &Context, spares: usize, grows: bool) -> Setup {
    let (chunk_shift, sectors) = (context.pick(&[9, 10, 10, 11]), 3 + context.below(38));
    let geometry = Geometry {
        size_bytes: (sectors * SECTOR) as u64,
        block_shift: context.pick(&[9, 10, 10]).min(chunk_shift),
        chunk_shift,
        fanout_shift: context.pick(&[1, 1, 2]),
    };
    let region_bytes = geometry.chunk_bytes() * geometry.fanout();
    Setup {
        members: context.pick(&[1, 2, 3, 3, 3, 3, 4, 5, 5]),
        spares,
        geometry,
        growth_sectors: if grows { context.below(sectors - 1) } else { 0 },
        limits: DirtyLimits {
            max_bytes: region_bytes * context.pick(&[1, 3, 100, 100]),
            quiet: context.span(200..3_276_800),
        },
        log: random_log(context),
        durability: if context.chance(0.5) { Durability::Always } else { Durability::Flush },
        no_quorum_timeout: context.chance(0.2).then(|| context.span(1000..1_024_000)),
        recovery_grace: context.span(1000..2_048_000),
        repair_rate: geometry.chunk_bytes() * context.pick(&[200, 5000, 1_000_000]),
        window_writes: context.pick(&[2, 8, 32, 32]),
        capacity: context.pick(&[1, 4, 64, 64]),
    }
}

impl Chaos {
    pub(crate) fn new(context: Rc<Context>) -> Self {
        let share = context.pick(&[0.2, 0.4, 0.8]);
        let mut faults: Vec<_> = FAULTS.into_iter().filter(|_| context.chance(share)).collect();
        faults.push(context.pick(&FAULTS));
        // Harm that a crash excuses would hide other mistakes, so half of the seeds have none.
        if context.chance(0.5) {
            let harms = [
                Fault::Rot,
                Fault::BadSector,
                Fault::Unwritable,
                Fault::BadWrite,
                Fault::BadSums,
                Fault::GoBack,
                Fault::RotKept,
                Fault::LoseMap,
            ];
            faults
                .iter_mut()
                .filter(|fault| harms.contains(fault))
                .for_each(|fault| *fault = Fault::Cut);
        }
        // Only the relay that has the floors is a witness, and only for members that it has seen.
        if faults.contains(&Fault::GoBack) {
            use Fault::{ChangeMembers, SecondRelay, SplitBrain, Wipe};
            faults.retain(|fault| ![ChangeMembers, SecondRelay, SplitBrain, Wipe].contains(fault));
        }
        // Either leaves a member that does not count, and there may be no second to spare.
        if faults.contains(&Fault::LoseMap) {
            faults
                .iter_mut()
                .filter(|fault| [Fault::GoBack, Fault::Wipe, Fault::ChangeMembers].contains(fault))
                .for_each(|fault| *fault = Fault::PowerLoss);
        }
        let spares = if faults.contains(&Fault::ChangeMembers) { 1 + context.below(2) } else { 0 };
        let setup = random_setup(&context, spares, faults.contains(&Fault::Grow));
        context.trace(format_args!("{setup:#?} {faults:?}"));
        let mut world = World::new(context.clone(), setup);
        if faults.contains(&Fault::Wipe) {
            world.judge.members_min = 3;
        }
        // A relay whose directory was copied.
        if context.chance(0.2) {
            world.relay_records[1] = world.relay_records[0];
        }
        if faults.contains(&Fault::FullDisks) {
            world.replicas.iter().for_each(|host| host.hardware().condition.allowance = 8 * 4096);
        }
        world.start_relay(0, false);
        Self {
            hot_sectors: context.pick(&[2, 6, 64]).min(world.sectors()),
            world,
            faults,
            remedies: Vec::new(),
            backup: None,
            sync_probability: context.pick(&[0.0, 0.03, 0.15]),
            snapshot_probability: context.pick(&[0.0, 0.0, 0.1, 0.3]),
            longest_pause_micros: context.pick(&[6_400, 102_400, 3_276_800]),
            context,
        }
    }

    pub(crate) fn run(&mut self) {
        for _ in 0..10 + self.context.below(50) {
            self.add_load();
            self.pass(self.context.span(100..self.longest_pause_micros));
            // Most faults should meet a volume that is at work.
            if self.context.chance(0.4) {
                let serves = |world: &World| {
                    world.relays.iter().flatten().any(|host| host.is_in(VolumeState::Serving))
                };
                for _ in 0..20 {
                    if !serves(&self.world) {
                        self.pass(self.context.span(1000..self.longest_pause_micros));
                    }
                }
                self.add_load();
                self.pass(self.context.span(100..6400));
            }
            self.inject(self.context.pick(&self.faults));
            self.world.check_stamps();
        }
    }

    fn pass(&mut self, time: Duration) {
        let end = self.context.now() + time;
        while let Some(index) = (0..self.remedies.len())
            .filter(|&index| self.remedies[index].0 <= end)
            .min_by_key(|&index| self.remedies[index].0)
        {
            let (due, remedy) = self.remedies.remove(index);
            self.world.run_for(due.since(self.context.now()));
            remedy(&mut self.world);
        }
        self.world.run_for(end.since(self.context.now()));
    }

    fn add_load(&mut self) {
        (0..RELAYS).for_each(|relay| self.add_load_on(relay));
    }

    fn add_load_on(&mut self, relay: usize) {
        let (context, total) = (self.context.clone(), self.world.sectors_of(relay));
        if self.world.relays[relay].as_ref().is_some_and(|host| host.requests_open() <= 60) {
            for _ in 0..context.below(16) {
                let first =
                    context.below(if context.chance(0.7) { self.hot_sectors } else { total });
                let sectors = first..total.min(first + context.pick(&[1, 1, 1, 2, 4, 9]));
                let fua = context.chance(self.sync_probability);
                let action = match context.below(20) {
                    _ if context.chance(self.sync_probability) => Action::Flush,
                    _ if context.chance(self.snapshot_probability) => {
                        Action::Snapshot(random_snapshot_action(&context, sectors, total))
                    }
                    _ if context.chance(self.snapshot_probability / 2.0) => {
                        Action::Host(context.pick(&[
                            HostAction::NextStep,
                            HostAction::NextStep,
                            HostAction::RivalWrite(first),
                            HostAction::Report,
                        ]))
                    }
                    18.. => Action::Host(HostAction::Swap(first)),
                    0 => Action::Zero { sectors, fua },
                    1 => Action::Read(0..total),
                    2 => Action::Map(sectors),
                    3..10 => Action::Read(sectors),
                    _ => Action::Write { sectors, fua },
                };
                self.world.plan(relay, context.span(2..2048), action);
            }
        }
    }

    fn later(&mut self, remedy: impl FnOnce(&mut World) + 'static) {
        let longest =
            if self.context.chance(0.1) { 13_107_200 } else { self.longest_pause_micros * 2 };
        self.remedies
            .push((self.context.now() + self.context.span(100..longest), Box::new(remedy)));
    }

    fn restart_later(&mut self, replica: usize) {
        self.later(move |world| {
            world.context.trace(format_args!("replica {replica} starts, unless it runs"));
            world.replicas[replica].start();
        });
    }

    fn lose_power(&mut self, replica: usize) {
        let host = &mut self.world.replicas[replica];
        if self.context.chance(0.2) {
            host.hardware().rot_metadata();
        }
        host.lose_power(self.context.pick(&[0.0, 0.0, 0.5, 0.9]));
        self.restart_later(replica);
    }

    fn kill_relay(&mut self, relay: usize) {
        if self.world.relays[relay].take().is_some() {
            let takeover = self.context.chance(0.2);
            self.later(move |world| world.start_relay(relay, takeover));
        }
    }

    fn block(&mut self, relay: usize, replica: usize, directions: &[usize]) {
        for &direction in directions {
            let route = self.world.routes[relay][replica][direction].clone();
            route.is_blocked.set(true);
            self.later(move |_| route.is_blocked.set(false));
        }
    }

    fn inject(&mut self, fault: Fault) {
        let context = self.context.clone();
        let replica = context.below(self.world.replicas.len());
        let running: Vec<_> =
            (0..RELAYS).filter(|&relay| self.world.relays[relay].is_some()).collect();
        let relay = if running.is_empty() { 0 } else { context.pick(&running) };
        let route = self.world.routes[relay][replica][context.below(2)].clone();
        context.trace(format_args!("FAULT {fault:?}, with relay {relay} or replica {replica}"));
        match fault {
            Fault::Block => self.block(relay, replica, context.pick(&[&[0][..], &[1], &[0, 1]])),
            Fault::Isolate => (0..self.world.replicas.len())
                .filter(|&other| other != replica)
                .for_each(|other| self.block(relay, other, &[0])),
            Fault::SlowRoute => {
                route.is_slow.set(true);
                self.later(move |_| route.is_slow.set(false));
            }
            Fault::Corrupt => route.corrupts_next.set(true),
            Fault::Kill => {
                self.world.replicas[replica].kill();
                self.restart_later(replica);
            }
            Fault::Stop => {
                self.world.replicas[replica].stop();
                (0..3).for_each(|_| self.restart_later(replica));
            }
            Fault::Freeze => {
                self.world.replicas[replica].is_frozen.set(true);
                self.later(move |world| world.replicas[replica].is_frozen.set(false));
            }
            Fault::PowerLoss => self.lose_power(replica),
            Fault::PowerLossEverywhere => {
                (0..self.world.replicas.len()).for_each(|replica| self.lose_power(replica));
                (0..RELAYS)
                    .filter(|_| context.chance(0.5))
                    .for_each(|relay| self.kill_relay(relay));
            }
            Fault::SickDisk | Fault::FailingDisk => self.sicken(replica, fault),
            Fault::Rot
            | Fault::BadSector
            | Fault::Unwritable
            | Fault::BadWrite
            | Fault::BadSums => self.harm(replica, fault),
            Fault::FullDisks => {
                for replica in (0..self.world.replicas.len()).filter(|_| context.chance(0.8)) {
                    self.world.replicas[replica].hardware().health = Health::Tight;
                    self.later(move |world| {
                        world.replicas[replica].hardware().health = Health::Sound
                    });
                }
            }
            Fault::RotKept => self.world.replicas[replica].hardware().rot_kept_block(),
            Fault::LoseMap => self.lose_map(replica),
            Fault::GoBack => self.go_back(replica),
            Fault::SecondRelay => {
                if context.chance(0.1) {
                    self.world.setup.durability =
                        context.pick(&[Durability::Flush, Durability::Always]);
                }
                let is_serving = |relay| running.contains(&relay) && self.world.is_serving(relay);
                self.world.start_relay(usize::from(is_serving(0)), context.chance(0.8));
            }
            Fault::Wipe if self.world.setup.members >= 3 => {
                // One only, so that it is a minority of every list.
                self.faults
                    .iter_mut()
                    .filter(|fault| **fault == Fault::Wipe)
                    .for_each(|fault| *fault = Fault::Kill);
                self.world.judge.harm_of_the_wiped |= self.world.replicas[replica].harm().any();
                self.world.judge.has_wiped_kept_harm |=
                    self.world.replicas[replica].harm().has_lost_kept_blocks;
                self.world.replicas[replica] = self.world.new_non_member();
            }
            _ if running.is_empty() => {}
            Fault::Cut | Fault::Wipe => {
                self.world.relay(relay).links[replica].iter().for_each(|end| end.cut())
            }
            Fault::SplitBrain => self.split_brain(relay, replica),
            Fault::KillRelay => self.kill_relay(relay),
            Fault::FreezeRelay => {
                self.world.relay_mut(relay).is_frozen = true;
                self.later(move |world| {
                    world.relays[relay].iter_mut().for_each(|host| host.is_frozen = false)
                });
            }
            Fault::Grow => {
                let room = self.world.setup.geometry.size_bytes as usize / SECTOR;
                let sectors = room.min(self.world.sectors_of(relay) + 1 + context.below(12));
                self.world.relay_mut(relay).relay.grow((sectors * SECTOR) as u64);
            }
            Fault::Verify => {
                let (mends, bytes_per_second) = (context.chance(0.5), self.world.setup.repair_rate);
                let offset = (context.pick(&[0, 0, 1]) * context.below(50) * SECTOR) as u64;
                self.world.relay_mut(relay).relay.verify(Pass { mends, bytes_per_second, offset });
            }
            Fault::ChangeMembers => self.change_members(relay, replica),
        }
    }

    fn harm(&mut self, replica: usize, fault: Fault) {
        let (context, total) = (self.context.clone(), self.world.sectors());
        let sector = context.below(if context.chance(0.5) { self.hot_sectors } else { total });
        let mishap = context.pick(&[Mishap::Lost, Mishap::Misdirected(1 + context.below(5))]);
        context.trace(format_args!("its sector is {sector}, or its write is {mishap:?}"));
        let mut hardware = self.world.replicas[replica].hardware();
        match fault {
            Fault::Rot => hardware.rot(sector, context.pick(&[0, ROT, ROT + context.now().0])),
            Fault::BadSector => hardware.make_unreadable(sector),
            Fault::Unwritable => hardware.unwritable = 1 << sector.min(127),
            Fault::BadWrite => hardware.mishaps[usize::from(context.chance(0.3))] = Some(mishap),
            _ => hardware
                .rot_sums(sector * SECTOR / self.world.setup.geometry.region_bytes() as usize),
        }
    }

    /// Takes a snapshot of a replica, or returns to it once the relay has noted a later rank.
    fn go_back(&mut self, replica: usize) {
        let Some((replica, _, rank)) = self.backup else {
            let host = &self.world.replicas[replica];
            // With a superblock on its way, the files could be ahead of the record.
            let is_settled = host.store().is_some_and(|store| store.is_quiet())
                && host.hardware().health == Health::Sound;
            // Its log may give it all that it has applied.
            let rank = host.store().map(Storage::standing).filter(|_| is_settled).map(|it| it.rank);
            self.backup = rank.map(|rank| (replica, host.hardware().files.clone(), rank));
            return;
        };
        let id = self.world.replicas[replica].record.replica;
        let is_witnessed =
            self.world.floors[0].iter().any(|floor| floor.replica == id && floor.durable > rank);
        let is_minority = self.world.setup.members >= 3 && !self.world.judge.has_gone_back;
        if let Some((_, files, _)) = self.backup.take_if(|_| is_witnessed && is_minority) {
            self.world.judge.has_gone_back = true;
            self.world.replicas[replica].restore(files);
            self.restart_later(replica);
        }
    }

    /// Once, since only a minority can be spared.
    fn lose_map(&mut self, replica: usize) {
        self.lose_power(replica);
        let mut hardware = self.world.replicas[replica].hardware();
        if self.world.setup.members >= 3
            && !self.world.judge.has_lost_a_map
            && hardware.map_records() > 2
        {
            hardware.rot_kept(KeptFile::Map, 0);
            self.world.judge.has_lost_a_map = true;
            self.context.reach("a map of kept blocks was damaged");
        }
    }

    /// The old relay keeps one replica, and a new one takes over the rest.
    fn split_brain(&mut self, old: usize, kept: usize) {
        let sides = (0..self.world.replicas.len())
            .map(|replica| (if replica == kept { 1 - old } else { old }, replica));
        let routes: Vec<_> =
            sides.map(|(relay, replica)| self.world.routes[relay][replica][0].clone()).collect();
        routes.iter().for_each(|route| route.is_blocked.set(true));
        self.world.start_relay(1 - old, true);
        for _ in 0..4 {
            self.pass(self.context.span(5000..80_000));
            // A read that came after a write of its own could never be answered anyway.
            if self.world.relays[old].is_some() {
                self.world.plan(old, Duration::ZERO, Action::Read(0..self.hot_sectors));
            }
            self.add_load_on(1 - old);
        }
        self.later(move |_| routes.iter().for_each(|route| route.is_blocked.set(false)));
    }

    fn sicken(&mut self, replica: usize, fault: Fault) {
        let kind =
            self.context.pick(&[Kind::Read, Kind::Write, Kind::Sync, Kind::Metadata, Kind::Log]);
        let health = match fault {
            Fault::SickDisk => self.context.pick(&[
                Health::Slow(30),
                Health::Full,
                Health::Hung,
                Health::HungIn(kind),
            ]),
            _ => self.context.pick(&[
                Health::Failing(0.05),
                Health::Failing(0.3),
                Health::Failing(1.0),
                Health::FailingSyncs,
                Health::FailingReads,
            ]),
        };
        self.context.trace(format_args!("replica {replica}'s disk is {health:?}"));
        self.world.replicas[replica].hardware().health = health;
        let is_syncing = |world: &World| world.replicas[replica].hardware().is_running(Kind::Sync);
        if health == Health::FailingSyncs
            && self.world.run_until(Duration::from_millis(2), is_syncing)
        {
            self.world.replicas[replica].kill();
        }
        self.later(move |world| {
            world.replicas[replica].hardware().health = Health::Sound;
            world.replicas[replica].start();
        });
    }

    fn change_members(&mut self, relay: usize, replica: usize) {
        let id = self.world.replicas[replica].record.replica;
        let members = self.world.relay(relay).relay.members();
        let change = if members.contains(&id) {
            MemberChange::Remove(self.context.pick(members))
        } else {
            self.world.relay_mut(relay).relay.nominate(replica);
            self.pass(self.context.span(10_000..640_000));
            MemberChange::Add(replica)
        };
        if self.world.relays[relay].is_some() {
            self.world.plan(relay, Duration::ZERO, Action::ChangeMembers(change));
        }
    }
}
