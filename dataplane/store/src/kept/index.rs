//! Which blocks are kept for which snapshots, in memory.
//!
//! A deletion only notes which ids are left. Each region catches up when it is next used, or in the
//! background: a version then passes to the next older snapshot, or goes if that has its own.

use std::collections::BTreeMap;
use std::ops::Range;

use tercet_protocol::{Blocks, Geometry, SnapshotId, Snapshots};
use xxhash_rust::xxh3::xxh3_64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Content {
    Stored,
    /// It was stored, but has failed its last reading.
    Unreadable,
    Zeros,
    /// The image's block was bad already.
    Lost,
}

/// One block as one snapshot has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Version {
    pub snapshot: SnapshotId,
    /// The index in its chunk.
    pub block: u8,
    pub content: Content,
    pub slot: u32,
    /// For a lost block it may be `NO_SUM`.
    pub sum: u32,
}

impl Version {
    pub(super) fn has_slot(self) -> bool {
        matches!(self.content, Content::Stored | Content::Unreadable)
    }

    pub(super) fn is_lost(self) -> bool {
        matches!(self.content, Content::Lost | Content::Unreadable)
    }

    pub(super) fn bit(self) -> Blocks {
        1 << self.block
    }

    fn key(&self) -> (SnapshotId, u8) {
        (self.snapshot, self.block)
    }

    /// It leaves out the slot, which is each replica's own affair.
    pub(super) fn digest(self, chunk: u64) -> u64 {
        let place = chunk << 8 | u64::from(self.block) << 1 | u64::from(self.is_lost());
        let words = [place, u64::from(self.snapshot.0) << 32 | u64::from(self.sum)];
        xxh3_64(words.map(u64::to_le_bytes).as_flattened())
    }
}

#[derive(Debug, Default)]
struct Region {
    /// Each is in the order of snapshots, and then of blocks.
    chunks: BTreeMap<u64, Vec<Version>>,
    digest: u64,
    /// How many deletions it has caught up with.
    deletions: u64,
}

#[derive(Debug)]
pub(super) struct Index {
    fanout_shift: u8,
    regions: BTreeMap<u64, Region>,
    ids: Vec<SnapshotId>,
    highest_id: SnapshotId,
    deletions: u64,
    /// The regions from here on may have yet to catch up.
    unsettled: Option<u64>,
    pub versions: u64,
    pub lost: u64,
    /// How many slots each snapshot has.
    pub usage: BTreeMap<SnapshotId, u64>,
    /// The slots of the versions that have gone.
    pub freed: Vec<u32>,
}

impl Index {
    pub(super) fn new(geometry: Geometry) -> Self {
        Self {
            fanout_shift: geometry.fanout_shift,
            regions: BTreeMap::new(),
            ids: Vec::new(),
            highest_id: SnapshotId(0),
            deletions: 0,
            unsettled: None,
            versions: 0,
            lost: 0,
            usage: BTreeMap::new(),
            freed: Vec::new(),
        }
    }

    pub(super) fn set_snapshots(&mut self, before: &Snapshots, after: &Snapshots) {
        let count = self.ids.len();
        self.ids.retain(|&id| before.get(id) == after.get(id));
        if self.ids.len() < count {
            (self.deletions, self.unsettled) = (self.deletions + 1, Some(0));
        }
        let ids: Vec<_> = after.list.iter().map(|snapshot| snapshot.id).collect();
        // A repair may bring an old id, which must not get what a deleted one has yet to pass on.
        if ids.iter().any(|id| *id <= self.highest_id && self.ids.binary_search(id).is_err()) {
            self.settle_all();
        }
        self.highest_id = ids.last().map_or(self.highest_id, |&id| id.max(self.highest_id));
        self.ids = ids;
    }

    pub(super) fn is_settled(&self) -> bool {
        self.unsettled.is_none()
    }

    /// Lets one more region catch up. Returns how many versions it had.
    pub(super) fn settle_next(&mut self) -> u64 {
        let next = self.unsettled.and_then(|first| self.next_region(first));
        self.unsettled = next.map(|region| region + 1);
        next.map_or(0, |region| self.settle(region))
    }

    pub(super) fn settle_all(&mut self) {
        while !self.is_settled() {
            self.settle_next();
        }
    }

    fn settle(&mut self, number: u64) -> u64 {
        let is_behind = |region: &&mut Region| region.deletions != self.deletions;
        let Some(region) = self.regions.get_mut(&number).filter(is_behind) else { return 0 };
        region.deletions = self.deletions;
        let (mut chunks, mut count) = (std::mem::take(&mut region.chunks), 0);
        let mut digest = region.digest;
        chunks.retain(|&chunk, versions| {
            count += versions.len() as u64;
            digest ^= self.pass_on(chunk, versions);
            !versions.is_empty()
        });
        if chunks.is_empty() {
            self.regions.remove(&number);
        } else {
            self.regions.insert(number, Region { chunks, digest, deletions: self.deletions });
        }
        count
    }

    /// Returns the change to the digest.
    fn pass_on(&mut self, chunk: u64, versions: &mut Vec<Version>) -> u64 {
        let (mut taken, mut digest): ((Option<SnapshotId>, Blocks), _) = ((None, 0), 0);
        versions.retain_mut(|version| {
            let older = &self.ids[..self.ids.partition_point(|&id| id <= version.snapshot)];
            let heir = older.last().copied();
            if taken.0 != heir {
                taken = (heir, 0);
            }
            let heir = heir.filter(|_| taken.1 & version.bit() == 0);
            taken.1 |= version.bit();
            if heir != Some(version.snapshot) {
                digest ^= self.count_out(chunk, *version);
                match heir {
                    Some(heir) => {
                        version.snapshot = heir;
                        digest ^= self.count_in(chunk, *version);
                    }
                    None => self.freed.extend(version.has_slot().then_some(version.slot)),
                }
            }
            heir.is_some()
        });
        if digest != 0 {
            versions.sort_by_key(Version::key);
            versions.shrink_to_fit();
        }
        digest
    }

    /// Returns its share of the digest.
    fn count_in(&mut self, chunk: u64, version: Version) -> u64 {
        self.versions += 1;
        self.lost += u64::from(version.is_lost());
        if version.has_slot() {
            *self.usage.entry(version.snapshot).or_default() += 1;
        }
        version.digest(chunk)
    }

    fn count_out(&mut self, chunk: u64, version: Version) -> u64 {
        self.versions -= 1;
        self.lost -= u64::from(version.is_lost());
        if let Some(count) = self.usage.get_mut(&version.snapshot).filter(|_| version.has_slot()) {
            *count -= 1;
            if *count == 0 {
                self.usage.remove(&version.snapshot);
            }
        }
        version.digest(chunk)
    }

    /// In the order of snapshots, and then of blocks.
    pub(super) fn versions_of(&mut self, chunk: u64) -> &[Version] {
        self.settle(chunk >> self.fanout_shift);
        let region = self.regions.get(&(chunk >> self.fanout_shift));
        region.and_then(|region| region.chunks.get(&chunk)).map_or(&[], Vec::as_slice)
    }

    /// Those for the snapshots in this range of ids.
    pub(super) fn versions_in(&mut self, chunk: u64, ids: Range<u64>) -> &[Version] {
        let versions = self.versions_of(chunk);
        let place = |id| versions.partition_point(|version| u64::from(version.snapshot.0) < id);
        &versions[place(ids.start)..place(ids.end.max(ids.start))]
    }

    pub(super) fn layer(&mut self, chunk: u64, snapshot: SnapshotId) -> &[Version] {
        self.versions_in(chunk, snapshot.0.into()..u64::from(snapshot.0) + 1)
    }

    pub(super) fn digest_of(&mut self, region: u64) -> u64 {
        self.settle(region);
        self.regions.get(&region).map_or(0, |region| region.digest)
    }

    pub(super) fn next_region(&self, first: u64) -> Option<u64> {
        self.regions.range(first..).next().map(|(&number, _)| number)
    }

    /// The first from here on that may have any version.
    pub(super) fn next_chunk(&self, first: u64) -> Option<u64> {
        let mut regions = self.regions.range(first >> self.fanout_shift..);
        regions.find_map(|(_, region)| region.chunks.range(first..).next()).map(|(&chunk, _)| chunk)
    }

    /// For a file that has only so many slots.
    pub(super) fn mark_unreadable_from(&mut self, count: u64) {
        let chunks = self.regions.values().flat_map(|region| &region.chunks);
        let all = chunks
            .flat_map(|(&chunk, versions)| versions.iter().map(move |&version| (chunk, version)));
        let beyond: Vec<_> =
            all.filter(|(_, it)| it.has_slot() && u64::from(it.slot) >= count).collect();
        for (chunk, version) in beyond {
            self.put(chunk, Version { content: Content::Unreadable, ..version });
        }
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = u32> {
        let chunks = self.regions.values().flat_map(|region| region.chunks.values());
        chunks.flatten().filter(|version| version.has_slot()).map(|version| version.slot)
    }

    /// Takes the place of any version of that block for that snapshot.
    pub(super) fn put(&mut self, chunk: u64, version: Version) {
        self.settle(chunk >> self.fanout_shift);
        self.put_unsettled(chunk, version);
    }

    /// For a start, which lets each region catch up only once. The outcome is the same, since a version
    /// that is passed on gives way to one that is there.
    pub(super) fn put_unsettled(&mut self, chunk: u64, version: Version) {
        self.replace(chunk, version, Some(version));
    }

    pub(super) fn remove(&mut self, chunk: u64, version: Version) {
        self.settle(chunk >> self.fanout_shift);
        self.replace(chunk, version, None);
    }

    fn replace(&mut self, chunk: u64, place: Version, new: Option<Version>) {
        let number = chunk >> self.fanout_shift;
        let blank = Region { deletions: self.deletions, ..Region::default() };
        let region = self.regions.entry(number).or_insert(blank);
        let versions = region.chunks.entry(chunk).or_default();
        let old = match versions.binary_search_by_key(&place.key(), Version::key) {
            Ok(at) => versions.splice(at..=at, new).next(),
            Err(at) => versions.splice(at..at, new).next(),
        };
        if versions.is_empty() {
            region.chunks.remove(&chunk);
        }
        let gone = old.map_or(0, |old| self.count_out(chunk, old));
        let change = gone ^ new.map_or(0, |new| self.count_in(chunk, new));
        self.regions.get_mut(&number).expect("it was entered").digest ^= change;
        let slot_of =
            |version: Option<Version>| version.filter(|it| it.has_slot()).map(|it| it.slot);
        self.freed.extend(slot_of(old).filter(|&slot| Some(slot) != slot_of(new)));
    }
}
