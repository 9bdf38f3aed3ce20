//! To a file or a block device, past the page cache.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::OFlags;

use super::ring::Ring;
use super::{Operation, Queue, Slots};

pub(in super::super) struct FileQueue {
    ring: Ring,
    /// How many bytes each slot's request must move.
    expected: Vec<usize>,
    pub size_bytes: u64,
}

impl FileQueue {
    pub(in super::super) fn open(path: &Path, slots: Slots, writes: bool) -> Result<Self> {
        let open = || {
            let kind = path.metadata()?.file_type();
            ensure!(kind.is_file() || kind.is_block_device(), "it is no file and no block device");
            // The kernel refuses that for a device which is mounted, or held by another.
            let exclusive =
                if writes && kind.is_block_device() { OFlags::EXCL } else { OFlags::empty() };
            let flags = (OFlags::DIRECT | exclusive).bits() as i32;
            let mut file =
                File::options().read(true).write(writes).custom_flags(flags).open(path)?;
            let size_bytes = file.seek(SeekFrom::End(0))?;
            let ring = Ring::new(file, slots).context("io_uring is not available")?;
            Ok(Self { ring, expected: vec![0; slots.count], size_bytes })
        };
        open().with_context(|| format!("opening {} for direct I/O", path.display()))
    }
}

impl Queue for FileQueue {
    fn buffer(&mut self, slot: usize) -> &mut [u8] {
        self.ring.buffer(slot)
    }

    fn submit(&mut self, slot: usize, operation: Operation) {
        self.expected[slot] =
            if operation == Operation::Flush { 0 } else { self.buffer(slot).len() };
        self.ring.submit(slot, operation);
    }

    fn poll(&mut self, timeout: Duration) -> Result<Option<(usize, Result<()>)>> {
        Ok(self.ring.poll(timeout)?.map(|(slot, result)| match result {
            Ok(moved) if moved == self.expected[slot] => (slot, Ok(())),
            Ok(moved) => (slot, Err(anyhow!("only {moved} bytes were moved"))),
            Err(cause) => (slot, Err(cause.into())),
        }))
    }
}
