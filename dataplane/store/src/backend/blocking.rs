//! The system calls that helper threads make for a core.

use std::io;
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;

use rustix::mm::{Advice, madvise};

use super::files::{Files, allocate, write_durably};
use crate::Batch;
use crate::zeros::{zero_device, zero_file};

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
    Read(u64, Bytes),
    Zero { offset: u64, length: u32, punch: bool },
    SyncImage,
    SyncAndDropCache,
    WriteMetadata(Lent<Batch>),
}

impl Job {
    /// Of the transfer, if it is one.
    pub(super) fn length(&self) -> usize {
        if let Self::Write(_, bytes) | Self::Read(_, bytes) = self { bytes.0.len() } else { 0 }
    }

    /// # Safety
    /// The job's memory is valid throughout. Nobody changes it, nor looks at it if it is read into.
    pub(super) unsafe fn run(self, files: &Files) -> io::Result<()> {
        let image = &files.image;
        // SAFETY: the caller's promise.
        let source = |bytes: Bytes| unsafe { bytes.0.as_ref() };
        match self {
            Self::Write(offset, bytes) => image.write_all_at(source(bytes), offset),
            Self::ReserveAndWrite(
                Reservation { offset: start, mapped, is_huge },
                offset,
                bytes,
            ) => {
                if is_huge {
                    tercet_fabric::collapse(mapped.0);
                }
                allocate(image, start, mapped.0.len() as u64)?;
                // SAFETY: the range is mapped, and this advice changes no content. It spares the
                // core its page faults; kernels before 5.14 refuse it, which costs only those.
                _ = unsafe {
                    madvise(mapped.0.as_ptr().cast(), mapped.0.len(), Advice::LinuxPopulateWrite)
                };
                image.write_all_at(source(bytes), offset)
            }
            Self::Read(offset, mut bytes) => {
                // SAFETY: the caller's promise.
                image.read_exact_at(unsafe { bytes.0.as_mut() }, offset)
            }
            Self::Zero { offset, length, punch } => {
                let zero = if files.device.is_some() { zero_device } else { zero_file };
                zero(image, offset..offset + u64::from(length), punch)
            }
            Self::SyncImage => image.sync_data(),
            Self::SyncAndDropCache => files.sync_and_drop_cache(),
            Self::WriteMetadata(batch) => {
                // SAFETY: the caller's promise.
                write_durably(&files.metadata, unsafe { batch.0.as_ref() })
            }
        }
    }
}
