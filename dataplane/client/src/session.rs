//! One relay after another: the connection, its death, and the next.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tercet_fabric::{Connection, Endpoint, Poller, VolumeKey};
use tercet_memory::{Pool, Region};
use tercet_native::{Damage, REQUESTS_MAX, Reply, Status, Welcome, verify};
use tercet_protocol::RunId;

use crate::dialer::Dialer;
use crate::identity::Seen;
use crate::operations::Operations;
use crate::{Completion, Error, Identity, Options};

/// An application that was away blames nobody: it finds the heartbeats waiting.
const SILENT_TICKS_MAX: u64 = 6;

/// How long every relay must refuse a key before it counts as revoked. A relay that has just started
/// may not have read the grant yet.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct Session {
    /// Or why there is none.
    endpoint: Result<Endpoint, Error>,
    dialer: Dialer,
    pub operations: Operations,
    pub completions: VecDeque<Completion>,
    pub regions: Vec<Arc<Region>>,
    pub size_bytes: u64,
    pub is_read_only: bool,
    client: RunId,
    pub seen: Seen,
    pool: Pool,
    /// Whether to leave a relay that has no majority.
    is_impatient: bool,
    resends_writes: bool,
    reconnect_timeout: Option<Duration>,
    /// Since when requests have waited without a connection.
    waiting_since: Option<Instant>,
    fails_when_refused: bool,
    /// Since when every relay has refused its key.
    refused_since: Option<Instant>,
    received_at_tick: u64,
    /// Rises with each answer and each connection, and is never 0 after the first of those.
    answers: u64,
}

impl Session {
    pub(crate) fn open(
        options: &Options,
        Identity { client, seen }: Identity,
        dialer: Dialer,
        pool: Pool,
        poller: &mut Poller,
    ) -> Result<Self, Error> {
        dialer.find();
        let (connection, welcome) = dialer.await_found()?;
        let seen = seen.unwrap_or_else(|| Seen::first(options.volume.clone(), &welcome));
        let mut session = Self {
            endpoint: Err(Error::Interrupted),
            dialer,
            operations: Operations::new(seen.losses_known_until),
            completions: VecDeque::with_capacity(REQUESTS_MAX),
            regions: Vec::new(),
            size_bytes: welcome.size_bytes,
            is_read_only: welcome.read_only,
            client,
            seen,
            pool,
            is_impatient: options.addresses.len() > 1 || options.reconnect_timeout.is_some(),
            resends_writes: options.resends_writes,
            reconnect_timeout: options.reconnect_timeout,
            waiting_since: None,
            fails_when_refused: !options.waits_while_refused
                && VolumeKey::in_secret(options.secrets.current()).is_some(),
            refused_since: None,
            received_at_tick: 0,
            answers: 0,
        };
        session.attach(connection, &welcome, poller)?;
        Ok(session)
    }

    pub(crate) fn outage(&self) -> Option<&Error> {
        self.endpoint.as_ref().err()
    }

    pub(crate) fn identity(&self) -> Identity {
        let losses_known_until = self.operations.losses_known_until();
        Identity {
            client: self.client,
            seen: Some(Seen { losses_known_until, ..self.seen.clone() }),
        }
    }

    /// Whether the application has not polled while heartbeats came.
    pub(crate) fn has_been_away(&self) -> bool {
        self.endpoint.is_ok() && self.dialer.ticks() - self.received_at_tick > 2
    }

    fn attach(
        &mut self,
        connection: Connection,
        welcome: &Welcome,
        poller: &mut Poller,
    ) -> Result<(), Error> {
        let attach = || {
            let mut endpoint = connection.attach(poller, self.pool.clone())?;
            self.regions.iter().try_for_each(|region| endpoint.register(region)).map(|()| endpoint)
        };
        self.endpoint = Ok(attach().map_err(Error::resources)?);
        // A snapshot keeps its size, which a relay no longer knows once it is deleted.
        if welcome.snapshot.is_none() {
            self.size_bytes = welcome.size_bytes;
        }
        self.is_read_only = welcome.read_only;
        self.waiting_since = None;
        self.received_at_tick = self.dialer.ticks();
        self.answers += 1;
        Ok(())
    }

    pub(crate) fn register(&mut self, region: Arc<Region>) -> Result<(), Error> {
        if let Ok(endpoint) = &mut self.endpoint {
            endpoint.register(&region).map_err(Error::resources)?;
        }
        self.regions.push(region);
        Ok(())
    }

    /// Returns whether anything happened. If not, nothing will until the poller is woken.
    pub(crate) fn turn(&mut self, poller: &mut Poller) -> bool {
        let mut worked = poller.poll();
        let outcome = match self.dialer.take_found() {
            None => self.exchange().map_err(Error::unreachable),
            Some(Ok((connection, welcome))) => {
                // The relay that it has is deposed, though that may not know yet.
                if self.endpoint.is_ok() {
                    self.endpoint = Err(Error::Interrupted);
                    self.operations.unsend(self.resends_writes);
                }
                self.attach(connection, &welcome, poller).map(|()| true)
            }
            Some(Err(error)) => {
                self.endpoint = Err(error);
                Ok(true)
            }
        };
        worked |= outcome.unwrap_or_else(|error| {
            self.endpoint = Err(error);
            self.operations.unsend(self.resends_writes);
            self.dialer.find();
            true
        });
        if let (Err(error), Some(timeout)) = (&self.endpoint, self.reconnect_timeout)
            && self.operations.len() > 0
            && self.waiting_since.get_or_insert_with(Instant::now).elapsed() >= timeout
        {
            self.operations.fail_all(|| error.clone());
            self.waiting_since = None;
        }
        match &self.endpoint {
            Err(error @ Error::Refused { .. }) if self.fails_when_refused => {
                if self.refused_since.get_or_insert_with(Instant::now).elapsed() >= REFUSAL_TIMEOUT
                {
                    self.operations.fail_all(|| error.clone());
                }
            }
            _ => self.refused_since = None,
        }
        while let Some(deferred_drop) = poller.take_deferred_drop() {
            self.dialer.dispose(deferred_drop);
        }
        worked |= self.operations.complete_into(&mut self.completions);
        self.dialer.note_progress(if self.operations.len() > 0 { self.answers } else { 0 });
        worked
    }

    fn exchange(&mut self) -> Result<bool, String> {
        let Ok(endpoint) = &mut self.endpoint else { return Ok(false) };
        let (mut worked, tick) = (false, self.dialer.ticks());
        // Bounded, so that a relay that floods cannot keep the caller here.
        for _ in 0..2 * REQUESTS_MAX {
            let Some(message) = endpoint.receive().map_err(|error| error.to_string())? else {
                break;
            };
            worked = true;
            let damage = verify(&message.header, message.payload.as_deref().unwrap_or_default());
            if damage == Err(Damage::Header) {
                return Err("a message from the relay does not have its checksum".into());
            }
            match Reply::decode(&message.header).ok_or("the relay sent a malformed message")? {
                Reply::Answer { id, status, epochs } => {
                    let status = if damage.is_ok() { status } else { Status::Damaged };
                    let answered = self.operations.answer(id, status, epochs, message, &self.pool);
                    answered.ok_or("the relay sent an answer that fits no request")?;
                    self.answers += 1;
                }
                // It may have been replaced, and be too cut off to know.
                Reply::Heartbeat { is_serving: false, .. } if self.is_impatient => continue,
                Reply::Heartbeat { size_bytes, .. } if self.seen.snapshot.is_none() => {
                    self.size_bytes = self.size_bytes.max(size_bytes);
                }
                Reply::Heartbeat { .. } => {}
            }
            self.received_at_tick = tick;
        }
        if tick - self.received_at_tick > SILENT_TICKS_MAX {
            return Err("the relay has gone silent, or has no majority".into());
        }
        worked |= self.operations.transmit(|header, payload| endpoint.send(header, payload));
        Ok(endpoint.flush().map_err(|error| error.to_string())? || worked)
    }
}
