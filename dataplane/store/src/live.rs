//! A page of shared memory that says how far a replica got, and outlives `kill -9`.
//!
//! The page cache survives the death of a process, so what a replica applied is still in its image.
//! It does not survive a reboot or a remount, and neither does this page: it is tagged with both.
//! For a block device, being attached stands for being mounted.
//! It lives outside the replica's directory, where writeback could stall the core that writes it.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use rustix::fs::{AtFlags, FallocateFlags, StatxFlags};
use tercet_memory::SharedMap;
use tercet_protocol::{Epoch, Rank, ReplicaId, ReplicaProgress, Seq};

use crate::device::attachment;
use crate::file_system::device_name;

const PAGE_BYTES: usize = 4096;
const VERSION: &str = "tercet note 1";
/// A word that is set around a sync which the store has not asked for.
const CLOSING_SYNC_OFFSET: usize = 48;
const TAG_OFFSET: usize = 64;
const TAG_BYTES: usize = 128;
const TIMES_OFFSET: usize = TAG_OFFSET + TAG_BYTES;
/// From Linux 6.8. Older kernels ignore it and give an id that may be reused.
const STATX_MNT_ID_UNIQUE: u32 = 0x4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CrashNote {
    /// Of the last superblock known to be written.
    pub generation: u64,
    pub standing: ReplicaProgress,
    /// A sync was running. If it failed, the process may have died with the only news of that.
    pub is_syncing: bool,
    /// No change had begun beyond the rank.
    pub is_exact: bool,
}

/// What a [`Watch`](crate::mtime::Watch) keeps in the page, each in nanoseconds since 1970.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Time {
    Written,
    Grown,
    Seen,
    Looked,
}

#[derive(Clone, Debug)]
pub(crate) struct LivePage {
    map: SharedMap,
    path: PathBuf,
    tag: [u8; TAG_BYTES],
}

/// For kernels that reuse mount ids. ext4 and XFS make a directory in sysfs at each mount, and its
/// inode number is new each time.
fn mount_serial(major: u32, minor: u32) -> Option<u64> {
    let device = device_name(major, minor)?;
    let mut kinds = fs::read_dir("/sys/fs").ok()?.flatten();
    kinds.find_map(|kind| Some(kind.path().join(&device).metadata().ok()?.ino()))
}

/// Where the page for this image is, and the tag that it must have.
fn locate(replica: ReplicaId, image: &File) -> io::Result<(PathBuf, [u8; TAG_BYTES])> {
    let wanted =
        StatxFlags::INO | StatxFlags::MNT_ID | StatxFlags::from_bits_retain(STATX_MNT_ID_UNIQUE);
    let status = rustix::fs::statx(image, "", AtFlags::EMPTY_PATH, wanted)?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    // A copy of the directory has the same replica id, but another image.
    let (major, minor, inode) = (status.stx_dev_major, status.stx_dev_minor, status.stx_ino);
    let mount = if image.metadata()?.file_type().is_block_device() {
        attachment(image)?
    } else {
        (status.stx_mnt_id, mount_serial(major, minor).unwrap_or(0))
    };
    let mut tag = format!("{VERSION} {} {mount:?}", boot.trim()).into_bytes();
    tag.resize(TAG_BYTES, 0);
    let path = PathBuf::from(format!("/dev/shm/tercet-{replica}-{major}-{minor}-{inode}"));
    Ok((path, tag.try_into().expect("resized above")))
}

fn decode(word_at: impl Fn(usize) -> u64) -> CrashNote {
    let [intact, seq, epoch, generation, is_syncing, is_exact] =
        std::array::from_fn(|index| word_at(index * 8));
    let rank = Rank { epoch: Epoch(epoch), seq: Seq(seq) };
    CrashNote {
        generation,
        standing: ReplicaProgress { rank, intact: intact == 1 },
        is_syncing: is_syncing != 0 || word_at(CLOSING_SYNC_OFFSET) != 0,
        is_exact: is_exact == 1,
    }
}

/// What a process of the user `owner` would inherit. It creates nothing.
pub(crate) fn peek(replica: ReplicaId, image: &File, owner: u32) -> Option<CrashNote> {
    let (path, tag) = locate(replica, image).ok()?;
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path).ok()?;
    let mut bytes = [0; TAG_OFFSET + TAG_BYTES];
    file.read_exact_at(&mut bytes, 0).ok()?;
    let word_at = |at: usize| u64::from_ne_bytes(*bytes[at..].first_chunk().expect("fits"));
    (file.metadata().ok()?.uid() == owner && bytes[TAG_OFFSET..] == tag).then(|| decode(word_at))
}

/// From now on, a kill counts as a power loss.
pub(crate) fn forget(replica: ReplicaId, image: &File) {
    _ = locate(replica, image).and_then(|(path, _)| fs::remove_file(path));
}

impl LivePage {
    pub(crate) fn open(replica: ReplicaId, image: &File) -> io::Result<Self> {
        let (path, tag) = locate(replica, image)?;
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = options.open(&path)?;
        if file.metadata()?.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other(format!("{} belongs to another user", path.display())));
        }
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, PAGE_BYTES as u64)
        })?;
        Ok(Self { map: SharedMap::new(&file, PAGE_BYTES)?, path, tag })
    }

    /// The last process's note, if it is of this boot and mount.
    pub(crate) fn inherited(&self) -> Option<CrashNote> {
        let mut tag = [0; TAG_BYTES];
        self.map.copy_out(TAG_OFFSET, &mut tag);
        (tag == self.tag).then(|| decode(|at| self.map.load(at, Ordering::Acquire)))
    }

    /// Writes the first note, and then vouches for it.
    pub(crate) fn claim(&self, note: CrashNote) {
        self.write(note);
        self.set_closing_sync(false);
        self.map.copy_in(TAG_OFFSET, &self.tag);
    }

    /// A kill can come between any two words. The epoch changes after the count that starts again
    /// with it, so that the old count is never read under the new epoch.
    pub(crate) fn write(
        &self,
        CrashNote { generation, standing: ReplicaProgress { rank, intact }, is_syncing, is_exact }: CrashNote,
    ) {
        let words = [
            intact.into(),
            rank.seq.0,
            rank.epoch.0,
            generation,
            is_syncing.into(),
            is_exact.into(),
        ];
        for (index, word) in words.into_iter().enumerate() {
            self.map.store(index * 8, word, Ordering::Release);
        }
    }

    pub(crate) fn set_closing_sync(&self, is_syncing: bool) {
        self.map.store(CLOSING_SYNC_OFFSET, is_syncing.into(), Ordering::Release);
    }

    pub(crate) fn time(&self, time: Time) -> u64 {
        self.map.load(TIMES_OFFSET + time as usize * 8, Ordering::Acquire)
    }

    pub(crate) fn set_time(&self, time: Time, value: u64) {
        self.map.store(TIMES_OFFSET + time as usize * 8, value, Ordering::Release);
    }

    pub(crate) fn remove(self) {
        _ = fs::remove_file(self.path);
    }
}
