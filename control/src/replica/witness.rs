//! Finds the relays that this process has lost, and whom to tell, so that a standby need not wait
//! for a lease.
//!
//! It tells only relays that it has heard steadily. If it has lost touch with those too, the fault
//! is likely its own, or its network's.

use std::collections::BTreeMap;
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
    /// When it was last heard again after a gap.
    resumed: Option<Instant>,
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
        self.connections.insert(key, Watched { run, liveness: Liveness::Heard, resumed: None });
        if !was_heard {
            self.tell(run, false, |_| true);
        }
    }

    pub(super) fn note(&mut self, key: PeerKey, liveness: Liveness, now: Instant) {
        let Some(run) = self.connections.get(&key).map(|watched| watched.run) else { return };
        let was_heard = self.hears(run);
        self.connections.insert(key, Watched { run, liveness, resumed: Some(now) });
        let is_over = |since: Option<Instant>| since.is_none_or(|at| at + STEADY_AFTER <= now);
        match (was_heard, self.hears(run)) {
            (true, false) if is_over(self.was_absent) => {
                self.tell(run, true, |it| it.liveness == Liveness::Heard && is_over(it.resumed))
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
    fn no_loss_is_told_soon_after_a_gap_of_its_own_or_of_the_standby() {
        let now = Instant::now();
        let gaps: [fn(&mut Witness, Instant); 2] = [Witness::note_own_absence, |witness, now| {
            witness.note(STANDBY, Liveness::Late, now);
            witness.note(STANDBY, Liveness::Heard, now);
        }];
        for (gap, wait) in gaps.into_iter().flat_map(|gap| [(gap, 1), (gap, 2)]) {
            let mut witness = witness();
            gap(&mut witness, now);
            assert_eq!(is_loss_told(witness, now + Duration::from_secs(wait)), wait == 2);
        }
    }
}
