//! A change of members that the cluster has ordered, as a volume's record holds it.

use std::fmt;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tercet_protocol::{MEMBERS_MAX, ReplicaId, RunId};

use super::VolumeRecord;
use crate::config::ReplicaAddress;
use crate::rpc::History;
use crate::support::refusal::require;

/// Adds a copy, removes one, or does both in that order. The volume's relay carries it out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Move {
    pub purpose: Purpose,
    pub from: Option<ReplicaAddress>,
    pub to: Option<Destination>,
    pub stage: Stage,
    /// The hosts to which earlier tries have failed.
    pub failed_hosts: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Purpose {
    Rebuild,
    Refill,
    Drain,
    /// The volume has more copies than it should, or fewer.
    Count,
    Rebalance,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Destination {
    /// `None` for a copy that an operator has placed by address.
    pub host: Option<String>,
    pub address: ReplicaAddress,
    /// No other directory gets the copy, such as the one under a disk that is not mounted.
    pub disk: RunId,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    Ordered,
    /// The record has it as `joining` and `leaving`.
    Begun {
        joiner: Option<ReplicaId>,
        /// The volume's history at the move's start, and once the leaver has left, at that moment.
        history: Option<History>,
    },
    Failed(String),
}

/// A former member's copy that the cluster is to delete.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cleanup {
    pub host: String,
    /// Later epochs push the copy's own out of the members' lineage, so it is kept here.
    pub history: Option<History>,
    /// The deletion of this replica has been ordered, so it never rejoins.
    pub condemned: Option<ReplicaId>,
    /// Why only an operator may delete it.
    pub kept_because: Option<String>,
}

impl Cleanup {
    pub(super) fn new(host: String, history: Option<History>) -> Self {
        Self { host, history, condemned: None, kept_because: None }
    }
}

impl Move {
    pub(crate) fn new(
        purpose: Purpose,
        from: Option<ReplicaAddress>,
        to: Option<Destination>,
    ) -> Self {
        Self { purpose, from, to, stage: Stage::Ordered, failed_hosts: Vec::new() }
    }

    pub(crate) fn target_host(&self) -> Option<&str> {
        self.to.as_ref()?.host.as_deref()
    }
}

impl fmt::Display for Purpose {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Rebuild => "rebuild",
            Self::Refill => "refill",
            Self::Drain => "drain",
            Self::Count => "change of the number of copies",
            Self::Rebalance => "rebalance",
        })
    }
}

impl VolumeRecord {
    /// The move that is ordered or under way.
    pub(crate) fn open_move(&self) -> Option<&Move> {
        self.last_move.as_deref().filter(|order| match order.stage {
            Stage::Ordered => true,
            Stage::Begun { .. } => self.is_changing_members(),
            Stage::Failed(_) => false,
        })
    }

    /// The last move, if it has failed, and why.
    pub(crate) fn failed_move(&self) -> Option<(&Move, &str)> {
        let order = self.last_move.as_deref()?;
        if let Stage::Failed(cause) = &order.stage { Some((order, cause)) } else { None }
    }

    /// Whether the cluster may order a move.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.is_active() && !self.is_changing_members() && self.open_move().is_none()
    }

    /// Fails unless a change of members may begin. Without an `order`, an operator has asked for it.
    pub(crate) fn check_change(
        &self,
        order: Option<&Move>,
        joiner: Option<ReplicaId>,
    ) -> Result<()> {
        require!(!self.is_changing_members(), Busy, "another change of members has just begun");
        require!(order.is_none() || self.open_move() == order, Conflict, "the order has changed");
        require!(
            joiner.is_none() || self.cleanups().all(|(_, cleanup)| cleanup.condemned != joiner),
            ReplicaOccupied,
            "that address holds a former member which is being deleted, and never rejoins; wait for \
             that, or remove its files"
        );
        Ok(())
    }

    pub(crate) fn cleanups(&self) -> impl Iterator<Item = (&ReplicaAddress, &Cleanup)> {
        self.spare_copies.iter().filter_map(|copy| Some((&copy.address, copy.cleanup.as_deref()?)))
    }

    /// Call just before [`begin_change`](Self::begin_change).
    pub(crate) fn begin_move(&mut self, joiner: Option<ReplicaId>, history: Option<History>) {
        if let Some(order) = &mut self.last_move {
            order.stage = Stage::Begun { joiner, history };
        }
    }

    /// Call just before [`finish_leave`](Self::finish_leave), with a history from after the removal. The
    /// volume may have gone back in time during the move, so the earlier one cannot vouch for the leaver.
    pub(crate) fn note_history(&mut self, newest: Option<History>) {
        if let Some(Stage::Begun { history, .. }) = self.last_move.as_mut().map(|it| &mut it.stage)
        {
            *history = newest;
        }
    }

    /// For a member that the record does not list.
    pub(crate) fn begin_removing_stray(&mut self, id: ReplicaId) {
        // The volume may have gone back to before a move, so what was noted then proves nothing.
        let cleanups = self.spare_copies.iter_mut().flat_map(|copy| &mut copy.cleanup);
        cleanups.for_each(|cleanup| cleanup.history = None);
        self.last_move = Some(Move::new(Purpose::Count, None, None).into());
        self.begin_move(None, None);
        self.begin_change(None, Some(id));
    }

    /// Stops waiting for the open move's target, and returns whether the move has failed. It has not if
    /// an earlier relay made the target one of the `members`, and stopped before it could write that down.
    pub(crate) fn end_move(&mut self, members: &[ReplicaId], cause: &str) -> bool {
        match self.open_move().map(|order| &order.stage) {
            Some(&Stage::Begun { joiner: Some(id), .. }) if members.contains(&id) => {
                self.finish_join(Some(id));
            }
            Some(Stage::Begun { .. }) => self.give_up_join(cause),
            _ => self.fail_move(cause),
        }
        self.failed_move().is_some()
    }

    fn fail_move(&mut self, cause: &str) {
        if let Some(order) = &mut self.last_move {
            order.stage = Stage::Failed(cause.into());
        }
    }

    /// Ends a change whose newcomer has not become a member.
    pub(crate) fn give_up_join(&mut self, cause: &str) {
        let Some(address) = self.joining.clone() else { return };
        // In a refill, the address is still the old member's.
        if self.leaving.is_none() || self.id_at(&address) != self.leaving {
            self.retire_address(&address);
        }
        (self.joining, self.leaving) = (None, None);
        self.member_changes += 1;
        self.fail_move(cause);
    }

    /// Ends a change whose leaver cannot go.
    pub(crate) fn keep_leaver(&mut self, cause: &str) {
        self.leaving = None;
        match self.last_move {
            Some(_) => self.fail_move(cause),
            None => self.note_step(),
        }
    }

    /// Forgets the copies that are left on a host which the cluster no longer has.
    pub(crate) fn forget_leftovers_on(&mut self, host: &str) {
        self.spare_copies.retain(|copy| copy.cleanup.as_ref().is_none_or(|it| it.host != host));
    }

    /// Looks for each placed copy at its host's present address. Replicas count by their ids, so a
    /// wrong address can do no harm.
    pub(crate) fn follow_hosts(&mut self, address_of: impl Fn(&str) -> Option<ReplicaAddress>) {
        let mut new = self.clone();
        let members = self.replicas.iter().map(|it| (&it.address, it.host.as_deref()));
        let leftovers = self.cleanups().map(|(address, it)| (address, Some(it.host.as_str())));
        let changes: Vec<_> = (members.chain(leftovers))
            .filter_map(|(old, host)| Some((old, address_of(host?)?)))
            .collect();
        let order = new.last_move.iter_mut().flat_map(|order| {
            order.from.iter_mut().chain(order.to.iter_mut().map(|to| &mut to.address))
        });
        let members = new.replicas.iter_mut().map(|replica| &mut replica.address);
        let spares = new.spare_copies.iter_mut().map(|copy| &mut copy.address);
        for address in members.chain(spares).chain(order).chain(&mut new.joining) {
            if let Some((_, present)) = changes.iter().find(|(old, _)| *old == address) {
                address.clone_from(present);
            }
        }
        // A host has one copy of a volume, so what was left there has become the member.
        let is_member =
            |it: &Cleanup| self.replicas.iter().any(|own| own.host.as_ref() == Some(&it.host));
        new.spare_copies.retain(|copy| !copy.cleanup.as_deref().is_some_and(is_member));
        let all = || new.addresses().chain(new.spare_copies.iter().map(|copy| &copy.address));
        if all().all(|address| all().filter(|other| *other == address).count() == 1) {
            *self = new;
        }
    }

    /// The host on which the open move puts a copy at this address.
    pub(super) fn host_ordered_at(&self, address: &ReplicaAddress) -> Option<String> {
        let to = self.open_move()?.to.as_ref()?;
        to.host.clone().filter(|_| to.address == *address)
    }

    /// What becomes of a copy on this host that the open move leaves behind.
    pub(super) fn cleanup_on(&self, host: Option<String>) -> Option<Box<Cleanup>> {
        let history = match &self.last_move.as_ref()?.stage {
            Stage::Ordered => None,
            Stage::Begun { history, .. } => history.clone(),
            Stage::Failed(_) => return None,
        };
        Some(Cleanup::new(host?, history).into())
    }

    /// Call after each step of a change of members. The cluster never undoes what an operator has
    /// done, so after a command it keeps as many copies as there then are.
    pub(super) fn note_step(&mut self) {
        self.member_changes += 1;
        if !self.is_changing_members() && self.last_move.take().is_none() {
            self.copies = self.copies.map(|_| self.replicas.len().min(MEMBERS_MAX));
        }
    }
}

#[cfg(test)]
mod tests {
    use tercet_protocol::VolumeId;

    use super::*;
    use crate::catalog::{Origin, Settings};
    use crate::rpc::Identity;

    fn address(host: u8) -> ReplicaAddress {
        format!("tcp:h{host}:1").parse().unwrap()
    }

    fn id(host: u8) -> ReplicaId {
        ReplicaId([host; 16])
    }

    /// A volume on h1 and h2, whose copy on h1 has begun to move to this host.
    fn moving_to(host: u8) -> VolumeRecord {
        let identity = Identity { id: VolumeId([1; 16]), size_bytes: 512 };
        let (name, addresses) = ("db".parse().unwrap(), [1, 2].map(address));
        let mut record =
            VolumeRecord::new(identity, name, Origin::Command, &addresses, Settings::default());
        for (replica, host) in record.replicas.iter_mut().zip(1..) {
            (replica.id, replica.host) = (Some(id(host)), Some(format!("h{host}")));
        }
        let to = Destination {
            host: Some(format!("h{host}")),
            address: address(host),
            disk: RunId::default(),
        };
        record.last_move = Some(Move::new(Purpose::Drain, Some(address(1)), Some(to)).into());
        record.copies = Some(2);
        record.begin_move(Some(id(9)), None);
        record.begin_change(Some(&address(host)), Some(id(1)));
        record
    }

    #[test]
    fn a_target_that_was_admitted_is_not_given_up_and_a_condemned_id_never_rejoins() {
        let mut record = moving_to(3);
        assert!(!record.end_move(&[1, 2, 9].map(id), "no answer"));
        record.finish_leave();
        assert!(record.is_at_rest() && record.addresses().cloned().eq([2, 3].map(address)));
        record.check_change(None, Some(id(1))).unwrap();
        record.spare_copies[0].cleanup.as_mut().unwrap().condemned = Some(id(1));
        record.check_change(None, Some(id(1))).unwrap_err();
        record.check_change(None, Some(id(4))).unwrap();
    }

    #[test]
    fn a_move_that_is_given_up_leaves_the_members_and_their_addresses() {
        for (target, leftovers) in [(3, 1), (1, 0)] {
            let mut record = moving_to(target);
            assert!(record.end_move(&[1, 2].map(id), "no answer") && record.is_at_rest());
            assert!(record.addresses().cloned().eq([1, 2].map(address)));
            assert_eq!((record.copies, record.cleanups().count()), (Some(2), leftovers));
        }
    }
}
