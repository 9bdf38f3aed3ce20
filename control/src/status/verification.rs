//! The answer to `tercet verify`.

use serde::{Deserialize, Serialize};
pub use tercet_protocol::Outcome;
use utoipa::ToSchema;

use super::schema;

/// The outcome of one pass. Its field names are the JSON's, and so a promise to users.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Report {
    pub volume: String,
    pub size_bytes: u64,
    /// Compared without some member, which was not current.
    pub partly_compared_bytes: u64,
    pub mended_bytes: u64,
    /// What is still bad.
    pub differing_bytes: u64,
    /// The blocks of snapshots that are still bad, on the replica that has the most. The others have
    /// been asked for them.
    pub lost_snapshot_blocks: u64,
    /// The ranges found, in order. The totals also count what lies beyond the limit on this list.
    pub ranges: Vec<Range>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Range {
    pub offset: u64,
    pub length: u64,
    /// The replicas whose copy was bad.
    pub replicas: Vec<String>,
    #[schema(value_type = schema::Outcome)]
    pub outcome: Outcome,
}
