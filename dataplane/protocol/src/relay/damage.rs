//! The chunks that are waiting for an inspection, and those that one has left with bad blocks.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::inspection::{Inspection, Purpose};
use super::{LINKS_MAX, Links, Notice, Relay};
use crate::{Blocks, each_block};

/// Beyond this many waiting demands, only those are taken that a read or a repair waits for.
const BACKGROUND_MAX: usize = 64;
const DEMANDS_AT_ONCE: usize = 4;
/// Beyond this many damaged chunks, it takes a verification to find the rest again.
const LISTED_MAX: usize = 4096;
/// The most ranges that a status lists.
const RANGES_MAX: usize = 256;
/// A replica on which demands find this many bad chunks is verified as a whole.
const BAD_CHUNKS_MAX: u32 = 16;
/// How many heartbeats pass before a mend that failed, or was not asked for, is tried.
const RETRY_CHECKS: u32 = 120;

/// A run of blocks that were bad on the same links, and fared the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch {
    pub offset: u64,
    pub length: u32,
    pub links: Links,
    pub outcome: Outcome,
    /// A verification found it, and not a read, a write or a repair.
    pub is_verified: bool,
    /// The mismatch was not known before, or has just been mended.
    pub is_news: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// No mend was asked for, or it did not hold.
    Differs,
    /// And then read again.
    Mended,
    /// No reachable copy has the right checksum or, where there is none, the most votes.
    NoMajority,
}

/// The bad blocks that are known and not mended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DamageStatus {
    /// What no reachable member can supply, and so reads as an error.
    pub lost_bytes: u64,
    /// The first ranges of those, in order.
    pub lost: Vec<Range<u64>>,
    /// The offsets of the first chunks that have any bad block, for [`Relay::inspect`].
    pub chunks: Vec<u64>,
    /// There is more than the relay can keep track of.
    pub has_more: bool,
}

/// What has been found on one link.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub bad_reads: u64,
    pub bad_blocks: u64,
    pub mended_blocks: u64,
    /// Since its last whole verification.
    bad_chunks: u32,
}

impl Tally {
    pub(super) fn wants_verification(&self) -> bool {
        self.bad_chunks >= BAD_CHUNKS_MAX
    }

    pub(super) fn note_verified(&mut self) {
        self.bad_chunks = 0;
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Listed {
    bad: [Blocks; LINKS_MAX],
    lost: Blocks,
    is_due: bool,
}

#[derive(Debug, Default)]
pub(super) struct Damage {
    /// Chunks. The first has the number `first_demand`.
    demands: VecDeque<u64>,
    first_demand: u64,
    listed: BTreeMap<u64, Listed>,
    pub has_more: bool,
    /// A chunk has found no place in the list since the verification began.
    pub has_overflowed: bool,
    /// On all links together.
    pub mended_blocks: u64,
    checks: u32,
}

impl Damage {
    pub(super) fn has_demands(&self) -> bool {
        !self.demands.is_empty()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.listed.is_empty()
    }

    /// Returns the demand's number.
    fn demand(&mut self, chunk: u64) -> u64 {
        let index = self.demands.iter().position(|&other| other == chunk).unwrap_or_else(|| {
            self.demands.push_back(chunk);
            self.demands.len() - 1
        });
        self.first_demand + index as u64
    }

    /// The listed chunks among these are to be inspected again.
    pub(super) fn outdate(&mut self, chunks: Range<u64>) {
        self.listed.range_mut(chunks).for_each(|(_, listed)| listed.is_due = true);
    }

    pub(super) fn forget_link(&mut self, link: usize) {
        for listed in self.listed.values_mut() {
            listed.is_due |= std::mem::take(&mut listed.bad[link]) != 0;
        }
    }

    pub(super) fn bad_blocks_of(&self, link: usize) -> u64 {
        self.listed.values().map(|listed| u64::from(listed.bad[link].count_ones())).sum()
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// Has the chunk at this offset inspected soon, as one that an earlier run found damaged.
    pub fn inspect(&mut self, offset: u64) {
        if offset < self.size_bytes() && self.damage.listed.len() < LISTED_MAX {
            let chunk = self.config.geometry.block_at(offset).0;
            self.damage.listed.entry(chunk).or_default().is_due = true;
            self.status_changed = true;
        }
    }

    /// Returns a number for [`is_inspected`](Self::is_inspected).
    pub(super) fn demand_inspection(&mut self, bytes: &Range<u64>) -> u64 {
        self.has_steps = true;
        let chunks = self.config.geometry.chunks_touching(bytes);
        chunks.map(|chunk| self.damage.demand(chunk)).max().expect("a range is not empty")
    }

    /// For a bad block on these links that nobody waits for.
    pub(super) fn suggest_inspection(&mut self, bytes: &Range<u64>, links: Links) {
        if self.damage.demands.len() < BACKGROUND_MAX {
            self.demand_inspection(bytes);
        } else {
            links.iter().for_each(|link| self.links[link].tally.bad_chunks = BAD_CHUNKS_MAX);
        }
    }

    /// Whether this demand and all before it have been carried out.
    pub(super) fn is_inspected(&self, number: u64) -> bool {
        let is_open = |inspection: &Inspection<P>| matches!(inspection.purpose, Purpose::Demand(open) if open <= number);
        number < self.damage.first_demand && !self.inspections.iter().any(is_open)
    }

    pub(super) fn start_demands(&mut self) -> bool {
        let before = self.inspections.len();
        while let Some(&chunk) = self.damage.demands.front()
            && self.count_inspections(|purpose| matches!(purpose, Purpose::Demand(_)))
                < DEMANDS_AT_ONCE
            && self.start_inspection(chunk, Purpose::Demand(self.damage.first_demand))
        {
            self.damage.demands.pop_front();
            self.damage.first_demand += 1;
        }
        self.inspections.len() > before
    }

    /// Once a heartbeat, and when a link becomes current.
    pub(super) fn review_damage(&mut self) {
        let Damage { listed, demands, checks, .. } = &mut self.damage;
        *checks = checks.wrapping_add(1);
        for (&chunk, listed) in listed {
            let can_mend = listed.bad.iter().any(|bad| bad & !listed.lost != 0);
            listed.is_due |= can_mend && checks.is_multiple_of(RETRY_CHECKS);
            if listed.is_due && demands.len() < BACKGROUND_MAX {
                (listed.is_due, self.has_steps) = (false, true);
                demands.extend((!demands.contains(&chunk)).then_some(chunk));
            }
        }
    }

    /// Counts, lists and reports what an inspection has found.
    pub(super) fn record_inspection(&mut self, inspection: &Inspection<P>) {
        let &Inspection { chunk, purpose, patients, verdict, found_bad, .. } = inspection;
        let all = self.config.geometry.blocks_of(chunk);
        let was_listed = self.damage.listed.remove(&chunk);
        let before = was_listed.unwrap_or_default();
        let is_due = before.is_due || inspection.overwritten != 0;
        let mut after = Listed { lost: all & !verdict.available(), is_due, ..before };
        let mut news = after.lost & !before.lost;
        for link in patients.iter() {
            after.bad[link] = all & !verdict.held[link];
            let (fresh, mended) =
                (found_bad[link] & !before.bad[link], found_bad[link] & !after.bad[link]);
            let tally = &mut self.links[link].tally;
            tally.bad_blocks += u64::from(fresh.count_ones());
            tally.mended_blocks += u64::from(mended.count_ones());
            self.damage.mended_blocks += u64::from(mended.count_ones());
            let is_demand = matches!(purpose, Purpose::Demand(_));
            tally.bad_chunks = tally.bad_chunks.saturating_add((is_demand && fresh != 0).into());
            news |= fresh | mended;
        }
        let is_damaged = after.lost != 0 || after.bad != [0; LINKS_MAX];
        if is_damaged && self.damage.listed.len() < LISTED_MAX {
            self.damage.listed.insert(chunk, after);
        } else if is_damaged {
            (self.damage.has_more, self.damage.has_overflowed) = (true, true);
            for link in patients.iter().filter(|&link| after.bad[link] & !after.lost != 0) {
                self.links[link].tally.bad_chunks = BAD_CHUNKS_MAX;
            }
        }
        self.has_findings |= was_listed.is_some() || news != 0;
        self.report_mismatches(inspection, &after, news);
    }

    fn report_mismatches(&mut self, inspection: &Inspection<P>, after: &Listed, news: Blocks) {
        let (geometry, patients) = (self.config.geometry, inspection.patients);
        let is_verified = matches!(inspection.purpose, Purpose::Verification { .. });
        let found = patients.iter().fold(0, |all, link| all | inspection.found_bad[link]);
        let (whole, mut run) = (geometry.bytes_of(inspection.chunk), None::<Mismatch>);
        for index in each_block(if is_verified { found } else { found & news }) {
            let has = |blocks: Blocks| blocks >> index & 1 == 1;
            let outcome = match () {
                () if has(after.lost) => Outcome::NoMajority,
                () if patients.iter().any(|link| has(after.bad[link])) => Outcome::Differs,
                () => Outcome::Mended,
            };
            let links = patients.iter().filter(|&link| has(inspection.found_bad[link])).collect();
            let offset = whole.start + index as u64 * geometry.block_bytes();
            let length = geometry.block_bytes().min(whole.end - offset) as u32;
            let block =
                Mismatch { offset, length, links, outcome, is_verified, is_news: has(news) };
            match &mut run {
                Some(run)
                    if Mismatch { offset: run.offset + u64::from(run.length), length, ..*run }
                        == block =>
                {
                    run.length += length;
                }
                _ => self.notices.extend(run.replace(block).map(Notice::Mismatch)),
            }
        }
        self.notices.extend(run.map(Notice::Mismatch));
    }

    pub(super) fn damage_status(&self) -> DamageStatus {
        let (geometry, listed) = (self.config.geometry, &self.damage.listed);
        let chunks =
            listed.keys().take(RANGES_MAX).map(|&chunk| geometry.bytes_of(chunk).start).collect();
        let mut status =
            DamageStatus { chunks, has_more: self.damage.has_more, ..DamageStatus::default() };
        for (&chunk, listed) in listed {
            let whole = geometry.bytes_of(chunk);
            for start in each_block(listed.lost)
                .map(|index| whole.start + index as u64 * geometry.block_bytes())
            {
                let end = whole.end.min(start + geometry.block_bytes());
                status.lost_bytes += end - start;
                if let Some(last) = status.lost.last_mut().filter(|last| last.end == start) {
                    last.end = end;
                } else if status.lost.len() < RANGES_MAX {
                    status.lost.push(start..end);
                }
            }
        }
        status
    }
}
