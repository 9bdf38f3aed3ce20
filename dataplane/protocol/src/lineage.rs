//! Where a volume's epochs began, which shows a replica that holds another history.
//!
//! Few origins fit in a superblock. So beside the latest, it keeps the first that each member has
//! missed, however long that member stays away.

use arrayvec::ArrayVec;

use crate::{Epoch, MEMBERS_MAX, Members, Rank, Record, ReplicaId, RunId};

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

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lineage {
    /// Oldest first.
    pub origins: ArrayVec<Origin, LINEAGE_MAX>,
    /// The rank of the last source that was in doubt after a crash.
    pub reconciled: Rank,
    /// Each member that is not known to have joined the last epoch, with the first that it missed.
    absences: ArrayVec<(ReplicaId, Epoch), MEMBERS_MAX>,
}

impl Lineage {
    /// `absences` are as [`absences_of`](Self::absences_of) gives them. `None` if one names no origin.
    pub fn new(
        origins: ArrayVec<Origin, LINEAGE_MAX>,
        reconciled: Rank,
        members: &Members,
        absences: [u8; MEMBERS_MAX],
    ) -> Option<Self> {
        let absent = members.iter().zip(absences).filter(|&(_, number)| number > 0);
        let absences = absent
            .map(|(&member, number)| Some((member, origins.get(usize::from(number) - 1)?.epoch)))
            .collect::<Option<_>>()?;
        Some(Self { origins, reconciled, absences })
    }

    /// For each member, the number of the first origin that it missed, from 1; or 0.
    pub fn absences_of(&self, members: &Members) -> [u8; MEMBERS_MAX] {
        let number = |index: usize| {
            let &(_, missed) =
                self.absences.iter().find(|(id, _)| members.get(index) == Some(id))?;
            Some(self.origins.iter().position(|origin| origin.epoch >= missed)? as u8 + 1)
        };
        std::array::from_fn(|index| number(index).unwrap_or(0))
    }

    pub(crate) fn begin_epoch(&mut self, epoch: Epoch, run: RunId, rank: Rank, members: &Members) {
        let missed = |member| self.absences.iter().find(|(id, _)| *id == member).map(|it| it.1);
        self.absences = members.iter().map(|&id| (id, missed(id).unwrap_or(epoch))).collect();
        if self.origins.is_full() {
            let is_spare = |origin: &Origin| self.absences.iter().all(|it| it.1 != origin.epoch);
            self.origins.remove(self.origins.iter().position(is_spare).unwrap_or(0));
        }
        self.origins.push(Origin { epoch, run: u128::from_le_bytes(run.0) as u32, rank });
    }

    /// The member has joined the last epoch.
    pub fn note_joined(&mut self, member: ReplicaId) {
        self.absences.retain(|(id, _)| *id != member);
    }

    /// Whether the replica holds a history that this one has left out. Each epoch begins at or
    /// beyond all that a majority had made durable, has one run, and is followed by one that serves,
    /// unless a replica that had forgotten its votes and promises took part.
    pub fn excludes(&self, record: &Record) -> bool {
        let committed = record.committed.map(|seq| Rank { seq, ..record.rank });
        let theirs = &record.lineage.origins;
        self.origins.iter().any(|origin| {
            let is_rival = |own: &Origin| own.rank.epoch == origin.rank.epoch && own != origin;
            (origin.epoch > record.rank.epoch && committed > Some(origin.rank))
                || theirs
                    .last()
                    .is_some_and(|own| own.epoch == origin.epoch && own.run != origin.run)
                || (committed.is_some() && theirs.iter().any(is_rival))
        })
    }
}
