//! All NBD connections of one volume.

use std::io;
use std::os::fd::OwnedFd;

use tercet_fabric::Poller;
use tercet_memory::Buffer;
use tercet_protocol::Completion;
use tercet_scheduler::WakeFlag;

use super::Dialect;
use super::connection::Connection;
use super::departure::means_departure;
use crate::connection_table::{ConnectionTable, FrontendKind, TagRange};
use crate::{Admission, CLIENTS_MAX};

/// The most connections that have closed after a DISC and still have requests. They do not count
/// among the volume's clients.
const DEPARTED_MAX: usize = CLIENTS_MAX;
/// The most that their requests take together.
const DEPARTED_BYTES_MAX: usize = 256 << 20;

#[derive(Debug)]
pub struct Clients {
    connection_table: ConnectionTable<Connection>,
    /// The oldest departed connection that has writes to begin. Newer connections wait for it, so
    /// that a client which comes back is not overwritten by its own past.
    first_in_line: Option<TagRange>,
    is_draining: bool,
}

impl Clients {
    pub fn new(volume: &WakeFlag) -> Self {
        Self {
            connection_table: ConnectionTable::new(FrontendKind::Nbd, volume),
            first_in_line: None,
            is_draining: false,
        }
    }

    /// Takes a socket whose handshake is over.
    pub fn add(&mut self, socket: OwnedFd, dialect: Dialect, poller: &Poller) -> io::Result<()> {
        let socket = poller.socket(socket)?;
        self.connection_table
            .add(|tags, wake_flag| Connection::new(tags, socket, dialect, wake_flag));
        Ok(())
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

    /// From now on, each connection finishes what it has begun and closes.
    pub fn drain(&mut self) {
        self.is_draining = true;
        self.connection_table.wake_all();
    }

    /// Requests that are in flight are carried out, and their answers dropped.
    pub fn close_all(&mut self, closed: &mut impl FnMut(Option<io::Error>)) {
        let holders = self.connection_table.iter_mut().filter(|connection| connection.holds_place);
        holders.for_each(|_| closed(None));
        self.connection_table.close_where(|_| true, &mut drop);
    }

    pub fn fail_next_flushes(&mut self) {
        self.connection_table.iter_mut().for_each(|connection| connection.has_lost_writes = true);
    }

    /// `closed` hears once of each connection, when it gives up its place among the volume's
    /// clients, and of the cause if that was not routine.
    pub fn take_requests(
        &mut self,
        admission: &mut Admission<'_>,
        closed: &mut impl FnMut(Option<io::Error>),
    ) -> bool {
        let (mut first_in_line, mut has_departures) = (None, false);
        let take = |connection: &mut Connection, admission: &mut Admission<'_>| {
            let tags = connection.tags;
            let is_held = self.first_in_line.is_some_and(|first| first < tags);
            let outcome = connection.take_requests(admission, self.is_draining, is_held);
            let worked = outcome.map_err(|cause| end(connection, Some(cause), closed))?;
            if connection.goes_first() && first_in_line.is_none_or(|first| tags < first) {
                first_in_line = Some(tags);
            }
            has_departures |= connection.has_departed() && connection.holds_place;
            Ok(worked)
        };
        let worked = self.connection_table.take_requests(admission, take, &mut drop);
        if has_departures {
            self.free_places(closed);
        }
        std::mem::replace(&mut self.first_in_line, first_in_line) != first_in_line || worked
    }

    /// Those that have just departed give up their places, and stay only within the limits.
    #[cold]
    fn free_places(&mut self, closed: &mut impl FnMut(Option<io::Error>)) {
        if self.connection_table.iter_mut().filter(|other| other.has_departed()).count()
            > DEPARTED_MAX
        {
            // Those that only wait for replies, which they may not even read, make way first.
            let only_waits = |other: &Connection| !other.holds_place && !other.has_changes_left();
            self.connection_table.close_where(only_waits, &mut drop);
        }
        let (mut count, mut bytes) = (0, 0);
        for connection in
            self.connection_table.iter_mut().filter(|connection| !connection.holds_place)
        {
            (count, bytes) = (count + 1, bytes + connection.input_bytes());
        }
        let is_new = |connection: &Connection| connection.has_departed() && connection.holds_place;
        for connection in self.connection_table.iter_mut().filter(|connection| is_new(connection)) {
            if count < DEPARTED_MAX && bytes + connection.input_bytes() <= DEPARTED_BYTES_MAX {
                (count, bytes) = (count + 1, bytes + connection.input_bytes());
                connection.holds_place = false;
                closed(None);
            } else {
                closed(connection.has_changes_left().then(|| {
                    io::Error::other(
                        "its requests before DISC are dropped: too many closed connections wait",
                    )
                }));
            }
        }
        self.connection_table.close_where(is_new, &mut drop);
    }

    pub fn complete(&mut self, Completion { tag, result, .. }: Completion<Buffer>) {
        if let Some((connection, slot)) = self.connection_table.holder_of(tag) {
            connection.complete(slot, result);
        }
    }

    pub fn send_replies(&mut self, closed: &mut impl FnMut(Option<io::Error>)) -> bool {
        let send = |connection: &mut Connection| match connection.send_replies() {
            Ok(_) if connection.is_finished() => Err(end(connection, None, closed)),
            Ok(has_sent) => Ok(has_sent),
            Err(cause) => Err(end(connection, Some(cause), closed)),
        };
        self.connection_table.take_turns(send, &mut drop)
    }
}

/// Tells `closed` of a connection's end, unless it has given up its place already. Returns the
/// cause that is left for the table, which is none.
fn end(
    connection: &Connection,
    cause: Option<io::Error>,
    closed: &mut impl FnMut(Option<io::Error>),
) -> Option<io::Error> {
    if connection.holds_place {
        closed(cause.filter(|cause| !means_departure(cause)));
    }
    None
}
