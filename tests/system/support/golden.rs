//! Clusters as an earlier release left them. `tests/golden/README.md` describes each.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::Path;

use super::cluster::Cluster;
use super::loop_device::Loop;
use super::scratch::Scratch;
use super::tools::run;

const ARCHIVES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/51432ad");
/// The directory that the release ran in, which its stored addresses and disk names start with.
const OLD_ROOT: &str = "/var/tmp/tercet-golden/";
const FILES_WITH_PATHS: [&str; 4] =
    ["relay/relay.json", "etcd.keys", "replica-0/vol0.device", "replica-1/vol0.device"];

/// A cluster that no process of today's has seen yet.
pub(crate) struct Golden {
    pub scratch: Scratch,
    /// What each volume must read as.
    pub content: BTreeMap<String, Vec<u8>>,
}

impl Golden {
    pub(crate) fn unpack(name: &str, scratch: Scratch) -> Self {
        let (archive, root) = (format!("{ARCHIVES}/{name}.tar.gz"), scratch.path(""));
        run("tar", &["--extract", "--no-same-owner", "--file", &archive, "--directory", &root]);
        for file in FILES_WITH_PATHS.map(|file| scratch.path(file)) {
            if let Ok(text) = fs::read_to_string(&file) {
                fs::write(file, text.replace(OLD_ROOT, &root)).unwrap();
            }
        }
        let content = replay(&fs::read_to_string(scratch.path("written")).unwrap());
        Self { scratch, content }
    }

    /// Inverts one byte of a replica's image of `vol0`.
    pub(crate) fn rot(&self, replica: usize, offset: usize) {
        let path = self.scratch.path(&format!("replica-{replica}/vol0.img"));
        let (image, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
        image.read_exact_at(&mut byte, offset as u64).unwrap();
        image.write_all_at(&[!byte[0]], offset as u64).unwrap();
    }

    /// Gives the first two replicas of `devices` their disks. Keep these until the cluster is gone.
    pub(crate) fn attach_disks(&self) -> [Loop; 2] {
        [0, 1].map(|index| {
            let device = Loop::attach(self.scratch.path(&format!("disk-{index}")), "512");
            symlink(&device.path, self.scratch.path(&format!("replica-{index}/vol0.img"))).unwrap();
            device
        })
    }

    /// Starts every replica and the relay, and returns what each volume must read as.
    pub(crate) fn start(self, relay_flags: &[&str]) -> (Cluster, BTreeMap<String, Vec<u8>>) {
        let is_there =
            |index: &usize| Path::new(&self.scratch.path(&format!("replica-{index}"))).exists();
        let count = (0..).take_while(is_there).count();
        (Cluster::resume(self.scratch, count, relay_flags), self.content)
    }
}

/// Each line is a volume, an offset, a length, and the letter that was written or `-` for zeros.
/// Every volume has had its last sector written, so this also gives its size.
fn replay(written: &str) -> BTreeMap<String, Vec<u8>> {
    let mut volumes = BTreeMap::<String, Vec<u8>>::new();
    for line in written.lines() {
        let [volume, offset, length, mark] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line:?} is no write");
        };
        let [offset, length] = [offset, length].map(|number| number.parse::<usize>().unwrap());
        let content = volumes.entry(volume.into()).or_default();
        content.resize(content.len().max(offset + length), 0);
        for (sector, bytes) in (offset / 512..).zip(content[offset..][..length].chunks_mut(512)) {
            match mark {
                "-" => bytes.fill(0),
                _ => bytes.copy_from_slice(format!("{mark} {sector:013}\n").repeat(32).as_bytes()),
            }
        }
    }
    volumes
}
