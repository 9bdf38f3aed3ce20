//! A polling core: its loop, the volumes that it owns, and its queues to and from control.

#![forbid(unsafe_code)]

mod channel;
mod clock;
mod core;
mod counters;
mod frontends;
mod handle;
mod hardware;
mod image_share;
mod members;
mod peer;
mod relay;
mod replica;
mod slowest;
mod socket_pace;
mod wire;

pub use channel::{
    ChannelId, Command, CommandError, Event, PeerKey, RelayKey, ReplicaKey, VolumeCommand,
};
pub use counters::{Counters, Histogram, ImageCounters, LinkCounters, VolumeCounters};
pub use handle::{CoreHandle, CoreSettings, PollMode};
pub use hardware::HardwareCounts;
pub use peer::{HEARTBEATS_MISSED_MAX, Liveness, Role};
pub use slowest::SlowRequest;
