//! A controller, as a state machine without I/O: its properties, its admin commands and its timer.

mod connect;
mod discovery;
mod events;
mod features;
mod identify;
mod logs;
mod page;
mod reservations;
mod subject;

use std::time::{Duration, Instant};

use super::command::{FABRICS, GET_LOG_PAGE};
use super::{
    Answer, Command, DEPTH_MAX, IO_QUEUES_ASSURED, IO_QUEUES_MAX, Instruction, Slot, Status,
};
pub(super) use connect::CONNECT_DATA_BYTES;
pub use connect::{CONTROLLER_IDS, Connect, ConnectField};
use events::{ANA_CHANGE, DISCOVERY_CHANGE, Events, NAMESPACE_CHANGE};
use reservations::Notifications;
pub use reservations::PersistenceRequest;
pub use subject::{AnaState, Directory, Namespace, Port, Subject, TransportKind};

const IDENTIFY: u8 = 0x06;
const ABORT: u8 = 0x08;
const SET_FEATURES: u8 = 0x09;
const GET_FEATURES: u8 = 0x0a;
const EVENT_REQUEST: u8 = 0x0c;
const KEEP_ALIVE: u8 = 0x18;

const PROPERTY_SET: u8 = 0;
const PROPERTY_GET: u8 = 4;

const CAPABILITIES: u32 = 0x00;
const VERSION: u32 = 0x08;
const CONFIGURATION: u32 = 0x14;
const STATUS: u32 = 0x1c;
/// Where the properties that are specific to a transport begin.
const PROPERTIES_END: u32 = 0x1000;

/// In the configuration.
const ENABLE: u32 = 1;
const SHUT_DOWN: u32 = 0b11 << 14;
/// Another command set, page size or arbitration than the only one.
const UNSUPPORTED: u32 = 0x3ff << 4;

/// Linux sends its first Keep Alive only once all its I/O queues are up.
const FIRST_KEEP_ALIVE_GRACE: Duration = Duration::from_secs(5);
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Disabled,
    Ready,
    /// The controller was enabled with a configuration that it does not support.
    Failed,
    /// The controller is shutting down.
    FlushDue,
    Flushing,
    ShutDown,
}

#[derive(Debug)]
pub struct Controller {
    id: u16,
    port: Port,
    subject: Subject,
    host_id: [u8; 16],
    configuration: u32,
    phase: Phase,
    io_queues: u16,
    /// The most that its host may ask for.
    io_queues_max: u16,
    has_had_io_queues: bool,
    events: Events,
    notifications: Notifications,
    /// Of the ANA state, or of the discovery log.
    changes: u64,
    /// Since the host last read the list of changed namespaces.
    has_grown: bool,
    /// Zero for none.
    keep_alive: Duration,
    last_activity: Instant,
    has_kept_alive: bool,
}

impl Controller {
    /// For the admin queue's Connect.
    pub fn new(id: u16, connect: &Connect, port: Port, subject: Subject, now: Instant) -> Self {
        Self {
            id,
            port,
            subject,
            host_id: connect.host_id,
            configuration: 0,
            phase: Phase::Disabled,
            io_queues: IO_QUEUES_ASSURED,
            io_queues_max: IO_QUEUES_MAX,
            has_had_io_queues: false,
            events: Events::default(),
            notifications: Notifications::default(),
            changes: 1,
            has_grown: false,
            keep_alive: connect.keep_alive,
            last_activity: now,
            has_kept_alive: false,
        }
    }

    pub fn id(&self) -> u16 {
        self.id
    }

    /// The Host Identifier of its Connect. All zeros if the host gave none.
    pub fn host_id(&self) -> [u8; 16] {
        self.host_id
    }

    pub fn port(&self) -> Port {
        self.port
    }

    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    /// The highest number that one may have at present. When that falls to 0, close them.
    pub fn io_queues(&self) -> u16 {
        let has_any = self.phase == Phase::Ready && matches!(self.subject, Subject::Volume(_));
        if has_any { self.io_queues } else { 0 }
    }

    /// While queues are scarce, a host that asks for queues gets only the assured ones.
    pub fn set_queues_scarce(&mut self, are_scarce: bool) {
        self.io_queues_max = if are_scarce { IO_QUEUES_ASSURED } else { IO_QUEUES_MAX };
    }

    /// For an I/O queue's Connect that names this controller and its host.
    pub fn admit_queue(&mut self, connect: &Connect, now: Instant) -> Result<(), Answer> {
        if self.phase != Phase::Ready {
            return Err(Answer::retryable(Status::SEQUENCE_ERROR));
        } else if connect.queue_number > self.io_queues() {
            return Err(ConnectField::QueueNumber.into());
        }
        (self.has_had_io_queues, self.last_activity) = (true, now);
        Ok(())
    }

    /// When its host counts as gone. Safety does not depend on it, so it is generous.
    pub fn deadline(&self) -> Option<Instant> {
        let grace = if self.has_kept_alive { Duration::ZERO } else { FIRST_KEEP_ALIVE_GRACE };
        let timeout = match (self.keep_alive, &self.subject) {
            (Duration::ZERO, Subject::Volume(_)) => return None,
            (Duration::ZERO, Subject::Discovery(_)) => DISCOVERY_TIMEOUT,
            (keep_alive, _) => 2 * keep_alive + grace,
        };
        Some(self.last_activity + timeout)
    }

    /// Whether a shutdown needs one. If so, flush the volume from now on, and then
    /// [`note_flushed`](Self::note_flushed). Begin no other meanwhile.
    pub fn begin_flush(&mut self) -> bool {
        let is_due = self.phase == Phase::FlushDue;
        if is_due {
            self.phase = Phase::Flushing;
        }
        is_due
    }

    /// Records a finished flush, which does not count for a shutdown that has come since it began.
    pub fn note_flushed(&mut self) {
        if self.phase == Phase::Flushing {
            self.phase = Phase::ShutDown;
        }
    }

    /// Follow with [`poll_event`](Self::poll_event).
    pub fn update(&mut self, subject: Subject) {
        match (&self.subject, &subject) {
            (Subject::Discovery(old), Subject::Discovery(new)) if old != new => {
                self.changes += 1;
                self.events.raise(DISCOVERY_CHANGE);
            }
            (Subject::Volume(old), Subject::Volume(new)) => {
                if old.state != new.state {
                    self.changes += 1;
                    self.events.raise(ANA_CHANGE);
                }
                if old.size_bytes != new.size_bytes {
                    self.has_grown = true;
                    self.events.raise(NAMESPACE_CHANGE);
                }
            }
            _ => {}
        }
        self.subject = subject;
    }

    /// How a command that was held ends.
    pub fn poll_event(&mut self) -> Option<Instruction> {
        self.events.poll()
    }

    /// For any admin command but Connect. `None` if it is held. Follow with
    /// [`poll_event`](Self::poll_event).
    pub fn handle(&mut self, slot: Slot, command: &Command, now: Instant) -> Option<Answer> {
        self.last_activity = now;
        let with_data = |data| Answer { data, ..Answer::default() };
        let answer = match command.opcode {
            FABRICS => self.access_property(command),
            KEEP_ALIVE => {
                self.has_kept_alive = true;
                Ok(Answer::default())
            }
            _ if self.phase != Phase::Ready => Err(Status::SEQUENCE_ERROR),
            GET_LOG_PAGE => self.read_log(command).map(with_data),
            IDENTIFY => self.identify(command).map(with_data),
            // "Not aborted": a request that the replicas may have cannot be taken back.
            ABORT => Ok(Answer::with(1u8)),
            SET_FEATURES => self.set_feature(command),
            GET_FEATURES => self.get_feature(command),
            EVENT_REQUEST => Err(self.events.hold(slot).err()?),
            _ => Err(Status::INVALID_OPCODE),
        };
        let fits = |answer: Answer| {
            let is_right = answer.data.is_empty() || answer.data.len() == command.sgl.length();
            is_right.then_some(answer).ok_or(Status::SGL_LENGTH)
        };
        Some(answer.and_then(fits).unwrap_or_else(Answer::from))
    }

    fn access_property(&mut self, command: &Command) -> Result<Answer, Status> {
        let is_long = match command.word(10) & 0b111 {
            size @ (0 | 1) => Some(size == 1),
            _ => None,
        };
        let value = match (command.fabrics_kind(), command.word(11), is_long) {
            // Queues are contiguous, it is ready within 15 s, and it has the NVM command set.
            (Some(PROPERTY_GET), CAPABILITIES, Some(true)) => {
                (DEPTH_MAX as u64 - 1) | 1 << 16 | 30 << 24 | 1 << 37
            }
            (Some(PROPERTY_GET), VERSION, Some(false)) => identify::VERSION.into(),
            (Some(PROPERTY_GET), CONFIGURATION, Some(false)) => self.configuration.into(),
            (Some(PROPERTY_GET), STATUS, Some(false)) => self.status().into(),
            (Some(PROPERTY_SET), CONFIGURATION, Some(false)) => {
                self.configure(command.word(12));
                0
            }
            (Some(PROPERTY_GET), CAPABILITIES | VERSION | CONFIGURATION | STATUS, _) => {
                return Err(Status::INVALID_FIELD);
            }
            // `nvme show-regs` reads the reserved ones too, and gives up at an error.
            (Some(PROPERTY_GET), offset @ VERSION..PROPERTIES_END, Some(_))
                if offset.is_multiple_of(4) =>
            {
                0
            }
            (Some(PROPERTY_GET | PROPERTY_SET), ..) => return Err(Status::INVALID_FIELD),
            _ => return Err(Status::INVALID_OPCODE),
        };
        Ok(Answer::with(value))
    }

    /// Ready, fatal, and two bits for the shutdown.
    fn status(&self) -> u32 {
        let is_enabled = self.configuration & ENABLE;
        match self.phase {
            Phase::Disabled => 0,
            Phase::Ready => 1,
            Phase::Failed => 1 << 1,
            Phase::FlushDue | Phase::Flushing => is_enabled | 0b01 << 2,
            Phase::ShutDown => is_enabled | 0b10 << 2,
        }
    }

    fn configure(&mut self, configuration: u32) {
        let before = std::mem::replace(&mut self.configuration, configuration);
        let begins = |bits: u32| before & bits == 0 && configuration & bits != 0;
        if before & ENABLE != 0 && configuration & ENABLE == 0 {
            (self.phase, self.io_queues, self.has_had_io_queues) =
                (Phase::Disabled, IO_QUEUES_ASSURED, false);
            self.events.disable();
            self.notifications = Notifications::default();
        } else if begins(ENABLE) {
            // The host has read no page yet, so nothing before now is a change to it.
            self.events.forget_due();
            self.has_grown = false;
            self.phase =
                if configuration & UNSUPPORTED == 0 { Phase::Ready } else { Phase::Failed };
        }
        if begins(SHUT_DOWN) {
            self.phase = Phase::FlushDue;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flush_does_not_count_for_a_later_shutdown() {
        let connect = Connect {
            queue_number: 0,
            depth: 32,
            controller: 0,
            subsystem: String::new(),
            host: String::new(),
            host_id: [0; 16],
            keep_alive: Duration::ZERO,
        };
        let port = Port { transport: TransportKind::Tcp, address: ([127, 0, 0, 1], 4420).into() };
        let subject = Subject::Discovery(Directory::default());
        let mut controller = Controller::new(1, &connect, port, subject, Instant::now());
        let shut_down = |controller: &mut Controller| {
            [0, ENABLE, ENABLE | 1 << 14].into_iter().for_each(|value| controller.configure(value));
        };
        shut_down(&mut controller);
        assert!(controller.begin_flush());
        shut_down(&mut controller);
        controller.note_flushed();
        assert_eq!((controller.status(), controller.begin_flush()), (0b0101, true));
        controller.note_flushed();
        assert_eq!(controller.status(), 0b1001);
    }
}
