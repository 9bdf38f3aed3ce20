//! A core's one connection to another process's core, and the heartbeats on it.

use std::time::Duration;

use tercet_fabric::{Error, Multiplexer};
use tercet_protocol::{HEARTBEAT, Instant, SILENCE_MAX};

use crate::channel::Outbox;
use crate::{Event, PeerKey};

/// A relay counts as lost once this many of its heartbeats are missing.
pub const HEARTBEATS_MISSED_MAX: u32 = 6;
const HEARTBEATS_LATE: u32 = 3;
/// After a gap of this length between its own turns, a core's peers may be about to give it up.
const ABSENCE_MIN: Duration = Duration::from_secs(1);

/// This process's part in a connection, and the longest time between two of the relay's heartbeats.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// It closes the connection if the replica's process goes silent.
    Relay { heartbeat: Duration },
    /// It reports the relay's [`Liveness`], and leaves the rest to control.
    Replica { heartbeat: Duration },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Heard,
    /// Some heartbeats are missing.
    Late,
    Silent,
}

pub(crate) struct Peer {
    pub key: PeerKey,
    pub multiplexer: Multiplexer,
    role: Role,
    next_check: Instant,
    next_heartbeat: Instant,
    /// Silence is counted in checks, so that a core which was itself frozen blames no peer for the time.
    silent_checks: u32,
    liveness: Liveness,
    has_flushed: bool,
    pub has_ended: bool,
}

impl Peer {
    pub(crate) fn new(key: PeerKey, multiplexer: Multiplexer, role: Role, now: Instant) -> Self {
        Self {
            key,
            multiplexer,
            role,
            next_check: now,
            next_heartbeat: now,
            silent_checks: 0,
            liveness: Liveness::Heard,
            has_flushed: false,
            has_ended: false,
        }
    }

    /// Starts its turn. Returns whether anything but a heartbeat has come.
    #[inline]
    pub(crate) fn receive(&mut self, now: Instant, outbox: &mut Outbox) -> bool {
        let (peer, absence) = (self.key, now.since(self.next_check));
        self.has_flushed = false;
        if absence >= ABSENCE_MIN {
            outbox.push(Event::CoreWasAbsent);
        }
        let on_note = |note: &[u8]| outbox.push(Event::PeerNote { peer, note: note.into() });
        let received = self.multiplexer.receive(on_note);
        if self.next_check <= now && received.is_ok() {
            self.check(now, outbox);
        }
        self.or_end(received, outbox) || self.has_ended
    }

    /// With `is_last`, it also flushes a connection that has nothing to send, once in a turn.
    #[inline]
    pub(crate) fn flush(&mut self, is_last: bool, outbox: &mut Outbox) -> bool {
        if !(self.multiplexer.has_queued() || (is_last && !self.has_flushed)) {
            return false;
        }
        self.has_flushed = true;
        let flushed = self.multiplexer.flush();
        self.or_end(flushed, outbox)
    }

    #[inline]
    fn or_end(&mut self, result: Result<bool, Error>, outbox: &mut Outbox) -> bool {
        result.unwrap_or_else(|error| {
            self.end(&error, outbox);
            true
        })
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn end(&mut self, error: &Error, outbox: &mut Outbox) {
        if !std::mem::replace(&mut self.has_ended, true) {
            self.multiplexer.end(error);
            outbox.push(Event::PeerClosed { peer: self.key, reason: error.to_string() });
        }
    }

    #[cold]
    #[inline(never)]
    fn check(&mut self, now: Instant, outbox: &mut Outbox) {
        let (Role::Relay { heartbeat } | Role::Replica { heartbeat }) = self.role;
        let is_relay = matches!(self.role, Role::Relay { .. });
        // A replica's heartbeats must come within `SILENCE_MAX`, however patient it is with the relay.
        let period = heartbeat.min(HEARTBEAT);
        // All of a core's connections are due together, so that it wakes once for them.
        self.next_check = now.next_multiple_of(period);
        if self.next_heartbeat <= now {
            self.next_heartbeat = now.next_multiple_of(if is_relay { period } else { HEARTBEAT });
            self.multiplexer.send_heartbeat();
            self.multiplexer.release_unused();
        }
        let is_heard = self.multiplexer.take_heard();
        self.silent_checks = if is_heard { 0 } else { self.silent_checks.saturating_add(1) };
        let silence = period * self.silent_checks;
        if is_relay {
            if silence >= SILENCE_MAX {
                self.end(&Error::Silent, outbox);
            }
        } else if silence >= heartbeat * HEARTBEATS_MISSED_MAX {
            self.report(Liveness::Silent, outbox);
        } else if silence >= heartbeat * HEARTBEATS_LATE {
            self.report(Liveness::Late, outbox);
        } else {
            self.report(Liveness::Heard, outbox);
        }
    }

    #[cold]
    fn report(&mut self, liveness: Liveness, outbox: &mut Outbox) {
        if self.liveness != liveness {
            self.liveness = liveness;
            outbox.push(Event::PeerLiveness { peer: self.key, liveness });
        }
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.next_check
    }

    /// If it has nothing to do, returns until when it may be parked.
    pub(crate) fn settle(&self) -> Option<Instant> {
        self.multiplexer.is_quiet().then_some(self.next_check)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tercet_fabric::Endpoint;
    use tercet_memory::{CorePool, POOL_BYTES_MIN, ShareSize, Stock};
    use tercet_scheduler::WakeFlag;

    use super::*;

    /// From the least `failover_after` to the most.
    const FAILOVER_AFTER_MS: [u64; 7] = [60, 300, 1000, 1400, 2000, 9000, 10_000];

    /// A relay's end and a replica's of a connection that carries only heartbeats.
    struct Link {
        ends: [Peer; 2],
        now: Instant,
    }

    impl Link {
        fn new(failover_after: Duration) -> Self {
            let heartbeat = failover_after / HEARTBEATS_MISSED_MAX;
            let (near, far) = Endpoint::loopback();
            let ends = [(near, Role::Relay { heartbeat }), (far, Role::Replica { heartbeat })];
            let ends = ends.map(|(endpoint, role)| {
                let stock = Stock::new(ShareSize::new(POOL_BYTES_MIN, 0)).unwrap();
                let pool = CorePool::default().open(stock.share().unwrap());
                let multiplexer =
                    Multiplexer::new(endpoint, &pool, &WakeFlag::default(), Arc::default());
                Peer::new(PeerKey(0), multiplexer, role, Instant(0))
            });
            Self { ends, now: Instant(0) }
        }

        /// Runs these ends, each only when it is due, until `is_done` or for a minute. Returns how long.
        fn run(&mut self, running: &[usize], is_done: impl Fn(&[Peer; 2]) -> bool) -> Duration {
            let (start, outbox) = (self.now, &mut Outbox::new());
            while !is_done(&self.ends) && self.now.since(start) < Duration::from_secs(60) {
                let end = running.iter().min_by_key(|&&end| self.ends[end].deadline()).unwrap();
                let end = &mut self.ends[*end];
                self.now = end.deadline();
                end.receive(self.now, outbox);
                end.flush(true, outbox);
            }
            self.now.since(start)
        }
    }

    #[test]
    fn an_idle_connection_lasts_and_a_frozen_end_is_noticed_in_time() {
        let has_trouble =
            |[relay, replica]: &[Peer; 2]| relay.has_ended || replica.liveness != Liveness::Heard;
        for failover_after in FAILOVER_AFTER_MS.map(Duration::from_millis) {
            let idle = || {
                let mut link = Link::new(failover_after);
                let time = link.run(&[0, 1], has_trouble);
                assert!(!has_trouble(&link.ends), "at {time:?}, with {failover_after:?}");
                link
            };
            let period = (failover_after / HEARTBEATS_MISSED_MAX).min(HEARTBEAT);
            let time = idle().run(&[1], |[_, replica]| replica.liveness == Liveness::Silent);
            assert!(time.abs_diff(failover_after) <= 2 * period, "{time:?}, {failover_after:?}");
            let time = idle().run(&[0], |[relay, _]| relay.has_ended);
            assert!(time.abs_diff(SILENCE_MAX) <= 2 * HEARTBEAT, "{time:?}, {failover_after:?}");
        }
    }
}
