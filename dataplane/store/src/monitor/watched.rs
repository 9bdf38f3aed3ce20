//! The monitor's look at one image.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Weak};

use tercet_protocol::Space;
use tracing::warn;

use super::Watches;
use crate::backend::{Files, ImageFiles};
use crate::file_system::preallocates_unseen;
use crate::mtime;
use crate::reserve::Usage;

/// The store syncs an image well before it has been idle for this many surveys, unless it has failed.
const SURVEYS_BEFORE_SYNC: u32 = 30;

#[derive(Debug)]
pub(super) struct Watched {
    pub image: Weak<ImageFiles>,
    pub watches: Watches,
    /// The files were open at the last survey.
    pub is_open: bool,
    idle_surveys: u32,
    device_bytes: Option<u64>,
    used_bytes: u64,
    has_lost_sums: bool,
    /// If its file system preallocates: when that was last looked at, and how many blocks the image had.
    preallocation: Option<(u64, u64)>,
}

impl Watched {
    pub(super) fn new(image: &Arc<ImageFiles>, files: &Files) -> Self {
        Self {
            image: Arc::downgrade(image),
            watches: image.watches,
            is_open: true,
            idle_surveys: 0,
            device_bytes: image.device.as_ref().map(|device| device.claim().bytes),
            used_bytes: 0,
            has_lost_sums: false,
            preallocation: preallocates_unseen(&files.image).then_some((0, 0)),
        }
    }

    /// Only for an image that cannot fit, since preallocation keeps the others from fragmenting.
    pub(super) fn limit_preallocation(&mut self) {
        let Some(seen) = self.preallocation.as_mut().filter(|_| self.is_open) else { return };
        let Some(files) = self.image.upgrade().and_then(|image| image.peek()) else { return };
        let ((looked_at, before), space) = (*seen, files.findings.condition().space);
        if files.room_bytes().saturating_sub(space.used) > space.free
            && files.mtime.is_written_since(looked_at)
            && let Ok(status) = files.image.metadata()
        {
            *seen = (mtime::now(), status.blocks());
            if status.blocks() > before {
                // A refusal costs only speed.
                _ = files.release_preallocations();
            }
        }
    }

    /// Returns the status of the image, if that is in its place.
    pub(super) fn examine(&mut self, image: &ImageFiles) -> Option<Metadata> {
        let status = self.check_places(image);
        image.slow_faults.forget_old();
        if let Some(files) = image.peek() {
            if !files.restore_length() && files.mtime.look(&files.image) {
                files.findings.count_foreign_change();
            }
            if status.is_none() {
                self.used_bytes = files.image.metadata().map_or(0, |status| status.blocks() * 512);
            }
        } else if status.as_ref().is_some_and(|status| image.mtime.differs_from(status)) {
            // That counts the change, and undoes a truncation.
            _ = image.open();
        }
        status.inspect(|status| self.used_bytes = status.blocks() * 512)
    }

    fn check_places(&mut self, image: &ImageFiles) -> Option<Metadata> {
        let ((gone, status), paths) = (image.find_gone(), &image.paths);
        let lacks_either = gone.image || gone.metadata;
        // The checksums are still there for as long as their file is open.
        let is_missing = lacks_either || (gone.sums && image.is_closed());
        if !image.findings.is_missing.swap(is_missing, Relaxed) && lacks_either {
            let path = if gone.image { &paths.image } else { &paths.metadata };
            warn!("{}: it has been removed or replaced while in use", path.display());
        }
        if !std::mem::replace(&mut self.has_lost_sums, gone.sums) && gone.sums && !lacks_either {
            warn!(
                "{}: it has been removed while in use; restart the replica while the other members \
                 are current, so that it gets its checksums from them",
                paths.sums.display()
            );
        }
        if !image.findings.lacks_log.swap(gone.log, Relaxed) && gone.log && !is_missing {
            let path = paths.log.display();
            warn!("{path}: it has been removed while in use, so writes are slower until a restart");
        }
        status
    }

    /// Gives a thick copy the space back that another process has taken from it.
    pub(super) fn keep_thick(&self, image: &ImageFiles) {
        let is_short = image.is_thin() || self.used_bytes < image.room_bytes();
        // An allocation changes the image's time, which a start must read first.
        if image.is_thick
            && image.has_started.load(Acquire)
            && self.device_bytes.is_none()
            && is_short
            && !image.mtime.is_suspect()
            && let Some(files) = image.peek()
        {
            files.keep_thick(&image.paths.image);
        }
    }

    pub(super) fn close_if_idle(&mut self, image: &ImageFiles) {
        self.idle_surveys = if image.take_use() { 0 } else { self.idle_surveys.saturating_add(1) };
        if self.idle_surveys > 0 && image.close(self.idle_surveys > SURVEYS_BEFORE_SYNC) {
            self.is_open = false;
        }
    }

    pub(super) fn publish(&self, image: &ImageFiles, promised: u64, usage: Usage) {
        let size = image.room_bytes();
        image.findings.allowance.store(usage.allowance, Relaxed);
        image.findings.set_space(match self.device_bytes {
            Some(capacity) => {
                Space { used: size, promised: size, free: capacity.saturating_sub(size), capacity }
            }
            None => Space {
                used: self.used_bytes,
                promised: promised.max(size),
                free: usage.free,
                capacity: usage.capacity,
            },
        });
    }
}
