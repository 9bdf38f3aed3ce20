//! Finds the blocks of snapshots that a replica has lost, and has the others replace them.
//!
//! Each such block has its own checksum, so a replica checks its own without asking any other.

use std::time::Duration;

use zerocopy::FromBytes;
use zerocopy::little_endian::U64;

use super::query::Query;
use super::repair::BURST;
use super::transfer::Aim;
use super::{Link, Links, Relay};
use crate::{Geometry, Instant, LayerIndex, Level, Violation};

#[derive(Debug, Default)]
pub(super) struct Healing {
    /// Another round is to follow the present one.
    is_due: bool,
    is_running: bool,
    /// The sources and targets that the present round has yet to try.
    pairs: Vec<(usize, usize)>,
}

impl Healing {
    pub(super) fn is_pending(&self) -> bool {
        self.is_due || self.is_running
    }
}

/// A verification's pass over the blocks that one replica keeps.
#[derive(Debug)]
pub(super) struct Check {
    pub link: usize,
    next: LayerIndex,
    pub due_at: Instant,
    pub query: Option<Query>,
    /// What the last answer has read, and the pace has yet to allow for.
    read_bytes: u64,
}

impl Check {
    pub(super) fn new(link: usize, now: Instant) -> Self {
        Self { link, next: 0.into(), due_at: now, query: None, read_bytes: 0 }
    }

    /// The answer has the layer to go on from in place of a stamp.
    pub(super) fn handle_answer(
        &mut self,
        link: usize,
        geometry: Geometry,
        stamp: u64,
        answer: &[u8],
    ) -> Result<(), Violation> {
        self.query.take().expect("the caller found it").handle_answer(link, geometry, answer)?;
        let read_bytes =
            U64::read_from_bytes(answer).ok().filter(|_| LayerIndex::from(stamp) > self.next);
        (self.read_bytes, self.next) =
            (read_bytes.ok_or(Violation::NeverSent)?.get(), stamp.into());
        Ok(())
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    fn links_with_losses(&self) -> Links {
        self.links_where(|link| link.is_current() && link.condition.lost_snapshot_blocks > 0)
    }

    /// Call when a replica has lost more, or another may have what is lost.
    pub(super) fn heal_if_needed(&mut self) {
        if !self.links_with_losses().is_empty() {
            (self.healing.is_due, self.has_steps) = (true, true);
        }
    }

    pub(super) fn drive_healing(&mut self) -> bool {
        if !self.healing.is_pending() || self.has_transfer(Aim::Healing) {
            return false;
        }
        let (sources, targets) = (self.links_where(Link::is_current), self.links_with_losses());
        let Healing { is_due, is_running, pairs } = &mut self.healing;
        if pairs.is_empty() && std::mem::take(is_due) {
            let to = |target| sources.iter().map(move |source| (source, target));
            pairs.extend(targets.iter().flat_map(to).filter(|(source, target)| source != target));
        }
        pairs.retain(|&(source, target)| sources.contains(source) && targets.contains(target));
        *is_running = !pairs.is_empty();
        match pairs.pop() {
            Some((source, target)) => self.start_transfer(Aim::Healing, source, target),
            None => {
                self.pursue_reads();
                self.answer_reads();
                self.status_changed = true;
            }
        }
        true
    }

    /// Asks the next questions, and drops the checks that have ended. Returns whether it did either.
    pub(super) fn drive_checks(&mut self, checks: &mut Vec<Check>, chunk_cost: Duration) -> bool {
        let (geometry, mut worked) = (self.config.geometry, false);
        checks.retain_mut(|check| {
            let chunks =
                std::mem::take(&mut check.read_bytes) as f64 / geometry.chunk_bytes() as f64;
            let cost = Duration::try_from_secs_f64(chunk_cost.as_secs_f64() * chunks);
            check.due_at = check.due_at.max(self.now - BURST) + cost.unwrap_or_default();
            let goes_on = check.next.chunk < geometry.chunks();
            if goes_on && check.query.is_none() && check.due_at <= self.now {
                let links = Links::from_iter([check.link]);
                check.query = Some(self.new_query(Level::KeptCheck, check.next.into(), links));
                worked = true;
            }
            worked |= !goes_on;
            goes_on
        });
        worked
    }
}
