//! Where things lie in the metadata file, and the sectors that hold the regions' entries.
//!
//! After the superblocks come groups of pages: one that starts with the entries of 63 regions, and
//! then one with the stamps of each. So the file can grow with the volume, and nothing moves.

use std::ops::Range;

use tercet_protocol::{Record, ReplicaId};

use crate::Batch;

pub(crate) const PAGE_BYTES: u64 = 4096;
pub(crate) const SUPERBLOCK_PAGES: u64 = 4;
pub(crate) const GROUP_REGIONS: u64 = 63;

pub(crate) type Sector = [u8; 512];

/// A region's entry is this, or the digest that its page of stamps must have to be believed.
pub(crate) const DIRTY: u64 = u64::MAX;

const ENTRIES_BYTES: usize = GROUP_REGIONS as usize * 8;

pub(crate) fn entries_offset(group: u64) -> u64 {
    (SUPERBLOCK_PAGES + group * (GROUP_REGIONS + 1)) * PAGE_BYTES
}

pub(crate) fn stamps_offset(region: u64) -> u64 {
    entries_offset(region / GROUP_REGIONS) + (1 + region % GROUP_REGIONS) * PAGE_BYTES
}

pub(crate) fn regions_of(group: u64, region_count: u64) -> Range<u64> {
    group * GROUP_REGIONS..region_count.min((group + 1) * GROUP_REGIONS)
}

/// The checksum covers the owner and the place too, so a sector that was written astray fails it.
fn checksum(replica: ReplicaId, group: u64, entries: &[u8]) -> [u8; 8] {
    let parts = [&replica.0[..], &group.to_le_bytes(), entries];
    u64::from(parts.into_iter().fold(0, crc32c::crc32c_append)).to_le_bytes()
}

pub(crate) fn encode_entries(
    replica: ReplicaId,
    group: u64,
    entries: impl Iterator<Item = u64>,
) -> Sector {
    let mut sector = [0; _];
    let (words, sum) = sector.split_at_mut(ENTRIES_BYTES);
    for (word, entry) in words.as_chunks_mut().0.iter_mut().zip(entries) {
        *word = entry.to_le_bytes();
    }
    sum.copy_from_slice(&checksum(replica, group, words));
    sector
}

/// Says that the groups which start after the first `regions` hold only zeros.
pub(crate) fn write_new_groups(regions: u64, record: &Record, batch: &mut Batch) {
    for group in regions.div_ceil(GROUP_REGIONS)..record.geometry.regions().div_ceil(GROUP_REGIONS)
    {
        batch
            .push(entries_offset(group), encode_entries(record.replica, group, std::iter::empty()));
    }
}

/// All are dirty if the sector is damaged.
pub(crate) fn decode_entries(
    replica: ReplicaId,
    group: u64,
    sector: &Sector,
) -> impl Iterator<Item = u64> {
    let (words, sum) = sector.split_at(ENTRIES_BYTES);
    let is_sound = sum == checksum(replica, group, words);
    let entry = move |word: &[u8; 8]| if is_sound { u64::from_le_bytes(*word) } else { DIRTY };
    words.as_chunks().0.iter().map(entry)
}
