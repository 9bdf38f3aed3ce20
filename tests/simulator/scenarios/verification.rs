//! `verify` and the scrub.

use std::time::Duration;

use tercet_protocol::{CheckReason, Outcome, Pass};

use super::{A, AGES, B, C, MOMENT, play, play_filled, setup, setup_with_large_blocks};
use crate::context::SECTOR;
use crate::damage::ROT;
use crate::hardware::Kind;
use crate::relay_host::Action;
use crate::world::World;

impl World {
    /// Returns the first sector, the links and the outcome of each mismatch.
    fn findings(&mut self, mends: bool) -> Vec<(usize, Vec<usize>, Outcome)> {
        let before = self.judge.mismatches.len();
        self.verify(0, mends);
        let found = self.judge.mismatches[before..].iter().filter(|found| found.is_verified);
        let mut found: Vec<_> = found
            .map(|found| {
                (found.offset as usize / SECTOR, found.links.iter().collect(), found.outcome)
            })
            .collect();
        found.sort_by_key(|&(sector, ..)| sector);
        found
    }
}

#[test]
fn checksums_count_before_majorities_and_a_lost_block_is_left_alone() {
    play_filled(&setup(3), |world, values| {
        for (replica, sector) in [(A, 1), (A, 6), (B, 6), (A, 8), (C, 9), (A, 20), (B, 20), (C, 20)]
        {
            world.rot(replica, sector);
        }
        for (mends, outcome) in [(false, Outcome::Differs), (true, Outcome::Mended)] {
            let bad = [(1, vec![A]), (6, vec![A, B]), (8, vec![A]), (9, vec![C])];
            let mut expected = bad.map(|(sector, links)| (sector, links, outcome)).to_vec();
            expected.push((20, vec![A, B, C], Outcome::NoMajority));
            assert_eq!(world.findings(mends), expected);
            assert_eq!(world.replicas[B].image()[6], if mends { values[6] } else { ROT });
        }
        assert_eq!(world.replicas[C].image()[20], ROT);
        world.write(20);
        assert_eq!(world.findings(true), []);
    });
}

#[test]
fn a_block_that_is_written_without_pause_is_mended_and_loses_no_write() {
    play_filled(&setup_with_large_blocks(3), |world, values| {
        for round in 0..30 {
            world.rot(round % 3, 1);
            // Few enough that in some rounds the last one meets the mend.
            let count = if round == 0 { 400 } else { 1 + world.context.below(20) };
            let write = Action::Write { sectors: 0..1, fua: false };
            let writes =
                (0..count).map(|_| world.plan(0, Duration::from_micros(500), write.clone()));
            let last = writes.max().unwrap();
            world.await_copy(round % 3, 1, values[1]);
            assert!(round > 0 || !world.is_answered(last), "the mend waited for the writes to end");
            world.answer_to(last).unwrap();
            world.run_for(MOMENT * 10);
            assert!(world.replicas.iter().all(|host| host.image()[..2] == [last, values[1]]));
        }
    });
}

#[test]
fn a_supplier_that_goes_bad_after_its_survey_spoils_no_other_copy() {
    play_filled(&setup(2), |world, values| {
        world.rot(B, 0);
        // One chunk in flight, so that A's fourth read is the fetch.
        world.relay_mut(0).relay.verify(Pass { mends: true, bytes_per_second: 1, offset: 0 });
        for is_running in [true, false, true, false, true, false, true] {
            world.expect("A's reads", |world| {
                world.replicas[A].hardware().is_running(Kind::Read) == is_running
            });
        }
        world.replicas[A].hardware().rot(0, ROT + 1);
        world.expect("the verdict", |world| !world.judge.mismatches.is_empty());
        assert_eq!(world.judge.mismatches[0].outcome, Outcome::NoMajority);
        world.assert_lost(0);
        assert_eq!((world.replicas[B].image()[0], world.read(0, 1)), (ROT, values[1]));
        world.relay_mut(0).relay.end_verification();
    });
}

#[test]
fn holes_cost_a_verification_no_time_but_bytes_in_one_are_found() {
    play(&setup(3), |world| {
        world.write(40);
        world.replicas[B].hardware().is_device = false;
        world.rot(B, 7);
        let (start, one_chunk_a_second) = (world.context.now(), world.setup.geometry.chunk_bytes());
        world.relay_mut(0).relay.verify(Pass {
            mends: true,
            bytes_per_second: one_chunk_a_second,
            offset: 0,
        });
        world.expect("its end", |world| world.status().verified_bytes.is_none());
        assert!(world.context.now().since(start) < Duration::from_millis(1100));
        assert_eq!(world.replicas[B].image()[7], 0);
    });
}

#[test]
fn a_changed_image_is_remembered_until_a_whole_verification_has_followed_the_change() {
    play_filled(&setup(3), |world, _| {
        let needs_check = |world: &World| world.status().replicas[A].needs_check;
        world.replicas[A].hardware().condition.foreign_changes = 1;
        world.expect("the news", |world| needs_check(world) == Some(CheckReason::Changed));
        let slowly = Pass { mends: true, bytes_per_second: 16 << 10, offset: 0 };
        for (pass, changes) in [(Pass { offset: 1024, ..slowly }, 1), (slowly, 2)] {
            world.relay_mut(0).relay.verify(pass);
            world.replicas[A].hardware().condition.foreign_changes = changes;
            world.run_for(AGES);
            assert_eq!(needs_check(world), Some(CheckReason::Changed));
        }
        world.replicas[A].hardware().condition.foreign_changes = 0;
        world.power_cycle(A);
        world.run_for(AGES);
        assert_eq!(needs_check(world), Some(CheckReason::Changed));
        world.verify(0, true);
        world.expect("the all-clear", |world| needs_check(world).is_none());
    });
}
