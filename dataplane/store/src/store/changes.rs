//! Starts the stream's operations in order, which is also when their stamps change.

use std::io;
use std::ops::Range;

use arrayvec::ArrayVec;
use tercet_protocol::{Answer, FANOUT_MAX, Level, Operation, Seq, Step};

use super::{Store, fault_kind};
use crate::queue::{Claim, Purpose, Running};
use crate::{Disk, Stamp};

fn extent(offset: u64, length: u32) -> Range<u64> {
    offset..offset + u64::from(length)
}

impl<D: Disk> Store<D> {
    /// False if there is none, or it must wait.
    pub(super) fn start_next(&mut self) -> bool {
        let Some(next) = self.queue.waiting.front() else { return false };
        if self.commits.is_holding_stream() {
            return false;
        }
        match *next {
            Operation::Write { seq, offset, ref payload } => {
                let bytes = extent(offset, payload.as_ref().len() as u32);
                self.start_change(seq, Claim::exclusive(bytes.clone()), bytes)
            }
            Operation::Zero { seq, offset, length, .. } => {
                let bytes = extent(offset, length);
                self.start_change(seq, Claim::for_zeroing(bytes.clone()), bytes)
            }
            Operation::Read { id, offset, length } => {
                let bytes = extent(offset, length);
                self.start_read(Claim::shared(bytes.clone()), bytes, Purpose::Read { id })
            }
            Operation::Map { id, offset, length } => self.map(id, &extent(offset, length)),
            Operation::Describe(step) => self.describe(step),
            Operation::Match { step, stamp, .. } => self.start_match(step, Stamp(stamp)),
            Operation::Members { .. } | Operation::Join(_) => self.start_barrier(),
        }
    }

    pub(super) fn start_read(&mut self, claim: Claim, bytes: Range<u64>, purpose: Purpose) -> bool {
        let length = (bytes.end - bytes.start) as u32;
        // A hash must show what has become of the image, also where it should hold only zeros.
        let read = match purpose {
            Purpose::Describe(Step { level: Level::Hash, .. }, _) => D::reread,
            _ => D::read,
        };
        let has_started = self.queue.can_grant(&claim)
            && read(&mut self.disk, self.queue.next_number(), bytes.start, length);
        if has_started {
            self.queue.waiting.pop_front();
            self.queue.start(claim, bytes, purpose);
        }
        has_started
    }

    #[cold]
    #[inline(never)]
    fn map(&mut self, id: u64, bytes: &Range<u64>) -> bool {
        let may_hold_data = |chunk| u8::from(self.stamps.get(chunk) != Stamp::ZEROS);
        // A region's length touches one chunk more if it does not start with one.
        let map: ArrayVec<u8, { FANOUT_MAX + 1 }> =
            self.geometry.chunks_touching(bytes).map(may_hold_data).collect();
        let Some(data) = self.disk.copy_of(&map) else { return false };
        self.queue.waiting.pop_front();
        self.queue.answers.push_back(Answer::Read { id, data });
        true
    }

    /// The regions whose flags must be up before the operation starts.
    pub(super) fn regions_changed_by(&self, operation: &Operation<D::Payload>) -> Range<u64> {
        let bytes = match *operation {
            Operation::Write { offset, ref payload, .. } => {
                extent(offset, payload.as_ref().len() as u32)
            }
            // So that trimming a new volume, as mkfs does, dirties nothing.
            Operation::Zero { offset, length, .. }
                if !self
                    .stamps
                    .are_zeros(self.geometry.chunks_touching(&extent(offset, length))) =>
            {
                extent(offset, length)
            }
            Operation::Match { step, .. } if step.level == Level::Bytes => {
                self.geometry.bytes_of(step.index)
            }
            _ => return 0..0,
        };
        self.geometry.regions_touching(&bytes)
    }

    /// Whether the next operation may change the image yet. If not, that is being seen to.
    pub(super) fn may_change(&mut self, claim: &Claim) -> bool {
        let epoch = self.stored.record.promise.epoch;
        if !self.is_current && self.stored.record.mixed != Some(epoch) {
            self.commit_mixed(epoch);
            return false;
        }
        let mut regions = self.regions_changed_by(&self.queue.waiting[0]);
        regions.all(|region| self.flags.is_up(region)) && self.queue.can_grant(claim)
    }

    fn start_change(&mut self, seq: Seq, claim: Claim, bytes: Range<u64>) -> bool {
        if !self.may_change(&claim) {
            return false;
        }
        let number = self.queue.start(claim, bytes.clone(), Purpose::Change(seq));
        match self.queue.waiting.pop_front() {
            Some(Operation::Write { offset, payload, .. }) => {
                self.stamp_change(seq, &bytes, false);
                self.disk.write(number, offset, payload);
            }
            Some(Operation::Zero { offset, length, punch, .. }) => {
                self.stamp_change(seq, &bytes, true);
                self.disk.zero(number, offset, length, punch);
            }
            _ => unreachable!("only these have a place in the stream and bytes"),
        }
        true
    }

    fn stamp_change(&mut self, seq: Seq, bytes: &Range<u64>, is_zeroing: bool) {
        let written = Stamp::of_write(self.rank_at(seq));
        for chunk in self.geometry.chunks_touching(bytes) {
            let (whole, old) = (self.geometry.bytes_of(chunk), self.stamps.get(chunk));
            let is_covered = bytes.start <= whole.start && whole.end <= bytes.end;
            let region = self.geometry.region_of(chunk);
            let stamp = if is_zeroing && (is_covered || old == Stamp::ZEROS) {
                Stamp::ZEROS
            } else if is_covered || (old != Stamp::UNKNOWN && self.survey.covers(region)) {
                written
            } else {
                // The rest of the chunk may not be what the other replicas have there.
                Stamp::UNKNOWN
            };
            if self.stamps.set(chunk, stamp) || stamp != Stamp::ZEROS {
                self.flags.note_change(region, self.now, self.queue.next_number());
            }
        }
    }

    pub(super) fn finish_operation(&mut self, number: u64, result: io::Result<Option<D::Payload>>) {
        let Running { purpose, bytes, .. } = self.queue.stop(number);
        let data = match result {
            Ok(data) => data,
            // The copy that follows may well mend a sector that cannot be read.
            Err(_) if matches!(purpose, Purpose::Verify(..)) => None,
            Err(cause) => {
                for chunk in self.geometry.chunks_touching(&bytes) {
                    self.set_stamp(chunk, Stamp::UNKNOWN);
                }
                return self.fail_io(fault_kind(&cause), "using the image", &cause);
            }
        };
        if let Some(applied) = self.queue.complete(number) {
            self.advance(applied);
        }
        match (purpose, data) {
            (Purpose::Change(_), _) => {}
            _ if self.fault.is_some() => {}
            (Purpose::Read { id }, Some(data)) => {
                self.queue.answers.push_back(Answer::Read { id, data });
            }
            (purpose, data) => self.finish_step(purpose, data),
        }
    }
}
