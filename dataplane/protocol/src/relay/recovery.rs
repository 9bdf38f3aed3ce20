//! Starting an epoch: gather promises, choose the source, and carry over what is unanswered.

use std::cmp::Reverse;

use super::window::Change;
use super::{Basis, Cause, Link, LinkState, Notice, Phase, Relay};
use crate::wire::Report;
use crate::{Durability, Epoch, Rank, RequestError, Seq};

/// An epoch that is forgotten counts as another relay's, which is safe.
pub(super) const EPOCHS_REMEMBERED: usize = 64;

/// What this run has done, which it alone knows.
#[derive(Debug, Default)]
pub(super) struct History {
    /// The last epoch that it served, and those that it has started since.
    epochs: Vec<Epoch>,
    /// The last write that a client was told of before it was durable.
    pub answered: Rank,
    /// The last write that a client may have been told of, or have read.
    exposed: Rank,
}

impl History {
    pub(super) fn note_served(&mut self, epoch: Epoch) {
        self.epochs.clear();
        self.epochs.push(epoch);
    }

    /// A repair by another relay may have taken writes back that the rank still claims.
    fn explains(&self, Report { record, standing, .. }: &Report) -> bool {
        [standing.rank.epoch].iter().chain(&record.mixed).all(|epoch| self.epochs.contains(epoch))
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// Asks every connected replica to promise an epoch above any seen. Follow with `review`.
    pub(super) fn gather(&mut self) {
        self.gather_above(self.epoch.max(self.highest_seen));
    }

    pub(super) fn gather_above(&mut self, epoch: Epoch) {
        self.epoch = Epoch(epoch.0.saturating_add(1));
        self.phase = Phase::Gathering { grace_ends: None };
        (self.renew_at, self.may_renew_alone) = (None, false);
        for link in 0..self.links.len() {
            if self.links[link].is_connected() {
                self.withdraw(link, LinkState::PromiseDue);
            }
        }
    }

    /// Lets the recovery that is waiting go on from any majority, though unflushed writes may then
    /// be lost.
    pub fn accept_loss(&mut self) {
        self.accepts_loss = matches!(self.phase, Phase::Gathering { .. });
        self.review();
    }

    /// As the source, a replica that has lost its snapshots would take them from all. So it counts as
    /// absent if it is ahead of the others, unless an operator must make do with it.
    pub(super) fn is_heard(&self, report: &Report) -> bool {
        let Report { record, standing, snapshots, .. } = report;
        let is_sound =
            |other: &&Report| !other.snapshots.is_lost && !other.record.members.is_empty();
        let sound = self.links.iter().filter_map(Link::report).filter(is_sound);
        !snapshots.is_lost
            || sound.clone().any(|other| other.standing.rank >= standing.rank)
            || (self.accepts_loss && sound.count() <= record.members.len() / 2)
    }

    /// The highest rank. Among equals, the one that leaves the least to hash.
    pub(super) fn best_report(&self) -> Option<(usize, &Report)> {
        let reports =
            (0..).zip(&self.links).filter_map(|(index, link)| Some((index, link.report()?)));
        let reports = reports.filter(|(_, report)| self.is_heard(report));
        reports.filter(|(_, report)| !report.record.members.is_empty()).max_by_key(
            |(index, report)| {
                let Report { record, standing, unknown_chunks, is_changed, .. } = report;
                (
                    standing.rank,
                    !report.snapshots.is_lost,
                    !is_changed,
                    standing.intact,
                    record.mixed.is_none(),
                    Reverse((*unknown_chunks, *index)),
                )
            },
        )
    }

    /// How many members have reported something that matches, and share the history of `best`.
    pub(super) fn count_reports(
        &self,
        best: &Report,
        matches: impl Fn(&Link<P>, &Report) -> bool,
    ) -> usize {
        self.count(|link| {
            let report =
                link.report().filter(|report| !best.record.lineage.excludes(&report.record));
            link.is_member
                && report.is_some_and(|report| self.is_heard(report) && matches(link, report))
        })
    }

    /// How many members remember their votes, and how many of those are intact.
    pub(super) fn count_present(&self, best: &Report) -> (usize, usize) {
        (
            self.count_reports(best, |link, _| !link.went_back),
            self.count_reports(best, |link, report| !link.went_back && report.standing.intact),
        )
    }

    /// How many members can have lost no vote that matters. One that never joined the source's epoch
    /// cast none in it, and the image that it started from holds all earlier writes.
    fn count_reliable(&self, best: &Report) -> usize {
        let epoch = best.standing.rank.epoch;
        self.count_reports(best, |link, Report { standing, .. }| {
            !link.went_back && (standing.intact || standing.rank.epoch < epoch)
        })
    }

    pub(super) fn lead_if_safe(&mut self) {
        let Some((source, best)) = self.best_report() else {
            self.phase = Phase::Gathering { grace_ends: None };
            return;
        };
        let best = best.clone();
        self.members.clone_from(&best.record.members);
        self.mark_members();
        let (reported, majority) = (self.count_reports(&best, |_, _| true), self.majority());
        // Of two histories, the one that a majority shares goes on.
        let is_heard = |link: &Link<P>| link.report().is_some_and(|report| self.is_heard(report));
        if self.count(|link| link.is_member && is_heard(link)) - reported >= majority {
            self.hang_up(source, Cause::Fork(best.standing.rank));
            return self.lead_if_safe();
        }
        let (present, intact) = self.count_present(&best);
        let is_unheard = |report: &Report| !self.is_heard(report) && !report.standing.intact;
        let unheard = self.count(|link| link.is_member && link.report().is_some_and(is_unheard));
        let Phase::Gathering { grace_ends } = &mut self.phase else { return };
        // A vote for a write that was durable survives the power, unless the log's last record is
        // damaged, which looks as if it was torn. So the absent members get their grace all the same.
        let is_always_durable = best.record.durability == Durability::Always;
        let has_lost_power =
            (if is_always_durable { present } else { present - intact + unheard }) >= majority;
        let waits_since = self.source_failed_at.unwrap_or(self.now);
        *grace_ends = (has_lost_power && reported >= majority)
            .then(|| grace_ends.unwrap_or(waits_since + self.config.recovery_grace));
        let is_grace_over = grace_ends.is_some_and(|end| end <= self.now);

        if self.durable.is_some() {
            self.history.exposed = Rank { epoch: self.window_epoch, seq: self.settled() };
        }
        let basis = if reported < majority {
            return;
        } else if self.count_reliable(&best) >= majority {
            Basis::IntactMajority
        } else if reported == self.members.len()
            && (present >= majority || best.standing.rank >= self.highest_floor())
        {
            if is_always_durable && present >= majority {
                Basis::AlwaysDurable
            } else {
                Basis::AllMembers
            }
        } else if present < majority {
            if !self.accepts_loss {
                return;
            }
            Basis::Accepted
        } else if self.has_served
            && self.history.explains(&best)
            && best.standing.rank >= self.history.exposed
        {
            Basis::Witnessed
        } else if is_always_durable && (is_grace_over || self.accepts_loss) {
            Basis::AlwaysDurable
        } else if is_grace_over {
            Basis::PowerLoss
        } else if self.accepts_loss {
            Basis::Accepted
        } else {
            return;
        };
        let (epoch, rank) = (self.epoch, best.standing.rank);
        self.notices.push_back(Notice::Recovered { epoch, source, rank, basis });
        self.carry_over(&best);
        self.phase = Phase::Leading;
        (self.accepts_loss, self.led_at) = (false, self.now);
        self.lineage.clone_from(&best.record.lineage);
        self.lineage.begin_epoch(epoch, self.config.run, rank, &best.record.members);
        if best.has_doubts {
            self.lineage.reconciled = rank;
            self.begin_reconciliation(source, &best);
        } else {
            self.links[source].follow(LinkState::JoinDue { is_source: true }, Seq(0));
        }
    }

    /// Numbers what the source may lack from 1, as the start of the new epoch's stream.
    fn carry_over(&mut self, source: &Report) {
        let rank = source.standing.rank;
        self.abandon_member_change();
        self.start_from_table(source.snapshots.table.clone());
        if self.has_served && !self.history.explains(source) {
            self.fail_waiting(RequestError::Superseded);
            self.notices.push_back(Notice::Superseded);
            self.history.answered = Rank::default();
            self.window.clear();
        } else if rank < self.history.answered {
            self.fail_flushes(RequestError::Lost);
            self.restart_long_zeroing();
            self.notices.push_back(Notice::WritesLost);
            self.history.answered = rank;
        }
        if self.failing.is_some() {
            self.window.clear();
        }
        if rank.epoch == self.window_epoch && self.settled() > Seq(0) {
            // Beyond what was settled, a repair may have taken back what the rank claims.
            let held = Rank { seq: rank.seq.min(self.settled()), ..rank };
            self.window.retire(held.seq, held.seq);
            // FUA writes among those now rest on the source alone.
            self.history.answered = self.history.answered.max(held);
        }

        let dropped = self.window.renumber();
        self.earlier_writes += dropped.0;
        self.zeroing_bytes = 0;
        self.window.blank_given_up();
        for (seq, entry) in (1..).zip(self.window.entries_mut()) {
            self.arrivals.note(Seq(seq), entry.submitted);
            self.zeroing_bytes += entry.zeroing_bytes();
            if let Change::Members(members) = &mut entry.change {
                self.members.clone_into(members);
            }
        }
        for seq in self.flush_waiters.iter_mut().map(|(seq, _)| seq).chain([&mut self.flush_to]) {
            seq.0 = seq.0.saturating_sub(dropped.0);
        }
        (self.window_epoch, self.acknowledged, self.durable) = (self.epoch, Seq(0), None);
        (self.members_changed_at, self.carried_over) = (Seq(0), self.window.head());
        self.reads.restart(self.window.head());
        if self.history.epochs.len() == EPOCHS_REMEMBERED {
            self.history.epochs.remove(1);
        }
        self.history.epochs.push(self.epoch);
    }
}
