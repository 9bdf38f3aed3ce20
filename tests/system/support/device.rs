//! ext4 on a block device that a test can hang, break or cut the power to. Only in the lab.

use std::fs;

use super::scratch::Scratch;
use super::tools::run;

const SECTORS: u64 = 128 << 10;

pub(crate) struct Device {
    name: String,
    backing: String,
    mount: String,
}

impl Device {
    /// Mounted at `mount` in `scratch`. `features` are for mkfs.
    pub(crate) fn new(scratch: &Scratch, mount: &str, features: &str) -> Self {
        let name = mount.replace('/', "-");
        let (file, mount) = (scratch.path(&format!("{name}.disk")), scratch.path(mount));
        fs::create_dir_all(&mount).unwrap();
        fs::File::create(&file).unwrap().set_len(SECTORS * 512).unwrap();
        run("modprobe", &["-a", "loop", "dm-flakey", "crc32c_generic", "ext4"]);
        run("mkfs.ext4", &["-q", "-b", "4096", "-O", features, "-E", "lazy_itable_init=0", &file]);
        let backing = run("losetup", &["--find", "--show", &file]).trim().to_owned();
        // Other tests have used this kernel before.
        let name = format!("{name}-{}", std::process::id());
        let device = Self { name, backing, mount };
        device.dmsetup("create", &["--table", &device.table("linear", "")]);
        run("dmsetup", &["mknodes"]);
        device.mount();
        device
    }

    fn dmsetup(&self, command: &str, flags: &[&str]) {
        run("dmsetup", &[&["--noudevsync", command, &self.name], flags].concat());
    }

    fn table(&self, target: &str, options: &str) -> String {
        format!("0 {SECTORS} {target} {} 0 {options}", self.backing)
    }

    fn switch_to(&self, table: &str) {
        self.dmsetup("load", &["--table", table]);
        drop(self.hang());
    }

    fn mount(&self) {
        run("mount", &[&format!("/dev/mapper/{}", self.name), &self.mount]);
    }

    /// Until the result is dropped. A process that waits for the device cannot be killed, so a test
    /// that fails meanwhile would otherwise never end.
    #[must_use]
    pub(crate) fn hang(&self) -> Hang<'_> {
        self.dmsetup("suspend", &["--nolockfs"]);
        Hang(self)
    }

    pub(crate) fn fail_writes(&self) {
        self.switch_to(&self.table("flakey", "0 1 1 error_writes"));
    }

    /// From now on, writes seem to succeed and never land.
    pub(crate) fn cut_power(&self) {
        self.switch_to(&self.table("flakey", "0 1 1 drop_writes"));
    }

    pub(crate) fn mend(&self) {
        self.switch_to(&self.table("linear", ""));
    }

    /// Loses the page cache, and mends the device.
    pub(crate) fn remount(&self) {
        run("umount", &[&self.mount]);
        self.mend();
        self.mount();
    }
}

pub(crate) struct Hang<'a>(&'a Device);

impl Drop for Hang<'_> {
    fn drop(&mut self) {
        self.0.dmsetup("resume", &[]);
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            run("umount", &["--lazy", &self.mount]);
        }
    }
}
