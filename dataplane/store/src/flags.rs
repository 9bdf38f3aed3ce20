//! Dirty flags, and the saving of stamps that clears them.
//!
//! Saved stamps are believed after a crash. So a region's flag is durable before its bytes change,
//! and its bytes and their checksums are durable before its stamps are saved.
//!
//! A crash leaves the data of each flagged region to be reread, but not its holes. So a region's
//! *weight* is the number of its chunks that hold data, and the limit is on the sum of those.

use std::time::Duration;

use tercet_protocol::{Geometry, Instant, ReplicaId};

use crate::Batch;
use crate::layout::{self, DIRTY, GROUP_REGIONS};
use crate::stamps::Stamps;

/// The most regions saved by one write, since a flag may be waiting behind it.
pub(crate) const SAVES_MAX: usize = 64;
/// The room for one write of metadata, so that no buffer for it grows on a core.
pub(crate) const METADATA_WRITE_BYTES: usize = 2 * SAVES_MAX * layout::PAGE_BYTES as usize;
/// A region weighs at least this part of its chunks, which bounds the number of flags.
const WEIGHT_MIN_SHARE: u64 = 128;
/// This part of the limit is freed at a time, so that one sync makes room for many.
const ROOM_SHARE: u64 = 8;
/// One change touches at most this many regions.
const STRADDLED_MAX: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirtyLimits {
    /// The most that a crash leaves to be reread. The changes that reach it may add three regions.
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
    /// What it counts towards the limit. 0 while its flag is down.
    weight: u16,
    /// A chunk has become zeros since it was saved.
    has_new_zeros: bool,
    is_listed: bool,
}

impl Region {
    fn new(entry: u64) -> Self {
        Self {
            entry,
            flag: Flag::Down,
            saving: Saving::Done,
            changed_at: Instant(0),
            changed_before: 0,
            weight: 0,
            has_new_zeros: false,
            is_listed: false,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Flags {
    replica: ReplicaId,
    regions: Vec<Region>,
    /// The regions whose saving is not done, and during a saving some that are.
    unsaved: Vec<u64>,
    /// The regions that the present saving has yet to write. Some may have changed since.
    chosen: Vec<u64>,
    rising: Vec<u64>,
    region_chunks: u64,
    /// Of the regions whose flags are rising or up.
    weight: u64,
    weight_max: u64,
    /// As the last raising left it, which may be beyond the limit, and yet must let its change start.
    weight_granted: u64,
    /// Until then, room is made ahead of the need, since a change has had to wait for it.
    crowded_until: Instant,
    quiet: Duration,
    next_look: Instant,
    groups: Vec<u64>,
}

impl Flags {
    pub(crate) fn new(
        replica: ReplicaId,
        entries: Vec<u64>,
        geometry: Geometry,
        limits: DirtyLimits,
    ) -> Self {
        Self {
            replica,
            unsaved: Vec::with_capacity(entries.len()),
            chosen: Vec::with_capacity(entries.len()),
            rising: Vec::with_capacity(entries.len()),
            groups: Vec::with_capacity(entries.len()),
            regions: entries.into_iter().map(Region::new).collect(),
            region_chunks: geometry.fanout(),
            weight: 0,
            weight_granted: 0,
            weight_max: (limits.max_bytes / geometry.chunk_bytes()).max(geometry.fanout()),
            crowded_until: Instant(0),
            quiet: limits.quiet,
            next_look: Instant(0),
        }
    }

    /// The new regions hold only zeros.
    pub(crate) fn grow(&mut self, regions: usize) {
        self.regions.resize(regions, Region::new(0));
        for list in [&mut self.unsaved, &mut self.chosen, &mut self.rising, &mut self.groups] {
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

    pub(crate) fn has_new_zeros(&self, region: u64) -> bool {
        self.regions[region as usize].has_new_zeros
    }

    pub(crate) fn note_new_zeros(&mut self, region: u64) {
        self.regions[region as usize].has_new_zeros = true;
    }

    pub(crate) fn chosen(&self) -> impl Iterator<Item = u64> {
        self.chosen.iter().copied()
    }

    pub(crate) fn limit_chunks(&self) -> u64 {
        self.weight_max
    }

    /// Whether no more flags may rise.
    pub(crate) fn is_at_limit(&self) -> bool {
        self.weight >= self.weight_max
    }

    /// Whether so many holes have been filled under the flags that no change may start.
    #[inline]
    pub(crate) fn is_over_limit(&self) -> bool {
        self.weight >= self.weight_max.max(self.weight_granted) + self.region_chunks
    }

    /// Whether to save the oldest regions. `is_waiting` says that a change waits for a flag.
    pub(crate) fn needs_room(&mut self, is_waiting: bool, now: Instant) -> bool {
        if is_waiting && self.is_at_limit() {
            self.crowded_until = now + self.quiet;
        }
        let is_nearly_full = self.weight >= self.weight_max - self.weight_max / ROOM_SHARE;
        self.weight > self.weight_max || (is_waiting && is_nearly_full && now < self.crowded_until)
    }

    /// A region keeps its highest weight until it is saved, since a hole may not be durable before.
    pub(crate) fn weigh(&mut self, index: u64, data_chunks: u64) {
        let region = &mut self.regions[index as usize];
        if region.flag != Flag::Down {
            let least = self.region_chunks.div_ceil(WEIGHT_MIN_SHARE).max(region.weight.into());
            let weight = data_chunks.max(least);
            self.weight += weight - u64::from(std::mem::replace(&mut region.weight, weight as u16));
        }
    }

    fn lower(&mut self, index: u64) {
        let region = &mut self.regions[index as usize];
        region.flag = Flag::Down;
        self.weight -= u64::from(std::mem::take(&mut region.weight));
        self.weight_granted = self.weight_granted.min(self.weight);
    }

    /// Records that a region's stamps or bytes change, by an operation numbered below `before`.
    pub(crate) fn note_change(&mut self, index: u64, now: Instant, before: u64) {
        let region = &mut self.regions[index as usize];
        if !std::mem::replace(&mut region.is_listed, true) {
            if self.unsaved.is_empty() {
                self.next_look = now + self.quiet;
            }
            self.unsaved.push(index);
        }
        (region.saving, region.changed_at, region.changed_before) = (Saving::Needed, now, before);
    }

    /// Follow with `write_rising`.
    pub(crate) fn raise(&mut self, index: u64, data_chunks: u64, now: Instant) {
        let region = &mut self.regions[index as usize];
        let before = region.changed_before;
        if region.flag == Flag::Down {
            (region.flag, region.entry) = (Flag::Rising, DIRTY);
            self.weigh(index, data_chunks);
            self.weight_granted = self.weight;
            self.rising.push(index);
            self.note_change(index, now, before);
        }
    }

    /// Where changes are scattered, it also raises the flags of the empty regions that share a sector
    /// with a rising one. They cost no write now, and no rereading after a crash.
    pub(crate) fn raise_empty_neighbours(&mut self, stamps: &Stamps, now: Instant) {
        let count = self.rising.len();
        for index in 0..if count > STRADDLED_MAX { count } else { 0 } {
            let group = self.rising[index] / GROUP_REGIONS;
            for region in layout::regions_of(group, self.regions.len() as u64) {
                if stamps.data_chunks(region) == 0 && self.weight < self.weight_max / 2 {
                    self.raise(region, 0, now);
                }
            }
        }
    }

    pub(crate) fn write_rising(&mut self, batch: &mut Batch) {
        self.groups.extend(self.rising.iter().map(|region| region / GROUP_REGIONS));
        self.write_groups(batch);
    }

    pub(crate) fn finish_rising(&mut self, is_durable: bool) {
        while let Some(region) = self.rising.pop() {
            self.regions[region as usize].flag = Flag::Up;
            if !is_durable {
                self.lower(region);
            }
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
        self.choose(u64::MAX, |region| {
            region.changed_before <= finished && region.changed_at + quiet <= now
        })
    }

    /// Every operation numbered below `finished` has ended. Returns whether it chose any.
    pub(crate) fn choose_oldest(&mut self, finished: u64) -> bool {
        self.unsaved.sort_unstable_by_key(|&region| self.regions[region as usize].changed_before);
        let wanted =
            self.weight_max.div_ceil(ROOM_SHARE) + self.weight.saturating_sub(self.weight_max);
        self.choose(wanted, |region| region.flag == Flag::Up && region.changed_before <= finished)
    }

    /// Only when nothing runs.
    pub(crate) fn choose_all(&mut self) -> bool {
        self.choose(u64::MAX, |_| true)
    }

    fn choose(&mut self, wanted_weight: u64, suits: impl Fn(&Region) -> bool) -> bool {
        self.unlist_saved();
        self.chosen.clear();
        let mut weight = 0;
        for &index in &self.unsaved {
            let region = &mut self.regions[index as usize];
            region.saving = Saving::Needed;
            if weight < wanted_weight && region.flag != Flag::Rising && suits(region) {
                region.saving = Saving::Chosen;
                weight += u64::from(region.weight);
                self.chosen.push(index);
            }
        }
        // Neighbours share the write of their entries.
        self.chosen.sort_unstable();
        !self.chosen.is_empty()
    }

    fn unlist_saved(&mut self) {
        self.unsaved.retain(|&index| {
            let region = &mut self.regions[index as usize];
            region.is_listed = region.saving != Saving::Done;
            region.is_listed
        });
    }

    /// After the sync. The entry vouches for the page, so the two may land in either order.
    pub(crate) fn write_chosen(&mut self, stamps: &Stamps, batch: &mut Batch) {
        while self.groups.len() < SAVES_MAX
            && let Some(index) = self.chosen.pop()
        {
            let region = &mut self.regions[index as usize];
            if region.saving != Saving::Chosen {
                continue;
            }
            (region.saving, region.has_new_zeros) = (Saving::Done, false);
            region.entry = stamps.digest(index);
            if region.entry != 0 {
                batch.push(layout::stamps_offset(index), stamps.bytes_of(index));
            }
            self.lower(index);
            if stamps.digest(index) != 0 || self.groups.last() != Some(&(index / GROUP_REGIONS)) {
                self.groups.push(index / GROUP_REGIONS);
            }
        }
        if self.chosen.is_empty() {
            self.unlist_saved();
        }
        self.write_groups(batch);
    }
}
