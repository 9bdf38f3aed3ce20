//! A replica that no process has open: what a start would find, and making a new volume of it.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use tercet_protocol::{Record, ReplicaProgress, VolumeId};

use crate::backend::{births, read_log, read_padded, write_durably};
use crate::device::{Claim, open_device};
use crate::directory::lock_image;
use crate::error::At;
use crate::layout::{self, DIRTY, GROUP_REGIONS};
use crate::live::{self, LivePage};
use crate::paths::{Paths, names_in, open_if_present, read_superblock};
use crate::{
    Batch, Directory, DirtyLimits, Holding, Loaded, Replay, Replayed, StoreError, Superblock,
};

#[derive(Clone, Debug)]
pub struct Examined {
    /// With the rank that its log gives it.
    pub record: Record,
    pub standing: ReplicaProgress,
    /// Of the regions that are flagged dirty.
    pub dirty_bytes: u64,
    /// How many writes the image may lack until its log is replayed.
    pub writes_to_replay: u64,
    /// How many writes beyond its rank it may have voted durable, and then lost with its log.
    pub lost_votes: u32,
    pub device: Option<PathBuf>,
    /// Some of its data has no checksums yet.
    pub is_unsummed: bool,
    /// The copy's image may have been changed behind its back. Of a change since a crash, only a
    /// start can tell.
    pub is_changed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct ReplayOutcome {
    /// How far it has raised the stored rank.
    pub writes: u64,
    /// As in [`Examined`].
    pub lost_votes: u32,
}

/// The names under which the directory may hold something, in order.
pub fn volumes_in(dir: &Path) -> Result<Vec<String>, StoreError> {
    let mut names = [names_in(dir, ".meta")?, names_in(dir, ".img")?].concat();
    names.sort();
    names.dedup();
    Ok(names)
}

/// Whether a process has locked the directory.
pub fn is_in_use(dir: &Path) -> Result<bool, StoreError> {
    match File::open(dir).at(dir, "open the directory")?.try_lock_shared() {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(cause)) => Err(cause).at(dir, "test the lock"),
    }
}

/// Changes nothing, and needs no lock. An error for whatever would keep the replica from starting.
pub fn examine(dir: &Path, volume: &str) -> Result<Option<Examined>, StoreError> {
    let paths = Paths::new(dir, volume);
    match paths.holding()? {
        Holding::Nothing => Ok(None),
        _ => Stopped::open(paths, false)?.examine().map(Some),
    }
}

impl Directory {
    /// Gives the image what only its log has, as a start would.
    pub fn replay(&self, volume: &str) -> Result<ReplayOutcome, StoreError> {
        let paths = Paths::new(self.path(), volume);
        let stopped = Stopped::open(paths.clone(), false)?;
        if stopped.found.replay().is_none() || stopped.standing().intact {
            return Ok(ReplayOutcome { writes: 0, lost_votes: stopped.found.lost_votes });
        }
        let mut medium = self.open_files(volume, None)?;
        let limits = DirtyLimits { max_bytes: 0, quiet: Duration::ZERO };
        let Loaded { stored, .. } = Loaded::load(&mut medium, limits)
            .map_err(|error| StoreError::new(&paths.metadata, error))?;
        medium.page.into_iter().for_each(LivePage::remove);
        let writes = stored.record.rank.seq.0 - stopped.found.record.rank.seq.0;
        Ok(ReplayOutcome { writes, lost_votes: stored.lost_votes })
    }

    /// Makes the replica the only member of another volume, in one write of its superblock.
    pub fn promote_alone(&self, volume: &str, id: VolumeId) -> Result<(), StoreError> {
        self.replay(volume)?;
        let stopped = Stopped::open(Paths::new(self.path(), volume), true)?;
        let Stopped { paths, image, metadata, found, .. } = &stopped;
        let (rank, replica) = (stopped.standing().rank, found.record.replica);
        image.sync_data().at(&paths.image, "sync")?;
        // The superblock that is not overwritten must be on the disk, should this one be torn.
        metadata.sync_data().at(&paths.metadata, "sync")?;

        let (mut next, mut batch) = (found.successor(), Batch::default());
        let members = [replica].into_iter().collect();
        // The promise stays, so that no later epoch repeats a stamp.
        next.record = Record { volume: id, members, rank, mixed: None, ..next.record };
        // The next start must still notice a change to the image since the last stop.
        (next.stopped_intact, next.image_time) = (true, found.image_time);
        (next.is_log_open, next.lost_votes) = (false, 0);
        next.write_to(&mut batch);
        write_durably(metadata, &batch).at(&paths.metadata, "write")?;
        live::forget(replica, image);
        Ok(())
    }
}

struct Stopped {
    paths: Paths,
    image: File,
    metadata: File,
    found: Superblock,
    device: Option<PathBuf>,
}

impl Stopped {
    fn open(paths: Paths, is_to_change: bool) -> Result<Self, StoreError> {
        let mut options = OpenOptions::new();
        options.read(true).write(is_to_change);
        let metadata = options.open(&paths.metadata).at(&paths.metadata, "open")?;
        let found = read_superblock(&metadata, &paths.metadata)?;
        let (image, device) = if let Some(claim) = Claim::read(&paths.claim)? {
            let device = paths.device()?;
            let image = open_device(&device, is_to_change)?;
            claim.verify(&image, &device)?;
            paths.check_claim(&claim, &found.record)?;
            (image, Some(device))
        } else {
            let image = options.open(&paths.image).at(&paths.image, "open")?;
            if is_to_change {
                lock_image(&image, &paths.image)?;
            }
            paths.check_length(&image, found.record.geometry.size_bytes)?;
            (image, None)
        };
        let births = births(&metadata, &image).at(&paths.metadata, "stat")?;
        found.check_births(births).map_err(|damage| StoreError::new(&paths.metadata, damage))?;
        Ok(Self { paths, image, metadata, found, device })
    }

    /// A sync that was running on a file is taken to have succeeded. To ask the file system would
    /// use up the one report of a failure, which is for the next start.
    fn standing(&self) -> ReplicaProgress {
        let owner = self.metadata.metadata().ok().map(|status| status.uid());
        let note =
            owner.and_then(|owner| live::peek(self.found.record.replica, &self.image, owner));
        self.found.standing(note.filter(|note| !note.is_syncing || self.device.is_none()))
    }

    fn has_sums(&self) -> Result<bool, StoreError> {
        match self.paths.sums.metadata() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
            status => Ok(status.at(&self.paths.sums, "stat")?.len() > 0),
        }
    }

    fn has_changed_since_stop(&self) -> Result<bool, StoreError> {
        let modified = self.image.metadata().and_then(|status| status.modified());
        let time = modified.at(&self.paths.image, "stat")?.duration_since(UNIX_EPOCH);
        Ok(![0, time.map_or(0, |time| time.as_nanos() as u64)].contains(&self.found.image_time))
    }

    /// What a replay would do. It writes nothing.
    fn read_log(&self, replay: Replay) -> Result<Replayed, StoreError> {
        let path = &self.paths.log;
        match open_if_present(path)? {
            Some(log) => read_log(&log, replay, |_, _| Ok(())),
            None => replay.run(0, |_, _| Ok(()), |_, _| Ok(())),
        }
        .map(|(replayed, _)| replayed)
        .at(path, "read")
    }

    fn examine(mut self) -> Result<Examined, StoreError> {
        let mut writes_to_replay = 0;
        if let Some(replay) = self.found.replay() {
            let (replayed, is_intact) = (self.read_log(replay)?, self.standing().intact);
            if is_intact {
                self.found.record.rank.seq = replayed.reached.min(self.standing().rank.seq);
            } else {
                self.found.close_log_after(replayed);
                writes_to_replay = replayed.writes;
            }
        }
        let Record { replica, geometry, .. } = self.found.record;
        let (mut dirty_bytes, mut has_clean_data) = (0, false);
        for group in 0..geometry.regions().div_ceil(GROUP_REGIONS) {
            let mut sector = [0; _];
            read_padded(&self.metadata, layout::entries_offset(group), &mut sector)
                .at(&self.paths.metadata, "read")?;
            let entries = layout::decode_entries(replica, group, &sector);
            for (region, entry) in layout::regions_of(group, geometry.regions()).zip(entries) {
                has_clean_data |= entry != DIRTY && entry != 0;
                if entry == DIRTY {
                    let chunks = geometry.chunks_of(region);
                    let start = geometry.bytes_of(chunks.start).start;
                    dirty_bytes += geometry.bytes_of(chunks.end - 1).end - start;
                }
            }
        }
        Ok(Examined {
            standing: self.standing(),
            is_unsummed: self.found.is_unsummed || (has_clean_data && !self.has_sums()?),
            is_changed: self.found.is_changed || self.has_changed_since_stop()?,
            record: self.found.record,
            dirty_bytes,
            writes_to_replay,
            lost_votes: self.found.lost_votes,
            device: self.device,
        })
    }
}
