//! One relayed volume on its core: clients on one side, links to replicas on the other.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use tercet_fabric::{Arena, Buffer, Endpoint, Poller, Pool};
use tercet_frontend::nbd::Clients;
use tercet_frontend::{Gate, Traffic};
use tercet_protocol::{Instant, Relay, RelayConfig, RequestError};

use crate::core::Stop;
use crate::mail::Outbox;
use crate::wire::{RECEIVE_BATCH, sender};
use crate::{Event, RelayKey};

/// At a stop, how long clients get to finish the requests that they have begun.
const CLIENT_PATIENCE: Duration = Duration::from_secs(3);
/// At a stop, how long replicas may go without progress.
const REPLICA_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Stopping {
    Clients { until: Instant },
    Replicas { until: Instant, backlog: u64 },
}

pub(crate) struct RelayVolume {
    pub key: RelayKey,
    relay: Relay<Buffer>,
    links: Vec<Option<Endpoint>>,
    clients: Clients,
    pool: Pool,
    pool_for_clients: Pool,
    stopping: Option<Stopping>,
}

impl RelayVolume {
    pub(crate) fn new(key: RelayKey, config: RelayConfig, arena: Arena, now: Instant) -> Self {
        let pool = Pool::new(arena);
        Self {
            key,
            links: (0..config.member_count).map(|_| None).collect(),
            relay: Relay::new(config, now),
            clients: Clients::default(),
            pool_for_clients: pool.keeping_reserve(),
            pool,
            stopping: None,
        }
    }

    /// May use the reserve: a read's data must get in, since votes are behind it.
    pub(crate) fn pool_for_links(&self) -> Pool {
        self.pool.clone()
    }

    pub(crate) fn connect(&mut self, link: usize, endpoint: Endpoint) {
        self.links[link] = Some(endpoint);
        self.relay.handle_connect(link);
    }

    pub(crate) fn add_client(&mut self, client: OwnedFd, poller: &Poller) -> io::Result<()> {
        self.clients.add(client, poller)
    }

    fn disconnect(&mut self, link: usize, reason: String, outbox: &mut Outbox) {
        self.links[link] = None;
        self.relay.handle_disconnect(link);
        outbox.push(Event::LinkClosed { relay: self.key, link, reason });
    }

    /// From the clients to the replicas.
    pub(crate) fn forward_requests(
        &mut self,
        now: Instant,
        traffic: &mut Traffic,
        outbox: &mut Outbox,
    ) -> bool {
        self.relay.handle_time(now);
        let mut gate = Gate { relay: &mut self.relay, pool: &self.pool_for_clients, traffic };
        let mut worked = self.clients.take_requests(&mut gate, &mut closed(self.key, outbox));
        for link in 0..self.links.len() {
            let Some(endpoint) = &mut self.links[link] else { continue };
            self.relay.transmit(link, sender(endpoint, &self.pool, &mut worked));
            worked |= endpoint.flush().unwrap_or_else(|error| {
                self.disconnect(link, error.to_string(), outbox);
                true
            });
        }
        worked
    }

    /// From the replicas to the clients.
    pub(crate) fn answer_requests(&mut self, outbox: &mut Outbox) -> bool {
        let mut worked = false;
        for link in 0..self.links.len() {
            worked |= self.hear(link).unwrap_or_else(|reason| {
                self.disconnect(link, reason, outbox);
                true
            });
        }
        while let Some(completion) = self.relay.poll_completion() {
            self.clients.complete(completion);
            worked = true;
        }
        worked |= self.clients.send_replies(&mut closed(self.key, outbox));
        if let Some(status) = self.relay.poll_status() {
            if self.relay.failure() == Some(RequestError::Fenced) {
                self.clients.drain();
            }
            outbox.push(Event::RelayChanged { relay: self.key, status });
            worked = true;
        }
        worked
    }

    fn hear(&mut self, link: usize) -> Result<bool, String> {
        let Some(endpoint) = &mut self.links[link] else { return Ok(false) };
        for count in 0..RECEIVE_BATCH {
            let Some(message) = endpoint.receive().map_err(|error| error.to_string())? else {
                return Ok(count > 0);
            };
            self.relay
                .handle_message(link, &message.header, message.payload)
                .map_err(|fault| fault.text)?;
        }
        Ok(true)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let stopping = self
            .stopping
            .map(|(Stopping::Clients { until } | Stopping::Replicas { until, .. })| until);
        self.relay.deadline().into_iter().chain(stopping).min()
    }

    /// Lets clients finish, flushes, and lets the streaming replicas catch up.
    pub(crate) fn stop(&mut self, now: Instant, outbox: &mut Outbox) -> Stop {
        let backlog = self.relay.backlog();
        let replicas = Stopping::Replicas { until: now + REPLICA_PATIENCE, backlog };
        self.stopping = Some(match self.stopping {
            None => {
                self.clients.drain();
                Stopping::Clients { until: now + CLIENT_PATIENCE }
            }
            Some(Stopping::Clients { until }) if self.clients.is_empty() || until <= now => {
                self.clients.close_all();
                self.relay.flush_everything();
                replicas
            }
            Some(Stopping::Replicas { until, .. }) if backlog == 0 || until <= now => {
                let unflushed_writes = self.relay.unflushed_writes();
                if backlog > 0 || unflushed_writes > 0 {
                    outbox.push(Event::DrainIncomplete { relay: self.key, unflushed_writes });
                }
                return Stop::Done;
            }
            Some(Stopping::Replicas { backlog: before, .. }) if backlog < before => replicas,
            Some(_) => return Stop::Waiting,
        });
        Stop::Advanced
    }
}

fn closed(relay: RelayKey, outbox: &mut Outbox) -> impl FnMut(Option<io::Error>) {
    move |cause| outbox.push(Event::ClientClosed { relay, cause })
}
