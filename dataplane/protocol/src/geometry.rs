//! How a volume divides into blocks, which have checksums, and into chunks, regions and overviews,
//! the three levels that a repair compares.

use std::ops::Range;

use crate::{
    BLOCK_BYTES, Blocks, CHUNK_BLOCKS_MAX, CHUNK_BYTES, REGION_BYTES, SECTOR_BYTES,
    VOLUME_BYTES_MAX,
};

/// The most chunks in a region, and regions in an overview.
pub const FANOUT_MAX: usize = (REGION_BYTES / CHUNK_BYTES) as usize;

/// Real volumes are [`standard`](Self::standard). The simulator's are tiny, with every level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub size_bytes: u64,
    pub block_shift: u8,
    pub chunk_shift: u8,
    pub fanout_shift: u8,
}

impl Geometry {
    pub fn standard(size_bytes: u64) -> Self {
        Self {
            size_bytes,
            block_shift: BLOCK_BYTES.ilog2() as u8,
            chunk_shift: CHUNK_BYTES.ilog2() as u8,
            fanout_shift: FANOUT_MAX.ilog2() as u8,
        }
    }

    pub fn is_valid(self) -> bool {
        let block_shift = u32::from(self.block_shift);
        (SECTOR_BYTES.ilog2()..=BLOCK_BYTES.ilog2()).contains(&block_shift)
            && (block_shift..=block_shift + CHUNK_BLOCKS_MAX.ilog2())
                .contains(&self.chunk_shift.into())
            && u32::from(self.fanout_shift) <= FANOUT_MAX.ilog2()
    }

    /// `None` unless that size is larger, and one that a volume can have.
    pub fn grown_to(self, size_bytes: u64) -> Option<Self> {
        let is_valid =
            size_bytes <= VOLUME_BYTES_MAX && size_bytes.is_multiple_of(SECTOR_BYTES.into());
        (is_valid && size_bytes > self.size_bytes).then_some(Self { size_bytes, ..self })
    }

    pub fn block_bytes(self) -> u64 {
        1 << self.block_shift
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

    /// The blocks of a chunk that a range touches.
    #[inline]
    pub fn blocks_touching(self, chunk: u64, bytes: &Range<u64>) -> Blocks {
        let whole = self.bytes_of(chunk);
        let (start, end) = (bytes.start.max(whole.start), bytes.end.min(whole.end));
        if start >= end {
            return 0;
        }
        let [first, last] = [start, end - 1].map(|at| (at - whole.start) >> self.block_shift);
        Blocks::MAX << first & Blocks::MAX >> (u64::from(Blocks::BITS) - 1 - last)
    }

    pub fn blocks_of(self, chunk: u64) -> Blocks {
        self.blocks_touching(chunk, &self.bytes_of(chunk))
    }

    /// The chunk that holds a byte, and the index of its block there.
    #[inline]
    pub fn block_at(self, offset: u64) -> (u64, usize) {
        (
            offset >> self.chunk_shift,
            ((offset & (self.chunk_bytes() - 1)) >> self.block_shift) as usize,
        )
    }

    /// The whole blocks that a range touches. The volume's last block may be short.
    #[inline]
    pub fn whole_blocks(self, bytes: &Range<u64>) -> Range<u64> {
        let mask = self.block_bytes() - 1;
        bytes.start & !mask..self.size_bytes.min((bytes.end + mask) & !mask)
    }

    pub fn chunks_of(self, region: u64) -> Range<u64> {
        region << self.fanout_shift..self.chunks().min((region + 1) << self.fanout_shift)
    }

    pub fn regions_of(self, overview: u64) -> Range<u64> {
        overview << self.fanout_shift..self.regions().min((overview + 1) << self.fanout_shift)
    }

    pub fn region_bytes(self) -> u64 {
        self.chunk_bytes() * self.fanout()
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
