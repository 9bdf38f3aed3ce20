//! A replica's disk, and what else outlives its process.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::rc::Rc;

use tercet_protocol::{Geometry, Instant, Record};
use tercet_store::{Batch, Disk, Finished, Medium, Note, Task, first_metadata};

use crate::context::{Context, Payload, SECTOR, Value, decode, encode};
use crate::file::File;

const PAGE_SECTORS: usize = 8;
/// The superblocks, and one page of entries.
const FIXED_PAGES: usize = 5;

type MetadataSector = Option<Rc<[u8]>>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Health {
    #[default]
    Sound,
    /// Each operation takes this many times as long.
    Slow(u32),
    /// Each operation fails with this probability.
    Failing(f64),
    FailingSyncs,
    FailingReads,
    Full,
    Hung,
    HungIn(Kind),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Read,
    Write,
    Sync,
    Metadata,
}

enum Work {
    Read {
        first: usize,
        count: usize,
    },
    Write(Vec<(usize, Value)>),
    /// Covers only the writes that had finished when it began.
    Sync {
        writes: usize,
        drops_cache: bool,
    },
    Metadata(Vec<(usize, MetadataSector)>),
}

impl Work {
    fn kind(&self) -> Kind {
        match self {
            Self::Read { .. } => Kind::Read,
            Self::Write(_) => Kind::Write,
            Self::Sync { .. } => Kind::Sync,
            Self::Metadata(_) => Kind::Metadata,
        }
    }

    fn metadata(batch: &Batch) -> Self {
        let sector = |(offset, bytes): (u64, &[u8])| {
            assert!(bytes.len() <= SECTOR && offset.is_multiple_of(SECTOR as u64));
            (offset as usize / SECTOR, Some(bytes.into()))
        };
        Self::Metadata(batch.pieces().map(sector).collect())
    }
}

pub(crate) struct Hardware {
    context: Rc<Context>,
    pub health: Health,
    /// For the next operation of this kind, whatever the health.
    pub next_error: Option<(Kind, ErrorKind)>,
    pub image: File<Value>,
    metadata: File<MetadataSector>,
    pub note: Option<Note>,
    running: Vec<(Instant, Task, Work)>,
    /// It has reported an I/O error since this was last cleared.
    pub has_erred: bool,
    /// A sync has failed, and only a process that was being killed was told.
    has_hidden_error: bool,
    /// It refused a buffer, so the store must be polled again.
    pub was_short: bool,
}

impl Hardware {
    pub(crate) fn formatted(context: Rc<Context>, record: &Record, room: Geometry) -> Self {
        let pages = FIXED_PAGES + room.regions() as usize;
        let mut hardware = Self {
            context,
            health: Health::Sound,
            next_error: None,
            image: File::new(room.size_bytes as usize / SECTOR),
            metadata: File::new(pages * PAGE_SECTORS),
            note: None,
            running: Vec::new(),
            has_erred: false,
            has_hidden_error: false,
            was_short: false,
        };
        hardware.perform(Work::metadata(&first_metadata(record))).unwrap();
        hardware
    }

    fn start(&mut self, task: Task, work: Work) {
        let time =
            self.context.span(if matches!(task, Task::Data(_)) { 10..640 } else { 40..5120 });
        let factor = if let Health::Slow(factor) = self.health { factor } else { 1 };
        self.running.push((self.context.now() + time * factor, task, work));
    }

    fn next(&self) -> Option<(Instant, usize)> {
        let moves =
            |work: &Work| ![Health::Hung, Health::HungIn(work.kind())].contains(&self.health);
        let running = self.running.iter().enumerate().filter(|(_, (_, _, work))| moves(work));
        running.map(|(index, (due, ..))| (*due, index)).min()
    }

    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.next().map(|(due, _)| due)
    }

    pub(crate) fn is_running(&self, kind: Kind) -> bool {
        self.running.iter().any(|(_, _, work)| work.kind() == kind)
    }

    fn perform(&mut self, work: Work) -> io::Result<Option<Payload>> {
        let context = self.context.clone();
        let scripted = self.next_error.take_if(|(kind, _)| *kind == work.kind());
        let error = match (self.health, work.kind()) {
            _ if scripted.is_some() => scripted.map(|(_, error)| error),
            (Health::Failing(probability), _) if context.chance(probability) => {
                Some(ErrorKind::Other)
            }
            (Health::FailingSyncs, Kind::Sync) | (Health::FailingReads, Kind::Read) => {
                Some(ErrorKind::Other)
            }
            (Health::Full, Kind::Write) => Some(ErrorKind::StorageFull),
            (Health::Full, Kind::Metadata) if context.chance(0.2) => Some(ErrorKind::StorageFull),
            _ => None,
        };
        self.has_erred |= error == Some(ErrorKind::Other);
        let health = self.health;
        let lands = || error.is_none() || (health != Health::FailingSyncs && context.chance(0.5));
        let mut data = None;
        match work {
            Work::Read { first, count } => {
                data = Some(encode(&self.image.cached[first..][..count]))
            }
            Work::Write(sectors) => {
                let sectors = sectors.into_iter().filter(|_| lands());
                sectors.for_each(|(sector, value)| self.image.write(sector, value));
            }
            Work::Sync { writes, drops_cache } => {
                self.image.write_back(writes, lands);
                if drops_cache {
                    // Linux tells only one of two syncs of a file that its pages were lost.
                    assert!(!self.is_running(Kind::Metadata), "two syncs of the metadata at once");
                    self.metadata.write_back_all(lands);
                    self.image.drop_clean_pages();
                    self.metadata.drop_clean_pages();
                }
                error.inspect(|_| context.reach("a sync failed"));
            }
            Work::Metadata(sectors) => {
                sectors.into_iter().for_each(|(sector, bytes)| self.metadata.write(sector, bytes));
                self.metadata.write_back_all(lands);
            }
        }
        error.map_or(Ok(data), |kind| Err(kind.into()))
    }

    /// The process is gone. Each sector that it was writing reaches the cache with this probability.
    pub(crate) fn abandon_running(&mut self, probability: f64) {
        for (_, _, work) in std::mem::take(&mut self.running) {
            let lands = || self.context.chance(probability);
            match work {
                Work::Write(sectors) => (sectors.into_iter().filter(|_| lands()))
                    .for_each(|(sector, value)| self.image.write(sector, value)),
                Work::Metadata(sectors) => (sectors.into_iter().filter(|_| lands()))
                    .for_each(|(sector, bytes)| self.metadata.write(sector, bytes)),
                Work::Sync { .. } if lands() => {
                    self.has_hidden_error |= self.perform(work).is_err()
                }
                Work::Read { .. } | Work::Sync { .. } => {}
            }
        }
    }

    /// Each unsynced sector survives with this probability.
    pub(crate) fn lose_power(&mut self, probability: f64) {
        self.image.write_back_all(|| self.context.chance(probability));
        self.metadata.write_back_all(|| self.context.chance(probability));
        self.image.drop_clean_pages();
        self.metadata.drop_clean_pages();
        (self.note, self.has_hidden_error) = (None, false);
    }

    /// Flips a bit in any page but the superblocks' second copies.
    pub(crate) fn rot_metadata(&mut self) {
        let page = self.context.below(self.metadata.durable.len() / PAGE_SECTORS - 2);
        let sector = (if page < 2 { page } else { page + 2 }) * PAGE_SECTORS;
        if let Some(mut bytes) = self.metadata.durable[sector].as_deref().map(<[u8]>::to_vec) {
            let index = self.context.below(bytes.len());
            bytes[index] ^= 1 << self.context.below(8);
            self.metadata.durable[sector] = Some(bytes.into());
            self.context.reach("a metadata page was damaged");
        }
    }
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
        Work::Sync { writes: self.0.borrow().image.unsynced_writes(), drops_cache }
    }

    fn start(&self, task: Task, work: Work) {
        let hardware = &mut *self.0.borrow_mut();
        assert!(hardware.running.iter().all(|(_, other, _)| *other != task), "a second {task:?}");
        hardware.start(task, work);
    }
}

impl Disk for SimulatedDisk {
    type Payload = Payload;

    fn write(&mut self, number: u64, offset: u64, payload: Payload) {
        let sectors = (offset as usize / SECTOR..).zip(decode(&payload));
        self.start(Task::Data(number), Work::Write(sectors.collect()));
    }

    fn zero(&mut self, number: u64, offset: u64, length: u32, _: bool) {
        self.write(number, offset, vec![0; length as usize].into());
    }

    fn read(&mut self, number: u64, offset: u64, length: u32) -> bool {
        let work = Work::Read { first: offset as usize / SECTOR, count: length as usize / SECTOR };
        self.has_buffer().then(|| self.start(Task::Data(number), work)).is_some()
    }

    fn grow(&mut self, size_bytes: u64) -> io::Result<()> {
        let hardware = self.0.borrow();
        let has_room = size_bytes as usize <= hardware.image.cached.len() * SECTOR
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

    fn copy_of(&mut self, bytes: &[u8]) -> Option<Payload> {
        self.has_buffer().then(|| bytes.into())
    }

    fn note(&mut self, note: Note) {
        self.0.borrow_mut().note = Some(note);
    }

    fn submit(&mut self) {}

    fn poll(&mut self) -> Option<Finished<Payload>> {
        let hardware = &mut *self.0.borrow_mut();
        let (_, index) = hardware.next().filter(|(due, _)| *due <= hardware.context.now())?;
        let (_, task, work) = hardware.running.remove(index);
        Some(Finished { task, result: hardware.perform(work) })
    }
}

impl Medium for SimulatedDisk {
    fn read_metadata(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let hardware = self.0.borrow();
        bytes.fill(0);
        let sectors = &hardware.metadata.cached[offset as usize / SECTOR..];
        for (bytes, sector) in bytes.chunks_mut(SECTOR).zip(sectors) {
            sector.iter().for_each(|sector| bytes[..sector.len()].copy_from_slice(sector));
        }
        Ok(())
    }

    fn write_metadata(&mut self, batch: &Batch) -> io::Result<()> {
        self.0.borrow_mut().perform(Work::metadata(batch)).map(drop)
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
        let mut sectors = offset as usize / SECTOR..hardware.image.cached.len();
        let first = sectors
            .find(|&sector| hardware.image.cached[sector] != 0 || hardware.context.chance(0.1));
        Ok(first.map_or(0..0, |first| (first * SECTOR) as u64..((first + 1) * SECTOR) as u64))
    }

    fn births(&mut self) -> io::Result<[u64; 2]> {
        Ok([1, 2])
    }

    fn inherited_note(&mut self) -> Option<Note> {
        self.0.borrow().note
    }

    fn note(&mut self, note: Note) {
        Disk::note(self, note);
    }
}
