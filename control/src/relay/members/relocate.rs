//! The one change that needs no majority, and may be the way back to one: a replica's new address.

use std::rc::Rc;

use anyhow::{Context, Result};

use super::edit;
use crate::catalog::Environment;
use crate::config::ReplicaAddress;
use crate::relay::{Life, Relay, Term};
use crate::support::refusal::{ErrorCode, refusal, require};

const ONLY: &str = "until it does, only the address of a member that has moved can be replaced";

/// Replicas count by their ids, so a wrong address here can do no harm.
pub(super) async fn relocate(
    relay: &Rc<Relay>,
    term: &Rc<Term>,
    old: &ReplicaAddress,
    new: &ReplicaAddress,
) -> Result<String> {
    let name = term.name();
    let _changing = term
        .changing
        .try_lock()
        .map_err(|_| refusal!(Busy, "a change of members is waiting for that"))?;
    let link =
        term.link_at(old).ok_or_else(|| refusal!(NoSuchMember, "it has no replica at {old}"))?;
    let is_free =
        term.life.get() == Life::OnCore && !link.is_attached.get() && term.link_at(new).is_none();
    require!(is_free && term.record().joining != Some(old.absolute()), NotServing, "{ONLY}");
    new.check(&relay.runtime.config).map_err(ErrorCode::InvalidArgument.wrap())?;
    let reply = relay.probe(new, name).await.with_context(|| new.to_string())?;
    require!(reply.volume() == Some(term.id), NotServing, "{ONLY}");
    let has_moved =
        term.record().id_at(old).is_none_or(|id| reply.copy.is_some_and(|copy| copy.replica == id));
    edit(relay, term, |record| {
        if has_moved {
            record.drop_address(old)
        } else {
            record.retire_address(old)
        }
        record.add_address(new);
    })
    .await?;
    Ok(format!("{name} looks for that replica at {new} from now on"))
}
