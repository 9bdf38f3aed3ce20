//! The space that an image has for a larger volume.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Files;

/// Control makes room, which blocks. A core grows its replica only into room that has been made.
#[derive(Clone, Debug)]
pub struct Room {
    files: Arc<Files>,
    /// Never below the volume's size. What lies between the two is durable zeros.
    bytes: Arc<AtomicU64>,
}

impl Room {
    pub(super) fn new(files: Arc<Files>, size_bytes: u64) -> Self {
        Self { files, bytes: Arc::new(size_bytes.into()) }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Acquire)
    }

    /// One call at a time.
    pub fn make(&self, size_bytes: u64) -> io::Result<()> {
        if size_bytes > self.bytes() {
            self.files.extend_image(size_bytes)?;
            self.bytes.store(size_bytes, Ordering::Release);
        }
        Ok(())
    }

    pub(super) fn files(&self) -> &Files {
        &self.files
    }
}
