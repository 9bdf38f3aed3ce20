//! What must reach the disk before what: data, then the sync, then the metadata that vouches for it.
//!
//! A new superblock and a saving of stamps each go through those stages, and share the disk's one
//! sync and one metadata write at a time. Flags need only the write, and go first. A saving
//! begins with its regions' checksums. A checkpoint is a superblock with a later rank.

use std::io;

use tercet_protocol::{
    Epoch, FaultKind, Geometry, Instant, Operation, Promise, ReplicaProgress, Seq, Storage, Terms,
};

use super::{Store, Survey, fault_kind};
use crate::disk::UNREACHABLE;
use crate::flags::METADATA_WRITE_BYTES;
use crate::layout;
use crate::{Batch, Disk, Replayed, Superblock};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Sums,
    Replaying,
    SyncDue,
    Syncing,
    WriteDue,
    Writing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reason {
    /// Nothing follows from it but what the superblock says.
    Plain,
    /// After a disk error, when the page cache may hold what the disk does not.
    Retry,
    Members,
    Join,
    Stop,
}

#[derive(Debug)]
struct Commit {
    next: Superblock,
    reason: Reason,
    stage: Stage,
}

/// Flushes that wait together share a sync. The oldest is not kept waiting for the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct FlushesWanted {
    oldest: Seq,
    newest: Seq,
}

#[derive(Debug)]
pub(super) struct Commits {
    commit: Option<Commit>,
    saving: Option<Stage>,
    /// The last write that had begun when its regions were chosen.
    saving_covers: Seq,
    flushes: Option<FlushesWanted>,
    is_syncing: bool,
    is_writing: bool,
    is_stopping: bool,
    syncs: u64,
    batch: Batch,
}

impl Commits {
    pub(super) fn new() -> Self {
        Self {
            commit: None,
            saving: None,
            saving_covers: Seq(0),
            flushes: None,
            is_syncing: false,
            is_writing: false,
            is_stopping: false,
            syncs: 0,
            batch: Batch::with_capacity(METADATA_WRITE_BYTES),
        }
    }

    /// The saving of stamps goes on regardless: nobody asked for it, and nobody waits.
    pub(super) fn is_idle(&self) -> bool {
        self.commit.is_none() && self.flushes.is_none()
    }

    pub(super) fn release(&mut self) {
        self.batch.release();
    }

    pub(super) fn is_syncing(&self) -> bool {
        self.is_syncing
    }

    pub(super) fn is_writing(&self) -> bool {
        self.is_writing
    }

    pub(super) fn is_retrying(&self) -> bool {
        self.commit.as_ref().is_some_and(|commit| commit.reason == Reason::Retry)
    }

    pub(super) fn has_commit(&self) -> bool {
        self.commit.is_some()
    }

    pub(super) fn is_joining(&self) -> bool {
        self.commit.as_ref().is_some_and(|commit| commit.reason == Reason::Join)
    }

    pub(super) fn is_holding_stream(&self) -> bool {
        self.commit.as_ref().is_some_and(|commit| commit.reason == Reason::Members)
    }

    pub(super) fn want_flush(&mut self, seq: Seq) {
        let wanted = self.flushes.get_or_insert(FlushesWanted { oldest: seq, newest: seq });
        (wanted.oldest, wanted.newest) = (wanted.oldest.min(seq), wanted.newest.max(seq));
    }

    /// What has been started will make the stream durable up to here.
    #[inline]
    pub(super) fn satisfy_flushes(&mut self, end: Seq) {
        if let Some(FlushesWanted { newest, .. }) =
            self.flushes.take_if(|wanted| wanted.oldest <= end)
        {
            self.flushes = (newest > end).then_some(FlushesWanted { oldest: newest, newest });
        }
    }

    pub(super) fn follow_replay(&mut self, replayed: Replayed) {
        if let Some(commit) = self.commit.as_mut().filter(|commit| commit.stage == Stage::Replaying)
        {
            commit.next.close_log_after(replayed);
            commit.stage = Stage::SyncDue;
        }
    }

    /// A failed sync is never repeated for the same data: the kernel may have dropped the pages.
    pub(super) fn abandon(&mut self) {
        self.flushes = None;
        self.commit.take_if(|commit| commit.stage != Stage::Writing);
        self.saving.take_if(|stage| *stage != Stage::Writing);
    }

    pub(super) fn abandon_saving(&mut self) {
        self.saving.take_if(|stage| *stage == Stage::Sums);
    }

    fn advance(&mut self, from: Stage, to: Stage) -> bool {
        let stages = self.commit.iter_mut().map(|commit| &mut commit.stage).chain(&mut self.saving);
        stages.filter(|stage| **stage == from).map(|stage| *stage = to).count() > 0
    }
}

impl<D: Disk> Store<D> {
    /// How often it has synced its image since it was opened.
    pub fn syncs(&self) -> u64 {
        self.commits.syncs
    }

    pub fn deadline(&self) -> Option<Instant> {
        let or_never = |due: Option<Instant>| due.unwrap_or(Instant(u64::MAX));
        let saving = or_never(self.flags.next_look().filter(|_| self.commits.saving.is_none()));
        let news = or_never(self.integrity.save_at.filter(|_| self.commits.commit.is_none()));
        let due = saving.min(news).min(or_never(self.sums_deadline()));
        let due = if self.may_commit() { due.min(self.rest_at) } else { self.rest_at };
        (due.0 < u64::MAX).then_some(due)
    }

    /// Whether it has nothing to do, to wait for or to say before its deadline.
    pub fn is_quiet(&self) -> bool {
        self.is_at_rest() && self.answer().is_none()
    }

    pub(super) fn is_at_rest(&self) -> bool {
        let Commits { saving, is_syncing, is_writing, .. } = self.commits;
        let has_sums_io = self.pages_loading > 0 || self.sums.is_writing();
        self.is_idle()
            && saving.is_none()
            && !is_syncing
            && !is_writing
            && !has_sums_io
            && !self.snapshots.is_in_upkeep
    }

    /// Call after each poll until it returns true. Unless there is a fault then, all is durable
    /// and the next start needs no note. A full disk is a fault too.
    pub fn stop(&mut self) -> bool {
        self.snapshots.is_stopping = true;
        if !self.is_at_rest() {
            return false;
        }
        let must_keep_log = self.has_failed() || self.needs_replay();
        if must_keep_log || std::mem::replace(&mut self.commits.is_stopping, true) {
            return true;
        }
        self.fault = None;
        self.look_at_disk();
        if self.fault.is_some() {
            return true;
        }
        if self.flags.choose_all() {
            self.start_saving();
        }
        let (ReplicaProgress { rank, intact }, is_exact) = (self.standing, self.is_exact);
        self.commit(Reason::Stop, Stage::SyncDue, |next| {
            (next.record.rank, next.stopped_intact, next.stopped_exact) = (rank, intact, is_exact);
            next.is_log_open = false;
        });
        self.drive_commits();
        self.disk.submit();
        false
    }

    #[cold]
    #[inline(never)]
    fn commit(&mut self, reason: Reason, stage: Stage, change: impl FnOnce(&mut Superblock)) {
        assert!(self.commits.commit.is_none());
        let mut next = self.stored.successor();
        self.integrity.write_to(&mut next);
        next.map_records = self.snapshots.summary.records;
        change(&mut next);
        self.commits.commit = Some(Commit { next, reason, stage });
    }

    #[cold]
    #[inline(never)]
    pub(super) fn commit_promise(&mut self, promise: Promise, geometry: Geometry) {
        let (reason, stage) = match self.stored.replay().filter(|_| self.needs_replay()) {
            Some(replay) => {
                self.log.is_busy = true;
                self.disk.replay(replay);
                (Reason::Retry, Stage::Replaying)
            }
            None if self.has_failed() => (Reason::Retry, Stage::SyncDue),
            None if self.has_logged_votes() => (Reason::Plain, Stage::SyncDue),
            None => (Reason::Plain, Stage::WriteDue),
        };
        let voted = self.durable();
        self.commit(reason, stage, |Superblock { record, is_log_open, .. }| {
            (record.promise, record.geometry, *is_log_open) = (promise, geometry, false);
            record.rank.seq = voted;
        });
    }

    /// Not during a join, after which the image is no longer mixed.
    pub(super) fn commit_mixed(&mut self, epoch: Epoch) {
        if self.commits.commit.is_none() {
            self.commit(Reason::Plain, Stage::WriteDue, |next| next.record.mixed = Some(epoch));
        }
    }

    /// Syncs the image, and changes no rank.
    pub(super) fn commit_sync(&mut self) {
        self.commit(Reason::Plain, Stage::SyncDue, |_| {});
    }

    /// Stores the rank that it has applied, unless another superblock is on its way.
    pub(super) fn want_checkpoint(&mut self) {
        if self.commits.commit.is_none() {
            self.checkpoint();
        }
    }

    /// For the operations that store a rank of their own, once all before them are applied.
    #[cold]
    #[inline(never)]
    pub(super) fn start_barrier(&mut self) -> bool {
        // After a crash, only its saved record tells a block that could not be written from a good one.
        let owes_a_record = !self.integrity.unwritten.is_empty()
            && (self.sums.has_urgent() || self.sums.is_writing());
        if self.queue.is_running() || self.commits.commit.is_some() || owes_a_record {
            return false;
        }
        if let Some(Operation::Join(terms)) = self.queue.waiting.front()
            && !self.has_tables_to_join(terms.is_source)
        {
            return false;
        }
        match self.queue.waiting.pop_front() {
            Some(Operation::Members { seq, members }) if self.is_current => {
                let rank = self.rank_at(seq);
                self.commit(Reason::Members, Stage::SyncDue, |next| {
                    (next.record.rank, next.record.members) = (rank, *members);
                });
            }
            // Its join will bring the list.
            Some(Operation::Members { seq, .. }) => self.advance(seq),
            Some(Operation::Join(terms)) => self.join(*terms),
            _ => unreachable!("the caller found one of these"),
        }
        true
    }

    fn join(&mut self, Terms { members, durability, lineage, is_source }: Terms) {
        if is_source {
            self.adopt_image();
        }
        if !self.survey.is_complete() || self.stamps.unknown_chunks() > 0 {
            let text = "the relay called a repair finished that was not";
            return self.fail(FaultKind::Protocol, text.into());
        }
        for region in std::mem::take(&mut self.guessed) {
            self.flags.note_change(region, self.now, self.queue.next_number());
        }
        self.logged_sums.clear();
        let rank = self.rank_at(self.applied);
        self.commit(Reason::Join, Stage::SyncDue, |next| {
            next.open_log();
            let record = &mut next.record;
            record.committed.take_if(|_| record.rank.epoch != rank.epoch);
            (record.rank, record.mixed, record.lineage) = (rank, None, lineage);
            (record.members, record.durability) = (members, durability);
        });
    }

    /// A saving that began during a replay could be writing while the retry syncs the metadata.
    fn may_commit(&self) -> bool {
        let is_replaying = |commit: &Commit| commit.stage == Stage::Replaying;
        self.fault.is_none() && !self.commits.commit.as_ref().is_some_and(is_replaying)
    }

    #[inline]
    pub(super) fn drive_commits(&mut self) -> bool {
        let is_needed = !self.commits.is_idle()
            || self.commits.saving.is_some()
            || self.log_needs_checkpoint()
            || !self.queue.waiting.is_empty()
            || self.flags.next_look().is_some_and(|due| due <= self.now)
            || self.integrity.save_at.is_some_and(|due| due <= self.now)
            || self.has_sums_to_write();
        is_needed && self.may_commit() && self.advance_commits()
    }

    #[inline(never)]
    fn advance_commits(&mut self) -> bool {
        let mut worked = self.start_flush();
        if self.commits.saving.is_none() && self.choose_regions_to_save() {
            self.start_saving();
        }
        if self.has_sums_to_write() {
            self.write_sums();
            worked = true;
        }
        let has_news = self.commits.commit.is_none()
            && self.integrity.save_at.take_if(|due| *due <= self.now).is_some();
        // Nothing may follow the superblock that says that it stopped cleanly.
        if self.commits.commit.is_none() && !self.commits.is_stopping {
            let frees_log = (has_news || self.log_needs_checkpoint()) && self.has_records_to_free();
            let frees_saving = self.is_saving_held() && self.applied >= self.commits.saving_covers;
            if self.is_current && (frees_log || frees_saving) {
                self.checkpoint();
            } else if has_news {
                self.commit(Reason::Plain, Stage::WriteDue, |_| {});
            }
        }
        if !self.commits.is_syncing && self.commits.advance(Stage::SyncDue, Stage::Syncing) {
            (self.commits.is_syncing, worked) = (true, true);
            self.commits.syncs += 1;
            self.note();
            match self.commits.commit.as_ref().filter(|commit| commit.stage == Stage::Syncing) {
                Some(Commit { reason: Reason::Retry, .. }) => self.disk.sync_and_drop_cache(),
                _ => self.disk.sync_image(),
            }
        }
        worked | (!self.commits.is_writing && self.start_metadata_write())
    }

    fn start_saving(&mut self) {
        self.flags.chosen().for_each(|region| self.sums.hurry(&self.geometry.chunks_of(region)));
        (self.commits.saving, self.commits.saving_covers) = (Some(Stage::Sums), self.begun);
        self.follow_sums();
    }

    /// A replay raises no flag, so none may fall while it could still change that region.
    fn is_saving_held(&self) -> bool {
        self.commits.saving.is_some()
            && self.stored.is_log_open
            && self.stored.record.rank.seq < self.commits.saving_covers
    }

    /// Lets whatever waits for checksums to be written go on, if they are.
    pub(super) fn follow_sums(&mut self) {
        if !self.sums.has_urgent() && !self.sums.is_writing() {
            self.commits.advance(Stage::Sums, Stage::SyncDue);
            self.follow_verification();
        }
    }

    fn start_flush(&mut self) -> bool {
        let before = self.commits.flushes;
        self.commits.satisfy_flushes(self.durable());
        if let Some(FlushesWanted { oldest, .. }) = self.commits.flushes
            && !self.commit_by_log(oldest)
            && self.commits.commit.is_none()
            && oldest <= self.applied
        {
            self.checkpoint();
        }
        self.commits.flushes != before
    }

    fn checkpoint(&mut self) {
        let applied = self.applied;
        self.commits.satisfy_flushes(applied);
        self.commit(Reason::Plain, Stage::SyncDue, |next| next.record.rank.seq = applied);
    }

    fn is_waiting_for_flag(&self) -> bool {
        let next = self.queue.waiting.front();
        next.is_some_and(|next| {
            self.regions_changed_by(next).any(|region| !self.flags.is_up(region))
        })
    }

    fn choose_regions_to_save(&mut self) -> bool {
        let finished = self.queue.first_unfinished();
        if self.flags.needs_room(self.is_waiting_for_flag(), self.now)
            && self.flags.choose_oldest(finished)
        {
            return true;
        }
        self.flags.next_look().is_some_and(|due| due <= self.now)
            && self.flags.choose_quiet(self.now, finished)
    }

    /// Whether nearly all chunks of zeros are holes, which a start can tell without reading them.
    fn is_sparse(&self) -> bool {
        let allocated = self.integrity.space.used / self.geometry.chunk_bytes();
        self.disk.reports_holes()
            && allocated <= self.stamps.all_data_chunks() + self.flags.limit_chunks() / 16
    }

    /// Also those of the operations that wait behind the first, so that they share one write.
    #[cold]
    #[inline(never)]
    fn raise_flags(&mut self) {
        let is_sparse = self.is_sparse();
        for index in 0..self.queue.waiting.len() {
            if self.flags.is_at_limit() {
                break;
            }
            for region in self.regions_changed_by(&self.queue.waiting[index]) {
                let data = if is_sparse {
                    self.stamps.data_chunks(region)
                } else {
                    self.geometry.fanout()
                };
                self.flags.raise(region, data, self.now);
            }
        }
        if is_sparse {
            self.flags.raise_empty_neighbours(&self.stamps, self.now);
        }
        self.flags.write_rising(&mut self.commits.batch);
    }

    fn start_metadata_write(&mut self) -> bool {
        self.commits.batch.clear();
        if self.is_waiting_for_flag() {
            self.raise_flags();
        }
        let may_save = !self.is_saving_held();
        let Commits { commit, saving, batch, is_writing, .. } = &mut self.commits;
        if let Some(commit) = commit.as_mut().filter(|commit| commit.stage == Stage::WriteDue) {
            if commit.reason == Reason::Stop {
                commit.next.image_time = self.disk.image_time();
            }
            commit.next.write_to(batch);
            layout::write_new_groups(self.geometry.regions(), &commit.next.record, batch);
            commit.stage = Stage::Writing;
        }
        let is_saving = batch.is_empty() && *saving == Some(Stage::WriteDue) && may_save;
        if is_saving {
            self.flags.write_chosen(&self.stamps, batch);
            *saving = (!batch.is_empty()).then_some(Stage::Writing);
        }
        if !batch.is_empty() {
            self.disk.write_metadata(batch);
            *is_writing = true;
        }
        *is_writing || is_saving
    }

    #[cold]
    #[inline(never)]
    pub(super) fn finish_sync(&mut self, result: io::Result<()>) {
        self.commits.is_syncing = false;
        match result {
            Ok(()) => _ = self.commits.advance(Stage::Syncing, Stage::WriteDue),
            // It never began, and the store has failed for that.
            Err(cause) if cause.kind() == UNREACHABLE => {}
            Err(cause) => self.fail_io(FaultKind::Disk, "syncing the image", &cause),
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn finish_metadata(&mut self, result: io::Result<()>) {
        self.commits.is_writing = false;
        self.flags.finish_rising(result.is_ok());
        let commit = self.commits.commit.take_if(|commit| commit.stage == Stage::Writing);
        let was_saving = self.commits.saving.take_if(|stage| *stage == Stage::Writing).is_some();
        match (result, commit) {
            // Stamps that found no space only cost a rereading after the next start.
            (Err(cause), _) if !(was_saving && fault_kind(&cause) == FaultKind::Full) => {
                self.fail_io(fault_kind(&cause), "writing metadata", &cause);
            }
            (_, Some(commit)) => self.finish_commit(commit),
            _ if was_saving && self.fault.is_none() => self.commits.saving = Some(Stage::WriteDue),
            _ => {}
        }
    }

    fn finish_commit(&mut self, Commit { next, reason, .. }: Commit) {
        if reason == Reason::Join || next.is_log_open != self.stored.is_log_open {
            self.log.reset(self.begun);
            self.commits.saving_covers = Seq(0);
        }
        self.stored = next;
        self.log.note_checkpoint(self.stored.record.rank.seq);
        if self.geometry != self.stored.record.geometry {
            self.geometry = self.stored.record.geometry;
            self.stamps.grow(self.geometry);
            self.sums.grow(self.geometry);
            self.flags.grow(self.geometry.regions() as usize);
            self.survey = Survey::new(self.geometry);
        }
        let rank = self.stored.record.rank;
        self.standing.rank = self.standing.rank.max(rank);
        match reason {
            Reason::Members => self.advance(rank.seq),
            Reason::Join if !self.has_failed() => {
                (self.is_current, self.standing.intact) = (true, true);
                self.advance(self.applied);
                self.report_suspects();
            }
            _ => {}
        }
    }
}
