//! Links as they come and go: promises, refusals, and who may follow the stream.

use std::time::Duration;

use super::repair::{Repair, Shortcut};
use super::transfer::Aim;
use super::verdict::Age;
use super::{Cause, LinkState, Notice, Phase, Relay};
use crate::wire::{Refusal, Report};
use crate::{Epoch, ReplicaId, SnapshotState};

/// A refusal may be the first sign of a takeover, which this gives time to finish.
const RENEWAL_DELAY: Duration = Duration::from_secs(1);

/// No volume gets this far by counting. To outbid such a promise could use up the epochs, for good.
const EPOCH_MAX: Epoch = Epoch(1 << 62);

impl<P: AsRef<[u8]>> Relay<P> {
    /// `replica` is who the handshake says is there. It must be known before the promise, or two
    /// links to one replica would keep taking it from each other.
    pub fn handle_connect(&mut self, link: usize, replica: ReplicaId) {
        assert!(!self.links[link].is_connected());
        let is_same_replica =
            |other: &super::Link<P>| other.is_connected() && other.replica == Some(replica);
        if self.phase == Phase::Fenced {
            self.hang_up(link, Cause::Fenced);
        } else if let Some(other) = self.links.iter().position(is_same_replica) {
            self.hang_up(link, Cause::DuplicateReplica { replica, other });
        } else {
            for other in self.links.iter_mut().filter(|other| other.replica == Some(replica)) {
                other.replica = None;
            }
            self.links[link].replica = Some(replica);
            self.links[link].state = LinkState::PromiseDue;
            self.mark_members();
        }
        self.review();
    }

    /// Forgets all about a link, so that it can lead elsewhere. The number after the last adds one.
    pub fn reset_link(&mut self, link: usize) {
        if link == self.links.len() {
            self.links.push(super::Link::new());
        }
        self.handle_disconnect(link);
        self.links[link] = super::Link::new();
        self.damage.forget_link(link);
        self.review();
    }

    pub fn handle_disconnect(&mut self, link: usize) {
        if self.links[link].is_connected() {
            self.links[link].dismissal = None;
            self.links[link].health.owes_since = None;
            self.withdraw(link, LinkState::Down);
            self.review();
        }
    }

    /// Follow with `review`.
    #[cold]
    #[inline(never)]
    pub(super) fn hang_up(&mut self, link: usize, cause: Cause) {
        self.withdraw(link, LinkState::Down);
        self.links[link].dismissal = Some(cause.clone());
        self.notices.push_back(Notice::HungUp { link, cause });
    }

    /// Takes a link out of the stream. Repairs from it start again, and keep what they have done.
    pub(super) fn withdraw(&mut self, link: usize, state: LinkState) {
        self.links[link].writes_held = self.writes_held_by(&self.links[link]);
        self.keep_floor(link);
        if self.links[link].state == LinkState::Reconciling {
            self.end_reconciliation();
        }
        self.links[link].leave(state);
        self.restart_queries_of(link);
        for target in 0..self.links.len() {
            if self.links[target].repair.as_ref().is_some_and(|repair| repair.source == link) {
                self.links[target].leave(LinkState::PromiseDue);
                self.restart_queries_of(target);
            }
        }
        self.reroute_reads(link);
    }

    #[cold]
    #[inline(never)]
    pub(super) fn handle_refusal(&mut self, link: usize, Refusal { promised, claimed }: Refusal) {
        let is_plausible = promised < EPOCH_MAX;
        if is_plausible {
            self.highest_seen = self.highest_seen.max(promised);
        }
        let is_gathering = matches!(self.phase, Phase::Gathering { .. });
        let can_outbid = promised >= self.epoch && is_plausible;
        // A replica cannot tell a restart of this relay from a clone, but this run can: only another
        // live run can have got a later promise from a majority since this one served.
        let is_own_name = !claimed && can_outbid && self.has_served && promised > self.last_served;
        self.may_renew_alone |= is_own_name;
        let claimed = claimed || is_own_name;
        self.links[link].claimed_in = claimed.then_some(promised);
        if claimed || !can_outbid || (!is_gathering && self.has_majority()) {
            self.hang_up(link, Cause::Promised(promised));
        }
        if self.is_denied_majority() {
            self.phase = Phase::Fenced;
            for link in 0..self.links.len() {
                if self.links[link].is_connected() {
                    self.hang_up(link, Cause::Fenced);
                }
            }
        } else if can_outbid && !claimed && (is_gathering || self.links[link].is_connected()) {
            self.gather();
        } else if can_outbid {
            // Serving in a higher epoch is the one way to win back a minority from a relay that
            // asked for its promise and then died.
            self.renew_at.get_or_insert(self.now + RENEWAL_DELAY);
        }
        self.review();
    }

    fn is_denied_majority(&self) -> bool {
        let are_members_known = !self.members.is_empty();
        let refusals = self.count(|link| {
            (link.is_member || !are_members_known) && link.claimed_in > Some(self.last_served)
        });
        let total = if are_members_known { self.members.len() } else { self.links.len() };
        total - refusals <= total / 2
    }

    #[cold]
    #[inline(never)]
    pub(super) fn handle_report(&mut self, link: usize, report: Box<Report>) {
        let record = &report.record;
        if record.volume != self.config.volume {
            let (held, wanted) = (record.volume, self.config.volume);
            self.hang_up(link, Cause::WrongVolume { held, wanted });
        } else if record.geometry != self.config.geometry {
            self.handle_other_size(link, record.geometry);
        } else {
            self.check_floor(link, &report);
            let link = &mut self.links[link];
            link.claimed_in = None;
            link.health.owes_since = None;
            let SnapshotState { ref table, has_unfinished, is_lost } = report.snapshots;
            link.has_snapshots = !table.is_blank() || has_unfinished || is_lost;
            link.has_lost_snapshots = is_lost;
            link.state = LinkState::Reported(report);
        }
        self.review();
    }

    /// Starts a repair for each link that waits for one, and lets go of those that are no members.
    pub(super) fn place_links(&mut self) {
        let is_list_settled = self.has_majority() && self.durable >= Some(self.members_changed_at);
        let source = (self.links.iter().enumerate())
            .filter(|(_, link)| link.is_current())
            .max_by_key(|(_, link)| (!link.health.is_stuck(), link.is_member, link.applied))
            .map(|(index, _)| index);
        let position = self.stream_end();
        for index in 0..self.links.len() {
            let link = &mut self.links[index];
            if let LinkState::Reported(report) = &link.state {
                let is_level = self
                    .lineage
                    .origins
                    .last()
                    .is_some_and(|origin| origin.rank == report.standing.rank);
                link.may_be_ahead =
                    !report.is_exact || report.standing.rank != self.lineage.reconciled;
                link.age = match () {
                    () if report.record.mixed.is_some() || report.is_changed || link.went_back => {
                        Age::Old
                    }
                    () if is_level => Age::Level,
                    () if report.standing.rank >= self.lineage.reconciled => Age::Reconciled,
                    () => Age::Old,
                };
            }
            if link.is_member || link.is_candidate {
                match (&link.state, source) {
                    (LinkState::Reported(report), _) if self.lineage.excludes(&report.record) => {
                        let rank = report.standing.rank;
                        self.hang_up(index, Cause::Fork(rank));
                    }
                    (LinkState::Reported(_), None) if link.is_member => self.consult(index),
                    (LinkState::Reported(_) | LinkState::Consulted, Some(source)) => {
                        let report = link.report().filter(|_| !link.went_back);
                        let shortcut = report.map_or(Shortcut::Barred, |report| {
                            Shortcut::for_target(report, self.epoch)
                        });
                        if link.report().is_some() {
                            link.follow(LinkState::Repairing, position);
                        }
                        (link.state, link.repair) =
                            (LinkState::Repairing, Some(Box::new(Repair::new(source, shortcut))));
                        if link.has_snapshots {
                            self.start_transfer(Aim::Deletions, source, index);
                        }
                    }
                    _ => {}
                }
            } else if is_list_settled && (link.is_following() || link.report().is_some()) {
                let replica = link.replica.expect("it is connected");
                self.hang_up(index, Cause::NotAMember { replica, members: self.list_members() });
                self.damage.forget_link(index);
            }
        }
    }
}
