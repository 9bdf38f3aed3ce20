//! Requests on the application's own memory, of any length, over a client that takes pool buffers.

use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::time::{Duration, Instant};

use tercet_client::{Client, Completion, Error, POOL_BUFFER_BYTES_MAX, Request, Ticket, Wait};

use crate::arguments::{Destination, Source};
use crate::status::Failure;
use crate::{TERCET_FUA, TERCET_IN_FLIGHT_MAX};

pub(crate) enum Command {
    Read(Destination),
    Write(Source),
    Discard { length: u64 },
    WriteZeroes { length: u64 },
    Flush,
}

impl Command {
    fn length(&self) -> u64 {
        match self {
            Self::Read(data) => data.len() as u64,
            Self::Write(data) => data.len() as u64,
            Self::Discard { length } | Self::WriteZeroes { length } => *length,
            Self::Flush => 0,
        }
    }
}

/// Who is told when an operation ends.
#[derive(Clone, Copy)]
enum Owner {
    BlockedCall,
    Poll { user_data: *mut c_void },
}

struct Operation {
    command: Command,
    offset: u64,
    is_fua: bool,
    owner: Owner,
    /// How much of its data has been given to the client.
    submitted_bytes: usize,
    /// Its pieces in the client, plus one while it is in the backlog.
    holds: usize,
    result: Result<(), Failure>,
}

/// One request of the client.
struct Piece {
    slot: usize,
    /// Where it starts in the operation's data.
    start: usize,
}

pub(crate) struct Ended {
    pub user_data: *mut c_void,
    pub result: Result<(), Failure>,
}

/// Its collections grow with the depth, and are then reused.
pub(crate) struct Queue {
    client: Client,
    slots: Vec<Option<Operation>>,
    vacant: Vec<usize>,
    /// The reads and writes that wait for the pool's buffers, oldest first.
    backlog: VecDeque<usize>,
    pieces: HashMap<Ticket, Piece>,
    ended: VecDeque<Ended>,
    blocked_call_result: Option<Result<(), Failure>>,
}

impl Queue {
    pub(crate) fn new(client: Client) -> Self {
        Self {
            client,
            slots: Vec::new(),
            vacant: Vec::new(),
            backlog: VecDeque::new(),
            pieces: HashMap::new(),
            ended: VecDeque::new(),
            blocked_call_result: None,
        }
    }

    pub(crate) fn client(&self) -> &Client {
        &self.client
    }

    pub(crate) fn size_bytes(&mut self) -> u64 {
        self.client.latest_size_bytes()
    }

    /// Blocks until the command has ended. Others that end meanwhile wait for a poll.
    pub(crate) fn run(&mut self, command: Command, offset: u64, flags: u32) -> Result<(), Failure> {
        self.client.await_range(offset, command.length())?;
        self.add(command, offset, flags, Owner::BlockedCall)?;
        loop {
            if let Some(result) = self.blocked_call_result.take() {
                return result;
            }
            let completion = self.client.wait().expect("an operation has a piece in flight");
            self.complete(completion);
        }
    }

    pub(crate) fn submit(
        &mut self,
        command: Command,
        offset: u64,
        flags: u32,
        user_data: *mut c_void,
    ) -> Result<(), Failure> {
        if self.slots.len() - self.vacant.len() + self.ended.len() >= TERCET_IN_FLIGHT_MAX {
            let reason = format!("{TERCET_IN_FLIGHT_MAX} requests are in flight already");
            return Err(Failure::invalid(reason));
        }
        self.client.check_range(offset, command.length())?;
        self.add(command, offset, flags, Owner::Poll { user_data })
    }

    pub(crate) fn poll(&mut self) -> Option<Ended> {
        while self.ended.is_empty() {
            let completion = self.client.poll()?;
            self.complete(completion);
        }
        self.ended.pop_front()
    }

    /// `None` after `timeout`, or if nothing is in flight.
    pub(crate) fn wait(&mut self, timeout: Duration) -> Option<Ended> {
        let mut start = None;
        while self.ended.is_empty() {
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            let completion = self.client.wait_timeout(timeout.saturating_sub(waited))?;
            self.complete(completion);
        }
        self.ended.pop_front()
    }

    pub(crate) fn try_wait(&mut self) -> Wait<'_> {
        if self.ended.is_empty() { self.client.try_wait() } else { Wait::WorkIsPending }
    }

    fn add(
        &mut self,
        command: Command,
        offset: u64,
        flags: u32,
        owner: Owner,
    ) -> Result<(), Failure> {
        if flags & !TERCET_FUA != 0 {
            return Err(Failure::invalid(format_args!("unknown flags {:#x}", flags & !TERCET_FUA)));
        }
        let is_fua = flags == TERCET_FUA;
        let request = match command {
            Command::Read(_) | Command::Write(_) => None,
            Command::Discard { length } => Some(Request::zero(offset, length)),
            Command::WriteZeroes { length } => Some(Request::zero_in_place(offset, length)),
            Command::Flush => Some(Request::flush()),
        };
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let (submitted_bytes, holds, result) = (0, 1, Ok(()));
        self.slots[slot] =
            Some(Operation { command, offset, is_fua, owner, submitted_bytes, holds, result });
        match request {
            Some(request) => self.submit_piece(request, is_fua, Piece { slot, start: 0 }),
            None => self.backlog.push_back(slot),
        }
        self.drain_backlog();
        Ok(())
    }

    fn submit_piece(&mut self, request: Request, is_fua: bool, piece: Piece) {
        let ticket = self.client.submit(if is_fua { request.fua() } else { request });
        self.pieces.insert(ticket, piece);
    }

    /// Whatever this leaves in the backlog has a piece in flight before it, whose end calls it again.
    fn drain_backlog(&mut self) {
        while let Some(&slot) = self.backlog.front() {
            let operation = self.slots[slot].as_mut().expect("the backlog holds it");
            let start = operation.submitted_bytes;
            let length = POOL_BUFFER_BYTES_MAX.min(operation.command.length() as usize - start);
            if length == 0 || operation.result.is_err() {
                self.backlog.pop_front();
                self.release(slot, Ok(()));
                continue;
            }
            let Some(mut buffer) = self.client.buffer(length) else {
                if !self.pieces.is_empty() {
                    return;
                }
                operation.result = Err(Failure::resources("the pool has no free buffer"));
                continue;
            };
            let (offset, is_fua) = (operation.offset + start as u64, operation.is_fua);
            let request = if let Command::Write(data) = &operation.command {
                data.copy_to(start, &mut buffer);
                Request::write(offset, buffer)
            } else {
                Request::read(offset, buffer)
            };
            operation.submitted_bytes += length;
            operation.holds += 1;
            self.submit_piece(request, is_fua, Piece { slot, start });
        }
    }

    fn complete(&mut self, Completion { ticket, result, buffer, .. }: Completion) {
        let Piece { slot, start } = self.pieces.remove(&ticket).expect("it was submitted here");
        let operation = self.slots[slot].as_ref().expect("the piece holds it");
        match (&result, &operation.command, buffer) {
            (Ok(()), Command::Read(data), Some(buffer)) => data.copy_from(start, &buffer),
            // The client has given up on all that it had. The backlog must not wait as long again.
            (Err(error @ (Error::Unreachable { .. } | Error::Refused { .. })), ..) => {
                while let Some(waiting) = self.backlog.pop_front() {
                    self.release(waiting, Err(error.clone()));
                }
            }
            _ => {}
        }
        self.release(slot, result);
        self.drain_backlog();
    }

    fn release(&mut self, slot: usize, result: Result<(), Error>) {
        let operation = self.slots[slot].as_mut().expect("it is held");
        if operation.result.is_ok() {
            operation.result = result.map_err(Failure::from);
        }
        operation.holds -= 1;
        let Some(Operation { owner, result, .. }) =
            self.slots[slot].take_if(|operation| operation.holds == 0)
        else {
            return;
        };
        self.vacant.push(slot);
        match owner {
            Owner::BlockedCall => self.blocked_call_result = Some(result),
            Owner::Poll { user_data } => self.ended.push_back(Ended { user_data, result }),
        }
    }
}
