//! What `status` and `snapshot list` say of a volume's snapshots.

use serde::{Deserialize, Serialize};
pub use tercet_protocol::Maker;
use tercet_protocol::Mode;
use utoipa::ToSchema;

use super::schema;

/// What clients may do with the live image.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ImageMode {
    Writable,
    RollingBack,
    Receiving,
}

impl ImageMode {
    pub(crate) const ALL: [Self; 3] = [Self::Writable, Self::RollingBack, Self::Receiving];
}

impl From<Mode> for ImageMode {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Writable => Self::Writable,
            Mode::RollingBack(_) => Self::RollingBack,
            Mode::Receiving { .. } => Self::Receiving,
        }
    }
}

/// A volume's snapshots in sum.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct SnapshotsStatus {
    /// This and the mode are `None` until the volume has served on this relay.
    pub count: Option<usize>,
    pub newest_unix_ms: Option<u64>,
    pub mode: Option<ImageMode>,
    pub rollback: Option<RollbackStatus>,
    /// `None` without a schedule.
    pub every_ms: Option<u64>,
    pub keep: usize,
    /// Why the schedule's last attempt has failed.
    pub schedule_failure: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct RollbackStatus {
    pub snapshot: String,
    /// How much of the volume it has gone through. Only the changed blocks are copied.
    pub bytes_done: u64,
    pub bytes_total: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SnapshotStatus {
    pub name: String,
    /// No later snapshot of the volume has the same.
    pub id: u32,
    pub created_unix_ms: u64,
    /// The volume's size at that moment.
    pub size_bytes: u64,
    /// The blocks that were overwritten between this snapshot and the next, on one replica. `None`
    /// if no replica has answered in time.
    pub held_bytes: Option<u64>,
    #[schema(value_type = schema::Maker)]
    pub maker: Maker,
}
