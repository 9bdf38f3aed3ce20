//! A page of shared memory that says how far a replica got, and outlives `kill -9`.
//!
//! The page cache survives the death of a process, so what a replica applied is still in its image.
//! It does not survive a reboot or a remount, and neither does this page: it is tagged with both.
//! It lives outside the replica's directory, where writeback could stall the core that writes it.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::{Ordering, compiler_fence};

use rustix::fs::{AtFlags, FallocateFlags, StatxFlags};
use tercet_fabric::SharedMap;
use tercet_protocol::{Epoch, ReplicaId, Seq, Standing};

const PAGE_BYTES: usize = 4096;
const VERSION: &str = "tercet note 1";
const TAG_OFFSET: usize = 64;
const TAG_BYTES: usize = 128;
/// From Linux 6.8. Older kernels ignore it and give an id that may be reused.
const STATX_MNT_ID_UNIQUE: u32 = 0x4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Note {
    /// Of the last superblock known to be written.
    pub generation: u64,
    /// The epoch that `standing` counts in.
    pub epoch: Epoch,
    pub standing: Standing,
}

#[derive(Debug)]
pub(crate) struct LivePage {
    map: SharedMap,
    path: PathBuf,
    tag: [u8; TAG_BYTES],
}

impl LivePage {
    pub(crate) fn open(replica: ReplicaId, image: &File) -> io::Result<Self> {
        let wanted = StatxFlags::INO
            | StatxFlags::MNT_ID
            | StatxFlags::from_bits_retain(STATX_MNT_ID_UNIQUE);
        let status = rustix::fs::statx(image, "", AtFlags::EMPTY_PATH, wanted)?;
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let mut tag = format!("{VERSION} {} {}", boot.trim(), status.stx_mnt_id).into_bytes();
        tag.resize(TAG_BYTES, 0);
        // A copy of the directory has the same replica id, but another image.
        let (major, minor, inode) = (status.stx_dev_major, status.stx_dev_minor, status.stx_ino);
        let path = PathBuf::from(format!("/dev/shm/tercet-{replica}-{major}-{minor}-{inode}"));

        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = options.open(&path)?;
        if file.metadata()?.uid() != rustix::process::geteuid().as_raw() {
            return Err(io::Error::other(format!("{} belongs to another user", path.display())));
        }
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, PAGE_BYTES as u64)?;
        let tag = tag.try_into().expect("resized above");
        Ok(Self { map: SharedMap::new(&file, PAGE_BYTES)?, path, tag })
    }

    /// The last process's note, if it is of this boot and mount.
    pub(crate) fn inherited(&self) -> Option<Note> {
        let mut tag = [0; TAG_BYTES];
        self.map.copy_out(TAG_OFFSET, &mut tag);
        let [intact, started, applied, epoch, generation] =
            std::array::from_fn(|index| self.map.word(index * 8).load(Ordering::Acquire));
        let standing =
            Standing { applied: Seq(applied), started: Seq(started), intact: intact == 1 };
        (tag == self.tag).then_some(Note { generation, epoch: Epoch(epoch), standing })
    }

    /// Writes the first note, and then vouches for it.
    pub(crate) fn claim(&self, note: Note) {
        self.write(note);
        self.map.copy_in(TAG_OFFSET, &self.tag);
    }

    /// A kill can come between any two words. The epoch changes after the counters that start again
    /// with it, so that they are never read under the wrong one.
    pub(crate) fn write(&self, Note { generation, epoch, standing }: Note) {
        let words =
            [standing.intact.into(), standing.started.0, standing.applied.0, epoch.0, generation];
        for (index, word) in words.into_iter().enumerate() {
            self.map.word(index * 8).store(word, Ordering::Release);
        }
        // What the note announces must not be moved ahead of it.
        compiler_fence(Ordering::SeqCst);
    }

    pub(crate) fn remove(self) {
        _ = fs::remove_file(self.path);
    }
}
