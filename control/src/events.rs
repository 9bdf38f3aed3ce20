//! What the cores report, turned into state and log lines.

use std::rc::Rc;
use std::time::{Instant, SystemTime};

use anyhow::anyhow;
use tercet_engine::{Event, RelayKey, ReplicaKey};
use tercet_fabric::Readiness;
use tercet_protocol::{Basis, CHUNK_BYTES, Cause, Epoch, Notice, RelayStatus, VolumeState};
use tracing::{error, info, warn};

use crate::config::Size;
use crate::journal::Entry;
use crate::node::Node;
use crate::status::word;
use crate::volume::{Life, Volume};
use crate::{integrity, nvme, service};

pub(crate) async fn follow(node: Rc<Node>, core: usize, bell: Readiness) {
    while bell.changed().await.is_ok() {
        let mut concerns_all = false;
        while let Some(event) = node.cores[core].poll_event() {
            let Some(relay) = relay_of(&event) else {
                concerns_all |= !matches!(event, Event::Nvme(..) | Event::Dispose(_));
                handle(&node, event);
                continue;
            };
            if let Some(volume) = node.volume_with(relay) {
                handle_for(&node, &volume, event);
                node.announce_change_of(&volume);
            }
        }
        if concerns_all {
            node.announce_change();
        }
    }
}

fn relay_of(event: &Event) -> Option<RelayKey> {
    match *event {
        Event::RelayChanged { relay, .. }
        | Event::LinkClosed { relay, .. }
        | Event::RelayNotice { relay, .. }
        | Event::ClientClosed { relay, .. }
        | Event::DrainIncomplete { relay, .. }
        | Event::CommandDone { relay, .. }
        | Event::RelayRemoved(relay) => Some(relay),
        _ => None,
    }
}

fn handle(node: &Node, event: Event) {
    let image = |replica: ReplicaKey| node.images.borrow()[&replica.0].clone();
    match event {
        // When the process stops, its own relay's leaving is no news.
        Event::ReplicaNotice { .. } if node.is_stopping.get() => {}
        Event::ReplicaNotice { replica, text, is_routine: true } => {
            node.throttle.info(format!("{}: {text}", image(replica).path));
        }
        Event::ReplicaNotice { replica, text, .. } => {
            let image = image(replica);
            let line = format!("{}: {text}", image.path);
            if node.throttle.admits(&line) {
                warn!("{line}");
                let (volume, replica) = (Some(image.volume.to_string()), Some(image.path.clone()));
                node.journal.record(Entry {
                    volume,
                    replica,
                    event: "trouble".into(),
                    cause: Some(text),
                    epoch: None,
                });
            }
        }
        Event::DiskFault { replica, text } => {
            image(replica).fault.replace(Some((Instant::now(), text.clone())));
            handle(node, Event::ReplicaNotice { replica, text, is_routine: false });
        }
        Event::ReplicaSlowToStop { replica } => {
            warn!("{}: still waiting for its disk, which may be hung", image(replica).path);
        }
        Event::ReplicaFailedToStop { replica, reason } => {
            let error = anyhow!("{} did not stop cleanly: {reason}", image(replica).path);
            if image(replica).is_closing.get() { warn!("{error}") } else { node.fail(error) }
        }
        Event::ReplicaRemoved(replica) => _ = node.images.borrow_mut().remove(&replica.0),
        Event::Nvme(queue, report) => nvme::hear(node, queue, report),
        Event::Dispose(deferred_drop) => drop(deferred_drop),
        Event::RelaysStopped | Event::Stopped => node.stop_answers.set(node.stop_answers.get() + 1),
        _ => unreachable!("it is a relay's"),
    }
}

fn handle_for(node: &Node, volume: &Volume, event: Event) {
    let (name, is_retiring) = (volume.name(), volume.life.get() == Life::Retiring);
    match event {
        Event::RelayChanged { status, .. } => update(node, volume, status),
        Event::LinkClosed { link, reason, was_dismissed, .. } => {
            let Some(link) = volume.link_in(link) else { return };
            link.is_attached.set(false);
            link.disconnections.update(|count| count + 1);
            link.was_dismissed.set(was_dismissed);
            if !is_retiring {
                link.note_trouble(node, volume, if was_dismissed { "out" } else { "down" }, reason);
            }
        }
        Event::RelayNotice { notice, .. } => log(node, volume, notice),
        Event::ClientClosed { cause, .. } => {
            volume.clients.set(volume.clients.get() - 1);
            if let Some(cause) = cause {
                node.throttle.warn(format!("{name}: closed a client: {cause}"));
            }
        }
        // Its successor's recovery makes them durable.
        Event::DrainIncomplete { .. } if is_retiring => {}
        Event::DrainIncomplete { unflushed_writes: 0, .. } => {
            warn!("{name}: stopped before every replica had confirmed the last flush");
        }
        Event::DrainIncomplete { unflushed_writes, .. } => {
            warn!(
                "{name}: stopped without a majority to flush; writes left unflushed: {unflushed_writes}"
            );
        }
        Event::CommandDone { number, result, .. } => volume.take_answer(number, result),
        Event::RelayRemoved(_) => service::close(node, volume),
        _ => unreachable!("it is no relay's"),
    }
}

fn log(node: &Node, volume: &Volume, notice: Notice) {
    let name = volume.name();
    let address = |slot| {
        volume
            .link_in(slot)
            .map_or_else(|| "a former replica".into(), |link| link.address.to_string())
    };
    let went_back = || volume.links().iter().any(|link| link.reported.get().went_back);
    match notice {
        Notice::Recovered { source, rank, basis, .. }
            if basis != Basis::PowerLoss && went_back() =>
        {
            warn!("{name}: going on from {rank} on {}, after a rollback", address(source));
        }
        Notice::Recovered {
            source,
            rank,
            basis: Basis::AllMembers | Basis::PowerLoss | Basis::Accepted,
            ..
        } => {
            let cause = format!(
                "replicas have lost power; going on from {rank} on {}, so writes that were not \
                 flushed may be lost",
                address(source)
            );
            warn!("{name}: {cause}");
            volume.record(node, None, "power-loss", Some(cause));
        }
        Notice::Recovered { source, rank, .. } if rank.epoch > Epoch(0) => {
            node.throttle.info(format!("{name}: going on from {rank} on {}", address(source)));
        }
        Notice::WritesLost => {
            let cause = "writes that were answered but not flushed are lost; the next flush of each \
                         connected client fails";
            error!("{name}: {cause}");
            volume.record(node, None, "writes-lost", Some(cause.into()));
        }
        Notice::Superseded => {
            warn!("{name}: another relay has had the volume in the meantime; closed all clients");
        }
        Notice::Repaired { link, hashed, copied, took_sums } => {
            let had_trouble =
                volume.link_in(link).is_some_and(|link| link.trouble.take().is_some());
            if had_trouble || hashed + copied > 0 {
                let [hashed, copied] =
                    [hashed, copied].map(|chunks| Size(chunks * u64::from(CHUNK_BYTES)));
                let address = address(link);
                let rest = if took_sums { ", and took the checksums of the rest" } else { "" };
                node.throttle.info(format!(
                    "{name}: replica {address} is current; compared {hashed}, replaced {copied}{rest}"
                ));
            }
        }
        Notice::Mismatch(mismatch) => {
            let replicas: Vec<_> = mismatch.links.iter().map(address).collect();
            if mismatch.is_news {
                integrity::note_mismatch(node, volume, mismatch, &replicas);
            }
            if let Some(findings) =
                volume.findings.borrow_mut().as_mut().filter(|_| mismatch.is_verified)
            {
                findings.add(mismatch, replicas);
            }
        }
        Notice::Verified { partly } => volume.pass_result.set(Some(partly)),
        Notice::WentBack { link, rank, reached } => {
            if let Some(link) = volume.link_in(link) {
                integrity::note_rollback(node, volume, &link, rank, reached);
            }
        }
        Notice::HungUp { link, cause: cause @ Cause::Fork(_) } => {
            if let Some(link) = volume.link_in(link) {
                integrity::note_fork(node, volume, &link, &cause);
            }
        }
        Notice::Recovered { .. } | Notice::HungUp { .. } => {}
    }
}

fn update(node: &Node, volume: &Volume, status: RelayStatus) {
    let name = volume.name();
    let before = volume.status.replace(Some(status.clone()));
    volume.reports.update(|count| count + 1);
    volume.has_served.set(volume.has_served.get() || status.state == VolumeState::Serving);
    if volume.life.get() == Life::Retiring {
        return;
    }
    for link in volume.links() {
        link.note_state(node, volume);
        integrity::note_condition(node, volume, &link);
    }
    if before.as_ref().is_some_and(|before| before.size_bytes < status.size_bytes) {
        info!("{name}: grown to {}", Size(status.size_bytes));
        volume.record(node, None, "grown", Some(format!("to {}", Size(status.size_bytes))));
    }
    let before = before.map(|before| before.state);
    // Every start passes through the other states, which is no news.
    let is_news = volume.has_served.get() || status.state == VolumeState::Fenced;
    let is_waiting = |state| matches!(state, VolumeState::NoQuorum | VolumeState::Recovering);
    if before != Some(status.state) {
        // An outage may pass between those two many times.
        if !(before.is_some_and(is_waiting) && is_waiting(status.state)) {
            volume.since.set(SystemTime::now());
        }
        if is_news {
            node.record_state(volume.entry(None, &word(status.state), status.reason.clone()));
        }
    }
    let reason = status.reason.unwrap_or_default();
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
