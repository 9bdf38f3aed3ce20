//! Answers a relay's questions about the image: as a repair's source, or for an inspection.

use arrayvec::ArrayVec;
use tercet_protocol::{
    AWAITED_SUM, Answer, Blocks, ChunkHash, ChunkReport, Contents, FANOUT_MAX, Finding, Level,
    NO_SUM, Step, each_block, hash_chunk, sum_block,
};
use zerocopy::{FromZeros, IntoBytes};

use super::{Store, is_zeros};
use crate::queue::{Claim, Purpose};
use crate::{Disk, Stamp};

impl<D: Disk> Store<D> {
    pub(super) fn answer_step(&mut self, step: Step, stamp: Stamp, finding: Finding<D::Payload>) {
        self.queue.answers.push_back(Answer::Step { id: step.id, stamp: stamp.0, finding });
    }

    pub(super) fn hash(&self, data: &[u8]) -> ChunkHash {
        hash_chunk(self.stored.record.promise.run, data)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn describe(&mut self, step: Step) -> bool {
        let mut list = ArrayVec::<u8, { FANOUT_MAX * 8 }>::new();
        match step.level {
            Level::Digests => {
                let regions = self.geometry.regions_of(step.index);
                list.extend(regions.flat_map(|region| self.stamps.digest(region).to_le_bytes()));
            }
            Level::Stamps => list.extend(self.stamps.bytes_of(step.index)),
            Level::Holes if !self.knows_held(step) => return false,
            Level::StampsAndSums => return self.describe_stamps_and_sums(step),
            Level::Bytes | Level::Salvage | Level::Raw
                if self.stamps.get(step.index) == Stamp::ZEROS =>
            {
                self.queue.waiting.pop_front();
                self.answer_step(step, Stamp::ZEROS, Finding::Nothing);
                return true;
            }
            _ => return self.start_description(step),
        }
        let Some(list) = self.disk.copy_of(&list) else { return false };
        self.queue.waiting.pop_front();
        self.answer_step(step, Stamp::ZEROS, Finding::Bytes(list));
        true
    }

    fn start_description(&mut self, step: Step) -> bool {
        let (geometry, number) = (self.geometry, self.queue.next_number());
        let unit_bytes = if step.level == Level::Regions {
            geometry.region_bytes()
        } else {
            geometry.chunk_bytes()
        };
        let is_list = matches!(step.level, Level::Regions | Level::Chunks);
        let span = if is_list { unit_bytes * geometry.fanout() } else { unit_bytes };
        let bytes = step.index * span..geometry.size_bytes.min((step.index + 1) * span);
        let (offset, length) = (bytes.start, (bytes.end - bytes.start) as u32);
        // A list only says where to look, so writes need not wait for it.
        let claim = Claim::shared(if is_list { 0..0 } else { bytes.clone() });
        let has_started = self.queue.can_grant(&claim)
            && match step.level {
                Level::Regions | Level::Chunks => {
                    self.disk.find_data(number, bytes.clone(), unit_bytes)
                }
                Level::Holes => self.disk.find_holes(number, offset, length),
                Level::Hash | Level::Bytes => self.disk.read(number, offset, length),
                _ => self.disk.reread(number, offset, length),
            };
        if has_started {
            self.queue.waiting.pop_front();
            self.queue.start(claim, bytes, Purpose::Describe(step));
        }
        has_started
    }

    /// `data` is `None` after an I/O error. It comes back if the step must wait.
    #[cold]
    #[inline(never)]
    pub(super) fn finish_description(
        &mut self,
        number: u64,
        step: Step,
        data: Option<D::Payload>,
        unreadable: Blocks,
    ) -> Result<(), Option<D::Payload>> {
        let (chunk, bytes) = (step.index, data.as_ref().map_or(&[][..], AsRef::as_ref));
        let is_list = matches!(step.level, Level::Regions | Level::Chunks);
        let finding = match step.level {
            _ if is_list => {
                let contents = self.contents(step, bytes);
                let Some(contents) = self.disk.copy_of(contents.as_bytes()) else {
                    return Err(data);
                };
                Finding::Bytes(contents)
            }
            Level::Holes => {
                let holes = (0..).zip(bytes).fold(0, |holes: Blocks, (index, &is_hole)| {
                    holes | Blocks::from(is_hole != 0) << index
                });
                Finding::Holes(
                    if data.is_some() { holes | self.unheld(chunk) } else { Blocks::MAX }
                        .to_le_bytes(),
                )
            }
            Level::Raw => data.map_or(Finding::Nothing, Finding::Bytes),
            _ if !self.has_sums_of(chunk) => return Err(data),
            _ => self.describe_chunk(step, data, unreadable)?,
        };
        let stamp = if is_list { Stamp::ZEROS } else { self.stamps.get(chunk) };
        self.answer_step(step, stamp, finding);
        self.end_operation(number);
        Ok(())
    }

    /// `has_data` is the file system's word on each unit.
    fn contents(&self, step: Step, has_data: &[u8]) -> Contents {
        let (geometry, mut contents) = (self.geometry, Contents::NONE);
        let is_overview = step.level == Level::Regions;
        let units = if is_overview {
            geometry.regions_of(step.index)
        } else {
            geometry.chunks_of(step.index)
        };
        for (index, unit) in units.enumerate() {
            let (is_used, is_in_doubt) = if is_overview {
                (
                    self.stamps.digest(unit) != 0,
                    self.stamps.has_unknown(unit) || self.is_guessed(unit),
                )
            } else {
                (self.stamps.get(unit) != Stamp::ZEROS, self.is_in_doubt(unit))
            };
            contents.data.set(index, is_used || has_data.get(index).is_some_and(|&byte| byte != 0));
            contents.doubt.set(index, is_in_doubt);
        }
        contents
    }

    pub(super) fn is_guessed(&self, region: u64) -> bool {
        self.guessed.binary_search(&region).is_ok()
    }

    /// After a crash a hole counts as zeros, though it may be a write that the disk has lost.
    fn is_in_doubt(&self, chunk: u64) -> bool {
        match self.stamps.get(chunk) {
            Stamp::ZEROS => self.is_guessed(self.geometry.region_of(chunk)),
            stamp => stamp == Stamp::UNKNOWN,
        }
    }

    fn describe_chunk(
        &mut self,
        step: Step,
        data: Option<D::Payload>,
        unreadable: Blocks,
    ) -> Result<Finding<D::Payload>, Option<D::Payload>> {
        let (geometry, chunk) = (self.geometry, step.index);
        let (bytes, unreadable) =
            data.as_ref().map_or((&[][..], Blocks::MAX), |data| (data.as_ref(), unreadable));
        let (mut report, all) =
            (self.report_on(chunk, bytes, unreadable), geometry.blocks_of(chunk));
        if matches!(step.level, Level::Sums | Level::Hash) {
            report.hash = self.hash(bytes);
        }
        Ok(match (step.level, data) {
            (Level::Sums, data) => {
                Finding::Bytes(self.disk.copy_of(report.as_bytes()).ok_or(data)?)
            }
            (Level::Salvage, Some(data)) if all & !report.good() != 0 => {
                Finding::Bytes(D::edit(data, |bytes| {
                    let (known, start) = (report.known.get(), geometry.bytes_of(chunk).start);
                    for (index, block) in
                        bytes.chunks_mut(geometry.block_bytes() as usize).enumerate()
                    {
                        if (known & report.matching()) >> index & 1 == 0 {
                            let sum = report.recorded[index].get();
                            let is_named = known >> index & 1 == 1 || sum == AWAITED_SUM;
                            let sum = if is_named { sum } else { NO_SUM };
                            self.marker().fill(
                                block,
                                start + index as u64 * geometry.block_bytes(),
                                sum,
                            );
                        }
                    }
                    bytes.len()
                }))
            }
            _ if all & !report.good() != 0 => Finding::Damaged,
            (Level::Hash, _) => Finding::Hash(report.hash),
            // A sparse image stays sparse on the target.
            (_, data) => {
                data.filter(|_| report.zeros != all).map_or(Finding::Nothing, Finding::Bytes)
            }
        })
    }

    /// All but the hash. It also keeps a note of the bad blocks that it finds.
    pub(super) fn report_on(
        &mut self,
        chunk: u64,
        bytes: &[u8],
        unreadable: Blocks,
    ) -> ChunkReport {
        let (geometry, is_in_doubt) = (self.geometry, self.is_in_doubt(chunk));
        let (&record, stamp) = self.sums_of(chunk);
        let (mut report, mut known) =
            (ChunkReport::new_zeroed(), if is_in_doubt { 0 } else { record.known(stamp) });
        if stamp != Stamp::ZEROS || !is_in_doubt {
            report.recorded = record.sums_under(stamp);
        }
        let all = geometry.blocks_of(chunk);
        let offsets = geometry.bytes_of(chunk).step_by(geometry.block_bytes() as usize);
        let blocks = bytes.chunks(geometry.block_bytes() as usize).zip(offsets);
        for (index, (block, offset)) in
            each_block(all).zip(blocks).filter(|(index, _)| unreadable >> index & 1 == 0)
        {
            report.found[index] = sum_block(geometry, block).into();
            report.zeros |= Blocks::from(is_zeros(block)) << index;
            report.marked |= Blocks::from(self.marker().is_in(block, offset)) << index;
            let may_be_written = is_in_doubt && report.found[index] != report.recorded[index];
            if let Some(&sum) = self.logged_sums.get(&offset).filter(|_| may_be_written) {
                report.recorded[index] = sum.into();
            }
            // No write has landed there since the marker, so the sum that it names still holds.
            if let Some(sum) =
                self.marker().lost_sum(block, offset).filter(|_| known >> index & 1 == 0)
            {
                (report.recorded[index], known) = (sum.into(), known | 1 << index);
            }
            if report.marked.get() >> index & 1 == 1 && report.recorded[index] == AWAITED_SUM {
                known &= !(1 << index);
            }
        }
        let still_bad = record.still_bad(&report.found) & !unreadable;
        report.known = ((known | still_bad) & all).into();
        report.unreadable = (unreadable & all).into();
        report.is_unsummed = (record.is_unsummed(stamp) || self.integrity.is_unsummed).into();

        let bad = record.known(stamp) & all & report.usable() & !report.matching();
        if stamp != Stamp::ZEROS && bad & !still_bad != 0 {
            self.change_sums(chunk, stamp, stamp).note_bad(bad, &report.found);
            self.sums.hurry(&(chunk..chunk + 1));
        }
        report
    }
}
