//! The I/O that a [`Store`](crate::Store) needs. A simulator can stand in for it.

use std::io;

use crate::Note;

/// The most data operations that a store runs at once.
pub(crate) const RUNNING_MAX: usize = 64;

/// A zeroing runs alone in the aligned blocks of this size that it touches, because freeing space
/// affects whole pages around its ends.
pub(crate) const ZEROING_GRAIN_BYTES: u64 = 128 << 10;

/// What a result belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// A read, write or zeroing, by the store's own number.
    Data(u64),
    /// The one sync or metadata write that is running.
    Commit,
}

#[derive(Debug)]
pub struct Finished<P> {
    pub task: Task,
    /// The data, for a read.
    pub result: io::Result<Option<P>>,
}

/// No method blocks. Operations that run together may finish in any order.
pub trait Disk {
    type Payload: AsRef<[u8]>;

    fn write(&mut self, number: u64, offset: u64, payload: Self::Payload);
    fn zero(&mut self, number: u64, offset: u64, length: u32, punch: bool);
    /// False if there is no buffer for the data at present.
    fn read(&mut self, number: u64, offset: u64, length: u32) -> bool;
    /// Makes every finished write and zeroing durable.
    fn sync_image(&mut self);
    /// Durable when it finishes.
    fn write_metadata(&mut self, offset: u64, bytes: &[u8]);
    /// Takes effect at once. Outlives the process, but not the power.
    fn note(&mut self, note: Note);

    /// Starts what was asked for since the last call, if that has not happened yet.
    fn submit(&mut self);
    fn poll(&mut self) -> Option<Finished<Self::Payload>>;
}
