//! One native client. Whatever waits for it lies in its own pool, so it holds up nobody else.

use std::collections::VecDeque;

use tercet_fabric::{Bell, Buffer, BufferMut, Endpoint, Error, Pool};
use tercet_native::{Caller, Command, Epochs, REQUESTS_MAX, Reply, Request, Status};
use tercet_protocol::{self as protocol, CHUNK_BYTES, RequestError};

use crate::Gate;
use crate::gate::Stall;
use crate::parked::Parked;
use crate::roster::Tickets;

#[derive(Debug, Default)]
struct Open {
    id: u64,
    /// Where a read's data waits if it cannot leave at once.
    room: Option<BufferMut>,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub caller: Caller,
    pub owes_heartbeat: bool,
    tickets: Tickets,
    endpoint: Endpoint,
    own: Pool,
    /// Received, and waiting for room in the volume.
    next: Option<(Request, Option<Buffer>)>,
    /// By id. A vacant slot is kept for each.
    parked: Parked<u64>,
    open: Box<[Open]>,
    vacant: Vec<usize>,
    replies: VecDeque<(Reply, Option<Buffer>)>,
}

impl Connection {
    pub(super) fn new(
        tickets: Tickets,
        caller: Caller,
        mut endpoint: Endpoint,
        own: Pool,
        bell: &Bell,
    ) -> Self {
        endpoint.ring_on_input(bell);
        Self {
            caller,
            owes_heartbeat: false,
            tickets,
            endpoint,
            own,
            next: None,
            parked: Parked::new(),
            open: (0..REQUESTS_MAX).map(|_| Open::default()).collect(),
            vacant: (0..REQUESTS_MAX).collect(),
            replies: VecDeque::with_capacity(REQUESTS_MAX),
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.vacant.len() == REQUESTS_MAX && self.replies.is_empty()
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.is_finished()
            && self.next.is_none()
            && self.parked.is_empty()
            && !self.owes_heartbeat
            && self.endpoint.is_quiet()
    }

    /// At most a window of requests, so that no client can keep the core to itself.
    pub(super) fn take_requests(&mut self, gate: &mut Gate<'_>) -> Result<bool, Error> {
        // Its client has given up on what it sent here, and may have written newer data since.
        if self.endpoint.is_severed() {
            return Err(Error::Closed);
        }
        let mut worked = false;
        while let Some((id, admission)) = self.parked.resume(gate) {
            match admission {
                Ok(request) => self.open(gate, Open { id, room: None }, request),
                Err(error) => self.refuse(id, status_of(error)),
            }
            worked = true;
        }
        // Whatever is received can be parked, so that it never waits for space in the pool.
        while self.replies.len() + self.parked.len() < self.vacant.len()
            && self.parked.make_room(CHUNK_BYTES as usize)
        {
            if self.next.is_none() {
                let Some(message) = self.endpoint.receive()? else {
                    if self.endpoint.is_starved() {
                        gate.note_full();
                    }
                    break;
                };
                worked = true;
                let payload_bytes = message.payload.as_ref().map_or(0, |payload| payload.len());
                match Request::decode(&message.header, payload_bytes, gate.relay.size_bytes()) {
                    Ok(request) => self.next = Some((request, message.payload)),
                    Err(id) => self.refuse(id, Status::Invalid),
                }
            }
            let Some((request, payload)) = self.next.take() else { continue };
            match self.submit(gate, request, payload.as_ref()) {
                Ok(()) => {}
                Err(Stall::Failed(error)) => self.refuse(request.id, status_of(error)),
                Err(Stall::Full | Stall::Space) => {
                    self.next = Some((request, payload));
                    break;
                }
            }
            worked = true;
        }
        Ok(worked)
    }

    fn refuse(&mut self, id: u64, status: Status) {
        self.replies.push_back((Reply::Answer { id, status, epochs: Epochs::default() }, None));
    }

    fn submit(
        &mut self,
        gate: &mut Gate<'_>,
        request: Request,
        payload: Option<&Buffer>,
    ) -> Result<(), Stall> {
        let (Request { id, command, offset, length }, mut room) = (request, None);
        let request = match command {
            Command::Read => {
                room = Some(self.own.allocate(length as usize).ok_or(Stall::Full)?);
                protocol::Request::Read {
                    offset,
                    length,
                    reservation: gate.admit_read(length as usize)?,
                }
            }
            Command::Write { fua } => {
                let data = payload.expect("its length was checked");
                match gate.admit_payload(offset, data) {
                    Err(Stall::Space) => return self.parked.park_write(id, offset, data, fua),
                    admission => protocol::Request::Write { offset, payload: admission?, fua },
                }
            }
            Command::Zero { punch, fua } => match gate.admit_zero(offset, length, punch) {
                Err(Stall::Space) => return self.parked.park_zero(id, offset, length, fua),
                admission => {
                    admission.map(|()| protocol::Request::Zero { offset, length, punch, fua })?
                }
            },
            Command::Flush => gate.admit_flush().map(|()| protocol::Request::Flush)?,
        };
        self.open(gate, Open { id, room }, request);
        Ok(())
    }

    fn open(&mut self, gate: &mut Gate<'_>, open: Open, request: protocol::Request<Buffer>) {
        let slot = self.vacant.pop().expect("intake keeps one for each request that it takes");
        self.open[slot] = open;
        gate.submit(self.tickets.of(slot as u32), request);
    }

    pub(super) fn complete(
        &mut self,
        slot: usize,
        result: Result<Option<Buffer>, RequestError>,
        epochs: Epochs,
    ) {
        let Open { id, room } = std::mem::take(&mut self.open[slot]);
        self.vacant.push(slot);
        let status = result.as_ref().map_or_else(|&error| status_of(error), |_| Status::Ok);
        let (reply, data) = (Reply::Answer { id, status, epochs }, result.ok().flatten());
        if self.endpoint.holds_no_buffers() && self.endpoint.send(&reply.encode(), data.as_ref()) {
            return;
        }
        let copy = data.zip(room).map(|(data, mut room)| {
            room.copy_from_slice(&data);
            room.freeze()
        });
        self.replies.push_back((reply, copy));
    }

    pub(super) fn send_replies(&mut self, is_serving: bool) -> Result<bool, Error> {
        let before = self.replies.len();
        while let Some((reply, data)) = self.replies.front()
            && self.endpoint.send(&reply.encode(), data.as_ref())
        {
            self.replies.pop_front();
        }
        // One that finds no room is not missed: the client has other things to hear.
        if std::mem::take(&mut self.owes_heartbeat) {
            _ = self.endpoint.send(&Reply::Heartbeat { is_serving }.encode(), None);
        }
        let has_flushed = self.endpoint.flush()?;
        // Intake may be stopped, and with it the usual way to learn that the client is gone.
        if self.endpoint.is_severed() {
            return Err(Error::Closed);
        }
        Ok(has_flushed || self.replies.len() < before)
    }
}

fn status_of(error: RequestError) -> Status {
    match error {
        RequestError::Lost => Status::Lost,
        RequestError::BadBlock | RequestError::Unwritable => Status::BadBlock,
        RequestError::NoSpace => Status::NoSpace,
        // The last two close the connection before any answer leaves.
        RequestError::NoQuorum | RequestError::Fenced | RequestError::Interposed => {
            Status::NoQuorum
        }
    }
}
