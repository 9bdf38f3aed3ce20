//! What `tercet doctor` examines. It changes nothing, here or on a peer.

mod cpus;
mod devices;
mod etcd;
mod kernel;
mod machine;
mod names;
mod nvme;
mod peers;
mod rdma;
#[cfg(test)]
mod tests;

use anyhow::Result;
use serde::Serialize;
use std::collections::HashSet;
use tercet_fabric::Address;
use tercet_memory::CLIENT_POOL_BYTES;

use crate::admin::query_status;
use crate::config::{Config, Cores, NvmeAddress, ReplicaAddress, VolumeName};
use crate::relay::known_replicas;
use crate::status::VolumeStatus;
use machine::Machine;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// Something works, but more slowly or less safely than it could.
    Warning,
    /// Something that was asked for cannot work.
    Error,
}

/// The result of one check. Its field names are the JSON's, and so a promise to users.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    pub check: &'static str,
    pub found: String,
    /// `None` only if it is ok.
    pub fix: Option<String>,
}

/// The name of a check.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn ok(self, found: impl Into<String>) -> Finding {
        Finding { level: Level::Ok, check: self.0, found: found.into(), fix: None }
    }

    fn warning(self, found: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.fault(false, found, fix)
    }

    fn error(self, found: impl Into<String>, fix: impl Into<String>) -> Finding {
        self.fault(true, found, fix)
    }

    fn fault(self, is_error: bool, found: impl Into<String>, fix: impl Into<String>) -> Finding {
        let level = if is_error { Level::Error } else { Level::Warning };
        Finding { level, check: self.0, found: found.into(), fix: Some(fix.into()) }
    }
}

/// What a config asks of its host.
struct Needs<'a> {
    config: &'a Config,
    volumes: Vec<(VolumeName, Vec<ReplicaAddress>)>,
    /// A replica learns of its volumes from relays, so this may be too few.
    images: usize,
    is_running: bool,
}

impl<'a> Needs<'a> {
    fn of(config: &'a Config) -> Self {
        let volumes: Vec<_> = (config.volumes.iter())
            .map(|volume| (volume.name.clone(), volume.replicas.clone()))
            .collect();
        let addresses = volumes.iter().flat_map(|(_, addresses)| addresses);
        let local = addresses.filter(|address| matches!(address, ReplicaAddress::Local(_))).count();
        let listened = config.replicas.iter().map(|replica| replica.devices.len().max(1));
        Self { config, volumes, images: local + listened.sum::<usize>(), is_running: false }
    }

    /// Commands may have changed the volumes and members of a running process since its config.
    fn ask_the_process(&mut self) {
        let dir = Some(&self.config.dir).filter(|dir| !dir.as_os_str().is_empty());
        let Some(status) = dir.and_then(|dir| query_status(dir).ok()) else { return };
        let known = known_replicas(&self.config.dir);
        let volume = |volume: &VolumeStatus| {
            let name: VolumeName = volume.name.parse().ok()?;
            let addresses = match &volume.replicas[..] {
                // A standby has no links, but will need them all.
                [] => {
                    let configured = self.config.volumes.iter().find(|volume| volume.name == name);
                    known.get(&name).or(configured.map(|volume| &volume.replicas))?.clone()
                }
                replicas => replicas.iter().flat_map(|replica| replica.address.parse()).collect(),
            };
            Some((name, addresses))
        };
        self.volumes = status.volumes.iter().filter_map(volume).collect();
        self.images = self.images.max(status.images.len());
        self.is_running = true;
    }

    fn core_count(&self) -> usize {
        if let Some(Cores::Cpus(cpus)) = &self.config.cores { cpus.len() } else { 1 }
    }

    /// The size of each core's stock of buffers. A core that gets no volume has none.
    fn stocks(&self) -> impl Iterator<Item = u64> {
        let names = if self.volumes.is_empty() { self.images.max(1) } else { self.volumes.len() };
        std::iter::repeat_n(
            self.config.share_size().stock_bytes() as u64,
            self.core_count().min(names),
        )
    }

    /// The size of each piece of memory that may be registered.
    fn pools(&self) -> Vec<u64> {
        let lobbies = if self.config.nvme.is_empty() { 0 } else { self.core_count() };
        self.stocks().chain(std::iter::repeat_n(CLIENT_POOL_BYTES as u64, lobbies)).collect()
    }

    /// NVMe over RDMA registers the stocks a second time, which counts twice, and the reserve of each
    /// volume that it serves. So does each connection to an RDMA replica, with its own reserve.
    fn locked_bytes(&self) -> u64 {
        let has_nvme = self.config.has_nvme_over_rdma();
        let addresses = self.volumes.iter().flat_map(|(_, addresses)| addresses);
        let peers: HashSet<_> = (addresses.filter_map(|address| match address {
            ReplicaAddress::Fabric(Address::Rdma(place)) => Some(place),
            _ => None,
        }))
        .collect();
        let reserves =
            peers.len() * self.stocks().count() + usize::from(has_nvme) * self.volumes.len();
        let reserves = (reserves * self.config.share_size().reserve_bytes()) as u64;
        self.pools().into_iter().chain(self.stocks().filter(|_| has_nvme)).sum::<u64>() + reserves
    }

    fn listeners(&self) -> Vec<Address> {
        let nvme = self.config.nvme.iter().map(NvmeAddress::to_address);
        self.config.fabric_listeners().into_iter().chain(nvme).collect()
    }

    fn uses_rdma(&self) -> bool {
        let mut replicas = self.volumes.iter().flat_map(|(_, addresses)| addresses);
        self.listeners().iter().any(|address| matches!(address, Address::Rdma(_)))
            || replicas.any(|address| matches!(address, ReplicaAddress::Fabric(Address::Rdma(_))))
    }
}

/// What `serve --check` would say.
pub fn examine_config(config: &Config) -> Vec<Finding> {
    let (check, problems) = (Check("config"), config.problems());
    if problems.is_empty() {
        return vec![check.ok("it is valid")];
    }
    let fix = "mend that, and confirm it with `tercet serve --check`";
    problems.iter().map(|problem| check.error(format!("{problem:#}"), fix)).collect()
}

/// Examines this host as this process sees it, and then the peers.
pub fn examine(config: &Config) -> Result<Vec<Finding>> {
    let mut needs = Needs::of(config);
    needs.ask_the_process();
    let uring_error = tercet_store::probe_uring().err().map(|cause| cause.to_string());
    let mut findings = examine_machine(&Machine::at("/", uring_error), &needs);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    findings.extend(tokio::task::LocalSet::new().block_on(&runtime, peers::examine(&needs)));
    findings.extend(runtime.block_on(names::examine(&needs)));
    // A name lookup that hangs is not waited for.
    runtime.shutdown_background();
    Ok(findings)
}

fn examine_machine(machine: &Machine, needs: &Needs<'_>) -> Vec<Finding> {
    [rdma::examine, kernel::examine, cpus::examine, nvme::examine, devices::examine]
        .iter()
        .flat_map(|examine| examine(machine, needs))
        .collect()
}
