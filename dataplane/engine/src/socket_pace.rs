//! When to ask the kernel about sockets, so that silent ones do not slow traffic that bypasses it.

use tercet_protocol::Instant;

/// Sockets count as silent, and the core as idle, after this long.
const SILENCE_NS: u64 = 1_000_000;
/// The longest that a silent socket's first request waits for a core that has other work.
const LOOK_EVERY_NS: u64 = 50_000;

#[derive(Debug, Default)]
pub(crate) struct SocketPace {
    events: u64,
    last_event: u64,
    last_look: u64,
}

impl SocketPace {
    /// `events` is the running total.
    #[inline]
    pub(crate) fn is_due(
        &mut self,
        Instant(now): Instant,
        Instant(last_work): Instant,
        events: u64,
    ) -> bool {
        if std::mem::replace(&mut self.events, events) != events {
            self.last_event = now;
        }
        let is_due = now - self.last_event < SILENCE_NS
            || now - last_work >= SILENCE_NS
            || now - self.last_look >= LOOK_EVERY_NS;
        if is_due {
            self.last_look = now;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In the last 10 of 20 ms, with a turn each microsecond.
    fn looks(has_work: bool, has_events: bool) -> usize {
        let mut pace = SocketPace::default();
        let is_due = |&now: &u64| {
            pace.is_due(
                Instant(now),
                Instant(now * u64::from(has_work)),
                now * u64::from(has_events),
            )
        };
        (0..20_000_000).step_by(1000).filter(is_due).filter(|&now| now >= 10_000_000).count()
    }

    #[test]
    fn only_silent_sockets_on_a_core_with_other_work_are_put_off() {
        assert_eq!(
            [looks(true, false), looks(true, true), looks(false, false)],
            [200, 10_000, 10_000]
        );
    }
}
