//! Deletion, and the work that a record still asks for when no command is at it. Any relay may do
//! each step, and may repeat it.

use std::cell::RefCell;

use anyhow::Result;
use futures_util::StreamExt;
use tercet_protocol::VolumeId;

use super::create::abandon;
use super::{Absence, Entry, Environment, Phase, VolumeRecord, update};
use crate::config::ReplicaAddress;
use crate::rpc::{ReplicaRequest, survey};
use crate::support::refusal::{ErrorCode, Refusal};

/// A host that stays away this long after a deletion keeps its copy, and the record is forgotten.
const REMOVAL_TIMEOUT_MS: u64 = 30 * 24 * 3600 * 1000;

/// The hosts that have not answered in this round, so that each costs only one wait.
pub(crate) type Unreachable = RefCell<Vec<ReplicaAddress>>;

/// Marks the volume as deleted. Its name is free from then on.
pub(crate) async fn delete(environment: &impl Environment, id: VolumeId) -> Result<()> {
    update(environment, id, |record| {
        if !record.is_gone() {
            record.end(Phase::Deleted { unix_ms: environment.unix_ms() });
        }
        Ok(())
    })
    .await
}

/// Removes the copies of a volume that is gone, and returns why each that stays does so. It skips the
/// addresses in `failed`, and adds those that fail now.
pub(crate) async fn remove_copies(
    environment: &impl Environment,
    id: VolumeId,
    failed: &Unreachable,
) -> Result<Vec<String>> {
    let Some(record) = environment.catalog().get(id) else { return Ok(Vec::new()) };
    let (if_unused, since) = match record.phase {
        // An etcd that was restored from a backup may call a volume abandoned that has data.
        Phase::Abandoned { unix_ms } => (true, unix_ms),
        Phase::Deleted { unix_ms } => (false, unix_ms),
        Phase::Creating { .. } | Phase::Active => return Ok(Vec::new()),
    };
    let (done, errors) =
        ask_each(environment, &record, |_| true, ReplicaRequest::Delete { id, if_unused }, failed)
            .await;
    let is_overdue = environment.unix_ms().saturating_sub(since) > REMOVAL_TIMEOUT_MS;
    if environment.catalog().get(id).is_some() {
        update(environment, id, |newest| {
            if std::mem::discriminant(&newest.phase) == std::mem::discriminant(&record.phase) {
                newest.spare_copies.retain(|copy| !is_overdue && !done.contains(&copy.address));
            }
            Ok(())
        })
        .await?;
    }
    Ok(errors)
}

/// Sends a request about each spare copy that `wants` it. Returns where that worked, and the errors.
async fn ask_each(
    environment: &impl Environment,
    record: &VolumeRecord,
    wants: impl Fn(bool) -> bool,
    request: ReplicaRequest,
    failed: &Unreachable,
) -> (Vec<ReplicaAddress>, Vec<String>) {
    let copies = record
        .spare_copies
        .iter()
        .filter(|copy| wants(copy.may_be_open) && !failed.borrow().contains(&copy.address));
    let addresses: Vec<_> = copies.map(|copy| &copy.address).collect();
    let mut answers =
        survey(addresses, |address| environment.ask(address, &record.name, request.clone()));
    let (mut done, mut errors) = (Vec::new(), Vec::new());
    while let Some((address, answer)) = answers.next().await {
        match answer {
            Ok(_) => done.push(address.clone()),
            Err(error) => {
                errors.push(format!("{address}: {error:#}"));
                if Refusal::of(&error).code != ErrorCode::ReplicaRefused {
                    failed.borrow_mut().push(address.clone());
                }
            }
        }
    }
    (done, errors)
}

pub(crate) fn needs_upkeep(Entry { record, absence, .. }: &Entry) -> bool {
    absence.is_some()
        || !record.is_active()
        || record.spare_copies.iter().any(|copy| copy.may_be_open)
}

/// Takes one step for a record. `is_creating` says whether this process is still making its copies.
pub(crate) async fn upkeep(
    environment: &impl Environment,
    id: VolumeId,
    is_creating: bool,
    failed: &Unreachable,
) -> Result<()> {
    let Some(Entry { record, absence, .. }) = environment.catalog().entry(id).cloned() else {
        return Ok(());
    };
    match (record.phase, absence) {
        (Phase::Creating { creator }, _) => {
            let is_at_work = if creator == environment.run() {
                is_creating
            } else {
                environment.is_running(creator)
            };
            if is_at_work { Ok(()) } else { abandon(environment, id).await }
        }
        (Phase::Active, Some(absence)) => confirm(environment, &record, absence).await,
        (Phase::Active, None) => {
            let (done, _) = ask_each(
                environment,
                &record,
                |may_be_open| may_be_open,
                ReplicaRequest::Close { id },
                failed,
            )
            .await;
            update(environment, id, |record| {
                record
                    .spare_copies
                    .iter_mut()
                    .for_each(|copy| copy.may_be_open &= !done.contains(&copy.address));
                Ok(())
            })
            .await
        }
        (Phase::Abandoned { .. } | Phase::Deleted { .. }, _) => {
            remove_copies(environment, id, failed).await.map(drop)
        }
    }
}

/// Asks the replicas about a volume that etcd lacks. If they hold it, etcd gets it back.
async fn confirm(
    environment: &impl Environment,
    record: &VolumeRecord,
    absence: Absence,
) -> Result<()> {
    let mut answers =
        survey(record.addresses(), |address| environment.probe(address, &record.name));
    let (mut holders, mut others) = (0, 0);
    let is_same = |entry: &Entry| entry.absence == Some(absence) && *entry.record == *record;
    let is_unchanged = || environment.catalog().entry(record.id).is_some_and(is_same);
    while let Some((_, reply)) = answers.next().await {
        let Ok(reply) = reply else { continue };
        *(if reply.volume() == Some(record.id) { &mut holders } else { &mut others }) += 1;
        if holders >= record.majority() && is_unchanged() {
            return environment.swap(Some(record), Some(record.clone())).await.map(drop);
        }
    }
    // Disks that are not mounted hold nothing too. A deletion leaves no copy, so one disproves it.
    let is_deleted = holders == 0 && others > record.replicas.len() / 2;
    if is_deleted && absence == Absence::LikelyDeleted && is_unchanged() {
        environment.forget(record.id);
    }
    Ok(())
}
