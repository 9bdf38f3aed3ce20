//! Compare-and-write: locks a range, compares it as a read would, and writes if it was equal.
//!
//! Only this relay's stream can come between the two. A write in a later relay's epoch makes this
//! relay drop all that it has not answered.

use super::Relay;
use crate::request::Waiter;
use crate::{Completion, HostId, Mode, Request, RequestError, RequestKind, Tag};

/// The most that one volume has in flight.
pub(super) const SWAPS_MAX: usize = 32;

/// The tags of their comparisons. Those of a rollback lie below.
pub(super) const FIRST_SWAP: Tag = Tag(Tag::FIRST_RESERVED.0 + (1 << u32::BITS));

#[derive(Debug)]
pub struct CompareAndWrite<P> {
    pub offset: u64,
    pub expected: P,
    /// As long as `expected`, and at most a chunk.
    pub payload: P,
    pub fua: bool,
}

#[derive(Debug)]
pub(super) struct Swap<P> {
    pub host: HostId,
    waiter: Waiter,
    /// While that is under way. It then has the request's ticket.
    pub comparison: Option<Tag>,
    payload: P,
    fua: bool,
    pub error: Option<RequestError>,
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// Ask before each write and zeroing. While this holds, it must wait.
    #[inline]
    pub fn is_locked(&self, offset: u64, length: u32) -> bool {
        self.swaps.iter().any(|Swap { waiter: Waiter { submission: locked, .. }, .. }| {
            locked.offset < offset + u64::from(length)
                && offset < locked.offset + u64::from(locked.length)
        })
    }

    /// A compare-and-write needs this beside all that a write needs.
    pub fn has_room_to_swap(&self) -> bool {
        self.swaps.len() < SWAPS_MAX && self.has_room_for_read()
    }

    /// Completes as a write does, or with [`RequestError::Miscompare`].
    ///
    /// # Panics
    /// As [`submit`](Self::submit) does.
    #[cold]
    pub fn compare_and_write(&mut self, host: HostId, tag: Tag, request: CompareAndWrite<P>) {
        let CompareAndWrite { offset, expected, payload, fua } = request;
        assert!(self.has_room_to_swap() && expected.as_ref().len() == payload.as_ref().len());
        if self.agreed_mode() != Some(Mode::Writable)
            || !self.snapshots.reservations.lets_write(Some(host))
        {
            // That is refused, for the same cause.
            return self.submit_as(Some(host), tag, Request::Write { offset, payload, fua });
        }
        let is_free = |tag: &Tag| self.swaps.iter().all(|swap| swap.comparison != Some(*tag));
        let own = (FIRST_SWAP.0..).map(Tag).find(is_free).expect("there are few");
        let waiter = self.waiter(tag, RequestKind::Write, offset, payload.as_ref().len() as u32);
        let comparison = Request::Compare { snapshot: None, offset, expected };
        self.submit_in_any_mode(Some(host), own, comparison);
        self.swaps.push(Swap { host, waiter, comparison: Some(own), payload, fua, error: None });
        self.has_steps = true;
    }

    pub(super) fn finish_comparison(&mut self, Completion { tag, result, .. }: Completion<P>) {
        let swap = self.swaps.iter_mut().find(|swap| swap.comparison == Some(tag));
        let swap = swap.expect("it outlasts its comparison");
        (swap.comparison, swap.error) = (None, swap.error.or(result.err()));
        self.tickets_out += 1;
        self.end_failed_swaps();
    }

    pub(super) fn fail_swaps(&mut self, error: RequestError) {
        self.swaps.iter_mut().for_each(|swap| swap.error = Some(error));
        self.end_failed_swaps();
    }

    fn end_failed_swaps(&mut self) -> bool {
        let before = self.swaps.len();
        self.swaps.retain(|swap| {
            let error = swap.error.filter(|_| swap.comparison.is_none());
            self.completions.extend(error.map(|error| swap.waiter.failure(error)));
            error.is_none()
        });
        self.swaps.len() < before
    }

    /// Writes for those that have found their range equal.
    pub(super) fn drive_swaps(&mut self) -> bool {
        let mut worked = self.end_failed_swaps();
        while let Some(index) = self.swaps.iter().position(|swap| swap.comparison.is_none()) {
            let Waiter { tag, submission } = self.swaps[index].waiter;
            let has_space = self.has_space_for(submission.offset, submission.length);
            let is_asking = self.is_asking_about_space();
            // The write takes the request's own ticket.
            self.tickets_out -= 1;
            match has_space {
                Ok(true) if self.has_room_for_write() => {
                    let Swap { host, payload, fua, .. } = self.swaps.remove(index);
                    let write = Request::Write { offset: submission.offset, payload, fua };
                    self.submit_in_any_mode(Some(host), tag, write);
                }
                Ok(has_space) if has_space || is_asking => {
                    self.tickets_out += 1;
                    if has_space {
                        self.note_full(false);
                    }
                    break;
                }
                // To wait for space with the lock would hold up the trims that free some.
                _ => {
                    self.tickets_out += 1;
                    self.swaps[index].error = Some(RequestError::NoSpace);
                    self.end_failed_swaps();
                }
            }
            worked = true;
        }
        worked
    }
}
