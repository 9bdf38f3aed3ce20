//! Begins and ends a term as a volume's relay, and writes down what the term learns.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use tercet_engine::{Command, VolumeCommand};
use tercet_memory::Share;
use tercet_protocol::{Geometry, READS_MAX, RelayConfig, ReplicaState, RunId, VolumeId};

use super::environment::Peer;
use super::links::{self, Link};
use super::scrub::{self, Scrub};
use super::{Life, Relay, Term, access, integrity, members, notes, snapshots, transfer};
use crate::catalog::{self, Origin, VolumeRecord};
use crate::runtime::Allotment;
use crate::support::random_id;

/// Small buffers that a relay's RDMA links may keep posted or in their send queues.
const LINK_BUFFERS: usize = 512;
/// How long `ready` waits for the other replicas once a majority serves.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(300);
const RETRY_EVERY: Duration = Duration::from_secs(1);

/// Begins a term for a volume, unless it has one.
pub(super) async fn begin(relay: &Rc<Relay>, id: VolumeId, takeover: bool) -> Result<Rc<Term>> {
    if let Some(term) = relay.term(id) {
        return Ok(term);
    }
    let (runtime, record) =
        (&relay.runtime, relay.catalog.borrow().get(id).context("it has been deleted")?);
    let core = runtime.hold_core(&record.name);
    let Allotment { share, endpoint_context, .. } = runtime.pools.allot(&runtime.cores[*core])?;
    let scrub = Scrub::new(record.settings.scrub_every, [relay.file.notes(id).scrub, record.scrub]);
    let term = Rc::new(Term::new(
        runtime.clone(),
        record,
        core,
        share.stock().clone(),
        endpoint_context,
        scrub,
        relay.etcd.as_ref().map(|etcd| etcd.changes()),
    ));
    relay.terms.borrow_mut().insert(id, term.clone());
    relay.term_keys.borrow_mut().insert(term.key.0, id);
    term.spawn(bring_up(relay.clone(), term.clone(), share, takeover));
    term.announce_change();
    Ok(term)
}

/// Lets the term's clients finish, flushes, and returns when the volume has left its core.
pub(super) async fn end(relay: &Relay, term: &Term) {
    if term.life.get() == Life::Starting {
        close(relay, term);
    } else if term.life.get() == Life::OnCore {
        term.set_life(Life::Retiring);
        relay.runtime.send(term.core(), Command::RemoveRelay(term.key)).await;
    }
    term.until_or_stop(|| term.life.get() == Life::Over).await;
}

/// Keeps what the term has found, once the core has made its last report.
pub(super) fn wind_up(relay: &Relay, term: &Term) {
    notes::take(relay, term);
    integrity::report_last_sums(term);
}

pub(super) fn close(relay: &Relay, term: &Term) {
    wind_up(relay, term);
    relay.terms.borrow_mut().remove(&term.id);
    relay.term_keys.borrow_mut().remove(&term.key.0);
    if relay.catalog.borrow().entry(term.id).is_some() {
        relay.standby_since.borrow_mut().insert(term.id, SystemTime::now());
    }
    term.set_life(Life::Over);
}

/// Whether the process has no reason to live if this volume cannot start.
pub(super) fn is_vital(relay: &Relay, term: &Term) -> bool {
    !relay.has_etcd() && term.record().origin == Origin::Config && !term.has_served.get()
}

async fn bring_up(relay: Rc<Relay>, term: Rc<Term>, share: Share, takeover: bool) -> Result<()> {
    let record = term.record();
    for (slot, address) in record.addresses().enumerate() {
        let address = relay.spelling_of(&term.name, address);
        let is_configured =
            relay.configured(&term.name).is_some_and(|given| given.replicas.contains(&address));
        let peer = match relay.peer_at(&address).await {
            // No edit of the config could get the relay past this one.
            Err(error) if !is_configured => Peer::Unusable(format!("{error:#}")),
            peer => peer?,
        };
        term.links.borrow_mut().push(Rc::new(Link::new(slot, address, peer)));
    }
    let (notes, settings) = (relay.file.notes(term.id), &term.settings);
    let config = RelayConfig {
        volume: term.id,
        geometry: Geometry::standard(record.size_bytes),
        link_count: record.replicas.len(),
        name: relay.file.name(),
        // An epoch belongs to one run, and a later term knows nothing of this one's.
        run: RunId(random_id()?),
        last_served: relay.file.last_served(term.id),
        floors: notes.floors(),
        takeover,
        durability: settings.durability,
        no_quorum_timeout: settings.no_quorum_timeout.map(|timeout| timeout.0),
        recovery_grace: settings.recovery_grace.0,
        repair_rate: term.repair_rate.get().bytes_per_second(),
        window_writes: relay.runtime.config.share_size().small_buffers() - READS_MAX - LINK_BUFFERS,
    };
    let (key, counters) = (term.key, term.counters.clone());
    relay.runtime.send(term.core(), Command::AddRelay { key, config, share, counters }).await;
    term.set_life(Life::OnCore);
    term.scrub.has_forgotten_damage.set(notes.has_more_damage);
    for &offset in &notes.damaged_chunks {
        // The term has ended already.
        if term.execute(VolumeCommand::Inspect(offset)).await.is_err() {
            return Ok(());
        }
    }
    term.has_recalled_damage.set(true);
    if term.keep_caps().await.is_err() {
        return Ok(());
    }
    term.links().into_iter().for_each(|link| links::start(&relay, &term, link));
    term.spawn(keep_epoch(relay.clone(), term.clone()));
    term.spawn(keep_learning(relay.clone(), term.clone()));
    term.spawn(members::drive(relay.clone(), term.clone()));
    term.spawn(access::keep_access(relay.clone(), term.clone()));
    term.spawn(integrity::report_sums(term.clone()));
    term.spawn(transfer::run(relay.clone(), term.clone()));

    term.until(|| term.has_served.get()).await;
    let is_settled = |link: &Rc<Link>| {
        term.replica_state(link) == ReplicaState::Current || link.is_unreachable.get()
    };
    _ = tokio::time::timeout(
        STRAGGLER_TIMEOUT,
        term.until(|| term.links.borrow().iter().all(is_settled)),
    )
    .await;
    term.has_started.set(true);
    term.announce_change();
    term.spawn(scrub::run(relay.clone(), term.clone()));
    term.spawn(snapshots::keep_schedule(relay.clone(), term.clone()));
    if relay.has_etcd() {
        term.spawn(scrub::share(relay.clone(), term.clone()));
    }
    Ok(())
}

/// Notes each epoch in which the term serves. If that is lost, a later start is only too modest.
async fn keep_epoch(relay: Rc<Relay>, term: Rc<Term>) -> Result<()> {
    let mut noted = relay.file.last_served(term.id);
    loop {
        term.until(|| term.reported(|status| status.last_served) > Some(noted)).await;
        noted = term.reported(|status| status.last_served).unwrap_or(noted);
        relay.file.set_last_served(term.id, noted);
    }
}

/// Brings the record up to date with the size and the members that the replicas have reported.
fn learn(term: &Term, record: &mut VolumeRecord) {
    record.size_bytes =
        record.size_bytes.max(term.reported(|status| status.size_bytes).unwrap_or(0));
    for link in term.links() {
        let member = term.report_of(&link).filter(|_| term.is_current_member(&link));
        if let Some(id) = member.and_then(|member| member.replica) {
            record.note_id(&link.absolute, id);
        }
    }
}

async fn keep_learning(relay: Rc<Relay>, term: Rc<Term>) -> Result<()> {
    let has_learnt = || {
        let mut learnt = (*term.record()).clone();
        learn(&term, &mut learnt);
        learnt != *term.record()
    };
    loop {
        term.until(|| term.is_serving() && has_learnt()).await;
        let stored = catalog::update(&relay, term.id, |record| {
            learn(&term, record);
            Ok(())
        });
        if let Err(error) = stored.await {
            term.log().warn(format!("{}: {error:#}", term.name));
            tokio::time::sleep(RETRY_EVERY).await;
        }
    }
}
