//! One native client. Whatever waits for it lies in its own pool, so it holds up nobody else.

use std::collections::VecDeque;

use tercet_fabric::{Endpoint, Error, Header};
use tercet_memory::{Buffer, BufferMut, Pool};
use tercet_native::{
    Caller, Command, Damage, Epochs, REQUESTS_MAX, Reply, Request, Status, verify,
};
use tercet_protocol::{self as protocol, CHUNK_BYTES, RequestError};
use tercet_scheduler::WakeFlag;

use super::pieces::Pieces;
use crate::admission::Stall;
use crate::connection_table::TagRange;
use crate::held_writes::HeldWrites;
use crate::{Admission, ClientId, View};

#[derive(Debug, Default)]
struct Open {
    id: u64,
    /// Where a read's data waits if it cannot leave at once.
    room: Option<BufferMut>,
}

#[derive(Debug)]
pub(super) struct Connection {
    pub id: ClientId,
    pub caller: Caller,
    pub view: View,
    pub owes_heartbeat: bool,
    tags: TagRange,
    endpoint: Endpoint,
    own: Pool,
    /// Received, and waiting for room in the volume.
    next: Option<(Request, Option<Buffer>)>,
    /// The cap on requests has yet to count `next`.
    must_count: bool,
    pieces: Pieces,
    /// By id. A vacant slot is kept for each.
    held_writes: HeldWrites<u64>,
    open: Box<[Open]>,
    vacant: Vec<usize>,
    replies: VecDeque<(Header, Option<Buffer>)>,
}

impl Connection {
    pub(super) fn new(
        id: ClientId,
        tags: TagRange,
        caller: Caller,
        view: View,
        mut endpoint: Endpoint,
        own: Pool,
        wake_flag: &WakeFlag,
    ) -> Self {
        endpoint.wake_on_input(wake_flag);
        Self {
            id,
            caller,
            view,
            owes_heartbeat: false,
            tags,
            endpoint,
            own,
            next: None,
            must_count: false,
            pieces: Pieces::default(),
            held_writes: HeldWrites::new(),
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
            && self.held_writes.is_empty()
            && !self.owes_heartbeat
            && self.endpoint.is_quiet()
    }

    /// At most a window of requests, so that no client can keep the core to itself.
    pub(super) fn take_requests(&mut self, admission: &mut Admission<'_>) -> Result<bool, Error> {
        // Its client has given up on what it sent here, and may have written newer data since.
        if self.endpoint.is_disconnected() {
            return Err(Error::Closed);
        }
        let mut worked = false;
        while let Some((id, admitted)) = self.held_writes.resume(admission) {
            match admitted {
                Ok(request) => self.open(admission, Open { id, room: None }, request),
                Err(error) => self.refuse(id, status_of(error)),
            }
            worked = true;
        }
        // Whatever is received can be held, so that it never waits for space in the pool.
        while self.replies.len() + self.held_writes.len() < self.vacant.len()
            && self.held_writes.make_room(CHUNK_BYTES as usize)
        {
            if self.next.is_none() {
                let Some(message) = self.endpoint.receive()? else {
                    if self.endpoint.is_starved() {
                        admission.note_full();
                    }
                    break;
                };
                worked = true;
                let payload = message.payload.as_deref().unwrap_or_default();
                let damage = verify(&message.header, payload).err();
                if damage.is_some() {
                    admission.traffic.damaged_requests.add(1);
                }
                if damage == Some(Damage::Header) {
                    return Err(Error::Malformed("a header that does not have its checksum"));
                }
                let size_bytes = self.view.size_bytes(admission.relay.size_bytes());
                match Request::decode(&message.header, payload.len(), size_bytes) {
                    Ok(request) if damage.is_some() => self.refuse(request.id, Status::Damaged),
                    Ok(request) => match self.verdict_on(request.command) {
                        Some(status) => self.refuse(request.id, status),
                        None => {
                            self.must_count = self.pieces.begins_request(request);
                            self.next = Some((request, message.payload));
                        }
                    },
                    Err(id) => self.refuse(id, Status::Invalid),
                }
            }
            let Some((request, payload)) = self.next.take() else { continue };
            match self.submit(admission, request, payload.as_ref()) {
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

    /// The answer to a command that the connection's view keeps from the volume.
    #[inline]
    fn verdict_on(&self, command: Command) -> Option<Status> {
        match (self.view, command) {
            (View::Own, _) | (_, Command::Read) => None,
            (_, Command::Map | Command::Query(_)) => Some(Status::Invalid),
            (View::Live, _) => None,
            (View::ReadOnly | View::Snapshot { .. }, Command::Flush) => Some(Status::Ok),
            (View::ReadOnly | View::Snapshot { .. }, _) => Some(Status::ReadOnly),
        }
    }

    fn refuse(&mut self, id: u64, status: Status) {
        let reply = Reply::Answer { id, status, epochs: Epochs::default() };
        self.replies.push_back((reply.encode(&[]), None));
    }

    fn submit(
        &mut self,
        admission: &mut Admission<'_>,
        request: Request,
        payload: Option<&Buffer>,
    ) -> Result<(), Stall> {
        if self.must_count && !admission.count_request() {
            return Err(Stall::Full);
        }
        self.must_count = false;
        let (Request { id, command, offset, length, .. }, mut room) = (request, None);
        let mut reserve = |answer_bytes| {
            room = Some(self.own.allocate(answer_bytes).ok_or(Stall::Full)?);
            admission.admit_read(answer_bytes)
        };
        let chunks =
            || ((offset % u64::from(CHUNK_BYTES)) as u32 + length).div_ceil(CHUNK_BYTES) as usize;
        let request = match command {
            Command::Read => self.view.read(offset, length, reserve(length as usize)?),
            Command::Map => self.view.map(offset, length, reserve(chunks())?),
            Command::Query(query) => {
                let reservation = reserve(query.answer_bytes(length, chunks()))?;
                protocol::Request::Snapshot { query, offset, length, reservation }
            }
            Command::Write { fua } => {
                let data = payload.expect("its length was checked");
                match admission.admit_payload(offset, data) {
                    Err(Stall::Space) => return self.held_writes.hold_write(id, offset, data, fua),
                    admitted => protocol::Request::Write { offset, payload: admitted?, fua },
                }
            }
            Command::Zero { punch, fua } => match admission.admit_zero(offset, length, punch) {
                Err(Stall::Space) => {
                    return self.held_writes.hold_zero(id, offset, length, punch, fua);
                }
                admitted => {
                    admitted.map(|()| protocol::Request::Zero { offset, length, punch, fua })?
                }
            },
            Command::Flush => admission.admit_flush().map(|()| protocol::Request::Flush)?,
        };
        self.open(admission, Open { id, room }, request);
        Ok(())
    }

    fn open(
        &mut self,
        admission: &mut Admission<'_>,
        open: Open,
        request: protocol::Request<Buffer>,
    ) {
        let slot = self.vacant.pop().expect("intake keeps one for each request that it takes");
        self.open[slot] = open;
        let tag = self.tags.of(slot as u32);
        if self.view == View::Own && !matches!(request, protocol::Request::Snapshot { .. }) {
            admission.submit_as_receiver(tag, request);
        } else {
            admission.submit(tag, request);
        }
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
        let data = result.ok().flatten();
        let reply =
            Reply::Answer { id, status, epochs }.encode(data.as_deref().unwrap_or_default());
        if self.endpoint.holds_no_buffers() && self.endpoint.send(&reply, data.as_ref()) {
            return;
        }
        let copy = data.zip(room).map(|(data, mut room)| {
            room.truncate(data.len());
            room.copy_from_slice(&data);
            room.freeze()
        });
        self.replies.push_back((reply, copy));
    }

    pub(super) fn send_replies(&mut self, heartbeat: Reply) -> Result<bool, Error> {
        let before = self.replies.len();
        while let Some((reply, data)) = self.replies.front()
            && self.endpoint.send(reply, data.as_ref())
        {
            self.replies.pop_front();
        }
        // One that finds no room is not missed: the client has other messages to receive.
        if std::mem::take(&mut self.owes_heartbeat) {
            _ = self.endpoint.send(&heartbeat.encode(&[]), None);
        }
        let has_flushed = self.endpoint.flush()?;
        // Intake may be stopped, and with it the usual way to learn that the client is gone.
        if self.endpoint.is_disconnected() {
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
        RequestError::ReadOnly => Status::ReadOnly,
        RequestError::NoSnapshot => Status::NoSnapshot,
        RequestError::NotWhole => Status::NotWhole,
        RequestError::Reserved => Status::Reserved,
        RequestError::Miscompare => unreachable!("no native request compares"),
        // The last two close the connection before any answer leaves.
        RequestError::NoQuorum | RequestError::Fenced | RequestError::Superseded => {
            Status::NoQuorum
        }
    }
}
