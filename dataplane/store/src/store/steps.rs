//! A replica's part in a repair: describing its image as the source, or matching it as the target.

use tercet_protocol::{
    Answer, ChunkHash, Differences, FANOUT_MAX, Finding, Geometry, Level, Operation, Seq, Step,
    hash_chunk,
};

use super::Store;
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

    fn answer_step(&mut self, step: Step, stamp: Stamp, finding: Finding<D::Payload>) {
        self.queue.answers.push_back(Answer::Step { id: step.id, stamp: stamp.0, finding });
    }

    fn hash(&self, data: &[u8]) -> ChunkHash {
        hash_chunk(self.stored.record.promise.run, data)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn describe(&mut self, step: Step) -> bool {
        let mut list = arrayvec::ArrayVec::<u8, { FANOUT_MAX * 8 }>::new();
        match step.level {
            Level::Digests => {
                let regions = self.geometry.regions_of(step.index);
                list.extend(regions.flat_map(|region| self.stamps.digest(region).to_le_bytes()));
            }
            Level::Stamps => list.extend(self.stamps.bytes_of(step.index)),
            Level::Bytes if self.stamps.get(step.index) == Stamp::ZEROS => {
                self.queue.waiting.pop_front();
                self.answer_step(step, Stamp::ZEROS, Finding::Nothing);
                return true;
            }
            Level::Hash | Level::Bytes => {
                let bytes = self.geometry.bytes_of(step.index);
                let purpose = Purpose::Describe(step, self.stamps.get(step.index));
                return self.start_read(Claim::shared(bytes.clone()), bytes, purpose);
            }
        }
        let Some(list) = self.disk.copy_of(&list) else { return false };
        self.queue.waiting.pop_front();
        self.answer_step(step, Stamp::ZEROS, Finding::Bytes(list));
        true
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
            (Level::Hash, hash) => {
                let hash = hash.as_ref().and_then(|hash| hash.as_ref().try_into().ok());
                let purpose = Purpose::Verify(step, stamp, hash.expect("its length was checked"));
                let bytes = self.geometry.bytes_of(step.index);
                // No write may start between the reading and the taking of the stamp.
                self.start_read(Claim::exclusive(bytes.clone()), bytes, purpose)
            }
            (Level::Bytes, description) => self.start_copy(step, stamp, description.is_none()),
        }
    }

    fn take_description(&mut self) -> Option<D::Payload> {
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
                differences.insert(index, false);
            }
        }
        differences
    }

    fn compare_stamps(&mut self, region: u64, theirs: &[u8]) -> Differences {
        let mut differences = Differences::NONE;
        let pairs = self.geometry.chunks_of(region).zip(Stamp::list(theirs));
        for (index, (chunk, theirs)) in pairs.enumerate() {
            let ours = self.stamps.get(chunk);
            if ours != theirs || ours == Stamp::UNKNOWN {
                let is_unsure = theirs != Stamp::ZEROS && (ours.is_vague() || theirs.is_vague());
                differences.insert(index, is_unsure);
                self.set_stamp(chunk, Stamp::UNKNOWN);
            }
        }
        self.survey.add(region);
        differences
    }

    fn start_copy(&mut self, step: Step, stamp: Stamp, is_zeros: bool) -> bool {
        let bytes = self.geometry.bytes_of(step.index);
        let claim = if is_zeros { Claim::for_zeroing } else { Claim::exclusive }(bytes.clone());
        if !self.may_change(&claim) {
            return false;
        }
        let number = self.queue.start(claim, bytes.clone(), Purpose::Copy(step, stamp));
        self.stamps.set(step.index, stamp);
        self.flags.note_change(self.geometry.region_of(step.index), self.now, number + 1);
        match self.take_description() {
            Some(payload) => self.disk.write(number, bytes.start, payload),
            None => self.disk.zero(number, bytes.start, (bytes.end - bytes.start) as u32, true),
        }
        true
    }

    #[cold]
    #[inline(never)]
    pub(super) fn finish_step(&mut self, purpose: Purpose, data: Option<D::Payload>) {
        match (purpose, data) {
            (Purpose::Describe(step, stamp), Some(data)) => {
                let finding = match step.level {
                    Level::Hash => Finding::Hash(self.hash(data.as_ref())),
                    // A sparse image stays sparse on the target.
                    _ if data.as_ref().iter().all(|&byte| byte == 0) => Finding::Nothing,
                    _ => Finding::Bytes(data),
                };
                self.answer_step(step, stamp, finding);
            }
            (Purpose::Verify(step, stamp, hash), data) => {
                let is_equal = data.is_some_and(|data| self.hash(data.as_ref()) == hash);
                let stamp = if is_equal { stamp } else { Stamp::UNKNOWN };
                self.set_stamp(step.index, stamp);
                self.answer_step(step, stamp, Finding::Nothing);
            }
            (Purpose::Copy(step, stamp), _) => self.answer_step(step, stamp, Finding::Nothing),
            _ => unreachable!("a read brings data"),
        }
    }
}
