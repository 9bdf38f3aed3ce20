//! Dirty flags, and the saving of stamps that clears them.
//!
//! Saved stamps are believed after a crash. So a region's flag is durable before its bytes change,
//! and its bytes and their checksums are durable before its stamps are saved.

use std::time::Duration;

use tercet_protocol::{Instant, ReplicaId};

use crate::Batch;
use crate::layout::{self, DIRTY, GROUP_REGIONS};
use crate::stamps::Stamps;

/// The most regions saved by one write, since a flag may be waiting behind it.
pub(crate) const SAVES_MAX: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirtyLimits {
    /// The most that a crash leaves to be reread. A write that straddles regions may add one.
    pub max_bytes: u64,
    /// How long a region goes unchanged before its flag is cleared.
    pub quiet: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flag {
    /// Or not known to be durable.
    Down,
    Rising,
    Up,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Saving {
    Done,
    Needed,
    /// To be saved after the next sync, unless it changes first.
    Chosen,
}

#[derive(Clone, Debug)]
struct Region {
    /// As it was last written.
    entry: u64,
    flag: Flag,
    saving: Saving,
    changed_at: Instant,
    /// Every operation that changed it has a lower number.
    changed_before: u64,
}

impl Region {
    fn new(entry: u64) -> Self {
        Self {
            entry,
            flag: Flag::Down,
            saving: Saving::Done,
            changed_at: Instant(0),
            changed_before: 0,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Flags {
    replica: ReplicaId,
    regions: Vec<Region>,
    /// Those whose saving is not done.
    unsaved: Vec<u64>,
    rising: Vec<u64>,
    /// Rising or up.
    raised: u64,
    raised_max: u64,
    quiet: Duration,
    next_look: Instant,
    groups: Vec<u64>,
}

impl Flags {
    pub(crate) fn new(
        replica: ReplicaId,
        entries: Vec<u64>,
        region_bytes: u64,
        limits: DirtyLimits,
    ) -> Self {
        Self {
            replica,
            unsaved: Vec::with_capacity(entries.len()),
            rising: Vec::with_capacity(entries.len()),
            groups: Vec::with_capacity(entries.len()),
            regions: entries.into_iter().map(Region::new).collect(),
            raised: 0,
            raised_max: (limits.max_bytes / region_bytes).max(1),
            quiet: limits.quiet,
            next_look: Instant(0),
        }
    }

    /// The new regions hold only zeros.
    pub(crate) fn grow(&mut self, regions: usize) {
        self.regions.resize(regions, Region::new(0));
        for list in [&mut self.unsaved, &mut self.rising, &mut self.groups] {
            list.reserve(regions - list.len());
        }
    }

    pub(crate) fn is_up(&self, region: u64) -> bool {
        self.regions[region as usize].flag == Flag::Up
    }

    /// Only these can hold bytes that are not durable.
    pub(crate) fn raised(&self) -> Vec<u64> {
        self.unsaved.iter().copied().filter(|&region| self.is_up(region)).collect()
    }

    pub(crate) fn quiet(&self) -> Duration {
        self.quiet
    }

    pub(crate) fn chosen(&self) -> impl Iterator<Item = u64> {
        self.unsaved
            .iter()
            .copied()
            .filter(|&region| self.regions[region as usize].saving == Saving::Chosen)
    }

    pub(crate) fn is_at_limit(&self) -> bool {
        self.raised >= self.raised_max
    }

    /// Its stamps or its bytes change, by an operation numbered below `before`.
    pub(crate) fn note_change(&mut self, index: u64, now: Instant, before: u64) {
        let region = &mut self.regions[index as usize];
        if region.saving == Saving::Done {
            if self.unsaved.is_empty() {
                self.next_look = now + self.quiet;
            }
            self.unsaved.push(index);
        }
        (region.saving, region.changed_at, region.changed_before) = (Saving::Needed, now, before);
    }

    /// Follow with `write_rising`.
    pub(crate) fn raise(&mut self, index: u64, now: Instant) {
        let region = &mut self.regions[index as usize];
        let before = region.changed_before;
        if region.flag == Flag::Down {
            (region.flag, region.entry) = (Flag::Rising, DIRTY);
            self.raised += 1;
            self.rising.push(index);
            self.note_change(index, now, before);
        }
    }

    pub(crate) fn write_rising(&mut self, batch: &mut Batch) {
        self.groups.extend(self.rising.iter().map(|region| region / GROUP_REGIONS));
        self.write_groups(batch);
    }

    pub(crate) fn finish_rising(&mut self, is_durable: bool) {
        for region in self.rising.drain(..) {
            self.regions[region as usize].flag = if is_durable { Flag::Up } else { Flag::Down };
            self.raised -= u64::from(!is_durable);
        }
    }

    fn write_groups(&mut self, batch: &mut Batch) {
        self.groups.sort_unstable();
        self.groups.dedup();
        for group in self.groups.drain(..) {
            let regions = layout::regions_of(group, self.regions.len() as u64);
            let entries = regions.map(|region| self.regions[region as usize].entry);
            let sector = layout::encode_entries(self.replica, group, entries);
            batch.push(layout::entries_offset(group), sector);
        }
    }

    pub(crate) fn next_look(&self) -> Option<Instant> {
        (!self.unsaved.is_empty()).then_some(self.next_look)
    }

    /// Every operation numbered below `finished` has ended. Returns whether it chose any.
    pub(crate) fn choose_quiet(&mut self, now: Instant, finished: u64) -> bool {
        let quiet = self.quiet;
        self.next_look = now + quiet / 2;
        self.choose(usize::MAX, |region| {
            region.changed_before <= finished && region.changed_at + quiet <= now
        })
    }

    /// A quarter of the limit, so that one sync makes room for many. Only when nothing runs.
    pub(crate) fn choose_oldest(&mut self) -> bool {
        self.unsaved.sort_unstable_by_key(|&region| self.regions[region as usize].changed_before);
        self.choose(self.raised_max.div_ceil(4) as usize, |region| region.flag == Flag::Up)
    }

    /// Only when nothing runs.
    pub(crate) fn choose_all(&mut self) -> bool {
        self.choose(usize::MAX, |_| true)
    }

    fn choose(&mut self, count_max: usize, suits: impl Fn(&Region) -> bool) -> bool {
        let mut count = 0;
        for &index in &self.unsaved {
            let region = &mut self.regions[index as usize];
            let is_chosen = count < count_max && region.flag != Flag::Rising && suits(region);
            region.saving = if is_chosen { Saving::Chosen } else { Saving::Needed };
            count += usize::from(is_chosen);
        }
        count > 0
    }

    /// After the sync. The entry vouches for the page, so the two may land in either order.
    pub(crate) fn write_chosen(&mut self, stamps: &Stamps, batch: &mut Batch) {
        self.unsaved.retain(|&index| {
            let region = &mut self.regions[index as usize];
            if region.saving != Saving::Chosen || self.groups.len() == SAVES_MAX {
                return true;
            }
            self.raised -= u64::from(region.flag == Flag::Up);
            (region.saving, region.flag) = (Saving::Done, Flag::Down);
            region.entry = stamps.digest(index);
            if region.entry != 0 {
                batch.push(layout::stamps_offset(index), stamps.bytes_of(index));
            }
            self.groups.push(index / GROUP_REGIONS);
            false
        });
        self.write_groups(batch);
    }
}
