//! An I/O queue's writes while the disks are full.
//!
//! A write's data stays with the host until there is space for it. Only data that came in a capsule,
//! or was on its way when the disks filled, is held. That always fits, so no command waits for it.

use super::super::io::Io;
use super::super::tcp::CAPSULE_DATA_BYTES;
use super::super::{DEPTH_MAX, FETCHING_PARTS_MAX, PART_BYTES, Slot, Status};
use super::Queue;
use crate::Admission;
use crate::admission::Stall;
use crate::held_writes::PARKED_BYTES_ASSURED;

const FETCHING_BYTES_MAX: usize = FETCHING_PARTS_MAX * PART_BYTES;
/// Leaves room to hold a whole queue of capsules, of which TCP's are the largest.
const FETCHED_BYTES_MAX: usize = PARKED_BYTES_ASSURED - DEPTH_MAX * CAPSULE_DATA_BYTES;

impl Queue {
    pub(super) fn waits_for_space(&self) -> bool {
        !self.held_writes.is_empty() || !self.writers_without_space.is_empty()
    }

    fn lacks_space(&mut self, slot: Slot, admission: &mut Admission<'_>) -> bool {
        let open = &self.open[usize::from(slot.0)];
        let Io::Write { offset, .. } = open.io else { return false };
        let (start, length) = open.next_part();
        let (offset, length) = (offset + start as u64, length as u32);
        !open.is_preempted
            && !self.member().is_superseded
            && matches!(admission.check_space(offset, length), Err(Stall::Space))
    }

    /// Asks the host for data, a part at a time. Says whether it did anything.
    pub(super) fn start_writers(&mut self, admission: &mut Admission<'_>) -> bool {
        let mut worked = false;
        while let Some(&slot) = self.writers.front() {
            let open = &self.open[usize::from(slot.0)];
            let (start, length) = open.next_part();
            let status = if open.is_preempted { Status::RESERVATION_CONFLICT } else { open.status };
            let (fetching_bytes, mut goes_on) = (self.fetching_bytes + length, false);
            if status != Status::SUCCESS {
                self.finish(slot, status, admission.traffic);
            } else if self.lacks_space(slot, admission) {
                self.writers_without_space.push_back(slot);
            } else if fetching_bytes <= FETCHING_BYTES_MAX
                && fetching_bytes + self.held_writes.data_bytes() <= FETCHED_BYTES_MAX
            {
                self.fetching_bytes = fetching_bytes;
                let open = &mut self.open[usize::from(slot.0)];
                self.transport.fetch(slot, &open.command, start);
                goes_on = open.request_part() && self.transport.can_fetch_ahead();
            } else {
                break;
            }
            if !goes_on {
                self.writers.pop_front();
            }
            worked = true;
        }
        worked
    }

    /// Returns where the part that has come begins in its command's data.
    pub(super) fn note_fetched(&mut self, slot: Slot) -> usize {
        let open = &mut self.open[usize::from(slot.0)];
        let start = open.moved_bytes;
        if open.io.sends_blocks() {
            open.moved_bytes += open.command.sgl.part_bytes(start);
            self.fetching_bytes -= open.moved_bytes - start;
            if open.has_more_parts() && !self.transport.can_fetch_ahead() {
                self.writers.push_front(slot);
            }
        }
        start
    }

    /// Says whether any write has stopped waiting for space.
    #[inline]
    pub(super) fn resume_writes(&mut self, admission: &mut Admission<'_>) -> bool {
        self.held_writes.free_if_needless(admission);
        self.waits_for_space() && self.resume_waiting_writes(admission)
    }

    #[cold]
    fn resume_waiting_writes(&mut self, admission: &mut Admission<'_>) -> bool {
        let before = self.held_writes.len() + self.writers_without_space.len();
        let is_preempted = std::mem::take(&mut self.holds_preempted_writes);
        let refusal = self.member().is_superseded.then_some(Status::INACCESSIBLE);
        while let Some(status) = refusal.or(is_preempted.then_some(Status::RESERVATION_CONFLICT))
            && let Some(slot) = self.held_writes.discard()
        {
            self.finish(slot, status, admission.traffic);
        }
        while let Some((slot, admitted)) = self.held_writes.resume(admission) {
            match admitted {
                Ok(request) => self.submit(slot, 0, request, admission),
                Err(error) => self.finish(slot, error.into(), admission.traffic),
            }
        }
        while let Some(&slot) = self.writers_without_space.front()
            && !self.lacks_space(slot, admission)
        {
            self.writers_without_space.pop_front();
            self.writers.push_back(slot);
        }
        self.held_writes.len() + self.writers_without_space.len() < before
    }
}
