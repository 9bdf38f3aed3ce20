//! A replica's image and metadata.
//!
//! [`Store`] holds the rules: the order of overlapping operations, and what must be durable before
//! what. It does its I/O through the [`Disk`] trait. [`FileDisk`] is the real one, and
//! [`Directory`] creates and opens the files for it, on the control thread.

mod backend;
mod directory;
mod disk;
mod error;
mod flags;
mod layout;
mod live;
mod queue;
mod stamps;
mod startup;
mod store;
mod superblock;

pub use backend::{FileDisk, OpenVolume, Room, StoreKind};
pub use directory::{Directory, Holding, OpenSettings};
pub use disk::{Batch, Disk, Finished, Task};
pub use error::StoreError;
pub use flags::DirtyLimits;
pub use live::Note;
pub use stamps::Stamp;
pub use startup::{LoadError, Loaded, Medium, first_metadata};
pub use store::Store;
pub use superblock::Damage;
use superblock::{SUPERBLOCKS_BYTES, Superblock};
