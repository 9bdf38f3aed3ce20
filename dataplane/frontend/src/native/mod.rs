//! The native front end: requests as the fabric's own messages.

mod connection;

use std::io;

use tercet_fabric::{Endpoint, Error};
use tercet_memory::{Buffer, Pool};
use tercet_native::{Caller, Epochs, HEARTBEAT};
use tercet_protocol::{Completion, Instant};
use tercet_scheduler::WakeFlag;

use crate::Admission;
use crate::connection_table::{ConnectionTable, FrontendKind};
use connection::Connection;

/// All native connections of one volume.
#[derive(Debug)]
pub struct Clients {
    connection_table: ConnectionTable<Connection>,
    /// Goes out with every answer.
    pub epochs: Epochs,
    pub is_serving: bool,
    next_heartbeat: Instant,
    is_draining: bool,
}

impl Clients {
    pub fn new(volume: &WakeFlag) -> Self {
        Self {
            connection_table: ConnectionTable::new(FrontendKind::Native, volume),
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
            .connection_table
            .iter_mut()
            .any(|other| is_twin(other) && other.caller.attempt > caller.attempt)
        {
            return closed(None);
        }
        self.connection_table.close_where(is_twin, closed);
        self.connection_table
            .add(|tags, wake_flag| Connection::new(tags, caller, endpoint, own, wake_flag));
    }

    pub fn is_empty(&self) -> bool {
        self.connection_table.is_empty()
    }

    /// Returns whether all connections are parked.
    pub fn park_idle(&mut self) -> bool {
        self.connection_table.park_idle(Connection::is_quiet)
    }

    pub fn awake_count(&self) -> usize {
        self.connection_table.awake_count()
    }

    /// From now on, each connection answers what it has submitted and closes.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.connection_table.wake_all();
    }

    /// Their clients send again what was unanswered, here or elsewhere.
    pub fn close_all(&mut self, closed: &mut impl FnMut(Option<io::Error>)) {
        self.connection_table.close_where(|_| true, closed);
    }

    pub fn deadline(&self) -> Option<Instant> {
        (!self.is_empty()).then_some(self.next_heartbeat)
    }

    /// `closed` hears of each connection that ends, and of the cause if that was not routine.
    pub fn take_requests(
        &mut self,
        now: Instant,
        admission: &mut Admission<'_>,
        closed: &mut impl FnMut(Option<io::Error>),
    ) -> bool {
        if self.next_heartbeat <= now {
            self.next_heartbeat = now.next_multiple_of(HEARTBEAT);
            self.connection_table
                .iter_mut()
                .for_each(|connection| connection.owes_heartbeat = true);
        }
        let take = |connection: &mut Connection, admission: &mut Admission<'_>| {
            connection.take_requests(admission).map_err(unless_routine)
        };
        !self.is_draining && self.connection_table.take_requests(admission, take, closed)
    }

    pub fn complete(&mut self, Completion { tag, result, .. }: Completion<Buffer>) {
        if let Some((connection, slot)) = self.connection_table.holder_of(tag) {
            connection.complete(slot as usize, result, self.epochs);
        }
    }

    pub fn send_replies(&mut self, closed: &mut impl FnMut(Option<io::Error>)) -> bool {
        let send = |connection: &mut Connection| {
            let has_sent = connection.send_replies(self.is_serving).map_err(unless_routine)?;
            if self.is_draining && connection.is_finished() { Err(None) } else { Ok(has_sent) }
        };
        self.connection_table.take_turns(send, closed)
    }
}

fn unless_routine(error: Error) -> Option<io::Error> {
    (!matches!(error, Error::Closed)).then(|| io::Error::other(error))
}
