//! Reads and writes of an image that may be open with O_DIRECT. They block.
//!
//! A disk with 4 KiB sectors refuses direct I/O to a part of one. Passing that through the page cache
//! is not safe beside direct writes, so whole blocks are read, changed and written instead. The store
//! lets nothing else touch those blocks meanwhile.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use tercet_protocol::BLOCK_BYTES;

const BLOCK: usize = BLOCK_BYTES as usize;

/// Lends zeros that are aligned for direct I/O. They are not on the stack, since rustc 1.95 can
/// miscompile a frame that is aligned to a page.
pub(crate) fn with_aligned<T>(length: usize, action: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut bytes = vec![0; length + BLOCK];
    let start = bytes.as_ptr().align_offset(BLOCK);
    action(&mut bytes[start..][..length])
}

/// The offset and the length of the blocks around a range, and its place within those.
fn blocks_around(offset: u64, length: usize) -> (u64, usize, Range<usize>) {
    let skip = (offset % BLOCK as u64) as usize;
    (offset - skip as u64, (skip + length).next_multiple_of(BLOCK), skip..skip + length)
}

/// Returns how many bytes there were before the file's end.
fn read_blocks(image: &File, blocks: &mut [u8], offset: u64) -> io::Result<usize> {
    let mut count = 0;
    while count < blocks.len() && count.is_multiple_of(BLOCK) {
        match image.read_at(&mut blocks[count..], offset + count as u64) {
            Ok(0) => break,
            Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
            result => count += result?,
        }
    }
    Ok(count)
}

pub(crate) fn read_at(image: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    match image.read_exact_at(bytes, offset) {
        Err(cause) if cause.kind() == ErrorKind::InvalidInput => {}
        result => return result,
    }
    let (start, length, wanted) = blocks_around(offset, bytes.len());
    with_aligned(length, |blocks| {
        let count = read_blocks(image, blocks, start)?;
        bytes.copy_from_slice(blocks[..count].get(wanted).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    })
}

/// A file whose last block is short is longer for a moment.
pub(crate) fn write_at(image: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    match image.write_all_at(bytes, offset) {
        Err(cause) if cause.kind() == ErrorKind::InvalidInput => {}
        result => return result,
    }
    let (start, length, changed) = blocks_around(offset, bytes.len());
    with_aligned(length, |blocks| {
        let (last, status) = (length - BLOCK, image.metadata()?);
        let is_inside = |at: usize| !status.is_file() || start + (at as u64) < status.len();
        // A block that is replaced whole is not read, since it may be a bad one.
        let (keeps_head, keeps_tail) =
            (changed.start > 0, changed.end < length && is_inside(changed.end));
        if keeps_head {
            read_blocks(image, &mut blocks[..BLOCK], start)?;
        }
        if keeps_tail && !(keeps_head && last == 0) {
            read_blocks(image, &mut blocks[last..], start + last as u64)?;
        }
        blocks[changed.clone()].copy_from_slice(bytes);
        let written = image.write_all_at(blocks, start);
        if !is_inside(length - 1) {
            image.set_len(status.len().max(start + changed.end as u64))?;
        }
        written
    })
}
