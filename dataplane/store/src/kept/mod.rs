//! The old blocks that a replica keeps for its snapshots. Everything here blocks, and so runs on a
//! helper thread, one [`KeptJob`] at a time and, but for queries, in the order of their starts.
//!
//! A block is kept for the newest snapshot before the image first changes there. The snapshot with id
//! *k* has, for each block, the version with the lowest id from *k* up, or else what the image has. So
//! taking or deleting a snapshot moves no data, and a write costs the same however many there are.

mod changes;
mod exchange;
mod index;
mod job;
mod map;
mod slots;
mod upkeep;
mod views;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use tercet_protocol::{Geometry, Marker, Record, Snapshots};

use index::{Index, Version};
pub use job::KeptJob;
pub(crate) use job::{ImageSums, Order, Outcome, Role, Summary};
use map::{Entry, Map};
use slots::Slots;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeptFile {
    /// The blocks' bytes, each in a slot of its size.
    Blocks,
    /// Which slot holds what.
    Map,
    /// A shorter map that is being written, to take that one's place.
    NextMap,
}

/// The files beneath a replica's snapshots. A simulator can stand in for them.
pub trait KeptMedium {
    fn read_live(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// Says that these blocks of the image are about to be read, and do not change meanwhile.
    fn expect_live(&mut self, _ranges: Vec<Range<u64>>) {}

    /// 0 if the file is missing.
    fn length(&mut self, file: KeptFile) -> io::Result<u64>;

    /// Zeros past the end.
    fn read(&mut self, file: KeptFile, offset: u64, bytes: &mut [u8]) -> io::Result<()>;

    /// Creates the file if need be.
    fn write(&mut self, file: KeptFile, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Makes its writes durable, and its name.
    fn sync(&mut self, file: KeptFile) -> io::Result<()>;

    /// Later reads show what is really on the disk.
    fn drop_cache(&mut self, file: KeptFile);

    /// Frees the space of some slots.
    fn punch(&mut self, bytes: Range<u64>) -> io::Result<()>;

    /// Cuts the file of blocks short.
    fn truncate(&mut self, length: u64) -> io::Result<()>;

    fn remove_next_map(&mut self) -> io::Result<()>;

    /// Renames the next map. That is durable once the map has been synced.
    fn install_next_map(&mut self) -> io::Result<()>;

    /// Says whether a write to the image may need room in these files.
    fn note_use(&mut self, _has_snapshots: bool) {}
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tables {
    /// The snapshots that the replica vouches for.
    pub own: Arc<Snapshots>,
    /// Those and the others that a repair is giving it.
    pub coming: Option<Arc<Snapshots>>,
    /// As in [`SnapshotState`](tercet_protocol::SnapshotState).
    pub is_lost: bool,
}

impl Tables {
    /// The snapshots that blocks are kept for.
    pub(crate) fn in_use(&self) -> &Snapshots {
        self.coming.as_ref().unwrap_or(&self.own)
    }
}

#[derive(Debug)]
pub(crate) struct Keeper {
    geometry: Geometry,
    marker: Marker,
    tables: Tables,
    index: Index,
    slots: Slots,
    map: Map,
    /// In the index, and not yet durable. A repair's steps share their syncs in this way.
    deferred: Vec<(u64, Version)>,
    /// The chunk up to which a shorter map has been written, while one is.
    copied: Option<u64>,
    /// The map is not shortened before it has this length.
    shorten_at: u64,
}

impl Keeper {
    /// `anchor` is how many records the map had when the superblock was written. One that has fewer,
    /// or a damaged one in its middle, would show wrong bytes, and so counts as lost. Its files are
    /// left as they are until a repair begins.
    pub(crate) fn load(
        medium: &mut dyn KeptMedium,
        record: &Record,
        anchor: u64,
    ) -> io::Result<Self> {
        let (mut index, mut tables) = (Index::new(record.geometry), Tables::default());
        let map = Map::load(medium, record.replica, anchor, |entry| match entry {
            Entry::Tables(next) => {
                index.set_snapshots(tables.in_use(), next.in_use());
                tables = next;
            }
            Entry::Put(chunk, version) => index.put_unsettled(chunk, version),
            Entry::Remove(chunk, version) => index.remove(chunk, version),
        })?;
        if map.is_damaged {
            (index, tables) = (Index::new(record.geometry), Tables::default());
            tables.is_lost = true;
        }
        index.settle_all();
        index.freed.clear();
        let count = medium.length(KeptFile::Blocks)?.div_ceil(record.geometry.block_bytes());
        index.mark_unreadable_from(count);
        let slots = Slots::new(count, index.slots());
        medium.note_use(!tables.in_use().list.is_empty());
        let (geometry, marker) = (record.geometry, Marker::of(record.volume));
        Ok(Self {
            geometry,
            marker,
            tables,
            index,
            slots,
            map,
            deferred: Vec::new(),
            copied: None,
            shorten_at: 0,
        })
    }

    pub(crate) fn tables(&self) -> &Tables {
        &self.tables
    }

    pub(crate) fn summary(&self) -> Summary {
        Summary {
            records: self.map.records,
            lost_blocks: self.index.lost,
            needs_upkeep: self.needs_upkeep(),
            is_unsure: self.map.is_unsure,
            has_deferred: !self.deferred.is_empty(),
        }
    }

    fn block_bytes(&self) -> usize {
        self.geometry.block_bytes() as usize
    }

    fn offset_of(&self, chunk: u64, block: usize) -> u64 {
        chunk * self.geometry.chunk_bytes() + block as u64 * self.geometry.block_bytes()
    }
}
