//! One message interface over RDMA verbs, shared memory, TCP and an in-process loopback.
//!
//! The crate has two halves. Set-up is async and runs on the control thread: [`Listener`] and
//! [`dial`] prove the [`Secret`] and end in a [`Connection`]. A polling core turns that into an
//! [`Endpoint`] with its [`Poller`], and from then on nothing blocks, locks or allocates. A
//! [`Multiplexer`] divides one endpoint into many.

mod address;
mod counters;
mod disconnect;
mod endpoint;
mod endpoint_context;
mod error;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod loopback;
mod multiplexer;
mod poller;
mod readiness;
mod resolver;
mod setup;
mod shm;
mod socket;
mod tcp;
pub mod tls;
#[cfg(feature = "verbs")]
mod verbs;

pub use address::{Address, HostPort};
pub use counters::{Counter, Counters, Stall};
pub use endpoint::{Connection, Endpoint, Header, Message};
pub use endpoint_context::{EndpointContext, Settings, ZERO_COPY_SMALL_BUFFERS, ZeroCopyPool};
pub use error::Error;
pub use multiplexer::{Multiplexer, NOTE_BYTES_MAX};
pub use poller::{DeferredDrop, Poller, PollerHandle, Wait};
pub use readiness::Readiness;
pub use setup::{
    ByteStream, ConnectRequest, Encryption, Incoming, KeyLabel, Keyring, Listener, Offer,
    PrivateUnixListener, Secret, Secrets, VolumeKey, bind_tcp, dial, into_data_socket,
};
pub use socket::{DataSocket, Socket, Watch};
#[cfg(feature = "verbs")]
pub use verbs::capsules;
