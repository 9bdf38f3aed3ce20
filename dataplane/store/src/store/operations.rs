//! Starts the stream's operations in order, and takes each through its reads and writes.

use std::io;
use std::ops::Range;

use tercet_protocol::{Blocks, FaultKind, Operation, Seq};

use super::{Store, extent, fault_kind};
use crate::queue::{Edges, Parked, Purpose};
use crate::{Disk, Stamp, UNWRITABLE};

impl<D: Disk> Store<D> {
    /// False if there is none, or it must wait.
    pub(super) fn start_next(&mut self) -> bool {
        let Some(next) = self.queue.waiting.front() else { return false };
        if self.commits.is_holding_stream() || self.snapshots.is_storing {
            return false;
        }
        match *next {
            Operation::Write { seq, offset, ref payload, .. } => {
                self.start_change(seq, extent(offset, payload.as_ref().len() as u32), false)
            }
            Operation::Zero { seq, offset, length, .. } => {
                self.start_change(seq, extent(offset, length), true)
            }
            Operation::Read { id, offset, length } => self.start_read(id, extent(offset, length)),
            Operation::Map { id, offset, length } => self.map(id, &extent(offset, length)),
            Operation::Query { id, query, offset, length } => {
                self.start_query(id, query, extent(offset, length))
            }
            Operation::Snapshots { seq, ref table } => self.change_snapshots(seq, &table.clone()),
            Operation::Describe(step) if step.level.is_of_snapshots() => {
                self.describe_snapshots(step)
            }
            Operation::Match { step, stamp, .. } if step.level.is_of_snapshots() => {
                self.match_snapshots(step, stamp)
            }
            Operation::Describe(step) => self.describe(step),
            Operation::Match { step, stamp, .. } => self.start_match(step, Stamp(stamp)),
            Operation::Mend { chunk, blocks, .. } => self.start_mend(chunk, blocks),
            Operation::SetSums { chunk, .. } => self.set_sums(chunk),
            Operation::Members { .. } | Operation::Join(_) => self.start_barrier(),
        }
    }

    #[inline]
    pub(super) fn finish_operation(
        &mut self,
        number: u64,
        result: io::Result<Option<D::Payload>>,
        unreadable: Blocks,
    ) {
        match (self.queue.get_mut(number).purpose, result) {
            (Purpose::Change(_), Ok(_)) => self.end_operation(number),
            (purpose, Err(cause)) if purpose.is_writing() => {
                self.fail_write(number, purpose, &cause)
            }
            // A read that fails says that those blocks are bad here, and no more.
            (_, result) => self.proceed(number, result.ok().flatten(), unreadable),
        }
    }

    #[cold]
    #[inline(never)]
    fn fail_write(&mut self, number: u64, purpose: Purpose, cause: &io::Error) {
        let kind = match purpose {
            _ if cause.kind() != UNWRITABLE => fault_kind(cause),
            Purpose::Copy(step, stamp) if self.bear_failed_copy(number, step, stamp) => return,
            Purpose::Change(seq) | Purpose::Edges(Edges { seq, .. }) => FaultKind::Unwritable(seq),
            _ => FaultKind::Unwritable(Seq(0)),
        };
        self.abort(number);
        self.fail_io(kind, "writing the image", cause);
    }

    /// Takes the next step of an operation whose I/O has ended, or parks it until its checksums come.
    #[inline(never)]
    fn proceed(&mut self, number: u64, data: Option<D::Payload>, unreadable: Blocks) {
        if self.fault.is_some() {
            return self.abort(number);
        }
        let result = match self.queue.get_mut(number).purpose {
            Purpose::Read(reading) => self.finish_read(number, reading, data),
            Purpose::Edges(edges) => self.finish_edge(number, edges, data, unreadable),
            Purpose::Mend => {
                self.end_operation(number);
                Ok(())
            }
            Purpose::Describe(step) => self.finish_description(number, step, data, unreadable),
            purpose => self.finish_match(number, purpose, data, unreadable),
        };
        if let Err(data) = result {
            self.queue.parked.push_back(Parked::ForSums { number, data, unreadable });
        }
    }

    /// A further read of a running operation, now or once there is a buffer.
    pub(super) fn read_more(&mut self, number: u64, bytes: Range<u64>, is_thorough: bool) {
        let read = if is_thorough { D::reread } else { D::read };
        if !read(&mut self.disk, number, bytes.start, (bytes.end - bytes.start) as u32) {
            self.queue.parked.push_back(Parked::ForBuffer { number, bytes, is_thorough });
        }
    }

    /// Returns whether any has gone on.
    #[inline(never)]
    pub(super) fn resume_parked(&mut self) -> bool {
        let count = self.queue.parked.len();
        for _ in 0..count {
            match self.queue.parked.pop_front() {
                Some(Parked::ForSums { number, data, unreadable }) => {
                    self.proceed(number, data, unreadable)
                }
                Some(Parked::ForBuffer { number, bytes, is_thorough }) => {
                    self.read_more(number, bytes, is_thorough)
                }
                None => break,
            }
        }
        self.queue.parked.len() < count
    }

    #[inline]
    pub(super) fn end_operation(&mut self, number: u64) {
        self.queue.stop(number);
        if let Some(applied) = self.queue.complete(number) {
            self.advance(applied);
        }
    }

    /// Ends an operation that has not done its work. Nothing behind it ever counts as applied.
    #[cold]
    #[inline(never)]
    pub(super) fn abort(&mut self, number: u64) {
        let running = self.queue.stop(number);
        if matches!(
            running.purpose,
            Purpose::Change(_) | Purpose::Edges(_) | Purpose::Copy(..) | Purpose::Recheck(..)
        ) {
            for chunk in self.geometry.chunks_touching(&running.bytes) {
                self.set_stamp(chunk, Stamp::UNKNOWN);
            }
        }
    }
}
