//! A directory that this process alone uses, and the creating and opening of replicas in it.
//! Everything here blocks.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use tercet_protocol::{ClusterId, Record, Space, VolumeId};
use tracing::warn;

use crate::backend::{FileMedium, Files, Helpers, ImageState, write_durably};
use crate::device::{Claim, Device};
use crate::error::At;
use crate::file_system::{has_prompt_times, overwrite_in_place};
use crate::live::{self, LivePage};
use crate::monitor::Monitor;
use crate::paths::{
    Paths, has_image_files, install, link, names_in, open_if_present, read_superblock, remove,
};
use crate::reserve::{Need, Reserve};
use crate::{
    CoreIo, DirtyLimits, Holding, Loaded, OpenVolume, StoreError, StoreKind, first_metadata,
};

/// How long a dead process's I/O may take to leave the kernel.
pub(crate) const IMAGE_LOCK_TIMEOUT: Duration = Duration::from_secs(5);
/// Whoever asks whether a directory is in use holds its lock for a moment.
const DIRECTORY_LOCK_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub struct OpenSettings {
    pub kind: StoreKind,
    pub limits: DirtyLimits,
    /// The size of its pool, which bounds the writes in flight.
    pub pool_bytes: u64,
    pub core: Arc<CoreIo>,
}

#[derive(Debug)]
pub struct Directory {
    path: PathBuf,
    /// Holds the lock, which the kernel frees however the process ends.
    handle: File,
    /// By volume. Each is held until the process ends.
    devices: Mutex<HashMap<String, Arc<Device>>>,
    /// By the number of the device that an image is, or lies on.
    helpers: Mutex<HashMap<u64, Weak<Helpers>>>,
    reserve: Arc<Reserve>,
    monitor: Arc<Monitor>,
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
        if !try_lock(&handle, DIRECTORY_LOCK_TIMEOUT).at(path, "lock the directory")? {
            return Err(StoreError::new(path, "locked: in use by another tercet process"));
        }
        let reserve = Arc::new(Reserve::new(path).at(path, "open the directory")?);
        let monitor = Arc::new(Monitor::new(path, reserve.clone()));
        let (devices, helpers) = Default::default();
        Ok(Self { path: path.into(), handle, devices, helpers, reserve, monitor })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    pub(crate) fn reserve(&self) -> &Reserve {
        &self.reserve
    }

    fn paths(&self, volume: &str) -> Paths {
        Paths::new(&self.path, volume)
    }

    /// Puts a whole file in place, durably. With `replace` false, an existing one is an error.
    pub fn install(&self, path: &Path, content: &[u8], replace: bool) -> Result<(), StoreError> {
        self.with_room(|| install(path, replace, |mut file| file.write_all(content)))
    }

    /// Replaces a whole file. After a power loss it may hold anything.
    pub fn replace_unsynced(&self, path: &Path, content: &[u8]) -> Result<(), StoreError> {
        self.with_room(|| crate::paths::replace_unsynced(path, content))
    }

    /// Fails, or blocks, if the disk takes no writes. A read would be answered from the cache.
    pub fn try_disk(&self) -> Result<(), StoreError> {
        let write = || {
            let mut file = tempfile::tempfile_in(&self.path)?;
            file.write_all(b"tercet")?;
            file.sync_data()
        };
        // A want of room or of descriptors says nothing about the disk.
        let is_shortage = |cause: &io::Error| {
            let shortages = [libc::ENOSPC, libc::EDQUOT, libc::EMFILE, libc::ENFILE, libc::ENOMEM];
            cause.raw_os_error().is_some_and(|code| shortages.contains(&code))
        };
        match write() {
            Err(cause) if is_shortage(&cause) => Ok(()),
            outcome => outcome.at(&self.path, "write"),
        }
    }

    /// Runs `make`, which adds a small file to the directory, with the reserve's space if need be.
    pub fn with_reserve<T>(&self, make: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        self.reserve.with_room(Need::Upkeep, make)
    }

    fn with_room<T>(
        &self,
        attempt: impl FnMut() -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        self.reserve.with_room(Need::Upkeep, attempt)
    }

    /// An error for any file that is in the way and that tercet cannot vouch for.
    pub fn inspect(&self, volume: &str) -> Result<Holding, StoreError> {
        self.paths(volume).holding()
    }

    fn devices(&self) -> MutexGuard<'_, HashMap<String, Arc<Device>>> {
        self.devices.lock().expect("a panic aborts the process")
    }

    /// Keeps the volume's image on a block device. Unless that holds the replica already, all of it
    /// is read, or with `overwrite` erased, which may take hours.
    pub fn use_device(&self, volume: &str, path: &Path, overwrite: bool) -> Result<(), StoreError> {
        if let Some(held) = self.devices().get(volume) {
            let problem = format!("{volume} is given {} too; name one", held.path().display());
            return (held.path() == path).then_some(()).ok_or(StoreError::new(path, problem));
        }
        let paths = self.paths(volume);
        let (claim, holding) = (Claim::read(&paths.claim)?, paths.holding()?);
        let is_file = fs::symlink_metadata(&paths.image).is_ok_and(|image| !image.is_symlink());
        if is_file || (claim.is_none() && !matches!(holding, Holding::Nothing)) {
            let problem = "this replica is kept in a file; to move it to a device, start a replica \
                           with another --dir, and replace the member";
            return Err(StoreError::new(&paths.image, problem));
        }
        let device = Device::open(path, paths.clone())?;
        match (claim, holding) {
            (Some(claim), Holding::Volume(_)) => {
                device.resume(claim)?;
                device.take_more(overwrite)?;
            }
            (Some(claim), _) if claim.erasing > 0 && device.resume(claim.clone()).is_ok() => {
                device.finish_erasing()?;
                device.take_more(overwrite)?;
            }
            (claim, _) => {
                self.refuse_neighbours_disk(volume, &device)?;
                if claim.as_ref().is_some_and(|claim| claim.erasing > 0) {
                    paths.remove_all_but_image()?;
                }
                device.take(claim.as_ref(), overwrite)?;
            }
        }
        link(&paths.image, path)?;
        self.devices().insert(volume.into(), device.into());
        Ok(())
    }

    /// A volume that fills its device leaves no label there.
    fn refuse_neighbours_disk(&self, volume: &str, device: &Device) -> Result<(), StoreError> {
        let disk = device.disk()?;
        for other in names_in(&self.path, ".device")?.iter().filter(|&other| other != volume) {
            let paths = self.paths(other);
            let is_same = |claim: Claim| !disk.is_empty() && claim.disk == disk;
            if Claim::read(&paths.claim)?.is_some_and(is_same) && paths.metadata.exists() {
                let problem = format!(
                    "it holds this directory's replica of {other:?}, which not even \
                     --overwrite-devices erases; name another device, or delete that volume first"
                );
                return Err(StoreError::new(device.path(), problem));
            }
        }
        Ok(())
    }

    /// Of a replica that exists. If this process was not given it, it is found by the link.
    fn device(&self, volume: &str) -> Result<Option<Arc<Device>>, StoreError> {
        if let Some(device) = self.devices().get(volume) {
            return Ok(Some(device.clone()));
        }
        let paths = self.paths(volume);
        let Some(claim) = Claim::read(&paths.claim)? else { return Ok(None) };
        let device = Arc::new(Device::open(&paths.device()?, paths)?);
        device.resume(claim)?;
        self.devices().insert(volume.into(), device.clone());
        Ok(Some(device))
    }

    /// Fails if the volume's image could never have this size here. It changes nothing.
    pub fn check_size(&self, volume: &str, size_bytes: u64) -> Result<(), StoreError> {
        let (paths, device) = (self.paths(volume), self.devices().get(volume).cloned());
        let fits = match device {
            Some(device) => device.check_room(size_bytes),
            None => self.with_reserve(|| tempfile::tempfile_in(&self.path)?.set_len(size_bytes)),
        };
        fits.at(&paths.image, &format!("hold an image of {size_bytes} bytes"))
    }

    /// The cluster whose relay last opened the copy, if the copy names one.
    pub fn cluster_of(&self, volume: &str) -> Option<ClusterId> {
        let text = io::read_to_string(open_if_present(&self.paths(volume).cluster).ok()??.take(64));
        text.ok()?.trim().parse().ok()
    }

    pub fn set_cluster(&self, volume: &str, cluster: ClusterId) -> Result<(), StoreError> {
        if self.cluster_of(volume) == Some(cluster) {
            return Ok(());
        }
        self.install(&self.paths(volume).cluster, format!("{cluster}\n").as_bytes(), true)
    }

    /// Makes a replica that holds only zeros.
    pub fn create(&self, volume: &str, record: Record) -> Result<(), StoreError> {
        let paths = self.paths(volume);
        let replace = match paths.holding()? {
            Holding::Nothing => false,
            Holding::Unused(_) => true,
            Holding::Volume(held) => {
                return Err(StoreError::new(
                    &paths.image,
                    format!("it already holds volume {}", held.volume),
                ));
            }
        };
        let size_bytes = record.geometry.size_bytes;
        self.check_size(volume, size_bytes)?;
        let metadata = first_metadata(&record);
        let describe = || {
            paths.forget_thick()?;
            paths.forget_snapshots()?;
            remove(&paths.log)?;
            remove(&paths.sums)?;
            install(&paths.metadata, replace, |file| write_durably(file, &metadata))?;
            paths.open_sums().map(drop)
        };
        let device = self.devices().get(volume).cloned();
        if let Some(device) = device {
            if !replace {
                device.await_blank()?;
            }
            return describe();
        } else if paths.claim.exists() {
            let problem = "this volume is meant for a block device; start the replica with \
                           --device, or to use a file, remove this and the .img link beside it";
            return Err(StoreError::new(&paths.claim, problem));
        }

        if replace {
            remove(&paths.image)?;
        }
        // Metadata first: a crash must not leave an image that looks like somebody else's.
        describe()?;
        let create = || {
            let image =
                OpenOptions::new().write(true).create_new(true).mode(0o600).open(&paths.image)?;
            overwrite_in_place(&image);
            image.set_len(size_bytes)?;
            image.sync_all()?;
            self.handle.sync_all()
        };
        let created = create();
        self.monitor.measure(&paths.image);
        created.at(&paths.image, &format!("create an image of {size_bytes} bytes"))
    }

    /// The room on the directory's disk, and what all its images together use and are promised.
    pub fn space(&self) -> Result<Space, StoreError> {
        self.monitor.space().at(&self.path, "measure its space")
    }

    /// Removes the replica of this very volume, which is not open, and returns whether there was one.
    /// It may be repeated.
    pub fn delete(&self, volume: &str, id: VolumeId) -> Result<bool, StoreError> {
        let paths = self.paths(volume);
        let record = paths.superblock()?.map(|found| found.record);
        let Some(record) = record.filter(|record| record.volume == id) else { return Ok(false) };
        if let Some(device) = self.device(volume)? {
            paths.check_claim(&device.claim(), &record)?;
            live::forget(record.replica, &device.image().at(&paths.image, "open")?);
            return self
                .with_room(|| device.delete_volume(record.geometry.size_bytes))
                .map(|()| true);
        }
        if let Some(image) = open_if_present(&paths.image)? {
            live::forget(record.replica, &image);
        }
        // The image first: a crash must not leave one that looks like somebody else's.
        self.with_room(|| remove(&paths.image))?;
        self.monitor.measure(&paths.image);
        if !has_image_files(&self.path)? {
            self.reserve.remove();
        }
        self.with_room(|| paths.remove_all_but_image()).map(|()| true)
    }

    pub fn open(&self, volume: &str, settings: OpenSettings) -> Result<OpenVolume, StoreError> {
        let OpenSettings { kind, limits, pool_bytes, core } = settings;
        self.monitor.open_images.make_way();
        let (paths, mut medium) = (self.paths(volume), self.open_files(volume, Some(pool_bytes))?);
        let watched = self.monitor.watch(&medium.files, paths.clone()).at(&paths.image, "watch")?;
        let loaded = Loaded::load(&mut medium, limits)
            .map_err(|error| StoreError::new(&paths.metadata, error))?;
        let files = &medium.files;
        if files.device.is_none() && has_prompt_times(&files.image) {
            files.mtime.start(&files.image, medium.page.clone()).at(&paths.image, "stat")?;
        }
        files.keep_thick(&paths.image);
        let helpers = self.helpers_for(&medium.files).at(&paths.image, "start helper threads")?;
        OpenVolume::new(medium, watched, loaded, kind, core, helpers)
    }

    /// Each disk has its own, so that one which hangs holds up no other.
    fn helpers_for(&self, files: &Files) -> io::Result<Arc<Helpers>> {
        let status = files.image.metadata()?;
        let disk = if files.device.is_some() { status.rdev() } else { status.dev() };
        let mut all = self.helpers.lock().expect("a panic aborts the process");
        let known = all.entry(disk).or_default();
        known
            .upgrade()
            .map_or_else(Helpers::spawn, Ok)
            .inspect(|used| *known = Arc::downgrade(used))
    }

    /// With `pool_bytes`, the image gets its share of the reserve.
    pub(crate) fn open_files(
        &self,
        volume: &str,
        pool_bytes: Option<u64>,
    ) -> Result<FileMedium, StoreError> {
        let (paths, device) = (self.paths(volume), self.device(volume)?);
        let open =
            |path: &Path| OpenOptions::new().read(true).write(true).open(path).at(path, "open");
        let image = match &device {
            Some(device) => device.image().at(&paths.image, "open")?,
            None => open(&paths.image)
                .and_then(|image| lock_image(&image, &paths.image).map(|()| image))?,
        };
        let metadata = open(&paths.metadata)?;
        let record = read_superblock(&metadata, &paths.metadata)?.record;
        let size_bytes = record.geometry.size_bytes;
        if let Some(device) = &device {
            paths.check_claim(&device.claim(), &record)?;
            device.fit(record.replica, size_bytes).at(&paths.image, "open")?;
        } else {
            paths.check_length(&image, size_bytes)?;
        }

        let page = LivePage::open(record.replica, &image)
            .inspect_err(|cause| {
                let path = paths.image.display();
                warn!("{path}: no page in /dev/shm, so a kill will count as a power loss: {cause}");
            })
            .ok();

        let log = self.with_room(|| paths.open_log())?;
        lock_image(&log, &paths.log)?;
        let sums = self.with_room(|| paths.open_sums())?;
        let state =
            ImageState::new(&image, device, size_bytes, self.reserve.clone(), pool_bytes, &paths);
        let state = state.at(&paths.image, "stat")?.thick_if(paths.is_thick()?, &image);
        let files = Files::new([image, metadata, sums], Some(log), state.into());
        Ok(FileMedium { files: files.into(), page })
    }
}

/// io_uring finishes a killed process's writes after it is gone. They keep its lock on the file
/// until they have landed, so none can overwrite newer data.
pub(crate) fn lock_image(image: &File, path: &Path) -> Result<(), StoreError> {
    let is_ours = try_lock(image, IMAGE_LOCK_TIMEOUT).at(path, "lock")?;
    is_ours.then_some(()).ok_or_else(|| StoreError::new(path, "in use by another process"))
}

fn try_lock(file: &File, timeout: Duration) -> io::Result<bool> {
    let attempt = || match file.try_lock() {
        Ok(()) => Some(Ok(true)),
        Err(TryLockError::WouldBlock) => None,
        Err(TryLockError::Error(cause)) => Some(Err(cause)),
    };
    retry_within(timeout, attempt).unwrap_or(Ok(false))
}

pub(crate) fn retry_within<T>(timeout: Duration, attempt: impl Fn() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + timeout;
    loop {
        match attempt() {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
            result => return result,
        }
    }
}
