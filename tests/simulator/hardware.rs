//! A replica's disk, and what else outlives its process.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::rc::Rc;

use tercet_protocol::{Blocks, Geometry, Instant, Record};
use tercet_store::{
    Batch, Condition, CrashNote, Finished, KeptJob, LOG_MAGIC, LogKind, LoggedSums, Replay,
    Replayed, Task, UNWRITABLE, first_metadata,
};

use crate::context::{Content, Context, Payload, SECTOR, Value, condense, content_of, expand};
use crate::damage::{Harm, Sectors, blocks_around};
use crate::file::File;
use crate::kept_files::KeptFiles;
use crate::world::Setup;

const PAGE_SECTORS: usize = 8;
/// The superblocks, and one page of entries.
const FIXED_PAGES: usize = 5;

pub(crate) type MetadataSector = Option<Rc<[u8]>>;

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
    /// It has only its reserve left, which is enough.
    Tight,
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
    Log,
}

/// What the next write to a file does, though it reports success.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mishap {
    Lost,
    /// It lands this many blocks, or pages, further on.
    Misdirected(usize),
}

pub(crate) enum Work {
    Read {
        sectors: Range<usize>,
        /// It says which blocks failed, rather than fail.
        is_thorough: bool,
    },
    /// An answer about the file's allocation.
    List(Vec<u8>),
    ReadSums(u64),
    Write(Vec<(usize, Content)>),
    Sums(Vec<(usize, MetadataSector)>),
    /// Covers only the writes that had finished when it began.
    Sync {
        writes: usize,
        drops_cache: bool,
    },
    Metadata(Vec<(usize, MetadataSector)>),
    Log(Vec<(usize, MetadataSector)>),
    Replay(Replay),
    Kept {
        job: Box<KeptJob>,
        input: Option<Payload>,
        answer_bytes: usize,
    },
}

impl Work {
    fn kind(&self) -> Kind {
        match self {
            Self::Read { .. } | Self::List(_) | Self::ReadSums(_) => Kind::Read,
            Self::Write(_) | Self::Replay(_) | Self::Kept { .. } => Kind::Write,
            Self::Log(_) => Kind::Log,
            Self::Sync { .. } => Kind::Sync,
            Self::Metadata(_) | Self::Sums(_) => Kind::Metadata,
        }
    }

    pub(crate) fn metadata(batch: &Batch) -> Self {
        Self::Metadata(sectors_of(batch))
    }

    pub(crate) fn sums(batch: &Batch) -> Self {
        Self::Sums(sectors_of(batch))
    }

    pub(crate) fn record(offset: u64, bytes: &[u8]) -> Self {
        Self::Log(split(offset, bytes).collect())
    }
}

fn sectors_of(batch: &Batch) -> Vec<(usize, MetadataSector)> {
    batch.pieces().flat_map(|(offset, bytes)| split(offset, bytes)).collect()
}

pub(crate) fn split(offset: u64, bytes: &[u8]) -> impl Iterator<Item = (usize, MetadataSector)> {
    assert!(offset.is_multiple_of(SECTOR as u64));
    (offset as usize / SECTOR..).zip(bytes.chunks(SECTOR).map(|bytes| Some(bytes.into())))
}

pub(crate) fn read_sectors(file: &File<MetadataSector>, offset: u64, bytes: &mut [u8]) {
    bytes.fill(0);
    for (bytes, sector) in bytes.chunks_mut(SECTOR).zip(&file.cached[offset as usize / SECTOR..]) {
        sector.iter().for_each(|sector| bytes[..sector.len()].copy_from_slice(sector));
    }
}

/// What a snapshot of its machine would keep.
#[derive(Clone)]
pub(crate) struct Files {
    pub image: File<Content>,
    pub metadata: File<MetadataSector>,
    pub sums: File<MetadataSector>,
    pub log: File<MetadataSector>,
    pub kept: KeptFiles,
}

pub(crate) struct Hardware {
    pub context: Rc<Context>,
    pub geometry: Geometry,
    pub log_kind: LogKind,
    pub health: Health,
    /// For the next operation of this kind, whatever the health.
    pub next_error: Option<(Kind, ErrorKind)>,
    /// For the image, and for the checksums.
    pub mishaps: [Option<Mishap>; 2],
    pub files: Files,
    /// Until they are written again.
    pub unreadable: Sectors,
    /// Writes to these fail, and change the others that they cover.
    pub unwritable: Sectors,
    pub harm: Harm,
    pub condition: Condition,
    pub is_device: bool,
    pub image_reads: u64,
    pub note: Option<CrashNote>,
    running: Vec<(Instant, Task, Work)>,
    /// It has reported an I/O error since this was last cleared.
    pub has_erred: bool,
    /// The blocks in which a write has failed since this was last cleared.
    pub refused: Sectors,
    /// A sync has failed, and only a process that was being killed was told.
    pub has_hidden_error: bool,
    pub has_refused_a_replay: bool,
    /// A replay is cut short after this many more writes.
    pub replays_left: Option<usize>,
    /// It refused a buffer, so the store must be polled again.
    pub was_short: bool,
    /// The process dies after this many more calls on the files of its snapshots.
    pub calls_left: Option<usize>,
    pub finished_job: Option<Box<KeptJob>>,
    pub has_ever_erred: bool,
}

impl Hardware {
    pub(crate) fn formatted(context: Rc<Context>, record: &Record, setup: &Setup) -> Self {
        let room = setup.geometry;
        let half_bytes =
            if let LogKind::Records(limits) = setup.log { limits.half_bytes } else { 0 };
        let regions = room.regions() as usize;
        let mut hardware = Self {
            is_device: context.chance(0.2),
            image_reads: 0,
            context,
            geometry: room,
            log_kind: setup.log,
            health: Health::Sound,
            next_error: None,
            mishaps: [None; 2],
            files: Files {
                image: File::new(room.size_bytes as usize / SECTOR),
                metadata: File::new((FIXED_PAGES + regions) * PAGE_SECTORS),
                // With so small a fanout, a page has the checksums of one region.
                sums: File::new(regions * PAGE_SECTORS),
                log: File::new(PAGE_SECTORS + 2 * half_bytes as usize / SECTOR),
                kept: KeptFiles::new(),
            },
            unreadable: 0,
            unwritable: 0,
            harm: Harm::default(),
            condition: Condition::default(),
            note: None,
            running: Vec::new(),
            has_erred: false,
            refused: 0,
            has_hidden_error: false,
            has_refused_a_replay: false,
            replays_left: None,
            was_short: false,
            calls_left: None,
            finished_job: None,
            has_ever_erred: false,
        };
        hardware.perform(Work::metadata(&first_metadata(record))).unwrap();
        hardware.mark([0; 2]);
        hardware
    }

    pub(crate) fn start(&mut self, task: Task, work: Work) {
        let may_wait = |work: &Work| matches!(work, Work::Kept { job, .. } if job.may_wait());
        let before = self
            .running
            .iter()
            .rfind(|(_, other, work)| *other == task && !may_wait(work))
            .map(|(due, ..)| *due);
        assert!(before.is_none() || task == Task::Kept, "a second {task:?}");
        let is_quick = matches!(task, Task::Data(_) | Task::SumsRead(_));
        let time = self.context.span(if is_quick { 10..640 } else { 40..5120 });
        let factor = if let Health::Slow(factor) = self.health { factor } else { 1 };
        let start = before.unwrap_or_default().max(self.context.now());
        self.running.push((start + time * factor, task, work));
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

    pub(crate) fn poll(&mut self) -> Option<Finished<Payload>> {
        let (_, index) = self.next().filter(|(due, _)| *due <= self.context.now())?;
        let (_, task, work) = self.running.remove(index);
        if let Work::Replay(replay) = work {
            let result = self.replay(replay);
            let task = Task::Replay(result.as_ref().ok().map(|&(replayed, _)| replayed));
            return Some(Finished { task, result: result.map(|_| None), unreadable: 0 });
        }
        if let Work::Kept { mut job, input, answer_bytes } = work {
            let result = self.run_kept(&mut job, input, answer_bytes, None);
            self.finished_job = Some(job);
            return Some(Finished { task, result, unreadable: 0 });
        }
        Some(match self.perform(work) {
            Ok((data, unreadable)) => Finished { task, result: Ok(data), unreadable },
            Err(cause) => Finished { task, result: Err(cause), unreadable: 0 },
        })
    }

    pub(crate) fn is_running(&self, kind: Kind) -> bool {
        self.running.iter().any(|(_, _, work)| work.kind() == kind)
    }

    pub(crate) fn error_for(&mut self, work: Kind) -> Option<ErrorKind> {
        self.has_ever_erred |= self.health != Health::Sound || self.next_error.is_some();
        let scripted = self.next_error.take_if(|(kind, _)| *kind == work);
        match (self.health, work) {
            _ if scripted.is_some() => scripted.map(|(_, error)| error),
            (Health::Failing(probability), _) if self.context.chance(probability) => {
                Some(ErrorKind::Other)
            }
            (Health::FailingSyncs, Kind::Sync) | (Health::FailingReads, Kind::Read) => {
                Some(ErrorKind::Other)
            }
            (Health::Full, Kind::Write) => Some(ErrorKind::StorageFull),
            (Health::Full, Kind::Metadata) if self.context.chance(0.2) => {
                Some(ErrorKind::StorageFull)
            }
            _ => None,
        }
    }

    /// Returns the data of a read, and its unreadable blocks.
    pub(crate) fn perform(&mut self, work: Work) -> io::Result<(Option<Payload>, Blocks)> {
        let (context, error, health) =
            (self.context.clone(), self.error_for(work.kind()), self.health);
        self.has_erred |=
            error == Some(ErrorKind::Other) && ![Kind::Read, Kind::Log].contains(&work.kind());
        let lands = || error.is_none() || (health != Health::FailingSyncs && context.chance(0.5));
        let mut data = None;
        match work {
            Work::Read { sectors, is_thorough } => {
                self.image_reads += 1;
                return self.read(sectors, is_thorough, error.is_some());
            }
            Work::List(bytes) => data = Some(bytes.into()),
            Work::ReadSums(page) => {
                let mut bytes = [0; 2 * SECTOR];
                read_sectors(&self.files.sums, page * (PAGE_SECTORS * SECTOR) as u64, &mut bytes);
                data = Some(bytes.into());
                error.inspect(|_| self.spoil_sums(page as usize * PAGE_SECTORS));
            }
            Work::Write(sectors) => {
                self.harm.has_failed_a_write |= error.is_some();
                for &(sector, _) in sectors.iter().filter(|_| error.is_some()) {
                    self.refused |= blocks_around(self.geometry, sector..sector + 1);
                }
                let is_whole = self.write_image(sectors.into_iter().filter(|_| lands()).collect());
                if !is_whole && error.is_none() {
                    return Err(UNWRITABLE.into());
                }
            }
            Work::Sums(sectors) => {
                self.write_sums(sectors);
                self.files.sums.write_back_all(lands);
            }
            Work::Sync { writes, drops_cache } => {
                self.files.image.write_back(writes, lands);
                if drops_cache {
                    // Linux tells only one of two syncs of a file that its pages were lost.
                    assert!(!self.is_running(Kind::Metadata), "two syncs of the metadata at once");
                    self.write_back_the_rest(lands);
                }
                error.inspect(|_| context.reach("a sync failed"));
            }
            Work::Metadata(sectors) => {
                sectors
                    .into_iter()
                    .for_each(|(sector, bytes)| self.files.metadata.write(sector, bytes));
                self.files.metadata.write_back_all(lands);
            }
            Work::Log(sectors) => {
                sectors.into_iter().for_each(|(sector, bytes)| self.files.log.write(sector, bytes));
                self.files.log.write_back_all(lands);
                context.reach(if error.is_some() {
                    "a record failed"
                } else {
                    "a record was written"
                });
            }
            Work::Replay(_) | Work::Kept { .. } => unreachable!("it is made of other work"),
        }
        error.map_or(Ok((data, 0)), |kind| Err(kind.into()))
    }

    pub(crate) fn replay(&mut self, replay: Replay) -> io::Result<(Replayed, LoggedSums)> {
        let log = self.files.log.clone();
        let read = |offset, bytes: &mut [u8]| {
            read_sectors(&log, offset, bytes);
            Ok(())
        };
        replay.run((log.cached.len() * SECTOR) as u64, read, |offset, bytes| {
            if self
                .replays_left
                .as_mut()
                .is_some_and(|left| std::mem::replace(left, left.saturating_sub(1)) == 0)
            {
                return Err(ErrorKind::Interrupted.into());
            }
            self.context.reach("a write was replayed");
            let sectors = (offset as usize / SECTOR..).zip(condense(bytes));
            let result = self.perform(Work::Write(sectors.collect())).map(drop);
            self.has_refused_a_replay |=
                result.as_ref().is_err_and(|cause| cause.kind() == UNWRITABLE);
            result
        })
    }

    pub(crate) fn mark(&mut self, words: [u64; 2]) {
        let start = [words.map(u64::to_le_bytes).as_flattened(), &LOG_MAGIC].concat();
        self.files.log.overwrite(0, Some(start.into()));
    }

    /// Flips a bit in the data of the record that holds this value.
    pub(crate) fn rot_record(&mut self, value: Value) {
        let has_it =
            |sector: &MetadataSector| sector.as_deref() == Some(&expand(&[content_of(value)]));
        let sector = self.files.log.durable.iter().position(has_it).expect("it is logged");
        let bytes = self.with_a_flipped_bit(&self.files.log.durable[sector]);
        self.files.log.overwrite(sector, bytes);
    }

    /// All but the image's. Then it drops the cache.
    fn write_back_the_rest(&mut self, lands: impl Fn() -> bool + Copy) {
        for file in [&mut self.files.metadata, &mut self.files.sums, &mut self.files.log] {
            file.write_back_all(lands);
            file.drop_clean_pages();
        }
        self.files.image.drop_clean_pages();
    }

    pub(crate) fn read(
        &mut self,
        sectors: Range<usize>,
        is_thorough: bool,
        fails: bool,
    ) -> io::Result<(Option<Payload>, Blocks)> {
        let (mut contents, mut unreadable) = (self.files.image.cached[sectors.clone()].to_vec(), 0);
        let per_block = self.geometry.block_bytes() as usize / SECTOR;
        for (index, block) in
            contents.chunks_mut(per_block).enumerate().filter(|_| fails || self.unreadable != 0)
        {
            let first = sectors.start + index * per_block;
            let around = blocks_around(self.geometry, first..first + 1);
            if fails || self.unreadable & around != 0 {
                self.harm.unchecked |= around;
                if !is_thorough {
                    self.context.reach("a read gave an I/O error");
                    self.harm.unchecked |=
                        if fails { blocks_around(self.geometry, sectors) } else { 0 };
                    return Err(ErrorKind::Other.into());
                }
                block.fill(Content::default());
                unreadable |= 1 << index;
            }
        }
        Ok((Some(expand(&contents)), unreadable))
    }

    /// False if a sector was unwritable.
    fn write_image(&mut self, sectors: Vec<(usize, Content)>) -> bool {
        let (mishap, total) = (self.mishaps[0].take(), self.files.image.cached.len());
        let mut is_whole = true;
        for (mut sector, content) in sectors {
            if self.unwritable.checked_shr(sector as u32).unwrap_or(0) & 1 == 1 {
                self.harm.wrong |= blocks_around(self.geometry, sector..sector + 1);
                (self.harm.has_failed_a_write, is_whole) = (true, false);
                continue;
            }
            if let Some(mishap) = mishap {
                self.context.reach(if mishap == Mishap::Lost {
                    "a write was lost"
                } else {
                    "a write went astray"
                });
                self.harm.has_failed_a_write = true;
                self.harm.wrong |= blocks_around(self.geometry, sector..sector + 1);
                let Mishap::Misdirected(blocks) = mishap else { continue };
                sector = (sector + blocks * self.geometry.block_bytes() as usize / SECTOR) % total;
                self.harm.wrong |= blocks_around(self.geometry, sector..sector + 1);
            }
            if content[1] != 0 {
                self.harm.marked |= blocks_around(self.geometry, sector..sector + 1);
            }
            self.unreadable &= !Sectors::checked_shl(1, sector as u32).unwrap_or(0);
            if self.log_kind == LogKind::Mark {
                self.files.image.overwrite(sector, content);
            } else {
                self.files.image.write(sector, content);
            }
        }
        is_whole
    }

    fn write_sums(&mut self, sectors: Vec<(usize, MetadataSector)>) {
        let mishap = self.mishaps[1].take();
        for (mut sector, bytes) in sectors {
            if let Some(mishap) = mishap {
                self.context.reach("a write of checksums was lost");
                self.spoil_sums(sector);
                let Mishap::Misdirected(pages) = mishap else { continue };
                sector = (sector + pages * PAGE_SECTORS) % self.files.sums.cached.len();
                self.spoil_sums(sector);
            }
            self.files.sums.write(sector, bytes);
        }
    }

    /// Notes that the page with this sector of the checksums may be useless.
    pub(crate) fn spoil_sums(&mut self, sector: usize) {
        let (page, length) =
            (sector / PAGE_SECTORS, self.geometry.region_bytes() as usize / SECTOR);
        self.harm.unchecked |= blocks_around(self.geometry, page * length..(page + 1) * length);
    }

    pub(crate) fn rot(&mut self, sector: usize, value: Value) {
        self.harm.wrong |= blocks_around(self.geometry, sector..sector + 1);
        self.files.image.overwrite(sector, content_of(value));
    }

    pub(crate) fn make_unreadable(&mut self, sector: usize) {
        self.harm.unchecked |= blocks_around(self.geometry, sector..sector + 1);
        self.unreadable |= 1 << sector;
    }

    /// As in format 1.
    pub(crate) fn remove_sums(&mut self) {
        self.files.sums = File::new(self.files.sums.cached.len());
    }

    /// Flips a bit in a page of checksums, if it has been written.
    pub(crate) fn rot_sums(&mut self, page: usize) {
        if let Some(bytes) = self.with_a_flipped_bit(&self.files.sums.durable[page * PAGE_SECTORS])
        {
            self.files.sums.overwrite(page * PAGE_SECTORS, Some(bytes));
            self.spoil_sums(page * PAGE_SECTORS);
            self.context.reach("a page of checksums was damaged");
        }
    }

    fn with_a_flipped_bit(&self, sector: &MetadataSector) -> MetadataSector {
        let mut bytes = sector.as_deref()?.to_vec();
        let index = self.context.below(bytes.len());
        bytes[index] ^= 1 << self.context.below(8);
        Some(bytes.into())
    }

    /// The process is gone. Each sector that it was writing reaches the cache with this probability.
    pub(crate) fn abandon_running(&mut self, probability: f64) {
        let context = self.context.clone();
        let lands = || context.chance(probability);
        let mut is_first_job = true;
        for (_, _, work) in std::mem::take(&mut self.running) {
            match work {
                Work::Write(sectors) => {
                    self.write_image(sectors.into_iter().filter(|_| lands()).collect());
                }
                Work::Sums(sectors) => {
                    self.write_sums(sectors.into_iter().filter(|_| lands()).collect())
                }
                Work::Metadata(sectors) => (sectors.into_iter().filter(|_| lands()))
                    .for_each(|(sector, bytes)| self.files.metadata.write(sector, bytes)),
                Work::Log(sectors) => (sectors.into_iter().filter(|_| lands()))
                    .for_each(|(sector, bytes)| self.files.log.write(sector, bytes)),
                Work::Kept { mut job, input, answer_bytes }
                    if !job.may_wait() && std::mem::take(&mut is_first_job) =>
                {
                    _ = self.run_kept(&mut job, input, answer_bytes, Some(context.below(8)));
                }
                Work::Replay(replay) if lands() => _ = self.replay(replay),
                Work::Sync { .. } if lands() => {
                    self.has_hidden_error |= self.perform(work).is_err()
                }
                _ => {}
            }
        }
    }

    /// Each unsynced sector survives with this probability.
    pub(crate) fn lose_power(&mut self, probability: f64) {
        let context = self.context.clone();
        self.files.image.write_back_all(|| context.chance(probability));
        self.write_back_the_rest(|| context.chance(probability));
        self.files.kept.lose_power(|| context.chance(probability));
        (self.note, self.has_hidden_error) = (None, false);
    }

    /// Flips a bit in any page but the superblocks' second copies.
    pub(crate) fn rot_metadata(&mut self) {
        let page = self.context.below(self.files.metadata.durable.len() / PAGE_SECTORS - 2);
        let sector = (if page < 2 { page } else { page + 2 }) * PAGE_SECTORS;
        if let Some(bytes) = self.with_a_flipped_bit(&self.files.metadata.durable[sector]) {
            self.files.metadata.durable[sector] = Some(bytes);
            self.context.reach("a metadata page was damaged");
        }
    }
}
