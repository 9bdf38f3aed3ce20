//! A replica's open files, and the calls on them that block.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{Advice, FallocateFlags, SeekFrom, fadvise, fallocate, seek};
use rustix::io::{Errno, retry_on_intr};
use tercet_protocol::ReplicaId;
use tracing::warn;

use super::kept_files::KeptFiles;
use super::open_images::Counted;
use super::{ImageState, log_file, writeback};
use crate::layout::PAGE_BYTES;
use crate::live::LivePage;
use crate::reserve::Need;
use crate::zeros::zero_file;
use crate::{Batch, CrashNote, KeptMedium, LoggedSums, Medium, Replay, Replayed, mtime};

/// Nearly all of an image's state is reached through this too.
#[derive(Debug)]
pub(crate) struct Files {
    pub metadata: File,
    pub sums: File,
    /// `None` if it was removed while the files were closed.
    log: Option<File>,

    /// Closed after those, so that whoever gets its lock next does not see them close.
    pub image: File,
    _counted: Counted,
    pub(super) state: Arc<ImageState>,
}

impl Deref for Files {
    type Target = ImageState;

    fn deref(&self) -> &ImageState {
        &self.state
    }
}

impl Files {
    pub(crate) fn new(
        [image, metadata, sums]: [File; 3],
        log: Option<File>,
        state: Arc<ImageState>,
    ) -> Self {
        Self { metadata, sums, log, image, _counted: Counted::new(), state }
    }

    pub(crate) fn log(&self) -> io::Result<&File> {
        self.log.as_ref().ok_or(ErrorKind::NotFound.into())
    }

    /// Takes the space that a thick copy needs to grow, or fails and leaves the image as it is.
    pub(super) fn allocate_growth(&self, size_bytes: u64) -> io::Result<()> {
        let _length = self.length.lock().expect("a panic aborts the process");
        let is_due = self.is_thick && self.device.is_none() && size_bytes > self.room_bytes();
        if is_due { self.allocate_thick(self.room_bytes()..size_bytes) } else { Ok(()) }
    }

    /// Fills the holes of a thick copy, which copying it may have made. Until that succeeds, it counts as thin.
    pub(crate) fn keep_thick(&self, path: &Path) {
        if !self.is_thick || self.device.is_some() {
            return;
        }
        let _length = self.length.lock().expect("a panic aborts the process");
        let is_whole = self.image.metadata().is_ok_and(|it| it.blocks() * 512 >= self.room_bytes());
        let result = if is_whole { Ok(()) } else { self.allocate_thick(0..self.room_bytes()) };
        let was_allocated = self.is_allocated.swap(result.is_ok(), Ordering::Relaxed);
        if let Err(cause) = result
            && (was_allocated || !self.has_started.load(Ordering::Relaxed))
        {
            warn!("{}: this thick copy has holes, which cannot be filled: {cause}", path.display());
        }
    }

    /// Makes the image at least this long, durably. What it gains reads as zeros.
    pub(super) fn make_room(&self, replica: ReplicaId, size_bytes: u64) -> io::Result<()> {
        let mut length = self.length.lock().expect("a panic aborts the process");
        if size_bytes > self.room_bytes() {
            self.reserve.with_room(Need::Upkeep, || match &self.device {
                Some(device) => device.fit(replica, size_bytes),
                None => self.mtime.while_growing(|| self.extend_image(&mut length, size_bytes)),
            })?;
            self.room_bytes.store(size_bytes, Ordering::Release);
        }
        Ok(())
    }

    fn extend_image(&self, length: &mut u64, size_bytes: u64) -> io::Result<()> {
        self.check_length(length)?;
        // Another process may have appended to it.
        let gained = self.room_bytes()..size_bytes.min(*length);
        let data = data_after(&self.image, gained.start)?;
        if !gained.is_empty() && !data.is_empty() && data.start < gained.end {
            zero_file(&self.image, gained, !self.is_thick)?;
        }
        if *length < size_bytes {
            self.image.set_len(size_bytes)?;
            *length = size_bytes;
        }
        // Not through the image's own descriptor, which must be the one to learn of a failed write.
        reopen(&self.image, false)?.sync_all()
    }

    /// If another process has changed the image's length: counts that, undoes a truncation, and
    /// returns true.
    pub(crate) fn restore_length(&self) -> bool {
        // A growth that is running checks for itself.
        let Ok(mut length) = self.length.try_lock() else { return false };
        self.device.is_none() && self.check_length(&mut length).unwrap_or(false)
    }

    /// ext4 sets up to 8 MiB aside around each write into a hole. Scattered writes to an image that is
    /// larger than the free space thus use all of that up, after which each allocation searches the whole
    /// disk, and some fail. A truncation to the same length gives that space back.
    pub(crate) fn release_preallocations(&self) -> io::Result<()> {
        let Ok(mut length) = self.length.try_lock() else { return Ok(()) };
        // It changes the modification time, which must stay as a clean stop has noted it.
        if !self.mtime.is_written_since(self.synced_at.load(Ordering::Relaxed)) {
            return Ok(());
        }
        self.check_length(&mut length)?;
        // The kernel would pass a last block that is not whole through its cache, beside direct writes.
        if !length.is_multiple_of(self.image.metadata()?.blksize()) {
            return Ok(());
        }
        self.mtime.while_growing(|| self.image.set_len(*length))
    }

    fn check_length(&self, length: &mut u64) -> io::Result<bool> {
        let found = self.image.metadata()?.len();
        let (has_changed, is_short) = (found != *length, found < self.room_bytes());
        let restored = if is_short { self.image.set_len(self.room_bytes()) } else { Ok(()) };
        *length = if is_short && restored.is_ok() { self.room_bytes() } else { found };
        if has_changed {
            self.count_foreign_change();
        }
        restored.map(|()| has_changed)
    }

    pub(crate) fn count_foreign_change(&self) {
        self.mtime.accept(&self.image);
        self.findings.count_foreign_change();
    }

    fn image_time(&self) -> io::Result<u64> {
        if self.device.is_some() { Ok(0) } else { mtime::of(&self.image) }
    }

    /// Hold this during a change that ends there. In a short last block it may make the file longer for a
    /// moment, which must neither pass for another process's doing nor meet a growth.
    pub(super) fn guard_length(&self, end: u64) -> impl Sized {
        let is_at_risk =
            self.device.is_none() && end.next_multiple_of(PAGE_BYTES) > self.room_bytes();
        is_at_risk.then(|| self.length.lock())
    }

    pub(super) fn sync_image(&self) -> io::Result<()> {
        let synced = self.image.sync_data();
        if let Some(cause) = self.failed_sync.lock().expect("a panic aborts the process").take() {
            // The store's own note says that a sync is running, until it has heard of this.
            self.note_closing_sync(false);
            return Err(cause);
        }
        synced?;
        let _length = self.device.is_none().then(|| self.length.lock());
        self.synced_at.store(mtime::now(), Ordering::Relaxed);
        self.synced_time.store(self.image_time()?, Ordering::Release);
        Ok(())
    }

    /// Linux marks a page clean when its writeback fails, and goes on serving it from the cache.
    pub(super) fn sync_and_drop_cache(&self) -> io::Result<()> {
        let synced = [self.sync_image(), self.metadata.sync_data(), self.sums.sync_data()];
        let dropped = [&self.image, &self.metadata, &self.sums]
            .map(|file| Ok(fadvise(file, 0, None, Advice::DontNeed)?));
        synced.into_iter().chain(dropped).collect()
    }

    /// To the metadata or the checksums.
    pub(super) fn write_durably(&self, file: &File, batch: &Batch) -> io::Result<()> {
        self.reserve.with_room(Need::Upkeep, || write_durably(file, batch))
    }
}

/// Opens the file again, with flags and reports of errors of its own.
pub(crate) fn reopen(file: &File, write: bool) -> io::Result<File> {
    OpenOptions::new().read(true).write(write).open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// On tmpfs a signal may end the call, even one that only stops the process.
pub(crate) fn allocate(file: &File, offset: u64, length: u64) -> io::Result<()> {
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

/// Each piece has its page to itself. All of that is written, so that the kernel need not read it
/// first, which a bad sector would fail.
pub(crate) fn write_durably(file: &File, batch: &Batch) -> io::Result<()> {
    for (offset, bytes) in batch.pieces() {
        let mut page = [0; PAGE_BYTES as usize];
        page[..bytes.len()].copy_from_slice(bytes);
        file.write_all_at(&page, offset)?;
    }
    file.sync_data()
}

/// Zeros past the end.
pub(crate) fn read_padded(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    let available = file.metadata()?.len().saturating_sub(offset).min(bytes.len() as u64);
    let (inside, beyond) = bytes.split_at_mut(available as usize);
    beyond.fill(0);
    file.read_exact_at(inside, offset)
}

/// A page that cannot be read is left as zeros, which count as damage. It fails if all do.
pub(crate) fn read_pages(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    let pages = bytes.chunks_mut(PAGE_BYTES as usize).zip((offset..).step_by(PAGE_BYTES as usize));
    let read = |(page, offset): (&mut [u8], u64)| {
        read_padded(file, offset, page).inspect_err(|_| page.fill(0))
    };
    pages.map(read).reduce(Result::or).unwrap_or(Ok(()))
}

pub(crate) struct FileMedium {
    pub files: Arc<Files>,
    pub page: Option<LivePage>,
}

impl Medium for FileMedium {
    fn read_metadata(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_pages(&self.files.metadata, offset, bytes)
    }

    fn read_image(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.files.image.read_exact_at(bytes, offset)
    }

    fn read_sums(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_padded(&self.files.sums, offset, bytes)
    }

    fn has_sums(&mut self) -> io::Result<bool> {
        Ok(self.files.sums.metadata()?.len() > 0)
    }

    fn image_time(&mut self) -> io::Result<u64> {
        self.files.image_time()
    }

    fn write_metadata(&mut self, batch: &Batch) -> io::Result<()> {
        self.files.write_durably(&self.files.metadata, batch)
    }

    fn replay(&mut self, replay: Replay) -> io::Result<(Replayed, LoggedSums)> {
        log_file::replay(&self.files, replay)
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

    fn inherited_note(&mut self) -> Option<CrashNote> {
        self.page.as_ref()?.inherited()
    }

    fn has_changed_since_kill(&mut self) -> io::Result<bool> {
        let Some(page) = self.page.as_ref().filter(|page| page.inherited().is_some()) else {
            return Ok(false);
        };
        Ok(mtime::has_changed_since_kill(page, self.files.image_time()?))
    }

    fn image_lead(&mut self) -> io::Result<Duration> {
        let (Files { image, metadata, sums, .. }, log) = (&*self.files, self.files.log()?);
        let time = |file: &File| file.metadata()?.modified();
        let others = time(metadata)?.max(time(sums)?).max(time(log)?);
        Ok(time(image)?
            .duration_since(others)
            .ok()
            .filter(|_| self.files.device.is_none())
            .unwrap_or_default())
    }

    fn with_kept<T>(&mut self, action: impl FnOnce(&mut dyn KeptMedium) -> T) -> T {
        action(&mut KeptFiles::new(&self.files))
    }

    fn note(&mut self, note: CrashNote) {
        self.page.iter().for_each(|page| page.claim(note));
    }
}
