//! Who counts. The list changes by one member at a time, so any two majorities in a row overlap.

use super::window::Change;
use super::{Phase, Relay};
use crate::request::Waiter;
use crate::{MEMBERS_MAX, ReplicaId, RequestError, Seq, Tag};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemberChange {
    /// The replica on this link, which [`Relay::nominate`] has had repaired.
    Add(usize),
    Remove(ReplicaId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MemberError {
    #[error("the volume is not serving, or is busy with an earlier change or a full window")]
    NotNow,
    #[error("the replica is not repaired yet")]
    NotCurrent,
    #[error("the list already is as asked")]
    NoChange,
    #[error("a volume has at most {MEMBERS_MAX} members")]
    TooMany,
    #[error("too few current members would remain for a majority")]
    NoMajority,
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// Empty until a replica has reported.
    pub fn members(&self) -> &[ReplicaId] {
        &self.members
    }

    /// Has the replica on this link repaired, and kept current, though it is no member.
    pub fn nominate(&mut self, link: usize) {
        self.links[link].is_candidate = true;
        self.review();
    }

    /// The tag completes once a majority of the new list has stored it. If a recovery comes
    /// first it fails, and [`members`](Self::members) says whether the change took effect.
    pub fn change_members(&mut self, tag: Tag, change: MemberChange) -> Result<(), MemberError> {
        // Until a majority holds this epoch, an older epoch's change could still surface.
        let is_settled =
            self.phase == Phase::Leading && self.durable >= Some(self.members_changed_at);
        if !is_settled
            || !self.has_majority()
            || self.failing.is_some()
            || !self.has_room_for_write()
        {
            return Err(MemberError::NotNow);
        }
        let mut members = self.members.clone();
        match change {
            MemberChange::Add(link) if self.links[link].is_member => {
                return Err(MemberError::NoChange);
            }
            MemberChange::Add(link) => {
                let link = &self.links[link];
                let replica =
                    link.replica.filter(|_| link.is_current()).ok_or(MemberError::NotCurrent)?;
                members.try_push(replica).map_err(|_| MemberError::TooMany)?;
            }
            MemberChange::Remove(replica) => {
                let index = members.iter().position(|&member| member == replica);
                members.remove(index.ok_or(MemberError::NoChange)?);
            }
        }
        let current = self.count(|link| {
            link.is_current() && link.replica.is_some_and(|id| members.contains(&id))
        });
        if current <= members.len() / 2 {
            return Err(MemberError::NoMajority);
        }
        self.members.clone_from(&members);
        self.mark_members();
        self.tickets_out += 1;
        self.append(tag, 0, 0, Change::Members(Box::new(members)), true);
        self.members_changed_at = self.window.head();
        self.member_ticket = Some(tag);
        self.review();
        Ok(())
    }

    pub(super) fn mark_members(&mut self) {
        for link in &mut self.links {
            link.is_member = link.replica.is_some_and(|id| self.members.contains(&id));
            link.is_candidate &= !link.is_member;
        }
    }

    pub(super) fn abandon_member_change(&mut self) {
        if let Some(tag) = self.member_ticket.take() {
            self.abandon_ticket(self.members_changed_at, tag);
        }
    }

    /// Fails the change at this place in the stream, unless it has completed.
    pub(super) fn abandon_ticket(&mut self, place: Seq, ticket: Tag) {
        let is_it = |&(seq, Waiter { tag, .. }): &_| (seq, tag) == (place, ticket);
        let index = self.flush_waiters.iter().position(is_it);
        if let Some((_, waiter)) = index.and_then(|index| self.flush_waiters.remove(index)) {
            self.completions.push_back(waiter.failure(RequestError::NoQuorum));
        }
    }

    pub(super) fn list_members(&self) -> String {
        self.members.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }
}
