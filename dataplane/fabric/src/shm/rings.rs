//! The layout of a shared-memory connection, and the rules for moving messages through it.
//!
//! Each side writes one half: three words, a ring of 64-byte descriptors, and a ring of payload
//! bytes. A descriptor carries its own number, so the consumer polls the very line that holds the
//! header. Both sides work out where each payload lies; no offset is read from shared memory.
//! The peer can write anywhere at any time, so each value is read once and checked.

use std::sync::atomic::{AtomicU64, Ordering, fence};

use crate::{BUFFER_BYTES_MAX, Error, Header, SharedMap};

/// One huge page.
pub(super) const MAP_BYTES: usize = 2 << 20;
const HALF_BYTES: usize = MAP_BYTES / 2;

// Far enough apart that the adjacent-line prefetcher does not join them.
const CONSUMED: usize = 0;
const IS_ASLEEP: usize = 128;
const WANTS_ROOM: usize = 256;

const DESCRIPTORS: usize = 4096;
const DESCRIPTOR_BYTES: usize = 64;
const DEPTH: usize = 256;
const PAYLOADS: usize = DESCRIPTORS + DEPTH * DESCRIPTOR_BYTES;
const PAYLOAD_RING_BYTES: u64 = (HALF_BYTES - PAYLOADS) as u64;

#[derive(Debug)]
pub(crate) struct Rings {
    map: SharedMap,
    own_half: usize,
    peer_half: usize,
}

impl Rings {
    pub(super) fn new(map: SharedMap, is_acceptor: bool) -> Self {
        let (own_half, peer_half) = if is_acceptor { (0, HALF_BYTES) } else { (HALF_BYTES, 0) };
        Self { map, own_half, peer_half }
    }

    fn own(&self, offset: usize) -> &AtomicU64 {
        self.map.word(self.own_half + offset)
    }

    fn peer(&self, offset: usize) -> &AtomicU64 {
        self.map.word(self.peer_half + offset)
    }

    /// The caller fences, and looks at the rings again, before it sleeps.
    pub(crate) fn set_asleep(&self, asleep: bool) {
        self.own(IS_ASLEEP).store(asleep.into(), Ordering::Relaxed);
    }

    /// Call after publishing. The fence pairs with the sleeper's, so that either it sees what was
    /// published or we see that it sleeps.
    pub(super) fn take_need_to_wake_peer(&self, has_produced: bool) -> bool {
        fence(Ordering::SeqCst);
        self.peer(IS_ASLEEP).load(Ordering::Acquire) != 0
            && (has_produced || self.peer(WANTS_ROOM).load(Ordering::Relaxed) != 0)
            && self.peer(IS_ASLEEP).swap(0, Ordering::Relaxed) != 0
    }
}

fn descriptor(number: u64) -> usize {
    DESCRIPTORS + number as usize % DEPTH * DESCRIPTOR_BYTES
}

/// Where a payload goes when the last one ended at `cursor`: whole cache lines, never split by the
/// end of the ring. Returns its offset in the half, and the new cursor.
fn place(cursor: u64, length: usize) -> (usize, u64) {
    let padded = length.next_multiple_of(64) as u64;
    let left = PAYLOAD_RING_BYTES - cursor % PAYLOAD_RING_BYTES;
    let start = if padded > left { cursor + left } else { cursor };
    (PAYLOADS + (start % PAYLOAD_RING_BYTES) as usize, start + padded)
}

#[derive(Debug)]
pub(super) struct Producer {
    produced: u64,
    consumed: u64,
    cursor: u64,
    /// Where the cursor stood before each message that is still in the ring.
    cursors: Box<[u64; DEPTH]>,
    wants_room: bool,
}

impl Producer {
    pub(super) fn new() -> Self {
        let cursors = Box::new([0; DEPTH]);
        Self { produced: 0, consumed: 0, cursor: 0, cursors, wants_room: false }
    }

    fn fits(&self, end: u64) -> bool {
        let is_empty = self.consumed == self.produced;
        let tail =
            if is_empty { self.cursor } else { self.cursors[self.consumed as usize % DEPTH] };
        self.produced - self.consumed < DEPTH as u64 && end - tail <= PAYLOAD_RING_BYTES
    }

    fn fits_after_refresh(&mut self, rings: &Rings, end: u64) -> bool {
        // A count out of range can only starve or confuse the peer that wrote it.
        let consumed = rings.peer(CONSUMED).load(Ordering::Acquire);
        self.consumed = consumed.clamp(self.consumed, self.produced);
        self.fits(end)
    }

    fn set_wants_room(&mut self, rings: &Rings, wants_room: bool) {
        if self.wants_room != wants_room {
            self.wants_room = wants_room;
            rings.own(WANTS_ROOM).store(wants_room.into(), Ordering::Relaxed);
            fence(Ordering::SeqCst);
        }
    }

    pub(super) fn push(&mut self, rings: &Rings, header: &Header, payload: &[u8]) -> bool {
        let (offset, end) = place(self.cursor, payload.len());
        if !self.fits(end) && !self.fits_after_refresh(rings, end) {
            // Room that is made after this is announced, so one more look leaves no gap.
            self.set_wants_room(rings, true);
            if !self.fits_after_refresh(rings, end) {
                return false;
            }
        }
        self.set_wants_room(rings, false);
        let slot = descriptor(self.produced);
        rings.map.copy_in(rings.own_half + offset, payload);
        rings.map.copy_in(rings.own_half + slot + size_of::<u64>(), header);
        self.cursors[self.produced as usize % DEPTH] = self.cursor;
        self.cursor = end;
        self.produced += 1;
        rings.own(slot).store(self.produced << 32 | payload.len() as u64, Ordering::Release);
        true
    }
}

#[derive(Debug, Default)]
pub(super) struct Consumer {
    consumed: u64,
    cursor: u64,
}

impl Consumer {
    /// The payload length of the next message, if there is one.
    pub(super) fn peek(&self, rings: &Rings) -> Result<Option<usize>, Error> {
        let word = rings.peer(descriptor(self.consumed)).load(Ordering::Acquire);
        if (word >> 32) as u32 != (self.consumed + 1) as u32 {
            return Ok(None);
        }
        match word as u32 as usize {
            length @ 0..=BUFFER_BYTES_MAX => Ok(Some(length)),
            _ => Err(Error::Malformed("a payload over 128 KiB")),
        }
    }

    /// `payload` has the length that `peek` gave.
    pub(super) fn pop(&mut self, rings: &Rings, payload: &mut [u8]) -> Header {
        let (offset, end) = place(self.cursor, payload.len());
        let mut header = [0; size_of::<Header>()];
        let slot = rings.peer_half + descriptor(self.consumed);
        rings.map.copy_out(slot + size_of::<u64>(), &mut header);
        rings.map.copy_out(rings.peer_half + offset, payload);
        self.cursor = end;
        self.consumed += 1;
        header
    }

    pub(super) fn publish(&self, rings: &Rings) {
        rings.own(CONSUMED).store(self.consumed, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A peer that writes junk over everything may be refused, but never takes us out of bounds.
    #[test]
    fn scribbling_is_harmless() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(MAP_BYTES as u64).unwrap();
        let rings = Rings::new(SharedMap::new(&file, MAP_BYTES).unwrap(), true);
        let (mut producer, mut consumer) = (Producer::new(), Consumer::default());
        let mut random = fastrand::Rng::with_seed(1);
        let mut payload = vec![0; BUFFER_BYTES_MAX];
        let (mut delivered, mut refused) = (0, 0);
        for _ in 0..20_000 {
            let consumed = random.choice([u64::MAX, 0, producer.produced.wrapping_sub(3)]).unwrap();
            rings.peer(CONSUMED).store(consumed, Ordering::Relaxed);
            producer.push(&rings, &[0; 40], &payload[..random.usize(..=BUFFER_BYTES_MAX)]);
            let word = (consumer.consumed + 1) << 32 | random.u64(..2 * BUFFER_BYTES_MAX as u64);
            rings.peer(descriptor(consumer.consumed)).store(word, Ordering::Relaxed);
            match consumer.peek(&rings) {
                Ok(length) => {
                    consumer.pop(&rings, &mut payload[..length.unwrap()]);
                    delivered += 1;
                }
                Err(_) => refused += 1,
            }
        }
        assert!(delivered > 1000 && refused > 1000, "{delivered} {refused}");
    }
}
