//! Damage to a source that has crashed, and so cannot tell it from its own last writes.

use std::time::Duration;

use tercet_protocol::{ReplicaState, RequestError};

use super::{A, AGES, B, C, MOMENT, play_filled, setup, setup_with_large_blocks};
use crate::damage::ROT;
use crate::hardware::Health;
use crate::relay_host::Action;
use crate::world::World;

impl World {
    pub(super) fn crash_all(&mut self, meanwhile: impl FnOnce(&mut Self)) {
        self.run_for(MOMENT);
        self.relays[0] = None;
        self.replicas.iter_mut().for_each(|host| host.kill());
        meanwhile(self);
        self.replicas.iter_mut().for_each(|host| host.start());
        self.start_relay(0, false);
    }
}

#[test]
fn copies_of_the_same_rank_outvote_a_source_that_has_rotted_or_been_erased() {
    play_filled(&setup(3), |world, values| {
        world.crash_all(|world| {
            [A, B, C].into_iter().for_each(|replica| world.rot(replica, replica));
            (8..64).for_each(|sector| world.replicas[A].hardware().rot(sector, 0));
        });
        world.await_serving(0);
        assert_eq!(world.call(0, Action::Read(0..64)).unwrap(), values);
        [A, B, C].into_iter().for_each(|link| world.await_replica(link, ReplicaState::Current));
        assert!(world.replicas.iter().all(|host| host.image() == values));
    });
}

#[test]
fn after_a_power_loss_the_copy_that_matches_its_saved_checksum_is_believed() {
    play_filled(&setup(3), |world, values| {
        world.run_for(AGES);
        world.write(0);
        world.flush();
        world.crash_all(|world| {
            world.replicas.iter_mut().for_each(|host| host.lose_power(0.0));
            [(A, 2), (B, 3)].into_iter().for_each(|(replica, sector)| world.rot(replica, sector));
            world.set_blocked(0, C, true);
        });
        assert_eq!([2, 3].map(|sector| world.read(0, sector)), values[2..4]);
    });
}

#[test]
fn checksums_are_saved_though_writes_never_pause() {
    for victim in [A, B] {
        play_filled(&setup(3), |world, values| {
            world.run_for(AGES);
            let written = world.write(2);
            for _ in 0..20 {
                world.run_for(Duration::from_millis(500));
                world.write(0);
            }
            world.flush();
            world.crash_all(|world| {
                world.replicas.iter_mut().for_each(|host| host.lose_power(0.0));
                world.replicas[victim].hardware().rot(2, values[2]);
                world.set_blocked(0, C, true);
            });
            assert_eq!(world.read(0, 2), written);
        });
    }
}

#[test]
fn a_copy_that_has_lost_its_last_write_overwrites_no_other() {
    for victim in [A, B] {
        play_filled(&setup(3), |world, values| {
            world.run_for(AGES);
            let written = world.write(2);
            world.flush();
            world.crash_all(|world| {
                world.replicas[victim].hardware().rot(2, values[2]);
                world.set_blocked(0, C, true);
            });
            world.judge.excused |= 1 << 2;
            world.assert_lost(2);
            world.rejoin(C);
            [A, B].into_iter().for_each(|replica| world.await_copy(replica, 2, written));
        });
    }
}

#[test]
fn two_copies_that_should_be_equal_and_differ_wait_for_the_third() {
    for (victim, value) in [(A, ROT), (B, ROT), (A, 0)] {
        play_filled(&setup(3), |world, values| {
            world.crash_all(|world| {
                world.replicas[victim].hardware().rot(2, value);
                world.set_blocked(0, C, true);
            });
            assert_eq!(world.read(0, 3), values[3]);
            world.judge.excused |= 1 << 2;
            world.assert_lost(2);
            world.write(3);
            world.rejoin(C);
            [A, B].into_iter().for_each(|replica| world.await_copy(replica, 2, values[2]));
            world.await_replica(C, ReplicaState::Current);
            assert_eq!([world.read(0, 2), world.replicas[C].image()[2]], [values[2]; 2]);
        });
    }
}

#[test]
fn copies_of_one_rank_that_differ_by_a_write_under_way_are_no_dispute() {
    play_filled(&setup(3), |world, _| {
        world.cut_off(C);
        for _ in 0..8 {
            world.write(0);
            let before = world.standing(A).rank;
            [2, 4].into_iter().for_each(|sector| _ = world.send_write(sector));
            // Each disk stops once the first of the two is applied.
            world.run_until(MOMENT, |world| {
                let ahead = [A, B].into_iter().filter(|&host| world.standing(host).rank > before);
                ahead.for_each(|replica| world.set_health(replica, Health::Hung));
                false
            });
            world.crash_all(|world| {
                [A, B].into_iter().for_each(|replica| world.set_health(replica, Health::Sound));
            });
            world.read(0, 4);
        }
    });
}

#[test]
fn a_copy_that_is_known_to_have_been_changed_loses_a_tie() {
    play_filled(&setup(3), |world, values| {
        world.replicas[B].hardware().condition.foreign_changes = 1;
        world.run_for(AGES);
        // B has lost this write, and so matches its saved checksum.
        let written = world.write(2);
        world.flush();
        world.crash_all(|world| {
            world.replicas[B].hardware().rot(2, values[2]);
            world.set_blocked(0, C, true);
        });
        assert_eq!(world.read(0, 2), written);
    });
}

#[test]
fn an_older_copy_that_matches_its_checksum_takes_back_no_write() {
    play_filled(&setup(3), |world, _| {
        world.run_for(AGES);
        world.cut_off(C);
        let [kept, _] = [2, 4].map(|sector| world.write(sector));
        world.crash_all(|world| {
            world.replicas[A].hardware().make_unreadable(4);
            world.set_blocked(0, B, true);
            world.rejoin(C);
        });
        assert_eq!(world.read(0, 2), kept);
        world.assert_lost(4);
    });
}

#[test]
fn a_member_of_the_same_rank_that_returns_last_supplies_what_the_others_cannot_read() {
    for later_epochs in [0, 2] {
        play_filled(&setup_with_large_blocks(3), |world, values| {
            world.crash_all(|world| {
                for (replica, sector) in [(A, 4), (B, 4), (A, 9), (B, 9)] {
                    world.replicas[replica].hardware().make_unreadable(sector);
                }
                world.set_blocked(0, C, true);
            });
            world.assert_lost(4);
            let [neighbour, part] = [6, 8].map(|sector| world.write(sector));
            for _ in 0..later_epochs {
                world.start_relay(0, false);
                world.await_serving(0);
            }
            world.rejoin(C);
            world.await_replica(C, ReplicaState::Current);
            assert_eq!([4, 6].map(|sector| world.read(0, sector)), [values[4], neighbour]);
            // Its copy of the other block lacks a write.
            let found = world.call(0, Action::Read(8..9));
            assert!(found == Ok(vec![part]) || found == Err(RequestError::BadBlock), "{found:?}");
        });
    }
}

#[test]
fn a_member_that_is_behind_supplies_nothing_that_a_crash_left_open() {
    play_filled(&setup(3), |world, _| {
        world.cut_off(C);
        world.write(4);
        world.crash_all(|world| {
            [A, B]
                .into_iter()
                .for_each(|replica| world.replicas[replica].hardware().make_unreadable(4));
        });
        world.assert_lost(4);
        world.rejoin(C);
        world.await_replica(C, ReplicaState::Current);
        world.assert_lost(4);
    });
}

#[test]
fn half_of_an_even_number_supply_what_the_others_cannot_read() {
    for members in [2, 4] {
        play_filled(&setup(members), |world, values| {
            let (ahead, behind) = (0..members / 2, members / 2..members);
            behind.clone().for_each(|replica| world.cut_off(replica));
            world.send_write(0);
            world.crash_all(|world| {
                ahead.for_each(|replica| world.replicas[replica].hardware().make_unreadable(3));
                behind.for_each(|replica| world.rejoin(replica));
            });
            assert_eq!(world.read(0, 3), values[3]);
        });
    }
}

#[test]
fn a_majority_supplies_what_a_source_that_was_ahead_has_lost() {
    play_filled(&setup(3), |world, values| {
        world.run_for(AGES);
        [B, C].into_iter().for_each(|replica| world.cut_off(replica));
        world.send_write(0);
        world.crash_all(|world| {
            world.rot(A, 2);
            world.replicas[A].hardware().make_unreadable(3);
            [B, C].into_iter().for_each(|replica| world.rejoin(replica));
        });
        assert_eq!([2, 3].map(|sector| world.read(0, sector)), values[2..4]);
    });
}

#[test]
fn a_block_that_was_seen_to_be_bad_is_still_bad_after_a_crash() {
    play_filled(&setup(1), |world, _| {
        world.rot(A, 2);
        world.assert_lost(2);
        let neighbour = world.write(3);
        world.crash_all(|_| {});
        assert_eq!(world.read(0, 3), neighbour);
        world.assert_lost(2);
        let written = world.write(2);
        world.crash_all(|_| {});
        assert_eq!(world.read(0, 2), written);
    });
}
