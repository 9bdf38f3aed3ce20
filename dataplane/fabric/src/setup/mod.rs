//! Making connections, on the control thread. Every provider runs the same handshake.

mod channel;
mod dial;
mod encryption;
#[cfg(feature = "fuzzing")]
mod fuzzing;
mod handshake;
mod key;
mod listener;
mod proof;
mod secret;
mod sockets;
#[cfg(test)]
mod tests;

use std::time::Duration;

use crate::Error;
use crate::error::During;
pub use channel::ByteStream;
pub use dial::{Offer, dial};
pub use encryption::Encryption;
#[cfg(feature = "fuzzing")]
pub use fuzzing::fuzz_handshake;
pub use key::{KeyLabel, VolumeKey};
pub use listener::{ConnectRequest, Incoming, Listener};
pub use secret::{Keyring, Secret, Secrets};
pub use sockets::{PrivateUnixListener, bind_tcp, into_data_socket};

/// The longest that a peer may take over each stage of set-up.
const STAGE_TIMEOUT: Duration = Duration::from_secs(10);

/// For reaching a host. rdma_cm would try for over a minute, and TCP for two.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// The most that one handshake message holds.
pub(crate) const FRAME_BYTES_MAX: usize = 4096;

/// Ties a second RDMA connection, the one for data, to the handshake that allowed it.
pub(crate) type Pass = [u8; 16];

async fn in_time<T>(
    step: &'static str,
    stage: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(STAGE_TIMEOUT, stage).await.map_err(|_| Error::Timeout(step))?
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).during("drawing random bytes")?;
    Ok(bytes)
}
