//! Making a part of an image zeros, and finding out whether it is.

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
use rustix::io::Errno;

use crate::direct;
use crate::layout::PAGE_BYTES;

/// Aligned for O_DIRECT.
#[repr(align(4096))]
struct Zeros([u8; 128 << 10]);
static ZEROS: Zeros = Zeros([0; _]);

pub(crate) fn pieces(bytes: Range<u64>, length: usize) -> impl Iterator<Item = Range<u64>> {
    bytes.clone().step_by(length).map(move |start| start..bytes.end.min(start + length as u64))
}

pub(crate) fn write_zeros(image: &File, bytes: Range<u64>) -> io::Result<()> {
    pieces(bytes, ZEROS.0.len()).try_for_each(|piece| {
        direct::write_at(image, &ZEROS.0[..(piece.end - piece.start) as usize], piece.start)
    })
}

/// For a range that is not empty.
pub(crate) fn zero_file(image: &File, bytes: Range<u64>, punch: bool) -> io::Result<()> {
    let mode = if punch { FallocateFlags::PUNCH_HOLE } else { FallocateFlags::ZERO_RANGE };
    let (mode, length) = (mode | FallocateFlags::KEEP_SIZE, bytes.end - bytes.start);
    match rustix::io::retry_on_intr(|| fallocate(image, mode, bytes.start, length)) {
        Err(Errno::OPNOTSUPP) => write_zeros(image, bytes),
        result => Ok(result?),
    }
}

/// A device takes `fallocate` only for whole sectors, which may be pages. Unlike a discard, a
/// punch that succeeds has left zeros.
pub(crate) fn zero_device(device: &File, bytes: Range<u64>, punch: bool) -> io::Result<()> {
    let pages = bytes.start.next_multiple_of(PAGE_BYTES)..bytes.end - bytes.end % PAGE_BYTES;
    if pages.is_empty() {
        return write_zeros(device, bytes);
    }
    write_zeros(device, bytes.start..pages.start)?;
    write_zeros(device, pages.end..bytes.end)?;
    zero_file(device, pages, punch)
}

/// The offset of the first byte that is not zero. It leaves the range out of the page cache.
pub(crate) fn find_data(image: &File, bytes: Range<u64>) -> io::Result<Option<u64>> {
    let mut buffer = vec![0; ZEROS.0.len()];
    for piece in pieces(bytes.clone(), buffer.len()) {
        let buffer = &mut buffer[..(piece.end - piece.start) as usize];
        image.read_exact_at(buffer, piece.start)?;
        if *buffer != ZEROS.0[..buffer.len()] {
            return Ok(buffer.iter().position(|&byte| byte != 0).map(|at| piece.start + at as u64));
        }
    }
    if let Some(length) = NonZero::new(bytes.end.saturating_sub(bytes.start)) {
        fadvise(image, bytes.start, Some(length), Advice::DontNeed)?;
    }
    Ok(None)
}
