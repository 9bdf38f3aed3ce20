//! The space that an image has for a larger volume.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tercet_protocol::{Record, ReplicaId};

use super::Files;
use crate::live;

/// Control makes room, which blocks. A core grows its replica only into room that has been made.
#[derive(Clone, Debug)]
pub struct Room {
    files: Arc<Files>,
    /// Never below the volume's size. What lies between the two is durable zeros.
    bytes: Arc<AtomicU64>,
    replica: ReplicaId,
    /// Of two calls at once, the smaller could cut off what the larger has made.
    making: Arc<Mutex<()>>,
}

impl Room {
    pub(super) fn new(files: Arc<Files>, record: &Record) -> Self {
        let bytes = Arc::new(record.geometry.size_bytes.into());
        Self { files, bytes, replica: record.replica, making: Arc::default() }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Acquire)
    }

    pub fn make(&self, size_bytes: u64) -> io::Result<()> {
        let _turn = self.making.lock();
        if size_bytes > self.bytes() {
            let made = match &self.files.device {
                Some(device) => device.fit(self.replica, size_bytes),
                None => self.files.extend_image(size_bytes),
            };
            // Its sync may have met a failed write, of which a later process would not be told.
            if made.as_ref().is_err_and(|cause| cause.kind() != ErrorKind::FileTooLarge) {
                live::forget(self.replica, &self.files.image);
            }
            made?;
            self.bytes.store(size_bytes, Ordering::Release);
        }
        Ok(())
    }

    pub(super) fn files(&self) -> &Files {
        &self.files
    }
}
