//! Blocks that took long to fail, so that the disk is not asked for them again.
//!
//! A drive may retry a bad sector for many seconds, and serve nothing else meanwhile. The relay then
//! drops the replica before it learns why. So the replica remembers the block, fails its reads at
//! once, and reports it when it is current again.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tercet_protocol::BLOCK_BYTES;

use crate::disk::SUSPECTS_MAX;

/// A failure that comes sooner costs little, and may be a passing one.
const SLOW: Duration = Duration::from_millis(500);
/// All are tried again this long after the last was added.
const MEMORY: Duration = Duration::from_secs(600);

// A slot holds 0, or a block's offset plus one of these.
const BAD: u64 = 1;
const REWRITTEN: u64 = 2;
/// The block has failed again after a write, so another will not help.
const INCURABLE: u64 = 3;

#[derive(Debug, Default)]
pub(crate) struct SlowFaults {
    has_any: AtomicBool,
    slots: [AtomicU64; SUSPECTS_MAX],
    /// How many have been added, and when the last was. The core never takes this.
    added: Mutex<Option<(usize, Instant)>>,
}

fn split(slot: &AtomicU64) -> (u64, u64) {
    let word = slot.load(Relaxed);
    (word - word % u64::from(BLOCK_BYTES), word % u64::from(BLOCK_BYTES))
}

impl SlowFaults {
    /// The offsets of the blocks that are not to be read.
    #[inline]
    pub(crate) fn blocks(&self) -> impl Iterator<Item = u64> {
        let slots = if self.has_any.load(Relaxed) { &self.slots[..] } else { &[] };
        let is_bad = |&(_, state): &(u64, u64)| state == BAD || state == INCURABLE;
        slots.iter().map(split).filter(is_bad).map(|(offset, _)| offset)
    }

    /// `offset` is a block's.
    #[inline]
    pub(crate) fn touch(&self, offset: u64, length: usize) -> bool {
        self.blocks().any(|block| (offset..offset + length as u64).contains(&block))
    }

    #[inline]
    pub(crate) fn note_write(&self, bytes: Range<u64>) {
        for slot in if self.has_any.load(Relaxed) { &self.slots[..] } else { &[] } {
            let (block, state) = split(slot);
            if state == BAD && bytes.start < block + u64::from(BLOCK_BYTES) && block < bytes.end {
                slot.store(block + REWRITTEN, Relaxed);
            }
        }
    }

    /// A read of this one block has failed after so long.
    pub(crate) fn note_failure(&self, block: u64, took: Duration) {
        if took < SLOW {
            return;
        }
        let mut added = self.added.lock().expect("a panic aborts the process");
        let count = added.map_or(0, |(count, _)| count);
        match self.slots.iter().find(|slot| split(slot) == (block, REWRITTEN)) {
            Some(slot) => slot.store(block + INCURABLE, Relaxed),
            None if self.touch(block, 1) => return,
            None => self.slots[count % SUSPECTS_MAX].store(block + BAD, Relaxed),
        }
        *added = Some((count + 1, Instant::now()));
        self.has_any.store(true, Relaxed);
    }

    pub(crate) fn forget_old(&self) {
        let mut added = self.added.lock().expect("a panic aborts the process");
        if added.take_if(|(_, at)| at.elapsed() > MEMORY).is_some() {
            self.has_any.store(false, Relaxed);
            self.slots.iter().for_each(|slot| slot.store(0, Relaxed));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_block_is_tried_again_after_its_first_write_only() {
        let faults = SlowFaults::default();
        faults.note_failure(0, SLOW / 2);
        faults.note_failure(8192, SLOW);
        assert!(faults.touch(4096, 8192) && !faults.touch(0, 8192));
        faults.note_write(4096..8192);
        assert!(faults.touch(8192, 512));
        faults.note_write(8192..12288);
        assert_eq!(faults.blocks().count(), 0);
        faults.note_failure(8192, SLOW);
        faults.note_write(8192..12288);
        assert_eq!(Vec::from_iter(faults.blocks()), [8192]);
    }
}
