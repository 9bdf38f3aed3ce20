//! All NBD connections of one volume.

use std::io;
use std::os::fd::OwnedFd;

use tercet_fabric::{Bell, Buffer, Poller};
use tercet_protocol::Completion;

use super::Dialect;
use super::connection::Connection;
use crate::Gate;
use crate::roster::{Door, Roster};

#[derive(Debug)]
pub struct Clients {
    roster: Roster<Connection>,
    is_draining: bool,
}

impl Clients {
    pub fn new(volume: &Bell) -> Self {
        Self { roster: Roster::new(Door::Nbd, volume), is_draining: false }
    }

    /// Takes a socket whose handshake is over.
    pub fn add(&mut self, socket: OwnedFd, dialect: Dialect, poller: &Poller) -> io::Result<()> {
        let socket = poller.socket(socket)?;
        self.roster.add(|tickets, bell| Connection::new(tickets, socket, dialect, bell));
        Ok(())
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

    /// From now on, each connection finishes what it has begun and closes.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.roster.wake_all();
    }

    /// Requests that are in flight are carried out, and their answers dropped.
    pub fn close_all(&mut self, closed: &mut impl FnMut(Option<io::Error>)) {
        self.roster.close_where(|_| true, closed);
    }

    pub fn fail_next_flushes(&mut self) {
        self.roster.iter_mut().for_each(|connection| connection.has_lost_writes = true);
    }

    /// `closed` hears of each connection that ends, and of the cause if that was not routine.
    pub fn take_requests(
        &mut self,
        gate: &mut Gate<'_>,
        closed: &mut impl FnMut(Option<io::Error>),
    ) -> bool {
        let take = |connection: &mut Connection, gate: &mut Gate<'_>| {
            connection.take_requests(gate, self.is_draining).map_err(unless_routine)
        };
        self.roster.take_requests(gate, take, closed)
    }

    pub fn complete(&mut self, Completion { ticket, result }: Completion<Buffer>) {
        if let Some((connection, slot)) = self.roster.holder_of(ticket) {
            connection.complete(slot, result);
        }
    }

    pub fn send_replies(&mut self, closed: &mut impl FnMut(Option<io::Error>)) -> bool {
        let send = |connection: &mut Connection| {
            let has_sent = connection.send_replies().map_err(unless_routine)?;
            if connection.is_finished() { Err(None) } else { Ok(has_sent) }
        };
        self.roster.take_turns(send, closed)
    }
}

fn unless_routine(cause: io::Error) -> Option<io::Error> {
    let has_left =
        matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset);
    (!has_left).then_some(cause)
}
