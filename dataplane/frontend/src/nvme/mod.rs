//! An NVMe over Fabrics target.
//!
//! Every queue begins in a core's [`UnboundQueues`], which passes Connect and admin commands to a
//! [`Controller`] on the control thread, and those that prove a key to an [`Authenticator`]. An I/O
//! queue then joins its volume's [`Clients`].

mod auth;
mod channel;
mod clients;
mod command;
mod connection_table;
mod controller;
mod io;
mod nqn;
mod queue;
pub mod rdma;
mod reservation;
mod status;
pub mod tcp;
mod transport;
mod unbound;

pub use auth::{AUTHENTICATION_REQUIRED, Authenticator, Failure, Verdict, dhchap_secrets};
pub use channel::{
    Answer, Arrival, Ending, Instruction, QueueBinding, QueueId, Report, Slot, Usage,
};
pub use clients::{Clients, ZERO_COPY_BUFFERS};
pub use command::Command;
pub use controller::{
    AnaState, CONTROLLER_IDS, Connect, ConnectField, Controller, Directory, Namespace,
    PersistenceRequest, Port, Subject, TransportKind,
};
pub use nqn::{DISCOVERY_NQN, NQN_BYTES_MAX, nqn_of, volume_in};
pub use status::Status;
pub use unbound::UnboundQueues;

/// The most commands that a queue has open.
pub const DEPTH_MAX: usize = 128;
/// The most I/O queues of a controller. They spare the host's CPUs a lock, and all run on one core here.
pub const IO_QUEUES_MAX: u16 = 128;
/// What a controller gets however many queues the relay has, and if its host does not ask.
pub const IO_QUEUES_ASSURED: u16 = 4;
/// The longest read or write.
const TRANSFER_BYTES_MAX: usize = 1 << 20;
/// SPDK reads the whole discovery log with one command.
const DISCOVERY_TRANSFER_BYTES_MAX: usize = 64 << 20;
/// A command's data moves in parts of this size, each in one buffer and one request.
const PART_BYTES: usize = tercet_protocol::CHUNK_BYTES as usize;
/// The most whole parts that a queue has on their way to the host.
const OUTBOUND_PARTS_MAX: usize = 4;
const OUTBOUND_BYTES_MAX: usize = OUTBOUND_PARTS_MAX * PART_BYTES;
/// The most whole parts that a queue has asked the host for, which is more than either transport
/// moves at a time.
const FETCHING_PARTS_MAX: usize = 16;
const NAMESPACE_ID: u32 = 1;
const ALL_NAMESPACES: u32 = u32::MAX;
