//! `tercet member`: checks a change, writes it down, and waits for it.

use std::rc::Rc;

use anyhow::{Context, Result};
use tercet_protocol::{LINKS_MAX, MEMBERS_MAX, ReplicaId};

use super::{edit, try_edit};
use crate::admin::Member;
use crate::catalog::{Environment, Move, VolumeRecord};
use crate::config::{ReplicaAddress, Size};
use crate::relay::links::{self, Link};
use crate::relay::{Relay, Term};
use crate::rpc::{History, ReplicaRequest};
use crate::runtime::Caller;
use crate::support::refusal::{ErrorCode, refusal, require};
use crate::support::{list, random_id};

/// What an operator wants gone. A member may have no address, and an address no member.
#[derive(Default)]
struct Leaver {
    link: Option<Rc<Link>>,
    id: Option<ReplicaId>,
}

/// Who wants a change.
#[derive(Clone, Copy)]
pub(super) enum Cause<'a> {
    Operator,
    /// The cluster has ordered it, and the volume has this history.
    Move(&'a Move, &'a History),
}

/// The copy at a new address.
#[derive(Clone, Copy)]
struct Newcomer {
    id: ReplicaId,
    /// It is a member that no connected link leads to. Then only an address changes.
    has_moved: bool,
}

fn members_of(term: &Term) -> Vec<ReplicaId> {
    term.reported(|status| status.members.clone()).unwrap_or_default()
}

pub(in crate::relay) async fn change(
    relay: &Rc<Relay>,
    caller: &Caller,
    term: &Rc<Term>,
    add: Option<ReplicaAddress>,
    remove: Option<Member>,
) -> Result<String> {
    if let (Err(error), Some(new), Some(Member::At(old))) = (term.check_serving(), &add, &remove) {
        return super::relocate::relocate(relay, term, old, new)
            .await
            .with_context(|| error.to_string());
    }
    term.check_serving()?;
    let (name, changing) = (term.name(), term.changing.lock().await);
    term.check_serving()?;
    let record = term.record();
    let is_leaving = |member: &Member| {
        record.leaving.is_some()
            && find_leaver(term, &record, member).is_ok_and(|leaver| leaver.id == record.leaving)
    };
    let leaving = match (&add, &remove) {
        // The same command again, after it was interrupted.
        (Some(address), _)
            if record.joining == Some(address.absolute())
                && remove.as_ref().is_none_or(is_leaving) =>
        {
            record.leaving
        }
        (None, Some(Member::At(address))) if record.joining == Some(address.absolute()) => {
            return give_up(relay, term, address).await;
        }
        _ => begin(relay, term, &record, add.as_ref(), remove, Cause::Operator).await?,
    };
    drop(changing);
    term.wait(caller, || progress(term)).await?;

    let members = members_of(term);
    if let Some(address) = add {
        let id = term.record().id_at(&address);
        require!(
            id.is_some_and(|id| members.contains(&id)),
            Interrupted,
            "{address} was removed again before it became a member"
        );
    }
    if let Some(id) = leaving.filter(|id| members.contains(id)) {
        return Err(refusal!(
            WouldLoseMajority,
            "member {id} stays, since too few current members would remain for a majority; remove it later"
        ));
    }
    Ok(match members.len() {
        1 => format!("{name} has one member, and stops if that fails"),
        2 => format!("{name} has 2 members, and stops if either fails"),
        count => {
            format!("{name} has {count} members, of which {} may fail", count.saturating_sub(1) / 2)
        }
    })
}

fn progress(term: &Term) -> Option<String> {
    let record = Some(term.record())
        .filter(|record| record.is_changing_members() || links::differ_from_record(term))?;
    let link = record.joining.as_ref().and_then(|address| term.link_at(address));
    let repair = link
        .as_ref()
        .and_then(|link| term.report_of(link)?.repair)
        .filter(|repair| repair.bytes_total > 0);
    Some(match (term.check_serving(), link, repair) {
        (Err(error), ..) => format!("waiting, since {error}"),
        (_, Some(link), Some(repair)) => {
            let left = repair
                .time_left
                .map_or_else(String::new, |left| format!(", about {} s left", left.as_secs() + 1));
            format!(
                "repairing {}: {} of {}{left}",
                link.address,
                Size(repair.bytes_done),
                Size(repair.bytes_total)
            )
        }
        (_, Some(link), None) => {
            let trouble = link
                .trouble
                .borrow()
                .as_ref()
                .map_or_else(String::new, |trouble| format!(": {trouble}"));
            format!("waiting for {}{trouble}", link.address)
        }
        (_, None, _) => "storing the new list".into(),
    })
}

async fn give_up(relay: &Rc<Relay>, term: &Rc<Term>, address: &ReplicaAddress) -> Result<String> {
    let report = term.link_at(address).and_then(|link| term.report_of(&link));
    require!(
        report.is_none_or(|replica| !replica.is_member),
        Conflict,
        "{address} has just become a member; run this again"
    );
    // The core would go on repairing it.
    if let Some(link) = term.link_at(address) {
        links::remove(term, &link).await?;
    }
    edit(relay, term, |record| {
        if record.joining == Some(address.absolute()) {
            record.give_up_join("an operator has cancelled it");
        }
    })
    .await?;
    Ok(format!("{address} is no longer being added to {}", term.name()))
}

/// Returns the member that is to leave. The caller holds `changing`.
pub(super) async fn begin(
    relay: &Rc<Relay>,
    term: &Rc<Term>,
    record: &VolumeRecord,
    add: Option<&ReplicaAddress>,
    remove: Option<Member>,
    cause: Cause<'_>,
) -> Result<Option<ReplicaId>> {
    if let Some(address) = &record.joining {
        return Err(refusal!(
            Busy,
            "{address} is still being added; wait for that, or give it up with `tercet member remove {address}`"
        ));
    }
    require!(record.leaving.is_none(), Busy, "a member is being removed; try again in a moment");
    let mut leaver =
        remove.map(|member| find_leaver(term, record, &member)).transpose()?.unwrap_or_default();
    let newcomer = match add {
        Some(address) => Some(prepare(relay, term, address, &leaver).await?),
        None => {
            leaver.id.iter().try_for_each(|&id| check_majority_without(term, id)).map(|()| None)?
        }
    };
    let (joiner, moved) = (newcomer.map(|it| it.id), newcomer.filter(|it| it.has_moved));
    if let Some(Newcomer { id, .. }) = moved {
        require!(
            leaver.id.is_none_or(|leaver| leaver == id),
            ReplicaOccupied,
            "that address holds member {id}, and not a replacement"
        );
        let old = || term.links().into_iter().find(|link| record.id_at(&link.address) == Some(id));
        leaver = Leaver { link: leaver.link.or_else(old), id: None };
    }

    let is_reused =
        |link: &Rc<Link>| add.is_some_and(|address| address.absolute() == link.address.absolute());
    let dropped = leaver.link.clone().filter(|link| leaver.id.is_none() && !is_reused(link));
    term.check_serving()?;
    // A link at the same address leads to another replica from now on, so it is made anew.
    if let Some(old) = add.and_then(|address| term.link_at(address)) {
        links::remove(term, &old).await?;
    }
    try_edit(relay, term, |record| {
        match cause {
            Cause::Operator => {
                record.check_change(None, joiner)?;
                record.last_move = None;
            }
            Cause::Move(order, history) => {
                record.check_change(Some(order), joiner)?;
                record.begin_move(joiner, Some(history.clone()));
            }
        }
        match &dropped {
            Some(link) if moved.is_some() => record.drop_address(&link.address),
            Some(link) => record.retire_address(&link.address),
            None => {}
        }
        if let Some((link, id)) = leaver.link.as_ref().zip(leaver.id) {
            record.note_id(&link.address, id);
        }
        record.begin_change(add, leaver.id);
        Ok(())
    })
    .await?;
    Ok(leaver.id)
}

fn find_leaver(term: &Term, record: &VolumeRecord, member: &Member) -> Result<Leaver> {
    let (name, members, links) = (term.name(), members_of(term), term.links());
    let member_at = |link: &Link| {
        let answered = term.report_of(link).and_then(|replica| replica.replica);
        [answered, record.id_at(&link.address)]
            .into_iter()
            .flatten()
            .find(|id| members.contains(id))
    };
    let address = match member {
        Member::At(address) => address,
        Member::Id(text) => {
            let id = members.iter().find(|id| id.to_string() == *text).ok_or_else(|| {
                let members = list(&members);
                refusal!(
                    NoSuchMember,
                    "{text:?} is neither an address nor one of {name}'s members, {members}"
                )
            })?;
            return Ok(Leaver {
                link: links.into_iter().find(|link| member_at(link) == Some(*id)),
                id: Some(*id),
            });
        }
    };
    let link = term.link_at(address).ok_or_else(|| {
        let addresses = list(links.iter().map(|link| &link.address));
        refusal!(NoSuchMember, "{name} has no replica at {address}; it has {addresses}")
    })?;
    let others: Vec<_> = links
        .iter()
        .filter(|other| other.slot != link.slot)
        .map(|other| member_at(other))
        .collect();
    let unaccounted: Vec<_> =
        members.iter().copied().filter(|&id| !others.contains(&Some(id))).collect();
    let id = match (member_at(&link), &unaccounted[..]) {
        (Some(id), _) if unaccounted.contains(&id) || term.is_current_member(&link) => Some(id),
        (Some(_), _) | (None, []) => None,
        (None, &[only]) if !others.contains(&None) => Some(only),
        (None, _) => {
            return Err(refusal!(
                Ambiguous,
                "this relay has never seen a member at {address}; name the one that is lost by its id, of {}",
                list(&unaccounted)
            ));
        }
    };
    Ok(Leaver { link: Some(link), id })
}

fn check_majority_without(term: &Term, id: ReplicaId) -> Result<()> {
    let (name, remaining) = (term.name(), members_of(term).len().saturating_sub(1));
    require!(
        remaining > 0,
        WouldLoseMajority,
        "that is the last copy of {name}; `tercet volume delete` is for that"
    );
    let stays = |link: &&Rc<Link>| {
        term.is_current_member(link)
            && term.report_of(link).is_some_and(|replica| replica.replica != Some(id))
    };
    let current = term.links().iter().filter(stays).count();
    require!(
        current > remaining / 2,
        WouldLoseMajority,
        "{name} would lose its majority: only {current} of the {remaining} other members would be current; \
         remove or replace those that are not, first"
    );
    Ok(())
}

/// Makes a blank copy there, unless it has one of this volume.
async fn prepare(
    relay: &Rc<Relay>,
    term: &Rc<Term>,
    address: &ReplicaAddress,
    leaver: &Leaver,
) -> Result<Newcomer> {
    let (name, members) = (term.name(), members_of(term));
    address.check(&relay.runtime.config).map_err(ErrorCode::InvalidArgument.wrap())?;
    let listed = term.link_at(address);
    let is_leavers =
        listed.as_ref().map(|link| link.slot) == leaver.link.as_ref().map(|link| link.slot);
    require!(
        listed.is_none() || is_leavers,
        ReplicaOccupied,
        "{name} has a replica at {address} already; if its disk is new, run `tercet member replace {address}`"
    );
    require!(
        listed.is_some() || term.links().len() < LINKS_MAX,
        LimitReached,
        "{name} has {LINKS_MAX} addresses already; remove one first"
    );
    let copy = relay.probe(address, name).await.with_context(|| address.to_string())?.copy;
    if let Some(held) = copy.map(|copy| copy.identity.id).filter(|&held| held != term.id) {
        return Err(refusal!(
            ReplicaOccupied,
            "{address} holds another volume named {name} ({held}), which is left as it is; give it an empty directory"
        ));
    }
    let moved = copy.map(|copy| copy.replica).filter(|id| members.contains(id));
    if let Some(id) = moved {
        let leads_to_it = |link: &Rc<Link>| {
            link.is_attached.get()
                && term.report_of(link).is_some_and(|replica| replica.replica == Some(id))
        };
        require!(
            listed.is_none() && !term.links().iter().any(leads_to_it),
            ReplicaOccupied,
            "{address} holds member {id} already; to make a new one of it, start it again on an empty directory"
        );
    } else {
        require!(
            members.len() < MEMBERS_MAX || leaver.id.is_some(),
            LimitReached,
            "a volume has at most {MEMBERS_MAX} members"
        );
    }
    let id = copy.map_or_else(|| random_id().map(ReplicaId), |copy| Ok(copy.replica))?;
    if copy.is_none() {
        // The copy is noted first, so that it goes with the volume even if a crash comes next.
        edit(relay, term, |record| record.note_spare_copy(address, false)).await?;
        let request = ReplicaRequest::Create {
            identity: term.identity(),
            replica: id,
            members: Vec::new(),
            is_thick: term.record().is_thick,
        };
        if let Err(error) = relay.ask(address, name, request).await {
            _ = edit(relay, term, |record| {
                // The cluster cleans up after its own moves, in case only the reply was lost.
                let address = address.absolute();
                record
                    .spare_copies
                    .retain(|copy| copy.address != address || copy.cleanup.is_some());
            })
            .await;
            return Err(error.context(address.to_string()));
        }
    }
    Ok(Newcomer { id, has_moved: moved.is_some() })
}
