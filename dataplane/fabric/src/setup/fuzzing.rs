//! An unauthenticated peer that sends anything.

use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::channel::Channel;
use super::handshake::{prove_as_acceptor, prove_as_dialer};
use super::{Encryption, Secret, Secrets};
use crate::Error;

/// Plays `stream` to one side of the handshake, and returns why that gave up.
///
/// # Panics
/// If it did not. No fixed bytes can answer a fresh challenge.
pub async fn fuzz_handshake(stream: &[u8], is_acceptor: bool) -> Error {
    let (mut peer, ours) = UnixStream::pair().expect("there are descriptors");
    peer.write_all(&stream[..stream.len().min(16 << 10)]).await.expect("a socket holds that much");
    peer.shutdown().await.expect("it is connected");
    let (channel, secrets) = (Channel::Shm(ours), Secrets::from(Secret::new("secret")));
    let outcome = if is_acceptor {
        prove_as_acceptor(channel, &secrets, Encryption::Auto).await.map(drop)
    } else {
        prove_as_dialer(channel, &secrets, Encryption::Auto).await.map(drop)
    };
    outcome.expect_err("an unauthenticated peer was believed")
}
