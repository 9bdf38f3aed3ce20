//! Gives the election what it needs to know, and carries out what it decides.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use tercet_protocol::{Cause, Epoch, RelayStatus, ReplicaState, RunId, VolumeId, VolumeState};
use tokio::sync::Notify;
use tokio::task::coop::consume_budget;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::Etcd;
use crate::catalog::Environment;
use crate::config::{Durability, ReplicaAddress};
use crate::election::{self, Action, Key, PROBE_EVERY, Situation, TermState, Transaction};
use crate::relay::changes::Changes;
use crate::relay::{Life, Relay, Term, lifecycle};
use crate::rpc::survey;
use crate::support::{random_id, unix_ms};

const DECIDE_EVERY: Duration = Duration::from_millis(250);
/// etcd takes at most 128 conditions in a transaction, and as many writes.
const BATCH_MAX: usize = 100;
const COMMITS_AT_ONCE: usize = 16;
/// For this long after its connection to etcd has ended, a standby's keys are fresh enough to take
/// over by. The lost relay's host may have been etcd's too.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// A search for volumes to take over looks at them all, and is followed by a pause this many times as long.
const PAUSE_PER_SEARCH: u32 = 8;

#[derive(Default)]
pub(super) struct State {
    changes: Rc<Changes>,
    /// Something has changed that concerns every volume.
    has_all_changed: Cell<bool>,
    /// A replica has lost a relay, or an owner has changed.
    takeover_due: Notify,
    /// When the relay last took part in elections.
    last_pass: Cell<Option<Duration>>,
}

impl Etcd {
    pub(in crate::relay) fn changes(&self) -> Rc<Changes> {
        self.elections.changes.clone()
    }

    pub(in crate::relay) fn note_change(&self, id: VolumeId) {
        self.elections.changes.note(id);
    }

    /// Call after the snapshot has taken in these keys, or all if `None`.
    pub(super) fn note_keys(&self, keys: Option<&[Key]>) {
        let State { changes, has_all_changed, takeover_due, .. } = &self.elections;
        for key in keys.unwrap_or(&[Key::Cluster]) {
            match key {
                Key::Owner(id) | Key::Volume(id) => changes.note(*id),
                Key::Cluster | Key::Settling | Key::Relay(_) => has_all_changed.set(true),
                _ => {}
            }
        }
        changes.wake();
        takeover_due.notify_one();
    }

    pub(in crate::relay) fn note_report(&self, from: ReplicaAddress, run: RunId, is_lost: bool) {
        self.memory.borrow_mut().note_report(from, run, is_lost, now());
        self.elections.takeover_due.notify_one();
    }
}

/// Takes over from lost relays for as long as this one runs. That must not wait for etcd, as an
/// election's commits do.
pub(super) fn start(relay: &Rc<Relay>) {
    let (runtime, relay) = (&relay.runtime, relay.clone());
    runtime.spawn(async move {
        let Some(etcd) = &relay.etcd else { return Ok(()) };
        loop {
            etcd.elections.takeover_due.notified().await;
            let is_fresh = etcd.connection.borrow().is_some()
                || etcd.elections.last_pass.get().is_some_and(|at| now() < at + FRESH_FOR);
            if is_fresh {
                take_over(&relay, etcd).await;
            }
        }
    });
}

async fn take_over(relay: &Rc<Relay>, etcd: &Etcd) {
    let began = now();
    let taken: Vec<_> = {
        let (snapshot, catalog) = (etcd.snapshot.borrow(), relay.catalog.borrow());
        let memory = &mut etcd.memory.borrow_mut();
        let ids = election::take_over(etcd.run, &snapshot, &catalog, memory, began);
        let with_owner = |id| Some((id, snapshot.name_of(snapshot.owner(id)?.relay)));
        ids.into_iter().filter_map(with_owner).collect()
    };
    let pause = (now() - began) * PAUSE_PER_SEARCH;
    for (id, owner) in taken {
        if let Some(ending) = relay.term(id).filter(|term| term.life.get() > Life::OnCore) {
            relay.runtime.spawn(retry_after(relay.clone(), ending));
        } else if let Some(label) = relay.label_of(id) {
            let cause = format!("a majority of its replicas have lost the relay {owner}");
            info!("{label}: this relay takes over, since {cause}");
            relay.record_event(&label, "takeover", Some(cause));
            begin(relay, id, true).await;
        }
        consume_budget().await;
    }
    sleep(pause).await;
}

/// Looks for volumes to take over again once this term, which is in the way, has ended.
async fn retry_after(relay: Rc<Relay>, term: Rc<Term>) -> Result<()> {
    term.until(|| term.life.get() == Life::Over).await;
    if let Some(etcd) = &relay.etcd {
        etcd.memory.borrow_mut().forget_takeover(term.id);
        etcd.elections.takeover_due.notify_one();
    }
    Ok(())
}

/// The election's clock.
pub(super) fn now() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

pub(super) async fn run(relay: &Rc<Relay>, etcd: &Etcd) -> Result<Infallible> {
    let (state, mut next_review) = (&etcd.elections, now());
    loop {
        state.last_pass.set(Some(now()));
        let setup = etcd.snapshot.borrow().next_setup(
            &relay.catalog.borrow(),
            random_id()?,
            unix_ms(SystemTime::now()),
        );
        etcd.commit(relay, setup).await?;
        let mut ids = state.changes.take();
        if state.has_all_changed.take() {
            let (snapshot, catalog) = (etcd.snapshot.borrow(), relay.catalog.borrow());
            ids.extend(election::all_volumes(
                &snapshot,
                &catalog,
                relay.terms.borrow().keys().copied(),
            ));
        }
        if next_review <= now() {
            next_review = now() + DECIDE_EVERY;
            ids.extend(etcd.memory.borrow().unsettled());
        }
        for record in ids.iter().filter_map(|&id| relay.catalog.borrow().get(id)) {
            relay.stay_connected(record.addresses());
        }
        act(relay, etcd, decide(relay, etcd, &ids)).await?;
        _ = timeout(next_review.saturating_sub(now()), state.changes.next()).await;
    }
}

fn decide(relay: &Relay, etcd: &Etcd, ids: &BTreeSet<VolumeId>) -> Vec<(VolumeId, Action)> {
    if relay.runtime.is_stopping() {
        return Vec::new();
    }
    let terms: BTreeMap<_, _> =
        ids.iter().filter_map(|&id| Some((id, state_of(&*relay.term(id)?)))).collect();
    let (snapshot, catalog) = (etcd.snapshot.borrow(), relay.catalog.borrow());
    let situation =
        Situation { me: etcd.run, snapshot: &snapshot, catalog: &catalog, terms: &terms };
    election::decide_on(ids, &situation, &mut etcd.memory.borrow_mut(), now())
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
        // The members that join right behind the majority are no news, and no sign of trouble.
        view: term.view().filter(|view| term.has_started() || view.state != VolumeState::Serving),
    }
}

/// One commit for each volume would take seconds for a thousand, so owners change in batches.
async fn act(relay: &Rc<Relay>, etcd: &Etcd, actions: Vec<(VolumeId, Action)>) -> Result<()> {
    let (mut owners, mut others, mut beginnings) = (Vec::new(), Vec::new(), Vec::new());
    for (id, action) in actions {
        match action {
            Action::Commit(change) if matches!(change.writes[..], [(Key::Owner(_), ..)]) => {
                owners.push(change)
            }
            Action::Commit(change) => others.push(change),
            Action::End => relay.term(id).into_iter().for_each(|term| end(relay, term)),
            Action::Probe => relay.runtime.spawn(probe(relay.clone(), id)),
            Action::Begin { revision } => beginnings.push((id, revision)),
        }
    }
    let batches = stream::iter(beginnings.chunks(BATCH_MAX)).map(Ok);
    let begun =
        batches.try_for_each_concurrent(COMMITS_AT_ONCE, |batch| begin_elected(relay, etcd, batch));
    let changes = stream::iter(owners.chunks(BATCH_MAX).map(merge).chain(others)).map(Ok);
    let commit = async |change| etcd.commit(relay, Some(change)).await.map(drop);
    tokio::try_join!(begun, changes.try_for_each_concurrent(COMMITS_AT_ONCE, commit)).map(drop)
}

/// If the result fails for one volume's sake, all are decided again.
fn merge(changes: &[Transaction]) -> Transaction {
    let unchanged: BTreeSet<_> = changes.iter().flat_map(|it| it.unchanged.clone()).collect();
    let writes = changes.iter().flat_map(|change| change.writes.clone()).collect();
    Transaction { unchanged: unchanged.into_iter().collect(), writes }
}

/// Asks etcd first, since the snapshot may be old, as after a pause of this process.
async fn begin_elected(relay: &Rc<Relay>, etcd: &Etcd, batch: &[(VolumeId, i64)]) -> Result<()> {
    let are_elected = async |batch: &[(VolumeId, i64)]| {
        let unchanged = batch.iter().map(|&(id, revision)| (Key::Owner(id), revision)).collect();
        let check = Transaction { unchanged, writes: Vec::new() };
        anyhow::Ok(etcd.connection()?.commit(check).await?.is_some())
    };
    let are_all_elected = are_elected(batch).await?;
    for one @ &(id, _) in batch {
        let is_elected = are_all_elected || are_elected(&[*one]).await?;
        if let Some(label) =
            relay.label_of(id).filter(|_| is_elected && !relay.runtime.is_stopping())
        {
            info!("{label}: this relay is elected");
            if !begin(relay, id, true).await {
                etcd.memory.borrow_mut().note_failed_start(id);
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
    relay.etcd.iter().for_each(|etcd| etcd.memory.borrow_mut().note_deposed(term.id, now()));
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
