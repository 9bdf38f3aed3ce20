//! What the cores report, turned into state and log lines.

use std::rc::Rc;

use anyhow::anyhow;
use tercet_engine::Event;
use tercet_fabric::Readiness;
use tercet_protocol::{Basis, CHUNK_BYTES, Epoch, Notice, RelayStatus, VolumeState};
use tracing::{error, info, warn};

use crate::config::Size;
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
        Event::LinkClosed { relay, link, reason, was_dismissed } => {
            let volume = &node.volumes[relay.0];
            volume.links[link].is_attached.set(false);
            volume.links[link].disconnections.update(|count| count + 1);
            volume.links[link].was_dismissed.set(was_dismissed);
            volume.note_trouble(node, link, if was_dismissed { "out" } else { "down" }, reason);
        }
        Event::RelayNotice { relay, notice } => log(node, &node.volumes[relay.0], notice),
        Event::ClientClosed { relay, cause } => {
            let volume = &node.volumes[relay.0];
            volume.clients.set(volume.clients.get() - 1);
            if let Some(cause) = cause {
                node.throttle.warn(format!("{}: closed a client: {cause}", volume.config.name));
            }
        }
        Event::DrainIncomplete { relay, unflushed_writes } => {
            let name = &node.volumes[relay.0].config.name;
            match unflushed_writes {
                0 => warn!("{name}: stopped before every replica had confirmed the last flush"),
                count => {
                    warn!(
                        "{name}: stopped without a majority to flush; writes left unflushed: {count}"
                    )
                }
            }
        }
        // When the process stops, its own relay's leaving is no news.
        Event::ReplicaNotice { .. } if node.is_stopping.get() => {}
        Event::ReplicaNotice { replica, text, is_routine: true } => {
            node.throttle.info(format!("{}: {text}", node.images.borrow()[replica.0].path));
        }
        Event::ReplicaNotice { replica, text, .. } => {
            node.throttle.warn(format!("{}: {text}", node.images.borrow()[replica.0].path));
        }
        Event::ReplicaSlowToStop { replica } => {
            warn!(
                "{}: still waiting for its disk, which may be hung",
                node.images.borrow()[replica.0].path
            );
        }
        Event::ReplicaFailedToStop { replica, reason } => {
            node.fail(anyhow!(
                "{} did not stop cleanly: {reason}",
                node.images.borrow()[replica.0].path
            ));
        }
        Event::Obeyed { .. } | Event::RelayRemoved(_) | Event::ReplicaRemoved(_) => {}
        Event::Dispose(remains) => drop(remains),
        Event::RelaysStopped | Event::Stopped => node.stop_answers.set(node.stop_answers.get() + 1),
    }
}

fn log(node: &Node, volume: &Volume, notice: Notice) {
    let (name, addresses) = (&volume.config.name, &volume.config.replicas);
    match notice {
        Notice::Recovered { source, rank, basis: Basis::PowerLoss | Basis::Accepted, .. } => warn!(
            "{name}: replicas have lost power; going on from {rank} on {}, so writes that were not \
             flushed may be lost",
            addresses[source]
        ),
        Notice::Recovered { source, rank, .. } if rank.epoch > Epoch(0) => {
            node.throttle.info(format!("{name}: going on from {rank} on {}", addresses[source]));
        }
        Notice::WritesLost => error!(
            "{name}: writes that were answered but not flushed are lost; the next flush of each \
             connected client fails"
        ),
        Notice::Interposed => {
            warn!("{name}: another relay has had the volume in the meantime; closed all clients");
        }
        Notice::Repaired { link, hashed, copied } => {
            let had_trouble = volume.links[link].trouble.take().is_some();
            if had_trouble || hashed + copied > 0 {
                let [hashed, copied] =
                    [hashed, copied].map(|chunks| Size(chunks * u64::from(CHUNK_BYTES)));
                let address = &addresses[link];
                node.throttle.info(format!(
                    "{name}: replica {address} is current; compared {hashed}, replaced {copied}"
                ));
            }
        }
        Notice::Recovered { .. }
        | Notice::HungUp { .. }
        | Notice::Mismatch(_)
        | Notice::Verified { .. } => {}
    }
}

fn update(node: &Node, volume: &Volume, status: RelayStatus) {
    let name = &volume.config.name;
    let before = volume.status.replace(Some(status.clone())).map(|before| before.state);
    let reason = status.reason.unwrap_or_default();
    volume.has_served.set(volume.has_served.get() || status.state == VolumeState::Serving);
    let outage = match (before, status.state) {
        (Some(before), now) if before == now => return,
        // Never throttled by itself, or the log could end in an outage that is over.
        (_, VolumeState::Serving) if volume.is_logged_as_out.take() => {
            return info!("{name}: serving, in epoch {}", status.epoch.0);
        }
        (_, VolumeState::Fenced) => return error!("{name}: fenced: {reason}"),
        (Some(VolumeState::Serving), VolumeState::NoQuorum) => {
            format!("{name}: no quorum, so I/O waits: {reason}")
        }
        // A new volume has nothing to recover.
        (_, VolumeState::Recovering) if status.epoch > Epoch(1) => {
            format!("{name}: recovering: {reason}")
        }
        _ => return,
    };
    if node.throttle.admits(&outage) {
        volume.is_logged_as_out.set(true);
        if status.state == VolumeState::NoQuorum { warn!("{outage}") } else { info!("{outage}") }
    }
}
