//! The connection to etcd: one endpoint at a time, a lease that outlives it, and a watch.

use std::convert::Infallible;
use std::error::Error as _;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, Error, EventType, GetOptions, KeyValue,
    LeaseKeepAliveStream, LeaseKeeper, PutOptions, Txn, TxnOp, WatchOptions, WatchStream,
};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::info;

use super::board::{self, Board, Owner, Relay};
use super::election::{self, Election};
use crate::config::{EtcdAddress, VolumeName};
use crate::journal::Entry;
use crate::known::Known;
use crate::node::Node;
use crate::status::unix_ms;

/// The least that etcd grants with its default election timeout.
const LEASE_SECONDS: i64 = 2;
/// From each answer. `etcd grpc-proxy` gives one a second, so this and the timeout must exceed that.
const RENEW_EVERY: Duration = Duration::from_millis(300);
/// It leaves time to renew the lease through another endpoint.
const RENEWAL_TIMEOUT: Duration = Duration::from_millis(800);
/// For what etcd must write to its disks.
const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_EVERY: Duration = Duration::from_millis(100);
/// When etcd is back, the relays that still serve get this long to claim their volumes again. They
/// get half of it when this relay's lease has run out, since a stall of etcd ends everyone's.
const CLAIM_DELAY: Duration = Duration::from_secs(3);
/// After this long without etcd, a relay that has just started tries what it served last.
const START_TIMEOUT: Duration = Duration::from_secs(2);
/// The most that etcd sends. The client's own limit is 4 MiB, and deleted volumes keep their keys.
const ANSWER_BYTES_MAX: usize = i32::MAX as usize;

#[derive(Clone)]
pub(super) struct Session {
    client: Client,
    pub lease: i64,
    /// With its last slash.
    prefix: String,
}

async fn within<T>(limit: Duration, call: impl Future<Output = Result<T, Error>>) -> Result<T> {
    timeout(limit, call).await.map_err(|_| anyhow!("no answer within {limit:?}"))?.map_err(
        |error| match error {
            // Its own message is as bare as "transport error".
            Error::GRpcStatus(status) => {
                match std::iter::successors(status.source(), |&cause| cause.source()).last() {
                    Some(cause) => anyhow!("{}: {cause}", status.message()),
                    None => anyhow!("{}", status.message()),
                }
            }
            error => error.into(),
        },
    )
}

/// Goes on while the process stops, so that its volumes stay its own until they have drained.
pub(crate) async fn run(node: Rc<Node>) {
    let (mut lease, mut election, mut failures) = (None, Election::default(), 0usize);
    let mut has_been_connected = false;
    node.spawn(start_without_etcd(node.clone()));
    for endpoint in node.config.etcd.iter().cycle() {
        let old_lease = lease;
        let Err(error) = match connect(&node, endpoint, &mut lease).await {
            Ok((session, streams)) => {
                // A single failure may have been this relay's own pause, or one endpoint's.
                if std::mem::take(&mut failures) > node.config.etcd.len() {
                    election.claims_from = Some(Instant::now() + CLAIM_DELAY);
                } else if old_lease.is_some_and(|old| old != session.lease) {
                    election.claims_from =
                        election.claims_from.max(Some(Instant::now() + CLAIM_DELAY / 2));
                }
                has_been_connected = true;
                note_outage(&node, None);
                node.failover.session.replace(Some(session.clone()));
                node.failover.has_looked.set(true);
                node.announce_change();
                attend(&node, &session, streams, &mut election).await
            }
            Err(error) => Err(error),
        };
        node.failover.session.take();
        if node.failover.has_resigned.get() {
            return;
        }
        failures += 1;
        if failures > 1 || !has_been_connected {
            note_outage(&node, Some(format!("{}: {error:#}", endpoint.0)));
            node.announce_change();
            sleep(RETRY_EVERY).await;
        }
    }
}

async fn start_without_etcd(node: Rc<Node>) -> Result<()> {
    if timeout(START_TIMEOUT, node.until(|| node.failover.has_looked.get())).await.is_err() {
        election::resume(&node).await;
        node.failover.has_looked.set(true);
        node.announce_change();
    }
    Ok(())
}

fn note_outage(node: &Node, outage: Option<String>) {
    let before = node.failover.outage.replace(outage.clone());
    match &outage {
        Some(outage) => {
            node.throttle.warn(format!("etcd is lost, so volumes cannot fail over: {outage}"))
        }
        None if before.is_some() => {
            info!("etcd is connected; this relay is {}", node.failover.name)
        }
        None => {}
    }
    if before.is_some() != outage.is_some() {
        let event = if outage.is_some() { "etcd-lost" } else { "etcd-connected" }.into();
        node.journal.record(Entry { event, cause: outage, ..Entry::default() });
    }
}

struct Streams {
    keeper: LeaseKeeper,
    renewals: LeaseKeepAliveStream,
    renewed_at: Instant,
    changes: WatchStream,
}

async fn connect(
    node: &Node,
    endpoint: &EtcdAddress,
    lease: &mut Option<i64>,
) -> Result<(Session, Streams)> {
    // Otherwise a member that is cut off from the rest would keep a watch open, and silent.
    let options =
        ConnectOptions::new().with_require_leader(true).with_connect_timeout(RENEWAL_TIMEOUT);
    let mut client =
        within(TIMEOUT, Client::connect([format!("http://{}", endpoint.0)], Some(options))).await?;
    let prefix = format!("{}/", node.config.etcd_prefix.trim_end_matches('/'));
    // A quick call first, so that a frozen endpoint costs little of the lease.
    let left = within(RENEWAL_TIMEOUT, client.lease_time_to_live(lease.unwrap_or(1), None)).await?;
    let id = match lease.filter(|_| left.ttl() >= 0) {
        Some(id) => id,
        None => *lease.insert(within(TIMEOUT, client.lease_grant(LEASE_SECONDS, None)).await?.id()),
    };
    let (keeper, renewals) = within(RENEWAL_TIMEOUT, client.lease_keep_alive(id)).await?;
    let renewed_at = Instant::now();

    let relay = Relay { run: node.failover.run, name: node.failover.name.clone(), lease: id };
    let (key, options) =
        (format!("{prefix}relays/{}", relay.run), PutOptions::new().with_lease(id));
    within(TIMEOUT, client.put(key, board::encode(&relay), Some(options))).await?;
    let mut keys = client.kv_client().max_decoding_message_size(ANSWER_BYTES_MAX);
    let all = within(TIMEOUT, keys.get(&*prefix, Some(GetOptions::new().with_prefix()))).await?;
    let revision = all.header().context("an answer without a header")?.revision();
    let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
    let mut watcher = client.watch_client().max_decoding_message_size(ANSWER_BYTES_MAX);
    let changes = within(TIMEOUT, watcher.watch(&*prefix, Some(options))).await?;

    let session = Session { client, lease: id, prefix };
    node.failover.board.replace(Board::default());
    all.kvs().iter().for_each(|pair| session.apply(node, pair, Some(pair.value())));
    node.failover.board.borrow_mut().revision = revision;
    Ok((session, Streams { keeper, renewals, renewed_at, changes }))
}

async fn attend(
    node: &Rc<Node>,
    session: &Session,
    streams: Streams,
    election: &mut Election,
) -> Result<Infallible> {
    let Streams { mut keeper, mut renewals, mut renewed_at, mut changes } = streams;
    let renew = async {
        loop {
            sleep_until(renewed_at + RENEW_EVERY).await;
            within(RENEWAL_TIMEOUT, keeper.keep_alive()).await?;
            let renewal = within(RENEWAL_TIMEOUT, renewals.message()).await?;
            ensure!(
                renewal.is_some_and(|renewal| renewal.ttl() > 0),
                "this relay's lease has run out"
            );
            renewed_at = Instant::now();
        }
    };
    let follow = async {
        loop {
            let batch = changes.message().await?.context("it ended the watch")?;
            ensure!(!batch.canceled(), "it ended the watch: {}", batch.cancel_reason());
            for event in batch.events() {
                let pair = event.kv().context("an event without a key")?;
                session.apply(
                    node,
                    pair,
                    (event.event_type() == EventType::Put).then(|| pair.value()),
                );
            }
            node.announce_change();
            // Without it nothing can be claimed, and the next session writes it again.
            let is_listed = node.failover.board.borrow().relay(node.failover.run).is_some();
            ensure!(is_listed, "this relay's key has gone");
        }
    };
    tokio::select! {
        ended = renew => ended,
        ended = follow => ended,
        ended = election.run(node, session) => ended,
    }
}

impl Session {
    pub(super) fn of(node: &Node) -> Result<Self> {
        ensure!(
            node.has_etcd(),
            "this relay has no etcd; start the other one with --takeover instead"
        );
        node.failover.session.borrow().clone().with_context(|| {
            let outage = node.failover.outage.borrow().clone();
            format!(
                "this needs etcd: {}",
                outage.as_deref().unwrap_or("it is being reconnected; try again")
            )
        })
    }

    fn apply(&self, node: &Node, pair: &KeyValue, value: Option<&[u8]>) {
        let key = String::from_utf8_lossy(pair.key());
        let end = key.strip_prefix(&self.prefix).unwrap_or_default();
        if let Err(error) = node.failover.board.borrow_mut().apply(end, value, pair.mod_revision())
        {
            node.throttle.warn(format!("etcd's key {key:?} is left as it is: {error:#}"));
        }
    }

    async fn get(&self, key: &str) -> Result<Option<KeyValue>> {
        let found =
            within(TIMEOUT, self.client.clone().get(format!("{}{key}", self.prefix), None)).await?;
        Ok(found.kvs().first().cloned())
    }

    /// False if the key has changed since `revision`, which is 0 for one that does not exist. If true,
    /// the board shows the change.
    async fn swap(
        &self,
        node: &Node,
        key: &str,
        revision: i64,
        also: Option<Compare>,
        change: impl FnOnce(String) -> TxnOp,
    ) -> Result<bool> {
        let key = format!("{}{key}", self.prefix);
        let is_unchanged = Compare::mod_revision(&*key, CompareOp::Equal, revision);
        let swap = Txn::new()
            .when(Vec::from_iter(also.into_iter().chain([is_unchanged])))
            .and_then([change(key)]);
        let outcome = within(TIMEOUT, self.client.clone().txn(swap)).await?;
        if outcome.succeeded() {
            let revision = outcome.header().context("an answer without a header")?.revision();
            let shown = node.until(|| node.failover.board.borrow().revision >= revision);
            timeout(TIMEOUT, shown).await.context("its watch is behind")?;
        }
        Ok(outcome.succeeded())
    }

    /// `owner` names the revision that it replaces.
    pub(super) async fn set_owner(
        &self,
        node: &Node,
        volume: &VolumeName,
        owner: Owner,
    ) -> Result<bool> {
        let Some(lease) = node.failover.board.borrow().relay(owner.relay).map(|relay| relay.lease)
        else {
            return Ok(false);
        };
        let put =
            |key| TxnOp::put(key, board::encode(&owner), Some(PutOptions::new().with_lease(lease)));
        self.swap(node, &format!("owners/{volume}"), owner.revision, None, put).await
    }

    pub(super) async fn release(
        &self,
        node: &Node,
        volume: &VolumeName,
        owner: Owner,
    ) -> Result<bool> {
        self.swap(node, &format!("owners/{volume}"), owner.revision, None, |key| {
            TxnOp::delete(key, None)
        })
        .await
    }

    /// The board may be old, as after a pause of this process.
    pub(super) async fn confirms(&self, volume: &VolumeName, owner: Owner) -> Result<bool> {
        let pair = self.get(&format!("owners/{volume}")).await?;
        Ok(pair.is_some_and(|pair| pair.mod_revision() == owner.revision))
    }

    /// False if the catalogue has a later version than `base`, or if this relay must be the elected
    /// one and is not.
    pub(super) async fn publish(
        &self,
        node: &Node,
        volume: &VolumeName,
        base: u64,
        known: &Known,
        as_owner: bool,
    ) -> Result<bool> {
        let key = format!("volumes/{volume}");
        let stored = self.get(&key).await?;
        if let Some(stored) = &stored
            && board::decode::<Known>(stored.value()).context(key.clone())?.version > base
        {
            return Ok(false);
        }
        let is_owner =
            Compare::lease(format!("{}owners/{volume}", self.prefix), CompareOp::Equal, self.lease);
        let revision = stored.map_or(0, |stored| stored.mod_revision());
        let put = |key| TxnOp::put(key, board::encode(known), None);
        self.swap(node, &key, revision, as_owner.then_some(is_owner), put).await
    }
}

/// Gives it its next version.
pub(crate) async fn publish(
    node: &Node,
    volume: &VolumeName,
    known: &mut Known,
    as_owner: bool,
) -> Result<()> {
    let base = known.version;
    known.version = (base + 1).max(unix_ms(SystemTime::now()));
    let published = Session::of(node)?.publish(node, volume, base, known, as_owner).await;
    ensure!(
        published.context("etcd has failed, and the change may or may not take effect")?,
        "another relay has just changed {volume}, or been elected for it; try again"
    );
    Ok(())
}

/// Frees this relay's volumes at once, and not when its lease runs out.
pub(crate) async fn resign(node: &Node) {
    node.failover.has_resigned.set(true);
    if let Ok(Session { mut client, lease, .. }) = Session::of(node) {
        _ = within(RENEWAL_TIMEOUT, client.lease_revoke(lease)).await;
    }
}
