//! What a relay must know of a volume's clients before it admits any. It is part of the
//! [table](crate::Snapshots) in the stream, since a successor's catalogue may be behind.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AccessState {
    /// Of the newest access list that a serving relay has had.
    pub revision: u64,
    /// Of that list. Zeros stand for one that shuts nobody out.
    pub digest: [u8; 16],
    /// The last writer, if the volume admits one at a time.
    pub writer: Option<Writer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Writer {
    pub id: [u8; 16],
    /// It has not left, so the next relay waits for it to come back.
    pub is_attached: bool,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct StoredAccess {
    revision: U64,
    digest: [u8; 16],
    /// 0 for no writer, 1 for one that has left, and 2 for one that is attached.
    writer_state: u8,
    writer: [u8; 16],
}

impl StoredAccess {
    pub(crate) fn encode(AccessState { revision, digest, writer }: AccessState) -> Self {
        Self {
            revision: revision.into(),
            digest,
            writer_state: writer.map_or(0, |writer| 1 + u8::from(writer.is_attached)),
            writer: writer.map(|writer| writer.id).unwrap_or_default(),
        }
    }

    pub(crate) fn decode(&self) -> Option<AccessState> {
        let writer = match self.writer_state {
            0 if self.writer == [0; 16] => None,
            state @ (1 | 2) => Some(Writer { id: self.writer, is_attached: state == 2 }),
            _ => return None,
        };
        Some(AccessState { revision: self.revision.get(), digest: self.digest, writer })
    }
}
