//! What the core, the helpers and the monitor share about an image, whether or not its files are open.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use crossbeam_queue::ArrayQueue;
use tercet_memory::SharedMap;

use super::slow_faults::SlowFaults;
use crate::device::Device;
use crate::file_system::{copies_on_write, is_in_memory, reports_holes};
use crate::live::LivePage;
use crate::monitor::Findings;
use crate::mtime;
use crate::paths::Paths;
use crate::reserve::{Reserve, Share};

#[derive(Debug)]
pub(crate) struct ImageState {
    /// If the image is one.
    pub device: Option<Arc<Device>>,
    pub is_in_memory: bool,
    pub reports_holes: bool,
    /// No hole may be punched in the image.
    pub is_thick: bool,
    /// It is thick, and has all its space.
    pub is_allocated: AtomicBool,
    /// The start has read all that it needs from the files.
    pub has_started: AtomicBool,
    pub reserve: Arc<Reserve>,
    /// A device needs none until it has snapshots.
    share: OnceLock<Share>,
    /// The size of its pool, unless it was opened offline.
    pool_bytes: Option<u64>,
    has_snapshots: AtomicBool,
    pub(super) kept_paths: [PathBuf; 3],
    /// One of those may have been made or renamed since the directory was synced.
    pub(super) has_new_names: AtomicBool,
    pub findings: Findings,
    pub mtime: mtime::Watch,
    pub slow_faults: SlowFaults,
    /// A change has begun that no sync of the store's has covered.
    pub(super) is_unsynced: AtomicBool,
    /// The error of a sync that the store did not ask for, which its next one reports.
    pub(super) failed_sync: Mutex<Option<io::Error>>,
    pub(super) page: Mutex<Option<LivePage>>,
    pub(super) room_bytes: AtomicU64,
    /// What the image file's length should be. Locked while that changes.
    pub(super) length: Mutex<u64>,
    pub(super) synced_time: AtomicU64,
    /// When that was read.
    pub(super) synced_at: AtomicU64,
    /// A mapping of all the room, which the core takes when a mapped image grows.
    pub(super) longer_mapping: ArrayQueue<SharedMap>,
    /// A mapping that the core has taken since, to take the place of the next field.
    pub(super) new_mapping: ArrayQueue<SharedMap>,
    /// Keeps the image's lock, its inode and its mount while no descriptor does. It is dropped last.
    pub(super) mapping: Mutex<Option<SharedMap>>,
}

impl ImageState {
    pub(crate) fn new(
        image: &File,
        device: Option<Arc<Device>>,
        size_bytes: u64,
        reserve: Arc<Reserve>,
        pool_bytes: Option<u64>,
        paths: &Paths,
    ) -> io::Result<Self> {
        let share = pool_bytes.filter(|_| device.is_none()).map(|bytes| reserve.share(bytes));
        Ok(Self {
            length: image.metadata()?.len().max(size_bytes).into(),
            // A device's node is in memory too.
            is_in_memory: device.is_none() && is_in_memory(image),
            reports_holes: device.is_none() && reports_holes(image),
            is_thick: false,
            is_allocated: false.into(),
            has_started: false.into(),
            device,
            reserve,
            share: share.map_or_else(OnceLock::new, OnceLock::from),
            pool_bytes,
            has_snapshots: false.into(),
            kept_paths: paths.kept.clone(),
            has_new_names: true.into(),
            findings: Findings::default(),
            mtime: mtime::Watch::default(),
            slow_faults: SlowFaults::default(),
            is_unsynced: false.into(),
            failed_sync: Mutex::default(),
            page: Mutex::default(),
            room_bytes: size_bytes.into(),
            synced_time: 0.into(),
            synced_at: 0.into(),
            longer_mapping: ArrayQueue::new(1),
            new_mapping: ArrayQueue::new(1),
            mapping: Mutex::default(),
        })
    }

    /// On a file system that copies on write, a copy that was made thick elsewhere is thin.
    pub(crate) fn thick_if(self, is_thick: bool, image: &File) -> Self {
        Self { is_thick: is_thick && !copies_on_write(image), ..self }
    }

    /// As [`Room::bytes`](crate::Room::bytes).
    pub(crate) fn room_bytes(&self) -> u64 {
        self.room_bytes.load(Ordering::Acquire)
    }

    /// Whether a write to the image may need new space in the directory.
    #[inline]
    pub(crate) fn is_thin(&self) -> bool {
        self.device.is_none() && !self.is_allocated.load(Ordering::Relaxed)
    }

    /// Whether a write may need new space in the directory, for the image or for a snapshot.
    #[inline]
    pub(crate) fn needs_room(&self) -> bool {
        self.is_thin() || self.has_snapshots.load(Ordering::Relaxed)
    }

    pub(super) fn note_snapshots(&self, has_snapshots: bool) {
        self.has_snapshots.store(has_snapshots, Ordering::Relaxed);
        if let Some(bytes) = self.pool_bytes.filter(|_| has_snapshots) {
            self.share.get_or_init(|| self.reserve.share(bytes));
        }
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.reserve.is_full() && self.needs_room()
    }

    /// As [`Disk::image_time`](crate::Disk::image_time).
    pub(super) fn synced_time(&self) -> u64 {
        self.synced_time.load(Ordering::Acquire)
    }

    /// Says in the crash note whether a sync is running, or has failed, of which the store knows nothing.
    pub(super) fn note_closing_sync(&self, is_syncing: bool) {
        let page = self.page.lock().expect("a panic aborts the process");
        page.iter().for_each(|page| page.set_closing_sync(is_syncing));
    }

    /// Maps the image anew. It uses the same open file as before, whose end would look like another
    /// process's close.
    pub(super) fn map_again(&self, image: &File, length: usize) -> io::Result<SharedMap> {
        match &*self.mapping.lock().expect("a panic aborts the process") {
            Some(mapping) => mapping.with_length(length),
            None => SharedMap::new(image, length),
        }
    }

    /// The pages of a mapped image count as the process's memory for as long as they stay mapped.
    pub(super) fn release_pages(&self) {
        let mut mapping = self.mapping.lock().expect("a panic aborts the process");
        if let Some(newer) = self.new_mapping.pop() {
            *mapping = Some(newer);
        }
        mapping.iter().for_each(SharedMap::release_pages);
    }
}
