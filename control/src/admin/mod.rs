//! The messages of the admin socket. A request is one line of JSON. Lines of progress may follow, and then the answer.

mod client;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use crate::catalog::{Grant, Holder};
use crate::config::{
    Durability, GrantName, HostNqn, ImageFile, Iops, MirrorAddress, Network, Rate, ReplicaAddress,
    ScrubPeriod, Size, SnapshotCount, SnapshotName, SnapshotPath, SnapshotPeriod, Span,
    VolumeConfig, VolumeName,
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
    /// Answered by [`Granted`].
    Grant { volume: Option<VolumeName>, wanted: NewGrant },
    /// For a process of any role: reads its secrets and certificates again.
    Reload,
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
    #[serde(default)]
    pub allow: Vec<Network>,
    #[serde(default)]
    pub private: bool,
    #[serde(default)]
    pub read_only: bool,
    #[serde(default)]
    pub single_writer: bool,
    pub iops: Option<Iops>,
    pub bandwidth: Option<Rate>,
    pub snapshot_every: Option<SnapshotPeriod>,
    pub snapshot_keep: Option<SnapshotCount>,
}

impl NewVolume {
    pub(crate) fn config(&self, size: Size) -> VolumeConfig {
        VolumeConfig {
            durability: self.durability,
            nvme_hosts: self.nvme_hosts.clone(),
            allow: self.allow.clone(),
            private: self.private,
            read_only: self.read_only,
            single_writer: self.single_writer,
            iops: self.iops,
            bandwidth: self.bandwidth,
            prefer: self.prefer.clone(),
            snapshot_every: self.snapshot_every.unwrap_or_default(),
            snapshot_keep: self.snapshot_keep.unwrap_or_default(),
            ..VolumeConfig::new(self.volume.clone(), Some(size), self.replicas.clone())
        }
    }
}

impl Request {
    /// The command that it stands for, and its volume, if it may change anything.
    pub(crate) fn as_change(&self) -> Option<(&'static str, Option<&VolumeName>)> {
        Some(match self {
            Self::Create { wanted, .. } | Self::Clone { wanted, .. } => {
                ("volume create", Some(&wanted.volume))
            }
            Self::Import { wanted, .. } => ("volume import", Some(&wanted.volume)),
            Self::Delete { volume, .. } => ("volume delete", Some(volume)),
            Self::Handover { volume, .. } => ("handover", volume.as_ref()),
            Self::Change { volume, change } => (change.command()?, volume.as_ref()),
            Self::Host { change, .. } => match change {
                HostChange::Drain => ("host drain", None),
                HostChange::Resume => ("host resume", None),
                HostChange::Refill => ("host refill", None),
                HostChange::Remove { .. } => ("host remove", None),
            },
            Self::Rebalance { dry_run: false, .. } => ("rebalance", None),
            Self::Grant { volume, .. } => ("access grant", volume.as_ref()),
            Self::Reload => ("reload", None),
            Self::ListHosts | Self::Rebalance { .. } => return None,
        })
    }
}

impl VolumeChange {
    /// `None` if it changes nothing.
    fn command(&self) -> Option<&'static str> {
        Some(match self {
            Self::Set(_) => "volume set",
            Self::AcceptLoss { dry_run: false } => "volume accept-loss",
            Self::Grow(_) => "volume grow",
            Self::Members { remove: None, .. } => "member add",
            Self::Members { add: None, .. } => "member remove",
            Self::Members { .. } => "member replace",
            Self::Verify { repair: true, .. } => "verify --repair",
            Self::Evict(_) => "client evict",
            Self::Snapshot(_, SnapshotAction::Create) => "snapshot create",
            Self::Snapshot(_, SnapshotAction::Delete { .. }) => "snapshot delete",
            Self::Snapshot(_, SnapshotAction::RollBack { .. }) => "snapshot rollback",
            Self::Mirror(MirrorAction::Add(_)) => "mirror add",
            Self::Mirror(MirrorAction::Sync) => "mirror sync",
            Self::Mirror(MirrorAction::Promote) => "mirror promote",
            Self::Mirror(MirrorAction::Remove) => "mirror remove",
            Self::Access(AccessAction::Add { .. }) => "access grant",
            Self::Access(AccessAction::Revoke { .. }) => "access revoke",
            Self::Access(AccessAction::Confirm) => "access confirm",
            Self::ClearReservation { .. } => "reservation clear",
            Self::AcceptLoss { .. }
            | Self::Verify { .. }
            | Self::ListClients
            | Self::ListSnapshots
            | Self::Mirror(MirrorAction::Status)
            | Self::Access(AccessAction::List) => return None,
        })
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
    /// An empty text removes it, as it does each of the other texts.
    pub no_quorum_timeout: Option<String>,
    pub recovery_grace: Option<Span>,
    pub repair_rate: Option<Rate>,
    pub scrub_every: Option<ScrubPeriod>,
    pub scrub_rate: Option<String>,
    pub snapshot_every: Option<SnapshotPeriod>,
    pub snapshot_keep: Option<SnapshotCount>,
    pub nvme_hosts: Option<Vec<HostNqn>>,
    pub allow: Option<Vec<Network>>,
    pub private: Option<bool>,
    pub read_only: Option<bool>,
    pub single_writer: Option<bool>,
    pub iops: Option<String>,
    pub bandwidth: Option<String>,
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
    Access(AccessAction),
    /// With a `generation`, only if that is still the reservation's.
    ClearReservation {
        generation: Option<u32>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AccessAction {
    /// What [`Request::Grant`] becomes on its way to the volume's relay. The key in it is sealed.
    Add {
        grant: Grant,
        is_repeat: bool,
    },
    /// Answered by an [`AccessStatus`](crate::status::AccessStatus).
    List,
    /// With an `id`, a grant that has taken the name since is not the one that is meant.
    Revoke {
        name: GrantName,
        id: Option<String>,
    },
    Confirm,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewGrant {
    pub name: GrantName,
    pub holder: Holder,
    pub is_read_only: bool,
    /// If the volume has just such a grant, the answer has its key again.
    pub is_repeatable: bool,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Granted {
    /// What was done. The wording is not stable.
    pub message: String,
    /// The grant's id.
    pub id: String,
    /// What a native client takes in place of the secret, or an NVMe host as `--dhchap-secret`.
    pub key: Option<String>,
    /// An NVMe host's `--dhchap-ctrl-secret`.
    pub controller_key: Option<String>,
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
