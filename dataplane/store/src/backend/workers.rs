//! Helper threads. A core reaches them through lock-free queues, and never waits for them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use crossbeam_queue::ArrayQueue;
use tercet_fabric::Waker;

use super::Files;
use super::blocking::{Job, Outcome};
use crate::Task;
use crate::disk::{RUNNING_MAX, SUMS_READS_MAX};

/// Of all kinds: besides data and reads of checksums, a sync, two writes, and a record or a replay.
pub(super) const JOBS_MAX: usize = RUNNING_MAX + SUMS_READS_MAX + 4;

/// The first threads do one thing each, so that neither data nor a flag waits behind a sync.
const NAMES: [&str; 3] = ["store-sync", "store-meta", "store-io"];
const FIRST_FOR_DATA: usize = 2;

struct Shared {
    jobs: Vec<ArrayQueue<(usize, Job)>>,
    results: ArrayQueue<(usize, usize, io::Result<Outcome>)>,
    is_closing: AtomicBool,
}

struct Worker {
    thread: JoinHandle<()>,
    jobs_out: usize,
    needs_waking: bool,
}

pub(super) struct Workers {
    shared: Arc<Shared>,
    workers: Vec<Worker>,
    jobs_out: usize,
}

impl Workers {
    /// Threads inherit their parent's CPUs, so call this off the pinned cores.
    pub(super) fn spawn(
        files: &Arc<Files>,
        data_threads: usize,
        waker: &Arc<Waker>,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            jobs: (0..FIRST_FOR_DATA + data_threads)
                .map(|index| ArrayQueue::new(if index < FIRST_FOR_DATA { 2 } else { JOBS_MAX }))
                .collect(),
            results: ArrayQueue::new(JOBS_MAX),
            is_closing: AtomicBool::new(false),
        });
        let mut workers = Self { shared, workers: Vec::new(), jobs_out: 0 };
        for index in 0..FIRST_FOR_DATA + data_threads {
            let (shared, files, waker) = (workers.shared.clone(), files.clone(), waker.clone());
            let name = NAMES[index.min(FIRST_FOR_DATA)];
            let thread = thread::Builder::new().name(name.into());
            let thread = thread.spawn(move || serve(index, &shared, &files, &waker))?;
            workers.workers.push(Worker { thread, jobs_out: 0, needs_waking: false });
        }
        Ok(workers)
    }

    /// It runs after the next [`wake`](Self::wake) at the latest. Its result bears `slot`.
    ///
    /// # Safety
    /// As for [`Job::run`], until `poll` returns its result or `self` is dropped.
    pub(super) unsafe fn start(&mut self, slot: usize, task: Task, job: Job) {
        let index = match task {
            Task::Sync | Task::Replay(_) => 0,
            Task::Metadata | Task::SumsWrite => 1,
            Task::Data(_) | Task::SumsRead(_) | Task::Log => (FIRST_FOR_DATA..self.workers.len())
                .min_by_key(|&index| self.workers[index].jobs_out)
                .expect("at least one"),
        };
        self.shared.jobs[index].push((slot, job)).expect("the store bounds what runs");
        self.workers[index].jobs_out += 1;
        self.workers[index].needs_waking = true;
        self.jobs_out += 1;
    }

    pub(super) fn wake(&mut self) {
        if self.jobs_out > 0 {
            for worker in self.workers.iter_mut().filter(|worker| worker.needs_waking) {
                worker.needs_waking = false;
                worker.thread.thread().unpark();
            }
        }
    }

    pub(super) fn poll(&mut self) -> Option<(usize, io::Result<Outcome>)> {
        if self.jobs_out == 0 {
            return None;
        }
        let (index, slot, result) = self.shared.results.pop()?;
        self.workers[index].jobs_out -= 1;
        self.jobs_out -= 1;
        Some((slot, result))
    }
}

fn serve(index: usize, shared: &Shared, files: &Files, waker: &Waker) {
    while !shared.is_closing.load(Ordering::Acquire) {
        let Some((slot, job)) = shared.jobs[index].pop() else {
            thread::park();
            continue;
        };
        // SAFETY: whoever started the job promised this, until it sees the result below.
        let result = unsafe { job.run(files) };
        shared.results.push((index, slot, result)).expect("the store bounds what runs");
        waker.wake();
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.is_closing.store(true, Ordering::Release);
        for worker in self.workers.drain(..) {
            worker.thread.thread().unpark();
            _ = worker.thread.join();
        }
    }
}
