//! An image's reads and writes through its core's ring, with O_DIRECT where that is allowed.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use io_uring::squeue::Flags;
use io_uring::{opcode, types};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, ioctl_blksszget};
use tercet_protocol::BLOCK_BYTES;

use super::blocking::Job;
use super::ring::ImageRing;
use super::{CoreIo, Files, Ring};
use crate::direct::with_aligned;
use crate::file_system::times_wait_for_journal;

/// Each system call rings the disk's doorbell, which smaller batches would do too often.
const BATCH_MIN: usize = 8;

/// The kernel first tries a request on the thread that submits it. One that could wait there for a
/// hung disk goes straight to the kernel's workers instead.
struct SubmissionFlags {
    image_reads: Flags,
    image_writes: Flags,
    sums_reads: Flags,
    log_writes: Flags,
}

impl SubmissionFlags {
    fn new(files: &Files) -> Self {
        let Files { image, sums, .. } = files;
        let for_writes =
            |file| if times_wait_for_journal(file) { Flags::ASYNC } else { Flags::empty() };
        // Only a file's owner may keep reads from noting their time.
        let for_reads = |file| match fcntl_getfl(file)
            .and_then(|flags| fcntl_setfl(file, flags | OFlags::NOATIME))
        {
            Ok(()) => Flags::empty(),
            Err(_) => for_writes(file),
        };
        Self {
            image_reads: for_reads(image),
            image_writes: for_writes(image),
            sums_reads: for_reads(sums),
            log_writes: files.log().map_or(Flags::ASYNC, for_writes),
        }
    }
}

/// An image that is ready for a ring, on its way to the core.
pub(super) struct UringFiles {
    has_registered_buffers: bool,
    is_direct: bool,
    flags: SubmissionFlags,
}

impl UringFiles {
    pub(super) fn new(files: &Files, core: &CoreIo) -> io::Result<Self> {
        let has_registered_buffers = core.open_ring()?;
        let is_direct = takes_direct_blocks(files);
        if is_direct {
            fcntl_setfl(&files.image, fcntl_getfl(&files.image)? | OFlags::DIRECT)?;
        }
        let flags = SubmissionFlags::new(files);
        Ok(Self { has_registered_buffers, is_direct, flags })
    }

    pub(super) fn describe(&self) -> &'static str {
        match (self.is_direct, self.has_registered_buffers) {
            (true, true) => ", with O_DIRECT and registered buffers",
            (true, false) => ", with O_DIRECT; registered buffers need a higher memlock limit",
            (false, _) => ", through the page cache: this disk takes no O_DIRECT of 4 KiB",
        }
    }
}

pub(super) struct Uring {
    /// It waits for its requests when it is dropped.
    ring: ImageRing,
    image: UringFiles,
    started_in_turn: usize,
}

impl Uring {
    pub(super) fn new(image: UringFiles, ring: &Ring) -> Self {
        Self { ring: ring.add_image(), image, started_in_turn: 0 }
    }

    /// False if it is not a job for the ring. Its result bears `slot`.
    ///
    /// # Safety
    /// As for [`Job::run`], until `poll` returns its result or `self` is dropped. `files` stays
    /// open for as long.
    pub(super) unsafe fn start(&mut self, slot: usize, job: &Job, files: &Files) -> bool {
        let Files { image, sums, .. } = files;
        let (file, offset, bytes) = match *job {
            // The kernel's workers take turns at cached writes to files whose inodes hash alike, so
            // one on a hung disk would hold up others on sound ones.
            Job::Write(..) if !self.image.is_direct => return false,
            Job::Write(offset, bytes) | Job::Read(offset, bytes) => (image, offset, bytes.0),
            Job::Reread(offset, bytes) if self.image.is_direct => (image, offset, bytes.0),
            Job::ReadSums(offset, bytes) => (sums, offset, bytes.0),
            Job::WriteLog(offset, bytes) => match files.log() {
                Ok(log) => (log, offset, bytes.0),
                Err(_) => return false,
            },
            _ => return false,
        };
        let fd = types::Fd(file.as_raw_fd());
        let (start, length) = (bytes.as_ptr().cast::<u8>(), bytes.len() as u32);
        let entry = match (job, self.ring.piece_of(bytes)) {
            (Job::Write(..), Some(index)) => {
                opcode::WriteFixed::new(fd, start, length, index).offset(offset).build()
            }
            (Job::Write(..) | Job::WriteLog(..), _) => {
                opcode::Write::new(fd, start, length).offset(offset).build()
            }
            (_, Some(index)) => {
                opcode::ReadFixed::new(fd, start, length, index).offset(offset).build()
            }
            (_, None) => opcode::Read::new(fd, start, length).offset(offset).build(),
        };
        let flags = match job {
            Job::Write(..) => self.image.flags.image_writes,
            Job::WriteLog(..) => self.image.flags.log_writes,
            Job::ReadSums(..) => self.image.flags.sums_reads,
            _ => self.image.flags.image_reads,
        };
        // SAFETY: the caller's promise.
        unsafe { self.ring.push(slot, entry.flags(flags)) };
        self.started_in_turn += 1;
        true
    }

    /// A batch grows with what the disk has to do meanwhile. If all went in one, the disk and the core
    /// would each stand idle while the other worked.
    pub(super) fn has_full_batch(&self) -> bool {
        self.started_in_turn >= BATCH_MIN + self.ring.in_flight() / 16
    }

    pub(super) fn is_busy(&self) -> bool {
        self.ring.in_flight() > 0
    }

    pub(super) fn end_turn(&mut self) {
        self.started_in_turn = 0;
    }

    pub(super) fn poll(&mut self) -> Option<(usize, io::Result<usize>)> {
        self.ring.poll()
    }
}

/// Tries it on the metadata, which unlike a new image has blocks on the disk.
fn takes_direct_blocks(files: &Files) -> bool {
    if files.device.is_some() {
        return ioctl_blksszget(&files.image).is_ok_and(|bytes| bytes <= BLOCK_BYTES);
    }
    let attempt = || {
        let flags = fcntl_getfl(&files.metadata)?;
        fcntl_setfl(&files.metadata, flags | OFlags::DIRECT)?;
        let result =
            with_aligned(BLOCK_BYTES as usize, |block| files.metadata.read_exact_at(block, 0));
        fcntl_setfl(&files.metadata, flags)?;
        result
    };
    attempt().is_ok()
}
