//! Reads and writes as plain copies, for an image in memory.
//!
//! Touching a page that the file system cannot supply raises SIGBUS. So the core touches only
//! grains that are known to be allocated, and the first write to any other goes to a helper thread,
//! which allocates it by a call that can fail. A sparse image stays sparse, but where it is
//! dense it gets huge pages, since a TLB miss costs about as much as copying a block.

use std::io;
use std::ops::Range;

use rustix::mm::{Advice, madvise};
use tercet_fabric::{HUGE_PAGE_BYTES, ImageMap, SharedMap};

use super::blocking::{Lent, Reservation};
use super::files::{Files, allocate, data_after};
use crate::disk::{RUNNING_MAX, ZEROING_GRAIN_BYTES};

const GRAIN: usize = ZEROING_GRAIN_BYTES as usize;

const HUGE_PAGE_GRAINS: usize = HUGE_PAGE_BYTES / GRAIN;
/// When this many grains of a huge page are in use, all of it is allocated.
const DENSE_GRAINS: usize = HUGE_PAGE_GRAINS / 4;

// Bytes and not an enum, so that the table starts as untouched zero pages.
const ONLY_ZEROS: u8 = 0;
const ALLOCATED: u8 = 1;
const MAY_HAVE_HOLES: u8 = 2;

pub(super) struct Mapped {
    map: ImageMap,
    /// Until the file system has had no room for one.
    takes_huge_pages: bool,
    /// The writes that reserve one.
    huge_writes: Vec<u64>,
    size: usize,
    grains: Vec<u8>,
    /// Grains whose state a helper thread's success will change, and to what.
    changing: Vec<(u64, Range<usize>, u8)>,
}

impl Mapped {
    /// The image may be longer than `size`, after a growth that was cut short.
    pub(super) fn new(files: &Files, size: usize, is_in_memory: bool) -> io::Result<Self> {
        // Refuses a file system that cannot reserve space.
        allocate(&files.metadata, 0, 1)?;
        let mut mapped = Self {
            map: ImageMap::new(SharedMap::new(&files.image, size)?),
            takes_huge_pages: is_in_memory,
            huge_writes: Vec::with_capacity(RUNNING_MAX),
            size,
            grains: vec![ONLY_ZEROS; size.div_ceil(GRAIN)],
            changing: Vec::with_capacity(RUNNING_MAX),
        };
        let mut position = 0;
        loop {
            let data = data_after(&files.image, position)?;
            if data.is_empty() || data.start >= size as u64 {
                return Ok(mapped);
            }
            position = data.end;
            let (touched, whole) = mapped.grains_of(data.start, (data.end - data.start) as usize);
            mapped.grains[touched].fill(MAY_HAVE_HOLES);
            mapped.grains[whole].fill(ALLOCATED);
        }
    }

    /// Only while no helper thread uses the mapping.
    pub(super) fn grow(&mut self, files: &Files, size: usize) -> io::Result<()> {
        if size > self.size {
            self.settle();
            self.map = ImageMap::new(SharedMap::new(&files.image, size)?);
            let was_short = !self.size.is_multiple_of(GRAIN);
            if let Some(last) =
                self.grains.last_mut().filter(|last| **last == ALLOCATED && was_short)
            {
                *last = MAY_HAVE_HOLES;
            }
            self.grains.resize(size.div_ceil(GRAIN), ONLY_ZEROS);
            self.size = size;
        }
        Ok(())
    }

    /// Call before a helper thread starts on the image, and before any vote.
    pub(super) fn settle(&self) {
        self.map.settled();
    }

    /// The kernel cannot drop a page from its cache while it is mapped.
    pub(super) fn release_pages(&self) {
        let start = self.map.settled().address_of(0, self.size).as_ptr().cast();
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
            self.map.write(offset as usize, bytes);
            return Ok(());
        }
        Err(self.reserve(number, grains))
    }

    #[cold]
    #[inline(never)]
    fn reserve(&mut self, number: u64, grains: Range<usize>) -> Reservation {
        for grain in self.grains[grains.clone()].iter_mut().filter(|grain| **grain == ONLY_ZEROS) {
            *grain = MAY_HAVE_HOLES;
        }
        let huge_page = self.dense_huge_page(&grains);
        // While its pages are being replaced, touching one would block the core.
        for grain in self.grains[huge_page.clone().unwrap_or(0..0)]
            .iter_mut()
            .filter(|grain| **grain == ALLOCATED)
        {
            *grain = MAY_HAVE_HOLES;
        }
        let (is_huge, grains) = (huge_page.is_some(), huge_page.unwrap_or(grains));
        let (start, end) = (grains.start * GRAIN, (grains.end * GRAIN).min(self.size));
        self.changing.push((number, grains, ALLOCATED));
        self.huge_writes.extend(is_huge.then_some(number));
        let mapped = Lent(self.map.settled().part(start, end - start));
        Reservation { offset: start as u64, mapped, is_huge }
    }

    /// The grains of the huge page that holds these, if it is time to allocate it.
    fn dense_huge_page(&self, grains: &Range<usize>) -> Option<Range<usize>> {
        let first = grains.start - grains.start % HUGE_PAGE_GRAINS;
        let page = first..first + HUGE_PAGE_GRAINS;
        let fits = self.takes_huge_pages && grains.end <= page.end && page.end * GRAIN <= self.size;
        let in_use = self
            .grains
            .get(page.clone())
            .filter(|_| fits)?
            .iter()
            .filter(|&&grain| grain != ONLY_ZEROS);
        (in_use.count() >= DENSE_GRAINS).then_some(page)
    }

    /// Hears of every result from the one helper thread, in the order of their starts. True for a
    /// write that must be started again, since it asked for more room than it needs.
    pub(super) fn finish(&mut self, number: u64, result: &io::Result<()>) -> bool {
        if let Some(index) = self.changing.iter().position(|(task, ..)| *task == number) {
            let (_, grains, state) = self.changing.swap_remove(index);
            if result.is_ok() {
                self.grains[grains].fill(state);
            }
        }
        let was_huge = self.huge_writes.extract_if(.., |task| *task == number).count() > 0;
        let asked_too_much = was_huge && result.is_err();
        self.takes_huge_pages &= !asked_too_much;
        asked_too_much
    }

    /// False if a helper thread must do it.
    pub(super) fn read(&self, offset: u64, bytes: &mut [u8]) -> bool {
        let (grains, _) = self.grains_of(offset, bytes.len());
        if self.all_are(grains.clone(), ALLOCATED) {
            self.map.settled().copy_out(offset as usize, bytes);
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
            self.map.settled().zero(offset as usize, length as usize);
            return true;
        }
        // A huge page that is being allocated reaches beyond its write, and may get a hole now.
        self.changing
            .retain(|(_, other, _)| other.end <= touched.start || touched.end <= other.start);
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

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    fn empty_image() -> Mapped {
        let [image, metadata] = [(); 2].map(|()| tempfile::tempfile_in("/dev/shm").unwrap());
        image.set_len(2 * HUGE_PAGE_BYTES as u64).unwrap();
        Mapped::new(&Files { image, metadata, device: None }, 2 * HUGE_PAGE_BYTES, true).unwrap()
    }

    /// Starts a first write to each of the first grains, and returns how much each reserves.
    fn touch(mapped: &mut Mapped, count: usize) -> Vec<usize> {
        let reserved = |grain| {
            mapped
                .write(grain as u64, (grain * GRAIN) as u64, &[1; 512])
                .unwrap_err()
                .mapped
                .0
                .len()
        };
        (0..count).map(reserved).collect()
    }

    #[test]
    fn only_a_dense_part_gets_a_whole_huge_page() {
        let mut mapped = empty_image();
        assert_eq!(touch(&mut mapped, 4), [GRAIN, GRAIN, GRAIN, HUGE_PAGE_BYTES]);
        (0..4).for_each(|number| assert!(!mapped.finish(number, &Ok(()))));
        assert!(mapped.all_are(0..16, ALLOCATED) && mapped.all_are(16..32, ONLY_ZEROS));
    }

    #[test]
    fn a_hole_that_follows_a_huge_page_is_never_taken_for_allocated() {
        let mut mapped = empty_image();
        touch(&mut mapped, 3);
        (0..3).for_each(|number| assert!(!mapped.finish(number, &Ok(()))));
        assert!(mapped.write(3, 9 * GRAIN as u64, &[1; 512]).unwrap_err().is_huge);
        assert!(!mapped.zero(4, 4096, GRAIN as u32, true));
        (3..5).for_each(|number| assert!(!mapped.finish(number, &Ok(()))));
        assert!(mapped.all_are(0..2, MAY_HAVE_HOLES));
    }

    #[test]
    fn a_write_without_room_for_a_huge_page_reserves_only_its_grain() {
        let (mut mapped, full) = (empty_image(), Err(Errno::NOSPC.into()));
        touch(&mut mapped, 3);
        (0..3).for_each(|number| assert!(!mapped.finish(number, &Ok(()))));
        assert!(mapped.write(3, 3 * GRAIN as u64, &[1; 512]).unwrap_err().is_huge);
        assert!(mapped.finish(3, &full));
        assert_eq!(touch(&mut mapped, 4), [GRAIN; 4]);
        (0..3).for_each(|number| assert!(!mapped.finish(number, &Ok(()))));
        assert!(!mapped.finish(3, &full));
        assert!(mapped.all_are(0..3, ALLOCATED) && mapped.all_are(3..4, MAY_HAVE_HOLES));
    }
}
