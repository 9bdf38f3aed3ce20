//! Changes to what is kept. A block's bytes are durable before the map names them, and the map before
//! the index or the image changes.

use std::io;

use tercet_protocol::{Blocks, NO_SUM, SnapshotId, ZEROS, each_block, runs_of, sum_block};

use super::index::{Content, Version};
use super::map::{Draft, VERSIONS_MAX};
use super::{ImageSums, Keeper, KeptFile, KeptMedium, Tables};
use crate::direct::with_aligned;
use crate::reserve::MayLackRoom;

/// The most versions that a repair leaves without their syncs.
const DEFERRED_MAX: usize = 1024;

/// Versions that are about to be stored together.
#[derive(Debug, Default)]
pub(super) struct Additions {
    versions: Vec<(u64, Version)>,
    /// Of those that need a slot, in order.
    bytes: Vec<u8>,
    /// In whichever chunks.
    pub blocks: Blocks,
}

impl Additions {
    /// `bytes` is a whole block with that checksum, or `None` if it is lost.
    pub(super) fn push(
        &mut self,
        (chunk, block): (u64, usize),
        snapshot: SnapshotId,
        sum: u32,
        bytes: Option<&[u8]>,
    ) {
        self.blocks |= 1 << block;
        let content = match bytes {
            None => Content::Lost,
            Some(bytes) if *bytes == ZEROS[..bytes.len()] => Content::Zeros,
            Some(bytes) => {
                self.bytes.extend_from_slice(bytes);
                Content::Stored
            }
        };
        self.versions
            .push((chunk, Version { snapshot, block: block as u8, content, slot: 0, sum }));
    }
}

impl Keeper {
    /// Adds to each entry the blocks of its chunk that were kept already.
    pub(super) fn keep(
        &mut self,
        medium: &mut dyn KeptMedium,
        list: &mut [ImageSums],
    ) -> io::Result<()> {
        let Some(newest) = self.tables.in_use().newest().map(|snapshot| snapshot.id) else {
            return Ok(());
        };
        let (mut additions, size) = (Additions::default(), self.block_bytes());
        let lacking = |image: &mut ImageSums| {
            let layer = self.index.layer(image.chunk, newest).iter();
            let held = layer.fold(0, |all, version| all | version.bit());
            image.blocks |= held;
            image.blocks & !held
        };
        let wanted: Vec<_> = list.iter_mut().map(lacking).collect();
        let mut ranges = Vec::new();
        for (image, &blocks) in list.iter().zip(&wanted).filter(|(image, _)| !image.is_zeros) {
            let at = |index| self.offset_of(image.chunk, index);
            ranges.extend(runs_of(blocks).map(|run| at(run.start)..at(run.end)));
        }
        medium.expect_live(ranges);
        with_aligned(self.geometry.chunk_bytes() as usize, |bytes| {
            for (image, blocks) in list.iter().zip(wanted) {
                let unreadable = self.read_image(medium, image, blocks, bytes);
                for index in each_block(blocks) {
                    let block = Some(&bytes[index * size..][..size]);
                    let block = block.filter(|_| unreadable >> index & 1 == 0);
                    let (sum, is_good) = self.vouch_for(image, index, block);
                    additions.push((image.chunk, index), newest, sum, block.filter(|_| is_good));
                }
            }
        });
        self.add(medium, additions)
    }

    /// The checksum that an old block of the image is kept with, and whether these are its bytes. A
    /// new checksum must not vouch for damage.
    fn vouch_for(&self, image: &ImageSums, index: usize, block: Option<&[u8]>) -> (u32, bool) {
        let (recorded, is_known) = (image.sums[index].get(), image.known >> index & 1 == 1);
        let must_have = if is_known { recorded } else { NO_SUM };
        let Some(block) = block else { return (must_have, false) };
        let offset = self.offset_of(image.chunk, index);
        let inside = &block[..block.len().min((self.geometry.size_bytes - offset) as usize)];
        // Another member may have all of a block that has markers here.
        if self.marker.is_in(inside, offset) {
            return (self.marker.lost_sum(inside, offset).unwrap_or(NO_SUM), false);
        }
        let found = sum_block(self.geometry, block);
        let is_believed =
            image.is_unsummed || (!image.is_current && *block == ZEROS[..block.len()]);
        // A disk that has lost a write and its checksum has an older block that fits an older checksum.
        // A current replica refuses to read that block, and so must not keep it.
        let is_record_trusted = is_known || !image.is_current;
        if (is_record_trusted && found == recorded) || (!is_known && is_believed) {
            (found, true)
        } else {
            (must_have, false)
        }
    }

    /// Reads these blocks to their places in a chunk's buffer. Returns those that cannot be read.
    pub(super) fn read_image(
        &self,
        medium: &mut dyn KeptMedium,
        image: &ImageSums,
        blocks: Blocks,
        bytes: &mut [u8],
    ) -> Blocks {
        let (size, start) = (self.block_bytes(), self.offset_of(image.chunk, 0));
        let length = if image.is_zeros { 0 } else { self.geometry.bytes_of(image.chunk).count() };
        let mut read = |first: usize, end: usize| {
            let run = &mut bytes[first * size..end * size];
            let (inside, beyond) =
                run.split_at_mut(run.len().min(length.saturating_sub(first * size)));
            beyond.fill(0);
            inside.is_empty() || medium.read_live(start + (first * size) as u64, inside).is_ok()
        };
        let mut unreadable = 0;
        for run in runs_of(blocks) {
            if !read(run.start, run.end) {
                let is_bad = |&index: &usize| run.len() == 1 || !read(index, index + 1);
                unreadable =
                    run.clone().filter(is_bad).fold(unreadable, |all, index| all | 1 << index);
            }
        }
        unreadable
    }

    /// Writes their bytes, with no sync.
    fn place(
        &mut self,
        medium: &mut dyn KeptMedium,
        Additions { mut versions, bytes, .. }: Additions,
    ) -> io::Result<Vec<(u64, Version)>> {
        let mut slots = Vec::new();
        let mut write = || {
            for (_, version) in versions.iter_mut().filter(|(_, version)| version.has_slot()) {
                version.slot = self.slots.take()?;
                slots.push(version.slot);
            }
            let (size, mut rest) = (self.geometry.block_bytes(), &bytes[..]);
            for run in slots.chunk_by(|first, second| first + 1 == *second) {
                let part = rest.split_off(..run.len() * size as usize).expect("each has its bytes");
                medium.write(KeptFile::Blocks, u64::from(run[0]) * size, part)?;
            }
            io::Result::Ok(())
        };
        // Slots that fail for any other cause may have bad sectors, and are left until a restart.
        write().inspect_err(|cause| {
            self.slots.free(slots.into_iter().filter(|_| cause.lacks_room()))
        })?;
        Ok(versions)
    }

    /// After a failure their slots are left until a restart, since the record may be on the disk.
    fn make_durable(
        &mut self,
        medium: &mut dyn KeptMedium,
        versions: &[(u64, Version)],
    ) -> io::Result<()> {
        if versions.iter().any(|(_, version)| version.has_slot()) {
            medium.sync(KeptFile::Blocks)?;
        }
        self.append(medium, &Draft::of_versions(versions, false))
    }

    pub(super) fn add(
        &mut self,
        medium: &mut dyn KeptMedium,
        additions: Additions,
    ) -> io::Result<()> {
        for part in self.place(medium, additions)?.chunks(VERSIONS_MAX) {
            self.store_deferred(medium)?;
            self.make_durable(medium, part)?;
            part.iter().for_each(|&(chunk, version)| self.index.put(chunk, version));
        }
        Ok(())
    }

    /// For versions that replace none, and that nothing relies on yet. To lose them is as if they had not come.
    pub(super) fn add_soon(
        &mut self,
        medium: &mut dyn KeptMedium,
        additions: Additions,
    ) -> io::Result<()> {
        let versions = self.place(medium, additions)?;
        versions.iter().for_each(|&(chunk, version)| self.index.put(chunk, version));
        self.deferred.extend(versions);
        if self.deferred.len() < DEFERRED_MAX { Ok(()) } else { self.store_deferred(medium) }
    }

    pub(super) fn store_deferred(&mut self, medium: &mut dyn KeptMedium) -> io::Result<()> {
        let versions = std::mem::take(&mut self.deferred);
        if versions.is_empty() {
            return Ok(());
        }
        self.make_durable(medium, &versions).inspect_err(|_| {
            let freed = self.index.freed.len();
            versions.iter().for_each(|&(chunk, version)| self.index.remove(chunk, version));
            self.index.freed.truncate(freed);
        })
    }

    pub(super) fn remove(
        &mut self,
        medium: &mut dyn KeptMedium,
        versions: &[(u64, Version)],
    ) -> io::Result<()> {
        for part in versions.chunks(VERSIONS_MAX) {
            self.store_deferred(medium)?;
            self.append(medium, &Draft::of_versions(part, true))?;
            part.iter().for_each(|&(chunk, version)| self.index.remove(chunk, version));
        }
        Ok(())
    }

    pub(super) fn store_tables(
        &mut self,
        medium: &mut dyn KeptMedium,
        next: Tables,
    ) -> io::Result<()> {
        self.append(medium, &Draft::of_tables(&next))?;
        self.index.set_snapshots(self.tables.in_use(), next.in_use());
        medium.note_use(!next.in_use().list.is_empty());
        self.tables = next;
        Ok(())
    }

    fn append(&mut self, medium: &mut dyn KeptMedium, draft: &Draft) -> io::Result<()> {
        // Somebody may have removed or cut the file. All that it should say is still in memory.
        if self.map.is_damaged || medium.length(KeptFile::Map)? < self.map.end {
            self.rewrite_map(medium)?;
        }
        self.map.append(medium, draft)?;
        if self.copied.is_some() && self.map.append_to_next(medium, draft, false).is_err() {
            self.abandon_shortening(medium);
        }
        Ok(())
    }
}
