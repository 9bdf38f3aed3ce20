//! What a sick minority costs the clients. Time is simulated, so these bounds are exact.

use std::time::Duration;

use tercet_protocol::{Cause, FaultKind, HEARTBEAT, ReplicaState, VolumeState};

use super::{A, B, C, MOMENT, play, setup};
use crate::hardware::{Health, Kind};
use crate::relay_host::Action;
use crate::world::{Setup, World};

const PAUSE_MAX: Duration = Duration::from_millis(100);

/// Keeps eight reads and writes in flight. None may fail. Returns the longest wait.
fn load(world: &mut World, time: Duration) -> Duration {
    let (end, mut longest) = (world.context.now() + time, Duration::ZERO);
    while world.context.now() < end {
        let start = world.context.now();
        let mut send = |index: usize| {
            let first = world.context.below(world.sectors());
            if index == 0 {
                world.send(Action::Read(first..first + 1))
            } else {
                world.send_write(first)
            }
        };
        for tag in (0..8).map(&mut send).collect::<Vec<_>>() {
            world.answer_to(tag).unwrap();
        }
        longest = longest.max(world.context.now().since(start));
    }
    longest
}

fn dismissal(world: &World, link: usize) -> Option<&Cause> {
    world.relay(0).status.replicas[link].dismissal.as_ref()
}

#[test]
fn a_frozen_replica_costs_one_short_pause() {
    for victim in [A, B, C] {
        play(&setup(3), |world| {
            world.replicas[victim].is_frozen.set(true);
            assert!(load(world, Duration::from_millis(200)) < PAUSE_MAX);
            assert_eq!(dismissal(world, victim), Some(&Cause::Slow));
            assert!(load(world, Duration::from_millis(100)) < MOMENT);
        });
    }
}

#[test]
fn replicas_that_stall_in_turn_cost_no_copy_and_hardly_a_pause() {
    play(&Setup { window_writes: 256, ..setup(3) }, |world| {
        world.fill();
        // The hedge's delay starts at its longest.
        load(world, Duration::from_millis(200));
        for victim in [A, B, C, A] {
            world.replicas[victim].is_frozen.set(true);
            assert!(load(world, Duration::from_millis(120)) < MOMENT);
            world.replicas[victim].is_frozen.set(false);
            assert!(load(world, Duration::from_millis(600)) < MOMENT);
        }
        assert!(world.context.count("a stalled replica got a backlog") > 0);
        assert_eq!(world.context.count("a slow replica was dropped"), 0);
    });
}

#[test]
fn a_stall_that_follows_a_rest_and_spans_a_heartbeat_costs_no_copy() {
    play(&Setup { window_writes: 256, ..setup(3) }, |world| {
        world.fill();
        world.run_for(2 * HEARTBEAT);
        let next = world.context.now().next_multiple_of(HEARTBEAT) + HEARTBEAT;
        world.run_for(next.since(world.context.now()) - MOMENT);
        world.replicas[C].is_frozen.set(true);
        load(world, Duration::from_millis(150));
        world.replicas[C].is_frozen.set(false);
        assert!(world.context.count("a stalled replica got a backlog") > 0);
        assert_eq!(world.context.count("a slow replica was dropped"), 0);
    });
}

#[test]
fn reads_go_to_the_quickest_replica() {
    play(&setup(3), |world| {
        world.fill();
        let mut time_of = |reads: u32, health: Health| {
            world.set_health(A, health);
            let start = world.context.now();
            (0..reads).for_each(|_| _ = world.read(0, 0));
            world.context.now().since(start) / reads
        };
        let [slow, _, settled] = [200, 3000, 200].map(|reads| time_of(reads, Health::Slow(10)));
        let usual = time_of(200, Health::Sound);
        assert!(slow > 2 * usual && settled < 2 * usual, "{usual:?} {slow:?} {settled:?}");
    });
}

#[test]
fn a_replica_that_stalls_holds_up_few_reads_by_its_probes() {
    for victim in [B, C] {
        play(&setup(3), |world| {
            world.fill();
            world.replicas[victim].is_frozen.set(true);
            let mut stalls = 0;
            for _ in 0..200 {
                let start = world.context.now();
                world.read(0, 0);
                assert!(world.context.now().since(start) < PAUSE_MAX);
                stalls += usize::from(world.context.now().since(start) > Duration::from_millis(2));
            }
            assert!(stalls <= 1, "{stalls}");
        });
    }
}

#[test]
fn a_replica_at_a_tenth_of_the_speed_is_let_go() {
    play(&setup(3), |world| {
        world.fill();
        world.set_health(C, Health::Slow(40));
        assert!(load(world, Duration::from_secs(1)) < PAUSE_MAX);
        assert_ne!(world.state_of(0, C), ReplicaState::Current);
    });
}

#[test]
fn saturation_alone_costs_no_copy() {
    play(&Setup { window_writes: 32, ..setup(3) }, |world| {
        world.fill();
        world.set_health(A, Health::Slow(4));
        world.set_health(B, Health::Slow(4));
        world.set_health(C, Health::Slow(6));
        let writes: Vec<_> = (0..2000).map(|index| world.send_write(index % 2)).collect();
        world.answer_to(writes[1999]).unwrap();
        assert_eq!(world.context.count("a slow replica was dropped"), 0);
    });
}

#[test]
fn a_hung_disk_is_flagged_with_the_age_of_its_oldest_write() {
    play(&setup(3), |world| {
        world.write(0);
        world.run_for(MOMENT);
        world.set_health(C, Health::Hung);
        let start = world.context.now();
        world.write(0);
        world.expect("the dismissal", |world| dismissal(world, C) == Some(&Cause::Hung));
        world.run_for(Duration::from_secs(5));
        let replica = &world.relay(0).status.replicas[C];
        assert_eq!(replica.state, ReplicaState::Stale);
        let error = world.context.now().since(start) - replica.oldest_write.unwrap();
        assert!(error <= Duration::from_millis(250));
        assert_eq!(world.context.count("a hung disk was dropped"), 1);
    });
}

#[test]
fn a_read_that_stalls_goes_to_another_replica() {
    play(&setup(3), |world| {
        let value = world.write(0);
        world.run_for(MOMENT);
        world.set_health(A, Health::HungIn(Kind::Read));
        let start = world.context.now();
        assert_eq!(world.read(0, 0), value);
        assert!(world.replicas[A].hardware().is_running(Kind::Read));
        assert!(world.context.now().since(start) < PAUSE_MAX);
    });
}

#[test]
fn a_failed_or_full_disk_goes_out_and_comes_back_unaided() {
    for (health, kind) in [(Health::Failing(1.0), FaultKind::Disk), (Health::Full, FaultKind::Full)]
    {
        play(&setup(3), |world| {
            world.set_health(B, health);
            load(world, MOMENT);
            let has_failed = |world: &World| matches!(dismissal(world, B), Some(Cause::Fault(fault)) if fault.kind == kind);
            world.expect("the fault", has_failed);
            load(world, PAUSE_MAX);
            world.set_health(B, Health::Sound);
            world.await_replica(B, ReplicaState::Current);
        });
    }
}

#[test]
fn without_a_majority_writes_wait_and_then_resume() {
    for first in [B, C] {
        play(&setup(3), |world| {
            world.replicas[B].kill();
            world.write(0);
            world.replicas[C].kill();
            let write = world.send_write(1);
            assert!(!world.run_until(super::AGES, |world| world.is_answered(write)));
            assert!(world.relay(0).is_in(VolumeState::NoQuorum));
            world.replicas[first].start();
            world.answer_to(write).unwrap();
        });
    }
}

#[test]
fn requests_stop_failing_as_soon_as_a_slow_recovery_ends() {
    play(&Setup { no_quorum_timeout: Some(PAUSE_MAX), ..setup(3) }, |world| {
        let write = world.send_write(0);
        for replica in [A, B, C] {
            world.kill_and_restart(replica);
            world.set_health(replica, Health::HungIn(Kind::Sync));
        }
        world.answer_to(write).unwrap_err();
        [A, B, C].into_iter().for_each(|replica| world.set_health(replica, Health::Sound));
        world.await_serving(0);
        world.run_for(MOMENT);
        world.write(0);
    });
}

#[test]
fn a_replica_that_keeps_stalling_briefly_gets_no_reads() {
    play(&setup(3), |world| {
        let read = |world: &mut World| {
            let start = world.context.now();
            let reads: Vec<_> = (0..4).map(|_| world.send(Action::Read(0..1))).collect();
            reads.into_iter().for_each(|read| _ = world.answer_to(read).unwrap());
            world.context.now().since(start)
        };
        (0..20).for_each(|_| _ = read(world));
        let mut stalls = 0;
        for round in 0..1000 {
            world.replicas[A].is_frozen.set(round % 10 > 0);
            stalls += usize::from(read(world) > Duration::from_millis(2));
        }
        assert!(stalls <= 3, "{stalls}");
    });
}
