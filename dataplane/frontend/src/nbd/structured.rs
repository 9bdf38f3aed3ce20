//! The chunks of structured replies.

use std::collections::VecDeque;
use std::io::Write;

use tercet_protocol::{BLOCK_BYTES, Blocks, CHUNK_BYTES, REGION_BYTES};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes};

use super::Context;
use super::command::Extent;
use super::status::Status;

const MAGIC: u32 = 0x668e_33ef;
const FLAG_DONE: u16 = 1;

const TYPE_NONE: u16 = 0;
const TYPE_OFFSET_DATA: u16 = 1;
const TYPE_BLOCK_STATUS: u16 = 5;
const TYPE_ERROR: u16 = 1 << 15 | 1;

/// HOLE and ZERO. A map does not say whether zeros have space reserved. Of the two answers, HOLE
/// is the one that promises no space, and the spec allows it where nothing was trimmed.
const STATE_ZEROS: u32 = 3;
pub const STATE_DATA: u32 = 0;
/// In a `qemu:dirty-bitmap:` context.
const STATE_DIRTY: u32 = 1;
const STATE_CLEAN: u32 = 0;

const MESSAGE_BYTES_MAX: usize = 100;

pub(super) const DATA_HEADER_BYTES: usize = size_of::<Header>() + size_of::<u64>();
pub const ENDING_BYTES_MAX: usize = size_of::<Header>() + 6 + MESSAGE_BYTES_MAX;

#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    magic: U32,
    flags: U16,
    kind: U16,
    cookie: U64,
    length: U32,
}

fn write_header(output: &mut VecDeque<u8>, kind: u16, cookie: u64, is_last: bool, length: usize) {
    let header = Header {
        magic: MAGIC.into(),
        flags: if is_last { FLAG_DONE } else { 0 }.into(),
        kind: kind.into(),
        cookie: cookie.into(),
        length: (length as u32).into(),
    };
    output.extend(header.as_bytes());
}

pub(super) fn write_data(
    output: &mut VecDeque<u8>,
    cookie: u64,
    offset: u64,
    data: &[u8],
    is_last: bool,
) {
    write_data_header(output, cookie, Extent { offset, length: data.len() as u32 }, is_last);
    output.extend(data);
}

/// The extent's data must follow.
pub fn write_data_header(output: &mut VecDeque<u8>, cookie: u64, extent: Extent, is_last: bool) {
    let length = size_of::<u64>() + extent.length as usize;
    write_header(output, TYPE_OFFSET_DATA, cookie, is_last, length);
    output.extend(&extent.offset.to_be_bytes());
}

/// A last chunk without data: the error, if there is one.
#[cold]
#[inline(never)]
pub fn write_ending(output: &mut VecDeque<u8>, cookie: u64, status: Status) {
    if status.error_number() == 0 {
        return write_header(output, TYPE_NONE, cookie, true, 0);
    }
    let mut message = [0; MESSAGE_BYTES_MAX];
    let mut unused = &mut message[..];
    // One that is too long is cut off.
    _ = write!(unused, "{status}");
    let length = MESSAGE_BYTES_MAX - unused.len();
    write_header(output, TYPE_ERROR, cookie, true, 6 + length);
    output.extend(&status.error_number().to_be_bytes());
    output.extend(&(length as u16).to_be_bytes());
    output.extend(&message[..length]);
}

/// How many bytes share one state.
fn granularity(context: Context) -> u32 {
    match context {
        Context::Allocation => CHUNK_BYTES,
        Context::ChangesSince(_) => BLOCK_BYTES,
    }
}

/// The most that [`write_status`] writes.
pub(super) fn status_bytes_max(context: Context) -> usize {
    size_of::<Header>() + 4 + 8 * (REGION_BYTES / granularity(context) + 1) as usize
}

/// The length and state of each run in `extent`. `map` is the volume's answer for that context.
pub(super) fn extents(
    context: Context,
    extent: Extent,
    map: &[u8],
) -> impl Iterator<Item = [u32; 2]> {
    // The state at a position, and the next position at which it may differ. Both count from the
    // start of the first chunk, as the map does.
    let state_at = move |position: u32| {
        let (chunk, inside) = ((position / CHUNK_BYTES) as usize, position % CHUNK_BYTES);
        let chunk_end = position - inside + CHUNK_BYTES;
        if context == Context::Allocation {
            return (if map[chunk] == 0 { STATE_ZEROS } else { STATE_DATA }, chunk_end);
        }
        let ahead = Blocks::from_le_bytes(map.as_chunks().0[chunk]) >> (inside / BLOCK_BYTES);
        let (state, blocks) = match ahead & 1 {
            0 => (STATE_CLEAN, ahead.trailing_zeros()),
            _ => (STATE_DIRTY, ahead.trailing_ones()),
        };
        (state, chunk_end.min((position / BLOCK_BYTES + blocks) * BLOCK_BYTES))
    };
    let mut position = (extent.offset % u64::from(CHUNK_BYTES)) as u32;
    let end = position + extent.length;
    std::iter::from_fn(move || {
        let (start, (state, _)) = (position, (position < end).then(|| state_at(position))?);
        while position < end
            && let (same, next) = state_at(position)
            && same == state
        {
            position = next.min(end);
        }
        Some([position - start, state])
    })
}

/// One context's chunk of the reply to a `BLOCK_STATUS`.
#[cold]
#[inline(never)]
pub fn write_status<I: Iterator<Item = [u32; 2]>>(
    output: &mut VecDeque<u8>,
    cookie: u64,
    context_id: u8,
    extents: impl Fn() -> I,
    is_last: bool,
) {
    write_header(output, TYPE_BLOCK_STATUS, cookie, is_last, 4 + 8 * extents().count());
    output.extend(&u32::from(context_id).to_be_bytes());
    for descriptor in extents() {
        output.extend(descriptor.map(u32::to_be_bytes).as_flattened());
    }
}
