//! NBD listeners: who may connect, and the hand-over to a core after the handshake.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::net::sockopt;
use tercet_engine::Command;
use tercet_fabric::{PrivateUnixListener, bind_tcp};
use tercet_frontend::CLIENTS_MAX;
use tercet_frontend::nbd::{Choice, Export, HandshakeError, negotiate};
use tercet_protocol::VolumeState;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::config::{NbdAddress, Network, VolumeName};
use crate::failover;
use crate::node::Node;

/// For each listener. Further peers wait in its backlog.
pub(crate) const HANDSHAKES_MAX: usize = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// A host that has forgotten a connection answers the next probe with a reset. One that is only cut
/// off gets two hours, since many clients cannot reconnect.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(60);
const KEEPALIVE_PROBES: u32 = 120;

/// At start, clients wait this long in the backlog before any is told that its volume is not ready.
const START_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) async fn hold_clients_at_start(node: &Node) {
    let is_decided = |name: &VolumeName| match node.volume(name) {
        Some(volume) => volume.has_served.get(),
        None => failover::server_of(node, name).is_some(),
    };
    let all_serve = node.until_each_volume(is_decided);
    _ = tokio::time::timeout(START_TIMEOUT, all_serve).await;
}

/// An error of `accept`, such as running out of descriptors, would otherwise repeat at once.
pub(crate) async fn pause_after(node: &Node, error: String) {
    node.throttle.warn(error);
    tokio::time::sleep(Duration::from_millis(100)).await;
}

pub(crate) enum Door {
    Unix(PrivateUnixListener),
    Tcp(TcpListener),
}

impl Door {
    /// Also returns the address, with the real port.
    pub(crate) async fn bind(
        address: &NbdAddress,
        allow: &[Network],
    ) -> Result<(Self, NbdAddress)> {
        let bind = async {
            match address {
                NbdAddress::Unix(path) => {
                    Ok((Self::Unix(PrivateUnixListener::bind(path)?), address.clone()))
                }
                NbdAddress::Tcp(place) => {
                    let wanted = place.resolve().await?[0];
                    ensure!(
                        wanted.ip().to_canonical().is_loopback() || !allow.is_empty(),
                        "NBD has no authentication, so off loopback it needs --allow CIDR"
                    );
                    let listener = bind_tcp(wanted)?;
                    let bound = NbdAddress::Tcp(listener.local_addr()?.into());
                    Ok((Self::Tcp(listener), bound))
                }
            }
        };
        bind.await.with_context(|| format!("NBD listener {address}"))
    }

    pub(crate) async fn listen(self, node: Rc<Node>) -> Result<()> {
        hold_clients_at_start(&node).await;
        let handshakes = Arc::new(Semaphore::new(HANDSHAKES_MAX));
        loop {
            let permit = handshakes.clone().acquire_owned().await?;
            if let Err(cause) = self.accept(&node, permit).await {
                pause_after(&node, format!("accepting an NBD client: {cause}")).await;
            }
        }
    }

    async fn accept(&self, node: &Rc<Node>, permit: OwnedSemaphorePermit) -> io::Result<()> {
        match self {
            Self::Unix(listener) => {
                let stream = listener.accept().await?;
                node.spawn(welcome(node.clone(), stream, permit, |stream| {
                    Ok(stream.into_std()?.into())
                }));
            }
            Self::Tcp(listener) => {
                let (stream, peer) = listener.accept().await?;
                let peer = peer.ip().to_canonical();
                if !node.config.allows(peer) {
                    node.throttle
                        .warn(format!("turned away the NBD client {peer}: it is not in --allow"));
                    return Ok(());
                }
                stream.set_nodelay(true)?;
                // A client whose host vanished must not keep its place for ever.
                sockopt::set_socket_keepalive(&stream, true)?;
                sockopt::set_tcp_keepidle(&stream, KEEPALIVE_PERIOD)?;
                sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_PERIOD)?;
                sockopt::set_tcp_keepcnt(&stream, KEEPALIVE_PROBES)?;
                node.spawn(welcome(node.clone(), stream, permit, |stream| {
                    Ok(stream.into_std()?.into())
                }));
            }
        }
        Ok(())
    }
}

fn export(node: &Node, name: &VolumeName) -> Export {
    let size_bytes = match node.open_volume(name) {
        Err(reason) => Err(reason),
        Ok(volume) if volume.is_in(VolumeState::Fenced) => {
            Err("another relay has taken the volume over".into())
        }
        Ok(volume) if volume.clients.get() >= CLIENTS_MAX => {
            Err(format!("the volume has {CLIENTS_MAX} clients already"))
        }
        Ok(volume) => {
            (volume.reported(|status| status.size_bytes).filter(|_| volume.has_served.get()))
                .ok_or_else(|| "the volume is waiting for its replicas".into())
        }
    };
    Export { name: name.to_string(), is_default: node.default_volume() == Some(name), size_bytes }
}

async fn welcome<S: AsyncRead + AsyncWrite + Unpin>(
    node: Rc<Node>,
    mut stream: S,
    _permit: OwnedSemaphorePermit,
    into_fd: fn(S) -> io::Result<OwnedFd>,
) -> Result<()> {
    let handshake = async {
        let chosen = negotiate(&mut stream, || {
            node.names().iter().map(|name| export(&node, name)).collect()
        })
        .await?;
        Ok(chosen.zip(Some(into_fd(stream)?)))
    };
    let timed_out = |_| Err(HandshakeError::Refused("it took too long".into()));
    match tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or_else(timed_out) {
        Ok(Some((Choice { name, dialect }, socket))) => {
            let volume = name.parse().and_then(|name| node.open_volume(&name));
            // The volume may have been started anew since the handshake found it serving.
            let Some(volume) = volume.ok().filter(|volume| volume.has_served.get()) else {
                return Ok(());
            };
            volume.clients.set(volume.clients.get() + 1);
            let command = Command::AddClient { relay: volume.key, client: socket, dialect };
            node.send(volume.core, command).await;
        }
        Ok(None) => {}
        Err(HandshakeError::Io(cause))
            if matches!(
                cause.kind(),
                ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
            ) => {}
        Err(error) => node.throttle.warn(format!("an NBD handshake failed: {error}")),
    }
    Ok(())
}
