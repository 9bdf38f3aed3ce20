//! What a replica remembers about its volume.

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use crate::{
    Epoch, Geometry, Lineage, MEMBERS_MAX, Rank, RelayName, ReplicaId, RunId, Seq, VolumeId,
};

pub type Members = ArrayVec<ReplicaId, MEMBERS_MAX>;

/// When a write must survive power loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// Once a flush covers it, or if it was sent with FUA.
    Flush,
    /// Once it is answered.
    #[default]
    Always,
}

/// The relay that a replica obeys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Promise {
    pub epoch: Epoch,
    pub name: RelayName,
    pub run: RunId,
}

/// The durable state of one replica.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub volume: VolumeId,
    pub replica: ReplicaId,
    pub geometry: Geometry,
    pub promise: Promise,
    /// Every sector holds the value it had at this point, or a later one.
    pub rank: Rank,
    /// The list and the mode at that point. A non-member's list is empty.
    pub members: Members,
    pub durability: Durability,
    /// Where the rank's epoch and those before it began.
    pub lineage: Lineage,
    /// A majority has made the rank's epoch durable up to here, as far as the replica knows.
    pub committed: Option<Seq>,
    /// The epoch of a repair that changed the image and has not ended. Such an image still
    /// witnesses its rank, but is not the volume as it was at any one moment.
    pub mixed: Option<Epoch>,
}

impl Record {
    /// The record of a replica that holds only zeros and has promised nothing.
    pub fn new(volume: VolumeId, replica: ReplicaId, geometry: Geometry, members: Members) -> Self {
        Self {
            volume,
            replica,
            geometry,
            promise: Promise::default(),
            rank: Rank::default(),
            members,
            durability: Durability::default(),
            lineage: Lineage::default(),
            committed: None,
            mixed: None,
        }
    }
}
