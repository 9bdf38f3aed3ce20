//! The discovery log: a header, and a record for each subsystem at each port.

use tercet_checksum::checksum;

use super::super::DEPTH_MAX;
use super::page::Page;
use super::{Directory, Port, TransportKind};

/// The header has this size too.
const RECORD_BYTES: usize = 1024;

impl Directory {
    /// Only that range of the log, so that reading all of it in pieces takes linear time.
    pub(super) fn log(&self, generation: u64, offset: u64, length: usize) -> Page {
        let (first, skipped) = (offset / RECORD_BYTES as u64, offset as usize % RECORD_BYTES);
        let records = (first..).map_while(|number| self.record(generation, number));
        let mut bytes = Vec::with_capacity(length + 2 * RECORD_BYTES);
        for record in records.take((skipped + length).div_ceil(RECORD_BYTES)) {
            bytes.extend_from_slice(&record.0);
        }
        bytes.drain(..skipped.min(bytes.len()));
        Page(bytes)
    }

    /// Number 0 is the header. A subsystem's records are together, so a host that connects in order
    /// has each volume's paths before it goes on to the next.
    fn record(&self, generation: u64, number: u64) -> Option<Page> {
        let count = (self.subsystems.len() * self.ports.len()) as u64;
        if number == 0 {
            let mut header = Page::new(RECORD_BYTES);
            header.number(0, generation).number(8, count);
            return Some(header);
        }
        let index = (number <= count).then(|| number as usize - 1)?;
        let ports = self.ports.len();
        Some(describe(&self.subsystems[index / ports], self.ports[index % ports]))
    }
}

fn describe(subsystem: &str, Port { transport, address }: Port) -> Page {
    let (mut record, host) = (Page::new(RECORD_BYTES), address.ip().to_canonical());
    // Every relay must give a port the same id.
    let port_id = checksum(format!("{transport:?} {address}").as_bytes()) as u16;
    record
        .number(1, if host.is_ipv4() { 1u8 } else { 2 }) // ADRFAM
        .number(2, 2u8) // SUBTYPE: it has namespaces
        .number(4, port_id) // PORTID
        .number(6, u16::MAX) // CNTLID: any
        .number(8, DEPTH_MAX as u64) // ASQSZ
        .text(32, 32, &address.port().to_string()) // TRSVCID
        .bytes(256, subsystem.as_bytes()) // SUBNQN
        .text(512, 256, &host.to_string()); // TRADDR
    match transport {
        // Reliable connected, on any provider, through rdma_cm.
        TransportKind::Rdma => record.number(0, 1u8).bytes(768, &[1, 1, 1]),
        TransportKind::Tcp => record.number(0, 3u8),
    };
    record
}
