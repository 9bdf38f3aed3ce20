//! Small file systems for replicas. Use them within `with_loop_devices`.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use super::lab;
use super::loop_device::Loop;
use super::scratch::{Scratch, remove_notes};
use super::tools::run;
use super::until;

/// Keep it until its replica has ended.
pub(crate) struct Mount {
    pub path: String,
    _device: Option<Loop>,
    _scratch: Scratch,
}

impl Mount {
    pub(crate) fn tmpfs(bytes: usize) -> Self {
        Self::new(Scratch::in_memory(), &["-t", "tmpfs", "-o", &format!("size={bytes}"), "small"])
    }

    pub(crate) fn ext4(bytes: usize) -> Self {
        Self::on_a_loop_device(bytes, Self::format)
    }

    /// `None` if the kernel lacks it.
    pub(crate) fn btrfs(bytes: usize) -> Option<Self> {
        _ = Command::new("modprobe").args(["--quiet", "btrfs"]).status();
        fs::read_to_string("/proc/filesystems").unwrap().contains("btrfs").then(|| {
            Self::on_a_loop_device(bytes, |scratch, device| {
                run("mkfs.btrfs", &["-q", device]);
                Self::new(scratch, &[device])
            })
        })
    }

    fn on_a_loop_device(bytes: usize, format: impl FnOnce(Scratch, &str) -> Self) -> Self {
        let scratch = Scratch::in_memory();
        let backing = scratch.path("disk");
        fs::File::create(&backing).unwrap().set_len(bytes as u64).unwrap();
        let device = Loop::attach(backing, "512");
        let mut mount = format(scratch, &device.path);
        mount._device = Some(device);
        mount
    }

    pub(crate) fn ext4_on(device: &str) -> Self {
        Self::format(Scratch::in_memory(), device)
    }

    /// With inodes for many volumes.
    pub(crate) fn roomy_ext4_on(device: &str) -> Self {
        Self::format_with_inodes(Scratch::in_memory(), device, "256")
    }

    /// Every write to it waits until the result is dropped.
    #[must_use]
    pub(crate) fn freeze(&self) -> Frozen<'_> {
        run("fsfreeze", &["--freeze", &self.path]);
        Frozen(self)
    }

    pub(crate) fn xfs_on(device: &str) -> Self {
        if lab::is_inside() {
            run("modprobe", &["-a", "crc32c_generic", "xfs"]);
        }
        run("mkfs.xfs", &["-q", "-K", device]);
        Self::new(Scratch::in_memory(), &[device])
    }

    /// As a reboot would. Nothing of it is in use, but for a dead process's last I/O.
    pub(crate) fn remount(&self, device: &str, meanwhile: impl FnOnce()) {
        remove_notes(self.path.as_ref());
        until("the unmount", || {
            Command::new("umount").arg(&self.path).output().unwrap().status.success().then_some(())
        });
        meanwhile();
        run("mount", &[device, &self.path]);
    }

    fn format(scratch: Scratch, device: &str) -> Self {
        Self::format_with_inodes(scratch, device, "64")
    }

    fn format_with_inodes(scratch: Scratch, device: &str, inodes: &str) -> Self {
        if lab::is_inside() {
            run("modprobe", &["-a", "crc32c_generic", "ext4"]);
        }
        run("mkfs.ext4", &["-q", "-b", "4096", "-N", inodes, "-E", "nodiscard", device]);
        Self::new(scratch, &[device])
    }

    fn new(scratch: Scratch, source: &[&str]) -> Self {
        let path = scratch.path("mount");
        fs::create_dir(&path).unwrap();
        run("mount", &[source, &[&path]].concat());
        Self { path, _device: None, _scratch: scratch }
    }
}

pub(crate) struct Frozen<'a>(&'a Mount);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        run("fsfreeze", &["--unfreeze", &self.0.path]);
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        remove_notes(self.path.as_ref());
        _ = Command::new("umount").args(["--lazy", &self.path]).status();
    }
}

/// A cluster's directory, in which each replica has one of these mounts.
pub(crate) fn scratch_on(mounts: &[Mount]) -> Scratch {
    let scratch = Scratch::in_memory();
    for (index, mount) in mounts.iter().enumerate() {
        symlink(&mount.path, scratch.path(&format!("replica-{index}"))).unwrap();
    }
    scratch
}
