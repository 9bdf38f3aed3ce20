//! Totals that one thread writes and any other reads, without stopping it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// With one writer, counting needs no locked instruction.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    pub fn raise_to(&self, value: u64) {
        if value > self.get() {
            self.0.store(value, Relaxed);
        }
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Counts a wait once, however many turns it lasts.
#[derive(Debug, Default)]
pub struct Stall(bool);

impl Stall {
    #[inline]
    pub fn begin(&mut self, cause: &Counter) {
        if !std::mem::replace(&mut self.0, true) {
            cause.add(1);
        }
    }

    #[inline]
    pub fn end(&mut self) {
        self.0 = false;
    }

    pub fn is_on(&self) -> bool {
        self.0
    }
}

/// What one poller's endpoints have done, on cache lines of their own.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Counters {
    /// A card's work completions, and messages from shared memory or TCP.
    pub completions: Counter,
    /// Messages handed to a card, a ring or a socket.
    pub sends: Counter,
    /// Calls that post to a card, write to a socket or wake a peer.
    pub doorbells: Counter,
    pub signalled_sends: Counter,
    pub inline_sends: Counter,
    /// The peer had no room.
    pub credit_stalls: Counter,
    /// The pool had no buffer for what came in.
    pub buffer_stalls: Counter,
    /// The card's or the socket's queue was full.
    pub send_slot_stalls: Counter,
}
