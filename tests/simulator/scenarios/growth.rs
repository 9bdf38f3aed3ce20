//! A size that was served is never taken back, and one that was cut short harms nothing.

use tercet_protocol::ReplicaState;

use super::{A, B, C, play, play_filled, setup};
use crate::context::SECTOR;
use crate::world::{Setup, World};

/// From 21 sectors, so that the last chunk is short.
fn growing() -> Setup {
    Setup { growth_sectors: 43, ..setup(3) }
}

fn begin_to_grow(world: &mut World) {
    assert!(world.relay_mut(0).relay.grow(64 * SECTOR as u64));
}

#[test]
fn a_replica_that_missed_a_growth_does_not_hide_it_from_a_new_relay() {
    play(&growing(), |world| {
        let old = world.fill();
        world.cut_off(C);
        begin_to_grow(world);
        world.expect("the growth", |world| world.sectors() == 64);
        let new = [21, 63].map(|sector| world.write(sector));
        world.replicas[A].kill();
        world.rejoin(C);
        world.start_relay(0, false);
        assert_eq!(
            [20, 21, 22, 63].map(|sector| world.read(0, sector)),
            [old[20], new[0], 0, new[1]]
        );
    });
}

#[test]
fn the_rest_of_a_short_last_chunk_is_known_to_be_zeros_after_a_growth() {
    for has_crashed in [false, true] {
        play_filled(&Setup { members: 1, ..growing() }, |world, _| {
            if has_crashed {
                world.kill_and_restart(A);
            } else {
                world.stop(A);
                world.replicas[A].hardware().remove_sums();
                world.replicas[A].start();
                world.write(20);
            }
            world.read(0, 20);
            world.rot(A, 21);
            begin_to_grow(world);
            world.expect("the growth", |world| world.sectors() == 64);
            world.assert_lost(21);
            world.replicas[A].hardware().rot(21, 0);
            assert_eq!(world.read(0, 21), 0);
        });
    }
}

#[test]
fn a_growth_that_reached_one_replica_is_finished_when_that_returns() {
    play(&growing(), |world| {
        world.fill();
        [B, C].into_iter().for_each(|replica| world.set_blocked(0, replica, true));
        begin_to_grow(world);
        world
            .expect("A to grow", |world| world.replicas[A].record.geometry == world.setup.geometry);
        world.replicas[A].kill();
        world.start_relay(0, false);
        [B, C].into_iter().for_each(|replica| world.kill_and_restart(replica));
        [B, C].into_iter().for_each(|replica| world.rejoin(replica));
        world.await_serving(0);
        let value = world.write(20);
        assert_eq!(world.sectors(), 21);
        world.replicas[A].start();
        world.await_replica(A, ReplicaState::Current);
        world.expect("the growth", |world| world.sectors() == 64);
        assert_eq!([20, 21].map(|sector| world.read(0, sector)), [value, 0]);
    });
}
