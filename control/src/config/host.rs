//! The keys that make a process a replica host, which registers in etcd.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tercet_fabric::Address;

use super::{Config, ListenAddress, VolumeName};

const OVERCOMMIT_MAX: f64 = 1000.0;
const ZONE_BYTES: RangeInclusive<usize> = 1..=128;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct HostConfig {
    /// Hosts that may fail together share a zone. A host without one has a zone to itself.
    pub zone: Option<String>,
    /// Where relays reach it: by default, at its first listener.
    pub advertise: Option<ListenAddress>,
    /// Placement promises at most this many times the size of its disk.
    pub overcommit: f64,
    /// The process is a relay too, though its config lists no volume.
    pub relay: bool,
}

impl Default for HostConfig {
    fn default() -> Self {
        Self { zone: None, advertise: None, overcommit: 2.0, relay: false }
    }
}

fn is_wildcard(address: &Address) -> bool {
    let (Address::Rdma(place) | Address::Tcp(place)) = address else { return false };
    place.host.parse::<IpAddr>().is_ok_and(|host| host.to_canonical().is_unspecified())
}

/// For the name of a relay or of a host.
pub(crate) fn check_name(key: &str, name: &str) -> Result<()> {
    ensure!(
        name.parse::<VolumeName>().is_ok(),
        "`{key}` has 1 to 128 bytes, and no slash, control character or leading dot"
    );
    Ok(())
}

impl HostConfig {
    pub(super) fn check(&self, process: &Config) -> Result<()> {
        ensure!(!process.etcd.is_empty(), "a host registers in etcd; add --etcd, or `etcd`");
        let first = process.replicas.first().context("[host] needs a [[replica]]")?;
        let dirs = process.replicas.iter().map(|it| it.dir.as_ref().unwrap_or(&process.dir));
        ensure!(
            dirs.clone().min() == dirs.max(),
            "a host has one directory; for more disks, run a process for each, and give them one zone"
        );
        let is_valid =
            |zone: &String| ZONE_BYTES.contains(&zone.len()) && !zone.contains(char::is_control);
        ensure!(
            self.zone.iter().all(is_valid),
            "`zone` has 1 to 128 bytes, and no control character"
        );
        ensure!(
            self.overcommit > 0.0 && self.overcommit <= OVERCOMMIT_MAX,
            "`overcommit` must be above 0 and at most {OVERCOMMIT_MAX}; 1 promises only what the disk holds"
        );
        let Some(ListenAddress(advertised)) = &self.advertise else {
            let listen = &first.listen.0;
            ensure!(
                !is_wildcard(listen),
                "{listen} is a wildcard, so it does not tell relays where this host is; add \
                 --advertise ADDR, or `advertise` under [host]"
            );
            return Ok(());
        };
        let has_port = !matches!(advertised, Address::Rdma(it) | Address::Tcp(it) if it.port == 0);
        ensure!(
            has_port && !is_wildcard(advertised),
            "no relay can connect to {advertised}; advertise this host's own address and port"
        );
        ensure!(
            process.replicas.iter().any(|it| it.listen.0.provider() == advertised.provider()),
            "{advertised} is advertised, and no listener is of that kind"
        );
        Ok(())
    }
}

impl Config {
    /// What the others in etcd call this process.
    pub(crate) fn own_name(&self) -> Result<String> {
        let of_machine =
            || std::fs::read_to_string("/proc/sys/kernel/hostname").context("give --name");
        self.name.clone().map_or_else(|| Ok(of_machine()?.trim().into()), Ok)
    }
}
