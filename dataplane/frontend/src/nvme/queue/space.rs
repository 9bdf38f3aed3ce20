//! An I/O queue's writes while the disks are full.
//!
//! A write's data stays with the host until there is space for it. Only data that came in a capsule,
//! or was on its way when the disks filled, is held. That always fits, so no command waits for it.

use super::super::io::Io;
use super::super::tcp::CAPSULE_DATA_BYTES;
use super::super::{DEPTH_MAX, Slot, Status, TRANSFER_BYTES_MAX};
use super::Queue;
use crate::Admission;
use crate::admission::Stall;
use crate::held_writes::PARKED_BYTES_ASSURED;

/// As much as either transport moves at a time.
const FETCHING_BYTES_MAX: usize = 16 * TRANSFER_BYTES_MAX;
/// Leaves room to hold a whole queue of capsules, of which TCP's are the largest.
const FETCHED_BYTES_MAX: usize = PARKED_BYTES_ASSURED - DEPTH_MAX * CAPSULE_DATA_BYTES;

impl Queue {
    pub(super) fn waits_for_space(&self) -> bool {
        !self.held_writes.is_empty() || !self.writers_without_space.is_empty()
    }

    fn lacks_space(&mut self, slot: Slot, admission: &mut Admission<'_>) -> bool {
        let open = &self.open[usize::from(slot.0)];
        let Io::Write { offset, .. } = open.io else { unreachable!("only writes are writers") };
        let length = open.command.sgl.length() as u32;
        !self.member().is_superseded
            && matches!(admission.check_space(offset, length), Err(Stall::Space))
    }

    /// Asks the host for data. Says whether it did anything.
    pub(super) fn start_writers(&mut self, admission: &mut Admission<'_>) -> bool {
        let before = self.writers.len();
        while let Some(&slot) = self.writers.front() {
            let command = self.open[usize::from(slot.0)].command;
            let fetching_bytes = self.fetching_bytes + command.sgl.length();
            if self.lacks_space(slot, admission) {
                self.writers_without_space.push_back(slot);
            } else if fetching_bytes <= FETCHING_BYTES_MAX
                && fetching_bytes + self.held_writes.data_bytes() <= FETCHED_BYTES_MAX
            {
                self.fetching_bytes = fetching_bytes;
                self.transport.fetch(slot, &command);
            } else {
                break;
            }
            self.writers.pop_front();
        }
        self.writers.len() < before
    }

    pub(super) fn note_fetched(&mut self, slot: Slot) {
        let open = &self.open[usize::from(slot.0)];
        if matches!(open.io, Io::Write { .. }) {
            self.fetching_bytes -= open.command.sgl.length();
        }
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
        while self.member().is_superseded
            && let Some(slot) = self.held_writes.discard()
        {
            self.finish(slot, Status::INACCESSIBLE, admission.traffic);
        }
        while let Some((slot, admitted)) = self.held_writes.resume(admission) {
            match admitted {
                Ok(request) => self.submit(slot, request, admission),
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
