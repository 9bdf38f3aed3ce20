//! The system calls that helper threads make for a core.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use rustix::mm::{Advice, madvise};
use tercet_protocol::{BLOCK_BYTES, Blocks, CHUNK_BYTES, runs_of};

use super::files::{Files, allocate, read_padded};
use super::kept_files::KeptFiles;
use super::{log_file, surface};
use crate::reserve::{MayLackRoom, Need};
use crate::zeros::{pieces, zero_device, zero_file};
use crate::{Batch, KeptJob, Replay, Replayed, UNWRITABLE, direct, thick};

/// Memory that its owner lends for the length of one job.
#[derive(Debug)]
pub(super) struct Lent<T: ?Sized>(pub NonNull<T>);

pub(super) type Bytes = Lent<[u8]>;

impl<T: ?Sized> Clone for Lent<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T: ?Sized> Copy for Lent<T> {}

// SAFETY: it is only an address. `Job::run` states what its use requires.
unsafe impl<T: ?Sized + Send + Sync> Send for Lent<T> {}

/// A part of the image to allocate, and where it is mapped.
#[derive(Clone, Copy, Debug)]
pub(super) struct Reservation {
    pub offset: u64,
    pub mapped: Bytes,
    pub is_huge: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Job {
    Write(u64, Bytes),
    ReserveAndWrite(Reservation, u64, Bytes),
    Patch { offset: u64, chunk: Bytes, write: Blocks, punch: Blocks },
    Read(u64, Bytes),
    Reread(u64, Bytes),
    Zero { offset: u64, length: u32, punch: bool },
    FindData { start: u64, end: u64, unit_bytes: u64, units: Bytes },
    FindHoles { offset: u64, length: u32, blocks: Bytes },
    SyncImage,
    SyncAndDropCache,
    WriteMetadata(Lent<Batch>),
    ReadSums(u64, Bytes),
    WriteSums(Lent<Batch>),
    WriteLog(u64, Bytes),
    Replay(Replay),
    Kept { job: Lent<KeptJob>, input: Bytes, answer: Bytes, may_wait: bool },
}

/// How a job succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Done,
    /// The content is right, but there was no room to allocate all that was asked for.
    Unallocated,
    /// Of a reread.
    Unreadable(Blocks),
    Replayed(Replayed),
}

impl Job {
    pub(super) fn changes_image(self) -> bool {
        matches!(
            self,
            Self::Write(..)
                | Self::ReserveAndWrite(..)
                | Self::Patch { .. }
                | Self::Zero { .. }
                | Self::Replay(_)
        )
    }

    /// # Safety
    /// The job's memory is valid throughout. Nobody changes it, nor looks at it if it is read into.
    pub(super) unsafe fn run(self, files: &Files) -> io::Result<Outcome> {
        let image = &files.image;
        // SAFETY: the caller's promise.
        let source = |bytes: Bytes| unsafe { bytes.0.as_ref() };
        // SAFETY: the caller's promise.
        let target = |mut bytes: Bytes| unsafe { bytes.0.as_mut() };
        // SAFETY: the caller's promise.
        let batch = |batch: Lent<Batch>| unsafe { batch.0.as_ref() };
        match self {
            Self::Write(offset, bytes) => write(files, offset, source(bytes))?,
            Self::ReserveAndWrite(reservation, offset, bytes) => {
                let outcome = reserve(files, reservation);
                return write(files, offset, source(bytes)).map(|()| outcome);
            }
            Self::Patch { offset, chunk, write: written, punch } => {
                // Holes first, since the writes may need their space.
                let holes = runs(punch & !written, chunk.0.len()).map(|run| (run, true));
                let data = runs(written, chunk.0.len()).map(|run| (run, false));
                each_despite_faults(holes.chain(data), |(run, is_hole)| {
                    let start = offset + run.start as u64;
                    if is_hole {
                        zero(files, start..offset + run.end as u64, true).map(drop)
                    } else {
                        write(files, start, &source(chunk)[run])
                    }
                })?;
            }
            Self::Read(offset, bytes) => surface::read(files, offset, target(bytes))?,
            Self::Reread(offset, bytes) => {
                return Ok(Outcome::Unreadable(surface::reread(files, offset, target(bytes))));
            }
            Self::Zero { offset, length, punch } => {
                return zero(files, offset..offset + u64::from(length), punch);
            }
            Self::FindData { start, end, unit_bytes, units } => {
                surface::find_data(image, start..end, unit_bytes, target(units))?;
            }
            Self::FindHoles { blocks, .. } if !files.is_thin() => target(blocks).fill(0),
            Self::FindHoles { offset, length, blocks } => {
                surface::find_holes(image, offset..offset + u64::from(length), target(blocks))?;
            }
            Self::SyncImage => files.sync_image()?,
            Self::SyncAndDropCache => files.sync_and_drop_cache()?,
            Self::WriteMetadata(pieces) => files.write_durably(&files.metadata, batch(pieces))?,
            Self::ReadSums(offset, bytes) => read_padded(&files.sums, offset, target(bytes))?,
            Self::WriteSums(pieces) => files.write_durably(&files.sums, batch(pieces))?,
            Self::WriteLog(offset, bytes) => files.log()?.write_all_at(source(bytes), offset)?,
            Self::Kept { mut job, input, answer, .. } => {
                // SAFETY: the caller's promise.
                let job = unsafe { job.0.as_mut() };
                job.run(&mut KeptFiles::new(files), source(input), target(answer))?;
            }
            Self::Replay(replay) => {
                return log_file::replay(files, replay)
                    .map(|(replayed, _)| Outcome::Replayed(replayed));
            }
        }
        Ok(Outcome::Done)
    }
}

/// Makes a change to these bytes. If that meets a bad spot, it makes it in ever smaller pieces, so that
/// the fault costs only its own block.
fn around_faults(
    files: &Files,
    bytes: Range<u64>,
    change: &impl Fn(Range<u64>) -> io::Result<()>,
) -> io::Result<()> {
    let cause = match change(bytes.clone()) {
        Err(cause) if surface::is_local_fault(files, bytes.start, &cause) => cause,
        result => return result,
    };
    let is_shorter = |&step: &u32| u64::from(step) < bytes.end - bytes.start;
    let Some(step) = [CHUNK_BYTES, BLOCK_BYTES].into_iter().find(is_shorter) else {
        return change(bytes).map_err(|_| io::Error::new(UNWRITABLE, cause));
    };
    each_despite_faults(pieces(bytes, step as usize), |piece| around_faults(files, piece, change))
}

/// A part that is unwritable does not keep the others from being written.
pub(super) fn each_despite_faults<T>(
    parts: impl Iterator<Item = T>,
    mut change: impl FnMut(T) -> io::Result<()>,
) -> io::Result<()> {
    let mut result = Ok(());
    for part in parts {
        match change(part) {
            Err(cause) if cause.kind() == UNWRITABLE => result = Err(cause),
            other => other?,
        }
    }
    result
}

fn write(files: &Files, offset: u64, bytes: &[u8]) -> io::Result<()> {
    // In a thick copy, only the file system's own records can need space.
    write_for(if files.is_thin() { Need::Data } else { Need::Upkeep }, files, offset, bytes)
}

pub(super) fn write_for(need: Need, files: &Files, offset: u64, bytes: &[u8]) -> io::Result<()> {
    let _length = files.guard_length(offset + bytes.len() as u64);
    around_faults(files, offset..offset + bytes.len() as u64, &|piece| {
        let part = &bytes[(piece.start - offset) as usize..(piece.end - offset) as usize];
        let write = || direct::write_at(&files.image, part, piece.start);
        if files.device.is_some() { write() } else { files.reserve.with_room(need, write) }
    })
}

fn zero(files: &Files, bytes: Range<u64>, punch: bool) -> io::Result<Outcome> {
    if files.device.is_some() {
        let zero = |piece| zero_device(&files.image, piece, punch && !files.is_thick);
        return around_faults(files, bytes, &zero).map(|()| Outcome::Done);
    }
    let _length = files.guard_length(bytes.end);
    if files.is_thick && (punch || !files.is_thin()) {
        let zero = |piece: Range<u64>| {
            files.reserve.with_room(Need::Upkeep, || thick::zero(&files.image, piece.clone()))
        };
        return around_faults(files, bytes, &zero).map(|()| Outcome::Done);
    }
    if !punch {
        match around_faults(files, bytes.clone(), &|piece| zero_file(&files.image, piece, false)) {
            Err(cause) if cause.lacks_room() => files.reserve.give_up(),
            result => return result.map(|()| Outcome::Done),
        }
    }
    // A hole in the middle of an extent takes a block to record.
    around_faults(files, bytes, &|piece: Range<u64>| {
        files.reserve.with_room(Need::Upkeep, || zero_file(&files.image, piece.clone(), true))
    })?;
    Ok(if punch { Outcome::Done } else { Outcome::Unallocated })
}

fn reserve(files: &Files, Reservation { offset, mapped, is_huge }: Reservation) -> Outcome {
    if files.is_full() {
        return Outcome::Unallocated;
    }
    if is_huge {
        tercet_memory::collapse(mapped.0);
    }
    if let Err(cause) = allocate(&files.image, offset, mapped.0.len() as u64) {
        // The write may fit where a huge page does not.
        if cause.lacks_room() && !is_huge {
            files.reserve.give_up();
        }
        return Outcome::Unallocated;
    }
    // SAFETY: this advice changes no content, and fails where a touch would raise SIGBUS. It spares
    // the core its page faults; kernels before 5.14 refuse it, which costs only those.
    _ = unsafe { madvise(mapped.0.as_ptr().cast(), mapped.0.len(), Advice::LinuxPopulateWrite) };
    Outcome::Done
}

/// The bytes of each run of adjacent blocks, in a chunk of this length.
pub(super) fn runs(blocks: Blocks, length: usize) -> impl Iterator<Item = Range<usize>> {
    let byte = move |block: usize| (block * BLOCK_BYTES as usize).min(length);
    runs_of(blocks).map(move |run| byte(run.start)..byte(run.end)).take_while(|run| !run.is_empty())
}
