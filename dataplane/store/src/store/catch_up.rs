//! Lets a replica that has crashed catch up without rereading its image.
//!
//! The crash has cost it the stamps and checksums of its dirty regions, but none of the writes up to
//! its rank. While its epoch lasts, the source has every write that it may have been sent. So a chunk
//! that the source has not written since that rank is the same on both, and the source's stamp and
//! checksums will do for it.

use arrayvec::ArrayVec;
use tercet_protocol::{FANOUT_MAX, Finding, ListedSums, Operation, Step, each_block};
use zerocopy::IntoBytes;

use super::Store;
use crate::queue::Claim;
use crate::{Disk, Stamp};

type Chunks = ArrayVec<u64, FANOUT_MAX>;

impl<D: Disk> Store<D> {
    /// Whether the pages of all these chunks, which are in order, are in the cache. If not, that is being
    /// seen to.
    fn has_pages_of(&mut self, chunks: &[u64]) -> bool {
        let (Some(&first), Some(&last)) = (chunks.first(), chunks.last()) else { return true };
        self.sums.protected = self.sums.pages.touching(&(first..last + 1));
        chunks.iter().fold(true, |has_all, &chunk| self.has_page_of(chunk) & has_all)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn describe_stamps_and_sums(&mut self, step: Step) -> bool {
        let (geometry, all) = (self.geometry, self.geometry.chunks_of(step.index));
        let offered: Chunks =
            all.clone().filter(|&chunk| self.stamps.get(chunk) != Stamp::ZEROS).collect();
        if !self.has_pages_of(&offered) {
            return false;
        }
        let mut list = ArrayVec::<u8, { FANOUT_MAX * (8 + size_of::<ListedSums>()) }>::new();
        list.extend(self.stamps.bytes_of(step.index));
        for chunk in offered {
            let (record, stamp) = self.sums_of(chunk);
            if geometry.blocks_of(chunk) & !record.known(stamp) == 0 {
                let listed =
                    ListedSums { index: ((chunk - all.start) as u16).into(), sums: record.sums };
                list.try_extend_from_slice(listed.as_bytes()).expect("it has room for all");
            }
        }
        let Some(list) = self.disk.copy_of(&list) else { return false };
        self.sums.protected = 0..0;
        self.queue.waiting.pop_front();
        self.answer_step(step, Stamp::ZEROS, Finding::Bytes(list));
        true
    }

    /// Whether this replica had the chunk as it is under the source's stamp, before the crash. The
    /// relay asks that only in the epoch of its rank.
    pub(super) fn has_held(&self, chunk: u64, theirs: Stamp) -> bool {
        let rank = self.standing.rank;
        self.stamps.get(chunk) == Stamp::UNKNOWN
            && ![Stamp::ZEROS, Stamp::UNKNOWN].contains(&theirs)
            && theirs.rank_in(rank.epoch).is_none_or(|written| written <= rank)
    }

    /// The chunks of a description that this replica has held, each with its stamp and checksums.
    fn held_in<'a>(
        &self,
        step: Step,
        description: &'a [u8],
    ) -> ArrayVec<(u64, Stamp, &'a ListedSums), FANOUT_MAX> {
        let first = self.geometry.chunks_of(step.index).start;
        let (stamps, sums) = step.split_sums(self.geometry, description).expect("it was checked");
        let entries = sums.iter().map(|listed| {
            let index = usize::from(listed.index.get());
            let stamp = Stamp::list(&stamps[index * 8..]).next().expect("the index was checked");
            (first + index as u64, stamp, listed)
        });
        entries.filter(|&(chunk, stamp, _)| self.has_held(chunk, stamp)).collect()
    }

    #[cold]
    #[inline(never)]
    pub(super) fn match_stamps_and_sums(&mut self, step: Step) -> bool {
        let Some(Operation::Match { description: Some(theirs), .. }) = self.queue.waiting.front()
        else {
            unreachable!("the caller found one, and a list is never empty");
        };
        let held: Chunks =
            self.held_in(step, theirs.as_ref()).iter().map(|entry| entry.0).collect();
        let region_bytes = self.geometry.region_bytes();
        let claim = Claim::exclusive(step.index * region_bytes..(step.index + 1) * region_bytes);
        if !self.has_pages_of(&held) || !self.may_restamp(&claim) {
            return false;
        }
        // A disk that has lost power may have lied about the last writes.
        let is_doubtful = !self.standing.intact || self.integrity.has_found_damage;
        self.integrity.is_unread |= is_doubtful && !held.is_empty();
        let theirs = self.take_description().expect("it was there");
        for (chunk, stamp, listed) in self.held_in(step, theirs.as_ref()) {
            // Its own record may have been saved in time, or while a write to part of a block had yet
            // to give that a checksum.
            let own = self.sums.get(chunk).filter(|own| own.is_for(stamp));
            let old = if own.is_some() { stamp } else { Stamp::ZEROS };
            let blocks = self.geometry.blocks_of(chunk) & !own.map_or(0, |own| own.known(stamp));
            if blocks != 0 {
                let record = self.change_sums(chunk, old, stamp);
                for index in each_block(blocks) {
                    record.set(index, Some(listed.sums[index].get()));
                }
            }
            self.set_stamp(chunk, stamp);
        }
        let differences = self.compare_stamps(step.index, theirs.as_ref());
        self.answer_step(step, Stamp::ZEROS, Finding::Differences(differences));
        true
    }
}
