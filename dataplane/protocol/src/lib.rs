//! Replication as two state machines, [`Relay`] and [`Replica`], and the messages between them.
//!
//! Nothing here does I/O, reads a clock or starts a thread. `handle_*` feeds input, `transmit`
//! and `poll_*` drain output, and time is an argument. Payloads are a type parameter, so one
//! buffer feeds every replica without a copy. `docs/protocol.md` explains the rules.

#![forbid(unsafe_code)]

mod access;
mod bitmap;
mod blocks;
mod condition;
mod geometry;
mod ids;
mod kept;
mod lineage;
mod record;
mod relay;
mod replica;
mod request;
mod reservation;
mod snapshot;
mod step;
mod storage;
mod timing;
mod wire;

use std::time::Duration;

pub use access::{AccessState, Writer};
pub use bitmap::Bitmap;
pub use blocks::{
    AWAITED_SUM, BlockSums, Blocks, CHUNK_BLOCKS_MAX, ChunkReport, Marker, NO_SUM, ZEROS,
    each_block, runs_of, sum_block,
};
pub use condition::{CheckReason, ReplicaCondition, Space};
pub use geometry::{FANOUT_MAX, Geometry};
pub use ids::{ClusterId, Epoch, Instant, Rank, RelayName, ReplicaId, RunId, Seq, VolumeId};
pub use kept::{KeptLayer, LayerContents, LayerIndex};
pub use lineage::{LINEAGE_MAX, Lineage, Origin};
pub use record::{Durability, Members, Promise, Record};
pub use relay::{
    Basis, Cause, CompareAndWrite, DamageStatus, Floor, LINKS_MAX, Links, MemberChange,
    MemberError, Mismatch, Notice, Outcome, Pass, QueueVisitor, READS_MAX, Relay, RelayConfig,
    RelayStatus, RepairStatus, ReplicaState, ReplicaStatus, VolumeState,
};
pub use replica::{Replica, SESSIONS_MAX};
pub use request::{Completion, Request, RequestError, Tag};
pub use reservation::{
    HostId, Notification, REGISTRANTS_MAX, Registrant, Reservation, ReservationAction,
    ReservationChange, ReservationCommand, ReservationError, ReservationType, Reservations,
};
pub use snapshot::{
    Maker, Mode, SNAPSHOT_NAME_BYTES_MAX, SNAPSHOTS_MAX, Snapshot, SnapshotChange, SnapshotError,
    SnapshotId, SnapshotQuery, SnapshotUsage, Snapshots,
};
pub use step::{ChunkHash, Contents, Differences, Level, ListedSums, Step, hash_chunk};
pub use storage::{
    Adoption, Answer, Fault, FaultKind, Finding, Operation, Progress, ReplicaProgress,
    SnapshotState, Storage, Terms,
};
pub use tercet_checksum::checksum;
pub use timing::{Decider, Load, RequestKind, Spent, Submission};
pub use wire::{Body, Header, Path, Violation};

/// The version of the messages in this crate. Peers compare it in their handshake.
pub const PROTOCOL_VERSION: u32 = 2;

/// Offsets and lengths are multiples of this.
pub const SECTOR_BYTES: u32 = 512;

/// What one checksum covers.
pub const BLOCK_BYTES: u32 = 4096;

/// The most that one read or write carries. Front ends split larger requests.
pub const CHUNK_BYTES: u32 = 128 << 10;

/// The most that one zeroing covers. Front ends split larger ones at multiples of it.
pub const REGION_BYTES: u32 = 64 << 20;

/// The largest volume.
pub const VOLUME_BYTES_MAX: u64 = 64 << 40;

/// The most replicas that a volume can have.
pub const MEMBERS_MAX: usize = 7;

/// How often a replica's process tells its relays that it lives, and a relay checks on a busy volume.
pub const HEARTBEAT: Duration = Duration::from_millis(250);
/// A relay gives up a connection that has brought no heartbeat for this long.
pub const SILENCE_MAX: Duration = Duration::from_millis(1500);

/// Whether a range is whole sectors, no longer than `length_max`, and inside the volume.
pub fn is_valid_range(offset: u64, length: u32, length_max: u32, volume_bytes: u64) -> bool {
    (1..=length_max).contains(&length)
        && length.is_multiple_of(SECTOR_BYTES)
        && offset.is_multiple_of(SECTOR_BYTES.into())
        && offset.checked_add(length.into()).is_some_and(|end| end <= volume_bytes)
}
