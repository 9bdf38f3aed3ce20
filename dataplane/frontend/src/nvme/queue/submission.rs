//! An I/O queue's way into its volume.

use std::sync::Arc;

use tercet_memory::Buffer;
use tercet_protocol::{HostId, REGION_BYTES, Request, RequestError};

use super::super::io::{self, Io};
use super::super::{PART_BYTES, Slot, Status, Usage};
use super::{Open, Queue};
use crate::admission::Stall;
use crate::{Admission, View};

/// A queue's standing in its volume.
#[derive(Debug)]
pub(in super::super) struct Member {
    pub host: u64,
    pub host_id: HostId,
    pub controller: u16,
    pub view: View,
    /// Until its host's other controllers are superseded, it changes no data.
    pub is_spare: bool,
    /// The queue's host has written on another path, so what arrives here may be an old copy.
    pub is_superseded: bool,
    pub loss: Loss,
    /// The queue's receives lie in the volume's pool.
    #[cfg(feature = "verbs")]
    pub is_zero_copy: bool,
    pub usage: Arc<Usage>,
}

/// How far a queue's host has learnt that answered writes are gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in super::super) enum Loss {
    None,
    /// The queue's next flush is to fail.
    Untold,
    /// That answer may still be lost with the connection, and the host would then flush again.
    Told {
        command_id: u16,
        acknowledged_at_count: u64,
    },
    Acknowledged,
}

impl Member {
    /// A host reuses an id only once it has the answer, and cannot send a queue's depth of further
    /// commands without that, since answers arrive in order.
    #[inline]
    pub(super) fn note_command(&mut self, id: u16, count: u64) {
        if matches!(self.loss, Loss::Told { command_id, acknowledged_at_count } if id == command_id || count >= acknowledged_at_count)
        {
            self.loss = Loss::Acknowledged;
        }
    }

    pub(in super::super) fn supersede(&mut self) {
        (self.is_spare, self.is_superseded) = (false, true);
    }
}

/// Any I/O command but a read, with all its data, or a write with one part of that.
#[derive(Debug)]
pub(super) struct Pending {
    slot: Slot,
    /// Where `data` begins in the command's.
    start: usize,
    data: Option<Buffer>,
    /// For a deallocation: the next range, and the offset and length of what is left of the last.
    next_range: usize,
    rest: (u64, u64),
}

impl Pending {
    pub(super) fn new(slot: Slot, start: usize, data: Option<Buffer>) -> Self {
        Self { slot, start, data, next_range: 0, rest: (0, 0) }
    }
}

/// Why a command cannot go on.
pub(super) enum Halt {
    Full,
    Failed(Status),
}

impl From<Stall> for Halt {
    fn from(stall: Stall) -> Self {
        match stall {
            Stall::Full | Stall::Space => Self::Full,
            Stall::Failed(error) => Self::Failed(error.into()),
        }
    }
}

impl From<Status> for Halt {
    fn from(status: Status) -> Self {
        Self::Failed(status)
    }
}

impl Queue {
    pub(super) fn member(&mut self) -> &mut Member {
        self.member.as_mut().expect("only a member is admitted to a volume")
    }

    /// Whether it is a spare that has something to write.
    pub(in super::super) fn must_take_over(&self) -> bool {
        let writes = |pending: &Pending| self.open[usize::from(pending.slot.0)].io.changes_data();
        self.member.as_ref().is_some_and(|member| member.is_spare)
            && self.pending.as_ref().is_some_and(writes)
    }

    /// `start` says which part of a read it is, and is 0 for any other request.
    pub(super) fn submit(
        &mut self,
        slot: Slot,
        start: usize,
        request: Request<Buffer>,
        admission: &mut Admission<'_>,
    ) {
        if let Request::Write { payload, .. } = &request {
            self.member().usage.bytes_written.add(payload.len() as u64);
        }
        if matches!(request, Request::Flush | Request::Write { fua: true, .. }) {
            self.member().usage.flushes.add(1);
        }
        self.requests_out += 1;
        let number = ((start / PART_BYTES) as u32) << u8::BITS | u32::from(slot.0);
        admission.submit_as(self.member().host_id, self.tags.of(number), request);
    }

    /// Counts a command against the cap, once. False if it must wait.
    pub(super) fn count(&mut self, slot: Slot, admission: &mut Admission<'_>) -> bool {
        let open = &mut self.open[usize::from(slot.0)];
        open.is_counted = open.is_counted || admission.count_request();
        open.is_counted
    }

    /// Says whether it did anything.
    pub(super) fn submit_pending(&mut self, admission: &mut Admission<'_>) -> bool {
        let (may_start, before) = (!self.must_take_over(), self.requests_out);
        let Some(mut pending) = self.pending.take_if(|_| may_start) else { return false };
        let status = match self.advance(&mut pending, admission) {
            Ok(()) => Status::SUCCESS,
            Err(Halt::Failed(status)) => status,
            Err(Halt::Full) => {
                self.pending = Some(pending);
                return self.requests_out > before;
            }
        };
        self.finish(pending.slot, status, admission.traffic);
        true
    }

    fn advance(
        &mut self,
        pending: &mut Pending,
        admission: &mut Admission<'_>,
    ) -> Result<(), Halt> {
        let Open { io, is_preempted, .. } = self.open[usize::from(pending.slot.0)];
        match io {
            _ if self.member().is_superseded => Err(Status::INACCESSIBLE.into()),
            _ if is_preempted => Err(Status::RESERVATION_CONFLICT.into()),
            Io::Nothing => Ok(()),
            Io::Flush if self.member().loss == Loss::Untold => {
                let command_id = self.open[usize::from(pending.slot.0)].command.id.get();
                let acknowledged_at_count = self.commands_taken + self.depth as u64;
                self.member().loss = Loss::Told { command_id, acknowledged_at_count };
                Err(Stall::Failed(RequestError::Lost).into())
            }
            Io::Flush => {
                admission.admit_flush()?;
                self.submit_part(pending.slot, Request::Flush, admission);
                Ok(())
            }
            _ if !self.count(pending.slot, admission) => Err(Halt::Full),
            Io::Write { offset, fua } => {
                let data = pending.data.as_ref().expect("it has its data");
                let offset = offset + pending.start as u64;
                match admission.admit_payload(offset, data) {
                    Err(Stall::Space) => {
                        self.held_writes.hold_write(pending.slot, offset, data, fua)?;
                    }
                    admitted => {
                        let request = Request::Write { offset, payload: admitted?, fua };
                        self.submit(pending.slot, 0, request, admission);
                    }
                }
                self.member().usage.writes.add((pending.start == 0).into());
                self.hold(pending.slot);
                Ok(())
            }
            Io::Zero { offset, length, punch, fua } => {
                Ok(self.zero(pending.slot, (offset, length), punch, fua, admission)?)
            }
            Io::Deallocate { count } => self.deallocate(pending, count, admission),
            Io::Compare { offset } => {
                let data = pending.data.as_ref().expect("it has its data");
                let (offset, snapshot) = (offset + pending.start as u64, self.view().snapshot());
                admission.check_lock(offset, data.len() as u32)?;
                let expected = admission.admit_comparison(data)?;
                let usage = &self.member().usage;
                usage.reads.add((pending.start == 0).into());
                usage.bytes_read.add(data.len() as u64);
                let request = Request::Compare { snapshot, offset, expected };
                self.submit_part(pending.slot, request, admission);
                Ok(())
            }
            Io::FusedWrite { compare, offset, fua } => {
                self.submit_pair([compare, pending.slot], offset, fua, admission)
            }
            Io::Reserve => {
                let data = pending.data.as_ref().expect("it has its data");
                self.reserve(pending.slot, data, admission)
            }
            Io::Read { .. } | Io::ReservationReport => unreachable!("it waits among the readers"),
            Io::FusedCompare { .. } => unreachable!("its write stands for it"),
        }
    }

    pub(super) fn hold(&mut self, slot: Slot) {
        self.open[usize::from(slot.0)].holds += 1;
    }

    fn submit_part(&mut self, slot: Slot, request: Request<Buffer>, admission: &mut Admission<'_>) {
        self.hold(slot);
        self.submit(slot, 0, request, admission);
    }

    /// Submits a zeroing as a part of the command in `slot`, or holds it until the disks have space.
    fn zero(
        &mut self,
        slot: Slot,
        (offset, length): (u64, u32),
        punch: bool,
        fua: bool,
        admission: &mut Admission<'_>,
    ) -> Result<(), Stall> {
        match admission.admit_zero(offset, length, punch) {
            Ok(()) => self.submit(slot, 0, Request::Zero { offset, length, punch, fua }, admission),
            Err(Stall::Space) => self.held_writes.hold_zero(slot, offset, length, punch, fua)?,
            Err(stall) => return Err(stall),
        }
        self.hold(slot);
        Ok(())
    }

    /// Replicas must stay equal, so it is a zeroing and not a hint.
    fn deallocate(
        &mut self,
        pending: &mut Pending,
        count: usize,
        admission: &mut Admission<'_>,
    ) -> Result<(), Halt> {
        let (data, size_bytes) =
            (pending.data.as_ref().expect("it has its data"), admission.relay.size_bytes());
        if pending.next_range == 0 {
            (0..count).try_for_each(|index| io::range(data, index, size_bytes).map(drop))?;
        }
        loop {
            match pending.rest {
                (_, 0) if pending.next_range == count => return Ok(()),
                (_, 0) => {
                    pending.rest = io::range(data, pending.next_range, size_bytes)?;
                    pending.next_range += 1;
                }
                (offset, left) => {
                    let length =
                        left.min(u64::from(REGION_BYTES) - offset % u64::from(REGION_BYTES));
                    self.zero(pending.slot, (offset, length as u32), true, false, admission)?;
                    pending.rest = (offset + length, left - length);
                }
            }
        }
    }
}
