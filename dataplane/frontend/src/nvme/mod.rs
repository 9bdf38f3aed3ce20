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
    AnaState, CONTROLLER_IDS, Connect, ConnectField, Controller, Namespace, Port, Subject,
    TransportKind,
};
pub use nqn::{DISCOVERY_NQN, NQN_BYTES_MAX, nqn_of};
pub use status::Status;
pub use unbound::UnboundQueues;

/// The most commands that a queue has open.
pub const DEPTH_MAX: usize = 128;
/// More would gain nothing, since all of a controller's run on one core.
const IO_QUEUES_MAX: u16 = 4;
/// So a read or a write is one request, in one buffer.
const TRANSFER_BYTES_MAX: usize = tercet_protocol::CHUNK_BYTES as usize;
/// The most data that a queue has on its way to the host.
const OUTBOUND_BYTES_MAX: usize = 4 * TRANSFER_BYTES_MAX;
const NAMESPACE_ID: u32 = 1;
const ALL_NAMESPACES: u32 = u32::MAX;
