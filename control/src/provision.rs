//! A volume that the relay's directory does not know: take it over, or create it.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tercet_engine::RelayKey;
use tercet_fabric::dial;
use tercet_protocol::{ReplicaId, VolumeId};
use tokio::task::JoinSet;

use crate::greeting::{Greeting, Identity, Survey, Wish};
use crate::node::{Node, random_id};
use crate::volume::{Peer, Volume};

const RETRY_EVERY: Duration = Duration::from_millis(100);

pub(crate) async fn find_or_create(node: &Rc<Node>, key: RelayKey) -> Result<Identity> {
    loop {
        if let Some(identity) = find(node, key).await? {
            return Ok(identity);
        }
        if let Some(identity) = create(node, &node.volumes[key.0]).await? {
            return Ok(identity);
        }
        tokio::time::sleep(RETRY_EVERY).await;
    }
}

/// The volume that a majority holds, as soon as one does. `None` if all answer and none holds any.
async fn find(node: &Rc<Node>, key: RelayKey) -> Result<Option<Identity>> {
    let addresses = &node.volumes[key.0].config.replicas;
    let mut asking = JoinSet::new();
    for link in 0..addresses.len() {
        let node = node.clone();
        asking.spawn_local(async move { (link, survey(&node, &node.volumes[key.0], link).await) });
    }
    let (mut surveys, mut failure) = (Vec::<(usize, Survey)>::new(), None);
    while let Some((link, survey)) = asking.join_next().await.transpose()? {
        let survey = match survey {
            Err(error) if node.config.takeover => {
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
fn tolerate<T>(node: &Node, volume: &Volume, link: usize, result: Result<T>) -> Result<Option<T>> {
    match (result, &volume.links[link].peer) {
        (Ok(value), _) => {
            volume.links[link].trouble.take();
            Ok(Some(value))
        }
        (Err(error), Peer::Local(_)) => Err(error),
        (Err(error), Peer::Remote(_)) => {
            volume.note_trouble(node, link, "down", format!("{error:#}"));
            Ok(None)
        }
    }
}

/// Asks until the replica answers.
async fn survey(node: &Node, volume: &Volume, link: usize) -> Result<Survey> {
    let (name, takeover) = (&volume.config.name, node.config.takeover);
    let ask = async || match &volume.links[link].peer {
        Peer::Local(host) => node.hosts[*host].survey(name, takeover).await,
        Peer::Remote(address) => {
            let wish = Wish::Inquire { takeover, may_create: volume.config.size.is_some() };
            let offer = dial(address, &node.secret, &Greeting::new(name, wish).encode()).await?;
            serde_json::from_slice(offer.reply()).context("a malformed reply")
        }
    };
    loop {
        if let Some(survey) = tolerate(node, volume, link, ask().await)? {
            return Ok(survey);
        }
        tokio::time::sleep(RETRY_EVERY).await;
    }
}

/// `None` if a replica failed. It may be repeated, since none has promised yet.
async fn create(node: &Node, volume: &Volume) -> Result<Option<Identity>> {
    let name = &volume.config.name;
    let size = volume.config.size.context("no replica holds it; give --size to create it")?;
    let identity = Identity {
        id: VolumeId(random_id()?),
        size_bytes: size.0,
        replica_count: volume.links.len(),
    };
    let members: Vec<_> =
        volume.links.iter().map(|_| random_id().map(ReplicaId)).collect::<Result<_>>()?;
    for (link, &replica) in members.iter().enumerate() {
        let result = match &volume.links[link].peer {
            Peer::Local(host) => node.hosts[*host].create(name, identity, replica, &members).await,
            Peer::Remote(address) => {
                let greeting = Greeting::new(
                    name,
                    Wish::Create { identity, replica, members: members.clone() },
                );
                dial(address, &node.secret, &greeting.encode()).await.map(drop).map_err(Into::into)
            }
        };
        if tolerate(node, volume, link, result)?.is_none() {
            return Ok(None);
        }
    }
    Ok(Some(identity))
}
