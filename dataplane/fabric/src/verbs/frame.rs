//! What travels in a SEND, and what comes back in a completion.

use tercet_memory::{BUFFER_BYTES_MAX, SMALL_BUFFER_BYTES};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::credits::Grants;
use super::resources::CqSlot;
use crate::{Error, Header};

pub(super) const FRAME_BYTES: usize = size_of::<Frame>();
/// The most that is ever sent inline, frame included.
pub(super) const INJECT_BYTES_MAX: usize = 256;
/// The largest payload that goes straight into a posted receive.
pub(super) const EAGER_BYTES_MAX: usize = SMALL_BUFFER_BYTES;

/// Only carries grants.
pub(super) const CREDIT: u8 = 1;
/// The payload, if any, follows the frame.
pub(super) const EAGER: u8 = 2;
/// A [`Source`] follows the frame, and the receiver fetches the payload with an RDMA READ.
pub(super) const RENDEZVOUS: u8 = 3;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Frame {
    pub kind: u8,
    pub grants: Grants,
    pub payload_bytes: U32,
    pub header: Header,
}

const _: () = assert!(FRAME_BYTES == 48, "the smallest inline limit of any card");

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Source {
    pub address: U64,
    pub key: U32,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Content {
    Credit,
    Eager { length: usize },
    Rendezvous { source: Source, length: usize },
}

impl Frame {
    /// `rest` is what came after the frame.
    pub(super) fn content(&self, rest: &[u8]) -> Result<Content, Error> {
        let length = self.payload_bytes.get() as usize;
        match (self.kind, Source::read_from_bytes(rest)) {
            (CREDIT, _) => Ok(Content::Credit),
            (EAGER, _) if rest.len() == length => Ok(Content::Eager { length }),
            (RENDEZVOUS, Ok(source)) if (1..=BUFFER_BYTES_MAX).contains(&length) => {
                Ok(Content::Rendezvous { source, length })
            }
            _ => Err(Error::Malformed("a frame of unknown kind or wrong length")),
        }
    }
}

/// All that a failed completion can be trusted to say, so it names the request fully.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WorkId {
    pub cq_slot: u8,
    pub generation: u32,
    pub is_receive: bool,
    /// The request's place in its queue, counted modulo 2^16.
    pub number: u16,
}

impl WorkId {
    pub(super) fn new(cq_slot: &CqSlot, is_receive: bool, number: u64) -> Self {
        Self {
            cq_slot: cq_slot.index,
            generation: cq_slot.generation,
            is_receive,
            number: number as u16,
        }
    }

    pub(super) fn encode(self) -> u64 {
        u64::from(self.generation) << 32
            | u64::from(self.cq_slot) << 24
            | u64::from(self.is_receive) << 16
            | u64::from(self.number)
    }

    pub(super) fn decode(id: u64) -> Self {
        Self {
            generation: (id >> 32) as u32,
            cq_slot: (id >> 24) as u8,
            is_receive: id >> 16 & 1 == 1,
            number: id as u16,
        }
    }
}
