//! Rolls the image back to a snapshot, by reading what has changed since and writing it as a client
//! would. So every later snapshot stays as it is.
//!
//! The mode in the table is all that lasts. Each epoch starts again from the beginning, which does no
//! harm, since the snapshot never changes.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::Relay;
use super::repair::STEPS_MAX;
use crate::{
    Blocks, Completion, Geometry, Instant, Mode, Request, RequestError, SnapshotChange, SnapshotId,
    SnapshotQuery, Tag, ZEROS, runs_of,
};

/// How long it waits after a request has failed, before it starts again.
const RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug)]
enum Job<P> {
    Listing { region: u64 },
    Reading { bytes: Range<u64> },
    WriteDue { offset: u64, payload: P },
    Writing,
}

#[derive(Debug)]
pub(super) struct Restore<P> {
    snapshot: SnapshotId,
    pub starts_at: Instant,
    next_region: u64,
    /// What is yet to be read, and whether no replica can vouch for it.
    runs: VecDeque<(Range<u64>, bool)>,
    jobs: Vec<(Tag, Job<P>)>,
}

impl<P: AsRef<[u8]>> Restore<P> {
    fn new(snapshot: SnapshotId, starts_at: Instant) -> Self {
        let jobs = Vec::with_capacity(STEPS_MAX);
        Self { snapshot, starts_at, next_region: 0, runs: VecDeque::new(), jobs }
    }

    fn list_runs(&mut self, geometry: Geometry, region: u64, changes: &[u8]) {
        for (chunk, blocks) in geometry.chunks_of(region).zip(changes.as_chunks().0) {
            let whole = geometry.bytes_of(chunk);
            let at = |index| whole.end.min(whole.start + index as u64 * geometry.block_bytes());
            let runs = runs_of(Blocks::from_le_bytes(*blocks) & geometry.blocks_of(chunk));
            self.runs.extend(runs.map(|run| (at(run.start)..at(run.end), false)));
        }
    }

    /// A block that is lost in the snapshot comes back as markers, so that it costs no other.
    fn split(&mut self, geometry: Geometry, bytes: Range<u64>) {
        let is_one_block = bytes.end - bytes.start <= geometry.block_bytes();
        for start in bytes.clone().step_by(geometry.block_bytes() as usize) {
            let block = start..bytes.end.min(start + geometry.block_bytes());
            self.runs.push_front((block, is_one_block));
        }
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    pub(super) fn review_restore(&mut self) {
        let Mode::RollingBack(snapshot) = self.snapshots.mode else { return self.restore = None };
        if self.restore.as_ref().is_none_or(|restore| restore.snapshot != snapshot) {
            self.restore = Some(Box::new(Restore::new(snapshot, self.now)));
            self.has_steps = true;
        }
    }

    /// About how far a rollback has got.
    pub(super) fn rolled_back_bytes(&self) -> Option<u64> {
        let (restore, geometry) = (self.restore.as_ref()?, self.config.geometry);
        let listed = self.size_bytes().min(restore.next_region * geometry.region_bytes());
        Some(restore.runs.front().map_or(listed, |(bytes, _)| bytes.start))
    }

    fn own_tag(&mut self) -> Tag {
        self.next_step_id = self.next_step_id.wrapping_add(1);
        Tag(Tag::FIRST_RESERVED.0 + u64::from(self.next_step_id))
    }

    #[cold]
    #[inline(never)]
    pub(super) fn finish_restore_job(&mut self, Completion { tag, result, .. }: Completion<P>) {
        let (geometry, Some(restore)) = (self.config.geometry, &mut self.restore) else { return };
        let Some(index) = restore.jobs.iter().position(|&(other, _)| other == tag) else { return };
        match (restore.jobs.swap_remove(index).1, result) {
            (Job::Listing { region }, Ok(Some(changes))) => {
                restore.list_runs(geometry, region, changes.as_ref())
            }
            (Job::Reading { bytes }, Ok(Some(payload))) => {
                restore.jobs.push((tag, Job::WriteDue { offset: bytes.start, payload }))
            }
            (Job::Reading { bytes }, Err(RequestError::BadBlock)) => restore.split(geometry, bytes),
            (Job::Writing, Ok(_)) => {}
            _ => **restore = Restore::new(restore.snapshot, self.now + RETRY_DELAY),
        }
    }

    pub(super) fn drive_restore(&mut self, reserve: &mut impl FnMut(usize) -> Option<P>) -> bool {
        let mut worked = false;
        let (mode, may_run) = (self.agreed_mode(), self.failing.is_none() && self.has_majority());
        let is_due = |restore: &mut Box<Restore<P>>| {
            may_run
                && restore.starts_at <= self.now
                && mode == Some(Mode::RollingBack(restore.snapshot))
        };
        let Some(mut restore) = self.restore.take_if(is_due) else { return worked };
        while self.write_back(&mut restore) || self.read_back(&mut restore, reserve) {
            worked = true;
        }
        let is_done = restore.jobs.is_empty()
            && restore.runs.is_empty()
            && restore.next_region == self.config.geometry.regions();
        self.restore = Some(restore);
        if is_done {
            let tag = self.own_tag();
            worked |= self.change_snapshots(tag, SnapshotChange::SetMode(Mode::Writable)).is_ok();
        }
        worked
    }

    fn write_back(&mut self, restore: &mut Restore<P>) -> bool {
        let due = restore.jobs.iter_mut().find(|(_, job)| matches!(job, Job::WriteDue { .. }));
        let Some((tag, job)) = due else { return false };
        let Job::WriteDue { offset, ref payload } = *job else { unreachable!("it was found") };
        let length = payload.as_ref().len() as u32;
        let is_zeros = *payload.as_ref() == ZEROS[..length as usize];
        if !self.has_room_for_write() {
            self.note_full(false);
            return false;
        } else if self.has_space_for(offset, length) != Ok(true) {
            return false;
        }
        let request = match std::mem::replace(job, Job::Writing) {
            Job::WriteDue { payload, .. } if !is_zeros => {
                Request::Write { offset, payload, fua: false }
            }
            _ => Request::Zero { offset, length, punch: true, fua: false },
        };
        self.submit_in_any_mode(None, *tag, request);
        true
    }

    fn read_back(
        &mut self,
        restore: &mut Restore<P>,
        reserve: &mut impl FnMut(usize) -> Option<P>,
    ) -> bool {
        let (geometry, snapshot, region) =
            (self.config.geometry, restore.snapshot, restore.next_region);
        let (query, bytes) = match restore.runs.front() {
            Some((bytes, false)) => (SnapshotQuery::Data(snapshot), bytes.clone()),
            Some((bytes, true)) => (SnapshotQuery::Salvage(snapshot), bytes.clone()),
            None if region < geometry.regions() => {
                let start = region * geometry.region_bytes();
                let end = geometry.size_bytes.min(start + geometry.region_bytes());
                (SnapshotQuery::Changes { older: snapshot, newer: None }, start..end)
            }
            None => return false,
        };
        if restore.jobs.len() == STEPS_MAX || !self.has_room_for_read() {
            return false;
        }
        let (offset, length) = (bytes.start, (bytes.end - bytes.start) as u32);
        let answer_bytes = query.answer_bytes(length, geometry.fanout() as usize);
        let Some(reservation) = reserve(answer_bytes) else { return false };
        let job = match restore.runs.pop_front() {
            Some(_) => Job::Reading { bytes },
            None => {
                restore.next_region += 1;
                Job::Listing { region }
            }
        };
        let tag = self.own_tag();
        restore.jobs.push((tag, job));
        self.submit_in_any_mode(
            None,
            tag,
            Request::Snapshot { query, offset, length, reservation },
        );
        true
    }
}
