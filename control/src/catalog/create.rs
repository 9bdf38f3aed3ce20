//! Creates a volume: a record first, then a blank copy on every replica, and only then is it active.
//! A creation that fails or is cut short is undone.

use anyhow::{Context, Result};
use futures_util::StreamExt;
use tercet_protocol::{ClusterId, ReplicaId, VolumeId};

use super::{Environment, Origin, Phase, VolumeRecord, insert, remove_copies, update};
use crate::config::{ReplicaAddress, Size, VolumeConfig, VolumeName};
use crate::rpc::{Identity, ImportStep, ProbeReply, ReplicaRequest, survey};
use crate::support::refusal::{refusal, require};

/// Where and how a new volume's copies are kept.
#[derive(Default)]
pub(crate) struct Layout {
    /// The host of each replica, if the cluster has chosen them.
    pub hosts: Vec<String>,
    pub is_thick: bool,
}

/// Creates a volume on the replicas that `config` lists.
pub(crate) async fn create(
    environment: &impl Environment,
    config: &VolumeConfig,
    (size, is_thick): (Size, bool),
    origin: Origin,
    creating: impl FnOnce(&mut VolumeRecord),
) -> Result<VolumeId> {
    let name = &config.name;
    let is_free = environment.catalog().named(name).is_empty();
    require!(is_free, VolumeExists, "there is a volume named {name} already");
    check_replicas(environment, name, &config.replicas).await?;
    environment.adopt_cluster(ClusterId(environment.random_id()?)).await?;
    let layout = Layout { is_thick, ..Layout::default() };
    let record = enter(environment, config, size, origin, layout, creating).await?;
    finish_creation(environment, &record).await
}

/// Adds the record of a volume that is being created. `creating` gets it before the store does, to
/// complete it, and so that upkeep can tell this creation from one that was cut short.
pub(crate) async fn enter(
    environment: &impl Environment,
    config: &VolumeConfig,
    Size(size_bytes): Size,
    origin: Origin,
    Layout { hosts, is_thick }: Layout,
    creating: impl FnOnce(&mut VolumeRecord),
) -> Result<VolumeRecord> {
    let identity = Identity { id: VolumeId(environment.random_id()?), size_bytes };
    let mut record =
        VolumeRecord::new(identity, config.name.clone(), origin, &config.replicas, config.into());
    record.phase = Phase::Creating { creator: environment.run() };
    record.import.clone_from(&config.import);
    (record.copies, record.is_thick) = (Some(hosts.len()).filter(|&count| count > 0), is_thick);
    for (index, replica) in record.replicas.iter_mut().enumerate() {
        replica.id = Some(ReplicaId(environment.random_id()?));
        replica.host = hosts.get(index).cloned();
    }
    creating(&mut record);
    insert(environment, record.clone()).await.map(|()| record)
}

/// Makes the copies of a record that [`enter`] has returned, or undoes the creation.
pub(crate) async fn finish_creation(
    environment: &impl Environment,
    record: &VolumeRecord,
) -> Result<VolumeId> {
    let (name, identity, is_thick) = (&record.name, record.identity(), record.is_thick);
    let members: Vec<_> = record.replicas.iter().filter_map(|replica| replica.id).collect();
    let made = async {
        for (address, &replica) in record.addresses().zip(&members) {
            let request = match record.import.as_ref().filter(|import| import.is_in_place) {
                Some(import) => ReplicaRequest::Import(
                    import.file.clone().into(),
                    ImportStep::Adopt { identity, replica },
                ),
                None => {
                    ReplicaRequest::Create { identity, replica, members: members.clone(), is_thick }
                }
            };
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
            survey(record.addresses(), |address| environment.ask(address, name, request.clone()))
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
pub(crate) async fn probe_for_creation(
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
