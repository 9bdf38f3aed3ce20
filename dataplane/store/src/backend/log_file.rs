//! The log's file, and the calls on it that block.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, OFlags, fadvise, fcntl_getfl, fcntl_setfl};
use tercet_protocol::BLOCK_BYTES;

use super::files::{Files, read_padded, reopen};
use super::{blocking, surface};
use crate::log::{LOG_MAGIC, LOG_MAGIC_BYTES, LOG_PAGE_BYTES};
use crate::reserve::{MayLackRoom, Need};
use crate::{LoggedSums, Replay, Replayed, UNWRITABLE, direct, spare};

/// Memory that is aligned for direct I/O.
#[derive(Debug)]
pub(super) struct Aligned(Vec<u8>);

impl Aligned {
    pub(super) fn new(length: usize) -> Self {
        Self(Vec::with_capacity(length + LOG_PAGE_BYTES))
    }

    pub(super) fn hold(&mut self, bytes: &[u8]) -> &[u8] {
        let start = self.0.as_ptr().align_offset(LOG_PAGE_BYTES);
        assert!(start + bytes.len() <= self.0.capacity());
        self.0.resize(start, 0);
        self.0.extend_from_slice(bytes);
        &self.0[start..]
    }

    pub(super) fn release(&mut self) {
        self.0.clear();
        spare::release(&mut self.0);
    }
}

/// Only once the superblock says that the log is closed, since an empty file counts as a lost one.
pub(super) fn prepare(files: &Files) -> io::Result<()> {
    let (log, mut page) = (files.log()?, vec![0; LOG_PAGE_BYTES]);
    if log.read_exact_at(&mut page, 0).is_err() || page[LOG_MAGIC_BYTES] != LOG_MAGIC {
        page.fill(0);
        page[LOG_MAGIC_BYTES].copy_from_slice(&LOG_MAGIC);
        // Without room the replica must start all the same, and checkpoints do the log's work.
        let written = files.reserve.with_room(Need::Upkeep, || log.write_all_at(&page, 0));
        written.or_else(|cause| cause.lacks_room().then_some(()).ok_or(cause))?;
    }
    // Where that is refused, a record passes through the page cache, and is durable all the same.
    _ = fcntl_setfl(log, fcntl_getfl(log)? | OFlags::DIRECT);
    Ok(())
}

/// Goes through the log as a replay does, and gives each write to `write`.
pub(crate) fn read_log(
    log: &File,
    replay: Replay,
    write: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<(Replayed, LoggedSums)> {
    let reader = reopen(log, false)?;
    let read = |offset, bytes: &mut [u8]| read_padded(&reader, offset, bytes);
    let replayed = replay.run(reader.metadata()?.len(), read, write);
    _ = fadvise(&reader, 0, None, Advice::DontNeed);
    replayed
}

pub(super) fn replay(files: &Files, replay: Replay) -> io::Result<(Replayed, LoggedSums)> {
    // Voted writes may use up the reserve, since the replica cannot start without them.
    let write = |offset, block: &[u8]| blocking::write_for(Need::Upkeep, files, offset, block);
    let (replayed, sums) = replay_by_blocks(files, replay, write)?;
    if replayed.writes == 0 || files.image.sync_data().is_ok() {
        return Ok((replayed, sums));
    }
    // The page cache has hidden which block the disk refuses, so now each is synced alone.
    replay_by_blocks(files, replay, |offset, block| {
        write(offset, block)?;
        files.image.sync_data().map_err(|cause| {
            let is_local = surface::is_local_fault(files, offset, &cause);
            if is_local { io::Error::new(UNWRITABLE, cause) } else { cause }
        })
    })
}

fn replay_by_blocks(
    files: &Files,
    replay: Replay,
    write: impl Fn(u64, &[u8]) -> io::Result<()>,
) -> io::Result<(Replayed, LoggedSums)> {
    direct::with_aligned(BLOCK_BYTES as usize, |block| {
        read_log(files.log()?, replay, |offset, data| {
            let pieces = data.chunks(block.len()).zip((offset..).step_by(BLOCK_BYTES as usize));
            blocking::each_despite_faults(pieces, |(piece, offset)| {
                block[..piece.len()].copy_from_slice(piece);
                write(offset, &block[..piece.len()])
            })
        })
    })
}
