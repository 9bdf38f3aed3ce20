//! Binds every address that a listener's host stands for.

use std::net::{SocketAddr, UdpSocket};

use anyhow::Result;
use tercet_fabric::HostPort;

/// `bind` returns a listener and its real port. If port 0 was asked for, all get the first one's.
pub(crate) async fn bind_all<L>(
    place: &HostPort,
    mut bind: impl AsyncFnMut(SocketAddr) -> Result<(L, u16)>,
) -> Result<Vec<L>> {
    let (mut listeners, mut port) = (Vec::new(), place.port);
    for mut address in own_addresses(place.resolve().await?) {
        address.set_port(port);
        let (listener, bound) = bind(address).await?;
        listeners.push(listener);
        port = bound;
    }
    Ok(listeners)
}

/// Leaves out repeats, and addresses that this host lacks, as `::1` where IPv6 is off. If it has none
/// of them, the first stays, so that binding it says why.
pub(crate) fn own_addresses(mut found: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let mut own = Vec::new();
    for &address in &found {
        let mut any_port = address;
        any_port.set_port(0);
        if !own.contains(&address) && UdpSocket::bind(any_port).is_ok() {
            own.push(address);
        }
    }
    found.truncate(1);
    if own.is_empty() { found } else { own }
}
