//! Native clients: which volume each may have, and the hand-over to its core.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tercet_engine::{Command, RelayKey};
use tercet_fabric::{Arena, ConnectRequest, Listener};
use tercet_frontend::CLIENTS_MAX;
use tercet_native::{Caller, Hello, NATIVE_VERSION, Welcome};
use tercet_protocol::VolumeState;

use crate::doors::hold_clients_at_start;
use crate::node::Node;
use crate::peers;

pub(crate) async fn listen(node: Rc<Node>, listener: Listener) -> Result<()> {
    hold_clients_at_start(&node).await;
    peers::listen(node, listener, welcome).await
}

async fn welcome(node: &Rc<Node>, request: ConnectRequest) -> Result<()> {
    let granted = admit(node, request.body())
        .and_then(|granted| Ok((granted, Arena::for_client().context("allocating its buffers")?)));
    let ((relay, caller, welcome), arena) = match granted {
        Ok(granted) => granted,
        Err(error) => return peers::refuse(request, error).await,
    };
    let volume = &node.volumes[relay.0];
    // Counted from here, since each handshake holds memory too.
    volume.clients.set(volume.clients.get() + 1);
    let owner = node.owner_of(volume.core, &arena);
    let connection = request.accept(&serde_json::to_vec(&welcome)?, &owner).await;
    let connection = connection.inspect_err(|_| volume.clients.set(volume.clients.get() - 1))?;
    node.send(volume.core, Command::AddNativeClient { relay, caller, connection, arena }).await;
    Ok(())
}

fn admit(node: &Node, body: &[u8]) -> Result<(RelayKey, Caller, Welcome)> {
    let request: Value = serde_json::from_slice(body).context("a malformed request")?;
    let version =
        request.get("native").context("this is a relay's door for clients, not a replica")?;
    ensure!(
        *version == NATIVE_VERSION,
        "wrong version: the client speaks native version {version}, the relay {NATIVE_VERSION}"
    );
    let Hello { volume: name, volume_id, caller, .. } =
        serde_json::from_value(request).context("a malformed request")?;
    let index = name.map_or(Ok(0), |name| {
        let index = node.volumes.iter().position(|volume| volume.config.name.as_str() == name);
        index.with_context(|| format!("this relay has no volume named {name:?}"))
    })?;
    let (volume, status) = (&node.volumes[index], node.volumes[index].status.borrow());
    let name = &volume.config.name;
    let Some(identity) = volume.identity.get().filter(|_| volume.is_in(VolumeState::Serving))
    else {
        let reason = status.as_ref().and_then(|status| status.reason.as_deref());
        bail!(
            "this relay does not serve {name} at present: {}",
            reason.unwrap_or("it is starting")
        );
    };
    if let Some(wanted) = volume_id.filter(|&wanted| wanted != identity.id) {
        bail!("wrong volume: this relay's {name} is {}, but the client's is {wanted}", identity.id);
    }
    ensure!(volume.clients.get() < CLIENTS_MAX, "{name} has {CLIENTS_MAX} clients already");
    let welcome = Welcome {
        volume: name.to_string(),
        volume_id: identity.id,
        size_bytes: identity.size_bytes,
    };
    Ok((RelayKey(index), caller, welcome))
}
