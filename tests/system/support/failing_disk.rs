//! A block device with sectors that fail to read until they are written again, as a disk's do,
//! and with a cache that loses its power.
//!
//! It is a loop device over one FUSE file, whose bytes a thread of the test keeps in memory. The
//! messages are those of the kernel's `include/uapi/linux/fuse.h`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rustix::io::Errno;

use super::loop_device::{Loop, with_loop_devices};
use super::model::SECTOR;
use super::scratch::Scratch;
use super::tools::{have, run};
use super::{lab, skip};

const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const STATFS: u32 = 17;
const RELEASE: u32 = 18;
const FSYNC: u32 = 20;
const FLUSH: u32 = 25;
const INIT: u32 = 26;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;
const FALLOCATE: u32 = 43;

const REQUEST_HEADER_BYTES: usize = 40;
const WRITE_HEADER_BYTES: usize = 40;
const WRITE_BYTES_MAX: usize = 128 << 10;
const BIG_WRITES: u32 = 1 << 5;
const OPEN_DIRECT_IO: u32 = 1;

pub(crate) fn with_failing_disks(body: impl FnOnce()) {
    with_loop_devices(|| {
        if lab::is_inside() {
            run("modprobe", &["fuse"]);
        }
        match File::options().write(true).open("/dev/fuse") {
            Err(cause) => skip(&format!("/dev/fuse cannot be opened: {cause}")),
            Ok(_) if have(&["mkfs.ext4"]) => body(),
            Ok(_) => {}
        }
    });
}

#[derive(Default)]
struct Surface {
    bytes: Vec<u8>,
    /// The offsets of the unreadable sectors.
    bad: BTreeSet<usize>,
    /// Those of the sectors that fail writes.
    unwritable: BTreeSet<usize>,
    failed_reads: usize,
    /// How long a read takes to fail. Nothing else is served meanwhile.
    delay: Duration,
    /// What each write since the last flush has replaced, at its offset.
    unflushed: Vec<(usize, Vec<u8>)>,
    is_off: bool,
}

impl Surface {
    fn answer(&mut self, opcode: u32, body: &[u8]) -> Result<Vec<u8>, Errno> {
        let words = |words: &[u32]| words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let padded = |mut reply: Vec<u8>, length| {
            reply.resize(length, 0);
            Ok(reply)
        };
        let range = |length: usize| {
            let offset = u64::from_ne_bytes(field(body, 8)) as usize;
            offset..self.bytes.len().min(offset + length)
        };
        let transfer = || range(u32::from_ne_bytes(field(body, 16)) as usize);
        match opcode {
            READ | WRITE | FALLOCATE | FSYNC if self.is_off => Err(Errno::IO),
            INIT => padded(words(&[7, 28, 0, BIG_WRITES, 0, WRITE_BYTES_MAX as u32]), 64),
            GETATTR => {
                // How long it stays valid, then the inode, its size, its blocks and its times.
                let numbers = [u32::MAX.into(), 0, 1, self.bytes.len() as u64, 0, 0, 0, 0];
                let rest: Vec<u8> = words(&[0, 0, 0, libc::S_IFREG | 0o600, 1]);
                padded([numbers.map(u64::to_ne_bytes).as_flattened(), &rest].concat(), 104)
            }
            OPEN => Ok(words(&[0, 0, OPEN_DIRECT_IO, 0])),
            READ if self.bad.range(transfer()).next().is_some() => {
                self.failed_reads += 1;
                std::thread::sleep(self.delay);
                Err(Errno::IO)
            }
            READ => Ok(self.bytes[transfer()].into()),
            WRITE if self.unwritable.range(transfer()).next().is_some() => Err(Errno::IO),
            WRITE => {
                let data = &body[WRITE_HEADER_BYTES..];
                self.renew(transfer()).copy_from_slice(data);
                Ok(words(&[data.len() as u32, 0]))
            }
            // The loop driver asks only for holes and zeros.
            FALLOCATE => {
                let range = range(u64::from_ne_bytes(field(body, 16)) as usize);
                if self.unwritable.range(range.clone()).next().is_some() {
                    return Err(Errno::IO);
                }
                self.renew(range).fill(0);
                Ok(Vec::new())
            }
            STATFS => padded(words(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 4096, 255, 4096]), 80),
            FSYNC => {
                self.unflushed.clear();
                Ok(Vec::new())
            }
            RELEASE | FLUSH => Ok(Vec::new()),
            _ => Err(Errno::NOSYS),
        }
    }

    fn renew(&mut self, range: Range<usize>) -> &mut [u8] {
        self.bad.retain(|sector| !range.contains(sector));
        self.unflushed.push((range.start, self.bytes[range.clone()].into()));
        &mut self.bytes[range]
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    bytes[offset..][..N].try_into().unwrap()
}

/// Until the file is unmounted and closed.
fn serve(mut kernel: File, surface: &Mutex<Surface>) {
    let mut buffer = vec![0; 2 * WRITE_BYTES_MAX];
    loop {
        let request = match kernel.read(&mut buffer) {
            Ok(length) => &buffer[..length],
            Err(cause) if cause.kind() == std::io::ErrorKind::Interrupted => continue,
            Err(_) => return,
        };
        let opcode = u32::from_ne_bytes(field(request, 4));
        if matches!(opcode, FORGET | INTERRUPT | BATCH_FORGET) {
            continue;
        }
        // A test that fails during a hang leaves the lock poisoned, and its files are still in use.
        let answer = surface
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .answer(opcode, &request[REQUEST_HEADER_BYTES..]);
        let (error, body) =
            answer.map_or_else(|error| (-error.raw_os_error(), Vec::new()), |body| (0, body));
        let (length, unique) = (16 + body.len() as u32, &request[8..16]);
        // It fails if the request was interrupted meanwhile.
        _ = kernel
            .write(&[&length.to_ne_bytes()[..], &error.to_ne_bytes(), unique, &body].concat());
    }
}

pub(crate) struct FailingDisk {
    pub device: Loop,
    surface: Arc<Mutex<Surface>>,
    _scratch: Scratch,
}

impl FailingDisk {
    pub(crate) fn new(bytes: usize) -> Self {
        Self::with_sectors(bytes, "512")
    }

    pub(crate) fn with_sectors(bytes: usize, sector_bytes: &str) -> Self {
        let scratch = Scratch::in_memory();
        let file = scratch.write("disk", "");
        let kernel = File::options().read(true).write(true).open("/dev/fuse").unwrap();
        let options = "fd=0,rootmode=100000,user_id=0,group_id=0";
        let mut mount = Command::new("mount");
        mount.args(["--internal-only", "--no-mtab", "-t", "fuse", "-o", options, "failing", &file]);
        let mut mounting = mount.stdin(kernel.try_clone().unwrap()).spawn().unwrap();
        let surface = Surface { bytes: vec![0; bytes], ..Surface::default() };
        let surface = Arc::new(Mutex::new(surface));
        assert!(mounting.wait().unwrap().success());
        let served = surface.clone();
        std::thread::spawn(move || serve(kernel, &served));
        // Older loop drivers take the size that the kernel has last been told.
        assert_eq!(std::fs::metadata(&file).unwrap().len(), bytes as u64);
        let device = Loop::attach(file.clone(), sector_bytes);
        // The loop device keeps it open, and nothing is left mounted if the test is killed.
        run("umount", &["--lazy", &file]);
        Self { device, surface, _scratch: scratch }
    }

    /// Where the one sector with these bytes is, which a file system may have put anywhere.
    pub(crate) fn find(&self, sector: &[u8]) -> Option<usize> {
        let surface = self.surface.lock().unwrap();
        surface.bytes.chunks(SECTOR).position(|other| other == sector).map(|index| index * SECTOR)
    }

    /// Each sector that was written since the last flush keeps that with this probability.
    pub(crate) fn cut_power(&self, survival: f64) {
        let Surface { bytes, unflushed, is_off, .. } = &mut *self.surface.lock().unwrap();
        *is_off = true;
        let mut kept = BTreeSet::new();
        for (offset, old) in unflushed.drain(..).rev() {
            for (offset, old) in (offset..).step_by(SECTOR).zip(old.chunks(SECTOR)) {
                if kept.contains(&offset) || fastrand::f64() < survival {
                    kept.insert(offset);
                } else {
                    bytes[offset..][..old.len()].copy_from_slice(old);
                }
            }
        }
    }

    /// Only while nothing is mounted on it.
    pub(crate) fn restore_power(&self) {
        run("blockdev", &["--flushbufs", &self.device.path]);
        self.surface.lock().unwrap().is_off = false;
    }

    /// It answers nothing until the result is dropped.
    #[must_use]
    pub(crate) fn hang(&self) -> impl Sized {
        self.surface.lock().unwrap()
    }

    pub(crate) fn spoil(&self, offset: usize) {
        self.surface.lock().unwrap().bad.insert(offset);
    }

    pub(crate) fn forbid_writes(&self, offset: usize) {
        self.surface.lock().unwrap().unwritable.insert(offset);
    }

    pub(crate) fn delay_failures(&self, delay: Duration) {
        self.surface.lock().unwrap().delay = delay;
    }

    pub(crate) fn has_bad_sectors(&self) -> bool {
        !self.surface.lock().unwrap().bad.is_empty()
    }

    pub(crate) fn failed_reads(&self) -> usize {
        self.surface.lock().unwrap().failed_reads
    }
}
