//! `tercet volume`: creating, growing and deleting, and the smaller orders.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use tercet_engine::VolumeCommand;
use tercet_protocol::{RelayStatus, ReplicaState};
use tokio::task::JoinSet;
use tracing::info;

use crate::admin::Caller;
use crate::catalogue::Publish;
use crate::config::{
    Durability, HostNqn, Rate, ReplicaAddress, Size, VOLUMES_MAX, VolumeConfig, VolumeName,
    check_volume_size,
};
use crate::greeting::{Identity, Wish};
use crate::journal::Entry;
use crate::known::Known;
use crate::node::Node;
use crate::volume::Volume;
use crate::{failover, service};

pub(crate) async fn set_repair_rate(node: &Node, volume: &Volume, rate: Rate) -> Result<String> {
    volume.repair_rate.set(rate);
    node.announce_change_of(volume);
    if volume.status.borrow().is_some() {
        volume.order(node, VolumeCommand::SetRepairRate(rate.bytes_per_second())).await??;
    }
    Ok(announce(format!(
        "{}: repairs are capped at {}/s",
        volume.name(),
        Size(rate.bytes_per_second())
    )))
}

fn announce(sentence: String) -> String {
    info!("{sentence}");
    sentence
}

pub(crate) async fn accept_loss(node: &Node, volume: &Volume, dry_run: bool) -> Result<String> {
    let name = volume.name();
    let at_stake = volume.reported(|status| status.at_stake.clone()).flatten();
    let at_stake = at_stake.with_context(|| {
        format!("{name} has no majority that waits for absent members or went back in time, so there is no loss to accept; see `tercet status`")
    })?;
    if dry_run {
        return Ok(format!("{name} would go on {at_stake}\nNothing has been changed."));
    }
    let went_back = |status: &RelayStatus| status.replicas.iter().any(|replica| replica.went_back);
    let is_rollback = volume.reported(went_back) == Some(true);
    volume.order(node, VolumeCommand::AcceptLoss).await??;
    volume.record(node, None, "loss-accepted", Some(at_stake.clone()));
    if is_rollback {
        let count = |known: &mut Known| {
            known.rollbacks_accepted = known.rollbacks_accepted.wrapping_add(1);
        };
        // The volume goes on either way. At worst, a later term asks again.
        if let Err(error) = volume.amend(node, Publish::Later, count).await {
            node.throttle.warn(format!("{name}: {error:#}"));
        }
    }
    Ok(format!("{name} goes on {at_stake}"))
}

pub(crate) async fn create(
    node: &Rc<Node>,
    caller: &Caller,
    name: VolumeName,
    size: Size,
    mut replicas: Vec<ReplicaAddress>,
    durability: Option<Durability>,
    nvme_hosts: Vec<HostNqn>,
) -> Result<String> {
    let creating = node.creating.lock().await;
    let names = node.names();
    ensure!(
        !names.contains(&name) && node.volume(&name).is_none(),
        "there is a volume named {name} already"
    );
    ensure!(names.len() < VOLUMES_MAX, "a relay has at most {VOLUMES_MAX} volumes");
    if replicas.is_empty() {
        let first = names.first().or(node.default_volume());
        let first = first.and_then(|first| node.known(first).config(node.configured(first)));
        replicas = first.context("give each replica with --replica")?.replicas;
    }
    let mut settings = VolumeConfig::new(
        name.clone(),
        Some(size),
        replicas.iter().map(ReplicaAddress::absolute).collect(),
    );
    settings.durability = durability;
    settings.nvme_hosts = nvme_hosts;
    settings.check(&node.config, node.cores.len())?;
    let mut hosts = Vec::new();
    for address in &settings.replicas {
        let peer = node.peer_at(address).await?;
        let survey = peer.survey(node, &name).await;
        let survey =
            survey.with_context(|| format!("creation needs every replica, and {address} fails"))?;
        ensure!(
            survey.holds.is_none(),
            "{address} holds a volume named {name} already. To serve that, list it as a [[volume]] and start \
             with --takeover; to be rid of it, stop that replica and remove its files"
        );
        ensure!(
            hosts.iter().all(|(host, _)| *host != survey.host),
            "{address} is another address of a replica before it"
        );
        hosts.push((survey.host, peer));
    }

    // From here on it is carried through, by whichever relay gets it and after any crash.
    let version = node.known(&name).version;
    let known =
        Known { version, settings: Some(settings.into()), is_commanded: true, ..Known::default() };
    let remembered = node.remember(&name, known, Publish::Unowned).await;
    if node.has_etcd() {
        remembered?;
    } else if let Err(error) = async {
        remembered?;
        service::begin(node, &name, false).await
    }
    .await
    {
        let undone = Known { version, deleted: Some(Vec::new()), ..Known::default() };
        _ = node.remember(&name, undone, Publish::Later).await;
        return Err(error);
    }
    drop(creating);
    let awaited = || match node.volume(&name) {
        Some(volume) if volume.has_started.get() => None,
        None if failover::server_of(node, &name).is_some() || !node.has_name(&name) => None,
        volume => {
            let troubles = volume.iter().flat_map(|volume| {
                let links = volume.links().into_iter();
                let troubles = links.filter_map(|link| {
                    Some(format!("{}: {}", link.address, link.trouble.borrow().as_ref()?))
                });
                troubles.chain(volume.obstacle.borrow().clone())
            });
            Some(troubles.fold(format!("creating {name}"), |text, trouble| {
                format!("{text}; {trouble}; `tercet volume delete` gives up")
            }))
        }
    };
    caller.wait(node, awaited).await?;
    ensure!(node.has_name(&name), "{name} has been deleted in the meantime");
    Ok(format!("created {name} of {size}"))
}

pub(crate) async fn grow(
    node: &Rc<Node>,
    caller: &Caller,
    volume: &Volume,
    size: Size,
) -> Result<String> {
    check_volume_size(size.0)?;
    volume.check_serving()?;
    let (name, changing) = (volume.name(), volume.changing.lock().await);
    volume.check_serving()?;
    let identity = volume.identity(node).context("it is not created yet")?;
    let before = Size(identity.size_bytes);
    ensure!(
        size.0 >= before.0,
        "{name} has {before}, and a volume never shrinks; --size is the new size, not the gain"
    );
    if size != before {
        // One that could not grow would be lost to the volume, so all that answer make room first.
        let identity = Identity { size_bytes: size.0, ..identity };
        for link in volume.links() {
            if matches!(
                volume.replica_state(&link),
                ReplicaState::Current | ReplicaState::Repairing
            ) {
                let made = link.peer.ask(node, name, Wish::MakeRoom { identity }).await;
                made.with_context(|| {
                    format!("{name} keeps its size, because of {}", link.address)
                })?;
            }
        }
        volume.check_serving()?;
        volume.order(node, VolumeCommand::Grow(size.0)).await??;
    }
    drop(changing);
    let has_grown = |status: &RelayStatus| status.size_bytes >= size.0;
    let awaited = || {
        (volume.reported(has_grown) != Some(true)).then(|| "waiting for a majority to grow".into())
    };
    caller.wait_with(node, volume, awaited).await?;
    Ok(format!(
        "{name} has {size}; an NVMe host sees that now, and any other client when it next connects"
    ))
}

pub(crate) async fn delete(node: &Rc<Node>, name: &VolumeName, force: bool) -> Result<String> {
    let _creating = node.creating.lock().await;
    ensure!(node.all_names().contains(name), "this process relays no volume named {name}");
    if node.known(name).deleted.is_none() {
        let volume = node.served_volume(name)?;
        // A volume that was never created has no data, and may never come to serve.
        let check = || match volume.known(node).identity {
            Some(_) if !force => volume.check_serving().context(
                "another relay may be serving it; if you are sure that none is, add --force",
            ),
            _ => Ok(()),
        };
        check()?;
        let _changing = volume.changing.lock().await;
        check()?;
        let clients = volume.clients.get();
        ensure!(clients == 0, "{name} has {clients} clients connected; detach them first");
        if let Some(host) = node.nvme.controllers_of(name).first() {
            bail!(
                "{name} has clients connected, such as the NVMe host at {}; detach them first",
                host.address
            );
        }
        let addresses = volume.links().iter().map(|link| link.address.absolute()).collect();
        let marked =
            volume.amend(node, Publish::First, |known| known.deleted = Some(addresses)).await;
        if volume.known(node).deleted.is_some() {
            service::end(node, &volume).await;
        }
        marked?;
        node.journal.record(Entry {
            volume: Some(name.to_string()),
            event: "deleted".into(),
            ..Entry::default()
        });
    }

    node.ledger.save().await?;
    let mut known = node.known(name);
    let mut asking = JoinSet::new();
    for (address, identity) in known
        .deleted
        .iter()
        .flatten()
        .filter_map(|address| Some((address.clone(), known.identity?)))
    {
        let (node, name) = (node.clone(), name.clone());
        asking.spawn_local(async move {
            let delete = async {
                node.peer_at(&address)
                    .await?
                    .ask(&node, &name, Wish::Delete { id: identity.id })
                    .await
            };
            delete.await.err().map(|error| (format!("{address}: {error:#}"), address))
        });
    }
    let (errors, remaining): (Vec<_>, _) = asking.join_all().await.into_iter().flatten().unzip();
    known.deleted = Some(remaining);
    node.remember(name, known, Publish::Unowned).await?;
    if !errors.is_empty() {
        bail!(
            "{name} is deleted, but some replicas still hold its data; run this again when they are back:\n{}",
            errors.join("\n")
        );
    }
    Ok(announce(format!("deleted {name}")))
}
