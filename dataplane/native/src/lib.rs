//! What a native client and a relay say to each other. `docs/client.md` has the layout.

#![forbid(unsafe_code)]

mod handshake;
mod messages;

use std::time::Duration;

pub use handshake::{
    Admission, Caller, Description, Hello, Moment, ReplicaDescription, SUCCESSOR_WAIT, Term,
    Welcome,
};
pub use messages::{Command, Damage, Epochs, Reply, Request, Status, seal, verify};

pub const NATIVE_VERSION: u32 = 2;

/// The most requests that a connection has unanswered. Further ones wait in it.
pub const REQUESTS_MAX: usize = 256;

/// How often a relay tells each client that it lives.
pub const HEARTBEAT: Duration = Duration::from_millis(250);
