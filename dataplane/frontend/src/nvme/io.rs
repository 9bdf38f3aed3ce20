//! What a command on an I/O queue asks for, or which status it earns.

use tercet_protocol::{REGION_BYTES, SECTOR_BYTES};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use super::reservation::{ACQUIRE, REGISTER, RELEASE, REPORT, key_bytes};
use super::{ALL_NAMESPACES, Command, NAMESPACE_ID, PART_BYTES, Slot, Status, TRANSFER_BYTES_MAX};

const FLUSH: u8 = 0;
const WRITE: u8 = 1;
const READ: u8 = 2;
const COMPARE: u8 = 5;
const WRITE_ZEROES: u8 = 8;
const DATASET_MANAGEMENT: u8 = 9;

/// In dword 12.
const FUA: u32 = 1 << 30;
const MAY_DEALLOCATE: u32 = 1 << 25;
/// In dword 11.
const DEALLOCATE: u32 = 1 << 2;
const EXTENDED_REPORT: u32 = 1;

// So any Write Zeroes is one request.
const _: () = assert!((1 << u16::BITS) * SECTOR_BYTES <= REGION_BYTES);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Io {
    /// Only hints.
    #[default]
    Nothing,
    Flush,
    Read {
        offset: u64,
        length: u32,
    },
    Write {
        offset: u64,
        fua: bool,
    },
    Zero {
        offset: u64,
        length: u32,
        punch: bool,
        fua: bool,
    },
    /// The command's data starts with this many ranges.
    Deallocate {
        count: usize,
    },
    Compare {
        offset: u64,
    },
    /// A Compare that has been paired. Its Write answers for both.
    FusedCompare {
        write: Slot,
    },
    FusedWrite {
        compare: Slot,
        offset: u64,
        fua: bool,
    },
    /// A Reservation Register, Acquire or Release.
    Reserve,
    ReservationReport,
}

#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Range {
    _attributes: U32,
    blocks: U32,
    first_block: U64,
}

/// The offset and length in bytes.
fn extent(first_block: u64, blocks: u32, size_bytes: u64) -> Result<(u64, u64), Status> {
    let (block, end) = (u64::from(SECTOR_BYTES), first_block.checked_add(blocks.into()));
    end.filter(|&end| end <= size_bytes / block).ok_or(Status::OUT_OF_RANGE)?;
    Ok((first_block * block, u64::from(blocks) * block))
}

/// The offset and length in bytes of one range of an [`Io::Deallocate`].
pub(super) fn range(data: &[u8], index: usize, size_bytes: u64) -> Result<(u64, u64), Status> {
    let (range, _) = Range::ref_from_prefix(&data[index * size_of::<Range>()..])
        .expect("the length was checked against the count");
    extent(range.first_block.get(), range.blocks.get(), size_bytes)
}

impl Io {
    pub(super) fn of(command: &Command, size_bytes: u64) -> Result<Self, Status> {
        match (command.opcode, command.namespace.get()) {
            (FLUSH, NAMESPACE_ID | ALL_NAMESPACES) => Ok(Self::Flush),
            (READ | WRITE | COMPARE | WRITE_ZEROES, NAMESPACE_ID) => {
                Self::of_blocks(command, size_bytes)
            }
            (DATASET_MANAGEMENT, NAMESPACE_ID) => {
                let count = usize::from(command.word(10) as u8) + 1;
                // Linux always gives a whole page.
                if command.sgl.length() < count * size_of::<Range>() {
                    return Err(Status::SGL_LENGTH);
                } else if command.sgl.length() > PART_BYTES {
                    return Err(Status::INVALID_FIELD);
                }
                let deallocates = command.word(11) & DEALLOCATE != 0;
                Ok(if deallocates { Self::Deallocate { count } } else { Self::Nothing })
            }
            (REGISTER | REPORT | ACQUIRE | RELEASE, NAMESPACE_ID) => Self::of_reservation(command),
            (FLUSH | READ | WRITE | COMPARE | WRITE_ZEROES | DATASET_MANAGEMENT, _)
            | (REGISTER | REPORT | ACQUIRE | RELEASE, _) => Err(Status::INVALID_NAMESPACE),
            _ => Err(Status::INVALID_OPCODE),
        }
    }

    fn of_reservation(command: &Command) -> Result<Self, Status> {
        match (command.opcode, command.sgl.length()) {
            (_, length) if length > PART_BYTES => Err(Status::INVALID_FIELD),
            (REPORT, length) if length as u64 != 4 * (u64::from(command.word(10)) + 1) => {
                Err(Status::SGL_LENGTH)
            }
            // A Host Identifier has 128 bits on a fabric, which only that form has room for.
            (REPORT, _) if command.word(11) & EXTENDED_REPORT == 0 => Err(Status::HOST_ID_FORMAT),
            (REPORT, _) => Ok(Self::ReservationReport),
            (opcode, length) if length < key_bytes(opcode) => Err(Status::SGL_LENGTH),
            _ => Ok(Self::Reserve),
        }
    }

    fn of_blocks(command: &Command, size_bytes: u64) -> Result<Self, Status> {
        let flags = command.word(12);
        let blocks = u32::from(flags as u16) + 1;
        let (offset, length) = extent(command.long_word(10), blocks, size_bytes)?;
        let (length, fua) = (length as u32, flags & FUA != 0);
        match command.opcode {
            WRITE_ZEROES => {
                Ok(Self::Zero { offset, length, punch: flags & MAY_DEALLOCATE != 0, fua })
            }
            _ if length as usize > TRANSFER_BYTES_MAX => Err(Status::INVALID_FIELD),
            _ if length as usize != command.sgl.length() => Err(Status::SGL_LENGTH),
            READ => Ok(Self::Read { offset, length }),
            COMPARE => Ok(Self::Compare { offset }),
            _ => Ok(Self::Write { offset, fua }),
        }
    }

    /// What is left of it in a namespace that is write-protected.
    pub(super) fn write_protected(self) -> Result<Self, Status> {
        match self {
            Self::Flush => Ok(Self::Nothing),
            _ if self.changes_data() => Err(Status::WRITE_PROTECTED),
            _ => Ok(self),
        }
    }

    /// Whether it sends blocks, which may come in several parts.
    pub(super) fn sends_blocks(self) -> bool {
        matches!(self, Self::Write { .. } | Self::Compare { .. })
    }

    pub(super) fn is_paired(self) -> bool {
        matches!(self, Self::FusedCompare { .. } | Self::FusedWrite { .. })
    }

    /// Reservations count too: a host that may only read must not shut out those that may write.
    pub(super) fn changes_data(self) -> bool {
        matches!(self, Self::Write { .. } | Self::Zero { .. } | Self::Deallocate { .. })
            || matches!(self, Self::FusedWrite { .. } | Self::Reserve)
    }
}
