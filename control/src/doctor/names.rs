//! Host names that stand only for loopback, as Debian's /etc/hosts makes a host's own name do.

use std::net::IpAddr;

use tercet_fabric::{Address, HostPort};

use super::{Check, Finding, Needs};
use crate::config::{NbdAddress, ReplicaAddress};
use crate::support::list;

const NAME: Check = Check("name");

pub(super) async fn examine(needs: &Needs<'_>) -> Vec<Finding> {
    let replicas = needs.volumes.iter().flat_map(|(_, addresses)| addresses).filter_map(
        |address| match address {
            ReplicaAddress::Fabric(address) => Some(address.clone()),
            ReplicaAddress::Local(_) => None,
        },
    );
    let fabric =
        needs.listeners().into_iter().chain(replicas).filter_map(|address| match address {
            Address::Rdma(place) | Address::Tcp(place) => Some(place),
            Address::Shm(_) => None,
        });
    let nbd = needs.config.nbd.iter().flatten().filter_map(|address| match address {
        NbdAddress::Tcp(place) => Some(place.clone()),
        NbdAddress::Unix(_) => None,
    });
    let metrics = needs.config.metrics.iter().map(|address| address.0.clone());
    let mut hosts: Vec<_> = fabric.chain(nbd).chain(metrics).map(|place| place.host).collect();
    // Whoever writes one of these means loopback.
    hosts.retain(|host| host.parse::<IpAddr>().is_err() && !host.contains("localhost"));
    hosts.sort();
    hosts.dedup();
    futures_util::future::join_all(hosts.into_iter().map(examine_name))
        .await
        .into_iter()
        .flatten()
        .collect()
}

/// Reports a name that means only loopback. The other checks report one that cannot be resolved.
async fn examine_name(host: String) -> Option<Finding> {
    let place = HostPort { host, port: 0 };
    let found: Vec<_> = place.resolve().await.ok()?.iter().map(|address| address.ip()).collect();
    found.iter().all(|address| address.to_canonical().is_loopback()).then(|| {
        NAME.warning(
            format!(
                "{} stands only for loopback here ({}), which no other host can reach",
                place.host,
                list(&found)
            ),
            "correct its line in /etc/hosts, or give an IP address",
        )
    })
}
