//! The chunks of structured replies.

use std::collections::VecDeque;
use std::io::Write;

use tercet_protocol::CHUNK_BYTES;
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{Immutable, IntoBytes};

use super::command::Extent;
use super::status::Status;
use super::{ALLOCATION_CONTEXT_ID, MAP_BYTES_MAX};

const MAGIC: u32 = 0x668e_33ef;
const FLAG_DONE: u16 = 1;

const TYPE_NONE: u16 = 0;
const TYPE_OFFSET_DATA: u16 = 1;
const TYPE_BLOCK_STATUS: u16 = 5;
const TYPE_ERROR: u16 = 1 << 15 | 1;

/// HOLE and ZERO. A map does not say whether zeros have space reserved. Of the two answers, HOLE
/// is the one that promises no space, and the spec allows it where nothing was trimmed.
const STATE_ZEROS: u32 = 3;
const STATE_DATA: u32 = 0;

const MESSAGE_BYTES_MAX: usize = 100;

pub(super) const DATA_HEADER_BYTES: usize = size_of::<Header>() + size_of::<u64>();
pub(super) const ENDING_BYTES_MAX: usize = size_of::<Header>() + 6 + MESSAGE_BYTES_MAX;
pub(super) const ALLOCATION_BYTES_MAX: usize = size_of::<Header>() + 4 + 8 * MAP_BYTES_MAX;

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
    write_header(output, TYPE_OFFSET_DATA, cookie, is_last, size_of::<u64>() + data.len());
    output.extend(&offset.to_be_bytes());
    output.extend(data);
}

/// A last chunk without data: the error, if there is one.
#[cold]
#[inline(never)]
pub(super) fn write_ending(output: &mut VecDeque<u8>, cookie: u64, status: Status) {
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

/// `map` is the answer to a [`Map`](tercet_protocol::Request::Map) of `extent`.
#[cold]
#[inline(never)]
pub(super) fn write_allocation(
    output: &mut VecDeque<u8>,
    cookie: u64,
    mut extent: Extent,
    map: &[u8],
    only_one: bool,
) {
    let runs = || map.chunk_by(|left, right| (*left == 0) == (*right == 0));
    let count = if only_one { 1 } else { runs().count() };
    write_header(output, TYPE_BLOCK_STATUS, cookie, true, 4 + 8 * count);
    output.extend(&ALLOCATION_CONTEXT_ID.to_be_bytes());
    for run in runs().take(count) {
        let before_extent = (extent.offset % u64::from(CHUNK_BYTES)) as u32;
        let length = extent.length.min(run.len() as u32 * CHUNK_BYTES - before_extent);
        extent.take(length);
        let state = if run[0] == 0 { STATE_ZEROS } else { STATE_DATA };
        output.extend([length, state].map(u32::to_be_bytes).as_flattened());
    }
}
