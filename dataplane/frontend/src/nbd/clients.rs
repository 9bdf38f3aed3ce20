//! All NBD connections of one volume.

use std::io;

use tercet_fabric::{DataSocket, Poller};
use tercet_memory::Buffer;
use tercet_protocol::{Completion, Instant};
use tercet_scheduler::WakeFlag;

use super::Dialect;
use super::connection::Connection;
use super::departure::means_departure;
use crate::connection_table::{ConnectionTable, Ended, FrontendKind, TagRange};
use crate::{Admission, CLIENTS_MAX, ClientId, Frontend, FrontendEvent, Traffic};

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
    pub fn add(
        &mut self,
        id: ClientId,
        socket: DataSocket,
        dialect: Dialect,
        poller: &Poller,
    ) -> io::Result<()> {
        let socket = poller.socket(socket)?;
        self.connection_table
            .add(|tags, wake_flag| Connection::new(id, tags, socket, dialect, wake_flag));
        Ok(())
    }

    pub fn evict(&mut self, id: ClientId, report: &mut impl FnMut(FrontendEvent)) {
        self.close_where(|connection| connection.id == id, report);
    }

    fn close_where(
        &mut self,
        ends: impl Fn(&Connection) -> bool,
        report: &mut impl FnMut(FrontendEvent),
    ) {
        self.connection_table.close_where(|connection| {
            ends(connection).then(|| end(connection, None, report)).is_some()
        });
    }

    /// Connections that have just departed give up their places, and stay only within the limits.
    #[cold]
    fn free_places(&mut self, report: &mut impl FnMut(FrontendEvent)) {
        if self.connection_table.iter_mut().filter(|other| other.has_departed()).count()
            > DEPARTED_MAX
        {
            // Those that only wait for replies, which they may not even read, make way first.
            let only_waits = |other: &Connection| !other.holds_place && !other.has_changes_left();
            self.connection_table.close_where(only_waits);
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
                report(FrontendEvent::ClientClosed(connection.id, None));
            } else {
                let cause = connection.has_changes_left().then(|| {
                    io::Error::other(
                        "its requests before DISC are dropped: too many closed connections wait",
                    )
                });
                report(FrontendEvent::ClientClosed(connection.id, cause));
            }
        }
        self.connection_table.close_where(is_new);
    }
}

/// Reports a connection's end, unless it has given up its place among the clients already.
fn end(
    connection: &Connection,
    cause: Option<io::Error>,
    report: &mut impl FnMut(FrontendEvent),
) -> Ended {
    if connection.holds_place {
        let cause = cause.filter(|cause| !means_departure(cause));
        report(FrontendEvent::ClientClosed(connection.id, cause));
    }
    Ended
}

impl Frontend for Clients {
    fn take_requests(
        &mut self,
        _: Instant,
        admission: &mut Admission<'_>,
        report: &mut impl FnMut(FrontendEvent),
    ) -> bool {
        let (mut first_in_line, mut has_departures) = (None, false);
        let take = |connection: &mut Connection, admission: &mut Admission<'_>| {
            let tags = connection.tags;
            let is_held = self.first_in_line.is_some_and(|first| first < tags);
            let outcome = connection.take_requests(admission, self.is_draining, is_held);
            let worked = outcome.map_err(|cause| end(connection, Some(cause), report))?;
            if connection.goes_first() && first_in_line.is_none_or(|first| tags < first) {
                first_in_line = Some(tags);
            }
            has_departures |= connection.has_departed() && connection.holds_place;
            Ok(worked)
        };
        let worked = self.connection_table.take_requests(admission, take);
        if has_departures {
            self.free_places(report);
        }
        std::mem::replace(&mut self.first_in_line, first_in_line) != first_in_line || worked
    }

    fn complete(&mut self, Completion { tag, result, .. }: Completion<Buffer>, _: &Traffic) {
        if let Some((connection, slot)) = self.connection_table.holder_of(tag) {
            connection.complete(slot, result);
        }
    }

    fn send_replies(&mut self, _: &Traffic, report: &mut impl FnMut(FrontendEvent)) -> bool {
        self.connection_table.take_turns(|connection| match connection.send_replies() {
            Ok(_) if connection.is_finished() => Err(end(connection, None, report)),
            Ok(has_sent) => Ok(has_sent),
            Err(cause) => Err(end(connection, Some(cause), report)),
        })
    }

    fn note_lost_writes(&mut self) {
        self.connection_table.iter_mut().for_each(|connection| connection.has_lost_writes = true);
    }

    fn close_all(&mut self, report: &mut impl FnMut(FrontendEvent)) {
        self.close_where(|_| true, report);
    }

    fn close_live(&mut self, report: &mut impl FnMut(FrontendEvent)) {
        self.close_where(|connection| connection.dialect.view.is_live(), report);
    }

    fn drain(&mut self) {
        self.is_draining = true;
        self.connection_table.wake_all();
    }

    fn is_empty(&self) -> bool {
        self.connection_table.is_empty()
    }

    fn park_idle(&mut self) -> bool {
        self.connection_table.park_idle(Connection::is_quiet)
    }

    fn awake_count(&self) -> usize {
        self.connection_table.awake_count()
    }
}
