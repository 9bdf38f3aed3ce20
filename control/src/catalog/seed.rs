//! Decides about a volume that a config lists and the catalogue lacks: adopt it, or create it.

use anyhow::{Result, ensure};
use futures_util::StreamExt;
use tercet_protocol::ClusterId;

use super::create::check_distinct;
use super::{Environment, Origin, VolumeRecord, insert};
use crate::config::{ReplicaAddress, Size, VolumeConfig};
use crate::rpc::{FoundCopy, ProbeReply, survey};
use crate::support::list;

pub(crate) enum Seeded {
    /// A majority of the replicas held the volume, and the catalogue has it now.
    Adopted,
    /// All replicas have answered and none holds the volume, so it is to be created with this size.
    Absent(Size),
    /// Too few replicas have answered to tell, or another relay has just entered the volume.
    Undecided,
}

/// `may_adopt` lets it take a volume of this cluster or of none, and `takeover` also one of another
/// cluster. `heard` is told of each replica's answer. An error does not pass without an operator.
pub(crate) async fn seed(
    environment: &impl Environment,
    config: &VolumeConfig,
    (may_adopt, takeover): (bool, bool),
    mut heard: impl FnMut(&ReplicaAddress, Result<()>),
) -> Result<Seeded> {
    let (name, mut replies) = (&config.name, Vec::<(&ReplicaAddress, ProbeReply)>::new());
    // A deletion may end, and its record go, while the answers are on their way.
    let known = environment.catalog().ids_named(name);
    let mut answers = survey(&config.replicas, |address| environment.probe(address, name));
    while let Some((address, reply)) = answers.next().await {
        let reply = match reply {
            Ok(reply) => reply,
            Err(error) => {
                heard(address, Err(error));
                continue;
            }
        };
        if let Some(id) = reply.volume().filter(|_| !may_adopt) {
            let error = anyhow::anyhow!(
                "wrong volume: the replica already holds a volume named {name} ({id}), which the \
                 relay's directory does not know; --takeover serves it, and fences its old relay"
            );
            heard(address, Err(error));
            continue;
        }
        heard(address, Ok(()));
        check_distinct(&replies, address, &reply)?;
        replies.push((address, reply));
        let copies = replies.iter().filter_map(|(_, other)| other.copy);
        let copies: Vec<_> =
            copies.filter(|copy| Some(copy.identity.id) == reply.volume()).collect();
        if copies.len() > config.replicas.len() / 2 {
            let id = copies[0].identity.id;
            if environment.catalog().get(id).is_some_and(|record| !record.is_gone()) {
                return Ok(Seeded::Undecided);
            }
            ensure!(
                !known.contains(&id) && environment.catalog().get(id).is_none(),
                "the replicas hold only what is left of a deleted volume of this name"
            );
            return adopt(environment, config, &copies, takeover).await.map(|()| Seeded::Adopted);
        }
    }
    if replies.len() < config.replicas.len() {
        return Ok(Seeded::Undecided);
    }
    let describe = |(address, reply): &(&ReplicaAddress, ProbeReply)| {
        format!(
            "{address} holds {}",
            reply.volume().map_or_else(|| "none".into(), |id| id.to_string())
        )
    };
    ensure!(
        replies.iter().all(|(_, reply)| reply.copy.is_none()),
        "wrong volume: no majority holds one volume of this name ({}); check the addresses, and that \
         the disks are mounted",
        list(replies.iter().map(describe))
    );
    let size = config
        .size
        .ok_or_else(|| anyhow::anyhow!("no replica holds it; give --size to create it"))?;
    Ok(Seeded::Absent(size))
}

async fn adopt(
    environment: &impl Environment,
    config: &VolumeConfig,
    copies: &[FoundCopy],
    takeover: bool,
) -> Result<()> {
    let identity = copies[0].identity;
    let mut theirs = copies.iter().filter_map(|copy| copy.cluster);
    let proposed =
        theirs.clone().next().map_or_else(|| environment.random_id().map(ClusterId), Ok)?;
    let own = environment.adopt_cluster(proposed).await?;
    ensure!(
        takeover || theirs.clone().count() == 0 || theirs.any(|cluster| cluster == own),
        "wrong cluster: its copies belong to cluster {proposed}, and this relay to cluster {own}; \
         they are left as they are, so correct the replicas' addresses or `etcd`"
    );
    let (name, settings) = (config.name.clone(), config.into());
    insert(
        environment,
        VolumeRecord::new(identity, name, Origin::Config, &config.replicas, settings),
    )
    .await
}
