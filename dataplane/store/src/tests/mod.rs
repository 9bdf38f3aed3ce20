//! Growth and deletion on real files and loop devices, with the states that a crash leaves.

mod full;
mod idle;
mod many;
mod operations;
mod rig;
mod thick;
mod watching;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use tempfile::{NamedTempFile, TempDir};
use tercet_memory::Arena;
use tercet_protocol::{Epoch, Geometry, Record, ReplicaId, Space, VolumeId};
use tercet_scheduler::Waker;

use super::*;
use crate::directory::retry_within;

const MIB: u64 = 1 << 20;
const NAME: &str = "vol0";
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

fn skip(lacking: &str) {
    _ = writeln!(io::stderr(), "\n!!! SKIPPED a test of the store: no use of {lacking} !!!");
}

fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

fn new_record(size_bytes: u64) -> Record {
    let [volume, replica] = [(); 2].map(|()| fastrand::u128(..).to_le_bytes());
    let members = [ReplicaId(replica)].into_iter().collect();
    Record::new(VolumeId(volume), ReplicaId(replica), Geometry::standard(size_bytes), members)
}

fn settings() -> OpenSettings {
    let limits = DirtyLimits { max_bytes: 1 << 30, quiet: Duration::from_secs(10) };
    let waker = std::sync::Arc::new(Waker::new().unwrap());
    let core = CoreIo::new(waker, Arena::for_client().unwrap().region().clone());
    OpenSettings { kind: StoreKind::Auto, limits, pool_bytes: MIB, core }
}

fn open(directory: &Directory) -> Result<OpenVolume, StoreError> {
    directory.open(NAME, settings())
}

/// A replica that has been opened, and has promised.
fn create_used(directory: &Directory, size_bytes: u64) -> Record {
    let mut record = new_record(size_bytes);
    directory.create(NAME, record.clone()).unwrap();
    open(directory).unwrap();
    let paths = paths::Paths::new(directory.path(), NAME);
    let (mut next, mut batch) =
        (paths.superblock().unwrap().unwrap().successor(), Batch::default());
    record.promise.epoch = Epoch(1);
    next.record = record.clone();
    next.write_to(&mut batch);
    backend::write_durably(&writable(&paths.metadata), &batch).unwrap();
    record
}

fn writable(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

fn has_note(record: &Record) -> bool {
    let start = format!("tercet-{}", record.replica);
    let mut entries = fs::read_dir("/dev/shm").unwrap().flatten();
    entries.any(|entry| entry.file_name().to_string_lossy().starts_with(&start))
}

#[test]
fn room_that_was_never_used_may_be_written_zeros_but_nothing_else() {
    let (dir, size) = (scratch(), MIB + 512);
    let (directory, image) = (Directory::lock(dir.path()).unwrap(), dir.path().join("vol0.img"));
    let record = create_used(&directory, size);
    writable(&image).write_all_at(&[1; 512], MIB).unwrap();
    open(&directory).unwrap().room().make(4 * MIB).unwrap();
    assert_eq!(open(&directory).unwrap().room().bytes(), size);
    writable(&image).write_all_at(&vec![0; MIB as usize], 2 * MIB).unwrap();
    open(&directory).unwrap();
    writable(&image).write_all_at(&[1], 4 * MIB - 1).unwrap();
    assert!(open(&directory).unwrap_err().to_string().contains("the rest is not zeros"));

    directory.delete(NAME, VolumeId::default()).unwrap();
    assert!(image.exists() && has_note(&record));
    assert_eq!([(); 2].map(|()| directory.delete(NAME, record.volume).unwrap()), [true, false]);
    assert!(fs::read_dir(dir.path()).unwrap().count() == 0 && !has_note(&record));
}

struct Loop {
    path: PathBuf,
    backing: NamedTempFile,
}

impl Loop {
    fn new(size_bytes: u64) -> Option<Self> {
        let backing = NamedTempFile::new_in("/dev/shm").unwrap();
        backing.as_file().set_len(size_bytes).unwrap();
        let output =
            Command::new("/sbin/losetup").args(["-f", "--show"]).arg(backing.path()).output();
        let Some(output) = output.ok().filter(|output| output.status.success()) else {
            skip("a loop device");
            return None;
        };
        Some(Self { path: str::from_utf8(&output.stdout).unwrap().trim().into(), backing })
    }

    fn run(&self, flag: &str) -> bool {
        Command::new("/sbin/losetup").arg(flag).arg(&self.path).status().unwrap().success()
    }

    fn scribble(&self, offset: u64) {
        let device = writable(&self.path);
        device.write_all_at(&[7; 512], offset).and_then(|()| device.sync_data()).unwrap();
    }

    /// The pages that are not zeros.
    fn used_pages(&self) -> Vec<usize> {
        let bytes = fs::read(self.backing.path()).unwrap();
        let pages = bytes.chunks(4096).enumerate();
        pages.filter(|(_, page)| **page != [0; 4096]).map(|(index, _)| index).collect()
    }

    fn start(&self, dir: &TempDir, overwrite: bool) -> Directory {
        let directory = Directory::lock(dir.path()).unwrap();
        directory.use_device(NAME, &self.path, overwrite).unwrap();
        directory
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        self.run("--detach");
    }
}

#[test]
fn a_device_is_zeros_wherever_a_volume_grows_or_is_made_again() {
    let (Some(device), dir) = (Loop::new(2 * MIB), scratch()) else { return };
    let directory = device.start(&dir, false);
    let error = directory.create(NAME, new_record(2 * MIB + 512)).unwrap_err();
    assert!(error.to_string().contains("too small"), "{error}");
    let record = create_used(&directory, MIB);
    device.scribble(0);
    assert_eq!(device.used_pages(), [0, 511]);
    let room = open(&directory).unwrap().room();
    assert!(room.make(3 * MIB).unwrap_err().to_string().contains("too small"));
    room.make(2 * MIB).unwrap();
    assert_eq!(device.used_pages(), [0]);
    drop((room, directory));

    // What an enlarged device has gained is used only once it is zeros.
    device.backing.as_file().set_len(4 * MIB).unwrap();
    assert!(device.run("--set-capacity"));
    device.scribble(3 * MIB);
    open(&device.start(&dir, false)).unwrap().room().make(3 * MIB).unwrap_err();
    assert_eq!(device.used_pages(), [0, 511, 768]);
    let directory = device.start(&dir, true);
    open(&directory).unwrap().room().make(3 * MIB).unwrap();
    assert_eq!(device.used_pages(), [0, 1023]);

    directory.delete(NAME, record.volume).unwrap();
    let mut again = new_record(MIB);
    retry_within(Duration::from_secs(120), || directory.create(NAME, again.clone()).ok()).unwrap();
    assert!(device.used_pages().is_empty() && !has_note(&record));

    // A deletion that a crash cut short, after its first step.
    again = create_used(&directory, MIB);
    device.scribble(MIB - 512);
    live::forget(again.replica, &File::open(&device.path).unwrap());
    drop(directory);
    let claim = dir.path().join("vol0.device");
    let text = fs::read_to_string(&claim).unwrap().replace("erasing=0", &format!("erasing={MIB}"));
    fs::write(&claim, text).unwrap();
    let directory = device.start(&dir, false);
    assert!(matches!(directory.inspect(NAME), Ok(Holding::Nothing)));
    assert!(!dir.path().join("vol0.sums").exists());
    assert!(device.used_pages().is_empty());
    directory.create(NAME, new_record(4 * MIB)).unwrap();
}

#[test]
fn overwriting_spares_the_replica_of_another_directory() {
    let (Some(device), dir, mistyped) = (Loop::new(2 * MIB), scratch(), scratch()) else { return };
    let record = create_used(&device.start(&dir, false), MIB);
    live::forget(record.replica, &File::open(&device.path).unwrap());
    device.scribble(0);
    let other_directory = Directory::lock(mistyped.path()).unwrap();
    let error = other_directory.use_device(NAME, &device.path, true).unwrap_err().to_string();
    assert!(error.contains(&format!("it holds replica {}", record.replica)), "{error}");
    assert_eq!(device.used_pages(), [0, 511]);
}
