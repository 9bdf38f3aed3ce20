//! A core's io_uring, which all its images share, so that one system call a turn starts all their I/O.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use crossbeam_queue::ArrayQueue;
use io_uring::squeue::Entry;
use io_uring::{IoUring, Probe, opcode};
use rustix::thread::{CpuSet, sched_getaffinity};
use tercet_memory::Region;
use tercet_scheduler::Waker;

use super::IMAGES_MAX;
use crate::disk::{RUNNING_MAX, SUMS_READS_MAX};

/// The most requests that one image has in the ring.
const IMAGE_ENTRIES: usize = RUNNING_MAX + SUMS_READS_MAX + 1;
const SUBMISSION_ENTRIES: u32 = 256;
/// The kernel keeps what does not fit, until it is asked for that.
const COMPLETION_ENTRIES: u32 = 2048;
/// By default the kernel has at most four workers for each CPU, so a hung disk would take them all
/// from the others. They start only as requests need them.
const KERNEL_WORKERS_MAX: u32 = (IMAGES_MAX * IMAGE_ENTRIES) as u32;
/// The most that the kernel registers in one piece.
const PIECE_BYTES: usize = 1 << 30;

fn open_ring() -> io::Result<IoUring> {
    let ring = IoUring::builder().setup_cqsize(COMPLETION_ENTRIES).build(SUBMISSION_ENTRIES)?;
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

/// What it takes to open an image for one core, off that core.
#[derive(Debug)]
pub struct CoreIo {
    pub(super) waker: Arc<Waker>,
    /// Where most payloads will lie.
    memory: Arc<Region>,
    /// Whether that is registered. `None` until the first image needs the ring.
    is_registered: Mutex<Option<bool>>,
    /// The ring, from then until the core takes it.
    opened: ArrayQueue<State>,
}

impl CoreIo {
    pub fn new(waker: Arc<Waker>, memory: Arc<Region>) -> Arc<Self> {
        Arc::new(Self {
            waker,
            memory,
            is_registered: Mutex::new(None),
            opened: ArrayQueue::new(1),
        })
    }

    /// Opens the ring unless that has been done, and returns whether it has registered buffers.
    pub(super) fn open_ring(&self) -> io::Result<bool> {
        let mut is_registered = self.is_registered.lock().expect("a panic aborts the process");
        if let Some(is_registered) = *is_registered {
            return Ok(is_registered);
        }
        let (ring, bytes) = (open_ring()?, self.memory.size_bytes());
        self.memory.pin();
        let piece = |offset| libc::iovec {
            iov_base: self.memory.start().as_ptr().wrapping_add(offset).cast(),
            iov_len: PIECE_BYTES.min(bytes - offset),
        };
        let pieces: Vec<_> = (0..bytes).step_by(PIECE_BYTES).map(piece).collect();
        // SAFETY: the region stays mapped, because the ring's state keeps it.
        let result = unsafe { ring.submitter().register_buffers(&pieces) };
        _ = self.opened.push(State {
            ring,
            registered: result.is_ok().then(|| self.memory.clone()),
            unpinned_cpus: sched_getaffinity(None).unwrap_or_default(),
            in_flight: 0,
            results: Vec::new(),
            vacant: Vec::new(),
        });
        Ok(*is_registered.insert(result.is_ok()))
    }
}

struct State {
    ring: IoUring,
    registered: Option<Arc<Region>>,
    /// The CPUs of the thread that opened the ring.
    unpinned_cpus: CpuSet,
    in_flight: usize,
    /// For each image: the slots of its finished requests, with the kernel's results.
    results: Vec<VecDeque<(usize, i32)>>,
    vacant: Vec<usize>,
}

impl State {
    fn submit(&mut self) {
        // The kernel refuses while it is short of memory or of room for results, and then the entries
        // stay queued.
        while !self.ring.submission().is_empty() {
            let Err(cause) = self.ring.submit() else { continue };
            let passing = [libc::EINTR, libc::EAGAIN, libc::ENOMEM, libc::EBUSY].map(Some);
            assert!(passing.contains(&cause.raw_os_error()), "io_uring_enter failed: {cause}");
            self.drain();
        }
    }

    fn drain(&mut self) {
        for completion in self.ring.completion() {
            let (image, slot) = (completion.user_data() >> 32, completion.user_data() as u32);
            self.results[image as usize].push_back((slot as usize, completion.result()));
            self.in_flight -= 1;
        }
    }

    /// The kernel's workers start on the CPU of the thread that submits, where each would wait for a
    /// polling core's time slice to end.
    fn move_workers_off_core(&mut self) {
        // A thread has workers to move only once it has submitted something.
        // SAFETY: the entry names no memory.
        unsafe { self.ring.submission().push(&opcode::Nop::new().build()) }.expect("it is empty");
        self.submit();
        self.ring.completion().next().expect("it ends as it is submitted");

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
}

/// The core's own handle. Clones share the ring.
#[derive(Clone)]
pub struct Ring(Rc<RefCell<State>>);

impl Ring {
    /// Once for each core, on that core, after [`CoreIo::open_ring`].
    pub(super) fn take_from(core: &CoreIo) -> Self {
        let mut state = core.opened.pop().expect("a core keeps its ring");
        state.move_workers_off_core();
        Self(Rc::new(RefCell::new(state)))
    }

    /// Readable when the kernel has results.
    pub fn event_fd(&self) -> io::Result<OwnedFd> {
        BorrowedFd::try_clone_to_owned(&self.0.borrow().ring.as_fd())
    }

    /// Whether the kernel has requests.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.0.borrow().in_flight > 0
    }

    /// Starts all that the images have asked for. Call it after their turns.
    #[inline]
    pub fn submit(&self) {
        if self.is_busy() {
            self.0.borrow_mut().submit();
        }
    }

    /// Hands the kernel's results to the images. Call it before their turns.
    #[inline]
    pub fn collect(&self) {
        let state = &mut *self.0.borrow_mut();
        if state.in_flight > 0 {
            state.drain();
            if state.ring.submission().cq_overflow() {
                _ = state.ring.submit();
                state.drain();
            }
        }
    }

    pub(super) fn add_image(&self) -> ImageRing {
        let state = &mut *self.0.borrow_mut();
        let image = state.vacant.pop().unwrap_or_else(|| {
            state.results.push(VecDeque::with_capacity(IMAGE_ENTRIES));
            state.results.len() - 1
        });
        ImageRing { ring: self.clone(), image, in_flight: 0 }
    }
}

/// One image's use of the ring.
pub(super) struct ImageRing {
    ring: Ring,
    image: usize,
    in_flight: usize,
}

impl ImageRing {
    pub(super) fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// The number of the registered piece of memory that holds a buffer.
    pub(super) fn piece_of(&self, bytes: NonNull<[u8]>) -> Option<u16> {
        let state = self.ring.0.borrow();
        let region = state.registered.as_ref()?;
        let offset = bytes.addr().get().wrapping_sub(region.start().addr().get());
        (offset < region.size_bytes()).then_some((offset / PIECE_BYTES) as u16)
    }

    /// # Safety
    /// The entry's memory and descriptor stay valid until `poll` returns `slot`, or `self` is dropped.
    pub(super) unsafe fn push(&mut self, slot: usize, entry: Entry) {
        let state = &mut *self.ring.0.borrow_mut();
        if state.ring.submission().is_full() {
            state.submit();
        }
        let entry = entry.user_data((self.image as u64) << 32 | slot as u64);
        // SAFETY: the caller's promise.
        unsafe { state.ring.submission().push(&entry) }.expect("room has just been made");
        state.in_flight += 1;
        self.in_flight += 1;
    }

    pub(super) fn poll(&mut self) -> Option<(usize, io::Result<usize>)> {
        let (slot, result) = self.ring.0.borrow_mut().results[self.image].pop_front()?;
        self.in_flight -= 1;
        Some((slot, result.try_into().map_err(|_| io::Error::from_raw_os_error(-result))))
    }
}

impl Drop for ImageRing {
    /// Waits for its requests, since their buffers are freed next. An image that has stopped has none.
    fn drop(&mut self) {
        while self.in_flight > 0 {
            if self.poll().is_none() {
                _ = self.ring.0.borrow().ring.submit_and_wait(1);
                self.ring.collect();
            }
        }
        self.ring.0.borrow_mut().vacant.push(self.image);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_thread_that_submits_gets_more_workers_than_one_image_can_take() {
        let Ok(mut ring) = open_ring() else { return };
        let core = std::thread::spawn(move || {
            // SAFETY: the entry names no memory.
            unsafe { ring.submission().push(&opcode::Nop::new().build()) }.unwrap();
            ring.submit_and_wait(1).unwrap();
            let mut limits = [0; 2];
            ring.submitter().register_iowq_max_workers(&mut limits).map(|()| limits[0])
        });
        match core.join().unwrap() {
            Ok(limit) => assert!(limit as usize > IMAGE_ENTRIES, "{limit}"),
            Err(cause) => assert_eq!(cause.raw_os_error(), Some(libc::EINVAL), "before Linux 5.15"),
        }
    }
}
