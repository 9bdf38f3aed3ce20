//! The clients of one volume, whichever front end they came through.

use tercet_frontend::{Admission, FrontendKind, Traffic, native, nbd, nvme};
use tercet_memory::{Buffer, Pool};
use tercet_protocol::{Basis, Completion, Instant, Notice, VolumeState};
use tercet_scheduler::WakeFlag;

use crate::RelayKey;
use crate::channel::Outbox;

pub(crate) struct Frontends {
    pub nbd: nbd::Clients,
    pub native: native::Clients,
    pub nvme: nvme::Clients,
    key: RelayKey,
    order: [FrontendKind; FrontendKind::ALL.len()],
}

impl Frontends {
    /// `pool` is the admission's.
    pub(crate) fn new(key: RelayKey, wake_flag: &WakeFlag, pool: Pool) -> Self {
        Self {
            nbd: nbd::Clients::new(wake_flag),
            native: native::Clients::new(wake_flag),
            nvme: nvme::Clients::new(wake_flag, pool),
            key,
            order: FrontendKind::ALL,
        }
    }

    /// Returns whether all connections are parked.
    pub(crate) fn park_idle(&mut self) -> bool {
        self.nbd.park_idle() & self.native.park_idle() & self.nvme.park_idle()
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
        admission: &mut Admission<'_>,
        outbox: &mut Outbox,
    ) -> bool {
        let (mut worked, mut last_served) = (false, None);
        for kind in self.order {
            let submitted = admission.traffic.operations.get();
            worked |= match kind {
                FrontendKind::Nbd => {
                    self.nbd.take_requests(admission, &mut outbox.closed(self.key))
                }
                FrontendKind::Native => {
                    self.native.take_requests(now, admission, &mut outbox.closed(self.key))
                }
                FrontendKind::Nvme => self.nvme.take_requests(now, admission, &mut outbox.nvme()),
            };
            if admission.traffic.operations.get() != submitted {
                last_served = Some(kind);
            }
        }
        // When room is scarce, the last front end to get some goes to the back of the line.
        while last_served.is_some_and(|kind| self.order.last() != Some(&kind)) {
            self.order.rotate_left(1);
        }
        worked
    }

    pub(crate) fn complete(&mut self, completion: Completion<Buffer>, traffic: &Traffic) {
        match FrontendKind::of(completion.tag) {
            FrontendKind::Nbd => self.nbd.complete(completion),
            FrontendKind::Native => self.native.complete(completion),
            FrontendKind::Nvme => self.nvme.complete(completion, traffic),
        }
    }

    pub(crate) fn send_replies(&mut self, traffic: &Traffic, outbox: &mut Outbox) -> bool {
        let mut worked = self.nbd.send_replies(&mut outbox.closed(self.key));
        worked |= self.native.send_replies(&mut outbox.closed(self.key));
        self.nvme.send_replies(traffic, &mut outbox.nvme()) || worked
    }

    pub(crate) fn on_notice(&mut self, notice: &Notice, outbox: &mut Outbox) {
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
            Notice::Superseded => self.close_all(outbox),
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
