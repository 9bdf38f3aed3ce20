//! A real etcd, on a loopback address that no other test has.

use std::process::Command;

use super::cluster::Cluster;
use super::process::Process;
use super::scratch::Scratch;

/// Its clients' port is 23790. It may not answer yet.
pub(crate) fn start_etcd(cluster: &Cluster, host: &str) -> Process {
    start_etcd_in(&cluster.scratch, host)
}

pub(crate) fn start_etcd_in(scratch: &Scratch, host: &str) -> Process {
    start_etcd_with(scratch, host, "http", &[])
}

/// `scheme` is that of its clients' port.
pub(crate) fn start_etcd_with(
    scratch: &Scratch,
    host: &str,
    scheme: &str,
    flags: &[&str],
) -> Process {
    let (clients, peers) = (format!("{scheme}://{host}:23790"), format!("http://{host}:23800"));
    Process::of(Command::new("etcd").args(flags).args([
        &format!("--data-dir={}", scratch.path("etcd")),
        &format!("--listen-client-urls={clients}"),
        &format!("--advertise-client-urls={clients}"),
        &format!("--listen-peer-urls={peers}"),
        &format!("--initial-advertise-peer-urls={peers}"),
        &format!("--initial-cluster=default={peers}"),
    ]))
}
