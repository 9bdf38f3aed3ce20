//! A replica's image and metadata.
//!
//! [`Store`] holds the rules: the order of overlapping operations, and what must be durable before
//! what. It does its I/O through the [`Disk`] trait. [`FileDisk`] is the real one, and
//! [`Directory`] creates and opens the files for it, on the control thread.

mod backend;
mod directory;
mod disk;
mod error;
mod live;
mod queue;
mod store;
mod superblock;

pub use backend::{FileDisk, OpenVolume, StoreKind};
pub use directory::{Directory, Holding};
pub use disk::{Disk, Finished, Task};
pub use error::StoreError;
pub use live::Note;
pub use store::Store;
pub use superblock::{Damage, METADATA_BYTES, Superblock};
