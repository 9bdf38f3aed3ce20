//! Notices a replica that has gone back in time, as after a restored snapshot of its machine.
//!
//! There are two witnesses. The relay keeps a recent rank for each member, and one that returns below
//! it does not count until it is repaired. And replicas learn what a majority has made durable, so
//! one that returns with more than the present history includes is left as it is.

use super::{LinkState, Notice, Relay};
use crate::wire::Report;
use crate::{Rank, ReplicaId};

/// What a member has lately voted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Floor {
    pub replica: ReplicaId,
    pub durable: Rank,
    /// The replica may lose this much with its power, but not while it claims to be intact.
    pub applied: Rank,
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// For each link that is current. Keep them for [`RelayConfig::floors`](super::RelayConfig).
    pub fn floors(&self) -> impl Iterator<Item = Option<Floor>> {
        (0..self.links.len()).map(|link| self.present_floor(link))
    }

    fn present_floor(&self, link: usize) -> Option<Floor> {
        let link = Some(&self.links[link]).filter(|link| link.is_current())?;
        let [durable, applied] =
            [link.durable, link.applied].map(|seq| Rank { epoch: self.window_epoch, seq });
        Some(Floor { replica: link.replica?, durable, applied })
    }

    /// As the link leaves the stream.
    pub(super) fn keep_floor(&mut self, link: usize) {
        if let Some(floor) = self.present_floor(link) {
            let members = &self.members;
            self.config
                .floors
                .retain(|other| other.replica != floor.replica && members.contains(&other.replica));
            self.config.floors.push(floor);
        }
    }

    pub(super) fn check_floor(&mut self, link: usize, report: &Report) {
        let Report { record, standing, .. } = report;
        let floor = self.config.floors.iter().find(|floor| floor.replica == record.replica);
        let reached =
            floor.map(|floor| if standing.intact { floor.applied } else { floor.durable });
        let reached = reached.max(report.lost_rank()).filter(|&reached| standing.rank < reached);
        let was_known = std::mem::replace(&mut self.links[link].went_back, reached.is_some());
        if let Some(reached) = reached.filter(|_| !was_known) {
            self.notices.push_back(Notice::WentBack { link, rank: standing.rank, reached });
        }
    }

    /// The most that any member is known to have made durable.
    pub(super) fn highest_floor(&self) -> Rank {
        let floors =
            self.config.floors.iter().filter(|floor| self.members.contains(&floor.replica));
        let lost = self
            .links
            .iter()
            .filter(|link| link.is_member)
            .filter_map(|link| link.report()?.lost_rank());
        floors.map(|floor| floor.durable).chain(lost).max().unwrap_or_default()
    }

    /// Tells the others that the link has become current, so that they keep no origin for it.
    pub(super) fn announce_join(&mut self, joiner: usize) {
        self.lineage.note_joined(self.links[joiner].replica.expect("it is connected"));
        for (index, link) in self.links.iter_mut().enumerate() {
            if index != joiner && (link.is_current() || link.state == LinkState::JoinSent) {
                link.joins_due.insert(joiner);
            }
        }
        self.announce_durable();
    }

    /// Tells the current replicas what a majority has made durable. It happens at each heartbeat,
    /// and is worth asking for before a stop.
    pub fn announce_durable(&mut self) {
        for link in self.links.iter_mut().filter(|link| link.is_current()) {
            link.has_news |= link.committed < self.durable || !link.joins_due.is_empty();
        }
    }
}
