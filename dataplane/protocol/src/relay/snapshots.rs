//! Changes to the table of snapshots, and what its mode lets clients do.

use std::sync::Arc;

use super::link::LinkState;
use super::reads::Asked;
use super::window::Change;
use super::{Phase, Relay};
use crate::{
    Mode, Request, RequestError, RequestKind, Seq, SnapshotChange, SnapshotError, SnapshotQuery,
    Snapshots, Tag, is_valid_range,
};

/// A table that a majority has yet to store.
#[derive(Debug)]
pub(super) struct NextTable {
    table: Arc<Snapshots>,
    seq: Seq,
    /// `None` for the one that the epoch's source has brought.
    ticket: Option<Tag>,
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// What a majority has stored.
    pub fn snapshots(&self) -> &Arc<Snapshots> {
        &self.snapshots
    }

    /// The table at the head of the stream.
    pub(super) fn latest_snapshots(&self) -> &Snapshots {
        self.next_table.as_ref().map_or(&self.snapshots, |next| &next.table)
    }

    /// The tag completes once a majority has stored the change. If a recovery comes first it fails,
    /// and [`snapshots`](Self::snapshots) says whether the change took effect once the volume serves.
    pub fn change_snapshots(
        &mut self,
        tag: Tag,
        change: SnapshotChange,
    ) -> Result<(), SnapshotError> {
        // A replica whose repair has left out the snapshots must join before there are any.
        let is_joining = self.count(|link| matches!(link.state, LinkState::JoinDue { .. })) > 0;
        if self.phase != Phase::Leading
            || self.next_table.is_some()
            || is_joining
            || !self.has_majority()
            || self.failing.is_some()
            || !self.has_room_for_flush()
            || !self.window.has_room()
        {
            return Err(SnapshotError::NotNow);
        }
        let table = Arc::new(self.snapshots.changed(change, self.size_bytes())?);
        self.tickets_out += 1;
        self.append(tag, 0, 0, Change::Snapshots(table.clone()), true);
        self.set_next_table(Some(NextTable { table, seq: self.window.head(), ticket: Some(tag) }));
        Ok(())
    }

    fn set_next_table(&mut self, next: Option<NextTable>) {
        self.next_table = next;
        self.is_restricted = self.agreed_mode() != Some(Mode::Writable);
    }

    /// `None` while the mode is changing.
    pub(super) fn agreed_mode(&self) -> Option<Mode> {
        Some(self.snapshots.mode).filter(|&mode| mode == self.latest_snapshots().mode)
    }

    /// At a new epoch. A change that was under way is not sent again, since the replicas that have it
    /// would then know its snapshot as another moment than the rest.
    pub(super) fn start_from_table(&mut self, table: Arc<Snapshots>) {
        if let Some(NextTable { seq, ticket: Some(tag), .. }) = self.next_table {
            self.abandon_ticket(seq, tag);
        }
        self.set_next_table(Some(NextTable { table, seq: Seq(0), ticket: None }));
        self.restore = None;
    }

    #[cold]
    #[inline(never)]
    pub(super) fn settle_table(&mut self) {
        let Some(next) = self.next_table.take_if(|next| Some(next.seq) <= self.durable) else {
            return;
        };
        self.status_changed |= self.snapshots != next.table;
        self.snapshots = next.table;
        self.set_next_table(None);
        self.review_restore();
        // Which blocks have yet to be kept, and so need space, depends on the newest snapshot.
        self.shortage.iter_mut().for_each(|shortage| shortage.forget_answers());
        self.heal_if_needed();
        if self.reads.len() > 0 {
            self.pursue_reads();
        }
    }

    /// As [`submit`](Self::submit), for whoever fills a volume that is [`Mode::Receiving`].
    pub fn submit_as_receiver(&mut self, tag: Tag, request: Request<P>) {
        let is_receiving = |table: &Snapshots| matches!(table.mode, Mode::Receiving { .. });
        match request {
            Request::Snapshot { .. } | Request::Flush => self.submit_in_any_mode(tag, request),
            _ if is_receiving(&self.snapshots) && is_receiving(self.latest_snapshots()) => {
                self.submit_in_any_mode(tag, request)
            }
            _ => self.refuse(tag, RequestKind::Write, RequestError::ReadOnly),
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn submit_restricted(&mut self, tag: Tag, request: Request<P>) {
        let (query, offset, length, reservation): (fn(_) -> _, _, _, _) = match request {
            Request::Write { .. } | Request::Zero { .. } => {
                return self.refuse(tag, RequestKind::Write, RequestError::ReadOnly);
            }
            Request::Read { offset, length, reservation } => {
                (SnapshotQuery::Data, offset, length, reservation)
            }
            Request::Map { offset, length, reservation } => {
                (SnapshotQuery::Map, offset, length, reservation)
            }
            request => return self.submit_in_any_mode(tag, request),
        };
        let Mode::Receiving { shown: Some(shown) } = self.snapshots.mode else {
            return self.refuse(tag, RequestKind::Read, RequestError::NotWhole);
        };
        let query = query(shown);
        self.submit_in_any_mode(tag, Request::Snapshot { query, offset, length, reservation });
    }

    fn refuse(&mut self, tag: Tag, kind: RequestKind, error: RequestError) {
        assert!(self.has_room_for_flush());
        self.tickets_out += 1;
        self.completions.push_back(self.waiter(tag, kind, 0, 0).failure(error));
    }

    pub(super) fn has_subjects(&self, query: SnapshotQuery) -> bool {
        query.subjects().all(|id| self.snapshots.get(id).is_some())
    }

    #[inline(never)]
    pub(super) fn start_query(
        &mut self,
        tag: Tag,
        query: SnapshotQuery,
        offset: u64,
        length: u32,
        reservation: P,
    ) {
        assert!(is_valid_range(offset, length, query.length_max(), self.size_bytes()));
        if self.has_subjects(query) {
            self.start_read(tag, offset, length, Asked::Snapshot(query), reservation);
        } else {
            let waiter = self.waiter(tag, RequestKind::Read, offset, length);
            self.completions.push_back(waiter.failure(RequestError::NoSnapshot));
        }
    }
}
