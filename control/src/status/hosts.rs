//! What `status` and `host list` say of the replica hosts.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct HostStatus {
    pub name: String,
    pub zone: Option<String>,
    pub address: String,
    pub state: HostState,
    /// What an operator should know or do, if anything.
    pub reason: Option<String>,
    /// When the host entered its present state.
    pub since_unix_ms: u64,
    /// The copies that the catalogue has on it, and how many of those wait to be moved or rebuilt.
    pub copies: usize,
    pub copies_to_move: usize,
    /// The sizes of all its copies, added up.
    pub promised_bytes: u64,
    pub free_bytes: u64,
    pub capacity_bytes: u64,
    /// The most that placement promises on it.
    pub promised_limit_bytes: u64,
}

/// What a host says of its own entry in etcd.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RegistrationStatus {
    pub name: String,
    pub zone: Option<String>,
    pub address: String,
    /// Whether it is connected to etcd, and the cluster has accepted it.
    pub registered: bool,
    /// Why it is not.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum HostState {
    Up,
    /// It has not been heard of for less than `rebuild_after`.
    Away,
    /// It has stayed away, so its copies are rebuilt elsewhere.
    Lost,
    Draining,
    /// It was drained, and has no copy that the cluster could move.
    Drained,
}
