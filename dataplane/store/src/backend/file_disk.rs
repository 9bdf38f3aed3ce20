//! Sends each operation to the driver or to a helper thread, and keeps its memory meanwhile.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

use tercet_fabric::{Buffer, BufferMut, Pool};

use super::blocking::{Job, Lent};
use super::workers::Workers;
use super::{Driver, Room};
use crate::disk::RUNNING_MAX;
use crate::live::LivePage;
use crate::{Batch, Disk, Finished, Note, Task};

/// What an operation that has left the core must keep alive.
enum Held {
    Write { offset: u64, payload: Buffer },
    Read { offset: u64, buffer: BufferMut },
    Zero,
}

impl Held {
    /// The plain system call for a read or write.
    fn job(&self) -> Option<Job> {
        match self {
            Self::Write { offset, payload } => Some(Job::Write(*offset, Lent(payload[..].into()))),
            Self::Read { offset, buffer } => Some(Job::Read(*offset, Lent(buffer.as_raw()))),
            Self::Zero => None,
        }
    }
}

pub struct FileDisk {
    // These two wait for their operations when dropped, so they come before the memory in use.
    workers: Workers,
    driver: Driver,
    page: Option<LivePage>,
    room: Room,
    pool: Pool,
    held: Vec<(u64, Held)>,
    /// Operations that finished on the spot.
    done: VecDeque<Finished<Buffer>>,
    /// Shared with the helper thread by address, so the disk may move meanwhile.
    metadata_staging: Arc<Batch>,
    is_writing_metadata: bool,
}

impl FileDisk {
    pub(super) fn new(
        workers: Workers,
        driver: Driver,
        page: Option<LivePage>,
        room: Room,
        pool: Pool,
    ) -> Self {
        Self {
            workers,
            driver,
            page,
            room,
            pool,
            held: Vec::with_capacity(RUNNING_MAX),
            done: VecDeque::with_capacity(RUNNING_MAX),
            metadata_staging: Arc::default(),
            is_writing_metadata: false,
        }
    }

    /// Readable when the kernel has results. Helper threads use the core's waker instead.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        if let Driver::Uring(uring) = &self.driver { Some(uring.fd()) } else { None }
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

    #[inline(never)]
    fn start(&mut self, number: u64, held: Held, job: Job) {
        self.settle();
        // SAFETY: the memory that a job names is in `held`, which is kept, and not looked at,
        // until `poll` has its result or the driver and the workers are dropped.
        unsafe {
            match (&mut self.driver, job) {
                (Driver::Uring(uring), Job::Write(offset, bytes)) => {
                    uring.write(number, offset, bytes.0)
                }
                (Driver::Uring(uring), Job::Read(offset, bytes)) => {
                    uring.read(number, offset, bytes.0)
                }
                _ => self.workers.start(Task::Data(number), job),
            }
        }
        self.held.push((number, held));
    }

    fn start_sync(&mut self, job: Job) {
        self.settle();
        // SAFETY: a sync names no memory.
        unsafe { self.workers.start(Task::Sync, job) }
    }

    fn finish_at_once(&mut self, number: u64, data: Option<Buffer>) {
        self.done.push_back(Finished { task: Task::Data(number), result: Ok(data), unreadable: 0 });
    }

    fn position_of(&self, number: u64) -> usize {
        self.held.iter().position(|(held, _)| *held == number).expect("each result comes once")
    }

    fn poll_uring(&mut self) -> Option<(Task, io::Result<()>)> {
        loop {
            let Driver::Uring(uring) = &mut self.driver else { return None };
            let (number, result) = uring.poll()?;
            let job = self.held[self.position_of(number)].1.job().expect("a read or a write");
            match result {
                Ok(count) if count == job.length() => return Some((Task::Data(number), Ok(()))),
                Err(cause)
                    if !matches!(
                        cause.kind(),
                        io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                    ) =>
                {
                    return Some((Task::Data(number), Err(cause)));
                }
                // SAFETY: as in `start`. The plain call finishes a short transfer, or says why not.
                _ => unsafe { self.workers.start(Task::Data(number), job) },
            }
        }
    }

    /// For what did not finish on the spot.
    #[inline(never)]
    fn poll_others(&mut self) -> Option<Finished<Buffer>> {
        let (task, result) = self.poll_uring().or_else(|| self.workers.poll())?;
        let Task::Data(number) = task else {
            self.is_writing_metadata &= task != Task::Metadata;
            return Some(Finished { task, result: result.map(|()| None), unreadable: 0 });
        };
        let is_to_repeat = match &mut self.driver {
            Driver::Mapped(mapped) => mapped.finish(number, &result),
            _ => false,
        };
        let data = match self.held.swap_remove(self.position_of(number)).1 {
            Held::Write { offset, payload } if is_to_repeat => {
                self.write(number, offset, payload);
                return self.poll();
            }
            Held::Read { buffer, .. } => Some(buffer.freeze()),
            _ => None,
        };
        Some(Finished { task, result: result.map(|()| data), unreadable: 0 })
    }
}

impl Disk for FileDisk {
    type Payload = Buffer;

    fn write(&mut self, number: u64, offset: u64, payload: Buffer) {
        let bytes = Lent(payload[..].into());
        let job = match &mut self.driver {
            Driver::Mapped(mapped) => match mapped.write(number, offset, &payload) {
                Ok(()) => return self.finish_at_once(number, None),
                Err(reservation) => Job::ReserveAndWrite(reservation, offset, bytes),
            },
            _ => Job::Write(offset, bytes),
        };
        self.start(number, Held::Write { offset, payload }, job);
    }

    fn zero(&mut self, number: u64, offset: u64, length: u32, punch: bool) {
        if let Driver::Mapped(mapped) = &mut self.driver
            && mapped.zero(number, offset, length, punch)
        {
            return self.finish_at_once(number, None);
        }
        self.start(number, Held::Zero, Job::Zero { offset, length, punch });
    }

    fn read(&mut self, number: u64, offset: u64, length: u32) -> bool {
        let Some(mut buffer) = self.pool.allocate(length as usize) else { return false };
        if let Driver::Mapped(mapped) = &self.driver
            && mapped.read(offset, &mut buffer)
        {
            self.finish_at_once(number, Some(buffer.freeze()));
        } else {
            let job = Job::Read(offset, Lent(buffer.as_raw()));
            self.start(number, Held::Read { offset, buffer }, job);
        }
        true
    }

    fn reread(&mut self, number: u64, offset: u64, length: u32) -> bool {
        let Some(buffer) = self.pool.allocate(length as usize) else { return false };
        let job = Job::Read(offset, Lent(buffer.as_raw()));
        self.start(number, Held::Read { offset, buffer }, job);
        true
    }

    fn patch(&mut self, _: u64, _: u64, _: Buffer, _: u32, _: u32) {
        todo!()
    }
    fn find_data(&mut self, _: u64, _: std::ops::Range<u64>, _: u64) -> bool {
        todo!()
    }
    fn find_holes(&mut self, _: u64, _: u64, _: u32) -> bool {
        todo!()
    }
    fn edit(_: Buffer, _: impl FnOnce(&mut [u8]) -> usize) -> Buffer {
        todo!()
    }
    fn read_sums(&mut self, _: u64) -> bool {
        todo!()
    }
    fn write_sums(&mut self, _: &Batch) {
        todo!()
    }
    fn is_full(&self) -> bool {
        todo!()
    }
    fn condition(&self) -> crate::Condition {
        todo!()
    }
    fn image_time(&self) -> u64 {
        todo!()
    }

    fn grow(&mut self, size_bytes: u64) -> io::Result<()> {
        if size_bytes > self.room.bytes() {
            return Err(io::Error::other("no room has been made for that yet"));
        }
        match &mut self.driver {
            Driver::Mapped(mapped) => {
                assert!(self.held.is_empty(), "a helper thread may be using the old mapping");
                mapped.grow(self.room.files(), size_bytes as usize)
            }
            _ => Ok(()),
        }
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
        assert!(!std::mem::replace(&mut self.is_writing_metadata, true));
        Arc::get_mut(&mut self.metadata_staging).expect("never cloned").copy_from(batch);
        let job = Job::WriteMetadata(Lent(NonNull::from(&*self.metadata_staging)));
        // SAFETY: the assertion keeps everyone else from the staging memory until `poll` has the
        // result, and the workers are dropped before it.
        unsafe { self.workers.start(Task::Metadata, job) }
    }

    fn copy_of(&mut self, bytes: &[u8]) -> Option<Buffer> {
        self.pool.copy_of(bytes)
    }

    fn note(&mut self, note: Note) {
        if let Some(page) = &self.page {
            page.write(note);
        }
    }

    fn has_full_batch(&self) -> bool {
        matches!(&self.driver, Driver::Uring(uring) if uring.has_full_batch())
    }

    fn submit(&mut self) {
        self.settle();
        if let Driver::Uring(uring) = &mut self.driver {
            uring.submit();
        }
        self.workers.wake();
    }

    fn poll(&mut self) -> Option<Finished<Buffer>> {
        if let Some(finished) = self.done.pop_front() {
            return Some(finished);
        }
        if self.held.is_empty() && self.workers.is_idle() { None } else { self.poll_others() }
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
