//! Sends each operation to the driver or to a helper thread, and keeps its memory meanwhile.

mod operations;

use std::collections::VecDeque;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{fmt, mem};

use tercet_memory::{Buffer, BufferMut, ImageMap, Pool};

use super::blocking::{Bytes, Job, Lent, Outcome};
use super::helpers::{ImageHelpers, JOBS_MAX};
use super::log_file::Aligned;
use super::{Driver, Files, Room, open_images};
use crate::disk::RUNNING_MAX;
use crate::flags::METADATA_WRITE_BYTES;
use crate::live::{LivePage, Time};
use crate::{Batch, Finished, KeptJob, Task, mtime};

const SUMS_PAGE_BYTES: usize = 4096;
const SUMS_WRITE_BYTES_MAX: usize = 64 * SUMS_PAGE_BYTES;

/// An operation that has left the core.
struct Running {
    task: Task,
    job: Job,
    held: Held,
}

/// The memory that a job names.
enum Held {
    Nothing,
    Source { _payload: Buffer },
    Target(BufferMut),
    Record(Aligned),
    Kept { job: Box<KeptJob>, _input: Option<Buffer>, answer: Option<BufferMut> },
}

/// A copy of a batch, shared with a helper thread by address, so the disk may move meanwhile.
struct Staging {
    batch: Arc<Batch>,
    is_lent: bool,
}

impl Staging {
    fn new(batch: Batch) -> Self {
        Self { batch: batch.into(), is_lent: false }
    }

    /// The copy stays as it is until `is_lent` is cleared.
    fn lend(&mut self, batch: &Batch) -> Lent<Batch> {
        assert!(!mem::replace(&mut self.is_lent, true), "one write runs at a time");
        Arc::get_mut(&mut self.batch).expect("never cloned").copy_from(batch);
        Lent(NonNull::from(&*self.batch))
    }

    fn release(&mut self) {
        assert!(!self.is_lent, "no write runs");
        Arc::get_mut(&mut self.batch).expect("never cloned").release();
    }
}

pub(super) enum Log {
    /// The log's first page.
    Mark(ImageMap),
    /// A copy of the record that is being written. `None` while it is lent to that job.
    Records(Option<Aligned>),
}

pub struct FileDisk {
    // These two wait for their operations when dropped, so they come before the memory in use.
    helpers: ImageHelpers,
    driver: Driver,
    /// Keeps the files open while the ring or the mapping is in use. Without it, helpers do the work.
    files: Option<Arc<Files>>,
    page: Option<LivePage>,
    room: Room,
    pool: Pool,
    /// A result names its slot here, so no number that a caller picks can free the wrong memory.
    slots: Box<[Option<Running>]>,
    free_slots: Vec<usize>,
    /// Operations that finished on the spot.
    done: VecDeque<Finished<Buffer>>,
    /// The keeper's job that has just finished.
    kept: Option<Box<KeptJob>>,
    metadata: Staging,
    sums: Staging,
    log: Log,
    /// The image is noted as being written, and by how many jobs that have left the core.
    is_changing: bool,
    changes_running: usize,
    /// Every change had ended when the last sync began.
    sync_covers_all: bool,
}

impl FileDisk {
    pub(super) fn new(
        helpers: ImageHelpers,
        driver: Driver,
        page: Option<LivePage>,
        room: Room,
        log: Log,
        pool: Pool,
    ) -> Self {
        Self {
            helpers,
            driver,
            files: None,
            page,
            room,
            pool,
            slots: (0..JOBS_MAX).map(|_| None).collect(),
            free_slots: (0..JOBS_MAX).rev().collect(),
            done: VecDeque::with_capacity(RUNNING_MAX),
            kept: None,
            metadata: Staging::new(Batch::with_capacity(METADATA_WRITE_BYTES)),
            sums: Staging::new(Batch::with_capacity(SUMS_WRITE_BYTES_MAX)),
            log,
            is_changing: false,
            changes_running: 0,
            sync_covers_all: false,
        }
    }

    /// After a clean stop, which makes the note needless.
    pub fn remove_note(&mut self) {
        self.page.take().into_iter().for_each(LivePage::remove);
    }

    fn settle(&self) {
        if let Driver::Mapped(mapped) = &self.driver {
            mapped.settle();
        }
    }

    /// Returns whether the files are open. If so, they stay open until the disk lets go of them.
    #[inline]
    fn hold_files(&mut self) -> bool {
        if self.files.is_none() {
            self.files = self.room.files().try_open();
        }
        self.files.is_some()
    }

    fn start_sync(&mut self, job: Job) {
        self.sync_covers_all = self.changes_running == 0;
        self.start(Task::Sync, job, Held::Nothing);
    }

    fn note_written(&self, end: u64) {
        self.room.files().mtime.note_written(end);
        self.page.iter().for_each(|page| page.set_time(Time::Written, end));
    }

    #[inline]
    fn begin_change(&mut self, offset: u64, length: usize) {
        self.room.files().slow_faults.note_write(offset..offset + length as u64);
        self.room.files().is_unsynced.store(true, Ordering::Relaxed);
        self.sync_covers_all = false;
        if !mem::replace(&mut self.is_changing, true) {
            self.note_written(mtime::BUSY);
        }
    }

    /// The job names no memory but `held`, staging that is lent to it, and the mapping.
    #[inline(never)]
    fn start(&mut self, task: Task, job: Job, held: Held) {
        self.settle();
        if matches!(task, Task::Data(_) | Task::SumsRead(_) | Task::Log) {
            self.hold_files();
        }
        if let (Driver::Mapped(mapped), Some(files)) = (&mut self.driver, &self.files) {
            mapped.restore(&files.image);
        }
        self.changes_running += usize::from(job.changes_image());
        let slot = self.free_slots.pop().expect("the store bounds what runs");
        self.slots[slot] = Some(Running { task, job, held });
        let meets_slow_fault = matches!(job, Job::Reread(offset, bytes)
            if self.room.files().slow_faults.touch(offset, bytes.0.len()));
        let needs_helper = meets_slow_fault || open_images::is_overcrowded();
        // SAFETY: the job's memory is kept, and not looked at, until `poll` has the result for its
        // slot or the driver and the helpers are dropped. The files are held for as long.
        unsafe {
            let is_in_ring = match (&mut self.driver, &self.files) {
                (Driver::Uring(uring), Some(files)) if !needs_helper => {
                    uring.start(slot, &job, files)
                }
                _ => false,
            };
            if !is_in_ring {
                self.helpers.start(slot, task, job);
            }
        }
    }

    /// Starts a job that fills a buffer. False if there is none.
    fn start_filling(&mut self, task: Task, length: usize, job: impl FnOnce(Bytes) -> Job) -> bool {
        let Some(buffer) = self.pool.allocate(length) else { return false };
        self.start(task, job(Lent(buffer.as_raw())), Held::Target(buffer));
        true
    }

    /// Starts a job that answers a question about holes, which a device does not have.
    fn start_finding(
        &mut self,
        number: u64,
        length: usize,
        job: impl FnOnce(Bytes) -> Job,
    ) -> bool {
        if self.room.files().device.is_none() {
            return self.start_filling(Task::Data(number), length, job);
        }
        let Some(mut buffer) = self.pool.allocate(length) else { return false };
        buffer.fill(0);
        self.finish_at_once(number, Some(buffer.freeze()));
        true
    }

    fn finish_at_once(&mut self, number: u64, data: Option<Buffer>) {
        self.done.push_back(Finished { task: Task::Data(number), result: Ok(data), unreadable: 0 });
    }

    fn poll_uring(&mut self) -> Option<(usize, io::Result<Outcome>)> {
        loop {
            let Driver::Uring(uring) = &mut self.driver else { return None };
            let (slot, result) = uring.poll()?;
            let Running { task, job, held } = self.slots[slot].as_mut().expect("it is running");
            let (Job::Write(_, bytes)
            | Job::Read(_, bytes)
            | Job::Reread(_, bytes)
            | Job::ReadSums(_, bytes)
            | Job::WriteLog(_, bytes)) = *job
            else {
                unreachable!("the ring takes no other job");
            };
            match (result, *job, held) {
                (Ok(count), ..) if count == bytes.0.len() => {
                    return Some((slot, Ok(Outcome::Done)));
                }
                (Ok(0), Job::ReadSums(..), Held::Target(buffer)) => {
                    buffer.fill(0);
                    return Some((slot, Ok(Outcome::Done)));
                }
                // SAFETY: as in `start`. The plain call finishes a short transfer, makes room,
                // finds the bad blocks, or completes a part of a sector.
                (_, job, _) => unsafe { self.helpers.start(slot, *task, job) },
            }
        }
    }

    /// For what did not finish on the spot.
    #[inline(never)]
    fn poll_others(&mut self) -> Option<Finished<Buffer>> {
        let (slot, result) = self.poll_uring().or_else(|| self.helpers.poll())?;
        let Running { task, job, held } = self.slots[slot].take().expect("each result comes once");
        self.free_slots.push(slot);
        self.changes_running -= usize::from(job.changes_image());
        let data = match held {
            Held::Target(buffer) => Some(buffer.freeze()),
            Held::Kept { job, answer, .. } => {
                let length = self.kept.insert(job).answer_bytes();
                answer.filter(|_| length > 0).map(|mut answer| {
                    answer.truncate(length);
                    answer.freeze()
                })
            }
            Held::Record(copy) => {
                self.log = Log::Records(Some(copy));
                None
            }
            _ => None,
        };
        match (task, &mut self.driver) {
            (Task::Metadata, _) => self.metadata.is_lent = false,
            (Task::Sync, _) if self.sync_covers_all && result.is_ok() => {
                self.room.files().is_unsynced.store(false, Ordering::Relaxed);
            }
            (Task::SumsWrite, _) => self.sums.is_lent = false,
            (Task::Data(number), Driver::Mapped(mapped)) => match (job, &data) {
                (Job::Reread(offset, _), Some(bytes)) => mapped.learn(offset, bytes),
                _ => mapped.finish(number, &result),
            },
            _ => {}
        }
        let (task, unreadable) = match result {
            Ok(Outcome::Unreadable(blocks)) => (task, blocks),
            Ok(Outcome::Replayed(replayed)) => (Task::Replay(Some(replayed)), 0),
            _ => (task, 0),
        };
        Some(Finished { task, result: result.map(|_| data), unreadable })
    }
}

impl fmt::Debug for FileDisk {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("FileDisk")
            .field("kind", &self.driver.kind())
            .finish_non_exhaustive()
    }
}
