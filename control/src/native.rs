//! Native clients: which volume each may have, and the hand-over to its core.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tercet_engine::{Command, RelayKey};
use tercet_fabric::{Arena, ConnectRequest, Listener};
use tercet_frontend::CLIENTS_MAX;
use tercet_native::{Admission, Description, Hello, NATIVE_VERSION, ReplicaDescription, Welcome};
use tercet_protocol::{HEARTBEAT, RelayStatus, VolumeState};

use crate::doors::hold_clients_at_start;
use crate::node::Node;
use crate::peers;
use crate::status::CoreStatus;
use crate::volume::{Link, Peer, Volume};

pub(crate) async fn listen(node: Rc<Node>, listener: Listener) -> Result<()> {
    hold_clients_at_start(&node).await;
    peers::listen(node, listener, welcome).await
}

async fn welcome(node: &Rc<Node>, request: ConnectRequest) -> Result<()> {
    let (relay, hello, admission) = match admit(node, request.body()) {
        Ok(admitted) => admitted,
        Err(error) => return peers::refuse(request, error).await,
    };
    let volume = &node.volumes[relay.0];
    if hello.describe {
        return Ok(request.answer(&serde_json::to_vec(&describe(node, volume))?).await?);
    }
    let (caller, reply) = (hello.caller, serde_json::to_vec(&admission)?);
    if let Admission::Later(reason) = admission {
        request.answer(&reply).await?;
        bail!(reason);
    }
    let arena = Arena::for_client().context("allocating its buffers")?;
    // Counted from here, since each handshake holds memory too.
    volume.clients.set(volume.clients.get() + 1);
    let owner = node.owner_of(volume.core, &arena).with_landing(volume.take_landing());
    let connection = request.accept(&reply, &owner).await;
    let connection = connection.inspect_err(|_| volume.clients.set(volume.clients.get() - 1))?;
    node.send(volume.core, Command::AddNativeClient { relay, caller, connection, arena }).await;
    Ok(())
}

fn describe(node: &Node, volume: &Volume) -> Description {
    let CoreStatus { poll, cpu, .. } = CoreStatus::of(&node.cores[volume.core]);
    let replica = |(index, link): (usize, &Link)| ReplicaDescription {
        provider: match &link.peer {
            Peer::Local(_) => "local".into(),
            Peer::Remote(address) => address.provider().into(),
        },
        store: link.store.borrow().clone(),
        state: volume.replica_state(index),
        is_stalled: (volume.status.borrow().as_ref())
            .is_some_and(|status| status.replicas[index].oldest_write >= Some(HEARTBEAT)),
        disconnections: link.disconnections.get(),
    };
    Description {
        volume: volume.config.name.to_string(),
        durability: volume.config.durability,
        poll,
        cpu,
        replicas: volume.links.iter().enumerate().map(replica).collect(),
    }
}

fn admit(node: &Node, body: &[u8]) -> Result<(RelayKey, Hello, Admission)> {
    let request: Value = serde_json::from_slice(body).context("a malformed request")?;
    let version = request
        .get("native")
        .context("this is a relay's door for clients, not a replica or a benchmark's server")?;
    ensure!(
        *version == NATIVE_VERSION,
        "wrong version: the client speaks native version {version}, the relay {NATIVE_VERSION}"
    );
    let hello: Hello = serde_json::from_value(request).context("a malformed request")?;
    let index = hello.volume.as_ref().map_or(Ok(0), |name| {
        let index = node.volumes.iter().position(|volume| volume.config.name.as_str() == name);
        index.with_context(|| format!("this relay has no volume named {name:?}"))
    })?;
    let (volume, status) = (&node.volumes[index], node.volumes[index].status.borrow());
    let name = &volume.config.name;
    if let Some((held, wanted)) = volume.identity.get().zip(hello.volume_id) {
        let held = held.id;
        ensure!(
            held == wanted,
            "wrong volume: this relay's {name} is {held}, but the client's is {wanted}"
        );
    }
    let admission = match (volume.identity.get(), status.as_ref()) {
        _ if volume.clients.get() >= CLIENTS_MAX => {
            Admission::Later(format!("{name} has {CLIENTS_MAX} clients already"))
        }
        (Some(identity), Some(&RelayStatus { state: VolumeState::Serving, epoch, .. })) => {
            Admission::Welcome(Welcome {
                volume: name.to_string(),
                volume_id: identity.id,
                size_bytes: identity.size_bytes,
                epoch,
            })
        }
        (_, status) => {
            let reason =
                status.and_then(|status| status.reason.as_deref()).unwrap_or("it is starting");
            Admission::Later(format!("this relay does not serve {name} at present: {reason}"))
        }
    };
    Ok((RelayKey(index), hello, admission))
}
