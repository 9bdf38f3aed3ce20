//! Where a volume's recent epochs began, which shows a replica that holds another history.

use arrayvec::ArrayVec;

use crate::{Epoch, Rank, Record, RunId};

pub const LINEAGE_MAX: usize = 6;

/// The start of one epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    pub epoch: Epoch,
    /// The first bytes of the run that led it.
    pub run: u32,
    /// The rank of its source.
    pub rank: Rank,
}

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lineage(pub ArrayVec<Origin, LINEAGE_MAX>);

impl Lineage {
    pub(crate) fn begin_epoch(&mut self, epoch: Epoch, run: RunId, rank: Rank) {
        if self.0.is_full() {
            self.0.remove(0);
        }
        self.0.push(Origin { epoch, run: u128::from_le_bytes(run.0) as u32, rank });
    }

    /// Whether the replica holds a history that this one has left out. Each epoch begins at or
    /// beyond all that a majority had made durable, and has one run, unless a replica that had
    /// forgotten its votes and promises took part in it.
    pub(crate) fn excludes(&self, record: &Record) -> bool {
        let committed = record.committed.map(|seq| Rank { seq, ..record.rank });
        let joined = record.lineage.0.last();
        self.0.iter().any(|origin| {
            (origin.epoch > record.rank.epoch && committed > Some(origin.rank))
                || joined.is_some_and(|own| own.epoch == origin.epoch && own.run != origin.run)
        })
    }
}
