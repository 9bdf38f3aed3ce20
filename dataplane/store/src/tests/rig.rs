//! A real disk without a store's rules above it, and small file systems to fill.

use std::os::unix::fs::MetadataExt;

use tercet_memory::{Arena, Buffer, POOL_BYTES_MIN, Pool};
use tercet_protocol::{Blocks, CHUNK_BYTES};

use super::*;

pub(super) const BLOCK: usize = 4096;
pub(super) const CHUNK: usize = CHUNK_BYTES as usize;
pub(super) const RESERVE_BYTES: u64 = 4 * MIB;

/// The kinds of store that this machine allows.
pub(super) fn kinds() -> Vec<StoreKind> {
    let uring = probe_uring().map(|()| StoreKind::Uring).inspect_err(|_| skip("io_uring"));
    [StoreKind::Mmap, StoreKind::Threads].into_iter().chain(uring).collect()
}

#[track_caller]
pub(super) fn until(what: &str, holds: impl Fn() -> bool) {
    assert!(
        retry_within(WAIT_TIMEOUT, || holds().then_some(())).is_some(),
        "never saw that {what}"
    );
}

pub(super) fn allocated_bytes(path: &Path) -> u64 {
    path.metadata().unwrap().blocks() * 512
}

pub(super) struct Rig {
    store: Store<FileDisk>,
    ring: Option<Ring>,
    pub pool: Pool,
    pub room: Room,
    pub paths: paths::Paths,
}

impl Rig {
    pub(super) fn create(directory: &Directory, name: &str, kind: StoreKind, size: u64) -> Self {
        directory.create(name, new_record(size)).unwrap();
        Self::open(directory, name, kind)
    }

    pub(super) fn open(directory: &Directory, name: &str, kind: StoreKind) -> Self {
        let settings = OpenSettings { kind, pool_bytes: RESERVE_BYTES, ..settings() };
        let volume = directory.open(name, settings).unwrap();
        let (pool, room) = (Pool::new(Arena::new(POOL_BYTES_MIN).unwrap()), volume.room());
        let mut ring = None;
        let mut store = volume.attach(pool.clone(), &mut ring);
        store.disk_mut().remove_note();
        Self { store, ring, pool, room, paths: paths::Paths::new(directory.path(), name) }
    }

    pub(super) fn disk(&mut self) -> &mut FileDisk {
        self.store.disk_mut()
    }

    /// Lets go of the files, and waits until the monitor has closed them.
    pub(super) fn await_closed(&mut self) {
        self.run(|disk| disk.sync_image()).unwrap();
        self.disk().submit();
        self.disk().rest();
        until("the files are closed", || self.descriptors().is_empty());
    }

    /// The numbers of this process's descriptors for the copy's files.
    pub(super) fn descriptors(&self) -> Vec<String> {
        let stem = self.paths.image.with_extension("");
        let is_own = |entry: &fs::DirEntry| {
            fs::read_link(entry.path()).is_ok_and(|target| target.with_extension("") == stem)
        };
        let entries = fs::read_dir("/proc/self/fd").unwrap().flatten().filter(is_own);
        entries.map(|entry| entry.file_name().into_string().unwrap()).collect()
    }

    pub(super) fn next(&mut self) -> Finished<Buffer> {
        let deadline = std::time::Instant::now() + WAIT_TIMEOUT;
        loop {
            self.disk().submit();
            if let Some(ring) = &self.ring {
                ring.submit();
                ring.collect();
            }
            if let Some(finished) = self.disk().poll() {
                return finished;
            }
            assert!(std::time::Instant::now() < deadline, "an operation never finished");
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    /// Of an operation that returns data.
    pub(super) fn fetch(
        &mut self,
        start: impl FnOnce(&mut FileDisk) -> bool,
    ) -> io::Result<Vec<u8>> {
        assert!(start(self.disk()));
        self.next().result.map(|data| data.unwrap().to_vec())
    }

    pub(super) fn run(&mut self, start: impl FnOnce(&mut FileDisk)) -> io::Result<()> {
        start(self.disk());
        self.next().result.map(drop)
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let payload = self.pool.copy_of(bytes).unwrap();
        self.run(|disk| disk.write(0, offset as u64, payload))
    }

    pub(super) fn patch(
        &mut self,
        offset: usize,
        bytes: &[u8],
        write: Blocks,
        punch: Blocks,
    ) -> io::Result<()> {
        let payload = self.pool.copy_of(bytes).unwrap();
        self.run(|disk| disk.patch(0, offset as u64, payload, write, punch))
    }

    pub(super) fn read(&mut self, offset: usize, length: usize) -> io::Result<Vec<u8>> {
        self.fetch(|disk| disk.read(0, offset as u64, length as u32))
    }

    pub(super) fn reread(&mut self, offset: usize, length: usize) -> (Vec<u8>, Blocks) {
        assert!(self.disk().reread(0, offset as u64, length as u32));
        let Finished { result, unreadable, .. } = self.next();
        (result.unwrap().unwrap().to_vec(), unreadable)
    }

    pub(super) fn write_sums(
        &mut self,
        pages: impl IntoIterator<Item = u64>,
        byte: u8,
    ) -> io::Result<()> {
        let mut batch = Batch::default();
        pages.into_iter().for_each(|page| batch.push(page * BLOCK as u64, [byte; BLOCK]));
        self.run(|disk| disk.write_sums(&batch))
    }
}

/// A file system of its own.
pub(super) struct Mount {
    pub dir: TempDir,
    _backing: Option<NamedTempFile>,
}

impl Mount {
    pub(super) fn tmpfs(size_bytes: u64) -> Option<Self> {
        Self::new(&["-t", "tmpfs", "-o", &format!("size={size_bytes}"), "tmpfs"], None)
    }

    pub(super) fn ext4(size_bytes: u64, block_bytes: u32) -> Option<Self> {
        Self::formatted(size_bytes, "/sbin/mkfs.ext4", &["-q", "-b", &block_bytes.to_string()])
    }

    /// XFS and btrfs, where this machine has them. Neither can be much smaller.
    pub(super) fn others() -> impl Iterator<Item = Self> {
        let formats = [("/sbin/mkfs.xfs", 300), ("/sbin/mkfs.btrfs", 200)];
        formats.into_iter().filter_map(|(mkfs, size)| Self::formatted(size * MIB, mkfs, &["-q"]))
    }

    pub(super) fn ext4_on_large_sectors(size_bytes: u64) -> Option<Self> {
        let backing = NamedTempFile::new_in("/dev/shm").unwrap();
        backing.as_file().set_len(size_bytes).unwrap();
        attempt(Command::new("/sbin/mkfs.ext4").args(["-q", "-b4096"]).arg(backing.path()))?;
        let losetup = || Command::new("/sbin/losetup");
        let found = losetup().args(["--find", "--show", "-b4096"]).arg(backing.path()).output();
        let device = String::from_utf8(found.ok()?.stdout).unwrap();
        let mount = Self::new(&[device.trim()], Some(backing));
        // It goes once it is unmounted.
        attempt(losetup().args(["--detach", device.trim()]))?;
        mount
    }

    pub(super) fn formatted(size_bytes: u64, mkfs: &str, flags: &[&str]) -> Option<Self> {
        Self::formatted_in("/dev/shm".as_ref(), size_bytes, mkfs, flags)
    }

    pub(super) fn formatted_in(
        dir: &Path,
        size_bytes: u64,
        mkfs: &str,
        flags: &[&str],
    ) -> Option<Self> {
        let backing = NamedTempFile::new_in(dir).unwrap();
        backing.as_file().set_len(size_bytes).unwrap();
        let path = backing.path().to_str().unwrap().to_owned();
        attempt(Command::new(mkfs).args(flags).arg(&path))?;
        Self::new(&["-o", "loop", &path], Some(backing))
    }

    fn new(source: &[&str], backing: Option<NamedTempFile>) -> Option<Self> {
        let dir = scratch();
        attempt(Command::new("mount").args(source).arg(dir.path()))?;
        Some(Self { dir, _backing: backing })
    }

    /// Takes all that is free, and returns the file that holds it.
    pub(super) fn fill(&self) -> NamedTempFile {
        let mut file = NamedTempFile::new_in(self.dir.path()).unwrap();
        for length in [CHUNK, 1024, 1024] {
            while file.write_all(&vec![1; length]).is_ok() {}
            file.as_file().sync_all().unwrap();
        }
        file
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        _ = Command::new("umount").arg("--lazy").arg(self.dir.path()).status();
    }
}

fn attempt(command: &mut Command) -> Option<()> {
    let worked = command.output().is_ok_and(|output| output.status.success());
    if !worked {
        skip(&command.get_program().to_string_lossy());
    }
    worked.then_some(())
}
