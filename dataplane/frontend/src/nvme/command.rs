//! A command and its completion, as they travel.

use tercet_memory::Buffer;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{DISCOVERY_TRANSFER_BYTES_MAX, PART_BYTES, Status, TRANSFER_BYTES_MAX};

pub(super) const FABRICS: u8 = 0x7f;
pub(super) const GET_LOG_PAGE: u8 = 0x02;
pub(super) const DISCOVERY_LOG: u8 = 0x70;
const CONNECT: u8 = 1;
const AUTHENTICATION_SEND: u8 = 5;
const AUTHENTICATION_RECEIVE: u8 = 6;

/// A command's place in a fused pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fuse {
    None,
    First,
    Second,
    Reserved,
}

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

    /// For one of the kind `IN_CAPSULE`, with all the data that the capsule had.
    pub(super) fn data_in_capsule(&self, data: Option<Buffer>) -> Result<Buffer, Status> {
        // Stores need a payload to start on a page.
        (self.address == 0).then_some(()).ok_or(Status::SGL_OFFSET)?;
        let data = data.filter(|data| data.len() >= self.length()).ok_or(Status::SGL_LENGTH)?;
        Ok(data.slice(0..self.length()))
    }

    /// The length of the part of the data that starts there.
    pub(super) fn part_bytes(&self, start: usize) -> usize {
        PART_BYTES.min(self.length() - start)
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

    pub(super) fn fuse(&self) -> Fuse {
        let bits = if self.opcode == FABRICS { 0 } else { self.flags & 0b11 };
        [Fuse::None, Fuse::First, Fuse::Second, Fuse::Reserved][usize::from(bits)]
    }

    /// What an admin command's length must satisfy. Only a log page may have several parts.
    pub(super) fn check_admin_length(&self) -> Result<(), Status> {
        let bytes_max = match (self.opcode, self.word(10) as u8) {
            (GET_LOG_PAGE, DISCOVERY_LOG) => DISCOVERY_TRANSFER_BYTES_MAX,
            (GET_LOG_PAGE, _) => TRANSFER_BYTES_MAX,
            _ => PART_BYTES,
        };
        match self.sgl.length() {
            length if length > bytes_max => Err(Status::INVALID_FIELD),
            length if length > PART_BYTES && length as u64 != self.log_bytes() => {
                Err(Status::SGL_LENGTH)
            }
            _ => Ok(()),
        }
    }

    /// For a Get Log Page.
    pub(super) fn log_bytes(&self) -> u64 {
        4 * ((u64::from(self.word(10) >> 16) | u64::from(self.word(11) as u16) << 16) + 1)
    }

    /// The admin command that asks for only the part of this one's data that starts there.
    pub(super) fn admin_part(mut self, start: usize) -> Self {
        if self.sgl.length() > PART_BYTES {
            let length = self.sgl.part_bytes(start) as u32;
            let offset = self.long_word(12).saturating_add(start as u64);
            self.words[0] = (self.word(10) & 0xffff | (length / 4 - 1) << 16).into();
            self.words[1] = (self.word(11) & !0xffff).into();
            [self.words[2], self.words[3]] = [offset as u32, (offset >> 32) as u32].map(U32::new);
            self.sgl.length_and_key[..4].copy_from_slice(&length.to_le_bytes());
        }
        self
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
