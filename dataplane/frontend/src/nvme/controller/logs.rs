//! Get Log Page.

use super::super::{ALL_NAMESPACES, Command, NAMESPACE_ID, PART_BYTES, Status, Usage};
use super::events::{ANA_CHANGE, DISCOVERY_CHANGE, NAMESPACE_CHANGE, RESERVATION_NOTIFICATION};
use super::identify::{ANA_GROUP, FIRMWARE};
use super::page::Page;
use super::{AnaState, Controller, Subject};

const ERRORS: u8 = 0x01;
const HEALTH: u8 = 0x02;
const FIRMWARE_SLOTS: u8 = 0x03;
const CHANGED_NAMESPACES: u8 = NAMESPACE_CHANGE.log_page;
const ANA: u8 = ANA_CHANGE.log_page;
const RESERVATIONS: u8 = RESERVATION_NOTIFICATION.log_page;
const DISCOVERY: u8 = DISCOVERY_CHANGE.log_page;

/// In dword 10.
const GROUPS_ONLY: u32 = 1 << 8;
const RETAIN_EVENT: u32 = 1 << 15;

/// In kelvins. A volume has no sensor, but NVMe has no way to say so, and hosts show 0 as -273 °C.
pub(super) mod temperature {
    pub(in super::super) const NOMINAL: u16 = 293;
    pub(in super::super) const LOW: u16 = 273;
    pub(in super::super) const WARNING: u16 = 343;
    pub(in super::super) const CRITICAL: u16 = 358;
}

impl Controller {
    pub(super) fn read_log(&mut self, command: &Command) -> Result<Vec<u8>, Status> {
        let (options, offset, length) =
            (command.word(10), command.long_word(12), command.log_bytes());
        if length > PART_BYTES as u64 || !offset.is_multiple_of(4) {
            return Err(Status::INVALID_FIELD);
        } else if length != command.sgl.length() as u64 {
            return Err(Status::SGL_LENGTH);
        }
        // Where `page` begins in the log.
        let mut page_offset = 0;
        let (page, event) = match (options as u8, &self.subject) {
            (DISCOVERY, Subject::Discovery(directory)) => {
                page_offset = offset;
                (directory.log(self.changes, offset, length as usize), Some(DISCOVERY_CHANGE))
            }
            (_, Subject::Discovery(_)) => return Err(Status::INVALID_LOG_PAGE),
            (ERRORS, _) => (Page::new(64), None),
            (HEALTH, _)
                if !matches!(command.namespace.get(), 0 | NAMESPACE_ID | ALL_NAMESPACES) =>
            {
                return Err(Status::INVALID_NAMESPACE);
            }
            (HEALTH, Subject::Volume(namespace)) => (health(&namespace.usage), None),
            (FIRMWARE_SLOTS, _) => {
                let mut page = Page::new(512);
                page.number(0, 1u8).text(8, 8, FIRMWARE);
                (page, None)
            }
            (CHANGED_NAMESPACES, _) => {
                let mut page = Page::new(4096);
                page.number(0, u32::from(self.has_grown) * NAMESPACE_ID);
                (page, Some(NAMESPACE_CHANGE))
            }
            (ANA, Subject::Volume(namespace)) => {
                (ana(namespace.state, self.changes, options & GROUPS_ONLY == 0), Some(ANA_CHANGE))
            }
            // Each part of a long read would take one more notification.
            (RESERVATIONS, _) if offset > 0 => (Page::new(0), None),
            (RESERVATIONS, _) => (self.notifications.next_page(), Some(RESERVATION_NOTIFICATION)),
            _ => return Err(Status::INVALID_LOG_PAGE),
        };
        // Hosts read in pieces of their own choosing, so what lies past the end is zeros.
        let rest =
            usize::try_from(offset - page_offset).ok().and_then(|offset| page.0.get(offset..));
        let mut data = rest.unwrap_or_default().to_vec();
        data.resize(length as usize, 0);
        if let Some(event) = event.filter(|_| options & RETAIN_EVENT == 0) {
            self.events.clear(event, offset == 0);
            self.has_grown &= event != NAMESPACE_CHANGE;
        }
        if self.notifications.has_unread() {
            self.events.raise(RESERVATION_NOTIFICATION);
        }
        Ok(data)
    }
}

fn health(usage: &Usage) -> Page {
    let units = |bytes: u64| bytes.div_ceil(512_000);
    let mut page = Page::new(512);
    page.number(1, temperature::NOMINAL)
        .number(3, 100u8) // Available spare, in percent
        .number(32, units(usage.bytes_read.get()))
        .number(48, units(usage.bytes_written.get()))
        .number(64, usage.reads.get())
        .number(80, usage.writes.get());
    page
}

fn ana(state: AnaState, changes: u64, with_namespaces: bool) -> Page {
    let mut page = Page::new(52);
    page.number(0, changes).number(8, 1u8);
    page.number(16, ANA_GROUP)
        .number(20, with_namespaces)
        .number(24, changes)
        .number(32, state as u8);
    page.number(48, u32::from(with_namespaces) * NAMESPACE_ID);
    page
}
