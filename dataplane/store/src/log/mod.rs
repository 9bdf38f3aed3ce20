//! The redo log, by which one durable write commits all the small writes that wait.
//!
//! A write goes to the image and into a record side by side, and is voted durable when both have
//! ended. So reads never look at the log. It is read only when the image may have lost what was not
//! synced. A checkpoint syncs the image and stores a later rank, which frees the records up to that.
//!
//! The file's first page has a [mark](LogKind::Mark) and then [`LOG_MAGIC`]. Two halves follow, used in turn.

mod record;
mod replay;
mod space;

pub(crate) use record::Draft;
pub use replay::{LoggedSums, Replay, Replayed};
pub(crate) use space::Halves;

/// Records start at multiples of this, so that writing one cannot tear another.
pub(crate) const LOG_PAGE_BYTES: usize = 4096;

/// Without it, a log that was overwritten would pass for an empty one.
pub const LOG_MAGIC: [u8; 16] = *b"tercet redo log\n";
pub(crate) const LOG_MAGIC_BYTES: std::ops::Range<usize> = 16..32;

/// How a replica makes a write durable without syncing its image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogKind {
    /// The image is in memory, and as durable as it can be at once. So the log only marks how far
    /// it has got: that position and then the key, as two little-endian words.
    Mark,
    Records(LogLimits),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogLimits {
    /// A longer write skips the log, since writing it twice would cost more than a checkpoint.
    pub write_bytes: usize,
    /// The most data in one record.
    pub record_bytes: usize,
    pub half_bytes: u64,
}

impl LogLimits {
    pub const STANDARD: Self =
        Self { write_bytes: 64 << 10, record_bytes: 512 << 10, half_bytes: 8 << 20 };

    pub(crate) const fn longest_record(self) -> usize {
        LOG_PAGE_BYTES + self.record_bytes.next_multiple_of(LOG_PAGE_BYTES)
    }
}
