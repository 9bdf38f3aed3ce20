//! The headers of NVMe/TCP's protocol data units.

use arrayvec::ArrayVec;
use tercet_checksum::checksum;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::super::{Command, PART_BYTES};
use super::CAPSULE_DATA_BYTES;

pub(super) const GREETING: u8 = 0;
pub(super) const WELCOME: u8 = 1;
const HOST_TERMINATION: u8 = 2;
const TERMINATION: u8 = 3;
pub(super) const CAPSULE: u8 = 4;
pub(super) const RESPONSE: u8 = 5;
const HOST_DATA: u8 = 6;
pub(super) const DATA: u8 = 7;
pub(super) const READY_TO_TRANSFER: u8 = 9;

const HAS_HEADER_DIGEST: u8 = 1;
const HAS_DATA_DIGEST: u8 = 2;
const IS_LAST: u8 = 4;

pub(super) const DIGEST_BYTES: usize = 4;
/// Of all but a capsule and the first two.
const SHORT_HEADER_BYTES: usize = 24;

/// A header as it is sent, with its digest.
pub(super) type Head = ArrayVec<u8, { SHORT_HEADER_BYTES + DIGEST_BYTES }>;

/// What a connection has negotiated.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    pub header: bool,
    pub data: bool,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Common {
    pub kind: u8,
    pub flags: u8,
    pub header_bytes: u8,
    pub data_offset: u8,
    pub total_bytes: U32,
}

/// The rest of the header of data in either direction, and of a request for it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Part {
    pub command_id: U16,
    pub tag: U16,
    pub offset: U32,
    pub length: U32,
    pub reserved: U32,
}

/// Why a stream cannot be followed, with the specification's status and the wrong field's offset.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("it sent {what}")]
pub(super) struct Fault {
    status: u16,
    field: u32,
    what: &'static str,
}

impl Fault {
    pub(super) const OUT_OF_RANGE: Self =
        Self { status: 4, field: 0, what: "data out of order, or more than was asked for" };
    const HEADER_DIGEST: Self = Self { status: 3, field: 0, what: "a header with a wrong digest" };
    const TOO_LONG: Self = Self { status: 5, field: 0, what: "more data than a PDU may have" };

    pub(super) fn field(field: u32, what: &'static str) -> Self {
        Self { status: 1, field, what }
    }

    pub(super) fn unsupported(field: u32, what: &'static str) -> Self {
        Self { status: 6, field, what }
    }

    /// A termination never has a digest.
    pub(super) fn head(self) -> Head {
        let mut rest = [0; 16];
        rest[..2].copy_from_slice(&self.status.to_le_bytes());
        rest[2..6].copy_from_slice(&self.field.to_le_bytes());
        Digests::default().head(TERMINATION, &rest, 0, false)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Header {
    Capsule { command: Command, data_bytes: usize },
    Data(Part),
    Termination,
}

impl Digests {
    fn flags(self, has_data: bool) -> u8 {
        (u8::from(self.header) * HAS_HEADER_DIGEST)
            | (u8::from(self.data && has_data) * HAS_DATA_DIGEST)
    }

    fn header_bytes(self) -> usize {
        usize::from(self.header) * DIGEST_BYTES
    }

    pub(super) fn data_bytes(self) -> usize {
        usize::from(self.data) * DIGEST_BYTES
    }

    /// `is_last` says that its data ends the command's.
    pub(super) fn head(self, kind: u8, rest: &[u8; 16], data_bytes: usize, is_last: bool) -> Head {
        let (has_data, head_bytes) = (data_bytes > 0, SHORT_HEADER_BYTES + self.header_bytes());
        let tail_bytes = if has_data { data_bytes + self.data_bytes() } else { 0 };
        let common = Common {
            kind,
            flags: self.flags(has_data) | (u8::from(is_last) * IS_LAST),
            header_bytes: SHORT_HEADER_BYTES as u8,
            data_offset: if has_data { head_bytes as u8 } else { 0 },
            total_bytes: ((head_bytes + tail_bytes) as u32).into(),
        };
        let mut head: Head = common.as_bytes().iter().chain(rest).copied().collect();
        if self.header {
            head.extend(checksum(&head).to_le_bytes());
        }
        head
    }

    /// Also returns how many bytes come before its data, which is under 256. `None` until they have.
    pub(super) fn parse(self, bytes: &[u8]) -> Result<Option<(Header, usize)>, Fault> {
        let Ok((common, rest)) = Common::read_from_prefix(bytes) else { return Ok(None) };
        let (header_bytes, data_bytes_max) = match common.kind {
            CAPSULE => (size_of::<Common>() + size_of::<Command>(), CAPSULE_DATA_BYTES),
            HOST_DATA => (SHORT_HEADER_BYTES, PART_BYTES),
            HOST_TERMINATION => return Ok(Some((Header::Termination, 0))),
            _ => return Err(Fault::field(0, "a PDU of a kind that has no place here")),
        };
        if usize::from(common.header_bytes) != header_bytes {
            return Err(Fault::field(2, "a header of the wrong length"));
        }
        let (head_bytes, total) =
            (header_bytes + self.header_bytes(), common.total_bytes.get() as usize);
        if common.flags & (HAS_HEADER_DIGEST | HAS_DATA_DIGEST) != self.flags(total > head_bytes) {
            return Err(Fault::field(1, "other digests than were agreed"));
        }
        let Some(digest) = bytes.get(header_bytes..head_bytes) else { return Ok(None) };
        if self.header && digest != checksum(&bytes[..header_bytes]).to_le_bytes() {
            return Err(Fault::HEADER_DIGEST);
        }
        let (before_data, data_bytes) = match usize::from(common.data_offset) {
            _ if total == head_bytes && common.kind == CAPSULE => (head_bytes, 0),
            offset if offset < head_bytes && total > head_bytes => {
                return Err(Fault::field(3, "data that starts inside its header"));
            }
            offset if total <= offset.max(head_bytes) + self.data_bytes() => {
                return Err(Fault::field(4, "a PDU that is too short for its parts"));
            }
            offset => (offset, total - offset - self.data_bytes()),
        };
        if data_bytes > data_bytes_max {
            return Err(Fault::TOO_LONG);
        }
        let header = if common.kind == CAPSULE {
            let (command, _) = Command::read_from_prefix(rest).expect("the header is whole");
            Header::Capsule { command, data_bytes }
        } else {
            let (part, _) = Part::read_from_prefix(rest).expect("the header is whole");
            if part.length.get() as usize != data_bytes {
                return Err(Fault::field(16, "two different lengths for its data"));
            }
            Header::Data(part)
        };
        Ok((bytes.len() >= before_data).then_some((header, before_data)))
    }
}
