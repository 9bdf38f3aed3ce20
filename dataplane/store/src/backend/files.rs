//! A replica's two files, and the calls on them that block.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use rustix::fs::{Advice, FallocateFlags, SeekFrom, fadvise, fallocate, seek};
use rustix::io::{Errno, retry_on_intr};

use super::writeback;
use crate::device::Device;
use crate::live::LivePage;
use crate::{Batch, Medium, Note};

#[derive(Debug)]
pub(crate) struct Files {
    pub image: File,
    pub metadata: File,
    /// If the image is one.
    pub device: Option<Arc<Device>>,
}

impl Files {
    /// Makes the image at least this long, durably. What it gains reads as zeros.
    pub(super) fn extend_image(&self, size_bytes: u64) -> io::Result<()> {
        if self.image.metadata()?.len() < size_bytes {
            self.image.set_len(size_bytes)?;
        }
        // Not through the image's own descriptor, which must be the one to hear of a failed write.
        reopen(&self.image, false)?.sync_all()
    }

    /// Linux marks a page clean when its writeback fails, and goes on serving it from the cache.
    pub(super) fn sync_and_drop_cache(&self) -> io::Result<()> {
        let results = [&self.image, &self.metadata].map(|file| {
            let synced = file.sync_data();
            synced.and(fadvise(file, 0, None, Advice::DontNeed).map_err(Into::into))
        });
        results.into_iter().collect()
    }
}

/// The same file, with flags and reports of errors of its own.
pub(crate) fn reopen(file: &File, write: bool) -> io::Result<File> {
    OpenOptions::new().read(true).write(write).open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// On tmpfs a signal may end the call, even one that only stops the process.
pub(super) fn allocate(file: &File, offset: u64, length: u64) -> io::Result<()> {
    Ok(retry_on_intr(|| fallocate(file, FallocateFlags::empty(), offset, length))?)
}

/// As [`Medium::data_after`], for a regular file.
pub(crate) fn data_after(image: &File, offset: u64) -> io::Result<Range<u64>> {
    match seek(image, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(0..0),
        start => Ok(start?..seek(image, SeekFrom::Hole(start?))?),
    }
}

pub(crate) fn births(metadata: &File, image: &File) -> io::Result<[u64; 2]> {
    let birth = |file: &File| {
        let status = file.metadata()?;
        // Its node is made anew at each boot, and its claim vouches for it.
        if status.file_type().is_block_device() {
            return Ok(0);
        }
        // Inode numbers are reused at once, and some file systems change them at each mount.
        let born = status.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        io::Result::Ok(born.map_or(status.ino(), |born| born.as_nanos() as u64))
    };
    Ok([birth(metadata)?, birth(image)?])
}

pub(crate) fn write_durably(file: &File, batch: &Batch) -> io::Result<()> {
    batch.pieces().try_for_each(|(offset, bytes)| file.write_all_at(bytes, offset))?;
    file.sync_data()
}

/// Zeros past the end.
pub(crate) fn read_padded(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    let available = file.metadata()?.len().saturating_sub(offset).min(bytes.len() as u64);
    let (inside, beyond) = bytes.split_at_mut(available as usize);
    beyond.fill(0);
    file.read_exact_at(inside, offset)
}

pub(crate) struct FileMedium {
    pub files: Files,
    pub page: Option<LivePage>,
}

impl Medium for FileMedium {
    fn read_metadata(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_padded(&self.files.metadata, offset, bytes)
    }

    fn read_image(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.files.image.read_exact_at(bytes, offset)
    }

    fn read_sums(&mut self, _: u64, _: &mut [u8]) -> io::Result<()> {
        todo!()
    }

    fn image_time(&mut self) -> io::Result<u64> {
        todo!()
    }

    fn write_metadata(&mut self, batch: &Batch) -> io::Result<()> {
        write_durably(&self.files.metadata, batch)
    }

    fn sync_and_drop_cache(&mut self) -> io::Result<()> {
        self.files.sync_and_drop_cache()
    }

    fn check_file_system(&mut self) -> io::Result<()> {
        if self.files.device.is_some() {
            return Err(io::Error::other("a device keeps no such record"));
        }
        writeback::check(&self.files.image)
    }

    fn data_after(&mut self, offset: u64) -> io::Result<Range<u64>> {
        match self.files.device {
            Some(_) => Ok(offset..u64::MAX),
            None => data_after(&self.files.image, offset),
        }
    }

    fn births(&mut self) -> io::Result<[u64; 2]> {
        births(&self.files.metadata, &self.files.image)
    }

    fn inherited_note(&mut self) -> Option<Note> {
        self.page.as_ref()?.inherited()
    }

    fn note(&mut self, note: Note) {
        self.page.iter().for_each(|page| page.claim(note));
    }
}
