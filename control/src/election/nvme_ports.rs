//! A relay's NVMe listeners as the other relays see them, and which of them suits a host.

use std::cmp::Reverse;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use tercet_frontend::nvme::{Port, TransportKind};

use crate::support::boot_id;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NvmePorts {
    /// Neither list has a wildcard address.
    rdma: Vec<SocketAddr>,
    tcp: Vec<SocketAddr>,
    /// The relay's `allow`.
    allow: Vec<IpNet>,
    /// Equal for relays that share their loopback addresses.
    network_namespace: String,
}

impl NvmePorts {
    /// A listener on a wildcard address stands for each address that this machine now has.
    pub(crate) fn find(listeners: &[Port], allow: Vec<IpNet>) -> Result<Self> {
        const NAMESPACE: &str = "/proc/self/ns/net";
        if listeners.is_empty() {
            return Ok(Self::default());
        }
        let interfaces = if_addrs::get_if_addrs().context("listing this machine's addresses")?;
        let own = interfaces.iter().filter(|it| !it.is_link_local()).map(if_addrs::Interface::ip);
        let namespace = std::fs::read_link(NAMESPACE).context(NAMESPACE)?;
        let namespace = format!("{} {}", boot_id()?, namespace.display());
        Ok(Self::new(listeners, &own.collect::<Vec<_>>(), allow, namespace))
    }

    fn new(listeners: &[Port], own: &[IpAddr], allow: Vec<IpNet>, namespace: String) -> Self {
        let mut ports = Self { allow, network_namespace: namespace, ..Self::default() };
        for &Port { transport, address } in listeners {
            let list = match transport {
                TransportKind::Rdma => &mut ports.rdma,
                TransportKind::Tcp => &mut ports.tcp,
            };
            let with_port = |ip: IpAddr| SocketAddr::new(ip.to_canonical(), address.port());
            if address.ip().is_unspecified() {
                // An IPv6 wildcard takes IPv4 too.
                let covered = own.iter().filter(|ip| address.is_ipv6() || ip.is_ipv4());
                list.extend(covered.copied().map(with_port));
            } else {
                list.push(with_port(address.ip()));
            }
        }
        ports
    }

    /// This relay's one port for a `host` that has reached `asked` of the relay with `asking`'s ports.
    /// It has the same transport and address family, and is the nearest to that address.
    pub(crate) fn nearest(&self, asking: &Self, asked: Port, host: IpAddr) -> Option<Port> {
        let (transport, dialled) = (asked.transport, asked.address.ip());
        let list = if transport == TransportKind::Rdma { &self.rdma } else { &self.tcp };
        let allows = |ip: IpAddr| self.allow.iter().any(|network| network.contains(&ip));
        let shares_loopback =
            dialled.is_loopback() && self.network_namespace == asking.network_namespace;
        let is_usable = |address: &&SocketAddr| {
            // A host that has dialled loopback comes to other machines from an unknown address.
            let is_source_unknown = dialled.is_loopback() && !address.ip().is_loopback();
            address.is_ipv4() == dialled.is_ipv4()
                && (shares_loopback || !address.ip().is_loopback())
                && (is_source_unknown || self.allow.is_empty() || allows(host))
        };
        let rank = |address: &&SocketAddr| {
            let is_comparable = address.ip().is_loopback() == dialled.is_loopback();
            let shared_bits = is_comparable.then(|| shared_bits(address.ip(), dialled));
            // A floating address that this relay once had now leads to the asking one.
            Reverse((**address != asked.address, shared_bits, allows(address.ip())))
        };
        list.iter().filter(is_usable).min_by_key(rank).map(|&address| Port { transport, address })
    }
}

/// The length of the prefix that two addresses have in common.
fn shared_bits(one: IpAddr, other: IpAddr) -> u32 {
    let [one, other] = [one, other].map(|ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    });
    (one ^ other).leading_zeros()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(text: &str) -> Port {
        let (transport, address) = text.split_once(':').unwrap();
        let transport = if transport == "rdma" { TransportKind::Rdma } else { TransportKind::Tcp };
        Port { transport, address: address.parse().unwrap() }
    }

    #[test]
    fn a_host_gets_the_port_that_is_nearest_to_the_one_it_asked() {
        let own = ["127.0.0.1", "172.17.0.1", "10.0.1.2", "10.0.2.2", "::1", "fd00::2"];
        let own = own.map(|ip| ip.parse().unwrap());
        let asking = NvmePorts::new(&[], &[], Vec::new(), "here".into());
        let (near, far) = ("here", "there");
        for (listeners, machine, asked, host, expected) in [
            ("tcp:0.0.0.0:1", far, "tcp:10.0.2.1:9", "10.0.2.7", Some("tcp:10.0.2.2:1")),
            ("tcp:[::]:1", far, "tcp:10.0.1.1:9", "10.0.2.7", Some("tcp:10.0.1.2:1")),
            ("tcp:[::]:1", far, "tcp:[fd00::1]:9", "fd00::7", Some("tcp:[fd00::2]:1")),
            ("tcp:0.0.0.0:1", far, "tcp:[fd00::1]:9", "fd00::7", None),
            ("tcp:0.0.0.0:1", far, "rdma:10.0.1.1:9", "10.0.1.7", None),
            (
                "tcp:10.0.1.2:1 rdma:10.0.2.2:2",
                far,
                "rdma:10.0.1.1:9",
                "10.0.1.7",
                Some("rdma:10.0.2.2:2"),
            ),
            ("tcp:0.0.0.0:1", far, "tcp:10.0.1.1:9", "192.0.2.7", None),
            ("tcp:0.0.0.0:1", far, "tcp:10.0.1.2:1", "10.0.1.7", Some("tcp:10.0.2.2:1")),
            ("tcp:0.0.0.0:1", far, "tcp:127.0.0.1:9", "127.0.0.1", Some("tcp:10.0.1.2:1")),
            ("tcp:0.0.0.0:1", near, "tcp:127.0.0.1:9", "127.0.0.1", Some("tcp:127.0.0.1:1")),
            ("tcp:127.0.0.1:1", far, "tcp:127.0.0.1:9", "127.0.0.1", None),
            ("tcp:127.0.0.1:1", near, "tcp:10.0.1.1:9", "10.0.1.7", None),
        ] {
            let allow = ["10.0.0.0/16", "fd00::/64", "127.0.0.1/32"].map(|it| it.parse().unwrap());
            let listeners: Vec<_> = listeners.split(' ').map(port).collect();
            let ports = NvmePorts::new(&listeners, &own, allow.into(), machine.into());
            let found = ports.nearest(&asking, port(asked), host.parse().unwrap());
            assert_eq!(found, expected.map(port), "{listeners:?} for {host} at {asked}");
        }
    }
}
