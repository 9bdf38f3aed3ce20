//! Bounds how many images have their files open at once.
//!
//! The limit is the process's. A directory closes only its own images to stay below it, so that it never
//! waits for another's disk.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Weak};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use super::ImageFiles;
use crate::directory::retry_within;

/// An image takes four descriptors of this many that the process may have. Sockets get the rest.
const DESCRIPTORS_PER_IMAGE: u64 = 10;
/// A directory may have this many open, however many the others have.
const DIRECTORY_IMAGES_MIN: usize = 16;
/// The most images that one opening tries to close.
const TRIES_MAX: usize = 256;
/// An opening waits this long for others to close, and then tries its luck.
const WAIT_MAX: Duration = Duration::from_millis(100);

static OPEN: AtomicUsize = AtomicUsize::new(0);
static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

/// Whether images should let go of their files as soon as they can.
#[inline]
pub(super) fn is_crowded() -> bool {
    OPEN.load(Relaxed) >= LIMIT.load(Relaxed)
}

/// Whether images should start nothing more in the ring either, so that busy ones can be closed too.
#[inline]
pub(super) fn is_overcrowded() -> bool {
    OPEN.load(Relaxed) * 2 / 3 >= LIMIT.load(Relaxed)
}

/// Counts one image as open, until it is dropped.
#[derive(Debug)]
pub(super) struct Counted(());

impl Counted {
    pub(super) fn new() -> Self {
        OPEN.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Relaxed);
    }
}

/// The images of one directory that are open and could be closed, the oldest first.
#[derive(Debug, Default)]
pub(crate) struct OpenImages(Mutex<VecDeque<Weak<ImageFiles>>>);

impl OpenImages {
    fn list(&self) -> MutexGuard<'_, VecDeque<Weak<ImageFiles>>> {
        self.0.lock().expect("a panic aborts the process")
    }

    pub(super) fn add(&self, image: Weak<ImageFiles>) {
        self.list().push_back(image);
    }

    pub(crate) fn forget_closed(&self) {
        self.list().retain(|image| image.upgrade().is_some_and(|image| !image.is_closed()));
    }

    /// Call before opening an image's files. Images that have I/O under way may exceed the limit by half.
    pub(crate) fn make_way(&self) {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        LIMIT.store((descriptors / DESCRIPTORS_PER_IMAGE) as usize, Relaxed);
        retry_within(WAIT_MAX, || {
            self.close_while(|listed| listed > DIRECTORY_IMAGES_MIN && is_crowded());
            (!is_overcrowded() || self.list().len() <= DIRECTORY_IMAGES_MIN).then_some(())
        });
    }

    /// For a process that has run out of descriptors. Returns whether it has closed an image.
    pub(super) fn close_some(&self) -> bool {
        self.close_while(|_| true)
    }

    fn close_while(&self, is_needed: impl Fn(usize) -> bool) -> bool {
        let (tries, mut has_closed) = (self.list().len().min(TRIES_MAX), false);
        for _ in 0..tries {
            let oldest = {
                let mut list = self.list();
                if is_needed(list.len()) { list.pop_front() } else { None }
            };
            let Some(oldest) = oldest else { break };
            match oldest.upgrade() {
                Some(image) if image.close(true) => has_closed = true,
                Some(image) if !image.is_closed() => self.add(oldest),
                _ => {}
            }
        }
        has_closed
    }
}
