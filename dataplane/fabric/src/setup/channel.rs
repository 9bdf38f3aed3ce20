//! Small messages in turn, on whichever provider the address names. It carries the handshake.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};

use super::FRAME_BYTES_MAX;
use crate::error::During;
use crate::{Error, Owner};

#[derive(Debug)]
pub(super) enum Channel {
    Shm(UnixStream),
    Tcp(TcpStream),
    #[cfg(feature = "verbs")]
    Verbs(crate::verbs::Bootstrap),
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

/// Readies a TCP stream for a core. It fails once what was sent has waited for `patience`.
pub(super) fn into_data_socket(
    stream: TcpStream,
    owner: &Owner,
    patience: Option<Duration>,
) -> Result<OwnedFd, Error> {
    let tune = || {
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, Duration::from_secs(5))?;
        sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(1))?;
        sockopt::set_tcp_keepcnt(&stream, 5)?;
        sockopt::set_tcp_user_timeout(&stream, patience.unwrap_or_default().as_millis() as u32)?;
        if let Some(class) = owner.settings.traffic_class {
            // An IPv6 socket may carry IPv4 too, and then uses the older option.
            sockopt::set_ip_tos(&stream, class)?;
            if stream.local_addr()?.is_ipv6() {
                sockopt::set_ipv6_tclass(&stream, class.into())?;
            }
        }
        stream.into_std()
    };
    Ok(tune().during("tuning a socket")?.into())
}
