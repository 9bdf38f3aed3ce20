//! Which replicas may be believed, and which relay. "On AB": A and B have a write, and C lags.

use std::io::ErrorKind;
use std::time::Duration;

use tercet_protocol::{Epoch, MemberChange, RelayName, ReplicaState, RequestError, VolumeState};

use super::{A, AGES, B, C, MOMENT, play, setup};
use crate::context::Value;
use crate::hardware::{Health, Kind};
use crate::relay_host::Action;
use crate::world::{Setup, World};

/// All three have an earlier write, so that C has applied more than A and B have stored.
fn write_on_ab(world: &mut World) -> Value {
    world.write(0);
    world.cut_off(C);
    let value = world.write(0);
    assert_eq!(world.read(0, 0), value);
    value
}

/// A new run reaches only A and C, and must wait for B.
fn only_b_can_tell(world: &mut World, value: Value) {
    world.set_blocked(0, B, true);
    world.rejoin(C);
    world.start_relay(0, false);
    world.assert_never_serves();
    world.rejoin(B);
    assert_eq!(world.read(0, 0), value);
}

#[test]
fn a_wiped_replica_does_not_count() {
    play(&setup(3), |world| {
        world.cut_off(C);
        let value = world.fill()[0];
        world.flush();
        world.replicas[A] = world.new_non_member();
        world.slow_down_repairs();
        world.relay_mut(0).relay.nominate(A);
        world.await_copies(A, 3);
        only_b_can_tell(world, value);
    });
}

#[test]
fn a_flush_waits_for_the_stored_rank() {
    play(&setup(3), |world| {
        let value = write_on_ab(world);
        [A, B]
            .into_iter()
            .for_each(|replica| world.set_health(replica, Health::HungIn(Kind::Metadata)));
        let flush = world.send(Action::Flush);
        world.run_for(Duration::from_secs(1));
        assert_eq!(world.replicas[A].hardware().files.image.durable[0][0], value);
        assert!(!world.is_answered(flush));

        [A, B].into_iter().for_each(|replica| world.set_health(replica, Health::Sound));
        world.answer_to(flush).unwrap();
        [A, B, C].into_iter().for_each(|replica| world.power_cycle(replica));
        world.rejoin(C);
        world.start_relay(0, false);
        assert_eq!(world.read(0, 0), value);
    });
}

#[test]
fn a_replica_that_lost_power_makes_no_majority() {
    play(&setup(3), |world| {
        let value = write_on_ab(world);
        world.power_cycle(A);
        only_b_can_tell(world, value);
    });
}

#[test]
fn intact_outlives_a_kill() {
    play(&setup(3), |world| {
        let value = write_on_ab(world);
        [A, B].into_iter().for_each(|replica| world.kill_and_restart(replica));
        world.rejoin(C);
        world.start_relay(0, false);
        assert_eq!(world.read(0, 0), value);
    });
}

#[test]
fn a_clean_stop_does_not_undo_a_power_loss() {
    play(&setup(3), |world| {
        let value = write_on_ab(world);
        world.power_cycle(A);
        world.stop(A);
        world.replicas[A].start();
        only_b_can_tell(world, value);
    });
}

#[test]
fn a_failed_sync_counts_as_a_power_loss() {
    play(&setup(3), |world| {
        let value = write_on_ab(world);
        world.set_health(A, Health::FailingSyncs);
        world.send(Action::Flush);
        world.expect("the failure", |world| !world.standing(A).intact);
        world.set_health(A, Health::Sound);
        only_b_can_tell(world, value);
    });
}

#[test]
fn live_writes_do_not_raise_the_rank_of_a_replica_under_repair() {
    play(&setup(3), |world| {
        world.cut_off(A);
        let values = world.fill();
        let before = world.standing(A);
        world.slow_down_repairs();
        world.rejoin(A);
        world.await_copies(A, 2);
        let live = world.write(0);
        world.expect("the live write", |world| world.replicas[A].image()[0] == live);
        world.kill_and_restart(A);
        assert_eq!(world.standing(A), before);
        world.set_blocked(0, B, true);
        world.start_relay(0, false);
        assert_eq!(world.read(0, 63), values[63]);
    });
}

#[test]
fn the_list_of_members_travels_with_the_rank() {
    play(&Setup { spares: 2, ..setup(3) }, |world| {
        let (d, e) = (3, 4);
        let change =
            |world: &mut World, change| world.call(0, Action::ChangeMembers(change)).unwrap();
        let remove = |world: &World, replica: usize| {
            MemberChange::Remove(world.replicas[replica].record.replica)
        };
        world.cut_off(A);
        for spare in [d, e] {
            world.relay_mut(0).relay.nominate(spare);
            world.await_replica(spare, ReplicaState::Current);
            change(world, MemberChange::Add(spare));
        }
        world.cut_off(C);
        change(world, remove(world, C));
        change(world, remove(world, B));
        world.rejoin(A);
        world.expect("A's repair", |world| {
            world.replicas[A].record.members.contains(&world.replicas[e].record.replica)
        });
        world.cut_off(A);
        let value = world.write(0);
        world.flush();

        (0..5).for_each(|replica| world.set_blocked(0, replica, ![A, C].contains(&replica)));
        world.start_relay(0, false);
        world.assert_never_serves();
        world.rejoin(d);
        assert_eq!(world.read(0, 0), value);
    });
}

#[test]
fn a_restarted_relay_cannot_use_its_old_epoch() {
    play(&setup(3), |world| {
        let value = write_on_ab(world);
        let old = world.relay(0).status.epoch;
        world.relay_records[0].1 = Epoch(old.0 - 1);
        world.start_relay(0, false);
        assert_eq!(world.read(0, 0), value);
        assert!(world.relay(0).status.epoch > old);
    });
}

#[test]
fn a_relay_that_was_cut_off_cannot_outbid_its_successor() {
    play(&setup(3), |world| {
        [B, C].into_iter().for_each(|replica| world.cut_off(replica));
        world.set_blocked(1, A, true);
        world.start_relay(1, true);
        world.await_serving(1);
        let successor = world.relay(1).status.epoch;
        while world.relay(0).status.epoch <= successor {
            world.start_relay(0, false);
            world.run_for(Duration::from_secs(2));
        }
        [B, C].into_iter().for_each(|replica| world.rejoin(replica));
        world.expect("the fence", |world| world.relay(0).is_in(VolumeState::Fenced));
        assert!(world.is_serving(1));
        assert_eq!(world.relay(1).status.epoch, successor);
    });
}

#[test]
fn a_hedged_read_waits_for_the_writes_that_its_copy_saw() {
    play(&setup(3), |world| {
        let old = world.write(0);
        world.run_for(MOMENT);
        // It goes to A, the first of equals, and then to B. Only B gets the write.
        world.set_health(A, Health::HungIn(Kind::Read));
        let read = world.send(Action::Read(0..1));
        world.run_for(Duration::from_millis(5));
        assert!(world.replicas[A].hardware().is_running(Kind::Read));
        [A, C].into_iter().for_each(|replica| world.routes[0][replica][0].is_blocked.set(true));
        let new = world.send_write(0);
        world.run_for(Duration::from_millis(200));
        assert_eq!(world.replicas[B].image()[0], new);
        assert!(!world.is_answered(read));

        world.relays[0] = None;
        [A, C].into_iter().for_each(|replica| world.kill_and_restart(replica));
        world.set_health(A, Health::Sound);
        world.set_blocked(1, B, true);
        world.start_relay(1, true);
        assert_eq!(world.read(1, 0), old);
    });
}

#[test]
fn a_loss_is_remembered_through_an_interrupted_recovery() {
    play(&setup(3), |world| {
        world.write(0);
        let flush = world.send(Action::Flush);
        [A, B, C].into_iter().for_each(|replica| world.power_cycle(replica));
        world.expect("a source", |world| world.replicas[A].record.rank.epoch > Epoch(1));
        [A, B, C].into_iter().for_each(|replica| world.kill_and_restart(replica));
        assert_eq!(world.read(0, 0), 0);
        assert_eq!(world.answer_to(flush), Err(RequestError::Lost));
        assert_eq!(world.context.count("a loss was reported"), 1);
    });
}

#[test]
fn a_deposed_relay_serves_no_old_read() {
    play(&setup(3), |world| {
        world.write(0);
        [B, C].into_iter().for_each(|replica| world.cut_off(replica));
        world.set_blocked(1, A, true);
        world.start_relay(1, true);
        world.await_serving(1);
        world.call(1, Action::Write { sectors: 0..1, fua: false }).unwrap();
        let read = world.send(Action::Read(0..1));
        assert!(!world.run_until(AGES, |world| world.is_answered(read)));
        [B, C].into_iter().for_each(|replica| world.rejoin(replica));
        assert_eq!(world.answer_to(read), Err(RequestError::Fenced));
    });
}

#[test]
fn after_a_power_loss_everywhere_a_majority_waits_out_the_grace() {
    play(&setup(3), |world| {
        let flushed = world.write(0);
        world.flush();
        world.write(1);
        [A, B].into_iter().for_each(|replica| world.power_cycle(replica));
        world.replicas[C].lose_power(0.0);
        world.start_relay(0, false);
        assert!(!world.run_until(world.setup.recovery_grace, |world| world.is_serving(0)));
        assert_eq!([world.read(0, 0), world.read(0, 1)], [flushed, 0]);
    });
}

#[test]
fn a_recovery_from_power_loss_can_be_interrupted() {
    for restarts_relay in [false, true] {
        play(&setup(3), |world| {
            let values = world.fill();
            world.flush();
            [A, B].into_iter().for_each(|replica| world.power_cycle(replica));
            world.replicas[C].lose_power(0.0);
            world.start_relay(0, false);
            world.await_replica(B, ReplicaState::Repairing);
            if restarts_relay {
                world.start_relay(0, false);
            } else {
                world.kill_and_restart(A);
            }
            assert_eq!(world.read(0, 63), values[63]);
        });
    }
}

#[test]
fn a_power_loss_takes_no_vote_from_an_epoch_that_the_replica_missed() {
    play(&setup(3), |world| {
        world.replicas[C].lose_power(0.0);
        world.start_relay(0, false);
        world.await_serving(0);
        let value = world.write(0);
        world.replicas[B].kill();
        world.replicas[C].start();
        world.start_relay(0, false);
        assert_eq!(world.read(0, 0), value);
    });
}

#[test]
fn a_source_that_cannot_be_read_is_passed_over_after_the_grace() {
    play(&setup(3), |world| {
        let values = world.fill();
        world.flush();
        world.write(0);
        [A, B, C].into_iter().for_each(|replica| world.power_cycle(replica));
        world.set_health(A, Health::FailingReads);
        world.write(1);
        assert_eq!(world.read(0, 63), values[63]);
    });
}

#[test]
fn a_source_with_a_full_disk_still_hands_on_what_it_has() {
    play(&setup(3), |world| {
        let value = write_on_ab(world);
        world.replicas[B].lose_power(0.0);
        world.set_health(A, Health::Full);
        let write = world.send_write(1);
        world.run_for(MOMENT);
        world.replicas[B].start();
        world.rejoin(C);
        world.answer_to(write).unwrap();
        assert_eq!(world.read(0, 0), value);
    });
}

#[test]
fn a_stop_that_finds_the_disk_full_loses_nothing() {
    play(&setup(3), |world| {
        let value = write_on_ab(world);
        for replica in [A, B] {
            world.fail_next(replica, Kind::Metadata, ErrorKind::StorageFull);
            world.replicas[replica].stop();
        }
        world.run_for(MOMENT);
        [A, B].into_iter().for_each(|replica| world.replicas[replica].start());
        world.rejoin(C);
        world.start_relay(0, false);
        assert_eq!(world.read(0, 0), value);
    });
}

#[test]
fn the_grace_is_called_off_when_everyone_goes_silent() {
    play(&setup(3), |world| {
        [A, B].into_iter().for_each(|replica| world.power_cycle(replica));
        world.replicas[C].lose_power(0.0);
        world.start_relay(0, false);
        world.run_for(Duration::from_secs(1) + MOMENT);
        [A, B].into_iter().for_each(|replica| world.replicas[replica].is_frozen.set(true));
        world.assert_never_serves();
    });
}

#[test]
fn a_sync_that_fails_as_its_process_is_killed_is_not_forgotten() {
    play(&setup(3), |world| {
        world.set_health(A, Health::HungIn(Kind::Sync));
        let value = world.write(0);
        world.flush();
        world.run_for(MOMENT);
        world.set_health(A, Health::FailingSyncs);
        world.replicas[A].hardware().abandon_running(1.0);
        world.set_health(A, Health::Sound);
        [A, B, C].into_iter().for_each(|replica| world.kill_and_restart(replica));
        assert!(!world.standing(A).intact);
        world.start_relay(0, false);
        assert_eq!(world.read(0, 0), value);
    });
}

#[test]
fn a_takeover_from_a_live_relay_waits_for_no_timeout() {
    play(&setup(3), |world| {
        world.replicas[C].kill();
        for round in 0..20 {
            let next = 1 - round % 2;
            world.relay_records[next] = (RelayName(world.context.id()), Epoch(0));
            world.start_relay(next, true);
            assert!(world.run_until(Duration::from_millis(300), |world| world.is_serving(next)));
        }
    });
}
