//! The connections of one front door of one volume: whose turn it is, and whose ticket.

use std::io;

use tercet_protocol::Ticket;

use crate::Gate;

/// The most connections to one volume, over all its doors.
pub const CLIENTS_MAX: usize = 256;

const SLOT_BITS: u32 = 17;
const DOOR_SHIFT: u32 = 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Door {
    Nbd,
    Native,
}

impl Door {
    pub fn of(Ticket(ticket): Ticket) -> Self {
        if ticket >> DOOR_SHIFT == Self::Nbd as u64 { Self::Nbd } else { Self::Native }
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

#[derive(Debug)]
pub(crate) struct Roster<C> {
    /// In the order of their tickets.
    connections: Vec<(Tickets, C)>,
    next_tickets: Tickets,
    first_served: usize,
}

impl<C> Roster<C> {
    pub(crate) fn new(door: Door) -> Self {
        let next_tickets = Tickets((door as u64) << DOOR_SHIFT);
        Self { connections: Vec::with_capacity(CLIENTS_MAX), next_tickets, first_served: 0 }
    }

    pub(crate) fn add(&mut self, connect: impl FnOnce(Tickets) -> C) {
        self.connections.push((self.next_tickets, connect(self.next_tickets)));
        self.next_tickets.0 += 1 << SLOT_BITS;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut C> {
        self.connections.iter_mut().map(|(_, connection)| connection)
    }

    /// With the slot, unless the connection has gone.
    pub(crate) fn holder_of(&mut self, Ticket(ticket): Ticket) -> Option<(&mut C, u32)> {
        let slot = ticket % (1 << SLOT_BITS);
        let found = self.connections.binary_search_by_key(&Tickets(ticket - slot), |entry| entry.0);
        Some((&mut self.connections[found.ok()?].1, slot as u32))
    }

    /// Lets each submit its requests. An error closes it, with that cause.
    pub(crate) fn take_turns(
        &mut self,
        gate: &mut Gate<'_>,
        mut take: impl FnMut(&mut C, &mut Gate<'_>) -> Result<bool, Option<io::Error>>,
        closed: &mut impl FnMut(Option<io::Error>),
    ) -> bool {
        let mut worked = false;
        let (count, first) = (self.connections.len(), self.first_served);
        for index in (0..count).map(|step| (first + step) % count) {
            let submitted = gate.traffic.operations;
            match take(&mut self.connections[index].1, gate) {
                Ok(did_work) => worked |= did_work,
                Err(cause) => {
                    self.connections.remove(index);
                    closed(cause);
                    return true;
                }
            }
            // When room is scarce, the last to get some goes to the back of the line.
            if gate.traffic.operations != submitted {
                self.first_served = index + 1;
            }
        }
        worked
    }

    /// Closes those for which `ends` gives an ending, with its cause. Returns whether there were any.
    pub(crate) fn close_where(
        &mut self,
        mut ends: impl FnMut(&mut C) -> Option<Option<io::Error>>,
        closed: &mut impl FnMut(Option<io::Error>),
    ) -> bool {
        let before = self.connections.len();
        self.connections.retain_mut(|(_, connection)| ends(connection).map(&mut *closed).is_none());
        self.connections.len() < before
    }
}
