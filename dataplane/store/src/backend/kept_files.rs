//! The files of a replica's snapshots. They are open only during a job, so that an image never holds
//! more descriptors for having snapshots.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Advice, FallocateFlags, OFlags, fadvise, fallocate, fcntl_getfl};

use super::files::{Files, read_padded};
use super::gather::Gathered;
use super::surface;
use crate::layout::PAGE_BYTES;
use crate::paths::sync_parent;
use crate::reserve::Need;
use crate::{KeptFile, KeptMedium};

/// A new map may take this much of the reserve. That is enough to start again after damage.
const SMALL_MAP_BYTES: u64 = 512 << 10;

pub(crate) struct KeptFiles<'a> {
    files: &'a Files,
    /// By [`KeptFile`].
    open: [Option<File>; 3],
    gathered: Gathered,
}

impl<'a> KeptFiles<'a> {
    pub(crate) fn new(files: &'a Files) -> Self {
        Self { files, open: Default::default(), gathered: Gathered::default() }
    }

    fn path(&self, file: KeptFile) -> &'a Path {
        &self.files.kept_paths[file as usize]
    }

    /// `None` if it is missing.
    fn find(&mut self, file: KeptFile) -> io::Result<Option<&File>> {
        let path = self.path(file);
        let place = &mut self.open[file as usize];
        if place.is_none() {
            match OpenOptions::new().read(true).write(true).open(path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                result => *place = Some(result?),
            }
        }
        Ok(place.as_ref())
    }

    fn find_or_create(&mut self, file: KeptFile) -> io::Result<&File> {
        if self.find(file)?.is_none() {
            let mut options = OpenOptions::new();
            options.read(true).write(true).create_new(true).mode(0o600);
            self.files.has_new_names.store(true, Relaxed);
            let create = || options.open(self.path(file));
            self.open[file as usize] = Some(self.files.reserve.with_room(Need::Upkeep, create)?);
        }
        Ok(self.open[file as usize].as_ref().expect("it has been opened"))
    }
}

/// A page with a bad sector is left as zeros, which count as damage.
fn read_despite_faults(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    let is_bad_sector =
        |cause: &io::Error| matches!(cause.raw_os_error(), Some(libc::EIO | libc::ENODATA));
    match read_padded(file, offset, bytes) {
        Err(cause) if is_bad_sector(&cause) && bytes.len() as u64 <= PAGE_BYTES => bytes.fill(0),
        Err(cause) if is_bad_sector(&cause) => {
            let offsets = (offset..).step_by(PAGE_BYTES as usize);
            for (page, offset) in bytes.chunks_mut(PAGE_BYTES as usize).zip(offsets) {
                read_despite_faults(file, offset, page)?;
            }
        }
        result => result?,
    }
    Ok(())
}

impl KeptMedium for KeptFiles<'_> {
    fn read_live(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        if self.files.slow_faults.touch(offset, bytes.len()) {
            return Err(ErrorKind::Other.into());
        }
        match self.gathered.get(offset, bytes.len()) {
            Some(found) => bytes.copy_from_slice(found),
            None => surface::read(self.files, offset, bytes)?,
        }
        Ok(())
    }

    fn expect_live(&mut self, mut ranges: Vec<Range<u64>>) {
        let Files { image, .. } = self.files;
        // Only the store that uses io_uring reads past the cache.
        if ranges.len() > 1 && fcntl_getfl(image).is_ok_and(|flags| flags.contains(OFlags::DIRECT))
        {
            ranges
                .retain(|range| !self.files.slow_faults.touch(range.start, range.clone().count()));
            self.gathered = Gathered::read(image, &ranges);
        }
    }

    fn length(&mut self, file: KeptFile) -> io::Result<u64> {
        self.find(file)?.map_or(Ok(0), |opened| Ok(opened.metadata()?.len()))
    }

    fn read(&mut self, file: KeptFile, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let read = if file == KeptFile::Map { read_despite_faults } else { read_padded };
        read(self.find(file)?.ok_or(ErrorKind::NotFound)?, offset, bytes)
    }

    fn write(&mut self, file: KeptFile, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let reserve = &self.files.reserve;
        let opened = self.find_or_create(file)?;
        let write = || opened.write_all_at(bytes, offset);
        match file {
            KeptFile::Blocks => reserve.with_room(Need::Data, write),
            KeptFile::NextMap if offset > SMALL_MAP_BYTES && reserve.is_full() => {
                Err(ErrorKind::StorageFull.into())
            }
            KeptFile::NextMap if offset > SMALL_MAP_BYTES => write(),
            // A deletion must get through on a full disk.
            KeptFile::Map | KeptFile::NextMap => reserve.with_room(Need::Upkeep, write),
        }
    }

    fn sync(&mut self, file: KeptFile) -> io::Result<()> {
        self.find(file)?.ok_or(ErrorKind::NotFound)?.sync_data()?;
        if self.files.has_new_names.load(Relaxed) {
            sync_parent(self.path(file))?;
            self.files.has_new_names.store(false, Relaxed);
        }
        Ok(())
    }

    fn drop_cache(&mut self, file: KeptFile) {
        if let Ok(Some(opened)) = self.find(file) {
            _ = fadvise(opened, 0, None, Advice::DontNeed);
        }
    }

    fn punch(&mut self, bytes: Range<u64>) -> io::Result<()> {
        let reserve = &self.files.reserve;
        let Some(blocks) = self.find(KeptFile::Blocks)? else { return Ok(()) };
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let punch = || Ok(fallocate(blocks, flags, bytes.start, bytes.end - bytes.start)?);
        // A hole in the middle of an extent takes a block to record.
        reserve.with_room::<_, io::Error>(Need::Upkeep, punch)
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.find(KeptFile::Blocks)?.map_or(Ok(()), |blocks| blocks.set_len(length))
    }

    fn remove_next_map(&mut self) -> io::Result<()> {
        self.open[KeptFile::NextMap as usize] = None;
        match fs::remove_file(self.path(KeptFile::NextMap)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    fn install_next_map(&mut self) -> io::Result<()> {
        fs::rename(self.path(KeptFile::NextMap), self.path(KeptFile::Map))?;
        self.files.has_new_names.store(true, Relaxed);
        self.open[KeptFile::Map as usize] = self.open[KeptFile::NextMap as usize].take();
        Ok(())
    }

    fn note_use(&mut self, has_snapshots: bool) {
        self.files.note_snapshots(has_snapshots);
    }
}
