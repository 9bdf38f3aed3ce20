//! Holds a flow to a rate. Times are in nanoseconds.

use std::num::NonZeroU64;

/// A flow that has paused may use this much of the time that it left unused.
const BURST_NS: u64 = 100_000_000;
/// An empty bucket fills for this long before it opens, so that its core sleeps between batches.
const REFILL_NS: u64 = 10_000_000;
/// The fraction of a nanosecond that sums keep, so that rounding does not add up at a high rate.
const FRACTION_BITS: u32 = 32;

/// While it is open it gives any amount, and may go into debt for that. So a large request never
/// waits longer for its turn than a small one.
#[derive(Debug, Default)]
pub struct TokenBucket {
    /// Tokens a second. Without one, the bucket is always open.
    rate: Option<NonZeroU64>,
    /// What a token costs, and when all that were taken are paid for, both with a fraction.
    token_time: u128,
    paid_at: u128,
    opens_at: u64,
}

impl TokenBucket {
    /// A new rate starts with neither a burst nor a debt.
    pub fn set_rate(&mut self, rate: Option<NonZeroU64>, now: u64) {
        if self.rate != rate {
            let time_of = |rate: NonZeroU64| (1_000_000_000_u64 << FRACTION_BITS) / rate;
            let (token_time, paid_at) = (rate.map_or(0, time_of).into(), with_fraction(now));
            *self = Self { rate, token_time, paid_at, opens_at: 0 };
        }
    }

    #[inline]
    pub fn has_rate(&self) -> bool {
        self.rate.is_some()
    }

    /// Nothing may be taken before this time.
    #[inline]
    pub fn opens_at(&self) -> u64 {
        self.opens_at
    }

    pub fn take(&mut self, tokens: u32, now: u64) {
        let earliest = with_fraction(now.saturating_sub(BURST_NS));
        self.paid_at = self.paid_at.max(earliest) + self.token_time * u128::from(tokens);
        let paid_at = (self.paid_at >> FRACTION_BITS) as u64;
        if paid_at > now {
            self.opens_at = paid_at + REFILL_NS;
        }
    }
}

fn with_fraction(time: u64) -> u128 {
    u128::from(time) << FRACTION_BITS
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    fn bucket(rate: u64) -> TokenBucket {
        let mut bucket = TokenBucket::default();
        bucket.set_rate(NonZeroU64::new(rate), 0);
        bucket
    }

    /// Takes all it can, and sleeps while the bucket is closed. Returns the tokens and the sleeps.
    fn drain(bucket: &mut TokenBucket, tokens: u32, times: std::ops::Range<u64>) -> (u64, u64) {
        let (mut now, mut taken, mut sleeps) = (times.start, 0, 0);
        while now < times.end {
            if bucket.opens_at() <= now {
                bucket.take(tokens, now);
                taken += u64::from(tokens);
            } else {
                // A core wakes late.
                (now, sleeps) = (bucket.opens_at() + 700_000, sleeps + 1);
            }
        }
        (taken, sleeps)
    }

    #[test]
    fn a_rate_holds_for_any_size_of_request_and_lets_the_core_sleep() {
        let cases = [(20, 1), (3_000_000, 1), (1 << 20, 512), (50 << 20, 4096), (7 << 30, 1 << 17)];
        for (rate, tokens) in cases {
            let (taken, sleeps) = drain(&mut bucket(rate), tokens, 0..5 * SECOND);
            assert!(taken.abs_diff(5 * rate) <= rate / 20, "{taken} at {rate}");
            assert!(sleeps <= 500, "{sleeps} at {rate}");
        }
    }

    #[test]
    fn a_long_pause_earns_only_a_small_burst() {
        let hour = 3600 * SECOND;
        assert_eq!(drain(&mut bucket(1000), 1, hour..hour + 1).0, 101);
    }

    #[test]
    fn a_flow_below_the_rate_never_waits() {
        let mut bucket = bucket(1000);
        for now in (1..5000).map(|step| step * 1_001_000) {
            assert!(bucket.opens_at() <= now);
            bucket.take(1, now);
        }
    }

    #[test]
    fn only_a_change_of_rate_ends_a_debt() {
        let mut bucket = bucket(512);
        bucket.take(1 << 17, 0);
        bucket.set_rate(NonZeroU64::new(512), SECOND);
        assert!(bucket.opens_at() > 256 * SECOND);
        bucket.set_rate(None, SECOND);
        assert_eq!((bucket.opens_at(), bucket.has_rate()), (0, false));
    }
}
