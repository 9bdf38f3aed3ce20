//! Identify: what the controller and its namespace say of themselves.

use tercet_protocol::SECTOR_BYTES;

use super::super::{
    ALL_NAMESPACES, Command, DEPTH_MAX, DISCOVERY_NQN, DISCOVERY_TRANSFER_BYTES_MAX, NAMESPACE_ID,
    Status, TRANSFER_BYTES_MAX, rdma, tcp,
};
use super::events::{ANA_CHANGE, DISCOVERY_CHANGE, NAMESPACE_CHANGE, REQUESTS_MAX};
use super::logs::temperature;
use super::page::Page;
use super::{AnaState, Controller, Namespace, Subject, TransportKind};

pub(super) const VERSION: u32 = 0x0001_0400;
pub(super) const FIRMWARE: &str = env!("CARGO_PKG_VERSION");
pub(super) const ANA_GROUP: u32 = 1;

const PAGE_BYTES: usize = 4096;

const NAMESPACE: u8 = 0;
const CONTROLLER: u8 = 1;
const NAMESPACE_LIST: u8 = 2;
const DESCRIPTORS: u8 = 3;
const COMMAND_SET_LIMITS: u8 = 6;

impl Controller {
    pub(super) fn identify(&self, command: &Command) -> Result<Vec<u8>, Status> {
        let mut page = Page::new(PAGE_BYTES);
        let (structure, asked) = (command.word(10) as u8, command.namespace.get());
        match (structure, &self.subject) {
            (CONTROLLER, _) => self.describe(&mut page),
            (_, Subject::Discovery(_)) => return Err(Status::INVALID_FIELD),
            (NAMESPACE, Subject::Volume(namespace)) if asked == NAMESPACE_ID => {
                describe_namespace(namespace, &mut page);
            }
            (DESCRIPTORS, Subject::Volume(namespace)) if asked == NAMESPACE_ID => {
                page.bytes(0, &[2, 16]).bytes(4, &namespace.guid());
                page.bytes(20, &[3, 16]).bytes(24, &uuid(namespace.guid()));
            }
            (NAMESPACE_LIST, _) if asked < ALL_NAMESPACES - 1 => {
                page.number(0, u32::from(asked < NAMESPACE_ID) * NAMESPACE_ID);
            }
            (NAMESPACE | DESCRIPTORS | NAMESPACE_LIST, _) => return Err(Status::INVALID_NAMESPACE),
            // Of NVMe 2.0, but Linux asks anyway. Write Zeroes may have 4 KiB << 13, and a range to
            // deallocate 1 GiB, which a slow disk finishes before the host's timeout.
            (COMMAND_SET_LIMITS, _) if command.word(11) >> 24 == 0 => {
                page.number(1, 13u8).number(4, (1 << 30) / SECTOR_BYTES);
            }
            _ => return Err(Status::INVALID_FIELD),
        }
        Ok(page.0)
    }

    /// The comments give the specification's names.
    fn describe(&self, page: &mut Page) {
        // SGLS: data blocks, offsets into the capsule, and keyed or transport descriptors.
        let (sgls, capsule_data_bytes) = match self.port.transport {
            TransportKind::Rdma => (1u32 | 1 << 20 | 1 << 2, rdma::CAPSULE_DATA_BYTES),
            TransportKind::Tcp => (1 | 1 << 20 | 1 << 21, tcp::CAPSULE_DATA_BYTES),
        };
        page.text(24, 40, "tercet") // MN
            .text(64, 8, FIRMWARE) // FR
            .number(78, self.id) // CNTLID
            .number(80, VERSION) // VER
            .number(96, 1u8) // CTRATT: host ids have 128 bits
            .number(259, REQUESTS_MAX as u64 - 1) // AERL
            .number(261, 1u8 << 2) // LPA: offsets into log pages
            .number(320, 1u8) // KAS, in tenths of a second
            .number(514, DEPTH_MAX as u64) // MAXCMD
            .number(536, sgls);
        let Subject::Volume(namespace) = &self.subject else {
            page.text(4, 20, "discovery") // SN
                .number(77, (DISCOVERY_TRANSFER_BYTES_MAX / PAGE_BYTES).ilog2()) // MDTS
                .number(92, DISCOVERY_CHANGE.enable_bit) // OAES
                .number(111, 2u8) // CNTRLTYPE
                .bytes(768, DISCOVERY_NQN.as_bytes()); // SUBNQN
            return;
        };
        page.text(4, 20, &hex::encode(namespace.id)) // SN
            .number(76, 0b1011u8) // CMIC: several ports and controllers, and ANA
            .number(77, (TRANSFER_BYTES_MAX / PAGE_BYTES).ilog2()) // MDTS
            .number(92, NAMESPACE_CHANGE.enable_bit | ANA_CHANGE.enable_bit) // OAES
            .number(111, 1u8) // CNTRLTYPE
            .number(258, 3u8) // ACL
            .number(260, 0b11u8) // FRMW: one slot, which is read-only
            .number(266, temperature::WARNING) // WCTEMP
            .number(268, temperature::CRITICAL) // CCTEMP
            .number(342, 10u8) // ANATT, in seconds
            .number(343, 0b111u8) // ANACAP: its three states
            .number(344, ANA_GROUP) // ANAGRPMAX
            .number(348, 1u8) // NANAGRPID
            .bytes(512, &[0x66, 0x44]) // SQES, CQES
            .number(516, NAMESPACE_ID) // NN
            .number(520, 0b10_1101u8) // ONCS: Compare, Dataset Management, Write Zeroes, reservations
            .number(522, 1u8) // FUSES: Compare and Write, of the one block that an ACWU of 0 means
            .number(525, 0b110 | u8::from(namespace.has_volatile_cache)) // VWC: a flush may name all
            .number(540, 1u8) // MNAN
            .bytes(768, namespace.nqn.as_bytes()) // SUBNQN
            .number(1792, (size_of::<Command>() + capsule_data_bytes) as u64 / 16) // IOCCSZ
            .number(1796, 1u8) // IORCSZ
            .number(1803, 1u8); // MSDBD
    }
}

fn describe_namespace(namespace: &Namespace, page: &mut Page) {
    let blocks = namespace.size_bytes / u64::from(SECTOR_BYTES);
    let in_use = if namespace.state == AnaState::Inaccessible { 0 } else { blocks };
    page.number(0, blocks) // NSZE
        .number(8, blocks) // NCAP
        .number(16, in_use) // NUSE
        .number(30, 1u8) // NMIC: other controllers may have it too
        .number(31, 0xffu8) // RESCAP: persistence, all six types, and IEKEY as of NVMe 1.3
        .number(33, 0b1001u8) // DLFEAT: deallocated blocks read as zeros, and Write Zeroes can do it
        .number(92, ANA_GROUP) // ANAGRPID
        .number(99, u8::from(namespace.view.is_read_only())) // NSATTR: write-protected
        .bytes(104, &namespace.guid()) // NGUID
        .number(130, SECTOR_BYTES.ilog2()); // LBADS of the one format
}

/// Random bytes, marked as such.
fn uuid(mut id: [u8; 16]) -> [u8; 16] {
    id[6] = id[6] & 0x0f | 0x40;
    id[8] = id[8] & 0x3f | 0x80;
    id
}
