//! What passes between the queues on a core and their controllers on the control thread.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tercet_fabric::Counter;
#[cfg(feature = "verbs")]
use tercet_fabric::capsules;
use tercet_protocol::HostId;

use super::tcp::Digests;
use super::{Command, Status};
use crate::View;

/// Control's name for a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueueId(pub usize);

/// A queue's name for an open command. The host's own id cannot be trusted to be unique.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u8);

/// A connection on its way to a core. Its Connect is still unread.
#[derive(Debug)]
pub enum Arrival {
    Tcp(OwnedFd, Digests),
    #[cfg(feature = "verbs")]
    Rdma(Box<capsules::Connection>),
}

/// Running totals of one volume's commands.
#[derive(Debug, Default)]
pub struct Usage {
    pub reads: Counter,
    pub writes: Counter,
    /// FUA writes too.
    pub flushes: Counter,
    pub bytes_read: Counter,
    pub bytes_written: Counter,
}

/// What an I/O queue needs to join its volume.
#[derive(Debug)]
pub struct QueueBinding {
    /// Stands for the host's identity.
    pub host: u64,
    /// What reservations know the host by.
    pub host_id: HostId,
    pub controller: u16,
    pub view: View,
    /// The host may have been writing through another controller, so a write here means that it has
    /// given that one up.
    pub is_spare: bool,
    pub usage: Arc<Usage>,
    /// The volume's pool, for a queue on RDMA.
    #[cfg(feature = "verbs")]
    pub pool: Option<capsules::Registered>,
}

#[derive(Debug, Default)]
pub struct Answer {
    pub status: Status,
    pub result: u64,
    pub data: Vec<u8>,
}

impl From<Status> for Answer {
    fn from(status: Status) -> Self {
        Self { status, ..Self::default() }
    }
}

impl Answer {
    pub fn with(result: impl Into<u64>) -> Self {
        Self { result: result.into(), ..Self::default() }
    }

    /// See [`Status::retryable`].
    pub fn retryable(refusal: impl Into<Self>) -> Self {
        let refusal = refusal.into();
        Self { status: refusal.status.retryable(), ..refusal }
    }
}

#[derive(Debug)]
pub enum Instruction {
    /// Once for each [`Report::Command`].
    Answer(Slot, Answer),
    /// In place of that, for a command without data that is to have no completion.
    Abort(Slot),
    /// The queue has authenticated, and takes every kind of command from now on.
    Unlock,
    /// The queue is not a spare any more.
    Promote,
    /// What it has not submitted is answered with "inaccessible", and so is all that follows.
    Supersede,
    /// What it has not submitted is dropped. What it has keeps its place, before all that follows.
    Close,
}

#[derive(Debug)]
pub enum Report {
    /// Only Connect and Authentication Send have data. A long Get Log Page comes once for each part.
    Command(Slot, Command, Vec<u8>),
    /// The queue was a spare, and has superseded the queues of its host's other controllers.
    TookOver,
    /// Each queue's last.
    Closed(Ending),
}

#[derive(Debug)]
pub enum Ending {
    HostLeft,
    /// By control, or because its volume has stopped.
    Dismissed,
    Fault(io::Error),
}

impl From<io::Error> for Ending {
    fn from(cause: io::Error) -> Self {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};

        match cause.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => Self::HostLeft,
            _ => Self::Fault(cause),
        }
    }
}
