//! When a volume's requests wait although there is room: for its caps, or for its neighbours.

use std::num::NonZeroU64;

use tercet_fabric::Stall;
use tercet_protocol::Instant;
use tercet_scheduler::{FairShare, Ledger, TokenBucket};

use crate::Traffic;

/// The most that all of a volume's clients together get in a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Caps {
    /// Requests other than flushes, as clients made them.
    pub iops: Option<NonZeroU64>,
    /// Bytes read and written.
    pub bandwidth: Option<NonZeroU64>,
}

/// The limits that a request can wait for, as bits.
const IOPS: u8 = 1;
const BANDWIDTH: u8 = 2;
const SHARE: u8 = 4;
const CAPS: u8 = IOPS | BANDWIDTH;

/// One volume's. A request that it refuses must keep its connection awake, and ask in each turn.
#[derive(Debug)]
pub struct Throttle {
    iops: TokenBucket,
    bandwidth: TokenBucket,
    share: FairShare,
    now: u64,
    /// The limits that have refused a request in this turn, and in the one before.
    awaited: [u8; 2],
    retry_at: u64,
    /// The relay's own requests are being taken, which no cap counts.
    pub(crate) is_exempt: bool,
    is_lifted: bool,
    served: u64,
    /// The volume had no room.
    pub(crate) lacks_room: Stall,
}

impl Default for Throttle {
    /// For a volume without neighbours.
    fn default() -> Self {
        Self::new(&Ledger::default())
    }
}

impl Throttle {
    pub fn new(ledger: &Ledger) -> Self {
        Self {
            iops: TokenBucket::default(),
            bandwidth: TokenBucket::default(),
            share: FairShare::new(ledger.open_account()),
            now: 0,
            awaited: [0; 2],
            retry_at: u64::MAX,
            is_exempt: false,
            is_lifted: false,
            served: 0,
            lacks_room: Stall::default(),
        }
    }

    pub fn set_caps(&mut self, caps: Caps, Instant(now): Instant) {
        let Caps { iops, bandwidth } = if self.is_lifted { Caps::default() } else { caps };
        self.iops.set_rate(iops, now);
        self.bandwidth.set_rate(bandwidth, now);
    }

    /// Removes the caps for good, so that none holds up a stop.
    pub fn lift_caps(&mut self, now: Instant) {
        self.is_lifted = true;
        self.set_caps(Caps::default(), now);
    }

    /// Returns for how many nanoseconds since the last turn a request has waited for a cap.
    #[inline]
    pub fn begin_turn(&mut self, Instant(now): Instant) -> u64 {
        let before = std::mem::replace(&mut self.now, now);
        (self.awaited, self.retry_at) = ([0, self.awaited[0]], u64::MAX);
        self.share.begin_turn(now);
        if self.awaited[1] & CAPS == 0 { 0 } else { now - before }
    }

    /// When the requests that this turn has refused need another.
    pub fn deadline(&self) -> Instant {
        Instant(self.retry_at)
    }

    /// Once for each request that a front end has submitted.
    #[inline]
    pub fn finish(&mut self, length: u32, Instant(now): Instant) {
        self.share.finish(length, now);
    }

    /// As [`FairShare::yield_for_replica`].
    pub fn yield_for_replica(&mut self, with_rests: bool) {
        self.share.yield_for_replica(with_rests, self.now);
    }

    /// Rises whenever a connection gets what others may be waiting for, and should go behind them.
    #[inline]
    pub fn served(&self) -> u64 {
        self.served
    }

    /// What passes a limit freely must not move the line that waits for it, or the same connection
    /// could be first whenever the limit opens.
    #[inline]
    fn note_use(&mut self, limits: u8) {
        let awaited = self.awaited[0] | self.awaited[1];
        self.served += u64::from(awaited == 0 || awaited & limits != 0);
    }

    /// Counts a client's request against the cap on their number. False if it must wait.
    #[inline]
    pub(crate) fn take_request(&mut self, traffic: &Traffic) -> bool {
        if !self.iops.has_rate() || self.is_exempt {
            return true;
        }
        if self.now < self.iops.opens_at() {
            return self.refuse(IOPS, self.iops.opens_at(), traffic);
        }
        self.iops.take(1, self.now);
        self.note_use(IOPS);
        true
    }

    /// Whether a piece of this length may start. One without data does not wait for bandwidth.
    #[inline]
    pub(crate) fn allows(&mut self, length: u32, has_data: bool, traffic: &Traffic) -> bool {
        if self.now < self.bandwidth.opens_at() && has_data && !self.is_exempt {
            return self.refuse(BANDWIDTH, self.bandwidth.opens_at(), traffic);
        }
        let held = self.share.holds_until(length, self.now);
        held.is_none_or(|until| self.refuse(SHARE, until, traffic))
    }

    /// Always false.
    #[inline(never)]
    fn refuse(&mut self, limit: u8, until: u64, traffic: &Traffic) -> bool {
        let (kind, stalls) = if limit == SHARE {
            (SHARE, &traffic.share_stalls)
        } else {
            self.share.note_capped(self.now);
            (CAPS, &traffic.cap_stalls)
        };
        // A wait counts once, however many turns it lasts.
        let is_new = (self.awaited[0] | self.awaited[1]) & kind == 0;
        stalls.add(is_new.into());
        self.awaited[0] |= limit;
        self.retry_at = self.retry_at.min(until);
        false
    }

    /// For a piece that is submitted.
    #[inline]
    pub(crate) fn start(&mut self, length: u32, has_data: bool) {
        let mut limits = if self.share.is_light(length) { 0 } else { SHARE };
        if self.bandwidth.has_rate() && has_data && !self.is_exempt {
            self.bandwidth.take(length, self.now);
            limits |= BANDWIDTH;
        }
        self.note_use(limits);
        self.share.start(length, self.now);
    }
}
