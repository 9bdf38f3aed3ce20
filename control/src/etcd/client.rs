//! One connection to one endpoint of etcd: a lease, a watch, and transactions.

use std::cell::RefCell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use etcd_client::{
    Client, Compare, CompareOp, EventType, GetOptions, KeyValue, PutOptions, Txn, TxnOp,
    WatchOptions, WatchStream,
};
use tercet_fabric::HostPort;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use super::channel::{Channel, within};
use super::{Change, LeaseTerms, TIMEOUT};
use crate::config::EtcdCredentials;
use crate::election::{Key, Lease, SETTLING_TIME, Transaction};

/// The most that etcd sends. The client's own limit is 4 MiB.
const ANSWER_BYTES_MAX: usize = i32::MAX as usize;
/// How soon credentials that etcd has refused are tried again. A login is work for etcd.
const RETRY_CREDENTIALS: Duration = Duration::from_secs(1);
const WRONG_PASSWORD: &str = "invalid user ID or password";

#[derive(Clone)]
pub(crate) struct Connection {
    /// A reload replaces it. Watches and renewals stay on the one that they began on.
    channel: Rc<RefCell<Rc<Channel>>>,
    host: String,
    address: SocketAddr,
    credentials: watch::Receiver<EtcdCredentials>,
    pub lease: i64,
    terms: LeaseTerms,
    /// The prefix of the cluster's keys, with its last slash.
    prefix: String,
}

pub(crate) struct Watch(WatchStream);

fn with_last_slash(prefix: &str) -> String {
    format!("{}/", prefix.trim_end_matches('/'))
}

/// Returns the first success among the endpoint's addresses, or the last failure.
async fn at_any_address<T>(
    endpoint: &HostPort,
    attempt: impl AsyncFn(SocketAddr) -> Result<T>,
) -> Result<T> {
    let mut outcome = Err(anyhow!("it has no address"));
    for address in endpoint.resolve().await? {
        outcome = attempt(address).await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

/// Logs in, and shows that etcd has a leader and lets this user read the cluster's keys.
async fn open_checked(
    host: &str,
    address: SocketAddr,
    prefix: &str,
    credentials: &EtcdCredentials,
) -> Result<Rc<Channel>> {
    let channel = Channel::new(host, address, credentials.clone(), TIMEOUT).await?;
    let counting = || Some(GetOptions::new().with_prefix().with_count_only());
    let check = async {
        channel.log_in(Instant::now()).await?;
        channel.call(TIMEOUT, async |mut client: Client| client.get(prefix, counting()).await).await
    };
    channel.begin(TIMEOUT, check).await?;
    Ok(channel)
}

/// Tries the credentials, and changes nothing. Returns the faults that the member reports of itself.
pub(crate) async fn examine(
    endpoint: &HostPort,
    prefix: &str,
    credentials: &EtcdCredentials,
) -> Result<Vec<String>> {
    let prefix = with_last_slash(prefix);
    let open = async |address| open_checked(&endpoint.host, address, &prefix, credentials).await;
    let channel = at_any_address(endpoint, open).await?;
    let status = channel.call(TIMEOUT, async |mut client: Client| client.status().await).await;
    // Some releases show their status only to root.
    Ok(status.map(|status| status.errors().to_vec()).unwrap_or_default())
}

async fn grant_lease(channel: &Channel, seconds: i64) -> Result<i64> {
    let grant = async |mut client: Client| client.lease_grant(seconds, None).await;
    Ok(channel.call(TIMEOUT, grant).await?.id())
}

impl Connection {
    /// Keeps the lease of an earlier connection, if that has not run out.
    pub(crate) async fn open(
        endpoint: &HostPort,
        prefix: &str,
        credentials: watch::Receiver<EtcdCredentials>,
        lease: Option<i64>,
        terms: LeaseTerms,
    ) -> Result<Self> {
        let (host, timeout) = (&endpoint.host, terms.renewal_timeout);
        let open = async |address| {
            let (began, present) = (Instant::now(), credentials.borrow().clone());
            let channel = Channel::new(host, address, present, timeout).await?;
            // A quick call first, so that a frozen endpoint costs little of the lease.
            let ask = async |mut it: Client| it.lease_time_to_live(lease.unwrap_or(1), None).await;
            let left = channel.begin(timeout, channel.call(timeout, ask)).await?;
            if let Err(error) = channel.log_in(began).await {
                if format!("{error:#}").contains(WRONG_PASSWORD) {
                    sleep(RETRY_CREDENTIALS).await;
                }
                return Err(error);
            }
            let lease = match lease.filter(|_| left.ttl() >= 0) {
                Some(lease) => lease,
                None => grant_lease(&channel, terms.seconds).await?,
            };
            Ok((channel, address, lease))
        };
        let (channel, address, lease) = at_any_address(endpoint, open).await?;
        let (channel, prefix) = (Rc::new(channel.into()), with_last_slash(prefix));
        Ok(Self { channel, host: host.clone(), address, credentials, lease, terms, prefix })
    }

    fn channel(&self) -> Rc<Channel> {
        self.channel.borrow().clone()
    }

    /// It also takes up the credentials that a reload brings.
    pub(crate) async fn keep_lease(&self) -> Result<Infallible> {
        tokio::select! {
            ended = self.renew_lease() => ended,
            ended = self.follow_credentials() => ended,
        }
    }

    async fn renew_lease(&self) -> Result<Infallible> {
        let LeaseTerms { renew_every, renewal_timeout, .. } = self.terms;
        let begin = async |mut client: Client| client.lease_keep_alive(self.lease).await;
        let (mut keeper, mut renewals) = self.channel().call(renewal_timeout, begin).await?;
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

    /// Keeps the old credentials until etcd takes the new, so that either side may change first.
    async fn follow_credentials(&self) -> Result<Infallible> {
        let (mut credentials, mut reported) = (self.credentials.clone(), None);
        loop {
            let wanted = credentials.borrow_and_update().clone();
            if wanted == self.channel().credentials {
                reported = None;
                credentials.changed().await?;
                continue;
            }
            match open_checked(&self.host, self.address, &self.prefix, &wanted).await {
                Ok(channel) => {
                    self.channel.replace(channel);
                    info!("etcd has taken the new credentials");
                }
                Err(error) => {
                    let cause = format!("{error:#}");
                    if reported.replace(cause.clone()).as_ref() != Some(&cause) {
                        warn!("the new credentials for etcd do not work yet: {cause}");
                    }
                    sleep(RETRY_CREDENTIALS).await;
                }
            }
        }
    }

    pub(crate) async fn revoke_lease(&self) {
        let revoke = async |mut client: Client| client.lease_revoke(self.lease).await;
        _ = self.channel().call(self.terms.renewal_timeout, revoke).await;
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
        let list = async |client: Client| {
            let mut keys = client.kv_client().max_decoding_message_size(ANSWER_BYTES_MAX);
            keys.get(&*start, Some(GetOptions::new().with_prefix())).await
        };
        let channel = self.channel();
        let all = channel.call(TIMEOUT, list).await?;
        let revision = all.header().context("an answer without a header")?.revision();
        let options = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
        // etcd checks a watch's token only now, and the listing has just shown that it is valid.
        let mut watcher = channel.client.watch_client().max_decoding_message_size(ANSWER_BYTES_MAX);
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
        let channel = self.channel();
        let unchanged = unchanged.iter().map(|(key, revision)| {
            Compare::mod_revision(self.name(key), CompareOp::Equal, *revision)
        });
        let (conditions, mut operations) = (Vec::from_iter(unchanged), Vec::new());
        for (key, value, lease) in writes {
            let lease = match lease {
                Lease::None => 0,
                Lease::OfRelay(lease) => lease,
                Lease::Settling => grant_lease(&channel, SETTLING_TIME.as_secs() as i64).await?,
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
        let transaction = Txn::new().when(conditions).and_then(operations);
        let commit = async |mut client: Client| client.txn(transaction.clone()).await;
        let outcome = channel.call(TIMEOUT, commit).await?;
        let revision = outcome.header().context("an answer without a header")?.revision();
        Ok(outcome.succeeded().then_some(revision))
    }
}
