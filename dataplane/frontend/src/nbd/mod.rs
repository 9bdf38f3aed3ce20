//! An NBD server. [`negotiate`] runs on the control thread, and then the socket moves to the
//! volume's core, as one of its [`Clients`].

mod clients;
mod command;
mod connection;
mod departure;
mod handshake;
mod replies;
mod status;
mod structured;

pub use clients::Clients;
pub use handshake::{Choice, Export, HandshakeError, negotiate};
use tercet_protocol::{CHUNK_BYTES, REGION_BYTES};

/// The longest read or write.
const PAYLOAD_BYTES_MAX: u32 = 32 << 20;

/// A region's length touches one chunk more if it does not start with one.
const MAP_BYTES_MAX: usize = (REGION_BYTES / CHUNK_BYTES) as usize + 1;

const ALLOCATION_CONTEXT_ID: u32 = 1;

/// What a client negotiated. Each includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Simple,
    Structured,
    /// The client selected `base:allocation`.
    Allocation,
}
