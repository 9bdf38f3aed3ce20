//! A bounded write-back cache of pages of checksums. It does no I/O.
//!
//! It has room for the pages of all the regions that may be dirty, so that a client's write costs no
//! write of checksums, and some more for reads. Its memory is reserved at the start and touched only
//! as pages come in.

use std::collections::VecDeque;
use std::ops::Range;

use tercet_protocol::Geometry;

use super::{ChunkSums, Pages};
use crate::layout::PAGE_BYTES;
use crate::{Batch, spare};

/// The most pages in one write.
const WRITES_MAX: usize = 64;
/// How many pages beyond the oldest are looked at for dirty ones, when room is needed.
const NEIGHBOURS_MAX: u64 = 4096;
/// An idle image may keep a cache of this many pages.
const IDLE_PAGES_MAX: usize = 4;
const NO_PAGE: u64 = u64::MAX;

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    page: u64,
    /// The next slot in its bucket, plus one; or 0.
    next: u32,
    is_loading: bool,
    is_dirty: bool,
    is_writing: bool,
    is_in_dirty_list: bool,
    is_urgent: bool,
    /// The slot has been used since the clock's hand last passed.
    is_recent: bool,
}

#[derive(Debug)]
pub(crate) struct SumCache {
    pub pages: Pages,
    slots: Vec<Slot>,
    records: Vec<ChunkSums>,
    /// The first slot of each bucket, plus one; or 0. Its length is a power of two.
    buckets: Vec<u32>,
    /// No more than the volume has pages.
    slots_max: usize,
    hand: usize,
    /// The pages that the next change needs, which must not give way to each other.
    pub protected: Range<u64>,

    /// Oldest first. Some may have been written since.
    dirty_list: VecDeque<u32>,
    dirty: usize,
    dirty_max: usize,
    urgent: Vec<u32>,
    writing: Vec<u32>,
    /// A page has found no slot.
    is_starved: bool,
}

impl SumCache {
    pub(crate) const WRITE_BYTES_MAX: usize = WRITES_MAX * PAGE_BYTES as usize;

    pub(crate) fn new(pages: Pages, geometry: Geometry, dirty_bytes_max: u64) -> Self {
        let dirty_chunks = (dirty_bytes_max / geometry.chunk_bytes()).min(u32::MAX.into());
        let dirty_max = pages.place_of(dirty_chunks).0 as usize + 2;
        let mut cache = Self {
            pages,
            slots: Vec::new(),
            records: Vec::new(),
            buckets: Vec::new(),
            slots_max: 0,
            hand: 0,
            protected: 0..0,
            dirty_list: VecDeque::new(),
            dirty: 0,
            dirty_max,
            urgent: Vec::new(),
            writing: Vec::with_capacity(WRITES_MAX),
            is_starved: false,
        };
        cache.grow(geometry);
        cache
    }

    pub(crate) fn grow(&mut self, geometry: Geometry) {
        let pages = self.pages.place_of(geometry.chunks()).0 as usize + 1;
        let count = pages.min(self.dirty_max + 2 * geometry.fanout() as usize);
        self.slots_max = count;
        // Where addresses are scarce, the lists grow as they are used instead.
        _ = self
            .records
            .try_reserve_exact(count * self.pages.records as usize - self.records.len());
        self.slots.reserve_exact(count - self.slots.len());
        self.dirty_list.reserve_exact(count - self.dirty_list.len());
        self.urgent.reserve_exact(count - self.urgent.len());
        self.buckets = vec![0; count.next_power_of_two()];
        (0..self.slots.len()).for_each(|slot| self.link(slot));
    }

    #[inline]
    fn bucket_of(&self, page: u64) -> usize {
        // Folding the high bits in spreads pages that lie a large stride apart.
        (page ^ page >> 11 ^ page >> 17) as usize & (self.buckets.len() - 1)
    }

    fn link(&mut self, slot: usize) {
        let bucket = self.bucket_of(self.slots[slot].page);
        self.slots[slot].next = std::mem::replace(&mut self.buckets[bucket], slot as u32 + 1);
    }

    fn unlink(&mut self, slot: usize) {
        let (bucket, after) = (self.bucket_of(self.slots[slot].page), self.slots[slot].next);
        let mut place = self.buckets[bucket] as usize - 1;
        if place == slot {
            return self.buckets[bucket] = after;
        }
        while self.slots[place].next as usize - 1 != slot {
            place = self.slots[place].next as usize - 1;
        }
        self.slots[place].next = after;
    }

    #[inline]
    fn find(&self, page: u64) -> Option<usize> {
        let mut slot = self.buckets[self.bucket_of(page)].checked_sub(1)? as usize;
        while self.slots[slot].page != page {
            slot = self.slots[slot].next.checked_sub(1)? as usize;
        }
        Some(slot)
    }

    /// `None` if it is not here, and false while it is being read.
    #[inline]
    pub(crate) fn is_ready(&self, page: u64) -> Option<bool> {
        self.find(page).map(|slot| !self.slots[slot].is_loading)
    }

    fn records_of(&self, slot: usize) -> Range<usize> {
        slot * self.pages.records as usize..(slot + 1) * self.pages.records as usize
    }

    #[inline]
    pub(crate) fn get(&mut self, chunk: u64) -> Option<&ChunkSums> {
        let (page, index) = self.pages.place_of(chunk);
        let slot = self.find(page).filter(|&slot| !self.slots[slot].is_loading)?;
        self.slots[slot].is_recent = true;
        Some(&self.records[self.records_of(slot).start + index])
    }

    /// A record is seldom in the processor's cache, and waiting for it costs more than the summing.
    #[inline]
    pub(crate) fn prefetch(&self, chunk: u64) {
        let (page, index) = self.pages.place_of(chunk);
        if let Some(slot) = self.find(page) {
            tercet_memory::prefetch(&self.records[self.records_of(slot).start + index]);
        }
    }

    /// The chunk's page must be ready, and becomes dirty.
    #[inline]
    pub(crate) fn get_mut(&mut self, chunk: u64) -> &mut ChunkSums {
        let (page, index) = self.pages.place_of(chunk);
        let slot = self.find(page).expect("the caller saw to its page");
        if !self.slots[slot].is_dirty {
            self.make_dirty(slot);
        }
        let first = self.records_of(slot).start;
        &mut self.records[first + index]
    }

    fn make_dirty(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        self.dirty += usize::from(!std::mem::replace(&mut slot.is_dirty, true));
        if !std::mem::replace(&mut slot.is_in_dirty_list, true) {
            self.dirty_list.push_back(index as u32);
        }
    }

    /// A slot for [`insert`](Self::insert). If there is none, dirty pages are due to be written.
    pub(crate) fn find_room(&mut self) -> Option<usize> {
        if self.slots.len() < self.slots_max {
            return Some(self.slots.len());
        }
        for _ in 0..2 * self.slots.len() {
            self.hand = (self.hand + 1) % self.slots.len();
            if !self.is_busy(self.hand) && !std::mem::take(&mut self.slots[self.hand].is_recent) {
                return Some(self.hand);
            }
        }
        self.is_starved = self.dirty > 0;
        None
    }

    /// The new page's records are blank until [`fill`](Self::fill).
    pub(crate) fn insert(&mut self, slot: usize, page: u64, is_loading: bool) {
        let records = self.records_of(slot);
        if slot == self.slots.len() {
            self.slots.push(Slot::default());
            self.records.resize(records.end, ChunkSums::BLANK);
        } else {
            self.unlink(slot);
            self.records[records].fill(ChunkSums::BLANK);
        }
        self.slots[slot] = Slot { page, is_loading, is_recent: true, ..self.slots[slot] };
        self.link(slot);
    }

    pub(crate) fn fill(&mut self, page: u64, bytes: &[u8]) {
        let (slot, pages) = (self.find(page).expect("a slot is kept while it is read"), self.pages);
        let records = self.records_of(slot);
        for (record, chunk) in self.records[records].iter_mut().zip(pages.chunks_of(page)) {
            *record = pages.decode(chunk, bytes);
        }
        self.slots[slot].is_loading = false;
    }

    /// Unless it is dirty or needed.
    pub(crate) fn evict(&mut self, page: u64) {
        if let Some(slot) = self.find(page).filter(|&slot| !self.is_busy(slot)) {
            self.insert(slot, NO_PAGE, false);
            self.slots[slot].is_recent = false;
        }
    }

    /// Empties it and gives back its memory, unless some page is dirty. Only while none is read or written.
    pub(crate) fn release(&mut self) {
        if self.dirty == 0 && self.slots.len() > IDLE_PAGES_MAX {
            for slot in 0..self.slots.len() {
                let bucket = self.bucket_of(self.slots[slot].page);
                self.buckets[bucket] = 0;
            }
            self.slots.clear();
            self.records.clear();
            self.dirty_list.clear();
            self.urgent.clear();
            self.hand = 0;
        }
        spare::release(&mut self.slots);
        spare::release(&mut self.records);
    }

    fn is_busy(&self, slot: usize) -> bool {
        let Slot { page, is_loading, is_dirty, is_writing, .. } = self.slots[slot];
        is_loading || is_dirty || is_writing || self.protected.contains(&page)
    }

    /// The dirty pages of these chunks are to be written next.
    pub(crate) fn hurry(&mut self, chunks: &Range<u64>) {
        for page in self.pages.touching(chunks) {
            let slot = self
                .find(page)
                .filter(|&slot| self.slots[slot].is_dirty && !self.slots[slot].is_urgent);
            if let Some(slot) = slot {
                self.slots[slot].is_urgent = true;
                self.urgent.push(slot as u32);
            }
        }
    }

    pub(crate) fn has_dirty(&self) -> bool {
        self.dirty > 0
    }

    pub(crate) fn is_writing(&self) -> bool {
        !self.writing.is_empty()
    }

    pub(crate) fn has_urgent(&self) -> bool {
        !self.urgent.is_empty()
    }

    /// Whether pages must be written to make room.
    #[inline]
    pub(crate) fn is_crowded(&self) -> bool {
        self.is_starved || self.dirty > self.dirty_max
    }

    /// Takes the urgent pages, and with `takes_any` the oldest others. Not while it is writing.
    pub(crate) fn start_writing(&mut self, takes_any: bool, batch: &mut Batch) {
        let mut takes_neighbours = self.is_crowded();
        while self.writing.len() < WRITES_MAX {
            let index = match self.urgent.pop() {
                Some(index) => index as usize,
                None if takes_any && self.dirty > 0 => {
                    let index =
                        self.dirty_list.pop_front().expect("each dirty page is listed") as usize;
                    self.slots[index].is_in_dirty_list = false;
                    index
                }
                None => return,
            };
            // Pages that lie close together share the file system's own writes.
            if self.take_if_dirty(index, batch)
                && self.urgent.is_empty()
                && std::mem::take(&mut takes_neighbours)
            {
                let first = self.slots[index].page + 1;
                for page in first..first + NEIGHBOURS_MAX.min(4 * self.slots.len() as u64) {
                    if self.writing.len() == WRITES_MAX {
                        return;
                    }
                    _ = self.find(page).is_some_and(|slot| self.take_if_dirty(slot, batch));
                }
            }
        }
    }

    fn take_if_dirty(&mut self, index: usize, batch: &mut Batch) -> bool {
        let slot = &mut self.slots[index];
        let is_dirty = std::mem::take(&mut slot.is_dirty);
        if is_dirty {
            (slot.is_writing, slot.is_urgent) = (true, false);
            self.dirty -= 1;
            self.writing.push(index as u32);
            self.pages.encode(self.slots[index].page, &self.records[self.records_of(index)], batch);
        }
        is_dirty
    }

    /// After a failure the pages are dirty again, and none is urgent.
    pub(crate) fn finish_writing(&mut self, is_durable: bool) {
        while let Some(index) = self.writing.pop() {
            self.slots[index as usize].is_writing = false;
            if !is_durable {
                self.make_dirty(index as usize);
            }
        }
        while let Some(index) = self.urgent.pop_if(|_| !is_durable) {
            self.slots[index as usize].is_urgent = false;
        }
        self.is_starved = false;
    }
}

#[cfg(test)]
mod tests {
    use tercet_protocol::ReplicaId;

    use super::*;

    #[test]
    fn its_memory_is_the_same_for_any_large_volume_and_it_loses_no_dirty_page() {
        let used = [1 << 40, 10 << 40].map(|size_bytes| {
            let geometry = Geometry::standard(size_bytes);
            let mut cache =
                SumCache::new(Pages::new(ReplicaId::default(), geometry), geometry, 1 << 30);
            let (mut batch, mut written) = (Batch::default(), 0);
            for page in (0..5000).map(|number| number * 67) {
                let slot = cache.find_room().unwrap();
                cache.insert(slot, page, false);
                cache.get_mut(page * 24).set(0, Some(1));
                while cache.is_crowded() || (page == 4999 * 67 && cache.has_dirty()) {
                    batch.clear();
                    cache.start_writing(true, &mut batch);
                    cache.finish_writing(true);
                    written += batch.pieces().count();
                }
            }
            assert_eq!(written, 5000);
            (
                cache.records.capacity() * size_of::<ChunkSums>(),
                cache.slots.capacity(),
                cache.buckets.len(),
            )
        });
        assert_eq!(used[0], used[1]);
        assert!(used[0].0 <= (4 << 20) + (1 << 30) / 800, "{used:?}");
    }
}
