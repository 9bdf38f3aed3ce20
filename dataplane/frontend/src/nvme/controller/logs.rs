//! Get Log Page.

use super::super::{
    ALL_NAMESPACES, Command, DEPTH_MAX, NAMESPACE_ID, Status, TRANSFER_BYTES_MAX, Usage,
};
use super::events::{ANA_CHANGE, DISCOVERY_CHANGE, NAMESPACE_CHANGE};
use super::identify::{ANA_GROUP, FIRMWARE};
use super::page::Page;
use super::{AnaState, Controller, Port, Subject, TransportKind};

const ERRORS: u8 = 0x01;
const HEALTH: u8 = 0x02;
const FIRMWARE_SLOTS: u8 = 0x03;
const CHANGED_NAMESPACES: u8 = NAMESPACE_CHANGE.log_page;
const ANA: u8 = ANA_CHANGE.log_page;
const DISCOVERY: u8 = DISCOVERY_CHANGE.log_page;

/// In dword 10.
const GROUPS_ONLY: u32 = 1 << 8;
const RETAIN_EVENT: u32 = 1 << 15;

const RECORD_BYTES: usize = 1024;

impl Controller {
    pub(super) fn read_log(&mut self, command: &Command) -> Result<Vec<u8>, Status> {
        let (options, offset) = (command.word(10), command.long_word(12));
        let dwords = u64::from(options >> 16) | u64::from(command.word(11) as u16) << 16;
        let length = 4 * (dwords + 1);
        if length > TRANSFER_BYTES_MAX as u64 || !offset.is_multiple_of(4) {
            return Err(Status::INVALID_FIELD);
        } else if length != command.sgl.length() as u64 {
            return Err(Status::SGL_LENGTH);
        }
        let (page, event) = match (options as u8, &self.subject) {
            (DISCOVERY, Subject::Discovery(names)) => {
                (discovery(names, self.changes, self.port), Some(DISCOVERY_CHANGE))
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
            _ => return Err(Status::INVALID_LOG_PAGE),
        };
        // Hosts read in pieces of their own choosing, so what lies past the end is zeros.
        let rest = usize::try_from(offset).ok().and_then(|offset| page.0.get(offset..));
        let mut data = rest.unwrap_or_default().to_vec();
        data.resize(length as usize, 0);
        if let Some(event) = event.filter(|_| options & RETAIN_EVENT == 0) {
            self.events.clear(event, offset == 0);
            self.has_grown &= event != NAMESPACE_CHANGE;
        }
        Ok(data)
    }
}

fn health(usage: &Usage) -> Page {
    let units = |bytes: u64| bytes.div_ceil(512_000);
    let mut page = Page::new(512);
    page.number(3, 100u8) // Available spare, in percent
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

fn discovery(names: &[String], generation: u64, port: Port) -> Page {
    let (mut record, host) = (Page::new(RECORD_BYTES), port.address.ip().to_canonical());
    record
        .number(1, if host.is_ipv4() { 1u8 } else { 2 }) // ADRFAM
        .number(2, 2u8) // SUBTYPE: it has namespaces
        .number(4, port.number) // PORTID
        .number(6, u16::MAX) // CNTLID: any
        .number(8, DEPTH_MAX as u64) // ASQSZ
        .text(32, 32, &port.address.port().to_string()) // TRSVCID
        .text(512, 256, &host.to_string()); // TRADDR
    match port.transport {
        // Reliable connected, on any provider, through rdma_cm.
        TransportKind::Rdma => record.number(0, 1u8).bytes(768, &[1, 1, 1]),
        TransportKind::Tcp => record.number(0, 3u8),
    };
    let mut page = Page::new(RECORD_BYTES * (1 + names.len()));
    page.number(0, generation).number(8, names.len() as u64);
    for (start, name) in (RECORD_BYTES..).step_by(RECORD_BYTES).zip(names) {
        page.bytes(start, &record.0).bytes(start + 256, name.as_bytes());
    }
    page
}
