//! Finds the relays that this process has lost, and whom to tell, so that a standby need not wait
//! for a lease.
//!
//! It tells no standby that it has lost touch with at the same time, since the fault is then likely
//! its own, or its network's.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use tercet_engine::{Liveness, PeerKey};
use tercet_protocol::RunId;
use tokio::time::Instant;

/// After a gap, a relay may close its connection and dial again for this long.
const STEADY_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq)]
pub(super) struct News {
    pub run: RunId,
    pub is_lost: bool,
    pub listeners: Vec<PeerKey>,
}

struct Watched {
    run: RunId,
    liveness: Liveness,
    /// Since when its heartbeats have been missing, if they are.
    late_since: Option<Instant>,
    /// The last time for which they were.
    last_gap: Option<Range<Instant>>,
}

#[derive(Default)]
pub(super) struct Witness {
    connections: BTreeMap<PeerKey, Watched>,
    /// When one of this process's own cores was last found to have stood still.
    was_absent: Option<Instant>,
    news: Vec<News>,
}

impl Witness {
    pub(super) fn add(&mut self, key: PeerKey, run: RunId) {
        let was_heard = self.hears(run);
        self.connections.insert(
            key,
            Watched { run, liveness: Liveness::Heard, late_since: None, last_gap: None },
        );
        if !was_heard {
            self.tell(run, false, |_| true);
        }
    }

    pub(super) fn note(&mut self, key: PeerKey, liveness: Liveness, now: Instant) {
        let Some(run) = self.connections.get(&key).map(|watched| watched.run) else { return };
        let was_heard = self.hears(run);
        let watched = self.connections.get_mut(&key).expect("it was found above");
        watched.liveness = liveness;
        if liveness != Liveness::Heard {
            watched.late_since.get_or_insert(now);
        } else if let Some(since) = watched.late_since.take() {
            watched.last_gap = Some(since..now);
        }
        let is_recent = |at: Instant| now < at + STEADY_AFTER;
        let gap = watched.last_gap.clone().filter(|gap| is_recent(gap.end));
        let shares_gap = |other: &Watched| {
            let gaps = gap.as_ref().zip(other.last_gap.as_ref());
            gaps.is_some_and(|(own, other)| own.start <= other.end && other.start <= own.end)
        };
        match (was_heard, self.hears(run)) {
            (true, false) if !self.was_absent.is_some_and(is_recent) => {
                self.tell(run, true, |it| it.liveness == Liveness::Heard && !shares_gap(it))
            }
            (false, true) => self.tell(run, false, |_| true),
            _ => {}
        }
    }

    pub(super) fn remove(&mut self, key: PeerKey, now: Instant) {
        self.note(key, Liveness::Silent, now);
        self.connections.remove(&key);
    }

    pub(super) fn note_own_absence(&mut self, now: Instant) {
        self.was_absent = Some(now);
    }

    pub(super) fn take_news(&mut self) -> Vec<News> {
        std::mem::take(&mut self.news)
    }

    /// A relay has a connection for each of its cores, and is lost with the last.
    fn hears(&self, run: RunId) -> bool {
        self.connections.values().any(|it| it.run == run && it.liveness != Liveness::Silent)
    }

    fn tell(&mut self, run: RunId, is_lost: bool, is_told: impl Fn(&Watched) -> bool) {
        let others = self.connections.iter().filter(|(_, it)| it.run != run && is_told(it));
        self.news.push(News { run, is_lost, listeners: others.map(|(&key, _)| key).collect() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVING: RunId = RunId([1; 16]);
    const STANDBY: PeerKey = PeerKey(2);

    /// The serving relay has the connections 0 and 1.
    fn witness() -> Witness {
        let mut witness = Witness::default();
        for (key, run) in [SERVING, SERVING, RunId([2; 16])].into_iter().enumerate() {
            witness.add(PeerKey(key), run);
        }
        witness.take_news();
        witness
    }

    fn is_loss_told(mut witness: Witness, now: Instant) -> bool {
        [0, 1].into_iter().for_each(|key| witness.remove(PeerKey(key), now));
        witness.take_news().iter().any(|news| news.is_lost && news.listeners == [STANDBY])
    }

    #[test]
    fn a_relay_is_lost_with_its_last_connection_and_is_back_with_its_first() {
        let (mut witness, now) = (witness(), Instant::now());
        let news = |is_lost| [News { run: SERVING, is_lost, listeners: vec![STANDBY] }];
        witness.remove(PeerKey(0), now);
        witness.note(PeerKey(1), Liveness::Late, now);
        assert_eq!(witness.take_news(), []);
        witness.note(PeerKey(1), Liveness::Silent, now);
        assert_eq!(witness.take_news(), news(true));
        witness.note(PeerKey(1), Liveness::Heard, now);
        assert_eq!(witness.take_news(), news(false));
    }

    #[test]
    fn no_loss_is_told_soon_after_a_gap_that_may_have_been_its_own() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let with_gaps = |gaps: &[(usize, u32)]| {
            let mut witness = witness();
            for &(key, from) in gaps {
                witness.note(PeerKey(key), Liveness::Late, start + second * from);
                witness.note(PeerKey(key), Liveness::Heard, start + second * (from + 1));
            }
            witness
        };
        let absent = || {
            let mut witness = witness();
            witness.note_own_absence(start + second * 3);
            witness
        };
        for (now, is_told) in [(start + second * 4, false), (start + second * 5, true)] {
            assert_eq!(is_loss_told(absent(), now), is_told);
            assert_eq!(is_loss_told(with_gaps(&[(1, 2), (2, 2)]), now), is_told);
            assert!(is_loss_told(with_gaps(&[(1, 2), (2, 0)]), now));
            assert!(is_loss_told(with_gaps(&[(2, 2)]), now));
        }
    }
}
