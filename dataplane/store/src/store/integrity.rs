//! What a replica remembers about how far it can be trusted, beside its rank.

use std::time::Duration;

use arrayvec::ArrayVec;
use tercet_protocol::{
    Answer, FaultKind, HEARTBEAT, Instant, Members, Operation, SECTOR_BYTES, Seq, Space,
};

use super::Store;
use crate::disk::SUSPECTS_MAX;
use crate::{Disk, Superblock};

/// How long news may wait for a superblock that is written anyway.
const SAVE_DELAY: Duration = Duration::from_millis(400);

#[derive(Debug, Default)]
pub(super) struct Integrity {
    pub is_unsummed: bool,
    pub is_changed: bool,
    pub is_unread: bool,
    /// A repair has found other bytes in a chunk that no write explains.
    pub has_found_damage: bool,
    /// The disk's count of foreign changes, as it was last seen.
    pub changes: u32,
    pub space: Space,
    pub allowance: u64,

    /// The offsets of the chunks that the present repair could not write whole.
    pub unwritten: ArrayVec<u64, SUSPECTS_MAX>,
    /// What a majority has made durable of the present stream.
    pub committed: Option<Seq>,
    /// The members that have joined the present epoch, until a superblock says so.
    pub joined: Members,
    /// The count of changes for which a verification has vouched.
    pub verified: Option<u32>,
    pub save_at: Option<Instant>,
    pub next_look: Instant,
}

impl Integrity {
    pub(super) fn new(stored: &Superblock) -> Self {
        let Superblock { is_unsummed, is_changed, is_unread, .. } = *stored;
        Self { is_unsummed, is_changed, is_unread, ..Self::default() }
    }

    pub(super) fn save_soon(&mut self, now: Instant) {
        self.save_at.get_or_insert(now + SAVE_DELAY);
    }

    pub(super) fn write_to(&mut self, next: &mut Superblock) {
        (next.is_unsummed, next.is_changed) = (self.is_unsummed, self.is_changed);
        next.is_unread = self.is_unread;
        next.record.committed = next.record.committed.max(self.committed);
        self.joined.drain(..).for_each(|member| next.record.lineage.note_joined(member));
        self.save_at = None;
    }
}

impl<D: Disk> Store<D> {
    #[cold]
    #[inline(never)]
    pub(super) fn look_at_disk(&mut self) {
        let (condition, integrity) = (self.disk.condition(), &mut self.integrity);
        (integrity.next_look, integrity.space) =
            (self.now.next_multiple_of(HEARTBEAT), condition.space);
        integrity.allowance = condition.allowance;
        if std::mem::replace(&mut integrity.changes, condition.foreign_changes)
            != condition.foreign_changes
        {
            integrity.is_changed = true;
            integrity.save_soon(self.now);
        }
        if condition.lacks_log {
            self.pause_log();
        }
        if condition.is_missing && self.fault.is_none() {
            let text = "its image or its metadata has been removed or replaced behind its back; put \
                        the same file back, or restart the replica and replace the member";
            self.fail(FaultKind::Missing, text.into());
        }
        self.follow_verification();
    }

    /// As it becomes current, since only then can the relay mend them.
    #[cold]
    pub(super) fn report_suspects(&mut self) {
        for offset in self.integrity.unwritten.drain(..).chain(self.disk.bad_blocks()) {
            let length = SECTOR_BYTES;
            self.queue.report_damage(Answer::Bad { id: None, offset, length, is_unsummed: false });
        }
    }

    /// A verification counts once the checksums that it has brought are on the disk.
    pub(super) fn follow_verification(&mut self) {
        let is_saved = |_: &mut u32| {
            let is_order =
                |operation: &Operation<_>| matches!(operation, Operation::SetSums { .. });
            !self.sums.has_urgent()
                && !self.sums.is_writing()
                && !self.queue.waiting.iter().any(is_order)
        };
        let integrity = &mut self.integrity;
        if let Some(changes) = integrity.verified.take_if(is_saved)
            && (integrity.is_unsummed || integrity.is_changed || integrity.is_unread)
        {
            (integrity.is_unsummed, integrity.is_unread) = (false, false);
            integrity.has_found_damage = false;
            integrity.is_changed &= changes != integrity.changes;
            integrity.save_soon(self.now);
        }
    }
}
