//! What differs between the kinds of file system.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{IFlags, fstatfs, ioctl_getflags, ioctl_setflags, major, minor};

const BTRFS: u32 = 0x9123_683e;
const BCACHEFS: u32 = 0xca45_1a4e;
const EXT4: u32 = 0xef53;
const F2FS: u32 = 0xf2f5_2010;
const OVERLAY: u32 = 0x794c_7630;
const TMPFS: u32 = 0x0102_1994;
const XFS: u32 = 0x5846_5342;
const ZFS: u32 = 0x2fc1_2fc1;

fn kind(file: &File) -> Option<u32> {
    fstatfs(file).ok().map(|status| status.f_type as u32)
}

/// The kernel's name for a block device, under which `/sys/fs` lists its file system.
pub(crate) fn device_name(major: u32, minor: u32) -> Option<OsString> {
    Some(fs::read_link(format!("/sys/dev/block/{major}:{minor}")).ok()?.file_name()?.into())
}

pub(crate) fn is_in_memory(file: &File) -> bool {
    kind(file) == Some(TMPFS)
}

/// Whether a mapping is known to keep the very file that was opened, and so its `flock`. overlayfs maps
/// the file below instead.
pub(crate) fn mapping_keeps_lock(file: &File) -> bool {
    matches!(kind(file), Some(BCACHEFS | BTRFS | EXT4 | F2FS | TMPFS | XFS | ZFS))
}

/// Whether even an overwrite needs new space.
pub(crate) fn copies_on_write(file: &File) -> bool {
    match kind(file) {
        Some(BTRFS) => !ioctl_getflags(file).is_ok_and(|flags| flags.contains(IFlags::NOCOW)),
        kind => matches!(kind, Some(BCACHEFS | ZFS)),
    }
}

/// Whether a write sets the modification time before it ends, and by this host's clock.
pub(crate) fn has_prompt_times(file: &File) -> bool {
    matches!(kind(file), Some(BTRFS | EXT4 | F2FS | OVERLAY | TMPFS | XFS))
}

/// Whether `SEEK_DATA` is known to skip holes. Elsewhere all of a file may pass for data.
pub(crate) fn reports_holes(file: &File) -> bool {
    matches!(kind(file), Some(BCACHEFS | BTRFS | EXT4 | F2FS | OVERLAY | TMPFS | XFS | ZFS))
}

/// Whether a write into a hole sets space aside that no size or count of blocks shows.
pub(crate) fn preallocates_unseen(file: &File) -> bool {
    kind(file) == Some(EXT4)
}

/// Whether noting a file's time can wait for a journal's commit, even in a call that must not wait.
/// ext4 does that in each write, and in a read that notes the access.
pub(crate) fn times_wait_for_journal(file: &File) -> bool {
    let journal = || {
        let device = file.metadata().ok()?.dev();
        let name = device_name(major(device), minor(device))?;
        fs::read_to_string(Path::new("/sys/fs/ext4").join(name).join("journal_task")).ok()
    };
    kind(file) == Some(EXT4) && journal().is_none_or(|task| task.trim() != "<none>")
}

/// Asks btrfs to overwrite a file in place, so that it does not fragment without end, and can be
/// written on a full disk. It works only on an empty file, and a refusal costs only those.
///
/// XFS gets no extent size hint, since each scattered write would then allocate a whole extent.
pub(crate) fn overwrite_in_place(file: &File) {
    if kind(file) == Some(BTRFS) {
        _ = ioctl_getflags(file).and_then(|flags| ioctl_setflags(file, flags | IFlags::NOCOW));
    }
}
