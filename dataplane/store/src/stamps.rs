//! A stamp for each chunk, such that two replicas with equal stamps hold equal bytes.

use std::ops::Range;

use tercet_protocol::{Epoch, Geometry, Rank, Seq};
use xxhash_rust::xxh3::xxh3_64_with_seed;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stamp(pub(crate) u64);

impl Stamp {
    /// The chunk holds only zeros, however it came to.
    pub const ZEROS: Self = Self(0);
    /// Equal to nothing, itself included.
    pub const UNKNOWN: Self = Self(u64::MAX);

    /// Multiples of the golden ratio lie as far apart as any can: the first million epochs have
    /// room for 2^41 writes each before two stamps could meet.
    pub(crate) fn of_write(Rank { epoch, seq }: Rank) -> Self {
        Self(epoch.0.wrapping_mul(0x4f1b_bcdc_bfa5_3e0b).wrapping_add(seq.0) << 1)
    }

    /// The write that it names, if that was one of this epoch.
    pub(crate) fn rank_in(self, epoch: Epoch) -> Option<Rank> {
        let seq = self.0.wrapping_sub(Self::of_write(Rank { epoch, seq: Seq(0) }).0) >> 1;
        (seq < 1 << 41).then_some(Rank { epoch, seq: Seq(seq) })
    }

    /// For bytes of unknown origin, which an epoch's source makes the truth.
    pub(crate) fn adopted_at(start: Rank) -> Self {
        Self(Self::of_write(start).0 | 1)
    }

    /// Unknown or adopted: a different stamp may well stand for the same bytes.
    pub(crate) fn is_vague(self) -> bool {
        self.0 & 1 == 1
    }

    pub(crate) fn list(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks().0.iter().map(|word| Self(u64::from_le_bytes(*word)))
    }

    /// A sum of these follows one change in constant time.
    fn share_of_digest(self, chunk: u64) -> u64 {
        if self == Self::ZEROS { 0 } else { xxh3_64_with_seed(&self.0.to_le_bytes(), chunk) }
    }
}

#[derive(Clone, Debug, Default)]
struct Region {
    /// The region's place among the regions that have ever held anything but zeros, from 1; or 0.
    place: u32,
    digest: u64,
    unknown: u16,
    /// How many of its chunks are not zeros.
    data: u16,
}

#[derive(Debug)]
pub(crate) struct Stamps {
    geometry: Geometry,
    regions: Vec<Region>,
    /// Reserved for all regions at the start, and touched only as they come into use.
    stamps: Vec<Stamp>,
    unknown: u64,
    data: u64,
}

impl Stamps {
    pub(crate) fn of_zeros(geometry: Geometry) -> Self {
        let mut stamps =
            Self { geometry, regions: Vec::new(), stamps: Vec::new(), unknown: 0, data: 0 };
        stamps.grow(geometry);
        stamps
    }

    pub(crate) fn grow(&mut self, geometry: Geometry) {
        self.geometry = geometry;
        self.regions.resize(geometry.regions() as usize, Region::default());
        // Where addresses are scarce, the list grows as it is used instead.
        _ = self.stamps.try_reserve_exact(
            (geometry.regions() * geometry.fanout()) as usize - self.stamps.len(),
        );
    }

    fn place(&self, chunk: u64) -> (usize, usize) {
        (self.geometry.region_of(chunk) as usize, (chunk & (self.geometry.fanout() - 1)) as usize)
    }

    pub(crate) fn get(&self, chunk: u64) -> Stamp {
        let (region, index) = self.place(chunk);
        let place = self.regions[region].place.checked_sub(1);
        place.map_or(Stamp::ZEROS, |place| {
            self.stamps[((place as usize) << self.geometry.fanout_shift) + index]
        })
    }

    /// Returns whether that changed it.
    pub(crate) fn set(&mut self, chunk: u64, stamp: Stamp) -> bool {
        let old = self.get(chunk);
        if old == stamp {
            return false;
        }
        let (region, index) = self.place(chunk);
        let region = &mut self.regions[region];
        if region.place == 0 {
            self.stamps.resize(self.stamps.len() + self.geometry.fanout() as usize, Stamp::ZEROS);
            region.place = (self.stamps.len() >> self.geometry.fanout_shift) as u32;
        }
        self.stamps[((region.place as usize - 1) << self.geometry.fanout_shift) + index] = stamp;
        region.digest = (region.digest.wrapping_sub(old.share_of_digest(chunk)))
            .wrapping_add(stamp.share_of_digest(chunk));
        if old == Stamp::ZEROS {
            (region.data, self.data) = (region.data + 1, self.data + 1);
        } else if stamp == Stamp::ZEROS {
            (region.data, self.data) = (region.data - 1, self.data - 1);
        }
        if stamp == Stamp::UNKNOWN {
            (region.unknown, self.unknown) = (region.unknown + 1, self.unknown + 1);
        } else if old == Stamp::UNKNOWN {
            (region.unknown, self.unknown) = (region.unknown - 1, self.unknown - 1);
        }
        true
    }

    pub(crate) fn are_zeros(&self, mut chunks: Range<u64>) -> bool {
        chunks.all(|chunk| self.get(chunk) == Stamp::ZEROS)
    }

    /// The chunks that hold data and whose stamps are known, in order.
    pub(crate) fn known_data(&self) -> impl Iterator<Item = (u64, Stamp)> {
        let regions = (0..self.geometry.regions()).filter(|&region| self.digest(region) != 0);
        let chunks = regions.flat_map(|region| self.geometry.chunks_of(region));
        chunks
            .map(|chunk| (chunk, self.get(chunk)))
            .filter(|(_, stamp)| ![Stamp::ZEROS, Stamp::UNKNOWN].contains(stamp))
    }

    /// 0 for a region of zeros.
    pub(crate) fn digest(&self, region: u64) -> u64 {
        self.regions[region as usize].digest
    }

    pub(crate) fn has_unknown(&self, region: u64) -> bool {
        self.regions[region as usize].unknown > 0
    }

    /// How many of the region's chunks may hold anything but zeros.
    pub(crate) fn data_chunks(&self, region: u64) -> u64 {
        self.regions[region as usize].data.into()
    }

    pub(crate) fn all_data_chunks(&self) -> u64 {
        self.data
    }

    pub(crate) fn unknown_chunks(&self) -> u64 {
        self.unknown
    }

    /// As they are stored and sent.
    pub(crate) fn bytes_of(&self, region: u64) -> impl Iterator<Item = u8> {
        self.geometry.chunks_of(region).flat_map(|chunk| self.get(chunk).0.to_le_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_epochs_keep_their_stamps_apart() {
        let first = |epoch| Stamp::of_write(Rank { epoch: Epoch(epoch), seq: Seq(0) }).0 >> 1;
        let mut starts: Vec<_> = (0..1_000_000).map(first).chain([1 << 63]).collect();
        starts.sort_unstable();
        assert!(starts.windows(2).all(|pair| pair[1] - pair[0] > 1 << 41));
    }

    #[test]
    fn a_digest_depends_on_the_stamps_and_their_places_alone() {
        let digest_after = |changes: &[(u64, u64)]| {
            let mut stamps = Stamps::of_zeros(Geometry::standard(1 << 20));
            changes.iter().for_each(|&(chunk, stamp)| _ = stamps.set(chunk, Stamp(stamp)));
            stamps.digest(0)
        };
        assert_eq!(digest_after(&[(1, 2), (1, 0)]), 0);
        assert_eq!(digest_after(&[(1, 8), (2, 4), (1, 2)]), digest_after(&[(1, 2), (2, 4)]));
        assert_ne!(digest_after(&[(1, 4), (2, 2)]), digest_after(&[(1, 2), (2, 4)]));
    }
}
