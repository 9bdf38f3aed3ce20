//! An I/O queue's writes while the disks are full.
//!
//! A write's data stays with the host until there is space for it. Only data that came in a capsule,
//! or was on its way when the disks filled, is parked. That always fits, so no command waits for it.

use super::super::io::Io;
use super::super::tcp::CAPSULE_DATA_BYTES;
use super::super::{DEPTH_MAX, Slot, Status, TRANSFER_BYTES_MAX};
use super::Queue;
use crate::Gate;
use crate::gate::Stall;
use crate::parked::PARKED_BYTES_ASSURED;

/// As much as either transport moves at a time.
const FETCHING_BYTES_MAX: usize = 16 * TRANSFER_BYTES_MAX;
/// Leaves room to park a whole queue of capsules, of which TCP's are the largest.
const FETCHED_BYTES_MAX: usize = PARKED_BYTES_ASSURED - DEPTH_MAX * CAPSULE_DATA_BYTES;

impl Queue {
    pub(super) fn waits_for_space(&self) -> bool {
        !self.parked.is_empty() || !self.writers_without_space.is_empty()
    }

    fn lacks_space(&mut self, slot: Slot, gate: &mut Gate<'_>) -> bool {
        let open = &self.open[usize::from(slot.0)];
        let Io::Write { offset, .. } = open.io else { unreachable!("only writes are writers") };
        let length = open.command.sgl.length() as u32;
        !self.member().is_superseded
            && matches!(gate.check_space(offset, length), Err(Stall::Space))
    }

    /// Asks the host for data. Says whether it did anything.
    pub(super) fn start_writers(&mut self, gate: &mut Gate<'_>) -> bool {
        let before = self.writers.len();
        while let Some(&slot) = self.writers.front() {
            let command = self.open[usize::from(slot.0)].command;
            let fetching_bytes = self.fetching_bytes + command.sgl.length();
            if self.lacks_space(slot, gate) {
                self.writers_without_space.push_back(slot);
            } else if fetching_bytes <= FETCHING_BYTES_MAX
                && fetching_bytes + self.parked.data_bytes() <= FETCHED_BYTES_MAX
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
    pub(super) fn resume_writes(&mut self, gate: &mut Gate<'_>) -> bool {
        self.parked.free_if_needless(gate);
        self.waits_for_space() && self.resume_waiting_writes(gate)
    }

    #[cold]
    fn resume_waiting_writes(&mut self, gate: &mut Gate<'_>) -> bool {
        let before = self.parked.len() + self.writers_without_space.len();
        while self.member().is_superseded
            && let Some(slot) = self.parked.discard()
        {
            self.finish(slot, Status::INACCESSIBLE, gate.traffic);
        }
        while let Some((slot, admission)) = self.parked.resume(gate) {
            match admission {
                Ok(request) => self.submit(slot, request, gate),
                Err(error) => self.finish(slot, error.into(), gate.traffic),
            }
        }
        while let Some(&slot) = self.writers_without_space.front()
            && !self.lacks_space(slot, gate)
        {
            self.writers_without_space.pop_front();
            self.writers.push_back(slot);
        }
        self.parked.len() + self.writers_without_space.len() < before
    }
}
