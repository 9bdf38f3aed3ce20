//! The native front door: requests as the fabric's own messages.

mod connection;

use std::io;

use tercet_fabric::{Bell, Buffer, Endpoint, Error, Pool};
use tercet_native::{Caller, Epochs, HEARTBEAT};
use tercet_protocol::{Completion, Instant};

use crate::Gate;
use crate::roster::{Door, Roster};
use connection::Connection;

/// All native connections of one volume.
#[derive(Debug)]
pub struct Clients {
    roster: Roster<Connection>,
    /// Goes out with every answer.
    pub epochs: Epochs,
    pub is_serving: bool,
    next_heartbeat: Instant,
    is_draining: bool,
}

impl Clients {
    pub fn new(volume: &Bell) -> Self {
        Self {
            roster: Roster::new(Door::Native, volume),
            epochs: Epochs::default(),
            is_serving: false,
            next_heartbeat: Instant(0),
            is_draining: false,
        }
    }

    /// `own` is the connection's pool: what its peer can hold up, and all that it can read.
    pub fn add(
        &mut self,
        caller: Caller,
        endpoint: Endpoint,
        own: Pool,
        closed: &mut impl FnMut(Option<io::Error>),
    ) {
        let is_twin = |other: &Connection| other.caller.client == caller.client;
        if self
            .roster
            .iter_mut()
            .any(|other| is_twin(other) && other.caller.attempt > caller.attempt)
        {
            return closed(None);
        }
        self.roster.close_where(is_twin, closed);
        self.roster.add(|tickets, bell| Connection::new(tickets, caller, endpoint, own, bell));
    }

    pub fn is_empty(&self) -> bool {
        self.roster.is_empty()
    }

    /// Returns whether all connections rest.
    pub fn rest_idle(&mut self) -> bool {
        self.roster.rest_idle(Connection::is_quiet)
    }

    pub fn awake_count(&self) -> usize {
        self.roster.awake_count()
    }

    /// From now on, each connection answers what it has submitted and closes.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.roster.wake_all();
    }

    /// Their clients send again what was unanswered, here or elsewhere.
    pub fn close_all(&mut self, closed: &mut impl FnMut(Option<io::Error>)) {
        self.roster.close_where(|_| true, closed);
    }

    pub fn deadline(&self) -> Option<Instant> {
        (!self.is_empty()).then_some(self.next_heartbeat)
    }

    /// `closed` hears of each connection that ends, and of the cause if that was not routine.
    pub fn take_requests(
        &mut self,
        now: Instant,
        gate: &mut Gate<'_>,
        closed: &mut impl FnMut(Option<io::Error>),
    ) -> bool {
        if self.next_heartbeat <= now {
            self.next_heartbeat = now.next_multiple_of(HEARTBEAT);
            self.roster.iter_mut().for_each(|connection| connection.owes_heartbeat = true);
        }
        let take = |connection: &mut Connection, gate: &mut Gate<'_>| {
            connection.take_requests(gate).map_err(unless_routine)
        };
        !self.is_draining && self.roster.take_requests(gate, take, closed)
    }

    pub fn complete(&mut self, Completion { ticket, result, .. }: Completion<Buffer>) {
        if let Some((connection, slot)) = self.roster.holder_of(ticket) {
            connection.complete(slot as usize, result, self.epochs);
        }
    }

    pub fn send_replies(&mut self, closed: &mut impl FnMut(Option<io::Error>)) -> bool {
        let send = |connection: &mut Connection| {
            let has_sent = connection.send_replies(self.is_serving).map_err(unless_routine)?;
            if self.is_draining && connection.is_finished() { Err(None) } else { Ok(has_sent) }
        };
        self.roster.take_turns(send, closed)
    }
}

fn unless_routine(error: Error) -> Option<io::Error> {
    (!matches!(error, Error::Closed)).then(|| io::Error::other(error))
}
