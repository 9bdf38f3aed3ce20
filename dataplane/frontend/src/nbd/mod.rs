//! An NBD server. [`greet`] and [`negotiate`] run on the control thread, and then the socket moves
//! to the volume's core, as one of its [`Clients`].

mod clients;
mod command;
mod connection;
mod departure;
mod exports;
mod greeting;
mod handshake;
mod options;
mod replies;
mod status;
mod structured;

pub use clients::Clients;
pub use exports::{Export, Exports};
pub use greeting::{Greeted, greet, greet_requiring_tls};
pub use handshake::{Choice, HandshakeError, negotiate};
use tercet_protocol::{CHUNK_BYTES, REGION_BYTES, SnapshotId};
use wire::PAYLOAD_BYTES_MAX;

use crate::View;

/// The commands and replies, for a server that has no relay behind it.
pub mod wire {
    pub use tercet_protocol::RequestError;

    pub use super::command::{Command, Extent, Query, RequestHeader};
    pub use super::replies::write_simple_header;
    pub use super::status::Status;
    pub use super::structured::{
        ENDING_BYTES_MAX, STATE_DATA, write_data_header, write_ending, write_status,
    };

    /// The longest read or write.
    pub const PAYLOAD_BYTES_MAX: u32 = 32 << 20;
}

/// A region's length touches one chunk more if it does not start with one.
const MAP_BYTES_MAX: usize = (REGION_BYTES / CHUNK_BYTES) as usize + 1;

/// A metadata context, which `BLOCK_STATUS` reports on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    /// `base:allocation`.
    Allocation,
    /// `qemu:dirty-bitmap:NAME`: what has been written since the snapshot of that name.
    ChangesSince(SnapshotId),
}

/// What a client negotiated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dialect {
    pub is_structured: bool,
    /// Only with structured replies. Their ids count from 1.
    pub contexts: Vec<Context>,
    pub view: View,
}
