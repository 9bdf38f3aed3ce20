//! Sets of an overview's regions, or of a region's chunks.

use std::ops::{BitAnd, BitOr};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::FANOUT_MAX;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(transparent)]
pub struct Bitmap([u8; FANOUT_MAX / 8]);

impl Bitmap {
    pub const EMPTY: Self = Self([0; _]);

    pub fn set(&mut self, index: usize, is_in: bool) {
        self.0[index / 8] |= u8::from(is_in) << (index % 8);
    }

    pub(crate) fn contains(&self, index: u64) -> bool {
        self.0[index as usize / 8] >> (index % 8) & 1 == 1
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = u64> {
        (0..FANOUT_MAX as u64).filter(|&index| self.contains(index))
    }

    pub(crate) fn first(&self) -> Option<u64> {
        let byte = self.0.iter().position(|&bits| bits != 0)?;
        Some(byte as u64 * 8 + u64::from(self.0[byte].trailing_zeros()))
    }

    pub(crate) fn take_first(&mut self) -> Option<u64> {
        self.first().inspect(|&index| self.0[index as usize / 8] &= !(1 << (index % 8)))
    }
}

impl BitOr for Bitmap {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] | other.0[index]))
    }
}

impl BitAnd for Bitmap {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] & other.0[index]))
    }
}
