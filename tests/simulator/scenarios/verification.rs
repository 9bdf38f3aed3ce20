//! Images that change behind their replicas' backs.

use std::time::Duration;

use tercet_protocol::Outcome;

use super::{A, B, C, MOMENT, play, setup};
use crate::context::{SECTOR, Value};
use crate::disk::Kind;
use crate::relay_host::Action;
use crate::world::World;

impl World {
    /// Equal stamps no longer mean equal bytes, until `has_rot` is cleared.
    fn rot(&mut self, replica: usize, sector: usize, value: Value) {
        self.judge.has_rot = true;
        let image = &mut self.replicas[replica].hardware().image;
        (image.cached[sector], image.durable[sector]) = (value, value);
    }

    /// Returns the first sector, the links and the outcome of each mismatch.
    fn verify(&mut self, mends: bool) -> Vec<(usize, Vec<usize>, Outcome)> {
        let ended = self.context.count("a verification ended");
        self.relay_mut(0).relay.verify(mends, 1 << 30);
        self.expect("its end", |world| world.context.count("a verification ended") > ended);
        self.judge.mismatches.sort_by_key(|mismatch| mismatch.offset);
        let found = self.judge.mismatches.drain(..);
        found
            .map(|found| {
                (found.offset as usize / SECTOR, found.links.iter().collect(), found.outcome)
            })
            .collect()
    }
}

#[test]
fn a_minority_is_mended_and_a_tie_is_left_alone() {
    play(&setup(3), |world| {
        let values = world.fill();
        world.flush();
        world.run_for(MOMENT);
        for (replica, sector, value) in [(A, 1, 901), (B, 6, 902), (A, 8, 903), (C, 9, 904)] {
            world.rot(replica, sector, value);
        }
        let tie = (8, vec![A, B, C], Outcome::NoMajority);
        for (mends, outcome) in [(false, Outcome::Differs), (true, Outcome::Mended)] {
            assert_eq!(
                world.verify(mends),
                [(0, vec![A], outcome), (6, vec![B], outcome), tie.clone()]
            );
        }
        assert_eq!((world.replicas[A].image()[8], world.replicas[C].image()[9]), (903, 904));
        world.rot(A, 8, values[8]);
        world.rot(C, 9, values[9]);
        world.judge.has_rot = false;
        assert_eq!(world.verify(true), []);
    });
}

#[test]
fn a_chunk_that_is_written_without_pause_is_mended_and_loses_no_write() {
    play(&setup(3), |world| {
        world.fill();
        world.flush();
        world.run_for(MOMENT);
        for round in 0..30 {
            world.rot(round % 3, 1, 900);
            // Few enough that in some rounds the last one meets the mend.
            let count = if round == 0 { 2000 } else { 1 + world.context.below(60) };
            let write = Action::Write { sectors: 0..1, fua: false };
            let writes =
                (0..count).map(|_| world.plan(0, Duration::from_micros(200), write.clone()));
            let last = writes.max().unwrap();
            assert_eq!(world.verify(true), [(0, vec![round % 3], Outcome::Mended)]);
            assert!(round > 0 || !world.is_answered(last), "the mend waited for the writes to end");
            world.answer_to(last).unwrap();
            assert_eq!(world.read(0, 0), last);
            world.run_for(MOMENT);
        }
        world.judge.has_rot = false;
    });
}

#[test]
fn a_source_that_goes_bad_after_its_hash_spoils_no_other_copy() {
    play(&setup(3), |world| {
        let values = world.fill();
        world.flush();
        world.run_for(MOMENT);
        world.rot(C, 0, 901);
        // One chunk in flight, so that A's second read is the fetch.
        world.relay_mut(0).relay.verify(true, 1);
        for is_running in [true, false, true] {
            world.expect("A's reads", |world| {
                world.replicas[A].hardware().is_running(Kind::Read) == is_running
            });
        }
        world.rot(A, 0, 902);
        world.expect("the verdict", |world| !world.judge.mismatches.is_empty());
        assert_eq!(
            (world.judge.mismatches[0].outcome, world.replicas[B].image()[0]),
            (Outcome::NoMajority, values[0])
        );
        world.relay_mut(0).relay.end_verification();
        [A, C].into_iter().for_each(|replica| world.rot(replica, 0, values[0]));
        world.judge.has_rot = false;
    });
}
