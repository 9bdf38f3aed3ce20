//! The layout of a shared-memory connection, and the rules for moving messages through it.
//!
//! Each side writes one half: three words, a ring of 64-byte descriptors, and a ring of payload
//! bytes. A descriptor carries its own number, so the consumer polls the very line that holds the
//! header. Both sides work out where each payload lies; no offset is read from shared memory.
//! The peer can write anywhere at any time, so each value is read once and checked.

use std::sync::atomic::{Ordering, fence};

use tercet_memory::{BUFFER_BYTES_MAX, SharedMap};

use crate::{Error, Header};

/// One huge page.
pub(super) const MAP_BYTES: usize = 2 << 20;
pub(super) const HALF_BYTES: usize = MAP_BYTES / 2;

// Far enough apart that the adjacent-line prefetcher does not join them.
const CONSUMED: usize = 0;
const IS_ASLEEP: usize = 128;
const WANTS_ROOM: usize = 256;

pub(super) const DESCRIPTORS: usize = 4096;
const DESCRIPTOR_BYTES: usize = 64;
const DEPTH_MAX: usize = 256;
const PAYLOADS: usize = DESCRIPTORS + DEPTH_MAX * DESCRIPTOR_BYTES;

/// What the rings lie in. The model checker has its own, with smaller rings.
pub(crate) trait Memory {
    const DEPTH: usize = DEPTH_MAX;
    const PAYLOAD_RING_BYTES: u64 = (HALF_BYTES - PAYLOADS) as u64;

    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    fn swap(&self, offset: usize, value: u64, order: Ordering) -> u64;
    fn fence(&self);
    fn copy_in(&self, offset: usize, bytes: &[u8]);
    fn copy_out(&self, offset: usize, bytes: &mut [u8]);
}

impl Memory for SharedMap {
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        SharedMap::load(self, offset, order)
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        SharedMap::store(self, offset, value, order);
    }

    fn swap(&self, offset: usize, value: u64, order: Ordering) -> u64 {
        SharedMap::swap(self, offset, value, order)
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    fn copy_in(&self, offset: usize, bytes: &[u8]) {
        SharedMap::copy_in(self, offset, bytes);
    }

    fn copy_out(&self, offset: usize, bytes: &mut [u8]) {
        SharedMap::copy_out(self, offset, bytes);
    }
}

#[derive(Debug)]
pub(crate) struct Rings<M = SharedMap> {
    map: M,
    own_half: usize,
    peer_half: usize,
}

impl<M: Memory> Rings<M> {
    pub(super) fn new(map: M, is_acceptor: bool) -> Self {
        let (own_half, peer_half) = if is_acceptor { (0, HALF_BYTES) } else { (HALF_BYTES, 0) };
        Self { map, own_half, peer_half }
    }

    fn store_own(&self, offset: usize, value: u64, order: Ordering) {
        self.map.store(self.own_half + offset, value, order);
    }

    fn load_peer(&self, offset: usize, order: Ordering) -> u64 {
        self.map.load(self.peer_half + offset, order)
    }

    /// The caller fences, and looks at the rings again, before it sleeps.
    pub(crate) fn set_asleep(&self, asleep: bool) {
        self.store_own(IS_ASLEEP, asleep.into(), Ordering::Relaxed);
    }

    /// Call after publishing. The fence pairs with the sleeper's, so that either it sees what was
    /// published or we see that it sleeps.
    pub(super) fn take_need_to_wake_peer(&self, has_produced: bool) -> bool {
        self.map.fence();
        self.load_peer(IS_ASLEEP, Ordering::Acquire) != 0
            && (has_produced || self.load_peer(WANTS_ROOM, Ordering::Relaxed) != 0)
            && self.map.swap(self.peer_half + IS_ASLEEP, 0, Ordering::Relaxed) != 0
    }
}

fn descriptor<M: Memory>(number: u64) -> usize {
    DESCRIPTORS + number as usize % M::DEPTH * DESCRIPTOR_BYTES
}

/// Where a payload goes when the last one ended at `cursor`: whole cache lines, never split by the
/// end of the ring. Returns its offset in the half, and the new cursor.
fn place<M: Memory>(cursor: u64, length: usize) -> (usize, u64) {
    let padded = length.next_multiple_of(64) as u64;
    let left = M::PAYLOAD_RING_BYTES - cursor % M::PAYLOAD_RING_BYTES;
    let start = if padded > left { cursor + left } else { cursor };
    (PAYLOADS + (start % M::PAYLOAD_RING_BYTES) as usize, start + padded)
}

#[derive(Debug)]
pub(super) struct Producer {
    produced: u64,
    consumed: u64,
    cursor: u64,
    /// Where the cursor stood before each message that is still in the ring.
    cursors: Box<[u64; DEPTH_MAX]>,
    wants_room: bool,
}

impl Producer {
    pub(super) fn new() -> Self {
        let cursors = Box::new([0; DEPTH_MAX]);
        Self { produced: 0, consumed: 0, cursor: 0, cursors, wants_room: false }
    }

    fn fits<M: Memory>(&self, end: u64) -> bool {
        let is_empty = self.consumed == self.produced;
        let tail =
            if is_empty { self.cursor } else { self.cursors[self.consumed as usize % M::DEPTH] };
        self.produced - self.consumed < M::DEPTH as u64 && end - tail <= M::PAYLOAD_RING_BYTES
    }

    fn fits_after_refresh<M: Memory>(&mut self, rings: &Rings<M>, end: u64) -> bool {
        // A count out of range can only starve or confuse the peer that wrote it.
        let consumed = rings.load_peer(CONSUMED, Ordering::Acquire);
        self.consumed = consumed.clamp(self.consumed, self.produced);
        self.fits::<M>(end)
    }

    fn set_wants_room<M: Memory>(&mut self, rings: &Rings<M>, wants_room: bool) {
        if self.wants_room != wants_room {
            self.wants_room = wants_room;
            rings.store_own(WANTS_ROOM, wants_room.into(), Ordering::Relaxed);
            rings.map.fence();
        }
    }

    pub(super) fn push<M: Memory>(
        &mut self,
        rings: &Rings<M>,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        let (offset, end) = place::<M>(self.cursor, payload.len());
        if !self.fits::<M>(end) && !self.fits_after_refresh(rings, end) {
            // Room that is made after this is announced, so one more look leaves no gap.
            self.set_wants_room(rings, true);
            if !self.fits_after_refresh(rings, end) {
                return false;
            }
        }
        self.set_wants_room(rings, false);
        let slot = descriptor::<M>(self.produced);
        rings.map.copy_in(rings.own_half + offset, payload);
        rings.map.copy_in(rings.own_half + slot + size_of::<u64>(), header);
        self.cursors[self.produced as usize % M::DEPTH] = self.cursor;
        self.cursor = end;
        self.produced += 1;
        rings.store_own(slot, self.produced << 32 | payload.len() as u64, Ordering::Release);
        true
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Consumer {
    consumed: u64,
    cursor: u64,
}

impl Consumer {
    /// The payload length of the next message, if there is one.
    pub(super) fn peek<M: Memory>(&self, rings: &Rings<M>) -> Result<Option<usize>, Error> {
        let word = rings.load_peer(descriptor::<M>(self.consumed), Ordering::Acquire);
        if (word >> 32) as u32 != (self.consumed + 1) as u32 {
            return Ok(None);
        }
        match word as u32 as usize {
            length @ 0..=BUFFER_BYTES_MAX => Ok(Some(length)),
            _ => Err(Error::Malformed("a payload over 128 KiB")),
        }
    }

    /// `payload` has the length that `peek` gave.
    pub(super) fn pop<M: Memory>(&mut self, rings: &Rings<M>, payload: &mut [u8]) -> Header {
        let (offset, end) = place::<M>(self.cursor, payload.len());
        let mut header = [0; size_of::<Header>()];
        let slot = rings.peer_half + descriptor::<M>(self.consumed);
        rings.map.copy_out(slot + size_of::<u64>(), &mut header);
        rings.map.copy_out(rings.peer_half + offset, payload);
        self.cursor = end;
        self.consumed += 1;
        header
    }

    /// The next payload is in the sender's cache, and can travel while this one is dealt with.
    #[inline]
    pub(super) fn prefetch_next(&self, rings: &Rings<SharedMap>) {
        if let Ok(Some(length)) = self.peek(rings) {
            rings.map.prefetch(rings.peer_half + place::<SharedMap>(self.cursor, length).0, length);
        }
    }

    pub(super) fn publish<M: Memory>(&self, rings: &Rings<M>) {
        rings.store_own(CONSUMED, self.consumed, Ordering::Release);
    }
}
