//! What a connection sees of its volume. That is settled in its handshake, and never changes.

use tercet_protocol::{Mode, Request, Snapshot, SnapshotId, SnapshotQuery, Snapshots};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum View {
    /// The live image, for as long as that is writable.
    #[default]
    Live,
    /// The same, for a client that may only read it.
    ReadOnly,
    /// One snapshot, read-only.
    Snapshot { id: SnapshotId, size_bytes: u64 },
    /// For the relay's own control thread: any snapshot, and the live image while the volume receives.
    /// No handshake leads to it.
    Own,
}

/// Why a client cannot have what it has named.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ViewError {
    #[error("the volume has no snapshot named {0:?}")]
    NoSnapshot(String),
    #[error("the volume is being rolled back to a snapshot")]
    RollingBack,
    #[error("the volume is being filled from elsewhere, and holds no whole moment yet")]
    NotWhole,
}

/// Splits `VOLUME/SNAPSHOT`. No volume has a slash in its name.
pub fn split_export_name(name: &str) -> (&str, Option<&str>) {
    name.split_once('/').map_or((name, None), |(volume, snapshot)| (volume, Some(snapshot)))
}

impl From<&Snapshot> for View {
    fn from(&Snapshot { id, size_bytes, .. }: &Snapshot) -> Self {
        Self::Snapshot { id, size_bytes }
    }
}

impl View {
    /// For a new client, which may name a snapshot. The client of a receiving volume keeps the
    /// snapshot that is shown now, since it would otherwise read a mix of two moments.
    pub fn choose(snapshots: &Snapshots, name: Option<&str>) -> Result<Self, ViewError> {
        let snapshot = match (name, snapshots.mode) {
            (Some(name), _) => (snapshots.named(name))
                .ok_or_else(|| ViewError::NoSnapshot(name.chars().take(128).collect())),
            (None, Mode::Writable) => return Ok(Self::Live),
            (None, Mode::RollingBack(_)) => Err(ViewError::RollingBack),
            (None, Mode::Receiving { shown }) => {
                shown.and_then(|id| snapshots.get(id)).ok_or(ViewError::NotWhole)
            }
        };
        snapshot.map(Self::from)
    }

    /// Whether a connection may keep this view. In the other modes the live image changes behind
    /// its clients' caches.
    pub fn is_open_in(self, mode: Mode) -> bool {
        !self.is_live() || mode == Mode::Writable
    }

    pub fn is_live(self) -> bool {
        matches!(self, Self::Live | Self::ReadOnly)
    }

    /// This view for a client that may perhaps not write.
    #[must_use]
    pub fn restricted(self, is_read_only: bool) -> Self {
        if self == Self::Live && is_read_only { Self::ReadOnly } else { self }
    }

    pub fn snapshot(self) -> Option<SnapshotId> {
        if let Self::Snapshot { id, .. } = self { Some(id) } else { None }
    }

    pub fn is_read_only(self) -> bool {
        !matches!(self, Self::Live | Self::Own)
    }

    #[inline]
    pub fn size_bytes(self, volume_bytes: u64) -> u64 {
        match self {
            Self::Snapshot { size_bytes, .. } => size_bytes.min(volume_bytes),
            Self::Live | Self::ReadOnly | Self::Own => volume_bytes,
        }
    }

    #[inline]
    pub(crate) fn read<P>(self, offset: u64, length: u32, reservation: P) -> Request<P> {
        match self.snapshot().map(SnapshotQuery::Data) {
            None => Request::Read { offset, length, reservation },
            Some(query) => Request::Snapshot { query, offset, length, reservation },
        }
    }

    pub(crate) fn map<P>(self, offset: u64, length: u32, reservation: P) -> Request<P> {
        match self.snapshot().map(SnapshotQuery::Map) {
            None => Request::Map { offset, length, reservation },
            Some(query) => Request::Snapshot { query, offset, length, reservation },
        }
    }
}
