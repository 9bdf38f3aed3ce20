//! Keeps a relay connected to etcd, one endpoint at a time, and its snapshot up to date.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use tokio::time::{sleep, timeout};
use tracing::info;

use super::{Etcd, elections};
use crate::election::{Key, Lease, RunningRelay, SETTLING_TIME, Snapshot, Transaction, Value};
use crate::etcd::{Connection, LeaseTerms, TIMEOUT, apply};
use crate::log::events::Entry;
use crate::relay::Relay;
use crate::support::{random_id, unix_ms};

/// The shortest that etcd grants with its default election timeout.
const LEASE_SECONDS_MIN: i64 = 2;
/// This and the next together must exceed 1 s, the pace of `etcd grpc-proxy`.
const RENEW_EVERY: Duration = Duration::from_millis(300);
const RENEWAL_TIMEOUT: Duration = Duration::from_millis(800);
const RETRY_EVERY: Duration = Duration::from_millis(100);
/// An etcd of another cluster stays so until an operator acts.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(1);
/// After this long without etcd, a relay that has just started tries what it served last.
const START_TIMEOUT: Duration = Duration::from_secs(2);

/// The lease must not free the volumes of a relay that has stalled for less than `failover_after`.
fn lease_terms(failover_after: Duration) -> LeaseTerms {
    let seconds = (failover_after + RENEW_EVERY).as_secs_f64().ceil() as i64;
    LeaseTerms {
        seconds: seconds.max(LEASE_SECONDS_MIN),
        renew_every: RENEW_EVERY,
        renewal_timeout: RENEWAL_TIMEOUT,
    }
}

/// Goes on while the process stops, so that its volumes stay its own until they have drained.
pub(in crate::relay) async fn run(relay: Rc<Relay>) {
    let (Some(etcd), config) = (&relay.etcd, &relay.runtime.config) else { return };
    let (mut lease, mut failures, mut has_been_connected) = (None, 0usize, false);
    let terms = lease_terms(config.failover_after.0);
    relay.runtime.spawn(start_without_etcd(relay.clone()));
    elections::start(&relay);
    for endpoint in config.etcd.iter().cycle() {
        let attempt = async {
            let (prefix, credentials) = (&config.etcd_prefix, relay.runtime.etcd_credentials());
            let connection =
                Connection::open(&endpoint.place, prefix, credentials, lease, terms).await?;
            let has_lost_lease =
                lease.replace(connection.lease).is_some_and(|old| old != connection.lease);
            let on_joined = || {
                // A single failure may have been this relay's own pause, or one endpoint's. A stall of
                // etcd ends everyone's lease.
                let was_away = std::mem::take(&mut failures) > config.etcd.len();
                if was_away || has_lost_lease {
                    let delay = if was_away { SETTLING_TIME } else { SETTLING_TIME / 2 };
                    etcd.memory.borrow_mut().delay_claims(elections::now() + delay);
                }
                has_been_connected = true;
            };
            tokio::select! {
                ended = connection.keep_lease() => ended,
                ended = attend(&relay, etcd, &connection, on_joined) => ended,
            }
        };
        let Err(error) = attempt.await;
        etcd.connection.take();
        if etcd.has_resigned.get() {
            return;
        }
        failures += 1;
        if failures > 1 || !has_been_connected {
            note_outage(&relay, etcd, Some(format!("{endpoint}: {error:#}")));
            sleep(if error.is::<Refused>() { RETRY_AFTER_REFUSAL } else { RETRY_EVERY }).await;
        }
    }
}

/// This etcd answers, but is not for this relay.
#[derive(Debug)]
struct Refused;

impl std::fmt::Display for Refused {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("this relay does not use it")
    }
}

async fn start_without_etcd(relay: Rc<Relay>) -> Result<()> {
    let Some(etcd) = &relay.etcd else { return Ok(()) };
    if timeout(START_TIMEOUT, relay.runtime.until(|| etcd.has_looked.get())).await.is_err() {
        elections::resume(&relay).await;
        etcd.has_looked.set(true);
        relay.runtime.announce_change();
    }
    Ok(())
}

fn note_outage(relay: &Relay, etcd: &Etcd, outage: Option<String>) {
    let (before, log) = (etcd.outage.replace(outage.clone()), &relay.runtime.log);
    match &outage {
        Some(outage) => log.warn(format!("etcd is lost, so volumes cannot fail over: {outage}")),
        None if before.is_some() => info!("etcd is connected; this relay is {}", etcd.name),
        None => {}
    }
    if before.is_some() != outage.is_some() {
        let event = if outage.is_some() { "etcd-lost" } else { "etcd-connected" }.into();
        log.record(Entry { event, cause: outage, ..Entry::default() });
    }
    relay.runtime.announce_change();
}

/// Brings the catalogue and the relay's file up to date with the snapshot.
fn update_catalog(relay: &Relay, etcd: &Etcd, keys: Option<&[Key]>) {
    let ids = etcd.snapshot.borrow().update(&mut relay.catalog.borrow_mut(), keys);
    etcd.note_keys(keys);
    relay.placement.note_keys(keys);
    relay.file.follow(&relay.catalog.borrow(), &ids);
    ids.into_iter().for_each(|id| relay.note_change(id));
    if keys.is_none_or(|keys| keys.iter().any(|key| matches!(key, Key::Volume(_) | Key::Cluster))) {
        relay.upkeep_due.notify_one();
    }
}

/// Joins the cluster, and then follows its keys and takes part in its elections.
async fn attend(
    relay: &Rc<Relay>,
    etcd: &Etcd,
    connection: &Connection,
    on_joined: impl FnOnce(),
) -> Result<Infallible> {
    let check = |snapshot: &Snapshot| {
        snapshot.check_cluster(&relay.catalog.borrow()).map_err(|error| error.context(Refused))
    };
    let (keys, revision, mut watch) = connection.list_and_watch("").await?;
    let mut snapshot = Snapshot::default();
    apply(&relay.runtime.log, &mut snapshot, keys);
    snapshot.revision = revision;
    loop {
        check(&snapshot)?;
        let setup =
            snapshot.next_setup(&relay.catalog.borrow(), random_id()?, unix_ms(SystemTime::now()));
        let is_joining = setup.is_none();
        let joining = || {
            let (name, nvme) = (etcd.name.clone(), etcd.nvme_ports.borrow().clone());
            let own = Value::Relay(RunningRelay { name, lease: connection.lease, nvme });
            Transaction {
                writes: vec![(Key::Relay(etcd.run), Some(own), Lease::OfRelay(connection.lease))],
                ..Transaction::default()
            }
        };
        // If it fails, another relay has been quicker, and the watch shows that.
        let awaited = connection
            .commit(setup.unwrap_or_else(joining))
            .await?
            .unwrap_or(snapshot.revision + 1);
        while snapshot.revision < awaited {
            let changes = timeout(TIMEOUT, connection.next_changes(&mut watch)).await;
            apply(
                &relay.runtime.log,
                &mut snapshot,
                anyhow::Context::context(changes, "its watch is behind")??,
            );
        }
        if is_joining {
            break;
        }
    }
    check(&snapshot)?;
    on_joined();
    etcd.snapshot.replace(snapshot);
    etcd.connection.replace(Some(connection.clone()));
    etcd.has_looked.set(true);
    update_catalog(relay, etcd, None);
    note_outage(relay, etcd, None);

    let follow = async {
        loop {
            let changes = connection.next_changes(&mut watch).await?;
            let keys: Vec<_> = changes.iter().map(|change| change.key.clone()).collect();
            apply(&relay.runtime.log, &mut etcd.snapshot.borrow_mut(), changes);
            check(&etcd.snapshot.borrow())?;
            // Without these nothing can be claimed, and the next connection writes them again.
            ensure!(etcd.is_running(etcd.run), "this relay's key has gone");
            ensure!(etcd.snapshot.borrow().cluster().is_some(), "the cluster's key has gone");
            update_catalog(relay, etcd, Some(&keys));
            relay.runtime.announce_change();
        }
    };
    tokio::select! {
        ended = follow => ended,
        ended = elections::run(relay, etcd) => ended,
    }
}
