//! Blocks, their checksums, and the marker that stands in an image for a sector that is lost.
//!
//! A marker is part of the data, so it reaches the disk in the same sector write, survives any
//! crash, and travels through a repair like other bytes. A read that meets one fails.

use tercet_checksum::{append, checksum};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{BLOCK_BYTES, CHUNK_BYTES, ChunkHash, Geometry, SECTOR_BYTES, VolumeId};

/// A set of a chunk's blocks. Bit 0 is the first.
pub type Blocks = u32;

/// The most blocks in a chunk.
pub const CHUNK_BLOCKS_MAX: usize = (CHUNK_BYTES / BLOCK_BYTES) as usize;

/// A checksum for each block of a chunk.
pub type BlockSums = [U32; CHUNK_BLOCKS_MAX];

/// Stands for the last saved checksum of a block that has none.
pub const NO_SUM: u32 = 0;

/// Stands for the checksum of a block that no copy could settle after a crash, and that has not been
/// written since. A member that was not there then may still settle it.
pub const AWAITED_SUM: u32 = 1;

pub static ZEROS: [u8; CHUNK_BYTES as usize] = [0; _];

const SECTOR: usize = SECTOR_BYTES as usize;
const TEXT: [u8; 16] = *b"tercet lost data";

pub fn each_block(blocks: Blocks) -> impl Iterator<Item = usize> {
    (0..CHUNK_BLOCKS_MAX).filter(move |index| blocks >> index & 1 == 1)
}

/// The indexes of each run of adjacent blocks.
pub fn runs_of(blocks: Blocks) -> impl Iterator<Item = std::ops::Range<usize>> {
    let mut left = u64::from(blocks);
    std::iter::from_fn(move || {
        let first = (left != 0).then(|| left.trailing_zeros())?;
        let end = first + (left >> first).trailing_ones();
        left &= u64::MAX << end;
        Some(first as usize..end as usize)
    })
}

/// A volume's last block may be short. It counts as filled up with zeros, so that its checksum
/// still holds when the volume grows.
#[inline]
pub fn sum_block(geometry: Geometry, block: &[u8]) -> u32 {
    match geometry.block_bytes() as usize - block.len() {
        0 => checksum(block),
        missing => append(checksum(block), &ZEROS[..missing]),
    }
}

/// One volume's marker. It names the volume and its own offset, so that no file which a client
/// stores, not even another volume's image, is taken for one.
#[derive(Clone, Copy, Debug)]
pub struct Marker([u8; 8]);

impl Marker {
    pub fn of(volume: VolumeId) -> Self {
        Self(volume.heritage())
    }

    /// Makes each sector of `bytes`, which lie at `offset`, a marker. `lost_sum` is the checksum that
    /// their block should have, or [`NO_SUM`].
    pub fn fill(self, bytes: &mut [u8], offset: u64, lost_sum: u32) {
        for (sector, offset) in bytes.chunks_mut(SECTOR).zip((offset..).step_by(SECTOR)) {
            sector.fill(0);
            sector[..16].copy_from_slice(&TEXT);
            sector[16..24].copy_from_slice(&offset.to_le_bytes());
            sector[24..32].copy_from_slice(&self.0);
            sector[32..36].copy_from_slice(&lost_sum.to_le_bytes());
        }
    }

    /// For each sector, the checksum that it names if it is a marker.
    #[inline]
    fn find(self, bytes: &[u8], offset: u64) -> impl Iterator<Item = Option<u32>> {
        let sectors = bytes.as_chunks::<SECTOR>().0.iter().zip((offset..).step_by(SECTOR));
        sectors.map(move |(sector, offset)| {
            (sector[..16] == TEXT
                && sector[16..24] == offset.to_le_bytes()
                && sector[24..32] == self.0)
                .then(|| u32::from_le_bytes([sector[32], sector[33], sector[34], sector[35]]))
        })
    }

    #[inline]
    pub fn is_in(self, bytes: &[u8], offset: u64) -> bool {
        self.find(bytes, offset).any(|marker| marker.is_some())
    }

    /// Makes `own`, a block with the checksum `own_sum`, equal to `theirs`, but for each sector whose
    /// marker there names that checksum. Returns whether it has changed.
    pub fn merge(self, own: &mut [u8], own_sum: Option<u32>, theirs: &[u8], offset: u64) -> bool {
        let sectors = own.chunks_mut(SECTOR).zip(theirs.chunks(SECTOR));
        let mut has_changed = false;
        for ((own, theirs), named) in sectors.zip(self.find(theirs, offset)) {
            if own != theirs && (named.is_none() || named != own_sum) {
                own.copy_from_slice(theirs);
                has_changed = true;
            }
        }
        has_changed
    }

    /// Whether the block holds only markers.
    pub fn fills(self, block: &[u8], offset: u64) -> bool {
        self.find(block, offset).all(|marker| marker.is_some())
    }

    /// The checksum that a block should have, if it holds only markers that name one.
    pub fn lost_sum(self, block: &[u8], offset: u64) -> Option<u32> {
        let first = self.find(block, offset).next()?.filter(|&sum| sum != NO_SUM)?;
        self.find(block, offset).all(|marker| marker == Some(first)).then_some(first)
    }
}

/// What a replica finds when it reads a chunk from its disk.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct ChunkReport {
    pub hash: ChunkHash,
    /// The checksums of the bytes that are there.
    pub found: BlockSums,
    /// For a `known` block, the checksum that it must have. For any other, the last that was saved,
    /// which a write may since have outdated.
    pub recorded: BlockSums,
    pub known: U32,
    pub unreadable: U32,
    /// The blocks that have a marker.
    pub marked: U32,
    /// The blocks that hold only zeros.
    pub zeros: U32,
    /// 1 if the chunk has yet to get its first checksums, as after a migration.
    pub is_unsummed: u8,
}

impl ChunkReport {
    /// The blocks that can be read, and have no marker.
    pub fn usable(&self) -> Blocks {
        !(self.unreadable.get() | self.marked.get())
    }

    /// The blocks whose bytes have the recorded checksum.
    pub fn matching(&self) -> Blocks {
        let matches =
            |index: usize| Blocks::from(self.found[index] == self.recorded[index]) << index;
        (0..CHUNK_BLOCKS_MAX).map(matches).fold(0, |all, block| all | block)
            & !self.unreadable.get()
    }

    /// The blocks that a client may be given.
    pub fn good(&self) -> Blocks {
        self.known.get() & self.matching() & self.usable()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_counts_only_in_its_own_place_and_volume() {
        let (volume, mut block) = (VolumeId([1; 16]), [7; 4096]);
        let find = |volume, block: &[u8], offset| {
            (Marker::of(volume).is_in(block, offset), Marker::of(volume).lost_sum(block, offset))
        };
        Marker::of(volume).fill(&mut block, 8192, 0xabcd);
        assert_eq!(find(volume, &block, 8192), (true, Some(0xabcd)));
        assert_eq!(find(volume.successor([2; 16]), &block, 8192), (true, Some(0xabcd)));
        assert_eq!(find(volume, &block, 4096), (false, None));
        assert_eq!(find(VolumeId([2; 16]), &block, 8192), (false, None));
        block[512..1024].fill(1);
        assert_eq!(find(volume, &block, 8192), (true, None));
        assert_eq!(find(volume, &block[512..1024], 8192 + 512), (false, None));
    }

    #[test]
    fn a_short_block_has_the_sum_that_it_will_have_after_a_growth() {
        let (geometry, mut block) = (Geometry::standard(1 << 20), [0; 4096]);
        block[..1024].fill(9);
        assert_eq!(sum_block(geometry, &block[..1024]), checksum(&block));
    }
}
