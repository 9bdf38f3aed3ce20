//! Reads scattered ranges of an image at once, for a helper thread that would otherwise wait for each in
//! turn. It blocks.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, types};
use tercet_protocol::BLOCK_BYTES;

const RING_ENTRIES: u32 = 64;

thread_local! {
    /// `None` where io_uring is forbidden.
    static RING: RefCell<Option<IoUring>> = IoUring::new(RING_ENTRIES).ok().into();
}

#[derive(Debug, Default)]
pub(super) struct Gathered {
    bytes: Vec<u8>,
    /// The offset of each range that was read whole, and where it is in `bytes`.
    parts: Vec<(u64, Range<usize>)>,
}

impl Gathered {
    /// The ranges are whole blocks. Any that fails is left out.
    pub(super) fn read(image: &File, ranges: &[Range<u64>]) -> Self {
        let length = |range: &Range<u64>| (range.end - range.start) as usize;
        let mut bytes = vec![0; ranges.iter().map(length).sum::<usize>() + BLOCK_BYTES as usize];
        let mut end = bytes.as_ptr().align_offset(BLOCK_BYTES as usize);
        let place = |range: &Range<u64>| {
            end += length(range);
            (range.start, end - length(range)..end)
        };
        let (wanted, mut parts): (Vec<_>, _) = (ranges.iter().map(place).collect(), Vec::new());
        RING.with_borrow_mut(|ring| {
            for batch in wanted.chunks(RING_ENTRIES as usize) {
                let Some(used) = ring else { return };
                // SAFETY: after an error the buffer is never freed, nor looked at.
                if unsafe { read_batch(used, image, batch, &mut bytes, &mut parts) }.is_err() {
                    std::mem::take(&mut bytes).leak();
                    (*ring, parts) = (None, Vec::new());
                }
            }
        });
        parts.sort_unstable_by_key(|(offset, _)| *offset);
        Self { bytes, parts }
    }

    pub(super) fn get(&self, offset: u64, length: usize) -> Option<&[u8]> {
        let index = self.parts.binary_search_by_key(&offset, |(offset, _)| *offset).ok()?;
        self.bytes[self.parts[index].1.clone()].get(..length)
    }
}

/// Adds those that were read whole to `done`.
///
/// # Safety
/// After an error, the kernel may go on writing to `bytes`.
unsafe fn read_batch(
    ring: &mut IoUring,
    image: &File,
    batch: &[(u64, Range<usize>)],
    bytes: &mut [u8],
    done: &mut Vec<(u64, Range<usize>)>,
) -> io::Result<()> {
    let start = bytes.as_mut_ptr();
    for (number, (offset, place)) in (0..).zip(batch) {
        assert!(place.end <= bytes.len());
        let target = start.wrapping_add(place.start);
        let read = opcode::Read::new(types::Fd(image.as_raw_fd()), target, place.len() as u32);
        // SAFETY: the place lies in `bytes`, which stays borrowed until the read has ended.
        unsafe { ring.submission().push(&read.offset(*offset).build().user_data(number)) }
            .map_err(io::Error::other)?;
    }
    let mut left = batch.len();
    while left > 0 {
        match ring.submit_and_wait(left) {
            Err(cause) if cause.kind() != ErrorKind::Interrupted => return Err(cause),
            _ => {}
        }
        for completion in ring.completion() {
            let part = &batch[completion.user_data() as usize];
            done.extend(
                (usize::try_from(completion.result()) == Ok(part.1.len())).then(|| part.clone()),
            );
            left -= 1;
        }
    }
    Ok(())
}
