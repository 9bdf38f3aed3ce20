//! What `status` says of a relay's volumes. It asks no core, so it answers whatever they do.

use std::rc::Rc;
use std::time::SystemTime;

use tercet_native::{Description, ReplicaDescription};
use tercet_protocol::{Cause, CheckReason, HEARTBEAT};

use super::environment::Peer;
use super::links::Link;
use super::scrub::Scrub;
use super::{Life, Relay, Term, slowest, snapshots};
use crate::catalog::{Phase, Settings, VolumeRecord};
use crate::config::{Iops, Rate, VolumeConfig, VolumeName};
use crate::status::{
    ByteRange, ClusterView, CoreStatus, EtcdStatus, Latencies, Latency, PendingDeletion,
    RepairStatus, ReplicaState, ReplicaStatus, SpaceStatus, VolumeState, VolumeStatus,
};
use crate::support::unix_ms;

const STOPPING: &str = "the process is stopping";

impl Relay {
    pub(crate) fn etcd_status(&self) -> Option<EtcdStatus> {
        self.etcd.as_ref().map(|etcd| etcd.status())
    }

    pub(crate) fn cluster_id(&self) -> Option<String> {
        self.catalog.borrow().cluster.map(|id| id.to_string())
    }

    pub(crate) fn pending_deletions(&self) -> Vec<PendingDeletion> {
        let catalog = self.catalog.borrow();
        let deleted = catalog
            .entries()
            .map(|entry| &entry.record)
            .filter(|record| matches!(record.phase, Phase::Deleted { .. }));
        let status = |record: &Rc<VolumeRecord>| PendingDeletion {
            name: record.name.to_string(),
            id: record.id.to_string(),
            replicas: record.spare_copies.iter().map(|copy| copy.address.to_string()).collect(),
        };
        deleted.map(status).collect()
    }

    /// The status of the volume with this label, apart from what only NVMe's front end knows.
    pub(crate) fn volume_status(&self, label: &VolumeName) -> Option<VolumeStatus> {
        let Ok(record) = self.find(label) else {
            return self.pending_status(self.configured(label)?);
        };
        let since = self.standby_since.borrow().get(&record.id).copied().unwrap_or(self.started);
        let status = VolumeStatus {
            id: Some(record.id.to_string()),
            size_bytes: Some(record.size_bytes),
            copies: record.copies,
            places: (record.replicas.iter())
                .map(|copy| copy.host.clone().unwrap_or_else(|| copy.address.to_string()))
                .collect(),
            thick: record.is_thick,
            restricted: record.is_restricted(),
            access_problem: self.access_problem(&record),
            filling: self.filling_status(&record),
            mirror: self.mirror_status(&record),
            importing: record.import.as_ref().map(|import| import.file.path.display().to_string()),
            ..self.idle_status(label, &record.settings, since)
        };
        Some(
            match (self.term(record.id).filter(|term| term.life.get() <= Life::OnCore), &self.etcd)
            {
                (Some(term), _) => self.term_status(&term, status),
                (None, etcd) => VolumeStatus {
                    state: if etcd.is_some() {
                        VolumeState::Standby
                    } else {
                        VolumeState::NoQuorum
                    },
                    reason: Some(self.why_standby(&record)),
                    served_by: etcd.as_ref().and_then(|etcd| etcd.server_of(record.id)),
                    cluster: etcd.as_ref().and_then(|etcd| etcd.view_of(record.id)),
                    scrub: Scrub::new(record.settings.scrub_every, [None, record.scrub])
                        .status(None),
                    ..status
                },
            },
        )
    }

    /// The status of a volume for which nothing runs here.
    fn idle_status(
        &self,
        label: &VolumeName,
        settings: &Settings,
        since: SystemTime,
    ) -> VolumeStatus {
        VolumeStatus {
            name: label.to_string(),
            id: None,
            state: VolumeState::NoQuorum,
            reason: None,
            since_unix_ms: unix_ms(since),
            served_by: None,
            cluster: None,
            members: 0,
            failures_tolerated: 0,
            epoch: 0,
            size_bytes: None,
            core: self.core_of(label),
            durability: settings.durability,
            copies: None,
            places: Vec::new(),
            thick: false,
            prefer: settings.prefer.clone(),
            repair_rate_bytes: settings.repair_rate.bytes_per_second(),
            full: false,
            lost_bytes: 0,
            lost_ranges: Vec::new(),
            damaged_chunks: 0,
            has_more_damage: false,
            scrub: Scrub::new(settings.scrub_every, [None, None]).status(None),
            snapshots: snapshots::idle_status(settings),
            reservation: None,
            importing: None,
            filling: None,
            mirror: None,
            bytes_read: 0,
            bytes_written: 0,
            cap_wait_ns: 0,
            latency_ns: Latencies::default(),
            slowest: Vec::new(),
            replicas: Vec::new(),
            nqn: None,
            nvme_hosts: settings.nvme_hosts.iter().map(|host| host.0.clone()).collect(),
            restricted: settings.is_restricted(),
            read_only: settings.read_only,
            single_writer: settings.single_writer,
            access_problem: None,
            iops: settings.iops.map(Iops::get),
            bandwidth_bytes: settings.bandwidth.map(Rate::bytes_per_second),
            nvme_controllers: Vec::new(),
            clients: Vec::new(),
        }
    }

    fn pending_status(&self, config: &VolumeConfig) -> Option<VolumeStatus> {
        let pending = self.pending.borrow().get(&config.name)?.clone();
        let (status, answers) = (
            self.idle_status(&config.name, &config.into(), self.started),
            pending.answers.borrow(),
        );
        if let Some(etcd) = self.etcd.as_ref().filter(|etcd| !etcd.is_settled()) {
            let reason = etcd.status().reason.map_or_else(
                || {
                    "etcd was found empty, so the relay waits for others that may know the volume"
                        .into()
                },
                |outage| format!("no relay can be elected without etcd: {outage}"),
            );
            return Some(VolumeStatus {
                state: VolumeState::Standby,
                reason: Some(reason),
                ..status
            });
        }
        let replica = |address: String| match answers.get(&address) {
            Some(Ok(())) => idle_replica(
                address,
                ReplicaState::Stale,
                "it waits for the other replicas",
                self.started,
            ),
            Some(Err(reason)) => idle_replica(address, ReplicaState::Down, reason, self.started),
            None => {
                idle_replica(address, ReplicaState::Down, "it has not answered yet", self.started)
            }
        };
        let waiting = || "it is being created or looked for, and too few replicas answer".into();
        Some(VolumeStatus {
            reason: Some(pending.obstacle.borrow().clone().unwrap_or_else(waiting)),
            replicas: config.replicas.iter().map(|address| replica(address.to_string())).collect(),
            ..status
        })
    }

    fn term_status(&self, term: &Term, idle: VolumeStatus) -> VolumeStatus {
        let (status, view) = (term.status.borrow().clone(), term.view());
        let status = status.as_ref();
        let state = status.map_or(VolumeState::NoQuorum, |status| status.state);
        let not_on_a_core =
            || Some(if self.runtime.is_stopping() { STOPPING } else { "it is starting" }.into());
        let damage = status.map(|status| status.damage.clone()).unwrap_or_default();
        VolumeStatus {
            state,
            reason: status.map_or_else(not_on_a_core, |status| status.reason.clone()),
            since_unix_ms: unix_ms(term.since.get()),
            served_by: self
                .etcd
                .as_ref()
                .filter(|_| state == VolumeState::Serving)
                .map(|etcd| etcd.name.clone()),
            members: view.as_ref().map_or(0, |view| view.members),
            failures_tolerated: view.as_ref().map_or(0, |view| view.failures_tolerated),
            cluster: view,
            epoch: status.map_or(0, |status| status.epoch.0),
            size_bytes: status.map(|status| status.size_bytes).or(idle.size_bytes),
            durability: term.durability(),
            repair_rate_bytes: term.repair_rate.get().bytes_per_second(),
            full: status.is_some_and(|status| status.is_full),
            lost_bytes: damage.lost_bytes,
            lost_ranges: damage
                .lost
                .iter()
                .map(|lost| ByteRange { offset: lost.start, length: lost.end - lost.start })
                .collect(),
            damaged_chunks: damage.chunks.len(),
            has_more_damage: damage.has_more || term.scrub.has_forgotten_damage.get(),
            scrub: term.scrub.status(status.and_then(|status| status.verified_bytes)),
            snapshots: term.snapshots_status(),
            reservation: term.snapshots().map(|table| (&table.reservations).into()),
            bytes_read: term.counters.bytes_read.get(),
            bytes_written: term.counters.bytes_written.get(),
            cap_wait_ns: term.counters.cap_wait_ns.get(),
            latency_ns: Latencies {
                read: Latency::of(&term.counters.read),
                write: Latency::of(&term.counters.write),
                flush: Latency::of(&term.counters.flush),
            },
            slowest: slowest::of(term),
            replicas: term.links().iter().map(|link| replica(self, term, link)).collect(),
            clients: term.clients.statuses(),
            ..idle
        }
    }
}

impl Term {
    /// The volume's health in brief. `None` until the core has reported.
    pub(super) fn view(&self) -> Option<ClusterView> {
        let (status, links) = (self.status.borrow(), self.links.borrow());
        let status = status.as_ref()?;
        let reports =
            || links.iter().filter_map(|link| Some((link, status.replicas.get(link.slot)?)));
        let current = || {
            reports().filter(|(link, replica)| {
                replica.is_member && self.replica_state(link) == ReplicaState::Current
            })
        };
        let (members, is_serving) = (status.members.len(), status.state == VolumeState::Serving);
        let current_members =
            current().filter(|(_, replica)| replica.oldest_write.is_none()).count();
        let has_concern = |replica: &tercet_protocol::ReplicaStatus| {
            replica.damaged_blocks > 0
                || replica.lost_snapshot_blocks > 0
                || replica.has_lost_snapshots
                || replica.is_full
                || replica.went_back
                || matches!(replica.dismissal, Some(Cause::Fork(_)))
                || matches!(replica.needs_check, Some(CheckReason::Damaged | CheckReason::Changed))
        };
        let damage = &status.damage;
        let is_damaged = damage.lost_bytes > 0
            || damage.has_more
            || !damage.chunks.is_empty()
            || self.scrub.has_forgotten_damage.get();
        let is_unsound = current_members < members
            || is_damaged
            || status.is_full
            || self.snapshot_work.has_failed_schedule()
            || self.record().import.is_some()
            || self.record().clone_source().is_some()
            || reports().any(|(_, replica)| has_concern(replica));
        Some(ClusterView {
            state: status.state,
            reason: status.reason.clone(),
            degraded: is_serving && is_unsound,
            members,
            current_members,
            failures_tolerated: if is_serving {
                current().count().saturating_sub(members / 2 + 1)
            } else {
                0
            },
        })
    }

    /// What a benchmark notes of the volume that it measures.
    pub(crate) fn describe(&self) -> Description {
        let CoreStatus { poll, cpu, .. } = CoreStatus::of(&self.runtime.cores[self.core()]);
        let replica = |link: &Rc<Link>| ReplicaDescription {
            provider: match &link.peer {
                Peer::Remote(address) if !link.is_own.get() => address.provider().into(),
                _ => "local".into(),
            },
            store: link.store.borrow().clone(),
            state: self.replica_state(link),
            is_stalled: self
                .report_of(link)
                .is_some_and(|replica| replica.oldest_write >= Some(HEARTBEAT)),
            disconnections: link.disconnections.get(),
        };
        Description {
            volume: self.name.to_string(),
            durability: self.durability(),
            poll,
            cpu,
            replicas: self.links().iter().map(replica).collect(),
        }
    }
}

/// A replica of a volume that has no term yet.
fn idle_replica(
    address: String,
    state: ReplicaState,
    reason: &str,
    since: SystemTime,
) -> ReplicaStatus {
    ReplicaStatus {
        address,
        id: None,
        state,
        since_unix_ms: unix_ms(since),
        member: true,
        lag_writes: 0,
        repair_bytes_copied: 0,
        reason: Some(reason.into()),
        oldest_write_ms: None,
        repair: None,
        bad_reads: 0,
        bad_blocks: 0,
        mended_blocks: 0,
        damaged_blocks: 0,
        lost_snapshot_blocks: 0,
        has_lost_snapshots: false,
        needs_check: None,
        full: false,
        went_back: false,
        forked: false,
        rollbacks: 0,
        image_changes: 0,
        space: None,
        encrypted: None,
        disconnections: 0,
        latency_ns: Latency::default(),
        disk_ns: Latency::default(),
        network_ns: Latency::default(),
    }
}

fn replica(relay: &Relay, term: &Term, link: &Link) -> ReplicaStatus {
    let (reported, state) = (term.report_of(link), term.replica_state(link));
    let (reported, counters) = (reported.as_ref(), &term.counters.links[link.slot]);
    let is_out = matches!(state, ReplicaState::Stale | ReplicaState::Down);
    // One that is connected again while the others serve has yet to store its promise, which a
    // hung disk holds up. So its last trouble still stands.
    let trouble = if state == ReplicaState::Stale && term.is_in(VolumeState::Serving) {
        link.trouble.borrow().clone()
    } else {
        link.present_trouble()
    };
    let untroubled = match state {
        _ if term.runtime.is_stopping() => STOPPING,
        ReplicaState::Down => "it has not answered yet",
        _ if term.is_in(VolumeState::Serving) => "it has connected, and has not reported yet",
        _ => "it waits for the volume to recover",
    };
    let record = term.record();
    let (answered, last_member) =
        (reported.and_then(|replica| replica.replica), record.id_at(&link.address));
    let are_members_known = term.reported(|status| !status.members.is_empty()) == Some(true);
    ReplicaStatus {
        address: link.address.to_string(),
        id: answered.or(last_member).map(|id| id.to_string()),
        state,
        since_unix_ms: unix_ms(link.since.get()),
        // An address at which nobody has answered is taken for a member's.
        member: match reported.filter(|_| answered.is_some() && are_members_known) {
            Some(replica) => replica.is_member,
            None => record.joining != Some(link.address.absolute()),
        },
        lag_writes: counters.lag_writes.get(),
        repair_bytes_copied: reported.map_or(0, |replica| replica.repair_bytes_copied),
        reason: is_out.then(|| trouble.unwrap_or_else(|| untroubled.into())),
        oldest_write_ms: reported
            .and_then(|replica| replica.oldest_write)
            .map(|age| age.as_millis() as u64),
        repair: reported.and_then(|replica| replica.repair).map(|repair| RepairStatus {
            bytes_done: repair.bytes_done,
            bytes_total: repair.bytes_total,
            seconds_left: repair.time_left.map(|left| left.as_secs_f64().ceil() as u64),
        }),
        bad_reads: reported.map_or(0, |replica| replica.bad_reads),
        bad_blocks: reported.map_or(0, |replica| replica.bad_blocks),
        mended_blocks: reported.map_or(0, |replica| replica.mended_blocks),
        damaged_blocks: reported.map_or(0, |replica| replica.damaged_blocks),
        lost_snapshot_blocks: reported.map_or(0, |replica| replica.lost_snapshot_blocks),
        has_lost_snapshots: reported.is_some_and(|replica| replica.has_lost_snapshots),
        needs_check: reported.and_then(|replica| replica.needs_check),
        full: reported.is_some_and(|replica| replica.is_full),
        went_back: reported.is_some_and(|replica| replica.went_back),
        forked: reported.is_some_and(|replica| matches!(replica.dismissal, Some(Cause::Fork(_)))),
        rollbacks: link.rollbacks.get(),
        image_changes: link.image_changes.get(),
        encrypted: relay.is_encrypted(&link.address),
        space: SpaceStatus::of(counters.space()),
        disconnections: link.disconnections.get(),
        latency_ns: Latency::of(&counters.latency),
        disk_ns: Latency::of(&counters.disk),
        network_ns: Latency::of(&counters.network),
    }
}
