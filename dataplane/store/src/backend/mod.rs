//! The real disk: files, driven in one of three ways. Whatever may block goes to helper threads.

mod blocking;
mod file_disk;
mod files;
mod log_file;
mod mapped;
mod room;
mod slow_faults;
mod surface;
mod uring;
mod workers;
mod writeback;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use tercet_fabric::{ImageMap, Pool, Region, Waker};
use tercet_protocol::Record;
use tracing::{info, warn};

use crate::error::At;
use crate::live::LivePage;
use crate::log::LOG_PAGE_BYTES;
use crate::{Loaded, LogLimits, Store, StoreError};
pub use file_disk::FileDisk;
use file_disk::Log;
pub(crate) use files::{
    FileMedium, Files, allocate, births, data_after, read_padded, read_pages, reopen, write_durably,
};
use log_file::Aligned;
pub(crate) use log_file::read_log;
use mapped::Mapped;
pub use room::Room;
use uring::Uring;
pub use uring::probe_uring;
use workers::Workers;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StoreKind {
    /// `Mmap` on tmpfs; elsewhere `Uring`, or `Threads` where that is forbidden.
    #[default]
    Auto,
    Uring,
    Mmap,
    Threads,
}

impl StoreKind {
    pub const ALL: [Self; 4] = [Self::Auto, Self::Uring, Self::Mmap, Self::Threads];

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Uring => "uring",
            Self::Mmap => "mmap",
            Self::Threads => "threads",
        }
    }
}

enum Driver {
    Uring(Box<Uring>),
    Mapped(Mapped),
    Threads,
}

impl Driver {
    fn new(
        files: &Arc<Files>,
        size_bytes: u64,
        path: &Path,
        kind: StoreKind,
        is_in_memory: bool,
        memory: Vec<Arc<Region>>,
    ) -> Result<Self, StoreError> {
        let uring = |memory| Uring::new(files, memory).map(|uring| Self::Uring(Box::new(uring)));
        let mapped = || {
            Mapped::new(files, size_bytes as usize, is_in_memory).map(Self::Mapped).at(path, "map")
        };
        match kind {
            StoreKind::Auto if is_in_memory => mapped(),
            StoreKind::Auto => Ok(uring(memory).unwrap_or_else(|cause| {
                info!("{}: io_uring is not available: {cause}", path.display());
                Self::Threads
            })),
            StoreKind::Uring => uring(memory).at(path, "use io_uring (try --store threads)"),
            StoreKind::Mmap if files.device.is_some() => {
                Err(StoreError::new(path, "the mmap store is not for devices; use --store auto"))
            }
            StoreKind::Mmap => {
                if !is_in_memory {
                    warn!(
                        "{}: mmap is for tmpfs; here a page fault stalls the core",
                        path.display()
                    );
                }
                mapped()
            }
            StoreKind::Threads => Ok(Self::Threads),
        }
    }

    fn kind(&self) -> StoreKind {
        match self {
            Self::Uring(_) => StoreKind::Uring,
            Self::Mapped(_) => StoreKind::Mmap,
            Self::Threads => StoreKind::Threads,
        }
    }
}

/// A replica's files, opened on the control thread and on their way to a core.
pub struct OpenVolume {
    workers: Workers,
    driver: Driver,
    loaded: Loaded,
    page: Option<LivePage>,
    room: Room,
    log: Log,
}

impl OpenVolume {
    pub(crate) fn new(
        FileMedium { files, page }: FileMedium,
        loaded: Loaded,
        path: &Path,
        kind: StoreKind,
        memory: Vec<Arc<Region>>,
        waker: &Arc<Waker>,
    ) -> Result<Self, StoreError> {
        let file_system = rustix::fs::fstatfs(&files.image).at(path, "stat")?;
        // A device's node is in memory too.
        let is_in_memory = file_system.f_type == libc::TMPFS_MAGIC && files.device.is_none();
        log_file::prepare(&files).at(path, "prepare its log")?;
        let log = if is_in_memory {
            let page = files.log.try_clone().and_then(|log| ImageMap::new(log, LOG_PAGE_BYTES));
            Log::Mark(page.at(path, "map its log")?)
        } else {
            Log::Records(Some(Aligned::new(LogLimits::STANDARD.longest_record())))
        };
        let size_bytes = loaded.record().geometry.size_bytes;
        let driver = Driver::new(&files, size_bytes, path, kind, is_in_memory, memory)?;
        let detail = if let Driver::Uring(uring) = &driver { uring.describe() } else { "" };
        info!("{}: store {}{detail}", path.display(), driver.kind().name());
        let data_threads = if driver.kind() == StoreKind::Threads { 8 } else { 1 };
        let workers =
            Workers::spawn(&files, data_threads, waker).at(path, "start helper threads")?;
        let room = Room::new(files, loaded.record().replica);
        Ok(Self { workers, driver, loaded, page, room, log })
    }

    pub fn kind(&self) -> StoreKind {
        self.driver.kind()
    }

    pub fn record(&self) -> &Record {
        self.loaded.record()
    }

    pub fn room(&self) -> Room {
        self.room.clone()
    }

    /// `pool` supplies the buffers for reads.
    pub fn attach(mut self, pool: Pool) -> Store<FileDisk> {
        if let Driver::Uring(uring) = &mut self.driver {
            uring.move_workers_off_core();
        }
        let disk = FileDisk::new(self.workers, self.driver, self.page, self.room, self.log, pool);
        Store::new(disk, self.loaded)
    }
}

impl fmt::Debug for OpenVolume {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("OpenVolume").field("record", self.record()).finish_non_exhaustive()
    }
}
