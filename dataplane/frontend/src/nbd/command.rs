//! A request's header, and which of the spec's errors it earns.

use tercet_protocol::{REGION_BYTES, RequestError, SECTOR_BYTES};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use super::status::Status;
use super::{Dialect, PAYLOAD_BYTES_MAX};

const REQUEST_MAGIC: u32 = 0x2560_9513;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISC: u16 = 2;
const CMD_FLUSH: u16 = 3;
const CMD_TRIM: u16 = 4;
const CMD_WRITE_ZEROES: u16 = 6;
const CMD_BLOCK_STATUS: u16 = 7;

const FLAG_FUA: u16 = 1;
const FLAG_NO_HOLE: u16 = 2;
const FLAG_REQ_ONE: u16 = 8;

#[derive(Clone, Copy, Debug, FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct RequestHeader {
    magic: U32,
    flags: U16,
    kind: U16,
    pub cookie: U64,
    offset: U64,
    length: U32,
}

/// The part of a request that is still to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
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

/// What a client wants to know of an extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    Data,
    /// The status of at most a region, in one of the connection's contexts.
    Status {
        /// The context's place among those.
        index: u8,
        only_one: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Read(Extent, Query),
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

impl Command {
    /// Whether it has an effect even if nobody takes its reply.
    pub(super) fn is_change(self) -> bool {
        matches!(self, Self::Write { .. } | Self::Zero { .. } | Self::Flush)
    }

    /// How much of the stream still belongs to it.
    pub fn payload_bytes(self) -> usize {
        match self {
            Self::Write { extent, .. } => extent.length as usize,
            Self::Answer { skip, .. } => skip as usize,
            _ => 0,
        }
    }
}

impl RequestHeader {
    /// `None` for garbage, after which the stream cannot be followed.
    pub fn command(&self, volume_bytes: u64, dialect: &Dialect) -> Option<Command> {
        (self.magic == REQUEST_MAGIC).then(|| {
            let skip = if self.kind == CMD_WRITE { self.length.get() } else { 0 };
            self.check(dialect.view.size_bytes(volume_bytes), dialect)
                .unwrap_or_else(|status| Command::Answer { status, skip })
        })
    }

    fn check(&self, size_bytes: u64, dialect: &Dialect) -> Result<Command, Status> {
        let (kind, flags) = (self.kind.get(), self.flags.get());
        let extent = Extent { offset: self.offset.get(), length: self.length.get() };
        let fua = flags & FLAG_FUA != 0;
        let (command, own_flags) = match kind {
            CMD_DISC => return Ok(Command::Disconnect),
            CMD_READ => (Command::Read(extent, Query::Data), 0),
            CMD_WRITE => (Command::Write { extent, fua }, 0),
            // Replicas must stay equal, so a trim is a zeroing and not a hint.
            CMD_TRIM => (Command::Zero { extent, punch: true, fua }, 0),
            CMD_WRITE_ZEROES => {
                (Command::Zero { extent, punch: flags & FLAG_NO_HOLE == 0, fua }, FLAG_NO_HOLE)
            }
            CMD_FLUSH if extent == (Extent { offset: 0, length: 0 }) => (Command::Flush, 0),
            CMD_FLUSH => return Err(Status::FlushWithRange),
            CMD_BLOCK_STATUS if !dialect.contexts.is_empty() => {
                // The reply may cover less than was asked for. The client then asks for the rest.
                let covered = Extent { length: extent.length.min(REGION_BYTES), ..extent };
                let query = Query::Status { index: 0, only_one: flags & FLAG_REQ_ONE != 0 };
                (Command::Read(covered, query), FLAG_REQ_ONE)
            }
            CMD_BLOCK_STATUS => return Err(Status::NoContext),
            _ => return Err(Status::UnknownCommand),
        };
        if flags & !(FLAG_FUA | own_flags) != 0 {
            Err(Status::UnknownFlag)
        } else if dialect.view.is_read_only() && command.is_change() {
            let refusal = Status::Failed(RequestError::ReadOnly);
            Err(if kind == CMD_FLUSH { Status::Ok } else { refusal })
        } else if matches!(kind, CMD_READ | CMD_WRITE) && extent.length > PAYLOAD_BYTES_MAX {
            Err(Status::TooLong)
        } else if extent.offset.checked_add(extent.length.into()).is_none_or(|end| end > size_bytes)
        {
            let is_write = matches!(kind, CMD_WRITE | CMD_WRITE_ZEROES);
            Err(if is_write { Status::WritePastTheEnd } else { Status::PastTheEnd })
        } else if !(extent.offset | u64::from(extent.length)).is_multiple_of(SECTOR_BYTES.into()) {
            Err(Status::Unaligned)
        } else if extent.length == 0 && kind != CMD_FLUSH {
            let status = match kind {
                CMD_READ => Status::NothingToRead,
                CMD_BLOCK_STATUS => Status::NothingToMap,
                _ => Status::Ok,
            };
            Ok(Command::Answer { status, skip: 0 })
        } else {
            Ok(command)
        }
    }
}
