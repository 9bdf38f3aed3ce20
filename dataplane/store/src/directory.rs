//! A directory that this process alone uses, and the creating and opening of replicas in it.
//! Everything here blocks.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::fs::SeekFrom;
use tercet_fabric::{Region, Waker};
use tercet_protocol::{Epoch, Geometry, Record, VolumeId};
use tracing::warn;

use crate::backend::{FileMedium, Files, read_padded, write_durably};
use crate::error::At;
use crate::live::LivePage;
use crate::{
    Damage, DirtyLimits, Loaded, OpenVolume, StoreError, StoreKind, Superblock, first_metadata,
};

/// How long a dead process's I/O may take to leave the kernel.
const IMAGE_LOCK_PATIENCE: Duration = Duration::from_secs(5);

/// What a directory has under one volume's name.
#[derive(Clone, Debug)]
pub enum Holding {
    Nothing,
    /// A creation that was never completed by a promise. It holds no data, and may be repeated.
    Unused(Record),
    Volume(Record),
}

#[derive(Debug)]
pub struct OpenSettings {
    pub kind: StoreKind,
    pub limits: DirtyLimits,
    /// Where its payloads will lie.
    pub memory: Vec<Arc<Region>>,
    /// Of its core.
    pub waker: Arc<Waker>,
}

#[derive(Debug)]
pub struct Directory {
    path: PathBuf,
    /// Holds the lock, which the kernel frees however the process ends.
    handle: File,
}

impl Directory {
    /// Creates the directory if need be.
    pub fn lock(path: &Path) -> Result<Self, StoreError> {
        let missing: Vec<_> = path.ancestors().take_while(|path| !path.exists()).collect();
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path)
            .at(path, "create the directory")?;
        // A new directory is durable only once its parent is synced.
        for created in missing.into_iter().filter(|path| !path.as_os_str().is_empty()) {
            File::open(created.join(".."))
                .and_then(|parent| parent.sync_all())
                .at(created, "sync")?;
        }
        let handle = File::open(path).at(path, "open the directory")?;
        match handle.try_lock() {
            Ok(()) => Ok(Self { path: path.into(), handle }),
            Err(TryLockError::WouldBlock) => {
                Err(StoreError::new(path, "locked: in use by another tercet process"))
            }
            Err(TryLockError::Error(cause)) => Err(cause).at(path, "lock the directory"),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn paths(&self, volume: &str) -> (PathBuf, PathBuf) {
        (self.path.join(format!("{volume}.img")), self.path.join(format!("{volume}.meta")))
    }

    /// Puts a whole file in place, durably. With `replace` false, an existing one is an error.
    pub fn install(&self, path: &Path, content: &[u8], replace: bool) -> Result<(), StoreError> {
        self.install_with(path, replace, |mut file| file.write_all(content))
    }

    fn install_with(
        &self,
        path: &Path,
        replace: bool,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> Result<(), StoreError> {
        let install = || {
            let file = tempfile::Builder::new().prefix(".tercet-").tempfile_in(&self.path)?;
            fill(file.as_file())?;
            file.as_file().sync_all()?;
            if replace { file.persist(path) } else { file.persist_noclobber(path) }?;
            self.handle.sync_all()
        };
        install().at(path, "write")
    }

    /// An error for any file that is in the way and that tercet cannot vouch for.
    pub fn inspect(&self, volume: &str) -> Result<Holding, StoreError> {
        let (image_path, metadata_path) = self.paths(volume);
        let image = open_if_present(&image_path)?;
        let Some(metadata) = open_if_present(&metadata_path)? else {
            let problem = "it has no metadata beside it, so tercet did not create it or has lost \
                           track of it, and will not overwrite it; put the metadata back, or use \
                           another directory";
            return image
                .map_or(Ok(Holding::Nothing), |_| Err(StoreError::new(&image_path, problem)));
        };
        let record = read_superblock(&metadata, &metadata_path)?.record;
        let is_blank = |image: &File| {
            rustix::fs::seek(image, SeekFrom::Data(0)) == Err(rustix::io::Errno::NXIO)
        };
        match image {
            _ if record.promise.epoch == Epoch(0) && image.as_ref().is_none_or(is_blank) => {
                Ok(Holding::Unused(record))
            }
            Some(_) => Ok(Holding::Volume(record)),
            None => Err(StoreError::new(
                &image_path,
                "the image is missing, though its metadata is here; put it back, and never a blank one",
            )),
        }
    }

    /// Makes a replica that holds only zeros.
    pub fn create(&self, volume: &str, record: Record) -> Result<(), StoreError> {
        let (image_path, metadata_path) = self.paths(volume);
        let replace = match self.inspect(volume)? {
            Holding::Nothing => false,
            Holding::Unused(_) => true,
            Holding::Volume(held) => {
                return Err(StoreError::new(
                    &image_path,
                    format!("it already holds volume {}", held.volume),
                ));
            }
        };
        if replace && image_path.exists() {
            fs::remove_file(&image_path).at(&image_path, "remove an unused image")?;
        }
        // Metadata first: a crash must not leave an image that looks like somebody else's.
        let (size_bytes, metadata) = (record.geometry.size_bytes, first_metadata(&record));
        self.install_with(&metadata_path, replace, |file| write_durably(file, &metadata))?;
        let create = || {
            let image =
                OpenOptions::new().write(true).create_new(true).mode(0o600).open(&image_path)?;
            image.set_len(size_bytes)?;
            image.sync_all()?;
            self.handle.sync_all()
        };
        create().at(&image_path, &format!("create an image of {size_bytes} bytes"))
    }

    /// Removes the replica of this very volume, which is not open. It may be repeated.
    pub fn delete(&self, volume: &str, id: VolumeId) -> Result<(), StoreError> {
        let (image_path, metadata_path) = self.paths(volume);
        let Some(metadata) = open_if_present(&metadata_path)? else { return Ok(()) };
        if read_superblock(&metadata, &metadata_path)?.record.volume != id {
            return Ok(());
        }
        // The image first: a crash must not leave one that looks like somebody else's.
        for path in [&image_path, &metadata_path] {
            match fs::remove_file(path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
                removed => removed.and_then(|()| self.handle.sync_all()),
            }
            .at(path, "remove")?;
        }
        Ok(())
    }

    pub fn open(&self, volume: &str, settings: OpenSettings) -> Result<OpenVolume, StoreError> {
        let OpenSettings { kind, limits, memory, waker } = settings;
        let (image_path, metadata_path) = self.paths(volume);
        let open =
            |path: &Path| OpenOptions::new().read(true).write(true).open(path).at(path, "open");
        let (image, metadata) = (open(&image_path)?, open(&metadata_path)?);
        lock_image(&image, &image_path)?;
        let found = read_superblock(&metadata, &metadata_path)?;
        let (size_bytes, actual_bytes) =
            (found.record.geometry.size_bytes, image.metadata().at(&image_path, "stat")?.len());
        // A growth that was cut short leaves a hole at the end.
        let has_more =
            rustix::fs::seek(&image, SeekFrom::Data(size_bytes)) != Err(rustix::io::Errno::NXIO);
        if actual_bytes < size_bytes || has_more {
            let problem = format!(
                "it has {actual_bytes} bytes, but the volume has {size_bytes}; put the whole image back"
            );
            return Err(StoreError::new(&image_path, problem));
        }

        let page = LivePage::open(found.record.replica, &image)
            .inspect_err(|cause| {
                let path = image_path.display();
                warn!("{path}: no page in /dev/shm, so a kill will count as a power loss: {cause}");
            })
            .ok();
        let mut medium = FileMedium { files: Files { image, metadata }, page };
        let loaded = Loaded::load(&mut medium, limits)
            .map_err(|error| StoreError::new(&metadata_path, error))?;
        OpenVolume::new(medium, loaded, &image_path, kind, memory, &waker)
    }
}

fn open_if_present(path: &Path) -> Result<Option<File>, StoreError> {
    match fs::symlink_metadata(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        // Opening a pipe would block, and a dangling link is still somebody's.
        _ if !path.is_file() => Err(StoreError::new(path, Damage::Foreign)),
        _ => File::open(path).map(Some).at(path, "open"),
    }
}

fn read_superblock(metadata: &File, path: &Path) -> Result<Superblock, StoreError> {
    let mut bytes = [0; _];
    read_padded(metadata, 0, &mut bytes).at(path, "read")?;
    let is_standard = |Superblock { record, .. }: &Superblock| {
        record.geometry == Geometry::standard(record.geometry.size_bytes)
    };
    let found = Superblock::newest(&bytes).map_err(|damage| StoreError::new(path, damage))?;
    Some(found).filter(is_standard).ok_or_else(|| StoreError::new(path, Damage::Foreign))
}

/// io_uring finishes a killed process's writes after it is gone. They keep its lock on the image
/// until they have landed, so none can overwrite newer data.
fn lock_image(image: &File, path: &Path) -> Result<(), StoreError> {
    let deadline = Instant::now() + IMAGE_LOCK_PATIENCE;
    loop {
        match image.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(TryLockError::WouldBlock) => {
                return Err(StoreError::new(path, "in use by another process"));
            }
            Err(TryLockError::Error(cause)) => return Err(cause).at(path, "lock"),
        }
    }
}
