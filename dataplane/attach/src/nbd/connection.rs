//! One NBD client's commands, from its socket to their replies.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::ops::Range;

use arrayvec::ArrayVec;
use tercet_fabric::Socket;
use tercet_frontend::nbd::Dialect;
use tercet_frontend::nbd::wire::{self, Command, Query, RequestError, RequestHeader, Status};
use tokio::sync::oneshot;
use tracing::warn;
use zerocopy::FromBytes;

use super::staging::Staging;
use crate::requests::{Failure, Operation, Requests, Tag};

/// Further ones wait in the socket.
pub(super) const COMMANDS_MAX: usize = 128;
const INPUT_BYTES: usize = 64 << 10;
const REPLIES_IN_A_CALL_MAX: usize = 32;

type Taken<'a> = &'a dyn Fn(&Range<u64>) -> bool;

fn changed_by(command: Command) -> Option<Range<u64>> {
    let (Command::Write { extent, .. } | Command::Zero { extent, .. }) = command else {
        return None;
    };
    Some(extent.offset..extent.offset + u64::from(extent.length))
}

struct Slot {
    cookie: u64,
    /// A flush while it is vacant.
    command: Command,
    /// In the staging memory.
    data: Range<usize>,
    /// The reply, but for a read's data.
    reply: VecDeque<u8>,
    has_data_in_reply: bool,
}

impl Slot {
    /// Of its reply. The first is in one piece, since it is written only after a `clear`.
    fn parts<'a>(&'a self, staging: &'a Staging) -> [&'a [u8]; 2] {
        let data = if self.has_data_in_reply { &staging.bytes[self.data.clone()] } else { &[] };
        [self.reply.as_slices().0, data]
    }
}

pub(super) struct Connection {
    /// Its next flush fails, since writes were lost.
    pub owes_loss: bool,
    socket: Socket,
    dialect: Dialect,
    first_tag: Tag,
    input: Box<[u8]>,
    unread: Range<usize>,
    /// The command whose payload is arriving, and how many bytes it still lacks.
    receiving: Option<(usize, usize)>,
    has_input_ended: bool,
    has_disconnected: bool,
    has_output_failed: bool,
    staging: Staging,
    slots: Box<[Slot]>,
    vacant: Vec<usize>,
    replies: VecDeque<usize>,
    /// Of the first of those.
    sent_bytes: usize,
    presence: Option<oneshot::Sender<()>>,
}

impl Connection {
    pub(super) fn new(
        socket: Socket,
        dialect: Dialect,
        first_tag: Tag,
        presence: oneshot::Sender<()>,
    ) -> Self {
        let slot = |_| Slot {
            cookie: 0,
            command: Command::Flush,
            data: 0..0,
            reply: VecDeque::with_capacity(wire::ENDING_BYTES_MAX),
            has_data_in_reply: false,
        };
        Self {
            owes_loss: false,
            socket,
            dialect,
            first_tag,
            input: vec![0; INPUT_BYTES].into(),
            unread: 0..0,
            receiving: None,
            has_input_ended: false,
            has_disconnected: false,
            has_output_failed: false,
            staging: Staging::new(COMMANDS_MAX),
            slots: (0..COMMANDS_MAX).map(slot).collect(),
            vacant: (0..COMMANDS_MAX).collect(),
            replies: VecDeque::with_capacity(COMMANDS_MAX),
            sent_bytes: 0,
            presence: Some(presence),
        }
    }

    /// The client has closed it. What it had sent is still carried out.
    pub(super) fn is_abandoned(&self) -> bool {
        self.socket.is_closed()
    }

    /// Its input has ended with no request to disconnect, so nobody counts on what is open.
    pub(super) fn has_died(&self) -> bool {
        self.has_input_ended && !self.has_disconnected
    }

    /// Whether it may still change any of these bytes.
    pub(super) fn may_change(&self, bytes: &Range<u64>) -> bool {
        let mut changes = self.slots.iter().filter_map(|slot| changed_by(slot.command));
        !self.has_input_ended || changes.any(|own| own.start < bytes.end && bytes.start < own.end)
    }

    /// Lets the native client end, though requests are open.
    pub(super) fn stop_waiting(&mut self) {
        self.presence = None;
    }

    pub(super) fn is_finished(&self) -> bool {
        self.has_input_ended && self.vacant.len() == COMMANDS_MAX
    }

    pub(super) fn data_of(&mut self, slot: usize) -> &mut [u8] {
        &mut self.staging.bytes[self.slots[slot].data.clone()]
    }

    /// At most a window of commands, so that no client can keep the core to itself. A change of bytes
    /// that are `taken` waits.
    pub(super) fn take_requests(&mut self, requests: &mut Requests, taken: Taken<'_>) -> bool {
        let mut worked = false;
        for _ in 0..2 * COMMANDS_MAX {
            match self.step(requests, taken) {
                Ok(true) => worked = true,
                Ok(false) => break,
                Err(cause) => {
                    if cause.kind() == io::ErrorKind::InvalidData {
                        warn!("closing an NBD connection: {cause}");
                    }
                    self.has_input_ended = true;
                    self.receiving.take().into_iter().for_each(|(slot, _)| self.release(slot));
                    return true;
                }
            }
        }
        worked
    }

    /// Returns whether it got any further.
    fn step(&mut self, requests: &mut Requests, taken: Taken<'_>) -> io::Result<bool> {
        match self.receiving {
            _ if self.has_input_ended => Ok(false),
            None => self.take_header(requests.client.size_bytes()),
            Some((slot, 0))
                if changed_by(self.slots[slot].command).is_some_and(|it| taken(&it)) =>
            {
                Ok(false)
            }
            Some((slot, 0)) => {
                self.receiving = None;
                self.submit(slot, requests);
                Ok(true)
            }
            Some((slot, missing)) => {
                let count = self.take_payload(slot, missing)?;
                self.receiving = Some((slot, missing - count));
                Ok(count > 0 || !self.unread.is_empty())
            }
        }
    }

    fn receive(&mut self) -> io::Result<bool> {
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let count = self.socket.receive(&mut self.input[self.unread.end..])?;
        self.unread.end += count;
        Ok(count > 0)
    }

    fn take_header(&mut self, size_bytes: u64) -> io::Result<bool> {
        let Ok((header, _)) = RequestHeader::read_from_prefix(&self.input[self.unread.clone()])
        else {
            return self.receive();
        };
        let garbage =
            || io::Error::new(io::ErrorKind::InvalidData, "a request has no magic number");
        let command = header.command(size_bytes, &self.dialect).ok_or_else(garbage)?;
        let length = match command {
            Command::Read(extent, Query::Data) | Command::Write { extent, .. } => extent.length,
            _ => 0,
        };
        let Some(&slot) = self.vacant.last() else { return Ok(false) };
        let Some(data) = self.staging.take(length as usize) else { return Ok(false) };
        self.vacant.pop();
        let open = &mut self.slots[slot];
        (open.cookie, open.command, open.data) = (header.cookie.get(), command, data);
        self.unread.start += size_of::<RequestHeader>();
        self.receiving = Some((slot, command.payload_bytes()));
        Ok(true)
    }

    /// Returns how much it took. The payload of a write that is refused has no place, and is dropped.
    fn take_payload(&mut self, slot: usize, missing: usize) -> io::Result<usize> {
        let data = &self.slots[slot].data;
        let place =
            (!data.is_empty()).then(|| &mut self.staging.bytes[data.end - missing..data.end]);
        match place {
            Some(place) if self.unread.is_empty() => self.socket.receive(place),
            None if self.unread.is_empty() => self.receive().map(|_| 0),
            place => {
                let count = missing.min(self.unread.len());
                if let Some(place) = place {
                    place[..count].copy_from_slice(&self.input[self.unread.start..][..count]);
                }
                self.unread.start += count;
                Ok(count)
            }
        }
    }

    fn submit(&mut self, slot: usize, requests: &mut Requests) {
        let (operation, offset, length) = match self.slots[slot].command {
            Command::Read(extent, Query::Data) => (Operation::Read, extent.offset, extent.length),
            Command::Write { extent, fua } => {
                (Operation::Write { fua }, extent.offset, extent.length)
            }
            Command::Zero { extent, punch, fua } => {
                (Operation::Zero { punch, fua }, extent.offset, extent.length)
            }
            Command::Flush => (Operation::Flush, 0, 0),
            Command::Read(_, Query::Status { .. }) => return self.reply(slot, Status::Ok),
            Command::Answer { status, .. } => return self.reply(slot, status),
            Command::Disconnect => {
                (self.has_input_ended, self.has_disconnected) = (true, true);
                return self.release(slot);
            }
        };
        if let Err(failure) =
            requests.submit(self.first_tag + slot, operation, offset, length.into())
        {
            self.complete(slot, Err(failure));
        }
    }

    pub(super) fn complete(&mut self, slot: usize, mut result: Result<(), Failure>) {
        if self.slots[slot].command == Command::Flush
            && matches!(result, Ok(()) | Err(Failure::WritesLost))
            && std::mem::take(&mut self.owes_loss)
        {
            result = Err(Failure::WritesLost);
        }
        let status = match result {
            Ok(()) => Status::Ok,
            Err(Failure::Invalid) => Status::PastTheEnd,
            Err(Failure::ReadOnly) => Status::Failed(RequestError::ReadOnly),
            Err(Failure::Reserved) => Status::Failed(RequestError::Reserved),
            Err(Failure::NoSpace) => Status::Failed(RequestError::NoSpace),
            Err(Failure::WritesLost) => Status::Failed(RequestError::Lost),
            Err(Failure::Io) => Status::Logged,
        };
        self.reply(slot, status);
    }

    fn reply(&mut self, slot: usize, status: Status) {
        let Slot { cookie, command, reply, has_data_in_reply, .. } = &mut self.slots[slot];
        let read = match *command {
            Command::Read(extent, query) if status == Status::Ok => Some((extent, query)),
            _ => None,
        };
        *has_data_in_reply = read.is_some();
        reply.clear();
        match read {
            _ if !self.dialect.is_structured => wire::write_simple_header(reply, *cookie, status),
            Some((extent, Query::Data)) => wire::write_data_header(reply, *cookie, extent, true),
            // A native client cannot ask which ranges hold zeros, and "may hold data" is always true.
            Some((extent, Query::Status { .. })) => {
                let extents = || std::iter::once([extent.length, wire::STATE_DATA]);
                wire::write_status(reply, *cookie, 1, extents, true);
            }
            None => wire::write_ending(reply, *cookie, status),
        }
        self.replies.push_back(slot);
    }

    fn release(&mut self, slot: usize) {
        self.staging.give_back(&self.slots[slot].data);
        self.slots[slot].command = Command::Flush;
        self.vacant.push(slot);
    }

    /// One system call at most. Returns whether it did anything.
    pub(super) fn send_replies(&mut self) -> bool {
        if self.replies.is_empty() {
            return false;
        }
        let count = if self.has_output_failed { None } else { self.send().ok() };
        self.has_output_failed = count.is_none();
        self.sent_bytes = count.map_or(usize::MAX, |count| self.sent_bytes + count);
        while let Some(&slot) = self.replies.front()
            && let length =
                self.slots[slot].parts(&self.staging).iter().map(|part| part.len()).sum::<usize>()
            && length <= self.sent_bytes
        {
            self.sent_bytes -= length;
            self.replies.pop_front();
            self.release(slot);
        }
        count != Some(0)
    }

    fn send(&mut self) -> io::Result<usize> {
        let Self { slots, staging, replies, socket, .. } = self;
        let parts =
            replies.iter().take(REPLIES_IN_A_CALL_MAX).flat_map(|&slot| slots[slot].parts(staging));
        let mut parts: ArrayVec<_, { 2 * REPLIES_IN_A_CALL_MAX }> =
            parts.map(IoSlice::new).collect();
        let mut unsent = &mut parts[..];
        IoSlice::advance_slices(&mut unsent, self.sent_bytes);
        socket.send(unsent)
    }
}
