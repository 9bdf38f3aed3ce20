//! Carries out the move that the cluster has ordered for a volume, as a change of its members.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_protocol::{ReplicaId, ReplicaState, ReplicaStatus};
use tokio::time::{Instant, sleep, timeout};
use tracing::info;

use super::command::{Cause, begin};
use super::edit;
use crate::admin::Member;
use crate::catalog::{Move, Purpose, Stage};
use crate::placement::{self, Standing};
use crate::relay::links::{self, Link};
use crate::relay::{Relay, Term};
use crate::support::refusal::{ErrorCode, Refusal};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A target that makes no progress is given up after `rebuild_after`, but within these bounds.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(60));
/// A target that is dropped this often, as for a full disk, will not get to the end.
const DISCONNECTIONS_MAX: u64 = 30;

/// `None` unless the term serves.
pub(in crate::relay) fn standing(term: &Term) -> Option<Standing> {
    let is_current = |link: &&Rc<Link>| term.is_current_member(link);
    let current = term.links().iter().filter(is_current).map(|it| it.absolute.clone()).collect();
    let is_doubtful = |replica: &ReplicaStatus| {
        replica.is_member
            && (replica.damaged_blocks > 0 || replica.needs_check.is_some() || replica.went_back)
    };
    let standing = term.reported(|status| Standing {
        epoch: status.epoch,
        members: status.members.clone(),
        current,
        is_in_doubt: status.damage != Default::default()
            || status.replicas.iter().any(is_doubtful)
            || term.scrub.has_forgotten_damage.get(),
    });
    standing.filter(|_| term.is_serving() && term.has_recalled_damage.get())
}

/// A member that a placed volume's record has lost track of, as when one relay gives up a target that
/// its successor has just admitted. It could never be current again.
fn stray(term: &Term) -> Option<ReplicaId> {
    let record = Some(term.record()).filter(|it| it.copies.is_some() && it.is_at_rest())?;
    let is_listed = |id: &&ReplicaId| record.replicas.iter().any(|it| it.id == Some(**id));
    let stray = term.reported(|it| it.members.iter().find(|id| !is_listed(id)).copied())??;
    let is_settled = |link: &Rc<Link>| {
        let id = term.report_of(link).and_then(|report| report.replica);
        term.is_current_member(link) && id == record.id_at(&link.absolute)
    };
    (term.links().iter().all(is_settled) && !links::differ_from_record(term)).then_some(stray)
}

/// Runs for as long as the term lasts.
pub(super) async fn follow(relay: &Rc<Relay>, term: &Rc<Term>) -> Result<()> {
    loop {
        let has_work = || term.record().open_move().is_some() || stray(term).is_some();
        term.until(|| term.is_serving() && has_work()).await;
        // Every volume has this task, so it must be small while it waits.
        if let Err(error) = Box::pin(carry(relay, term)).await {
            term.log().warn(format!("{}: moving a copy: {error:#}", term.name()));
            sleep(LOOK_EVERY).await;
        }
    }
}

/// Returns once the move is over, or the term does not serve.
async fn carry(relay: &Rc<Relay>, term: &Rc<Term>) -> Result<()> {
    let Some(first) = term.record().open_move().cloned() else {
        return drop_stray(relay, term).await;
    };
    let _turn = match first.purpose {
        Purpose::Refill => Some(relay.placement.refills.acquire().await?),
        _ => None,
    };
    let patience = relay.runtime.config.rebuild_after.0.clamp(PATIENCE.0, PATIENCE.1);
    let mut hopeful_at = Instant::now();
    loop {
        let (changing, record) = (term.changing.lock().await, term.record());
        let is_same = |order: &&Move| (&order.from, &order.to) == (&first.from, &first.to);
        let Some(order) = record.open_move().filter(is_same).filter(|_| term.is_serving()) else {
            return Ok(());
        };
        let is_overdue = hopeful_at.elapsed() > patience;
        match (&order.stage, record.joining.as_ref().and_then(|it| term.link_at(it))) {
            (Stage::Ordered, _) => match start(relay, term, order).await {
                Ok(()) => hopeful_at = Instant::now(),
                Err(error) if is_overdue || is_final(&error) => {
                    return fail(relay, term, order, format!("{error:#}")).await;
                }
                Err(_) => {}
            },
            (_, Some(link)) => {
                let state = term.replica_state(&link);
                if matches!(state, ReplicaState::Current | ReplicaState::Repairing) {
                    hopeful_at = Instant::now();
                } else if is_overdue || link.disconnections.get() > DISCONNECTIONS_MAX {
                    let trouble = link.trouble.borrow().clone();
                    let trouble = trouble.unwrap_or_else(|| "it does not answer".into());
                    return fail(relay, term, order, format!("{}: {trouble}", link.address)).await;
                }
            }
            (_, None) => {}
        }
        drop(changing);
        _ = timeout(LOOK_EVERY, term.until(|| term.record() != record)).await;
    }
}

/// Whether another try would fare no better.
fn is_final(error: &anyhow::Error) -> bool {
    use ErrorCode::*;
    matches!(
        Refusal::of(error).code,
        InvalidArgument | LimitReached | NoRoom | NoSuchMember | ReplicaOccupied | ReplicaRefused
    )
}

/// What a new copy will take at once on its disk.
fn needed_bytes(term: &Term) -> u64 {
    let (record, links) = (term.record(), term.links());
    let current = links.iter().filter(|link| term.is_current_member(link));
    let used = current.map(|link| term.counters.links[link.slot].space().used).min();
    if record.is_thick { record.size_bytes } else { used.unwrap_or(0).min(record.size_bytes) }
}

/// The caller holds `changing`.
async fn start(relay: &Rc<Relay>, term: &Rc<Term>, order: &Move) -> Result<()> {
    links::follow_record(relay, term).await?;
    let (name, record) = (term.name(), term.record());
    let standing = standing(term).context("it is not serving")?;
    let history = placement::history_of(relay, &record, &standing).await?;
    if let Some(to) = &order.to {
        let checks = async {
            let has_copy = record.spare_copies.iter().any(|copy| copy.address == to.address);
            placement::check_disk(relay, name, to, if has_copy { 0 } else { needed_bytes(term) })
                .await?;
            placement::check_reusable(relay, &record, to, (&standing, &history)).await
        };
        checks.await.with_context(|| to.address.to_string())?;
    }
    let (add, remove) =
        (order.to.as_ref().map(|to| &to.address), order.from.clone().map(Member::At));
    begin(relay, term, &record, add, remove, Cause::Move(order, &history)).await?;
    let from = order.from.iter().map(|from| format!(" from {from}"));
    let ends: String = from.chain(add.map(|to| format!(" to {to}"))).collect();
    info!("{name}: moving a copy{ends}, for a {}", order.purpose);
    term.record_event(
        add.or(order.from.as_ref()),
        "moving",
        Some(format!("{}:{ends}", order.purpose)),
    );
    Ok(())
}

/// Ends the move, so that the placer can choose another host. The caller holds `changing`.
async fn fail(relay: &Rc<Relay>, term: &Rc<Term>, order: &Move, cause: String) -> Result<()> {
    let (members, mut has_failed) = (standing(term).context("it is not serving")?.members, false);
    // The core would go on repairing it.
    if let Some(link) = term.record().joining.as_ref().and_then(|it| term.link_at(it)) {
        links::remove(term, &link).await?;
    }
    edit(relay, term, |record| {
        has_failed = record.open_move() == Some(order) && record.end_move(&members, &cause);
    })
    .await?;
    if has_failed {
        term.log().warn(format!("{}: a {} has failed: {cause}", term.name(), order.purpose));
        term.record_event(order.to.as_ref().map(|to| &to.address), "move-failed", Some(cause));
    }
    Ok(())
}

async fn drop_stray(relay: &Rc<Relay>, term: &Rc<Term>) -> Result<()> {
    let _changing = term.changing.lock().await;
    let (Some(id), seen) = (stray(term), term.record()) else { return Ok(()) };
    edit(relay, term, |record| {
        if *record == *seen {
            record.begin_removing_stray(id);
        }
    })
    .await
}
