//! Makes a replica of a raw image where that lies. Everything here blocks.
//!
//! The replica's image is a second name of the file until the import has finished. So removing the
//! replica, at any point before that, leaves the file as it was.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::Access;
use rustix::process::geteuid;
use tercet_protocol::{Epoch, Record};

use crate::backend::{data_after, write_durably};
use crate::error::At;
use crate::layout::{self, GROUP_REGIONS};
use crate::paths::{Paths, install, remove, sync_parent};
use crate::stamps::Stamps;
use crate::{Batch, Directory, Holding, Stamp, StoreError, first_metadata};

impl Directory {
    /// Fails unless the file could become this volume's image, and then lose its present name.
    pub fn check_adoption(&self, volume: &str, file: &Path) -> Result<(), StoreError> {
        let (paths, status) =
            (Paths::new(self.path(), volume), fs::metadata(file).at(file, "stat")?);
        let is_own = status.uid() == geteuid().as_raw() || geteuid().is_root();
        let objections = [
            (paths.claim.exists(), "the replica keeps this volume on a block device"),
            (!status.is_file(), "it is not a plain file"),
            (!is_own, "it belongs to another user than the replica's"),
            (status.mode() & 0o200 == 0, "it is read-only"),
            (status.nlink() > 1, "it has another name too"),
            (file.with_extension("meta").exists(), "it is the image of a replica"),
        ];
        if let Some((_, problem)) = objections.into_iter().find(|(applies, _)| *applies) {
            return Err(StoreError::new(file, problem));
        }
        let parent = file.parent().unwrap_or(file);
        rustix::fs::access(parent, Access::WRITE_OK).at(file, "move it")?;
        // Only an attempt tells, since two mounts of one file system refuse a link too.
        let link = |name: &Path| fs::hard_link(file, name);
        match tempfile::Builder::new().prefix(".tercet-").make_in(self.path(), link) {
            Err(cause) if cause.kind() == io::ErrorKind::CrossesDevices => {
                Err(StoreError::new(file, "it is on another mount than the replica's directory"))
            }
            linked => linked.map(drop).at(file, "link it into the replica's directory"),
        }
    }

    /// Makes a replica whose image is the file. It has no checksums, as a replica of format 1 has
    /// none, and gets them in the same way. `image` is the file, open.
    pub fn adopt(
        &self,
        volume: &str,
        record: &Record,
        file: &Path,
        image: &File,
    ) -> Result<(), StoreError> {
        self.check_adoption(volume, file)?;
        let paths = Paths::new(self.path(), volume);
        if let Holding::Volume(held) = paths.holding()? {
            let problem = format!("it already holds volume {}", held.volume);
            return Err(StoreError::new(&paths.image, problem));
        }
        image.sync_all().at(file, "sync")?;
        let stamps = stamps_of(image, record).at(file, "find its holes")?;
        remove(&paths.image)?;
        paths.remove_all_but_image()?;
        // Metadata first: a crash must not leave an image that looks like somebody else's.
        install(&paths.metadata, false, |metadata| {
            write_durably(metadata, &first_metadata(record))?;
            write_durably(metadata, &encode(&stamps, record))
        })?;
        let linked = fs::hard_link(file, &paths.image).and_then(|()| sync_parent(&paths.image));
        linked.at(&paths.image, "make a link")?;
        let found = fs::metadata(&paths.image).at(&paths.image, "stat")?;
        if !is_same(&found, &image.metadata().at(file, "stat")?) {
            remove(&paths.image)?;
            return Err(StoreError::new(file, "it has been replaced in the meantime"));
        }
        self.monitor().measure(&paths.image);
        Ok(())
    }

    /// Whether removing the volume's copy loses nothing: no relay has used it, and its image is blank
    /// or is an adopted file that still has its first name.
    pub fn is_unused(&self, volume: &str) -> bool {
        let paths = Paths::new(self.path(), volume);
        match paths.holding() {
            Ok(Holding::Unused(_)) => true,
            Ok(Holding::Volume(record)) if record.promise.epoch == Epoch(0) => {
                fs::symlink_metadata(&paths.image).is_ok_and(|image| image.nlink() > 1)
            }
            _ => false,
        }
    }

    /// Removes the first name of an adopted file. It fails unless the file is this volume's image.
    pub fn finish_adoption(&self, volume: &str, file: &Path) -> Result<(), StoreError> {
        let image = Paths::new(self.path(), volume).image;
        let status = |path: &Path| fs::symlink_metadata(path).at(path, "stat");
        let own = status(&image)?;
        let is_other_name = image.canonicalize().is_ok_and(|real| real != file);
        if !(is_other_name && own.nlink() > 1 && is_same(&own, &status(file)?)) {
            return Err(StoreError::new(file, "it is no second name of this replica's image"));
        }
        fs::set_permissions(&image, Permissions::from_mode(0o600)).at(&image, "make it private")?;
        remove(file)
    }
}

fn is_same(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Each chunk that is not a hole counts as adopted before the first epoch.
fn stamps_of(image: &File, record: &Record) -> io::Result<Stamps> {
    let (mut stamps, geometry) = (Stamps::of_zeros(record.geometry), record.geometry);
    let mut data = 0..0;
    for (chunk, bytes) in (0..geometry.chunks()).map(|chunk| (chunk, geometry.bytes_of(chunk))) {
        if data.end <= bytes.start {
            data = data_after(image, bytes.start)?;
        }
        if data.is_empty() {
            break;
        } else if data.start < bytes.end {
            stamps.set(chunk, Stamp::adopted_at(record.rank));
        }
    }
    Ok(stamps)
}

/// The regions' entries and their pages of stamps, as a replica that has saved them all leaves them.
fn encode(stamps: &Stamps, record: &Record) -> Batch {
    let (mut batch, count) = (Batch::default(), record.geometry.regions());
    for group in 0..count.div_ceil(GROUP_REGIONS) {
        let regions = layout::regions_of(group, count);
        let digests = regions.clone().map(|region| stamps.digest(region));
        batch.push(
            layout::entries_offset(group),
            layout::encode_entries(record.replica, group, digests),
        );
        for region in regions.filter(|&region| stamps.digest(region) != 0) {
            batch.push(layout::stamps_offset(region), stamps.bytes_of(region));
        }
    }
    batch
}
