//! All NBD connections of one volume.

use std::io;
use std::os::fd::OwnedFd;

use tercet_fabric::{Buffer, Poller};
use tercet_protocol::{Completion, Ticket};

use super::connection::Connection;
use crate::Gate;

/// The most connections to one volume.
pub const CLIENTS_MAX: usize = 256;

/// Never used twice, so a completion cannot reach a later connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ClientId(u64);

/// What a ticket stands for within its connection.
#[derive(Clone, Copy, Debug)]
pub(super) enum Part {
    Command(u16),
    Read(u16),
}

impl ClientId {
    pub(super) fn ticket(self, part: Part) -> Ticket {
        let low = match part {
            Part::Command(slot) => u64::from(slot),
            Part::Read(number) => 1 << 16 | u64::from(number),
        };
        Ticket(self.0 << 17 | low)
    }

    fn of(Ticket(ticket): Ticket) -> (Self, Part) {
        let part = if ticket >> 16 & 1 == 1 { Part::Read } else { Part::Command };
        (Self(ticket >> 17), part(ticket as u16))
    }
}

#[derive(Debug)]
pub struct Clients {
    /// In the order of their ids.
    connections: Vec<Connection>,
    next_id: u64,
    first_served: usize,
    is_draining: bool,
}

impl Default for Clients {
    fn default() -> Self {
        Self {
            connections: Vec::with_capacity(CLIENTS_MAX),
            next_id: 0,
            first_served: 0,
            is_draining: false,
        }
    }
}

impl Clients {
    /// Takes a socket whose handshake is over.
    pub fn add(&mut self, socket: OwnedFd, poller: &Poller) -> io::Result<()> {
        let socket = poller.socket(socket)?;
        self.connections.push(Connection::new(ClientId(self.next_id), socket));
        self.next_id += 1;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    /// From now on, each connection finishes what it has begun and closes.
    pub fn drain(&mut self) {
        self.is_draining = true;
    }

    /// Requests that are in flight are carried out, and their answers dropped.
    pub fn close_all(&mut self, closed: &mut impl FnMut(Option<io::Error>)) {
        self.connections.drain(..).for_each(|_| closed(None));
    }

    pub fn fail_next_flushes(&mut self) {
        self.connections.iter_mut().for_each(|connection| connection.has_lost_writes = true);
    }

    /// `closed` hears of each connection that ends, and of the cause if that was not routine.
    pub fn take_requests(
        &mut self,
        gate: &mut Gate<'_>,
        closed: &mut impl FnMut(Option<io::Error>),
    ) -> bool {
        let mut worked = false;
        let (count, first) = (self.connections.len(), self.first_served);
        for index in (0..count).map(|step| (first + step) % count) {
            let submitted = gate.traffic.operations;
            match self.connections[index].take_requests(gate, self.is_draining) {
                Ok(did_work) => worked |= did_work,
                Err(cause) => {
                    self.connections.remove(index);
                    closed(unless_routine(cause));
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

    pub fn complete(&mut self, Completion { ticket, result }: Completion<Buffer>) {
        let (id, part) = ClientId::of(ticket);
        if let Ok(index) = self.connections.binary_search_by_key(&id, |connection| connection.id) {
            self.connections[index].complete(part, result);
        }
    }

    pub fn send_replies(&mut self, closed: &mut impl FnMut(Option<io::Error>)) -> bool {
        let mut worked = false;
        self.connections.retain_mut(|connection| {
            let result = connection.send_replies();
            let stays = result.is_ok() && !connection.is_finished();
            worked |= !stays || matches!(result, Ok(true));
            if !stays {
                closed(result.err().and_then(unless_routine));
            }
            stays
        });
        worked
    }
}

fn unless_routine(cause: io::Error) -> Option<io::Error> {
    let has_left =
        matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset);
    (!has_left).then_some(cause)
}
