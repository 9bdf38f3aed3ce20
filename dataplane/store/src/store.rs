//! What must reach the disk before what: data, then the sync, then the rank that vouches for it.

use std::io;

use tercet_protocol::{
    Durability, Fault, FaultKind, Operation, Promise, Rank, Record, Seq, Standing, Storage,
};

use crate::queue::Queue;
use crate::{Disk, Finished, Note, Superblock, Task};

/// The next superblock, on its way.
#[derive(Debug)]
enum Commit {
    Syncing(Superblock),
    Writing(Superblock),
}

/// Flushes that wait together share a sync. The oldest is not kept waiting for the newest.
#[derive(Clone, Copy, Debug)]
struct FlushesWanted {
    oldest: Seq,
    newest: Seq,
}

#[derive(Debug)]
pub struct Store<D: Disk> {
    disk: D,
    queue: Queue<D::Payload>,
    stored: Superblock,
    standing: Standing,
    commit: Option<Commit>,
    flushes: Option<FlushesWanted>,
    fault: Option<Fault>,
}

impl<D: Disk> Store<D> {
    /// `stored` is on the disk, and `standing` is noted there.
    pub fn new(disk: D, stored: Superblock, standing: Standing) -> Self {
        Self {
            disk,
            queue: Queue::new(),
            stored,
            standing,
            commit: None,
            flushes: None,
            fault: None,
        }
    }

    pub fn disk_mut(&mut self) -> &mut D {
        &mut self.disk
    }

    /// Collects results and starts what they allow. Returns whether anything happened.
    pub fn poll(&mut self) -> bool {
        let mut worked = false;
        loop {
            // Between any two starts, since a store in memory finishes each at once.
            while let Some(finished) = self.disk.poll() {
                self.finish(finished);
                worked = true;
            }
            let mut note = self.note();
            let announce = |disk: &mut D, seq| {
                note.standing.started = note.standing.started.max(seq);
                disk.note(note);
            };
            if !self.queue.start_next(&mut self.disk, announce) {
                break;
            }
            self.standing = note.standing;
            worked = true;
        }
        worked |= self.start_flush();
        self.disk.submit();
        worked
    }

    /// Call until it returns true. Then all is durable, and the next start needs no note.
    pub fn stop(&mut self) -> bool {
        if !self.is_idle() {
            return false;
        }
        if self.stored.stopped_at.is_some() || !self.standing.intact {
            return true;
        }
        let stopped_at = Some(self.standing.started);
        self.sync_then_store(Superblock { stopped_at, ..self.next_at_applied() });
        false
    }

    fn note(&self) -> Note {
        let (generation, epoch) = (self.stored.generation, self.stored.record.rank.epoch);
        Note { generation, epoch, standing: self.standing }
    }

    fn next_at_applied(&self) -> Superblock {
        let mut next = self.stored.reopened();
        next.record.rank.seq = self.standing.applied;
        next
    }

    fn start_flush(&mut self) -> bool {
        let applied = self.standing.applied;
        let Some(FlushesWanted { newest, .. }) =
            self.flushes.filter(|wanted| self.commit.is_none() && wanted.oldest <= applied)
        else {
            return false;
        };
        self.flushes = (newest > applied).then_some(FlushesWanted { oldest: newest, newest });
        if applied > self.stored.record.rank.seq {
            self.sync_then_store(self.next_at_applied());
        }
        true
    }

    fn sync_then_store(&mut self, next: Superblock) {
        assert!(self.commit.is_none());
        self.disk.sync_image();
        self.commit = Some(Commit::Syncing(next));
    }

    fn store(&mut self, next: Superblock) {
        assert!(self.commit.is_none());
        self.disk.write_metadata(next.offset(), &next.encode());
        self.commit = Some(Commit::Writing(next));
    }

    fn finish(&mut self, Finished { task, result }: Finished<D::Payload>) {
        match (task, result) {
            (Task::Data(number), Ok(data)) => {
                // After a disk error, what is applied may be lost, so the count stands still.
                let applied = self.queue.finish(number, data).filter(|_| !self.has_failed());
                self.standing.applied = applied.unwrap_or(self.standing.applied);
            }
            (Task::Data(number), Err(cause)) => {
                self.queue.stop_running(number);
                let is_full = matches!(
                    cause.kind(),
                    io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                );
                self.fail(
                    if is_full { FaultKind::Full } else { FaultKind::Disk },
                    "using the image",
                    &cause,
                );
            }
            (Task::Commit, result) => match (self.commit.take().expect("one is running"), result) {
                (Commit::Syncing(next), Ok(_)) if !self.has_failed() => self.store(next),
                (Commit::Syncing(_), Ok(_)) => {}
                (Commit::Writing(next), Ok(_)) => {
                    if next.record.rank.epoch != self.stored.record.rank.epoch {
                        self.standing = Standing { applied: Seq(0), started: Seq(0), intact: true };
                    }
                    self.stored = next;
                }
                // A failed sync is never retried: the kernel may have dropped the pages.
                (Commit::Syncing(_), Err(cause)) => {
                    self.fail(FaultKind::Disk, "syncing the image", &cause)
                }
                (Commit::Writing(_), Err(cause)) => {
                    self.fail(FaultKind::Disk, "writing metadata", &cause)
                }
            },
        }
        self.disk.note(self.note());
    }

    fn has_failed(&self) -> bool {
        self.fault.as_ref().is_some_and(|fault| fault.kind == FaultKind::Disk)
    }

    fn fail(&mut self, kind: FaultKind, action: &str, cause: &io::Error) {
        if !self.has_failed() {
            self.fault = Some(Fault {
                kind,
                text: format!("the replica's disk failed in {action}: {cause}"),
            });
        }
        self.standing.intact &= kind == FaultKind::Full;
        self.queue.drop_waiting();
        self.flushes = None;
    }
}

impl<D: Disk> Storage for Store<D> {
    type Payload = D::Payload;

    fn record(&self) -> &Record {
        &self.stored.record
    }

    fn standing(&self) -> Standing {
        self.standing
    }

    fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    fn is_idle(&self) -> bool {
        self.queue.is_idle() && self.commit.is_none() && self.flushes.is_none()
    }

    fn has_room(&self) -> bool {
        self.queue.has_room()
    }

    fn push(&mut self, operation: Operation<D::Payload>) {
        if self.fault.is_none() {
            self.queue.push(operation);
        }
    }

    fn flush(&mut self, seq: Seq) {
        if self.fault.is_none() && seq > self.stored.record.rank.seq {
            let wanted = self.flushes.get_or_insert(FlushesWanted { oldest: seq, newest: seq });
            wanted.newest = wanted.newest.max(seq);
        }
    }

    fn finished_read(&self) -> Option<(u64, &D::Payload)> {
        self.queue.finished_reads.front().map(|(id, data)| (*id, data))
    }

    fn discard_finished_read(&mut self) {
        self.queue.finished_reads.pop_front();
    }

    fn retry(&mut self) {
        self.queue.reset();
        self.fault.take_if(|fault| fault.kind == FaultKind::Full);
    }

    fn store_promise(&mut self, promise: Promise) {
        let mut next = self.stored.reopened();
        next.record.promise = promise;
        self.store(next);
    }

    fn begin_epoch(&mut self, durability: Durability) {
        let mut next = self.stored.reopened();
        let record = &mut next.record;
        record.base = record.last_write(self.standing.applied);
        record.rank = Rank { epoch: record.promise.epoch, seq: Seq(0) };
        record.durability = durability;
        self.sync_then_store(next);
    }
}
