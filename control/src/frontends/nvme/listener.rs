//! NVMe listeners: who may connect, and a TCP connection's way to a core.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;

use anyhow::{Context, Result};
use tercet_fabric::{Address, bind_tcp, into_data_socket};
use tercet_frontend::nvme::{Arrival, Ending, Port, TransportKind, tcp};
use tokio::net::{TcpListener, TcpStream};

use super::Target;
use super::connect::volume_named;
use super::state::{CONNECT_TIMEOUT, Path, Queue};
use crate::config::{Config, NvmeAddress};
use crate::frontends::{DEAD_HOST_TIMEOUT, hold_clients_at_start};
use crate::relay::Relay;
use crate::support::accept::{Place, accept_loop};
use crate::support::listen::bind_all;

pub(crate) enum Listener {
    Tcp(TcpListener),
    #[cfg(feature = "verbs")]
    Rdma(tercet_fabric::capsules::Listener),
}

impl Listener {
    /// Returns a listener for each address that this one stands for, with its real port.
    pub(crate) async fn bind(address: &NvmeAddress, config: &Config) -> Result<Vec<(Self, Port)>> {
        let bind = async |wanted: SocketAddr| {
            config.check_nvme_access(address, wanted)?;
            let port = |bound| Port { transport: address.transport, address: bound };
            match address.transport {
                TransportKind::Tcp => {
                    let listener = bind_tcp(wanted)?;
                    let bound = listener.local_addr()?;
                    Ok(((Self::Tcp(listener), port(bound)), bound.port()))
                }
                #[cfg(feature = "verbs")]
                TransportKind::Rdma => {
                    let (listener, bound) = tercet_fabric::capsules::Listener::bind(wanted)?;
                    Ok(((Self::Rdma(listener), port(bound)), bound.port()))
                }
                #[cfg(not(feature = "verbs"))]
                TransportKind::Rdma => anyhow::bail!("this tercet was built without verbs"),
            }
        };
        bind_all(&address.place, bind).await.with_context(|| format!("NVMe listener {address}"))
    }

    pub(crate) async fn listen(self, target: Rc<Target>) -> Result<()> {
        hold_clients_at_start(&target.relay).await;
        let report =
            |error| target.relay.runtime.log.warn(format!("accepting an NVMe host: {error}"));
        match self {
            Self::Tcp(listener) => {
                let accept = async || {
                    let (stream, peer) = listener.accept().await?;
                    Ok(((peer, stream.local_addr()?), stream))
                };
                accept_loop(
                    accept,
                    |((peer, _), _)| Some(peer.ip()),
                    |(ends, stream), place| take(&target, stream, ends, place),
                    report,
                )
                .await
            }
            #[cfg(feature = "verbs")]
            Self::Rdma(mut listener) => {
                let start = |request, place| super::rdma::take(&target, request, place);
                let address_of = |request: &tercet_fabric::capsules::Request| {
                    request.addresses().map(|(peer, _)| peer.ip())
                };
                accept_loop(async || Ok(listener.accept().await), address_of, start, report).await
            }
        }
    }
}

pub(crate) fn address_of(Port { transport, address }: Port) -> Address {
    match transport {
        TransportKind::Rdma => Address::Rdma(address.into()),
        TransportKind::Tcp => Address::Tcp(address.into()),
    }
}

/// `None` if that host may not connect.
pub(super) fn path_of(
    relay: &Relay,
    (peer, own): (SocketAddr, SocketAddr),
    transport: TransportKind,
) -> Option<Path> {
    let (host, address) = (peer.ip().to_canonical(), (own.ip().to_canonical(), own.port()).into());
    if !relay.runtime.config.allows(host) {
        relay.runtime.log.warn(format!("turned away the NVMe host {host}: it is not in --allow"));
        return None;
    }
    Some(Path { host, port: Port { transport, address } })
}

fn take(target: &Rc<Target>, stream: TcpStream, ends: (SocketAddr, SocketAddr), place: Place) {
    let Some(path) = path_of(&target.relay, ends, TransportKind::Tcp) else { return };
    let place = target.state.borrow_mut().place_for(path, place);
    let for_task = target.clone();
    target.relay.runtime.spawn(async move {
        let welcomed =
            tokio::time::timeout(CONNECT_TIMEOUT, welcome(&for_task, stream, path, place));
        let timed_out = |_| Err(io::Error::new(ErrorKind::TimedOut, "it did not connect in time"));
        if let Err(Ending::Fault(cause)) =
            welcomed.await.unwrap_or_else(timed_out).map_err(Ending::from)
        {
            for_task.relay.runtime.log.warn(format!("closed the NVMe host {}: {cause}", path.host));
        }
        Ok(())
    });
}

async fn welcome(
    target: &Target,
    mut stream: TcpStream,
    path: Path,
    place: Place,
) -> io::Result<()> {
    let relay = &target.relay;
    let digests = place.hold(tcp::greet(&mut stream)).await??;
    let subsystem = place.hold(tcp::peek_subsystem(&stream, digests)).await??;
    let volume = subsystem.and_then(|nqn| volume_named(relay, &nqn));
    // A Connect whose data waits for an R2T has named none yet.
    let likely_core = || target.state.borrow_mut().likely_core(path, None).unwrap_or(0);
    let core = volume.map_or_else(likely_core, |name| relay.core_of(&name));
    let socket = into_data_socket(stream, target.context_of(core), Some(DEAD_HOST_TIMEOUT))
        .map_err(io::Error::other)?;
    target.hand_over(Queue::new(core, path, place), Arrival::Tcp(socket, digests));
    Ok(())
}
