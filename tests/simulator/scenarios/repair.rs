//! What a repair sends, and what may happen in the middle of one.

use std::io::ErrorKind;
use std::time::Duration;

use tercet_protocol::{ReplicaState, Storage};
use tercet_store::DirtyLimits;

use super::{A, AGES, B, C, MOMENT, play, setup};
use crate::hardware::{Health, Kind};
use crate::relay_host::Action;
use crate::world::{Setup, World};

fn unknown_chunks(world: &World, replica: usize) -> u64 {
    world.replicas[replica].store().unwrap().unknown_chunks()
}

#[test]
fn a_write_waits_between_equal_hashes_and_the_taking_of_the_stamp() {
    play(&setup(3), |world| {
        world.write(0);
        world.run_for(MOMENT);
        world.kill_and_restart(C);
        world.set_health(C, Health::HungIn(Kind::Read));
        world.expect("the hashing", |world| world.replicas[C].hardware().is_running(Kind::Read));
        let live = world.write(1);
        world.run_for(MOMENT);
        assert_eq!(world.replicas[C].image()[1], 0);
        world.set_health(C, Health::Sound);
        world.await_replica(C, ReplicaState::Current);
        assert_eq!(world.replicas[C].image()[1], live);
        assert_eq!(world.relay(0).status.replicas[C].repair_bytes_copied, 0);
    });
}

#[test]
fn clients_do_not_wait_for_a_source_that_freezes_in_mid_copy() {
    play(&setup(5), |world| {
        let target = 4;
        world.cut_off(target);
        world.fill();
        world.slow_down_repairs();
        world.rejoin(target);
        world.await_copies(target, 2);
        let is_reading = |world: &World| {
            (0..target).find(|&replica| world.replicas[replica].hardware().is_running(Kind::Read))
        };
        world.expect("a copy", |world| is_reading(world).is_some());
        let source = is_reading(world).unwrap();
        world.replicas[source].is_frozen.set(true);
        for sector in (0..world.sectors()).cycle().take(300) {
            let start = world.context.now();
            world.write(sector);
            assert!(world.context.now().since(start) < Duration::from_millis(100));
        }
        world.await_replica(target, ReplicaState::Current);
    });
}

#[test]
fn a_half_repaired_replica_never_overwrites_a_better_copy() {
    play(&setup(3), |world| {
        world.cut_off(C);
        let values = world.fill();
        world.flush();
        world.slow_down_repairs();
        world.rejoin(C);
        world.await_copies(C, 10);
        [A, B, C].into_iter().for_each(|replica| world.replicas[replica].lose_power(0.5));
        world.replicas[C].start();
        assert!(world.replicas[C].record.mixed.is_some());
        world.start_relay(0, false);
        world.assert_never_serves();
        world.replicas[B].start();
        world.await_replica(C, ReplicaState::Current);
        assert_eq!(*world.replicas[C].image(), values);
        assert_eq!(world.replicas[C].record.mixed, None);
    });
}

#[test]
fn a_repair_converges_though_cut_again_and_again_under_overwrites() {
    play(&setup(3), |world| {
        world.cut_off(C);
        world.fill();
        world.slow_down_repairs();
        world.rejoin(C);
        for _ in 0..8 {
            world.await_replica(C, ReplicaState::Repairing);
            for _ in 0..world.context.below(30) {
                world.write(world.context.below(world.sectors()));
            }
            let victim = world.context.pick(&[A, B, C]);
            world.relay(0).links[victim].iter().for_each(|end| end.cut());
            if world.state_of(0, C) == ReplicaState::Current {
                break;
            }
        }
        assert!(world.relay(0).status.replicas[C].repair_bytes_copied > 0);
    });
}

#[test]
fn only_regions_that_were_being_written_are_reread() {
    play(&setup(3), |world| {
        world.fill();
        world.run_for(AGES);
        world.write(0);
        world.run_for(MOMENT);
        world.power_cycle(C);
        assert_eq!(unknown_chunks(world, C), world.setup.geometry.fanout());
        world.stop(B);
        world.replicas[B].start();
        assert_eq!(unknown_chunks(world, B), 0);
    });
}

#[test]
fn max_dirty_caps_the_rereading() {
    let limits = DirtyLimits { max_bytes: 2 * 4 * 1024, quiet: AGES };
    play(&Setup { limits, ..setup(3) }, |world| {
        world.fill();
        world.kill_and_restart(C);
        assert!((1..=3 * world.setup.geometry.fanout()).contains(&unknown_chunks(world, C)));
    });
}

#[test]
fn max_dirty_holds_when_the_holes_of_flagged_regions_fill_up() {
    let limits = DirtyLimits { max_bytes: 2 * 4 * 1024, quiet: AGES };
    play(&Setup { limits, ..setup(3) }, |world| {
        world.replicas[C].hardware().is_device = false;
        for chunk in 0..4 {
            let tags: Vec<_> =
                (0..8).map(|region| world.send_write(8 * region + 2 * chunk)).collect();
            tags.into_iter().for_each(|tag| _ = world.answer_to(tag).unwrap());
        }
        world.kill_and_restart(C);
        assert!(unknown_chunks(world, C) <= 4 * world.setup.geometry.fanout());
    });
}

#[test]
fn holes_do_not_count_towards_max_dirty() {
    let limits = DirtyLimits { max_bytes: 2 * 4 * 1024, quiet: AGES };
    play(&Setup { limits, ..setup(3) }, |world| {
        world.replicas[C].hardware().is_device = false;
        let syncs = |world: &World| world.replicas[C].store().unwrap().syncs();
        let before = syncs(world);
        (0..6).for_each(|region| _ = world.write(8 * region));
        world.run_for(MOMENT);
        assert_eq!(syncs(world), before);
    });
}

#[test]
fn a_zeroing_that_a_failed_sync_has_lost_is_made_again() {
    play(&setup(3), |world| {
        world.fill();
        world.flush();
        world.call(0, Action::Zero { sectors: 0..4, fua: false }).unwrap();
        world.run_for(MOMENT);
        world.fail_next(C, Kind::Sync, ErrorKind::Other);
        world.flush();
        world.expect("the fault", |world| world.state_of(0, C) != ReplicaState::Current);
        world.await_replica(C, ReplicaState::Current);
        assert_eq!(world.replicas[C].image()[..4], [0; 4]);
    });
}

#[test]
fn trimming_a_new_volume_dirties_nothing() {
    play(&setup(3), |world| {
        world.call(0, Action::Zero { sectors: 1..63, fua: false }).unwrap();
        world.run_for(MOMENT);
        world.kill_and_restart(C);
        assert_eq!(unknown_chunks(world, C), 0);
    });
}

#[test]
fn a_failed_disk_is_tried_again_only_when_its_metadata_is_at_rest() {
    play(&setup(3), |world| {
        world.write(0);
        world.run_for(MOMENT);
        world.set_health(A, Health::HungIn(Kind::Metadata));
        world.fail_next(A, Kind::Write, ErrorKind::Other);
        world.send_write(0);
        world.write(63);
        world.run_for(Duration::from_secs(3));
        world.fail_next(A, Kind::Metadata, ErrorKind::Other);
        world.set_health(A, Health::Sound);
        world.await_replica(A, ReplicaState::Current);
    });
}
