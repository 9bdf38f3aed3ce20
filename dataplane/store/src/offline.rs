//! A replica that no process has open: what a start would find, and making a new volume of it.

use std::fs::{File, OpenOptions, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tercet_protocol::{Record, Standing, VolumeId};

use crate::backend::{births, read_padded, write_durably};
use crate::device::{Claim, open_device};
use crate::directory::lock_image;
use crate::error::At;
use crate::layout::{self, DIRTY, GROUP_REGIONS};
use crate::paths::{Paths, names_in, read_superblock};
use crate::{Batch, Directory, Holding, StoreError, Superblock, live};

#[derive(Clone, Debug)]
pub struct Examined {
    pub record: Record,
    pub standing: Standing,
    /// Of the regions that are flagged dirty.
    pub dirty_bytes: u64,
    pub device: Option<PathBuf>,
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
    /// Makes the replica the only member of another volume, in one write of its superblock.
    pub fn secede(&self, volume: &str, id: VolumeId) -> Result<(), StoreError> {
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
        next.stopped_intact = true;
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
    fn standing(&self) -> Standing {
        let owner = self.metadata.metadata().ok().map(|status| status.uid());
        let note =
            owner.and_then(|owner| live::peek(self.found.record.replica, &self.image, owner));
        self.found.standing(note.filter(|note| !note.is_syncing || self.device.is_none()))
    }

    fn examine(self) -> Result<Examined, StoreError> {
        let Record { replica, geometry, .. } = self.found.record;
        let mut dirty_bytes = 0;
        for group in 0..geometry.regions().div_ceil(GROUP_REGIONS) {
            let mut sector = [0; _];
            read_padded(&self.metadata, layout::entries_offset(group), &mut sector)
                .at(&self.paths.metadata, "read")?;
            let entries = layout::decode_entries(replica, group, &sector);
            for (region, entry) in layout::regions_of(group, geometry.regions()).zip(entries) {
                if entry == DIRTY {
                    let chunks = geometry.chunks_of(region);
                    let start = geometry.bytes_of(chunks.start).start;
                    dirty_bytes += geometry.bytes_of(chunks.end - 1).end - start;
                }
            }
        }
        let standing = self.standing();
        Ok(Examined { record: self.found.record, standing, dirty_bytes, device: self.device })
    }
}
