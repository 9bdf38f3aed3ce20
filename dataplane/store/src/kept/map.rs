//! The file that says which blocks are kept: a list of records, each of which starts a sector.
//!
//! A record is durable before the next is begun. So only the last can be torn, and a bad one that a
//! good one follows is damage.

use std::io;

use tercet_protocol::{CHUNK_BLOCKS_MAX, ReplicaId, SnapshotId, Snapshots};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::index::{Content, Version};
use super::{KeptFile, KeptMedium, Tables};

const MAGIC: [u8; 8] = *b"tercsnap";
const SECTOR: usize = 512;
/// The most versions in a record.
pub(super) const VERSIONS_MAX: usize = 16 << 10;
const RECORD_BYTES_MAX: usize = 512 << 10;
const READ_BYTES: usize = 8 * RECORD_BYTES_MAX;

const TABLES: u8 = 1;
const VERSIONS: u8 = 2;
/// In the order of their numbers. The number after them stands for a removal.
const CONTENTS: [Content; 3] = [Content::Stored, Content::Zeros, Content::Lost];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Head {
    magic: [u8; 8],
    /// A CRC32C of the replica's id, the record's offset, and all of it that follows.
    checksum: U32,
    body_bytes: U32,
    /// How many changes the map has had with this one. While a map is being shortened, its records
    /// have 0, so that it is not believed without the last.
    records: U64,
    kind: u8,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredVersion {
    chunk: U32,
    snapshot: U32,
    slot: U32,
    sum: U32,
    block: u8,
    content: u8,
}

pub(super) const VERSION_BYTES: u64 = size_of::<StoredVersion>() as u64;

#[derive(Clone, Debug)]
pub(super) enum Entry {
    Tables(Tables),
    Put(u64, Version),
    Remove(u64, Version),
}

/// A record's kind and body.
#[derive(Debug)]
pub(super) struct Draft(u8, Vec<u8>);

impl Draft {
    pub(super) fn of_tables(Tables { own, coming, is_lost }: &Tables) -> Self {
        let mut body = vec![u8::from(*is_lost)];
        [own].into_iter().chain(coming).for_each(|table| table.encode(&mut body));
        Self(TABLES, body)
    }

    /// Each comes with its chunk.
    pub(super) fn of_versions(versions: &[(u64, Version)], are_removed: bool) -> Self {
        assert!(versions.len() <= VERSIONS_MAX);
        let mut body = Vec::with_capacity(versions.len() * size_of::<StoredVersion>());
        for &(chunk, Version { snapshot, block, content, slot, sum }) in versions {
            // That a slot is unreadable is found out again by reading it.
            let number = CONTENTS.iter().position(|&other| other == content).unwrap_or(0);
            let stored = StoredVersion {
                chunk: (chunk as u32).into(),
                snapshot: snapshot.0.into(),
                slot: slot.into(),
                sum: sum.into(),
                block,
                content: if are_removed { CONTENTS.len() } else { number } as u8,
            };
            body.extend_from_slice(stored.as_bytes());
        }
        Self(VERSIONS, body)
    }
}

fn decode(kind: u8, body: &[u8], apply: &mut impl FnMut(Entry)) -> Option<()> {
    if kind == TABLES {
        let (&is_lost, rest) = body.split_first()?;
        let (own, rest) = Snapshots::decode(rest)?;
        let coming = if rest.is_empty() { None } else { Some(Snapshots::decode(rest)?.0.into()) };
        apply(Entry::Tables(Tables { own: own.into(), coming, is_lost: is_lost != 0 }));
        return Some(());
    }
    for stored in <[StoredVersion]>::ref_from_bytes(body).ok().filter(|_| kind == VERSIONS)? {
        let content = CONTENTS.get(usize::from(stored.content));
        let version = Version {
            snapshot: SnapshotId(stored.snapshot.get()),
            block: Some(stored.block).filter(|&block| usize::from(block) < CHUNK_BLOCKS_MAX)?,
            content: content.copied().unwrap_or(Content::Lost),
            slot: stored.slot.get(),
            sum: stored.sum.get(),
        };
        let entry = if content.is_some() { Entry::Put } else { Entry::Remove };
        apply(entry(stored.chunk.get().into(), version));
    }
    Some(())
}

#[derive(Debug)]
pub(super) struct Map {
    replica: ReplicaId,
    pub records: u64,
    pub end: u64,
    /// Of the next map.
    next_end: u64,
    /// Nothing may be added to it, since the whole would not be believed.
    pub is_damaged: bool,
    /// A record has failed, and may be on the disk all the same until another takes its place.
    pub is_unsure: bool,
}

impl Map {
    pub(super) fn load(
        medium: &mut dyn KeptMedium,
        replica: ReplicaId,
        anchor: u64,
        mut apply: impl FnMut(Entry),
    ) -> io::Result<Self> {
        let mut map =
            Self { replica, records: 0, end: 0, next_end: 0, is_damaged: false, is_unsure: false };
        let length = medium.length(KeptFile::Map)?;
        if length > 0 {
            // The last process may have left a record that is only in the cache.
            medium.sync(KeptFile::Map)?;
            medium.drop_cache(KeptFile::Map);
        }
        let (mut window, mut start, mut offset) = (Vec::new(), 0, 0);
        while offset < length && !map.is_damaged {
            let window_end = start + window.len() as u64;
            if window_end < length.min(offset + RECORD_BYTES_MAX as u64) {
                start = offset;
                window.resize(READ_BYTES.min((length - offset) as usize), 0);
                medium.read(KeptFile::Map, start, &mut window)?;
            }
            let Some((head, body)) = map.parse(offset, &window[(offset - start) as usize..]) else {
                offset += SECTOR as u64;
                continue;
            };
            map.is_damaged = offset != map.end || decode(head.kind, body, &mut apply).is_none();
            offset += (size_of::<Head>() + body.len()).next_multiple_of(SECTOR) as u64;
            (map.end, map.records) = (offset, head.records.get());
        }
        map.is_damaged |= map.records < anchor;
        map.records = map.records.max(anchor);
        Ok(map)
    }

    fn checksum(&self, offset: u64, record: &[u8]) -> u32 {
        let rest = &record[std::mem::offset_of!(Head, body_bytes)..];
        [&self.replica.0[..], &offset.to_le_bytes(), rest]
            .into_iter()
            .fold(0, crc32c::crc32c_append)
    }

    fn parse<'a>(&self, offset: u64, bytes: &'a [u8]) -> Option<(&'a Head, &'a [u8])> {
        let (head, _) =
            Head::ref_from_prefix(bytes).ok().filter(|(head, _)| head.magic == MAGIC)?;
        let record = bytes.get(..size_of::<Head>() + head.body_bytes.get() as usize)?;
        (head.checksum == self.checksum(offset, record))
            .then(|| (head, &record[size_of::<Head>()..]))
    }

    fn seal(&self, Draft(kind, body): &Draft, offset: u64, records: u64) -> Vec<u8> {
        let head = Head {
            magic: MAGIC,
            checksum: 0.into(),
            body_bytes: (body.len() as u32).into(),
            records: records.into(),
            kind: *kind,
        };
        let mut record = [head.as_bytes(), body].concat();
        let checksum = self.checksum(offset, &record);
        Head::mut_from_prefix(&mut record).expect("it starts with one").0.checksum =
            checksum.into();
        record.resize(record.len().next_multiple_of(SECTOR), 0);
        record
    }

    /// Durable when it returns.
    pub(super) fn append(&mut self, medium: &mut dyn KeptMedium, draft: &Draft) -> io::Result<()> {
        let record = self.seal(draft, self.end, self.records + 1);
        self.is_unsure = true;
        medium.write(KeptFile::Map, self.end, &record)?;
        medium.sync(KeptFile::Map)?;
        (self.end, self.records) = (self.end + record.len() as u64, self.records + 1);
        self.is_unsure = false;
        Ok(())
    }

    pub(super) fn begin_next(&mut self, medium: &mut dyn KeptMedium) -> io::Result<()> {
        self.next_end = 0;
        medium.remove_next_map()
    }

    pub(super) fn append_to_next(
        &mut self,
        medium: &mut dyn KeptMedium,
        draft: &Draft,
        is_last: bool,
    ) -> io::Result<()> {
        let record = self.seal(draft, self.next_end, if is_last { self.records } else { 0 });
        // Somebody may have removed it meanwhile.
        if medium.length(KeptFile::NextMap)? < self.next_end {
            return Err(io::ErrorKind::NotFound.into());
        }
        medium.write(KeptFile::NextMap, self.next_end, &record)?;
        self.next_end += record.len() as u64;
        Ok(())
    }

    /// After its last record.
    pub(super) fn install_next(&mut self, medium: &mut dyn KeptMedium) -> io::Result<()> {
        medium.sync(KeptFile::NextMap)?;
        medium.install_next_map()?;
        (self.end, self.is_damaged, self.is_unsure) = (self.next_end, false, true);
        medium.sync(KeptFile::Map)?;
        self.is_unsure = false;
        Ok(())
    }
}
