//! The questions that a relay asks about a part of an image, and their answers. In a repair, the
//! source describes something and the target matches it.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_128_with_seed;
use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{
    Bitmap, BlockSums, Blocks, ChunkReport, Geometry, KeptLayer, LayerIndex, RunId, SNAPSHOTS_MAX,
    Snapshots,
};

pub type ChunkHash = [u8; 16];

/// Seeded by the relay's run, which no client knows, so none can write data that collides.
pub fn hash_chunk(run: RunId, data: &[u8]) -> ChunkHash {
    xxh3_128_with_seed(data, u128::from_le_bytes(run.0) as u64).to_le_bytes()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// A digest for each region of an overview. The target answers with [`Differences`].
    Digests,
    /// A stamp for each chunk of a region. The target answers with [`Differences`].
    Stamps,
    /// A chunk's hash and stamp. The target takes the stamp if its own bytes hash the same.
    Hash,
    /// A chunk's bytes and stamp, or no bytes for zeros. The target takes both.
    Bytes,
    /// As `Bytes`, with markers in place of the blocks that the source lacks. The target keeps a
    /// sector if its block has the checksum which that sector's marker names.
    Salvage,
    /// The [`Contents`] of an overview.
    Regions,
    /// The [`Contents`] of a region.
    Chunks,
    /// A [`ChunkReport`].
    Sums,
    /// A chunk's bytes, unchecked, or no bytes if its stamp says zeros.
    Raw,
    /// The [`Blocks`] of a chunk in which a write may need new space.
    Holes,
    /// As `Stamps`, followed by the [`ListedSums`] of chunks that hold data. The target takes stamp and
    /// checksums for those that it had before a crash.
    StampsAndSums,
    /// The table of snapshots. The target drops those of its own that are not in it.
    Deletions,
    /// The same. The target also keeps blocks for those that it lacks, which are its own once it joins.
    Table,
    /// A digest of what is kept in each region of an overview. The target answers with [`Differences`].
    KeptRegions,
    /// The same for each chunk of a region.
    KeptChunks,
    /// Each [`KeptLayer`] of a chunk, oldest first. The target answers with the ids of those in which
    /// it lacks something.
    KeptList,
    /// The bytes of one layer; see [`LayerContents`](crate::LayerContents).
    KeptBlocks,
    /// The replica checks some of what it keeps from a layer on, and answers how many bytes it read.
    KeptCheck,
}

impl Level {
    pub(crate) const ALL: [Self; 18] = {
        use Level::*;
        [
            Digests,
            Stamps,
            Hash,
            Bytes,
            Salvage,
            Regions,
            Chunks,
            Sums,
            Raw,
            Holes,
            StampsAndSums,
            Deletions,
            Table,
            KeptRegions,
            KeptChunks,
            KeptList,
            KeptBlocks,
            KeptCheck,
        ]
    };

    /// Whether it is about the blocks that are kept for snapshots.
    pub fn is_of_kept(self) -> bool {
        use Level::*;
        matches!(self, KeptRegions | KeptChunks | KeptList | KeptBlocks | KeptCheck)
    }

    pub fn is_of_snapshots(self) -> bool {
        self.is_of_kept() || self.is_of_table()
    }

    pub fn is_of_table(self) -> bool {
        matches!(self, Self::Deletions | Self::Table)
    }

    /// Whether only a current replica may describe it, and only a repair's target match it.
    pub(crate) fn is_of_repair(self) -> bool {
        self.is_comparison() || self == Self::Hash || self.is_copy() || self.is_of_table()
    }

    /// Whether its target answers with [`Differences`].
    pub(crate) fn is_comparison(self) -> bool {
        matches!(self, Self::Digests | Self::Stamps | Self::StampsAndSums)
    }

    pub fn is_copy(self) -> bool {
        matches!(self, Self::Bytes | Self::Salvage)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// The step's answers carry this.
    pub id: u32,
    pub level: Level,
    /// Of the overview, region or chunk.
    pub index: u64,
}

impl Step {
    /// How long the description is at most. `None` if the step lies outside the volume.
    pub fn description_bytes(self, geometry: Geometry) -> Option<usize> {
        let count = match self.level {
            Level::Digests | Level::Regions | Level::KeptRegions => geometry.overviews(),
            Level::Stamps | Level::StampsAndSums | Level::Chunks | Level::KeptChunks => {
                geometry.regions()
            }
            _ => geometry.chunks(),
        };
        let length = |range: Range<u64>| (range.end - range.start) as usize;
        let unit = if matches!(self.level, Level::KeptBlocks | Level::KeptCheck) {
            LayerIndex::from(self.index).chunk
        } else {
            self.index
        };
        (unit < count).then(|| match self.level {
            Level::Digests => length(geometry.regions_of(self.index)) * 8,
            Level::Stamps => length(geometry.chunks_of(self.index)) * 8,
            Level::StampsAndSums => {
                length(geometry.chunks_of(self.index)) * (8 + size_of::<ListedSums>())
            }
            Level::Hash => size_of::<ChunkHash>(),
            Level::Bytes | Level::Salvage | Level::Raw => length(geometry.bytes_of(self.index)),
            Level::Regions | Level::Chunks => size_of::<Contents>(),
            Level::Sums => size_of::<ChunkReport>(),
            Level::Holes => size_of::<Blocks>(),
            _ => self.snapshot_bytes(geometry, SNAPSHOTS_MAX),
        })
    }

    /// How long a description of snapshots is at most, if there are so many.
    pub fn snapshot_bytes(self, geometry: Geometry, snapshots: usize) -> usize {
        match self.level {
            Level::KeptRegions => geometry.regions_of(self.index).count() * 8,
            Level::KeptChunks => geometry.chunks_of(self.index).count() * 8,
            Level::KeptList => snapshots.max(1) * size_of::<KeptLayer>(),
            Level::KeptBlocks => geometry.chunk_bytes() as usize,
            Level::KeptCheck => size_of::<u64>(),
            _ => Snapshots::bytes_max(snapshots),
        }
    }

    pub(crate) fn fits(self, geometry: Geometry, description: &[u8]) -> bool {
        let may_be_zeros = self.level.is_copy() || self.level == Level::Raw;
        self.description_bytes(geometry).is_some_and(|length| match self.level {
            Level::StampsAndSums => self.split_sums(geometry, description).is_some(),
            Level::Deletions | Level::Table => {
                Snapshots::decode(description).is_some_and(|(_, rest)| rest.is_empty())
            }
            Level::KeptList => {
                description.len() <= length
                    && description.len().is_multiple_of(size_of::<KeptLayer>())
            }
            Level::KeptBlocks => {
                description.len() <= length
                    && description.len().is_multiple_of(geometry.block_bytes() as usize)
            }
            _ => description.len() == length || (description.is_empty() && may_be_zeros),
        })
    }

    /// The two parts of a description of [`Level::StampsAndSums`]. `None` unless it lists chunks of the
    /// region, in order.
    pub fn split_sums(
        self,
        geometry: Geometry,
        description: &[u8],
    ) -> Option<(&[u8], &[ListedSums])> {
        let count = geometry.chunks_of(self.index).count();
        let (stamps, rest) = description.split_at_checked(count * 8)?;
        let sums = <[ListedSums]>::ref_from_bytes(rest).ok()?;
        let indexes = sums.iter().map(|listed| usize::from(listed.index.get())).chain([count]);
        indexes.is_sorted_by(|first, second| first < second).then_some((stamps, sums))
    }
}

/// The checksums of all of one chunk's blocks.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct ListedSums {
    /// The chunk's place in its region.
    pub index: U16,
    pub sums: BlockSums,
}

/// Which members of an overview or a region are not known to be equal.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Differences {
    pub suspect: Bitmap,
    /// Of those, the ones that may well be equal, and so are worth a hash before a copy.
    pub unsure: Bitmap,
    /// Of those, the ones that are zeros on the source. They free space, and so go first.
    pub zeros: Bitmap,
}

impl Differences {
    pub const NONE: Self =
        Self { suspect: Bitmap::EMPTY, unsure: Bitmap::EMPTY, zeros: Bitmap::EMPTY };
}

/// What the members of an overview or a region hold.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Contents {
    /// The members that may hold anything but zeros, by their stamps or by the file system.
    pub data: Bitmap,
    /// The members whose checksums a crash has left in doubt.
    pub doubt: Bitmap,
}

impl Contents {
    pub const NONE: Self = Self { data: Bitmap::EMPTY, doubt: Bitmap::EMPTY };
}
