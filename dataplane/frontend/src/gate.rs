//! The way into a volume: a request first gets room and memory, and only then is submitted.

use tercet_fabric::{Buffer, BufferMut, Pool};
use tercet_protocol::{Relay, Request, RequestError, Ticket};

/// Running totals of what clients submitted, after splitting into chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub operations: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
}

/// Why a request cannot be submitted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stall {
    /// Leave it in the client's connection, which slows the client.
    Full,
    /// Answer with this error.
    Failed(RequestError),
}

#[derive(Debug)]
pub struct Gate<'a> {
    pub relay: &'a mut Relay<Buffer>,
    /// Must keep a reserve.
    pub pool: &'a Pool,
    pub traffic: &'a mut Traffic,
}

impl Gate<'_> {
    pub(crate) fn admit_write(&mut self, length: usize) -> Result<BufferMut, Stall> {
        self.admit(|gate| gate.relay.has_room_for_write().then(|| gate.pool.allocate(length))?)
    }

    /// Returns the payload in the volume's pool, which takes a copy if it is not there yet.
    pub(crate) fn admit_payload(&mut self, payload: &Buffer) -> Result<Buffer, Stall> {
        self.admit(|gate| match gate.relay.has_room_for_write() {
            true if payload.is_in(gate.pool.region()) => Some(payload.clone()),
            true => gate.pool.copy_of(payload),
            false => None,
        })
    }

    /// Returns the read's reservation.
    pub(crate) fn admit_read(&mut self, length: usize) -> Result<Buffer, Stall> {
        self.admit(|gate| gate.relay.has_room_for_read().then(|| gate.pool.allocate(length))?)
            .map(BufferMut::freeze)
    }

    pub(crate) fn admit_zero(&mut self) -> Result<(), Stall> {
        self.admit(|gate| gate.relay.has_room_for_write().then_some(()))
    }

    pub(crate) fn admit_flush(&mut self) -> Result<(), Stall> {
        self.admit(|gate| gate.relay.has_room_for_flush().then_some(()))
    }

    fn admit<T>(&mut self, attempt: impl FnOnce(&Self) -> Option<T>) -> Result<T, Stall> {
        if let Some(error) = self.relay.failure() {
            return Err(Stall::Failed(error));
        }
        attempt(self).ok_or_else(|| {
            self.relay.note_full();
            Stall::Full
        })
    }

    /// Only right after the matching `admit_*`.
    pub(crate) fn submit(&mut self, ticket: Ticket, request: Request<Buffer>) {
        self.traffic.operations += 1;
        match &request {
            Request::Write { payload, .. } => self.traffic.bytes_written += payload.len() as u64,
            Request::Read { length, .. } => self.traffic.bytes_read += u64::from(*length),
            Request::Zero { .. } | Request::Flush => {}
        }
        self.relay.submit(ticket, request);
    }
}
