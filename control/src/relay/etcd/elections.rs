//! Gives the election what it needs to know, and carries out what it decides.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use tercet_protocol::{Cause, Epoch, RelayStatus, ReplicaState, VolumeId, VolumeState};
use tokio::time::timeout;
use tracing::info;

use super::Etcd;
use crate::catalog::Environment;
use crate::config::Durability;
use crate::election::{self, Action, Key, PROBE_EVERY, Situation, TermState, Transaction};
use crate::relay::{Life, Relay, Term, lifecycle};
use crate::rpc::survey;
use crate::support::{random_id, unix_ms};

const DECIDE_EVERY: Duration = Duration::from_millis(250);
const ACTIONS_AT_ONCE: usize = 32;

#[derive(Default)]
pub(super) struct State {}

impl Etcd {
    pub(in crate::relay) fn note_change(&self, _: VolumeId) {}

    /// Call after the snapshot has taken in these keys, or all if `None`.
    pub(super) fn note_keys(&self, _: Option<&[Key]>) {
        _ = &self.elections;
    }
}

/// Runs for as long as the relay does, with etcd or without.
pub(super) fn start(_: &Rc<Relay>) {}

/// The election's clock.
pub(super) fn now() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

pub(super) async fn run(relay: &Rc<Relay>, etcd: &Etcd) -> Result<Infallible> {
    loop {
        let changed = relay.runtime.next_change();
        let setup = etcd.snapshot.borrow().next_setup(
            &relay.catalog.borrow(),
            random_id()?,
            unix_ms(SystemTime::now()),
        );
        etcd.commit(relay, setup).await?;
        for actions in decide(relay, etcd).chunks(ACTIONS_AT_ONCE) {
            try_join_all(actions.iter().map(|(id, action)| act(relay, etcd, *id, action.clone())))
                .await?;
        }
        _ = timeout(DECIDE_EVERY, changed).await;
    }
}

fn decide(relay: &Relay, etcd: &Etcd) -> Vec<(VolumeId, Action)> {
    if relay.runtime.is_stopping() {
        return Vec::new();
    }
    let terms: BTreeMap<_, _> =
        relay.terms.borrow().iter().map(|(&id, term)| (id, state_of(term))).collect();
    let (snapshot, catalog) = (etcd.snapshot.borrow(), relay.catalog.borrow());
    let situation =
        Situation { me: etcd.run, snapshot: &snapshot, catalog: &catalog, terms: &terms };
    election::decide(&situation, &mut etcd.memory.borrow_mut(), now())
}

fn state_of(term: &Term) -> TermState {
    let links = term.links.borrow();
    let is_down =
        |link| term.status.borrow().is_some() && term.replica_state(link) == ReplicaState::Down;
    let reachable =
        links.iter().filter(|link| !link.is_unreachable.get() && !is_down(link)).count();
    TermState {
        is_ending: term.life.get() > Life::OnCore,
        is_serving: term.is_in(VolumeState::Serving),
        is_cut_off: reachable <= links.len() / 2,
        // Other settings can wait for the next term. A promise that every write is durable cannot.
        is_outdated: (term.durability(), term.record().settings.durability)
            == (Durability::Flush, Durability::Always),
        view: term.view(),
    }
}

async fn act(relay: &Rc<Relay>, etcd: &Etcd, id: VolumeId, action: Action) -> Result<()> {
    match action {
        Action::Commit(transaction) => _ = etcd.commit(relay, Some(transaction)).await?,
        Action::End => relay.term(id).into_iter().for_each(|term| end(relay, term)),
        Action::Probe => relay.runtime.spawn(probe(relay.clone(), id)),
        Action::Begin { revision } => {
            // The snapshot may be old, as after a pause of this process.
            let check = Transaction {
                unchanged: vec![(Key::Owner(id), revision)],
                ..Transaction::default()
            };
            let is_elected = etcd.connection()?.commit(check).await?.is_some();
            if let Some(label) =
                relay.label_of(id).filter(|_| is_elected && !relay.runtime.is_stopping())
            {
                info!("{label}: this relay is elected");
                if !begin(relay, id, true).await {
                    etcd.memory.borrow_mut().note_failed_start(id);
                }
            }
        }
    }
    Ok(())
}

/// Without etcd, tries the volumes that this relay has served. That is no takeover, so the replicas
/// refuse if another has served since.
pub(super) async fn resume(relay: &Rc<Relay>) {
    let records: Vec<_> = relay.catalog.borrow().volumes().collect();
    for record in records.iter().filter(|record| record.is_active()) {
        if relay.file.last_served(record.id) > Epoch(0) {
            begin(relay, record.id, false).await;
        }
    }
}

async fn begin(relay: &Rc<Relay>, id: VolumeId, takeover: bool) -> bool {
    match lifecycle::begin(relay, id, takeover).await {
        Ok(term) => term.spawn(end_when_deposed(relay.clone(), term.clone())),
        Err(error) => {
            let label =
                relay.label_of(id).map_or_else(|| id.to_string(), |label| label.to_string());
            relay.runtime.log.warn(format!("{label}: {error:#}"));
            return false;
        }
    }
    true
}

/// If this relay is still the elected one, its next term takes the volume back.
async fn end_when_deposed(relay: Rc<Relay>, term: Rc<Term>) -> Result<()> {
    let is_deposed = |status: &RelayStatus| {
        let is_claimed = status
            .replicas
            .iter()
            .any(|replica| matches!(replica.dismissal, Some(Cause::Promised(_))));
        status.state == VolumeState::Fenced || (status.state == VolumeState::NoQuorum && is_claimed)
    };
    term.until(|| term.reported(is_deposed) == Some(true)).await;
    end(&relay, term);
    Ok(())
}

fn end(relay: &Rc<Relay>, term: Rc<Term>) {
    let (runtime, relay) = (&relay.runtime, relay.clone());
    runtime.spawn(async move {
        if term.life.get() <= Life::OnCore {
            lifecycle::end(&relay, &term).await;
            if relay.label_of(term.id).is_some() {
                info!("{}: standby", term.name());
                term.record_event(None, "standby", Some(relay.why_standby(&term.record())));
            }
        }
        Ok(())
    });
}

async fn probe(relay: Rc<Relay>, id: VolumeId) -> Result<()> {
    let (Some(etcd), Some(record)) = (&relay.etcd, relay.catalog.borrow().get(id)) else {
        return Ok(());
    };
    let answers = survey(record.addresses(), |address| {
        timeout(PROBE_EVERY, relay.probe(address, &record.name))
    });
    let replies: Vec<_> = answers.collect().await;
    let holders = replies
        .iter()
        .filter(|(_, reply)| matches!(reply, Ok(Ok(reply)) if reply.volume() == Some(id)));
    etcd.memory.borrow_mut().note_probe(id, holders.count() >= record.majority());
    Ok(())
}
