//! The answer to `tercet status`. Its field names are the JSON's, and so a promise to users.

mod access;
mod counters;
mod health;
mod hosts;
mod query;
mod reservations;
pub(crate) mod schema;
mod snapshots;
mod transfers;
pub mod verification;

use serde::{Deserialize, Serialize};
pub use tercet_protocol::{CheckReason, ReplicaState, VolumeState};
use tercet_protocol::{Durability, RequestKind, Space};
use utoipa::ToSchema;

pub use crate::support::word;
pub use access::{AccessStatus, GrantStatus};
pub use counters::{CoreStatus, HardwareCount, Latencies, Latency, Stalls};
pub use health::{Counts, Health, Summary};
pub use hosts::{HostState, HostStatus, RegistrationStatus};
pub use query::{Query, StatusRequest};
pub use reservations::{RegistrantStatus, ReservationStatus};
pub use snapshots::{ImageMode, Maker, RollbackStatus, SnapshotStatus, SnapshotsStatus};
pub use transfers::{FillingStatus, MirrorRole, MirrorStatus};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Status {
    /// The volumes that this process serves or stands by for.
    pub volumes: Vec<VolumeStatus>,
    /// The copies that it keeps as a replica, and that a relay has opened.
    pub images: Vec<ImageStatus>,
    /// The copies in its directories that no relay has open, such as those of former members.
    pub closed_copies: Vec<ClosedCopy>,
    /// Deleted volumes of which some copy has not been removed yet.
    pub pending_deletions: Vec<PendingDeletion>,
    /// `None` until a relay has a volume, and in a process that only keeps replicas.
    pub cluster_id: Option<String>,
    pub cores: Vec<CoreStatus>,
    /// The replica hosts that have registered in etcd, as a relay sees them.
    pub hosts: Vec<HostStatus>,
    /// `None` unless this process is a host.
    pub registration: Option<RegistrationStatus>,
    /// `None` unless this process is a relay with etcd.
    pub etcd: Option<EtcdStatus>,
    /// The files with certificates that this process has read.
    #[serde(default)]
    pub certificates: Vec<CertificateStatus>,
    /// Counts the volumes, listed or not. It is there only if the list may leave some out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<Summary>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CertificateStatus {
    /// The config key that names the file.
    pub key: String,
    pub path: String,
    /// When the first certificate of a chain expires, or the last of a file of authorities.
    pub expires_unix_ms: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct EtcdStatus {
    /// Whether etcd is connected. Without it, volumes go on, and failover is limited.
    pub connected: bool,
    /// Why etcd is not connected.
    pub reason: Option<String>,
    /// The names of the relays that it last knew, this one included.
    pub relays: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct VolumeStatus {
    pub name: String,
    /// `None` until the volume is created or found.
    pub id: Option<String>,
    #[schema(value_type = schema::VolumeState)]
    pub state: VolumeState,
    /// Why it is not serving.
    pub reason: Option<String>,
    /// When the volume entered its present state; in an outage, when that began.
    pub since_unix_ms: u64,
    /// The relay that etcd has elected for it, if there is one.
    pub served_by: Option<String>,
    /// How the volume fares on the relay that has it, be that this one or another.
    pub cluster: Option<ClusterView>,
    /// 0 until a replica has said, and on a standby.
    pub members: usize,
    /// How many more members can fail while it goes on serving. 0 if it does not serve.
    pub failures_tolerated: usize,
    pub epoch: u64,
    /// `None` until the volume is created or found.
    pub size_bytes: Option<u64>,
    pub core: usize,
    #[schema(value_type = schema::Durability)]
    pub durability: Durability,
    /// How many copies the cluster places and keeps. `None` if they were placed by address.
    pub copies: Option<usize>,
    /// Where the catalogue has its copies: the host of each placed one, and any other's address.
    pub places: Vec<String>,
    pub thick: bool,
    /// The relay that serves it whenever that one runs.
    pub prefer: Option<String>,
    pub repair_rate_bytes: u64,
    /// Writes that need space are held back.
    pub full: bool,
    /// What no reachable member has a good copy of, and so reads as an error.
    pub lost_bytes: u64,
    /// The first lost ranges, in order.
    pub lost_ranges: Vec<ByteRange>,
    /// The chunks that have bad blocks, or wait to be inspected for them. It counts up to 256.
    pub damaged_chunks: usize,
    /// There are bad blocks that these figures leave out.
    pub has_more_damage: bool,
    pub scrub: ScrubStatus,
    pub snapshots: SnapshotsStatus,
    /// The file of an import that has not finished. Until it has, the volume takes no clients.
    pub importing: Option<String>,
    /// `None` unless the volume is a clone that is not full yet, and so takes no clients.
    pub filling: Option<FillingStatus>,
    /// `None` unless the volume is either end of a mirror.
    pub mirror: Option<MirrorStatus>,
    /// What its clients have read and written in this term.
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// The time from a request's submission to the volume until its answer.
    pub latency_ns: Latencies,
    pub slowest: Vec<SlowRequest>,
    pub replicas: Vec<ReplicaStatus>,
    /// The volume's NVMe name, if this relay has an NVMe listener.
    pub nqn: Option<String>,
    /// The NVMe hosts that it admits by their names.
    pub nvme_hosts: Vec<String>,
    /// It is shut to the network clients that it does not name.
    pub restricted: bool,
    pub read_only: bool,
    pub single_writer: bool,
    /// Why clients that it names do not get in at this relay, or would not after a failover.
    pub access_problem: Option<String>,
    /// Its NVMe reservation and registrants. `None` unless this relay has served the volume.
    pub reservation: Option<ReservationStatus>,
    /// The cap on its clients' requests in a second.
    pub iops: Option<u32>,
    /// The cap on the bytes that they read and write in a second.
    pub bandwidth_bytes: Option<u64>,
    /// For how long some request has waited for one of those caps in this term.
    pub cap_wait_ns: u64,
    pub nvme_controllers: Vec<NvmeController>,
    /// The clients that are connected to this relay, in any protocol.
    pub clients: Vec<ClientStatus>,
}

/// What a volume's relay tells the other relays about it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ClusterView {
    #[schema(value_type = schema::VolumeState)]
    pub state: VolumeState,
    /// Why the volume is not serving.
    pub reason: Option<String>,
    /// The volume serves, but `status` on its relay does not call it healthy.
    pub degraded: bool,
    pub members: usize,
    /// The members that are current and have not stalled.
    pub current_members: usize,
    pub failures_tolerated: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct ClientStatus {
    /// What `tercet client evict` takes.
    pub id: String,
    /// `nbd`, `native` or `nvme`.
    pub protocol: String,
    /// An IP address, or a process on this host.
    pub address: String,
    pub since_unix_ms: u64,
    /// The name of the grant that admits it.
    pub grant: Option<String>,
    pub read_only: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ClosedCopy {
    pub volume: String,
    pub path: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct PendingDeletion {
    pub name: String,
    pub id: String,
    /// The addresses that still have a copy.
    pub replicas: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SlowRequest {
    #[schema(value_type = schema::RequestKind)]
    pub kind: RequestKind,
    pub offset: u64,
    pub length: u32,
    pub unix_ms: u64,
    pub latency_ns: u64,
    /// The replica whose answer completed the request. It and the two parts are `None` if none did.
    pub replica: Option<String>,
    pub disk_ns: Option<u64>,
    pub network_ns: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ByteRange {
    pub offset: u64,
    pub length: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ScrubStatus {
    /// A scrub is under way, or a check that a replica needed.
    pub running: bool,
    /// The offset that it has reached, or from which it will go on.
    pub bytes_done: u64,
    pub last_finished_unix_ms: Option<u64>,
    /// When the next one is to start, or the present one was.
    pub due_unix_ms: Option<u64>,
    /// `None` if scrubs are turned off.
    pub every_ms: Option<u64>,
}

/// The space of the file system or device that holds an image.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct SpaceStatus {
    /// What this image has allocated.
    pub used_bytes: u64,
    /// The sizes of all the images in its directory.
    pub promised_bytes: u64,
    pub free_bytes: u64,
    pub capacity_bytes: u64,
}

impl SpaceStatus {
    /// `None` while the replica has not measured it.
    pub(crate) fn of(Space { used, promised, free, capacity }: Space) -> Option<Self> {
        (capacity > 0).then_some(Self {
            used_bytes: used,
            promised_bytes: promised,
            free_bytes: free,
            capacity_bytes: capacity,
        })
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NvmeController {
    pub id: u16,
    pub host_nqn: String,
    /// Its Host Identifier, as a UUID. Reservations know the host by that.
    pub host_id: String,
    /// The host's IP address.
    pub address: String,
    /// What the host has dialled.
    pub listener: String,
    pub io_queues: usize,
    /// `optimized`, `non-optimized` or `inaccessible`.
    pub ana_state: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ReplicaStatus {
    pub address: String,
    /// The id of the replica that last answered at this address.
    pub id: Option<String>,
    #[schema(value_type = schema::ReplicaState)]
    pub state: ReplicaState,
    /// When the replica entered its present state.
    pub since_unix_ms: u64,
    /// Whether the replica is one of the volume's members. False while it is being added.
    pub member: bool,
    /// The writes of this run that the replica is not known to have. Up to 250 ms old.
    pub lag_writes: u64,
    pub repair_bytes_copied: u64,
    /// Why it is stale or down.
    pub reason: Option<String>,
    /// The age of the oldest write that it has not applied, if it has stood still.
    pub oldest_write_ms: Option<u64>,
    pub repair: Option<RepairStatus>,
    /// The reads that it could not answer, for a wrong checksum or an I/O error.
    pub bad_reads: u64,
    /// The bad blocks that have been found on it in this term, and how many were rewritten.
    pub bad_blocks: u64,
    pub mended_blocks: u64,
    /// The blocks that are known to be bad now.
    pub damaged_blocks: u64,
    /// The blocks of snapshots that it has no good copy of.
    pub lost_snapshot_blocks: u64,
    /// Its map of the snapshots' blocks was damaged, and it has not been repaired yet.
    pub has_lost_snapshots: bool,
    #[schema(value_type = Option<schema::CheckReason>)]
    pub needs_check: Option<CheckReason>,
    /// Whether the replica's disk has only the reserve left.
    pub full: bool,
    /// Whether the replica has forgotten writes, and has not been repaired yet.
    pub went_back: bool,
    /// Whether the replica holds flushed writes that the volume's history lacks. It is left as it is.
    pub forked: bool,
    /// How often in this term it was found to have gone back, and to have a changed image.
    pub rollbacks: u64,
    pub image_changes: u64,
    /// `None` until it has said.
    pub space: Option<SpaceStatus>,
    /// Whether its connection is encrypted. `None` without one, and for a replica in this process.
    pub encrypted: Option<bool>,
    /// How often its connection has ended.
    pub disconnections: u64,
    /// The time from a write's arrival at the relay until this replica has confirmed it.
    pub latency_ns: Latency,
    /// The two parts of that: the time that the replica says it took, and the rest.
    pub disk_ns: Latency,
    pub network_ns: Latency,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RepairStatus {
    pub bytes_done: u64,
    /// The bytes to compare or copy. The figure grows until all stamps are compared.
    pub bytes_total: u64,
    pub seconds_left: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ImageStatus {
    pub volume: String,
    pub path: String,
    pub store: String,
    /// The image's fault: its files are missing, or its disk has failed at something in the last 15 s.
    pub fault: Option<String>,
    /// Whether the image's disk has only the reserve left.
    pub full: bool,
    pub space: Option<SpaceStatus>,
    pub core: usize,
    /// What relays have asked of it since it was opened, apart from repairs.
    pub reads: u64,
    pub writes: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    /// The records that it has written to its log, and the syncs of its image.
    pub log_records: u64,
    pub syncs: u64,
}
