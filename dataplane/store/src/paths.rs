//! The files of one replica: their names, durable changes to them, and whether they fit together.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::SeekFrom;
use tercet_protocol::{Epoch, Geometry, Record, VOLUME_BYTES_MAX};

use crate::backend::{data_after, read_pages};
use crate::device::Claim;
use crate::error::At;
use crate::file_system::overwrite_in_place;
use crate::zeros::find_data;
use crate::{Damage, StoreError, Superblock};

/// What a directory has under one volume's name.
#[derive(Clone, Debug)]
pub enum Holding {
    Nothing,
    /// A creation that was never completed by a promise. It holds no data, and may be repeated.
    Unused(Record),
    Volume(Record),
}

#[derive(Clone, Debug)]
pub(crate) struct Paths {
    /// A link to the device, if there is a claim.
    pub image: PathBuf,
    pub metadata: PathBuf,
    pub sums: PathBuf,
    /// Not `.log`, which tools that tidy up would take for text.
    pub log: PathBuf,
    pub claim: PathBuf,
    /// Names the cluster whose relay last opened the copy.
    pub cluster: PathBuf,
    /// Exists if the copy is thick.
    pub thick: PathBuf,
    /// Of its snapshots, by [`KeptFile`](crate::KeptFile).
    pub kept: [PathBuf; 3],
}

impl Paths {
    pub(crate) fn new(dir: &Path, volume: &str) -> Self {
        let [image, metadata, sums, log, claim, cluster, thick] =
            ["img", "meta", "sums", "redo", "device", "cluster", "thick"]
                .map(|ending| dir.join(format!("{volume}.{ending}")));
        let kept =
            ["snap", "snapmap", "snapnext"].map(|ending| dir.join(format!("{volume}.{ending}")));
        Self { image, metadata, sums, log, claim, cluster, thick, kept }
    }

    pub(crate) fn is_thick(&self) -> Result<bool, StoreError> {
        self.thick.try_exists().at(&self.thick, "stat")
    }

    /// Creates it empty, durably, if it is missing.
    pub(crate) fn open_sums(&self) -> Result<File, StoreError> {
        open_or_create(&self.sums, 0)
    }

    /// Opens the log, and creates it if it is missing. Each write to it is durable when it ends.
    pub(crate) fn open_log(&self) -> Result<File, StoreError> {
        open_or_create(&self.log, libc::O_DSYNC)
    }

    pub(crate) fn forget_thick(&self) -> Result<(), StoreError> {
        if self.is_thick()? { remove(&self.thick) } else { Ok(()) }
    }

    pub(crate) fn forget_snapshots(&self) -> Result<(), StoreError> {
        self.kept.iter().filter(|path| path.exists()).try_for_each(|path| remove(path))
    }

    /// The metadata goes last, as it tells a repeated deletion whose files these are.
    pub(crate) fn remove_all_but_image(&self) -> Result<(), StoreError> {
        self.forget_thick()?;
        self.forget_snapshots()?;
        remove(&self.cluster)?;
        remove(&self.log)?;
        remove(&self.sums)?;
        remove(&self.metadata)
    }

    pub(crate) fn superblock(&self) -> Result<Option<Superblock>, StoreError> {
        let metadata = open_if_present(&self.metadata)?;
        metadata.map(|metadata| read_superblock(&metadata, &self.metadata)).transpose()
    }

    pub(crate) fn holding(&self) -> Result<Holding, StoreError> {
        if let Some(claim) = Claim::read(&self.claim)? {
            return Ok(match self.superblock()?.filter(|_| claim.erasing == 0) {
                None => Holding::Nothing,
                Some(found) if found.record.promise.epoch == Epoch(0) => {
                    Holding::Unused(found.record)
                }
                Some(found) => Holding::Volume(found.record),
            });
        }
        let image = open_if_present(&self.image)?;
        let Some(Superblock { record, .. }) = self.superblock()? else {
            let problem = "it has no metadata beside it, so tercet did not create it or has lost \
                           track of it, and will not overwrite it; put the metadata back, or use \
                           another directory";
            return image
                .map_or(Ok(Holding::Nothing), |_| Err(StoreError::new(&self.image, problem)));
        };
        let is_blank = |image: &File| {
            // Space that is allocated and not written passes for data while it is in the page cache.
            _ = rustix::fs::fadvise(image, 0, None, rustix::fs::Advice::DontNeed);
            rustix::fs::seek(image, SeekFrom::Data(0)) == Err(rustix::io::Errno::NXIO)
        };
        match image {
            _ if record.promise.epoch == Epoch(0) && image.as_ref().is_none_or(is_blank) => {
                Ok(Holding::Unused(record))
            }
            Some(_) => Ok(Holding::Volume(record)),
            None => Err(StoreError::new(
                &self.image,
                "the image is missing, though its metadata is here; put it back, and never a blank one",
            )),
        }
    }

    /// Where the link leads.
    pub(crate) fn device(&self) -> Result<PathBuf, StoreError> {
        let action = "read the link to the replica's device (--device makes it again)";
        let target = fs::read_link(&self.image).at(&self.image, action)?;
        Ok(parent(&self.image).join(target))
    }

    pub(crate) fn check_claim(&self, claim: &Claim, record: &Record) -> Result<(), StoreError> {
        let problem = "it does not belong with the metadata beside it; put the right files back";
        claim.is_for(record).then_some(()).ok_or_else(|| StoreError::new(&self.claim, problem))
    }

    /// A growth that was cut short leaves zeros at the end, which need not be a hole.
    pub(crate) fn check_length(&self, image: &File, size_bytes: u64) -> Result<(), StoreError> {
        let actual_bytes = image.metadata().at(&self.image, "stat")?.len();
        let has_more = || {
            let mut data = data_after(image, size_bytes)?;
            while !data.is_empty() && find_data(image, data.clone())?.is_none() {
                data = data_after(image, data.end)?;
            }
            io::Result::Ok(!data.is_empty())
        };
        let advice = if actual_bytes < size_bytes {
            "put the whole image back"
        } else if has_more().at(&self.image, "read")? {
            "the rest is not zeros, so put back the metadata that belongs with this image"
        } else {
            return Ok(());
        };
        let problem =
            format!("it has {actual_bytes} bytes, but the volume has {size_bytes}; {advice}");
        Err(StoreError::new(&self.image, problem))
    }
}

/// The volumes that have a file with this ending, in order.
pub(crate) fn names_in(dir: &Path, ending: &str) -> Result<Vec<String>, StoreError> {
    let mut names = Vec::new();
    for entry in fs::read_dir(dir).at(dir, "list")? {
        let name = entry.at(dir, "list")?.file_name();
        names.extend(name.to_str().and_then(|name| name.strip_suffix(ending)).map(String::from));
    }
    names.sort();
    Ok(names)
}

/// It stops at the first that it finds.
pub(crate) fn has_image_files(dir: &Path) -> Result<bool, StoreError> {
    for entry in fs::read_dir(dir).at(dir, "list")? {
        let path = entry.at(dir, "list")?.path();
        if path.extension().is_some_and(|ending| ending == "img") && path.is_file() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn open_or_create(path: &Path, flags: i32) -> Result<File, StoreError> {
    if open_if_present(path)?.is_none() {
        install(path, false, |_| Ok(()))?;
    }
    File::options().read(true).write(true).custom_flags(flags).open(path).at(path, "open")
}

pub(crate) fn open_if_present(path: &Path) -> Result<Option<File>, StoreError> {
    match fs::symlink_metadata(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(cause).at(path, "open"),
        // Opening a pipe would block, and a dangling link is still somebody's.
        _ if !path.is_file() => Err(StoreError::new(path, Damage::Foreign)),
        _ => File::open(path).map(Some).at(path, "open"),
    }
}

pub(crate) fn read_superblock(metadata: &File, path: &Path) -> Result<Superblock, StoreError> {
    let mut bytes = [0; _];
    read_pages(metadata, 0, &mut bytes).at(path, "read")?;
    let is_standard = |Superblock { record, .. }: &Superblock| {
        record.geometry == Geometry::standard(record.geometry.size_bytes.min(VOLUME_BYTES_MAX))
    };
    let found = Superblock::newest(&bytes).map_err(|damage| StoreError::new(path, damage))?;
    Some(found).filter(is_standard).ok_or_else(|| StoreError::new(path, Damage::Foreign))
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(parent(path))?.sync_all()
}

fn temporary() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".tercet-");
    builder
}

/// Puts a whole file in place, durably. With `replace` false, an existing one is an error.
pub(crate) fn install(
    path: &Path,
    replace: bool,
    fill: impl FnOnce(&File) -> io::Result<()>,
) -> Result<(), StoreError> {
    let install = || {
        let file = temporary().tempfile_in(parent(path))?;
        overwrite_in_place(file.as_file());
        fill(file.as_file())?;
        file.as_file().sync_all()?;
        if replace { file.persist(path) } else { file.persist_noclobber(path) }?;
        sync_parent(path)
    };
    install().at(path, "write")
}

/// Replaces a whole file. After a power loss it may hold anything.
pub(crate) fn replace_unsynced(path: &Path, content: &[u8]) -> Result<(), StoreError> {
    let replace = || -> io::Result<()> {
        let mut file = temporary().tempfile_in(parent(path))?;
        io::Write::write_all(&mut file, content)?;
        file.persist(path)?;
        Ok(())
    };
    replace().at(path, "write")
}

/// Makes or replaces a symbolic link, durably.
pub(crate) fn link(path: &Path, target: &Path) -> Result<(), StoreError> {
    let link = || {
        let target = std::path::absolute(target)?;
        let make = |name: &Path| std::os::unix::fs::symlink(&target, name);
        temporary().make_in(parent(path), make)?.persist(path)?;
        sync_parent(path)
    };
    link().at(path, "make a link")
}

/// Durably, even if an earlier attempt got halfway.
pub(crate) fn remove(path: &Path) -> Result<(), StoreError> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause),
        _ => sync_parent(path),
    }
    .at(path, "remove")
}
