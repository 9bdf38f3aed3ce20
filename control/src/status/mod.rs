//! The answer to `tercet status`. Its field names are the JSON's, and so a promise to users.

mod counters;

use serde::{Deserialize, Serialize};
use tercet_protocol::Durability;
pub use tercet_protocol::{ReplicaState, VolumeState};

use crate::node::Node;
use crate::volume::Volume;
pub use counters::{CoreStatus, HardwareCount, Latency, Stalls};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    /// Those that this process relays.
    pub volumes: Vec<VolumeStatus>,
    /// Those that it keeps as a replica, once a relay has opened them.
    pub images: Vec<ImageStatus>,
    pub cores: Vec<CoreStatus>,
    /// `None` if it is not configured.
    pub etcd: Option<EtcdStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EtcdStatus {
    /// Without it, volumes go on but cannot fail over.
    pub connected: bool,
    /// Why it is not.
    pub reason: Option<String>,
    /// The names of the relays that it last knew, this one included.
    pub relays: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct VolumeStatus {
    pub name: String,
    pub state: VolumeState,
    /// Why it is not serving.
    pub reason: Option<String>,
    /// When it entered that state.
    pub since_unix_ms: u64,
    /// The relay that etcd has elected for it, if there is one.
    pub served_by: Option<String>,
    /// 0 until a replica has said, and on a standby.
    pub members: usize,
    /// How many more members can fail while it goes on serving. 0 if it does not serve.
    pub failures_tolerated: usize,
    pub epoch: u64,
    /// `None` until the volume is created or found.
    pub size_bytes: Option<u64>,
    pub core: usize,
    pub durability: Durability,
    pub repair_rate_bytes: u64,
    pub replicas: Vec<ReplicaStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReplicaStatus {
    pub address: String,
    /// Of the replica that answered there last.
    pub id: Option<String>,
    pub state: ReplicaState,
    /// When it entered that state.
    pub since_unix_ms: u64,
    /// False while it is being added, and for a stranger.
    pub member: bool,
    /// The writes of this run that it is not known to have. Up to 250 ms old.
    pub lag_writes: u64,
    pub repair_bytes_copied: u64,
    /// Why it is stale or down.
    pub reason: Option<String>,
    /// The age of the oldest write that it has not applied, if it has stood still.
    pub oldest_write_ms: Option<u64>,
    pub repair: Option<RepairStatus>,
    /// How often its connection has ended.
    pub disconnections: u64,
    /// From a write's arrival at the relay until this replica has confirmed it.
    pub latency_ns: Latency,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RepairStatus {
    pub bytes_done: u64,
    /// To compare or copy. It grows until all stamps are compared.
    pub bytes_total: u64,
    pub seconds_left: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ImageStatus {
    pub volume: String,
    pub path: String,
    pub store: String,
    pub core: usize,
}

impl Status {
    /// From what the cores have reported. It asks none of them, so it answers whatever they do.
    pub(crate) fn of(node: &Node) -> Self {
        let images = node.images.borrow();
        let images = images.iter().map(|image| ImageStatus {
            volume: image.volume.to_string(),
            path: image.path.clone(),
            store: image.store.name().into(),
            core: image.core,
        });
        Self {
            volumes: node
                .volumes
                .iter()
                .map(|volume| VolumeStatus::of(volume, node.is_stopping.get()))
                .collect(),
            images: images.collect(),
            cores: node.cores.iter().map(CoreStatus::of).collect(),
            etcd: None,
        }
    }
}

impl VolumeStatus {
    fn of(volume: &Volume, is_stopping: bool) -> Self {
        let status = volume.status.borrow();
        let replica = |(link, address): (usize, _)| {
            let reported = status.as_ref().map(|status| &status.replicas[link]);
            let state = volume.replica_state(link);
            let is_out = matches!(state, ReplicaState::Stale | ReplicaState::Down);
            let trouble = volume.links[link].trouble.borrow().clone();
            let untroubled = match state {
                _ if is_stopping => "the process is stopping",
                ReplicaState::Down => "it has not answered yet",
                _ => "it waits for the volume to recover",
            };
            let oldest_write = reported.and_then(|replica| replica.oldest_write);
            ReplicaStatus {
                address: ToString::to_string(address),
                id: reported.and_then(|replica| replica.replica).map(|id| id.to_string()),
                state,
                since_unix_ms: 0,
                member: true,
                lag_writes: volume.counters[link].lag_writes.get(),
                repair_bytes_copied: reported.map_or(0, |replica| replica.repair_bytes_copied),
                reason: is_out.then(|| trouble.unwrap_or_else(|| untroubled.into())),
                oldest_write_ms: oldest_write.map(|age| age.as_millis() as u64),
                repair: reported.and_then(|replica| replica.repair).map(|repair| RepairStatus {
                    bytes_done: repair.bytes_done,
                    bytes_total: repair.bytes_total,
                    seconds_left: repair.time_left.map(|left| left.as_secs_f64().ceil() as u64),
                }),
                disconnections: volume.links[link].disconnections.get(),
                latency_ns: Latency::of(&volume.counters[link].latency),
            }
        };
        let not_on_a_core = if is_stopping {
            "the process is stopping"
        } else {
            "it is being created or looked for, and too few replicas answer"
        };
        Self {
            name: volume.config.name.to_string(),
            state: status.as_ref().map_or(VolumeState::NoQuorum, |status| status.state),
            reason: status
                .as_ref()
                .map_or(Some(not_on_a_core.into()), |status| status.reason.clone()),
            since_unix_ms: 0,
            served_by: None,
            members: volume.links.len(),
            failures_tolerated: (0..volume.links.len())
                .filter(|&link| volume.replica_state(link) == ReplicaState::Current)
                .count()
                .saturating_sub(volume.links.len() / 2 + 1),
            epoch: status.as_ref().map_or(0, |status| status.epoch.0),
            size_bytes: volume.identity.get().map(|identity| identity.size_bytes),
            core: volume.core,
            durability: volume.config.durability,
            repair_rate_bytes: volume.repair_rate.get().bytes_per_second(),
            replicas: volume.config.replicas.iter().enumerate().map(replica).collect(),
        }
    }
}
