//! Scripted cases, each with the faults that one rule exists for. The oracle judges them too.

mod bad_blocks;
mod catch_up;
mod crashes;
mod growth;
mod identity;
mod log;
mod recovery;
mod repair;
mod reservations;
mod rollback;
mod snapshots;
mod space;
mod stragglers;
mod verification;

use std::io::ErrorKind;
use std::time::Duration;

use tercet_protocol::{
    Durability, Geometry, RelayStatus, ReplicaProgress, ReplicaState, RequestError, Storage,
};
use tercet_store::{DirtyLimits, LogKind, LogLimits};

use crate::context::{Context, SECTOR, Value};
use crate::damage::ROT;
use crate::hardware::{Health, Kind};
use crate::relay_host::Action;
use crate::world::{Setup, World};

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;

const MOMENT: Duration = Duration::from_millis(20);
/// Longer than any timeout, the grace included.
const AGES: Duration = Duration::from_secs(30);

/// 32 chunks of two sectors, in 8 regions.
fn setup(members: usize) -> Setup {
    Setup {
        members,
        spares: 0,
        geometry: Geometry {
            size_bytes: 64 * SECTOR as u64,
            block_shift: 9,
            chunk_shift: 10,
            fanout_shift: 2,
        },
        growth_sectors: 0,
        limits: DirtyLimits { max_bytes: u64::MAX, quiet: Duration::from_secs(10) },
        // Every write skips it, so that each flush is a checkpoint.
        log: LogKind::Records(LogLimits { write_bytes: 0, record_bytes: 0, half_bytes: 4096 }),
        durability: Durability::Flush,
        no_quorum_timeout: None,
        recovery_grace: Duration::from_secs(10),
        repair_rate: 1 << 30,
        window_writes: 64,
        capacity: 64,
    }
}

/// Plays the script with several timings, each from a healthy volume and to the usual ending.
fn play(setup: &Setup, script: impl Fn(&mut World)) {
    for seed in 0..10 {
        let mut world = World::new(Context::new(seed, false), setup.clone());
        world.start_relay(0, false);
        (0..setup.members).for_each(|link| world.await_replica(link, ReplicaState::Current));
        script(&mut world);
        world.finish();
    }
}

/// The same, from a volume that is written and flushed, and with no read excused. The script gets
/// the sectors' values.
fn play_filled(setup: &Setup, script: impl Fn(&mut World, &[Value])) {
    play(setup, |world| {
        let values = world.fill();
        world.flush();
        world.run_for(MOMENT);
        world.judge.is_strict = true;
        script(world, &values);
        world.judge.is_strict = false;
    });
}

/// 16 chunks of two blocks of two sectors.
fn setup_with_large_blocks(members: usize) -> Setup {
    let setup = setup(members);
    Setup { geometry: Geometry { block_shift: 10, chunk_shift: 11, ..setup.geometry }, ..setup }
}

/// Unless they take one, these act on relay 0.
impl World {
    fn send(&mut self, action: Action) -> u64 {
        self.plan(0, Duration::ZERO, action)
    }

    fn send_write(&mut self, sector: usize) -> Value {
        self.send(Action::Write { sectors: sector..sector + 1, fua: false })
    }

    #[track_caller]
    fn write(&mut self, sector: usize) -> Value {
        let value = self.send_write(sector);
        self.answer_to(value).unwrap();
        value
    }

    /// Writes every sector, and lets all replicas apply that.
    fn fill(&mut self) -> Vec<Value> {
        let values = (0..self.sectors()).map(|sector| self.write(sector)).collect();
        self.run_for(MOMENT);
        values
    }

    #[track_caller]
    fn read(&mut self, relay: usize, sector: usize) -> Value {
        self.await_serving(relay);
        self.call(relay, Action::Read(sector..sector + 1)).unwrap()[0]
    }

    #[track_caller]
    fn assert_lost(&mut self, sector: usize) {
        self.await_serving(0);
        assert_eq!(self.call(0, Action::Read(sector..sector + 1)), Err(RequestError::BadBlock));
    }

    fn rot(&self, replica: usize, sector: usize) {
        self.replicas[replica].hardware().rot(sector, ROT);
    }

    #[track_caller]
    fn await_copy(&mut self, replica: usize, sector: usize, value: Value) {
        self.expect("a good copy", |world| world.replicas[replica].image()[sector] == value);
    }

    fn status(&self) -> RelayStatus {
        self.relay(0).relay.status()
    }

    #[track_caller]
    fn flush(&mut self) {
        self.call(0, Action::Flush).unwrap();
    }

    fn is_answered(&self, tag: u64) -> bool {
        self.judge.outcomes.contains_key(&tag)
    }

    #[track_caller]
    fn await_serving(&mut self, relay: usize) {
        self.expect("service", |world| world.is_serving(relay));
    }

    #[track_caller]
    fn await_replica(&mut self, link: usize, state: ReplicaState) {
        self.expect(&format!("{link} to be {state:?}"), |world| world.state_of(0, link) == state);
    }

    #[track_caller]
    fn assert_never_serves(&mut self) {
        assert!(!self.run_until(AGES, |world| world.is_serving(0)));
    }

    /// Nothing passes and nobody is told, until `rejoin`. What was sent meanwhile is lost.
    fn cut_off(&mut self, replica: usize) {
        self.run_for(MOMENT);
        self.set_blocked(0, replica, true);
        self.relay(0).links[replica].iter().for_each(|end| end.cut());
    }

    fn rejoin(&mut self, replica: usize) {
        self.set_blocked(0, replica, false);
    }

    fn set_blocked(&self, relay: usize, replica: usize, is_blocked: bool) {
        self.routes[relay][replica].iter().for_each(|route| route.is_blocked.set(is_blocked));
    }

    fn set_health(&self, replica: usize, health: Health) {
        self.replicas[replica].hardware().health = health;
    }

    fn fail_next(&self, replica: usize, kind: Kind, error: ErrorKind) {
        self.replicas[replica].hardware().next_error = Some((kind, error));
    }

    /// It comes back with nothing that was not synced.
    fn power_cycle(&mut self, replica: usize) {
        self.replicas[replica].lose_power(0.0);
        self.set_health(replica, Health::Sound);
        self.replicas[replica].start();
    }

    fn kill_and_restart(&mut self, replica: usize) {
        self.replicas[replica].kill();
        self.replicas[replica].start();
    }

    fn stop(&mut self, replica: usize) {
        self.replicas[replica].stop();
        self.expect("the stop", |world| world.replicas[replica].store().is_none());
    }

    fn standing(&self, replica: usize) -> ReplicaProgress {
        self.replicas[replica].store().unwrap().standing()
    }

    /// So that a script can act in the middle of one.
    fn slow_down_repairs(&mut self) {
        let chunks_per_second = 50 * self.setup.geometry.chunk_bytes();
        self.relay_mut(0).relay.set_repair_rate(chunks_per_second);
    }

    #[track_caller]
    fn await_copies(&mut self, link: usize, chunks: u64) {
        let copied =
            |world: &Self| world.relay(0).relay.status().replicas[link].repair_bytes_copied;
        let wanted = copied(self) + chunks * self.setup.geometry.chunk_bytes();
        self.expect("copies", |world| copied(world) >= wanted);
    }
}
