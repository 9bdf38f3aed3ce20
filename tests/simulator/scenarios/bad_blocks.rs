//! Blocks that rot or cannot be read, while members are current, away or being repaired.

use std::time::Duration;

use tercet_protocol::{Epoch, MemberChange, ReplicaState, RequestError};

use super::{A, AGES, B, C, MOMENT, play_filled, setup, setup_with_large_blocks};
use crate::context::SECTOR;
use crate::damage::ROT;
use crate::hardware::{Health, Mishap};
use crate::relay_host::Action;
use crate::world::{Setup, World};

impl World {
    #[track_caller]
    fn assert_undisturbed(&self) {
        let status = self.status();
        assert_eq!(status.epoch, Epoch(1));
        assert!(status.replicas.iter().all(|replica| replica.state == ReplicaState::Current));
    }

    /// Stops all and starts them again, so that nothing is cached.
    fn restart_all(&mut self, meanwhile: impl FnOnce(&mut Self)) {
        self.relays[0] = None;
        (0..self.replicas.len()).for_each(|replica| self.stop(replica));
        meanwhile(self);
        self.replicas.iter_mut().for_each(|host| host.start());
        self.start_relay(0, false);
    }
}

#[test]
fn a_bad_block_is_read_elsewhere_and_rewritten() {
    play_filled(&setup(3), |world, values| {
        // An idle relay asks the first replica.
        world.rot(A, 3);
        world.replicas[A].hardware().make_unreadable(9);
        world.replicas[A].hardware().mishaps[0] = Some(Mishap::Lost);
        let written = world.write(12);
        world.run_for(MOMENT);
        for (sector, value) in [(3, values[3]), (9, values[9]), (12, written)] {
            assert_eq!(world.read(0, sector), value);
            world.run_for(MOMENT);
            assert_eq!(world.replicas[A].image()[sector], value);
        }
        let tally = &world.status().replicas[A];
        assert_eq!(
            (tally.bad_reads, tally.bad_blocks, tally.mended_blocks, tally.damaged_blocks),
            (3, 3, 3, 0)
        );
        assert_eq!(world.replicas[A].hardware().unreadable, 0);
        world.assert_undisturbed();
    });
}

#[test]
fn a_read_succeeds_though_each_replica_lacks_a_part_of_it() {
    play_filled(&setup(3), |world, values| {
        [A, B, C].into_iter().for_each(|replica| world.rot(replica, 4 + replica));
        assert_eq!(world.call(0, Action::Read(4..8)).unwrap(), values[4..8]);
        world.assert_undisturbed();
    });
}

#[test]
fn a_read_succeeds_though_each_replica_loses_another_part_while_it_is_mended() {
    play_filled(&setup(3), |world, values| {
        [A, B, C].into_iter().for_each(|replica| world.rot(replica, 4 + 2 * replica));
        let read = world.send(Action::Read(4..24));
        world.expect("a report", |world| {
            world.judge.mismatches.iter().any(|bad| bad.offset == 2048)
        });
        // The read now waits for the inspections of its later chunks.
        [A, B, C].into_iter().for_each(|replica| world.rot(replica, [5, 4, 5][replica]));
        assert_eq!(world.answer_to(read).unwrap(), values[4..24]);
    });
}

#[test]
fn a_block_that_nobody_has_costs_that_block_until_each_sector_is_written() {
    for members in [1, 3] {
        play_filled(&setup_with_large_blocks(members), |world, values| {
            (0..members).for_each(|replica| world.replicas[replica].hardware().make_unreadable(4));
            world.assert_lost(4);
            assert_eq!(world.read(0, 6), values[6]);
            world.run_for(Duration::from_millis(300));
            assert_eq!(
                world.relay(0).status.damage.lost.first(),
                Some(&(4 * SECTOR as u64..6 * SECTOR as u64))
            );
            let first = world.write(4);
            world.assert_undisturbed();
            (0..members).for_each(|replica| world.kill_and_restart(replica));
            assert_eq!(world.read(0, 4), first);
            world.assert_lost(5);
            let second = world.write(5);
            assert_eq!(world.call(0, Action::Read(4..6)).unwrap(), [first, second]);
            world.expect("the all-clear", |world| world.relay(0).status.damage.lost_bytes == 0);
        });
    }
}

#[test]
fn a_write_of_part_of_a_block_does_not_vouch_for_the_rest() {
    play_filled(&setup_with_large_blocks(1), |world, _| {
        world.rot(A, 9);
        let written = world.write(8);
        assert_eq!(world.read(0, 8), written);
        world.assert_lost(9);
    });
}

#[test]
fn a_member_that_was_away_keeps_and_supplies_the_block_that_the_others_have_lost() {
    play_filled(&setup(3), |world, values| {
        world.cut_off(C);
        // Sector 11 shares a chunk with 10, so the repair copies that chunk.
        let [neighbour, _] = [11, 20].map(|sector| world.write(sector));
        world.run_for(MOMENT);
        for (replica, sector) in [(A, 10), (B, 10), (A, 20), (B, 20)] {
            world.rot(replica, sector);
        }
        world.assert_lost(10);
        world.rejoin(C);
        world.await_replica(C, ReplicaState::Current);
        world.await_copy(A, 10, values[10]);
        assert_eq!(world.call(0, Action::Read(10..12)).unwrap(), [values[10], neighbour]);
        // Its copy of this one is sound, but old.
        world.assert_lost(20);
    });
}

#[test]
fn a_member_that_was_away_supplies_the_rest_of_a_bad_block_that_was_written_in_part() {
    play_filled(&setup_with_large_blocks(3), |world, values| {
        world.cut_off(C);
        [A, B].into_iter().for_each(|replica| world.rot(replica, 9));
        let written = world.write(8);
        world.assert_lost(9);
        world.rejoin(C);
        world.await_copy(A, 9, values[9]);
        assert_eq!(world.call(0, Action::Read(8..10)).unwrap(), [written, values[9]]);
    });
}

#[test]
fn a_write_to_part_of_a_bad_block_that_one_member_has_costs_the_others_nothing() {
    play_filled(&setup_with_large_blocks(3), |world, values| {
        world.replicas[A].hardware().make_unreadable(9);
        [B, C].into_iter().for_each(|replica| world.cut_off(replica));
        let written = world.send_write(8);
        world.run_for(MOMENT);
        // So that the write is sent again, in a new epoch.
        [A, B, C].into_iter().for_each(|replica| world.kill_and_restart(replica));
        [B, C].into_iter().for_each(|replica| world.rejoin(replica));
        world.answer_to(written).unwrap();
        [A, B, C].into_iter().for_each(|link| world.await_replica(link, ReplicaState::Current));
        assert_eq!(world.call(0, Action::Read(8..10)).unwrap(), [written, values[9]]);
    });
}

#[test]
fn a_member_under_repair_supplies_the_rest_of_a_bad_block_that_was_written_in_part() {
    play_filled(&setup_with_large_blocks(3), |world, values| {
        world.cut_off(C);
        (0..64).step_by(4).for_each(|sector| _ = world.write(sector));
        world.slow_down_repairs();
        world.rejoin(C);
        world.await_copies(C, 1);
        [A, B].into_iter().for_each(|replica| world.rot(replica, 63));
        let written = world.write(62);
        world.await_replica(C, ReplicaState::Current);
        assert_eq!(world.call(0, Action::Read(62..64)).unwrap(), [written, values[63]]);
    });
}

#[test]
fn a_sector_that_a_needed_disk_cannot_write_fails_those_writes_alone() {
    for (members, sick, dead) in [(1, 1, 0), (3, 3, 0), (3, 1, 1)] {
        for fua in [false, true] {
            play_filled(&setup(members), |world, values| {
                (0..sick)
                    .for_each(|replica| world.replicas[replica].hardware().unwritable = 1 << 4);
                (members - dead..members).for_each(|replica| world.cut_off(replica));
                world.run_for(AGES);
                let failure = world.call(0, Action::Write { sectors: 4..5, fua });
                assert_eq!(failure, Err(RequestError::Unwritable));
                let neighbour = world.write(5);
                assert_eq!([5, 6].map(|sector| world.read(0, sector)), [neighbour, values[6]]);
                world.flush();
                world.run_for(AGES);
                assert!(world.status().epoch <= Epoch(3));
            });
        }
    }
}

#[test]
fn a_block_that_a_repair_could_not_write_is_bad_even_after_a_crash() {
    play_filled(&setup(3), |world, _| {
        world.replicas[A].hardware().unwritable = 1 << 4;
        let written = world.write(4);
        world.expect("the fault", |world| world.replicas[A].harm().has_failed_a_write);
        world.run_for(MOMENT);
        world.await_replica(A, ReplicaState::Current);
        world.relays[0] = None;
        [A, B, C].into_iter().for_each(|replica| world.kill_and_restart(replica));
        world.set_blocked(0, C, true);
        world.start_relay(0, false);
        assert_eq!(world.read(0, 4), written);
    });
}

#[test]
fn a_member_that_is_still_being_repaired_supplies_a_block() {
    play_filled(&setup(3), |world, values| {
        world.cut_off(C);
        (0..60).for_each(|sector| _ = world.write(sector));
        world.slow_down_repairs();
        world.rejoin(C);
        world.await_copies(C, 1);
        [A, B].into_iter().for_each(|replica| world.rot(replica, 63));
        assert_eq!(world.read(0, 63), values[63]);
        assert_eq!(world.state_of(0, C), ReplicaState::Repairing);
    });
}

#[test]
fn a_member_whose_repair_has_not_begun_has_no_vote() {
    play_filled(&setup(3), |world, _| {
        world.cut_off(C);
        world.write(10);
        world.run_for(MOMENT);
        [A, B].into_iter().for_each(|replica| world.rot(replica, 10));
        // Its source takes so long over each step that the inspection finds its old stamps.
        [A, B].into_iter().for_each(|replica| world.routes[0][replica][1].is_slow.set(true));
        let read = world.send(Action::Read(10..11));
        world.expect("a refusal", |world| world.status().replicas[A].bad_reads > 0);
        world.rejoin(C);
        assert_eq!(world.answer_to(read), Err(RequestError::BadBlock));
        for _ in 0..10 {
            world.relay(0).links[C].iter().for_each(|end| end.cut());
            world.assert_lost(10);
        }
    });
}

#[test]
fn a_target_keeps_its_good_block_where_the_source_cannot_be_mended() {
    play_filled(&setup(3), |world, values| {
        world.cut_off(C);
        world.write(11);
        world.run_for(MOMENT);
        world.replicas[B].kill();
        world.rot(A, 10);
        world.set_health(A, Health::Full);
        world.rejoin(C);
        world.await_replica(C, ReplicaState::Current);
        assert_eq!((world.replicas[A].image()[10], world.read(0, 10)), (ROT, values[10]));
    });
}

#[test]
fn a_new_member_gets_good_bytes_whichever_source_it_has() {
    const NEW: usize = 3;
    play_filled(&Setup { spares: 1, ..setup(3) }, |world, values| {
        for (replica, sector) in
            [(A, 1), (B, 1), (B, 2), (C, 2), (C, 40), (A, 40), (A, 50), (B, 50), (C, 50)]
        {
            world.rot(replica, sector);
        }
        world.relay_mut(0).relay.nominate(NEW);
        world.await_replica(NEW, ReplicaState::Current);
        world.call(0, Action::ChangeMembers(MemberChange::Add(NEW))).unwrap();
        let image = world.replicas[NEW].image();
        assert!((0..64).all(|sector| (image[sector] == values[sector]) == (sector != 50)));
        world.assert_lost(50);
    });
}

#[test]
fn first_checksums_come_from_a_comparison_of_the_copies() {
    play_filled(&setup(3), |world, values| {
        world.restart_all(|world| {
            world.replicas.iter().for_each(|host| host.hardware().remove_sums());
            [(A, 3), (B, 30)].into_iter().for_each(|(replica, sector)| world.rot(replica, sector));
            world.set_blocked(0, C, true);
        });
        assert_eq!(world.read(0, 2), values[2]);
        // Two copies differ, and neither is believed.
        world.judge.excused |= 1 << 3;
        assert_eq!(world.call(0, Action::Read(3..4)), Err(RequestError::BadBlock));
        world.rejoin(C);
        world.await_copy(A, 3, values[3]);
        world.verify(0, true);
        assert_eq!(world.replicas[B].image(), values);
        world.expect("checksums", |world| {
            world.status().replicas.iter().all(|replica| replica.needs_check.is_none())
        });
        world.run_for(AGES);
        world.restart_all(|world| [A, B].into_iter().for_each(|replica| world.rot(replica, 60)));
        world.await_replica(C, ReplicaState::Current);
        assert_eq!(world.read(0, 60), values[60]);
    });
}

#[test]
fn a_lone_copy_is_believed_if_it_never_had_checksums_but_not_with_old_ones() {
    play_filled(&setup(1), |world, values| {
        world.restart_all(|world| world.replicas[A].hardware().remove_sums());
        assert_eq!(world.read(0, 5), values[5]);
        world.verify(0, true);
        world.run_for(AGES);
        let old = world.replicas[A].hardware().files.clone();
        world.write(5);
        world.restart_all(|world| {
            let mut hardware = world.replicas[A].hardware();
            hardware.rot(5, values[5]);
            hardware.spoil_sums(0);
            hardware.files.sums = old.sums;
        });
        world.assert_lost(5);
        assert_eq!(world.read(0, 6), values[6]);
    });
}
