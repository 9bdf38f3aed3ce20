//! The metadata file: two superblocks, written in turn so that a torn write leaves the other.

use tercet_protocol::{Record, Seq, Standing, StoredRecord};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Note;

const MAGIC: [u8; 16] = *b"tercet metadata\n";
const FORMAT_VERSION: u32 = 1;
/// A page each, so that writing one never rewrites the other.
const SLOT_BYTES: usize = 4096;
pub const METADATA_BYTES: usize = 2 * SLOT_BYTES;

/// The magic and the version keep their places in every format.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Stored {
    magic: [u8; 16],
    version: U32,
    generation: U64,
    record: StoredRecord,
    stopped_intact: u8,
    started: U64,
    checksum: U32,
}

impl Stored {
    fn expected_checksum(&self) -> u32 {
        crc32c::crc32c(&self.as_bytes()[..size_of::<Self>() - size_of::<u32>()])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Damage {
    #[error("tercet did not create this file, and will not overwrite it")]
    Foreign,
    #[error("both superblocks are damaged")]
    Corrupt,
    #[error("it has format version {0}, and this tercet knows only {FORMAT_VERSION}")]
    Version(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Superblock {
    /// Rises with each write. The higher of the two counts.
    pub generation: u64,
    pub record: Record,
    /// After a clean stop of an intact replica: the last write that had touched the image.
    pub stopped_at: Option<Seq>,
}

impl Superblock {
    pub fn offset(&self) -> u64 {
        self.generation % 2 * SLOT_BYTES as u64
    }

    pub fn encode(&self) -> [u8; SLOT_BYTES] {
        let mut stored = Stored {
            magic: MAGIC,
            version: FORMAT_VERSION.into(),
            generation: self.generation.into(),
            record: StoredRecord::encode(&self.record),
            stopped_intact: self.stopped_at.is_some().into(),
            started: self.stopped_at.unwrap_or_default().0.into(),
            checksum: 0.into(),
        };
        stored.checksum = stored.expected_checksum().into();
        let mut slot = [0; SLOT_BYTES];
        stored.write_to_prefix(&mut slot).expect("a superblock fits its slot");
        slot
    }

    /// The newer of the sound superblocks at the start of a metadata file.
    pub fn newest(metadata: &[u8]) -> Result<Self, Damage> {
        let (mut newest, mut worst) = (None::<Self>, Damage::Foreign);
        for slot in metadata.chunks(SLOT_BYTES).take(2) {
            match Self::decode(slot) {
                Ok(found) => {
                    newest = newest.into_iter().chain([found]).max_by_key(|block| block.generation)
                }
                // A later tercet has written here, so the other slot is out of date.
                Err(damage @ Damage::Version(_)) => return Err(damage),
                Err(damage) => worst = worst.max(damage),
            }
        }
        newest.ok_or(worst)
    }

    fn decode(slot: &[u8]) -> Result<Self, Damage> {
        if !slot.starts_with(&MAGIC) {
            return Err(Damage::Foreign);
        }
        let (stored, _) = Stored::ref_from_prefix(slot).map_err(|_| Damage::Corrupt)?;
        if stored.version != FORMAT_VERSION {
            return Err(Damage::Version(stored.version.get()));
        }
        let is_sound = stored.checksum == stored.expected_checksum();
        Ok(Self {
            generation: stored.generation.get(),
            record: stored.record.decode().filter(|_| is_sound).ok_or(Damage::Corrupt)?,
            stopped_at: (stored.stopped_intact != 0).then_some(Seq(stored.started.get())),
        })
    }

    /// What the image holds at start-up, given the last process's note if that has survived.
    pub fn standing(&self, note: Option<Note>) -> Standing {
        let stored = self.record.rank.seq;
        // A note is made after each superblock, so any other distance means a restored copy.
        let note = note.filter(|note| self.generation.wrapping_sub(note.generation) <= 1);
        match (self.stopped_at, note) {
            (Some(started), _) => Standing { applied: stored, started, intact: true },
            // It died between storing a new epoch and noting that, so nothing was written since.
            (None, Some(note)) if note.epoch < self.record.rank.epoch => {
                Standing { applied: stored, started: stored, intact: true }
            }
            (None, Some(Note { standing, .. }))
                if standing.intact && standing.applied >= stored =>
            {
                standing
            }
            (None, _) => Standing { applied: stored, started: stored, intact: false },
        }
    }

    /// What start-up writes: a clean stop must not be believed twice.
    #[must_use]
    pub fn reopened(&self) -> Self {
        Self { generation: self.generation + 1, record: self.record.clone(), stopped_at: None }
    }
}

#[cfg(test)]
mod tests {
    use tercet_protocol::{Epoch, Rank, ReplicaId, VolumeId};

    use super::*;

    fn block(generation: u64) -> Superblock {
        let id = ReplicaId([2; 16]);
        let mut record = Record::new(VolumeId([1; 16]), id, 1 << 20, [id].into_iter().collect());
        record.rank = Rank { epoch: Epoch(3), seq: Seq(10) };
        Superblock { generation, record, stopped_at: None }
    }

    fn file() -> Vec<u8> {
        [block(6).encode(), block(7).encode()].concat()
    }

    #[test]
    fn damage_to_the_newer_slot_leaves_the_older() {
        assert_eq!(Superblock::newest(&file()), Ok(block(7)));
        let version_bytes = MAGIC.len()..MAGIC.len() + 4;
        for byte in (0..size_of::<Stored>()).filter(|byte| !version_bytes.contains(byte)) {
            let mut file = file();
            file[SLOT_BYTES + byte] ^= 0x10;
            assert_eq!(Superblock::newest(&file), Ok(block(6)), "byte {byte}");
        }
    }

    #[test]
    fn each_kind_of_unusable_file_is_named() {
        assert_eq!(Superblock::newest(b""), Err(Damage::Foreign));
        assert_eq!(Superblock::newest(&[7; METADATA_BYTES]), Err(Damage::Foreign));
        assert_eq!(Superblock::newest(&file()[..100]), Err(Damage::Corrupt));
        let mut newer = file();
        newer[SLOT_BYTES + MAGIC.len()] = 2;
        assert_eq!(Superblock::newest(&newer), Err(Damage::Version(2)));
    }

    #[test]
    fn only_a_clean_stop_or_a_matching_note_makes_a_replica_intact() {
        let standing = Standing { applied: Seq(12), started: Seq(13), intact: true };
        let note = |generation| Some(Note { generation, epoch: Epoch(3), standing });
        let lost = Standing { applied: Seq(10), started: Seq(10), intact: false };
        assert_eq!(block(7).standing(note(7)), standing);
        assert_eq!(block(7).standing(note(6)), standing);
        assert_eq!(block(7).standing(note(5)), lost);
        assert_eq!(block(7).standing(note(8)), lost);
        assert_eq!(block(7).standing(None), lost);
        let stopped = Superblock { stopped_at: Some(Seq(10)), ..block(7) };
        assert!(stopped.standing(None).is_exact());
        assert_eq!(stopped.reopened().standing(None), lost);
    }
}
