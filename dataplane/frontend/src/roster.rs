//! The connections of one front door of one volume: whose turn it is, and whose ticket.

use std::io;

use tercet_fabric::{Bell, Rota};
use tercet_protocol::Ticket;

use crate::Gate;

/// The most NBD and native connections to one volume.
pub const CLIENTS_MAX: usize = 256;

const SLOT_BITS: u32 = 17;
const DOOR_SHIFT: u32 = 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    Nbd,
    Native,
    Nvme,
}

impl Door {
    pub const ALL: [Self; 3] = [Self::Nbd, Self::Native, Self::Nvme];

    /// For a ticket that a door has given.
    pub fn of(Ticket(ticket): Ticket) -> Self {
        Self::ALL[(ticket >> DOOR_SHIFT) as usize]
    }
}

/// One connection's share of the tickets. It is never used twice, so a completion cannot reach a
/// later connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tickets(u64);

impl Tickets {
    /// `slot` is below 2^17.
    pub(crate) fn of(self, slot: u32) -> Ticket {
        Ticket(self.0 | u64::from(slot))
    }
}

/// Whether a connection did anything; or that it has ended, with a cause unless that was routine.
pub(crate) type Turn = Result<bool, Option<io::Error>>;

#[derive(Debug)]
struct Entry<C> {
    tickets: Tickets,
    connection: C,
    has_ended: bool,
}

#[derive(Debug)]
pub(crate) struct Roster<C> {
    /// In the order of their tickets.
    entries: Rota<Entry<C>>,
    next_tickets: Tickets,
}

impl<C> Roster<C> {
    pub(crate) fn new(door: Door, volume: &Bell) -> Self {
        Self { entries: Rota::new(volume), next_tickets: Tickets((door as u64) << DOOR_SHIFT) }
    }

    pub(crate) fn add(&mut self, connect: impl FnOnce(Tickets, &Bell) -> C) {
        let tickets = self.next_tickets;
        self.entries.add(|bell| Entry {
            tickets,
            connection: connect(tickets, bell),
            has_ended: false,
        });
        self.next_tickets.0 += 1 << SLOT_BITS;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Only then may a turn be skipped. An empty roster too needs one before its volume can rest.
    pub(crate) fn all_rest(&self) -> bool {
        self.entries.all_rest()
    }

    pub(crate) fn wake_all(&mut self) {
        self.entries.wake_all();
    }

    /// Wakes them all.
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut C> {
        self.entries.iter_mut().map(|entry| &mut entry.connection)
    }

    #[cfg(feature = "verbs")]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &C> {
        self.entries.iter().map(|entry| &entry.connection)
    }

    pub(crate) fn find(&mut self, matches: impl Fn(&C) -> bool) -> Option<&mut C> {
        self.entries.find(|entry| matches(&entry.connection)).map(|entry| &mut entry.connection)
    }

    pub(crate) fn remove(&mut self, matches: impl Fn(&C) -> bool) -> Option<C> {
        self.entries.remove(|entry| matches(&entry.connection)).map(|entry| entry.connection)
    }

    /// With the slot, unless the connection has gone.
    pub(crate) fn holder_of(&mut self, Ticket(ticket): Ticket) -> Option<(&mut C, u32)> {
        let slot = ticket % (1 << SLOT_BITS);
        let entry = self.entries.search(|entry| entry.tickets.cmp(&Tickets(ticket - slot)))?;
        Some((&mut entry.connection, slot as u32))
    }

    /// For those that are awake.
    pub(crate) fn take_turns(
        &mut self,
        mut turn: impl FnMut(&mut C) -> Turn,
        closed: &mut impl FnMut(Option<io::Error>),
    ) -> bool {
        let mut has_endings = false;
        let worked = self.entries.take_turns(|entry| {
            turn(&mut entry.connection).unwrap_or_else(|cause| {
                closed(cause);
                (entry.has_ended, has_endings) = (true, true);
                true
            })
        });
        if has_endings {
            self.entries.retain(|entry| !entry.has_ended);
        }
        worked
    }

    /// When room is scarce, the last to get some goes to the back of the line.
    pub(crate) fn take_requests(
        &mut self,
        gate: &mut Gate<'_>,
        mut take: impl FnMut(&mut C, &mut Gate<'_>) -> Turn,
        closed: &mut impl FnMut(Option<io::Error>),
    ) -> bool {
        let (mut place, mut last_served) = (0, 0);
        let turn = |connection: &mut C| {
            let submitted = gate.traffic.operations.get();
            let outcome = take(connection, gate);
            place += 1;
            if gate.traffic.operations.get() != submitted {
                last_served = place;
            }
            outcome
        };
        let worked = self.take_turns(turn, closed);
        if last_served > 0 {
            self.entries.rotate(last_served);
        }
        worked
    }

    pub(crate) fn close_where(
        &mut self,
        mut ends: impl FnMut(&C) -> bool,
        closed: &mut impl FnMut(Option<io::Error>),
    ) {
        self.entries.retain(|entry| ends(&entry.connection).then(|| closed(None)).is_none());
    }

    /// Rests those that are idle and quiet. Returns whether all rest.
    pub(crate) fn rest_idle(&mut self, is_quiet: impl Fn(&C) -> bool) -> bool {
        self.entries.rest_idle(|entry| is_quiet(&entry.connection).then_some(u64::MAX));
        self.all_rest()
    }

    pub(crate) fn awake_count(&self) -> usize {
        self.entries.awake_count()
    }
}
