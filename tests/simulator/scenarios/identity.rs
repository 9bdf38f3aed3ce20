//! Whatever answers at a member's address is not thereby that member.

use tercet_protocol::{Cause, Epoch, ReplicaId, VolumeId, VolumeState};

use super::{A, AGES, B, C, play, setup};
use crate::replica_host::ReplicaHost;
use crate::world::World;

/// With A alone left, whatever is on C's link must not make a majority.
fn assert_does_not_count(world: &mut World, is_cause: impl Fn(&Cause) -> bool) {
    let is_named = |world: &World| {
        let dismissals =
            world.relay(0).status.replicas.iter().flat_map(|replica| &replica.dismissal);
        dismissals.into_iter().any(&is_cause)
    };
    world.start_relay(0, false);
    world.expect("the refusal", is_named);
    world.await_serving(0);
    world.replicas[B].kill();
    let write = world.send_write(0);
    assert!(!world.run_until(AGES, |world| world.is_answered(write)));
}

#[test]
fn a_blank_replica_does_not_count_and_is_not_written() {
    play(&setup(3), |world| {
        world.fill();
        world.replicas[C] = world.new_non_member();
        assert_does_not_count(world, |cause| matches!(cause, Cause::NotAMember { .. }));
        assert!(world.replicas[C].image().iter().all(|&value| value == 0));
    });
}

#[test]
fn a_replica_of_another_volume_does_not_count_and_is_not_written() {
    play(&setup(3), |world| {
        world.fill();
        let id = ReplicaId([9; 16]);
        world.replicas[C] = world.new_replica(VolumeId([1; 16]), id, [id].into_iter().collect());
        assert_does_not_count(world, |cause| matches!(cause, Cause::WrongVolume { .. }));
        assert!(world.replicas[C].image().iter().all(|&value| value == 0));
    });
}

#[test]
fn a_replica_that_is_listed_twice_counts_once() {
    play(&setup(3), |world| {
        world.addresses[C] = A;
        assert_does_not_count(world, |cause| matches!(cause, Cause::DuplicateReplica { .. }));
        world.addresses[C] = C;
        world.start_relay(0, false);
    });
}

#[test]
fn a_replica_that_claims_the_last_epoch_is_not_outbid() {
    for epoch in [u64::MAX, u64::MAX - 1] {
        play(&setup(3), |world| {
            let mut record = world.replicas[C].record.clone();
            record.promise.epoch = Epoch(epoch);
            let liar = ReplicaHost::new(world.context.clone(), record, &world.setup);
            let honest = std::mem::replace(&mut world.replicas[C], liar);
            world.relay(0).links[C].iter().for_each(|end| end.cut());
            for _ in 0..3 {
                world.run_for(AGES);
                [A, B].into_iter().for_each(|replica| world.kill_and_restart(replica));
                world.write(0);
            }
            world.replicas[C] = honest;
        });
    }
}

#[test]
fn a_relay_that_its_clone_has_deposed_is_fenced() {
    play(&setup(3), |world| {
        world.fill();
        world.start_relay(0, false);
        world.await_serving(0);
        world.relay_records[1] = (world.relay_records[0].0, world.relay(0).status.last_served);
        world.start_relay(1, false);
        world.await_serving(1);
        let epoch = world.relay(1).status.epoch;
        world.expect("the fencing", |world| world.relay(0).status.state == VolumeState::Fenced);
        assert!(!world.run_until(AGES, |world| world.relay(1).status.epoch != epoch));
    });
}
