//! The clients of one volume, whichever door they came through.

use tercet_fabric::{Bell, Buffer, Pool};
use tercet_frontend::{Door, Gate, Traffic, native, nbd, nvme};
use tercet_protocol::{Basis, Completion, Instant, Notice, VolumeState};

use crate::RelayKey;
use crate::mail::Outbox;

pub(crate) struct Doors {
    pub nbd: nbd::Clients,
    pub native: native::Clients,
    pub nvme: nvme::Clients,
    key: RelayKey,
    order: [Door; Door::ALL.len()],
}

impl Doors {
    /// `pool` is the gate's.
    pub(crate) fn new(key: RelayKey, bell: &Bell, pool: Pool) -> Self {
        Self {
            nbd: nbd::Clients::new(bell),
            native: native::Clients::new(bell),
            nvme: nvme::Clients::new(bell, pool),
            key,
            order: Door::ALL,
        }
    }

    /// Returns whether all connections rest.
    pub(crate) fn rest_idle(&mut self) -> bool {
        self.nbd.rest_idle() & self.native.rest_idle() & self.nvme.rest_idle()
    }

    pub(crate) fn awake_count(&self) -> usize {
        self.nbd.awake_count() + self.native.awake_count() + self.nvme.awake_count()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.nbd.is_empty() && self.native.is_empty() && self.nvme.is_empty()
    }

    pub(crate) fn drain(&mut self) {
        self.nbd.drain();
        self.native.drain();
        self.nvme.drain();
    }

    pub(crate) fn close_all(&mut self, outbox: &mut Outbox) {
        self.nbd.close_all(&mut outbox.closed(self.key));
        self.native.close_all(&mut outbox.closed(self.key));
        self.nvme.close_all(&mut outbox.nvme());
    }

    pub(crate) fn take_requests(
        &mut self,
        now: Instant,
        gate: &mut Gate<'_>,
        outbox: &mut Outbox,
    ) -> bool {
        let (mut worked, mut last_served) = (false, None);
        for door in self.order {
            let submitted = gate.traffic.operations.get();
            worked |= match door {
                Door::Nbd => self.nbd.take_requests(gate, &mut outbox.closed(self.key)),
                Door::Native => self.native.take_requests(now, gate, &mut outbox.closed(self.key)),
                Door::Nvme => self.nvme.take_requests(now, gate, &mut outbox.nvme()),
            };
            if gate.traffic.operations.get() != submitted {
                last_served = Some(door);
            }
        }
        // When room is scarce, the last door to get some goes to the back of the line.
        while last_served.is_some_and(|door| self.order.last() != Some(&door)) {
            self.order.rotate_left(1);
        }
        worked
    }

    pub(crate) fn complete(&mut self, completion: Completion<Buffer>, traffic: &Traffic) {
        match Door::of(completion.ticket) {
            Door::Nbd => self.nbd.complete(completion),
            Door::Native => self.native.complete(completion),
            Door::Nvme => self.nvme.complete(completion, traffic),
        }
    }

    pub(crate) fn send_replies(&mut self, traffic: &Traffic, outbox: &mut Outbox) -> bool {
        let mut worked = self.nbd.send_replies(&mut outbox.closed(self.key));
        worked |= self.native.send_replies(&mut outbox.closed(self.key));
        self.nvme.send_replies(traffic, &mut outbox.nvme()) || worked
    }

    pub(crate) fn heed(&mut self, notice: &Notice, outbox: &mut Outbox) {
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
                self.nvme.fail_next_flushes();
            }
            Notice::Interposed => self.close_all(outbox),
            Notice::HungUp { .. }
            | Notice::Repaired { .. }
            | Notice::WentBack { .. }
            | Notice::Mismatch(_)
            | Notice::Verified { .. } => {}
        }
    }

    /// Before any completion that came with the change.
    pub(crate) fn follow(&mut self, state: VolumeState, outbox: &mut Outbox) {
        self.native.is_serving = state == VolumeState::Serving;
        if state == VolumeState::Fenced {
            self.close_all(outbox);
        }
    }
}
