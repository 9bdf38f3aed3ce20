//! A disk's helper threads, which all its images share. A core reaches them through lock-free queues,
//! and never waits for them.
//!
//! Each kind of job has its own crew of threads, so that neither data nor a flag waits behind a sync.
//! A crew has one thread while it is idle, and starts more as its jobs block. Images take turns.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::thread;
use std::time::Duration;

use crossbeam_queue::ArrayQueue;
use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Timespec};
use tercet_scheduler::Waker;

use super::blocking::{Job, Outcome};
use super::{IMAGES_MAX, ImageFiles};
use crate::Task;
use crate::disk::{RUNNING_MAX, SUMS_READS_MAX};

/// Of all kinds: besides data and reads of checksums, a sync, two writes, a record or a replay, and
/// two of the keeper's.
pub(super) const JOBS_MAX: usize = RUNNING_MAX + SUMS_READS_MAX + 6;
/// The most data jobs that one image may run at a time.
pub(super) const DATA_JOBS_MAX: usize = 8;

const CREWS: usize = 4;
const CREW_NAMES: [&str; CREWS] = ["store-sync", "store-meta", "store-io", "store-snap"];
const DATA_CREW: usize = 2;
const KEPT_CREW: usize = 3;
const CREW_THREADS_MAX: usize = 16;
/// A thread ends after this long without a job, unless it is its crew's last idle one.
const IDLE_TIMEOUT: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };

/// One image's jobs for one crew.
#[derive(Debug)]
struct Lane {
    jobs: ArrayQueue<(usize, Job)>,
    /// These run only while no other waits.
    patient: ArrayQueue<(usize, Job)>,
    /// How many wait or run. Up to `width` of them each have an entry in the crew's queue, or a thread.
    count: AtomicUsize,
    width: usize,
}

#[derive(Debug)]
struct Image {
    lanes: [Lane; CREWS],
    results: ArrayQueue<(usize, io::Result<Outcome>)>,
    files: Arc<ImageFiles>,
    waker: Arc<Waker>,
}

#[derive(Debug)]
struct Crew {
    number: usize,
    /// Each entry stands for one job of that image.
    ready: ArrayQueue<Arc<Image>>,
    /// Changes before each waking, so that a thread which is about to sleep does not miss it.
    wakings: AtomicU32,
    threads: AtomicUsize,
    idle: AtomicUsize,
    is_closing: AtomicBool,
}

impl Crew {
    /// Threads inherit their parent's CPUs, so no core may call this.
    fn add_thread(self: &Arc<Self>) -> io::Result<()> {
        let with_one_more = |count| (count < CREW_THREADS_MAX).then_some(count + 1);
        if self.threads.fetch_update(SeqCst, SeqCst, with_one_more).is_err() {
            return Ok(());
        }
        self.idle.fetch_add(1, SeqCst);
        let (crew, thread) = (self.clone(), thread::Builder::new());
        let spawned = thread.name(CREW_NAMES[self.number].into()).spawn(move || crew.serve());
        spawned.map(drop).inspect_err(|_| {
            self.idle.fetch_sub(1, SeqCst);
            self.threads.fetch_sub(1, SeqCst);
        })
    }

    fn wake(&self, threads: usize) {
        self.wakings.fetch_add(1, SeqCst);
        _ = futex::wake(&self.wakings, Flags::PRIVATE, threads as u32);
    }

    fn serve(self: Arc<Self>) {
        let mut has_timed_out = false;
        loop {
            let wakings = self.wakings.load(SeqCst);
            if let Some(image) = self.ready.pop() {
                // The job may block, so another thread must be there for the next. If none can start,
                // the next waits.
                if self.idle.fetch_sub(1, SeqCst) == 1 {
                    _ = self.add_thread();
                }
                self.run_next_of(image);
                has_timed_out = false;
                continue;
            }
            let without_one = |idle| (idle > 1).then(|| idle - 1);
            if self.is_closing.load(SeqCst)
                || (has_timed_out && self.idle.fetch_update(SeqCst, SeqCst, without_one).is_ok())
            {
                self.threads.fetch_sub(1, SeqCst);
                return;
            }
            let timeout = (!has_timed_out).then_some(&IDLE_TIMEOUT);
            has_timed_out = futex::wait(&self.wakings, Flags::PRIVATE, wakings, timeout)
                == Err(Errno::TIMEDOUT);
        }
    }

    fn run_next_of(&self, image: Arc<Image>) {
        let lane = &image.lanes[self.number];
        let (slot, job) = lane
            .jobs
            .pop()
            .or_else(|| lane.patient.pop())
            .expect("a job is queued before it is counted");
        // SAFETY: whoever started the job promised this, until it sees the result below.
        let result = image.files.open().and_then(|files| unsafe { job.run(&files) });
        self.idle.fetch_add(1, SeqCst);
        image.results.push((slot, result)).expect("the store bounds what runs");
        let has_more = lane.count.fetch_sub(1, SeqCst) > lane.width;
        image.waker.wake();
        if has_more {
            self.ready.push(image).expect("it has room for all lanes");
        }
    }
}

/// The threads end once this is dropped.
#[derive(Debug)]
pub(crate) struct Helpers([Arc<Crew>; CREWS]);

impl Helpers {
    pub(crate) fn spawn() -> io::Result<Arc<Self>> {
        let helpers = Self(std::array::from_fn(|number| {
            let width = if number == DATA_CREW { DATA_JOBS_MAX } else { 1 };
            Arc::new(Crew {
                number,
                ready: ArrayQueue::new(IMAGES_MAX * width),
                wakings: AtomicU32::new(0),
                threads: AtomicUsize::new(0),
                idle: AtomicUsize::new(0),
                is_closing: AtomicBool::new(false),
            })
        }));
        helpers.0.iter().try_for_each(Crew::add_thread)?;
        Ok(Arc::new(helpers))
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        for crew in &self.0 {
            crew.is_closing.store(true, SeqCst);
            crew.wake(CREW_THREADS_MAX);
        }
    }
}

/// One image's use of its disk's helpers.
pub(super) struct ImageHelpers {
    helpers: Arc<Helpers>,
    image: Arc<Image>,
    wakings_due: [usize; CREWS],
    jobs_out: usize,
}

impl ImageHelpers {
    /// With a `data_width` of 1, data jobs run and end in the order of their starts.
    pub(super) fn new(
        helpers: Arc<Helpers>,
        files: Arc<ImageFiles>,
        data_width: usize,
        waker: Arc<Waker>,
    ) -> Self {
        let lanes = std::array::from_fn(|crew| {
            let (jobs, width) = match crew {
                DATA_CREW => (JOBS_MAX, data_width),
                KEPT_CREW => (RUNNING_MAX + 2, 1),
                _ => (2, 1),
            };
            let patient = ArrayQueue::new(if crew == KEPT_CREW { RUNNING_MAX } else { 1 });
            Lane { jobs: ArrayQueue::new(jobs), patient, count: AtomicUsize::new(0), width }
        });
        let image = Arc::new(Image { lanes, results: ArrayQueue::new(JOBS_MAX), files, waker });
        Self { helpers, image, wakings_due: [0; CREWS], jobs_out: 0 }
    }

    /// Starts a job, which runs after the next [`wake`](Self::wake) at the latest. Its result bears
    /// `slot`.
    ///
    /// # Safety
    /// As for [`Job::run`], until `poll` returns its result or `self` is dropped.
    pub(super) unsafe fn start(&mut self, slot: usize, task: Task, job: Job) {
        let crew = match task {
            Task::Sync | Task::Replay(_) => 0,
            Task::Metadata | Task::SumsWrite => 1,
            Task::Data(_) | Task::SumsRead(_) | Task::Log => DATA_CREW,
            Task::Kept => KEPT_CREW,
        };
        let lane = &self.image.lanes[crew];
        let queue =
            if let Job::Kept { may_wait: true, .. } = job { &lane.patient } else { &lane.jobs };
        queue.push((slot, job)).expect("the store bounds what runs");
        self.jobs_out += 1;
        if lane.count.fetch_add(1, SeqCst) < lane.width {
            self.helpers.0[crew].ready.push(self.image.clone()).expect("it has room for all lanes");
            self.wakings_due[crew] += 1;
        }
    }

    #[inline]
    pub(super) fn wake(&mut self) {
        if self.wakings_due != [0; CREWS] {
            let due = self.helpers.0.iter().zip(std::mem::take(&mut self.wakings_due));
            due.filter(|&(_, threads)| threads > 0).for_each(|(crew, threads)| crew.wake(threads));
        }
    }

    pub(super) fn poll(&mut self) -> Option<(usize, io::Result<Outcome>)> {
        if self.jobs_out == 0 {
            return None;
        }
        self.image.results.pop().inspect(|_| self.jobs_out -= 1)
    }
}

impl Drop for ImageHelpers {
    /// Waits for its jobs, since their buffers are freed next. An image that has stopped has none.
    fn drop(&mut self) {
        self.wake();
        while self.jobs_out > 0 {
            if self.poll().is_none() {
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
