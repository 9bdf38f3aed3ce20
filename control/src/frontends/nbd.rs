//! NBD listeners: who may connect, and the hand-over to a core after the handshake.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::net::sockopt;
use tercet_engine::Command;
use tercet_fabric::{PrivateUnixListener, bind_tcp};
use tercet_frontend::nbd::{Choice, Export, HandshakeError, negotiate};
use tercet_protocol::VolumeState;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixStream};

use super::{DEAD_HOST_TIMEOUT, hold_clients_at_start};
use crate::config::{NbdAddress, Network, VolumeName};
use crate::relay::{Applicant, ClientKind, Credential, Relay, WriterId};
use crate::support::accept::{Place, accept_loop};
use crate::support::listen::bind_all;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// An idle client's host is asked this often whether it is still there.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(5);

pub(crate) enum Listener {
    Unix(PrivateUnixListener),
    Tcp(TcpListener),
}

impl Listener {
    /// Returns a listener for each address that this one stands for, with its real port.
    pub(crate) async fn bind(
        address: &NbdAddress,
        allow: &[Network],
    ) -> Result<Vec<(Self, NbdAddress)>> {
        let bind_one = async |wanted: SocketAddr| {
            ensure!(
                wanted.ip().to_canonical().is_loopback() || !allow.is_empty(),
                "NBD has no authentication, so off loopback it needs --allow CIDR"
            );
            let listener = bind_tcp(wanted)?;
            let bound = listener.local_addr()?;
            Ok(((Self::Tcp(listener), NbdAddress::Tcp(bound.into())), bound.port()))
        };
        let bound = match address {
            NbdAddress::Unix(path) => PrivateUnixListener::bind(path)
                .map(|listener| vec![(Self::Unix(listener), address.clone())])
                .map_err(Into::into),
            NbdAddress::Tcp(place) => bind_all(place, bind_one).await,
        };
        bound.with_context(|| format!("NBD listener {address}"))
    }

    pub(crate) async fn listen(self, relay: Rc<Relay>) -> Result<()> {
        hold_clients_at_start(&relay).await;
        let runtime = &relay.runtime;
        let report = |error| runtime.log.warn(format!("accepting an NBD client: {error}"));
        match self {
            Self::Unix(listener) => {
                let start = |stream: UnixStream, place| {
                    let process = stream.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or(0);
                    let into_fd = |stream: UnixStream| Ok(stream.into_std()?.into());
                    runtime.spawn(welcome(
                        relay.clone(),
                        stream,
                        format!("process {process}"),
                        place,
                        into_fd,
                    ));
                };
                accept_loop(async || Ok(listener.accept().await?), |_| None, start, report).await
            }
            Self::Tcp(listener) => {
                let start = |(stream, peer): (TcpStream, SocketAddr), place| {
                    let peer = peer.ip().to_canonical();
                    if runtime.config.allows(peer) {
                        runtime.spawn(welcome(
                            relay.clone(),
                            stream,
                            peer.to_string(),
                            place,
                            into_tuned_fd,
                        ));
                    } else {
                        runtime.log.warn(format!(
                            "turned away the NBD client {peer}: it is not in --allow"
                        ));
                    }
                };
                let accept = async || {
                    let accepted = listener.accept().await?;
                    accepted.0.set_nodelay(true)?;
                    Ok(accepted)
                };
                accept_loop(accept, |(_, peer)| Some(peer.ip()), start, report).await
            }
        }
    }
}

/// A client whose host has vanished must not keep its place.
fn into_tuned_fd(stream: TcpStream) -> io::Result<OwnedFd> {
    sockopt::set_socket_keepalive(&stream, true)?;
    sockopt::set_tcp_keepidle(&stream, KEEPALIVE_PERIOD)?;
    sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_PERIOD)?;
    sockopt::set_tcp_user_timeout(&stream, DEAD_HOST_TIMEOUT.as_millis() as u32)?;
    Ok(stream.into_std()?.into())
}

fn export(relay: &Relay, label: &VolumeName) -> Export {
    let size_bytes = relay.open_term(label).and_then(|term| {
        if term.is_in(VolumeState::Fenced) {
            return Err("another relay has taken the volume over".into());
        }
        term.check_room()?;
        let size_bytes = term.reported(|status| status.size_bytes).filter(|_| term.has_served());
        size_bytes.ok_or_else(|| "the volume is waiting for its replicas".into())
    });
    let term = relay.term_of(label);
    Export {
        name: label.to_string(),
        is_default: relay.default_volume() == Some(label),
        size_bytes,
        snapshots: term.as_ref().map(|term| term.snapshot_table()).unwrap_or_default(),
        live_refusal: term.and_then(|term| term.check_open_to_clients().err()),
    }
}

async fn welcome<S: AsyncRead + AsyncWrite + Unpin>(
    relay: Rc<Relay>,
    mut stream: S,
    peer: String,
    place: Place,
    into_fd: fn(S) -> io::Result<OwnedFd>,
) -> Result<()> {
    let handshake = async {
        let chosen = negotiate(&mut stream, || {
            relay.labels().iter().map(|label| export(&relay, label)).collect()
        })
        .await?;
        Ok(chosen.zip(Some(into_fd(stream)?)))
    };
    let handshake = async { place.hold(handshake).await? };
    let timed_out = |_| Err(HandshakeError::Refused("it took too long".into()));
    match tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or_else(timed_out) {
        Ok(Some((Choice { volume, dialect }, socket))) => {
            // The volume may have been started anew since the handshake found it serving.
            let term = volume.parse().and_then(|label| relay.open_term(&label));
            if let Some(term) = term.ok().filter(|term| term.has_served())
                && let address = peer.parse().ok()
                && let applicant = (Applicant { peer, address, credential: Credential::None })
                && let Ok(admitted) =
                    term.admit(&applicant, dialect.view, WriterId::nbd(&applicant)).await
                && admitted.view == dialect.view
                && let Ok(slot) = term.add_client(ClientKind::Nbd, admitted)
            {
                slot.hand_over(|client| Command::AddNbdClient {
                    relay: term.key,
                    client,
                    socket,
                    dialect,
                })
                .await;
            }
        }
        Ok(None) => {}
        Err(HandshakeError::Io(cause))
            if matches!(
                cause.kind(),
                ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
            ) => {}
        Err(error) => relay.runtime.log.warn(format!("an NBD handshake failed: {error}")),
    }
    Ok(())
}
