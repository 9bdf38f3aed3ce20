//! An image's share of its core, among the relays of other processes.
//!
//! A replica that held writes back by itself would fall behind the other members, and be dropped as
//! slow. So it only takes turns, and asks the relay to yield, which slows all members alike.

use tercet_fabric::Endpoint;
use tercet_protocol::{Instant, Load};
use tercet_scheduler::{
    Account, LIGHT_BYTES, Ledger, QUANTUM_BYTES, REQUEST_BYTES_MIN, Restraint, YIELD_NS,
};

/// Several times in the time for which a request to yield lasts.
const ASK_EVERY_NS: u64 = YIELD_NS / 8;

pub(crate) struct ImageShare {
    account: Account,
    last_work: Instant,
    next_request: u64,
}

/// What the requests between two readings of an image's load count as.
fn cost_between(before: Load, after: Load) -> u64 {
    let requests = |load: Load| load.reads + load.writes;
    let bytes = |load: Load| load.bytes_read + load.bytes_written;
    (bytes(after) - bytes(before)).max((requests(after) - requests(before)) * REQUEST_BYTES_MIN)
}

impl ImageShare {
    pub(crate) fn new(ledger: &Ledger) -> Self {
        Self { account: ledger.open_account(), last_work: Instant(0), next_request: 0 }
    }

    pub(crate) fn note_work(&mut self, now: Instant) {
        self.last_work = now;
    }

    /// Whether the rest of a session's messages must wait for the next turn.
    #[inline]
    pub(crate) fn has_had_quantum(&mut self, before: Load, after: Load, now: Instant) -> bool {
        cost_between(before, after) >= QUANTUM_BYTES
            && self.account.restraint(now.0) >= Restraint::Quantum
    }

    /// For what a relay's session has brought in one turn.
    pub(crate) fn charge(
        &mut self,
        (before, after): (Load, Load),
        has_long_queue: impl FnOnce() -> bool,
        relay: &mut Endpoint,
        now: Instant,
    ) {
        let cost = cost_between(before, after);
        if cost == 0 {
            return;
        }
        if cost > LIGHT_BYTES && has_long_queue() {
            self.account.note_content(now.0);
        }
        self.account.charge(cost, now.0 - self.last_work.0, now.0);
        if cost > LIGHT_BYTES && self.next_request <= now.0 {
            let restraint = self.account.restraint(now.0);
            if restraint >= Restraint::Budget {
                self.next_request = now.0 + ASK_EVERY_NS;
                relay.ask_to_yield(restraint == Restraint::Rests);
            }
        }
    }
}
