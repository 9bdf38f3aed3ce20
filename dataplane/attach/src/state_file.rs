//! Keeps the client's identity for the next process, while a guest or program uses the disk.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::{Mode, OFlags};
use tercet_client::Identity;

/// Each store is one write of this length, so a process that is killed leaves the old text or the new.
const FILE_BYTES: usize = 4096;

/// The boot's id on one line, and the identity on the next. It is never synced, since whatever used
/// the disk does not outlive the boot. Its lock keeps out a second process.
#[derive(Debug)]
pub(crate) struct StateFile {
    file: File,
    path: PathBuf,
    boot: String,
}

impl StateFile {
    pub(crate) fn lock(path: PathBuf) -> Result<Self> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR);
        let file = File::from(file.with_context(|| path.display().to_string())?);
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another `tercet attach` is running, and has locked {}", path.display())
            }
            locked => locked.with_context(|| format!("locking {}", path.display()))?,
        }
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
        Ok(Self { file, path, boot: boot.context("reading the boot's id")? })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn load(&self) -> Result<Option<Identity>> {
        let load = || {
            let mut bytes = [0; FILE_BYTES];
            let length = self.file.read_at(&mut bytes, 0)?;
            let text = bytes[..length].strip_prefix(self.boot.as_bytes());
            anyhow::Ok(text.map(|text| String::from_utf8_lossy(text).parse()).transpose()?)
        };
        load().with_context(|| self.path.display().to_string())
    }

    /// Whether an earlier process, or session, has left with the disk in use.
    pub(crate) fn is_in_use(&self) -> Result<bool> {
        Ok(self.load()?.is_some())
    }

    pub(crate) fn store(&self, identity: Option<Identity>) -> Result<()> {
        match identity {
            Some(identity) => {
                let mut text = format!("{}{identity}", self.boot).into_bytes();
                text.resize(text.len().max(FILE_BYTES), b'\n');
                self.file.write_all_at(&text, 0)
            }
            None => self.file.set_len(0),
        }
        .with_context(|| format!("writing {}", self.path.display()))
    }

    pub(crate) fn remove_if_unused(&self) {
        if matches!(self.is_in_use(), Ok(false)) {
            _ = fs::remove_file(&self.path);
        }
    }
}
