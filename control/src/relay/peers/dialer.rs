//! Keeps one core connected to one core of a replica's process.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tercet_engine::{Command, HEARTBEATS_MISSED_MAX, PeerKey, Role};
use tercet_fabric::Address;
use tercet_protocol::HEARTBEAT;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{Connection, Cores};
use crate::relay::Relay;
use crate::replica::Host;
use crate::rpc::notes::{self, Caller, Connected, Purpose};
use crate::rpc::{Hello, with_code};
use crate::runtime::Allotment;
use crate::support::refusal::{ErrorCode, Refusal};
use crate::support::waiting::Waiters;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// However many requests want a fresh attempt.
const SHORTEST_PAUSE_FOR_REQUESTS: Duration = Duration::from_millis(50);
const LOOKUPS_SPACING: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub(in crate::relay) enum Reached {
    Remote(Rc<Connection>),
    /// The address leads to this very process.
    Own(Rc<Host>),
}

pub(in crate::relay) struct Dialer {
    address: Address,
    cores: Cores,
    /// How the last attempt ended. `None` during the first, and the first after a connection's end.
    outcome: RefCell<Option<Result<Reached, Refusal>>>,
    attempts: Cell<u64>,
    /// Somebody has asked for it since the last sweep.
    pub(super) is_wanted: Cell<bool>,
    is_stopped: Cell<bool>,
    /// For each attempt's end; and for one whose outcome is news, which thousands of links await.
    attempt_waiters: Waiters,
    news_waiters: Waiters,
    retry: Notify,
    doubt: Notify,
}

impl Dialer {
    pub(super) fn start(relay: &Rc<Relay>, address: &Address, cores: Cores) -> Rc<Self> {
        let (outcome, attempts, is_wanted, is_stopped, attempt_waiters, news_waiters, retry, doubt) =
            Default::default();
        let address = address.clone();
        let dialer = Rc::new(Self {
            address,
            cores,
            outcome,
            attempts,
            is_wanted,
            is_stopped,
            attempt_waiters,
            news_waiters,
            retry,
            doubt,
        });
        relay.runtime.spawn(dialer.clone().run(relay.clone()));
        dialer
    }

    /// `None` unless it is connected to another process.
    pub(super) fn is_encrypted(&self) -> Option<bool> {
        match &*self.outcome.borrow() {
            Some(Ok(Reached::Remote(connection))) => Some(connection.is_encrypted),
            _ => None,
        }
    }

    /// Why the replica has turned the last attempt down, if it has.
    pub(super) fn refusal(&self) -> Option<String> {
        let outcome = self.outcome.borrow();
        let error = outcome.as_ref()?.as_ref().err()?;
        (error.code == ErrorCode::ReplicaRefused).then(|| error.message.clone())
    }

    /// Beside the relay's list and its own task.
    pub(super) fn has_users(self: &Rc<Self>) -> bool {
        Rc::strong_count(self) > 2
    }

    pub(super) fn is_own(&self) -> bool {
        matches!(*self.outcome.borrow(), Some(Ok(Reached::Own(_))))
    }

    pub(super) fn stop(&self) {
        self.is_stopped.set(true);
        self.news_waiters.announce();
    }

    fn outcome(&self) -> Option<Result<Reached, Refusal>> {
        let is_closed = |outcome: &_| matches!(outcome, Ok(Reached::Remote(it)) if it.is_closed());
        self.outcome.borrow().clone().filter(|outcome| !is_closed(outcome))
    }

    /// The connection, or why the last attempt failed.
    pub(in crate::relay) async fn last_outcome(&self) -> Result<Reached> {
        self.news_waiters.until(|| self.outcome().is_some()).await;
        Ok(self.outcome().expect("it was waited for")?)
    }

    /// The connection, or why an attempt failed that ended after this call.
    pub(in crate::relay) async fn fresh_outcome(&self) -> Result<Reached> {
        let before = self.attempts.get();
        let is_fresh = |outcome: Result<_, _>| outcome.is_ok() || self.attempts.get() > before;
        self.retry.notify_one();
        self.attempt_waiters.until(|| self.outcome().is_some_and(is_fresh)).await;
        self.last_outcome().await
    }

    /// Waits for as long as attempts fail with this error. Returns whether any did.
    pub(in crate::relay) async fn outlast(&self, error: &str) -> bool {
        let fails_so = || matches!(&*self.outcome.borrow(), Some(Err(it)) if it.message == error);
        let has_failed = fails_so();
        self.news_waiters.until(|| !fails_so()).await;
        has_failed
    }

    /// The connection may lead to another process than the address's name does by now.
    pub(in crate::relay) fn doubt(&self) {
        self.doubt.notify_one();
    }

    fn publish(&self, outcome: Result<Reached, Refusal>) {
        let is_news = match (self.outcome.replace(Some(outcome.clone())), &outcome) {
            (Some(Err(before)), Err(now)) => before.message != now.message,
            _ => true,
        };
        self.attempts.update(|count| count + 1);
        self.attempt_waiters.announce();
        if is_news {
            self.news_waiters.announce();
        }
    }

    async fn run(self: Rc<Self>, relay: Rc<Relay>) -> Result<()> {
        tokio::select! {
            () = self.keep_connected(&relay) => {}
            () = self.news_waiters.until(|| self.is_stopped.get()) => {}
        }
        self.close(&relay).await;
        Ok(())
    }

    async fn close(&self, relay: &Relay) {
        if let Some(Ok(Reached::Remote(connection))) = self.outcome() {
            relay.runtime.send(self.cores.own, Command::ClosePeer(connection.key)).await;
            connection.until_closed().await;
        }
    }

    async fn keep_connected(&self, relay: &Relay) {
        let mut pause = FIRST_PAUSE;
        loop {
            match self.dial(relay).await {
                Ok((reached, place)) => {
                    let since = Instant::now();
                    self.publish(Ok(reached.clone()));
                    let until_closed = async {
                        match &reached {
                            Reached::Remote(connection) => connection.until_closed().await,
                            Reached::Own(_) => std::future::pending().await,
                        }
                    };
                    tokio::select! {
                        () = until_closed => {}
                        () = self.until_name_has_moved(&place) => self.close(relay).await,
                    }
                    self.outcome.take();
                    pause = if since.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { pause };
                }
                Err(error) => self.publish(Err(Refusal::of(&error))),
            }
            let earliest = Instant::now() + pause.min(SHORTEST_PAUSE_FOR_REQUESTS);
            _ = timeout(pause, self.retry.notified()).await;
            sleep_until(earliest).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn until_name_has_moved(&self, place: &Address) {
        loop {
            self.doubt.notified().await;
            if self.address.discover().await.is_ok_and(|places| !places.contains(place)) {
                return;
            }
            sleep(LOOKUPS_SPACING).await;
        }
    }

    /// Also returns the place that answered, with its name resolved.
    async fn dial(&self, relay: &Relay) -> Result<(Reached, Address)> {
        let (runtime, core) = (&relay.runtime, self.cores.own);
        let run = relay.etcd.as_ref().map(|etcd| etcd.run);
        let heartbeat =
            run.map_or(HEARTBEAT, |_| runtime.config.failover_after.0 / HEARTBEATS_MISSED_MAX);
        let caller = Caller { process: runtime.id, run, heartbeat, core: self.cores.theirs };
        let hello = Hello::with(Purpose::Connect(caller));
        let offer = hello.send(&self.address, &runtime.secrets(), runtime.config.encryption).await;
        let offer = offer.map_err(with_code)?;
        let (place, refused) = (offer.reached().clone(), ErrorCode::ReplicaRefused.wrap());
        if let Connected::Own(index) = notes::decode(offer.reply()).map_err(&refused)? {
            return Ok((
                Reached::Own(relay.replicas.listening_host(index).map_err(refused)?),
                place,
            ));
        }
        let Allotment { share, endpoint_context, .. } =
            runtime.pools.allot(&runtime.cores[core])?;
        let is_encrypted = offer.is_encrypted();
        let connection = offer.open(&endpoint_context).await.map_err(with_code)?;
        let (key, role) = (PeerKey(runtime.next_number()), Role::Relay { heartbeat });
        let known = Rc::new(Connection::new(key, self.address.clone(), core, is_encrypted));
        relay.peers.connections.borrow_mut().insert(key, known.clone());
        runtime.send(core, Command::AddPeer { key, connection, share, role }).await;
        Ok((Reached::Remote(known), place))
    }
}
