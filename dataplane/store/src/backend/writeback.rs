//! Whether a writeback has failed on a file system, by the record that `syncfs` keeps apart from
//! each file's.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

/// Before this Linux, `syncfs` succeeds whatever has failed.
const FIRST_RELEASE: [u32; 2] = [5, 8];

/// By device number. The kernel tells of a failure only through files that were opened before it
/// first did, so one image's check would hide it from the next one's.
static HAS_FAILED: Mutex<BTreeMap<u64, Arc<Mutex<bool>>>> = Mutex::new(BTreeMap::new());

/// Also fails if the kernel cannot tell.
pub(super) fn check(file: &File) -> io::Result<()> {
    if !keeps_record(&fs::read_to_string("/proc/sys/kernel/osrelease")?) {
        return Err(io::Error::other("this kernel keeps no record of failed writebacks"));
    }
    check_with(file.metadata()?.dev(), || Ok(rustix::fs::syncfs(file)?))
}

fn keeps_record(release: &str) -> bool {
    let numbers = release.split(|c: char| !c.is_ascii_digit());
    numbers.map_while(|number| number.parse::<u32>().ok()).ge(FIRST_RELEASE)
}

fn check_with(device: u64, sync: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    // A lock for each, so that a disk that hangs holds up no other.
    let record =
        HAS_FAILED.lock().expect("a panic aborts the process").entry(device).or_default().clone();
    let mut has_failed = record.lock().expect("a panic aborts the process");
    if *has_failed {
        return Err(io::Error::other("a writeback on this file system has failed"));
    }
    sync().inspect_err(|_| *has_failed = true)
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn an_old_kernel_is_not_believed() {
        for release in ["4.19.0-27-amd64", "5.4.0-216-generic", "5.7.19\n", ""] {
            assert!(!keeps_record(release), "{release}");
        }
        for release in ["5.8\n", "5.10.0-35-amd64", "6.1.0", "10.0-rc1"] {
            assert!(keeps_record(release), "{release}");
        }
    }

    #[test]
    fn a_failure_that_is_reported_once_counts_for_every_image_on_that_file_system() {
        let (sick, healthy) = (u64::MAX, u64::MAX - 1);
        check_with(sick, || Ok(())).unwrap();
        assert!(check_with(sick, || Err(Errno::IO.into())).is_err());
        assert!(check_with(sick, || Ok(())).is_err());
        check_with(healthy, || Ok(())).unwrap();
    }
}
