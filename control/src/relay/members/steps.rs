//! Keeps a term's links in step with its record, and carries out what that has as joining or leaving.
//! Each step may be repeated.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tercet_engine::VolumeCommand;
use tercet_protocol::{MemberChange, MemberError, ReplicaId, ReplicaState};
use tracing::{info, warn};

use super::{edit, standing};
use crate::placement;
use crate::relay::links::{self, Link};
use crate::relay::{Relay, Term};

const STEP_EVERY: Duration = Duration::from_millis(20);
const RETRY_AFTER_ERROR: Duration = Duration::from_millis(500);

pub(super) async fn follow(relay: &Rc<Relay>, term: &Rc<Term>) -> Result<()> {
    let mut stored_rate = term.settings.repair_rate;
    loop {
        let has_work = || {
            let record = term.record();
            let is_changing = record.is_changing_members() && term.is_serving();
            is_changing
                || links::differ_from_record(term)
                || record.settings.repair_rate != stored_rate
        };
        term.until(|| term.is_held() && has_work()).await;
        let changing = term.changing.lock().await;
        let stepped = async {
            let rate = term.record().settings.repair_rate;
            if std::mem::replace(&mut stored_rate, rate) != rate {
                term.set_repair_rate(rate).await?;
            }
            links::follow_record(relay, term).await?;
            if term.is_serving() { step(relay, term).await } else { Ok(()) }
        };
        // Every volume has this task, so it must be small while it waits.
        let stepped = Box::pin(stepped).await;
        drop(changing);
        if let Err(error) = &stepped {
            term.log().warn(format!("{}: changing its members: {error:#}", term.name()));
        }
        tokio::time::sleep(if stepped.is_ok() { STEP_EVERY } else { RETRY_AFTER_ERROR }).await;
    }
}

async fn step(relay: &Rc<Relay>, term: &Rc<Term>) -> Result<()> {
    let record = term.record();
    let Some(address) = &record.joining else {
        return match record.leaving {
            Some(id) => remove(relay, term, id).await,
            None => Ok(()),
        };
    };
    let Some(link) = term.link_at(address) else { return Ok(()) };
    if !link.is_nominated.replace(true) {
        term.execute(VolumeCommand::Nominate(link.slot)).await?;
    }
    if term.replica_state(&link) != ReplicaState::Current {
        return Ok(());
    }
    match (
        term.try_execute(VolumeCommand::ChangeMembers(MemberChange::Add(link.slot))).await?,
        record.leaving,
    ) {
        (Ok(()) | Err(MemberError::NoChange), _) => {
            let id = term.report_of(&link).and_then(|replica| replica.replica);
            edit(relay, term, |newest| {
                if newest.joining == record.joining {
                    newest.finish_join(id);
                }
            })
            .await?;
            info!("{}: replica {address} is a member", term.name());
            term.record_event(Some(address), "added", None);
            Ok(())
        }
        (Err(MemberError::TooMany), Some(id)) => remove(relay, term, id).await,
        (Err(_), _) => Ok(()),
    }
}

/// No replica is on its way to being current, as at the start of a term.
fn has_all_it_will_get(term: &Term) -> bool {
    let is_coming = |link: &Rc<Link>| {
        link.is_attached.get() && term.replica_state(link) != ReplicaState::Current
    };
    term.has_started.get() && !term.links().iter().any(is_coming)
}

async fn remove(relay: &Rc<Relay>, term: &Rc<Term>, id: ReplicaId) -> Result<()> {
    let record = term.record();
    let link = record.leavers_address().and_then(|address| term.link_at(&address));
    match term.try_execute(VolumeCommand::ChangeMembers(MemberChange::Remove(id))).await? {
        Ok(()) | Err(MemberError::NoChange) => {}
        Err(error @ MemberError::NoMajority)
            if record.joining.is_none() && has_all_it_will_get(term) =>
        {
            warn!("{}: member {id} stays: {error}", term.name());
            return edit(relay, term, |newest| {
                if newest.leaving == Some(id) {
                    newest.keep_leaver(&error.to_string());
                }
            })
            .await;
        }
        Err(_) => return Ok(()),
    }
    // Without a history, a copy that has grown too old to be compared is kept.
    let history = match standing(term).filter(|_| record.open_move().is_some()) {
        Some(standing) => placement::history_of(relay, &record, &standing).await.ok(),
        None => None,
    };
    edit(relay, term, |newest| {
        if newest.leaving == Some(id) {
            newest.note_history(history.clone());
            newest.finish_leave();
        }
    })
    .await?;
    info!("{}: member {id} is removed", term.name());
    term.record_event(
        link.as_ref().map(|link| &link.address),
        "removed",
        Some(format!("member {id}")),
    );
    Ok(())
}
