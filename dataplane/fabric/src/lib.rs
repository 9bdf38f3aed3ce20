//! One message interface over RDMA verbs, shared memory, TCP and an in-process loopback.
//!
//! The crate has two halves. Set-up is async and runs on the control thread: [`Listener`] and
//! [`dial`] prove the [`Secret`] and end in a [`Connection`]. A polling core turns that into an
//! [`Endpoint`] with its [`Poller`], and from then on nothing blocks, locks or allocates.

mod address;
mod counters;
mod endpoint;
mod endpoint_context;
mod error;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod loopback;
mod memory;
mod poller;
mod readiness;
mod run_queue;
mod setup;
mod shm;
mod socket;
mod tcp;
#[cfg(feature = "verbs")]
mod verbs;
mod waker;

pub use address::{Address, HostPort};
pub use counters::{Counter, Counters, Stall};
pub use endpoint::{Connection, Endpoint, Header, Message};
pub use endpoint_context::{EndpointContext, Settings, ZERO_COPY_SMALL_BUFFERS, ZeroCopyPool};
pub use error::Error;
pub use memory::{
    Arena, BUFFER_BYTES_MAX, Backing, Backlog, Buffer, BufferMut, CLIENT_POOL_BYTES, CorePool,
    HUGE_PAGE_BYTES, ImageMap, MEDIUM_BUFFER_BYTES, POOL_BYTES_MIN, Pool, Region,
    SMALL_BUFFER_BYTES, Segment, Share, ShareSize, SharedMap, collapse, prefetch,
};
pub use poller::{DeferredDrop, Poller, PollerHandle, Wait};
pub use readiness::Readiness;
pub use run_queue::{RunQueue, WakeFlag};
pub use setup::{
    ConnectRequest, Incoming, Listener, Offer, PrivateUnixListener, Secret, bind_tcp, dial,
    into_data_socket,
};
pub use socket::{Socket, Watch};
#[cfg(feature = "verbs")]
pub use verbs::capsules;
pub use waker::Waker;
