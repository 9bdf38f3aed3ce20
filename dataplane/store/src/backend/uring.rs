//! Reads and writes through io_uring, with O_DIRECT and registered buffers where they are allowed.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::Arc;

use io_uring::squeue::Flags;
use io_uring::{IoUring, Probe, opcode, types};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, ioctl_blksszget};
use rustix::thread::{CpuSet, sched_getaffinity};
use tercet_fabric::Region;

use super::Files;
use super::blocking::Job;
use super::surface::with_aligned_block;
use crate::disk::{RUNNING_MAX, SUMS_READS_MAX};
use crate::file_system::times_wait_for_journal;

const ENTRIES: u32 = (RUNNING_MAX + SUMS_READS_MAX + 1) as u32;
/// All rings of one thread share the kernel's workers, by default at most four for each CPU, so a
/// hung disk would take them all from the others. They start only as requests need them, and only
/// the first ring that a thread uses sets their limit, so it is enough for a thousand full rings.
const KERNEL_WORKERS_MAX: u32 = 1024 * ENTRIES;

pub(super) struct Uring {
    ring: IoUring,
    files: Arc<Files>,
    /// Empty if the kernel did not allow it.
    registered: Vec<Arc<Region>>,
    is_pool_too_large: bool,
    is_direct: bool,
    flags: SubmissionFlags,
    in_flight: usize,
    unsubmitted: usize,
    /// Those of the thread that opened it.
    unpinned_cpus: CpuSet,
}

/// The kernel first tries a request on the thread that submits it. One that could wait there for a
/// hung disk goes straight to the kernel's workers instead.
struct SubmissionFlags {
    image_reads: Flags,
    image_writes: Flags,
    sums_reads: Flags,
    log_writes: Flags,
}

impl SubmissionFlags {
    fn new(Files { image, sums, log, .. }: &Files) -> Self {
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
            log_writes: for_writes(log),
        }
    }
}

fn open_ring() -> io::Result<IoUring> {
    let ring = IoUring::new(ENTRIES)?;
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe)?;
    if !probe.is_supported(opcode::Write::CODE) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    // From Linux 5.15. Zero leaves the limit for sockets as it is.
    _ = ring.submitter().register_iowq_max_workers(&mut [KERNEL_WORKERS_MAX, 0]);
    Ok(ring)
}

/// Whether this process could use the store `uring`.
pub fn probe_uring() -> io::Result<()> {
    open_ring().map(drop)
}

impl Uring {
    pub(super) fn new(files: &Arc<Files>, mut memory: Vec<Arc<Region>>) -> io::Result<Self> {
        let ring = open_ring()?;
        let vectors: Vec<_> = (memory.iter())
            .map(|region| libc::iovec {
                iov_base: region.start().as_ptr().cast(),
                iov_len: region.size_bytes(),
            })
            .collect();
        // SAFETY: the regions stay mapped, because we keep them for as long as the ring.
        let refusal = unsafe { ring.submitter().register_buffers(&vectors) }.err();
        if refusal.is_some() {
            memory.clear();
        }
        let is_direct = takes_direct_sectors(files);
        if is_direct {
            fcntl_setfl(&files.image, fcntl_getfl(&files.image)? | OFlags::DIRECT)?;
        }
        Ok(Self {
            ring,
            files: files.clone(),
            registered: memory,
            is_pool_too_large: refusal
                .is_some_and(|cause| cause.raw_os_error() == Some(libc::EFAULT)),
            is_direct,
            flags: SubmissionFlags::new(files),
            in_flight: 0,
            unsubmitted: 0,
            unpinned_cpus: sched_getaffinity(None).unwrap_or_default(),
        })
    }

    pub(super) fn describe(&self) -> &'static str {
        match (self.is_direct, self.registered.is_empty()) {
            (true, false) => ", with O_DIRECT and registered buffers",
            (true, true) if self.is_pool_too_large => {
                ", with O_DIRECT; this kernel registers no `pool` over 1 GiB"
            }
            (true, true) => ", with O_DIRECT; registered buffers need a higher memlock limit",
            (false, _) => ", through the page cache: this disk takes no 512-byte O_DIRECT",
        }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.in_flight > 0
    }

    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }

    fn index_of(&self, bytes: NonNull<[u8]>) -> Option<u16> {
        let holds = |region: &Arc<Region>| {
            bytes.addr().get().wrapping_sub(region.start().addr().get()) < region.size_bytes()
        };
        self.registered.iter().position(holds).map(|index| index as u16)
    }

    /// False if it is not a job for the ring. Its result bears `slot`.
    ///
    /// # Safety
    /// As for [`Job::run`], until `poll` returns its result or `self` is dropped.
    pub(super) unsafe fn start(&mut self, slot: usize, job: &Job) -> bool {
        let Files { image, sums, log, .. } = &*self.files;
        let (file, offset, bytes) = match *job {
            // The kernel's workers take turns at cached writes to files whose inodes hash alike, so
            // one on a hung disk would hold up others on sound ones.
            Job::Write(..) if !self.is_direct => return false,
            Job::Write(offset, bytes) | Job::Read(offset, bytes) => (image, offset, bytes.0),
            Job::Reread(offset, bytes) if self.is_direct => (image, offset, bytes.0),
            Job::ReadSums(offset, bytes) => (sums, offset, bytes.0),
            Job::WriteLog(offset, bytes) => (log, offset, bytes.0),
            _ => return false,
        };
        let fd = types::Fd(file.as_raw_fd());
        let (start, length) = (bytes.as_ptr().cast::<u8>(), bytes.len() as u32);
        let entry = match (job, self.index_of(bytes)) {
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
            Job::Write(..) => self.flags.image_writes,
            Job::WriteLog(..) => self.flags.log_writes,
            Job::ReadSums(..) => self.flags.sums_reads,
            _ => self.flags.image_reads,
        };
        let entry = entry.user_data(slot as u64).flags(flags);
        // SAFETY: the caller's promise; `files` keeps the descriptor open.
        unsafe { self.ring.submission().push(&entry) }.expect("the store bounds what runs");
        self.in_flight += 1;
        self.unsubmitted += 1;
        true
    }

    /// A batch grows with what the disk has to do meanwhile. If all went in one, the disk and the core
    /// would each stand idle while the other worked.
    pub(super) fn has_full_batch(&self) -> bool {
        self.unsubmitted > self.in_flight / 16
    }

    /// One system call for the whole batch.
    pub(super) fn submit(&mut self) {
        self.unsubmitted = 0;
        // The kernel refuses only while it is short of memory, and then the entries stay queued.
        while self.in_flight > 0 && !self.ring.submission().is_empty() {
            if let Err(cause) = self.ring.submit() {
                let passes =
                    matches!(cause.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::ENOMEM));
                assert!(passes, "io_uring_enter failed: {cause}");
            }
        }
    }

    /// The kernel's workers start on the CPU of the thread that submits, where each would wait for a
    /// polling core's time slice to end. Call this on the core, before anything else.
    pub(super) fn move_workers_off_core(&mut self) {
        // A thread has workers to move only once it has submitted something.
        // SAFETY: the entry names no memory.
        unsafe { self.ring.submission().push(&opcode::Nop::new().build()) }.expect("it is empty");
        self.in_flight += 1;
        self.submit();
        _ = self.poll().expect("it ends as it is submitted");

        let (allowed, own) =
            (self.unpinned_cpus, sched_getaffinity(None).unwrap_or(self.unpinned_cpus));
        // SAFETY: zeros are an empty set.
        let (mut others, mut has_any): (libc::cpu_set_t, _) =
            (unsafe { std::mem::zeroed() }, false);
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu) && !own.is_set(cpu)) {
            // SAFETY: both kinds of set have room for that many CPUs.
            unsafe { libc::CPU_SET(cpu, &mut others) };
            has_any = true;
        }
        if has_any {
            // From Linux 5.14.
            _ = self.ring.submitter().register_iowq_aff(&others);
        }
    }

    pub(super) fn poll(&mut self) -> Option<(usize, io::Result<usize>)> {
        if self.in_flight == 0 {
            return None;
        }
        let completion = self.ring.completion().next()?;
        self.in_flight -= 1;
        let result = completion.result();
        Some((
            completion.user_data() as usize,
            result.try_into().map_err(|_| io::Error::from_raw_os_error(-result)),
        ))
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        // Closing a ring does not wait, and the buffers are freed next.
        while self.in_flight > 0 {
            _ = self.ring.submit_and_wait(1);
            while self.poll().is_some() {}
        }
    }
}

/// Tries it on the metadata, which unlike a new image has blocks on the disk. A disk with 4 KiB
/// sectors refuses, and mixing direct with cached I/O on one file is not safe, so it gets cached.
fn takes_direct_sectors(files: &Files) -> bool {
    if files.device.is_some() {
        return ioctl_blksszget(&files.image) == Ok(512);
    }
    let attempt = || {
        let flags = fcntl_getfl(&files.metadata)?;
        fcntl_setfl(&files.metadata, flags | OFlags::DIRECT)?;
        let result =
            with_aligned_block(|block| files.metadata.read_exact_at(&mut block[..512], 512));
        fcntl_setfl(&files.metadata, flags)?;
        result
    };
    attempt().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_thread_that_submits_gets_more_workers_than_one_ring_can_take() {
        let Ok(mut ring) = open_ring() else { return };
        let core = std::thread::spawn(move || {
            // SAFETY: the entry names no memory.
            unsafe { ring.submission().push(&opcode::Nop::new().build()) }.unwrap();
            ring.submit_and_wait(1).unwrap();
            let mut limits = [0; 2];
            ring.submitter().register_iowq_max_workers(&mut limits).map(|()| limits[0])
        });
        match core.join().unwrap() {
            Ok(limit) => assert!(limit > ENTRIES, "{limit}"),
            Err(cause) => assert_eq!(cause.raw_os_error(), Some(libc::EINVAL), "before Linux 5.15"),
        }
    }
}
