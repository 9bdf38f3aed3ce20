//! A volume's table of snapshots. It travels in the stream and lies on the replicas, so it is as
//! safe as the data that it describes.

use serde::{Deserialize, Serialize};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::access::StoredAccess;
use crate::{AccessState, ReservationChange, ReservationCommand, ReservationError, Reservations};

/// The most snapshots that a volume can have.
pub const SNAPSHOTS_MAX: usize = 512;
/// The longest name of a snapshot.
pub const SNAPSHOT_NAME_BYTES_MAX: usize = 64;

/// A later snapshot has a higher one. None that a client has seen is used again.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct SnapshotId(pub u32);

/// Who has taken a snapshot, and so who may delete it unasked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Maker {
    User,
    Schedule,
    Mirror,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub id: SnapshotId,
    pub name: String,
    /// Nanoseconds since 1970. With the name, it identifies the moment in another cluster too.
    pub created_ns: u64,
    /// The volume's size at that moment.
    pub size_bytes: u64,
    pub maker: Maker,
}

/// What clients may do with the live image. Snapshots can be read in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Writable,
    /// Whichever relay serves copies this snapshot into the image, and then makes that writable.
    /// Until then clients can neither read nor write.
    RollingBack(SnapshotId),
    /// The image is being filled from elsewhere, and may be no whole moment. Clients cannot write,
    /// and their reads go to `shown`, or fail if there is none.
    Receiving { shown: Option<SnapshotId> },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshots {
    /// Oldest first.
    pub list: Vec<Snapshot>,
    pub mode: Mode,
    /// The highest id that has been given out.
    pub last_id: SnapshotId,
    /// How often the image has been given up for a snapshot's or a mirror's bytes. A client from before
    /// that remembers what is no longer there.
    pub rollbacks: u32,
    pub access: AccessState,
    /// Of the volume as it is now. No snapshot has any, so a rollback leaves them alone.
    pub reservations: Reservations,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SnapshotChange {
    /// While the volume is receiving, the new snapshot also becomes the one that is shown.
    Create {
        name: String,
        created_ns: u64,
        maker: Maker,
    },
    Delete(SnapshotId),
    SetMode(Mode),
    SetAccess(AccessState),
    Reserve(ReservationCommand),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SnapshotError {
    #[error("the volume is not serving, or is busy with an earlier change or a full window")]
    NotNow,
    #[error("a volume has at most {SNAPSHOTS_MAX} snapshots; delete one first")]
    TooMany,
    #[error("a snapshot's name has 1 to {SNAPSHOT_NAME_BYTES_MAX} bytes")]
    BadName,
    #[error("the volume has a snapshot of that name already")]
    NameTaken,
    #[error("the volume has no such snapshot")]
    Unknown,
    #[error("the volume is being rolled back to that snapshot, or shows it to its clients")]
    InUse,
    #[error("the volume is being rolled back, so its image is no whole moment")]
    RollingBack,
    #[error(transparent)]
    Reservation(#[from] ReservationError),
}

/// A question about a range of a volume's snapshots. It is answered as a read is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnapshotQuery {
    /// The snapshot's bytes, at most a chunk.
    Data(SnapshotId),
    /// As `Data`, but it has markers in place of the blocks that one replica cannot vouch for.
    Salvage(SnapshotId),
    /// As [`Request::Map`](crate::Request::Map), at most a region.
    Map(SnapshotId),
    /// For each chunk that the range touches, the little-endian [`Blocks`](crate::Blocks) that were
    /// written between the two, or since `older` if `newer` is `None`. At most a region.
    Changes { older: SnapshotId, newer: Option<SnapshotId> },
    /// A [`SnapshotUsage`] for each snapshot, after one for id 0 that has the total. The range does
    /// not matter, but must be valid.
    Usage,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct SnapshotUsage {
    pub id: U32,
    /// Of the blocks that were overwritten between this snapshot and the next, on one replica.
    pub bytes: U64,
}

impl SnapshotUsage {
    /// The entries of an answer to [`SnapshotQuery::Usage`], as ids with their bytes.
    pub fn list(answer: &[u8]) -> impl Iterator<Item = (SnapshotId, u64)> {
        let entries = <[Self]>::ref_from_bytes(answer).unwrap_or_default().iter();
        entries.map(|entry| (SnapshotId(entry.id.get()), entry.bytes.get()))
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredHead {
    last_id: U32,
    rollbacks: U32,
    mode: u8,
    /// The snapshot that the mode names, or 0.
    subject: U32,
    count: U32,
    access: StoredAccess,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredSnapshot {
    id: U32,
    created_ns: U64,
    size_bytes: U64,
    maker: u8,
    /// Of the name, which follows.
    name_bytes: u8,
}

impl Mode {
    /// The snapshot that it needs.
    pub fn subject(self) -> Option<SnapshotId> {
        match self {
            Self::Writable => None,
            Self::RollingBack(id) => Some(id),
            Self::Receiving { shown } => shown,
        }
    }
}

impl SnapshotQuery {
    /// The snapshots that it needs.
    pub fn subjects(self) -> impl Iterator<Item = SnapshotId> {
        let ids = match self {
            Self::Data(id) | Self::Salvage(id) | Self::Map(id) => [Some(id), None],
            Self::Changes { older, newer } => [Some(older), newer],
            Self::Usage => [None, None],
        };
        ids.into_iter().flatten()
    }

    /// The longest range that it may be asked about.
    pub fn length_max(self) -> u32 {
        match self {
            Self::Data(_) | Self::Salvage(_) => crate::CHUNK_BYTES,
            _ => crate::REGION_BYTES,
        }
    }

    /// The most that the answer has for a range of this length that touches so many chunks.
    pub fn answer_bytes(self, length: u32, chunks: usize) -> usize {
        match self {
            Self::Data(_) | Self::Salvage(_) => length as usize,
            Self::Map(_) => chunks,
            Self::Changes { .. } => chunks * size_of::<crate::Blocks>(),
            Self::Usage => (SNAPSHOTS_MAX + 1) * size_of::<SnapshotUsage>(),
        }
    }
}

impl Snapshots {
    /// The most that [`encode`](Self::encode) writes for so many.
    pub const fn bytes_max(count: usize) -> usize {
        size_of::<StoredHead>()
            + Reservations::BYTES_MAX
            + count * (size_of::<StoredSnapshot>() + SNAPSHOT_NAME_BYTES_MAX)
    }

    pub fn get(&self, id: SnapshotId) -> Option<&Snapshot> {
        self.list.binary_search_by_key(&id, |snapshot| snapshot.id).ok().map(|at| &self.list[at])
    }

    pub fn named(&self, name: &str) -> Option<&Snapshot> {
        self.list.iter().find(|snapshot| snapshot.name == name)
    }

    pub fn newest(&self) -> Option<&Snapshot> {
        self.list.last()
    }

    /// Whether the volume has never had a snapshot, and is writable.
    pub fn is_unused(&self) -> bool {
        self.last_id == SnapshotId(0) && self.mode == Mode::Writable
    }

    /// Whether it is still the table that a volume begins with, which nobody need send or repair.
    pub fn is_blank(&self) -> bool {
        self.is_unused()
            && self.access == AccessState::default()
            && self.reservations == Reservations::default()
    }

    /// The table after the change, on a volume of this size.
    pub fn changed(&self, change: SnapshotChange, size_bytes: u64) -> Result<Self, SnapshotError> {
        Ok(self.changed_with_effects(change, size_bytes)?.0)
    }

    /// Also says what a change of the reservations has done.
    pub(crate) fn changed_with_effects(
        &self,
        change: SnapshotChange,
        size_bytes: u64,
    ) -> Result<(Self, Option<ReservationChange>), SnapshotError> {
        let (mut next, mut effects) = (self.clone(), None);
        match change {
            SnapshotChange::Create { name, created_ns, maker } => {
                if !(1..=SNAPSHOT_NAME_BYTES_MAX).contains(&name.len()) {
                    return Err(SnapshotError::BadName);
                } else if self.named(&name).is_some() {
                    return Err(SnapshotError::NameTaken);
                } else if self.list.len() >= SNAPSHOTS_MAX {
                    return Err(SnapshotError::TooMany);
                }
                let id = SnapshotId(self.last_id.0.checked_add(1).ok_or(SnapshotError::TooMany)?);
                match &mut next.mode {
                    Mode::Writable => {}
                    Mode::RollingBack(_) => return Err(SnapshotError::RollingBack),
                    Mode::Receiving { shown } => *shown = Some(id),
                }
                next.list.push(Snapshot { id, name, created_ns, size_bytes, maker });
                next.last_id = id;
            }
            SnapshotChange::Delete(id) if self.mode.subject() == Some(id) => {
                return Err(SnapshotError::InUse);
            }
            SnapshotChange::Delete(id) => {
                self.get(id).ok_or(SnapshotError::Unknown)?;
                next.list.retain(|snapshot| snapshot.id != id);
            }
            SnapshotChange::SetMode(mode)
                if mode.subject().is_some_and(|id| self.get(id).is_none()) =>
            {
                return Err(SnapshotError::Unknown);
            }
            SnapshotChange::SetAccess(access) => next.access = access,
            SnapshotChange::Reserve(command) => effects = Some(next.reservations.apply(command)?),
            SnapshotChange::SetMode(mode) => {
                // The volume becomes a copy of another, and its own hosts' claims end with its data.
                if matches!(mode, Mode::Receiving { .. }) {
                    next.reservations.clear();
                }
                let is_given_up = self.mode == Mode::Writable && mode.subject().is_some();
                (next.mode, next.rollbacks) =
                    (mode, self.rollbacks.saturating_add(is_given_up.into()));
            }
        }
        Ok((next, effects))
    }

    /// Without the snapshots that `other` lacks.
    #[must_use]
    pub fn shared_with(&self, other: &Self) -> Self {
        let mut shared = self.clone();
        shared.list.retain(|snapshot| other.get(snapshot.id) == Some(snapshot));
        // The image may be half written, so it stays shut to clients.
        if shared.mode.subject().is_some_and(|id| shared.get(id).is_none()) {
            shared.mode = Mode::Receiving { shown: None };
        }
        shared
    }

    /// Appends the bytes that stand for it, on the wire and on a disk.
    pub fn encode(&self, bytes: &mut Vec<u8>) {
        let head = StoredHead {
            last_id: self.last_id.0.into(),
            rollbacks: self.rollbacks.into(),
            mode: match self.mode {
                Mode::Writable => 0,
                Mode::RollingBack(_) => 1,
                Mode::Receiving { .. } => 2,
            },
            subject: self.mode.subject().unwrap_or_default().0.into(),
            count: (self.list.len() as u32).into(),
            access: StoredAccess::encode(self.access),
        };
        bytes.extend_from_slice(head.as_bytes());
        self.reservations.encode(bytes);
        for Snapshot { id, name, created_ns, size_bytes, maker } in &self.list {
            let stored = StoredSnapshot {
                id: id.0.into(),
                created_ns: (*created_ns).into(),
                size_bytes: (*size_bytes).into(),
                maker: *maker as u8,
                name_bytes: name.len() as u8,
            };
            bytes.extend_from_slice(stored.as_bytes());
            bytes.extend_from_slice(name.as_bytes());
        }
    }

    /// Also returns the bytes that follow. `None` for what [`encode`](Self::encode) never writes.
    pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (head, rest) = StoredHead::ref_from_prefix(bytes).ok()?;
        let (reservations, mut rest) = Reservations::decode(rest)?;
        let subject = Some(SnapshotId(head.subject.get())).filter(|id| id.0 != 0);
        let mode = match (head.mode, subject) {
            (0, None) => Mode::Writable,
            (1, Some(id)) => Mode::RollingBack(id),
            (2, shown) => Mode::Receiving { shown },
            _ => return None,
        };
        let (last_id, rollbacks) = (SnapshotId(head.last_id.get()), head.rollbacks.get());
        let access = head.access.decode()?;
        let mut table = Self { list: Vec::new(), mode, last_id, rollbacks, access, reservations };
        for _ in 0..Some(head.count.get()).filter(|&count| count as usize <= SNAPSHOTS_MAX)? {
            let (stored, after) = StoredSnapshot::ref_from_prefix(rest).ok()?;
            let (name, after) = after.split_at_checked(stored.name_bytes.into())?;
            let id = SnapshotId(stored.id.get());
            let before = table.newest().map_or(SnapshotId(0), |snapshot| snapshot.id);
            if id <= before || id > table.last_id || name.len() > SNAPSHOT_NAME_BYTES_MAX {
                return None;
            }
            table.list.push(Snapshot {
                id,
                name: str::from_utf8(name).ok()?.into(),
                created_ns: stored.created_ns.get(),
                size_bytes: stored.size_bytes.get(),
                maker: *[Maker::User, Maker::Schedule, Maker::Mirror]
                    .get(usize::from(stored.maker))?,
            });
            rest = after;
        }
        subject.is_none_or(|id| table.get(id).is_some()).then_some((table, rest))
    }
}
