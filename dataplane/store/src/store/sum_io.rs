//! Brings pages of checksums into the cache as operations need them, and writes them back.

use std::io;
use std::ops::Range;

use tercet_protocol::{FaultKind, Instant, Operation};

use super::{Store, extent, fault_kind};
use crate::disk::SUMS_READS_MAX;
use crate::sums::ChunkSums;
use crate::{Disk, Stamp};

/// Once changes have paused for this share of the time that makes a region clean, their checksums
/// are written, so that a crash leaves less in doubt.
pub(super) const IDLE_SHARE: u32 = 10;
/// If they never pause, one batch of the oldest is written after this many such times.
const STALE_FACTOR: u32 = 5;

impl<D: Disk> Store<D> {
    /// Whether the chunk's page is in the cache. If not, that is being seen to.
    #[inline]
    pub(super) fn has_page_of(&mut self, chunk: u64) -> bool {
        let page = self.sums.pages.place_of(chunk).0;
        self.sums.is_ready(page).unwrap_or_else(|| self.load_page(page))
    }

    /// Whether the chunk's checksums can be read yet. A chunk of zeros needs no page.
    #[inline]
    pub(super) fn has_sums_of(&mut self, chunk: u64) -> bool {
        self.stamps.get(chunk) == Stamp::ZEROS || self.has_page_of(chunk)
    }

    #[inline(never)]
    fn load_page(&mut self, page: u64) -> bool {
        let chunks = self.sums.pages.chunks_of(page);
        let is_blank = self.stamps.are_zeros(chunks.start..chunks.end.min(self.geometry.chunks()));
        let may_start = is_blank || self.pages_loading < SUMS_READS_MAX;
        let Some(slot) = may_start.then(|| self.sums.find_room()).flatten() else { return false };
        if is_blank || self.disk.read_sums(page) {
            self.sums.insert(slot, page, !is_blank);
            self.pages_loading += usize::from(!is_blank);
        }
        is_blank
    }

    /// A page that cannot be read is as good as a damaged one, but is tried again the next time.
    #[inline(never)]
    pub(super) fn finish_loading(&mut self, page: u64, result: io::Result<Option<D::Payload>>) {
        self.pages_loading -= 1;
        let bytes = result.ok().flatten();
        self.sums.fill(page, bytes.as_ref().map_or(&[], AsRef::as_ref));
        // Before anything else can push the page out again.
        self.resume_parked();
        if bytes.is_none() {
            self.sums.evict(page);
        }
    }

    /// The chunks whose records an operation changes as it starts.
    fn chunks_summed_by(&self, operation: &Operation<D::Payload>) -> [Range<u64>; 2] {
        let one = |chunk: u64, is_needed: bool| chunk..chunk + u64::from(is_needed);
        match *operation {
            Operation::Write { offset, ref payload, .. } => [
                self.geometry.chunks_touching(&extent(offset, payload.as_ref().len() as u32)),
                0..0,
            ],
            Operation::Zero { offset, length, .. } => {
                let bytes = extent(offset, length);
                let chunks = self.geometry.chunks_touching(&bytes);
                [chunks.start, chunks.end - 1]
                    .map(|chunk| one(chunk, !self.makes_zeros(chunk, &bytes)))
            }
            Operation::Match { step, stamp, .. } => {
                [one(step.index, step.level.is_copy() && stamp != 0), 0..0]
            }
            Operation::Mend { chunk, .. } | Operation::SetSums { chunk, .. } => {
                [one(chunk, true), 0..0]
            }
            _ => [0..0, 0..0],
        }
    }

    /// Whether the next operation has all its pages. If not, they are fetched, and so are those of
    /// the operations behind it.
    #[inline]
    pub(super) fn has_pages_for_next(&mut self) -> bool {
        let [first, last] = self.chunks_summed_by(&self.queue.waiting[0]);
        let is_ready = |chunk| self.sums.is_ready(self.sums.pages.place_of(chunk).0) == Some(true);
        (first.clone().all(is_ready) && last.clone().all(is_ready)) || self.fetch_pages(first, last)
    }

    #[cold]
    #[inline(never)]
    fn fetch_pages(&mut self, first: Range<u64>, last: Range<u64>) -> bool {
        self.sums.protected = self.sums.pages.touching(&(first.start..first.end.max(last.end)));
        let loading = self.pages_loading;
        let has_all =
            first.chain(last).fold(true, |has_all, chunk| self.has_page_of(chunk) & has_all);
        for index in 1..if self.pages_loading > loading { self.queue.waiting.len() } else { 0 } {
            for chunk in self.chunks_summed_by(&self.queue.waiting[index]).into_iter().flatten() {
                self.has_page_of(chunk);
            }
        }
        has_all
    }

    /// The chunk's record and stamp. Its page must be there, unless it holds only zeros.
    #[inline]
    pub(super) fn sums_of(&mut self, chunk: u64) -> (&ChunkSums, Stamp) {
        match self.stamps.get(chunk) {
            Stamp::ZEROS => (&self.sums_of_zeros, Stamp::ZEROS),
            stamp => (self.sums.get(chunk).expect("the caller saw to its page"), stamp),
        }
    }

    /// The record of a chunk whose stamp was `old` and is to be `new`. Its page must be there.
    #[inline]
    pub(super) fn change_sums(&mut self, chunk: u64, old: Stamp, new: Stamp) -> &mut ChunkSums {
        self.sums_idle_at = Some(self.now + self.sums_idle_time);
        self.sums_stale_at.get_or_insert_with(|| self.now + self.sums_idle_time * STALE_FACTOR);
        let record = self.sums.get_mut(chunk);
        if old == Stamp::ZEROS {
            *record = self.sums_of_zeros;
        }
        let is_fresh = !record.is_for(old);
        record.restamp(old, new, self.integrity.is_unsummed);
        if is_fresh {
            record.sum_beyond_end(self.geometry.blocks_of(chunk), &self.sums_of_zeros);
        }
        record
    }

    /// A retry syncs the checksums too, and of two syncs at once only one is told of an error.
    fn may_write_sums(&self) -> bool {
        !self.sums.is_writing() && !self.commits.is_retrying()
    }

    #[inline]
    pub(super) fn sums_deadline(&self) -> Option<Instant> {
        let due = self.sums_idle_at.map(|idle| idle.min(self.sums_stale_at.unwrap_or(idle)));
        due.filter(|_| self.sums.has_dirty() && self.may_write_sums())
    }

    #[inline]
    pub(super) fn has_sums_to_write(&self) -> bool {
        (self.sums.has_urgent() || self.takes_any_sums()) && self.may_write_sums()
    }

    #[inline]
    fn takes_any_sums(&self) -> bool {
        self.sums.is_crowded() || self.sums_deadline().is_some_and(|due| due <= self.now)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn write_sums(&mut self) {
        self.sums_batch.clear();
        let takes_any = self.takes_any_sums();
        self.sums.start_writing(takes_any, &mut self.sums_batch);
        if takes_any || !self.sums.has_dirty() {
            let next = self.now + self.sums_idle_time * STALE_FACTOR;
            self.sums_stale_at = self.sums.has_dirty().then_some(next);
        }
        if self.sums_batch.is_empty() {
            self.sums.finish_writing(true);
        } else {
            self.disk.write_sums(&self.sums_batch);
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn finish_writing_sums(&mut self, result: io::Result<()>) {
        let is_needed = self.sums.is_crowded() || self.flags.is_at_limit();
        self.sums.finish_writing(result.is_ok());
        let Err(cause) = result else { return self.follow_sums() };
        // Without space, the regions merely stay dirty for as long as nothing waits for them.
        self.commits.abandon_saving();
        (self.sums_idle_at, self.sums_stale_at, self.integrity.verified) = (None, None, None);
        if is_needed || self.sums.is_crowded() || fault_kind(&cause) != FaultKind::Full {
            self.fail_io(fault_kind(&cause), "writing checksums", &cause);
        }
    }
}
