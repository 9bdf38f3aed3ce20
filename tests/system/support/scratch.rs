//! A test's own directory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{major, minor};
use tempfile::TempDir;

const TMPFS_MAGIC: i64 = 0x0102_1994;

pub(crate) struct Scratch(TempDir);

impl Scratch {
    pub(crate) fn in_memory() -> Self {
        Self::under("/dev/shm")
    }

    /// `/tmp` is in memory on many systems, and the build directory's path may be too long for a
    /// socket.
    pub(crate) fn on_disk() -> Self {
        let scratch = Self::under("/var/tmp");
        assert_ne!(rustix::fs::statfs(scratch.0.path()).unwrap().f_type, TMPFS_MAGIC);
        scratch
    }

    fn under(parent: &str) -> Self {
        Self(tempfile::Builder::new().prefix("test-").tempdir_in(parent).unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> String {
        self.0.path().join(name).into_os_string().into_string().unwrap()
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        remove_notes(self.0.path());
    }
}

/// Removes what killed replicas under `path` left in shared memory, as a reboot would.
pub(crate) fn remove_notes(path: &Path) {
    let entries = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten();
    if !path.is_symlink() {
        entries(path).for_each(|entry| remove_notes(&entry.path()));
    }
    if let (Some("img"), Ok(image)) =
        (path.extension().and_then(|end| end.to_str()), path.metadata())
    {
        let suffix = format!("-{}-{}-{}", major(image.dev()), minor(image.dev()), image.ino());
        for note in entries("/dev/shm".as_ref()) {
            let name = note.file_name().to_string_lossy().into_owned();
            if name.starts_with("tercet-") && name.ends_with(&suffix) {
                _ = fs::remove_file(note.path());
            }
        }
    }
}

/// The part of a `relay.json` that is about its one volume.
pub(crate) fn only_volume(file: &mut serde_json::Value) -> &mut serde_json::Value {
    file["volumes"].as_object_mut().unwrap().values_mut().next().unwrap()
}
