//! How replicas describe to each other the old blocks that they keep for snapshots.
//!
//! A block that is overwritten is kept for the newest snapshot. It also serves the older ones, back to
//! the last that has the same block kept.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{BlockSums, Blocks, SnapshotId};

/// The blocks of one chunk that are kept for one snapshot.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct KeptLayer {
    pub snapshot: U32,
    pub blocks: U32,
    /// Those whose bytes the replica lacks. Each has the checksum that it should have, or
    /// [`NO_SUM`](crate::NO_SUM).
    pub lost: U32,
    pub sums: BlockSums,
}

/// A step's index for [`Level::KeptBlocks`](crate::Level::KeptBlocks), or for a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LayerIndex {
    pub chunk: u64,
    pub snapshot: SnapshotId,
}

/// What a description of [`Level::KeptBlocks`](crate::Level::KeptBlocks) has in place of a stamp. Its
/// bytes are the whole blocks that are not zeros, in order, with markers for those that are lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LayerContents {
    pub blocks: Blocks,
    pub zeros: Blocks,
}

impl From<u64> for LayerIndex {
    fn from(index: u64) -> Self {
        Self { chunk: u64::from(index as u32), snapshot: SnapshotId((index >> 32) as u32) }
    }
}

impl From<LayerIndex> for u64 {
    fn from(LayerIndex { chunk, snapshot }: LayerIndex) -> Self {
        u64::from(snapshot.0) << 32 | chunk
    }
}

impl From<u64> for LayerContents {
    fn from(stamp: u64) -> Self {
        Self { blocks: stamp as u32, zeros: (stamp >> 32) as u32 }
    }
}

impl From<LayerContents> for u64 {
    fn from(LayerContents { blocks, zeros }: LayerContents) -> Self {
        u64::from(zeros) << 32 | u64::from(blocks)
    }
}
