//! TLS 1.3 for sockets that end on a polling core.
//!
//! rustls does the handshake, on the control thread. It allocates for each record, so a [`Session`]
//! then takes the traffic secrets, and frames the records (RFC 8446, section 5) in buffers of its
//! own with ring's AEAD. A [`Stream`] drives a session on the control thread, and a
//! [`Socket`](crate::Socket) does on a core.

pub(crate) mod anonymous;
#[cfg(feature = "fuzzing")]
mod fuzzing;
mod handshake;
mod inbound;
mod keys;
mod outbound;
mod session;
mod stream;
#[cfg(test)]
mod tests;

#[cfg(feature = "fuzzing")]
pub use fuzzing::{Record, fuzz_records};
pub use handshake::{accept, connect, provider};
pub use session::Session;
pub use stream::Stream;

const HEADER_BYTES: usize = 5;
const CONTENT_BYTES_MAX: usize = 1 << 14;
const CIPHERTEXT_BYTES_MAX: usize = CONTENT_BYTES_MAX + 256;
/// For each direction. The largest message and its header fit, and so take one system call.
const BUFFER_BYTES: usize = 8 * (HEADER_BYTES + CIPHERTEXT_BYTES_MAX);

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;

const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE: u8 = 24;
