//! What a replica tells its relay about its disk, whenever that changes.

use serde::{Deserialize, Serialize};

/// Of the file system or device that holds a replica, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Space {
    /// What this image has allocated.
    pub used: u64,
    /// The sizes of all the images in its directory, or of the volume on its device.
    pub promised: u64,
    /// What this process could still allocate. The reserve does not count.
    pub free: u64,
    pub capacity: u64,
}

/// Why all of a replica's data is to be verified, without waiting for the next scrub.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CheckReason {
    /// The replica has many bad blocks, so it may have more than reads have found.
    Damaged,
    /// Something other than the replica may have changed its image.
    Changed,
    /// The replica has rejoined after a crash without rereading its data. That is no fault.
    Unread,
    /// The replica's data has no checksums yet. That is no fault.
    Unsummed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaCondition {
    pub space: Space,
    /// How many bytes of writes may be on their way to it, so that they still land if its disk
    /// fills. 0 if there is no limit.
    pub allowance: u64,

    /// The replica's disk has only the reserve left.
    pub is_full: bool,
    /// Some of its data has no checksums yet.
    pub is_unsummed: bool,
    /// The replica's image may have been changed behind its back.
    pub is_changed: bool,
    /// The replica has rejoined without rereading data that its disk may have lost or spoilt.
    pub is_unread: bool,
    /// Rises with each such change. A verification vouches only for those before it began.
    pub changes: u32,
    /// Of the blocks that it keeps for snapshots, those that it knows to be bad.
    pub lost_snapshot_blocks: u64,
}
