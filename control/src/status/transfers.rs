//! The status of a mirror, and of a clone that is being filled.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum MirrorRole {
    Source,
    Target,
}

/// Only the relay that serves the volume knows the bytes and the error, and a target's lag.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct MirrorStatus {
    pub role: MirrorRole,
    /// The name of the volume in the other cluster.
    pub peer: String,
    /// Where a source reaches the other cluster.
    pub addresses: Vec<String>,
    pub max_lag_ms: u64,
    /// The most that a source sends in a second.
    pub rate_bytes: Option<u64>,
    /// The moment that the target holds. `None` until the first transfer has ended.
    pub moment_unix_ms: Option<u64>,
    /// The age of that moment. Until there is one, a source gives the age of the mirror.
    pub lag_ms: Option<u64>,
    /// The lag is above `max_lag_ms`.
    pub late: bool,
    /// The offset that the transfer under way has reached.
    pub bytes_done: Option<u64>,
    /// What has crossed the link in this term, in both directions.
    pub link_bytes: u64,
    /// The size of the blocks in the last transfer, and what crossed the link for them.
    pub last_changed_bytes: Option<u64>,
    pub last_link_bytes: Option<u64>,
    /// Why the last transfer has failed.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct FillingStatus {
    /// `VOLUME/SNAPSHOT`.
    pub from: String,
    /// The offset up to which the clone is filled.
    pub bytes_done: u64,
    /// Why the filling stands still.
    pub error: Option<String>,
}
