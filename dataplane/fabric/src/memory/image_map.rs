//! A mapped image, written around the cache with one fence for a batch.

use std::cell::Cell;

use super::{SharedMap, streaming};

const PAGE_BYTES: usize = 4096;

#[derive(Debug)]
pub struct ImageMap {
    map: SharedMap,
    /// A bit for each page that has been written since the last fence, by its number's remainder.
    unfenced: Cell<u64>,
}

impl ImageMap {
    pub fn new(map: SharedMap) -> Self {
        Self { map, unfenced: Cell::new(0) }
    }

    /// Until the next [`settled`](Self::settled), other threads and the kernel may see old bytes.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.map.address_of(offset, bytes.len()).as_ptr();
        let count = (offset % PAGE_BYTES + bytes.len()).div_ceil(PAGE_BYTES).clamp(1, 64);
        let pages = (u64::MAX >> (64 - count)).rotate_left((offset / PAGE_BYTES % 64) as u32);
        if self.unfenced.get() & pages != 0 {
            self.settled();
        }
        self.unfenced.set(self.unfenced.get() | pages);
        // SAFETY: the range is mapped, and nothing borrows from it. Each way to these bytes fences
        // first. Like another process, another thread can only get a copy with old content.
        unsafe { streaming::copy(bytes, target) }
    }

    /// The map, with every write in it.
    #[inline]
    pub fn settled(&self) -> &SharedMap {
        if self.unfenced.take() != 0 {
            streaming::fence();
        }
        &self.map
    }
}

impl Drop for ImageMap {
    fn drop(&mut self) {
        self.settled();
    }
}
