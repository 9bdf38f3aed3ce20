//! What is really on the medium: its bytes past any cache, and where it has holes. It all blocks.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::Instant;

use rustix::fs::{Advice, OFlags, SeekFrom, fadvise, fcntl_getfl, seek};
use rustix::io::Errno;
use tercet_protocol::{BLOCK_BYTES, Blocks, CHUNK_BYTES};

use super::Files;
use crate::direct;
use crate::file_system::copies_on_write;

const BLOCK: usize = BLOCK_BYTES as usize;

/// After a failure it finds the bad blocks, since they may have to be remembered.
pub(super) fn read(files: &Files, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    let began = Instant::now();
    direct::read_at(&files.image, bytes, offset).or_else(|cause| {
        if bytes.len() <= BLOCK {
            files.slow_faults.note_failure(offset, began.elapsed());
            return Err(cause);
        }
        let read = medium(&files.image, offset, bytes.len());
        if read_blocks(files, offset, bytes, read) == 0 { Ok(()) } else { Err(cause) }
    })
}

/// As [`Disk::reread`](crate::Disk::reread). Returns the blocks that cannot be read.
pub(super) fn reread(files: &Files, offset: u64, bytes: &mut [u8]) -> Blocks {
    let read = medium(&files.image, offset, bytes.len());
    if !files.slow_faults.touch(offset, bytes.len()) && read(bytes, offset).is_ok() {
        return 0;
    }
    read_blocks(files, offset, bytes, read)
}

/// A way to read this range past the cache.
fn medium(image: &File, offset: u64, length: usize) -> impl Fn(&mut [u8], u64) -> io::Result<()> {
    let is_direct = fcntl_getfl(image).is_ok_and(|flags| flags.contains(OFlags::DIRECT));
    let uncached = (!is_direct).then(|| {
        _ = fadvise(image, offset, NonZero::new(length as u64), Advice::DontNeed);
        // That advice spares pages that are mapped, or part of a larger folio.
        let path = format!("/proc/self/fd/{}", image.as_raw_fd());
        OpenOptions::new().read(true).custom_flags(libc::O_DIRECT).open(path).ok()
    });
    let uncached = uncached.flatten();
    move |bytes, offset| {
        match uncached.as_ref().map(|file| direct::read_at(file, bytes, offset)) {
            // The disk's sectors may be larger than a block.
            Some(Err(cause)) if cause.kind() == ErrorKind::InvalidInput => {}
            Some(result) => return result,
            None => {}
        }
        direct::read_at(image, bytes, offset)
    }
}

fn read_blocks(
    files: &Files,
    offset: u64,
    bytes: &mut [u8],
    read: impl Fn(&mut [u8], u64) -> io::Result<()>,
) -> Blocks {
    let (slow_faults, mut unreadable) = (&files.slow_faults, 0);
    for (index, block) in bytes.chunks_mut(BLOCK).enumerate() {
        let (offset, began) = (offset + (index * BLOCK) as u64, Instant::now());
        if slow_faults.touch(offset, BLOCK) || read(block, offset).is_err() {
            slow_faults.note_failure(offset, began.elapsed());
            block.fill(0);
            unreadable |= 1 << index;
        }
    }
    unreadable
}

/// Whether a write at this offset has met a bad spot, and not a disk that is gone: data near it can
/// still be read.
pub(super) fn is_local_fault(files: &Files, offset: u64, cause: &io::Error) -> bool {
    // Linux reports a medium error as ENODATA.
    if !matches!(Errno::from_io_error(cause), Some(Errno::IO | Errno::NODATA)) {
        return false;
    }
    let (image, chunk) = (&files.image, u64::from(CHUNK_BYTES));
    let starts = [0, offset / chunk * chunk + 2 * chunk];
    starts.into_iter().any(|start| {
        // A hole is read without the disk.
        let start = if files.device.is_some() { Ok(start) } else { next_data(image, start) };
        start.is_ok_and(|start| {
            start < files.room_bytes()
                && direct::with_aligned(BLOCK, |block| medium(image, start, BLOCK)(block, start))
                    .is_ok()
        })
    })
}

/// SEEK_HOLE is not used here, as it walks all the data up to the next hole, however far that is.
fn next_data(image: &File, offset: u64) -> io::Result<u64> {
    match seek(image, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(u64::MAX),
        found => Ok(found?),
    }
}

/// As [`Disk::find_data`](crate::Disk::find_data), for a regular file.
pub(super) fn find_data(
    image: &File,
    bytes: Range<u64>,
    unit_bytes: u64,
    units: &mut [u8],
) -> io::Result<()> {
    units.fill(0);
    let mut position = bytes.start;
    while position < bytes.end {
        let found = next_data(image, position)?;
        if found >= bytes.end {
            break;
        }
        let unit = (found - bytes.start) / unit_bytes;
        units[unit as usize] = 1;
        position = bytes.start + (unit + 1) * unit_bytes;
    }
    Ok(())
}

/// As [`Disk::find_holes`](crate::Disk::find_holes), for a regular file.
pub(super) fn find_holes(image: &File, bytes: Range<u64>, blocks: &mut [u8]) -> io::Result<()> {
    if copies_on_write(image) {
        blocks.fill(1);
        return Ok(());
    }
    blocks.fill(0);
    // A small file system has blocks of 1 KiB.
    let step = (image.metadata()?.blksize() as usize).clamp(512, BLOCK);
    let mut data = None;
    for position in bytes.clone().step_by(step) {
        if data.is_none_or(|data| data < position) {
            data = Some(next_data(image, position)?);
        }
        blocks[(position - bytes.start) as usize / BLOCK] |= u8::from(data != Some(position));
    }
    Ok(())
}
