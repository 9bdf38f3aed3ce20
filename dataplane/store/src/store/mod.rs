//! A replica's state, and what a failure of its disk does to that.

mod catch_up;
mod changes;
mod commits;
mod descriptions;
mod integrity;
mod keeping;
mod logging;
mod matches;
mod mends;
mod operations;
mod reads;
mod rest;
mod snapshots;
mod sum_io;

use std::io;
use std::ops::Range;
use std::time::Duration;

use tercet_protocol::{
    Answer, Fault, FaultKind, Geometry, Instant, Marker, Operation, Progress, Promise, Rank,
    Record, ReplicaCondition, ReplicaId, ReplicaProgress, Seq, SnapshotState, Storage, ZEROS,
    sum_block,
};

use crate::disk::UNREACHABLE;
use crate::flags::Flags;
use crate::queue::{Parked, Queue};
use crate::stamps::Stamps;
use crate::sums::{ChunkSums, SumCache};
use crate::{Batch, CrashNote, Disk, Finished, Loaded, LoggedSums, Stamp, Superblock, Task};
use commits::Commits;
use integrity::Integrity;
use logging::Logging;
use matches::Survey;
use snapshots::Snapshotting;

#[derive(Debug)]
pub struct Store<D: Disk> {
    disk: D,
    geometry: Geometry,
    stored: Superblock,
    standing: ReplicaProgress,
    /// No change has begun beyond the standing's rank.
    is_exact: bool,
    stamps: Stamps,
    /// In order, the regions whose holes have been taken for zeros since the start.
    guessed: Vec<u64>,
    /// From the replay at its start, until it joins.
    logged_sums: LoggedSums,
    flags: Flags,
    sums: SumCache,
    sums_of_zeros: ChunkSums,
    pages_loading: usize,
    /// How long changes must pause before all checksums are written, and when they will have.
    sums_idle_time: Duration,
    sums_idle_at: Option<Instant>,
    /// When the oldest are written if changes never pause.
    sums_stale_at: Option<Instant>,
    sums_batch: Batch,
    integrity: Integrity,
    queue: Queue<D::Payload>,
    commits: Commits,
    log: Logging,
    snapshots: Snapshotting,
    fault: Option<Fault>,
    now: Instant,
    /// When it gives back what only a busy image needs. The last instant stands for never.
    rest_at: Instant,

    // Of the present stream, or the last.
    begun: Seq,
    applied: Seq,
    is_current: bool,
    survey: Survey,
}

impl<D: Disk> Store<D> {
    pub fn new(
        disk: D,
        Loaded { stored, standing, is_exact, stamps, flags, sums, guessed, logged_sums, keeper }: Loaded,
    ) -> Self {
        let geometry = stored.record.geometry;
        Self {
            log: Logging::new(disk.log_kind()),
            snapshots: Snapshotting::new(keeper),
            disk,
            geometry,
            integrity: Integrity::new(&stored),
            sums_idle_time: flags.quiet() / sum_io::IDLE_SHARE,
            stored,
            standing,
            is_exact,
            stamps,
            guessed,
            logged_sums,
            flags,
            sums,
            sums_of_zeros: ChunkSums::of_zeros(sum_block(geometry, &[])),
            pages_loading: 0,
            sums_idle_at: None,
            sums_stale_at: None,
            sums_batch: Batch::with_capacity(SumCache::WRITE_BYTES_MAX),
            queue: Queue::new(),
            commits: Commits::new(),
            fault: None,
            now: Instant(0),
            rest_at: Instant(u64::MAX),
            begun: Seq(0),
            applied: Seq(0),
            is_current: false,
            survey: Survey::new(geometry),
        }
    }

    pub fn disk_mut(&mut self) -> &mut D {
        &mut self.disk
    }

    /// Of those that it has yet to finish.
    pub fn writes_longer_than(&self, length: usize) -> usize {
        self.queue.writes_longer_than(length)
    }

    /// `None` while the chunk's bytes may be changing.
    pub fn settled_stamp(&self, chunk: u64) -> Option<Stamp> {
        (!self.queue.is_running()).then(|| self.stamps.get(chunk))
    }

    /// Collects results and starts what they allow. Returns whether anything happened. Call it no
    /// later than [`deadline`](Self::deadline).
    pub fn poll(&mut self, now: Instant) -> bool {
        self.now = now;
        if self.integrity.next_look <= now {
            self.look_at_disk();
        }
        let mut worked = !self.queue.parked.is_empty() && self.resume_parked();
        if worked {
            self.note();
        }
        loop {
            // Between any two starts, since a store in memory finishes each at once.
            while let Some(Finished { task, result, unreadable }) = self.disk.poll() {
                if let Err(cause) = &result {
                    self.fail_if_unreachable(cause);
                }
                match task {
                    Task::Data(number) => self.finish_operation(number, result, unreadable),
                    Task::Sync => self.finish_sync(result.map(drop)),
                    Task::Metadata => self.finish_metadata(result.map(drop)),
                    Task::SumsRead(page) => self.finish_loading(page, result),
                    Task::SumsWrite => self.finish_writing_sums(result.map(drop)),
                    Task::Log => self.finish_record(result.map(drop)),
                    Task::Kept => self.finish_job(result),
                    Task::Replay(outcome) => {
                        self.finish_replay(result.map(|_| outcome.expect("it has succeeded")))
                    }
                }
                self.note();
                worked = true;
            }
            if self.disk.has_full_batch() || !self.start_next() {
                break;
            }
            worked = true;
        }
        self.mark_applied();
        self.log.expects_more = self.disk.has_full_batch() && !self.queue.waiting.is_empty();
        worked |= self.drive_commits();
        if self.snapshots.summary.needs_upkeep {
            self.start_upkeep();
        }
        self.disk.submit();
        self.rest_if_idle(worked);
        worked
    }

    /// Before any vote, so that `kill -9` cannot make the replica forget one.
    fn note(&mut self) {
        self.disk.note(CrashNote {
            generation: self.stored.generation,
            standing: self.standing,
            is_syncing: self.commits.is_syncing(),
            is_exact: self.is_exact,
        });
    }

    #[inline]
    fn marker(&self) -> Marker {
        Marker::of(self.stored.record.volume)
    }

    fn rank_at(&self, seq: Seq) -> Rank {
        Rank { epoch: self.stored.record.promise.epoch, seq }
    }

    fn advance(&mut self, applied: Seq) {
        // After a disk error, what is applied may be lost, so the count stands still.
        if !self.has_failed() {
            self.applied = applied;
            if self.is_current {
                self.standing.rank = self.rank_at(applied);
                self.is_exact = self.begun <= applied;
            }
        }
    }

    fn set_stamp(&mut self, chunk: u64, stamp: Stamp) {
        let old = self.stamps.get(chunk);
        if old != stamp {
            self.restamp(chunk, old, stamp);
        }
    }

    /// Also marks the chunk's region as changed by what has started so far.
    #[inline]
    fn restamp(&mut self, chunk: u64, old: Stamp, new: Stamp) {
        let region = self.geometry.region_of(chunk);
        self.stamps.set(chunk, new);
        self.flags.note_change(region, self.now, self.queue.next_number());
        if new == Stamp::ZEROS {
            self.flags.note_new_zeros(region);
        } else if old == Stamp::ZEROS {
            self.flags.weigh(region, self.stamps.data_chunks(region));
        }
    }

    fn has_failed(&self) -> bool {
        self.fault.as_ref().is_some_and(|fault| fault.kind == FaultKind::Disk)
    }

    #[cold]
    #[inline(never)]
    fn fail_io(&mut self, kind: FaultKind, action: &str, cause: &io::Error) {
        if cause.kind() != UNREACHABLE || kind == FaultKind::Disk {
            self.fail(kind, format!("the replica's disk failed in {action}: {cause}"));
        }
    }

    fn fail(&mut self, kind: FaultKind, text: String) {
        if !self.has_failed() {
            self.fault = Some(Fault { kind, text });
        }
        self.queue.waiting.clear();
        self.snapshots.is_synced = false;
        self.snapshots.draft.take().into_iter().for_each(|job| self.recycle(job));
        self.commits.abandon();
        self.integrity.verified = None;
        while let Some(Parked::ForSums { number, .. } | Parked::ForBuffer { number, .. }) =
            self.queue.parked.pop_front()
        {
            self.abort(number);
        }
        if kind == FaultKind::Disk {
            self.standing = ReplicaProgress { rank: self.stored.record.rank, intact: false };
            self.is_current = false;
            for region in self.flags.raised() {
                for chunk in self.geometry.chunks_of(region) {
                    // Zeros that have been there since the region was saved are durable.
                    if self.stamps.get(chunk) != Stamp::ZEROS || self.flags.has_new_zeros(region) {
                        self.set_stamp(chunk, Stamp::UNKNOWN);
                    }
                }
            }
        }
    }
}

fn extent(offset: u64, length: u32) -> Range<u64> {
    offset..offset + u64::from(length)
}

fn is_zeros(block: &[u8]) -> bool {
    *block == ZEROS[..block.len()]
}

fn fault_kind(cause: &io::Error) -> FaultKind {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => FaultKind::Full,
        UNREACHABLE => FaultKind::Missing,
        _ => FaultKind::Disk,
    }
}

impl<D: Disk> Storage for Store<D> {
    type Payload = D::Payload;

    fn record(&self) -> &Record {
        &self.stored.record
    }

    fn standing(&self) -> ReplicaProgress {
        self.standing
    }

    fn progress(&self) -> Progress {
        let durable = self.is_current.then(|| self.durable());
        Progress { applied: self.applied, durable }
    }

    fn lost_votes(&self) -> u32 {
        self.stored.lost_votes
    }

    fn unknown_chunks(&self) -> u64 {
        self.stamps.unknown_chunks()
    }

    fn has_doubts(&self) -> bool {
        self.stamps.unknown_chunks() > 0 || !self.guessed.is_empty()
    }

    fn is_exact(&self) -> bool {
        self.is_exact && self.standing.intact && self.stored.record.mixed.is_none()
    }

    fn snapshot_state(&self) -> SnapshotState {
        self.snapshots.state()
    }

    #[inline]
    fn has_allowance(&self) -> bool {
        self.integrity.allowance > 0
    }

    #[inline]
    fn lost_snapshot_blocks(&self) -> u64 {
        self.snapshots.summary.lost_blocks
    }

    fn is_full(&self) -> bool {
        self.disk.is_full()
    }

    fn condition(&self) -> ReplicaCondition {
        let Integrity { space, allowance, is_unsummed, is_changed, is_unread, changes, .. } =
            self.integrity;
        ReplicaCondition {
            space,
            allowance,
            is_full: self.is_full(),
            is_unsummed,
            is_changed,
            is_unread,
            changes,
            lost_snapshot_blocks: self.lost_snapshot_blocks(),
        }
    }

    fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }

    fn is_idle(&self) -> bool {
        // A retry syncs the metadata too, and of two syncs at once only one is told of an error.
        let can_retry = !((self.has_failed() || self.needs_replay())
            && (self.commits.is_writing() || self.sums.is_writing()));
        self.queue.waiting.is_empty()
            && !self.queue.is_running()
            && self.commits.is_idle()
            && !self.log.is_busy
            && !self.snapshots.is_keeping
            && !self.snapshots.is_storing
            && can_retry
    }

    fn has_room(&self) -> bool {
        self.queue.has_room()
    }

    fn store_promise(&mut self, promise: Promise, size_bytes: u64) {
        // The report shows the relay if there was no room.
        let grown =
            self.geometry.grown_to(size_bytes).filter(|_| self.disk.grow(size_bytes).is_ok());
        self.commit_promise(promise, grown.unwrap_or(self.geometry));
        self.queue.reset();
        (self.fault, self.is_current, self.integrity.committed) = (None, false, None);
        self.sums.protected = 0..0;
        self.integrity.unwritten.clear();
        self.look_at_disk();
    }

    fn begin(&mut self, position: Seq) {
        (self.begun, self.applied) = (position, position);
        self.survey.restart();
        (self.snapshots.follows, self.snapshots.asked_for) = (false, None);
    }

    fn push(&mut self, operation: Operation<D::Payload>) {
        assert!(self.has_room());
        if let Operation::Write { offset, .. } | Operation::Read { offset, .. } = operation {
            self.sums.prefetch(self.geometry.block_at(offset).0);
        }
        if self.fault.is_none() {
            self.queue.waiting.push_back(operation);
        }
    }

    fn flush(&mut self, seq: Seq) {
        if self.fault.is_none() && self.is_current && seq > self.durable() {
            self.commits.want_flush(seq);
        }
    }

    fn note_committed(&mut self, seq: Seq) {
        self.integrity.committed = Some(seq);
        self.integrity.save_soon(self.now);
    }

    fn note_joined(&mut self, member: ReplicaId) {
        // Without the news, an older origin is merely kept for longer.
        _ = self.integrity.joined.try_push(member);
        self.integrity.save_soon(self.now);
    }

    fn note_verified(&mut self, changes: u32) {
        self.integrity.verified = Some(changes);
        self.follow_verification();
    }

    fn answer(&self) -> Option<&Answer<D::Payload>> {
        self.queue.answers.front()
    }

    fn discard_answer(&mut self) {
        self.queue.answers.pop_front();
    }
}
