//! What a controller has of reservations: the log of notifications, and two features.

use std::collections::VecDeque;

use tercet_protocol::{HostId, Notification, ReservationChange};

use super::super::{ALL_NAMESPACES, Command, NAMESPACE_ID, Status};
use super::events::RESERVATION_NOTIFICATION;
use super::features::{SAVE, SELECT};
use super::page::Page;
use super::{Controller, GET_FEATURES, Phase, SET_FEATURES, Subject};

pub(super) const NOTIFICATION_MASK: u8 = 0x82;
const PERSISTENCE: u8 = 0x83;

const UNREAD_MAX: usize = 64;

/// A Get Features or Set Features of Reservation Persistence, which the volume must answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PersistenceRequest {
    Get,
    Set(bool),
}

#[derive(Debug, Default)]
pub(super) struct Notifications {
    /// A bit for each kind that the host does not want.
    pub mask: u32,
    count: u64,
    /// Each with its count.
    unread: VecDeque<(u64, Notification)>,
}

impl Notifications {
    pub(super) const KINDS: u32 = 0b1110;

    pub(super) fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Takes the oldest. The page is all zeros if there is none.
    pub(super) fn next_page(&mut self) -> Page {
        let mut page = Page::new(64);
        if let Some((count, kind)) = self.unread.pop_front() {
            page.number(0, count).number(8, kind as u8).number(9, self.unread.len() as u8);
            page.number(12, NAMESPACE_ID);
        }
        page
    }
}

/// Only Set Features may name all namespaces.
pub(super) fn check_namespace(command: &Command) -> Result<(), Status> {
    match (command.namespace.get(), command.opcode) {
        (NAMESPACE_ID, _) | (ALL_NAMESPACES, SET_FEATURES) => Ok(()),
        (ALL_NAMESPACES, _) => Err(Status::INVALID_FIELD),
        _ => Err(Status::INVALID_NAMESPACE),
    }
}

impl Controller {
    /// Follow with [`poll_event`](Self::poll_event).
    pub fn notify(&mut self, change: &ReservationChange) {
        let Notifications { mask, count, unread } = &mut self.notifications;
        let is_wanted = |&&(host, kind): &&(HostId, Notification)| {
            host.0 == self.host_id && *mask >> kind as u8 & 1 == 0 && self.phase == Phase::Ready
        };
        for &(_, kind) in change.notified.iter().filter(is_wanted) {
            *count += 1;
            // The gap in the counts tells the host that some are lost.
            match unread.get_mut(UNREAD_MAX - 1) {
                Some(last) => last.0 = *count,
                None => unread.push_back((*count, kind)),
            }
            self.events.raise(RESERVATION_NOTIFICATION);
        }
    }

    /// `None` for any other command, which [`handle`](Self::handle) takes.
    pub fn persistence_request(
        &self,
        command: &Command,
    ) -> Option<Result<PersistenceRequest, Status>> {
        let (Subject::Volume(namespace), options) = (&self.subject, command.word(10)) else {
            return None;
        };
        let is_feature = matches!(command.opcode, GET_FEATURES | SET_FEATURES);
        (is_feature && options as u8 == PERSISTENCE && self.phase == Phase::Ready).then(|| {
            check_namespace(command)?;
            match command.opcode {
                _ if options & SELECT != 0 => Err(Status::INVALID_FIELD),
                GET_FEATURES => Ok(PersistenceRequest::Get),
                _ if options & SAVE != 0 => Err(Status::NOT_SAVEABLE),
                _ if namespace.view.is_read_only() => Err(Status::WRITE_PROTECTED),
                _ => Ok(PersistenceRequest::Set(command.word(11) & 1 == 1)),
            }
        })
    }
}
