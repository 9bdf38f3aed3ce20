//! Finds the replicas that are hung or slow, and lets go of them.

use std::time::Duration;

use super::{Cause, Change, Link, LinkState, Phase, Relay};
use crate::{HEARTBEAT, Instant, Seq};

// Timeouts are counted in checks, one for each heartbeat, so that a relay that was itself frozen
// blames no replica for the time.
const HUNG_CHECKS: u32 = 8;
/// A replica that has stood still for longer than a backlog lasts gets no pause.
const STILL_CHECKS: u32 = 3;
/// A sync may have gigabytes to write.
const HUNG_SYNC_CHECKS: u32 = 40;
const FORGIVEN_CHECKS: u32 = 40;

/// How much longer clients may wait for a replica than they run.
const PAUSE_MAX: Duration = Duration::from_millis(50);
/// Replaces `PAUSE_MAX` for a replica that was slow before and has been no better since it came
/// back.
const REPEATED_PAUSE_MAX: Duration = Duration::from_millis(10);
/// How often a pause is weighed.
const PAUSE_STEP: Duration = Duration::from_millis(5);
/// A shorter window is not what has used up the buffers.
const FULL_WINDOW_MIN: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Health {
    pub has_answered: bool,
    /// When the oldest write was submitted that it had not applied as the relay hung up.
    pub owes_since: Option<Instant>,
    checked: (Seq, Seq),
    write_checks: u32,
    answer_checks: u32,
    sync_checks: u32,
    /// The time that it kept clients waiting, less the time that it did not.
    pause: Duration,
    /// The replica was dismissed as slow, and must be current for this many more checks.
    probation_checks: u32,
}

impl Health {
    pub(super) fn restart(&mut self) {
        let Self { owes_since, probation_checks, .. } = *self;
        *self = Self { owes_since, probation_checks, ..Self::default() };
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.write_checks.max(self.answer_checks) >= HUNG_CHECKS
            || self.sync_checks >= HUNG_SYNC_CHECKS
    }

    pub(super) fn is_lagging(&self) -> bool {
        self.write_checks > 0 || self.owes_since.is_some()
    }
}

impl<P> Link<P> {
    /// Before it takes a snapshot it syncs its image, and all else waits.
    fn check(&mut self, owes_a_step: bool, owes_a_snapshot: bool) {
        let (is_following, is_current) = (self.is_following(), self.is_current());
        let owes_a_sync =
            self.state == LinkState::JoinSent || (is_current && self.durable < self.flush_sent);
        let health = &mut self.health;
        let count =
            |checks: &mut u32, is_idle: bool| *checks = if is_idle { *checks + 1 } else { 0 };
        let (applied, durable) =
            std::mem::replace(&mut health.checked, (self.applied, self.durable));
        let has_answered = std::mem::take(&mut health.has_answered);
        count(
            &mut health.write_checks,
            is_following && !owes_a_snapshot && self.applied < self.sent && self.applied == applied,
        );
        count(
            &mut health.answer_checks,
            (owes_a_step || self.reads_unanswered > 0) && !has_answered && !owes_a_snapshot,
        );
        count(&mut health.sync_checks, owes_a_sync && self.durable == durable);
        health.probation_checks = health.probation_checks.saturating_sub(is_current.into());
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// Call in each turn in which a client's request found no room or no buffer. `is_contended` says
    /// that other volumes hold the buffers which this one could have, so that few writes fill its window.
    pub fn note_full(&mut self, is_contended: bool) {
        (self.is_full, self.is_contended) = (true, is_contended);
    }

    #[cold]
    #[inline(never)]
    pub(super) fn check_links(&mut self) {
        self.next_check = self.now.next_multiple_of(HEARTBEAT);
        let was_eventful = self.is_eventful();
        for index in 0..self.links.len() {
            let owes_a_step = self.owes_an_answer(index);
            if self.links[index].is_connected() {
                let next = self
                    .window
                    .get(self.links[index].applied.next())
                    .filter(|_| self.links[index].is_current());
                let owes_a_snapshot =
                    next.is_some_and(|entry| matches!(entry.change, Change::Snapshots(_)));
                self.links[index].check(owes_a_step, owes_a_snapshot);
            }
        }
        for index in 0..self.links.len() {
            let link = &self.links[index];
            // When all disks are slow at once, hanging up would only waste what they have done.
            let can_do_without = || {
                let is_able = |other: &Link<P>| {
                    other.is_member
                        && !other.health.is_stuck()
                        && (other.is_following() || other.report().is_some())
                };
                !link.is_member || self.count(is_able) >= self.majority()
            };
            if link.health.is_stuck() && can_do_without() {
                self.dismiss(index, Cause::Hung);
            }
        }

        self.measure_repairs();
        self.review_damage();
        self.announce_durable();
        self.has_findings = false;
        // A healthy volume sends the control thread nothing.
        let has_non_members = self.count(|link| link.is_connected() && !link.is_member) > 0;
        if was_eventful
            || self.is_eventful()
            || has_non_members
            || !self.has_working_majority()
            || !self.notices.is_empty()
        {
            self.review();
        }
    }

    /// Whether the status changes as time passes.
    fn is_eventful(&self) -> bool {
        self.without_majority_since.is_some()
            || self.verification.is_some()
            || self.restore.is_some()
            || self.has_findings
            || self.count(|link| link.repair.is_some() || link.health.is_lagging()) > 0
    }

    /// Whether the next check could find or do anything. An idle volume gets none.
    pub(super) fn needs_check(&self) -> bool {
        let has_work = |link: &Link<P>| {
            let Health { answer_checks, sync_checks, probation_checks, .. } = link.health;
            link.is_connected()
                && (!link.votes()
                    || answer_checks + sync_checks + probation_checks > 0
                    || link.reads_unanswered > 0
                    || link.durable < link.flush_sent
                    || link.committed < self.durable
                    || !link.joins_due.is_empty())
        };
        let has_links = self.count(Link::is_connected) > 0;
        self.phase != Phase::Fenced
            && (!self.is_quiet()
                || (has_links && (self.is_eventful() || !self.has_working_majority()))
                || !self.damage.is_empty()
                || self.count(has_work) > 0)
    }

    /// The link's connection has brought no heartbeat for too long.
    pub fn handle_silence(&mut self, link: usize) {
        if self.links[link].is_connected() {
            self.dismiss(link, Cause::Silent);
            self.review();
        }
    }

    fn dismiss(&mut self, link: usize, cause: Cause) {
        self.links[link].health.owes_since = self.oldest_write(link);
        self.hang_up(link, cause);
    }

    /// When the oldest write that the link has yet to apply was submitted.
    pub(super) fn oldest_write(&self, link: usize) -> Option<Instant> {
        let link = &self.links[link];
        let entry = self.window.get(link.applied.next()).filter(|_| link.is_following());
        entry.map(|entry| entry.submitted).or(link.health.owes_since)
    }

    /// Clients wait, the majority has nothing to do, and only a backlog keeps the window full.
    fn is_paused(&self) -> bool {
        self.is_full
            && self.acknowledged == self.window.head()
            && (self.window.len() >= FULL_WINDOW_MIN.min(self.config.window_writes)
                || self.is_contended
                || self.is_at_allowance())
            && self.window.can_retire(self.durable.unwrap_or_default())
    }

    pub(super) fn pause_deadline(&self) -> Option<Instant> {
        self.is_paused().then(|| self.now + PAUSE_STEP)
    }

    /// Otherwise there is no pause to weigh.
    pub(super) fn has_pauses(&self) -> bool {
        self.is_full || self.links.iter().any(|link| !link.health.pause.is_zero())
    }

    /// A replica at half the majority's pace keeps clients waiting half of the time. So its pause
    /// grows only if it is slower than that, and saturation alone never costs a copy.
    #[cold]
    #[inline(never)]
    pub(super) fn weigh_pause(&mut self, elapsed: Duration) {
        let is_paused = self.is_paused();
        self.is_full = false;
        let (head, length) = (self.window.head(), self.window.len() as u64);
        for index in 0..self.links.len() {
            let link = &mut self.links[index];
            let lag = head.0.saturating_sub(link.applied.0);
            if !is_paused || !link.is_following() || lag * 2 <= length {
                link.health.pause = link.health.pause.saturating_sub(elapsed);
                continue;
            }
            let health = &mut link.health;
            // Any more is the relay's own absence.
            health.pause += elapsed.min(2 * PAUSE_STEP);
            let is_no_better = health.probation_checks > 0 && lag * 2 > head.0 - link.began_at.0;
            let has_long_stood_still =
                health.write_checks >= STILL_CHECKS && health.checked.0 == link.applied;
            if has_long_stood_still
                || health.pause >= if is_no_better { REPEATED_PAUSE_MAX } else { PAUSE_MAX }
            {
                health.probation_checks = FORGIVEN_CHECKS;
                self.dismiss(index, Cause::Slow);
                return self.review();
            }
        }
    }
}
