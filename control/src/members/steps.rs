//! Carries out what is written down as joining or leaving. Each step may be repeated.

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tercet_engine::VolumeCommand;
use tercet_protocol::{MemberChange, MemberError, ReplicaId, ReplicaState};
use tracing::{info, warn};

use crate::catalogue::Publish;
use crate::config::ReplicaAddress;
use crate::known::{Edits, Known};
use crate::links::{self, Link};
use crate::node::Node;
use crate::volume::Volume;

const STEP_EVERY: Duration = Duration::from_millis(20);

pub(crate) async fn drive(node: Rc<Node>, volume: Rc<Volume>) -> Result<()> {
    let has_intent = |known: Option<&Known>| known.is_some_and(|known| known.edits.is_changing());
    loop {
        volume
            .until(|| node.ledger.look(volume.name(), has_intent) && volume.check_serving().is_ok())
            .await;
        let changing = volume.changing.lock().await;
        if let Err(error) = step(&node, &volume).await {
            node.throttle.warn(format!("{}: changing its members: {error:#}", volume.name()));
        }
        drop(changing);
        tokio::time::sleep(STEP_EVERY).await;
    }
}

async fn step(node: &Node, volume: &Volume) -> Result<()> {
    let Edits { joining, leaving, .. } = volume.known(node).edits;
    let Some(address) = joining else {
        return match leaving {
            Some(id) => remove(node, volume, id).await,
            None => Ok(()),
        };
    };
    let Some(link) = volume.link_at(&address) else { return Ok(()) };
    if !link.is_nominated.replace(true) {
        volume.order(node, VolumeCommand::Nominate(link.slot)).await??;
    }
    if volume.replica_state(&link) != ReplicaState::Current {
        return Ok(());
    }
    match (
        volume.order(node, VolumeCommand::ChangeMembers(MemberChange::Add(link.slot))).await?,
        leaving,
    ) {
        (Ok(()) | Err(MemberError::NoChange), _) => {
            let id = volume.report_of(&link).and_then(|replica| replica.replica);
            info!("{}: replica {address} is a member", volume.name());
            volume.record(node, Some(&address), "added", None);
            let finish = |Known { edits, .. }: &mut Known| {
                id.into_iter().for_each(|id| edits.note_id(&address, id));
                // It may be the very one that was to go, if that has come back at its address.
                (edits.joining, edits.leaving) = (None, leaving.filter(|_| leaving != id));
            };
            volume.amend(node, Publish::Later, finish).await
        }
        (Err(MemberError::TooMany), Some(id)) => remove(node, volume, id).await,
        (Err(_), _) => Ok(()),
    }
}

/// No replica is on its way to being current, as at the start of a term.
fn has_all_it_will_get(volume: &Volume) -> bool {
    let is_coming = |link: &Rc<Link>| {
        link.is_attached.get() && volume.replica_state(link) != ReplicaState::Current
    };
    volume.has_started.get() && !volume.links().iter().any(is_coming)
}

async fn remove(node: &Node, volume: &Volume, id: ReplicaId) -> Result<()> {
    let edits = volume.known(node).edits;
    let is_its = |address: &ReplicaAddress| {
        edits.id_at(address) == Some(id) && edits.joining != Some(address.absolute())
    };
    let link = volume.links().into_iter().find(|link| is_its(&link.address));
    match volume.order(node, VolumeCommand::ChangeMembers(MemberChange::Remove(id))).await? {
        Ok(()) | Err(MemberError::NoChange) => {}
        Err(error @ MemberError::NoMajority)
            if edits.joining.is_none() && has_all_it_will_get(volume) =>
        {
            warn!("{}: member {id} stays: {error}", volume.name());
            return volume.amend(node, Publish::Later, |known| known.edits.leaving = None).await;
        }
        Err(_) => return Ok(()),
    }
    info!("{}: member {id} is removed", volume.name());
    volume.record(
        node,
        link.as_ref().map(|link| &link.address),
        "removed",
        Some(format!("member {id}")),
    );
    if let Some(link) = &link {
        links::remove(node, volume, link).await?;
    }
    let finish = |Known { edits, .. }: &mut Known| {
        link.iter().for_each(|link| edits.unlist(&link.address));
        edits.leaving = None;
    };
    volume.amend(node, Publish::Later, finish).await
}
