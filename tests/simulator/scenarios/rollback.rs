//! Replicas that go back in time, with all their files.

use std::time::Duration;

use tercet_protocol::{Cause, Epoch, LINEAGE_MAX, ReplicaState};

use super::{A, B, C, play_filled, setup};
use crate::context::Value;
use crate::world::World;

impl World {
    /// A and B take a write while C is away. Then the relay dies, B is cut off, and A returns to a
    /// clean stop before that write.
    pub(super) fn forget_a_write(&mut self, is_flushed: bool) -> Value {
        self.stop(A);
        let files = self.replicas[A].hardware().files.clone();
        self.replicas[A].start();
        self.run_for(Duration::from_secs(3));
        self.await_replica(A, ReplicaState::Current);
        self.cut_off(C);
        let value = self.write(0);
        if is_flushed {
            self.flush();
        }
        self.run_for(Duration::from_secs(1));
        self.save_floors(0);
        self.relay_records[0].1 = self.status().last_served;
        self.relays[0] = None;
        self.judge.has_gone_back = true;
        self.replicas[A].restore(files);
        self.replicas[A].start();
        self.set_blocked(0, B, true);
        self.rejoin(C);
        value
    }

    fn pass_epochs(&mut self, count: usize) {
        for _ in 0..count {
            self.start_relay(0, true);
            self.await_serving(0);
            self.run_for(Duration::from_secs(2));
        }
    }

    /// B returns to a volume that has gone on without its write, and keeps that.
    fn assert_fork_is_left_alone(&mut self, value: Value) {
        self.await_serving(0);
        // Many recoveries later, the evidence is still there.
        self.pass_epochs(2 * LINEAGE_MAX);
        self.rejoin(B);
        self.expect("the fork", |world| {
            matches!(world.status().replicas[B].dismissal, Some(Cause::Fork(_)))
        });
        self.run_for(Duration::from_secs(5));
        assert!(self.is_serving(0));
        assert_eq!(self.replicas[B].image()[0], value);
        // The operator replaces it, and the clients write again what was lost.
        self.replicas[B] = self.new_non_member();
        self.write(0);
        self.flush();
    }
}

#[test]
fn a_member_below_its_floor_makes_no_majority() {
    for is_flushed in [true, false] {
        play_filled(&setup(3), |world, _| {
            let value = world.forget_a_write(is_flushed);
            world.start_relay(0, false);
            world.assert_never_serves();
            assert!(world.status().reason.unwrap().contains("went back in time"));
            world.rejoin(B);
            assert_eq!(world.read(0, 0), value);
            world.await_replica(A, ReplicaState::Current);
            assert!(!world.status().replicas[A].went_back);
        });
    }
}

#[test]
fn a_relay_without_floors_overwrites_no_newer_copy() {
    for earlier_epochs in [0, LINEAGE_MAX] {
        play_filled(&setup(3), |world, _| {
            world.pass_epochs(earlier_epochs);
            let value = world.forget_a_write(true);
            world.floors[0].clear();
            world.start_relay(0, false);
            world.assert_fork_is_left_alone(value);
        });
    }
}

#[test]
fn a_member_that_was_the_last_to_join_is_known_for_a_fork_too() {
    play_filled(&setup(3), |world, _| {
        for _ in 0..2 {
            world.cut_off(B);
            world.pass_epochs(1);
            world.rejoin(B);
            world.await_replica(B, ReplicaState::Current);
            world.run_for(Duration::from_secs(2));
        }
        let value = world.forget_a_write(true);
        world.floors[0].clear();
        world.start_relay(0, false);
        world.assert_fork_is_left_alone(value);
    });
}

#[test]
fn a_history_that_went_on_for_epochs_without_the_others_is_a_fork() {
    play_filled(&setup(3), |world, _| {
        world.stop(A);
        let files = world.replicas[A].hardware().files.clone();
        world.replicas[A].start();
        world.cut_off(C);
        world.pass_epochs(3);
        let value = world.write(0);
        world.flush();
        world.run_for(Duration::from_secs(1));
        world.relays[0] = None;
        world.judge.has_gone_back = true;
        world.floors[0].clear();
        world.relay_records[0].1 = Epoch(1);
        world.replicas[A].restore(files);
        world.replicas[A].start();
        world.set_blocked(0, B, true);
        world.rejoin(C);
        world.start_relay(0, false);
        world.assert_fork_is_left_alone(value);
    });
}

#[test]
fn an_operator_can_go_on_without_the_forgotten_writes() {
    play_filled(&setup(3), |world, _| {
        let value = world.forget_a_write(true);
        world.start_relay(0, false);
        world.assert_never_serves();
        assert!(world.status().at_stake.unwrap().contains("even if it was flushed"));
        world.relay_mut(0).relay.accept_loss();
        world.assert_fork_is_left_alone(value);
    });
}

#[test]
fn two_runs_that_came_to_lead_one_epoch_are_a_fork() {
    play_filled(&setup(3), |world, _| {
        world.stop(A);
        let files = world.replicas[A].hardware().files.clone();
        world.replicas[A].start();
        world.cut_off(C);
        world.start_relay(0, false);
        world.await_serving(0);
        let value = world.write(0);
        // B has not learnt that anything is durable.
        world.relays[0] = None;
        world.judge.has_gone_back = true;
        world.floors[0].clear();
        world.relay_records[0].1 = Epoch(1);
        world.replicas[A].restore(files);
        world.replicas[A].start();
        world.set_blocked(0, B, true);
        world.rejoin(C);
        world.start_relay(0, false);
        world.assert_fork_is_left_alone(value);
    });
}
