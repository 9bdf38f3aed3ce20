//! A polling core: its loop, the volumes that it owns, and its queues to and from control.

#![forbid(unsafe_code)]

mod core;
mod counters;
mod doors;
mod handle;
mod mail;
mod relay;
mod replica;
mod wire;

pub use counters::CoreCounts;
pub use handle::{CoreHandle, CoreSettings, PollMode};
pub use mail::{Command, Event, RelayKey, ReplicaKey};
