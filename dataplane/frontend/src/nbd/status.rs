//! How a command ended: the error number, and the words that a structured reply adds to it.

use std::fmt;

use tercet_protocol::{RequestError, SECTOR_BYTES};

use super::PAYLOAD_BYTES_MAX;

const EPERM: u32 = 1;
const EIO: u32 = 5;
const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Ok,
    /// A read of no bytes, which unlike other successes may need a structured reply.
    NothingToRead,
    Failed(RequestError),
    /// It failed beyond `tercet attach`, whose log has the cause.
    Logged,
    CutShort,
    WritePastTheEnd,
    PastTheEnd,
    Unaligned,
    TooLong,
    UnknownCommand,
    UnknownFlag,
    FlushWithRange,
    NoContext,
    NothingToMap,
}

impl Status {
    /// `None` if the client must get no reply, since another relay can carry out its request.
    /// Clients send a request again after a hang-up, but pass any error on to their applications.
    pub(super) fn of(error: RequestError) -> Option<Self> {
        (!matches!(error, RequestError::Fenced | RequestError::Superseded))
            .then_some(Self::Failed(error))
    }

    pub(super) fn error_number(self) -> u32 {
        match self {
            Self::Ok | Self::NothingToRead => 0,
            Self::WritePastTheEnd | Self::Failed(RequestError::NoSpace) => ENOSPC,
            Self::Failed(RequestError::ReadOnly | RequestError::Reserved) => EPERM,
            Self::Failed(_) | Self::Logged | Self::CutShort => EIO,
            Self::PastTheEnd
            | Self::Unaligned
            | Self::TooLong
            | Self::UnknownCommand
            | Self::UnknownFlag
            | Self::FlushWithRange
            | Self::NoContext
            | Self::NothingToMap => EINVAL,
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ok | Self::NothingToRead => Ok(()),
            Self::Failed(error) => write!(out, "{error}"),
            Self::Logged => write!(out, "the log of `tercet attach` has the cause"),
            Self::CutShort => write!(out, "the connection ended before the write's data did"),
            Self::WritePastTheEnd | Self::PastTheEnd => {
                write!(out, "the range goes past the end of the volume")
            }
            Self::Unaligned => write!(out, "offset and length must be multiples of {SECTOR_BYTES}"),
            Self::TooLong => {
                write!(out, "a read or write may have at most {} MiB", PAYLOAD_BYTES_MAX >> 20)
            }
            Self::UnknownCommand => write!(out, "the command is not supported"),
            Self::UnknownFlag => write!(out, "a flag is not supported for this command"),
            Self::FlushWithRange => write!(out, "a flush must have offset and length 0"),
            Self::NoContext => {
                write!(
                    out,
                    "select base:allocation or another context for this export in the handshake first"
                )
            }
            Self::NothingToMap => write!(out, "block status needs a length above 0"),
        }
    }
}
