//! What must hold between any two calls. The simulator checks it after each event.

use super::inspection::Purpose;
use super::{Link, LinkState, Phase, Relay};
use crate::Seq;

impl<P: AsRef<[u8]>> Relay<P> {
    /// # Panics
    /// If the relay's state contradicts itself.
    pub fn check_invariants(&self) {
        let head = self.window.head();
        assert!(self.durable <= Some(self.acknowledged) && self.acknowledged <= head);
        assert!(self.flush_to <= head);
        assert_eq!(self.phase == Phase::Leading, self.count(Link::is_whole) > 0);
        assert!(self.phase == Phase::Leading || self.count(Link::is_following) == 0);
        (0..self.links.len()).for_each(|link| self.check_link(link));

        let retired = head.0 - self.window.len() as u64;
        let entries = || {
            (retired + 1..=head.0).filter_map(|seq| Some((Seq(seq), self.window.get(Seq(seq))?)))
        };
        let waiting = entries().filter(|(_, entry)| entry.waiter.is_some()).count();
        let open = waiting
            + self.flush_waiters.len()
            + self.reads.len()
            + self.confirmations.len()
            + self.swaps.iter().filter(|swap| swap.comparison.is_none()).count()
            + self.completions.len()
            + usize::from(self.long_zeroing.is_some());
        assert_eq!(self.tickets_out, open, "each tag waits in one place");
        let unacknowledged = entries().filter(|&(seq, _)| seq > self.acknowledged);
        assert_eq!(
            self.zeroing_bytes,
            unacknowledged.map(|(_, entry)| entry.zeroing_bytes()).sum::<u64>()
        );
        assert!(retired <= self.acknowledged.0, "a write is kept until a majority has it");

        let is_reconciling = self.count(|link| link.state == LinkState::Reconciling) > 0;
        assert_eq!(self.reconciliation.is_some(), is_reconciling);
        assert!(
            is_reconciling
                || self.count_inspections(|purpose| purpose == Purpose::Reconciliation) == 0
        );
        assert!(self.has_steps || !self.has_background_work(), "work would never be driven");
        self.reads.check_invariants(self.links_where(Link::is_current));
    }

    fn check_link(&self, index: usize) {
        let link = &self.links[index];
        let is_same_replica =
            |other: &Link<P>| other.is_connected() && other.replica == link.replica;
        assert!(!link.is_connected() || self.count(is_same_replica) == 1);
        if link.is_following() {
            assert!(link.durable <= link.applied && link.applied <= link.sent);
            assert!(link.sent <= self.stream_end());
            assert!(
                link.applied == self.window.head()
                    || self.window.get(link.applied.next()).is_some()
            );
        }
        match link.state {
            LinkState::Repairing => {
                let repair = link.repair.as_ref().expect("a target has a repair");
                assert!(self.links[repair.source].is_current() && repair.done <= repair.found);
            }
            LinkState::Consulted => assert_eq!(self.count(Link::is_current), 0),
            LinkState::Current => assert!(!link.went_back && link.committed <= self.durable),
            _ => {}
        }
    }
}
