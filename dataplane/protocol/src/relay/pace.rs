//! How quickly each replica answers reads, so that they go to the quickest.

use std::time::Duration;

/// Waits that differ by less are noise.
const NOISE: Duration = Duration::from_micros(20);

/// A moving average of a replica's waits. `None` until it has answered a read.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pace(Option<Duration>);

impl Pace {
    /// One long wait counts little, since a stall is for the hedge to deal with. A far shorter one
    /// counts much, since a replica that seems slow is seldom asked.
    pub(super) fn note(&mut self, wait: Duration) {
        self.0 = Some(match self.0 {
            None => wait,
            Some(mean) if 8 * (wait + NOISE) < mean => mean / 2,
            Some(mean) => (7 * mean + wait.min(2 * mean + NOISE)) / 8,
        });
    }

    pub(super) fn quickest(paces: impl Iterator<Item = Self>) -> Self {
        Self(paces.filter_map(|pace| pace.0).min())
    }

    /// How many reads the quickest replica answers while this one answers one. Replicas within a
    /// factor of two count as equal.
    pub(super) fn slowness(self, quickest: Self) -> u64 {
        match self.0.zip(quickest.0.map(|quickest| quickest + NOISE)) {
            Some((own, quickest)) if own >= 2 * quickest => {
                (own.as_nanos() / quickest.as_nanos()) as u64
            }
            _ => 1,
        }
    }
}
