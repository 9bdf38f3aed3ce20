//! The front ends of one volume, driven as one.

use tercet_frontend::{Admission, ClientId, Frontend, FrontendKind, Traffic, native, nbd, nvme};
use tercet_memory::{Buffer, Pool};
use tercet_protocol::{Basis, Completion, Instant, Mode, Notice, RelayStatus, VolumeState};
use tercet_scheduler::WakeFlag;

use crate::RelayKey;
use crate::channel::Outbox;

/// Evaluates `$call` with the front end of one kind. A `match` keeps the call static.
macro_rules! with {
    ($all:ident[$kind:expr], |$frontend:ident| $call:expr) => {
        match $kind {
            FrontendKind::Nbd => {
                let $frontend = &mut $all.nbd;
                $call
            }
            FrontendKind::Native => {
                let $frontend = &mut $all.native;
                $call
            }
            FrontendKind::Nvme => {
                let $frontend = &mut $all.nvme;
                $call
            }
        }
    };
}

/// Evaluates `$call` with each front end, and gives the results as an array.
macro_rules! with_each {
    ($all:ident, |$frontend:ident| $call:expr) => {
        [
            with!($all[FrontendKind::Nbd], |$frontend| $call),
            with!($all[FrontendKind::Native], |$frontend| $call),
            with!($all[FrontendKind::Nvme], |$frontend| $call),
        ]
    };
}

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
        !with_each!(self, |frontend| frontend.park_idle()).contains(&false)
    }

    pub(crate) fn awake_count(&mut self) -> usize {
        with_each!(self, |frontend| frontend.awake_count()).iter().sum()
    }

    pub(crate) fn have_no_clients(&mut self) -> bool {
        !with_each!(self, |frontend| frontend.is_empty()).contains(&false)
    }

    pub(crate) fn drain(&mut self) {
        _ = with_each!(self, |frontend| frontend.drain());
    }

    pub(crate) fn close_all(&mut self, outbox: &mut Outbox) {
        let report = &mut outbox.for_frontend(self.key);
        _ = with_each!(self, |frontend| frontend.close_all(report));
    }

    pub(crate) fn evict(&mut self, client: ClientId, outbox: &mut Outbox) {
        let report = &mut outbox.for_frontend(self.key);
        self.nbd.evict(client, report);
        self.native.evict(client, report);
    }

    pub(crate) fn take_requests(
        &mut self,
        now: Instant,
        admission: &mut Admission<'_>,
        outbox: &mut Outbox,
    ) -> bool {
        let (mut worked, mut last_served) = (false, None);
        let report = &mut outbox.for_frontend(self.key);
        for kind in self.order {
            let served = admission.throttle.served();
            worked |= with!(self[kind], |frontend| frontend.take_requests(now, admission, report));
            if admission.throttle.served() != served {
                last_served = Some(kind);
            }
        }
        // When room or a cap is scarce, the last front end to get some goes to the back of the line.
        while last_served.is_some_and(|kind| self.order.last() != Some(&kind)) {
            self.order.rotate_left(1);
        }
        worked
    }

    pub(crate) fn complete(&mut self, completion: Completion<Buffer>, traffic: &Traffic) {
        with!(self[FrontendKind::of(completion.tag)], |frontend| frontend
            .complete(completion, traffic));
    }

    pub(crate) fn send_replies(&mut self, traffic: &Traffic, outbox: &mut Outbox) -> bool {
        let report = &mut outbox.for_frontend(self.key);
        with_each!(self, |frontend| frontend.send_replies(traffic, report)) != [false; _]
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
            Notice::WritesLost => _ = with_each!(self, |frontend| frontend.note_lost_writes()),
            Notice::Superseded => self.close_all(outbox),
            Notice::Reserved(ref change) => self.nvme.abort_preempted(change),
            Notice::HungUp { .. }
            | Notice::Repaired { .. }
            | Notice::WentBack { .. }
            | Notice::Mismatch(_)
            | Notice::Verified { .. } => {}
        }
    }

    /// Before any completion that came with the change.
    pub(crate) fn follow(&mut self, status: &RelayStatus, outbox: &mut Outbox) {
        self.native.follow(status.state == VolumeState::Serving, status.size_bytes);
        if status.state == VolumeState::Fenced {
            self.close_all(outbox);
        } else if status.snapshots.mode != Mode::Writable {
            let report = &mut outbox.for_frontend(self.key);
            _ = with_each!(self, |frontend| frontend.close_live(report));
        }
    }
}
