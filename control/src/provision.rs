//! A volume that the relay's directory does not know: take it over, or create it.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tercet_protocol::{ReplicaId, VolumeId};
use tokio::task::JoinSet;

use crate::greeting::{Identity, Peer, Survey, Wish};
use crate::links::Link;
use crate::node::{Node, random_id};
use crate::volume::Volume;

const RETRY_EVERY: Duration = Duration::from_millis(100);

pub(crate) async fn find_or_create(
    node: &Rc<Node>,
    volume: &Rc<Volume>,
    takeover: bool,
) -> Result<Identity> {
    loop {
        if let Some(identity) = find(node, volume, takeover).await? {
            return Ok(identity);
        }
        if let Some(identity) = create(node, volume).await? {
            volume.record(node, None, "created", None);
            return Ok(identity);
        }
        tokio::time::sleep(RETRY_EVERY).await;
    }
}

/// The volume that a majority holds, as soon as one does. `None` if all answer and none holds any.
async fn find(node: &Rc<Node>, volume: &Rc<Volume>, takeover: bool) -> Result<Option<Identity>> {
    let addresses = &volume.config.replicas;
    let mut asking = JoinSet::new();
    for link in volume.links() {
        let (node, volume) = (node.clone(), volume.clone());
        asking
            .spawn_local(async move { (link.slot, survey(&node, &volume, &link, takeover).await) });
    }
    let (mut surveys, mut failure) = (Vec::<(usize, Survey)>::new(), None);
    while let Some((link, survey)) = asking.join_next().await.transpose()? {
        let survey = match survey {
            Err(error) if takeover => {
                failure = Some(error);
                continue;
            }
            survey => survey?,
        };
        if let Some((twin, _)) = surveys.iter().find(|(_, other)| other.host == survey.host) {
            bail!("{} and {} are the same replica", addresses[*twin], addresses[link]);
        }
        surveys.push((link, survey));
        let id = |survey: &Survey| survey.holds.map(|held| held.id);
        let holders = surveys.iter().filter(|(_, other)| id(other) == id(&survey)).count();
        if survey.holds.is_some() && holders > addresses.len() / 2 {
            return Ok(survey.holds);
        }
    }
    failure.map_or(Ok(()), Err)?;
    let describe = |&(link, survey): &(usize, Survey)| {
        let held = survey.holds.map_or_else(|| "none".into(), |held| held.id.to_string());
        format!("{} holds {held}", addresses[link])
    };
    ensure!(
        surveys.iter().all(|(_, survey)| survey.holds.is_none()),
        "wrong volume: no majority holds one volume of this name ({}); check the addresses, and \
         that the disks are mounted",
        surveys.iter().map(describe).collect::<Vec<_>>().join(", ")
    );
    Ok(None)
}

/// A remote replica's trouble may pass, and gives `None`. This process's own would not.
fn tolerate<T>(node: &Node, volume: &Volume, link: &Link, result: Result<T>) -> Result<Option<T>> {
    link.is_unreachable.set(result.is_err());
    link.is_surveyed.set(result.is_ok());
    match (result, &link.peer) {
        (Ok(value), _) => {
            link.trouble.take();
            Ok(Some(value))
        }
        (Err(error), Peer::Local(_)) => Err(error),
        (Err(error), _) => {
            link.note_trouble(node, volume, "down", format!("{error:#}"));
            Ok(None)
        }
    }
}

/// Asks until the replica answers.
async fn survey(node: &Rc<Node>, volume: &Volume, link: &Link, takeover: bool) -> Result<Survey> {
    let ask = async || {
        let wish = Wish::Inquire { takeover, may_create: volume.config.size.is_some() };
        let reply = link.peer.ask(node, volume.name(), wish).await?;
        serde_json::from_slice(&reply).context("a malformed reply")
    };
    loop {
        if let Some(survey) = tolerate(node, volume, link, ask().await)? {
            return Ok(survey);
        }
        tokio::time::sleep(RETRY_EVERY).await;
    }
}

/// `None` if a replica failed. It may be repeated, since none has promised yet.
async fn create(node: &Rc<Node>, volume: &Volume) -> Result<Option<Identity>> {
    let size = volume.config.size.context("no replica holds it; give --size to create it")?;
    let links = volume.links();
    let identity =
        Identity { id: VolumeId(random_id()?), size_bytes: size.0, replica_count: links.len() };
    let members: Vec<_> =
        links.iter().map(|_| random_id().map(ReplicaId)).collect::<Result<_>>()?;
    for (link, &replica) in links.iter().zip(&members) {
        let wish = Wish::Create { identity, replica, members: members.clone() };
        if tolerate(node, volume, link, link.peer.ask(node, volume.name(), wish).await)?.is_none() {
            return Ok(None);
        }
    }
    Ok(Some(identity))
}
