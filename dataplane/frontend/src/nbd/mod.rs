//! An NBD server. [`negotiate`] runs on the control thread, and then the socket moves to the
//! volume's core, as one of its [`Clients`].

mod clients;
mod command;
mod connection;
mod handshake;
mod replies;

pub use clients::Clients;
pub use handshake::{Export, HandshakeError, negotiate};

/// The longest read or write.
const PAYLOAD_BYTES_MAX: u32 = 32 << 20;
