//! The multiplexer's own messages. Their headers start with a zero byte, which no channel's may.

use tercet_checksum::checksum;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, transmute};

use crate::{Error, Header};

/// Running totals of one direction of a channel, which wrap around.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Amount {
    pub messages: u32,
    pub bytes: u32,
}

impl Amount {
    #[inline]
    pub(super) fn with(self, bytes: usize) -> Self {
        Self {
            messages: self.messages.wrapping_add(1),
            bytes: self.bytes.wrapping_add(bytes as u32),
        }
    }

    #[inline]
    pub(super) fn since(self, earlier: Self) -> Self {
        Self {
            messages: self.messages.wrapping_sub(earlier.messages),
            bytes: self.bytes.wrapping_sub(earlier.bytes),
        }
    }

    #[inline]
    pub(super) fn is_within(self, limit: Self) -> bool {
        self.messages <= limit.messages && self.bytes <= limit.bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Frame {
    /// The messages that follow are this channel's, which has had `sent` before them.
    Switch {
        channel: u32,
        sent: Amount,
    },
    /// The channel's receiver has taken this much in all.
    Credit {
        channel: u32,
        taken: Amount,
    },
    Close {
        channel: u32,
    },
    Heartbeat,
    /// The payload, which has this checksum, is for the control thread.
    Note {
        payload_checksum: u32,
    },
    /// The channel's receiver has neighbours that suffer from its load.
    Yield {
        channel: u32,
        with_rests: bool,
    },
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Fields {
    zero: u8,
    kind: u8,
    unused: [u8; 22],
    subject: U32,
    messages: U32,
    bytes: U32,
    /// Of all that comes before it. A damaged switch would give a write to another volume.
    checksum: U32,
}

const CHECKED_BYTES: usize = size_of::<Header>() - size_of::<U32>();

const SWITCH: u8 = 1;
const CREDIT: u8 = 2;
const CLOSE: u8 = 3;
const HEARTBEAT: u8 = 4;
const NOTE: u8 = 5;
const YIELD: u8 = 6;
const YIELD_WITH_RESTS: u8 = 7;

#[inline]
pub(super) fn is_frame(header: &Header) -> bool {
    header[0] == 0
}

impl Frame {
    pub(super) fn encode(self) -> Header {
        let (kind, subject, Amount { messages, bytes }) = match self {
            Self::Switch { channel, sent } => (SWITCH, channel, sent),
            Self::Credit { channel, taken } => (CREDIT, channel, taken),
            Self::Close { channel } => (CLOSE, channel, Amount::default()),
            Self::Heartbeat => (HEARTBEAT, 0, Amount::default()),
            Self::Note { payload_checksum } => (NOTE, payload_checksum, Amount::default()),
            Self::Yield { channel, with_rests } => {
                (if with_rests { YIELD_WITH_RESTS } else { YIELD }, channel, Amount::default())
            }
        };
        let [subject, messages, bytes, unset] = [subject, messages, bytes, 0].map(U32::new);
        let mut fields =
            Fields { zero: 0, kind, unused: [0; _], subject, messages, bytes, checksum: unset };
        fields.checksum = checksum(&fields.as_bytes()[..CHECKED_BYTES]).into();
        transmute!(fields)
    }

    pub(super) fn decode(header: &Header) -> Result<Self, Error> {
        let fields: Fields = transmute!(*header);
        if fields.checksum.get() != checksum(&header[..CHECKED_BYTES]) {
            return Err(Error::Malformed("a header whose CRC32C is wrong"));
        }
        let channel = fields.subject.get();
        let amount = Amount { messages: fields.messages.get(), bytes: fields.bytes.get() };
        Ok(match fields.kind {
            SWITCH => Self::Switch { channel, sent: amount },
            CREDIT => Self::Credit { channel, taken: amount },
            CLOSE => Self::Close { channel },
            HEARTBEAT => Self::Heartbeat,
            NOTE => Self::Note { payload_checksum: fields.subject.get() },
            YIELD => Self::Yield { channel, with_rests: false },
            YIELD_WITH_RESTS => Self::Yield { channel, with_rests: true },
            _ => return Err(Error::Malformed("a frame of an unknown kind")),
        })
    }
}
