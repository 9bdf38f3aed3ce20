//! One step of a repair: the source describes something, and the target matches it.

use xxhash_rust::xxh3::xxh3_128_with_seed;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{FANOUT_MAX, Geometry, RunId};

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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// Its answers carry this.
    pub id: u32,
    pub level: Level,
    /// Of the overview, region or chunk.
    pub index: u64,
}

impl Step {
    /// How long the source's description is. `None` if the step lies outside the volume.
    pub fn description_bytes(self, geometry: Geometry) -> Option<usize> {
        let (count, length): (_, fn(Geometry, u64) -> u64) = match self.level {
            Level::Digests => (geometry.overviews(), |geometry, index| {
                geometry.regions_of(index).count() as u64 * 8
            }),
            Level::Stamps => {
                (geometry.regions(), |geometry, index| geometry.chunks_of(index).count() as u64 * 8)
            }
            Level::Hash => (geometry.chunks(), |_, _| size_of::<ChunkHash>() as u64),
            Level::Bytes => {
                (geometry.chunks(), |geometry, index| geometry.bytes_of(index).count() as u64)
            }
        };
        (self.index < count).then(|| length(geometry, self.index) as usize)
    }

    pub(crate) fn fits(self, geometry: Geometry, description: &[u8]) -> bool {
        self.description_bytes(geometry).is_some_and(|length| {
            description.len() == length || (description.is_empty() && self.level == Level::Bytes)
        })
    }
}

/// Which members of an overview or a region are not known to be equal.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Differences {
    suspect: [u8; FANOUT_MAX / 8],
    /// Of those, the ones that may well be equal, and so are worth a hash before a copy.
    unsure: [u8; FANOUT_MAX / 8],
}

impl Differences {
    pub const NONE: Self = Self { suspect: [0; _], unsure: [0; _] };

    pub fn insert(&mut self, index: usize, is_unsure: bool) {
        self.suspect[index / 8] |= 1 << (index % 8);
        self.unsure[index / 8] |= u8::from(is_unsure) << (index % 8);
    }

    /// Each index, and whether it is unsure.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (u64, bool)> {
        let has = |bits: &[u8], index: usize| bits[index / 8] >> (index % 8) & 1 == 1;
        (0..FANOUT_MAX)
            .filter(move |&index| has(&self.suspect, index))
            .map(move |index| (index as u64, has(&self.unsure, index)))
    }

    pub(crate) fn take_first(&mut self) -> Option<(u64, bool)> {
        let byte = self.suspect.iter().position(|&bits| bits != 0)?;
        let bit = self.suspect[byte].trailing_zeros();
        self.suspect[byte] &= !(1 << bit);
        Some((byte as u64 * 8 + u64::from(bit), self.unsure[byte] >> bit & 1 == 1))
    }
}
