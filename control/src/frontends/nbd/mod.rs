//! NBD listeners: who may connect, and the hand-over to a core after the handshake.

mod exports;
mod tls;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::sockopt;
use tercet_engine::Command;
use tercet_fabric::{DataSocket, PrivateUnixListener, bind_tcp};
use tercet_frontend::nbd::{
    Choice, Dialect, Greeted, HandshakeError, greet, greet_requiring_tls, negotiate,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixStream};

use super::{DEAD_HOST_TIMEOUT, hold_clients_at_start};
use crate::config::{Config, NbdAddress, TlsListener, common_name};
use crate::relay::{Applicant, ClientSlot, Credential, Relay, Term};
use crate::support::accept::{Place, accept_loop};
use crate::support::listen::bind_all;
use exports::VisibleVolumes;
use tls::TlsThread;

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
        config: &Config,
    ) -> Result<Vec<(Self, NbdAddress)>> {
        let bind_one = async |wanted: SocketAddr| {
            config.check_nbd_access(wanted.ip().to_canonical().is_loopback())?;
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
                let start = |stream, place| {
                    let welcome = welcome_locally(relay.clone(), stream);
                    runtime.spawn(within_limits(relay.clone(), place, welcome));
                };
                accept_loop(async || Ok(listener.accept().await?), |_| None, start, report).await
            }
            Self::Tcp(listener) => {
                let has_tls = runtime.config.has_tls(TlsListener::Nbd);
                let tls = has_tls.then(TlsThread::start).transpose()?.map(Rc::new);
                let start = |(stream, peer): (TcpStream, SocketAddr), place| {
                    let peer = peer.ip().to_canonical();
                    if runtime.config.allows(peer) {
                        let welcome = welcome(relay.clone(), stream, peer, tls.clone());
                        runtime.spawn(within_limits(relay.clone(), place, welcome));
                    } else {
                        record_refusal(&relay, peer, "it is not in --allow");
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

/// For a client that has not got as far as naming a volume.
fn record_refusal(relay: &Relay, peer: IpAddr, cause: &str) {
    let who = format!("the NBD client {peer}");
    relay.runtime.log.record_refusal(None, &peer.to_string(), &who, cause);
}

/// Runs a handshake for as long as it may keep its place, and reports its failure.
async fn within_limits(
    relay: Rc<Relay>,
    place: Place,
    handshake: impl Future<Output = Result<Option<Admitted>, HandshakeError>>,
) -> Result<()> {
    let handshake = async { place.hold(Box::pin(handshake)).await? };
    let timed_out = |_| Err(HandshakeError::Refused("it took too long".into()));
    match tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or_else(timed_out) {
        Ok(Some(Admitted { term, slot, socket, dialect })) => {
            let relay = term.key;
            slot.hand_over(|client| Command::AddNbdClient { relay, client, socket, dialect }).await;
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

/// A connection that is ready for its volume's core.
struct Admitted {
    term: Rc<Term>,
    slot: ClientSlot,
    socket: DataSocket,
    dialect: Dialect,
}

async fn welcome_locally(
    relay: Rc<Relay>,
    mut stream: UnixStream,
) -> Result<Option<Admitted>, HandshakeError> {
    let process = stream.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or(0);
    let peer = format!("process {process}");
    let applicant = Applicant { peer, address: None, credential: Credential::None };
    let greeted = greet(&mut stream).await?;
    let into_socket = |stream: UnixStream| Ok(OwnedFd::from(stream.into_std()?).into());
    choose_export(&relay, stream, greeted, applicant, into_socket).await
}

async fn welcome(
    relay: Rc<Relay>,
    mut stream: TcpStream,
    peer: IpAddr,
    tls: Option<Rc<TlsThread>>,
) -> Result<Option<Admitted>, HandshakeError> {
    let applicant =
        |credential| Applicant { peer: peer.to_string(), address: Some(peer), credential };
    let Some(tls) = tls else {
        let (greeted, applicant) = (greet(&mut stream).await?, applicant(Credential::None));
        let into_socket = |stream| Ok(into_tuned_fd(stream)?.into());
        return choose_export(&relay, stream, greeted, applicant, into_socket).await;
    };
    let refuse = |cause: String| record_refusal(&relay, peer, &cause);
    let greeted = match greet_requiring_tls(&mut stream).await {
        Err(HandshakeError::Refused(cause)) => {
            refuse(cause);
            None
        }
        greeted => greeted?,
    };
    let Some(greeted) = greeted else { return Ok(None) };
    let config = relay.runtime.credentials().certificates.server(TlsListener::Nbd);
    let config = config.expect("a reload changes only what the files hold");
    let Some(stream) = tls.accept(stream, config, refuse).await? else { return Ok(None) };
    let name = stream.peer_certificates().first().and_then(common_name);
    let credential =
        name.map_or(Credential::None, |common_name| Credential::Certificate { common_name });
    let into_socket = |stream: tercet_fabric::tls::Stream<TcpStream>| {
        let (stream, session) = stream.into_parts();
        Ok(DataSocket { fd: into_tuned_fd(stream)?, session: Some(session) })
    };
    choose_export(&relay, stream, greeted, applicant(credential), into_socket).await
}

async fn choose_export<S: AsyncRead + AsyncWrite + Unpin>(
    relay: &Relay,
    mut stream: S,
    greeted: Greeted,
    applicant: Applicant,
    into_socket: fn(S) -> io::Result<DataSocket>,
) -> Result<Option<Admitted>, HandshakeError> {
    let chosen = negotiate(&mut stream, greeted, &VisibleVolumes::new(relay, applicant)).await?;
    let Some((Choice { dialect, .. }, (term, slot))) = chosen else { return Ok(None) };
    Ok(Some(Admitted { term, slot, socket: into_socket(stream)?, dialect }))
}
