//! The files of a replica's snapshots, on its simulated disk.

use std::io::{self, ErrorKind};
use std::ops::Range;

use tercet_store::{KeptFile, KeptJob, KeptMedium};

use crate::context::{Payload, SECTOR};
use crate::file::File;
use crate::hardware::{Hardware, Health, Kind, MetadataSector, read_sectors, split};

#[derive(Clone)]
pub(crate) struct KeptFiles {
    /// By [`KeptFile`].
    files: [File<MetadataSector>; 3],
    /// The map that a power loss may bring back, since its replacement is not durable.
    replaced: Option<File<MetadataSector>>,
}

impl KeptFiles {
    pub(crate) fn new() -> Self {
        Self { files: [(); 3].map(|()| File::new(0)), replaced: None }
    }

    pub(crate) fn get(&mut self, file: KeptFile) -> &mut File<MetadataSector> {
        &mut self.files[file as usize]
    }

    pub(crate) fn lose_power(&mut self, lands: impl Fn() -> bool + Copy) {
        if let Some(map) = self.replaced.take().filter(|_| !lands()) {
            *self.get(KeptFile::Map) = map;
        }
        for file in &mut self.files {
            file.write_back_all(lands);
            file.drop_clean_pages();
        }
    }

    /// How many sectors of blocks take space.
    pub(crate) fn used_sectors(&self) -> usize {
        self.files[KeptFile::Blocks as usize].cached.iter().flatten().count()
    }
}

impl Hardware {
    /// With `calls`, the process dies after so many.
    pub(crate) fn run_kept(
        &mut self,
        job: &mut KeptJob,
        input: Option<Payload>,
        answer_bytes: usize,
        calls: Option<usize>,
    ) -> io::Result<Option<Payload>> {
        let mut answer = vec![0; answer_bytes];
        self.calls_left = calls;
        let result = job.run(self, input.as_deref().unwrap_or_default(), &mut answer);
        self.calls_left = None;
        let is_fatal =
            |cause: &io::Error| cause.kind() != ErrorKind::StorageFull && calls.is_none();
        self.has_erred |= result.as_ref().is_err_and(is_fatal);
        result.map(|()| (job.answer_bytes() > 0).then(|| answer[..job.answer_bytes()].into()))
    }

    fn check_alive(&mut self) -> io::Result<()> {
        let Some(left) = &mut self.calls_left else { return Ok(()) };
        *left = left.checked_sub(1).ok_or(ErrorKind::Interrupted)?;
        Ok(())
    }

    /// Flips a bit in a kept block, if there is one.
    pub(crate) fn rot_kept_block(&mut self) {
        let File { durable, cached, .. } = self.files.kept.get(KeptFile::Blocks);
        let used: Vec<_> = (0..durable.len())
            .filter(|&sector| durable[sector].is_some() && durable[sector] == cached[sector])
            .collect();
        if !used.is_empty() {
            self.rot_kept(KeptFile::Blocks, self.context.pick(&used));
            self.harm.has_lost_kept_blocks = true;
            self.context.reach("a kept block was damaged");
        }
    }

    pub(crate) fn rot_kept(&mut self, file: KeptFile, sector: usize) {
        let mut bytes = self.files.kept.get(file).durable[sector].as_deref().unwrap().to_vec();
        bytes[0] ^= 1;
        self.files.kept.get(file).overwrite(sector, Some(bytes.into()));
    }

    /// How many records the map has on the disk.
    pub(crate) fn map_records(&mut self) -> usize {
        let sectors = self.files.kept.get(KeptFile::Map).durable.iter().flatten();
        sectors.filter(|sector| sector.starts_with(b"tercsnap")).count()
    }
}

impl KeptMedium for Hardware {
    fn read_live(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.check_alive()?;
        let (first, fails) = (offset as usize / SECTOR, self.error_for(Kind::Read).is_some());
        let (data, _) = self.read(first..first + bytes.len() / SECTOR, false, fails)?;
        bytes.copy_from_slice(&data.expect("a read has data"));
        Ok(())
    }

    fn length(&mut self, file: KeptFile) -> io::Result<u64> {
        Ok((self.files.kept.get(file).cached.len() * SECTOR) as u64)
    }

    fn read(&mut self, file: KeptFile, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        if let Some(error) = self.error_for(Kind::Read) {
            self.harm.has_lost_kept_blocks |= file == KeptFile::Blocks;
            return Err(error.into());
        }
        let file = self.files.kept.get(file);
        file.extend_to(offset as usize / SECTOR);
        read_sectors(file, offset, bytes);
        Ok(())
    }

    fn write(&mut self, file: KeptFile, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let kind = if file == KeptFile::Blocks { Kind::Write } else { Kind::Metadata };
        let (context, error) = (self.context.clone(), self.error_for(kind));
        for (sector, bytes) in split(offset, bytes) {
            self.check_alive()?;
            if error.is_none() || context.chance(0.5) {
                self.files.kept.get(file).extend_to(sector + 1);
                self.files.kept.get(file).write(sector, bytes);
            }
        }
        error.map_or(Ok(()), |kind| Err(kind.into()))
    }

    fn sync(&mut self, file: KeptFile) -> io::Result<()> {
        self.check_alive()?;
        let (context, error) = (self.context.clone(), self.error_for(Kind::Sync));
        let may_land = self.health != Health::FailingSyncs;
        let lands = || error.is_none() || (may_land && context.chance(0.5));
        self.files.kept.get(file).write_back_all(lands);
        self.files.kept.replaced.take_if(|_| error.is_none());
        error.map_or(Ok(()), |kind| Err(kind.into()))
    }

    fn drop_cache(&mut self, file: KeptFile) {
        self.files.kept.get(file).drop_clean_pages();
    }

    fn punch(&mut self, bytes: Range<u64>) -> io::Result<()> {
        self.check_alive()?;
        let blocks = self.files.kept.get(KeptFile::Blocks);
        let end = blocks.cached.len().min(bytes.end as usize / SECTOR);
        (bytes.start as usize / SECTOR..end).for_each(|sector| blocks.write(sector, None));
        self.context.reach("a kept block's space was freed");
        Ok(())
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.punch(length..u64::MAX)
    }

    fn remove_next_map(&mut self) -> io::Result<()> {
        self.check_alive()?;
        *self.files.kept.get(KeptFile::NextMap) = File::new(0);
        Ok(())
    }

    fn install_next_map(&mut self) -> io::Result<()> {
        self.check_alive()?;
        let kept = &mut self.files.kept;
        let next = std::mem::replace(kept.get(KeptFile::NextMap), File::new(0));
        let old = std::mem::replace(kept.get(KeptFile::Map), next);
        kept.replaced.get_or_insert(old);
        self.context.reach("a map of kept blocks was written anew");
        Ok(())
    }
}
