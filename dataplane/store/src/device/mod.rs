//! A block device in place of the image file. Everything here blocks.
//!
//! A device's name may lead to another disk after a reboot, so the [`Claim`] records the disk. If
//! the volume leaves the last page free, that holds a label too, which other directories can see.

mod claim;
mod sysfs;

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, ioctl_blksszget};
use tercet_protocol::ReplicaId;
use tracing::{info, warn};

use crate::StoreError;
use crate::backend::reopen;
use crate::directory::{IMAGE_LOCK_TIMEOUT, retry_within};
use crate::error::At;
use crate::paths::{Paths, install};
use crate::reserve::MayLackRoom;
use crate::zeros::{find_data, pieces, zero_device};
pub(crate) use claim::Claim;
use sysfs::Probe;
pub(crate) use sysfs::attachment;

const LABEL_BYTES: u64 = 4096;
const LABEL_START: &str = "tercet replica ";
const DEVICE_BYTES_MIN: u64 = 1 << 20;
/// A process that is told to stop has to wait for one of these.
const SWEEP_STEP_BYTES: usize = 64 << 20;
const PROGRESS_EVERY: Duration = Duration::from_secs(10);
/// Well within a handshake's time.
const ERASING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Device {
    path: PathBuf,
    paths: Paths,
    /// While it is open, nobody can mount the device or claim it.
    exclusive: File,
    /// For all but the volume's own I/O, which may be direct and must learn of every failed write.
    side: File,
    claim: Mutex<Claim>,
    /// This process has seen to it that the device is zeros, and has opened no volume since.
    is_blank: AtomicBool,
    eraser: Mutex<Option<JoinHandle<()>>>,
}

impl Device {
    /// Writes nothing. Follow with `resume` or `take`.
    pub(crate) fn open(path: &Path, paths: Paths) -> Result<Self, StoreError> {
        let exclusive = open_device(path, true)?;
        let side = reopen(&exclusive, true).at(path, "open")?;
        if sysfs::is_read_only(&side).at(path, "examine")? {
            return Err(StoreError::new(path, "it is read-only; see `blockdev --setrw`"));
        }
        if u64::from(ioctl_blksszget(&side).at(path, "examine")?) > LABEL_BYTES {
            return Err(StoreError::new(path, "its sectors exceed 4 KiB; format it with smaller"));
        }
        Ok(Self {
            path: path.into(),
            paths,
            exclusive,
            side,
            claim: Mutex::default(),
            is_blank: false.into(),
            eraser: Mutex::default(),
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn claim(&self) -> MutexGuard<'_, Claim> {
        self.claim.lock().expect("a panic aborts the process")
    }

    /// Empty if the disk has no name that lasts.
    pub(crate) fn disk(&self) -> Result<String, StoreError> {
        Ok(self.probe()?.disk)
    }

    fn probe(&self) -> Result<Probe, StoreError> {
        Probe::of(&self.side).at(&self.path, "examine")
    }

    /// Returns the image's file, which shares the exclusive hold, so that lasts until a killed
    /// process's last write has landed.
    pub(crate) fn image(&self) -> io::Result<File> {
        fcntl_setfl(&self.exclusive, fcntl_getfl(&self.exclusive)? - OFlags::DIRECT)?;
        self.exclusive.try_clone()
    }

    /// Goes on with an earlier claim, if this is its disk.
    pub(crate) fn resume(&self, claim: Claim) -> Result<(), StoreError> {
        claim.verify(&self.side, &self.path)?;
        *self.claim() = claim;
        Ok(())
    }

    /// Claims a device anew, once all of it is zeros.
    pub(crate) fn take(&self, earlier: Option<&Claim>, overwrite: bool) -> Result<(), StoreError> {
        let (path, Probe { disk, bytes }) = (&self.path, self.probe()?);
        if bytes < DEVICE_BYTES_MIN {
            return Err(StoreError::new(path, format!("it has {bytes} bytes, and needs 1 MiB")));
        }
        let (offset, mut unread) = (label_offset(bytes), bytes..bytes);
        if let Some(label) = read_label(&self.side, offset).at(path, "read")? {
            if !earlier.is_some_and(|claim| claim.is_named_by(&label)) {
                let problem = format!(
                    "it holds replica {label}, which not even --overwrite-devices erases; is that \
                     directory mounted? If the replica is given up, first clear the label: \
                     dd if=/dev/zero of=DEVICE bs=4096 seek={} count=1 conv=fsync",
                    offset / LABEL_BYTES
                );
                return Err(StoreError::new(path, problem));
            }
            unread = offset..offset + LABEL_BYTES;
        }
        if overwrite {
            self.erase(0..bytes)?;
        } else {
            for part in [0..unread.start, unread.end..bytes] {
                if let Some(offset) = self.find_data(part)? {
                    let problem = format!(
                        "it holds data, first at byte {offset}, and is left as it is; if this is \
                         the right device, start once with --overwrite-devices to erase it"
                    );
                    return Err(StoreError::new(path, problem));
                }
            }
            self.erase(unread)?;
        }
        self.save(&mut self.claim(), Claim { disk, bytes, ..Claim::default() })?;
        self.is_blank.store(true, Ordering::Release);
        Ok(())
    }

    /// Claims what a device has gained since it was taken.
    pub(crate) fn take_more(&self, overwrite: bool) -> Result<(), StoreError> {
        let (mut claim, bytes) = (self.claim(), self.probe()?.bytes);
        let gained = claim.bytes..bytes;
        if gained.is_empty() {
            return Ok(());
        } else if overwrite {
            self.erase(gained)?;
        } else if let Some(offset) = self.find_data(gained)? {
            warn!(
                "{}: it has grown, but the new part holds data at byte {offset} and stays unused; \
                 --overwrite-devices erases that part alone",
                self.path.display()
            );
            return Ok(());
        }
        let next = Claim { bytes, ..claim.clone() };
        self.save(&mut claim, next)
    }

    pub(crate) fn check_room(&self, size_bytes: u64) -> io::Result<()> {
        let claim = self.claim();
        // Nothing but the label would tell such a disk from another.
        let room = if claim.disk.is_empty() { label_offset(claim.bytes) } else { claim.bytes };
        if size_bytes > room {
            let problem = format!(
                "the device {} is too small: it has room for {room} bytes, and the volume needs \
                 {size_bytes}; enlarge it and restart the replica, or use a larger one",
                self.path.display()
            );
            return Err(io::Error::new(ErrorKind::FileTooLarge, problem));
        }
        Ok(())
    }

    /// Gets the label out of the way of a volume of this size, and keeps one if there is room.
    pub(crate) fn fit(&self, replica: ReplicaId, size_bytes: u64) -> io::Result<()> {
        self.check_room(size_bytes)?;
        let (mut claim, replica) = (self.claim(), replica.to_string());
        let wanted = Some(label_offset(claim.bytes)).filter(|&offset| size_bytes <= offset);
        let fit = move || {
            if claim.erasing > 0 {
                return Err(StoreError::new(&self.path, "its volume has been deleted"));
            }
            self.is_blank.store(false, Ordering::Release);
            if claim.replica != replica {
                self.move_label(&mut claim, None)?;
                let next = Claim { replica, ..claim.clone() };
                self.save(&mut claim, next)?;
            }
            self.move_label(&mut claim, wanted)
        };
        fit().map_err(|error| {
            let kind = if error.lacks_room() { ErrorKind::StorageFull } else { ErrorKind::Other };
            io::Error::new(kind, error)
        })
    }

    /// Wherever a crash comes, the saved claim names a label that is there, and any other as stale.
    fn move_label(&self, claim: &mut Claim, to: Option<u64>) -> Result<(), StoreError> {
        self.clear_stale(claim)?;
        if claim.label == to {
            return Ok(());
        }
        if let Some(offset) = to {
            self.save(claim, Claim { stale: to, ..claim.clone() })?;
            let metadata = &self.paths.metadata;
            let metadata = std::path::absolute(metadata).at(metadata, "resolve")?;
            let text = format!("{LABEL_START}{} of {}\n", claim.replica, metadata.display());
            let mut page = text.into_bytes();
            page.resize(LABEL_BYTES as usize, 0);
            self.write_page(offset, &page)?;
        }
        self.save(claim, Claim { label: to, stale: claim.label, ..claim.clone() })?;
        self.clear_stale(claim)
    }

    fn clear_stale(&self, claim: &mut Claim) -> Result<(), StoreError> {
        let Some(offset) = claim.stale else { return Ok(()) };
        self.write_page(offset, &[0; LABEL_BYTES as usize])?;
        self.save(claim, Claim { stale: None, ..claim.clone() })
    }

    fn write_page(&self, offset: u64, page: &[u8]) -> Result<(), StoreError> {
        let written = self.side.write_all_at(page, offset);
        written.and_then(|()| self.side.sync_data()).at(&self.path, "write the label")
    }

    fn save(&self, claim: &mut Claim, next: Claim) -> Result<(), StoreError> {
        install(&self.paths.claim, true, |mut file| file.write_all(next.encode().as_bytes()))?;
        *claim = next;
        Ok(())
    }

    /// Removes the metadata and checksums, and leaves the erasing to a thread, or else to the next start.
    pub(crate) fn delete_volume(self: &Arc<Self>, size_bytes: u64) -> Result<(), StoreError> {
        let mut claim = self.claim();
        let next = Claim { erasing: size_bytes.min(claim.bytes), ..claim.clone() };
        self.save(&mut claim, next)?;
        drop(claim);
        self.paths.remove_all_but_image()?;
        self.keep_erasing()
    }

    fn keep_erasing(self: &Arc<Self>) -> Result<(), StoreError> {
        let mut eraser = self.eraser.lock().expect("a panic aborts the process");
        if eraser.as_ref().is_none_or(JoinHandle::is_finished) && self.claim().erasing > 0 {
            let (device, thread) =
                (self.clone(), thread::Builder::new().name("store-erase".into()));
            let erase = move || device.finish_erasing().unwrap_or_else(|error| warn!("{error}"));
            *eraser = Some(thread.spawn(erase).at(&self.path, "start a thread")?);
        }
        Ok(())
    }

    pub(crate) fn finish_erasing(&self) -> Result<(), StoreError> {
        self.paths.remove_all_but_image()?;
        let size_bytes = self.claim().erasing;
        self.erase(0..size_bytes)?;
        let mut claim = self.claim();
        self.move_label(&mut claim, None)?;
        let next = Claim { erasing: 0, ..claim.clone() };
        self.save(&mut claim, next)?;
        self.is_blank.store(true, Ordering::Release);
        Ok(())
    }

    /// An error unless the device holds only zeros, or will in a moment.
    pub(crate) fn await_blank(self: &Arc<Self>) -> Result<(), StoreError> {
        self.keep_erasing()?;
        if retry_within(ERASING_TIMEOUT, || (self.claim().erasing == 0).then_some(())).is_none() {
            let problem = "a deleted volume is still being erased from it; try again when the \
                           replica's log says that this is done";
            return Err(StoreError::new(&self.path, problem));
        }
        if !self.is_blank.load(Ordering::Acquire) {
            let problem = "it may hold data whose metadata is gone; restart the replica to check";
            return Err(StoreError::new(&self.path, problem));
        }
        Ok(())
    }

    fn erase(&self, bytes: Range<u64>) -> Result<(), StoreError> {
        // The kernel takes `fallocate` only from the holder.
        let zero = |piece| zero_device(&self.exclusive, piece, true).map(|()| None);
        self.sweep("erasing", bytes, zero).at(&self.path, "erase")?;
        self.side.sync_data().at(&self.path, "sync")
    }

    fn find_data(&self, bytes: Range<u64>) -> Result<Option<u64>, StoreError> {
        let find = |piece| find_data(&self.side, piece);
        self.sweep("looking for data in", bytes, find).at(&self.path, "read")
    }

    /// Stops at the first piece with a result. It may take hours, so it tells of its progress.
    fn sweep(
        &self,
        action: &str,
        bytes: Range<u64>,
        visit: impl Fn(Range<u64>) -> io::Result<Option<u64>>,
    ) -> io::Result<Option<u64>> {
        let (path, total) = (self.path.display(), bytes.end - bytes.start);
        let mut told_at: Option<Instant> = None;
        for piece in pieces(bytes.clone(), SWEEP_STEP_BYTES) {
            if total > LABEL_BYTES && told_at.is_none_or(|at| at.elapsed() >= PROGRESS_EVERY) {
                let percent = (piece.start - bytes.start) / total.div_ceil(100);
                info!("{path}: {action} {total} bytes: {percent}%");
                told_at = Some(Instant::now());
            }
            if let Some(found) = visit(piece)? {
                return Ok(Some(found));
            }
        }
        if told_at.is_some() {
            info!("{path}: {action} {total} bytes: done");
        }
        Ok(None)
    }
}

/// The kernel refuses an exclusive open of a device that is mounted, or that anyone else holds so.
pub(crate) fn open_device(path: &Path, is_exclusive: bool) -> Result<File, StoreError> {
    if !fs::metadata(path).at(path, "find the device")?.file_type().is_block_device() {
        return Err(StoreError::new(path, "it is not a block device; `lsblk -p` lists them"));
    }
    let mut options = OpenOptions::new();
    options.read(true).write(is_exclusive).custom_flags(if is_exclusive {
        libc::O_EXCL
    } else {
        0
    });
    let is_busy = |cause: &io::Error| cause.kind() == ErrorKind::ResourceBusy;
    let attempt = || Some(options.open(path)).filter(|file| !file.as_ref().is_err_and(is_busy));
    match retry_within(IMAGE_LOCK_TIMEOUT, attempt) {
        Some(Err(cause)) if cause.kind() == ErrorKind::PermissionDenied => Err(StoreError::new(
            path,
            format!("cannot open: {cause}; give the device to this user, as with a udev rule"),
        )),
        Some(opened) => opened.at(path, "open"),
        None => Err(StoreError::new(
            path,
            "it is in use: it or a partition is mounted, or held by swap, LVM, RAID or another \
             replica; `lsblk` and `fuser` show which",
        )),
    }
}

fn label_offset(device_bytes: u64) -> u64 {
    (device_bytes / LABEL_BYTES - 1) * LABEL_BYTES
}

/// The replica's id, and then where its metadata is. Safe to print.
fn read_label(device: &File, offset: u64) -> io::Result<Option<String>> {
    let mut page = [0; LABEL_BYTES as usize];
    device.read_exact_at(&mut page, offset)?;
    let text = String::from_utf8_lossy(&page);
    Ok(text.strip_prefix(LABEL_START).map(|rest| rest.split(char::is_control).take(1).collect()))
}
