//! One connection to one endpoint of etcd: a lease, a watch, and transactions.

use std::convert::Infallible;
use std::error::Error as _;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, Error, EventType, GetOptions, KeyValue, PutOptions,
    Txn, TxnOp, WatchOptions, WatchStream,
};
use tercet_fabric::HostPort;
use tokio::time::{sleep, timeout};

use super::{Change, LeaseTerms, TIMEOUT};
use crate::election::{Key, Lease, SETTLING_TIME, Transaction};

/// The most that etcd sends. The client's own limit is 4 MiB.
const ANSWER_BYTES_MAX: usize = i32::MAX as usize;

#[derive(Clone)]
pub(crate) struct Connection {
    client: Client,
    pub lease: i64,
    terms: LeaseTerms,
    /// The prefix of the cluster's keys, with its last slash.
    prefix: String,
}

pub(crate) struct Watch(WatchStream);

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

impl Connection {
    /// Keeps the lease of an earlier connection, if that has not run out.
    pub(crate) async fn open(
        endpoint: &HostPort,
        prefix: &str,
        lease: Option<i64>,
        terms: LeaseTerms,
    ) -> Result<Self> {
        let mut outcome = Err(anyhow!("it has no address"));
        for address in endpoint.resolve().await? {
            outcome = Self::open_at(address.into(), prefix, lease, terms).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn open_at(
        place: HostPort,
        prefix: &str,
        lease: Option<i64>,
        terms: LeaseTerms,
    ) -> Result<Self> {
        let timeout = terms.renewal_timeout;
        // Otherwise a member that is cut off from the rest would keep a watch open, and silent.
        let options = ConnectOptions::new().with_require_leader(true).with_connect_timeout(timeout);
        let mut client =
            within(TIMEOUT, Client::connect([format!("http://{place}")], Some(options))).await?;
        // A quick call first, so that a frozen endpoint costs little of the lease.
        let left = within(timeout, client.lease_time_to_live(lease.unwrap_or(1), None)).await?;
        let lease = match lease.filter(|_| left.ttl() >= 0) {
            Some(lease) => lease,
            None => within(TIMEOUT, client.lease_grant(terms.seconds, None)).await?.id(),
        };
        Ok(Self { client, lease, terms, prefix: format!("{}/", prefix.trim_end_matches('/')) })
    }

    pub(crate) async fn keep_lease(&self) -> Result<Infallible> {
        let LeaseTerms { renew_every, renewal_timeout, .. } = self.terms;
        let (mut keeper, mut renewals) =
            within(renewal_timeout, self.client.clone().lease_keep_alive(self.lease)).await?;
        loop {
            sleep(renew_every).await;
            within(renewal_timeout, keeper.keep_alive()).await?;
            let renewal = within(renewal_timeout, renewals.message()).await?;
            ensure!(
                renewal.is_some_and(|renewal| renewal.ttl() > 0),
                "this process's lease has run out"
            );
        }
    }

    pub(crate) async fn revoke_lease(&self) {
        _ = within(self.terms.renewal_timeout, self.client.clone().lease_revoke(self.lease)).await;
    }

    fn name(&self, key: &Key) -> String {
        format!("{}{key}", self.prefix)
    }

    /// `None` for a key that is not tercet's.
    fn change(&self, pair: &KeyValue, is_deleted: bool) -> Option<Change> {
        let key = Key::parse(pair.key_str().ok()?.strip_prefix(&self.prefix)?)?;
        let value = (!is_deleted).then(|| key.decode(pair.value())).transpose();
        Some(Change { key, value, revision: pair.mod_revision() })
    }

    /// Returns every key that starts with `start`, etcd's revision, and a watch for what comes after that.
    pub(crate) async fn list_and_watch(&self, start: &str) -> Result<(Vec<Change>, i64, Watch)> {
        let start = format!("{}{start}", self.prefix);
        let mut keys = self.client.kv_client().max_decoding_message_size(ANSWER_BYTES_MAX);
        let all = within(TIMEOUT, keys.get(&*start, Some(GetOptions::new().with_prefix()))).await?;
        let revision = all.header().context("an answer without a header")?.revision();
        let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
        let mut watcher = self.client.watch_client().max_decoding_message_size(ANSWER_BYTES_MAX);
        let watch = Watch(within(TIMEOUT, watcher.watch(&*start, Some(options))).await?);
        Ok((
            all.kvs().iter().filter_map(|pair| self.change(pair, false)).collect(),
            revision,
            watch,
        ))
    }

    pub(crate) async fn next_changes(&self, Watch(stream): &mut Watch) -> Result<Vec<Change>> {
        let batch = stream.message().await?.context("it ended the watch")?;
        ensure!(!batch.canceled(), "it ended the watch: {}", batch.cancel_reason());
        let events = batch.events().iter();
        Ok(events
            .filter_map(|event| self.change(event.kv()?, event.event_type() == EventType::Delete))
            .collect())
    }

    /// Returns etcd's revision after the transaction, or `None` if a condition did not hold.
    pub(crate) async fn commit(
        &self,
        Transaction { unchanged, writes }: Transaction,
    ) -> Result<Option<i64>> {
        let mut client = self.client.clone();
        let unchanged = unchanged.iter().map(|(key, revision)| {
            Compare::mod_revision(self.name(key), CompareOp::Equal, *revision)
        });
        let (conditions, mut operations) = (Vec::from_iter(unchanged), Vec::new());
        for (key, value, lease) in writes {
            let lease = match lease {
                Lease::None => 0,
                Lease::OfRelay(lease) => lease,
                Lease::Settling => {
                    within(TIMEOUT, client.lease_grant(SETTLING_TIME.as_secs() as i64, None))
                        .await?
                        .id()
                }
            };
            operations.push(match value {
                Some(value) => TxnOp::put(
                    self.name(&key),
                    value.encode(),
                    Some(PutOptions::new().with_lease(lease)),
                ),
                None => TxnOp::delete(self.name(&key), None),
            });
        }
        let outcome =
            within(TIMEOUT, client.txn(Txn::new().when(conditions).and_then(operations))).await?;
        let revision = outcome.header().context("an answer without a header")?.revision();
        Ok(outcome.succeeded().then_some(revision))
    }
}
