//! Reads and writes as plain copies, for an image in memory.
//!
//! Touching a page that the file system cannot supply raises SIGBUS. So the core touches only
//! grains that are known to be allocated, and the first write to any other goes to a helper thread,
//! which allocates it by a call that can fail. A sparse image stays sparse.

use std::io;
use std::ops::Range;
use std::ptr::NonNull;

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;
use rustix::mm::{Advice, madvise};
use tercet_fabric::SharedMap;

use super::Files;
use super::blocking::{Lent, Reservation};
use crate::disk::{RUNNING_MAX, ZEROING_GRAIN_BYTES};

const GRAIN: usize = ZEROING_GRAIN_BYTES as usize;

// Bytes and not an enum, so that the table starts as untouched zero pages.
const ONLY_ZEROS: u8 = 0;
const ALLOCATED: u8 = 1;
const MAY_HAVE_HOLES: u8 = 2;

pub(super) struct Mapped {
    map: SharedMap,
    size: usize,
    grains: Vec<u8>,
    /// Grains whose state a helper thread's success will change, and to what.
    changing: Vec<(u64, Range<usize>, u8)>,
}

impl Mapped {
    pub(super) fn new(files: &Files) -> io::Result<Self> {
        // Refuses a file system that cannot reserve space.
        fallocate(&files.metadata, FallocateFlags::empty(), 0, 1)?;
        let size = files.image.metadata()?.len() as usize;
        let mut mapped = Self {
            map: SharedMap::new(&files.image, size)?,
            size,
            grains: vec![ONLY_ZEROS; size.div_ceil(GRAIN)],
            changing: Vec::with_capacity(RUNNING_MAX),
        };
        let mut position = 0;
        loop {
            let start = match seek(&files.image, SeekFrom::Data(position)) {
                Err(Errno::NXIO) => return Ok(mapped),
                start => start?,
            };
            position = seek(&files.image, SeekFrom::Hole(start))?;
            let (touched, whole) = mapped.grains_of(start, (position - start) as usize);
            mapped.grains[touched].fill(MAY_HAVE_HOLES);
            mapped.grains[whole].fill(ALLOCATED);
        }
    }

    /// The kernel cannot drop a page from its cache while it is mapped.
    pub(super) fn release_pages(&self) {
        let start = self.map.address_of(0, self.size).as_ptr().cast();
        // SAFETY: the range is a shared mapping of a file, whose content this advice leaves alone.
        _ = unsafe { madvise(start, self.size, Advice::LinuxDontNeed) };
    }

    /// The grains that a range touches, and those that it covers.
    fn grains_of(&self, offset: u64, length: usize) -> (Range<usize>, Range<usize>) {
        let (start, end) = (offset as usize, (offset as usize + length).min(self.size));
        let touched = start / GRAIN..end.div_ceil(GRAIN);
        let whole_end = if end == self.size { touched.end } else { end / GRAIN };
        (touched, start.div_ceil(GRAIN).min(whole_end)..whole_end)
    }

    fn all_are(&self, grains: Range<usize>, state: u8) -> bool {
        self.grains[grains].iter().all(|&grain| grain == state)
    }

    /// Writes now, or says what a helper thread must reserve before it writes.
    pub(super) fn write(
        &mut self,
        number: u64,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), Reservation> {
        let (grains, _) = self.grains_of(offset, bytes.len());
        if self.all_are(grains.clone(), ALLOCATED) {
            self.map.copy_in(offset as usize, bytes);
            return Ok(());
        }
        for grain in self.grains[grains.clone()].iter_mut().filter(|grain| **grain == ONLY_ZEROS) {
            *grain = MAY_HAVE_HOLES;
        }
        let (start, length) =
            (grains.start * GRAIN, (grains.end * GRAIN).min(self.size) - grains.start * GRAIN);
        self.changing.push((number, grains, ALLOCATED));
        let mapped =
            Lent(NonNull::slice_from_raw_parts(self.map.address_of(start, length), length));
        Err(Reservation { offset: start as u64, mapped })
    }

    /// Hears of every result from a helper thread. A zeroing shares its grains with nothing.
    pub(super) fn finish(&mut self, number: u64, succeeded: bool) {
        let Some(index) = self.changing.iter().position(|(task, ..)| *task == number) else {
            return;
        };
        let (_, grains, state) = self.changing.swap_remove(index);
        if succeeded {
            self.grains[grains].fill(state);
        }
    }

    /// False if a helper thread must do it.
    pub(super) fn read(&self, offset: u64, bytes: &mut [u8]) -> bool {
        let (grains, _) = self.grains_of(offset, bytes.len());
        if self.all_are(grains.clone(), ALLOCATED) {
            self.map.copy_out(offset as usize, bytes);
        } else if self.all_are(grains, ONLY_ZEROS) {
            bytes.fill(0);
        } else {
            return false;
        }
        true
    }

    /// False if a helper thread must do it.
    pub(super) fn zero(&mut self, number: u64, offset: u64, length: u32, punch: bool) -> bool {
        let (touched, whole) = self.grains_of(offset, length as usize);
        if punch && self.all_are(touched.clone(), ONLY_ZEROS) {
            return true;
        }
        if (length as usize) < GRAIN && self.all_are(touched.clone(), ALLOCATED) {
            self.map.zero(offset as usize, length as usize);
            return true;
        }
        // Zeros that must not be a hole take space, which a later punch has to free.
        let (spoiled, result) =
            if punch { (ALLOCATED, ONLY_ZEROS) } else { (ONLY_ZEROS, ALLOCATED) };
        for grain in self.grains[touched].iter_mut().filter(|grain| **grain == spoiled) {
            *grain = MAY_HAVE_HOLES;
        }
        self.changing.push((number, whole, result));
        false
    }
}
