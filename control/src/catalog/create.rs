//! Creates a volume: a record first, then a blank copy on every replica, and only then is it active.
//! A creation that fails or is cut short is undone.

use anyhow::{Context, Result};
use futures_util::StreamExt;
use tercet_protocol::{ClusterId, ReplicaId, VolumeId};

use super::{Environment, Origin, Phase, VolumeRecord, insert, remove_copies, update};
use crate::config::{ReplicaAddress, Size, VolumeConfig, VolumeName};
use crate::rpc::{Identity, ProbeReply, ReplicaRequest, survey};
use crate::support::refusal::{refusal, require};

/// `creating` hears the id before the record exists, so that upkeep can tell this creation from one
/// that was cut short.
pub(crate) async fn create(
    environment: &impl Environment,
    config: &VolumeConfig,
    Size(size_bytes): Size,
    origin: Origin,
    creating: impl FnOnce(VolumeId),
) -> Result<VolumeId> {
    let name = &config.name;
    let is_free = environment.catalog().named(name).is_empty();
    require!(is_free, VolumeExists, "there is a volume named {name} already");
    check_replicas(environment, name, &config.replicas).await?;
    environment.adopt_cluster(ClusterId(environment.random_id()?)).await?;

    let identity = Identity { id: VolumeId(environment.random_id()?), size_bytes };
    let mut record =
        VolumeRecord::new(identity, name.clone(), origin, &config.replicas, config.into());
    record.phase = Phase::Creating { creator: environment.run() };
    let mut members = Vec::new();
    for replica in &mut record.replicas {
        members.push(*replica.id.insert(ReplicaId(environment.random_id()?)));
    }
    creating(identity.id);
    insert(environment, record).await?;

    let made = async {
        for (address, &replica) in config.replicas.iter().zip(&members) {
            let request = ReplicaRequest::Create { identity, replica, members: members.clone() };
            let made = environment.ask(address, name, request).await;
            made.with_context(|| format!("{name} is not created, because of {address}"))?;
        }
        update(environment, identity.id, |record| {
            require!(
                !record.is_gone(),
                Interrupted,
                "the creation of {name} was given up; try again"
            );
            record.phase = Phase::Active;
            Ok(())
        })
        .await
    };
    let Err(error) = made.await else { return Ok(identity.id) };
    // What this leaves undone, upkeep does.
    _ = abandon(environment, identity.id).await;
    let phase = environment.catalog().get(identity.id).map(|record| record.phase);
    match phase {
        // Only the store's reply was lost.
        Some(Phase::Active) => return Ok(identity.id),
        Some(_) => _ = remove_copies(environment, identity.id, &Default::default()).await,
        // Another relay has cleaned up, perhaps before the last copy was made.
        None => {
            let request = ReplicaRequest::Delete { id: identity.id, if_unused: true };
            survey(&config.replicas, |address| environment.ask(address, name, request.clone()))
                .count()
                .await;
        }
    }
    Err(error)
}

/// Gives up a creation, unless it has ended.
pub(super) async fn abandon(environment: &impl Environment, id: VolumeId) -> Result<()> {
    update(environment, id, |record| {
        if matches!(record.phase, Phase::Creating { .. }) {
            record.end(Phase::Abandoned { unix_ms: environment.unix_ms() });
        }
        Ok(())
    })
    .await
}

/// Every replica must answer, be a replica of its own, and hold nothing under the name.
async fn check_replicas(
    environment: &impl Environment,
    name: &VolumeName,
    addresses: &[ReplicaAddress],
) -> Result<()> {
    let mut replies = Vec::new();
    let mut answers = survey(addresses, |address| probe_for_creation(environment, address, name));
    while let Some((address, reply)) = answers.next().await {
        let reply =
            reply.with_context(|| format!("creation needs every replica, and {address} fails"))?;
        require!(
            reply.copy.is_none(),
            ReplicaOccupied,
            "{address} holds a volume named {name} already. To serve that, list it as a [[volume]] and \
             restart, with --takeover if there is no etcd; to be rid of it, stop that replica and remove its files"
        );
        check_distinct(&replies, address, &reply)?;
        replies.push((address, reply));
    }
    Ok(())
}

/// A copy of a deleted volume may still be there, and goes now.
async fn probe_for_creation(
    environment: &impl Environment,
    address: &ReplicaAddress,
    name: &VolumeName,
) -> Result<ProbeReply> {
    let reply = environment.probe(address, name).await?;
    let held = reply.volume().and_then(|id| environment.catalog().get(id));
    let Some(deleted) = held.filter(|held| matches!(held.phase, Phase::Deleted { .. })) else {
        return Ok(reply);
    };
    environment
        .ask(address, name, ReplicaRequest::Delete { id: deleted.id, if_unused: false })
        .await?;
    environment.probe(address, name).await
}

pub(super) fn check_distinct(
    earlier: &[(&ReplicaAddress, ProbeReply)],
    address: &ReplicaAddress,
    reply: &ProbeReply,
) -> Result<()> {
    match earlier.iter().find(|(_, other)| other.host == reply.host) {
        Some((other, _)) => {
            Err(refusal!(InvalidArgument, "{other} and {address} are the same replica"))
        }
        None => Ok(()),
    }
}
