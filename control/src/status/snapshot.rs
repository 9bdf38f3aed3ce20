//! Fills in a status from what the cores have reported. It asks none of them, so it answers whatever
//! they do.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;
use tercet_frontend::nvme::nqn_of;
use tercet_protocol::{Cause, Space};

use super::{
    ByteRange, CoreStatus, ImageStatus, Latencies, Latency, RepairStatus, ReplicaState,
    ReplicaStatus, SpaceStatus, Status, VolumeState, VolumeStatus, slowest,
};
use crate::config::VolumeName;
use crate::failover;
use crate::images::Image;
use crate::links::Link;
use crate::node::Node;
use crate::scrub::Scrub;
use crate::volume::Volume;

/// A relay tries a failed disk again every 5 s at the least.
const FAULT_SHOWN_FOR: Duration = Duration::from_secs(15);
const MISSING: &str = "its image or its metadata has been removed or replaced; put the same \
                       file back, or restart this replica and replace the member";
const STOPPING: &str = "the process is stopping";

/// A state as the JSON spells it.
pub fn word(state: impl Serialize) -> String {
    serde_json::to_value(state)
        .ok()
        .and_then(|word| word.as_str().map(Into::into))
        .expect("a state is a string")
}

pub(crate) fn unix_ms(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

impl Status {
    pub(crate) fn of(node: &Node) -> Self {
        let volume = |name: &VolumeName| match node.open_volume(name) {
            Ok(volume) => relayed(node, &volume),
            Err(reason) => standby(node, name, reason),
        };
        Self {
            volumes: node.names().iter().map(volume).collect(),
            images: node.images.borrow().values().map(|open| image(open)).collect(),
            cores: node.cores.iter().map(CoreStatus::of).collect(),
            etcd: node.has_etcd().then(|| node.failover.status()),
        }
    }
}

fn space(Space { used, promised, free, capacity }: Space) -> Option<SpaceStatus> {
    (capacity > 0).then_some(SpaceStatus {
        used_bytes: used,
        promised_bytes: promised,
        free_bytes: free,
        capacity_bytes: capacity,
    })
}

fn image(image: &Image) -> ImageStatus {
    let (condition, load) = (image.room.condition(), image.counters.load());
    let recent = image.fault.borrow().clone().filter(|(at, _)| at.elapsed() < FAULT_SHOWN_FOR);
    ImageStatus {
        volume: image.volume.to_string(),
        path: image.path.clone(),
        store: image.store.name().into(),
        fault: condition.is_missing.then(|| MISSING.into()).or(recent.map(|(_, text)| text)),
        full: image.room.is_full(),
        space: space(condition.space),
        core: image.core,
        reads: load.reads,
        writes: load.writes,
        bytes_read: load.bytes_read,
        bytes_written: load.bytes_written,
        log_records: image.counters.log_records.get(),
        syncs: image.counters.syncs.get(),
    }
}

fn nqn(node: &Node, name: &VolumeName) -> Option<String> {
    (!node.config.nvme.is_empty()).then(|| nqn_of(name.as_str()))
}

fn nvme_hosts(node: &Node, name: &VolumeName) -> Vec<String> {
    let config = node.known(name).config(node.configured(name));
    config.into_iter().flat_map(|config| config.nvme_hosts).map(|host| host.0).collect()
}

fn standby(node: &Node, name: &VolumeName, reason: String) -> VolumeStatus {
    let (known, failover) = (node.known(name), &node.failover);
    let config = known.config(node.configured(name));
    let since = failover.standby_since.borrow().get(name).copied().unwrap_or(failover.started);
    let period = config.as_ref().map(|config| config.scrub_every).unwrap_or_default();
    VolumeStatus {
        name: name.to_string(),
        state: if node.has_etcd() { VolumeState::Standby } else { VolumeState::NoQuorum },
        reason: Some(reason),
        since_unix_ms: unix_ms(since),
        served_by: failover::server_of(node, name),
        members: 0,
        failures_tolerated: 0,
        epoch: 0,
        size_bytes: known.identity.map(|identity| identity.size_bytes),
        core: node.core_of(name),
        durability: config.as_ref().and_then(|config| config.durability).unwrap_or_default(),
        repair_rate_bytes: config
            .map(|config| config.repair_rate)
            .unwrap_or_default()
            .bytes_per_second(),
        full: false,
        lost_bytes: 0,
        lost_ranges: Vec::new(),
        damaged_chunks: 0,
        has_more_damage: false,
        scrub: Scrub::new(period, [None, known.scrub]).status(None),
        bytes_read: 0,
        bytes_written: 0,
        latency_ns: Latencies::default(),
        slowest: Vec::new(),
        replicas: Vec::new(),
        nqn: nqn(node, name),
        nvme_hosts: nvme_hosts(node, name),
        nvme_controllers: node.nvme.controllers_of(name),
    }
}

fn relayed(node: &Node, volume: &Volume) -> VolumeStatus {
    let (status, links) = (volume.status.borrow().clone(), volume.links());
    let status = status.as_ref();
    let not_on_a_core = || match volume.obstacle.borrow().clone() {
        _ if node.is_stopping.get() => STOPPING.into(),
        Some(obstacle) => obstacle,
        None => "it is being created or looked for, and too few replicas answer".into(),
    };
    let state = status.map_or(VolumeState::NoQuorum, |status| status.state);
    let members = status.map_or(0, |status| status.members.len());
    let current = links.iter().filter(|link| volume.is_current_member(link)).count();
    let damage = status.map(|status| status.damage.clone()).unwrap_or_default();
    let lost = damage.lost.iter();
    let stored_size = || Some(volume.identity(node)?.size_bytes);
    VolumeStatus {
        name: volume.name().to_string(),
        state,
        reason: status.map_or_else(|| Some(not_on_a_core()), |status| status.reason.clone()),
        since_unix_ms: unix_ms(volume.since.get()),
        served_by: (node.has_etcd() && state == VolumeState::Serving)
            .then(|| node.failover.name.clone()),
        members,
        failures_tolerated: if state == VolumeState::Serving {
            current.saturating_sub(members / 2 + 1)
        } else {
            0
        },
        epoch: status.map_or(0, |status| status.epoch.0),
        size_bytes: status.map(|status| status.size_bytes).or_else(stored_size),
        core: volume.core,
        durability: volume.config.durability(),
        repair_rate_bytes: volume.repair_rate.get().bytes_per_second(),
        full: status.is_some_and(|status| status.is_full),
        lost_bytes: damage.lost_bytes,
        lost_ranges: lost
            .map(|lost| ByteRange { offset: lost.start, length: lost.end - lost.start })
            .collect(),
        damaged_chunks: damage.chunks.len(),
        has_more_damage: damage.has_more || volume.scrub.has_forgotten_damage.get(),
        scrub: volume.scrub.status(status.and_then(|status| status.verified_bytes)),
        bytes_read: volume.counters.bytes_read.get(),
        bytes_written: volume.counters.bytes_written.get(),
        latency_ns: Latencies {
            read: Latency::of(&volume.counters.read),
            write: Latency::of(&volume.counters.write),
            flush: Latency::of(&volume.counters.flush),
        },
        slowest: slowest::of(volume),
        replicas: links.iter().map(|link| replica(node, volume, link)).collect(),
        nqn: nqn(node, volume.name()),
        nvme_hosts: nvme_hosts(node, volume.name()),
        nvme_controllers: node.nvme.controllers_of(volume.name()),
    }
}

fn replica(node: &Node, volume: &Volume, link: &Link) -> ReplicaStatus {
    let (reported, state) = (volume.report_of(link), volume.replica_state(link));
    let (reported, counters) = (reported.as_ref(), &volume.counters.links[link.slot]);
    let is_out = matches!(state, ReplicaState::Stale | ReplicaState::Down);
    // One that is connected again while the others serve has yet to store its promise, which a
    // hung disk holds up. So its last trouble still stands.
    let trouble = if state == ReplicaState::Stale && volume.is_in(VolumeState::Serving) {
        link.trouble.borrow().clone()
    } else {
        link.present_trouble()
    };
    let untroubled = match state {
        _ if node.is_stopping.get() => STOPPING,
        ReplicaState::Down => "it has not answered yet",
        _ if volume.is_in(VolumeState::Serving) => "it has connected, and has not reported yet",
        _ => "it waits for the volume to recover",
    };
    let edits = volume.known(node).edits;
    let (answered, last_member) =
        (reported.and_then(|replica| replica.replica), edits.id_at(&link.address));
    let are_members_known = volume.reported(|status| !status.members.is_empty()) == Some(true);
    ReplicaStatus {
        address: link.address.to_string(),
        id: answered.or(last_member).map(|id| id.to_string()),
        state,
        since_unix_ms: unix_ms(link.since.get()),
        // An address at which nobody has answered is taken for a member's.
        member: match reported.filter(|_| answered.is_some() && are_members_known) {
            Some(replica) => replica.is_member,
            None => edits.joining != Some(link.address.absolute()),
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
        needs_check: reported.and_then(|replica| replica.needs_check),
        full: reported.is_some_and(|replica| replica.is_full),
        went_back: reported.is_some_and(|replica| replica.went_back),
        forked: reported.is_some_and(|replica| matches!(replica.dismissal, Some(Cause::Fork(_)))),
        rollbacks: link.rollbacks.get(),
        image_changes: link.image_changes.get(),
        space: space(counters.space()),
        disconnections: link.disconnections.get(),
        latency_ns: Latency::of(&counters.latency),
        disk_ns: Latency::of(&counters.disk),
        network_ns: Latency::of(&counters.network),
    }
}
