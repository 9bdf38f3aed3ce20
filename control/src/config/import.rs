//! The file that `volume import` is given, and what the catalogue keeps of an unfinished import.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};
use serde::{Deserialize, Serialize};
use tercet_protocol::SECTOR_BYTES;

use super::{ReplicaAddress, check_volume_size};
use crate::support::boot_id;
use crate::support::refusal::{ErrorCode, Refusal, refusal, require};

/// Each format that QEMU converts: its name there, and the offset and bytes of its magic.
const DISK_FORMATS: [(&str, usize, &[u8]); 11] = [
    ("qcow", 0, b"QFI\xfb\0\0\0\x01"),
    ("qcow2", 0, b"QFI\xfb"),
    ("qed", 0, b"QED\0"),
    ("vmdk", 0, b"KDMV"),
    ("vmdk", 0, b"COWD"),
    ("vmdk", 0, b"# Disk DescriptorFile"),
    ("vhdx", 0, b"vhdxfile"),
    ("vpc", 0, b"conectix"),
    ("vdi", 64, b"\x7f\x10\xda\xbe"),
    ("parallels", 0, b"WithoutFreeSpace"),
    ("parallels", 0, b"WithouFreSpacExt"),
];
/// A VHD of fixed size is raw data, and then a sector that starts with this.
const VHD_FOOTER: &[u8] = b"conectix";
/// Each compressor's command, and its magic.
const COMPRESSORS: [(&str, &[u8]); 4] = [
    ("gzip", b"\x1f\x8b\x08"),
    ("xz", b"\xfd7zXZ\0"),
    ("zstd", b"\x28\xb5\x2f\xfd"),
    ("bzip2", b"BZh91AY&SY"),
];

/// How a refusal ends if the file is not this host's.
pub(crate) const ON_ANOTHER_HOST: &str = "is on another host";

/// An import that has begun.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Import {
    pub file: ImageFile,
    /// The volume began with one member, whose image is the file itself.
    pub is_in_place: bool,
    /// The members that the volume is to have, unless the cluster places `copies`.
    pub replicas: Vec<ReplicaAddress>,
    pub copies: Option<usize>,
}

/// A raw image, as the command has seen it. No process opens another file in its place, though
/// another host may have one of the same path. Only a caller who can see a file can describe it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageFile {
    /// Absolute, and without symbolic links.
    pub path: PathBuf,
    pub size_bytes: u64,
    /// The kernel draws this at each boot, so it tells one host from another.
    boot_id: String,
    device: u64,
    inode: u64,
    /// Seconds and nanoseconds.
    modified: (i64, i64),
}

impl ImageFile {
    /// Refuses a file that is no raw image of a volume's size, or that a program is writing to.
    pub fn examine(path: &Path) -> Result<Self> {
        Ok(Self::look(path)?.0)
    }

    /// Opens it for reading, if it is on this host and has not changed. This blocks.
    pub(crate) fn open(&self) -> Result<File> {
        let path = self.path.display();
        require!(boot_id()? == self.boot_id, InvalidArgument, "{path} {ON_ANOTHER_HOST}");
        let (found, file) = Self::look(&self.path)?;
        require!(found == *self, Conflict, "{path} has changed since the command began");
        Ok(file)
    }

    /// Whether both are the same file, whatever was written to it in between.
    pub(crate) fn is_same_file(&self, other: &Self) -> bool {
        (&self.path, self.inode, self.size_bytes) == (&other.path, other.inode, other.size_bytes)
    }

    /// Whether nothing was written to it between the two looks.
    pub(crate) fn is_as_old_as(&self, other: &Self) -> bool {
        self.modified == other.modified
    }

    fn look(given: &Path) -> Result<(Self, File)> {
        let look = || {
            let path = given.canonicalize()?;
            ensure!(path.to_str().is_some(), "its path is not UTF-8; rename it");
            let mut file = open_unused(&path)?;
            let (status, size_bytes) = (file.metadata()?, file.seek(SeekFrom::End(0))?);
            check_raw(&file, size_bytes, given)?;
            let (device, inode) = (status.dev(), status.ino());
            let modified = (status.mtime(), status.mtime_nsec());
            Ok((Self { path, size_bytes, boot_id: boot_id()?, device, inode, modified }, file))
        };
        let looked = look().map_err(|error| match Refusal::of(&error).code {
            ErrorCode::Other => ErrorCode::InvalidArgument.wrap()(error),
            _ => error,
        });
        looked.with_context(|| given.display().to_string())
    }
}

fn open_unused(path: &Path) -> Result<File> {
    let kind = fs::metadata(path)?.file_type();
    ensure!(kind.is_file() || kind.is_block_device(), "it is neither a file nor a block device");
    let in_use = || refusal!(InUse, "another program is using it; stop that one first");
    // O_EXCL fails on a device that is mounted.
    let flags = if kind.is_file() { OFlags::empty() } else { OFlags::EXCL };
    let file = match File::options().read(true).custom_flags(flags.bits() as i32).open(path) {
        Err(cause) if Errno::from_io_error(&cause) == Some(Errno::BUSY) => return Err(in_use()),
        opened => opened?,
    };
    // QEMU locks some bytes of each image that it has open.
    match fcntl_getlk(&file, &Flock::from(FlockType::WriteLock)) {
        Ok(Some(_)) => Err(in_use()),
        Ok(None) | Err(_) => Ok(file),
    }
}

fn check_raw(file: &File, size_bytes: u64, path: &Path) -> Result<()> {
    let sector = u64::from(SECTOR_BYTES);
    let read = |offset| {
        let mut bytes = vec![0; size_bytes.min(sector) as usize];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes)
    };
    let (head, tail, path) = (read(0)?, read(size_bytes.saturating_sub(sector))?, quoted(path));
    let has = |offset, magic| head.get(offset..).is_some_and(|rest: &[u8]| rest.starts_with(magic));
    let format = DISK_FORMATS.iter().find(|(_, offset, magic)| has(*offset, *magic));
    if let Some(format) = format.map(|it| it.0).or(tail.starts_with(VHD_FOOTER).then_some("vpc")) {
        bail!(
            "it is a {format} image, and only raw ones can be imported; convert it first, with \
             `qemu-img convert -f {format} -O raw {path} NEW.raw`"
        );
    } else if let Some((tool, _)) = COMPRESSORS.iter().find(|(_, magic)| has(0, *magic)) {
        bail!("it is compressed; unpack it first, with `{tool} -dc < {path} > NEW.raw`");
    }
    ensure!(size_bytes > 0, "it is empty");
    ensure!(
        size_bytes.is_multiple_of(sector),
        "its {size_bytes} bytes are not whole sectors; if it is complete, pad it with zeros, with \
         `truncate -s %{sector} {path}`"
    );
    check_volume_size(size_bytes)
}

/// The path as one word of a shell, which no command takes for a flag.
fn quoted(path: &Path) -> String {
    let text = Path::new(if path.to_string_lossy().starts_with('-') { "." } else { "" }).join(path);
    format!("'{}'", text.to_string_lossy().replace('\'', r"'\''"))
}
