//! The redo log: what a record vouches for, and what a replay must and must not bring back.

use std::io::ErrorKind;
use std::time::Duration;

use tercet_protocol::{Durability, MemberChange, ReplicaState, Storage};
use tercet_store::{DirtyLimits, LogKind, LogLimits};

use super::{A, B, C, MOMENT, play, setup, setup_with_large_blocks};
use crate::context::{SECTOR, Value};
use crate::hardware::{Health, Kind};
use crate::relay_host::Action;
use crate::world::{Setup, World};

/// A write of two sectors skips the log.
const LIMITS: LogLimits =
    LogLimits { write_bytes: SECTOR, record_bytes: 8 * SECTOR, half_bytes: 16 * 4096 };

fn logging(members: usize) -> Setup {
    Setup { log: LogKind::Records(LIMITS), durability: Durability::Always, ..setup(members) }
}

fn flushing(members: usize) -> Setup {
    Setup { durability: Durability::Flush, ..logging(members) }
}

impl World {
    /// Raises the flags and waits for the next checkpoint, so that none comes for a while.
    fn warm_up(&mut self) -> Vec<Value> {
        let values = self.fill();
        self.flush();
        self.run_for(Duration::from_secs(2));
        values
    }

    #[track_caller]
    fn write_past_log(&mut self, first: usize) -> Value {
        let value = self.send(Action::Write { sectors: first..first + 2, fua: false });
        self.answer_to(value).unwrap();
        value
    }

    /// Whether only its log has made its last writes durable.
    fn rests_on_log(&self, replica: usize) -> bool {
        let store = self.replicas[replica].store().unwrap();
        store.progress().durable > Some(store.record().rank.seq)
    }

    /// The relay goes too, so that nobody remembers what was answered.
    fn power_cycle_all(&mut self) {
        self.relays[0] = None;
        (0..self.replicas.len()).for_each(|replica| self.power_cycle(replica));
        self.floors[0].clear();
        self.start_relay(0, false);
    }
}

#[test]
fn a_durable_write_needs_no_sync_and_survives_the_power() {
    for setup in [logging(1), logging(3), flushing(3), Setup { log: LogKind::Mark, ..logging(1) }] {
        play(&setup, |world| {
            world.warm_up();
            (0..setup.members)
                .for_each(|replica| world.set_health(replica, Health::HungIn(Kind::Sync)));
            let values = [3, 4, 3].map(|sector| world.write(sector));
            world.flush();
            world.power_cycle_all();
            assert_eq!([3, 4].map(|sector| world.read(0, sector)), [values[2], values[1]]);
        });
    }
}

#[test]
fn a_replay_does_not_undo_a_write_that_skipped_the_log() {
    play(&logging(1), |world| {
        world.warm_up();
        world.write(4);
        let newer = world.write_past_log(4);
        world.write(5);
        world.call(0, Action::Zero { sectors: 5..6, fua: false }).unwrap();
        let last = world.write(9);
        assert!(world.rests_on_log(A));
        world.power_cycle_all();
        assert_eq!([4, 5, 9].map(|sector| world.read(0, sector)), [newer, 0, last]);
    });
}

#[test]
fn a_record_vouches_for_nothing_while_an_earlier_write_is_not_durable() {
    play(&flushing(1), |world| {
        world.warm_up();
        let skipped = world.write_past_log(4);
        let logged = world.write(9);
        world.flush();
        world.power_cycle_all();
        assert_eq!([4, 9].map(|sector| world.read(0, sector)), [skipped, logged]);
    });
}

#[test]
fn a_vote_waits_for_the_write_in_place_so_that_reads_need_no_log() {
    play(&logging(1), |world| {
        world.warm_up();
        world.set_health(A, Health::HungIn(Kind::Write));
        let value = world.send_write(4);
        world.run_for(MOMENT);
        assert!(!world.is_answered(value));
        world.set_health(A, Health::Sound);
        world.answer_to(value).unwrap();
        assert_eq!(world.replicas[A].image()[4], value);
    });
}

#[test]
fn a_kill_takes_back_no_write_beyond_the_end_of_the_log() {
    play(&flushing(1), |world| {
        world.warm_up();
        world.write(4);
        world.flush();
        let unflushed = world.write(4);
        assert!(world.rests_on_log(A));
        world.relays[0] = None;
        world.kill_and_restart(A);
        world.power_cycle_all();
        assert_eq!(world.read(0, 4), unflushed);
    });
}

#[test]
fn a_replay_that_is_cut_short_is_repeated() {
    play(&logging(1), |world| {
        world.warm_up();
        let values = [4, 5, 4, 6].map(|sector| world.write(sector));
        world.relays[0] = None;
        for (writes, survival) in [(1, 1.0), (3, 0.5), (2, 0.0)] {
            world.replicas[A].lose_power(survival);
            world.replicas[A].hardware().replays_left = Some(writes);
            world.replicas[A].start();
            assert!(world.replicas[A].store().is_none());
        }
        world.replicas[A].hardware().replays_left = None;
        world.power_cycle(A);
        world.power_cycle_all();
        assert_eq!([5, 4, 6].map(|sector| world.read(0, sector)), values[1..]);
    });
}

#[test]
fn a_failed_sync_is_made_good_from_the_log() {
    play(&logging(1), |world| {
        world.warm_up();
        let value = world.write(4);
        world.relays[0] = None;
        world.floors[0].clear();
        world.set_health(A, Health::FailingSyncs);
        world.expect("the checkpoint to fail", |world| !world.standing(A).intact);
        world.set_health(A, Health::Sound);
        world.start_relay(0, false);
        assert_eq!(world.read(0, 4), value);
    });
}

#[test]
fn a_log_that_cannot_be_written_costs_no_write_and_no_epoch() {
    play(&logging(1), |world| {
        world.warm_up();
        world.fail_next(A, Kind::Log, ErrorKind::Other);
        let values = [4, 5].map(|sector| world.write(sector));
        assert_eq!(world.status().epoch.0, 1);
        world.power_cycle_all();
        assert_eq!([4, 5].map(|sector| world.read(0, sector)), values);
    });
}

#[test]
fn records_are_kept_until_their_checkpoint_however_long_that_takes() {
    play(&logging(1), |world| {
        world.warm_up();
        world.set_health(A, Health::HungIn(Kind::Sync));
        // A record takes two of a half's sixteen pages.
        let values: Vec<_> = (0..16).map(|sector| world.write(sector)).collect();
        let last = world.send_write(16);
        world.run_for(MOMENT);
        assert!(!world.is_answered(last));
        world.power_cycle_all();
        assert_eq!((0..16).map(|sector| world.read(0, sector)).collect::<Vec<_>>(), values);
    });
}

#[test]
fn a_member_whose_log_has_lost_a_vote_does_not_count() {
    play(&logging(3), |world| {
        world.warm_up();
        world.cut_off(B);
        let values = [4, 5].map(|sector| world.write(sector));
        world.replicas[A].hardware().rot_record(values[0]);
        world.judge.has_gone_back = true;
        world.rejoin(B);
        world.set_blocked(0, C, true);
        world.power_cycle_all();
        // Nor after a restart, when the log has been closed.
        world.kill_and_restart(A);
        world.assert_never_serves();
        world.rejoin(C);
        assert_eq!([4, 5].map(|sector| world.read(0, sector)), values);
    });
}

#[test]
fn an_absent_member_gets_its_grace_since_a_last_record_may_have_rotted() {
    play(&logging(3), |world| {
        world.warm_up();
        world.cut_off(B);
        let value = world.write(4);
        world.replicas[A].hardware().rot_record(value);
        world.rejoin(B);
        world.set_blocked(0, C, true);
        world.power_cycle_all();
        world.run_for(world.setup.recovery_grace / 2);
        // Its closed log must still tell that write from rot.
        world.power_cycle(C);
        world.rejoin(C);
        assert_eq!(world.read(0, 4), value);
    });
}

#[test]
fn one_dead_member_and_one_power_cut_need_no_operator() {
    play(&logging(3), |world| {
        world.warm_up();
        world.cut_off(C);
        let value = world.write(4);
        world.relays[0] = None;
        world.power_cycle(A);
        world.start_relay(0, false);
        assert_eq!(world.read(0, 4), value);
    });
}

#[test]
fn a_write_that_reached_one_log_leaves_no_trace_once_an_epoch_began_without_it() {
    play(&logging(3), |world| {
        let values = world.warm_up();
        [B, C].into_iter().for_each(|replica| world.set_blocked(0, replica, true));
        world.send_write(4);
        world.expect("its record", |world| world.rests_on_log(A));
        world.replicas[A].lose_power(0.0);
        world.relays[0] = None;
        [B, C].into_iter().for_each(|replica| world.kill_and_restart(replica));
        [B, C].into_iter().for_each(|replica| world.rejoin(replica));
        world.start_relay(0, false);
        world.await_serving(0);
        world.replicas[A].start();
        world.await_replica(A, ReplicaState::Current);
        world.power_cycle(A);
        assert_eq!(world.replicas[A].image()[4], values[4]);
    });
}

#[test]
fn a_promise_takes_the_votes_of_the_log_into_the_stored_rank() {
    play(&Setup { growth_sectors: 8, ..logging(1) }, |world| {
        world.warm_up();
        let value = world.write(4);
        assert!(world.relay_mut(0).relay.grow(64 * SECTOR as u64));
        world.expect("the promise", |world| world.replicas[A].record.promise.epoch.0 == 2);
        assert!(!world.rests_on_log(A));
        let size_bytes = world.replicas[A].record.geometry.size_bytes;
        world.power_cycle_all();
        assert_eq!((world.read(0, 4), world.judge.size_bytes), (value, size_bytes));
    });
}

#[test]
fn a_change_of_members_and_the_writes_around_it_survive_together() {
    play(&logging(3), |world| {
        world.warm_up();
        let before = world.write(4);
        let leaver = world.replicas[C].record.replica;
        world.call(0, Action::ChangeMembers(MemberChange::Remove(leaver))).unwrap();
        let after = world.write(5);
        world.power_cycle_all();
        assert_eq!([4, 5].map(|sector| world.read(0, sector)), [before, after]);
        assert_eq!(world.relay(0).relay.members().len(), 2);
    });
}

#[test]
fn no_flag_falls_while_a_replay_could_change_its_region() {
    let limits = DirtyLimits { max_bytes: u64::MAX, quiet: MOMENT };
    play(&Setup { limits, ..flushing(1) }, |world| {
        world.warm_up();
        world.write(4);
        world.flush();
        let unflushed = world.write(4);
        world.run_for(4 * MOMENT);
        world.power_cycle_all();
        assert_eq!(world.read(0, 4), unflushed);
    });
}

#[test]
fn markers_around_a_write_are_as_durable_as_the_write() {
    let setup = Setup { geometry: setup_with_large_blocks(1).geometry, ..logging(1) };
    play(&setup, |world| {
        world.warm_up();
        world.rot(A, 9);
        let written = world.write(8);
        world.power_cycle_all();
        assert_eq!(world.read(0, 8), written);
        world.assert_lost(9);
    });
}
