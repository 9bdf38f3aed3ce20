//! The I/O that a [`Store`](crate::Store) needs. A simulator can stand in for it.

use std::io;
use std::ops::Range;
use std::time::Duration;

use tercet_protocol::{Blocks, Seq, Space};

use crate::{CrashNote, KeptJob, LogKind, Replay, Replayed, spare};

/// The most data operations that a store runs at once.
pub(crate) const RUNNING_MAX: usize = 64;

/// The most pages of checksums that a store reads at once.
pub(crate) const SUMS_READS_MAX: usize = 64;

/// A zeroing runs alone in the aligned blocks of this size that it touches, because freeing space
/// affects whole pages around its ends.
pub(crate) const ZEROING_GRAIN_BYTES: u64 = 128 << 10;

/// The most bad blocks of either kind that a replica reports as it becomes current: those that are
/// slow to fail, and those that its repair could not write.
pub(crate) const SUSPECTS_MAX: usize = 16;

/// The error of a write that some of its blocks refuse, while the disk works and has lost nothing.
pub const UNWRITABLE: io::ErrorKind = io::ErrorKind::InvalidData;

/// The error of an operation that has not begun, because the files could not be opened again.
pub(crate) const UNREACHABLE: io::ErrorKind = io::ErrorKind::AddrNotAvailable;

/// What a result belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// A read, write or zeroing, by the store's own number.
    Data(u64),
    /// The one sync that is running.
    Sync,
    /// The one metadata write that is running.
    Metadata,
    /// The reading of this 4 KiB page of the checksum file. Up to `SUMS_READS_MAX` run, besides the
    /// `RUNNING_MAX` data operations, and never two for one page.
    SumsRead(u64),
    /// The one write to the checksum file that is running.
    SumsWrite,
    /// The one record that is being written.
    Log,
    /// A replay, with its outcome if it has succeeded.
    Replay(Option<Replayed>),
    /// A [`KeptJob`]. Its data is the answer, unless that is empty.
    Kept,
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

    /// Empties it, and gives back its memory until it is filled again.
    pub(crate) fn release(&mut self) {
        self.clear();
        spare::release(&mut self.places);
        spare::release(&mut self.bytes);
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
    /// For [`Disk::reread`]: the blocks that gave an error. They are zeros in the data.
    pub unreadable: Blocks,
}

/// What a disk says of itself, unasked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Condition {
    pub space: Space,
    /// As [`ReplicaCondition::allowance`](tercet_protocol::ReplicaCondition::allowance).
    pub allowance: u64,

    /// Rises whenever something other than this process may have changed the image.
    pub foreign_changes: u32,
    /// The image or its metadata is no longer at its path.
    pub is_missing: bool,
    /// The copy's log has been removed, so that no replay would find a record.
    pub lacks_log: bool,
}

/// No method blocks. Operations that run together may finish in any order.
pub trait Disk {
    type Payload: AsRef<[u8]>;

    fn write(&mut self, number: u64, offset: u64, payload: Self::Payload);
    fn zero(&mut self, number: u64, offset: u64, length: u32, punch: bool);
    /// False if there is no buffer for the data at present.
    fn read(&mut self, number: u64, offset: u64, length: u32) -> bool;
    /// Reads from the medium, past any cache, at most a chunk from a multiple of `BLOCK_BYTES` (a
    /// volume's last block may be short). It never fails: see [`Finished::unreadable`]. What lies
    /// beyond the end of a truncated image is unreadable.
    fn reread(&mut self, number: u64, offset: u64, length: u32) -> bool;
    /// Writes the blocks `write` of the payload, which is the chunk at `offset`, and makes holes of
    /// the blocks `punch`. The others stay as they are. One [`Task::Data`].
    fn patch(
        &mut self,
        number: u64,
        offset: u64,
        payload: Self::Payload,
        write: Blocks,
        punch: Blocks,
    );
    /// The data is a byte for each `unit_bytes` of the range (at most 512 units; the last may be
    /// short): 1 if the file system has data there. All 0 on a device. False if there is no buffer.
    fn find_data(&mut self, number: u64, bytes: Range<u64>, unit_bytes: u64) -> bool;
    /// The data is a byte for each block of the chunk: 1 if a write there may need new space.
    /// All 0 on a device. False if there is no buffer.
    fn find_holes(&mut self, number: u64, offset: u64, length: u32) -> bool;
    /// Changes data that a read has returned and that nobody shares. `change` returns the new
    /// length, which is no greater.
    fn edit(data: Self::Payload, change: impl FnOnce(&mut [u8]) -> usize) -> Self::Payload;
    /// The data is the page, with zeros past the file's end. False if there is no buffer.
    fn read_sums(&mut self, page: u64) -> bool;
    /// Up to 64 whole pages of the checksum file. Durable when it finishes.
    fn write_sums(&mut self, batch: &Batch);
    /// Whether the disk has given up its reserve, or has none. Asked in every busy turn.
    fn is_full(&self) -> bool;
    /// Asked once a heartbeat.
    fn condition(&self) -> Condition;
    /// The image's modification time in nanoseconds when its last sync ended; 0 for a device.
    fn image_time(&self) -> u64;
    /// Lets operations reach this far. What the image gains is durable zeros. Only while no read,
    /// write or zeroing runs.
    fn grow(&mut self, size_bytes: u64) -> io::Result<()>;
    /// Makes every finished write and zeroing durable.
    fn sync_image(&mut self);
    /// A sync, after which reads show what is really on the disk.
    fn sync_and_drop_cache(&mut self);
    /// Durable when it finishes.
    fn write_metadata(&mut self, batch: &Batch);
    fn log_kind(&self) -> LogKind;
    /// Whole pages. Durable when it finishes.
    fn write_log(&mut self, offset: u64, record: &[u8]);
    /// For [`LogKind::Mark`]. It takes effect at once, or returns false.
    fn mark(&mut self, key: u64, applied: Seq) -> bool;
    /// Only while no read, write, zeroing or record runs.
    fn replay(&mut self, replay: Replay);
    /// These run one at a time, in order unless one [may wait](KeptJob::may_wait): up to two besides the `RUNNING_MAX` data operations. It takes
    /// `input`, or gives the job back if there is no buffer for the answer.
    fn start_kept(
        &mut self,
        job: Box<KeptJob>,
        input: &mut Option<Self::Payload>,
        answer_bytes: usize,
    ) -> Result<(), Box<KeptJob>>;

    /// The job whose [`Task::Kept`] has just finished.
    fn take_kept(&mut self) -> Box<KeptJob>;

    /// `None` if there is no buffer at present.
    fn copy_of(&mut self, bytes: &[u8]) -> Option<Self::Payload>;
    /// Takes effect at once. Outlives the process, but not the power.
    fn note(&mut self, note: CrashNote);

    /// The offsets of blocks that are known to be unreadable.
    fn bad_blocks(&self) -> impl Iterator<Item = u64> {
        std::iter::empty()
    }
    /// On a device a punch may have to write its zeros, and frees nothing.
    fn is_device(&self) -> bool {
        false
    }
    /// Whether [`Medium::data_after`](crate::Medium::data_after) skips what has never been written.
    fn reports_holes(&self) -> bool {
        !self.is_device()
    }
    /// Says that this range is about to be read.
    fn expect_read(&self, _offset: u64, _length: u32) {}
    /// Whether the disk would rather start what it has than be given more in this turn.
    fn has_full_batch(&self) -> bool {
        false
    }
    /// How long it must have been idle before the store gives back memory and calls [`rest`](Self::rest).
    const REST_AFTER: Option<Duration> = None;
    /// Lets go of what only a busy disk needs. Only while nothing runs.
    fn rest(&mut self) {}
    /// Starts what was asked for since the last call, if that has not happened yet.
    fn submit(&mut self);
    fn poll(&mut self) -> Option<Finished<Self::Payload>>;
}
