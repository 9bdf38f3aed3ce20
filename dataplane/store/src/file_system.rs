//! File systems that write every change to a new place.

use std::fs::File;

use rustix::fs::{IFlags, fstatfs, ioctl_getflags, ioctl_setflags};

const BTRFS: u32 = 0x9123_683e;
const BCACHEFS: u32 = 0xca45_1a4e;
const ZFS: u32 = 0x2fc1_2fc1;

fn kind(file: &File) -> Option<u32> {
    fstatfs(file).ok().map(|status| status.f_type as u32)
}

/// Whether even an overwrite needs new space.
pub(crate) fn copies_on_write(file: &File) -> bool {
    match kind(file) {
        Some(BTRFS) => !ioctl_getflags(file).is_ok_and(|flags| flags.contains(IFlags::NOCOW)),
        kind => matches!(kind, Some(BCACHEFS | ZFS)),
    }
}

/// Asks btrfs to overwrite a file in place, so that it does not fragment without end, and can be
/// written on a full disk. It works only on an empty file, and a refusal costs only those.
pub(crate) fn overwrite_in_place(file: &File) {
    if kind(file) == Some(BTRFS) {
        _ = ioctl_getflags(file).and_then(|flags| ioctl_setflags(file, flags | IFlags::NOCOW));
    }
}
