//! What the cores report, turned into state and log lines.

use std::rc::Rc;

use anyhow::anyhow;
use tercet_engine::Event;
use tercet_fabric::Readiness;
use tercet_protocol::{RelayStatus, ReplicaState, VolumeState};
use tracing::{error, info, warn};

use crate::node::Node;
use crate::volume::Volume;

pub(crate) async fn follow(node: Rc<Node>, core: usize, bell: Readiness) {
    while bell.changed().await.is_ok() {
        while let Some(event) = node.cores[core].poll_event() {
            handle(&node, event);
        }
        node.announce_change();
    }
}

fn handle(node: &Node, event: Event) {
    match event {
        Event::RelayChanged { relay, status } => update(node, &node.volumes[relay.0], status),
        Event::LinkClosed { relay, link, reason } => {
            let volume = &node.volumes[relay.0];
            volume.links[link].is_attached.set(false);
            volume.note_trouble(node, link, reason);
        }
        Event::ClientClosed { relay, cause } => {
            let volume = &node.volumes[relay.0];
            volume.clients.set(volume.clients.get() - 1);
            if let Some(cause) = cause {
                node.throttle
                    .warn(format!("{}: closed an NBD client: {cause}", volume.config.name));
            }
        }
        Event::DrainIncomplete { relay, unflushed_writes } => {
            let name = &node.volumes[relay.0].config.name;
            match unflushed_writes {
                0 => warn!("{name}: stopped before a silent replica had caught up"),
                count => {
                    warn!("{name}: stopped without a majority to flush the last {count} writes")
                }
            }
        }
        // When the process stops, its own relay's leaving is no news.
        Event::ReplicaNotice { .. } if node.is_stopping.get() => {}
        Event::ReplicaNotice { replica, text } => {
            node.throttle.warn(format!("{}: {text}", node.images.borrow()[replica.0].path));
        }
        Event::ReplicaFailedToStop { replica, reason } => {
            node.fail(anyhow!(
                "{} did not stop cleanly: {reason}",
                node.images.borrow()[replica.0].path
            ));
        }
        Event::Dispose(remains) => drop(remains),
        Event::RelaysStopped | Event::Stopped => node.stop_answers.set(node.stop_answers.get() + 1),
    }
}

fn update(node: &Node, volume: &Volume, status: RelayStatus) {
    let name = &volume.config.name;
    let before = volume.status.replace(Some(status.clone()));
    for (link, replica) in status.replicas.iter().enumerate() {
        let address = &volume.config.replicas[link];
        if before.as_ref().is_some_and(|before| before.replicas[link] == *replica) {
            continue;
        }
        if let Some(reason) = &replica.exclusion {
            node.throttle.warn(format!("{name}: replica {address} is stale: {reason}"));
        } else if replica.state == ReplicaState::Current
            && volume.links[link].trouble.take().is_some()
        {
            info!("{name}: replica {address} is current");
        }
    }
    match (before.map(|before| before.state), status.state) {
        (Some(before), now) if before == now => {}
        (_, VolumeState::Serving) => info!("{name}: serving, in epoch {}", status.epoch.0),
        (_, VolumeState::Fenced) => {
            error!("{name}: fenced: another relay has the volume; --takeover would take it back");
        }
        (Some(VolumeState::Serving), _) => {
            node.throttle.warn(format!("{name}: no quorum; I/O waits"))
        }
        _ => {}
    }
}
