//! The clients of one volume, whichever door they came through.

use std::io;

use tercet_fabric::{Bell, Buffer};
use tercet_frontend::{Door, Gate, native, nbd};
use tercet_protocol::{Basis, Completion, Instant, Notice, VolumeState};

pub(crate) struct Doors {
    pub nbd: nbd::Clients,
    pub native: native::Clients,
    native_goes_first: bool,
}

/// `closed` hears of each connection that ends, and of the cause if that was not routine.
impl Doors {
    pub(crate) fn new(bell: &Bell) -> Self {
        Self {
            nbd: nbd::Clients::new(bell),
            native: native::Clients::new(bell),
            native_goes_first: false,
        }
    }

    /// Returns whether all connections rest.
    pub(crate) fn rest_idle(&mut self) -> bool {
        self.nbd.rest_idle() & self.native.rest_idle()
    }

    pub(crate) fn awake_count(&self) -> usize {
        self.nbd.awake_count() + self.native.awake_count()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nbd.is_empty() && self.native.is_empty()
    }

    pub(crate) fn drain(&mut self) {
        self.nbd.drain();
        self.native.drain();
    }

    pub(crate) fn close_all(&mut self, closed: &mut impl FnMut(Option<io::Error>)) {
        self.nbd.close_all(closed);
        self.native.close_all(closed);
    }

    pub(crate) fn take_requests(
        &mut self,
        now: Instant,
        gate: &mut Gate<'_>,
        closed: &mut impl FnMut(Option<io::Error>),
    ) -> bool {
        let mut worked = false;
        // When room is scarce, the last door to get some goes second.
        for is_native in [self.native_goes_first, !self.native_goes_first] {
            let submitted = gate.traffic.operations.get();
            worked |= if is_native {
                self.native.take_requests(now, gate, closed)
            } else {
                self.nbd.take_requests(gate, closed)
            };
            if gate.traffic.operations.get() != submitted {
                self.native_goes_first = !is_native;
            }
        }
        worked
    }

    pub(crate) fn complete(&mut self, completion: Completion<Buffer>) {
        match Door::of(completion.ticket) {
            Door::Nbd => self.nbd.complete(completion),
            Door::Native => self.native.complete(completion),
        }
    }

    pub(crate) fn send_replies(&mut self, closed: &mut impl FnMut(Option<io::Error>)) -> bool {
        self.nbd.send_replies(closed) | self.native.send_replies(closed)
    }

    pub(crate) fn heed(&mut self, notice: &Notice, closed: &mut impl FnMut(Option<io::Error>)) {
        let epochs = &mut self.native.epochs;
        match *notice {
            Notice::Recovered { epoch, basis, .. } => {
                epochs.current = epoch;
                // A native client outlives relays, so it is also told of what this run cannot know.
                if matches!(basis, Basis::AllMembers | Basis::PowerLoss | Basis::Accepted) {
                    epochs.last_loss = epoch;
                }
            }
            Notice::WritesLost => {
                epochs.last_loss = epochs.current;
                self.nbd.fail_next_flushes();
            }
            Notice::Interposed => self.close_all(closed),
            Notice::HungUp { .. }
            | Notice::Repaired { .. }
            | Notice::Mismatch(_)
            | Notice::Verified { .. } => {}
        }
    }

    /// Before any completion that came with the change.
    pub(crate) fn follow(
        &mut self,
        state: VolumeState,
        closed: &mut impl FnMut(Option<io::Error>),
    ) {
        self.native.is_serving = state == VolumeState::Serving;
        if state == VolumeState::Fenced {
            self.nbd.drain();
            self.native.close_all(closed);
        }
    }
}
