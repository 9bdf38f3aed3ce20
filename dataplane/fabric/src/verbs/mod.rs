//! Messages over reliable RDMA connections, made through rdma_cm.
//!
//! A peer connects twice. The first connection belongs to the control thread and carries only the
//! handshake. The second, for data, joins its core's completion queue, and needs a pass that the
//! first handed out. So nothing that has not proved the secret reaches a core or learns a key.

mod bootstrap;
pub mod capsules;
mod connection;
mod credits;
mod device;
mod endpoint;
mod events;
mod frame;
#[cfg(feature = "fuzzing")]
mod fuzzing;
mod link;
mod listener;
mod poll_group;
mod qp_handle;
mod raw;
mod requests;
mod resources;

pub(crate) use bootstrap::Bootstrap;
pub(crate) use connection::{Connection, Expected};
pub(crate) use endpoint::Endpoint;
pub(crate) use events::DroppedOnSetupThread;
#[cfg(feature = "fuzzing")]
pub use fuzzing::fuzz_frames;
pub(crate) use listener::Listener;
pub(crate) use poll_group::PollGroup;
pub(crate) use resources::{QueueCache, RegistrationCache};
