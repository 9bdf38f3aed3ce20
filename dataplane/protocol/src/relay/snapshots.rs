//! Changes to the table of snapshots, and what its mode lets clients do.

use std::sync::Arc;

use super::link::LinkState;
use super::reads::{Asked, Held};
use super::window::Change;
use super::{Phase, Relay};
use crate::{
    HostId, Mode, Request, RequestError, RequestKind, ReservationChange, Seq, SnapshotChange,
    SnapshotError, SnapshotQuery, Snapshots, Tag, is_valid_range,
};

/// A table that a majority has yet to store.
#[derive(Debug)]
pub(super) struct NextTable {
    table: Arc<Snapshots>,
    seq: Seq,
    /// `None` for the one that the epoch's source has brought.
    ticket: Option<Tag>,
    effects: Option<Box<ReservationChange>>,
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

    /// Whether a change of the table would be taken now. None waits for space on the disks.
    pub fn can_change_table(&self) -> bool {
        // A replica whose repair has left out the snapshots must join before there are any.
        let is_joining = self.count(|link| matches!(link.state, LinkState::JoinDue { .. })) > 0;
        self.phase == Phase::Leading
            && self.next_table.is_none()
            && !is_joining
            && self.has_majority()
            && self.failing.is_none()
            && self.has_room_for_flush()
            && self.window.has_room()
    }

    /// The tag completes once a majority has stored the change. If a recovery comes first it fails,
    /// and [`snapshots`](Self::snapshots) says whether the change took effect once the volume serves.
    pub fn change_snapshots(
        &mut self,
        tag: Tag,
        change: SnapshotChange,
    ) -> Result<(), SnapshotError> {
        if !self.can_change_table() {
            return Err(SnapshotError::NotNow);
        }
        let (table, effects) = self.snapshots.changed_with_effects(change, self.size_bytes())?;
        let (table, effects) = (Arc::new(table), effects.map(Box::new));
        self.tickets_out += 1;
        self.append(tag, 0, 0, Change::Snapshots(table.clone()), true);
        let seq = self.window.head();
        self.set_next_table(Some(NextTable { table, seq, ticket: Some(tag), effects }));
        Ok(())
    }

    fn set_next_table(&mut self, next: Option<NextTable>) {
        self.next_table = next;
        let (is_writable, stored) =
            (self.agreed_mode() == Some(Mode::Writable), &self.snapshots.reservations);
        self.is_restricted = !is_writable || stored.held.is_some();
        self.is_reserving = *stored != self.latest_snapshots().reservations;
        if !is_writable {
            self.fail_swaps(RequestError::ReadOnly);
        }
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
        let kept = self.next_table.take().filter(|it| it.table.reservations == table.reservations);
        let effects = kept.and_then(|kept| kept.effects);
        self.set_next_table(Some(NextTable { table, seq: Seq(0), ticket: None, effects }));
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
        self.follow_reservations(next.effects);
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
            Request::Snapshot { .. } | Request::Flush => {
                self.submit_in_any_mode(None, tag, request)
            }
            _ if is_receiving(&self.snapshots) && is_receiving(self.latest_snapshots()) => {
                self.submit_in_any_mode(None, tag, request)
            }
            _ => self.refuse(tag, RequestKind::Write, RequestError::ReadOnly),
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn submit_restricted(
        &mut self,
        host: Option<HostId>,
        tag: Tag,
        request: Request<P>,
    ) {
        if self.agreed_mode() == Some(Mode::Writable) {
            if !self.refuse_if_reserved(host, tag, &request) {
                self.submit_in_any_mode(host, tag, request);
            }
            return;
        }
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
            Request::Compare { snapshot: None, .. } => {
                return self.refuse(tag, RequestKind::Read, RequestError::NotWhole);
            }
            request => return self.submit_in_any_mode(host, tag, request),
        };
        let Mode::Receiving { shown: Some(shown) } = self.snapshots.mode else {
            return self.refuse(tag, RequestKind::Read, RequestError::NotWhole);
        };
        let query = query(shown);
        self.submit_in_any_mode(
            host,
            tag,
            Request::Snapshot { query, offset, length, reservation },
        );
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
        held: Held<P>,
    ) {
        assert!(is_valid_range(offset, length, query.length_max(), self.size_bytes()));
        if self.has_subjects(query) {
            self.start_read(tag, offset, length, Asked::Snapshot(query), held);
        } else {
            let waiter = self.waiter(tag, RequestKind::Read, offset, length);
            self.completions.push_back(waiter.failure(RequestError::NoSnapshot));
        }
    }
}
