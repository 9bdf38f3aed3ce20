//! What etcd holds of a replica host: a record that lasts, and its presence under a lease.

use serde::{Deserialize, Serialize};
use tercet_protocol::{ClusterId, RunId};

use crate::config::ReplicaAddress;

/// A host with less free space than this, or than a twentieth of its disk, gets no new copy.
const FREE_BYTES_MIN: u64 = 1 << 30;

/// What a host says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Registration {
    pub zone: Option<String>,
    pub address: ReplicaAddress,
    /// The id in its directory. `None` in a record that was made up for a host that etcd had lost.
    pub disk: Option<RunId>,
    /// The cluster that its copies belong to.
    pub cluster: Option<ClusterId>,
    pub space: HostSpace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HostSpace {
    pub free_bytes: u64,
    /// The sizes of all the images in its directory.
    pub promised_bytes: u64,
    pub capacity_bytes: u64,
    /// The most that placement may promise.
    pub limit_bytes: u64,
}

/// Outlasts the host's process, so that a host is remembered while it is away.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HostRecord {
    /// Only `host refill` changes its disk. Its space is that of the host's last arrival.
    pub registration: Registration,
    pub draining_since_unix_ms: Option<u64>,
    /// The placer sets it, and the host clears it.
    pub away_since_unix_ms: Option<u64>,
    /// The host has stayed away, so its copies are rebuilt elsewhere.
    pub is_lost: bool,
    /// An operator has removed the host. The record goes once no volume names it.
    pub is_removed: bool,
}

/// A running host. The key goes with its lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Presence {
    pub run: RunId,
    pub since_unix_ms: u64,
    pub registration: Registration,
    /// Why its directory cannot be used.
    pub fault: Option<String>,
}

impl HostRecord {
    pub(crate) fn new(registration: Registration) -> Self {
        Self {
            registration,
            draining_since_unix_ms: None,
            away_since_unix_ms: None,
            is_lost: false,
            is_removed: false,
        }
    }
}

impl HostSpace {
    /// The free space that new copies may use. The rest is left to the writes of those it has.
    pub(crate) fn usable_bytes(self) -> u64 {
        self.free_bytes.saturating_sub(FREE_BYTES_MIN.min(self.capacity_bytes / 20))
    }
}
