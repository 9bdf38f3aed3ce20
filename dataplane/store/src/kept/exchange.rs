//! Describes what is kept to another replica, and matches such a description.

use std::io;

use tercet_protocol::{
    Blocks, Differences, KeptLayer, LayerContents, LayerIndex, Level, NO_SUM, SnapshotId, Step,
    ZEROS, each_block, sum_block,
};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::changes::Additions;
use super::index::{Content, Version};
use super::views::Writer;
use super::{Keeper, KeptFile, KeptMedium, Outcome, Role};

fn same_snapshot(first: &Version, second: &Version) -> bool {
    first.snapshot == second.snapshot
}

impl Keeper {
    /// For each region of an overview, or each chunk of a region.
    fn digests(&mut self, step: Step) -> Vec<[u8; 8]> {
        let digests: Vec<_> = if step.level == Level::KeptRegions {
            self.geometry
                .regions_of(step.index)
                .map(|region| self.index.digest_of(region))
                .collect()
        } else {
            let digest_of = |chunk| {
                let versions = self.index.versions_of(chunk).iter();
                versions.fold(0, |digest, version| digest ^ version.digest(chunk))
            };
            self.geometry.chunks_of(step.index).map(digest_of).collect()
        };
        digests.into_iter().map(u64::to_le_bytes).collect()
    }

    pub(super) fn describe(
        &mut self,
        medium: &mut dyn KeptMedium,
        step: Step,
        answer: &mut [u8],
    ) -> Outcome {
        let mut answer = Writer::new(answer);
        match step.level {
            Level::KeptList => {
                for versions in self.index.versions_of(step.index).chunk_by(same_snapshot) {
                    let mut layer = KeptLayer::new_zeroed();
                    for version in versions {
                        layer.snapshot = version.snapshot.0.into();
                        layer.blocks |= version.bit();
                        layer.lost |= Blocks::from(version.is_lost()) << version.block;
                        layer.sums[usize::from(version.block)] = version.sum.into();
                    }
                    answer.push(layer.as_bytes());
                }
            }
            Level::KeptBlocks => return self.describe_layer(medium, step.index.into(), answer),
            Level::KeptCheck => return self.check(medium, step.index.into(), answer),
            _ => answer.push(self.digests(step).as_flattened()),
        }
        answer.outcome(0)
    }

    fn describe_layer(
        &mut self,
        medium: &mut dyn KeptMedium,
        LayerIndex { chunk, snapshot }: LayerIndex,
        mut answer: Writer<'_>,
    ) -> Outcome {
        let (versions, size) = (self.index.layer(chunk, snapshot).to_vec(), self.block_bytes());
        let mut bytes = vec![0; self.geometry.chunk_bytes() as usize];
        let lost = self.read_versions(medium, chunk, &versions, &mut bytes);
        let mut contents = LayerContents::default();
        for version in versions {
            let block = &mut bytes[usize::from(version.block) * size..][..size];
            if lost & version.bit() != 0 {
                self.marker.fill(block, self.offset_of(chunk, version.block.into()), version.sum);
            }
            contents.blocks |= version.bit();
            match version.content {
                Content::Zeros => contents.zeros |= version.bit(),
                _ => answer.push(block),
            }
        }
        answer.outcome(contents.into())
    }

    /// The map is not read but written anew, from what was checked as it was loaded.
    fn check(
        &mut self,
        medium: &mut dyn KeptMedium,
        first: LayerIndex,
        mut answer: Writer<'_>,
    ) -> Outcome {
        if u64::from(first) == 0 {
            self.start_shortening(medium);
        }
        medium.drop_cache(KeptFile::Blocks);
        let mut bytes = vec![0; self.geometry.chunk_bytes() as usize];
        let (mut next, mut read_bytes) = (Some(first), 0);
        for _ in 0..self.geometry.fanout() {
            let Some(LayerIndex { chunk, snapshot }) = next.filter(|_| read_bytes < bytes.len())
            else {
                break;
            };
            let rest = self.index.versions_in(chunk, snapshot.0.into()..u64::MAX);
            let mut layers = rest.chunk_by(same_snapshot);
            let (layer, later) = (
                layers.next().unwrap_or_default().to_vec(),
                layers.next().map(|layer| layer[0].snapshot),
            );
            self.read_versions(medium, chunk, &layer, &mut bytes);
            read_bytes +=
                layer.iter().filter(|version| version.has_slot()).count() * self.block_bytes();
            let next_chunk = || {
                self.index
                    .next_chunk(chunk + 1)
                    .map(|chunk| LayerIndex { chunk, snapshot: SnapshotId(0) })
            };
            next = later.map(|snapshot| LayerIndex { chunk, snapshot }).or_else(next_chunk);
        }
        answer.push(&(read_bytes as u64).to_le_bytes());
        answer.outcome(next.map_or(u64::MAX, u64::from))
    }

    pub(super) fn match_step(
        &mut self,
        medium: &mut dyn KeptMedium,
        (step, stamp): (Step, u64),
        role: Role,
        theirs: &[u8],
        answer: &mut [u8],
    ) -> io::Result<Outcome> {
        let mut answer = Writer::new(answer);
        match step.level {
            Level::KeptList => self.match_list(medium, step.index, role, theirs, &mut answer)?,
            Level::KeptBlocks => {
                let mended =
                    self.match_layer(medium, step.index.into(), stamp.into(), role, theirs)?;
                return Ok(answer.outcome(mended.into()));
            }
            _ => {
                let mut differences = Differences::NONE;
                for (index, (own, theirs)) in
                    self.digests(step).iter().zip(theirs.as_chunks().0).enumerate()
                {
                    differences.suspect.set(index, own != theirs);
                }
                answer.push(differences.as_bytes());
            }
        }
        Ok(answer.outcome(0))
    }

    /// Whether another replica's version is to take the place of this one's, or of its lack.
    fn wants(&mut self, chunk: u64, theirs: Version, role: Role) -> bool {
        let is_own = self.tables.own.get(theirs.snapshot).is_some();
        let is_coming = role == Role::Target && self.tables.in_use().get(theirs.snapshot).is_some();
        if !(is_own || is_coming) || self.geometry.blocks_of(chunk) & theirs.bit() == 0 {
            return false;
        }
        let layer = self.index.layer(chunk, theirs.snapshot);
        let Some(own) = layer.iter().find(|own| own.block == theirs.block) else {
            return role != Role::Current;
        };
        let differs = own.sum != theirs.sum;
        match (own.is_lost(), theirs.is_lost()) {
            (true, false) => true,
            (true, true) => {
                differs && theirs.sum != NO_SUM && (own.sum == NO_SUM || role == Role::Target)
            }
            (false, false) => differs && role == Role::Target,
            // What it has kept for a snapshot that is still coming may be a later block.
            (false, true) => differs && !is_own,
        }
    }

    fn match_list(
        &mut self,
        medium: &mut dyn KeptMedium,
        chunk: u64,
        role: Role,
        theirs: &[u8],
        answer: &mut Writer<'_>,
    ) -> io::Result<()> {
        let (layers, mut lacks_any) =
            (<[KeptLayer]>::ref_from_bytes(theirs).unwrap_or_default(), false);
        for layer in layers {
            let version = |index: usize| Version {
                snapshot: SnapshotId(layer.snapshot.get()),
                block: index as u8,
                content: if layer.lost.get() >> index & 1 == 1 {
                    Content::Lost
                } else {
                    Content::Stored
                },
                slot: 0,
                sum: layer.sums[index].get(),
            };
            if each_block(layer.blocks.get()).any(|index| self.wants(chunk, version(index), role)) {
                answer.push(layer.snapshot.as_bytes());
                lacks_any = true;
            }
        }
        if lacks_any || role != Role::Target {
            return Ok(());
        }
        let is_extra = |version: &&Version| {
            let at = layers.binary_search_by_key(&version.snapshot.0, |layer| layer.snapshot.get());
            at.map_or(0, |at| layers[at].blocks.get()) & version.bit() == 0
        };
        let extras = self.index.versions_of(chunk).iter().filter(is_extra);
        let extras: Vec<_> = extras.map(|&version| (chunk, version)).collect();
        self.remove(medium, &extras)
    }

    /// Returns the blocks that were lost and are good now.
    fn match_layer(
        &mut self,
        medium: &mut dyn KeptMedium,
        LayerIndex { chunk, snapshot }: LayerIndex,
        contents: LayerContents,
        role: Role,
        theirs: &[u8],
    ) -> io::Result<Blocks> {
        let (size, mut additions, mut mended) = (self.block_bytes(), Additions::default(), 0);
        let layer = self.index.layer(chunk, snapshot).iter().filter(|version| version.is_lost());
        let was_lost = layer.fold(0, |all, version| all | version.bit());
        let mut blocks = theirs.chunks_exact(size);
        for index in each_block(contents.blocks) {
            let is_zeros = contents.zeros >> index & 1 == 1;
            let Some(block) = (if is_zeros { Some(&ZEROS[..size]) } else { blocks.next() }) else {
                break;
            };
            let offset = self.offset_of(chunk, index);
            let (content, sum) = match self.marker.fills(block, offset) {
                true => (Content::Lost, self.marker.lost_sum(block, offset).unwrap_or(NO_SUM)),
                false => (Content::Stored, sum_block(self.geometry, block)),
            };
            let version = Version { snapshot, block: index as u8, content, slot: 0, sum };
            if !self.wants(chunk, version, role) {
                continue;
            } else if version.is_lost() {
                let own = self.find_block(medium, chunk, version);
                additions.push((chunk, index), snapshot, sum, own.as_deref());
            } else {
                additions.push((chunk, index), snapshot, sum, Some(block));
                mended |= was_lost & version.bit();
            }
        }
        let may_defer = role == Role::Target
            && self
                .index
                .layer(chunk, snapshot)
                .iter()
                .all(|own| additions.blocks & own.bit() == 0);
        if may_defer { self.add_soon(medium, additions) } else { self.add(medium, additions) }
            .map(|()| mended)
    }

    /// The bytes that another replica has lost, if the snapshot has them here.
    fn find_block(
        &mut self,
        medium: &mut dyn KeptMedium,
        chunk: u64,
        lost: Version,
    ) -> Option<Vec<u8>> {
        let (size, offset) = (self.block_bytes(), self.offset_of(chunk, lost.block.into()));
        let mut block = vec![0; size];
        match self.view_of(chunk, lost.snapshot).0.iter().find(|own| own.block == lost.block) {
            Some(own) if own.has_slot() => {
                medium.read(KeptFile::Blocks, u64::from(own.slot) * size as u64, &mut block).ok()?
            }
            Some(_) => {}
            None => {
                let length = size.min((self.geometry.size_bytes - offset) as usize);
                medium.read_live(offset, &mut block[..length]).ok()?
            }
        }
        (lost.sum != NO_SUM && sum_block(self.geometry, &block) == lost.sum).then_some(block)
    }
}
