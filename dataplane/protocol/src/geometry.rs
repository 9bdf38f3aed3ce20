//! How a volume divides into chunks, regions and overviews, the three levels that a repair compares.

use std::ops::Range;

use crate::{CHUNK_BYTES, REGION_BYTES, SECTOR_BYTES, VOLUME_BYTES_MAX};

/// The most chunks in a region, and regions in an overview.
pub const FANOUT_MAX: usize = (REGION_BYTES / CHUNK_BYTES) as usize;

/// Real volumes are [`standard`](Self::standard). The simulator's are tiny, with every level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub size_bytes: u64,
    pub chunk_shift: u8,
    pub fanout_shift: u8,
}

impl Geometry {
    pub fn standard(size_bytes: u64) -> Self {
        Self {
            size_bytes,
            chunk_shift: CHUNK_BYTES.ilog2() as u8,
            fanout_shift: FANOUT_MAX.ilog2() as u8,
        }
    }

    pub(crate) fn is_valid(self) -> bool {
        (SECTOR_BYTES.ilog2()..=CHUNK_BYTES.ilog2()).contains(&self.chunk_shift.into())
            && u32::from(self.fanout_shift) <= FANOUT_MAX.ilog2()
    }

    /// `None` unless that size is larger, and one that a volume can have.
    pub fn grown_to(self, size_bytes: u64) -> Option<Self> {
        let is_valid =
            size_bytes <= VOLUME_BYTES_MAX && size_bytes.is_multiple_of(SECTOR_BYTES.into());
        (is_valid && size_bytes > self.size_bytes).then_some(Self { size_bytes, ..self })
    }

    pub fn chunk_bytes(self) -> u64 {
        1 << self.chunk_shift
    }

    pub fn fanout(self) -> u64 {
        1 << self.fanout_shift
    }

    pub fn chunks(self) -> u64 {
        self.size_bytes.div_ceil(self.chunk_bytes())
    }

    pub fn regions(self) -> u64 {
        self.chunks().div_ceil(self.fanout())
    }

    pub fn overviews(self) -> u64 {
        self.regions().div_ceil(self.fanout())
    }

    /// The last chunk may be short.
    pub fn bytes_of(self, chunk: u64) -> Range<u64> {
        chunk << self.chunk_shift..self.size_bytes.min((chunk + 1) << self.chunk_shift)
    }

    pub fn chunks_of(self, region: u64) -> Range<u64> {
        region << self.fanout_shift..self.chunks().min((region + 1) << self.fanout_shift)
    }

    pub fn regions_of(self, overview: u64) -> Range<u64> {
        overview << self.fanout_shift..self.regions().min((overview + 1) << self.fanout_shift)
    }

    pub fn region_of(self, chunk: u64) -> u64 {
        chunk >> self.fanout_shift
    }

    /// For a range that is not empty.
    pub fn chunks_touching(self, bytes: &Range<u64>) -> Range<u64> {
        bytes.start >> self.chunk_shift..((bytes.end - 1) >> self.chunk_shift) + 1
    }

    pub fn regions_touching(self, bytes: &Range<u64>) -> Range<u64> {
        let chunks = self.chunks_touching(bytes);
        self.region_of(chunks.start)..self.region_of(chunks.end - 1) + 1
    }
}
