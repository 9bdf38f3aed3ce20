//! The real disk: files, driven in one of three ways. Whatever may block goes to helper threads.

mod blocking;
mod file_disk;
mod files;
mod gather;
mod helpers;
mod image_files;
mod image_state;
mod kept_files;
mod log_file;
mod mapped;
mod open_images;
mod ring;
mod room;
mod slow_faults;
mod surface;
mod uring;
mod writeback;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tercet_memory::{ImageMap, Pool};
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
pub(crate) use helpers::Helpers;
use helpers::{DATA_JOBS_MAX, ImageHelpers};
pub(crate) use image_files::ImageFiles;
pub(crate) use image_state::ImageState;
use log_file::Aligned;
pub(crate) use log_file::read_log;
use mapped::Mapped;
pub(crate) use open_images::OpenImages;
pub use ring::{CoreIo, Ring, probe_uring};
pub use room::Room;
use uring::{Uring, UringFiles};

/// The most images that a process may keep open.
pub const IMAGES_MAX: usize = 16_384;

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

/// `U` is [`UringFiles`] until the image has reached its core.
enum Driver<U = Uring> {
    Uring(U),
    Mapped(Mapped),
    Threads,
}

impl Driver<UringFiles> {
    fn new(
        files: &Files,
        size_bytes: u64,
        path: &Path,
        kind: StoreKind,
        core: &CoreIo,
    ) -> Result<Self, StoreError> {
        let is_in_memory = files.is_in_memory;
        let uring = || UringFiles::new(files, core).map(Self::Uring);
        let mapped = || Mapped::new(files, size_bytes as usize).map(Self::Mapped).at(path, "map");
        match kind {
            StoreKind::Auto if is_in_memory => mapped(),
            StoreKind::Auto => Ok(uring().unwrap_or_else(|cause| {
                info!("{}: io_uring is not available: {cause}", path.display());
                Self::Threads
            })),
            StoreKind::Uring => uring().at(path, "use io_uring (try --store threads)"),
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
}

impl<U> Driver<U> {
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
    helpers: ImageHelpers,
    driver: Driver<UringFiles>,
    core: Arc<CoreIo>,
    loaded: Loaded,
    page: Option<LivePage>,
    room: Room,
    log: Log,
}

impl OpenVolume {
    pub(crate) fn new(
        FileMedium { files, page }: FileMedium,
        image: Arc<ImageFiles>,
        loaded: Loaded,
        kind: StoreKind,
        core: Arc<CoreIo>,
        helpers: Arc<Helpers>,
    ) -> Result<Self, StoreError> {
        let path = &image.paths.image;
        log_file::prepare(&files).at(path, "prepare its log")?;
        let log = if files.is_in_memory {
            let page = files.log().and_then(|log| ImageMap::new(log, LOG_PAGE_BYTES));
            Log::Mark(page.at(path, "map its log")?)
        } else {
            Log::Records(Some(Aligned::new(LogLimits::STANDARD.longest_record())))
        };
        let size_bytes = loaded.record().geometry.size_bytes;
        let driver = Driver::new(&files, size_bytes, path, kind, &core)?;
        let detail = if let Driver::Uring(uring) = &driver { uring.describe() } else { "" };
        info!("{}: store {}{detail}", path.display(), driver.kind().name());
        let data_width = if driver.kind() == StoreKind::Threads { DATA_JOBS_MAX } else { 1 };
        page.clone_into(&mut files.page.lock().expect("a panic aborts the process"));
        let mapping =
            if let Driver::Mapped(mapped) = &driver { Some(mapped.share()) } else { None };
        image.allow_closing(&files, mapping).at(path, "map and lock it (see vm.max_map_count)")?;
        image.has_started.store(true, Ordering::Release);
        let helpers = ImageHelpers::new(helpers, image.clone(), data_width, core.waker.clone());
        let room = Room::new(image, loaded.record().replica, driver.kind() == StoreKind::Mmap);
        Ok(Self { helpers, driver, core, loaded, page, room, log })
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

    /// `pool` supplies the buffers for reads. `ring` is the core's, which the first image that needs one
    /// brings along.
    pub fn attach(self, pool: Pool, ring: &mut Option<Ring>) -> Store<FileDisk> {
        let driver = match self.driver {
            Driver::Uring(image) => Driver::Uring(Uring::new(
                image,
                ring.get_or_insert_with(|| Ring::take_from(&self.core)),
            )),
            Driver::Mapped(mapped) => Driver::Mapped(mapped),
            Driver::Threads => Driver::Threads,
        };
        let disk = FileDisk::new(self.helpers, driver, self.page, self.room, self.log, pool);
        Store::new(disk, self.loaded)
    }
}

impl fmt::Debug for OpenVolume {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("OpenVolume").field("record", self.record()).finish_non_exhaustive()
    }
}
