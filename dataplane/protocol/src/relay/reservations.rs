//! Enforces the reservation at the one place where every request enters the stream.
//!
//! A change is answered after all earlier writes, and no read or write enters while it is under way.
//! So each request is judged by a table that a majority has, and none outlasts a change.

use super::{Notice, Relay};
use crate::request::Waiter;
use crate::{
    HostId, Request, RequestError, RequestKind, ReservationChange, ReservationCommand,
    ReservationError, SnapshotChange, Tag,
};

/// An answer that rests on this relay's table alone. It waits for a majority to echo the round, as a
/// read does, since another relay may have changed the table.
#[derive(Debug)]
pub(super) struct Confirmation {
    round: u64,
    pub waiter: Waiter,
    error: Option<RequestError>,
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// Carries out a host's command, as [`change_snapshots`](Self::change_snapshots) would. A conflict
    /// completes the tag, with [`RequestError::Reserved`].
    ///
    /// # Panics
    /// Unless [`can_change_table`](Self::can_change_table).
    pub fn reserve(
        &mut self,
        tag: Tag,
        command: ReservationCommand,
    ) -> Result<(), ReservationError> {
        assert!(self.can_change_table());
        let mut next = self.snapshots.reservations.clone();
        let error = match next.apply(command) {
            Ok(_) if next != self.snapshots.reservations => {
                let change = SnapshotChange::Reserve(command);
                self.change_snapshots(tag, change).expect("it has succeeded on a copy");
                return Ok(());
            }
            // A holder may repeat its Acquire every few seconds, which must not cost a checkpoint.
            Ok(_) => None,
            Err(ReservationError::Conflict) => Some(RequestError::Reserved),
            Err(error) => return Err(error),
        };
        self.answer_when_confirmed(self.waiter(tag, RequestKind::Write, 0, 0), error);
        Ok(())
    }

    /// The tag completes once it is certain that the reservations were, at this call, as
    /// [`snapshots`](Self::snapshots) has them. It needs the room of a read.
    pub fn confirm_reservations(&mut self, tag: Tag) {
        self.answer_when_confirmed(self.waiter(tag, RequestKind::Read, 0, 0), None);
    }

    /// Whether the reservation has shut the request out. It is then answered.
    pub(super) fn refuse_if_reserved(
        &mut self,
        host: Option<HostId>,
        tag: Tag,
        request: &Request<P>,
    ) -> bool {
        let (reservations, (kind, offset, length)) =
            (&self.snapshots.reservations, request.extent());
        let is_allowed = match (request, kind) {
            (Request::Snapshot { .. } | Request::Compare { snapshot: Some(_), .. }, _) => true,
            // NVMe forbids it to a host. Other clients may secure what they wrote earlier.
            (_, RequestKind::Flush) if host.is_none() => true,
            (_, RequestKind::Read) => reservations.lets_read(host),
            (_, RequestKind::Write | RequestKind::Flush) => reservations.lets_write(host),
        };
        if !is_allowed {
            let waiter = self.waiter(tag, kind, offset, length);
            self.answer_when_confirmed(waiter, Some(RequestError::Reserved));
        }
        !is_allowed
    }

    fn answer_when_confirmed(&mut self, waiter: Waiter, error: Option<RequestError>) {
        assert!(self.has_room_for_flush() && self.failing.is_none());
        self.tickets_out += 1;
        let round = self.reads.fresh_round();
        self.confirmations.push_back(Confirmation { round, waiter, error });
        self.probe_all();
    }

    #[cold]
    #[inline(never)]
    pub(super) fn answer_confirmations(&mut self) {
        let confirmed = self.reached_by_majority(|link| link.round_answered);
        while let Some(&Confirmation { round, waiter, error }) = self.confirmations.front()
            && Some(round) <= confirmed
        {
            self.confirmations.pop_front();
            self.completions.push_back(waiter.completion(error.map_or(Ok(None), Err), None));
        }
    }

    /// A majority has stored another table. Stops the writes that have yet to enter the stream,
    /// unless their hosts may still make them.
    pub(super) fn follow_reservations(&mut self, change: Option<Box<ReservationChange>>) {
        let must_stop = |host: Option<HostId>| {
            let is_preempted =
                host.zip(change.as_ref()).is_some_and(|(host, it)| it.preempts(host));
            is_preempted || !self.snapshots.reservations.lets_write(host)
        };
        let swaps = self.swaps.iter_mut().map(|swap| (Some(swap.host), &mut swap.error));
        let zeroing = self.long_zeroing.iter_mut().filter(|zeroing| zeroing.is_of_a_client());
        for (host, error) in swaps.chain(zeroing.map(|it| (it.host, &mut it.error))) {
            if must_stop(host) {
                error.get_or_insert(RequestError::Reserved);
            }
        }
        self.notices.extend(change.map(Notice::Reserved));
    }
}
