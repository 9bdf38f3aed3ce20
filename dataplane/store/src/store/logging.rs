//! When a write goes into the [log](crate::log), and how far that lets the replica vote.
//!
//! The log is open from a join until the next promise, stop or start, each of which ends with all
//! its votes in the stored rank. So no replay can meet a repair, another size or other members.

use std::io;
use std::time::Duration;

use tercet_protocol::{FaultKind, Instant, Seq};

use super::Store;
use crate::log::{Draft, Halves};
use crate::{Disk, LogKind, Replayed};

/// How long checkpoints alone make writes durable after the log has refused one.
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct Logging {
    kind: LogKind,
    draft: Option<Draft>,
    halves: Halves,
    /// A replay would get this far. Zero while the log is closed.
    logged: Seq,
    /// A record is being written, or the log replayed.
    pub is_busy: bool,
    /// The last write of that record, unless it no longer counts.
    in_flight: Option<Seq>,
    paused_until: Instant,
    records: u64,
    /// The stream has more that is about to begin, and can share the next record.
    pub expects_more: bool,
}

impl Logging {
    pub(super) fn new(kind: LogKind) -> Self {
        Self {
            kind,
            draft: if let LogKind::Records(limits) = kind {
                Some(Draft::new(limits))
            } else {
                None
            },
            halves: Halves::default(),
            logged: Seq(0),
            is_busy: false,
            in_flight: None,
            paused_until: Instant(0),
            records: 0,
            expects_more: false,
        }
    }

    /// As the log opens or closes.
    pub(super) fn reset(&mut self, begun: Seq) {
        (self.halves, self.logged, self.in_flight) = (Halves::default(), Seq(0), None);
        self.skip(begun);
    }

    #[inline]
    pub(super) fn stage(&mut self, seq: Seq, offset: u64, data: &[u8], checksum: u32) {
        if let Some(draft) = &mut self.draft {
            draft.push(seq, offset, data, checksum);
        }
    }

    /// For a change that no record will have. Only a checkpoint gets past it.
    pub(super) fn skip(&mut self, seq: Seq) {
        self.draft.iter_mut().for_each(|draft| draft.restart(seq));
    }

    pub(super) fn release(&mut self) {
        self.draft.iter_mut().for_each(Draft::release);
    }

    pub(super) fn note_checkpoint(&mut self, stored: Seq) {
        if self.draft.as_ref().is_some_and(|draft| draft.end() <= stored) {
            self.skip(stored);
        }
    }
}

impl<D: Disk> Store<D> {
    /// How many it has written since it was opened.
    pub fn log_records(&self) -> u64 {
        self.log.records
    }

    /// How far the stream is durable here. Only while the replica is current, or the log open.
    #[inline]
    pub(super) fn durable(&self) -> Seq {
        self.stored.record.rank.seq.max(self.log.logged.min(self.applied))
    }

    /// Whether a replay is all that stands behind some votes.
    pub(super) fn has_logged_votes(&self) -> bool {
        self.durable() > self.stored.record.rank.seq
    }

    /// A mark takes no room, and leaves nothing to replay.
    pub(super) fn has_records_to_free(&self) -> bool {
        self.log.kind != LogKind::Mark && self.has_logged_votes()
    }

    pub(super) fn log_needs_checkpoint(&self) -> bool {
        self.log.halves.needs_checkpoint(self.stored.record.rank.seq)
    }

    /// Whether a disk error may have taken from the image what the log has.
    pub(super) fn needs_replay(&self) -> bool {
        self.stored.is_log_open && !self.standing.intact
    }

    /// Once in a turn, before any vote.
    #[inline]
    pub(super) fn mark_applied(&mut self) {
        let is_due =
            self.log.kind == LogKind::Mark && self.is_current && self.log.logged < self.applied;
        if !is_due || self.now < self.log.paused_until {
            return;
        }
        if self.disk.mark(self.stored.log_key, self.applied) {
            self.log.logged = self.applied;
            self.commits.satisfy_flushes(self.applied);
        } else {
            self.pause_log();
        }
    }

    pub(super) fn pause_log(&mut self) {
        self.log.paused_until = self.now + PAUSE_AFTER_ERROR;
    }

    /// Makes the stream durable up to `wanted` or further by a record, now or in a later turn. False
    /// if that takes a checkpoint.
    pub(super) fn commit_by_log(&mut self, wanted: Seq) -> bool {
        let (voted, stored, log) = (self.durable(), self.stored.record.rank.seq, &mut self.log);
        let (LogKind::Records(limits), Some(draft)) = (log.kind, &mut log.draft) else {
            return false;
        };
        let reach = stored.max(log.in_flight.unwrap_or(log.logged));
        // On a full disk the file would grow into the reserve.
        if draft.after() > reach || self.now < log.paused_until || self.disk.is_full() {
            return false;
        }
        let end = draft.end();
        if end < wanted || log.is_busy || log.expects_more {
            return true;
        }
        if end > reach {
            let length = draft.sealed_bytes() as u64;
            let Some(offset) = log.halves.place(length, end, stored, limits.half_bytes) else {
                return false;
            };
            self.disk.write_log(offset, draft.seal(self.stored.log_key, voted));
            draft.restart(end);
            log.records += 1;
            (log.is_busy, log.in_flight) = (true, Some(end));
        }
        self.commits.satisfy_flushes(end);
        true
    }

    /// An error costs no vote, since none rests on that record yet.
    pub(super) fn finish_record(&mut self, result: io::Result<()>) {
        self.log.is_busy = false;
        if result.is_err() {
            self.pause_log();
            self.distrust_log();
        } else if let Some(end) = self.log.in_flight.take() {
            self.log.logged = end;
            self.integrity.save_soon(self.now);
        }
    }

    /// From here on, the writes that have begun count as durable only after a checkpoint.
    #[cold]
    pub(super) fn distrust_log(&mut self) {
        let promised = self.log.in_flight.take().unwrap_or(self.log.logged);
        self.log.logged = self.log.logged.min(self.applied);
        self.log.skip(self.begun);
        if self.fault.is_none() && self.is_current && promised > self.durable() {
            self.commits.want_flush(promised);
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn finish_replay(&mut self, result: io::Result<Replayed>) {
        self.log.is_busy = false;
        match result {
            // Unlike a start, it need not tell from the log how far it has voted.
            Ok(replayed) => {
                self.commits.follow_replay(Replayed { voted: self.durable(), ..replayed })
            }
            Err(cause) => self.fail_io(FaultKind::Disk, "replaying its log", &cause),
        }
    }
}
