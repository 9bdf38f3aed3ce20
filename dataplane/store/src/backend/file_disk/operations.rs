//! The job that each of the store's operations becomes, unless it can finish on the spot.

use std::io::{self, ErrorKind};
use std::mem;
use std::ops::Range;
use std::ptr::NonNull;
use std::time::Duration;

use tercet_memory::{Buffer, BufferMut};
use tercet_protocol::{BLOCK_BYTES, Blocks, Seq};

use super::{FileDisk, Held, Log, SUMS_PAGE_BYTES};
use crate::backend::blocking::{Job, Lent, runs};
use crate::backend::helpers::JOBS_MAX;
use crate::backend::{Driver, open_images};
use crate::{
    Batch, Condition, CrashNote, Disk, Finished, KeptJob, LogKind, LogLimits, Replay, Task, mtime,
};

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

    fn start_kept(
        &mut self,
        mut job: Box<KeptJob>,
        input: &mut Option<Buffer>,
        answer_bytes: usize,
    ) -> Result<(), Box<KeptJob>> {
        let answer = match (answer_bytes > 0).then(|| self.pool.allocate(answer_bytes)) {
            Some(None) => return Err(job),
            answer => answer.flatten(),
        };
        let (input, empty) = (input.take(), NonNull::slice_from_raw_parts(NonNull::dangling(), 0));
        let lent = Job::Kept {
            may_wait: job.may_wait(),
            job: Lent(NonNull::from(&mut *job)),
            input: Lent(input.as_ref().map_or(empty, |input| input[..].into())),
            answer: Lent(answer.as_ref().map_or(empty, BufferMut::as_raw)),
        };
        self.start(Task::Kept, lent, Held::Kept { job, _input: input, answer });
        Ok(())
    }

    fn take_kept(&mut self) -> Box<KeptJob> {
        self.kept.take().expect("one has just finished")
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
        if self.files.is_some()
            && open_images::is_crowded()
            && !matches!(&self.driver, Driver::Uring(uring) if uring.is_busy())
        {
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
