//! A client's read: whole blocks are read beside their checksums, checked, and cut to size.

use std::ops::Range;

use arrayvec::ArrayVec;
use tercet_protocol::{Answer, CHUNK_BYTES, FANOUT_MAX, Operation, ZEROS, checksum, sum_block};

use super::Store;
use crate::queue::{Claim, Purpose, Reading};
use crate::{Disk, Stamp};

/// How the check of some blocks went.
enum Check {
    /// With the last block's checksum.
    Passed(u32),
    Failed {
        is_unsummed: bool,
    },
    /// A page of checksums is on its way.
    Waits,
}

impl<D: Disk> Store<D> {
    /// Answers the next operation with bytes that need no disk.
    fn answer_from_memory(&mut self, id: u64, bytes: &[u8]) -> bool {
        let Some(data) = self.disk.copy_of(bytes) else { return false };
        self.queue.waiting.pop_front();
        self.queue.answers.push_back(Answer::Read { id, data, checksum: checksum(bytes) });
        true
    }

    #[cold]
    #[inline(never)]
    pub(super) fn map(&mut self, id: u64, bytes: &Range<u64>) -> bool {
        let may_hold_data = |chunk| u8::from(self.stamps.get(chunk) != Stamp::ZEROS);
        // A region's length touches one chunk more if it does not start with one.
        let map: ArrayVec<u8, { FANOUT_MAX + 1 }> =
            self.geometry.chunks_touching(bytes).map(may_hold_data).collect();
        self.answer_from_memory(id, &map)
    }

    pub(super) fn start_read(&mut self, id: u64, bytes: Range<u64>) -> bool {
        let chunks = self.geometry.chunks_touching(&bytes);
        if self.stamps.are_zeros(chunks.clone()) {
            return self.answer_from_memory(id, &ZEROS[..(bytes.end - bytes.start) as usize]);
        }
        let whole = self.geometry.whole_blocks(&bytes);
        // The longest read that starts within a block needs more than a buffer holds. Its last block
        // is read first, by itself.
        let rest = whole.start + u64::from(CHUNK_BYTES);
        let part = if whole.end > rest { rest..whole.end } else { whole.clone() };
        let (claim, number) = (Claim::shared(whole), self.queue.next_number());
        if !self.queue.can_grant(&claim)
            || !self.disk.read(number, part.start, (part.end - part.start) as u32)
        {
            return false;
        }
        self.queue.waiting.pop_front();
        if let Some(&Operation::Read { offset, length, .. }) = self.queue.waiting.front() {
            self.disk.expect_read(offset, length);
        }
        self.queue.start(
            claim,
            bytes,
            Purpose::Read(Reading { id, start: part.start, checked: 0 }),
        );
        chunks.for_each(|chunk| _ = self.has_sums_of(chunk));
        true
    }

    /// Goes on from `checked`, so that it needs only one page of checksums at a time.
    #[inline]
    fn check_blocks(&mut self, Reading { start, checked, .. }: &mut Reading, data: &[u8]) -> Check {
        let (geometry, mut sum) = (self.geometry, 0);
        for block in data[*checked as usize..].chunks(geometry.block_bytes() as usize) {
            let (chunk, index) = geometry.block_at(*start + u64::from(*checked));
            if !self.has_sums_of(chunk) {
                return Check::Waits;
            }
            let (record, stamp) = self.sums_of(chunk);
            if record.known(stamp) >> index & 1 == 0 {
                let is_unsummed = record.is_unsummed(stamp) || self.integrity.is_unsummed;
                return Check::Failed { is_unsummed };
            }
            sum = sum_block(geometry, block);
            if record.sums[index] != sum {
                return Check::Failed { is_unsummed: false };
            }
            *checked += block.len() as u32;
        }
        Check::Passed(sum)
    }

    /// `data` is `None` after an I/O error. It comes back if the read must wait.
    #[inline]
    pub(super) fn finish_read(
        &mut self,
        number: u64,
        mut reading: Reading,
        data: Option<D::Payload>,
    ) -> Result<(), Option<D::Payload>> {
        let check = match &data {
            Some(data) => self.check_blocks(&mut reading, data.as_ref()),
            None => Check::Failed { is_unsummed: false },
        };
        let (marker, running) = (self.marker(), self.queue.get_mut(number));
        let (wanted, id) = (running.bytes.clone(), reading.id);
        let (offset, length) = (wanted.start, (wanted.end - wanted.start) as u32);
        let bad = |is_unsummed| Answer::Bad { id: Some(id), offset, length, is_unsummed };
        let answer = match (check, data) {
            (Check::Waits, data) => {
                running.purpose = Purpose::Read(reading);
                return Err(data);
            }
            (Check::Passed(_), tail) if reading.start > offset => {
                let start = self.geometry.whole_blocks(&wanted).start;
                (running.purpose, running.held) =
                    (Purpose::Read(Reading { id, start, checked: 0 }), tail);
                self.read_more(number, start..reading.start, false);
                return Ok(());
            }
            (Check::Passed(sum), Some(mut data)) => {
                let is_one_block =
                    u64::from(length) == self.geometry.block_bytes() && reading.checked == length;
                if reading.start != offset || reading.checked != length {
                    data = cut_to_size::<D>(
                        data,
                        (offset - reading.start) as usize,
                        length as usize,
                        running.held.take(),
                    );
                }
                match marker.is_in(data.as_ref(), offset) {
                    true => bad(false),
                    false => Answer::Read {
                        id,
                        checksum: if is_one_block { sum } else { checksum(data.as_ref()) },
                        data,
                    },
                }
            }
            (Check::Failed { is_unsummed }, _) => bad(is_unsummed),
            (Check::Passed(_), None) => unreachable!("no data passes no check"),
        };
        self.queue.answers.push_back(answer);
        self.end_operation(number);
        Ok(())
    }
}

/// Drops the first `skip` bytes, and makes up `length` from the tail if need be.
#[cold]
#[inline(never)]
fn cut_to_size<D: Disk>(
    data: D::Payload,
    skip: usize,
    length: usize,
    tail: Option<D::Payload>,
) -> D::Payload {
    D::edit(data, |bytes| {
        let kept = length.min(bytes.len() - skip);
        bytes.copy_within(skip..skip + kept, 0);
        bytes[kept..length]
            .copy_from_slice(&tail.as_ref().map_or(&[][..], AsRef::as_ref)[..length - kept]);
        length
    })
}
