//! A command and its completion, as they travel.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Status, TRANSFER_BYTES_MAX};

pub(super) const FABRICS: u8 = 0x7f;
const CONNECT: u8 = 1;
const AUTHENTICATION_SEND: u8 = 5;
const AUTHENTICATION_RECEIVE: u8 = 6;
const FUSED: u8 = 0b11;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Command {
    pub(super) opcode: u8,
    flags: u8,
    pub(super) id: U16,
    pub(super) namespace: U32,
    _unused: [u8; 16],
    pub(super) sgl: Sgl,
    words: [U32; 6],
}

const _: () = assert!(size_of::<Command>() == 64);

/// Where a command's data is.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Sgl {
    /// For data in the capsule, its offset there.
    pub address: U64,
    length_and_key: [u8; 7],
    pub kind: u8,
}

impl Sgl {
    pub(super) const IN_CAPSULE: u8 = 0x01;
    pub(super) const KEYED: u8 = 0x40;
    pub(super) const KEYED_TO_INVALIDATE: u8 = 0x4f;
    pub(super) const TRANSPORT: u8 = 0x5a;

    pub(super) fn is_keyed(&self) -> bool {
        matches!(self.kind, Self::KEYED | Self::KEYED_TO_INVALIDATE)
    }

    pub(super) fn length(&self) -> usize {
        let [first, second, third, fourth, ..] = self.length_and_key;
        u32::from_le_bytes([first, second, third, if self.is_keyed() { 0 } else { fourth }])
            as usize
    }

    #[cfg(feature = "verbs")]
    pub(super) fn key(&self) -> u32 {
        let [_, _, _, key @ ..] = self.length_and_key;
        u32::from_le_bytes(key)
    }
}

impl Command {
    /// The specification's dwords 10 to 15.
    pub(super) fn word(&self, number: usize) -> u32 {
        self.words[number - 10].get()
    }

    /// That dword and the next.
    pub(super) fn long_word(&self, number: usize) -> u64 {
        u64::from(self.word(number)) | u64::from(self.word(number + 1)) << 32
    }

    pub(super) fn fabrics_kind(&self) -> Option<u8> {
        (self.opcode == FABRICS).then_some(self.namespace.get() as u8)
    }

    pub fn is_connect(&self) -> bool {
        self.fabrics_kind() == Some(CONNECT)
    }

    pub fn is_authentication(&self) -> bool {
        matches!(self.fabrics_kind(), Some(AUTHENTICATION_SEND | AUTHENTICATION_RECEIVE))
    }

    /// For a Connect.
    pub(super) fn queue_number(&self) -> u16 {
        (self.word(10) >> 16) as u16
    }

    /// For a Connect.
    pub(super) fn queue_depth(&self) -> usize {
        usize::from(self.word(11) as u16) + 1
    }

    /// An opcode's last two bits give its direction, even if it is an unknown one.
    pub(super) fn wants_data(&self) -> bool {
        self.fabrics_kind().unwrap_or(self.opcode) & 0b11 == 0b10 && self.sgl.length() > 0
    }

    /// What any command must satisfy.
    pub(super) fn check(&self) -> Result<(), Status> {
        let is_fused = self.opcode != FABRICS && self.flags & FUSED != 0;
        if is_fused || self.sgl.length() > TRANSFER_BYTES_MAX {
            return Err(Status::INVALID_FIELD);
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Completion {
    pub result: U64,
    pub queue_head: U16,
    pub queue_number: U16,
    pub command_id: U16,
    /// Shifted past the phase bit, which fabrics do not use.
    pub status: U16,
}
