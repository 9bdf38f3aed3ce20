//! The files of a replica's snapshots. They are opened as they are needed, and close with the others.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};

use super::files::{Files, read_padded};
use super::surface;
use crate::paths::sync_parent;
use crate::reserve::Need;
use crate::{KeptFile, KeptMedium};

/// By [`KeptFile`].
pub(super) type OpenKept = [Option<File>; 3];

pub(crate) struct KeptFiles<'a> {
    files: &'a Files,
    open: MutexGuard<'a, OpenKept>,
}

impl<'a> KeptFiles<'a> {
    pub(crate) fn new(files: &'a Files) -> Self {
        Self { files, open: files.kept.lock().expect("a panic aborts the process") }
    }

    fn path(&self, file: KeptFile) -> &'a PathBuf {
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
        // One that has been removed would take what is written with it at the next start.
        self.length(file)?;
        if self.find(file)?.is_none() {
            let mut options = OpenOptions::new();
            options.read(true).write(true).create_new(true).mode(0o600);
            self.files.has_new_names.store(true, Relaxed);
            let created =
                self.files.reserve.with_room(Need::Upkeep, || options.open(self.path(file)));
            self.open[file as usize] = Some(created?);
        }
        Ok(self.open[file as usize].as_ref().expect("it has been opened"))
    }
}

impl KeptMedium for KeptFiles<'_> {
    fn read_live(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        if self.files.slow_faults.touch(offset, bytes.len()) {
            return Err(ErrorKind::Other.into());
        }
        surface::read(self.files, offset, bytes)
    }

    fn length(&mut self, file: KeptFile) -> io::Result<u64> {
        let Some(status) = self.find(file)?.map(File::metadata).transpose()? else { return Ok(0) };
        if status.nlink() == 0 {
            self.open[file as usize] = None;
            return Ok(0);
        }
        Ok(status.len())
    }

    fn read(&mut self, file: KeptFile, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_padded(self.find(file)?.ok_or(ErrorKind::NotFound)?, offset, bytes)
    }

    fn write(&mut self, file: KeptFile, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let reserve = &self.files.reserve;
        let opened = self.find_or_create(file)?;
        match file {
            KeptFile::Blocks => {
                reserve.with_room(Need::Data, || opened.write_all_at(bytes, offset))
            }
            // A deletion must get through on a full disk.
            KeptFile::Map => reserve.with_room(Need::Upkeep, || opened.write_all_at(bytes, offset)),
            KeptFile::NextMap if reserve.is_full() => Err(ErrorKind::StorageFull.into()),
            KeptFile::NextMap => opened.write_all_at(bytes, offset),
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
        // A file that has been removed is let go of, so that its blocks are found to be lost.
        if let Ok(Some(opened)) = self.length(file).and_then(|_| self.find(file)) {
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
