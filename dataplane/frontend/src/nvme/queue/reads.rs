//! Commands whose data goes to the host: reads of the volume, and those that control answers.
//!
//! Their data moves a part at a time, so a queue holds few buffers however long its commands are.

use tercet_memory::Buffer;
use tercet_protocol::RequestError;

use super::super::io::Io;
use super::super::{OUTBOUND_BYTES_MAX, OUTBOUND_PARTS_MAX, Report, Slot, Status};
use super::{Queue, Turn};
use crate::admission::Stall;
use crate::{Admission, Traffic};

/// Each early part waits for a whole one, and only a command's last part is not whole.
pub(super) const EARLY_PARTS_MAX: usize = 2 * OUTBOUND_PARTS_MAX;

/// A part that the volume has answered before an earlier one. A TCP host takes them only in order.
#[derive(Debug)]
pub(super) struct EarlyPart {
    slot: Slot,
    start: usize,
    data: Buffer,
}

impl Queue {
    /// Says whether it did anything.
    pub(super) fn start_readers(&mut self, turn: &mut Turn<'_, '_>) -> bool {
        let mut worked = false;
        while let Some(&slot) = self.readers.front()
            && match (&mut turn.admission, self.open[usize::from(slot.0)].io) {
                (Some(admission), Io::Read { offset, .. }) => {
                    self.submit_read(slot, offset, admission)
                }
                (Some(admission), Io::ReservationReport) => self.start_report(slot, admission),
                _ => self.ask_for_data(slot, turn),
            }
        {
            worked = true;
        }
        worked
    }

    /// Asks control for the first reader's next part, or returns false if that must wait. One at a
    /// time, since all admin queues share a few buffers.
    fn ask_for_data(&mut self, slot: Slot, turn: &mut Turn<'_, '_>) -> bool {
        let open = &mut self.open[usize::from(slot.0)];
        let (start, length) = open.next_part();
        let is_clear = self.promised_bytes + self.transport.backlog_bytes() == 0;
        open.room = is_clear.then(|| turn.supply.pool.allocate(length)).flatten();
        if open.room.is_some() {
            open.request_part();
            self.promised_bytes += length;
            self.readers.pop_front();
            (turn.report)(
                self.id,
                Report::Command(slot, open.command.admin_part(start), Vec::new()),
            );
        }
        open.room.is_some()
    }

    /// Submits the first reader's next part, or returns false if that must wait.
    fn submit_read(&mut self, slot: Slot, offset: u64, admission: &mut Admission<'_>) -> bool {
        let open = &self.open[usize::from(slot.0)];
        let ((start, length), has_failed) = (open.next_part(), open.status != Status::SUCCESS);
        let outbound = self.promised_bytes + self.transport.backlog_bytes();
        let admitted = if has_failed || self.member().is_superseded {
            Err(Stall::Failed(RequestError::Superseded))
        } else if outbound + length > OUTBOUND_BYTES_MAX || !self.count(slot, admission) {
            Err(Stall::Full)
        } else {
            // A host that has given up on a compare-and-write reads to learn whether it took effect.
            (admission.check_lock(offset + start as u64, length as u32))
                .and_then(|()| admission.admit_read(length))
        };
        match admitted {
            Ok(reservation) => {
                if !self.open[usize::from(slot.0)].request_part() {
                    self.readers.pop_front();
                }
                self.promised_bytes += length;
                let usage = &self.member().usage;
                usage.reads.add((start == 0).into());
                usage.bytes_read.add(length as u64);
                let request = self.view().read(offset + start as u64, length as u32, reservation);
                self.submit(slot, start, request, admission);
            }
            Err(Stall::Failed(error)) => {
                self.readers.pop_front();
                self.finish(slot, error.into(), admission.traffic);
            }
            Err(Stall::Full | Stall::Space) => return false,
        }
        true
    }

    /// The volume's answer for the part that begins at `start`.
    pub(super) fn complete_read(
        &mut self,
        slot: Slot,
        start: usize,
        result: Result<Option<Buffer>, RequestError>,
        traffic: &Traffic,
    ) {
        let open = &self.open[usize::from(slot.0)];
        match result {
            Ok(Some(data)) if open.status == Status::SUCCESS && start > open.moved_bytes => {
                self.early_parts.push(EarlyPart { slot, start, data });
            }
            Ok(Some(data)) if open.status == Status::SUCCESS => {
                let mut next = Some(data);
                while let Some(data) = next {
                    self.promised_bytes -= data.len();
                    self.send_part(slot, data, traffic);
                    let due = self.open[usize::from(slot.0)].moved_bytes;
                    next = self.take_early_part(|part| part.slot == slot && part.start == due);
                }
            }
            failed => {
                self.promised_bytes -= open.command.sgl.part_bytes(start);
                let status = failed.map_or_else(Status::from, |_| Status::SUCCESS);
                while let Some(data) = self.take_early_part(|part| part.slot == slot) {
                    self.promised_bytes -= data.len();
                    self.finish(slot, status, traffic);
                }
                self.finish(slot, status, traffic);
            }
        }
    }

    fn take_early_part(&mut self, is_it: impl Fn(&EarlyPart) -> bool) -> Option<Buffer> {
        let index = self.early_parts.iter().position(is_it)?;
        Some(self.early_parts.swap_remove(index).data)
    }

    /// Passes the command's next part to the transport, and with the last one its response.
    pub(super) fn send_part(&mut self, slot: Slot, data: Buffer, traffic: &Traffic) {
        let open = &mut self.open[usize::from(slot.0)];
        let start = open.moved_bytes;
        open.moved_bytes += data.len();
        if open.moved_bytes == open.command.sgl.length() {
            self.respond(slot, Status::SUCCESS, 0, Some(data), traffic);
        } else {
            open.holds -= 1;
            self.transport.send_part(&open.command, start, data);
        }
    }
}
