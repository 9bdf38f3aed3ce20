//! What an inspection orders: good bytes for bad blocks, and checksums for blocks that lack them.

use tercet_protocol::{
    AWAITED_SUM, Adoption, BlockSums, Blocks, Operation, Seq, ZEROS, each_block, sum_block,
};
use zerocopy::FromBytes;

use super::Store;
use crate::queue::{Claim, Purpose};
use crate::{Disk, Stamp};

impl<D: Disk> Store<D> {
    /// On a current replica the bytes only return to what the stamp stands for, so a crash in the
    /// middle leaves a bad block bad, and no flag is needed. A mend that fails is no fault either.
    #[cold]
    #[inline(never)]
    pub(super) fn start_mend(&mut self, chunk: u64, blocks: Blocks) -> bool {
        let (geometry, bytes) = (self.geometry, self.geometry.bytes_of(chunk));
        let (claim, length) =
            (Claim::for_zeroing(bytes.clone()), (bytes.end - bytes.start) as usize);
        if !self.may_change(&claim) {
            return false;
        }
        let Some(Operation::Mend { payload, .. }) = self.queue.waiting.front_mut() else {
            unreachable!("the caller found one");
        };
        let Some(payload) = payload.take().or_else(|| self.disk.copy_of(&ZEROS[..length])) else {
            return false;
        };
        self.queue.waiting.pop_front();
        let number = self.queue.start(claim, bytes.clone(), Purpose::Mend);
        let stamp = self.stamps.get(chunk);
        if !self.is_current {
            self.set_stamp(chunk, Stamp::UNKNOWN);
        } else if stamp != Stamp::ZEROS {
            let record = self.change_sums(chunk, stamp, stamp);
            for (index, block) in
                payload.as_ref().chunks(geometry.block_bytes() as usize).enumerate()
            {
                if blocks >> index & 1 == 1 {
                    record.set(index, Some(sum_block(geometry, block)));
                }
            }
            self.sums.hurry(&(chunk..chunk + 1));
        }
        // The region's next saving syncs the image.
        self.flags.note_change(geometry.region_of(chunk), self.now, number + 1);
        self.write_sparsely(number, chunk, payload, blocks);
        true
    }

    #[cold]
    #[inline(never)]
    pub(super) fn set_sums(&mut self, chunk: u64) -> bool {
        if !self.may_restamp(&Claim::exclusive(self.geometry.bytes_of(chunk))) {
            return false;
        }
        let Some(Operation::SetSums { blocks, sums, adoption, .. }) =
            self.queue.waiting.pop_front()
        else {
            unreachable!("the caller found one");
        };
        let sums = BlockSums::ref_from_bytes(sums.as_ref()).expect("its length was checked");
        let (old, is_adopted) = (self.stamps.get(chunk), !self.is_current);
        let new = match () {
            () if !is_adopted => old,
            () if adoption == Adoption::Zeros => Stamp::ZEROS,
            () => Stamp::adopted_at(self.rank_at(Seq(0))),
        };
        if new != Stamp::ZEROS {
            // What a replica knew of an adopted chunk counts no more.
            let record =
                self.change_sums(chunk, if is_adopted { Stamp::UNKNOWN } else { old }, new);
            if is_adopted {
                record.restamp(Stamp::UNKNOWN, new, adoption == Adoption::Plain);
            }
            for index in each_block(blocks & !record.known(new)) {
                record.set(index, Some(sums[index].get()));
            }
            for index in each_block(if is_adopted { !blocks } else { 0 }) {
                record.sums[index] = AWAITED_SUM.into();
            }
            if is_adopted {
                let present = self.geometry.blocks_of(chunk);
                self.sums.get_mut(chunk).sum_beyond_end(present, &self.sums_of_zeros);
            } else {
                self.sums.hurry(&(chunk..chunk + 1));
            }
        }
        self.set_stamp(chunk, new);
        true
    }
}
