//! One pass of inspections over all of a volume's data, for `verify` or for a scrub.

use std::time::Duration;

use super::healing::Check;
use super::inspection::{Inspection, Purpose};
use super::repair::{BURST, BUSY_FOR, STEPS_BUSY, STEPS_IDLE};
use super::walk::Walk;
use super::{LINKS_MAX, Link, Notice, Relay};
use crate::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pass {
    pub mends: bool,
    /// Of data. Holes cost nothing.
    pub bytes_per_second: u64,
    /// Where it starts. Only a pass from 0 ends a replica's need for one.
    pub offset: u64,
}

#[derive(Debug)]
pub(super) struct Verification {
    mends: bool,
    is_whole: bool,
    chunk_cost: Duration,
    next_chunk_at: Instant,
    pub walk: Walk,
    /// Of the snapshots, once the image is done.
    pub checks: Vec<Check>,
    /// The walk's position when `partly` was last brought up to date.
    counted: u64,
    partly: u64,
    /// For each link that has been current throughout, its count of changes at the start.
    pub vouches_for: [Option<u32>; LINKS_MAX],
}

impl Verification {
    /// The link has left, and the rest of what it keeps for snapshots goes unchecked.
    pub(super) fn drop_check_of(&mut self, link: usize) {
        if self.checks.extract_if(.., |check| check.link == link).count() > 0 {
            self.partly = self.partly.max(1);
        }
    }
}

fn is_of_pass(purpose: Purpose) -> bool {
    matches!(purpose, Purpose::Verification { .. })
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// Takes the place of any verification that is under way.
    pub fn verify(&mut self, Pass { mends, bytes_per_second, offset }: Pass) {
        self.end_verification();
        let geometry = self.config.geometry;
        let first_chunk = geometry.block_at(offset).0.min(geometry.chunks());
        let changes_of =
            |link: &Link<P>| (link.is_current() && offset == 0).then_some(link.condition.changes);
        let checked = self.links_where(|link| link.is_current() && !self.snapshots.list.is_empty());
        self.verification = Some(Box::new(Verification {
            mends,
            is_whole: offset == 0,
            chunk_cost: Duration::from_nanos(
                geometry.chunk_bytes() * 1_000_000_000 / bytes_per_second.max(1),
            ),
            next_chunk_at: self.now,
            walk: Walk::new(geometry, first_chunk, None),
            checks: checked.iter().map(|link| Check::new(link, self.now)).collect(),
            counted: first_chunk,
            partly: 0,
            vouches_for: std::array::from_fn(|link| changes_of(self.links.get(link)?)),
        }));
        self.heal_if_needed();
        self.damage.has_overflowed = false;
        if mends {
            // The pass skips holes, which may be among them.
            self.damage.outdate(0..u64::MAX);
        }
        self.review();
    }

    pub fn end_verification(&mut self) {
        self.inspections.retain(|inspection| !is_of_pass(inspection.purpose));
        (self.verification, self.is_holding_writes) = (None, false);
        self.review();
    }

    /// All before this offset has been verified, so a later pass may go on from there.
    pub(super) fn verified_bytes(&self) -> Option<u64> {
        let (walk, geometry) = (&self.verification.as_ref()?.walk, self.config.geometry);
        let open = self.inspections.iter().filter(|inspection| is_of_pass(inspection.purpose));
        let chunk = open.map(|inspection| inspection.chunk).fold(walk.position(geometry), u64::min);
        Some(self.size_bytes().min(chunk * geometry.chunk_bytes()))
    }

    pub(super) fn verification_deadline(&self) -> Option<Instant> {
        Some(self.verification.as_ref()?.next_chunk_at)
    }

    /// A member that left while a chunk was being inspected has not been compared there.
    pub(super) fn note_verified_chunk(&mut self, inspection: &Inspection<P>) {
        let voters = inspection.patients.iter().filter(|&link| self.links[link].is_member).count();
        if let Some(verification) =
            self.verification.as_mut().filter(|_| voters < self.members.len())
        {
            verification.partly = verification.partly.max(1);
        }
    }

    pub(super) fn drive_verification(&mut self) -> bool {
        if !self.has_majority() {
            return false;
        }
        let Some(mut pass) = self.verification.take() else { return false };
        let open_max =
            if self.last_submitted + BUSY_FOR < self.now { STEPS_IDLE } else { STEPS_BUSY };
        let mut worked = false;
        while let Some(chunk) = pass.walk.peek()
            && pass.next_chunk_at <= self.now
            && self.count_inspections(is_of_pass) < open_max
            && self.start_inspection(chunk, Purpose::Verification { mends: pass.mends })
        {
            pass.walk.advance();
            pass.next_chunk_at = pass.next_chunk_at.max(self.now - BURST) + pass.chunk_cost;
            worked = true;
        }
        worked |= self.drive_walk(&mut pass.walk, self.links_where(Link::is_current));
        let position = pass.walk.position(self.config.geometry);
        let passed = position.saturating_sub(std::mem::replace(&mut pass.counted, position));
        if self.count(Link::votes) < self.members.len() {
            pass.partly += passed;
        }
        let is_image_done =
            position >= self.config.geometry.chunks() && self.count_inspections(is_of_pass) == 0;
        worked |= is_image_done && self.drive_checks(&mut pass.checks, pass.chunk_cost);
        if !is_image_done || !pass.checks.is_empty() || self.healing.is_pending() {
            self.verification = Some(pass);
            return worked;
        }
        self.finish_verification(&pass);
        true
    }

    fn finish_verification(&mut self, pass: &Verification) {
        let has_overflowed = self.damage.has_overflowed;
        self.damage.has_more &= has_overflowed || !pass.is_whole;
        // What found no place in the list would be forgotten, unless this pass has mended it.
        let vouches_for = pass.vouches_for.iter().filter(|_| pass.mends || !has_overflowed);
        for (link, &changes) in
            self.links.iter_mut().zip(vouches_for).filter(|(_, changes)| changes.is_some())
        {
            link.tally.note_verified();
            (link.verified_due, link.has_news) = (changes, true);
        }
        self.notices.push_back(Notice::Verified { partly: pass.partly });
        self.review();
    }
}
