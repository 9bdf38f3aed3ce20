//! Control's handle on an open image: the space that it has, and the making of more.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use tercet_protocol::ReplicaId;

use super::ImageFiles;
use crate::{Condition, live};

/// Control makes room, which blocks. A core grows its replica only into room that has been made.
/// Nothing else here blocks.
#[derive(Clone, Debug)]
pub struct Room {
    files: Arc<ImageFiles>,
    replica: ReplicaId,
    is_mapped: bool,
}

impl Room {
    pub(super) fn new(files: Arc<ImageFiles>, replica: ReplicaId, is_mapped: bool) -> Self {
        Self { files, replica, is_mapped }
    }

    /// Never below the volume's size. What lies between the two is durable zeros.
    pub fn bytes(&self) -> u64 {
        self.files.room_bytes()
    }

    /// As [`Disk::condition`](crate::Disk::condition).
    pub fn condition(&self) -> Condition {
        let found = self.files.findings.condition();
        // A thick copy needs room from its first snapshot on, and not only from the next survey.
        Condition { allowance: if self.files.needs_room() { found.allowance } else { 0 }, ..found }
    }

    /// As [`Disk::is_full`](crate::Disk::is_full).
    #[inline]
    pub fn is_full(&self) -> bool {
        self.files.is_full()
    }

    pub fn make(&self, size_bytes: u64) -> io::Result<()> {
        let files = self.files.open()?;
        // A process has only about 128 TiB of addresses, and the core must not be the one to run out.
        let is_due = self.is_mapped && size_bytes > self.bytes();
        let mapping = is_due.then(|| self.files.map_again(&files.image, size_bytes as usize));
        let mapping = mapping.transpose().map_err(|cause| {
            io::Error::other(format!("it cannot be mapped (try --store threads): {cause}"))
        })?;
        files.allocate_growth(size_bytes)?;
        let made = files.make_room(self.replica, size_bytes);
        // Its sync may have met a failed write, of which a later process would not be told.
        if made.as_ref().is_err_and(|cause| cause.kind() != ErrorKind::FileTooLarge) {
            live::forget(self.replica, &files.image);
        }
        made?;
        mapping.into_iter().for_each(|it| _ = self.files.longer_mapping.force_push(it));
        Ok(())
    }

    pub(crate) fn files(&self) -> &ImageFiles {
        &self.files
    }
}
