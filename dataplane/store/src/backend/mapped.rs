//! Reads and writes as plain copies, for an image in memory.
//!
//! The core touches only grains that are known to be allocated, and the first write to any other
//! goes to a helper thread, which allocates it by a call that may block. So does a copy that fails
//! because another process has cut the image. A sparse image stays sparse, but where it is dense it
//! gets huge pages, since a TLB miss costs about as much as copying a block.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use tercet_memory::{HUGE_PAGE_BYTES, ImageMap, SharedMap};
use tercet_protocol::Blocks;

use super::ImageState;
use super::blocking::{Lent, Outcome, Reservation, runs};
use super::files::{Files, allocate, data_after};
use crate::disk::{RUNNING_MAX, ZEROING_GRAIN_BYTES};
use crate::reserve::MayLackRoom;

const GRAIN: usize = ZEROING_GRAIN_BYTES as usize;

const HUGE_PAGE_GRAINS: usize = HUGE_PAGE_BYTES / GRAIN;
/// When this many grains of a huge page are in use, all of it is allocated.
const DENSE_GRAINS: usize = HUGE_PAGE_GRAINS / 4;
/// A huge page that finds no room costs time, so this many allocations after it ask for none.
const SMALL_ALLOCATIONS: u8 = 64;

// Bytes and not an enum, so that the table starts as untouched zero pages.
const ONLY_ZEROS: u8 = 0;
const ALLOCATED: u8 = 1;
const MAY_HAVE_HOLES: u8 = 2;

/// What a helper thread is doing to the grains' states.
struct Change {
    number: u64,
    /// These may have holes if it does not succeed in full.
    touched: Range<usize>,
    /// These get `state` if it does.
    whole: Range<usize>,
    state: u8,
}

pub(super) struct Mapped {
    map: ImageMap,
    image: Arc<ImageState>,
    takes_huge_pages: bool,
    small_allocations_due: u8,
    size: usize,
    grains: Vec<u8>,
    changing: Vec<Change>,
}

impl Mapped {
    /// The image may be longer than `size`, after a growth that was cut short.
    pub(super) fn new(files: &Files, size: usize) -> io::Result<Self> {
        // Refuses a file system that cannot reserve space.
        allocate(&files.metadata, 0, 1)
            .or_else(|cause| cause.lacks_room().then_some(()).ok_or(cause))?;
        let mut mapped = Self {
            map: ImageMap::new(&files.image, size)?,
            image: files.state.clone(),
            takes_huge_pages: files.is_in_memory,
            small_allocations_due: 0,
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
    pub(super) fn grow(&mut self, size: usize) -> io::Result<()> {
        if size > self.size {
            if let Some(longer) = self.image.longer_mapping.pop() {
                self.settle();
                self.map = ImageMap::of(longer);
                self.image.new_mapping.force_push(self.share());
            }
            if size > self.map.length() {
                return Err(io::Error::other("that room is not mapped yet"));
            }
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
        self.map.settle();
    }

    /// For writes that will not say where they go.
    pub(super) fn forget_zeros(&mut self) {
        self.replace(0..self.grains.len(), ONLY_ZEROS, MAY_HAVE_HOLES);
    }

    /// The kernel cannot drop a page from its cache while it is mapped.
    pub(super) fn release_pages(&self) {
        self.settle();
        self.share().release_pages();
    }

    pub(super) fn share(&self) -> SharedMap {
        self.map.share()
    }

    /// Call after a copy may have failed.
    pub(super) fn restore(&mut self, image: &File) {
        self.map.restore(image);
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

    fn replace(&mut self, grains: Range<usize>, old: u8, new: u8) {
        self.grains[grains]
            .iter_mut()
            .filter(|grain| **grain == old)
            .for_each(|grain| *grain = new);
    }

    /// Passes on whether a copy succeeded. If not, the grains are left to the helper thread.
    #[inline]
    fn check_copy(&mut self, grains: Range<usize>, is_copied: bool) -> bool {
        if !is_copied {
            self.grains[grains].fill(MAY_HAVE_HOLES);
        }
        is_copied
    }

    /// Writes now, or says what a helper thread should reserve before it writes. Here and below, the
    /// image is touched only if its files are open.
    pub(super) fn write(
        &mut self,
        number: u64,
        offset: u64,
        bytes: &[u8],
        is_open: bool,
    ) -> Result<(), Option<Reservation>> {
        let (grains, _) = self.grains_of(offset, bytes.len());
        if self.all_are(grains.clone(), ALLOCATED) {
            if !is_open {
                return Err(None);
            }
            let is_copied = self.map.write(offset as usize, bytes);
            if self.check_copy(grains.clone(), is_copied) {
                return Ok(());
            }
        }
        Err(self.reserve(number, grains))
    }

    #[cold]
    #[inline(never)]
    fn reserve(&mut self, number: u64, grains: Range<usize>) -> Option<Reservation> {
        self.replace(grains.clone(), ONLY_ZEROS, MAY_HAVE_HOLES);
        if self.image.is_full() {
            return None;
        }
        self.small_allocations_due = self.small_allocations_due.saturating_sub(1);
        let huge_page = self.dense_huge_page(&grains).filter(|_| self.small_allocations_due == 0);
        // While its pages are being replaced, touching one would block the core.
        self.replace(huge_page.clone().unwrap_or(0..0), ALLOCATED, MAY_HAVE_HOLES);
        let (is_huge, grains) = (huge_page.is_some(), huge_page.unwrap_or(grains));
        let (start, end) = (grains.start * GRAIN, (grains.end * GRAIN).min(self.size));
        let (touched, whole) = (grains.clone(), grains);
        self.changing.push(Change { number, touched, whole, state: ALLOCATED });
        let mapped = Lent(self.map.part(start, end - start));
        Some(Reservation { offset: start as u64, mapped, is_huge })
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

    /// Takes note of every result of the helper threads, in the order of their starts.
    pub(super) fn finish(&mut self, number: u64, result: &io::Result<Outcome>) {
        if let Some(index) = self.changing.iter().position(|change| change.number == number) {
            let Change { touched, whole, state, .. } = self.changing.swap_remove(index);
            if matches!(result, Ok(Outcome::Unallocated)) {
                self.small_allocations_due = SMALL_ALLOCATIONS;
            }
            match result {
                Ok(Outcome::Done) => self.grains[whole].fill(state),
                _ => self.grains[touched].fill(MAY_HAVE_HOLES),
            }
        }
    }

    /// Takes note of bytes that came from the file itself, where another process may have put them.
    pub(super) fn learn(&mut self, offset: u64, bytes: &[u8]) {
        let (grains, _) = self.grains_of(offset, bytes.len());
        if self.grains[grains.clone()].contains(&ONLY_ZEROS)
            && bytes.iter().fold(0, |all, byte| all | byte) != 0
        {
            self.replace(grains, ONLY_ZEROS, MAY_HAVE_HOLES);
        }
    }

    #[inline]
    pub(super) fn prefetch(&self, offset: u64, length: u32) {
        self.map.prefetch(offset as usize, length as usize);
    }

    /// False if a helper thread must do it.
    pub(super) fn read(&mut self, offset: u64, bytes: &mut [u8], is_open: bool) -> bool {
        let (grains, _) = self.grains_of(offset, bytes.len());
        if is_open && self.all_are(grains.clone(), ALLOCATED) {
            let is_copied = self.map.read(offset as usize, bytes);
            return self.check_copy(grains, is_copied);
        }
        let is_zeros = self.all_are(grains, ONLY_ZEROS);
        if is_zeros {
            bytes.fill(0);
        }
        is_zeros
    }

    /// False if a helper thread must do it.
    pub(super) fn zero(
        &mut self,
        number: u64,
        offset: u64,
        length: u32,
        punch: bool,
        is_open: bool,
    ) -> bool {
        let (touched, whole) = self.grains_of(offset, length as usize);
        if punch && self.all_are(touched.clone(), ONLY_ZEROS) {
            return true;
        }
        if is_open && (length as usize) < GRAIN && self.all_are(touched.clone(), ALLOCATED) {
            let is_copied = self.map.zero(offset as usize, length as usize);
            if self.check_copy(touched.clone(), is_copied) {
                return true;
            }
        }
        // Zeros that must not be a hole take space, which a later punch has to free.
        let (spoiled, state) =
            if punch { (ALLOCATED, ONLY_ZEROS) } else { (ONLY_ZEROS, ALLOCATED) };
        self.replace(touched.clone(), spoiled, MAY_HAVE_HOLES);
        self.begin(Change { number, touched, whole, state });
        false
    }

    /// Takes note of a patch, which a helper thread always does, so that it keeps the holes it is
    /// given.
    pub(super) fn patch(
        &mut self,
        number: u64,
        offset: u64,
        length: usize,
        write: Blocks,
        punch: Blocks,
    ) {
        let (touched, whole) = self.grains_of(offset, length);
        let punch = punch & !write;
        self.replace(touched.clone(), ONLY_ZEROS, MAY_HAVE_HOLES);
        if punch != 0 {
            self.replace(touched.clone(), ALLOCATED, MAY_HAVE_HOLES);
        }
        let (blocks, state) = if punch == 0 { (write, ALLOCATED) } else { (punch, ONLY_ZEROS) };
        let whole = if runs(blocks, length).next() == Some(0..length) { whole } else { 0..0 };
        self.begin(Change { number, touched, whole, state });
    }

    fn begin(&mut self, change: Change) {
        // A huge page that is being allocated reaches beyond its write, and may get a hole now.
        self.changing.retain(|other| {
            other.touched.end <= change.touched.start || change.touched.end <= other.touched.start
        });
        self.changing.push(change);
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;
    use crate::reserve::Reserve;

    const DONE: io::Result<Outcome> = Ok(Outcome::Done);

    fn empty_image() -> Mapped {
        let (files, size) =
            ([(); 3].map(|()| tempfile::tempfile_in("/dev/shm").unwrap()), 2 * HUGE_PAGE_BYTES);
        files[0].set_len(size as u64).unwrap();
        let reserve = Reserve::new("/dev/shm".as_ref()).unwrap().into();
        let state = ImageState::new(
            &files[0],
            None,
            size as u64,
            reserve,
            None,
            &crate::paths::Paths::new("".as_ref(), "volume"),
        )
        .unwrap();
        Mapped::new(&Files::new(files, None, state.into()), size).unwrap()
    }

    /// Starts a first write to each of the first grains, and returns how much each reserves.
    fn touch(mapped: &mut Mapped, count: usize) -> Vec<usize> {
        let reserved = |grain| {
            mapped
                .write(grain as u64, (grain * GRAIN) as u64, &[1; 512], true)
                .unwrap_err()
                .unwrap()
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
        (0..4).for_each(|number| mapped.finish(number, &DONE));
        assert!(mapped.all_are(0..16, ALLOCATED) && mapped.all_are(16..32, ONLY_ZEROS));
    }

    #[test]
    fn a_hole_that_follows_a_huge_page_is_never_taken_for_allocated() {
        let mut mapped = empty_image();
        touch(&mut mapped, 3);
        (0..3).for_each(|number| mapped.finish(number, &DONE));
        assert!(mapped.write(3, 9 * GRAIN as u64, &[1; 512], true).unwrap_err().unwrap().is_huge);
        assert!(!mapped.zero(4, 4096, GRAIN as u32, true, true));
        (3..5).for_each(|number| mapped.finish(number, &DONE));
        assert!(mapped.all_are(0..2, MAY_HAVE_HOLES));
    }

    #[test]
    fn what_could_not_be_allocated_is_left_to_the_helper_thread() {
        for result in [Ok(Outcome::Unallocated), Err(Errno::NOSPC.into())] {
            let mut mapped = empty_image();
            touch(&mut mapped, 2);
            mapped.finish(0, &result);
            mapped.finish(1, &DONE);
            assert_eq!(mapped.grains[..2], [MAY_HAVE_HOLES, ALLOCATED]);
            assert!(!mapped.zero(2, GRAIN as u64, GRAIN as u32, false, true));
            mapped.finish(2, &result);
            assert_eq!(mapped.grains[1], MAY_HAVE_HOLES);
        }
    }

    #[test]
    fn only_a_patch_of_a_whole_grain_settles_its_state() {
        let mut mapped = empty_image();
        let steps = [
            (1, 0, MAY_HAVE_HOLES),
            (!0, 0, ALLOCATED),
            (1, 0, ALLOCATED),
            (!1, 1, MAY_HAVE_HOLES),
            (0, !1, MAY_HAVE_HOLES),
            (0, !0, ONLY_ZEROS),
        ];
        for (write, punch, state) in steps {
            mapped.patch(0, 0, GRAIN, write, punch);
            mapped.finish(0, &DONE);
            assert_eq!(mapped.grains[0], state, "{write:x} {punch:x}");
        }
    }
}
