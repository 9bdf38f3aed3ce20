//! Native clients: which volume each may have, and the hand-over to its core.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tercet_engine::Command;
use tercet_fabric::{ConnectRequest, Listener};
use tercet_frontend::CLIENTS_MAX;
use tercet_memory::Arena;
use tercet_native::{Admission, Description, Hello, NATIVE_VERSION, ReplicaDescription, Welcome};
use tercet_protocol::{HEARTBEAT, VolumeId, VolumeState};

use crate::config::VolumeName;
use crate::doors::hold_clients_at_start;
use crate::greeting::Peer;
use crate::links::Link;
use crate::node::Node;
use crate::status::CoreStatus;
use crate::volume::Volume;
use crate::{failover, peers};

/// How long a client waits here for a takeover to finish, which is sooner than it would try again.
const TAKEOVER_TIMEOUT: Duration = Duration::from_millis(300);

pub(crate) async fn listen(node: Rc<Node>, listener: Listener) -> Result<()> {
    hold_clients_at_start(&node).await;
    peers::listen(node, listener, welcome).await
}

async fn welcome(node: &Rc<Node>, request: ConnectRequest) -> Result<()> {
    let (name, hello) = match hear(node, request.body()) {
        Ok(heard) => heard,
        Err(error) => return peers::refuse(request, error).await,
    };
    let is_coming = || {
        failover::is_elected(node, &name)
            && node.volume(&name).is_none_or(|volume| !volume.has_served.get())
    };
    _ = tokio::time::timeout(TAKEOVER_TIMEOUT, node.until(|| !is_coming())).await;
    if hello.describe {
        return match node.open_volume(&name) {
            Ok(volume) => {
                Ok(request.answer(&serde_json::to_vec(&describe(node, &volume))?).await?)
            }
            Err(reason) => peers::refuse(request, anyhow::Error::msg(reason)).await,
        };
    }
    let (volume, welcome) = match admit(node, &name) {
        Ok(admitted) => admitted,
        Err(reason) => {
            request.answer(&serde_json::to_vec(&Admission::Later(reason.clone()))?).await?;
            // Clients ask a standby as a matter of course.
            ensure!(node.open_volume(&name).is_err(), reason);
            return Ok(());
        }
    };
    if let Some(wanted) = hello.volume_id.filter(|&wanted| wanted != welcome.volume_id) {
        return peers::refuse(request, wrong_volume(&name, welcome.volume_id, wanted)).await;
    }
    let (relay, caller, reply) =
        (volume.key, hello.caller, serde_json::to_vec(&Admission::Welcome(welcome))?);
    let arena = Arena::for_client().context("allocating its buffers")?;
    // Counted from here, since each handshake holds memory too.
    volume.clients.set(volume.clients.get() + 1);
    let owner = node.pools.owner_of(&node.cores[volume.core], arena.region());
    let owner = owner.with_zero_copy_pool(volume.take_zero_copy_pool());
    let connection = request.accept(&reply, &owner).await;
    let connection = connection.inspect_err(|_| volume.clients.set(volume.clients.get() - 1))?;
    node.send(volume.core, Command::AddNativeClient { relay, caller, connection, arena }).await;
    Ok(())
}

fn describe(node: &Node, volume: &Volume) -> Description {
    let CoreStatus { poll, cpu, .. } = CoreStatus::of(&node.cores[volume.core]);
    let replica = |link: &Rc<Link>| ReplicaDescription {
        provider: match &link.peer {
            Peer::Remote(address) if !link.is_own.get() => address.provider().into(),
            _ => "local".into(),
        },
        store: link.store.borrow().clone(),
        state: volume.replica_state(link),
        is_stalled: volume
            .report_of(link)
            .is_some_and(|replica| replica.oldest_write >= Some(HEARTBEAT)),
        disconnections: link.disconnections.get(),
    };
    Description {
        volume: volume.config.name.to_string(),
        durability: volume.config.durability(),
        poll,
        cpu,
        replicas: volume.links().iter().map(replica).collect(),
    }
}

fn hear(node: &Node, body: &[u8]) -> Result<(VolumeName, Hello)> {
    let request: Value = serde_json::from_slice(body).context("a malformed request")?;
    let version = request
        .get("native")
        .context("this is a relay's door for clients, not a replica or a benchmark's server")?;
    ensure!(
        *version == NATIVE_VERSION,
        "wrong version: the client speaks native version {version}, the relay {NATIVE_VERSION}"
    );
    let hello: Hello = serde_json::from_value(request).context("a malformed request")?;
    let name = match &hello.volume {
        None => {
            node.default_volume().context("this relay has no default volume, so name one")?.as_str()
        }
        Some(name) => name,
    };
    let found = node.names().into_iter().find(|other| other.as_str() == name);
    let name = found.with_context(|| format!("this relay has no volume named {name:?}"))?;
    match node.known(&name).identity.zip(hello.volume_id) {
        Some((held, wanted)) if held.id != wanted => Err(wrong_volume(&name, held.id, wanted)),
        _ => Ok((name, hello)),
    }
}

fn wrong_volume(name: &VolumeName, held: VolumeId, wanted: VolumeId) -> anyhow::Error {
    anyhow!("wrong volume: this relay's {name} is {held}, but the client's is {wanted}")
}

/// The error is why the client must try later, or elsewhere.
fn admit(node: &Node, name: &VolumeName) -> Result<(Rc<Volume>, Welcome), String> {
    let not_now = |reason: String| format!("this relay does not serve {name} at present: {reason}");
    let volume = node.open_volume(name).map_err(not_now)?;
    if volume.clients.get() >= CLIENTS_MAX {
        return Err(format!("{name} has {CLIENTS_MAX} clients already"));
    }
    let welcome = volume.identity(node).and_then(|identity| {
        volume.reported(|status| Welcome {
            volume: name.to_string(),
            volume_id: identity.id,
            size_bytes: status.size_bytes,
            epoch: status.epoch,
        })
    });
    let reason = volume.reported(|status| status.reason.clone()).flatten();
    let welcome = welcome.filter(|_| volume.is_in(VolumeState::Serving));
    Ok((volume, welcome.ok_or_else(|| not_now(reason.unwrap_or_else(|| "it is starting".into())))?))
}
