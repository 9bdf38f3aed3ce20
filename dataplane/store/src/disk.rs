//! The I/O that a [`Store`](crate::Store) needs. A simulator can stand in for it.

use std::io;
use std::ops::Range;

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
    /// The one sync that is running.
    Sync,
    /// The one metadata write that is running.
    Metadata,
}

/// Pieces of the metadata file, to be written together. A crash may keep any of their sectors.
#[derive(Debug, Default)]
pub struct Batch {
    places: Vec<(u64, Range<usize>)>,
    bytes: Vec<u8>,
}

impl Batch {
    pub(crate) fn with_capacity(bytes: usize) -> Self {
        Self { places: Vec::with_capacity(bytes / 512), bytes: Vec::with_capacity(bytes) }
    }

    pub(crate) fn push(&mut self, offset: u64, bytes: impl IntoIterator<Item = u8>) {
        let start = self.bytes.len();
        self.bytes.extend(bytes);
        self.places.push((offset, start..self.bytes.len()));
    }

    pub(crate) fn clear(&mut self) {
        self.places.clear();
        self.bytes.clear();
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Keeps its own memory.
    pub(crate) fn copy_from(&mut self, other: &Self) {
        self.places.clone_from(&other.places);
        self.bytes.clone_from(&other.bytes);
    }

    /// Each with its offset.
    pub fn pieces(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.places.iter().map(|(offset, range)| (*offset, &self.bytes[range.clone()]))
    }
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
    /// The same, from the image itself, whatever the disk believes that it holds.
    fn reread(&mut self, number: u64, offset: u64, length: u32) -> bool {
        self.read(number, offset, length)
    }
    /// Lets operations reach this far. What the image gains is durable zeros. Only while no read,
    /// write or zeroing runs.
    fn grow(&mut self, size_bytes: u64) -> io::Result<()>;
    /// Makes every finished write and zeroing durable.
    fn sync_image(&mut self);
    /// A sync, after which reads show what is really on the disk.
    fn sync_and_drop_cache(&mut self);
    /// Durable when it finishes.
    fn write_metadata(&mut self, batch: &Batch);
    /// `None` if there is no buffer at present.
    fn copy_of(&mut self, bytes: &[u8]) -> Option<Self::Payload>;
    /// Takes effect at once. Outlives the process, but not the power.
    fn note(&mut self, note: Note);

    /// Whether the disk would rather start what it has than be given more in this turn.
    fn has_full_batch(&self) -> bool {
        false
    }
    /// Starts what was asked for since the last call, if that has not happened yet.
    fn submit(&mut self);
    fn poll(&mut self) -> Option<Finished<Self::Payload>>;
}
