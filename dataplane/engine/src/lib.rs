//! A polling core: its loop, the volumes that it owns, and its queues to and from control.

#![forbid(unsafe_code)]

mod clock;
mod core;
mod counters;
mod doors;
mod handle;
mod hardware;
mod mail;
mod relay;
mod replica;
mod slowest;
mod socket_pace;
mod wire;

pub use counters::{Counters, Histogram, ImageCounters, LinkCounters, VolumeCounters};
pub use handle::{CoreHandle, CoreSettings, PollMode};
pub use hardware::HardwareCounts;
pub use mail::{Command, Event, Order, RelayKey, ReplicaKey};
pub use slowest::SlowRequest;
