//! Reads and writes a tercet volume over RDMA, shared memory or TCP.
//!
//! [`BlockingClient`] is the simple way in. [`Client`] keeps many requests in flight without copying
//! them, and fits into any event loop. Both take several relay addresses, reconnect by themselves and
//! send again what was unanswered. A client belongs to one thread; give each thread its own.
//!
//! ```
//! # include!("../doc_relay.rs");
//! # fn main() -> Result<(), tercet_client::Error> {
//! # let (_relay, address) = doc_relay();
//! // `address` is, for instance, "shm:tercet-data/native.sock" or "rdma:relay-a:7500".
//! let mut volume = tercet_client::Options::new([address]).connect_blocking()?;
//! volume.write(4096, &[7; 512])?;
//! volume.flush()?;
//!
//! let mut sector = [0; 512];
//! volume.read(4096, &mut sector)?;
//! assert_eq!(sector, [7; 512]);
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod blocking;
mod client;
mod dialer;
mod error;
mod identity;
mod operations;
mod options;
mod request;
mod search;
mod session;

pub use blocking::BlockingClient;
pub use client::{Client, Wait};
pub use error::Error;
pub use identity::Identity;
pub use options::Options;
pub use request::{Buffer, Completion, Request, Ticket};
pub use tercet_fabric::Encryption;

/// Offsets and lengths are multiples of this.
pub const SECTOR_BYTES: usize = tercet_protocol::SECTOR_BYTES as usize;

/// The largest buffer that [`Client::buffer`] gives.
pub const POOL_BUFFER_BYTES_MAX: usize = tercet_memory::BUFFER_BYTES_MAX;
