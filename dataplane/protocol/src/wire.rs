//! Messages as bytes: a 40-byte header that is inline on every card, and an optional payload.

pub(crate) use tercet_checksum::checksum;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, transmute};

use crate::{
    Durability, Epoch, Fault, FaultKind, Level, Members, Progress, Promise, Rank, Record,
    RelayName, ReplicaId, RunId, Seq, Standing, Step, StoredRecord, Terms,
};

pub type Header = [u8; 40];

/// What follows a header.
#[derive(Debug)]
pub enum Body<'a, P> {
    Empty,
    /// Block data. The sender keeps a reference instead of copying.
    Shared(&'a P),
    /// A few bytes of control information, to be copied.
    Bytes(&'a [u8]),
}

impl<P: AsRef<[u8]>> Body<'_, P> {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Empty => &[],
            Self::Shared(payload) => payload.as_ref(),
            Self::Bytes(bytes) => bytes,
        }
    }
}

/// A message that a correct peer on a correct network never sends.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("a message header failed its CRC32C")]
    HeaderChecksum,
    #[error("a payload failed its CRC32C")]
    PayloadChecksum,
    #[error("a message of kind {0} is malformed or unknown")]
    Malformed(u8),
    #[error("a message of kind {0} came at the wrong time or from the wrong epoch")]
    Unexpected(u8),
    #[error("write {got} came where write {expected} was due")]
    OutOfOrder { expected: u64, got: u64 },
    #[error("{length} bytes at offset {offset} are not whole sectors inside the volume")]
    Range { offset: u64, length: u32 },
    #[error("an answer covers something that was never sent")]
    NeverSent,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    // From the relay.
    Promise { promise: Promise, last_served: Epoch, takeover: bool, size_bytes: u64 },
    Begin { position: Seq },
    Write { seq: Seq, offset: u64, flush: bool },
    Zero { seq: Seq, offset: u64, length: u32, punch: bool, flush: bool },
    Flush { seq: Seq },
    Read { id: u64, offset: u64, length: u32 },
    Map { id: u64, offset: u64, length: u32 },
    Probe,
    Members { seq: Seq, members: Box<Members> },
    Describe(Step),
    Match { step: Step, stamp: u64 },
    Join(Box<Terms>),
    // From a replica.
    Report(Box<Report>),
    Refusal(Refusal),
    Ack(Progress),
    Data { id: u64 },
    Fault(Fault),
    Stepped { id: u32, stamp: u64 },
    Heartbeat,
}

/// A replica's answer to a promise that it has stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Report {
    pub record: Record,
    pub standing: Standing,
    pub unknown_chunks: u64,
}

/// A replica's answer to a promise that it will not give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub promised: Epoch,
    /// Another relay holds the volume, so a higher epoch would not help.
    pub claimed: bool,
}

/// The part of a header that every kind has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    /// The low half of the epoch. The promise binds a connection to the whole of it.
    pub epoch: u32,
    /// The low half of the relay's read round, which replicas echo.
    pub round: u32,
}

impl Envelope {
    pub(crate) fn new(epoch: Epoch, round: u64) -> Self {
        Self { epoch: epoch.0 as u32, round: round as u32 }
    }

    pub(crate) fn is_of(self, epoch: Epoch) -> bool {
        self.epoch == epoch.0 as u32
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Fields {
    kind: u8,
    flags: u8,
    reserved: U16,
    epoch: U32,
    first: U64,
    second: U64,
    length: U32,
    round: U32,
    payload_checksum: U32,
    header_checksum: U32,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Candidate {
    name: RelayName,
    run: RunId,
    size_bytes: U64,
}

const PROMISE: u8 = 1;
const BEGIN: u8 = 2;
const WRITE: u8 = 3;
const ZERO: u8 = 4;
const FLUSH: u8 = 5;
const READ: u8 = 6;
const PROBE: u8 = 7;
const MEMBERS: u8 = 8;
const DESCRIBE: u8 = 9;
const MATCH: u8 = 10;
const JOIN: u8 = 11;
const MAP: u8 = 12;
const REPORT: u8 = 65;
const REFUSAL: u8 = 66;
const ACK: u8 = 67;
const DATA: u8 = 68;
const FAULT: u8 = 69;
const STEPPED: u8 = 70;
const HEARTBEAT: u8 = 71;

const FAULT_KINDS: [FaultKind; 3] = [FaultKind::Full, FaultKind::Disk, FaultKind::Protocol];
const LEVELS: [Level; 4] = [Level::Digests, Level::Stamps, Level::Hash, Level::Bytes];
const FAULT_TEXT_BYTES_MAX: usize = 1024;

impl Message {
    /// Hands a message without block data to `send`, which says whether it had room.
    #[inline(never)]
    pub(crate) fn send<P>(
        &self,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        let mut send_with = |bytes: &[u8]| {
            let body = if bytes.is_empty() { Body::Empty } else { Body::Bytes(bytes) };
            send(&self.header(envelope, checksum(bytes)), body)
        };
        match self {
            &Self::Promise { promise: Promise { name, run, .. }, size_bytes, .. } => {
                send_with(Candidate { name, run, size_bytes: size_bytes.into() }.as_bytes())
            }
            Self::Members { members, .. } => send_with(members.as_bytes()),
            Self::Join(terms) => send_with(terms.members.as_bytes()),
            Self::Report(report) => send_with(StoredRecord::encode(&report.record).as_bytes()),
            Self::Fault(Fault { text, .. }) => {
                send_with(&text.as_bytes()[..text.len().min(FAULT_TEXT_BYTES_MAX)])
            }
            _ => send_with(&[]),
        }
    }

    /// As whole words, in the layout of [`Fields`]: reading back narrow stores would stall the core.
    #[inline(always)]
    pub(crate) fn header(&self, envelope: Envelope, payload_checksum: u32) -> Header {
        let (kind, flags, first, second, length) = self.parts();
        let halves = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let start = u32::from(kind) | u32::from(flags[0]) << 8 | u32::from(flags[1]) << 9;
        let (start, end) = (halves(start, envelope.epoch), halves(length, envelope.round));
        let sum = tercet_checksum::of_header([start, first, second, end], payload_checksum);
        transmute!([start, first, second, end, halves(payload_checksum, sum)].map(u64::to_le_bytes))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn unexpected(&self) -> Violation {
        Violation::Unexpected(self.parts().0)
    }

    #[inline(always)]
    fn parts(&self) -> (u8, [bool; 2], u64, u64, u32) {
        const NONE: [bool; 2] = [false; 2];
        let level = |step: Step| [step.level as u8 & 1 != 0, step.level as u8 & 2 != 0];
        match *self {
            Self::Promise { promise, last_served, takeover, .. } => {
                (PROMISE, [takeover, false], promise.epoch.0, last_served.0, 0)
            }
            Self::Begin { position } => (BEGIN, NONE, position.0, 0, 0),
            Self::Write { seq, offset, flush } => (WRITE, [flush, false], seq.0, offset, 0),
            Self::Zero { seq, offset, length, punch, flush } => {
                (ZERO, [flush, punch], seq.0, offset, length)
            }
            Self::Flush { seq } => (FLUSH, NONE, seq.0, 0, 0),
            Self::Read { id, offset, length } => (READ, NONE, id, offset, length),
            Self::Map { id, offset, length } => (MAP, NONE, id, offset, length),
            Self::Probe => (PROBE, NONE, 0, 0, 0),
            Self::Members { seq, .. } => (MEMBERS, NONE, seq.0, 0, 0),
            Self::Describe(step) => (DESCRIBE, level(step), step.index, 0, step.id),
            Self::Match { step, stamp } => (MATCH, level(step), step.index, stamp, step.id),
            Self::Join(ref terms) => {
                (JOIN, [terms.durability == Durability::Always, terms.is_source], 0, 0, 0)
            }
            Self::Report(ref report) => {
                let Standing { rank, intact } = report.standing;
                (REPORT, [intact, false], rank.seq.0, report.unknown_chunks, 0)
            }
            Self::Stepped { id, stamp } => (STEPPED, NONE, 0, stamp, id),
            Self::Heartbeat => (HEARTBEAT, NONE, 0, 0, 0),
            Self::Refusal(Refusal { promised, claimed }) => {
                (REFUSAL, [claimed, false], promised.0, 0, 0)
            }
            Self::Ack(Progress { applied, durable }) => {
                (ACK, [durable.is_some(), false], applied.0, durable.unwrap_or_default().0, 0)
            }
            Self::Data { id } => (DATA, NONE, id, 0, 0),
            Self::Fault(Fault { kind, .. }) => (FAULT, NONE, kind as u64, 0, 0),
        }
    }

    /// Checks both checksums. A `Write` or `Data` that comes out has a payload that is not empty.
    #[inline(always)]
    pub(crate) fn decode(header: &Header, payload: &[u8]) -> Result<(Envelope, Self), Violation> {
        let fields: Fields = transmute!(*header);
        let [words @ .., _]: [U64; 5] = transmute!(*header);
        if fields.header_checksum
            != tercet_checksum::of_header(words.map(U64::get), fields.payload_checksum.get())
        {
            return Err(Violation::HeaderChecksum);
        }
        if fields.payload_checksum != checksum(payload) {
            return Err(Violation::PayloadChecksum);
        }
        let message = Self::parse(&fields, payload).ok_or(Violation::Malformed(fields.kind))?;
        Ok((Envelope { epoch: fields.epoch.get(), round: fields.round.get() }, message))
    }

    /// The kinds that every operation needs are apart, so that their code stays small.
    #[inline(always)]
    fn parse(fields: &Fields, payload: &[u8]) -> Option<Self> {
        let (first, second, flag) =
            (fields.first.get(), fields.second.get(), fields.flags & 1 != 0);
        Some(match (fields.kind, payload.is_empty()) {
            (WRITE, false) => Self::Write { seq: Seq(first), offset: second, flush: flag },
            (ACK, true) => {
                Self::Ack(Progress { applied: Seq(first), durable: flag.then_some(Seq(second)) })
            }
            (READ, true) => Self::Read { id: first, offset: second, length: fields.length.get() },
            (DATA, false) => Self::Data { id: first },
            (PROBE, true) => Self::Probe,
            _ => return Self::parse_rare(fields, payload),
        })
    }

    #[cold]
    #[inline(never)]
    fn parse_rare(fields: &Fields, payload: &[u8]) -> Option<Self> {
        let (first, second, length) =
            (fields.first.get(), fields.second.get(), fields.length.get());
        let flags = [fields.flags & 1 != 0, fields.flags & 2 != 0];
        let seq = Seq(first);
        let step =
            || Step { id: length, level: LEVELS[usize::from(fields.flags & 3)], index: first };
        let members = || Members::try_from(<[ReplicaId]>::ref_from_bytes(payload).ok()?).ok();
        Some(match (fields.kind, payload.is_empty()) {
            (FLUSH, true) => Self::Flush { seq },
            (ZERO, true) => {
                Self::Zero { seq, offset: second, length, punch: flags[1], flush: flags[0] }
            }
            (PROMISE, false) => {
                let Candidate { name, run, size_bytes } =
                    Candidate::read_from_bytes(payload).ok()?;
                let promise = Promise { epoch: Epoch(first), name, run };
                Self::Promise {
                    promise,
                    last_served: Epoch(second),
                    takeover: flags[0],
                    size_bytes: size_bytes.get(),
                }
            }
            (MAP, true) => Self::Map { id: first, offset: second, length },
            (BEGIN, true) => Self::Begin { position: seq },
            (MEMBERS, false) => Self::Members { seq, members: Box::new(members()?) },
            (DESCRIBE, true) => Self::Describe(step()),
            (MATCH, _) => Self::Match { step: step(), stamp: second },
            (JOIN, false) => Self::Join(Box::new(Terms {
                members: members()?,
                durability: if flags[0] { Durability::Always } else { Durability::Flush },
                is_source: flags[1],
            })),
            (STEPPED, _) => Self::Stepped { id: length, stamp: second },
            (HEARTBEAT, true) => Self::Heartbeat,
            (REPORT, false) => {
                let record = StoredRecord::ref_from_bytes(payload).ok()?.decode()?;
                let standing = Standing { rank: Rank { seq, ..record.rank }, intact: flags[0] };
                Self::Report(Box::new(Report { record, standing, unknown_chunks: second }))
            }
            (REFUSAL, true) => Self::Refusal(Refusal { promised: Epoch(first), claimed: flags[0] }),
            (FAULT, _) if payload.len() <= FAULT_TEXT_BYTES_MAX => Self::Fault(Fault {
                kind: FAULT_KINDS.into_iter().find(|&kind| kind as u64 == first)?,
                text: String::from_utf8_lossy(payload).replace(char::is_control, " "),
            }),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Geometry, VolumeId};

    const ENVELOPE: Envelope = Envelope { epoch: 7, round: 9 };

    fn encoded(message: &Message) -> (Header, Vec<u8>) {
        if matches!(message, Message::Write { .. } | Message::Data { .. }) {
            return (message.header(ENVELOPE, checksum(&[5; 512])), vec![5; 512]);
        }
        let mut sent = None;
        message.send::<()>(ENVELOPE, &mut |header, body| {
            sent =
                Some((*header, if let Body::Bytes(bytes) = body { bytes.into() } else { vec![] }));
            true
        });
        sent.unwrap()
    }

    fn one_of_each() -> Vec<Message> {
        let members = Members::from_iter([ReplicaId([2; 16]), ReplicaId([3; 16])]);
        let record = Record::new(
            VolumeId([1; 16]),
            members[0],
            Geometry::standard(1 << 30),
            members.clone(),
        );
        let standing = Standing { rank: Rank { seq: Seq(4), ..record.rank }, intact: true };
        let step = |level| Step { id: 5, level, index: 1 << 33 };
        let promise = Promise { epoch: Epoch(7), name: RelayName([8; 16]), run: RunId([9; 16]) };
        vec![
            Message::Promise {
                promise,
                last_served: Epoch(5),
                takeover: true,
                size_bytes: 1 << 41,
            },
            Message::Begin { position: Seq(3) },
            Message::Members { seq: Seq(9), members: Box::new(members.clone()) },
            Message::Describe(step(Level::Stamps)),
            Message::Match { step: step(Level::Hash), stamp: u64::MAX },
            Message::Join(Box::new(Terms {
                members,
                durability: Durability::Always,
                is_source: false,
            })),
            Message::Stepped { id: 5, stamp: 12 },
            Message::Heartbeat,
            Message::Write { seq: Seq(1), offset: 1 << 40, flush: true },
            Message::Zero { seq: Seq(2), offset: 512, length: 4096, punch: true, flush: false },
            Message::Flush { seq: Seq(2) },
            Message::Read { id: 77, offset: 1024, length: 512 },
            Message::Map { id: 78, offset: 512, length: 1 << 20 },
            Message::Probe,
            Message::Report(Box::new(Report { record, standing, unknown_chunks: 6 })),
            Message::Refusal(Refusal { promised: Epoch(8), claimed: true }),
            Message::Ack(Progress { applied: Seq(2), durable: Some(Seq(1)) }),
            Message::Ack(Progress { applied: Seq(2), durable: None }),
            Message::Data { id: 77 },
            Message::Fault(Fault { kind: FaultKind::Disk, text: "I/O error".into() }),
        ]
    }

    #[test]
    fn every_kind_survives_a_round_trip() {
        for message in one_of_each() {
            let (header, payload) = encoded(&message);
            assert_eq!(Message::decode(&header, &payload), Ok((ENVELOPE, message)));
        }
    }

    #[test]
    fn any_flipped_bit_is_caught() {
        for message in one_of_each() {
            let (header, payload) = encoded(&message);
            for bit in 0..header.len() * 8 {
                let mut header = header;
                header[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(Message::decode(&header, &payload), Err(Violation::HeaderChecksum));
            }
            for bit in 0..payload.len() * 8 {
                let mut payload = payload.clone();
                payload[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(Message::decode(&header, &payload), Err(Violation::PayloadChecksum));
            }
        }
    }
}
