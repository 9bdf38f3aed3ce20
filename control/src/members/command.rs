//! `tercet member`: checks a change, writes it down, and waits for it.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use tercet_protocol::{LINKS_MAX, MEMBERS_MAX, ReplicaId};

use crate::admin::{Caller, Member};
use crate::catalogue::Publish;
use crate::config::{ReplicaAddress, Size};
use crate::greeting::{Peer, Wish};
use crate::known::{Edits, Known};
use crate::links::{self, Link};
use crate::node::{Node, random_id};
use crate::volume::Volume;

/// What an operator wants gone. A member may have no address, and an address no member.
#[derive(Default)]
struct Leaver {
    link: Option<Rc<Link>>,
    id: Option<ReplicaId>,
}

struct Newcomer {
    address: ReplicaAddress,
    peer: Peer,
    /// It holds this member, which no connected link leads to. So only an address changes.
    moved: Option<ReplicaId>,
}

fn members_of(volume: &Volume) -> Vec<ReplicaId> {
    volume.reported(|status| status.members.clone()).unwrap_or_default()
}

pub(crate) async fn change(
    node: &Rc<Node>,
    caller: &Caller,
    volume: &Rc<Volume>,
    add: Option<ReplicaAddress>,
    remove: Option<Member>,
) -> Result<String> {
    if let (Err(error), Some(new), Some(Member::At(old))) = (volume.check_serving(), &add, &remove)
    {
        return super::relocate::relocate(node, volume, old, new).await.context(error);
    }
    volume.check_serving()?;
    let (name, changing) = (volume.name(), volume.changing.lock().await);
    volume.check_serving()?;
    let edits = volume.known(node).edits;
    let is_leaving = |member: &Member| {
        edits.leaving.is_some()
            && find_leaver(volume, &edits, member).is_ok_and(|leaver| leaver.id == edits.leaving)
    };
    let leaving = match (&add, &remove) {
        // The same command again, after it was interrupted.
        (Some(address), _)
            if edits.joining == Some(address.absolute())
                && remove.as_ref().is_none_or(is_leaving) =>
        {
            edits.leaving
        }
        (None, Some(Member::At(address))) if edits.joining == Some(address.absolute()) => {
            return give_up(node, volume, address).await;
        }
        _ => begin(node, volume, &edits, add.as_ref(), remove).await?,
    };
    drop(changing);
    caller.wait_with(node, volume, || progress(node, volume)).await?;

    let members = members_of(volume);
    if let Some(address) = add {
        let id = volume.known(node).edits.id_at(&address);
        ensure!(
            id.is_some_and(|id| members.contains(&id)),
            "{address} was removed again before it became a member"
        );
    }
    if let Some(id) = leaving.filter(|id| members.contains(id)) {
        bail!(
            "member {id} stays, since too few current members would remain for a majority; remove it later"
        );
    }
    Ok(match members.len() {
        1 => format!("{name} has one member, and stops if that fails"),
        2 => format!("{name} has 2 members, and stops if either fails"),
        count => {
            format!("{name} has {count} members, of which {} may fail", count.saturating_sub(1) / 2)
        }
    })
}

fn progress(node: &Node, volume: &Volume) -> Option<String> {
    let edits = Some(volume.known(node).edits).filter(Edits::is_changing)?;
    let link = edits.joining.and_then(|address| volume.link_at(&address));
    let repair = link
        .as_ref()
        .and_then(|link| volume.report_of(link)?.repair)
        .filter(|repair| repair.bytes_total > 0);
    Some(match (volume.check_serving(), link, repair) {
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

async fn give_up(node: &Node, volume: &Volume, address: &ReplicaAddress) -> Result<String> {
    let link = volume.link_at(address).context("it has no link")?;
    let is_member = volume.report_of(&link).is_some_and(|replica| replica.is_member);
    ensure!(!is_member, "{address} has just become a member; run this again");
    let forget = |Known { edits, .. }: &mut Known| {
        edits.unlist(address);
        (edits.joining, edits.leaving) = (None, None);
    };
    volume.amend(node, Publish::First, forget).await?;
    links::remove(node, volume, &link).await?;
    Ok(format!("{address} is no longer being added to {}", volume.name()))
}

/// Returns the member that is to leave.
async fn begin(
    node: &Rc<Node>,
    volume: &Rc<Volume>,
    edits: &Edits,
    add: Option<&ReplicaAddress>,
    remove: Option<Member>,
) -> Result<Option<ReplicaId>> {
    if let Some(address) = &edits.joining {
        bail!(
            "{address} is still being added; wait for that, or give it up with `tercet member remove {address}`"
        );
    }
    ensure!(edits.leaving.is_none(), "a member is being removed; try again in a moment");
    let mut leaver =
        remove.map(|member| find_leaver(volume, edits, &member)).transpose()?.unwrap_or_default();
    let newcomer = match add {
        Some(address) => Some(prepare(node, volume, address, &leaver).await?),
        None => {
            leaver.id.iter().try_for_each(|&id| check_majority_without(volume, id))?;
            None
        }
    };
    if let Some(id) = newcomer.as_ref().and_then(|newcomer| newcomer.moved) {
        ensure!(
            leaver.id.is_none_or(|leaver| leaver == id),
            "that address holds member {id}, and not a replacement"
        );
        let old = || volume.links().into_iter().find(|link| edits.id_at(&link.address) == Some(id));
        leaver = Leaver { link: leaver.link.or_else(old), id: None };
    }

    let is_reused =
        |link: &Rc<Link>| add.is_some_and(|address| address.absolute() == link.address.absolute());
    let dropped = leaver.link.clone().filter(|link| leaver.id.is_none() && !is_reused(link));
    volume.check_serving()?;
    let intend = |Known { edits, .. }: &mut Known| {
        dropped.iter().for_each(|link| edits.unlist(&link.address));
        if let Some((link, id)) = leaver.link.as_ref().zip(leaver.id) {
            edits.note_id(&link.address, id);
        }
        add.into_iter().for_each(|address| edits.list(address));
        (edits.joining, edits.leaving) = (add.map(ReplicaAddress::absolute), leaver.id);
    };
    if let Err(error) = volume.amend(node, Publish::First, intend).await {
        // If only the ledger's file failed, the intent is in memory but would not outlast a crash.
        if volume.known(node).edits != *edits {
            _ = volume.amend(node, Publish::Later, |known| known.edits = edits.clone()).await;
        }
        return Err(error);
    }
    if let Some(link) = dropped {
        links::remove(node, volume, &link).await?;
    }
    if let Some(Newcomer { address, peer, .. }) = newcomer {
        if let Some(old) = volume.link_at(&address) {
            links::remove(node, volume, &old).await?;
        }
        links::add(node, volume, address, peer).await?;
    }
    Ok(leaver.id)
}

fn find_leaver(volume: &Volume, edits: &Edits, member: &Member) -> Result<Leaver> {
    let (name, members, links) = (volume.name(), members_of(volume), volume.links());
    let member_at = |link: &Link| {
        let answered = volume.report_of(link).and_then(|replica| replica.replica);
        [answered, edits.id_at(&link.address)].into_iter().flatten().find(|id| members.contains(id))
    };
    let list = |items: Vec<String>| items.join(", ");
    let address = match member {
        Member::At(address) => address,
        Member::Id(text) => {
            let id = members.iter().find(|id| id.to_string() == *text).with_context(|| {
                let members = list(members.iter().map(ToString::to_string).collect());
                format!("{text:?} is neither an address nor one of {name}'s members, {members}")
            })?;
            return Ok(Leaver {
                link: links.into_iter().find(|link| member_at(link) == Some(*id)),
                id: Some(*id),
            });
        }
    };
    let link = volume.link_at(address).with_context(|| {
        let addresses = list(links.iter().map(|link| link.address.to_string()).collect());
        format!("{name} has no replica at {address}; it has {addresses}")
    })?;
    let others: Vec<_> = links
        .iter()
        .filter(|other| other.slot != link.slot)
        .map(|other| member_at(other))
        .collect();
    let unaccounted: Vec<_> =
        members.iter().copied().filter(|&id| !others.contains(&Some(id))).collect();
    let id = match (member_at(&link), &unaccounted[..]) {
        (Some(id), _) if unaccounted.contains(&id) || volume.is_current_member(&link) => Some(id),
        (Some(_), _) | (None, []) => None,
        (None, &[only]) if !others.contains(&None) => Some(only),
        (None, _) => bail!(
            "this relay has never seen a member at {address}; name the one that is lost by its id, of {}",
            list(unaccounted.iter().map(ToString::to_string).collect())
        ),
    };
    Ok(Leaver { link: Some(link), id })
}

fn check_majority_without(volume: &Volume, id: ReplicaId) -> Result<()> {
    let (name, remaining) = (volume.name(), members_of(volume).len().saturating_sub(1));
    ensure!(remaining > 0, "that is the last copy of {name}; `tercet volume delete` is for that");
    let stays = |link: &&Rc<Link>| {
        volume.is_current_member(link)
            && volume.report_of(link).is_some_and(|replica| replica.replica != Some(id))
    };
    let current = volume.links().iter().filter(stays).count();
    ensure!(
        current > remaining / 2,
        "{name} would lose its majority: only {current} of the {remaining} other members would be current; \
         remove or replace those that are not, first"
    );
    Ok(())
}

/// Makes a blank copy there, unless it has one of this volume.
async fn prepare(
    node: &Rc<Node>,
    volume: &Volume,
    address: &ReplicaAddress,
    leaver: &Leaver,
) -> Result<Newcomer> {
    let (name, members) = (volume.name(), members_of(volume));
    address.check(&node.config)?;
    let listed = volume.link_at(address);
    let is_leavers =
        listed.as_ref().map(|link| link.slot) == leaver.link.as_ref().map(|link| link.slot);
    ensure!(
        listed.is_none() || is_leavers,
        "{name} has a replica at {address} already; if its disk is new, run `tercet member replace {address}`"
    );
    ensure!(
        listed.is_some() || volume.links().len() < LINKS_MAX,
        "{name} has {LINKS_MAX} addresses already; remove one first"
    );
    let identity = volume.identity(node).context("it is not created yet")?;
    let peer = node.peer_at(address).await?;
    let survey = peer.survey(node, name).await.with_context(|| address.to_string())?;
    if let Some(held) = survey.holds.filter(|held| held.id != identity.id) {
        bail!(
            "{address} holds another volume named {name} ({}), which is left as it is; give it an empty directory",
            held.id
        );
    }
    let moved = survey.replica.filter(|id| members.contains(id));
    if let Some(id) = moved {
        let leads_to_it = |link: &Rc<Link>| {
            link.is_attached.get()
                && volume.report_of(link).is_some_and(|replica| replica.replica == Some(id))
        };
        ensure!(
            listed.is_none() && !volume.links().iter().any(leads_to_it),
            "{address} holds member {id} already; to make a new one of it, start it again on an empty directory"
        );
    } else {
        ensure!(
            members.len() < MEMBERS_MAX || leaver.id.is_some(),
            "a volume has at most {MEMBERS_MAX} members"
        );
    }
    if survey.holds.is_none() {
        let wish = Wish::Create { identity, replica: ReplicaId(random_id()?), members: Vec::new() };
        peer.ask(node, name, wish).await.with_context(|| address.to_string())?;
    }
    Ok(Newcomer { address: address.absolute(), peer, moved })
}
