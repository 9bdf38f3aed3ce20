//! Gathers a status a few volumes at a time, so that leases are renewed in between.

use std::cmp::Reverse;
use std::time::SystemTime;

use anyhow::Result;

use super::Parts;
use crate::config::{ReplicaAddress, VolumeName};
use crate::status::{CertificateStatus, CoreStatus, Health, Query, Status, Summary, VolumeStatus};
use crate::support::refusal::require;
use crate::support::unix_ms;

/// The volumes that are looked at before other tasks get a turn.
const SLICE: usize = 64;

impl Parts {
    /// All of the status at once, which holds the control thread for as long as it takes.
    pub(crate) fn status(&self) -> Status {
        let labels = self.relay.labels();
        let volumes = labels.iter().filter_map(|label| self.volume_status(label)).collect();
        Status { volumes, ..self.status_without_volumes(&Query::default()) }
    }

    /// What `tercet status` gets: a snapshot, after a fresh look at the replicas' directories.
    pub(crate) async fn answer_status(&self, query: &Query) -> Result<Status> {
        self.replicas.list_copies().await;
        let status = self.snapshot(query).await;
        if let Some(name) = &query.volume {
            let count = status.summary().all.total()
                + status.images.len()
                + status.closed_copies.len()
                + status.pending_deletions.len();
            require!(count > 0, NoSuchVolume, "this process has no volume named {name}");
        }
        Ok(status)
    }

    /// The volumes keep the order of their labels, whichever of them the query picks.
    pub(crate) async fn snapshot(&self, query: &Query) -> Status {
        let mut status = self.status_without_volumes(query);
        let mut labels = match &query.volume {
            Some(name) => name.parse().into_iter().filter(|it| self.relay.has_label(it)).collect(),
            None => self.relay.labels(),
        };
        labels.retain(|label| query.admits_name(label.as_str()));
        let host = query.host.as_ref().map(|wanted| self.address_of_host(wanted));
        let is_on_host = |label: &&VolumeName| {
            host.as_ref().is_none_or(|host| {
                let record = self.relay.find(label);
                record.is_ok_and(|record| record.addresses().any(|it| Some(it) == host.as_ref()))
            })
        };
        let (mut summary, mut listed) = (Summary::default(), Shortlist::new(query.limit));
        for slice in labels.chunks(SLICE) {
            let volumes = slice.iter().filter(is_on_host).filter_map(|it| self.volume_status(it));
            for volume in volumes {
                if query.served_by.is_some() && volume.served_by != query.served_by {
                    continue;
                }
                summary.add(&volume);
                if !query.unhealthy || Health::of_volume(&volume) != Health::Healthy {
                    listed.offer(volume);
                }
            }
            tokio::task::yield_now().await;
        }
        status.volumes = listed.finish();
        status.summary = (query.unhealthy || query.limit.is_some()).then_some(summary);
        status
    }

    pub(crate) fn volume_status(&self, label: &VolumeName) -> Option<VolumeStatus> {
        let mut status = self.relay.volume_status(label)?;
        self.nvme.fill_status(label, &mut status);
        Some(status)
    }

    fn address_of_host(&self, name_or_address: &str) -> Option<ReplicaAddress> {
        let hosts = self.relay.host_statuses();
        let named = hosts.iter().find(|host| host.name == name_or_address);
        let address = named.map_or(name_or_address, |host| &host.address);
        address.parse().ok().as_ref().map(ReplicaAddress::absolute)
    }

    fn certificate_statuses(&self) -> Vec<CertificateStatus> {
        let credentials = self.runtime.credentials();
        let statuses = credentials.certificates.files.iter().map(|file| CertificateStatus {
            key: file.key.into(),
            path: file.path.display().to_string(),
            expires_unix_ms: unix_ms(file.validity.until),
        });
        statuses.collect()
    }

    fn status_without_volumes(&self, query: &Query) -> Status {
        let mut status = Status {
            volumes: Vec::new(),
            images: self.replicas.statuses(),
            closed_copies: self.replicas.closed_copies(),
            pending_deletions: self.relay.pending_deletions(),
            cluster_id: self.relay.cluster_id(),
            cores: self.runtime.cores.iter().map(CoreStatus::of).collect(),
            hosts: if query.volume.is_some() { Vec::new() } else { self.relay.host_statuses() },
            registration: self.registered.get().map(|host| host.status()),
            etcd: self.relay.etcd_status(),
            certificates: self.certificate_statuses(),
            summary: None,
        };
        status.images.retain(|image| query.admits_name(&image.volume));
        status.closed_copies.retain(|copy| query.admits_name(&copy.volume));
        status.pending_deletions.retain(|deletion| query.admits_name(&deletion.name));
        status
    }
}

/// Keeps the most interesting of the volumes that it is offered, without holding them all.
struct Shortlist {
    limit: usize,
    /// In the order in which they were offered.
    volumes: Vec<VolumeStatus>,
}

impl Shortlist {
    fn new(limit: Option<u16>) -> Self {
        Self { limit: limit.map_or(usize::MAX, usize::from), volumes: Vec::new() }
    }

    fn offer(&mut self, volume: VolumeStatus) {
        self.volumes.push(volume);
        if self.volumes.len() > self.limit.saturating_mul(2).max(SLICE) {
            keep_most_interesting(&mut self.volumes, self.limit);
        }
    }

    fn finish(mut self) -> Vec<VolumeStatus> {
        keep_most_interesting(&mut self.volumes, self.limit);
        self.volumes
    }
}

/// Keeps their order. Of equals, the earlier stay.
pub(super) fn keep_most_interesting(volumes: &mut Vec<VolumeStatus>, count: usize) {
    if volumes.len() <= count {
        return;
    }
    let now = unix_ms(SystemTime::now());
    let mut order: Vec<_> = (0..volumes.len()).collect();
    order.sort_by_cached_key(|&index| Reverse(volumes[index].interest(now)));
    let mut is_kept = vec![false; volumes.len()];
    order[..count].iter().for_each(|&index| is_kept[index] = true);
    let mut is_kept = is_kept.into_iter();
    volumes.retain(|_| is_kept.next() == Some(true));
}
