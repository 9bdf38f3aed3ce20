//! NVMe listeners: who may connect, and a TCP connection's way to a core.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;

use anyhow::{Context, Result};
use tercet_fabric::{Address, bind_tcp, into_data_socket};
use tercet_frontend::nvme::{Arrival, Ending, Port, TransportKind, tcp};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::OwnedSemaphorePermit;

use super::connect::volume_named;
use super::state::{CONNECT_TIMEOUT, Path, Queue};
use crate::config::{Config, NvmeAddress};
use crate::doors::{hold_clients_at_start, pause_after};
use crate::node::Node;

pub(crate) enum Listener {
    Tcp(TcpListener),
    #[cfg(feature = "verbs")]
    Rdma(tercet_fabric::capsules::Listener),
}

impl Listener {
    /// Also returns the address, with the real port.
    pub(crate) async fn bind(address: &NvmeAddress, config: &Config) -> Result<(Self, Address)> {
        let bind = async {
            let wanted = address.place.resolve().await?[0];
            config.check_nvme_access(address, wanted)?;
            match address.transport {
                TransportKind::Tcp => {
                    let listener = bind_tcp(wanted)?;
                    let bound = Address::Tcp(listener.local_addr()?.into());
                    anyhow::Ok((Self::Tcp(listener), bound))
                }
                #[cfg(feature = "verbs")]
                TransportKind::Rdma => {
                    let (listener, bound) = tercet_fabric::capsules::Listener::bind(wanted)?;
                    Ok((Self::Rdma(listener), Address::Rdma(bound.into())))
                }
                #[cfg(not(feature = "verbs"))]
                TransportKind::Rdma => anyhow::bail!("this tercet was built without verbs"),
            }
        };
        bind.await.with_context(|| format!("NVMe listener {address}"))
    }

    /// `number` is its port's, to hosts.
    pub(crate) async fn listen(self, node: Rc<Node>, number: u16) -> Result<()> {
        hold_clients_at_start(&node).await;
        match self {
            Self::Tcp(listener) => loop {
                if let Err(cause) = accept(&node, &listener, number).await {
                    pause_after(&node, format!("accepting an NVMe host: {cause}")).await;
                }
            },
            #[cfg(feature = "verbs")]
            Self::Rdma(mut listener) => loop {
                super::rdma::take(&node, listener.accept().await, number);
            },
        }
    }
}

/// `None` if that host may not connect.
pub(super) fn path_of(
    node: &Node,
    (peer, own): (SocketAddr, SocketAddr),
    transport: TransportKind,
    number: u16,
) -> Option<Path> {
    let (host, address) = (peer.ip().to_canonical(), (own.ip().to_canonical(), own.port()).into());
    if !node.config.allows(host) {
        node.throttle.warn(format!("turned away the NVMe host {host}: it is not in --allow"));
        return None;
    }
    Some(Path { host, port: Port { number, transport, address } })
}

async fn accept(node: &Rc<Node>, listener: &TcpListener, number: u16) -> Result<()> {
    let (stream, peer) = listener.accept().await?;
    let ends = (peer, stream.local_addr()?);
    let Some(path) = path_of(node, ends, TransportKind::Tcp, number) else { return Ok(()) };
    // Further hosts wait in the backlog meanwhile.
    let (place, for_task) = (node.nvme.places.clone().acquire_owned().await?, node.clone());
    node.spawn(async move {
        let welcomed =
            tokio::time::timeout(CONNECT_TIMEOUT, welcome(&for_task, stream, path, place));
        let timed_out = |_| Err(io::Error::new(ErrorKind::TimedOut, "it did not connect in time"));
        if let Err(Ending::Fault(cause)) =
            welcomed.await.unwrap_or_else(timed_out).map_err(Ending::from)
        {
            for_task.throttle.warn(format!("closed the NVMe host {}: {cause}", path.host));
        }
        Ok(())
    });
    Ok(())
}

async fn welcome(
    node: &Node,
    mut stream: TcpStream,
    path: Path,
    place: OwnedSemaphorePermit,
) -> io::Result<()> {
    let digests = tcp::greet(&mut stream).await?;
    let subsystem = tcp::peek_subsystem(&stream, digests).await?;
    let volume = subsystem.and_then(|nqn| volume_named(node, &nqn));
    // A Connect whose data waits for an R2T has named none yet.
    let likely_core = || node.nvme.state.borrow().likely_core(path, None).unwrap_or(0);
    let core = volume.map_or_else(likely_core, |name| node.core_of(&name));
    let socket = into_data_socket(stream, node.nvme.lobby(core), None).map_err(io::Error::other)?;
    node.nvme.hand_over(node, Queue::new(core, path, place), Arrival::Tcp(socket, digests));
    Ok(())
}
