//! Block devices that are backed by files.

use std::fs::{self, File};
use std::process::Command;

use super::lab;
use super::scratch::Scratch;
use super::tools::{have, run};

/// Here if this user may make loop devices, and otherwise in the lab.
pub(crate) fn with_loop_devices(body: impl FnOnce()) {
    if !have(&["losetup"]) {
        return;
    }
    if !lab::is_inside() && File::options().write(true).open("/dev/loop-control").is_ok() {
        return body();
    }
    lab::run(|| {
        run("modprobe", &["loop"]);
        body();
    });
}

pub(crate) struct Loop {
    pub path: String,
    pub backing: String,
}

impl Loop {
    pub(crate) fn new(disks: &Scratch, name: &str, content: &[u8], sector_bytes: &str) -> Self {
        Self::attach(disks.write(name, content), sector_bytes)
    }

    pub(crate) fn attach(backing: String, sector_bytes: &str) -> Self {
        let path = run("losetup", &["--find", "--show", "--sector-size", sector_bytes, &backing]);
        Self { path: path.trim().into(), backing }
    }

    pub(crate) fn content(&self) -> Vec<u8> {
        fs::read(&self.backing).unwrap()
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        _ = Command::new("/sbin/losetup").args(["--detach", &self.path]).status();
    }
}
