//! A request's header, and which of the spec's errors it earns.

use tercet_protocol::{RequestError, SECTOR_BYTES};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use super::PAYLOAD_BYTES_MAX;

const REQUEST_MAGIC: u32 = 0x2560_9513;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISC: u16 = 2;
const CMD_FLUSH: u16 = 3;
const CMD_TRIM: u16 = 4;
const CMD_WRITE_ZEROES: u16 = 6;

const FLAG_FUA: u16 = 1;
const FLAG_NO_HOLE: u16 = 2;

/// The error field of a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Status {
    #[default]
    Ok = 0,
    Io = 5,
    Invalid = 22,
    NoSpace = 28,
}

impl From<RequestError> for Status {
    fn from(_: RequestError) -> Self {
        Self::Io
    }
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct RequestHeader {
    magic: U32,
    flags: U16,
    kind: U16,
    pub cookie: U64,
    offset: U64,
    length: U32,
}

/// The part of a request that is still to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Extent {
    pub offset: u64,
    pub length: u32,
}

impl Extent {
    /// Splits off the first `length` bytes.
    pub(super) fn take(&mut self, length: u32) -> Self {
        let taken = Self { offset: self.offset, length };
        *self = Self { offset: self.offset + u64::from(length), length: self.length - length };
        taken
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Command {
    Read(Extent),
    Write {
        extent: Extent,
        fua: bool,
    },
    Zero {
        extent: Extent,
        punch: bool,
        fua: bool,
    },
    Flush,
    /// Nothing to do but to skip its payload, which keeps the framing, and to reply.
    Answer {
        status: Status,
        skip: u32,
    },
    Disconnect,
}

impl RequestHeader {
    /// `None` for garbage, after which the stream cannot be followed.
    pub(super) fn command(&self, size_bytes: u64) -> Option<Command> {
        (self.magic == REQUEST_MAGIC).then(|| {
            let skip = if self.kind == CMD_WRITE { self.length.get() } else { 0 };
            self.check(size_bytes).unwrap_or_else(|status| Command::Answer { status, skip })
        })
    }

    fn check(&self, size_bytes: u64) -> Result<Command, Status> {
        let (kind, flags) = (self.kind.get(), self.flags.get());
        let extent = Extent { offset: self.offset.get(), length: self.length.get() };
        let fua = flags & FLAG_FUA != 0;
        let (command, past_the_end) = match kind {
            CMD_DISC => return Ok(Command::Disconnect),
            CMD_READ => (Command::Read(extent), Status::Invalid),
            CMD_WRITE => (Command::Write { extent, fua }, Status::NoSpace),
            // Replicas must stay equal, so a trim is a zeroing and not a hint.
            CMD_TRIM => (Command::Zero { extent, punch: true, fua }, Status::Invalid),
            CMD_WRITE_ZEROES => {
                (Command::Zero { extent, punch: flags & FLAG_NO_HOLE == 0, fua }, Status::NoSpace)
            }
            CMD_FLUSH if extent == (Extent { offset: 0, length: 0 }) => {
                (Command::Flush, Status::Invalid)
            }
            _ => return Err(Status::Invalid),
        };
        let allowed_flags =
            if kind == CMD_WRITE_ZEROES { FLAG_FUA | FLAG_NO_HOLE } else { FLAG_FUA };
        let is_too_long = matches!(kind, CMD_READ | CMD_WRITE) && extent.length > PAYLOAD_BYTES_MAX;
        if flags & !allowed_flags != 0 || is_too_long {
            Err(Status::Invalid)
        } else if extent.offset.checked_add(extent.length.into()).is_none_or(|end| end > size_bytes)
        {
            Err(past_the_end)
        } else if !(extent.offset | u64::from(extent.length)).is_multiple_of(SECTOR_BYTES.into()) {
            Err(Status::Invalid)
        } else if extent.length == 0 && kind != CMD_FLUSH {
            Ok(Command::Answer { status: Status::Ok, skip: 0 })
        } else {
            Ok(command)
        }
    }
}
