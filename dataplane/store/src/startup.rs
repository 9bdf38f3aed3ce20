//! What a replica may believe when it starts, and what a new one is given.

use std::io;

use tercet_protocol::{Record, Standing};

use crate::flags::Flags;
use crate::layout::{self, DIRTY, GROUP_REGIONS, PAGE_BYTES};
use crate::stamps::Stamps;
use crate::{Batch, Damage, DirtyLimits, Note, SUPERBLOCKS_BYTES, Stamp, Superblock};

/// A replica's files, for calls that may block. A simulator can stand in for it.
pub trait Medium {
    /// Zeros past the end.
    fn read_metadata(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    /// Durable when it returns.
    fn write_metadata(&mut self, batch: &Batch) -> io::Result<()>;
    /// As [`Disk::sync_and_drop_cache`](crate::Disk::sync_and_drop_cache).
    fn sync_and_drop_cache(&mut self) -> io::Result<()>;
    /// The last process's, if neither the power nor the mount has gone since.
    fn inherited_note(&mut self) -> Option<Note>;
    fn note(&mut self, note: Note);
}

#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Damage(#[from] Damage),
    #[error("its disk failed at start-up: {0}")]
    Io(#[from] io::Error),
}

/// All that a [`Store`](crate::Store) starts from.
#[derive(Debug)]
pub struct Loaded {
    pub(crate) stored: Superblock,
    pub(crate) standing: Standing,
    pub(crate) stamps: Stamps,
    pub(crate) flags: Flags,
}

/// The metadata of a replica that holds only zeros.
pub fn first_metadata(record: &Record) -> Batch {
    let mut batch = Batch::default();
    for generation in [0, 1] {
        Superblock { generation, record: record.clone(), stopped_intact: true }
            .write_to(&mut batch);
    }
    for group in 0..record.geometry.regions().div_ceil(GROUP_REGIONS) {
        let sector = layout::encode_entries(record.replica, group, std::iter::empty());
        batch.push(layout::entries_offset(group), sector);
    }
    batch
}

impl Loaded {
    pub fn load(medium: &mut impl Medium, limits: DirtyLimits) -> Result<Self, LoadError> {
        let note = medium.inherited_note();
        // The dead process may have left either file unsynced, and an error that is reported once.
        if let Err(cause) = medium.sync_and_drop_cache() {
            medium.note(Note { generation: 0, standing: Standing::default() });
            return Err(cause.into());
        }
        let mut superblocks = [0; SUPERBLOCKS_BYTES];
        medium.read_metadata(0, &mut superblocks)?;
        let found = Superblock::newest(&superblocks)?;
        let standing = found.standing(note);
        let (stamps, entries) = read_stamps(medium, &found.record)?;

        // A clean stop must not be believed twice, so from here on the note speaks for it.
        medium.note(Note { generation: found.generation, standing });
        let (stored, mut batch) = (found.successor(), Batch::default());
        stored.write_to(&mut batch);
        medium.write_metadata(&batch)?;
        medium.note(Note { generation: stored.generation, standing });

        let Record { replica, geometry, .. } = stored.record;
        let flags =
            Flags::new(replica, entries, geometry.chunk_bytes() * geometry.fanout(), limits);
        Ok(Self { stored, standing, stamps, flags })
    }

    pub fn record(&self) -> &Record {
        &self.stored.record
    }
}

/// Also returns each region's entry.
fn read_stamps(medium: &mut impl Medium, record: &Record) -> io::Result<(Stamps, Vec<u64>)> {
    let geometry = record.geometry;
    let (mut stamps, mut entries) = (Stamps::of_zeros(geometry), Vec::new());
    let (mut sector, mut page) = ([0; _], [0; PAGE_BYTES as usize]);
    for group in 0..geometry.regions().div_ceil(GROUP_REGIONS) {
        medium.read_metadata(layout::entries_offset(group), &mut sector)?;
        let found = layout::decode_entries(record.replica, group, &sector);
        for (region, mut entry) in layout::regions_of(group, geometry.regions()).zip(found) {
            let chunks = geometry.chunks_of(region);
            if entry != DIRTY && entry != 0 {
                let page = &mut page[..(chunks.end - chunks.start) as usize * 8];
                medium.read_metadata(layout::stamps_offset(region), page)?;
                for (chunk, stamp) in chunks.clone().zip(Stamp::list(page)) {
                    stamps.set(chunk, stamp);
                }
            }
            if entry == DIRTY || entry != stamps.digest(region) {
                entry = DIRTY;
                chunks.for_each(|chunk| _ = stamps.set(chunk, Stamp::UNKNOWN));
            }
            entries.push(entry);
        }
    }
    Ok((stamps, entries))
}
