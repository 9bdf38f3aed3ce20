//! virtio-blk's features, configuration and requests.

use tercet_client::SECTOR_BYTES;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ,
    VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_TOPOLOGY, VIRTIO_BLK_F_WRITE_ZEROES,
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN,
    VIRTIO_BLK_T_OUT, VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vm_memory::GuestMemoryMmap;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::chain::Chain;
use crate::Volume;
use crate::requests::{Failure, Operation};

/// vhost-user numbers a queue with one byte.
pub(super) const QUEUES_MAX: usize = 256;
pub(super) const HEADER_BYTES: u64 = size_of::<Header>() as u64;
pub(super) const READ_ONLY: u64 = 1 << VIRTIO_BLK_F_RO;

/// With its header and its status, a request then fits QEMU's default queue of 128.
const SEGMENTS_MAX: u32 = 126;
const ZERO_SECTORS_MAX: u32 = (1 << 30) / SECTOR_BYTES as u32;
const SECTORS_IN_BLOCK: u16 = 8;

pub(super) fn features(volume: &Volume) -> u64 {
    let always = [
        VIRTIO_F_VERSION_1,
        VIRTIO_RING_F_EVENT_IDX,
        VIRTIO_RING_F_INDIRECT_DESC,
        VIRTIO_BLK_F_BLK_SIZE,
        VIRTIO_BLK_F_DISCARD,
        VIRTIO_BLK_F_FLUSH,
        VIRTIO_BLK_F_MQ,
        VIRTIO_BLK_F_SEG_MAX,
        VIRTIO_BLK_F_TOPOLOGY,
        VIRTIO_BLK_F_WRITE_ZEROES,
    ];
    always
        .into_iter()
        .chain(volume.is_read_only.then_some(VIRTIO_BLK_F_RO))
        .map(|bit| 1 << bit)
        .sum()
}

#[derive(FromZeros, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Config {
    capacity: U64,
    size_max: U32,
    seg_max: U32,
    geometry: U32,
    blk_size: U32,
    physical_block_exp: u8,
    alignment_offset: u8,
    min_io_size: U16,
    opt_io_size: U32,
    writeback: u8,
    unused: u8,
    num_queues: U16,
    max_discard_sectors: U32,
    max_discard_seg: U32,
    discard_sector_alignment: U32,
    max_write_zeroes_sectors: U32,
    max_write_zeroes_seg: U32,
    write_zeroes_may_unmap: u8,
}

impl Config {
    pub(super) fn new(size_bytes: u64) -> Self {
        Self {
            capacity: (size_bytes / SECTOR_BYTES as u64).into(),
            seg_max: SEGMENTS_MAX.into(),
            blk_size: (SECTOR_BYTES as u32).into(),
            physical_block_exp: SECTORS_IN_BLOCK.ilog2() as u8,
            min_io_size: SECTORS_IN_BLOCK.into(),
            writeback: 1,
            num_queues: (QUEUES_MAX as u16).into(),
            max_discard_sectors: ZERO_SECTORS_MAX.into(),
            max_discard_seg: 1.into(),
            discard_sector_alignment: u32::from(SECTORS_IN_BLOCK).into(),
            max_write_zeroes_sectors: ZERO_SECTORS_MAX.into(),
            max_write_zeroes_seg: 1.into(),
            write_zeroes_may_unmap: 1,
            ..Self::new_zeroed()
        }
    }
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    kind: U32,
    reserved: U32,
    sector: U64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct ZeroRange {
    sector: U64,
    sectors: U32,
    flags: U32,
}

#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(super) enum Status {
    Ok = VIRTIO_BLK_S_OK as u8,
    IoError = VIRTIO_BLK_S_IOERR as u8,
    Unsupported = VIRTIO_BLK_S_UNSUPP as u8,
}

impl From<Failure> for Status {
    fn from(_: Failure) -> Self {
        Self::IoError
    }
}

/// The operation, its offset and its length; or the answer, if the volume need not be asked. The chain's
/// last writable byte is for the status.
#[inline]
pub(super) fn parse(
    chain: &Chain,
    memory: &GuestMemoryMmap,
    volume: &Volume,
    features: u64,
) -> Result<(Operation, u64, u64), Status> {
    let mut header = Header::new_zeroed();
    chain.read(memory, 0, header.as_mut_bytes())?;
    let (given, wanted) = (chain.readable_bytes - HEADER_BYTES, chain.writable_bytes - 1);
    // A driver that cannot flush counts on a disk without a cache.
    let fua = features & 1 << VIRTIO_BLK_F_FLUSH == 0;
    let offset_of =
        |sector: U64| sector.get().checked_mul(SECTOR_BYTES as u64).ok_or(Status::IoError);
    match header.kind.get() {
        VIRTIO_BLK_T_IN if given == 0 => Ok((Operation::Read, offset_of(header.sector)?, wanted)),
        VIRTIO_BLK_T_OUT if wanted == 0 => {
            Ok((Operation::Write { fua }, offset_of(header.sector)?, given))
        }
        VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => Err(Status::IoError),
        VIRTIO_BLK_T_FLUSH => Ok((Operation::Flush, 0, 0)),
        VIRTIO_BLK_T_GET_ID => {
            let mut serial = [0; VIRTIO_BLK_ID_BYTES as usize];
            let (id, length) = (&volume.id[..serial.len() / 2], serial.len().min(wanted as usize));
            hex::encode_to_slice(id, &mut serial).expect("it has two digits for each byte");
            chain.write(memory, 0, &serial[..length])?;
            Err(Status::Ok)
        }
        kind @ (VIRTIO_BLK_T_DISCARD | VIRTIO_BLK_T_WRITE_ZEROES) => {
            let mut range = ZeroRange::new_zeroed();
            chain.read(memory, HEADER_BYTES, range.as_mut_bytes())?;
            let punch = match (kind, range.flags.get()) {
                _ if given != size_of::<ZeroRange>() as u64 => return Err(Status::Unsupported),
                (VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP) => true,
                (_, 0) => kind == VIRTIO_BLK_T_DISCARD,
                _ => return Err(Status::Unsupported),
            };
            let length = u64::from(range.sectors.get()) * SECTOR_BYTES as u64;
            Ok((Operation::Zero { punch, fua }, offset_of(range.sector)?, length))
        }
        _ => Err(Status::Unsupported),
    }
}
