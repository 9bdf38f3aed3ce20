//! What a replica may believe when it starts, and what a new one is given.

use std::io;
use std::ops::Range;
use std::time::Duration;

use tercet_protocol::{Record, ReplicaProgress};

use crate::flags::Flags;
use crate::kept::Keeper;
use crate::layout::{self, DIRTY, GROUP_REGIONS, PAGE_BYTES};
use crate::stamps::Stamps;
use crate::sums::{Pages, SumCache};
use crate::{
    Batch, CrashNote, Damage, DirtyLimits, KeptMedium, LoggedSums, Replay, Replayed,
    SUPERBLOCKS_BYTES, Stamp, Superblock, spot_check,
};

/// A replica that keeps writing its image saves checksums at least twice in this time.
const OWN_LEAD_MAX: Duration = Duration::from_secs(10);

/// A replica's files, for calls that may block. A simulator can stand in for it.
pub trait Medium {
    /// Zeros past the end.
    fn read_metadata(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn read_image(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    /// Zeros past the end.
    fn read_sums(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    /// False if nothing has ever been written to the file of checksums.
    fn has_sums(&mut self) -> io::Result<bool>;
    /// As [`Disk::image_time`](crate::Disk::image_time), but now.
    fn image_time(&mut self) -> io::Result<u64>;
    /// Durable when it returns.
    fn write_metadata(&mut self, batch: &Batch) -> io::Result<()>;
    /// Runs it on the log and the image.
    fn replay(&mut self, replay: Replay) -> io::Result<(Replayed, LoggedSums)>;
    /// As [`Disk::sync_and_drop_cache`](crate::Disk::sync_and_drop_cache).
    fn sync_and_drop_cache(&mut self) -> io::Result<()>;
    /// Fails if a writeback on the image's file system has, even one that a sync has reported.
    fn check_file_system(&mut self) -> io::Result<()>;
    /// The first run of the image at or after `offset` that may not be zeros. Empty if there is none.
    fn data_after(&mut self, offset: u64) -> io::Result<Range<u64>>;
    /// Of the metadata and of the image. Each changes when its file is made anew.
    fn births(&mut self) -> io::Result<[u64; 2]>;
    /// The last process's, if neither the power nor the mount has gone since.
    fn inherited_note(&mut self) -> Option<CrashNote>;
    /// Whether the image is known to have been written since that process died.
    fn has_changed_since_kill(&mut self) -> io::Result<bool> {
        Ok(false)
    }
    /// How much later the image was modified than any of the replica's other files.
    fn image_lead(&mut self) -> io::Result<Duration> {
        Ok(Duration::ZERO)
    }
    /// Lends the files of its snapshots.
    fn with_kept<T>(&mut self, action: impl FnOnce(&mut dyn KeptMedium) -> T) -> T;

    fn note(&mut self, note: CrashNote);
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
    pub(crate) standing: ReplicaProgress,
    pub(crate) is_exact: bool,
    pub(crate) stamps: Stamps,
    pub(crate) flags: Flags,
    pub(crate) sums: SumCache,
    /// In order, the regions whose holes are taken for zeros since their stamps were not saved.
    pub(crate) guessed: Vec<u64>,
    pub(crate) logged_sums: LoggedSums,
    pub(crate) keeper: Keeper,
}

/// The metadata of a replica that holds only zeros.
pub fn first_metadata(record: &Record) -> Batch {
    let mut batch = Batch::default();
    for generation in [0, 1] {
        Superblock { generation, stopped_intact: true, ..Superblock::new(record.clone()) }
            .write_to(&mut batch);
    }
    layout::write_new_groups(0, record, &mut batch);
    batch
}

impl Loaded {
    pub fn load(medium: &mut impl Medium, limits: DirtyLimits) -> Result<Self, LoadError> {
        let has_changed_since_kill = medium.has_changed_since_kill()?;
        let image_lead = medium.image_lead()?;
        let note = sync_what_was_left(medium)?;
        let has_lost_note = note.is_none();
        let mut superblocks = [0; SUPERBLOCKS_BYTES];
        medium.read_metadata(0, &mut superblocks)?;
        let (mut found, births) = (Superblock::newest(&superblocks)?, medium.births()?);
        found.check_births(births)?;
        close_log(medium, &mut found, note)?;
        let standing = found.standing(note);
        let is_exact = found.stopped_exact
            || note.is_some_and(|note| note.is_exact && note.standing == standing);
        let (stamps, entries) = read_stamps(medium, &found.record)?;

        // A clean stop must not be believed twice, so from here on the note speaks for it.
        let note =
            CrashNote { generation: found.generation, standing, is_syncing: false, is_exact };
        medium.note(note);
        // This is all that the migration from format 1 takes: its replicas have no checksums.
        let is_unsummed =
            found.is_unsummed || (stamps.known_data().next().is_some() && !medium.has_sums()?);
        // With no flag up, the metadata was written after the replica's last write.
        let own_lead = if entries.contains(&DIRTY) { OWN_LEAD_MAX } else { Duration::ZERO };
        let is_changed = found.is_changed
            || has_changed_since_kill
            || match found.image_time {
                0 if is_unsummed => false,
                0 => {
                    (has_lost_note && image_lead > own_lead)
                        || !spot_check::passes(medium, &found.record, &stamps)
                }
                stopped_at => stopped_at != medium.image_time()?,
            };
        let stored = Superblock { births, is_unsummed, is_changed, ..found.successor() };
        let mut batch = Batch::default();
        stored.write_to(&mut batch);
        medium.write_metadata(&batch)?;
        medium.note(CrashNote { generation: stored.generation, ..note });

        let Record { replica, geometry, .. } = stored.record;
        let is_guessed =
            |&region: &u64| entries[region as usize] == DIRTY || stamps.has_unknown(region);
        let guessed: Vec<_> = (0..geometry.regions()).filter(is_guessed).collect();
        // At every start, since the doubts that these settle last until the next join.
        let logged_sums =
            if guessed.is_empty() { LoggedSums::new() } else { medium.replay(stored.scan())?.1 };
        let flags = Flags::new(replica, entries, geometry, limits);
        let sums = SumCache::new(Pages::new(replica, geometry), geometry, limits.max_bytes);
        let keeper =
            medium.with_kept(|kept| Keeper::load(kept, &stored.record, stored.map_records))?;
        Ok(Self { stored, standing, is_exact, stamps, flags, sums, guessed, logged_sums, keeper })
    }

    pub fn record(&self) -> &Record {
        &self.stored.record
    }
}

/// The dead process may have left either file unsynced, and an error that is reported only once.
/// Returns its note, if that still holds.
fn sync_what_was_left(medium: &mut impl Medium) -> io::Result<Option<CrashNote>> {
    let void = CrashNote {
        generation: 0,
        standing: ReplicaProgress::default(),
        is_syncing: false,
        is_exact: false,
    };
    let note = medium
        .inherited_note()
        .filter(|note| !note.is_syncing || medium.check_file_system().is_ok());
    medium.note(note.map_or(void, |note| CrashNote { is_syncing: true, ..note }));
    medium.sync_and_drop_cache().inspect_err(|_| medium.note(void)).map(|()| note)
}

/// Gives the superblock, which is yet to be written, a rank that has all the votes of its log.
fn close_log(
    medium: &mut impl Medium,
    found: &mut Superblock,
    note: Option<CrashNote>,
) -> io::Result<()> {
    match (found.replay(), found.standing(note)) {
        (None, _) => {}
        // The image has lost nothing and is synced now. A replay would take back its later writes.
        (Some(_), ReplicaProgress { rank, intact: true }) => {
            (found.record.rank, found.is_log_open) = (rank, false)
        }
        (Some(replay), _) => {
            let (replayed, _) = medium.replay(replay)?;
            medium.sync_and_drop_cache()?;
            found.close_log_after(replayed);
        }
    }
    Ok(())
}

/// Also returns each region's entry. A page that cannot be read is as good as a damaged one.
fn read_stamps(medium: &mut impl Medium, record: &Record) -> io::Result<(Stamps, Vec<u64>)> {
    let geometry = record.geometry;
    let (mut stamps, mut entries) = (Stamps::of_zeros(geometry), Vec::new());
    let (mut page, mut data) = ([0; PAGE_BYTES as usize], 0..0);
    for group in 0..geometry.regions().div_ceil(GROUP_REGIONS) {
        let mut sector = [0; _];
        medium
            .read_metadata(layout::entries_offset(group), &mut sector)
            .unwrap_or_else(|_| sector.fill(0xff));
        let found = layout::decode_entries(record.replica, group, &sector);
        for (region, mut entry) in layout::regions_of(group, geometry.regions()).zip(found) {
            let chunks = geometry.chunks_of(region);
            let page = &mut page[..(chunks.end - chunks.start) as usize * 8];
            if entry != DIRTY
                && entry != 0
                && medium.read_metadata(layout::stamps_offset(region), page).is_ok()
            {
                for (chunk, stamp) in chunks.clone().zip(Stamp::list(page)) {
                    stamps.set(chunk, stamp);
                }
            }
            if entry == DIRTY || entry != stamps.digest(region) {
                entry = DIRTY;
                // A hole needs no rereading, and in a new volume that is nearly all of a region.
                for (chunk, bytes) in chunks.map(|chunk| (chunk, geometry.bytes_of(chunk))) {
                    if data.end <= bytes.start {
                        data = medium.data_after(bytes.start)?;
                        data = if data.is_empty() { u64::MAX..u64::MAX } else { data };
                    }
                    stamps.set(
                        chunk,
                        if data.start < bytes.end { Stamp::UNKNOWN } else { Stamp::ZEROS },
                    );
                }
            }
            entries.push(entry);
        }
    }
    Ok((stamps, entries))
}
