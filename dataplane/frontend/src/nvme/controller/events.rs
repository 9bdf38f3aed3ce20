//! Asynchronous events: each says that a log page has changed.

use super::super::command::DISCOVERY_LOG;
use super::super::{Answer, Instruction, Slot, Status};

pub(super) const REQUESTS_MAX: usize = 4;

const NOTICE: u8 = 2;
const OF_COMMAND_SET: u8 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Event {
    pub log_page: u8,
    /// In OAES, and in the host's configuration.
    pub enable_bit: u32,
    kind: u8,
    code: u8,
}

pub(super) const NAMESPACE_CHANGE: Event =
    Event { log_page: 0x04, enable_bit: 1 << 8, kind: NOTICE, code: 0x00 };
pub(super) const ANA_CHANGE: Event =
    Event { log_page: 0x0c, enable_bit: 1 << 11, kind: NOTICE, code: 0x03 };
pub(super) const DISCOVERY_CHANGE: Event =
    Event { log_page: DISCOVERY_LOG, enable_bit: 1 << 31, kind: NOTICE, code: 0xf0 };
/// NVMe has no bit for it, and it is always enabled. This one only stands for it in the sets.
pub(super) const RESERVATION_NOTIFICATION: Event =
    Event { log_page: 0x80, enable_bit: 1 << 30, kind: OF_COMMAND_SET, code: 0x00 };

/// The sets of events are of their enable bits.
#[derive(Debug, Default)]
pub(super) struct Events {
    pub enabled: u32,
    /// The events that are due. They are kept even while disabled, since a host reads a page before
    /// it enables its event.
    due: u32,
    /// Reported, and not to be again until the host has read the page.
    masked: u32,
    requests: Vec<Slot>,
    /// By a reset. Their queue has yet to learn of that.
    aborted: Vec<Slot>,
}

impl Events {
    pub(super) fn hold(&mut self, request: Slot) -> Result<(), Status> {
        if self.requests.len() == REQUESTS_MAX {
            return Err(Status::TOO_MANY_EVENT_REQUESTS);
        }
        self.requests.push(request);
        Ok(())
    }

    /// For a reset. Requests end without an answer, since the host may use their ids again.
    pub(super) fn disable(&mut self) {
        (self.enabled, self.masked) = (0, 0);
        self.aborted.append(&mut self.requests);
    }

    pub(super) fn forget_due(&mut self) {
        self.due = 0;
    }

    pub(super) fn raise(&mut self, event: Event) {
        self.due |= event.enable_bit;
    }

    /// The host has read the event's page. Unless that was from its start, it may have missed a change.
    pub(super) fn clear(&mut self, event: Event, is_from_start: bool) {
        self.due &= !(u32::from(is_from_start) * event.enable_bit);
        self.masked &= !event.enable_bit;
    }

    pub(super) fn poll(&mut self) -> Option<Instruction> {
        if let Some(request) = self.aborted.pop() {
            return Some(Instruction::Abort(request));
        }
        let ready = self.due & (self.enabled | RESERVATION_NOTIFICATION.enable_bit) & !self.masked;
        let mut all =
            [NAMESPACE_CHANGE, ANA_CHANGE, DISCOVERY_CHANGE, RESERVATION_NOTIFICATION].into_iter();
        let Event { log_page, enable_bit, kind, code } =
            all.find(|event| ready & event.enable_bit != 0)?;
        let request = self.requests.pop()?;
        self.due &= !enable_bit;
        self.masked |= enable_bit;
        let result = u32::from(kind) | u32::from(code) << 8 | u32::from(log_page) << 16;
        Some(Instruction::Answer(request, Answer::with(result)))
    }
}
