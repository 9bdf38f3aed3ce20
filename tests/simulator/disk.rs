//! The store's two ways to a simulated disk: one for its core, and one that blocks.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::rc::Rc;

use tercet_protocol::{Blocks, Seq};
use tercet_store::{
    Batch, Condition, CrashNote, Disk, Finished, KeptJob, KeptMedium, LogKind, LoggedSums, Medium,
    Replay, Replayed, Task,
};

use crate::context::{Payload, SECTOR, condense, expand};
use crate::hardware::{Hardware, Health, Work, read_sectors};

fn sectors(bytes: Range<u64>) -> Range<usize> {
    bytes.start as usize / SECTOR..bytes.end as usize / SECTOR
}

#[derive(Clone)]
pub(crate) struct SimulatedDisk(pub Rc<RefCell<Hardware>>);

impl SimulatedDisk {
    fn has_buffer(&self) -> bool {
        let hardware = &mut *self.0.borrow_mut();
        let is_short = hardware.context.chance(0.02);
        hardware.was_short |= is_short;
        !is_short
    }

    fn sync(&self, drops_cache: bool) -> Work {
        Work::Sync { writes: self.0.borrow().files.image.unsynced_writes(), drops_cache }
    }

    fn start(&self, task: Task, work: Work) {
        self.0.borrow_mut().start(task, work);
    }

    /// False if there is no buffer.
    fn start_reading(&self, task: Task, work: Work) -> bool {
        self.has_buffer().then(|| self.start(task, work)).is_some()
    }

    /// Whether each unit of the range holds only zeros, as a hole does.
    fn are_zeros(&self, bytes: Range<u64>, unit_bytes: u64) -> Vec<bool> {
        let image = &self.0.borrow().files.image.cached[sectors(bytes)];
        image
            .chunks(unit_bytes as usize / SECTOR)
            .map(|unit| unit.iter().all(|content| content[0] == 0))
            .collect()
    }
}

impl Disk for SimulatedDisk {
    type Payload = Payload;

    fn write(&mut self, number: u64, offset: u64, payload: Payload) {
        let sectors = (offset as usize / SECTOR..).zip(condense(&payload));
        self.start(Task::Data(number), Work::Write(sectors.collect()));
    }

    fn zero(&mut self, number: u64, offset: u64, length: u32, _: bool) {
        self.write(number, offset, vec![0; length as usize].into());
    }

    fn read(&mut self, number: u64, offset: u64, length: u32) -> bool {
        let sectors = sectors(offset..offset + u64::from(length));
        self.start_reading(Task::Data(number), Work::Read { sectors, is_thorough: false })
    }

    fn reread(&mut self, number: u64, offset: u64, length: u32) -> bool {
        let sectors = sectors(offset..offset + u64::from(length));
        self.start_reading(Task::Data(number), Work::Read { sectors, is_thorough: true })
    }

    fn patch(&mut self, number: u64, offset: u64, payload: Payload, write: Blocks, punch: Blocks) {
        let per_block = self.0.borrow().geometry.block_bytes() as usize / SECTOR;
        let sectors = condense(&payload).enumerate().filter_map(|(index, content)| {
            let [is_written, is_punched] =
                [write, punch].map(|blocks| blocks >> (index / per_block) & 1 == 1);
            let content = if is_written { content } else { [0; _] };
            (is_written || is_punched).then_some((offset as usize / SECTOR + index, content))
        });
        self.start(Task::Data(number), Work::Write(sectors.collect()));
    }

    fn find_data(&mut self, number: u64, bytes: Range<u64>, unit_bytes: u64) -> bool {
        let list = self
            .are_zeros(bytes, unit_bytes)
            .into_iter()
            .map(|is_hole| (!is_hole && !self.is_device()).into());
        self.start_reading(Task::Data(number), Work::List(list.collect()))
    }

    fn find_holes(&mut self, number: u64, offset: u64, length: u32) -> bool {
        let block_bytes = self.0.borrow().geometry.block_bytes();
        let list = self
            .are_zeros(offset..offset + u64::from(length), block_bytes)
            .into_iter()
            .map(u8::from);
        self.start_reading(Task::Data(number), Work::List(list.collect()))
    }

    fn edit(mut data: Payload, change: impl FnOnce(&mut [u8]) -> usize) -> Payload {
        let length = change(Rc::get_mut(&mut data).expect("nobody shares it"));
        data[..length].into()
    }

    fn read_sums(&mut self, page: u64) -> bool {
        self.start_reading(Task::SumsRead(page), Work::ReadSums(page))
    }

    fn write_sums(&mut self, batch: &Batch) {
        self.start(Task::SumsWrite, Work::sums(batch));
    }

    fn is_full(&self) -> bool {
        matches!(self.0.borrow().health, Health::Tight | Health::Full)
    }

    fn is_device(&self) -> bool {
        self.0.borrow().is_device
    }

    fn condition(&self) -> Condition {
        self.0.borrow().condition
    }

    fn image_time(&self) -> u64 {
        0
    }

    fn grow(&mut self, size_bytes: u64) -> io::Result<()> {
        let hardware = self.0.borrow();
        let has_room = size_bytes as usize <= hardware.files.image.cached.len() * SECTOR
            && !hardware.context.chance(0.1);
        has_room.then_some(()).ok_or_else(|| ErrorKind::StorageFull.into())
    }

    fn sync_image(&mut self) {
        self.start(Task::Sync, self.sync(false));
    }

    fn sync_and_drop_cache(&mut self) {
        self.start(Task::Sync, self.sync(true));
    }

    fn write_metadata(&mut self, batch: &Batch) {
        self.start(Task::Metadata, Work::metadata(batch));
    }

    fn log_kind(&self) -> LogKind {
        self.0.borrow().log_kind
    }

    fn write_log(&mut self, offset: u64, record: &[u8]) {
        self.start(Task::Log, Work::record(offset, record));
    }

    fn mark(&mut self, key: u64, applied: Seq) -> bool {
        self.0.borrow_mut().mark([applied.0, key]);
        true
    }

    fn replay(&mut self, replay: Replay) {
        self.0.borrow().context.reach("a log was replayed after a disk error");
        self.start(Task::Replay(None), Work::Replay(replay));
    }

    fn start_kept(
        &mut self,
        job: Box<KeptJob>,
        input: &mut Option<Payload>,
        answer_bytes: usize,
    ) -> Result<(), Box<KeptJob>> {
        if answer_bytes > 0 && !self.has_buffer() {
            return Err(job);
        }
        self.start(Task::Kept, Work::Kept { job, input: input.take(), answer_bytes });
        Ok(())
    }

    fn take_kept(&mut self) -> Box<KeptJob> {
        self.0.borrow_mut().finished_job.take().expect("one has finished")
    }

    fn copy_of(&mut self, bytes: &[u8]) -> Option<Payload> {
        self.has_buffer().then(|| bytes.into())
    }

    fn note(&mut self, note: CrashNote) {
        self.0.borrow_mut().note = Some(note);
    }

    fn submit(&mut self) {}

    fn poll(&mut self) -> Option<Finished<Payload>> {
        self.0.borrow_mut().poll()
    }
}

impl Medium for SimulatedDisk {
    fn read_metadata(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_sectors(&self.0.borrow().files.metadata, offset, bytes);
        Ok(())
    }

    fn read_image(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let image = &self.0.borrow().files.image.cached;
        bytes.copy_from_slice(&expand(&image[sectors(offset..offset + bytes.len() as u64)]));
        Ok(())
    }

    fn read_sums(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_sectors(&self.0.borrow().files.sums, offset, bytes);
        Ok(())
    }

    /// A file whose writes were lost is not empty.
    fn has_sums(&mut self) -> io::Result<bool> {
        let hardware = self.0.borrow();
        Ok(hardware.harm.unchecked != 0 || hardware.files.sums.cached.iter().any(Option::is_some))
    }

    fn image_time(&mut self) -> io::Result<u64> {
        Ok(0)
    }

    fn write_metadata(&mut self, batch: &Batch) -> io::Result<()> {
        self.0.borrow_mut().perform(Work::metadata(batch)).map(drop)
    }

    fn replay(&mut self, replay: Replay) -> io::Result<(Replayed, LoggedSums)> {
        self.0.borrow_mut().replay(replay)
    }

    fn sync_and_drop_cache(&mut self) -> io::Result<()> {
        let work = self.sync(true);
        self.0.borrow_mut().perform(work).map(drop)
    }

    fn check_file_system(&mut self) -> io::Result<()> {
        let hardware = &mut *self.0.borrow_mut();
        if !std::mem::take(&mut hardware.has_hidden_error) {
            return Ok(());
        }
        hardware.has_erred = true;
        hardware.context.reach("a sync failed as its process was killed");
        Err(ErrorKind::Other.into())
    }

    /// Any zeros may be a hole, and need not be.
    fn data_after(&mut self, offset: u64) -> io::Result<Range<u64>> {
        let hardware = self.0.borrow();
        let image = &hardware.files.image.cached;
        let first = (offset as usize / SECTOR..image.len()).find(|&sector| {
            image[sector][0] != 0 || hardware.is_device || hardware.context.chance(0.1)
        });
        Ok(first.map_or(0..0, |first| (first * SECTOR) as u64..((first + 1) * SECTOR) as u64))
    }

    fn births(&mut self) -> io::Result<[u64; 2]> {
        Ok([1, 2])
    }

    fn with_kept<T>(&mut self, action: impl FnOnce(&mut dyn KeptMedium) -> T) -> T {
        action(&mut *self.0.borrow_mut())
    }

    fn inherited_note(&mut self) -> Option<CrashNote> {
        self.0.borrow().note
    }

    fn note(&mut self, note: CrashNote) {
        Disk::note(self, note);
    }
}
