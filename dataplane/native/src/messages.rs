//! The requests and replies on a connection, and their checksums.

use tercet_checksum::checksum;
use tercet_protocol::{
    CHUNK_BYTES, Epoch, Header, REGION_BYTES, SECTOR_BYTES, SnapshotId, SnapshotQuery,
};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned, transmute};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Read,
    Write {
        fua: bool,
    },
    Zero {
        punch: bool,
        fua: bool,
    },
    Flush,
    /// A relay takes this and `Query` only from its own control thread.
    Map,
    Query(SnapshotQuery),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub id: u64,
    pub command: Command,
    pub offset: u64,
    pub length: u32,
    /// A further piece of what the application asked for at once, which a cap need not count again.
    pub is_continuation: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok,
    Invalid,
    NoQuorum,
    Lost,
    /// No member has an undamaged copy of the range.
    BadBlock,
    /// The replicas' disks were full for longer than the relay waits.
    NoSpace,
    ReadOnly,
    /// The snapshot has been deleted.
    NoSnapshot,
    /// The image is being rolled back or filled, and is no whole moment.
    NotWhole,
    /// The write's data did not have its checksum. Nothing was done.
    Damaged,
    /// An NVMe host's reservation shuts the client out.
    Reserved,
}

impl Status {
    const ALL: [Self; 11] = [
        Self::Ok,
        Self::Invalid,
        Self::NoQuorum,
        Self::Lost,
        Self::BadBlock,
        Self::NoSpace,
        Self::ReadOnly,
        Self::NoSnapshot,
        Self::NotWhole,
        Self::Damaged,
        Self::Reserved,
    ];

    /// An answer's flags, and its cause. Clients know only four values of the flags, and may not
    /// know a cause, so any further error is a cause that narrows one of those.
    fn codes(self) -> (u8, u8) {
        match self {
            Self::Ok => (0, 0),
            Self::Invalid => (1, 0),
            Self::NoQuorum => (2, 0),
            Self::Lost => (3, 0),
            Self::BadBlock => (2, 1),
            Self::NoSpace => (2, 2),
            Self::ReadOnly => (1, 1),
            Self::NoSnapshot => (1, 2),
            Self::NotWhole => (2, 3),
            Self::Damaged => (1, 3),
            Self::Reserved => (1, 4),
        }
    }

    fn from_codes(flags: u8, cause: u8) -> Option<Self> {
        let find = |codes| Self::ALL.into_iter().find(|status| status.codes() == codes);
        find((flags, cause)).or_else(|| find((flags, 0)))
    }
}

/// What a relay knows of lost writes. A write that no flush covered may be gone if it was answered
/// in an epoch before `last_loss`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epochs {
    pub current: Epoch,
    pub last_loss: Epoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// A read's has its data as the payload.
    Answer {
        id: u64,
        status: Status,
        epochs: Epochs,
    },
    Heartbeat {
        is_serving: bool,
        size_bytes: u64,
    },
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Fields {
    kind: u8,
    flags: u8,
    cause: u8,
    unused: u8,
    length: U32,
    id: U64,
    first: U64,
    second: U64,
    payload_checksum: U32,
    header_checksum: U32,
}

/// The part of a header before its checksums.
const CONTENT_BYTES: usize = 32;

/// Which part of a message does not have its checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Damage {
    /// Nobody can tell which request it belongs to.
    Header,
    Payload,
}

#[inline]
fn header_checksum(header: &Header, payload_checksum: u32) -> u32 {
    let [first, second, third, fourth, _]: [U64; 5] = transmute!(*header);
    tercet_checksum::of_header([first, second, third, fourth].map(U64::get), payload_checksum)
}

/// Gives a header its checksums.
#[inline]
pub fn seal(header: Header, payload: &[u8]) -> Header {
    let (fields, sum): (Fields, _) = (transmute!(header), checksum(payload));
    let header_checksum = header_checksum(&header, sum).into();
    transmute!(Fields { payload_checksum: sum.into(), header_checksum, ..fields })
}

/// Checks a message's checksums. It comes before any `decode`.
#[inline]
pub fn verify(header: &Header, payload: &[u8]) -> Result<(), Damage> {
    let fields: Fields = transmute!(*header);
    if fields.header_checksum != header_checksum(header, fields.payload_checksum.get()) {
        Err(Damage::Header)
    } else if fields.payload_checksum != checksum(payload) {
        Err(Damage::Payload)
    } else {
        Ok(())
    }
}

impl Fields {
    fn header(kind: u8, flags: u8, length: u32, [id, first, second]: [u64; 3]) -> Header {
        let (length, id, first, second) = (length.into(), id.into(), first.into(), second.into());
        transmute!(Self { kind, flags, length, id, first, second, ..Self::new_zeroed() })
    }
}

const READ: u8 = 1;
const WRITE: u8 = 2;
const ZERO: u8 = 3;
const FLUSH: u8 = 4;
const MAP: u8 = 5;
const QUERY: u8 = 6;
const ANSWER: u8 = 65;
const HEARTBEAT_KIND: u8 = 66;

const FUA: u8 = 1;
const PUNCH: u8 = 2;
const CONTINUATION: u8 = 128;

impl Command {
    /// The most that one request covers.
    pub fn length_max(self) -> u32 {
        match self {
            Self::Read | Self::Write { .. } => CHUNK_BYTES,
            Self::Zero { .. } | Self::Map => REGION_BYTES,
            Self::Flush => 0,
            Self::Query(query) => query.length_max(),
        }
    }
}

/// The flags, and one word with the ids. 0 is no snapshot's id.
fn encode_query(query: SnapshotQuery) -> (u8, u64) {
    let (flags, ids) = match query {
        SnapshotQuery::Data(id) => (0, [Some(id), None]),
        SnapshotQuery::Salvage(id) => (1, [Some(id), None]),
        SnapshotQuery::Map(id) => (2, [Some(id), None]),
        SnapshotQuery::Changes { older, newer } => (3, [Some(older), newer]),
        SnapshotQuery::Usage => (4, [None, None]),
    };
    let [low, high] = ids.map(|id| u64::from(id.unwrap_or_default().0));
    (flags, high << 32 | low)
}

fn decode_query(flags: u8, ids: u64) -> Option<SnapshotQuery> {
    let [id, newer] = [ids, ids >> 32].map(|id| SnapshotId(id as u32));
    Some(match flags {
        0 => SnapshotQuery::Data(id),
        1 => SnapshotQuery::Salvage(id),
        2 => SnapshotQuery::Map(id),
        3 => SnapshotQuery::Changes { older: id, newer: (newer.0 != 0).then_some(newer) },
        4 => SnapshotQuery::Usage,
        _ => return None,
    })
}

impl Request {
    #[inline]
    pub fn encode(self, payload: &[u8]) -> Header {
        seal(self.content(), payload)
    }

    fn content(self) -> Header {
        let continuation = u8::from(self.is_continuation) * CONTINUATION;
        let (kind, flags) = match self.command {
            Command::Read => (READ, 0),
            Command::Write { fua } => (WRITE, u8::from(fua) * FUA),
            Command::Zero { punch, fua } => (ZERO, u8::from(fua) * FUA + u8::from(punch) * PUNCH),
            Command::Flush => (FLUSH, 0),
            Command::Map => (MAP, 0),
            Command::Query(query) => {
                let (flags, ids) = encode_query(query);
                let words = [self.id, self.offset, ids];
                return Fields::header(QUERY, flags | continuation, self.length, words);
            }
        };
        Fields::header(kind, flags | continuation, self.length, [self.id, self.offset, 0])
    }

    /// For one that is unknown or does not fit the volume, the id to answer with `Invalid`.
    pub fn decode(header: &Header, payload_bytes: usize, volume_bytes: u64) -> Result<Self, u64> {
        let fields: Fields = transmute!(*header);
        let (id, offset, length) = (fields.id.get(), fields.first.get(), fields.length.get());
        let (flags, is_continuation) =
            (fields.flags & !CONTINUATION, fields.flags & CONTINUATION != 0);
        let (fua, punch) = (flags & FUA != 0, flags & PUNCH != 0);
        let command = match fields.kind {
            READ => Command::Read,
            WRITE => Command::Write { fua },
            ZERO => Command::Zero { punch, fua },
            FLUSH => Command::Flush,
            MAP => Command::Map,
            QUERY => Command::Query(decode_query(flags, fields.second.get()).ok_or(id)?),
            _ => return Err(id),
        };
        let request = Self { id, command, offset, length, is_continuation };
        // So a flag or a field that a later version adds is refused, and never ignored.
        let is_understood = request.content()[..CONTENT_BYTES] == header[..CONTENT_BYTES];
        let carried = if matches!(command, Command::Write { .. }) { length } else { 0 };
        let fits = length <= command.length_max()
            && (length > 0 || command == Command::Flush)
            && (offset | u64::from(length)).is_multiple_of(SECTOR_BYTES.into())
            && offset.checked_add(length.into()).is_some_and(|end| end <= volume_bytes);
        (is_understood && fits && payload_bytes == carried as usize).then_some(request).ok_or(id)
    }
}

impl Reply {
    #[inline]
    pub fn encode(self, payload: &[u8]) -> Header {
        seal(self.content(), payload)
    }

    fn content(self) -> Header {
        match self {
            Self::Answer { id, status, epochs } => {
                let (flags, cause) = status.codes();
                let words = [id, epochs.current.0, epochs.last_loss.0];
                let fields: Fields = transmute!(Fields::header(ANSWER, flags, 0, words));
                transmute!(Fields { cause, ..fields })
            }
            Self::Heartbeat { is_serving, size_bytes } => {
                Fields::header(HEARTBEAT_KIND, is_serving.into(), 0, [0, size_bytes, 0])
            }
        }
    }

    pub fn decode(header: &Header) -> Option<Self> {
        let Fields { kind, flags, cause, id, first, second, .. } = transmute!(*header);
        let epochs = Epochs { current: Epoch(first.get()), last_loss: Epoch(second.get()) };
        match kind {
            ANSWER => Some(Self::Answer {
                id: id.get(),
                status: Status::from_codes(flags, cause)?,
                epochs,
            }),
            HEARTBEAT_KIND => {
                Some(Self::Heartbeat { is_serving: flags & 1 == 1, size_bytes: first.get() })
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(status: Status) -> Reply {
        Reply::Answer { id: 7, status, epochs: Epochs::default() }
    }

    #[test]
    fn every_status_survives_the_wire() {
        for reply in Status::ALL.map(answer) {
            assert_eq!(Reply::decode(&reply.encode(&[])), Some(reply));
        }
    }

    #[test]
    fn every_flipped_bit_is_found_in_its_part() {
        let (mut header, mut payload) = (answer(Status::Ok).encode(&[7; 512]), [7; 512]);
        assert_eq!(verify(&header, &payload), Ok(()));
        for bit in 0..header.len() * 8 {
            header[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(verify(&header, &payload), Err(Damage::Header), "bit {bit}");
            header[bit / 8] ^= 1 << (bit % 8);
        }
        for bit in 0..payload.len() * 8 {
            payload[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(verify(&header, &payload), Err(Damage::Payload), "bit {bit}");
            payload[bit / 8] ^= 1 << (bit % 8);
        }
    }

    #[test]
    fn a_client_that_does_not_know_a_cause_still_gets_an_error() {
        for (status, plain) in [
            (Status::BadBlock, Status::NoQuorum),
            (Status::NoSpace, Status::NoQuorum),
            (Status::NotWhole, Status::NoQuorum),
            (Status::ReadOnly, Status::Invalid),
            (Status::NoSnapshot, Status::Invalid),
            (Status::Reserved, Status::Invalid),
        ] {
            let (mut header, plain) = (answer(status).content(), answer(plain));
            header[2] = 0;
            assert_eq!(header, plain.content());
            header[2] = u8::MAX;
            assert_eq!(Reply::decode(&header), Some(plain));
        }
    }
}
