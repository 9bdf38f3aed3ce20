//! What hosts do with reservations and compare-and-write, and how each answer is judged.

use std::collections::{BTreeMap, BTreeSet};

use tercet_protocol::ReservationAction::{Acquire, Preempt, Register};
use tercet_protocol::ReservationType::WriteExclusiveRegistrantsOnly;
use tercet_protocol::{
    CompareAndWrite, Epoch, HostId, Relay, Request, RequestError, ReservationCommand, Tag,
};

use crate::context::{Context, Payload, SECTOR, Value, encode};
use crate::oracle::{Client, Invocation};
use crate::relay_host::Action;
use crate::world::Judge;

/// The host that all other actions come from.
pub(crate) const OWNER: HostId = HostId([0xff; 16]);
pub(crate) const OWNER_KEY: u64 = 1;
pub(crate) const RIVAL_KEY: u64 = 2;

#[derive(Clone, Copy, Debug)]
pub(crate) enum HostAction {
    Reserve(ReservationCommand),
    /// The owner registers and reserves. Then new rivals register, and it preempts each.
    NextStep,
    Report,
    /// A write of this sector by the last rival that has tried to register.
    RivalWrite(usize),
    /// A compare-and-write of this sector, which expects the last value that was answered there.
    Swap(usize),
}

/// A relay's epoch, and its count of rollbacks. While those stay, no sector has a value twice.
type Era = (Epoch, u32);

#[derive(Default)]
pub(crate) struct Hosts {
    rival: HostId,
    /// No rival registers twice, so these are shut out for good.
    preempted: BTreeSet<HostId>,
    /// By tag: whom each preemption is for.
    preemptions: BTreeMap<u64, HostId>,
    /// The tags of the writes that began after their host's preemption was answered.
    forbidden: BTreeSet<u64>,
    last_answered: BTreeMap<usize, Value>,
    /// By tag: what each compare-and-write expects.
    swaps: BTreeMap<u64, (Value, Era)>,
    replaced: BTreeSet<(usize, Value, Era)>,
}

fn era_of(relay: &Relay<Payload>, client: Client) -> Era {
    (client.epoch, relay.snapshots().rollbacks)
}

fn next_step(relay: &Relay<Payload>, hosts: &mut Hosts, tag: Tag) -> ReservationCommand {
    let (reservations, kind) = (&relay.snapshots().reservations, WriteExclusiveRegistrantsOnly);
    let (host, action) = match reservations.registrants[..] {
        [] => (OWNER, Register { new_key: OWNER_KEY }),
        _ if reservations.held.is_none() => (OWNER, Acquire { key: OWNER_KEY, kind }),
        [_] => {
            hosts.rival = HostId(u128::from(tag.0).to_le_bytes());
            (hosts.rival, Register { new_key: RIVAL_KEY })
        }
        [.., rival] => {
            hosts.preemptions.insert(tag.0, rival.host);
            (OWNER, Preempt { key: OWNER_KEY, victim_key: RIVAL_KEY, kind })
        }
    };
    ReservationCommand::new(host, action)
}

impl HostAction {
    /// The sector that it may write.
    pub(crate) fn sector(self) -> Option<usize> {
        if let Self::RivalWrite(sector) | Self::Swap(sector) = self { Some(sector) } else { None }
    }

    /// Returns the action that it is judged as. `None` if the relay would not take it.
    pub(crate) fn submit(
        self,
        (relay, client): (&mut Relay<Payload>, Client),
        judge: &mut Judge,
        tag: Tag,
    ) -> Option<(Action, Invocation)> {
        let (hosts, payload, fua) = (&mut judge.hosts, encode(&[tag.0]), false);
        let offset = (self.sector().unwrap_or(0) * SECTOR) as u64;
        match self {
            Self::Reserve(_) | Self::NextStep if !relay.can_change_table() => return None,
            Self::Reserve(command) => relay.reserve(tag, command).ok()?,
            Self::NextStep => relay.reserve(tag, next_step(relay, hosts, tag)).ok()?,
            Self::Report => relay.confirm_reservations(tag),
            Self::RivalWrite(_) => {
                hosts.forbidden.extend(hosts.preempted.contains(&hosts.rival).then_some(tag.0));
                relay.submit_as(Some(hosts.rival), tag, Request::Write { offset, payload, fua });
            }
            Self::Swap(sector) => {
                let value = hosts.last_answered.get(&sector).copied().unwrap_or(0);
                hosts.swaps.insert(tag.0, (value, era_of(relay, client)));
                let expected = encode(&[value]);
                let request = CompareAndWrite { offset, expected, payload, fua };
                relay.compare_and_write(OWNER, tag, request);
            }
        }
        Some(match self.sector().map(|sector| sector..sector + 1) {
            Some(sectors) => {
                let invocation = judge.oracle.invoke_write(client, sectors.clone(), tag.0);
                (Action::Write { sectors, fua }, invocation)
            }
            None => (Action::Host(self), judge.oracle.invoke(0..0)),
        })
    }
}

impl Judge {
    /// For every answer, before the oracle learns of it.
    pub(crate) fn see_host_answer(
        &mut self,
        (context, relay, client): (&Context, &Relay<Payload>, Client),
        (Tag(tag), action, invocation): (Tag, &Action, &Invocation),
        error: Option<RequestError>,
    ) {
        let hosts = &mut self.hosts;
        let (victim, swap) = (hosts.preemptions.remove(&tag), hosts.swaps.remove(&tag));
        if hosts.forbidden.remove(&tag) {
            assert!(error.is_some() || self.snapshots.may_be_gone, "a preempted host has written");
            context.reach("a preempted host tried to write");
        }
        match (action, error) {
            (_, Some(RequestError::Miscompare)) => context.reach("a comparison failed"),
            (Action::Host(_), None) => hosts.preempted.extend(victim),
            (Action::Write { sectors, .. }, None) => {
                hosts.last_answered.extend(sectors.clone().map(|sector| (sector, tag)));
                let is_judged = |&(_, era): &(Value, Era)| {
                    era == era_of(relay, client) && self.excused >> sectors.start & 1 == 0
                };
                if let Some((expected, era)) = swap.filter(is_judged) {
                    let is_first = hosts.replaced.insert((sectors.start, expected, era));
                    assert!(is_first || expected == 0, "two have replaced {expected}");
                    self.oracle.read(invocation, client.epoch, &[expected]);
                    context.reach("a compare-and-write was judged");
                }
            }
            _ => {}
        }
    }
}
