//! Finds the relay that serves the volume, and the one that has taken over from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use tercet_fabric::{
    self as fabric, Address, Connection, Encryption, EndpointContext, Offer, Secrets, dial,
};
use tercet_native::{Admission, Caller, Hello, NATIVE_VERSION, SUCCESSOR_WAIT, Term, Welcome};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::dialer::Found;
use crate::{Error, Identity, Options};

/// A frozen relay's kernel takes the connection, and then nothing more comes. A relay that has just
/// started may keep a client waiting for 2 s.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(2500);

/// When looking for one of several relays again, so that a frozen one does not hide its successor
/// for long. It grows each time that it runs out.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_millis(400);

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// Requests that get no answer for this long make the client ask the other relays.
const STALLED_AFTER: Duration = Duration::from_millis(100);

pub(crate) struct Search {
    /// The relay that was used last comes last.
    addresses: Vec<Address>,
    secrets: Secrets,
    encryption: Encryption,
    hello: Hello,
    endpoint_context: EndpointContext,
    answer_timeout: Duration,
    /// What the last connection led to, if that relay has standbys.
    term: Option<Term>,
    progress: Arc<AtomicU64>,
}

impl Search {
    pub(crate) fn new(
        options: &Options,
        Identity { client, seen }: &Identity,
        endpoint_context: EndpointContext,
        progress: Arc<AtomicU64>,
    ) -> Result<Self, Error> {
        let addresses = options.addresses.iter().map(|address| address.trim().parse());
        let addresses: Vec<_> = addresses.collect::<Result<_, _>>().map_err(Error::invalid)?;
        if addresses.is_empty() {
            return Err(Error::invalid("no relay address was given"));
        }
        // A client that resumes must count on from its earlier process, whose count it does not know.
        let since_boot = Duration::try_from(clock_gettime(ClockId::Boottime));
        let attempt = since_boot.map_err(Error::resources)?.as_micros() as u64;
        let seen = seen.as_ref();
        let hello = Hello {
            native: NATIVE_VERSION,
            volume: seen.map(|seen| seen.volume.clone()).or_else(|| options.volume.clone()),
            volume_id: seen.map(|seen| seen.volume_id),
            snapshot: seen.and_then(|seen| seen.snapshot),
            rollbacks: seen.and_then(|seen| seen.rollbacks),
            caller: Caller { client: *client, attempt },
            read_only: options.is_read_only,
            describe: false,
            instead_of: None,
        };
        Ok(Self {
            addresses,
            secrets: options.secrets.clone(),
            encryption: options.encryption,
            hello,
            endpoint_context,
            answer_timeout: ANSWER_TIMEOUT,
            term: None,
            progress,
        })
    }

    /// `report` is told of each pass over the addresses that has failed.
    pub(crate) async fn until_found(
        &mut self,
        last_found: Option<Instant>,
        report: impl Fn(Found),
    ) -> (Connection, Welcome) {
        // A connection that ends at once must not be made again at once.
        let is_flapping = last_found.is_some_and(|found| found.elapsed() < LONGEST_PAUSE);
        let mut pause = if is_flapping { LONGEST_PAUSE / 4 } else { Duration::ZERO };
        let is_failing_over = last_found.is_some() && self.addresses.len() > 1;
        self.answer_timeout = if is_failing_over { FIRST_ANSWER_TIMEOUT } else { ANSWER_TIMEOUT };
        loop {
            sleep(pause).await;
            match self.pass().await {
                Ok(found) => return found,
                Err(error) => report(Err(error)),
            }
            pause = (pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        }
    }

    async fn pass(&mut self) -> Found {
        let (mut reasons, mut is_final) = (Vec::new(), true);
        for _ in 0..self.addresses.len() {
            let address = self.addresses[0].clone();
            self.addresses.rotate_left(1);
            let reason = match self.try_relay(&address).await {
                Ok(Ok(found)) => return Ok(found),
                Err(error @ (fabric::Error::Rejected(_) | fabric::Error::Refused(_))) => {
                    reasons.push(format!("{address}: {error}"));
                    continue;
                }
                Ok(Err(reason)) => reason,
                Err(error) => error.to_string(),
            };
            reasons.push(format!("{address}: {reason}"));
            is_final = false;
        }
        let reason = reasons.join("; ");
        Err(if is_final { Error::Refused { reason } } else { Error::Unreachable { reason } })
    }

    /// While requests stall, keeps a handshake waiting at every other relay. One that takes over answers
    /// it at once, long before the old connection counts as dead.
    pub(crate) async fn until_successor(&mut self) -> (Connection, Welcome) {
        let Some(term) = self.term.filter(|_| self.addresses.len() > 1) else {
            return std::future::pending().await;
        };
        loop {
            let before = self.progress.load(Relaxed);
            sleep(STALLED_AFTER).await;
            while before != 0 && self.progress.load(Relaxed) == before {
                let next_round = tokio::time::Instant::now() + SUCCESSOR_WAIT;
                if let Some(found) = self.ask_the_others(term).await {
                    return found;
                }
                // Relays that are down have answered at once.
                tokio::time::sleep_until(next_round).await;
            }
        }
    }

    async fn ask_the_others(&mut self, term: Term) -> Option<(Connection, Welcome)> {
        let (hello, mut asking) = (self.next_hello(Some(term)), JoinSet::new());
        for index in 0..self.addresses.len() - 1 {
            let (address, secrets, hello) =
                (self.addresses[index].clone(), self.secrets.clone(), hello.clone());
            let (limit, encryption) = (SUCCESSOR_WAIT + STALLED_AFTER, self.encryption);
            asking.spawn(async move {
                (index, timeout(limit, dial(&address, &secrets, encryption, &hello)).await)
            });
        }
        while let Some(answer) = asking.join_next().await {
            if let Ok((index, Ok(Ok(offer)))) = answer
                && let Ok(Ok(found)) = self.take_up(offer).await
            {
                self.addresses.rotate_left(index + 1);
                return Some(found);
            }
        }
        None
    }

    fn next_hello(&mut self, instead_of: Option<Term>) -> Vec<u8> {
        self.hello.caller.attempt += 1;
        self.hello.instead_of = instead_of;
        serde_json::to_vec(&self.hello).expect("plain data")
    }

    /// The inner error is why a relay that would take the client cannot at present.
    async fn try_relay(
        &mut self,
        address: &Address,
    ) -> Result<Result<(Connection, Welcome), String>, fabric::Error> {
        let hello = self.next_hello(None);
        let offer =
            timeout(self.answer_timeout, dial(address, &self.secrets, self.encryption, &hello))
                .await;
        if offer.is_err() {
            self.answer_timeout = (self.answer_timeout * 3 / 2).min(ANSWER_TIMEOUT);
        }
        self.take_up(offer.map_err(|_| fabric::Error::Timeout("connecting to the relay"))??).await
    }

    async fn take_up(
        &mut self,
        offer: Offer,
    ) -> Result<Result<(Connection, Welcome), String>, fabric::Error> {
        let admission = serde_json::from_slice(offer.reply());
        let welcome = match admission.map_err(|_| fabric::Error::Malformed("a malformed reply"))? {
            Admission::Welcome(welcome) => welcome,
            Admission::Later(reason) => return Ok(Err(reason)),
        };
        let connection = offer.open(&self.endpoint_context).await?;
        (self.hello.volume, self.hello.volume_id) =
            (Some(welcome.volume.clone()), Some(welcome.volume_id));
        (self.hello.snapshot, self.hello.rollbacks) = (welcome.snapshot, welcome.rollbacks);
        self.term = welcome.relay.map(|relay| Term { relay, epoch: welcome.epoch });
        Ok(Ok((connection, welcome)))
    }
}
