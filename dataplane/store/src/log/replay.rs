//! Brings back the writes that an image may have lost, from the records beyond its stored rank.

use std::collections::BTreeMap;
use std::io;

use tercet_protocol::{CHUNK_BYTES, Geometry, NO_SUM, Seq, checksum, is_valid_range, sum_block};

use super::record::{self, Entry};
use super::{LOG_MAGIC, LOG_MAGIC_BYTES, LOG_PAGE_BYTES, LogLimits};
use crate::UNWRITABLE;

const LOG_BYTES_MAX: u64 = LOG_PAGE_BYTES as u64 + 2 * LogLimits::STANDARD.half_bytes;

/// What a superblock says of its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replay {
    pub(crate) key: u64,
    pub(crate) stored: Seq,
    pub(crate) geometry: Geometry,
    /// The replay writes nothing, and is run for its checksums.
    pub(crate) only_reads: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replayed {
    /// The image has every write up to here, once it is synced.
    pub(crate) reached: Seq,
    /// How far the replica may have voted. It is beyond `reached` if the log is damaged.
    pub(crate) voted: Seq,
    pub(crate) writes: u64,
}

/// By their offsets, the checksums that the log's last writes gave to blocks, or `NO_SUM` for a block
/// that was written in part. They tell a block that was written before a crash from one that rotted.
pub type LoggedSums = BTreeMap<u64, u32>;

/// A write that a record lists.
struct Logged {
    seq: u64,
    position: u64,
    entry: Entry,
}

impl Replay {
    /// `read` gives the log's bytes, with zeros past its end, and `write` takes the image's. It may be
    /// repeated until a superblock has the result.
    pub fn run(
        self,
        log_bytes: u64,
        mut read: impl FnMut(u64, &mut [u8]) -> io::Result<()>,
        mut write: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<(Replayed, LoggedSums)> {
        let mut replayed = Replayed { reached: self.stored, voted: self.stored, writes: 0 };
        // An open log has at least its first page.
        let (mut is_whole, mut listed) = (log_bytes > 0, Vec::new());
        let mut page = [0; LOG_PAGE_BYTES];
        // Every page is tried, so that a damaged record does not hide the later ones.
        for position in (0..log_bytes.min(LOG_BYTES_MAX)).step_by(LOG_PAGE_BYTES) {
            if read(position, &mut page).is_err() {
                is_whole = false;
            } else if position == 0 {
                is_whole &= page[LOG_MAGIC_BYTES] == LOG_MAGIC;
                replayed.reached = self.stored.max(self.read_mark(&page));
            } else if let Some((header, entries)) = record::decode(&page, self.key) {
                replayed.voted = replayed.voted.max(Seq(header.voted.get()));
                let mut position = position + LOG_PAGE_BYTES as u64;
                for (count, &entry) in (1..).zip(entries) {
                    listed.push(Logged {
                        seq: header.after.get().wrapping_add(count),
                        position,
                        entry,
                    });
                    position += u64::from(entry.length.get());
                }
            }
        }
        listed.sort_by_key(|logged| logged.seq);

        let last_listed = Seq(listed.last().map_or(0, |logged| logged.seq));
        let (mut buffer, mut sums) = (vec![0; CHUNK_BYTES as usize], LoggedSums::new());
        // The last write that had its turn, and the last before any that the image refused.
        let (mut tried, mut before_refusal) = (replayed.reached, None);
        for Logged { seq, position, entry } in listed {
            let (offset, length) = (entry.offset.get(), entry.length.get());
            if seq > tried.next().0
                || !is_valid_range(offset, length, CHUNK_BYTES, self.geometry.size_bytes)
            {
                continue;
            }
            let data = &mut buffer[..length as usize];
            if read(position, data).is_err() || entry.checksum != checksum(data) {
                continue;
            }
            self.note_sums(offset, data, &mut sums);
            if seq <= tried.0 || self.only_reads {
                continue;
            }
            match write(offset, data) {
                // A bad sector must not keep the replica from starting, or cost the later writes.
                Err(cause) if cause.kind() == UNWRITABLE => {
                    replayed.voted = replayed.voted.max(last_listed);
                    before_refusal.get_or_insert(tried);
                }
                result => result?,
            }
            (tried, replayed.writes) = (Seq(seq), replayed.writes + 1);
        }
        replayed.reached = before_refusal.unwrap_or(tried);
        let unseen = if is_whole { replayed.reached } else { replayed.reached.next() };
        Ok((Replayed { voted: replayed.voted.max(unseen), ..replayed }, sums))
    }

    fn note_sums(self, offset: u64, data: &[u8], sums: &mut LoggedSums) {
        let (geometry, written) = (self.geometry, offset..offset + data.len() as u64);
        for start in geometry.whole_blocks(&written).step_by(geometry.block_bytes() as usize) {
            let end = geometry.size_bytes.min(start + geometry.block_bytes());
            let block = start
                .checked_sub(offset)
                .and_then(|first| data.get(first as usize..(end - offset) as usize));
            sums.insert(start, block.map_or(NO_SUM, |block| sum_block(geometry, block)));
        }
    }

    fn read_mark(self, page: &[u8]) -> Seq {
        let [seq, key] = [0, 1].map(|index| u64::from_le_bytes(page.as_chunks().0[index]));
        Seq(if key == self.key { seq } else { 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::log::Draft;

    /// Write `n` puts a sector of `n`s at sector `n`. Each record takes two pages.
    fn log_of(records: &[(u64, std::ops::RangeInclusive<u64>)]) -> Vec<u8> {
        let (mut log, mut draft) = (vec![0; LOG_PAGE_BYTES], Draft::new(LogLimits::STANDARD));
        log[LOG_MAGIC_BYTES].copy_from_slice(&LOG_MAGIC);
        for (key, seqs) in records {
            let before = Seq(seqs.start() - 1);
            draft.restart(before);
            for seq in seqs.clone() {
                let data = [seq as u8; 512];
                draft.push(Seq(seq), seq * 512, &data, checksum(&data));
            }
            log.extend(draft.seal(*key, before));
        }
        log
    }

    fn after_two_writes() -> Replay {
        Replay { key: 77, stored: Seq(2), geometry: Geometry::standard(1 << 20), only_reads: false }
    }

    /// The writes that were made, and the vote.
    fn replay(log: &[u8], unreadable: Option<u64>) -> (Vec<u64>, u64) {
        let (mut written, length) = (Vec::new(), log.len() as u64);
        let read = |offset: u64, bytes: &mut [u8]| {
            bytes.copy_from_slice(&log[offset as usize..][..bytes.len()]);
            if Some(offset) == unreadable { Err(io::ErrorKind::Other.into()) } else { Ok(()) }
        };
        let write = |offset: u64, data: &[u8]| {
            assert_eq!(data, [(offset / 512) as u8; 512]);
            written.push(offset / 512);
            Ok(())
        };
        let (replayed, _) = after_two_writes().run(length, read, write).unwrap();
        assert_eq!(replayed.reached.0, written.last().copied().unwrap_or(2));
        (written, replayed.voted.0)
    }

    #[test]
    fn it_takes_the_writes_that_follow_the_rank_without_a_gap_wherever_they_lie() {
        let log = log_of(&[(77, 5..=6), (77, 1..=4), (78, 7..=7), (77, 4..=5)]);
        assert_eq!(replay(&log, None), (vec![3, 4, 5, 6], 6));
        assert_eq!(replay(&log_of(&[(77, 3..=3), (77, 5..=5)]), None), (vec![3], 4));
    }

    #[test]
    fn any_changed_byte_ends_it_there_and_a_later_record_shows_what_is_lost() {
        let log = log_of(&[(77, 3..=3), (77, 4..=4), (77, 5..=5)]);
        let second = 3 * LOG_PAGE_BYTES;
        for byte in (second..second + 48).chain(second + 4096..second + 4096 + 512) {
            let mut log = log.clone();
            log[byte] ^= 4;
            assert_eq!(replay(&log, None), (vec![3], 4), "byte {byte}");
            // As the last record, it may just as well be torn.
            assert_eq!(replay(&log[..second + 8192], None), (vec![3], 3), "byte {byte}");
        }
    }

    #[test]
    fn a_write_that_the_image_refuses_ends_the_rank_but_not_the_replay() {
        let (log, mut written) = (log_of(&[(77, 3..=6)]), Vec::new());
        let read = |offset: u64, bytes: &mut [u8]| {
            bytes.copy_from_slice(&log[offset as usize..][..bytes.len()]);
            Ok(())
        };
        let write = |offset: u64, _: &[u8]| {
            (offset != 4 * 512).then(|| written.push(offset / 512)).ok_or(UNWRITABLE.into())
        };
        let (replayed, _) = after_two_writes().run(log.len() as u64, read, write).unwrap();
        assert_eq!((written, replayed.reached, replayed.voted), (vec![3, 5, 6], Seq(3), Seq(6)));
    }

    #[test]
    fn a_log_that_is_missing_erased_or_partly_unreadable_may_have_held_more() {
        assert_eq!(replay(&[0; 3 * LOG_PAGE_BYTES], None), (vec![], 3));
        assert_eq!(replay(&[], None), (vec![], 3));
        let log = log_of(&[(77, 3..=3), (77, 4..=4)]);
        assert_eq!(replay(&log, Some(3 * 4096)), (vec![3], 4));
    }

    #[test]
    fn format_2_keeps_a_records_fields_in_their_places() {
        let record = &log_of(&[(77, 6..=7)])[LOG_PAGE_BYTES..];
        assert_eq!([4, 8, 16, 24].map(|at| record[at]), [2, 77, 5, 5]);
        assert_eq!((&record[32..34], &record[40..42]), (&[0, 12][..], &[0, 2][..]));
        assert_eq!((record[4096], record[4096 + 512], record.len()), (6, 7, 8192));
    }
}
