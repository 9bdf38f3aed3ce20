//! Small messages in turn, on whichever provider the address names. It carries the handshake.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use super::FRAME_BYTES_MAX;
use crate::Error;
use crate::error::During;

#[derive(Debug)]
pub(super) enum Channel {
    Shm(UnixStream),
    Tcp(TcpStream),
    #[cfg(feature = "verbs")]
    Verbs(crate::verbs::DroppedOnSetupThread<crate::verbs::Bootstrap>),
}

impl Channel {
    /// What does not fit in a frame is cut off, which only a very long reason can be.
    pub(super) async fn send(&mut self, parts: &[&[u8]]) -> Result<(), Error> {
        let mut frame = parts.concat();
        frame.truncate(FRAME_BYTES_MAX);
        let with_length = || [&(frame.len() as u32).to_le_bytes(), &frame[..]].concat();
        match self {
            Self::Shm(stream) => stream.write_all(&with_length()).await.during("sending"),
            Self::Tcp(stream) => stream.write_all(&with_length()).await.during("sending"),
            #[cfg(feature = "verbs")]
            Self::Verbs(bootstrap) => bootstrap.send(&frame).await,
        }
    }

    pub(super) async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        match self {
            Self::Shm(stream) => read_frame(stream).await,
            Self::Tcp(stream) => read_frame(stream).await,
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
