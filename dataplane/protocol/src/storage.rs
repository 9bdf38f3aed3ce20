//! What a [`Replica`](crate::Replica) needs from the store beneath it.

use crate::{Durability, Promise, Record, Seq};

/// One step of the stream.
#[derive(Debug)]
pub enum Operation<P> {
    Write { seq: Seq, offset: u64, payload: P },
    Zero { seq: Seq, offset: u64, length: u32, punch: bool },
    Read { id: u64, offset: u64, length: u32 },
}

/// How far the image is ahead of the stored rank, and how sure that is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// Every write of the rank's epoch up to here is in the image.
    pub applied: Seq,
    /// No write after this one has touched the image. Meaningful only while intact.
    pub started: Seq,
    /// Nothing that this replica voted for is lost.
    pub intact: bool,
}

impl Standing {
    /// Whether the image is exactly the volume as it was at `applied`.
    pub fn is_exact(&self) -> bool {
        self.intact && self.started <= self.applied
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// A write found no space. Nothing was lost, and it can be sent again.
    Full,
    /// The disk failed, and may have lost anything that was not durable.
    Disk,
    /// The relay's message was refused.
    Protocol,
}

/// Why a replica stopped following its stream.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct Fault {
    pub kind: FaultKind,
    pub text: String,
}

/// Every method returns at once. The work shows later, in `standing`, `record` and `finished_read`.
pub trait Storage {
    type Payload: AsRef<[u8]>;

    /// What is durable.
    fn record(&self) -> &Record;
    fn standing(&self) -> Standing;
    fn fault(&self) -> Option<&Fault>;
    /// Whether everything that was asked for has ended, well or badly.
    fn is_idle(&self) -> bool;
    fn has_room(&self) -> bool;

    /// Operations that overlap take effect in the order given. Needs room.
    fn push(&mut self, operation: Operation<Self::Payload>);
    /// Raises the stored rank to `seq` or beyond, once that is applied and synced.
    fn flush(&mut self, seq: Seq);
    /// The oldest read whose data is ready, with its id.
    fn finished_read(&self) -> Option<(u64, &Self::Payload)>;
    fn discard_finished_read(&mut self);

    /// Clears a [`FaultKind::Full`], so that a new stream can try again. Only when idle.
    fn retry(&mut self);
    /// Only when idle.
    fn store_promise(&mut self, promise: Promise);
    /// Syncs the image and takes rank 0 of the promised epoch. Only when idle.
    fn begin_epoch(&mut self, durability: Durability);
}
