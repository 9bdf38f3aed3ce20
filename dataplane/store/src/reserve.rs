//! Space that a directory sets aside, so that what is in flight still lands when its disk fills.
//!
//! The first ENOSPC frees most of it and marks the directory full, which tells relays to hold back
//! writes that need room. The rest is freed bit by bit, for what must work on a full disk.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Mode, OFlags, fstatfs, openat, unlinkat};
use tercet_protocol::CHUNK_BYTES;
use tracing::{info, warn};
use xxhash_rust::xxh3::xxh3_64;

use crate::backend::allocate;
use crate::file_system::copies_on_write;
use crate::zeros::pieces;

/// No volume's name starts with a dot.
pub(crate) const RESERVE_NAME: &str = ".reserve";
/// The most that is kept back from clients' data, for [`Need::Upkeep`].
const UPKEEP_BYTES_MAX: u64 = 16 << 20;
const UPKEEP_STEP_BYTES: u64 = 256 << 10;
/// Enough for an image's allowance to hold a deep queue of small writes.
const IMAGE_BYTES_MIN: u64 = 512 << 10;
/// Beyond this many images, only those that are being written count towards the size.
const IDLE_IMAGES_MAX: u64 = 256;
/// Stands for the size of a pool until an image has been opened.
const USUAL_POOL_BYTES: u64 = 64 << 20;
/// So much is not written before the relays have learnt that it is gone.
const AMPLE_BYTES: u64 = 4 << 30;
/// A failed attempt to take the reserve back fills the disk for a moment, so it is not soon repeated
/// unless more has become free. A quota, which `statfs` does not show, may be the cause.
const RETRY_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// A client's bytes.
    Data,
    /// Metadata, checksums, trims and settings, without which a full disk could not be emptied.
    Upkeep,
}

pub(crate) trait MayLackRoom {
    fn lacks_room(&self) -> bool;
}

impl MayLackRoom for io::Error {
    fn lacks_room(&self) -> bool {
        matches!(self.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    }
}

/// Of a file system, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub free: u64,
    pub capacity: u64,
    /// Each open image's part of the reserve, or 0 while the disk is far from full.
    pub allowance: u64,
}

#[derive(Debug)]
pub(crate) struct Reserve {
    path: PathBuf,
    directory: File,
    is_full: AtomicBool,
    /// The pools of the open images, added up.
    in_flight_bytes: AtomicU64,
    /// How many of them have been written lately.
    writers: AtomicU64,
    /// Held while a thick copy takes its space.
    allocating: Mutex<()>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    file: Option<File>,
    /// Zero while the directory wants no reserve.
    pool_bytes: u64,
    wanted_bytes: u64,
    /// When it last could not be taken, and what was free then.
    refusal: Option<(Instant, u64)>,
}

/// An open image's part in the reserve's size.
#[derive(Debug)]
pub(crate) struct Share {
    reserve: Arc<Reserve>,
    bytes: u64,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.reserve.in_flight_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Reserve {
    /// Creates nothing.
    pub(crate) fn new(directory: &Path) -> io::Result<Self> {
        Ok(Self {
            path: directory.into(),
            directory: File::open(directory)?,
            is_full: false.into(),
            in_flight_bytes: 0.into(),
            writers: 0.into(),
            allocating: Mutex::default(),
            state: Mutex::default(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic aborts the process")
    }

    /// The one method that does not block.
    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Acquire)
    }

    /// Enlarges the reserve for one more image, or else marks the directory full.
    pub(crate) fn share(self: &Arc<Self>, pool_bytes: u64) -> Share {
        let mut state = self.state();
        self.in_flight_bytes.fetch_add(pool_bytes, Ordering::Relaxed);
        state.pool_bytes = state.pool_bytes.max(pool_bytes);
        // What an earlier process has left may be all the room that there is.
        state.file = self.open(OFlags::empty()).ok();
        self.adjust(&mut state);
        Share { reserve: self.clone(), bytes: pool_bytes }
    }

    /// Gives the reserve its size if there is room. Returns what is free besides it.
    pub(crate) fn tend(&self) -> Option<Usage> {
        self.measure().ok()
    }

    /// As [`tend`](Self::tend), with the cause of a failure.
    pub(crate) fn measure(&self) -> io::Result<Usage> {
        let mut state = self.state();
        self.adjust(&mut state);
        let Usage { free, capacity, .. } = self.usage()?;
        let owed = state.wanted_bytes.saturating_sub(state.held_bytes());
        let images = self.counted_bytes(state.pool_bytes).div_ceil(state.pool_bytes.max(1));
        let part = (state.wanted_bytes - state.upkeep_bytes()) / images.max(1);
        // The write that reaches the allowance may be a whole chunk.
        let allowance =
            if free < AMPLE_BYTES { part.saturating_sub(CHUNK_BYTES.into()).max(1) } else { 0 };
        Ok(Usage { free: free.saturating_sub(owed), capacity, allowance })
    }

    pub(crate) fn set_writers(&self, count: u64) {
        self.writers.store(count, Ordering::Relaxed);
    }

    /// The pools of the images that count towards the size.
    fn counted_bytes(&self, pool_bytes: u64) -> u64 {
        let images = self.writers.load(Ordering::Relaxed).max(IDLE_IMAGES_MAX);
        self.in_flight_bytes.load(Ordering::Relaxed).min(images.saturating_mul(pool_bytes))
    }

    /// Fails unless a thick copy can take so much and leave room for the reserve, even with one more
    /// image. Hold the result while taking it.
    pub(crate) fn make_way_for(&self, bytes: u64) -> io::Result<impl Sized> {
        let turn = self.allocating.lock().expect("a panic aborts the process");
        let (Usage { free, capacity, .. }, state) = (self.measure()?, self.state());
        let pool = if state.pool_bytes == 0 { USUAL_POOL_BYTES } else { state.pool_bytes };
        let next = size_for(self.counted_bytes(pool) + pool, pool, capacity);
        let kept = next.saturating_sub(state.wanted_bytes) + (next / 8).min(UPKEEP_BYTES_MAX);
        let spare = if self.is_full() { 0 } else { free.saturating_sub(kept) };
        if bytes > spare {
            let text = format!("it needs {bytes} more bytes, and the disk can spare only {spare}");
            return Err(io::Error::new(ErrorKind::StorageFull, text));
        }
        Ok(turn)
    }

    /// Unless an image is open.
    pub(crate) fn remove(&self) {
        let mut state = self.state();
        if self.in_flight_bytes.load(Ordering::Relaxed) == 0 {
            _ = unlinkat(&self.directory, RESERVE_NAME, AtFlags::empty());
            *state = State::default();
            self.is_full.store(false, Ordering::Release);
        }
    }

    /// Runs `attempt`, and again with the reserve's space if it lacks room.
    pub(crate) fn with_room<T, E: MayLackRoom>(
        &self,
        need: Need,
        mut attempt: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        match attempt() {
            Err(cause) if cause.lacks_room() => {}
            result => return result,
        }
        // Held throughout, so that `tend` cannot take the space first.
        let mut state = self.state();
        self.release(&mut state);
        loop {
            let (result, held) = (attempt(), state.held_bytes());
            if need == Need::Data
                || !result.as_ref().is_err_and(E::lacks_room)
                || !state.shrink(held.saturating_sub(UPKEEP_STEP_BYTES))
            {
                return result;
            }
        }
    }

    /// For an operation that lacked room, and has another way to go on.
    pub(crate) fn give_up(&self) {
        self.release(&mut self.state());
    }

    fn release(&self, state: &mut State) {
        if state.pool_bytes == 0 {
            // An earlier process may have left one.
            state.file = self.open(OFlags::empty()).ok();
            return;
        }
        if !self.is_full.swap(true, Ordering::AcqRel) {
            warn!("{}: the disk is full, so writes that need room will wait", self.path.display());
        }
        state.shrink(state.upkeep_bytes());
    }

    fn open(&self, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(openat(&self.directory, RESERVE_NAME, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    fn adjust(&self, state: &mut State) {
        if state.pool_bytes == 0 {
            return;
        }
        let Ok(Usage { free, capacity, .. }) = self.usage() else { return };
        let in_flight = self.counted_bytes(state.pool_bytes);
        let wanted = size_for(in_flight, state.pool_bytes, capacity);
        state.wanted_bytes = wanted;
        state.shrink(wanted);
        // Without a margin, the space just given up would be taken from the writes in flight.
        let margin = if self.is_full() { state.upkeep_bytes() } else { 0 };
        let (held, path) = (state.held_bytes(), self.path.display());
        let is_too_soon = state.refusal.is_some_and(|(at, free_then)| {
            at.elapsed() < RETRY_AFTER && free <= free_then + margin
        });
        if is_too_soon {
            return;
        }
        if held + free >= wanted + margin {
            match self.fill(state, wanted + margin) {
                Ok(()) => {
                    state.shrink(wanted);
                    state.refusal = None;
                    if self.is_full.swap(false, Ordering::AcqRel) {
                        info!("{path}: the disk has room again");
                    }
                    return;
                }
                Err(cause) => {
                    if state.refusal.is_none() && !cause.lacks_room() {
                        warn!("{path}: cannot make {RESERVE_NAME}: {cause}");
                    }
                    state.refusal = Some((Instant::now(), free));
                }
            }
        } else if held < state.upkeep_bytes() && held + free >= state.upkeep_bytes() {
            _ = self.fill(state, state.upkeep_bytes());
        }
        self.release(state);
    }

    fn fill(&self, state: &mut State, bytes: u64) -> io::Result<()> {
        if state.file.is_none() {
            state.file = Some(self.open(OFlags::CREATE)?);
        }
        let (held, file) = (state.held_bytes(), state.file.as_ref().expect("opened above"));
        if held >= bytes {
            return Ok(());
        }
        // A copy of the directory may have made it sparse.
        let start = if held < file.metadata()?.len() { 0 } else { held };
        // btrfs frees an extent only as a whole, so there each step gets its own.
        let step = if copies_on_write(file) { UPKEEP_STEP_BYTES } else { bytes };
        let mut steps = pieces(start..bytes, step as usize);
        match steps.try_for_each(|piece| allocate(file, piece.start, piece.end - piece.start)) {
            Err(cause) if cause.kind() == ErrorKind::Unsupported => write_noise(file, start, bytes),
            result => result,
        }
    }

    fn usage(&self) -> io::Result<Usage> {
        let status = fstatfs(&self.directory)?;
        let mut free = status.f_bavail;
        if status.f_type == libc::EXT4_SUPER_MAGIC && rustix::process::geteuid().is_root() {
            // Root also gets the reserved blocks, but not those that ext4 keeps for itself.
            free = free.max(status.f_bfree.saturating_sub((status.f_blocks / 50).min(4096)));
        }
        let bytes = |blocks: u64| blocks.saturating_mul(status.f_frsize as u64);
        Ok(Usage { free: bytes(free), capacity: bytes(status.f_blocks), allowance: 0 })
    }
}

impl State {
    fn held_bytes(&self) -> u64 {
        let status = self.file.as_ref().and_then(|file| file.metadata().ok());
        status.map_or(0, |status| status.len().min(status.blocks() * 512))
    }

    fn upkeep_bytes(&self) -> u64 {
        (self.wanted_bytes / 8).min(UPKEEP_BYTES_MAX)
    }

    /// Whether it was longer.
    fn shrink(&self, bytes: u64) -> bool {
        let Some(file) = &self.file else { return false };
        let is_cut =
            file.metadata().is_ok_and(|status| status.len() > bytes) && file.set_len(bytes).is_ok();
        if is_cut {
            // A journal lets freed blocks be used only after its next commit.
            _ = file.sync_all();
        }
        is_cut
    }
}

fn size_for(in_flight_bytes: u64, pool_bytes: u64, capacity: u64) -> u64 {
    let images = in_flight_bytes.div_ceil(pool_bytes);
    let most = pool_bytes.max(capacity / 100).max(images * IMAGE_BYTES_MIN);
    let bytes = in_flight_bytes.clamp(pool_bytes, most).min(capacity / 4);
    bytes - bytes % 4096
}

/// For a file system without `fallocate`. Zeros might be compressed to nothing.
fn write_noise(file: &File, start: u64, end: u64) -> io::Result<()> {
    let words = (0..16u64 << 10).map(|index| xxh3_64(&index.to_le_bytes()));
    let noise: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
    pieces(start..end, noise.len()).try_for_each(|piece| {
        file.write_all_at(&noise[..(piece.end - piece.start) as usize], piece.start)
    })?;
    file.sync_data()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_follows_what_can_be_in_flight_within_its_limits() {
        let mib = |in_flight: u64, capacity: u64| {
            size_for(in_flight << 20, 64 << 20, capacity << 20) >> 20
        };
        assert_eq!([0, 64, 192, 64_000].map(|all| mib(all, 100_000)), [64, 64, 192, 1000]);
        assert_eq!([1000, 64, 0].map(|capacity| mib(192, capacity)), [64, 16, 0]);
        assert_eq!(mib(64_000, 10_000), 500);
    }
}
