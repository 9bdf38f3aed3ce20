//! What must hold between the keys of a config. It is checked before anything is created.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tercet_engine::{CoreSettings, PollMode};
use tercet_frontend::nvme::TransportKind;
use tercet_memory::POOL_BYTES_MIN;
use tercet_protocol::{MEMBERS_MAX, REGION_BYTES, SECTOR_BYTES, VOLUME_BYTES_MAX};

use super::{
    Config, Cores, HostNqn, Network, NvmeAddress, Poll, ReplicaAddress, Size, VolumeConfig,
    check_name,
};

/// The most volumes that a process relays, and the most images that it keeps open.
pub(crate) const VOLUMES_MAX: usize = 16_384;
const FAILOVER_AFTER: RangeInclusive<Duration> =
    Duration::from_millis(60)..=Duration::from_secs(10);
const REBUILD_AFTER: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(366 * 24 * 3600);
const NVME_HOSTS_MAX: usize = 128;
const NETWORKS_MAX: usize = 128;
pub(super) const POOL_BYTES_MAX: u64 = 4 << 30;

pub(crate) fn check_volume_size(bytes: u64) -> Result<()> {
    ensure!(bytes <= VOLUME_BYTES_MAX, "a volume has at most {}", Size(VOLUME_BYTES_MAX));
    ensure!(
        bytes > 0 && bytes.is_multiple_of(SECTOR_BYTES.into()),
        "a volume's size is a positive multiple of {SECTOR_BYTES} bytes, which {bytes} is not; \
         MiB and GiB always are"
    );
    Ok(())
}

pub(crate) fn check_admitted(hosts: &[HostNqn], allow: &[Network]) -> Result<()> {
    ensure!(allow.len() <= NETWORKS_MAX, "a volume's `allow` has at most {NETWORKS_MAX} networks");
    ensure!(hosts.len() <= NVME_HOSTS_MAX, "`nvme_hosts` has at most {NVME_HOSTS_MAX} names");
    Ok(())
}

fn first_repeat<T: PartialEq>(items: &[T]) -> Option<&T> {
    items
        .iter()
        .enumerate()
        .find(|(index, item)| items[..*index].contains(item))
        .map(|(_, item)| item)
}

impl Config {
    /// Whether the process is a relay. With etcd, its volumes may all come from the catalogue.
    pub(crate) fn is_relay(&self) -> bool {
        let is_only_host = self.host.as_ref().is_some_and(|host| !host.relay);
        !self.volumes.is_empty() || (!self.etcd.is_empty() && !is_only_host)
    }

    fn check_failover(&self) -> Result<()> {
        ensure!(cfg!(feature = "etcd"), "this tercet was built without the feature `etcd`");
        ensure!(
            !self.takeover,
            "etcd chooses the serving relay; use `tercet handover` in place of --takeover"
        );
        self.name.iter().try_for_each(|name| check_name("name", name))
    }

    /// `found` is what its host's name stands for.
    pub(crate) fn check_nvme_access(&self, address: &NvmeAddress, found: SocketAddr) -> Result<()> {
        let is_local =
            address.transport == TransportKind::Tcp && found.ip().to_canonical().is_loopback();
        ensure!(
            is_local || !self.allow.is_empty(),
            "NVMe has no authentication, so over RDMA or off loopback it needs --allow CIDR, or `allow` in the config"
        );
        // No other address can reach it.
        let is_loopback = |network: &Network| {
            network.0.contains(&found.ip().to_canonical()) || network.0.addr().is_loopback()
        };
        ensure!(
            !is_local || self.allow.is_empty() || self.allow.iter().any(is_loopback),
            "--allow lets no loopback address in, so no host could connect; add {}",
            found.ip()
        );
        Ok(())
    }

    /// Returns the cores to start.
    pub(crate) fn check(&self) -> Result<Vec<CoreSettings>> {
        let cores = self.core_settings()?;
        self.host.iter().try_for_each(|host| host.check(self))?;
        ensure!(
            self.is_relay() || !self.replicas.is_empty(),
            "there is nothing to serve: add a [[volume]] or a [[replica]]"
        );
        ensure!(
            self.is_relay()
                || (self.nvme.is_empty()
                    && self.nbd.as_ref().is_none_or(Vec::is_empty)
                    && self.native.as_ref().is_none_or(Vec::is_empty)),
            "an NBD, NVMe or native listener needs a volume to serve{}",
            if self.host.is_some() { ", or `relay = true` under [host]" } else { "" }
        );
        ensure!(
            self.is_relay() || self.mirror_listen.is_none(),
            "only a relay takes mirrors, so `mirror_listen` needs a volume or `etcd`"
        );
        let count = self.volumes.len().max(self.replicas.len()).max(self.nvme.len());
        ensure!(count <= VOLUMES_MAX, "a process has at most {VOLUMES_MAX} volumes or listeners");
        ensure!(
            (POOL_BYTES_MIN as u64..=POOL_BYTES_MAX).contains(&self.pool.0),
            "`pool` must be from {} to {}",
            Size(POOL_BYTES_MIN as u64),
            Size(POOL_BYTES_MAX)
        );
        let region = Size(REGION_BYTES.into());
        ensure!(self.max_dirty.0 >= region.0, "`max_dirty` must be at least one region, {region}");
        let mut names = HashSet::new();
        for VolumeConfig { name, .. } in &self.volumes {
            ensure!(names.insert(name), "there are two volumes named {name}");
        }
        ensure!(
            FAILOVER_AFTER.contains(&self.failover_after.0),
            "`failover_after` must be from 60ms to 10s"
        );
        ensure!(
            REBUILD_AFTER.contains(&self.rebuild_after.0),
            "`rebuild_after` must be from 1s to 366d"
        );
        ensure!(
            self.api.is_none() || self.secret_file.is_some(),
            "the API always needs the secret; add --secret-file, or `secret_file` in the config"
        );
        for volume in &self.volumes {
            volume.check(self, cores.len()).with_context(|| format!("volume {}", volume.name))?;
        }
        if !self.etcd.is_empty() {
            self.check_failover()?;
        }
        Ok(cores)
    }

    pub fn core_settings(&self) -> Result<Vec<CoreSettings>> {
        let allowed = core_affinity::get_core_ids().context("cannot read this process's CPUs")?;
        let allowed: Vec<_> = allowed.iter().map(|core| core.id).collect();
        let cpus = match &self.cores {
            None => vec![allowed.last().copied()],
            Some(Cores::Any) => vec![None],
            Some(Cores::Cpus(cpus)) => cpus.iter().copied().map(Some).collect(),
        };
        if let Some(cpu) = cpus.iter().flatten().find(|cpu| !allowed.contains(cpu)) {
            bail!(
                "CPU {cpu} is not among this process's, {allowed:?}; for an isolated CPU, start \
                 tercet under taskset or CPUAffinity="
            );
        }
        let poll = match self.poll {
            Poll::Busy => PollMode::Busy,
            Poll::Adaptive => PollMode::Adaptive { spin: self.spin.0 },
        };
        Ok(cpus
            .into_iter()
            .enumerate()
            .map(|(number, cpu)| CoreSettings { number, cpu, poll })
            .collect())
    }
}

impl ReplicaAddress {
    pub(crate) fn check(&self, process: &Config) -> Result<()> {
        ensure!(
            process.etcd.is_empty() || !matches!(self, Self::Local(_)),
            "no other relay can reach {self}; with etcd, give each replica a listener"
        );
        Ok(())
    }
}

impl VolumeConfig {
    pub(crate) fn check(&self, process: &Config, core_count: usize) -> Result<()> {
        self.replicas.iter().try_for_each(|address| address.check(process))?;
        let count = self.replicas.len();
        ensure!(
            (1..=MEMBERS_MAX).contains(&count),
            "it needs 1 to {MEMBERS_MAX} replicas, not {count}"
        );
        if let Some(address) = first_repeat(&self.replicas) {
            bail!("the replica {address} is listed twice");
        }
        if let Some(core) = self.core.filter(|&core| core >= core_count) {
            bail!("`core` is {core}, but it counts from 0 within `cores`, which has {core_count}");
        }
        self.check_settings()
    }

    /// Checks all that does not depend on where its copies are.
    pub(crate) fn check_settings(&self) -> Result<()> {
        check_admitted(&self.nvme_hosts, &self.allow)?;
        self.prefer.iter().try_for_each(|name| check_name("prefer", name))?;
        self.size.map_or(Ok(()), |size| check_volume_size(size.0))
    }
}
