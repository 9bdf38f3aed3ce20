//! Answers clients' questions about snapshots.

use std::ops::Range;

use tercet_protocol::{
    Blocks, NO_SUM, SnapshotId, SnapshotQuery, SnapshotUsage, each_block, sum_block,
};
use zerocopy::IntoBytes;

use super::index::{Content, Version};
use super::{ImageSums, Keeper, KeptFile, KeptMedium, Outcome};
use crate::direct::with_aligned;

/// Fills an answer from its start.
pub(super) struct Writer<'a> {
    bytes: &'a mut [u8],
    length: usize,
}

impl<'a> Writer<'a> {
    pub(super) fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, length: 0 }
    }

    pub(super) fn push(&mut self, part: &[u8]) {
        self.bytes[self.length..][..part.len()].copy_from_slice(part);
        self.length += part.len();
    }

    pub(super) fn outcome(self, stamp: u64) -> Outcome {
        Outcome { length: self.length, stamp, ..Outcome::default() }
    }
}

impl Keeper {
    pub(super) fn answer(
        &mut self,
        medium: &mut dyn KeptMedium,
        query: SnapshotQuery,
        bytes: &Range<u64>,
        image: &[ImageSums],
        data_chunks: &[bool],
        answer: &mut [u8],
    ) -> Outcome {
        if query.subjects().any(|id| self.tables.own.get(id).is_none()) {
            return Outcome { is_bad: true, is_unsummed: true, ..Outcome::default() };
        }
        let (mut answer, chunks) = (Writer::new(answer), self.geometry.chunks_touching(bytes));
        match query {
            SnapshotQuery::Data(id) => return self.read(medium, id, bytes, image, false, answer),
            SnapshotQuery::Salvage(id) => return self.read(medium, id, bytes, image, true, answer),
            SnapshotQuery::Map(id) => {
                for (chunk, &has_data) in chunks.zip(data_chunks) {
                    let (view, blocks) = self.view_of(chunk, id);
                    let is_kept = view.iter().any(|version| version.content != Content::Zeros);
                    let is_live = has_data && self.geometry.blocks_of(chunk) & !blocks != 0;
                    answer.push(&[(is_kept || is_live).into()]);
                }
            }
            SnapshotQuery::Changes { older, newer } => {
                let ids = [older.0.into(), newer.map_or(u64::MAX, |id| id.0.into())];
                for chunk in chunks {
                    let between =
                        self.index.versions_in(chunk, ids[0].min(ids[1])..ids[0].max(ids[1]));
                    let blocks = between.iter().fold(0, |all: Blocks, version| all | version.bit());
                    answer.push(&blocks.to_le_bytes());
                }
            }
            SnapshotQuery::Usage => {
                let (usage, size) = (&self.index.usage, self.geometry.block_bytes());
                let of = |id| (id, usage.get(&id).copied().unwrap_or(0));
                let each = self.tables.own.list.iter().map(|snapshot| of(snapshot.id));
                for (id, slots) in [(SnapshotId(0), usage.values().sum())].into_iter().chain(each) {
                    let entry = SnapshotUsage { id: id.0.into(), bytes: (slots * size).into() };
                    answer.push(entry.as_bytes());
                }
            }
        }
        answer.outcome(0)
    }

    /// The versions that a snapshot has in place of the image's blocks, and which blocks those are.
    pub(super) fn view_of(&mut self, chunk: u64, id: SnapshotId) -> (Vec<Version>, Blocks) {
        let mut blocks = 0;
        let versions = self.index.versions_in(chunk, id.0.into()..u64::MAX).iter().copied();
        let is_first = |version: &Version| {
            let is_first = blocks & version.bit() == 0;
            blocks |= version.bit();
            is_first
        };
        (versions.filter(is_first).collect(), blocks)
    }

    /// Reads each to its place in a chunk's buffer, and notes which are unreadable. Returns the blocks
    /// that are lost.
    pub(super) fn read_versions(
        &mut self,
        medium: &mut dyn KeptMedium,
        chunk: u64,
        versions: &[Version],
        bytes: &mut [u8],
    ) -> Blocks {
        let (size, mut lost) = (self.block_bytes(), 0);
        let are_adjacent = |first: &Version, second: &Version| {
            (first.has_slot() && second.has_slot())
                && (first.block + 1, first.slot + 1) == (second.block, second.slot)
        };
        for run in versions.chunk_by(are_adjacent) {
            let place = &mut bytes[usize::from(run[0].block) * size..][..run.len() * size];
            if !run[0].has_slot() {
                place.fill(0);
                lost |= Blocks::from(run[0].is_lost()) << run[0].block;
                continue;
            }
            let mut read = |slot: u32, bytes: &mut [u8]| {
                medium.read(KeptFile::Blocks, u64::from(slot) * size as u64, bytes).is_ok()
            };
            let is_whole = read(run[0].slot, place);
            for (&version, block) in run.iter().zip(place.chunks_mut(size)) {
                let is_read = is_whole || (run.len() > 1 && read(version.slot, block));
                let is_good = is_read && sum_block(self.geometry, block) == version.sum;
                let content = if is_good { Content::Stored } else { Content::Unreadable };
                if content != version.content {
                    self.index.put(chunk, Version { content, ..version });
                }
                lost |= Blocks::from(!is_good) << version.block;
            }
        }
        lost
    }

    fn read(
        &mut self,
        medium: &mut dyn KeptMedium,
        id: SnapshotId,
        wanted: &Range<u64>,
        list: &[ImageSums],
        salvages: bool,
        mut answer: Writer<'_>,
    ) -> Outcome {
        let size = self.block_bytes();
        with_aligned(self.geometry.chunk_bytes() as usize, |bytes| {
            for image in list {
                let (mut view, kept) = self.view_of(image.chunk, id);
                view.retain(|version| image.blocks & version.bit() != 0);
                let lost = self.read_versions(medium, image.chunk, &view, bytes);
                let live = image.blocks & !kept;
                let unreadable = self.read_image(medium, image, live & image.known, bytes);
                let is_wrong = |&index: &usize| {
                    image.sums[index] != sum_block(self.geometry, &bytes[index * size..][..size])
                };
                let wrong =
                    each_block(live).filter(is_wrong).fold(0, |all, index| all | 1 << index);
                let bad = lost | unreadable | wrong | (live & !image.known);
                let whole = self.geometry.bytes_of(image.chunk);
                for index in each_block(bad) {
                    let offset = self.offset_of(image.chunk, index);
                    self.marker.fill(&mut bytes[index * size..][..size], offset, NO_SUM);
                }
                let [start, end] = [wanted.start.max(whole.start), wanted.end.min(whole.end)];
                let part = &bytes[(start - whole.start) as usize..(end - whole.start) as usize];
                if !salvages && self.marker.is_in(part, start) {
                    let is_unsummed = image.is_unsummed && bad == live & !image.known && bad != 0;
                    return Outcome { is_bad: true, is_unsummed, ..Outcome::default() };
                }
                answer.push(part);
            }
            answer.outcome(0)
        })
    }
}
