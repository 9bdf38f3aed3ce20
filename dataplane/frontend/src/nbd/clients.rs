//! All NBD connections of one volume.

use std::io;
use std::os::fd::OwnedFd;

use tercet_fabric::{Buffer, Poller};
use tercet_protocol::Completion;

use super::connection::Connection;
use crate::Gate;
use crate::roster::{Door, Roster};

#[derive(Debug)]
pub struct Clients {
    roster: Roster<Connection>,
    is_draining: bool,
}

impl Default for Clients {
    fn default() -> Self {
        Self { roster: Roster::new(Door::Nbd), is_draining: false }
    }
}

impl Clients {
    /// Takes a socket whose handshake is over.
    pub fn add(&mut self, socket: OwnedFd, poller: &Poller) -> io::Result<()> {
        let socket = poller.socket(socket)?;
        self.roster.add(|tickets| Connection::new(tickets, socket));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.roster.is_empty()
    }

    /// From now on, each connection finishes what it has begun and closes.
    pub fn drain(&mut self) {
        self.is_draining = true;
    }

    /// Requests that are in flight are carried out, and their answers dropped.
    pub fn close_all(&mut self, closed: &mut impl FnMut(Option<io::Error>)) {
        self.roster.close_where(|_| Some(None), closed);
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
        self.roster.take_turns(gate, take, closed)
    }

    pub fn complete(&mut self, Completion { ticket, result }: Completion<Buffer>) {
        if let Some((connection, slot)) = self.roster.holder_of(ticket) {
            connection.complete(slot, result);
        }
    }

    pub fn send_replies(&mut self, closed: &mut impl FnMut(Option<io::Error>)) -> bool {
        let mut worked = false;
        let send = |connection: &mut Connection| match connection.send_replies() {
            Ok(has_sent) => {
                worked |= has_sent;
                connection.is_finished().then_some(None)
            }
            Err(cause) => Some(unless_routine(cause)),
        };
        self.roster.close_where(send, closed) || worked
    }
}

fn unless_routine(cause: io::Error) -> Option<io::Error> {
    let has_left =
        matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset);
    (!has_left).then_some(cause)
}
