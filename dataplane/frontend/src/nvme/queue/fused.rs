//! Pairs a fused Compare with the Write that follows it, and submits the two as one request.
//!
//! Their data waits in the queue's own memory, so a host that sends half a pair holds no buffer.

use tercet_memory::Buffer;
use tercet_protocol::{CompareAndWrite, SECTOR_BYTES};

use super::super::command::{Fuse, Sgl};
use super::super::io::Io;
use super::super::{DEPTH_MAX, Slot, Status};
use super::submission::{Halt, Pending};
use super::{Proof, Queue, Role, Turn};
use crate::{Admission, Traffic};

/// A pair covers one block, since only that much is written whole or not at all if the power fails.
const PAIR_BYTES: usize = SECTOR_BYTES as usize;

/// What the command before the next one was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Previous {
    #[default]
    Other,
    First(Slot),
    /// The first of a pair, which has been answered with an error.
    FailedFirst,
}

#[derive(Debug)]
pub(super) struct Pairs {
    previous: Previous,
    /// A block for each slot. Its pages stay untouched unless the host fuses commands.
    data: Box<[u8]>,
}

impl Pairs {
    pub(super) fn new() -> Self {
        Self { previous: Previous::Other, data: vec![0; DEPTH_MAX * PAIR_BYTES].into() }
    }

    pub(super) fn awaits_second(&self) -> bool {
        self.previous != Previous::Other
    }

    fn data_of(&self, slot: Slot) -> &[u8] {
        &self.data[usize::from(slot.0) * PAIR_BYTES..][..PAIR_BYTES]
    }

    fn keep(&mut self, slot: Slot, data: &[u8]) {
        self.data[usize::from(slot.0) * PAIR_BYTES..][..PAIR_BYTES].copy_from_slice(data);
    }
}

impl Queue {
    /// For each command that is fused or follows a first one. Returns its data unless it is fused.
    #[cold]
    pub(super) fn take_fused(
        &mut self,
        slot: Slot,
        data: Result<Option<Buffer>, Status>,
        turn: &Turn<'_, '_>,
    ) -> Option<Result<Option<Buffer>, Status>> {
        let (fuse, traffic) = (self.open[usize::from(slot.0)].command.fuse(), turn.traffic);
        let previous = std::mem::take(&mut self.pairs.previous);
        if let (Previous::First(first), false) = (previous, fuse == Fuse::Second) {
            self.finish(first, Status::MISSING_FUSED, traffic);
        }
        if fuse == Fuse::None {
            return Some(data);
        }
        match (self.check_half(slot, fuse, data, turn), fuse, previous) {
            (Ok(()), Fuse::First, _) => self.pairs.previous = Previous::First(slot),
            (Ok(()), _, Previous::First(first)) => self.join(first, slot, traffic),
            (Ok(()), _, Previous::FailedFirst) => self.finish(slot, Status::FAILED_FUSED, traffic),
            (Ok(()), _, Previous::Other) => self.finish(slot, Status::MISSING_FUSED, traffic),
            (Err(status), Fuse::Second, Previous::First(first)) => {
                self.finish(first, Status::FAILED_FUSED, traffic);
                self.finish(slot, status, traffic);
            }
            (Err(status), ..) => {
                if fuse == Fuse::First {
                    self.pairs.previous = Previous::FailedFirst;
                }
                self.finish(slot, status, traffic);
            }
        }
        None
    }

    /// Keeps the data that has come in its capsule.
    fn check_half(
        &mut self,
        slot: Slot,
        fuse: Fuse,
        data: Result<Option<Buffer>, Status>,
        turn: &Turn<'_, '_>,
    ) -> Result<(), Status> {
        let (command, data) = (self.open[usize::from(slot.0)].command, data?);
        if self.proof == Proof::Awaited {
            return Err(Status::AUTHENTICATION_REQUIRED);
        } else if !matches!(self.role, Role::Io { .. }) {
            return Err(Status::INVALID_FIELD);
        }
        let io = self.io_of(&command, turn)?;
        if !matches!(
            (fuse, io),
            (Fuse::First, Io::Compare { .. }) | (Fuse::Second, Io::Write { .. })
        ) {
            return Err(Status::INVALID_FIELD);
        } else if command.sgl.length() != PAIR_BYTES {
            return Err(Status::ATOMIC_UNIT_EXCEEDED);
        } else if command.sgl.kind == Sgl::IN_CAPSULE {
            self.pairs.keep(slot, &command.sgl.data_in_capsule(data)?);
        } else if !self.transport.reaches(&command.sgl) {
            return Err(Status::SGL_TYPE);
        }
        self.open[usize::from(slot.0)].io = io;
        Ok(())
    }

    /// From here on the Write stands for both.
    fn join(&mut self, first: Slot, second: Slot, traffic: &Traffic) {
        let (offset, fua) = match [first, second].map(|slot| self.open[usize::from(slot.0)].io) {
            [Io::Compare { offset: compared }, Io::Write { offset, fua }] if compared == offset => {
                (offset, fua)
            }
            _ => {
                self.finish(first, Status::INVALID_FIELD, traffic);
                return self.finish(second, Status::INVALID_FIELD, traffic);
            }
        };
        self.open[usize::from(first.0)].io = Io::FusedCompare { write: second };
        self.open[usize::from(second.0)].io = Io::FusedWrite { compare: first, offset, fua };
        for slot in [first, second] {
            let command = self.open[usize::from(slot.0)].command;
            if command.sgl.kind != Sgl::IN_CAPSULE {
                self.hold(second);
                self.transport.fetch(slot, &command, 0);
            }
        }
        self.proceed_if_whole(second);
    }

    /// For either command of a pair.
    #[cold]
    pub(super) fn take_fused_data(
        &mut self,
        slot: Slot,
        data: Result<Buffer, Status>,
        traffic: &Traffic,
    ) {
        let io = self.open[usize::from(slot.0)].io;
        let write = if let Io::FusedCompare { write } = io { write } else { slot };
        let status = data.map(|data| self.pairs.keep(slot, &data)).err().unwrap_or_default();
        self.finish(write, status, traffic);
        self.proceed_if_whole(write);
    }

    fn proceed_if_whole(&mut self, write: Slot) {
        if self.open[usize::from(write.0)].holds == 1 {
            self.pending = Some(Pending::new(write, 0, None));
        }
    }

    #[cold]
    pub(super) fn submit_pair(
        &mut self,
        [compare, write]: [Slot; 2],
        offset: u64,
        fua: bool,
        admission: &mut Admission<'_>,
    ) -> Result<(), Halt> {
        let (host, status) = (self.member().host_id, self.open[usize::from(write.0)].status);
        if status != Status::SUCCESS {
            return Err(status.into());
        }
        let [expected, payload] = [compare, write].map(|slot| self.pairs.data_of(slot));
        let request = CompareAndWrite { offset, expected, payload, fua };
        admission.compare_and_write(host, self.tags.of(write.0.into()), request)?;
        let usage = &self.member().usage;
        usage.writes.add(1);
        usage.bytes_written.add(PAIR_BYTES as u64);
        usage.flushes.add(fua.into());
        self.requests_out += 1;
        self.hold(write);
        Ok(())
    }

    /// The Write is "aborted" only if it is certain that nothing was written.
    #[cold]
    pub(super) fn respond_to_pair(&mut self, pair: [Slot; 2], status: Status, traffic: &Traffic) {
        let certain =
            [Status::COMPARE_FAILURE, Status::UNRECOVERED_READ, Status::RESERVATION_CONFLICT];
        let of_write = if certain.contains(&status) { Status::FAILED_FUSED } else { status };
        self.respond(pair[0], status, 0, None, traffic);
        self.respond(pair[1], of_write, 0, None, traffic);
    }
}
