//! No block of the image changes, and no write of it is logged, until its old bytes are kept for the
//! newest snapshot. So neither a crash nor a replay can change a snapshot.
//!
//! That holds in a repair too, since its target may yet become a source. A mend is the exception, if it
//! brings back the bytes that the block should have had.

use std::ops::Range;

use tercet_protocol::{Blocks, NO_SUM, Operation, Step, ZEROS, each_block, sum_block};

use super::{Store, extent};
use crate::kept::{ImageSums, Order};
use crate::{Disk, Stamp};

/// The most chunks that one job keeps blocks of.
pub(super) const KEEP_CHUNKS_MAX: usize = 128;

impl<D: Disk> Store<D> {
    /// The blocks of a chunk that a write could not change without room for their old bytes.
    pub(super) fn unheld(&self, chunk: u64) -> Blocks {
        let held = self.snapshots.held.get(chunk as usize).copied().unwrap_or(0);
        if self.snapshots.tables.in_use().list.is_empty() { 0 } else { !held }
    }

    pub(super) fn note_held(&mut self, list: &[ImageSums]) {
        let chunks = self.geometry.chunks() as usize;
        if self.snapshots.held.len() != chunks {
            self.snapshots.held = vec![0; chunks];
        }
        list.iter().for_each(|image| self.snapshots.held[image.chunk as usize] |= image.blocks);
    }

    /// Whether `held` has all that is kept of the chunk which this step asks about. If not, that is
    /// being seen to.
    pub(super) fn knows_held(&mut self, step: Step) -> bool {
        if self.snapshots.is_keeping {
            return false;
        }
        if !self.snapshots.is_active || self.snapshots.asked_for == Some(step.id) {
            return true;
        }
        let Some(image) = self.image_sums(step.index, 0, true) else { return false };
        let mut job = self.new_job(Order::Keep);
        job.image.push(image);
        (self.snapshots.is_keeping, self.snapshots.asked_for) = (true, Some(step.id));
        self.start_job(job);
        false
    }

    pub(super) fn forget_held(&mut self, chunk: u64) {
        self.snapshots.held.get_mut(chunk as usize).into_iter().for_each(|held| *held = 0);
    }

    /// `None` while the chunk's page of checksums is on its way.
    pub(super) fn image_sums(
        &mut self,
        chunk: u64,
        blocks: Blocks,
        is_next: bool,
    ) -> Option<ImageSums> {
        if !self.has_sums_for(chunk, is_next) {
            return None;
        }
        let (geometry, is_current) = (self.geometry, self.is_current);
        let is_unsummed = self.integrity.is_unsummed;
        let (record, stamp) = self.sums_of(chunk);
        let mut image = ImageSums {
            chunk,
            blocks,
            known: record.known(stamp),
            sums: record.sums_under(stamp),
            is_zeros: stamp == Stamp::ZEROS,
            is_unsummed: is_unsummed || record.is_unsummed(stamp),
            is_current,
        };
        for index in each_block(blocks & !image.known) {
            let offset = geometry.bytes_of(chunk).start + index as u64 * geometry.block_bytes();
            let logged = self.logged_sums.get(&offset).filter(|&&sum| sum != NO_SUM);
            image.sums[index] = logged.map_or(image.sums[index], |&sum| sum.into());
        }
        Some(image)
    }

    /// The page of the next operation must not give way to those of later ones.
    fn has_sums_for(&mut self, chunk: u64, is_next: bool) -> bool {
        let has_sums = self.has_sums_of(chunk);
        if is_next {
            let page = self.sums.pages.touching(&(chunk..chunk + 1));
            self.sums.protected = if has_sums { 0..0 } else { page };
        }
        has_sums
    }

    /// The bytes that an operation changes, if any. `None` for one that blocks must not be kept past,
    /// since it changes or describes the snapshots, or changes checksums.
    fn bytes_changed_by(&self, operation: &Operation<D::Payload>) -> Option<Range<u64>> {
        match *operation {
            Operation::Write { offset, ref payload, .. } => {
                Some(extent(offset, payload.as_ref().len() as u32))
            }
            Operation::Zero { offset, length, .. } => Some(extent(offset, length)),
            Operation::Match { step, .. } if step.level.is_copy() => {
                Some(self.geometry.bytes_of(step.index))
            }
            Operation::Read { .. } | Operation::Map { .. } | Operation::Query { .. } => Some(0..0),
            Operation::Describe(step) | Operation::Match { step, .. } => {
                (!step.level.is_of_snapshots()).then_some(0..0)
            }
            _ => None,
        }
    }

    /// The blocks of a chunk that the waiting operation at this index would change, and that are not
    /// known to be kept.
    fn blocks_to_keep(&self, index: usize, chunk: u64, bytes: &Range<u64>) -> Blocks {
        // So that trimming a new volume, as mkfs does, keeps nothing.
        let stays_zeros = matches!(self.queue.waiting[index], Operation::Zero { .. })
            && self.stamps.get(chunk) == Stamp::ZEROS;
        let changed = match self.queue.waiting[index] {
            Operation::Mend { newer, .. } => newer,
            _ if stays_zeros => 0,
            _ => self.geometry.blocks_touching(chunk, bytes),
        };
        changed & self.unheld(chunk)
    }

    /// A repair copies whole chunks, though few of their blocks may differ.
    fn spare_equal_blocks(&self, index: usize, image: &mut ImageSums) {
        let Operation::Match { description, .. } = &self.queue.waiting[index] else { return };
        // After a crash, a saved checksum may be that of earlier bytes.
        if self.is_guessed(self.geometry.region_of(image.chunk)) {
            return;
        }
        let (geometry, whole) = (self.geometry, self.geometry.bytes_of(image.chunk));
        let bytes = description.as_ref().map_or(&ZEROS[..whole.clone().count()], AsRef::as_ref);
        let size = geometry.block_bytes() as usize;
        for (index, (block, offset)) in bytes.chunks(size).zip(whole.step_by(size)).enumerate() {
            let sum =
                self.marker().lost_sum(block, offset).unwrap_or_else(|| sum_block(geometry, block));
            image.blocks &= !(Blocks::from(image.sums[index] == sum) << index);
        }
    }

    /// Whether all that the next operation changes is kept. If not, that is being seen to, and for the
    /// operations behind it too, so that they share its syncs.
    #[inline(never)]
    pub(super) fn has_kept_for_next(&mut self) -> bool {
        if self.snapshots.summary.is_unsure {
            if !self.snapshots.is_keeping {
                self.store_tables(self.snapshots.tables.clone(), None);
            }
            return false;
        }
        let (bytes, batch) = match &self.queue.waiting[0] {
            // Those behind it would keep the bad blocks that it is about to mend.
            &Operation::Mend { chunk, .. } => (self.geometry.bytes_of(chunk), 1),
            next => (self.bytes_changed_by(next).unwrap_or(0..0), self.queue.waiting.len()),
        };
        let is_kept = |chunk| self.blocks_to_keep(0, chunk, &bytes) == 0;
        if bytes.is_empty() || self.geometry.chunks_touching(&bytes).all(is_kept) {
            return true;
        } else if self.snapshots.is_keeping {
            return false;
        }
        let mut job = self.new_job(Order::Keep);
        let is_clear = self.gather(0, &bytes, &mut job.image) && job.image.is_empty();
        for index in 1..if job.image.is_empty() { 0 } else { batch } {
            let Some(bytes) = self.bytes_changed_by(&self.queue.waiting[index]) else { break };
            if !bytes.is_empty() {
                self.gather(index, &bytes, &mut job.image);
            }
        }
        if job.image.is_empty() {
            self.recycle(job);
        } else {
            self.snapshots.is_keeping = true;
            self.start_job(job);
        }
        is_clear
    }

    /// Adds what the waiting operation at this index needs kept. False if it has left any out.
    fn gather(&mut self, index: usize, bytes: &Range<u64>, list: &mut Vec<ImageSums>) -> bool {
        for chunk in self.geometry.chunks_touching(bytes) {
            let blocks = self.blocks_to_keep(index, chunk, bytes);
            if blocks == 0 {
                continue;
            }
            let has_room = list.len() < KEEP_CHUNKS_MAX;
            let Some(mut image) =
                has_room.then(|| self.image_sums(chunk, blocks, index == 0)).flatten()
            else {
                return false;
            };
            self.spare_equal_blocks(index, &mut image);
            match list.iter_mut().find(|other| other.chunk == chunk) {
                Some(other) => other.blocks |= image.blocks,
                None => list.extend((image.blocks != 0).then_some(image)),
            }
        }
        true
    }
}
