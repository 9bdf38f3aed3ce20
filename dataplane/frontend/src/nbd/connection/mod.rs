//! One connection's way in: parses requests and submits them piece by piece.
//!
//! Bytes wait in the connection's own buffer until a whole piece is there. So a client that stops
//! in the middle of a write holds none of the pool.

mod reads;
mod writes;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use tercet_fabric::Socket;
use tercet_memory::Buffer;
use tercet_protocol::{CHUNK_BYTES, Request, RequestError};
use tercet_scheduler::WakeFlag;
use zerocopy::FromBytes;

use super::Dialect;
use super::command::{Command, Extent, Query, RequestHeader};
use super::departure::{REMAINDER_BYTES_MAX, find_disconnect, means_departure};
use super::replies::{COMMANDS_MAX, Replies};
use super::status::Status;
use crate::admission::Stall;
use crate::connection_table::TagRange;
use crate::held_writes::HeldWrites;
use crate::{Admission, ClientId};

const INPUT_BYTES: usize = 2 * CHUNK_BYTES as usize;

/// Tags from here on stand for pieces of reads, and those below for open commands.
const FIRST_READ: u32 = 1 << u16::BITS;

/// A write, zeroing or flush that is not answered yet.
#[derive(Clone, Copy, Debug, Default)]
struct Open {
    cookie: u64,
    /// The request's pieces in flight, plus one while more may follow.
    holds: u32,
    status: Status,
}

#[derive(Debug)]
struct WaitingRead {
    cookie: u64,
    /// What is still to be read as a trial, before `rest`.
    trial: Extent,
    rest: Extent,
    query: Query,
    has_begun: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Intake {
    Header,
    /// Working through the command that has this slot in `open`.
    Command(Command, u16),
    /// No more requests are taken. The open ones are still answered.
    Ended,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Peer {
    Present,
    /// The client has closed its socket after a DISC, and all its requests are in the input. No
    /// write, zeroing or flush begins at `changes_end` or later.
    Departed {
        changes_end: usize,
    },
}

/// All that a connection needs while its client is there and the disks have space is allocated when
/// it arrives.
#[derive(Debug)]
struct State {
    input: Box<[u8]>,
    unparsed: Range<usize>,
    intake: Intake,
    open: Box<[Open]>,
    vacant: Vec<u16>,
    reads: VecDeque<WaitingRead>,
    /// Pieces of open commands, by slot. Each has a hold.
    held_writes: HeldWrites<u16>,
    /// Parsed, and not yet answered into the output.
    commands_out: usize,
    replies: Replies,
}

impl State {
    fn new(dialect: &Dialect) -> Self {
        Self {
            input: vec![0; INPUT_BYTES].into(),
            unparsed: 0..0,
            intake: Intake::Header,
            open: vec![Open::default(); COMMANDS_MAX].into(),
            vacant: (0..COMMANDS_MAX as u16).collect(),
            reads: VecDeque::with_capacity(COMMANDS_MAX),
            held_writes: HeldWrites::new(),
            commands_out: 0,
            replies: Replies::new(dialect.is_structured),
        }
    }

    fn release(&mut self, slot: u16, status: Status) {
        let open = &mut self.open[usize::from(slot)];
        if open.status == Status::Ok {
            open.status = status;
        }
        open.holds -= 1;
        if open.holds == 0 {
            self.replies.push(open.cookie, open.status);
            self.vacant.push(slot);
        }
    }
}

#[derive(Debug)]
pub(super) struct Connection {
    pub id: ClientId,
    pub tags: TagRange,
    pub dialect: Dialect,
    /// The connection counts among the volume's clients.
    pub holds_place: bool,
    peer: Peer,
    has_parsed_disconnect: bool,
    /// False once a reply could not be sent.
    takes_replies: bool,
    /// Another relay has the volume, so nothing more may leave.
    must_hang_up: bool,
    /// Answered writes are gone, and its next flush must say so.
    pub has_lost_writes: bool,
    socket: Socket,
    state: State,
}

/// What came of one step of intake.
enum Step {
    Advanced,
    NeedsBytes(usize),
    Blocked,
}

impl Connection {
    pub(super) fn new(
        id: ClientId,
        tags: TagRange,
        socket: Socket,
        dialect: Dialect,
        wake_flag: &WakeFlag,
    ) -> Self {
        socket.wake_on_input(wake_flag);
        Self {
            id,
            tags,
            holds_place: true,
            peer: Peer::Present,
            has_parsed_disconnect: false,
            takes_replies: true,
            must_hang_up: false,
            has_lost_writes: false,
            socket,
            state: State::new(&dialect),
            dialect,
        }
    }

    pub(super) fn has_departed(&self) -> bool {
        self.peer != Peer::Present
    }

    pub(super) fn input_bytes(&self) -> usize {
        self.state.input.len()
    }

    /// Whether it has departed, and left a write, zeroing or flush that is not submitted yet.
    pub(super) fn has_changes_left(&self) -> bool {
        let Peer::Departed { changes_end } = self.peer else { return false };
        let State { intake, unparsed, held_writes, .. } = &self.state;
        matches!(intake, Intake::Command(command, _) if command.is_change())
            || unparsed.start < changes_end
            || !held_writes.is_empty()
    }

    /// Whether it has changes left that wait only for what any other request would wait for.
    pub(super) fn goes_first(&self) -> bool {
        self.has_changes_left()
            && self.state.held_writes.is_empty()
            && (!self.takes_replies || self.socket.may_have_room())
    }

    pub(super) fn is_finished(&self) -> bool {
        let state = &self.state;
        if self.must_hang_up {
            return true;
        }
        if !self.takes_replies {
            return self.has_departed() && !self.has_changes_left();
        }
        state.intake == Intake::Ended && state.commands_out == 0 && state.replies.is_flushed()
    }

    pub(super) fn is_quiet(&self) -> bool {
        let State { intake, commands_out, replies, unparsed, .. } = &self.state;
        (*intake, *commands_out) == (Intake::Header, 0)
            && unparsed.len() < size_of::<RequestHeader>()
            && replies.is_flushed()
            && !self.socket.may_have_input()
    }

    /// Reads from the socket once at most, so that no client can keep the core to itself. One that
    /// `is_held` only notices whether its client has left.
    #[inline(never)]
    pub(super) fn take_requests(
        &mut self,
        admission: &mut Admission<'_>,
        is_draining: bool,
        is_held: bool,
    ) -> io::Result<bool> {
        let (mut worked, mut has_received) = (false, false);
        if self.peer == Peer::Present && (self.socket.is_closed() || !self.takes_replies) {
            self.depart(admission.relay.size_bytes())?;
            worked = true;
        }
        if is_held {
            return Ok(worked);
        }
        worked |= self.resume_parked(admission);
        loop {
            worked |= self.submit_reads(admission);
            let step = match self.state.intake {
                // Nobody would send a departed client's requests again.
                Intake::Header if is_draining && !self.has_departed() => self.end(),
                Intake::Header => self.parse(admission)?,
                Intake::Command(command, slot) => self.carry_out(admission, command, slot),
                Intake::Ended => Step::Blocked,
            };
            match step {
                Step::Advanced => worked = true,
                Step::NeedsBytes(count) if !has_received && self.socket.may_have_input() => {
                    has_received = true;
                    match self.receive(admission, count) {
                        Ok(has_bytes) => worked |= has_bytes,
                        // One that has only half-closed a Unix socket still reads.
                        Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                            self.end();
                            worked = true;
                        }
                        Err(cause) => return Err(cause),
                    }
                }
                Step::NeedsBytes(_) | Step::Blocked => return Ok(worked),
            }
        }
    }

    /// The client has closed its socket. Fails unless it sent a DISC first.
    #[cold]
    fn depart(&mut self, size_bytes: u64) -> io::Result<()> {
        let State { input, unparsed, intake, .. } = &mut self.state;
        let without_disconnect = || io::Error::from(io::ErrorKind::ConnectionReset);
        let next_header = match *intake {
            Intake::Header => 0,
            Intake::Command(command, _) => command.payload_bytes(),
            Intake::Ended if self.has_parsed_disconnect => {
                self.peer = Peer::Departed { changes_end: 0 };
                return Ok(());
            }
            Intake::Ended => return Err(without_disconnect()),
        };
        let mut rest = input[unparsed.clone()].to_vec();
        self.socket.receive_remainder(&mut rest, REMAINDER_BYTES_MAX)?;
        let changes_end = find_disconnect(&rest, next_header, size_bytes, &self.dialect);
        self.peer = Peer::Departed { changes_end: changes_end.ok_or_else(without_disconnect)? };
        (*unparsed, *input) = (0..rest.len(), rest.into());
        Ok(())
    }

    fn status_of(&mut self, error: RequestError) -> Status {
        let status = Status::of(error);
        self.must_hang_up |= status.is_none();
        status.unwrap_or(Status::CutShort)
    }

    fn end(&mut self) -> Step {
        if let Intake::Command(_, slot) = std::mem::replace(&mut self.state.intake, Intake::Ended) {
            self.state.release(slot, Status::CutShort);
        }
        Step::Advanced
    }

    /// Works towards `needed` unparsed bytes.
    fn receive(&mut self, admission: &mut Admission<'_>, needed: usize) -> io::Result<bool> {
        let State { input, unparsed, intake, .. } = &mut self.state;
        if unparsed.start == unparsed.end || unparsed.start + needed > input.len() {
            input.copy_within(unparsed.clone(), 0);
            *unparsed = 0..unparsed.len();
        }
        let is_whole_chunk = needed == CHUNK_BYTES as usize;
        // A large write saves a copy if its piece is all in the socket already.
        if let Intake::Command(Command::Write { extent, fua }, slot) = *intake
            && is_whole_chunk
            && unparsed.end == 0
            && let Ok(mut buffer) = admission.admit_write(extent.offset, needed)
        {
            let count = self.socket.receive(&mut buffer)?;
            if count == needed {
                self.submit_write(admission, slot, extent, fua, buffer.freeze());
            } else {
                input[..count].copy_from_slice(&buffer[..count]);
                unparsed.end = count;
            }
            return Ok(count > 0);
        }
        // Stopping at the end of its piece lets the next one take that way.
        let limit = if is_whole_chunk { unparsed.start + needed } else { input.len() };
        let count = self.socket.receive(&mut input[unparsed.end..limit])?;
        unparsed.end += count;
        Ok(count > 0)
    }

    fn parse(&mut self, admission: &mut Admission<'_>) -> io::Result<Step> {
        let state = &mut self.state;
        if state.commands_out == COMMANDS_MAX {
            return Ok(Step::Blocked);
        }
        let Ok((header, _)) = RequestHeader::read_from_prefix(&state.input[state.unparsed.clone()])
        else {
            return Ok(Step::NeedsBytes(size_of::<RequestHeader>()));
        };
        let garbage =
            || io::Error::new(io::ErrorKind::InvalidData, "a request without its magic number");
        let cookie = header.cookie.get();
        let command =
            header.command(admission.relay.size_bytes(), &self.dialect).ok_or_else(garbage)?;
        let is_capped = match command {
            Command::Read(..) => self.takes_replies,
            Command::Write { .. } | Command::Zero { .. } => true,
            Command::Flush | Command::Answer { .. } | Command::Disconnect => false,
        };
        if is_capped && !admission.count_request() {
            return Ok(Step::Blocked);
        }
        state.unparsed.start += size_of::<RequestHeader>();
        admission.traffic.nbd_requests.add(1);
        match command {
            Command::Disconnect => {
                self.has_parsed_disconnect = true;
                return Ok(self.end());
            }
            Command::Read(..) if !self.takes_replies => return Ok(Step::Advanced),
            Command::Read(rest, query) => {
                let trial = state.replies.trial_for(rest);
                state.reads.push_back(WaitingRead { cookie, trial, rest, query, has_begun: false })
            }
            command => {
                let slot = state.vacant.pop().expect("a slot for each command that may be out");
                state.open[usize::from(slot)] = Open { cookie, holds: 1, status: Status::Ok };
                state.intake = Intake::Command(command, slot);
            }
        }
        state.commands_out += 1;
        Ok(Step::Advanced)
    }

    fn carry_out(&mut self, admission: &mut Admission<'_>, command: Command, slot: u16) -> Step {
        let available = self.state.unparsed.len();
        let mut skip = 0;
        let result = match command {
            Command::Write { extent, fua } => {
                let length = extent.length.min(CHUNK_BYTES) as usize;
                if available < length {
                    return Step::NeedsBytes(length);
                }
                skip = extent.length;
                self.write_piece(admission, slot, extent, fua, length)
            }
            Command::Zero { extent, punch, fua } => {
                self.zero_piece(admission, slot, extent, punch, fua)
            }
            Command::Flush if std::mem::take(&mut self.has_lost_writes) => {
                Err(Stall::Failed(RequestError::Lost))
            }
            Command::Flush => {
                admission.admit_flush().map(|()| self.submit(admission, slot, Request::Flush, None))
            }
            Command::Answer { status, skip: 0 } => {
                self.state.intake = Intake::Header;
                self.state.release(slot, status);
                Ok(())
            }
            Command::Answer { .. } if available == 0 => return Step::NeedsBytes(1),
            Command::Answer { status, skip } => {
                let count = available.min(skip as usize);
                self.state.unparsed.start += count;
                self.state.intake =
                    Intake::Command(Command::Answer { status, skip: skip - count as u32 }, slot);
                Ok(())
            }
            Command::Read(..) | Command::Disconnect => unreachable!("these take no slot"),
        };
        match result {
            Ok(()) => {}
            Err(Stall::Full | Stall::Space) => return Step::Blocked,
            Err(Stall::Failed(error)) => {
                let status = self.status_of(error);
                self.state.intake = Intake::Command(Command::Answer { status, skip }, slot);
            }
        }
        Step::Advanced
    }

    fn submit(
        &mut self,
        admission: &mut Admission<'_>,
        slot: u16,
        request: Request<Buffer>,
        rest: Option<Command>,
    ) {
        admission.submit(self.tags.of(slot.into()), request);
        self.go_on(slot, rest);
    }

    /// After a piece of the command in `slot`, with what is left of it.
    fn go_on(&mut self, slot: u16, rest: Option<Command>) {
        // The last piece inherits the hold that the intake had.
        self.state.open[usize::from(slot)].holds += u32::from(rest.is_some());
        self.state.intake = rest.map_or(Intake::Header, |rest| Intake::Command(rest, slot));
    }

    #[inline(never)]
    pub(super) fn complete(&mut self, slot: u32, result: Result<Option<Buffer>, RequestError>) {
        let result = result.map_err(|error| self.status_of(error));
        match slot.checked_sub(FIRST_READ) {
            None => self.state.release(slot as u16, result.err().unwrap_or_default()),
            Some(_) if !self.takes_replies => {}
            Some(number) => {
                self.state
                    .replies
                    .fill_piece(number as u16, result.map(|data| data.expect("a read has data")));
            }
        }
    }

    #[inline(never)]
    pub(super) fn send_replies(&mut self) -> io::Result<bool> {
        if self.must_hang_up {
            return Ok(false);
        }
        if !self.takes_replies {
            return Ok(self.drop_replies());
        }
        let answered = self.state.replies.assemble()?;
        self.state.commands_out -= answered;
        match self.state.replies.send(&mut self.socket) {
            // The next turn looks for a DISC among what it has left.
            Err(cause) if means_departure(&cause) || self.has_departed() => {
                self.takes_replies = false;
                self.drop_replies();
                Ok(true)
            }
            outcome => Ok(outcome? || answered > 0),
        }
    }

    /// Forgets all reads, and all other commands that have ended. Returns whether there were any.
    #[cold]
    fn drop_replies(&mut self) -> bool {
        let State { replies, reads, vacant, commands_out, .. } = &mut self.state;
        replies.clear();
        reads.clear();
        std::mem::replace(commands_out, COMMANDS_MAX - vacant.len()) != *commands_out
    }
}
