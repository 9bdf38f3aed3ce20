//! Messages as bytes: a 40-byte header that is inline on every card, and an optional payload.

mod payloads;

use std::sync::Arc;

use tercet_checksum::checksum;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, transmute};

use crate::{
    Adoption, Blocks, Epoch, Fault, FaultKind, Level, Members, Progress, Promise, Rank, Record,
    ReplicaCondition, ReplicaId, ReplicaProgress, Seq, SnapshotQuery, SnapshotState, Snapshots,
    Space, Spent, Step, Terms,
};
use payloads::{Candidate, SentQuery, SentRecord, SentTerms, decode_snapshots, encode_snapshots};

pub type Header = [u8; 40];

/// How a message has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Wire,
    /// As a buffer of this very process, whose payload needs no second check.
    Memory,
}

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
    Promise {
        promise: Promise,
        last_served: Epoch,
        takeover: bool,
        size_bytes: u64,
    },
    Begin {
        position: Seq,
    },
    Write {
        seq: Seq,
        offset: u64,
        flush: bool,
    },
    Zero {
        seq: Seq,
        offset: u64,
        length: u32,
        punch: bool,
        flush: bool,
    },
    Flush {
        seq: Seq,
    },
    Read {
        id: u64,
        offset: u64,
        length: u32,
    },
    Map {
        id: u64,
        offset: u64,
        length: u32,
    },
    Probe,
    Members {
        seq: Seq,
        members: Box<Members>,
    },
    Describe(Step),
    Match {
        step: Step,
        stamp: u64,
    },
    Join(Box<Terms>),
    Mend {
        chunk: u64,
        blocks: Blocks,
        newer: Blocks,
    },
    SetSums {
        chunk: u64,
        blocks: Blocks,
        adoption: Adoption,
    },
    Committed {
        seq: Seq,
    },
    Verified {
        changes: u32,
    },
    Joined {
        member: ReplicaId,
    },
    Snapshots {
        seq: Seq,
        table: Arc<Snapshots>,
    },
    Query {
        id: u64,
        query: SnapshotQuery,
        offset: u64,
        length: u32,
    },

    // From a replica.
    Report(Box<Report>),
    Refusal(Refusal),
    /// With the time that the newest write which it confirms has taken.
    Ack(Progress, Spent),
    Data {
        id: u64,
        spent: Spent,
    },
    Fault(Fault),
    Stepped {
        id: u32,
        stamp: u64,
        is_damaged: bool,
    },
    Bad {
        id: Option<u64>,
        offset: u64,
        length: u32,
        is_unsummed: bool,
    },
    Condition(ReplicaCondition),
}

/// A replica's answer to a promise that it has stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Report {
    pub record: Record,
    pub standing: ReplicaProgress,
    /// As [`Storage::lost_votes`](crate::Storage::lost_votes).
    pub lost_votes: u32,
    pub unknown_chunks: u64,
    pub has_doubts: bool,
    pub is_exact: bool,
    /// The replica's image may have been changed behind its back.
    pub is_changed: bool,
    pub snapshots: SnapshotState,
}

impl Report {
    /// What it may have voted durable, if its log has lost that.
    pub(crate) fn lost_rank(&self) -> Option<Rank> {
        let rank = self.standing.rank;
        let seq = Seq(rank.seq.0.saturating_add(self.lost_votes.into()));
        (self.lost_votes > 0).then_some(Rank { seq, ..rank })
    }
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
    level: u8,
    reserved: u8,
    epoch: U32,
    first: U64,
    second: U64,
    length: U32,
    round: U32,
    payload_checksum: U32,
    header_checksum: U32,
}

impl Fields {
    /// With the level and the reserved byte, as [`Message::parts`] gives them.
    #[inline(always)]
    fn all_flags(&self) -> u32 {
        u32::from_le_bytes([self.flags, self.level, self.reserved, 0])
    }
}

/// The checksum that the sender gave for the payload.
pub(crate) fn payload_checksum(header: &Header) -> u32 {
    let fields: Fields = transmute!(*header);
    fields.payload_checksum.get()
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
const MEND: u8 = 13;
const SET_SUMS: u8 = 14;
const COMMITTED: u8 = 15;
const VERIFIED: u8 = 16;
const JOINED: u8 = 17;
const SNAPSHOTS: u8 = 18;
const QUERY: u8 = 19;
const REPORT: u8 = 65;
const REFUSAL: u8 = 66;
const ACK: u8 = 67;
const DATA: u8 = 68;
const FAULT: u8 = 69;
const STEPPED: u8 = 70;
const BAD: u8 = 72;
const CONDITION: u8 = 73;

const ADOPTIONS: [Adoption; 3] = [Adoption::Plain, Adoption::Zeros, Adoption::Disputed];
const FAULT_TEXT_BYTES_MAX: usize = 1024;

/// In the order of their numbers. Only one names a write.
fn fault_kinds(seq: Seq) -> [FaultKind; 5] {
    use FaultKind::*;
    [Full, Disk, Protocol, Missing, Unwritable(seq)]
}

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
            Self::Joined { member } => send_with(member.as_bytes()),
            Self::Join(terms) => send_with(
                SentTerms::encode(&terms.members, terms.durability, &terms.lineage).as_bytes(),
            ),
            Self::Report(report) => {
                let mut bytes = SentRecord::encode(&report.record).as_bytes().to_vec();
                encode_snapshots(&report.snapshots, &mut bytes);
                send_with(&bytes)
            }
            Self::Snapshots { table, .. } => {
                let mut bytes = Vec::new();
                table.encode(&mut bytes);
                send_with(&bytes)
            }
            &Self::Query { query, .. } => send_with(SentQuery::encode(query).as_bytes()),
            &Self::Condition(ReplicaCondition {
                space, allowance, lost_snapshot_blocks, ..
            }) => {
                let numbers = [space.promised, space.capacity, allowance, lost_snapshot_blocks];
                send_with(numbers.map(U64::new).as_bytes())
            }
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
        let start = u32::from(kind) | flags << 8;
        let (start, end) = (halves(start, envelope.epoch), halves(length, envelope.round));
        let sum = tercet_checksum::of_header([start, first, second, end], payload_checksum);
        transmute!([start, first, second, end, halves(payload_checksum, sum)].map(u64::to_le_bytes))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn unexpected(&self) -> Violation {
        Violation::Unexpected(self.parts().0)
    }

    /// The kind; the flags, with the level above them; and the three numbers.
    #[inline(always)]
    fn parts(&self) -> (u8, u32, u64, u64, u32) {
        let bits =
            |flags: &[bool]| flags.iter().rfold(0, |bits, &flag| bits << 1 | u32::from(flag));
        let level = |step: Step| (step.level as u32) << 8;
        match *self {
            Self::Promise { promise, last_served, takeover, .. } => {
                (PROMISE, takeover.into(), promise.epoch.0, last_served.0, 0)
            }
            Self::Begin { position } => (BEGIN, 0, position.0, 0, 0),
            Self::Write { seq, offset, flush } => (WRITE, flush.into(), seq.0, offset, 0),
            Self::Zero { seq, offset, length, punch, flush } => {
                (ZERO, bits(&[flush, punch]), seq.0, offset, length)
            }
            Self::Flush { seq } => (FLUSH, 0, seq.0, 0, 0),
            Self::Read { id, offset, length } => (READ, 0, id, offset, length),
            Self::Map { id, offset, length } => (MAP, 0, id, offset, length),
            Self::Probe => (PROBE, 0, 0, 0, 0),
            Self::Members { seq, .. } => (MEMBERS, 0, seq.0, 0, 0),
            Self::Describe(step) => (DESCRIBE, level(step), step.index, 0, step.id),
            Self::Match { step, stamp } => (MATCH, level(step), step.index, stamp, step.id),
            Self::Join(ref terms) => (JOIN, terms.is_source.into(), 0, 0, 0),
            Self::Mend { chunk, blocks, newer } => (MEND, 0, chunk, newer.into(), blocks),
            Self::SetSums { chunk, blocks, adoption } => {
                (SET_SUMS, adoption as u32, chunk, 0, blocks)
            }
            Self::Committed { seq } => (COMMITTED, 0, seq.0, 0, 0),
            Self::Verified { changes } => (VERIFIED, 0, 0, 0, changes),
            Self::Joined { .. } => (JOINED, 0, 0, 0, 0),
            Self::Snapshots { seq, .. } => (SNAPSHOTS, 0, seq.0, 0, 0),
            Self::Query { id, offset, length, .. } => (QUERY, 0, id, offset, length),
            Self::Report(ref report) => {
                let Report { standing, unknown_chunks, has_doubts, is_changed, is_exact, .. } =
                    **report;
                let flags = bits(&[standing.intact, has_doubts, is_changed, is_exact]);
                (REPORT, flags, standing.rank.seq.0, unknown_chunks, report.lost_votes)
            }
            Self::Stepped { id, stamp, is_damaged } => (STEPPED, is_damaged.into(), 0, stamp, id),
            Self::Refusal(Refusal { promised, claimed }) => {
                (REFUSAL, claimed.into(), promised.0, 0, 0)
            }
            Self::Ack(Progress { applied, durable }, spent) => {
                (ACK, durable.is_some().into(), applied.0, durable.unwrap_or_default().0, spent.0)
            }
            Self::Data { id, spent } => (DATA, 0, id, 0, spent.0),
            Self::Fault(Fault { kind, .. }) => {
                let seq = if let FaultKind::Unwritable(seq) = kind { seq } else { Seq(0) };
                let number = fault_kinds(seq).iter().position(|&other| other == kind);
                (FAULT, 0, number.expect("each is listed") as u64, seq.0, 0)
            }
            Self::Bad { id, offset, length, is_unsummed } => {
                (BAD, bits(&[id.is_some(), is_unsummed]), id.unwrap_or(0), offset, length)
            }
            Self::Condition(ReplicaCondition {
                space,
                is_full,
                is_unsummed,
                is_changed,
                is_unread,
                changes,
                ..
            }) => (
                CONDITION,
                bits(&[is_full, is_unsummed, is_changed, is_unread]),
                space.used,
                space.free,
                changes,
            ),
        }
    }

    /// Checks the checksums, and refuses a flag that it does not know, since it could not obey that.
    /// A `Write` or `Data` that comes out has a payload that is not empty.
    #[inline(always)]
    pub(crate) fn decode(
        header: &Header,
        payload: &[u8],
        path: Path,
    ) -> Result<(Envelope, Self), Violation> {
        let fields: Fields = transmute!(*header);
        let [words @ .., _]: [U64; 5] = transmute!(*header);
        if fields.header_checksum
            != tercet_checksum::of_header(words.map(U64::get), fields.payload_checksum.get())
        {
            return Err(Violation::HeaderChecksum);
        }
        if path == Path::Wire && fields.payload_checksum != checksum(payload) {
            return Err(Violation::PayloadChecksum);
        }
        let message = Self::parse(&fields, payload).ok_or(Violation::Malformed(fields.kind))?;
        Ok((Envelope { epoch: fields.epoch.get(), round: fields.round.get() }, message))
    }

    /// The kinds that every operation needs are apart, so that their code stays small.
    #[inline(always)]
    fn parse(fields: &Fields, payload: &[u8]) -> Option<Self> {
        let (first, second, flags) = (fields.first.get(), fields.second.get(), fields.all_flags());
        Some(match (fields.kind, flags, payload.is_empty()) {
            (WRITE, 0 | 1, false) => {
                Self::Write { seq: Seq(first), offset: second, flush: flags == 1 }
            }
            (ACK, 0 | 1, true) => Self::Ack(
                Progress { applied: Seq(first), durable: (flags == 1).then_some(Seq(second)) },
                Spent(fields.length.get()),
            ),
            (READ, 0, true) => {
                Self::Read { id: first, offset: second, length: fields.length.get() }
            }
            (DATA, 0, false) => Self::Data { id: first, spent: Spent(fields.length.get()) },
            (PROBE, 0, true) => Self::Probe,
            _ => return Self::parse_rare(fields, payload),
        })
    }

    #[cold]
    #[inline(never)]
    fn parse_rare(fields: &Fields, payload: &[u8]) -> Option<Self> {
        let (first, second, length) =
            (fields.first.get(), fields.second.get(), fields.length.get());
        let flags = [1, 2, 4, 8].map(|bit| fields.flags & bit != 0);
        let seq = Seq(first);
        let step = || {
            Some(Step {
                id: length,
                level: *Level::ALL.get(usize::from(fields.level))?,
                index: first,
            })
        };
        let message = match (fields.kind, payload.is_empty()) {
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
            (MEMBERS, false) => {
                let members =
                    Members::try_from(<[ReplicaId]>::ref_from_bytes(payload).ok()?).ok()?;
                Self::Members { seq, members: Box::new(members) }
            }
            (DESCRIBE, true) => Self::Describe(step()?),
            (MATCH, _) => Self::Match { step: step()?, stamp: second },
            (JOIN, false) => {
                Self::Join(Box::new(SentTerms::ref_from_bytes(payload).ok()?.decode(flags[0])?))
            }
            (MEND, _) => Self::Mend { chunk: first, blocks: length, newer: second as Blocks },
            (SET_SUMS, false) => Self::SetSums {
                chunk: first,
                blocks: length,
                adoption: *ADOPTIONS.get(usize::from(fields.flags))?,
            },
            (COMMITTED, true) => Self::Committed { seq },
            (VERIFIED, true) => Self::Verified { changes: length },
            (JOINED, false) => Self::Joined { member: ReplicaId::read_from_bytes(payload).ok()? },
            (SNAPSHOTS, false) => {
                let (table, _) = Snapshots::decode(payload).filter(|(_, rest)| rest.is_empty())?;
                Self::Snapshots { seq, table: table.into() }
            }
            (QUERY, false) => {
                let query = SentQuery::ref_from_bytes(payload).ok()?.decode()?;
                Self::Query { id: first, query, offset: second, length }
            }
            (STEPPED, _) => Self::Stepped { id: length, stamp: second, is_damaged: flags[0] },
            (REPORT, false) => {
                let (record, rest) = SentRecord::ref_from_prefix(payload).ok()?;
                let (record, snapshots) = (record.decode()?, decode_snapshots(rest)?);
                let [intact, has_doubts, is_changed, is_exact] = flags;
                let standing = ReplicaProgress { rank: Rank { seq, ..record.rank }, intact };
                let unknown_chunks = second;
                Self::Report(Box::new(Report {
                    record,
                    standing,
                    lost_votes: length,
                    unknown_chunks,
                    has_doubts,
                    is_changed,
                    is_exact,
                    snapshots,
                }))
            }
            (REFUSAL, true) => Self::Refusal(Refusal { promised: Epoch(first), claimed: flags[0] }),
            (FAULT, _) if payload.len() <= FAULT_TEXT_BYTES_MAX => Self::Fault(Fault {
                kind: *fault_kinds(Seq(second)).get(usize::try_from(first).ok()?)?,
                text: String::from_utf8_lossy(payload).replace(char::is_control, " "),
            }),
            (BAD, true) => Self::Bad {
                id: flags[0].then_some(first),
                offset: second,
                length,
                is_unsummed: flags[1],
            },
            (CONDITION, false) => {
                let [promised, capacity, allowance, lost_snapshot_blocks] =
                    <[U64; 4]>::read_from_bytes(payload).ok()?.map(U64::get);
                let space = Space { used: first, promised, free: second, capacity };
                let [is_full, is_unsummed, is_changed, is_unread] = flags;
                Self::Condition(ReplicaCondition {
                    space,
                    allowance,
                    is_full,
                    is_unsummed,
                    is_changed,
                    is_unread,
                    changes: length,
                    lost_snapshot_blocks,
                })
            }
            _ => return None,
        };
        (message.parts().1 == fields.all_flags()).then_some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ReservationAction::{Acquire, Register};
    use crate::{
        Durability, Geometry, Lineage, Maker, RelayName, RunId, SnapshotChange, SnapshotId,
        VolumeId,
    };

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
        let mut lineage = Lineage::default();
        let rank = Rank { epoch: Epoch(2), seq: Seq(11) };
        lineage.begin_epoch(Epoch(3), RunId([4; 16]), rank, &members);
        lineage.note_joined(members[0]);
        let record = Record::new(
            VolumeId([1; 16]),
            members[0],
            Geometry::standard(1 << 30),
            members.clone(),
        );
        let record = Record { lineage: lineage.clone(), committed: Some(Seq(0)), ..record };
        let space = Space { used: 1, promised: 2, free: 3, capacity: 4 };
        let standing = ReplicaProgress { rank: Rank { seq: Seq(4), ..record.rank }, intact: true };
        let step = |level| Step { id: 5, level, index: 1 << 33 };
        let promise = Promise { epoch: Epoch(7), name: RelayName([8; 16]), run: RunId([9; 16]) };
        let create =
            SnapshotChange::Create { name: "één".into(), created_ns: 9, maker: Maker::Mirror };
        let mut table = Snapshots::default().changed(create, 1 << 30).unwrap();
        let kind = crate::ReservationType::ExclusiveAccess;
        for action in [Register { new_key: 5 }, Acquire { key: 5, kind }] {
            let command = crate::ReservationCommand::new(crate::HostId([3; 16]), action);
            table.reservations.apply(command).unwrap();
        }
        let table = Arc::new(table);
        let query = SnapshotQuery::Changes { older: SnapshotId(1), newer: Some(SnapshotId(3)) };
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
                lineage,
                is_source: false,
            })),
            Message::Describe(step(Level::Holes)),
            Message::Mend { chunk: 3, blocks: 5, newer: 4 },
            Message::Committed { seq: Seq(8) },
            Message::Verified { changes: 2 },
            Message::Joined { member: ReplicaId([6; 16]) },
            Message::Stepped { id: 5, stamp: 12, is_damaged: true },
            Message::Bad { id: Some(0), offset: 512, length: 1024, is_unsummed: false },
            Message::Bad { id: None, offset: 512, length: 1024, is_unsummed: true },
            Message::Condition(ReplicaCondition {
                space,
                is_full: true,
                changes: 3,
                allowance: 5,
                lost_snapshot_blocks: 6,

                ..Default::default()
            }),
            Message::Write { seq: Seq(1), offset: 1 << 40, flush: true },
            Message::Zero { seq: Seq(2), offset: 512, length: 4096, punch: true, flush: false },
            Message::Flush { seq: Seq(2) },
            Message::Read { id: 77, offset: 1024, length: 512 },
            Message::Map { id: 78, offset: 512, length: 1 << 20 },
            Message::Probe,
            Message::Report(Box::new(Report {
                record,
                standing,
                lost_votes: 3,
                unknown_chunks: 6,
                has_doubts: true,
                is_exact: true,
                is_changed: false,
                snapshots: SnapshotState {
                    table: table.clone(),
                    has_unfinished: false,
                    is_lost: true,
                },
            })),
            Message::Snapshots { seq: Seq(4), table },
            Message::Query { id: 79, query, offset: 512, length: 1 << 20 },
            Message::Describe(step(Level::KeptCheck)),
            Message::Refusal(Refusal { promised: Epoch(8), claimed: true }),
            Message::Ack(Progress { applied: Seq(2), durable: Some(Seq(1)) }, Spent(9)),
            Message::Ack(Progress { applied: Seq(2), durable: None }, Spent(0)),
            Message::Data { id: 77, spent: Spent(5) },
            Message::Fault(Fault { kind: FaultKind::Disk, text: "I/O error".into() }),
            Message::Fault(Fault { kind: FaultKind::Unwritable(Seq(3)), text: "EIO".into() }),
        ]
    }

    #[test]
    fn every_kind_survives_a_round_trip() {
        for message in one_of_each() {
            let (header, payload) = encoded(&message);
            assert_eq!(Message::decode(&header, &payload, Path::Wire), Ok((ENVELOPE, message)));
        }
    }

    #[test]
    fn a_flag_that_is_not_known_is_refused() {
        for message in one_of_each() {
            for (byte, bit) in [(1, 0x10), (1, 0x80), (2, 0x40), (3, 1)] {
                let (mut header, payload) = encoded(&message);
                header[byte] |= bit;
                let sum = checksum(&header[..36]);
                header[36..].copy_from_slice(&sum.to_le_bytes());
                let refusal = Err(Violation::Malformed(header[0]));
                assert_eq!(Message::decode(&header, &payload, Path::Wire), refusal, "{message:?}");
            }
        }
    }

    #[test]
    fn any_flipped_bit_is_caught() {
        for message in one_of_each() {
            let (header, payload) = encoded(&message);
            for bit in 0..header.len() * 8 {
                let mut header = header;
                header[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(
                    Message::decode(&header, &payload, Path::Wire),
                    Err(Violation::HeaderChecksum)
                );
            }
            for bit in 0..payload.len() * 8 {
                let mut payload = payload.clone();
                payload[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(
                    Message::decode(&header, &payload, Path::Wire),
                    Err(Violation::PayloadChecksum)
                );
            }
        }
    }
}
