//! The native front end: requests as the fabric's own messages.

mod connection;
mod pieces;

use std::io;

use tercet_fabric::{Endpoint, Error};
use tercet_memory::{Buffer, Pool};
use tercet_native::{Caller, Epochs, HEARTBEAT, Reply};
use tercet_protocol::{Completion, Instant};
use tercet_scheduler::WakeFlag;

use crate::connection_table::{ConnectionTable, Ended, FrontendKind};
use crate::{Admission, ClientId, Frontend, FrontendEvent, Traffic, View};
use connection::Connection;

/// All native connections of one volume.
#[derive(Debug)]
pub struct Clients {
    connection_table: ConnectionTable<Connection>,
    /// Goes out with every answer.
    pub epochs: Epochs,
    is_serving: bool,
    /// As a majority of the replicas has stored it.
    size_bytes: u64,
    next_heartbeat: Instant,
    is_draining: bool,
}

impl Clients {
    pub fn new(volume: &WakeFlag) -> Self {
        Self {
            connection_table: ConnectionTable::new(FrontendKind::Native, volume),
            epochs: Epochs::default(),
            is_serving: false,
            size_bytes: 0,
            next_heartbeat: Instant(0),
            is_draining: false,
        }
    }

    /// Takes what heartbeats say. After a growth one leaves at once.
    pub fn follow(&mut self, is_serving: bool, size_bytes: u64) {
        if size_bytes != self.size_bytes {
            self.owe_heartbeats();
        }
        (self.is_serving, self.size_bytes) = (is_serving, size_bytes);
    }

    fn owe_heartbeats(&mut self) {
        self.connection_table.iter_mut().for_each(|connection| connection.owes_heartbeat = true);
    }

    /// Takes a connection in place of any earlier one of its client. `own` is the connection's
    /// pool: what its peer can hold up, and all that it can read.
    pub fn add(
        &mut self,
        id: ClientId,
        caller: Caller,
        view: View,
        endpoint: Endpoint,
        own: Pool,
        report: &mut impl FnMut(FrontendEvent),
    ) {
        let is_same_client = |other: &Connection| {
            other.caller.client == caller.client && ![view, other.view].contains(&View::Own)
        };
        let is_later =
            |other: &Connection| is_same_client(other) && other.caller.attempt > caller.attempt;
        if self.connection_table.find(is_later).is_some() {
            return report(FrontendEvent::ClientClosed(id, None));
        }
        self.close_where(is_same_client, report);
        self.connection_table.add(|tags, wake_flag| {
            Connection::new(id, tags, caller, view, endpoint, own, wake_flag)
        });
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
            ends(connection).then(|| end(connection, Error::Closed, report)).is_some()
        });
    }

    pub fn deadline(&self) -> Option<Instant> {
        (!self.connection_table.is_empty()).then_some(self.next_heartbeat)
    }
}

#[cold]
fn end(connection: &Connection, error: Error, report: &mut impl FnMut(FrontendEvent)) -> Ended {
    let cause = (!matches!(error, Error::Closed)).then(|| io::Error::other(error));
    report(FrontendEvent::ClientClosed(connection.id, cause));
    Ended
}

impl Frontend for Clients {
    fn take_requests(
        &mut self,
        now: Instant,
        admission: &mut Admission<'_>,
        report: &mut impl FnMut(FrontendEvent),
    ) -> bool {
        if self.next_heartbeat <= now {
            self.next_heartbeat = now.next_multiple_of(HEARTBEAT);
            self.owe_heartbeats();
        }
        let take = |connection: &mut Connection, admission: &mut Admission<'_>| {
            admission.throttle.is_exempt = connection.view == View::Own;
            let outcome = connection.take_requests(admission);
            admission.throttle.is_exempt = false;
            outcome.map_err(|error| end(connection, error, report))
        };
        !self.is_draining && self.connection_table.take_requests(admission, take)
    }

    fn complete(&mut self, Completion { tag, result, .. }: Completion<Buffer>, _: &Traffic) {
        if let Some((connection, slot)) = self.connection_table.holder_of(tag) {
            connection.complete(slot as usize, result, self.epochs);
        }
    }

    fn send_replies(&mut self, _: &Traffic, report: &mut impl FnMut(FrontendEvent)) -> bool {
        let heartbeat =
            Reply::Heartbeat { is_serving: self.is_serving, size_bytes: self.size_bytes };
        let send = |connection: &mut Connection| match connection.send_replies(heartbeat) {
            Ok(_) if self.is_draining && connection.is_finished() => {
                Err(end(connection, Error::Closed, report))
            }
            outcome => outcome.map_err(|error| end(connection, error, report)),
        };
        self.connection_table.take_turns(send)
    }

    fn close_live(&mut self, report: &mut impl FnMut(FrontendEvent)) {
        self.close_where(|connection| connection.view.is_live(), report);
    }

    /// A native client learns of the loss from the epochs that go out with every answer.
    fn note_lost_writes(&mut self) {
        self.epochs.last_loss = self.epochs.current;
    }

    fn close_all(&mut self, report: &mut impl FnMut(FrontendEvent)) {
        self.close_where(|_| true, report);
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
