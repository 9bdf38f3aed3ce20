//! Settles what a crash has left in doubt on an epoch's source, before any copy is overwritten.
//!
//! A block that does not match its saved checksum was written since, or has rotted. The source alone
//! cannot tell which, so each such chunk is inspected on all the members that have promised.

use std::time::Duration;

use super::inspection::Purpose;
use super::repair::STEPS_IDLE;
use super::transfer::Aim;
use super::verdict::Age;
use super::walk::Walk;
use super::{LINKS_MAX, Link, LinkState, PerLink, Relay};
use crate::wire::Report;
use crate::{Durability, Epoch, Instant, Members, ReplicaProgress, Seq, SnapshotState};

/// How long the members beyond the first majority get to promise, since they may break a tie.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(200);

/// What a member has reported.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Witness {
    standing: ReplicaProgress,
    mixed: Option<Epoch>,
    /// The witness's list of members is the source's.
    has_same_members: bool,
    pub is_exact: bool,
    pub is_changed: bool,
}

impl Witness {
    fn of(
        &Report { ref record, standing, is_exact, is_changed, .. }: &Report,
        members: &Members,
    ) -> Self {
        let has_same_members = record.members == *members;
        Self { standing, mixed: record.mixed, has_same_members, is_exact, is_changed }
    }
}

#[derive(Debug)]
pub(super) struct Reconciliation {
    source: usize,
    is_always_durable: bool,
    witnesses: [Option<Witness>; LINKS_MAX],
    pub walk: Walk,
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// The source joins once this has ended.
    pub(super) fn begin_reconciliation(&mut self, source: usize, report: &Report) {
        let mut witnesses = [None; LINKS_MAX];
        witnesses[source] = Some(Witness::of(report, &self.members));
        self.reconciliation = Some(Box::new(Reconciliation {
            source,
            is_always_durable: report.record.durability == Durability::Always,
            witnesses,
            walk: Walk::new(self.config.geometry, 0, Some(source)),
        }));
        self.links[source].follow(LinkState::Reconciling, Seq(0));
    }

    pub(super) fn end_reconciliation(&mut self) {
        self.reconciliation = None;
        self.inspections.retain(|inspection| inspection.purpose != Purpose::Reconciliation);
    }

    /// Lets a member that has promised be asked about its image.
    pub(super) fn consult(&mut self, index: usize) {
        let (link, table) = (&self.links[index], self.latest_snapshots());
        let (Some(reconciliation), Some(report)) = (&self.reconciliation, link.report()) else {
            return;
        };
        let (source, witness) = (reconciliation.source, Witness::of(report, &self.members));
        let best = reconciliation.witnesses[source].expect("set at its start");
        let SnapshotState { table: ref own, has_unfinished, is_lost } = report.snapshots;
        let has_same_snapshots = own.list == table.list && !has_unfinished && !is_lost;
        let has_snapshots = !table.list.is_empty();
        // One that went back in time may have voted for anything. Any other may have later bytes, which
        // the source may take only with the blocks that were kept for them.
        let counts = !link.went_back && (has_same_snapshots || !has_snapshots);
        self.reconciliation.as_mut().expect("it was there").witnesses[index] =
            counts.then_some(witness);
        self.links[index].follow(LinkState::Consulted, Seq(0));
        let is_believed = counts && (witness.mixed.is_none() || witness.mixed == best.mixed);
        if is_believed && has_snapshots {
            self.start_transfer(Aim::Reconciliation, index, source);
        }
    }

    pub(super) fn witness(&self, link: usize) -> Option<Witness> {
        self.reconciliation.as_ref()?.witnesses[link].filter(|_| self.links[link].is_following())
    }

    pub(super) fn age_of(&self, link: usize) -> Age {
        let &Reconciliation { source, is_always_durable, .. } =
            self.reconciliation.as_deref().expect("its inspections end with it");
        let best = self.witness(source).expect("set at its start");
        // Another relay's repair may have taken back writes that the rank still claims.
        let believed = self
            .witness(link)
            .filter(|witness| witness.mixed.is_none() || witness.mixed == best.mixed);
        let Some(ReplicaProgress { rank, .. }) = believed.map(|witness| witness.standing) else {
            return Age::Old;
        };
        if rank == best.standing.rank {
            return Age::Newest;
        }
        let members = self.links_where(|link| link.is_member).iter();
        let members: PerLink<Witness> = members.filter_map(|link| self.witness(link)).collect();
        // Once a majority has lost power, only what was flushed is owed.
        let owes_only_durable = is_always_durable
            || members.iter().filter(|member| !member.standing.intact).count() >= self.majority();
        // Each answered write is on one of any majority that has lost no vote.
        let behind = members.iter().filter(|Witness { standing, .. }| {
            standing.rank <= rank && (standing.intact || owes_only_durable)
        });
        // Of an even number, half will do, unless an earlier list had other majorities.
        let alike = behind.clone().filter(|member| member.has_same_members).count();
        let is_sufficient = (behind.count() >= self.majority()
            || alike > self.members.len() - self.majority())
            && (self.history.answered..best.standing.rank).contains(&rank);
        if is_sufficient { Age::Sufficient } else { Age::Old }
    }

    pub(super) fn reconciliation_deadline(&self) -> Option<Instant> {
        let has_all =
            self.count(|link| link.is_member && link.is_following()) >= self.members.len();
        self.reconciliation.as_ref().filter(|_| !has_all).map(|_| self.led_at + STRAGGLER_TIMEOUT)
    }

    pub(super) fn drive_reconciliation(&mut self) -> bool {
        if self.reconciliation_deadline().is_some_and(|due| due > self.now)
            || self.has_transfer(Aim::Reconciliation)
        {
            return false;
        }
        let Some(mut reconciliation) = self.reconciliation.take() else { return false };
        let (walk, mut worked) = (&mut reconciliation.walk, false);
        let count_open =
            |relay: &Self| relay.count_inspections(|purpose| purpose == Purpose::Reconciliation);
        while let Some(chunk) = walk.peek()
            && count_open(self) < STEPS_IDLE
        {
            self.start_inspection(chunk, Purpose::Reconciliation);
            walk.advance();
            worked = true;
        }
        worked |= self.drive_walk(walk, self.links_where(Link::is_following));
        if walk.position(self.config.geometry) < self.config.geometry.chunks()
            || count_open(self) > 0
        {
            self.reconciliation = Some(reconciliation);
            return worked;
        }
        self.links[reconciliation.source].state = LinkState::JoinDue { is_source: true };
        self.review();
        true
    }
}
