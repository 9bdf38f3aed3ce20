//! Writes and zeroings. Their stamps and checksums change as they start, and so in stream order.
//!
//! One that covers only part of a block first reads that block and checks it, so that its new
//! checksum does not vouch for damage in the rest.

use std::ops::Range;

use tercet_protocol::{
    Answer, BLOCK_BYTES, Blocks, Level, NO_SUM, Operation, Seq, each_block, sum_block,
};

use super::{Store, extent};
use crate::queue::{Claim, EdgeStage, Edges, Purpose};
use crate::{Disk, Stamp};

/// Copies into a block at `offset` what a change of `bytes` puts there: its payload, or zeros.
fn overlay(block: &mut [u8], offset: u64, bytes: &Range<u64>, payload: Option<&[u8]>) {
    let (start, end) = (bytes.start.max(offset), bytes.end.min(offset + block.len() as u64));
    let target = &mut block[(start - offset) as usize..(end - offset) as usize];
    match payload {
        Some(payload) => {
            target.copy_from_slice(&payload[(start - bytes.start) as usize..][..target.len()])
        }
        None => target.fill(0),
    }
}

impl<D: Disk> Store<D> {
    /// The regions whose flags must be up before the operation starts.
    pub(super) fn regions_changed_by(&self, operation: &Operation<D::Payload>) -> Range<u64> {
        let bytes = match *operation {
            Operation::Write { offset, ref payload, .. } => {
                extent(offset, payload.as_ref().len() as u32)
            }
            // So that trimming a new volume, as mkfs does, dirties nothing.
            Operation::Zero { offset, length, .. }
                if !self
                    .stamps
                    .are_zeros(self.geometry.chunks_touching(&extent(offset, length))) =>
            {
                extent(offset, length)
            }
            // A new stamp alone needs the flag too, since the checksums are saved apart from it.
            Operation::Match { step, .. } if step.level.is_copy() || step.level == Level::Hash => {
                self.geometry.bytes_of(step.index)
            }
            Operation::Match { step, .. } if step.level == Level::StampsAndSums => {
                return step.index..step.index + 1;
            }
            Operation::Mend { chunk, .. } | Operation::SetSums { chunk, .. }
                if !self.is_current =>
            {
                self.geometry.bytes_of(chunk)
            }
            _ => return 0..0,
        };
        self.geometry.regions_touching(&bytes)
    }

    /// Whether the next operation may change stamps and checksums yet. If not, that is being seen to.
    #[inline]
    pub(super) fn may_restamp(&mut self, claim: &Claim) -> bool {
        let mut regions = self.regions_changed_by(&self.queue.waiting[0]);
        let may_start = self.has_pages_for_next()
            && regions.all(|region| self.flags.is_up(region))
            && !self.flags.is_over_limit()
            && self.queue.can_grant(claim);
        if may_start {
            self.sums.protected = 0..0;
        }
        may_start
    }

    /// Whether the next operation may change the image yet, as well as stamps and checksums.
    #[inline]
    pub(super) fn may_change(&mut self, claim: &Claim) -> bool {
        let epoch = self.stored.record.promise.epoch;
        if !self.is_current && self.stored.record.mixed != Some(epoch) {
            self.commit_mixed(epoch);
            return false;
        }
        (!self.snapshots.is_active || self.has_kept_for_next()) && self.may_restamp(claim)
    }

    /// Whether zeroing these bytes leaves the chunk all zeros.
    pub(super) fn makes_zeros(&self, chunk: u64, bytes: &Range<u64>) -> bool {
        let whole = self.geometry.bytes_of(chunk);
        (bytes.start <= whole.start && whole.end <= bytes.end)
            || self.stamps.get(chunk) == Stamp::ZEROS
    }

    pub(super) fn start_change(&mut self, seq: Seq, bytes: Range<u64>, is_zeroing: bool) -> bool {
        let claim = if is_zeroing {
            Claim::for_zeroing(bytes.clone())
        } else {
            Claim::exclusive(self.geometry.whole_blocks(&bytes))
        };
        if !self.may_change(&claim) {
            return false;
        }
        self.begun = seq;
        if std::mem::take(&mut self.is_exact) {
            self.note();
        }
        let number = self.queue.start(claim, bytes.clone(), Purpose::Change(seq));
        let mut edges = Edges { sums: [None; 2], punch: false, stage: EdgeStage::Reading, seq };
        let payload = match self.queue.waiting.pop_front() {
            Some(Operation::Write { payload, checksum, .. }) => {
                self.record_change(&bytes, Some((payload.as_ref(), checksum)), &mut edges);
                if self.is_current {
                    self.log.stage(seq, bytes.start, payload.as_ref(), checksum);
                }
                Some(payload)
            }
            Some(Operation::Zero { punch, .. }) => {
                self.log.skip(seq);
                // Where a punch writes zeros and frees nothing, zeros need none.
                if punch
                    && self.disk.is_device()
                    && self.stamps.are_zeros(self.geometry.chunks_touching(&bytes))
                {
                    self.end_operation(number);
                    self.note();
                    return true;
                }
                edges.punch = punch;
                self.record_change(&bytes, None, &mut edges);
                None
            }
            _ => unreachable!("only these have a place in the stream and bytes"),
        };
        if !self.is_current && self.is_left_to_repair(&bytes) {
            self.end_operation(number);
            self.note();
        } else if edges.sums == [None; 2] {
            self.change_image(number, &bytes, payload, edges.punch);
        } else {
            self.queue.get_mut(number).held = payload;
            self.next_edge(number, edges);
        }
        true
    }

    /// A repair's target leaves out a change to part of a block that the repair has yet to reach. The
    /// block then keeps its checksum, by which a marker may ask for its other sectors.
    #[cold]
    fn is_left_to_repair(&self, bytes: &Range<u64>) -> bool {
        let mut chunks = self.geometry.chunks_touching(bytes);
        self.geometry.whole_blocks(bytes) != *bytes
            && chunks.all(|chunk| self.stamps.get(chunk) == Stamp::UNKNOWN)
    }

    #[inline]
    fn change_image(
        &mut self,
        number: u64,
        bytes: &Range<u64>,
        payload: Option<D::Payload>,
        punch: bool,
    ) {
        match payload {
            Some(payload) => self.disk.write(number, bytes.start, payload),
            None => self.disk.zero(number, bytes.start, (bytes.end - bytes.start) as u32, punch),
        }
    }

    /// `written` is the payload with its checksum. The old checksums of blocks that must be read go to
    /// `edges`.
    #[inline]
    fn record_change(
        &mut self,
        bytes: &Range<u64>,
        written: Option<(&[u8], u32)>,
        edges: &mut Edges,
    ) {
        let (geometry, stamp_of_write) = (self.geometry, Stamp::of_write(self.rank_at(edges.seq)));
        for chunk in geometry.chunks_touching(bytes) {
            let (whole, old) = (geometry.bytes_of(chunk), self.stamps.get(chunk));
            let is_covered = bytes.start <= whole.start && whole.end <= bytes.end;
            let region = geometry.region_of(chunk);
            let stamp = if written.is_none() && self.makes_zeros(chunk, bytes) {
                Stamp::ZEROS
            } else if is_covered || (old != Stamp::UNKNOWN && self.survey.covers(region)) {
                stamp_of_write
            } else {
                // The rest of the chunk may not be what the other replicas have there.
                Stamp::UNKNOWN
            };
            if [old, stamp] != [Stamp::ZEROS; 2] {
                self.restamp(chunk, old, stamp);
            }
            match written {
                _ if stamp == Stamp::ZEROS => {}
                // The relay has summed a write of exactly one block already.
                Some((payload, checksum))
                    if payload.len() as u64 == geometry.block_bytes()
                        && geometry.whole_blocks(bytes) == *bytes =>
                {
                    let index = geometry.block_at(bytes.start).1;
                    let record = self.change_sums(chunk, old, stamp);
                    record.set(index, Some(checksum));
                    if record.forget_bad(1 << index) {
                        self.sums.hurry(&(chunk..chunk + 1));
                    }
                }
                _ => self.sum_change(
                    chunk,
                    [old, stamp],
                    bytes,
                    written.map(|(payload, _)| payload),
                    edges,
                ),
            }
        }
    }

    #[inline(never)]
    fn sum_change(
        &mut self,
        chunk: u64,
        [old, new]: [Stamp; 2],
        bytes: &Range<u64>,
        payload: Option<&[u8]>,
        edges: &mut Edges,
    ) {
        let (geometry, zero_sum) = (self.geometry, self.sums_of_zeros.sums[0].get());
        let (whole, blocks) = (geometry.bytes_of(chunk), geometry.blocks_touching(chunk, bytes));
        let record = self.change_sums(chunk, old, new);
        for index in each_block(blocks) {
            let start = whole.start + index as u64 * geometry.block_bytes();
            let end = whole.end.min(start + geometry.block_bytes());
            let sum = if bytes.start <= start && end <= bytes.end {
                let block = payload.map(|payload| {
                    &payload[(start - bytes.start) as usize..(end - bytes.start) as usize]
                });
                Some(block.map_or(zero_sum, |block| sum_block(geometry, block)))
            } else if old == Stamp::ZEROS {
                let block = &mut [0; BLOCK_BYTES as usize][..(end - start) as usize];
                overlay(block, start, bytes, payload);
                Some(sum_block(geometry, block))
            } else {
                let is_known = record.known(new) >> index & 1 == 1;
                edges.sums[usize::from(start > bytes.start)] =
                    is_known.then(|| record.sums[index].get());
                None
            };
            record.set(index, sum);
        }
        if record.forget_bad(blocks) {
            self.sums.hurry(&(chunk..chunk + 1));
        }
    }

    /// The first or the last block of a change, whichever is due.
    fn edge_of(&self, bytes: &Range<u64>, edges: &Edges) -> Range<u64> {
        let inside = if edges.sums[0].is_some() { bytes.start } else { bytes.end - 1 };
        self.geometry.whole_blocks(&(inside..inside + 1))
    }

    /// Reads the next block that the change covers in part. After the last it makes the change.
    #[inline(never)]
    fn next_edge(&mut self, number: u64, edges: Edges) {
        let running = self.queue.get_mut(number);
        let bytes = running.bytes.clone();
        if edges.sums == [None; 2] {
            running.purpose = Purpose::Change(edges.seq);
            let payload = running.held.take();
            self.change_image(number, &bytes, payload, edges.punch);
        } else {
            running.purpose = Purpose::Edges(edges);
            self.read_more(
                number,
                self.edge_of(&bytes, &edges),
                edges.stage == EdgeStage::Rereading,
            );
        }
    }

    /// `data` is `None` after an I/O error. It comes back if the change must wait.
    pub(super) fn finish_edge(
        &mut self,
        number: u64,
        mut edges: Edges,
        data: Option<D::Payload>,
        unreadable: Blocks,
    ) -> Result<(), Option<D::Payload>> {
        let data = match (edges.stage, data) {
            (EdgeStage::Marking, _) => {
                self.next_edge(number, Edges { stage: EdgeStage::Reading, ..edges });
                return Ok(());
            }
            (_, None) => {
                self.next_edge(number, Edges { stage: EdgeStage::Rereading, ..edges });
                return Ok(());
            }
            (_, Some(data)) => data,
        };
        let (geometry, bytes) = (self.geometry, self.queue.get_mut(number).bytes.clone());
        let edge = self.edge_of(&bytes, &edges);
        let (chunk, index) = geometry.block_at(edge.start);
        if !self.has_page_of(chunk) {
            return Err(Some(data));
        }
        let (marker, expected) = (self.marker(), edges.sums.iter_mut().find_map(Option::take));
        let is_bad = unreadable != 0 || Some(sum_block(geometry, data.as_ref())) != expected;
        let payload = self.queue.get_mut(number).held.as_ref().map(AsRef::as_ref);
        let data = D::edit(data, |block| {
            if is_bad {
                marker.fill(block, edge.start, expected.unwrap_or(NO_SUM));
            }
            overlay(block, edge.start, &bytes, payload);
            block.len()
        });
        let stamp = self.stamps.get(chunk);
        self.change_sums(chunk, stamp, stamp).set(index, Some(sum_block(geometry, data.as_ref())));
        if marker.is_in(data.as_ref(), edge.start) {
            let (offset, length) = (edge.start, (edge.end - edge.start) as u32);
            self.queue.report_damage(Answer::Bad { id: None, offset, length, is_unsummed: false });
        }
        if is_bad {
            // No record has the markers.
            self.distrust_log();
            // All of the block is written, which also mends a sector that could not be read.
            self.queue.get_mut(number).purpose =
                Purpose::Edges(Edges { stage: EdgeStage::Marking, ..edges });
            self.disk.write(number, edge.start, data);
        } else {
            self.next_edge(number, Edges { stage: EdgeStage::Reading, ..edges });
        }
        Ok(())
    }
}
