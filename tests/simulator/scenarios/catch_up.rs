//! A replica that crashes while the majority needs it.

use tercet_protocol::{CheckReason, Pass, ReplicaState, Storage};

use super::{A, B, C, MOMENT, play_filled, setup};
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
        world.relay_mut(0).relay.verify(Pass { mends: true, bytes_per_second: 1 << 30, offset: 0 });
        world.await_copy(B, 5, values[5]);
        world.expect("the all-clear", |world| needs_check(world).is_none());
    });
}
