//! Thick copies, whose space stays reserved. Everything here blocks.
//!
//! The space is allocated and not written, so `SEEK_DATA` still skips it. `NAME.thick` says that no
//! hole may be punched.

use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::{Errno, retry_on_intr};
use tercet_protocol::{Geometry, ReplicaId};

use crate::backend::Files;
use crate::directory::lock_image;
use crate::error::At;
use crate::file_system::{copies_on_write, is_in_memory, reports_holes};
use crate::layout::{self, PAGE_BYTES};
use crate::mtime::Watch;
use crate::paths::Paths;
use crate::reserve::{MayLackRoom, Reserve};
use crate::sums::Pages;
use crate::zeros::{write_zeros, zero_file};
use crate::{Directory, Holding, LogLimits, StoreError};

/// A zeroing asks where the data is in steps of this size.
const ZEROING_STEP_BYTES: u64 = 1 << 20;

impl Directory {
    /// Reserves the space for all of a copy that has just been created, now and whenever it grows. If
    /// that fails, the copy stays thin. It may be repeated.
    pub fn make_thick(&self, volume: &str) -> Result<(), StoreError> {
        let paths = Paths::new(self.path(), volume);
        if paths.is_thick()? {
            return Ok(());
        }
        let Holding::Unused(record) = paths.holding()? else {
            return Err(StoreError::new(&paths.image, "only a new copy can be made thick"));
        };
        let mark = || self.install(&paths.thick, b"", true);
        if paths.claim.exists() {
            return mark();
        }
        let open = |path| OpenOptions::new().read(true).write(true).open(path).at(path, "open");
        let image = open(&paths.image)?;
        lock_image(&image, &paths.image)?;
        let (metadata, sums, log) = (open(&paths.metadata)?, paths.open_sums()?, paths.open_log()?);
        let size_bytes = record.geometry.size_bytes;
        let files = [&image, &metadata, &sums, &log];
        let made = allocate_all(self.reserve(), files, 0..size_bytes, &Watch::default())
            .and_then(|()| files.into_iter().try_for_each(File::sync_all))
            .at(&paths.image, &format!("reserve {size_bytes} bytes for a thick copy"))
            .and_then(|()| mark());
        // The image holds nothing yet.
        if made.is_err()
            && !paths.thick.exists()
            && image.metadata().is_ok_and(|it| it.blocks() > 0)
        {
            _ = zero_file(&image, 0..size_bytes.next_multiple_of(PAGE_BYTES), true);
            files.into_iter().for_each(free_beyond_end);
        }
        self.monitor().measure(&paths.image);
        made
    }

    /// Fails if the copy cannot grow to this size now. It changes nothing. An image never shrinks, so
    /// a growth that another member then refuses would keep the space of a thick copy for good.
    pub fn check_growth(&self, volume: &str, size_bytes: u64) -> Result<(), StoreError> {
        self.check_size(volume, size_bytes)?;
        let paths = Paths::new(self.path(), volume);
        if !paths.is_thick()? || paths.claim.exists() {
            return Ok(());
        }
        let check = || {
            if paths.image.metadata()?.len() >= size_bytes {
                return Ok(());
            }
            let lengths = lengths_for(size_bytes, is_in_memory(&File::open(self.path())?));
            let files = [&paths.image, &paths.metadata, &paths.sums, &paths.log];
            let lacking = files.into_iter().zip(lengths).map(|(path, length)| {
                length.saturating_sub(path.metadata().map_or(0, |it| it.blocks() * 512))
            });
            self.reserve().make_way_for(lacking.sum()).map(drop)
        };
        check().at(&paths.image, &format!("reserve {size_bytes} bytes for a thick copy"))
    }
}

impl Files {
    /// Reserves the part of a thick copy that may lack its space, up to its end. Hold the lock on the image's length.
    pub(crate) fn allocate_thick(&self, bytes: Range<u64>) -> io::Result<()> {
        let files = [&self.image, &self.metadata, &self.sums, self.log()?];
        allocate_all(&self.reserve, files, bytes, &self.mtime)
    }
}

/// The space that a thick copy's image, metadata, checksums and log take.
fn lengths_for(size_bytes: u64, is_in_memory: bool) -> [u64; 4] {
    let geometry = Geometry::standard(size_bytes);
    let last_page = Pages::new(ReplicaId::default(), geometry).place_of(geometry.chunks()).0;
    let records = if is_in_memory { 0 } else { 2 * LogLimits::STANDARD.half_bytes };
    [
        size_bytes,
        layout::stamps_offset(geometry.regions() - 1) + PAGE_BYTES,
        (last_page + 1) * PAGE_BYTES,
        records + PAGE_BYTES,
    ]
}

/// For the image, the metadata, the checksums and the log. No file's length changes. After a failure,
/// nothing beyond the image's end is kept.
fn allocate_all(
    reserve: &Reserve,
    files: [&File; 4],
    bytes: Range<u64>,
    times: &Watch,
) -> io::Result<()> {
    let refusal = |text| io::Error::new(ErrorKind::Unsupported, text);
    if copies_on_write(files[0]) {
        return Err(refusal(
            "this file system copies on write, so it cannot keep space for a file",
        ));
    }
    let lengths = lengths_for(bytes.end, is_in_memory(files[3]));
    let mut lacking = 0;
    for (file, length) in files.into_iter().zip(lengths) {
        lacking += length.saturating_sub(file.metadata()?.blocks() * 512);
    }
    let _turn = reserve.make_way_for(lacking)?;
    let allocate = |((file, length), start): ((&File, u64), u64)| match retry_on_intr(|| {
        fallocate(file, FallocateFlags::KEEP_SIZE, start, length - start)
    }) {
        Err(Errno::OPNOTSUPP) => Err(refusal("this file system cannot allocate space ahead")),
        result => Ok(result?),
    };
    times.while_growing(|| {
        // On tmpfs, a page that is allocated twice counts as data from then on.
        let allocated =
            files.into_iter().zip(lengths).zip([bytes.start, 0, 0, 0]).try_for_each(allocate);
        allocated.inspect_err(|_| free_beyond_end(files[0]))
    })
}

fn free_beyond_end(file: &File) {
    _ = file.metadata().and_then(|status| file.set_len(status.len()));
}

/// Makes a range zeros and keeps its space. What has never been written is left alone.
pub(crate) fn zero(image: &File, bytes: Range<u64>) -> io::Result<()> {
    if !reports_holes(image) {
        return zero_file(image, bytes, false);
    }
    let mut position = bytes.start;
    while position < bytes.end {
        let start = match seek(image, SeekFrom::Data(position)) {
            Err(Errno::NXIO) => break,
            found => found?,
        };
        position = (start + 1).next_multiple_of(ZEROING_STEP_BYTES);
        if start < bytes.end {
            let data = start..position.min(bytes.end);
            match zero_file(image, data.clone(), false) {
                // btrfs wants new space for the range before it frees the old.
                Err(cause) if cause.lacks_room() => write_zeros(image, data)?,
                result => result?,
            }
        }
    }
    Ok(())
}
