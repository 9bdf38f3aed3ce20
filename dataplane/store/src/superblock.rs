//! The start of the metadata file: two superblocks, written in turn, each in two copies.
//!
//! One copy could not tell a torn write, after which the older superblock is right, from damage,
//! after which it would take back a promise or a vote.

use tercet_protocol::{Record, ReplicaProgress};
use xxhash_rust::xxh3::xxh3_64_with_seed;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::layout::{PAGE_BYTES, SUPERBLOCK_PAGES, Sector};
use crate::stored_record::{StoredAdditions, StoredRecord};
use crate::{Batch, CrashNote, Replay, Replayed};

const MAGIC: [u8; 16] = *b"tercet metadata\n";
const FORMAT_VERSION: u32 = 2;
pub(crate) const SUPERBLOCKS_BYTES: usize = (SUPERBLOCK_PAGES * PAGE_BYTES) as usize;

/// The magic, the version and the checksum keep their places in every format.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Stored {
    magic: [u8; 16],
    /// Of the rest of the sector.
    checksum: U32,
    version: U32,
    generation: U64,
    record: StoredRecord,
    stopped_intact: u8,
    births: [U64; 2],
    // Format 1 has zeros from here on, which mean the same in it as in format 2.
    /// A program refuses a replica that has one of these which it does not know.
    required_features: U32,
    /// A program ignores these, and clears those that it does not know, since it does not keep them
    /// up.
    optional_features: U32,
    map_records: U64,
    image_time: U64,
    is_unsummed: u8,
    is_changed: u8,
    additions: StoredAdditions,
    stopped_exact: u8,
    log_key: U64,
    lost_votes: U32,
    is_log_open: u8,
    is_unread: u8,
}

fn checksum(sector: &Sector) -> u32 {
    crc32c::crc32c(&sector[std::mem::offset_of!(Stored, version)..])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Damage {
    #[error("tercet did not create this file, and will not overwrite it")]
    Foreign,
    #[error(
        "both copies of a superblock are damaged, so this replica cannot tell what it has promised \
         and does not count as a member; its image is left as it is, and a majority of the \
         others can serve without it"
    )]
    Corrupt,
    #[error(
        "the image beside it is not the file that it describes; put that one back, or if this is a \
         true copy of it, replace the metadata with a copy of itself too"
    )]
    ImageReplaced,
    #[error(
        "it has format version {0}, and this tercet knows only up to {FORMAT_VERSION}; use a later one"
    )]
    Version(u32),
    #[error("it needs features that this tercet lacks (bits {0:#x}); use a later one")]
    Features(u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Superblock {
    /// Rises with each write. The highest counts.
    pub generation: u64,
    pub record: Record,
    /// The last process stopped cleanly, and was intact.
    pub stopped_intact: bool,
    /// The replica stopped cleanly, with no change begun beyond its rank.
    pub stopped_exact: bool,
    /// Of the two files, as they were last opened. Zeros until then.
    pub births: [u64; 2],
    /// The image's modification time as the last process stopped cleanly. Otherwise 0.
    pub image_time: u64,
    /// Some of the data has no checksums yet.
    pub is_unsummed: bool,
    /// The image may have been changed behind the replica's back, and has not been verified since.
    pub is_changed: bool,
    /// As [`ReplicaCondition::is_unread`](tercet_protocol::ReplicaCondition::is_unread).
    pub is_unread: bool,
    /// What the log's records must have to count. It outlasts the closing, for their checksums.
    pub log_key: u64,
    /// The log may have votes beyond the rank.
    pub is_log_open: bool,
    /// How many writes beyond its rank it may have voted durable, and then lost with its log.
    pub lost_votes: u32,
    /// How many changes the map of its snapshots has had, at least.
    pub map_records: u64,
}

impl Superblock {
    pub(crate) fn new(record: Record) -> Self {
        let (stopped_intact, stopped_exact, is_unsummed, is_changed) = Default::default();
        Self {
            generation: 0,
            record,
            stopped_intact,
            stopped_exact,
            births: [0; 2],
            image_time: 0,
            is_unsummed,
            is_changed,
            is_unread: false,
            log_key: 0,
            is_log_open: false,
            lost_votes: 0,
            map_records: 0,
        }
    }

    pub(crate) fn write_to(&self, batch: &mut Batch) {
        let mut sector: Sector = [0; _];
        let mut stored = Stored {
            magic: MAGIC,
            checksum: 0.into(),
            version: FORMAT_VERSION.into(),
            generation: self.generation.into(),
            record: StoredRecord::encode(&self.record),
            stopped_intact: self.stopped_intact.into(),
            births: self.births.map(U64::new),
            required_features: 0.into(),
            optional_features: 0.into(),
            map_records: self.map_records.into(),
            image_time: self.image_time.into(),
            is_unsummed: self.is_unsummed.into(),
            is_changed: self.is_changed.into(),
            is_unread: self.is_unread.into(),
            additions: StoredAdditions::encode(&self.record),
            stopped_exact: self.stopped_exact.into(),
            log_key: self.log_key.into(),
            lost_votes: self.lost_votes.into(),
            is_log_open: self.is_log_open.into(),
        };
        stored.write_to_prefix(&mut sector).expect("a superblock fits a sector");
        stored.checksum = checksum(&sector).into();
        stored.write_to_prefix(&mut sector).expect("a superblock fits a sector");
        for page in [0, 2] {
            batch.push((page + self.generation % 2) * PAGE_BYTES, sector);
        }
    }

    pub(crate) fn newest(metadata: &[u8; SUPERBLOCKS_BYTES]) -> Result<Self, Damage> {
        let pages = metadata.as_chunks::<{ PAGE_BYTES as usize }>().0;
        let found = [0, 1, 2, 3].map(|page| Self::decode(pages[page].first_chunk().expect("fits")));
        let damage = || found.iter().filter_map(|page| page.as_ref().err().copied());
        // A later tercet has written here, so the other pages are out of date.
        if let Some(later) =
            damage().find(|damage| matches!(damage, Damage::Version(_) | Damage::Features(_)))
        {
            return Err(later);
        }
        if damage().filter(|&damage| damage == Damage::Foreign).count() == found.len() {
            return Err(Damage::Foreign);
        }
        let is_lost = |first: usize| found[first].is_err() && found[first + 2].is_err();
        let is_whole = !is_lost(0) && !is_lost(1);
        let newest = found.into_iter().flatten().max_by_key(|block| block.generation);
        newest.filter(|_| is_whole).ok_or(Damage::Corrupt)
    }

    fn decode(sector: &Sector) -> Result<Self, Damage> {
        let (stored, _) = Stored::ref_from_prefix(sector).expect("a superblock fits a sector");
        if stored.magic != MAGIC {
            Err(Damage::Foreign)
        } else if stored.checksum != checksum(sector) {
            Err(Damage::Corrupt)
        } else if !(1..=FORMAT_VERSION).contains(&stored.version.get()) {
            Err(Damage::Version(stored.version.get()))
        } else if stored.required_features != 0 {
            Err(Damage::Features(stored.required_features.get().into()))
        } else {
            Ok(Self {
                generation: stored.generation.get(),
                record: stored.record.decode(&stored.additions).ok_or(Damage::Corrupt)?,
                stopped_intact: stored.stopped_intact != 0,
                stopped_exact: stored.stopped_exact != 0,
                births: stored.births.map(U64::get),
                image_time: stored.image_time.get(),
                is_unsummed: stored.is_unsummed != 0,
                is_changed: stored.is_changed != 0,
                is_unread: stored.is_unread != 0,
                log_key: stored.log_key.get(),
                is_log_open: stored.is_log_open != 0,
                lost_votes: stored.lost_votes.get(),
                map_records: stored.map_records.get(),
            })
        }
    }

    /// A directory that is copied has two new files.
    pub(crate) fn check_births(&self, births: [u64; 2]) -> Result<(), Damage> {
        if self.births != [0; 2] && births[0] == self.births[0] && births[1] != self.births[1] {
            return Err(Damage::ImageReplaced);
        }
        Ok(())
    }

    /// What the image holds at start-up, given the last process's note if that has survived.
    pub(crate) fn standing(&self, note: Option<CrashNote>) -> ReplicaProgress {
        let stored = self.record.rank;
        // A note is made after each superblock, so any other distance means a restored copy.
        let note = note.filter(|note| self.generation.wrapping_sub(note.generation) <= 1);
        match note.map(|note| note.standing) {
            Some(ReplicaProgress { rank, intact: true })
                if !self.stopped_intact && rank.epoch <= stored.epoch =>
            {
                ReplicaProgress { rank: rank.max(stored), intact: true }
            }
            _ => ReplicaProgress { rank: stored, intact: self.stopped_intact },
        }
    }

    /// Gives the log a key that no earlier record has, on this replica or any other.
    pub(crate) fn open_log(&mut self) {
        let ids = [self.record.replica.0, self.record.promise.run.0];
        self.log_key = xxh3_64_with_seed(ids.as_flattened(), self.generation) | 1;
        (self.is_log_open, self.lost_votes) = (true, 0);
    }

    /// `None` while the log is closed.
    pub(crate) fn replay(&self) -> Option<Replay> {
        self.is_log_open.then(|| Replay { only_reads: false, ..self.scan() })
    }

    /// A pass over the log that changes nothing.
    pub(crate) fn scan(&self) -> Replay {
        let (stored, geometry) = (self.record.rank.seq, self.record.geometry);
        Replay { key: self.log_key, stored, geometry, only_reads: true }
    }

    /// To be written only after a sync.
    pub(crate) fn close_log_after(&mut self, Replayed { reached, voted, .. }: Replayed) {
        (self.record.rank.seq, self.is_log_open) = (reached, false);
        self.lost_votes = voted.0.saturating_sub(reached.0).try_into().unwrap_or(u32::MAX);
    }

    #[must_use]
    pub(crate) fn successor(&self) -> Self {
        let generation = self.generation.wrapping_add(1);
        Self {
            generation,
            stopped_intact: false,
            stopped_exact: false,
            image_time: 0,
            ..self.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use tercet_protocol::{Epoch, Geometry, Lineage, Origin, Rank, ReplicaId, Seq, VolumeId};

    use super::*;

    const PAGE: usize = PAGE_BYTES as usize;

    fn rank(seq: u64) -> Rank {
        Rank { epoch: Epoch(3), seq: Seq(seq) }
    }

    fn block(generation: u64) -> Superblock {
        let (id, geometry) = (ReplicaId([2; 16]), Geometry::standard(1 << 20));
        let record = Record::new(VolumeId([1; 16]), id, geometry, [id].into_iter().collect());
        let origin = Origin {
            epoch: Epoch(3),
            run: 0x0a0b_0c0d,
            rank: Rank { epoch: Epoch(2), seq: Seq(5) },
        };
        let origins = [origin].into_iter().collect();
        let lineage = Lineage::new(origins, origin.rank, &record.members, [1; _]).unwrap();
        let record = Record { rank: rank(10), committed: Some(Seq(9)), lineage, ..record };
        Superblock {
            generation,
            births: [1, 2],
            image_time: 77,
            is_changed: true,
            is_unread: true,
            log_key: 0x55,
            is_log_open: true,
            lost_votes: 6,
            ..Superblock::new(record)
        }
    }

    fn file() -> [u8; SUPERBLOCKS_BYTES] {
        let (mut file, mut batch) = ([0; _], Batch::default());
        [6, 7].into_iter().for_each(|generation| block(generation).write_to(&mut batch));
        for (offset, bytes) in batch.pieces() {
            file[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        }
        file
    }

    #[test]
    fn damage_never_brings_back_the_older_superblock() {
        for byte in 0..size_of::<Sector>() {
            let mut file = file();
            file[PAGE + byte] ^= 0x10;
            assert_eq!(Superblock::newest(&file), Ok(block(7)), "byte {byte}");
            file[3 * PAGE + byte] ^= 0x10;
            assert_eq!(Superblock::newest(&file), Err(Damage::Corrupt), "byte {byte}");
        }
    }

    #[test]
    fn each_kind_of_unusable_file_is_named() {
        assert_eq!(Superblock::newest(&[7; _]), Err(Damage::Foreign));
        let with = |place: usize, byte: u8| {
            let mut newer = file();
            let sector: &mut Sector = newer[PAGE..].first_chunk_mut().unwrap();
            sector[place] = byte;
            let sum = checksum(sector);
            sector[16..20].copy_from_slice(&sum.to_le_bytes());
            Superblock::newest(&newer)
        };
        assert_eq!(with(20, 3), Err(Damage::Version(3)));
        assert_eq!(with(269, 4), Err(Damage::Features(4)));
        assert_eq!(with(277, 4), Ok(block(7)));
    }

    #[test]
    fn format_2_keeps_its_fields_in_their_places() {
        let sector = &file()[PAGE..][..512];
        assert_eq!(
            (sector[20], sector[24], sector[285], &sector[293..295]),
            (2, 7, 77, &[0, 1][..])
        );
        assert_eq!(sector[295..309], [0, 10, 0, 0, 0, 0, 0, 0, 0, 1, 3, 0, 0, 0]);
        assert_eq!((sector[313], sector[317], sector[325]), (0x0d, 2, 5));
        assert_eq!((sector[497], sector[505], sector[509]), (0x55, 6, 1));
    }

    #[test]
    fn only_a_clean_stop_or_a_matching_note_makes_a_replica_intact() {
        let standing = ReplicaProgress { rank: rank(12), intact: true };
        let note = |generation| {
            Some(CrashNote { generation, standing, is_syncing: false, is_exact: false })
        };
        let lost = ReplicaProgress { rank: rank(10), intact: false };
        assert_eq!(block(7).standing(note(7)), standing);
        assert_eq!(block(7).standing(note(6)), standing);
        assert_eq!(block(7).standing(note(5)), lost);
        assert_eq!(block(7).standing(note(8)), lost);
        assert_eq!(block(7).standing(None), lost);
        let stopped = Superblock { stopped_intact: true, ..block(7) };
        assert_eq!(stopped.standing(None), ReplicaProgress { intact: true, ..lost });
        assert_eq!(stopped.successor().standing(None), lost);
    }
}
