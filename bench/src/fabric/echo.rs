//! A server's polling thread, which answers every client.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use tercet_fabric::{Connection, Endpoint, Error, Message, Poller};
use tercet_memory::{Arena, Pool};
use tokio::sync::OwnedSemaphorePermit;

use super::station::{header, parse, sleep_unless};
use crate::stopwatch::{Stopwatch, nanoseconds};

/// So that no client keeps the thread to itself.
const RECEIVE_BATCH: usize = 32;

/// A new client, with a pool of its own, so that it can hold up no other.
pub(super) type Arrival = (Connection, Arena, OwnedSemaphorePermit);

struct Peer {
    endpoint: Endpoint,
    /// The answer that has yet to find room.
    owed: Option<Message>,
    _place: OwnedSemaphorePermit,
}

impl Peer {
    fn turn(&mut self) -> Result<bool, Error> {
        let mut worked = false;
        for _ in 0..RECEIVE_BATCH {
            if self.owed.as_ref().is_some_and(|owed| parse(&owed.header).1) {
                break;
            }
            let Some(message) = self.endpoint.receive()? else { break };
            let (number, wants_echo) = parse(&message.header);
            self.owed = Some(Message {
                header: header(number, wants_echo),
                payload: message.payload.filter(|_| wants_echo),
            });
            worked = true;
        }
        worked |= self
            .owed
            .take_if(|owed| self.endpoint.send(&owed.header, owed.payload.as_ref()))
            .is_some();
        if self.endpoint.is_disconnected() {
            return Err(Error::Closed);
        }
        Ok(self.endpoint.flush()? || worked)
    }
}

pub(super) fn serve(mut poller: Poller, arrivals: &Receiver<Arrival>, spin: Option<Duration>) -> ! {
    let mut peers = Vec::new();
    let mut turn = |poller: &mut Poller| {
        let mut worked = poller.poll();
        peers.retain_mut(|peer: &mut Peer| peer.turn().map(|did| worked |= did).is_ok());
        if let Ok((connection, arena, _place)) = arrivals.try_recv() {
            let endpoint = connection.attach(poller, Pool::new(arena));
            peers.extend(endpoint.map(|endpoint| Peer { endpoint, owed: None, _place }));
            worked = true;
        }
        while poller.take_deferred_drop().is_some() {}
        worked
    };
    let (watch, spin, mut idle_since) = (Stopwatch::start(), spin.map(nanoseconds), None);
    loop {
        if turn(&mut poller) {
            idle_since = None;
        } else if let Some(spin) = spin {
            let now = watch.read();
            if now.saturating_sub(*idle_since.get_or_insert(now)) >= spin {
                sleep_unless(&mut poller, |poller| {
                    let worked = turn(poller);
                    idle_since.take_if(|_| worked);
                    worked
                });
            }
        }
    }
}
