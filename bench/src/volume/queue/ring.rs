//! An io_uring for one file, which owns the buffers that it gives to the kernel.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::time::Duration;

use io_uring::{IoUring, opcode, types};
use rustix::io::{Errno, ReadWriteFlags};

use super::{Operation, Slots};

const PAGE_BYTES: usize = 4096;

pub(super) struct Ring {
    ring: IoUring,
    file: File,
    bytes: usize,
    /// One for each slot, with room to align it. None is touched, moved or freed while it is lent.
    buffers: ManuallyDrop<Vec<Vec<u8>>>,
    is_lent: Vec<bool>,
}

impl Ring {
    pub(super) fn new(file: File, Slots { count, bytes }: Slots) -> io::Result<Self> {
        let ring = IoUring::new(count as u32)?;
        let buffers = ManuallyDrop::new((0..count).map(|_| vec![0; bytes + PAGE_BYTES]).collect());
        Ok(Self { ring, file, bytes, buffers, is_lent: vec![false; count] })
    }

    pub(super) fn buffer(&mut self, slot: usize) -> &mut [u8] {
        assert!(!self.is_lent[slot], "the slot is in flight");
        let start = self.buffers[slot].as_ptr().align_offset(PAGE_BYTES);
        &mut self.buffers[slot][start..][..self.bytes]
    }

    pub(super) fn submit(&mut self, slot: usize, operation: Operation) {
        let (fd, length) = (types::Fd(self.file.as_raw_fd()), self.bytes as u32);
        let start = self.buffer(slot).as_mut_ptr();
        let entry = match operation {
            Operation::Read { offset } => {
                opcode::Read::new(fd, start, length).offset(offset).build()
            }
            Operation::Write { offset, fua } => {
                let flags = if fua { ReadWriteFlags::DSYNC.bits() as i32 } else { 0 };
                opcode::Write::new(fd, start, length).offset(offset).rw_flags(flags).build()
            }
            Operation::Flush => opcode::Fsync::new(fd).flags(types::FsyncFlags::DATASYNC).build(),
        };
        self.is_lent[slot] = true;
        // SAFETY: the buffer is lent until its result has been taken, and the file lives as long.
        unsafe { self.ring.submission().push(&entry.user_data(slot as u64)) }
            .expect("it has an entry for each slot");
    }

    /// A slot, and how many bytes its request has moved.
    pub(super) fn poll(
        &mut self,
        timeout: Duration,
    ) -> io::Result<Option<(usize, io::Result<usize>)>> {
        let waits = !timeout.is_zero() && self.ring.completion().is_empty();
        let result = if waits {
            let timeout = types::Timespec::from(timeout);
            self.ring.submitter().submit_with_args(1, &types::SubmitArgs::new().timespec(&timeout))
        } else if self.ring.submission().is_empty() {
            Ok(0)
        } else {
            self.ring.submit()
        };
        if let Err(cause) = result
            && !matches!(Errno::from_io_error(&cause), Some(Errno::TIME | Errno::INTR))
        {
            return Err(cause);
        }
        let Some(completion) = self.ring.completion().next() else { return Ok(None) };
        let (slot, result) = (completion.user_data() as usize, completion.result());
        self.is_lent[slot] = false;
        Ok(Some((slot, result.try_into().map_err(|_| io::Error::from_raw_os_error(-result)))))
    }
}

impl Drop for Ring {
    /// Closing a ring does not wait for its requests, so after a failure their buffers are leaked.
    fn drop(&mut self) {
        if !self.is_lent.contains(&true) {
            drop(std::mem::take(&mut *self.buffers));
        }
    }
}
