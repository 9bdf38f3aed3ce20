//! An I/O queue's reservation commands.

use tercet_protocol::{RequestError, ReservationChange, ReservationError};

use super::super::{OUTBOUND_BYTES_MAX, Slot, Status, reservation};
use super::Queue;
use super::submission::Halt;
use crate::admission::Stall;
use crate::{Admission, Traffic};

impl Queue {
    /// Submits a Register, an Acquire or a Release.
    #[cold]
    pub(super) fn reserve(
        &mut self,
        slot: Slot,
        data: &[u8],
        admission: &mut Admission<'_>,
    ) -> Result<(), Halt> {
        let host = self.member().host_id;
        let command = reservation::parse(host, &self.open[usize::from(slot.0)].command, data)?;
        admission.reserve(self.tags.of(slot.0.into()), command)?.map_err(|error| match error {
            ReservationError::Conflict => Status::RESERVATION_CONFLICT,
            ReservationError::Invalid => Status::INVALID_FIELD,
            ReservationError::TooMany => Status::INTERNAL,
        })?;
        self.requests_out += 1;
        self.hold(slot);
        Ok(())
    }

    /// Starts the first reader, which is a Report, or returns false if that must wait.
    #[cold]
    pub(super) fn start_report(&mut self, slot: Slot, admission: &mut Admission<'_>) -> bool {
        let length = self.open[usize::from(slot.0)].command.sgl.length();
        let outbound = self.promised_bytes + self.transport.backlog_bytes();
        let admitted = if self.member().is_superseded {
            Err(Stall::Failed(RequestError::Superseded))
        } else if outbound + length > OUTBOUND_BYTES_MAX || !self.count(slot, admission) {
            Err(Stall::Full)
        } else {
            admission.confirm_reservations(self.tags.of(slot.0.into()), length)
        };
        match admitted {
            Ok(mut room) => {
                let asker = (self.member().host_id, self.member().controller);
                reservation::report(&admission.relay.snapshots().reservations, asker, &mut room);
                self.open[usize::from(slot.0)].room = Some(room);
                self.promised_bytes += length;
                self.requests_out += 1;
            }
            Err(Stall::Failed(error)) => self.finish(slot, error.into(), admission.traffic),
            Err(Stall::Full | Stall::Space) => return false,
        }
        self.readers.pop_front();
        true
    }

    #[cold]
    pub(super) fn complete_report(
        &mut self,
        slot: Slot,
        error: Option<RequestError>,
        traffic: &Traffic,
    ) {
        let report =
            self.open[usize::from(slot.0)].room.take().expect("it was filled at its start");
        self.promised_bytes -= report.len();
        match error {
            None => self.respond(slot, Status::SUCCESS, 0, Some(report.freeze()), traffic),
            Some(error) => self.finish(slot, error.into(), traffic),
        }
    }

    /// What a preempted host has waiting must not be written even if the host registers again.
    pub(in super::super) fn abort_if_preempted(&mut self, change: &ReservationChange) {
        if change.preempts(self.member().host_id) {
            self.open.iter_mut().for_each(|open| open.is_preempted = open.io.changes_data());
            self.holds_preempted_writes = !self.held_writes.is_empty();
        }
    }
}
