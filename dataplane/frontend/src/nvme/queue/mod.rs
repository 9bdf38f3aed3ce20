//! One queue on its core: its open commands, from the capsule to the completion.

mod fused;
mod reads;
mod reservations;
mod space;
mod submission;

use std::collections::VecDeque;
use std::io;

use arrayvec::ArrayVec;
use tercet_memory::{Buffer, BufferMut};
use tercet_protocol::RequestError;
use tercet_scheduler::WakeFlag;
use zerocopy::FromZeros;

use super::auth::{AUTHENTICATION_REQUIRED, MESSAGE_BYTES_MAX};
use super::command::{Completion, Fuse, Sgl};
use super::controller::CONNECT_DATA_BYTES;
use super::io::Io;
use super::transport::{Input, Supply, Transport};
use super::{Answer, Command, DEPTH_MAX, Ending, PART_BYTES, QueueId, Report, Slot, Status};
use crate::connection_table::TagRange;
use crate::held_writes::HeldWrites;
use crate::{Admission, Traffic, View};
use fused::Pairs;
use reads::{EARLY_PARTS_MAX, EarlyPart};
use submission::Pending;
pub(super) use submission::{Loss, Member};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Unconnected,
    Admin,
    Io { number: u16 },
}

/// Whether the queue's host has to prove a key, and has done so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Proof {
    NotRequired,
    Awaited,
    Given,
}

#[derive(Debug)]
struct Open {
    command: Command,
    io: Io,
    /// The command's requests and parts in flight, plus one while more may follow.
    holds: u32,
    /// How much of its data has been asked for, of the host, the volume or control.
    requested_bytes: usize,
    /// How much of its data has come from the host, or gone to the transport.
    moved_bytes: usize,
    status: Status,
    /// The cap on requests has counted it.
    is_counted: bool,
    /// Its host has been preempted since it came, so no more of it may be written.
    is_preempted: bool,
    /// For the data of control's answer, or of a reservation report.
    room: Option<BufferMut>,
}

impl Open {
    fn new(command: Command) -> Self {
        Self {
            command,
            io: Io::Nothing,
            holds: 1,
            requested_bytes: 0,
            moved_bytes: 0,
            status: Status::SUCCESS,
            is_counted: false,
            is_preempted: false,
            room: None,
        }
    }

    /// Where the part that is to be asked for next starts, and its length.
    fn next_part(&self) -> (usize, usize) {
        (self.requested_bytes, self.command.sgl.part_bytes(self.requested_bytes))
    }

    /// Counts that part as asked for, and says whether more follow. The last takes over the
    /// command's own hold.
    fn request_part(&mut self) -> bool {
        self.requested_bytes += self.next_part().1;
        self.holds += u32::from(self.has_more_parts());
        self.has_more_parts()
    }

    fn has_more_parts(&self) -> bool {
        self.requested_bytes < self.command.sgl.length()
    }
}

/// What a queue works with in one turn.
pub(super) struct Turn<'a, 'g> {
    pub supply: Supply<'a>,
    pub traffic: &'a Traffic,
    /// `None` while the queue is unbound.
    pub admission: Option<&'a mut Admission<'g>>,
    pub report: &'a mut dyn FnMut(QueueId, Report),
}

/// All that it needs while the disks have space is allocated when it arrives.
#[derive(Debug)]
pub(super) struct Queue {
    pub id: QueueId,
    pub transport: Box<dyn Transport>,
    /// Once it has joined its volume.
    pub member: Option<Member>,
    tags: TagRange,
    role: Role,
    proof: Proof,
    depth: usize,
    commands_taken: u64,
    open: Box<[Open]>,
    vacant: Vec<Slot>,
    /// The reads that wait for room for their data. They hold no buffer, and hold up no other kind.
    readers: VecDeque<Slot>,
    /// Room that is kept for the data of readers that have started.
    promised_bytes: usize,
    early_parts: ArrayVec<EarlyPart, EARLY_PARTS_MAX>,
    /// Received, and waiting for room in the volume.
    pending: Option<Pending>,
    /// Writes whose data is still with the host, and that wait for their turn to fetch it.
    writers: VecDeque<Slot>,
    /// The writes that wait for space on the disks as well.
    writers_without_space: VecDeque<Slot>,
    /// The data of writes that has been asked for and has not come.
    fetching_bytes: usize,
    held_writes: HeldWrites<Slot>,
    /// The held writes are of a host that has just been preempted, and are to be dropped.
    holds_preempted_writes: bool,
    pairs: Pairs,
    requests_out: usize,
}

impl Queue {
    pub(super) fn new(id: QueueId, transport: Box<dyn Transport>, tags: TagRange) -> Self {
        Self {
            id,
            transport,
            member: None,
            tags,
            role: Role::Unconnected,
            proof: Proof::NotRequired,
            depth: DEPTH_MAX,
            commands_taken: 0,
            open: (0..DEPTH_MAX).map(|_| Open::new(Command::new_zeroed())).collect(),
            vacant: (0..DEPTH_MAX as u8).map(Slot).collect(),
            readers: VecDeque::with_capacity(DEPTH_MAX),
            promised_bytes: 0,
            early_parts: ArrayVec::new(),
            pending: None,
            writers: VecDeque::with_capacity(DEPTH_MAX),
            writers_without_space: VecDeque::with_capacity(DEPTH_MAX),
            fetching_bytes: 0,
            held_writes: HeldWrites::new(),
            holds_preempted_writes: false,
            pairs: Pairs::new(),
            requests_out: 0,
        }
    }

    /// For each table that it enters.
    pub(super) fn enrolled(mut self, tags: TagRange, wake_flag: &WakeFlag) -> Self {
        self.transport.wake_on_input(wake_flag);
        Self { tags, ..self }
    }

    pub(super) fn view(&self) -> View {
        self.member.as_ref().map_or(View::Live, |member| member.view)
    }

    /// Whether it has answered all that it has submitted.
    pub(super) fn is_finished(&self) -> bool {
        self.requests_out == 0 && self.transport.backlog_bytes() == 0
    }

    /// Whatever answers an open command wakes it.
    pub(super) fn is_quiet(&self) -> bool {
        self.pending.is_none()
            && self.readers.is_empty()
            && !self.waits_for_space()
            && self.transport.is_quiet()
    }

    /// A bounded number, so that no host can keep the core to itself.
    pub(super) fn take_commands(&mut self, turn: &mut Turn<'_, '_>) -> Result<bool, Ending> {
        let mut worked = false;
        for _ in 0..DEPTH_MAX {
            worked |= self.start_readers(turn);
            if let Some(admission) = &mut turn.admission {
                worked |= self.resume_writes(admission);
                worked |= self.submit_pending(admission);
                worked |= self.start_writers(admission);
            }
            if self.pending.is_some() {
                break;
            }
            match self.transport.receive(turn.supply)? {
                Input::Command(command, data) => self.take(command, data, turn)?,
                Input::Data(slot, data) if self.open[usize::from(slot.0)].io.is_paired() => {
                    self.take_fused_data(slot, data, turn.traffic)
                }
                Input::Data(slot, data) => {
                    let start = self.note_fetched(slot);
                    match data {
                        Ok(data) => self.proceed(slot, start, data, turn),
                        Err(status) => self.finish(slot, status, turn.traffic),
                    }
                }
                Input::Part => {}
                Input::Nothing => break,
                Input::NoBuffer => {
                    turn.admission.iter_mut().for_each(|admission| admission.note_no_buffer());
                    break;
                }
            }
            worked = true;
        }
        Ok(worked)
    }

    fn take(
        &mut self,
        command: Command,
        data: Result<Option<Buffer>, Status>,
        turn: &mut Turn<'_, '_>,
    ) -> Result<(), Ending> {
        let has_room = DEPTH_MAX - self.vacant.len() < self.depth;
        let slot = self.vacant.pop_if(|_| has_room).ok_or_else(|| {
            io::Error::other(format!("more than {} commands in one queue", self.depth))
        })?;
        self.commands_taken += 1;
        if let Some(member) = &mut self.member {
            member.note_command(command.id.get(), self.commands_taken);
        }
        turn.traffic.nvme_commands.add(1);
        self.open[usize::from(slot.0)] = Open::new(command);
        let is_plain = command.fuse() == Fuse::None && !self.pairs.awaits_second();
        let data = if is_plain { Some(data) } else { self.take_fused(slot, data, turn) };
        let Some(data) = data else { return Ok(()) };
        if let Err(status) = data.and_then(|data| self.begin(slot, &command, data, turn)) {
            self.finish(slot, status, turn.traffic);
        }
        Ok(())
    }

    fn begin(
        &mut self,
        slot: Slot,
        command: &Command,
        data: Option<Buffer>,
        turn: &mut Turn<'_, '_>,
    ) -> Result<(), Status> {
        let needs_data = match (self.role, command.is_connect()) {
            (Role::Unconnected, true) if command.sgl.length() == CONNECT_DATA_BYTES => true,
            (Role::Unconnected, true) => return Err(Status::SGL_LENGTH),
            (Role::Unconnected, false) | (_, true) => return Err(Status::SEQUENCE_ERROR),
            _ if command.is_authentication() && self.proof != Proof::NotRequired => {
                let is_bounded = (1..=MESSAGE_BYTES_MAX).contains(&command.sgl.length());
                is_bounded.then(|| !command.wants_data()).ok_or(Status::SGL_LENGTH)?
            }
            _ if self.proof == Proof::Awaited => return Err(Status::AUTHENTICATION_REQUIRED),
            (Role::Admin, _) => command.check_admin_length().map(|()| false)?,
            (Role::Io { .. }, _) => {
                let io = self.io_of(command, turn)?;
                self.open[usize::from(slot.0)].io = io;
                io.sends_blocks() || matches!(io, Io::Deallocate { .. } | Io::Reserve)
            }
        };
        let sgl = &command.sgl;
        if needs_data && sgl.kind == Sgl::IN_CAPSULE {
            self.proceed(slot, 0, sgl.data_in_capsule(data)?, turn);
        } else if (needs_data || command.wants_data()) && !self.transport.reaches(sgl) {
            return Err(Status::SGL_TYPE);
        } else if self.open[usize::from(slot.0)].io.sends_blocks() {
            self.writers.push_back(slot);
        } else if needs_data {
            self.transport.fetch(slot, command, 0);
        } else if command.wants_data() {
            self.readers.push_back(slot);
        } else if self.role == Role::Admin {
            (turn.report)(self.id, Report::Command(slot, *command, Vec::new()));
        } else {
            self.pending = Some(Pending::new(slot, 0, None));
        }
        Ok(())
    }

    /// What a command on an I/O queue asks of the volume as this queue sees it.
    #[inline]
    fn io_of(&self, command: &Command, turn: &Turn<'_, '_>) -> Result<Io, Status> {
        let admission = turn.admission.as_ref().ok_or(Status::INACCESSIBLE)?;
        let io = Io::of(command, self.view().size_bytes(admission.relay.size_bytes()))?;
        if self.view().is_read_only() { io.write_protected() } else { Ok(io) }
    }

    /// The command has the part of its data that begins at `start`. Only blocks come in several.
    fn proceed(&mut self, slot: Slot, start: usize, data: Buffer, turn: &mut Turn<'_, '_>) {
        let command = self.open[usize::from(slot.0)].command;
        if command.fabrics_kind().is_some() {
            (turn.report)(self.id, Report::Command(slot, command, data.to_vec()));
        } else {
            self.pending = Some(Pending::new(slot, start, Some(data)));
        }
    }

    /// Control's answer to a [`Report::Command`].
    pub(super) fn answer(&mut self, slot: Slot, answer: &Answer, traffic: &Traffic) {
        let open = &mut self.open[usize::from(slot.0)];
        let (command, room) = (open.command, open.room.take());
        self.promised_bytes -= room.as_ref().map_or(0, |room| room.len());
        if command.is_connect() && answer.status == Status::SUCCESS {
            self.role = match command.queue_number() {
                0 => Role::Admin,
                number => Role::Io { number },
            };
            self.depth = command.queue_depth().min(DEPTH_MAX);
            if answer.result & u64::from(AUTHENTICATION_REQUIRED) == 0 {
                self.transport.open();
            } else {
                self.proof = Proof::Awaited;
            }
        }
        let data = room.filter(|room| room.len() == answer.data.len()).map(|mut room| {
            room.copy_from_slice(&answer.data);
            room.freeze()
        });
        match data {
            Some(data) if self.open[usize::from(slot.0)].has_more_parts() => {
                self.send_part(slot, data, traffic);
                self.readers.push_front(slot);
            }
            data => self.respond(slot, answer.status, answer.result, data, traffic),
        }
    }

    pub(super) fn unlock(&mut self) {
        self.proof = Proof::Given;
        self.transport.open();
    }

    pub(super) fn abort(&mut self, slot: Slot) {
        self.vacant.push(slot);
    }

    /// The volume's answer to one request, with the number that [`submit`](Self::submit) gave it.
    pub(super) fn complete(
        &mut self,
        number: u32,
        result: Result<Option<Buffer>, RequestError>,
        traffic: &Traffic,
    ) {
        self.requests_out -= 1;
        let (slot, start) = (Slot(number as u8), (number >> u8::BITS) as usize * PART_BYTES);
        match (self.open[usize::from(slot.0)].io, result) {
            (Io::Read { .. }, result) => self.complete_read(slot, start, result, traffic),
            (Io::ReservationReport, result) => self.complete_report(slot, result.err(), traffic),
            (_, Ok(_)) => self.finish(slot, Status::SUCCESS, traffic),
            (_, Err(error)) => self.finish(slot, error.into(), traffic),
        }
    }

    /// Gives up one hold. The first error counts.
    fn finish(&mut self, slot: Slot, status: Status, traffic: &Traffic) {
        let open = &mut self.open[usize::from(slot.0)];
        if open.status == Status::SUCCESS {
            open.status = status;
        }
        open.holds -= 1;
        match *open {
            Open { holds: 1.., .. } => {}
            Open { io: Io::FusedWrite { compare, .. }, status, .. } => {
                self.respond_to_pair([compare, slot], status, traffic)
            }
            Open { status, .. } => self.respond(slot, status, 0, None, traffic),
        }
    }

    fn respond(
        &mut self,
        slot: Slot,
        status: Status,
        result: u64,
        data: Option<Buffer>,
        traffic: &Traffic,
    ) {
        let command = &self.open[usize::from(slot.0)].command;
        let completion = Completion {
            result: result.into(),
            queue_head: ((self.commands_taken % self.depth as u64) as u16).into(),
            queue_number: if let Role::Io { number } = self.role { number } else { 0 }.into(),
            command_id: command.id,
            status: (status.0 << 1).into(),
        };
        traffic.nvme_errors.add((status != Status::SUCCESS).into());
        self.transport.respond(command, completion, data);
        self.vacant.push(slot);
    }
}
