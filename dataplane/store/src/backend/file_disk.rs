//! Sends each operation to the driver or to a helper thread, and keeps its memory meanwhile.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{fmt, mem};

use tercet_memory::{Buffer, BufferMut, ImageMap, Pool};
use tercet_protocol::{BLOCK_BYTES, Blocks, Seq};

use super::blocking::{Bytes, Job, Lent, Outcome, runs};
use super::helpers::{ImageHelpers, JOBS_MAX};
use super::log_file::Aligned;
use super::{Driver, Files, Room, open_images};
use crate::disk::RUNNING_MAX;
use crate::flags::METADATA_WRITE_BYTES;
use crate::live::{LivePage, Time};
use crate::{Batch, Condition, CrashNote, Disk, Finished, LogKind, LogLimits, Replay, Task, mtime};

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
        // SAFETY: the job's memory is kept, and not looked at, until `poll` has the result for its
        // slot or the driver and the helpers are dropped. The files are held for as long.
        unsafe {
            let is_in_ring = match (&mut self.driver, &self.files) {
                (Driver::Uring(uring), Some(files)) if !meets_slow_fault => {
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

impl Disk for FileDisk {
    type Payload = Buffer;

    const REST_AFTER: Option<Duration> = Some(Duration::from_secs(1));

    fn write(&mut self, number: u64, offset: u64, payload: Buffer) {
        self.begin_change(offset, payload.len());
        let (bytes, is_open) = (Lent(payload[..].into()), self.hold_files());
        let job = match &mut self.driver {
            Driver::Mapped(mapped) => match mapped.write(number, offset, &payload, is_open) {
                Ok(()) => return self.finish_at_once(number, None),
                Err(Some(reservation)) => Job::ReserveAndWrite(reservation, offset, bytes),
                Err(None) => Job::Write(offset, bytes),
            },
            _ => Job::Write(offset, bytes),
        };
        self.start(Task::Data(number), job, Held::Source { _payload: payload });
    }

    fn zero(&mut self, number: u64, offset: u64, length: u32, punch: bool) {
        self.begin_change(offset, length as usize);
        let is_open = self.hold_files();
        if let Driver::Mapped(mapped) = &mut self.driver
            && mapped.zero(number, offset, length, punch, is_open)
        {
            return self.finish_at_once(number, None);
        }
        self.start(Task::Data(number), Job::Zero { offset, length, punch }, Held::Nothing);
    }

    fn read(&mut self, number: u64, offset: u64, length: u32) -> bool {
        if self.room.files().slow_faults.touch(offset, length as usize) {
            let result = Err(ErrorKind::Other.into());
            self.done.push_back(Finished { task: Task::Data(number), result, unreadable: 0 });
            return true;
        }
        let Some(mut buffer) = self.pool.allocate(length as usize) else { return false };
        let is_open = self.hold_files();
        if let Driver::Mapped(mapped) = &mut self.driver
            && mapped.read(offset, &mut buffer, is_open)
        {
            self.finish_at_once(number, Some(buffer.freeze()));
        } else {
            let job = Job::Read(offset, Lent(buffer.as_raw()));
            self.start(Task::Data(number), job, Held::Target(buffer));
        }
        true
    }

    fn reread(&mut self, number: u64, offset: u64, length: u32) -> bool {
        self.start_filling(Task::Data(number), length as usize, |bytes| Job::Reread(offset, bytes))
    }

    fn patch(&mut self, number: u64, offset: u64, payload: Buffer, write: Blocks, punch: Blocks) {
        for run in runs(write | punch, payload.len()) {
            self.begin_change(offset + run.start as u64, run.len());
        }
        if let Driver::Mapped(mapped) = &mut self.driver {
            mapped.patch(number, offset, payload.len(), write, punch);
        }
        let chunk = Lent(payload[..].into());
        // A repair of a whole chunk can use the ring.
        let job = if runs(write, payload.len()).next() == Some(0..payload.len()) {
            Job::Write(offset, chunk)
        } else {
            Job::Patch { offset, chunk, write, punch }
        };
        self.start(Task::Data(number), job, Held::Source { _payload: payload });
    }

    fn find_data(&mut self, number: u64, bytes: Range<u64>, unit_bytes: u64) -> bool {
        let Range { start, end } = bytes;
        let count = end.saturating_sub(start).div_ceil(unit_bytes) as usize;
        self.start_finding(number, count, |units| Job::FindData { start, end, unit_bytes, units })
    }

    fn find_holes(&mut self, number: u64, offset: u64, length: u32) -> bool {
        let count = length.div_ceil(BLOCK_BYTES) as usize;
        self.start_finding(number, count, |blocks| Job::FindHoles { offset, length, blocks })
    }

    fn edit(data: Buffer, change: impl FnOnce(&mut [u8]) -> usize) -> Buffer {
        let mut data = data.thaw().expect("nobody shares it");
        let length = change(&mut data);
        data.truncate(length);
        data.freeze()
    }

    fn read_sums(&mut self, page: u64) -> bool {
        let job = |bytes| Job::ReadSums(page * SUMS_PAGE_BYTES as u64, bytes);
        self.start_filling(Task::SumsRead(page), SUMS_PAGE_BYTES, job)
    }

    fn write_sums(&mut self, batch: &Batch) {
        let job = Job::WriteSums(self.sums.lend(batch));
        self.start(Task::SumsWrite, job, Held::Nothing);
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.room.is_full()
    }

    fn condition(&self) -> Condition {
        self.room.condition()
    }

    fn image_time(&self) -> u64 {
        self.room.files().synced_time()
    }

    fn grow(&mut self, size_bytes: u64) -> io::Result<()> {
        if size_bytes > self.room.bytes() {
            return Err(io::Error::other("no room has been made for that yet"));
        }
        let Driver::Mapped(mapped) = &mut self.driver else { return Ok(()) };
        let mut jobs = self.slots.iter().flatten().map(|running| running.job);
        assert!(
            !jobs.any(|job| matches!(job, Job::ReserveAndWrite(..))),
            "a helper thread is using the old mapping"
        );
        mapped.grow(size_bytes as usize)
    }

    fn sync_image(&mut self) {
        self.start_sync(Job::SyncImage);
    }

    fn sync_and_drop_cache(&mut self) {
        if let Driver::Mapped(mapped) = &self.driver {
            mapped.release_pages();
        }
        self.start_sync(Job::SyncAndDropCache);
    }

    fn write_metadata(&mut self, batch: &Batch) {
        let job = Job::WriteMetadata(self.metadata.lend(batch));
        self.start(Task::Metadata, job, Held::Nothing);
    }

    fn log_kind(&self) -> LogKind {
        match self.log {
            Log::Mark(..) => LogKind::Mark,
            Log::Records(_) => LogKind::Records(LogLimits::STANDARD),
        }
    }

    fn write_log(&mut self, offset: u64, record: &[u8]) {
        let Log::Records(copy) = &mut self.log else { unreachable!("a mark needs no records") };
        let mut copy = copy.take().expect("one is written at a time");
        let job = Job::WriteLog(offset, Lent(copy.hold(record).into()));
        self.start(Task::Log, job, Held::Record(copy));
    }

    /// The key comes second, so that a kill cannot leave it beside another epoch's position.
    #[inline]
    fn mark(&mut self, key: u64, applied: Seq) -> bool {
        let Log::Mark(page) = &mut self.log else { return false };
        page.write_words([applied.0, key]) || {
            if let Some(log) = self.room.files().peek().as_ref().and_then(|files| files.log().ok())
            {
                page.restore(log);
            }
            false
        }
    }

    fn replay(&mut self, replay: Replay) {
        self.begin_change(0, 0);
        if let Driver::Mapped(mapped) = &mut self.driver {
            mapped.forget_zeros();
        }
        self.start(Task::Replay(None), Job::Replay(replay), Held::Nothing);
    }

    fn copy_of(&mut self, bytes: &[u8]) -> Option<Buffer> {
        self.pool.copy_of(bytes)
    }

    fn note(&mut self, note: CrashNote) {
        if let Some(page) = &self.page {
            page.write(note);
        }
    }

    fn bad_blocks(&self) -> impl Iterator<Item = u64> {
        self.room.files().slow_faults.blocks()
    }

    fn is_device(&self) -> bool {
        self.room.files().device.is_some()
    }

    fn reports_holes(&self) -> bool {
        self.room.files().reports_holes
    }

    #[inline]
    fn expect_read(&self, offset: u64, length: u32) {
        if let Driver::Mapped(mapped) = &self.driver {
            mapped.prefetch(offset, length);
        }
    }

    fn has_full_batch(&self) -> bool {
        matches!(&self.driver, Driver::Uring(uring) if uring.has_full_batch())
    }

    fn submit(&mut self) {
        self.settle();
        if let Driver::Uring(uring) = &mut self.driver {
            uring.end_turn();
        }
        self.helpers.wake();
        if self.changes_running == 0 && mem::take(&mut self.is_changing) {
            self.note_written(mtime::now());
        }
        if self.files.is_some() && open_images::is_crowded() && self.free_slots.len() == JOBS_MAX {
            self.files = None;
        }
    }

    fn rest(&mut self) {
        if self.free_slots.len() < JOBS_MAX {
            return;
        }
        self.settle();
        self.files = None;
        self.metadata.release();
        self.sums.release();
        if let Log::Records(Some(copy)) = &mut self.log {
            copy.release();
        }
    }

    fn poll(&mut self) -> Option<Finished<Buffer>> {
        if let Some(finished) = self.done.pop_front() {
            return Some(finished);
        }
        if self.free_slots.len() == JOBS_MAX { None } else { self.poll_others() }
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
