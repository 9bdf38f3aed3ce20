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

/// This process's part in a connection, and how often the relay sends a heartbeat.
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
        // All of a core's connections are due together, so that it wakes once for them.
        self.next_check = now.next_multiple_of(heartbeat);
        if self.next_heartbeat <= now {
            self.next_heartbeat =
                now.next_multiple_of(if is_relay { heartbeat } else { HEARTBEAT });
            self.multiplexer.send_heartbeat();
            self.multiplexer.release_unused();
        }
        let is_heard = self.multiplexer.take_heard();
        self.silent_checks = if is_heard { 0 } else { self.silent_checks.saturating_add(1) };
        match self.silent_checks {
            checks if is_relay && heartbeat * checks >= SILENCE_MAX => {
                self.end(&Error::Silent, outbox)
            }
            0 => self.report(Liveness::Heard, outbox),
            HEARTBEATS_LATE => self.report(Liveness::Late, outbox),
            HEARTBEATS_MISSED_MAX => self.report(Liveness::Silent, outbox),
            _ => {}
        }
    }

    #[cold]
    fn report(&mut self, liveness: Liveness, outbox: &mut Outbox) {
        if self.liveness != liveness && matches!(self.role, Role::Replica { .. }) {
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
