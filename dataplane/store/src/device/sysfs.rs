//! What the kernel knows of a block device.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{SeekFrom, major, minor, seek};

/// Names that outlast a reboot, the best first.
const NAMES: [&str; 8] = [
    "wwid",
    "device/wwid",
    "dm/uuid",
    "md/uuid",
    "serial",
    "device/serial",
    "dm/name",
    "loop/backing_file",
];

#[derive(Debug)]
pub(super) struct Probe {
    /// One line. Empty if it has no name that lasts.
    pub disk: String,
    pub bytes: u64,
}

impl Probe {
    pub(super) fn of(device: &File) -> io::Result<Self> {
        let (own, whole) = directories(device)?;
        let name = NAMES.iter().find_map(|name| Some(format!("{name} {}", read(&whole, name)?)));
        let starts = [read(&whole, "loop/offset"), read(&own, "start")];
        let starts = starts.into_iter().flatten().filter(|start| start != "0");
        let disk = name.map(|name| starts.fold(name, |name, start| format!("{name} at {start}")));
        Ok(Self { disk: disk.unwrap_or_default(), bytes: seek(device, SeekFrom::End(0))? })
    }
}

pub(super) fn is_read_only(device: &File) -> io::Result<bool> {
    Ok(read(&directories(device)?.0, "ro").is_some_and(|flag| flag != "0"))
}

/// Changes when the device is detached and attached again, and so may have lost its cache.
/// `diskseq` is from Linux 5.15. Before that, the driver's new directory has to tell.
pub(crate) fn attachment(device: &File) -> io::Result<(u64, u64)> {
    let (own, whole) = directories(device)?;
    let sequence = read(&whole, "diskseq").and_then(|text| text.parse().ok());
    let directory = whole.join("loop").metadata().or_else(|_| own.metadata())?;
    Ok((sequence.unwrap_or(0), directory.ino()))
}

/// Returns the device's sysfs directory, and its whole disk's.
fn directories(device: &File) -> io::Result<(PathBuf, PathBuf)> {
    let number = device.metadata()?.rdev();
    let link = format!("/sys/dev/block/{}:{}", major(number), minor(number));
    let own = fs::canonicalize(&link)
        .map_err(|cause| io::Error::new(cause.kind(), format!("{link}: {cause}")))?;
    let whole = if own.join("partition").exists() { own.join("..") } else { own.clone() };
    Ok((own, whole))
}

fn read(directory: &Path, name: &str) -> Option<String> {
    let bytes = fs::read(directory.join(name)).ok()?;
    Some(bytes.trim_ascii().escape_ascii().to_string()).filter(|text| !text.is_empty())
}
