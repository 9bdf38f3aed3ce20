//! A record: a page that lists consecutive writes of the stream, and then their data.

use tercet_protocol::{Seq, checksum};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{LOG_PAGE_BYTES, LogLimits};

const ENTRIES_MAX: usize = (LOG_PAGE_BYTES - size_of::<Header>()) / size_of::<Entry>();

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Header {
    /// Of the rest of the header, and the entries.
    checksum: U32,
    count: U32,
    /// The superblock's. No client can know it, so none can store data that passes for a record.
    key: U64,
    /// The write before its first.
    pub after: U64,
    /// What the replica had voted durable, so that a replay can tell a damaged record from a torn one.
    pub voted: U64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Entry {
    pub offset: U64,
    pub length: U32,
    /// Of the data.
    pub checksum: U32,
}

fn sum_of(page: &[u8], count: usize) -> u32 {
    checksum(&page[size_of::<U32>()..size_of::<Header>() + count * size_of::<Entry>()])
}

/// `None` unless the page starts a record with this key.
pub(super) fn decode(page: &[u8], key: u64) -> Option<(&Header, &[Entry])> {
    let (header, rest) = Header::ref_from_prefix(page).ok()?;
    let count = header.count.get() as usize;
    let (entries, _) = <[Entry]>::ref_from_prefix_with_elems(rest, count).ok()?;
    (header.key == key && header.checksum == sum_of(page, count)).then_some((header, entries))
}

/// The next record, which gathers writes as they begin.
#[derive(Debug)]
pub(crate) struct Draft {
    limits: LogLimits,
    bytes: Vec<u8>,
    after: Seq,
    count: usize,
}

impl Draft {
    pub(crate) fn new(limits: LogLimits) -> Self {
        let mut bytes = Vec::with_capacity(limits.longest_record());
        bytes.resize(LOG_PAGE_BYTES, 0);
        Self { limits, bytes, after: Seq(0), count: 0 }
    }

    pub(crate) fn after(&self) -> Seq {
        self.after
    }

    pub(crate) fn end(&self) -> Seq {
        Seq(self.after.0 + self.count as u64)
    }

    pub(crate) fn sealed_bytes(&self) -> usize {
        self.bytes.len().next_multiple_of(LOG_PAGE_BYTES)
    }

    pub(crate) fn restart(&mut self, after: Seq) {
        self.bytes.truncate(LOG_PAGE_BYTES);
        (self.after, self.count) = (after, 0);
    }

    /// A write that it cannot take makes it start again behind that.
    pub(crate) fn push(&mut self, seq: Seq, offset: u64, data: &[u8], checksum: u32) {
        let fits = data.len() <= self.limits.write_bytes
            && self.bytes.len() + data.len() <= LOG_PAGE_BYTES + self.limits.record_bytes
            && self.count < ENTRIES_MAX;
        if !fits || seq != self.end().next() {
            return self.restart(seq);
        }
        let (offset, length) = (offset.into(), (data.len() as u32).into());
        let place = size_of::<Header>() + self.count * size_of::<Entry>();
        let entry = Entry { offset, length, checksum: checksum.into() };
        entry.write_to_prefix(&mut self.bytes[place..]).expect("the page has room");
        self.bytes.extend_from_slice(data);
        self.count += 1;
    }

    /// Gives back the memory that its writes do not need.
    pub(crate) fn release(&mut self) {
        crate::spare::release(&mut self.bytes);
    }

    /// Follow with `restart`.
    pub(crate) fn seal(&mut self, key: u64, voted: Seq) -> &[u8] {
        self.bytes.resize(self.sealed_bytes(), 0);
        let (count, key) = ((self.count as u32).into(), key.into());
        let (after, voted) = (self.after.0.into(), voted.0.into());
        let header = Header { checksum: U32::ZERO, count, key, after, voted };
        header.write_to_prefix(&mut self.bytes).expect("the page has room");
        let sum = sum_of(&self.bytes, self.count);
        self.bytes[..size_of::<U32>()].copy_from_slice(&sum.to_le_bytes());
        &self.bytes
    }
}
