//! Replication as two state machines, [`Relay`] and [`Replica`], and the messages between them.
//!
//! Nothing here does I/O, reads a clock or starts a thread. `handle_*` feeds input, `transmit`
//! and `poll_*` drain output, and time is an argument. Payloads are a type parameter, so one
//! buffer feeds every replica without a copy. `docs/protocol.md` explains the rules.

#![forbid(unsafe_code)]

mod geometry;
mod ids;
mod record;
mod relay;
mod replica;
mod request;
mod space;
mod step;
mod storage;
mod wire;

use std::time::Duration;

pub use geometry::{FANOUT_MAX, Geometry};
pub use ids::{Epoch, Instant, Rank, RelayName, ReplicaId, RunId, Seq, VolumeId};
pub use record::{Durability, Members, Promise, Record, StoredRecord};
pub use relay::{
    Basis, Cause, LINKS_MAX, Links, MemberChange, MemberError, Mismatch, Notice, Outcome,
    READS_MAX, Relay, RelayConfig, RelayStatus, RepairStatus, ReplicaState, ReplicaStatus,
    VolumeState,
};
pub use replica::{Replica, SESSIONS_MAX};
pub use request::{Completion, Request, RequestError, Ticket};
pub use space::Space;
pub use step::{ChunkHash, Differences, Level, Step, hash_chunk};
pub use storage::{
    Answer, Fault, FaultKind, Finding, Operation, Progress, Standing, Storage, Terms,
};
pub use wire::{Body, Header, Violation};

/// The version of the messages in this crate. Peers compare it in their handshake.
pub const PROTOCOL_VERSION: u32 = 1;

/// Offsets and lengths are multiples of this.
pub const SECTOR_BYTES: u32 = 512;

/// What one checksum covers.
pub const BLOCK_BYTES: u32 = 4096;

/// A set of a chunk's blocks. Bit 0 is the first.
pub type Blocks = u32;

/// The most that one read or write carries. Front doors split larger requests.
pub const CHUNK_BYTES: u32 = 128 << 10;

/// The most that one zeroing covers. Front doors split larger ones at multiples of it.
pub const REGION_BYTES: u32 = 64 << 20;

/// The largest volume.
pub const VOLUME_BYTES_MAX: u64 = 64 << 40;

/// The most replicas that a volume can have.
pub const MEMBERS_MAX: usize = 7;

/// How often a replica tells its relay that it lives.
pub const HEARTBEAT: Duration = Duration::from_millis(250);

/// Whether a range is whole sectors, no longer than `length_max`, and inside the volume.
fn is_valid_range(offset: u64, length: u32, length_max: u32, volume_bytes: u64) -> bool {
    (1..=length_max).contains(&length)
        && length.is_multiple_of(SECTOR_BYTES)
        && offset.is_multiple_of(SECTOR_BYTES.into())
        && offset.checked_add(length.into()).is_some_and(|end| end <= volume_bytes)
}
