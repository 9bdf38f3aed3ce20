//! The messages of the admin socket. A request is one line of JSON. Lines of progress may follow, and then the answer.

mod client;

use serde::{Deserialize, Serialize};

use crate::config::{
    Durability, HostNqn, ImageFile, MirrorAddress, Rate, ReplicaAddress, ScrubPeriod, Size,
    SnapshotCount, SnapshotName, SnapshotPath, SnapshotPeriod, Span, VolumeConfig, VolumeName,
};
pub use crate::support::refusal::{ErrorCode, Refusal};
pub use client::{ask, query_status};

pub(crate) const SOCKET_NAME: &str = "admin.sock";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Create {
        size: Size,
        #[serde(flatten)]
        wanted: NewVolume,
    },
    /// Creates a volume with the size and the bytes of a snapshot.
    Clone {
        from: SnapshotPath,
        /// The size that the snapshot must have.
        size: Option<Size>,
        wanted: NewVolume,
    },
    Import {
        file: ImageFile,
        /// Leaves the file as it is, even where a replica could adopt it.
        must_copy: bool,
        wanted: NewVolume,
    },
    Delete {
        volume: VolumeName,
        force: bool,
        /// With this, a volume that has taken the name since is not deleted.
        id: Option<String>,
    },
    /// Without a name, of every volume that this relay serves; without a successor, to the idlest.
    Handover { volume: Option<VolumeName>, to: Option<String> },
    /// Without a name, for the one volume that the process relays.
    Change { volume: Option<VolumeName>, change: VolumeChange },
    /// Answered by a list of [`HostStatus`](crate::status::HostStatus).
    ListHosts,
    Host {
        /// The host's name or address.
        host: String,
        change: HostChange,
    },
    /// Evens out the copies among the hosts, the volumes among the relays, or with neither, both.
    Rebalance { copies: bool, relays: bool, dry_run: bool },
}

/// How a new volume is to be kept, whatever it is filled with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewVolume {
    pub volume: VolumeName,
    /// With none, and no `copies`, the cluster chooses.
    pub replicas: Vec<ReplicaAddress>,
    /// How many copies the cluster is to place on its hosts.
    pub copies: Option<usize>,
    pub thick: bool,
    pub prefer: Option<String>,
    pub durability: Option<Durability>,
    pub nvme_hosts: Vec<HostNqn>,
    pub snapshot_every: Option<SnapshotPeriod>,
    pub snapshot_keep: Option<SnapshotCount>,
}

impl NewVolume {
    pub(crate) fn config(&self, size: Size) -> VolumeConfig {
        VolumeConfig {
            durability: self.durability,
            nvme_hosts: self.nvme_hosts.clone(),
            prefer: self.prefer.clone(),
            snapshot_every: self.snapshot_every.unwrap_or_default(),
            snapshot_keep: self.snapshot_keep.unwrap_or_default(),
            ..VolumeConfig::new(self.volume.clone(), Some(size), self.replicas.clone())
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostChange {
    /// Moves its copies to other hosts, and gives it no new ones.
    Drain,
    /// Lets a drained host take copies again.
    Resume,
    /// Gives its new, empty disk a copy of each volume that the old one had.
    Refill,
    /// Forgets it. With `force`, even one that still has copies.
    Remove { force: bool },
}

/// The settings that a command changes. Those that are `None` stay.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SettingsChange {
    pub durability: Option<Durability>,
    /// An empty text removes it, as it does `scrub_rate` and `prefer`.
    pub no_quorum_timeout: Option<String>,
    pub recovery_grace: Option<Span>,
    pub repair_rate: Option<Rate>,
    pub scrub_every: Option<ScrubPeriod>,
    pub scrub_rate: Option<String>,
    pub snapshot_every: Option<SnapshotPeriod>,
    pub snapshot_keep: Option<SnapshotCount>,
    pub nvme_hosts: Option<Vec<HostNqn>>,
    pub prefer: Option<String>,
    pub copies: Option<usize>,
}

/// A command for one volume. `Verify` is answered by a [`Report`](crate::status::verification::Report),
/// `ListClients` and `ListSnapshots` by lists, and each of the others by a sentence.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeChange {
    Set(SettingsChange),
    /// For the recovery that is waiting now.
    AcceptLoss {
        dry_run: bool,
    },
    Grow(Size),
    /// Adds one, removes one, or does both in that order.
    Members {
        add: Option<ReplicaAddress>,
        remove: Option<Member>,
    },
    Verify {
        repair: bool,
        rate: Option<Rate>,
    },
    ListClients,
    /// Closes the clients with this id or address.
    Evict(String),
    Snapshot(SnapshotName, SnapshotAction),
    ListSnapshots,
    Mirror(MirrorAction),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MirrorAction {
    Add(NewMirror),
    /// Answered by a [`MirrorStatus`](crate::status::MirrorStatus), or null.
    Status,
    Sync,
    Promote,
    Remove,
}

/// The settings that are `None` stay, or have their defaults in a new mirror.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewMirror {
    pub to: Vec<MirrorAddress>,
    pub target_name: Option<VolumeName>,
    pub max_lag: Option<Span>,
    pub rate: Option<Rate>,
    pub overwrite: bool,
}

/// With an `id`, a snapshot that has taken the name since is not the one that is meant.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotAction {
    Create,
    Delete { id: Option<u32> },
    RollBack { id: Option<u32> },
}

/// How an operator names a member.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Member {
    At(ReplicaAddress),
    /// As `status` shows it.
    Id(String),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Line<T> {
    /// Progress comes often, changed or not, so that each side knows that the other is still there.
    Progress(String),
    Ok(T),
    Err(Refusal),
}
