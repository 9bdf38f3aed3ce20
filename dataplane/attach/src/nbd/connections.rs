//! All NBD connections, as the core's one device.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::Result;
use tercet_client::Error;
use tercet_fabric::Poller;
use tercet_frontend::nbd::Dialect;
use tokio::sync::oneshot;
use tracing::warn;

use super::connection::{COMMANDS_MAX, Connection};
use crate::Volume;
use crate::core::Device;
use crate::requests::{Failure, Requests, Tag};

pub(super) const CONNECTIONS_MAX: usize = 64;

/// From the thread that makes the handshakes.
pub(super) enum Order {
    /// The reply has the volume and its present size, or why there is no client.
    Connect(oneshot::Sender<Result<(Volume, Arc<AtomicU64>), String>>),
    /// The core drops `presence` when the connection has ended.
    Add {
        socket: OwnedFd,
        dialect: Dialect,
        presence: oneshot::Sender<()>,
    },
    Disconnect,
}

pub(super) struct Connections<'a> {
    inbox: &'a mpsc::Receiver<Order>,
    size_bytes: Arc<AtomicU64>,
    /// A connection's place gives it its tags.
    places: Vec<Option<Connection>>,
    turns: usize,
    outcome: Option<Result<()>>,
}

impl<'a> Connections<'a> {
    pub(super) fn new(inbox: &'a mpsc::Receiver<Order>, size_bytes: Arc<AtomicU64>) -> Self {
        Self { inbox, size_bytes, places: Vec::new(), turns: 0, outcome: None }
    }

    fn holder_of(&mut self, tag: Tag) -> (&mut Connection, usize) {
        let connection = self.places[tag / COMMANDS_MAX].as_mut();
        (connection.expect("it stays until its requests have completed"), tag % COMMANDS_MAX)
    }

    #[cold]
    fn obey(&mut self, order: Order, poller: &Poller) {
        let Order::Add { socket, dialect, presence } = order else {
            self.outcome = Some(Ok(()));
            return;
        };
        let place = self.places.iter().position(Option::is_none).unwrap_or_else(|| {
            self.places.push(None);
            self.places.len() - 1
        });
        match poller.socket(socket) {
            Ok(_) if place == CONNECTIONS_MAX => {
                self.places.pop();
                warn!("refusing an NBD client, since {CONNECTIONS_MAX} others have requests open");
            }
            Ok(socket) => {
                let first_tag = place * COMMANDS_MAX;
                self.places[place] = Some(Connection::new(socket, dialect, first_tag, presence));
            }
            Err(cause) => warn!("watching an NBD client: {cause}"),
        }
    }
}

impl Device for Connections<'_> {
    const TAGS: usize = CONNECTIONS_MAX * COMMANDS_MAX;

    fn take_requests(&mut self, requests: &mut Requests, poller: &Poller, _: Instant) -> bool {
        if self.outcome.is_none()
            && let Ok(order) = self.inbox.try_recv()
        {
            self.obey(order, poller);
            // The next poll shows whether an older connection had closed before this one came.
            return true;
        }
        let outage = requests.client.outage();
        let (is_cut_off, is_refused) =
            (outage.is_some(), matches!(outage, Some(Error::Refused { .. })));
        let (count, mut worked) = (self.places.len(), false);
        self.turns += 1;
        for place in (0..count).map(|step| (self.turns + step) % count) {
            let (before, rest) = self.places.split_at_mut(place);
            let [Some(connection), after @ ..] = rest else { continue };
            let is_abandoned = connection.is_abandoned();
            // A standby refuses nobody, so an outage may last for good.
            if is_abandoned && (is_refused || (is_cut_off && connection.has_died())) {
                connection.stop_waiting();
            }
            // A client that has reconnected must not have its new writes overtaken by its old ones.
            // Those may be waiting for space, so all else goes on.
            worked |= connection.take_requests(requests, &|bytes| {
                let mut others = before.iter().chain(&*after).flatten();
                !is_abandoned && others.any(|other| other.is_abandoned() && other.may_change(bytes))
            });
        }
        worked
    }

    fn copy_from(&mut self, tag: Tag, position: u64, data: &mut [u8]) -> Result<(), Failure> {
        let (connection, slot) = self.holder_of(tag);
        data.copy_from_slice(&connection.data_of(slot)[position as usize..][..data.len()]);
        Ok(())
    }

    fn copy_to(&mut self, tag: Tag, position: u64, data: &[u8]) -> Result<(), Failure> {
        let (connection, slot) = self.holder_of(tag);
        connection.data_of(slot)[position as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn complete(&mut self, tag: Tag, result: Result<(), Failure>) {
        if result == Err(Failure::WritesLost) {
            // The native client reports a loss once, but each connection must learn of it.
            self.places.iter_mut().flatten().for_each(|connection| connection.owes_loss = true);
        }
        let (connection, slot) = self.holder_of(tag);
        connection.complete(slot, result);
    }

    fn send_replies(&mut self) -> bool {
        let mut worked = false;
        for place in &mut self.places {
            worked |= place.as_mut().is_some_and(Connection::send_replies);
            worked |= place.take_if(|connection| connection.is_finished()).is_some();
        }
        worked
    }

    fn grow(&mut self, size_bytes: u64) {
        self.size_bytes.store(size_bytes, Relaxed);
    }

    fn take_outcome(&mut self) -> Option<Result<()>> {
        self.outcome.take()
    }
}
