//! Gives a volume to this host as a vhost-user disk, a block device or an NBD socket.
//!
//! One polling core moves requests between that [`Device`](core::Device) and a native client. The
//! calling thread accepts connections and waits for signals. Stopping does nothing that a crash would
//! leave undone, so the next process takes over in one way after both.

#![forbid(unsafe_code)]

mod core;
mod listener;
pub mod nbd;
mod requests;
mod signals;
mod state_file;
#[cfg(feature = "ublk")]
pub mod ublk;
pub mod vhost_user;

use std::time::Duration;

use tercet_client::Options;

#[derive(Clone, Debug)]
pub struct Settings {
    pub options: Options,
    /// Where the core may run. Empty leaves it unpinned.
    pub cpus: Vec<usize>,
    /// How long the core polls after its last work. With `None` it never sleeps.
    pub spin: Option<Duration>,
    /// The id of the user who may open the socket, if that is not this process's.
    pub socket_owner: Option<u32>,
}

/// A volume, as a client has found it.
#[derive(Clone, Debug)]
pub struct Volume {
    pub name: String,
    pub size_bytes: u64,
    id: [u8; 16],
    is_read_only: bool,
}

impl From<&tercet_client::Client> for Volume {
    fn from(client: &tercet_client::Client) -> Self {
        Self {
            name: client.volume_name().into(),
            size_bytes: client.size_bytes(),
            id: client.volume_id(),
            is_read_only: client.is_read_only(),
        }
    }
}
