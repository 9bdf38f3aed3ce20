//! The JSON that sets up a connection.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tercet_protocol::{Durability, Epoch, ReplicaState, RunId, SnapshotId, VolumeId};

/// A client's request in the fabric's handshake, as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hello {
    /// The version. Every version has this field.
    pub native: u32,
    /// A volume's name, or `VOLUME/SNAPSHOT`. By default, the relay's first volume.
    pub volume: Option<String>,
    /// Set once the client has been connected.
    pub volume_id: Option<VolumeId>,
    /// What the client's first [`Welcome`] had. It counts only with `volume_id`.
    pub snapshot: Option<Moment>,
    /// Likewise.
    pub rollbacks: Option<u32>,
    pub caller: Caller,
    /// The client will only read, so it does not count as a writer.
    #[serde(default)]
    pub read_only: bool,
    /// Asks for a [`Description`] as the reply, and no connection.
    #[serde(default)]
    pub describe: bool,
    /// The client has a connection that does not answer, and wants another only from a successor. A
    /// relay keeps such a request for up to [`SUCCESSOR_WAIT`], in case it takes over.
    pub instead_of: Option<Term>,
}

/// Identifies one of a volume's snapshots, whatever becomes of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    pub id: SnapshotId,
    pub created_ns: u64,
}

pub const SUCCESSOR_WAIT: Duration = Duration::from_secs(1);

/// A relay's process, and an epoch in which that served the volume.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Term {
    pub relay: RunId,
    pub epoch: Epoch,
}

/// How a volume is served, so that a benchmark can say what it measured.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    pub volume: String,
    pub durability: Durability,
    pub poll: String,
    /// `None` if its core is not pinned.
    pub cpu: Option<usize>,
    pub replicas: Vec<ReplicaDescription>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaDescription {
    pub provider: String,
    /// `None` until it has answered.
    pub store: Option<String>,
    pub state: ReplicaState,
    /// The replica has long owed a write, though it may not have been let go yet.
    pub is_stalled: bool,
    pub disconnections: u64,
}

/// A relay keeps only a client's newest connection. Otherwise a request that lingered in an old one
/// could overwrite what the client has written since it sent that request again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub client: RunId,
    pub attempt: u64,
}

/// The relay's reply, as JSON. What would be refused again is refused by the handshake instead.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Admission {
    /// A connection follows.
    Welcome(Welcome),
    /// Why not at present.
    Later(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    /// The relay's process, if other relays stand by for it.
    pub relay: Option<RunId>,
    pub volume: String,
    pub volume_id: VolumeId,
    /// The snapshot that the connection reads, in place of the live image.
    pub snapshot: Option<Moment>,
    /// How often the live image has been rolled back, or made a mirror's copy.
    pub rollbacks: Option<u32>,
    /// The connection's writes are refused.
    #[serde(default)]
    pub read_only: bool,
    pub size_bytes: u64,
    pub epoch: Epoch,
}
