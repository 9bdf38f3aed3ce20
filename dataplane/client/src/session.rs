//! One relay after another: the connection, its death, and the next.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tercet_fabric::{Endpoint, Poller, Pool, Region};
use tercet_native::{REQUESTS_MAX, Reply};

use crate::dialer::{Dialer, Found};
use crate::operations::Operations;
use crate::{Completion, Error, Options};

/// Counted in the ticks that a poll has seen, so that an application that was away blames nobody.
const SILENT_TICKS_MAX: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Session {
    /// Or why there is none.
    endpoint: Result<Endpoint, String>,
    dialer: Dialer,
    pub operations: Operations,
    pub completions: VecDeque<Completion>,
    pub regions: Vec<Arc<Region>>,
    pub size_bytes: u64,
    pool: Pool,
    has_other_relays: bool,
    reconnect_timeout: Option<Duration>,
    /// Since when requests have waited without a connection.
    waiting_since: Option<Instant>,
    pause: Duration,
    last_tick: u64,
    silent_ticks: u32,
}

impl Session {
    pub(crate) fn open(
        options: &Options,
        dialer: Dialer,
        pool: Pool,
        poller: &mut Poller,
    ) -> Result<Self, Error> {
        dialer.find(Duration::ZERO);
        let found = dialer.found.recv().map_err(Error::resources)?;
        let mut session = Self {
            endpoint: Err(String::new()),
            dialer,
            operations: Operations::new(),
            completions: VecDeque::with_capacity(REQUESTS_MAX),
            regions: Vec::new(),
            size_bytes: 0,
            pool,
            has_other_relays: options.addresses.len() > 1,
            reconnect_timeout: options.reconnect_timeout,
            waiting_since: None,
            pause: Duration::ZERO,
            last_tick: 0,
            silent_ticks: 0,
        };
        session.attach(found, poller).map_err(Error::Unreachable)?;
        Ok(session)
    }

    fn attach(&mut self, found: Found, poller: &mut Poller) -> Result<(), String> {
        let (connection, welcome) = found?;
        let attach = || {
            let mut endpoint = connection.attach(poller, self.pool.clone())?;
            self.regions.iter().try_for_each(|region| endpoint.register(region)).map(|()| endpoint)
        };
        self.endpoint = Ok(attach().map_err(|error| error.to_string())?);
        (self.size_bytes, self.silent_ticks, self.waiting_since) = (welcome.size_bytes, 0, None);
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
        let outcome = if self.endpoint.is_ok() {
            self.exchange()
        } else {
            self.dialer
                .found
                .try_recv()
                .map_or(Ok(false), |found| self.attach(found, poller).map(|()| true))
        };
        worked |= outcome.unwrap_or_else(|reason| {
            self.endpoint = Err(reason);
            self.operations.unsend();
            self.dialer.find(self.pause);
            self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            true
        });
        if let (Err(reason), Some(timeout)) = (&self.endpoint, self.reconnect_timeout)
            && self.operations.len() > 0
            && self.waiting_since.get_or_insert_with(Instant::now).elapsed() >= timeout
        {
            self.operations.fail_all(|| Error::Unreachable(reason.clone()));
        }
        while let Some(remains) = poller.take_remains() {
            self.dialer.dispose(remains);
        }
        self.operations.complete_into(&mut self.completions) || worked
    }

    fn exchange(&mut self) -> Result<bool, String> {
        let Ok(endpoint) = &mut self.endpoint else { return Ok(false) };
        let mut worked = false;
        // Bounded, so that a relay that floods cannot keep the caller here.
        for _ in 0..2 * REQUESTS_MAX {
            let Some(message) = endpoint.receive().map_err(|error| error.to_string())? else {
                break;
            };
            worked = true;
            match Reply::decode(&message.header).ok_or("the relay sent a malformed message")? {
                Reply::Answer { id, status, epochs } => {
                    let answered = self.operations.answer(id, status, epochs, message, &self.pool);
                    answered.ok_or("the relay sent an answer that fits no request")?;
                }
                // It may have been replaced, and be too cut off to know.
                Reply::Heartbeat { is_serving: false } if self.has_other_relays => continue,
                Reply::Heartbeat { .. } => {}
            }
            (self.silent_ticks, self.pause) = (0, Duration::ZERO);
        }
        let tick = self.dialer.ticks();
        self.silent_ticks += u32::from(std::mem::replace(&mut self.last_tick, tick) != tick);
        if self.silent_ticks > SILENT_TICKS_MAX {
            return Err("the relay has gone silent, or has no majority".into());
        }
        worked |= self.operations.transmit(|header, payload| endpoint.send(header, payload));
        Ok(endpoint.flush().map_err(|error| error.to_string())? || worked)
    }
}
