//! A repair's target: it matches its image against the source's descriptions.

use tercet_protocol::{
    Blocks, Differences, Finding, Geometry, Level, Operation, Seq, Step, sum_block,
};

use super::{Store, is_zeros};
use crate::queue::{Claim, Purpose};
use crate::{Disk, Stamp};

/// The regions that have been compared in the present stream. In those, each chunk is either
/// unknown or equal to the source's.
#[derive(Debug)]
pub(super) struct Survey {
    is_pending: Vec<bool>,
    pending: usize,
}

impl Survey {
    pub(super) fn new(geometry: Geometry) -> Self {
        let pending = geometry.regions() as usize;
        Self { is_pending: vec![true; pending], pending }
    }

    pub(super) fn restart(&mut self) {
        self.is_pending.fill(true);
        self.pending = self.is_pending.len();
    }

    pub(super) fn covers(&self, region: u64) -> bool {
        self.is_complete() || !self.is_pending[region as usize]
    }

    pub(super) fn is_complete(&self) -> bool {
        self.pending == 0
    }

    fn add(&mut self, region: u64) {
        self.pending -= usize::from(std::mem::take(&mut self.is_pending[region as usize]));
    }
}

impl<D: Disk> Store<D> {
    /// Makes this image the one that the epoch starts from.
    pub(super) fn adopt_image(&mut self) {
        let adopted = Stamp::adopted_at(self.rank_at(Seq(0)));
        for region in 0..self.geometry.regions() {
            self.survey.add(region);
            if self.stamps.has_unknown(region) {
                for chunk in self.geometry.chunks_of(region) {
                    if self.stamps.get(chunk) == Stamp::UNKNOWN {
                        self.set_stamp(chunk, adopted);
                    }
                }
            }
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn start_match(&mut self, step: Step, stamp: Stamp) -> bool {
        let Some(Operation::Match { description, .. }) = self.queue.waiting.front() else {
            unreachable!("the caller found one");
        };
        match (step.level, description) {
            (Level::Digests | Level::Stamps, _) => {
                let theirs = self.take_description().expect("a list is never empty");
                let differences = match step.level {
                    Level::Digests => self.compare_digests(step.index, theirs.as_ref()),
                    _ => self.compare_stamps(step.index, theirs.as_ref()),
                };
                self.answer_step(step, stamp, Finding::Differences(differences));
                true
            }
            (Level::StampsAndSums, _) => self.match_stamps_and_sums(step),
            (Level::Hash, hash) => {
                let hash = hash.as_ref().and_then(|hash| hash.as_ref().try_into().ok());
                let purpose = Purpose::Verify(step, stamp, hash.expect("its length was checked"));
                let bytes = self.geometry.bytes_of(step.index);
                // No write may start between the reading and the taking of the stamp.
                let claim = Claim::exclusive(bytes.clone());
                let may_start = self.may_restamp(&claim);
                if may_start {
                    self.queue.waiting.pop_front();
                    let number = self.start_on_chunk(claim, step.index, purpose);
                    self.read_more(number, bytes, false);
                }
                may_start
            }
            _ => self.start_copy(step, stamp),
        }
    }

    pub(super) fn take_description(&mut self) -> Option<D::Payload> {
        match self.queue.waiting.pop_front() {
            Some(Operation::Match { description, .. }) => description,
            _ => unreachable!("the caller found one"),
        }
    }

    fn compare_digests(&mut self, overview: u64, theirs: &[u8]) -> Differences {
        let mut differences = Differences::NONE;
        let pairs = self.geometry.regions_of(overview).zip(theirs.as_chunks().0);
        for (index, (region, theirs)) in pairs.enumerate() {
            if self.stamps.digest(region).to_le_bytes() == *theirs
                && !self.stamps.has_unknown(region)
            {
                self.survey.add(region);
            } else {
                differences.suspect.set(index, true);
            }
        }
        differences
    }

    pub(super) fn compare_stamps(&mut self, region: u64, theirs: &[u8]) -> Differences {
        let mut differences = Differences::NONE;
        let pairs = self.geometry.chunks_of(region).zip(Stamp::list(theirs));
        for (index, (chunk, theirs)) in pairs.enumerate() {
            let ours = self.stamps.get(chunk);
            if ours != theirs || ours == Stamp::UNKNOWN {
                let is_unsure = theirs != Stamp::ZEROS && (ours.is_vague() || theirs.is_vague());
                differences.suspect.set(index, true);
                differences.unsure.set(index, is_unsure);
                differences.zeros.set(index, theirs == Stamp::ZEROS);
                self.set_stamp(chunk, Stamp::UNKNOWN);
            }
        }
        self.survey.add(region);
        differences
    }

    fn start_on_chunk(&mut self, claim: Claim, chunk: u64, purpose: Purpose) -> u64 {
        let number = self.queue.start(claim, self.geometry.bytes_of(chunk), purpose);
        self.flags.note_change(self.geometry.region_of(chunk), self.now, number + 1);
        number
    }

    fn start_copy(&mut self, step: Step, stamp: Stamp) -> bool {
        let bytes = self.geometry.bytes_of(step.index);
        let claim = Claim::for_zeroing(bytes.clone());
        if !self.may_change(&claim) {
            return false;
        }
        let number = self.start_on_chunk(claim, step.index, Purpose::Copy(step, stamp));
        match self.take_description() {
            Some(payload) if step.level == Level::Salvage => {
                let running = self.queue.get_mut(number);
                (running.purpose, running.held) = (Purpose::Salvage(step, stamp), Some(payload));
                self.read_more(number, bytes, true);
            }
            Some(payload) => {
                self.take_chunk(step.index, stamp, payload.as_ref());
                self.write_sparsely(number, step.index, payload, Blocks::MAX);
            }
            None => {
                self.take_chunk(step.index, stamp, &[]);
                self.disk.zero(number, bytes.start, (bytes.end - bytes.start) as u32, true);
            }
        }
        true
    }

    /// Gives the chunk the stamp, and the checksums of these bytes, which are followed by zeros. A
    /// block of markers gets the checksum that they name.
    fn take_chunk(&mut self, chunk: u64, stamp: Stamp, bytes: &[u8]) {
        let (geometry, marker) = (self.geometry, self.marker());
        if stamp != Stamp::ZEROS {
            let record = self.change_sums(chunk, Stamp::ZEROS, stamp);
            let offsets = geometry.bytes_of(chunk).step_by(geometry.block_bytes() as usize);
            for (index, (block, offset)) in
                bytes.chunks(geometry.block_bytes() as usize).zip(offsets).enumerate()
            {
                record.set(
                    index,
                    marker.lost_sum(block, offset).or_else(|| Some(sum_block(geometry, block))),
                );
            }
        }
        self.set_stamp(chunk, stamp);
    }

    /// Writes these blocks of a chunk, and makes holes of those that are zeros.
    pub(super) fn write_sparsely(
        &mut self,
        number: u64,
        chunk: u64,
        payload: D::Payload,
        blocks: Blocks,
    ) {
        let (offset, all) = (self.geometry.bytes_of(chunk).start, self.geometry.blocks_of(chunk));
        let parts = payload.as_ref().chunks(self.geometry.block_bytes() as usize).enumerate();
        let zeros =
            parts.fold(0, |zeros, (index, block)| zeros | Blocks::from(is_zeros(block)) << index);
        if all & blocks & !zeros == all {
            self.disk.write(number, offset, payload);
        } else {
            self.disk.patch(number, offset, payload, all & blocks & !zeros, blocks & zeros);
        }
    }

    /// `data` is `None` after an I/O error. It comes back if the step must wait.
    #[cold]
    #[inline(never)]
    pub(super) fn finish_match(
        &mut self,
        number: u64,
        purpose: Purpose,
        data: Option<D::Payload>,
        unreadable: Blocks,
    ) -> Result<(), Option<D::Payload>> {
        let (step, stamp) = match purpose {
            Purpose::Copy(step, stamp) => (step, stamp),
            Purpose::Verify(step, ..) | Purpose::Salvage(step, _) | Purpose::Recheck(step, _)
                if !self.has_page_of(step.index) =>
            {
                return Err(data);
            }
            Purpose::Verify(step, stamp, hash) => {
                match data.filter(|data| self.hash(data.as_ref()) == hash) {
                    Some(data) => {
                        self.take_chunk(step.index, stamp, data.as_ref());
                        (step, stamp)
                    }
                    // The copy that follows may well mend a sector that cannot be read.
                    None => {
                        self.integrity.has_found_damage |= self.has_held(step.index, stamp);
                        self.set_stamp(step.index, Stamp::UNKNOWN);
                        (step, Stamp::UNKNOWN)
                    }
                }
            }
            Purpose::Salvage(step, stamp) => {
                self.salvage(number, step, stamp, data, unreadable);
                return Ok(());
            }
            Purpose::Recheck(step, stamp) => {
                self.report_on(step.index, data.as_ref().map_or(&[], AsRef::as_ref), unreadable);
                (step, stamp)
            }
            _ => unreachable!("these are a target's"),
        };
        self.answer_step(step, stamp, Finding::Nothing);
        self.end_operation(number);
        Ok(())
    }

    /// Copies a chunk that has markers, but keeps each sector that is just what the source has lost.
    fn salvage(
        &mut self,
        number: u64,
        step: Step,
        stamp: Stamp,
        own: Option<D::Payload>,
        unreadable: Blocks,
    ) {
        let (geometry, marker) = (self.geometry, self.marker());
        let (running, length) = (self.queue.get_mut(number), geometry.block_bytes() as usize);
        let theirs = running.held.take().expect("it came with the step");
        running.purpose = Purpose::Copy(step, stamp);
        let mut due = if own.is_some() { unreadable } else { Blocks::MAX };
        let merge = |own: &mut [u8]| {
            let pairs = own.chunks_mut(length).zip(theirs.as_ref().chunks(length));
            for (index, ((own, theirs), offset)) in
                pairs.zip(geometry.bytes_of(step.index).step_by(length)).enumerate()
            {
                let sum = (unreadable >> index & 1 == 0).then(|| sum_block(geometry, own));
                due |= Blocks::from(marker.merge(own, sum, theirs, offset)) << index;
            }
            own.len()
        };
        let merged = own.map(|own| D::edit(own, merge)).unwrap_or(theirs);
        self.take_chunk(step.index, stamp, merged.as_ref());
        self.write_sparsely(number, step.index, merged, due);
    }

    /// A copy has met a block that cannot be written. A few of those are merely bad blocks, once
    /// that is on record. False if the replica is to fail instead.
    #[cold]
    pub(super) fn bear_failed_copy(&mut self, number: u64, step: Step, stamp: Stamp) -> bool {
        let bytes = self.geometry.bytes_of(step.index);
        let is_borne = self.integrity.unwritten.try_push(bytes.start).is_ok();
        if is_borne {
            self.queue.get_mut(number).purpose = Purpose::Recheck(step, stamp);
            self.read_more(number, bytes, true);
        }
        is_borne
    }
}
