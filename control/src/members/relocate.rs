//! The one change that needs no majority, and may be the way back to one: a replica's new address.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use crate::catalogue::Publish;
use crate::config::ReplicaAddress;
use crate::known::Known;
use crate::links;
use crate::node::Node;
use crate::volume::{Life, Volume};

/// Replicas count by their ids, so a wrong address here can do no harm.
pub(super) async fn relocate(
    node: &Rc<Node>,
    volume: &Rc<Volume>,
    old: &ReplicaAddress,
    new: &ReplicaAddress,
) -> Result<String> {
    let (name, only) = (
        volume.name(),
        "until it does, only the address of a member that has moved can be replaced",
    );
    let _changing =
        volume.changing.try_lock().context("a change of members is waiting for that")?;
    let link = volume.link_at(old).with_context(|| format!("it has no replica at {old}"))?;
    let is_free = volume.life.get() == Life::OnCore
        && !link.is_attached.get()
        && volume.link_at(new).is_none();
    ensure!(is_free && volume.known(node).edits.joining != Some(old.absolute()), only);
    new.check(&node.config)?;
    let peer = node.peer_at(new).await?;
    let survey = peer.survey(node, name).await.with_context(|| new.to_string())?;
    let ids = survey.holds.zip(volume.identity(node));
    ensure!(ids.is_some_and(|(held, wanted)| held.id == wanted.id), only);
    let swap = |Known { edits, .. }: &mut Known| {
        edits.unlist(old);
        edits.list(new);
    };
    volume.amend(node, Publish::First, swap).await?;
    links::remove(node, volume, &link).await?;
    links::add(node, volume, new.absolute(), peer).await?;
    Ok(format!("{name} looks for that replica at {new} from now on"))
}
