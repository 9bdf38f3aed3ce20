//! The store's side of its [keeper](crate::kept): the jobs that it starts, and the tables that it has
//! stored.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use tercet_protocol::{
    Answer, Blocks, Differences, FaultKind, Finding, KeptLayer, LayerIndex, Level, Operation, Seq,
    SnapshotQuery, SnapshotState, Snapshots, Step, checksum,
};

use super::keeping::KEEP_CHUNKS_MAX;
use super::{Store, fault_kind};
use crate::disk::RUNNING_MAX;
use crate::kept::{ImageSums, Keeper, KeptJob, Order, Outcome, Role, Summary, Tables};
use crate::queue::{Claim, Purpose};
use crate::{Disk, Stamp};

/// Those of operations, one that keeps or stores tables, one for upkeep, and one that is being drawn up.
const JOBS_MAX: usize = RUNNING_MAX + 3;

#[derive(Debug)]
pub(super) struct Snapshotting {
    keeper: Arc<Mutex<Keeper>>,
    pub tables: Tables,
    pub summary: Summary,
    /// Changes of the image must look at `held` first.
    pub is_active: bool,
    /// For each chunk, blocks that are known to be kept for the newest snapshot. It may be empty, and
    /// its memory is touched only as it fills.
    pub held: Vec<Blocks>,
    /// The present repair has made the image equal, and so brings the source's snapshots.
    pub follows: bool,
    /// The step for which `held` was last brought up to date.
    pub asked_for: Option<u32>,
    pub is_keeping: bool,
    /// The stream waits meanwhile.
    pub is_storing: bool,
    pub is_in_upkeep: bool,
    pub is_stopping: bool,
    /// The image has been synced for the next operation.
    pub is_synced: bool,
    /// The next operation's, while its checksums are being gathered.
    pub draft: Option<Box<KeptJob>>,
    #[allow(clippy::vec_box, reason = "a helper thread has a job's address while it runs")]
    spare: Vec<Box<KeptJob>>,
    /// The one long list, which goes with whichever job keeps blocks.
    keep_list: Vec<ImageSums>,
}

impl Snapshotting {
    pub(super) fn new(keeper: Keeper) -> Self {
        Self {
            tables: keeper.tables().clone(),
            summary: keeper.summary(),
            is_active: !keeper.tables().in_use().list.is_empty(),
            keeper: Arc::new(Mutex::new(keeper)),
            held: Vec::new(),
            follows: false,
            asked_for: None,
            is_keeping: false,
            is_storing: false,
            is_in_upkeep: false,
            is_stopping: false,
            is_synced: false,
            draft: None,
            spare: Vec::new(),
            keep_list: Vec::new(),
        }
    }

    pub(super) fn state(&self) -> SnapshotState {
        let Tables { own, coming, is_lost } = &self.tables;
        SnapshotState { table: own.clone(), has_unfinished: coming.is_some(), is_lost: *is_lost }
    }
}

impl<D: Disk> Store<D> {
    pub(super) fn new_job(&mut self, order: Order) -> Box<KeptJob> {
        let (snapshots, geometry) = (&mut self.snapshots, self.geometry);
        // All at once, and only for a volume that has snapshots.
        if snapshots.spare.capacity() == 0 {
            let new = || Box::new(KeptJob::new(snapshots.keeper.clone(), geometry));
            snapshots.spare = std::iter::repeat_with(new).take(JOBS_MAX).collect();
            snapshots.keep_list.reserve(KEEP_CHUNKS_MAX);
        }
        let mut job = snapshots.spare.pop().expect("the store bounds what runs");
        (job.order, job.geometry, job.number) = (order, geometry, None);
        (job.outcome, job.summary) = (Outcome::default(), None);
        job.swap_list_if_keeping(&mut snapshots.keep_list);
        job.image.clear();
        job.data_chunks.clear();
        job
    }

    pub(super) fn recycle(&mut self, mut job: Box<KeptJob>) {
        job.swap_list_if_keeping(&mut self.snapshots.keep_list);
        self.snapshots.spare.push(job);
    }

    /// For a job that has no answer.
    pub(super) fn start_job(&mut self, job: Box<KeptJob>) {
        assert!(self.disk.start_kept(job, &mut None, 0).is_ok(), "it needs no buffer");
    }

    /// Starts the next operation as this job. The job comes back if there is no buffer.
    fn start_as(&mut self, mut job: Box<KeptJob>, answer_bytes: usize) -> Result<(), Box<KeptJob>> {
        let (claim, mut none) = (Claim::shared(0..0), None);
        if !self.queue.can_grant(&claim) {
            return Err(job);
        }
        job.number = Some(self.queue.next_number());
        let input = match self.queue.waiting.front_mut() {
            Some(Operation::Match { description, .. }) => description,
            _ => &mut none,
        };
        self.disk.start_kept(job, input, answer_bytes)?;
        self.queue.waiting.pop_front();
        self.queue.start(claim, 0..0, Purpose::Kept(None));
        Ok(())
    }

    #[inline(never)]
    pub(super) fn start_query(&mut self, id: u64, query: SnapshotQuery, bytes: Range<u64>) -> bool {
        let chunks = self.geometry.chunks_touching(&bytes);
        let order = Order::Query { id, query, bytes: bytes.clone() };
        let mut job = self.snapshots.draft.take().unwrap_or_else(|| self.new_job(order));
        match query {
            SnapshotQuery::Data(_) | SnapshotQuery::Salvage(_) => {
                for chunk in chunks.clone().skip(job.image.len()) {
                    let blocks = self.geometry.blocks_touching(chunk, &bytes);
                    let Some(sums) = self.image_sums(chunk, blocks, true) else {
                        self.snapshots.draft = Some(job);
                        return false;
                    };
                    job.image.push(sums);
                }
            }
            SnapshotQuery::Map(_) if job.data_chunks.is_empty() => job
                .data_chunks
                .extend(chunks.clone().map(|chunk| self.stamps.get(chunk) != Stamp::ZEROS)),
            _ => {}
        }
        let answer_bytes = query.answer_bytes((bytes.end - bytes.start) as u32, chunks.count());
        self.start_as(job, answer_bytes).map_err(|job| self.snapshots.draft = Some(job)).is_ok()
    }

    #[cold]
    #[inline(never)]
    pub(super) fn describe_snapshots(&mut self, step: Step) -> bool {
        if step.level.is_of_table() {
            let mut bytes = Vec::new();
            self.snapshots.tables.own.encode(&mut bytes);
            let Some(table) = self.disk.copy_of(&bytes) else { return false };
            self.queue.waiting.pop_front();
            self.answer_step(step, Stamp::ZEROS, Finding::Bytes(table));
            return true;
        }
        let count = self.snapshots.tables.in_use().list.len();
        let job = self.new_job(Order::Describe(step));
        self.start_as(job, step.snapshot_bytes(self.geometry, count))
            .map_err(|job| self.recycle(job))
            .is_ok()
    }

    #[cold]
    #[inline(never)]
    pub(super) fn match_snapshots(&mut self, step: Step, stamp: u64) -> bool {
        let Some(Operation::Match { description, .. }) = self.queue.waiting.front() else {
            unreachable!("the caller found one");
        };
        let theirs = description.as_ref().map_or(&[][..], AsRef::as_ref);
        if step.level.is_of_table() {
            let (table, _) = Snapshots::decode(theirs).expect("it was checked");
            return self.match_table(step, &table.into());
        }
        let answer_bytes = match step.level {
            Level::KeptList => theirs.len() / size_of::<KeptLayer>() * size_of::<u32>(),
            Level::KeptBlocks => 0,
            _ => size_of::<Differences>(),
        };
        let role = match () {
            () if self.is_current => Role::Current,
            () if self.snapshots.follows => Role::Target,
            () => Role::Source,
        };
        if self.snapshots.is_keeping {
            return false;
        } else if step.level == Level::KeptList {
            // It may drop some.
            self.forget_held(LayerIndex::from(step.index).chunk);
        }
        let job = self.new_job(Order::Match { step, stamp, role });
        self.start_as(job, answer_bytes).map_err(|job| self.recycle(job)).is_ok()
    }

    fn match_table(&mut self, step: Step, table: &Arc<Snapshots>) -> bool {
        let follows = self.snapshots.follows || step.level == Level::Table;
        // What it has kept for blocks that the repair has put back may go only once those are durable.
        let needs_sync = step.level == Level::Table && self.stored.record.mixed.is_some();
        if !self.has_tables(self.tables_beside(table, follows), needs_sync) {
            return false;
        }
        self.snapshots.follows = follows;
        self.queue.waiting.pop_front();
        self.answer_step(step, Stamp::ZEROS, Finding::Nothing);
        true
    }

    /// For a replica that is not current. It vouches for no snapshot that it has not been given whole.
    fn tables_beside(&self, theirs: &Arc<Snapshots>, follows: bool) -> Tables {
        let Tables { own, coming, is_lost } = &self.snapshots.tables;
        let own = Arc::new(own.shared_with(theirs));
        let shared = || coming.as_ref().map(|coming| coming.shared_with(theirs).into());
        let coming = if follows { Some(theirs.clone()) } else { shared() };
        Tables { coming: coming.filter(|coming| *coming != own), own, is_lost: *is_lost }
    }

    /// A snapshot is the image as all earlier changes leave it. Those are durable first, so that no
    /// replay of them can change it.
    #[cold]
    #[inline(never)]
    pub(super) fn change_snapshots(&mut self, seq: Seq, table: &Arc<Snapshots>) -> bool {
        if self.queue.is_changing() || self.commits.is_joining() || self.snapshots.is_keeping {
            return false;
        }
        let own = &self.snapshots.tables.own;
        let is_deletion = table.last_id == own.last_id && table.mode == own.mode;
        let tables = match self.is_current {
            true => Tables { own: table.clone(), coming: None, is_lost: false },
            false => self.tables_beside(table, self.snapshots.follows),
        };
        if self.is_current && !is_deletion && self.stored.record.rank.seq < self.applied {
            self.want_checkpoint();
            return false;
        }
        let claim = Claim::shared(0..0);
        if !self.queue.can_grant(&claim) {
            return false;
        }
        (self.begun, self.is_exact) = (seq, false);
        self.note();
        self.log.skip(seq);
        self.queue.waiting.pop_front();
        let number = self.queue.start(claim, 0..0, Purpose::Kept(Some(seq)));
        if tables == self.snapshots.tables {
            self.end_operation(number);
            self.note();
        } else {
            self.store_tables(tables, Some(number));
        }
        true
    }

    /// Whether its snapshots are as they must be for a join. If not, that is being seen to.
    pub(super) fn has_tables_to_join(&mut self, is_source: bool) -> bool {
        let Tables { own, coming, .. } = &self.snapshots.tables;
        let coming = coming.as_ref().filter(|_| !is_source && self.snapshots.follows);
        let tables = Tables { own: coming.unwrap_or(own).clone(), coming: None, is_lost: false };
        self.has_tables(tables, coming.is_some())
    }

    /// Whether these are stored, after a sync of the image if need be. If not, that is being seen to.
    fn has_tables(&mut self, tables: Tables, needs_sync: bool) -> bool {
        if self.queue.is_running() || self.commits.has_commit() || self.snapshots.is_keeping {
            return false;
        } else if needs_sync && !std::mem::replace(&mut self.snapshots.is_synced, true) {
            self.commit_sync();
            return false;
        } else if tables != self.snapshots.tables
            || self.snapshots.summary.is_unsure
            || self.snapshots.summary.has_deferred
        {
            self.store_tables(tables, None);
            return false;
        }
        self.snapshots.is_synced = false;
        true
    }

    pub(super) fn store_tables(&mut self, tables: Tables, number: Option<u64>) {
        let has_other_newest = tables.in_use().newest() != self.snapshots.tables.in_use().newest();
        let mut job = self.new_job(Order::StoreTables(tables));
        if has_other_newest {
            job.garbage = std::mem::take(&mut self.snapshots.held);
        }
        (job.number, self.snapshots.is_storing) = (number, true);
        self.start_job(job);
    }

    #[cold]
    #[inline(never)]
    pub(super) fn start_upkeep(&mut self) {
        let is_sound = self.fault.as_ref().is_none_or(|fault| fault.kind == FaultKind::Full);
        if is_sound && !self.snapshots.is_stopping && !self.snapshots.is_in_upkeep {
            let job = self.new_job(Order::Upkeep);
            self.snapshots.is_in_upkeep = true;
            self.start_job(job);
        }
    }

    #[inline(never)]
    pub(super) fn finish_job(&mut self, result: io::Result<Option<D::Payload>>) {
        let job = self.disk.take_kept();
        let summary = job.summary.unwrap_or(self.snapshots.summary);
        if std::mem::replace(&mut self.snapshots.summary, summary).records != summary.records {
            self.integrity.save_soon(self.now);
        }
        match &job.order {
            Order::Keep => self.snapshots.is_keeping = false,
            Order::StoreTables(_) => self.snapshots.is_storing = false,
            Order::Upkeep => self.snapshots.is_in_upkeep = false,
            _ => {}
        }
        match result {
            Ok(answer) => self.follow_job(&job, answer),
            Err(cause) => {
                job.number.into_iter().for_each(|number| self.abort(number));
                self.fail_io(fault_kind(&cause), "keeping blocks for its snapshots", &cause);
            }
        }
        let Snapshotting { tables, summary, is_active, .. } = &mut self.snapshots;
        *is_active = !tables.in_use().list.is_empty() || summary.is_unsure;
        self.recycle(job);
    }

    fn follow_job(&mut self, job: &KeptJob, answer: Option<D::Payload>) {
        let Outcome { stamp, is_bad, is_unsummed, .. } = job.outcome;
        match (&job.order, answer) {
            (Order::Keep, _) => self.note_held(&job.image),
            (Order::StoreTables(tables), _) => {
                self.snapshots.tables = tables.clone();
                self.integrity.allowance = self.disk.condition().allowance;
            }
            (Order::Upkeep, _) => {}
            (&Order::Query { id, .. }, Some(data)) if !is_bad => {
                let checksum = checksum(data.as_ref());
                self.queue.answers.push_back(Answer::Read { id, data, checksum });
            }
            (&Order::Query { id, ref bytes, .. }, _) => {
                let (offset, length) = (bytes.start, (bytes.end - bytes.start) as u32);
                self.queue.answers.push_back(Answer::Bad {
                    id: Some(id),
                    offset,
                    length,
                    is_unsummed,
                });
            }
            (&(Order::Describe(step) | Order::Match { step, .. }), answer) => self.answer_step(
                step,
                Stamp(stamp),
                answer.map_or(Finding::Nothing, Finding::Bytes),
            ),
        }
        job.number.into_iter().for_each(|number| self.end_operation(number));
    }
}
