//! Small messages in turn, on whichever provider the address names. It carries the handshake.

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use super::proof::Role;
use super::{Encryption, FRAME_BYTES_MAX, into_data_socket};
use crate::error::During;
use crate::{DataSocket, EndpointContext, Error, tls};

/// A TCP connection that stays on the control thread, encrypted or not. No write may follow one
/// that was cancelled.
pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for S {}

#[derive(Debug)]
pub(super) enum Channel {
    Shm(UnixStream),
    Tcp(TcpStream),
    Tls(tls::Stream<TcpStream>),
    #[cfg(feature = "verbs")]
    Verbs(crate::verbs::DroppedOnSetupThread<crate::verbs::Bootstrap>),
}

impl Channel {
    pub(super) fn over_tcp(stream: TcpStream) -> Result<Self, Error> {
        // The dialer writes twice in a row, and Nagle's algorithm would hold the second for 40 ms.
        stream.set_nodelay(true).during("tuning a socket")?;
        Ok(Self::Tcp(stream))
    }

    /// Whether this side wants it encrypted.
    pub(super) fn wants(&self, encryption: Encryption) -> bool {
        let Self::Tcp(stream) = self else { return false };
        encryption.is_wanted_with(stream.peer_addr().ok().map(|peer| peer.ip()))
    }

    pub(super) async fn encrypt(self, role: Role) -> Result<Self, Error> {
        let Self::Tcp(stream) = self else {
            return Err(Error::Malformed("a wish for encryption, which only TCP has"));
        };
        let stream = match role {
            Role::Dialer => tls::anonymous::connect(stream).await,
            Role::Acceptor => tls::anonymous::accept(stream).await,
        };
        stream.during("starting TLS").map(Self::Tls)
    }

    pub(super) fn is_encrypted(&self) -> bool {
        matches!(self, Self::Tls(_))
    }

    /// What ties a proof to this TLS session. Empty without one.
    pub(super) fn binding(&self) -> &[u8] {
        if let Self::Tls(stream) = self { stream.channel_binding() } else { &[] }
    }

    /// `None` unless it is TCP.
    pub(super) fn into_byte_stream(self) -> Option<Box<dyn ByteStream>> {
        match self {
            Self::Tcp(stream) => Some(Box::new(stream)),
            Self::Tls(stream) => Some(Box::new(stream)),
            _ => None,
        }
    }

    /// # Panics
    /// Unless it is TCP.
    pub(super) fn into_data_socket(
        self,
        endpoint_context: &EndpointContext,
        timeout: Option<Duration>,
    ) -> Result<DataSocket, Error> {
        let (stream, session) = match self {
            Self::Tcp(stream) => (stream, None),
            Self::Tls(stream) => {
                let (stream, session) = stream.into_parts();
                (stream, Some(session))
            }
            _ => unreachable!("only TCP has a data socket"),
        };
        Ok(DataSocket { fd: into_data_socket(stream, endpoint_context, timeout)?, session })
    }

    /// What does not fit in a frame is cut off, which only a very long reason can be.
    pub(super) async fn send(&mut self, parts: &[&[u8]]) -> Result<(), Error> {
        let mut frame = parts.concat();
        frame.truncate(FRAME_BYTES_MAX);
        let with_length = || [&(frame.len() as u32).to_le_bytes(), &frame[..]].concat();
        match self {
            Self::Shm(stream) => stream.write_all(&with_length()).await.during("sending"),
            Self::Tcp(stream) => stream.write_all(&with_length()).await.during("sending"),
            Self::Tls(stream) => stream.write_all(&with_length()).await.during("sending"),
            #[cfg(feature = "verbs")]
            Self::Verbs(bootstrap) => bootstrap.send(&frame).await,
        }
    }

    pub(super) async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        match self {
            Self::Shm(stream) => read_frame(stream).await,
            Self::Tcp(stream) => read_frame(stream).await,
            Self::Tls(stream) => read_frame(stream).await,
            #[cfg(feature = "verbs")]
            Self::Verbs(bootstrap) => bootstrap.receive().await,
        }
    }
}

/// Reads no further than the frame, because what follows belongs to the core.
async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>, Error> {
    let length = stream.read_u32_le().await.during("receiving")? as usize;
    if length > FRAME_BYTES_MAX {
        return Err(Error::Malformed("something that is not a tercet handshake"));
    }
    let mut frame = vec![0; length];
    stream.read_exact(&mut frame).await.during("receiving")?;
    Ok(frame)
}
