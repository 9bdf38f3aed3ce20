//! A host's sysfs, procfs and /dev, under any root.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use crate::config::Cores;

pub(super) struct Machine {
    root: PathBuf,
    /// Why no io_uring can be opened. The files can only explain that.
    pub uring_error: Option<String>,
}

impl Machine {
    pub(super) fn at(root: impl Into<PathBuf>, uring_error: Option<String>) -> Self {
        Self { root: root.into(), uring_error }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    pub(super) fn read(&self, path: &str) -> Option<String> {
        Some(fs::read_to_string(self.path(path)).ok()?.trim().into())
    }

    pub(super) fn number(&self, path: &str) -> Option<u64> {
        self.read(path)?.parse().ok()
    }

    /// The first word after `label`, on the line that starts with it.
    pub(super) fn field(&self, path: &str, label: &str) -> Option<String> {
        let text = self.read(path)?;
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next().map(Into::into)
    }

    /// The names in a directory, with 2 before 10.
    pub(super) fn list(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(path)).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.flat_map(|entry| entry.file_name().into_string()).collect();
        names.sort_by(|left, right| (left.len(), left).cmp(&(right.len(), right)));
        names
    }

    /// The name of the file that a path leads to, through any links.
    pub(super) fn target_name(&self, path: &Path) -> Option<String> {
        let target = self.path(std::path::absolute(path).ok()?.to_str()?).canonicalize().ok()?;
        Some(target.file_name()?.to_str()?.into())
    }

    pub(super) fn may_use(&self, path: &str) -> std::io::Result<()> {
        Ok(access(self.path(path), Access::READ_OK | Access::WRITE_OK)?)
    }

    pub(super) fn has_capability(&self, bit: u32) -> bool {
        let mask = self.field("/proc/self/status", "CapEff:");
        mask.and_then(|mask| u64::from_str_radix(&mask, 16).ok())
            .is_some_and(|mask| mask >> bit & 1 == 1)
    }
}

/// Parses a list of CPUs in the kernel's form, such as `0,2-3`.
pub(super) fn cpu_list(text: Option<String>) -> Vec<usize> {
    match text.map(|text| text.parse()) {
        Some(Ok(Cores::Cpus(cpus))) => cpus,
        _ => Vec::new(),
    }
}
