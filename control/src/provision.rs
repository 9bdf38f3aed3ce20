//! A volume that the relay's directory does not know: take it over, or create it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tercet_fabric::dial;
use tercet_protocol::{ReplicaId, VolumeId};

use crate::greeting::{Greeting, Identity, Survey, Wish};
use crate::node::{Node, random_id};
use crate::volume::{Peer, Volume};

const RETRY_EVERY: Duration = Duration::from_millis(100);

/// Waits until every replica answers.
pub(crate) async fn find_or_create(node: &Node, volume: &Volume) -> Result<Identity> {
    loop {
        let mut surveys = Vec::new();
        for link in 0..volume.links.len() {
            surveys.extend(survey(node, volume, link).await?);
        }
        if surveys.len() == volume.links.len() {
            if let Some(identity) = existing(volume, &surveys)? {
                return Ok(identity);
            }
            if let Some(identity) = create(node, volume).await? {
                return Ok(identity);
            }
        }
        tokio::time::sleep(RETRY_EVERY).await;
    }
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
            volume.note_trouble(node, link, format!("{error:#}"));
            Ok(None)
        }
    }
}

async fn survey(node: &Node, volume: &Volume, link: usize) -> Result<Option<Survey>> {
    let (name, takeover) = (&volume.config.name, node.config.takeover);
    let ask = async {
        match &volume.links[link].peer {
            Peer::Local(host) => node.hosts[*host].survey(name, takeover).await,
            Peer::Remote(address) => {
                let wish = Wish::Inquire { takeover, may_create: volume.config.size.is_some() };
                let offer =
                    dial(address, &node.secret, &Greeting::new(name, wish).encode()).await?;
                serde_json::from_slice(offer.reply()).context("a malformed reply")
            }
        }
    };
    tolerate(node, volume, link, ask.await)
}

/// The volume that all replicas hold, or `None` if none holds any.
fn existing(volume: &Volume, surveys: &[Survey]) -> Result<Option<Identity>> {
    let addresses = &volume.config.replicas;
    let describe = |survey: &Survey| {
        survey.holds.map_or_else(|| "no such volume".into(), |held| held.id.to_string())
    };
    for (link, survey) in surveys.iter().enumerate() {
        if let Some(twin) = surveys[..link].iter().position(|other| other.host == survey.host) {
            bail!("{} and {} are the same replica", addresses[twin], addresses[link]);
        }
        ensure!(
            survey.holds == surveys[0].holds,
            "wrong volume: {} holds {}, but {} holds {}",
            addresses[0],
            describe(&surveys[0]),
            addresses[link],
            describe(survey)
        );
    }
    Ok(surveys[0].holds)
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
