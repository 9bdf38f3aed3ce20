//! One chunk's checksums, and where they lie in the file.

use std::ops::Range;

use tercet_protocol::{
    AWAITED_SUM, BlockSums, Blocks, CHUNK_BLOCKS_MAX, Geometry, NO_SUM, ReplicaId, each_block,
};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::layout::{PAGE_BYTES, Sector};
use crate::{Batch, Stamp};

/// No record straddles two sectors, so a torn write spoils none.
const SECTOR_RECORDS: usize = size_of::<Sector>() / size_of::<ChunkSums>();
const PAGE_RECORDS_MAX: u64 = (PAGE_BYTES / 512) * SECTOR_RECORDS as u64;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct ChunkSums {
    /// In the file, a CRC32C of the replica's id, the chunk's number and the rest of the record.
    check: U32,
    /// The blocks whose sums are known.
    known: U32,
    stamp: U64,
    /// The blocks that were seen to fail their sums, and a digest of what they held. After a crash
    /// that tells them from blocks which were written.
    bad: U32,
    bad_digest: U32,
    /// 1 if the blocks that are not known have never had a sum.
    is_unsummed: U32,
    pub sums: BlockSums,
}

impl ChunkSums {
    pub(crate) const BLANK: Self = Self {
        check: U32::ZERO,
        known: U32::ZERO,
        stamp: U64::new(Stamp::UNKNOWN.0),
        bad: U32::ZERO,
        bad_digest: U32::ZERO,
        is_unsummed: U32::ZERO,
        sums: [U32::new(NO_SUM); CHUNK_BLOCKS_MAX],
    };

    pub(crate) fn of_zeros(zero_sum: u32) -> Self {
        let (known, stamp) = (U32::MAX_VALUE, Stamp::ZEROS.0.into());
        Self { known, stamp, sums: [zero_sum.into(); _], ..Self::BLANK }
    }

    #[inline]
    pub(crate) fn is_for(&self, stamp: Stamp) -> bool {
        self.stamp == stamp.0 && stamp != Stamp::UNKNOWN
    }

    /// The blocks whose sums hold for a chunk with this stamp.
    #[inline]
    pub(crate) fn known(&self, stamp: Stamp) -> Blocks {
        if self.is_for(stamp) { self.known.get() } else { 0 }
    }

    pub(crate) fn is_unsummed(&self, stamp: Stamp) -> bool {
        self.is_for(stamp) && self.is_unsummed != 0
    }

    /// Follows a chunk from one stamp to the next. Sums that did not hold remain as the last saved.
    #[inline]
    pub(crate) fn restamp(&mut self, old: Stamp, new: Stamp, is_unsummed: bool) {
        if !self.is_for(old) {
            (self.known, self.is_unsummed) = (U32::ZERO, u32::from(is_unsummed).into());
            self.sums = self.sums_under(old);
        }
        self.stamp = new.0.into();
    }

    /// A record of another stamp cannot tell that a block has not been written.
    pub(crate) fn sums_under(&self, stamp: Stamp) -> BlockSums {
        let is_void = |sum: U32| sum == AWAITED_SUM && !self.is_for(stamp);
        self.sums.map(|sum| if is_void(sum) { NO_SUM.into() } else { sum })
    }

    /// `None` makes the block's sum unknown.
    #[inline]
    pub(crate) fn set(&mut self, index: usize, sum: Option<u32>) {
        self.sums[index] = sum.unwrap_or(NO_SUM).into();
        self.known =
            (self.known.get() & !(1 << index) | Blocks::from(sum.is_some()) << index).into();
    }

    /// The blocks that a short last chunk lacks will hold zeros once the volume has grown.
    #[cold]
    pub(crate) fn sum_beyond_end(&mut self, present: Blocks, zeros: &Self) {
        each_block(!present).for_each(|index| self.set(index, Some(zeros.sums[index].get())));
    }

    /// For blocks that are about to change. Returns whether any had been seen to be bad.
    #[inline]
    pub(crate) fn forget_bad(&mut self, blocks: Blocks) -> bool {
        let was_bad = self.bad.get() & blocks != 0;
        if was_bad {
            (self.bad, self.bad_digest) = (U32::ZERO, U32::ZERO);
        }
        was_bad
    }

    pub(crate) fn note_bad(&mut self, blocks: Blocks, found: &BlockSums) {
        (self.bad, self.bad_digest) = (blocks.into(), digest(blocks, found).into());
    }

    /// The blocks that were seen to be bad, if they still hold the same bytes.
    pub(crate) fn still_bad(&self, found: &BlockSums) -> Blocks {
        if self.bad_digest == digest(self.bad.get(), found) { self.bad.get() } else { 0 }
    }

    fn check(&self, replica: ReplicaId, chunk: u64) -> u32 {
        let parts = [&replica.0[..], &chunk.to_le_bytes(), &self.as_bytes()[size_of::<U32>()..]];
        parts.into_iter().fold(0, crc32c::crc32c_append)
    }
}

fn digest(blocks: Blocks, found: &BlockSums) -> u32 {
    each_block(blocks)
        .fold(0, |digest, index| crc32c::crc32c_append(digest, found[index].as_bytes()))
}

/// How one replica's records divide into pages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pages {
    replica: ReplicaId,
    pub records: u32,
}

impl Pages {
    /// A tiny geometry gets tiny pages, so that it has several.
    pub(crate) fn new(replica: ReplicaId, geometry: Geometry) -> Self {
        Self { replica, records: geometry.fanout().min(PAGE_RECORDS_MAX) as u32 }
    }

    /// The page, and the place in it.
    #[inline]
    pub(crate) fn place_of(self, chunk: u64) -> (u64, usize) {
        ((chunk as u32 / self.records).into(), (chunk as u32 % self.records) as usize)
    }

    /// For a range that is not empty.
    pub(crate) fn touching(self, chunks: &Range<u64>) -> Range<u64> {
        self.place_of(chunks.start).0..self.place_of(chunks.end - 1).0 + 1
    }

    pub(crate) fn chunks_of(self, page: u64) -> Range<u64> {
        page * u64::from(self.records)..(page + 1) * u64::from(self.records)
    }

    /// Blank if it is damaged, or was written for another place.
    pub(crate) fn decode(self, chunk: u64, page: &[u8]) -> ChunkSums {
        let index = self.place_of(chunk).1;
        let start = index / SECTOR_RECORDS * size_of::<Sector>()
            + index % SECTOR_RECORDS * size_of::<ChunkSums>();
        let record =
            page.get(start..).and_then(|rest| Some(ChunkSums::read_from_prefix(rest).ok()?.0));
        record
            .filter(|record| record.check == record.check(self.replica, chunk))
            .unwrap_or(ChunkSums::BLANK)
    }

    pub(crate) fn encode(self, page: u64, records: &[ChunkSums], batch: &mut Batch) {
        let (mut bytes, mut chunks) = ([0; PAGE_BYTES as usize], self.chunks_of(page));
        for (sector, records) in
            bytes.chunks_mut(size_of::<Sector>()).zip(records.chunks(SECTOR_RECORDS))
        {
            for ((record, place), chunk) in
                records.iter().zip(sector.chunks_mut(size_of::<ChunkSums>())).zip(&mut chunks)
            {
                let check = record.check(self.replica, chunk).into();
                place.copy_from_slice(ChunkSums { check, ..*record }.as_bytes());
            }
        }
        let length = records.len().div_ceil(SECTOR_RECORDS) * size_of::<Sector>();
        batch.push(page * PAGE_BYTES, bytes[..length].iter().copied());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_believed_only_whole_and_in_its_own_place() {
        let pages = Pages::new(ReplicaId([1; 16]), Geometry::standard(1 << 30));
        let (mut records, mut batch) = ([ChunkSums::BLANK; 24], Batch::default());
        records[4].restamp(Stamp::UNKNOWN, Stamp(6), false);
        records[4].set(2, Some(0xabcd));
        pages.encode(3, &records, &mut batch);
        let (offset, page) = batch.pieces().next().unwrap();
        assert_eq!((offset, page.len()), (3 * 4096, 4096));
        // The second record of the second sector. These bytes are format 2.
        assert_eq!(page[512 + 156..][4..16], [4, 0, 0, 0, 6, 0, 0, 0, 0, 0, 0, 0]);
        assert_eq!(page[512 + 156 + 28 + 8..][..4], [0xcd, 0xab, 0, 0]);

        let known =
            |pages: Pages, chunk, page: &[u8], stamp| pages.decode(chunk, page).known(Stamp(stamp));
        assert_eq!(known(pages, 76, page, 6), 4);
        assert_eq!(known(pages, 76, page, 8), 0);
        assert_eq!(known(pages, 100, page, 6), 0);
        assert_eq!(known(Pages { replica: ReplicaId([2; 16]), ..pages }, 76, page, 6), 0);
        for byte in 512 + 156..512 + 2 * 156 {
            let mut page = page.to_vec();
            page[byte] ^= 0x20;
            assert_eq!(known(pages, 76, &page, 6), 0, "byte {byte}");
        }
    }
}
