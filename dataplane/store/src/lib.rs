//! A replica's image and metadata.
//!
//! [`Store`] holds the rules: the order of overlapping operations, and what must be durable before
//! what. It does its I/O through the [`Disk`] trait. [`FileDisk`] is the real one, and
//! [`Directory`] creates and opens the files for it, on the control thread.

mod backend;
mod device;
mod direct;
mod directory;
mod disk;
mod error;
mod file_system;
mod flags;
mod import;
mod kept;
mod layout;
mod live;
mod log;
mod monitor;
mod mtime;
mod offline;
mod paths;
mod queue;
mod reserve;
mod spare;
mod spot_check;
mod stamps;
mod startup;
mod store;
mod stored_record;
mod sums;
mod superblock;
#[cfg(test)]
mod tests;
mod thick;
mod zeros;

pub use backend::{CoreIo, FileDisk, IMAGES_MAX, OpenVolume, Ring, Room, StoreKind, probe_uring};
pub use directory::{Directory, OpenSettings};
pub use disk::{Batch, Condition, Disk, Finished, Task, UNWRITABLE};
pub use error::StoreError;
pub use flags::DirtyLimits;
pub use kept::{KeptFile, KeptJob, KeptMedium};
pub use live::CrashNote;
pub use log::{LOG_MAGIC, LogKind, LogLimits, LoggedSums, Replay, Replayed};
pub use offline::{Examined, ReplayOutcome, examine, is_in_use, volumes_in};
pub use paths::Holding;
pub use stamps::Stamp;
pub use startup::{LoadError, Loaded, Medium, first_metadata};
pub use store::Store;
pub use superblock::Damage;
use superblock::{SUPERBLOCKS_BYTES, Superblock};
