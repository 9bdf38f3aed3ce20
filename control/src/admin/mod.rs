//! The messages of the admin socket. A request is one line of JSON. Lines of progress may follow, and then the answer.

mod client;

use serde::{Deserialize, Serialize};

use crate::config::{Durability, HostNqn, Rate, ReplicaAddress, Size, VolumeName};
pub use crate::support::refusal::{ErrorCode, Refusal};
pub use client::{ask, query_status};

pub(crate) const SOCKET_NAME: &str = "admin.sock";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Create {
        volume: VolumeName,
        size: Size,
        /// With none, those of the first volume.
        replicas: Vec<ReplicaAddress>,
        durability: Option<Durability>,
        nvme_hosts: Vec<HostNqn>,
    },
    Delete {
        volume: VolumeName,
        force: bool,
    },
    /// Without a name, of every volume that this relay serves; without a successor, to the idlest.
    Handover {
        volume: Option<VolumeName>,
        to: Option<String>,
    },
    /// Without a name, for the one volume that the process relays.
    Change {
        volume: Option<VolumeName>,
        change: VolumeChange,
    },
}

/// A command for one volume. `Verify` is answered by a [`Report`](crate::status::verification::Report),
/// `ListClients` by a list of clients, and each of the others by a sentence.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeChange {
    /// The cap holds until this relay stops serving the volume.
    RepairRate(Rate),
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
