//! A replica that crashes while the majority needs it.

use std::time::Duration;

use tercet_protocol::{CheckReason, HEARTBEAT, Pass, ReplicaState, Storage};

use super::{A, B, C, MOMENT, play_filled, setup, setup_with_large_blocks};
use crate::hardware::{Health, Kind};
use crate::world::World;

fn image_reads(world: &World) -> u64 {
    world.replicas[B].hardware().image_reads
}

fn needs_check(world: &World) -> Option<CheckReason> {
    world.status().replicas[B].needs_check
}

#[test]
fn it_rejoins_without_reading_its_image() {
    for loses_power in [false, true] {
        play_filled(&setup(3), |world, values| {
            world.cut_off(C);
            if loses_power {
                world.power_cycle(B)
            } else {
                world.kill_and_restart(B)
            }
            assert_eq!(world.replicas[B].store().unwrap().unknown_chunks(), 32);
            let reads = image_reads(world);
            world.expect("its absence", |world| !world.is_serving(0));
            world.await_serving(0);
            assert_eq!(image_reads(world), reads);
            world.run_for(2 * HEARTBEAT);
            assert_eq!(needs_check(world), loses_power.then_some(CheckReason::Unread));

            // The checksums that it took must vouch for its own bytes.
            world.stop(A);
            world.rejoin(C);
            (0..world.sectors())
                .for_each(|sector| assert_eq!(world.read(0, sector), values[sector]));
            assert_eq!(world.status().replicas[B].bad_reads, 0);
        });
    }
}

#[test]
fn it_stops_rereading_once_the_majority_needs_it() {
    play_filled(&setup(3), |world, _| {
        world.relay_mut(0).relay.set_repair_rate(1024);
        world.kill_and_restart(B);
        world.expect("a rereading", |world| image_reads(world) > 0);
        world.run_for(MOMENT);
        world.stop(C);
        world.await_replica(B, ReplicaState::Current);
        assert!(image_reads(world) < 8);
    });
}

#[test]
fn it_gets_what_was_written_beyond_its_rank() {
    play_filled(&setup(3), |world, _| {
        world.cut_off(C);
        let unflushed = world.write(0);
        world.power_cycle(B);
        let missed = world.send_write(8);
        world.answer_to(missed).unwrap();
        assert_eq!([0, 8].map(|sector| world.replicas[B].image()[sector]), [unflushed, missed]);
    });
}

#[test]
fn a_write_that_only_it_got_in_an_earlier_epoch_leaves_no_trace() {
    play_filled(&setup(3), |world, values| {
        world.cut_off(C);
        world.cut_off(A);
        let lone = world.send_write(0);
        world.await_copy(B, 0, lone);
        world.replicas[B].lose_power(1.0);
        world.start_relay(0, false);
        [A, C].into_iter().for_each(|replica| world.rejoin(replica));
        world.await_serving(0);
        world.stop(C);
        world.replicas[B].start();
        world.await_replica(B, ReplicaState::Current);
        assert_eq!(world.replicas[B].image()[0], values[0]);
    });
}

#[test]
fn what_its_disk_has_spoilt_is_mended_by_the_check_that_follows() {
    play_filled(&setup(3), |world, values| {
        world.cut_off(C);
        world.rot(B, 5);
        world.power_cycle(B);
        world.expect("its return", |world| world.is_serving(0) && needs_check(world).is_some());
        world.stop(B);
        world.replicas[B].start();
        world.start_relay(0, false);
        world.expect("the same need", |world| world.is_serving(0) && needs_check(world).is_some());
        world.relay_mut(0).relay.verify(Pass { mends: true, bytes_per_second: 1 << 30, offset: 0 });
        world.await_copy(B, 5, values[5]);
        world.expect("the all-clear", |world| needs_check(world).is_none());
    });
}

#[test]
fn damage_that_its_rereading_has_found_is_not_forgotten() {
    play_filled(&setup(3), |world, values| {
        world.relay_mut(0).relay.set_repair_rate(1024);
        world.rot(B, 0);
        world.kill_and_restart(B);
        world.expect("a rereading", |world| image_reads(world) > 0);
        world.run_for(MOMENT);
        world.stop(C);
        world.await_replica(B, ReplicaState::Current);
        world.run_for(2 * HEARTBEAT);
        assert!(world.replicas[B].image()[0] == values[0] || needs_check(world).is_some());
    });
}

#[test]
fn one_whose_image_was_changed_rereads_it() {
    play_filled(&setup(3), |world, values| {
        world.cut_off(C);
        world.rot(B, 5);
        world.replicas[B].hardware().condition.foreign_changes += 1;
        world.run_for(Duration::from_secs(1));
        world.kill_and_restart(B);
        world.expect("its absence", |world| !world.is_serving(0));
        world.await_serving(0);
        assert_eq!(world.replicas[B].image()[5], values[5]);
    });
}

#[test]
fn a_record_that_was_saved_in_the_middle_of_a_partial_write_is_completed() {
    play_filled(&setup_with_large_blocks(3), |world, values| {
        world.cut_off(C);
        world.set_health(B, Health::HungIn(Kind::Read));
        let partial = world.send_write(0);
        world.run_for(Duration::from_millis(1200));
        world.set_health(B, Health::Sound);
        world.answer_to(partial).unwrap();
        world.replicas[B].kill();
        world.expect("its absence", |world| !world.is_serving(0));
        world.replicas[B].start();
        world.await_serving(0);
        world.stop(A);
        world.rejoin(C);
        assert_eq!([0, 1].map(|sector| world.read(0, sector)), [partial, values[1]]);
    });
}
