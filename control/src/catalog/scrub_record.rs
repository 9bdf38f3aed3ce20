//! How far a volume's scrubs have got, as `relay.json` and etcd store it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Two relays' clocks may differ by this much without either having jumped.
const SKEW_MAX_MS: u64 = 60_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ScrubRecord {
    /// How many have finished. Unlike a time, it tells which of two records is the newer.
    pub finished: u64,
    /// When the last one finished, or else when a relay first kept this record.
    pub since_unix_ms: u64,
    /// Where the one that has begun goes on.
    pub offset: Option<u64>,
    /// That one gives a replica its first checksums.
    pub is_summing: bool,
}

impl ScrubRecord {
    pub(crate) fn newest(records: [Option<Self>; 2], now_unix_ms: u64) -> Self {
        let newest = records.into_iter().flatten().max_by_key(|it| (it.finished, it.offset));
        newest.unwrap_or(Self { since_unix_ms: now_unix_ms, ..Self::default() })
    }

    /// Until the next is due. If the clock has jumped back, nobody knows, and so it is due now.
    pub(crate) fn time_left(&self, period: Duration, now_unix_ms: u64) -> Duration {
        if self.since_unix_ms > now_unix_ms.saturating_add(SKEW_MAX_MS) {
            return Duration::ZERO;
        }
        period.saturating_sub(Duration::from_millis(now_unix_ms.saturating_sub(self.since_unix_ms)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_clock_puts_a_scrub_off_for_more_than_its_period() {
        let record = ScrubRecord { since_unix_ms: 1_000_000, ..ScrubRecord::default() };
        let left = |now| record.time_left(Duration::from_secs(100), now).as_secs();
        assert_eq!([1_000_000, 1_030_000, 1_100_000, u64::MAX].map(left), [100, 70, 0, 0]);
        assert_eq!([999_000, 900_000, 0].map(left), [100, 0, 0]);
    }

    #[test]
    fn of_two_records_the_one_that_got_further_counts() {
        let record = |finished, since_unix_ms, offset| {
            Some(ScrubRecord { finished, since_unix_ms, offset, is_summing: false })
        };
        let newest = |records| Some(ScrubRecord::newest(records, 7));
        assert_eq!(newest([record(2, 1, None), record(1, 9, Some(5))]), record(2, 1, None));
        assert_eq!(newest([record(1, 1, Some(6)), record(1, 1, Some(5))]), record(1, 1, Some(6)));
        assert_eq!(newest([None, None]), record(0, 7, None));
    }
}
