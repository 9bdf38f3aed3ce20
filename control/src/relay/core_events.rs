//! What the cores report of a term, turned into state and log lines.

use std::time::SystemTime;

use tercet_engine::{Event, RelayKey};
use tercet_protocol::{Basis, CHUNK_BYTES, Cause, Epoch, Notice, RelayStatus, VolumeState};
use tracing::{error, info, warn};

use super::{Life, Relay, Term, integrity, lifecycle, snapshots};
use crate::config::Size;
use crate::support::word;

impl Relay {
    /// Takes in what a core says of the term with this key.
    pub(crate) fn on_event(&self, key: RelayKey, event: Event) {
        if let Some(term) = self.term_with(key) {
            handle_for(self, &term, event);
            term.announce_change();
        }
    }
}

fn handle_for(relay: &Relay, term: &Term, event: Event) {
    let (name, is_retiring) = (term.name(), term.life.get() == Life::Retiring);
    match event {
        Event::RelayChanged { status, .. } => update(term, status),
        Event::LinkClosed { link, reason, was_dismissed, .. } => {
            let Some(link) = term.link_in(link) else { return };
            link.is_attached.set(false);
            link.disconnections.update(|count| count + 1);
            link.was_dismissed.set(was_dismissed);
            if !is_retiring {
                link.note_trouble(term, if was_dismissed { "out" } else { "down" }, reason);
            }
        }
        Event::RelayNotice { notice, .. } => log(term, notice),
        Event::ClientClosed { client, cause, .. } => {
            if let Some((address, cause)) = term.clients.remove(client).zip(cause) {
                term.log().warn(format!("{name}: closed a client: {cause} ({address})"));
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
        Event::CommandDone { number, result, .. } => term.take_answer(number, result),
        Event::RelayRemoved(_) => lifecycle::close(relay, term),
        _ => unreachable!("it is not about a term"),
    }
}

fn log(term: &Term, notice: Notice) {
    let name = term.name();
    let address = |slot| {
        term.link_in(slot)
            .map_or_else(|| "a former replica".into(), |link| link.address.to_string())
    };
    let went_back = || term.links().iter().any(|link| link.reported.get().went_back);
    match notice {
        Notice::Recovered { source, rank, basis, .. }
            if basis != Basis::PowerLoss && went_back() =>
        {
            warn!(
                "{name}: going on from {rank} on {}, though a replica went back in time",
                address(source)
            );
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
            term.record_event(None, "power-loss", Some(cause));
        }
        Notice::Recovered { source, rank, .. } if rank.epoch > Epoch(0) => {
            term.log().info(format!("{name}: going on from {rank} on {}", address(source)));
        }
        Notice::WritesLost => {
            let cause = "writes that were answered but not flushed are lost; the next flush of each \
                         connected client fails";
            error!("{name}: {cause}");
            term.record_event(None, "writes-lost", Some(cause.into()));
        }
        Notice::Superseded => {
            warn!("{name}: another relay has had the volume in the meantime; closed all clients");
        }
        Notice::Repaired { link, hashed, copied, took_sums } => {
            let had_trouble = term.link_in(link).is_some_and(|link| link.trouble.take().is_some());
            if had_trouble || hashed + copied > 0 {
                let [hashed, copied] =
                    [hashed, copied].map(|chunks| Size(chunks * u64::from(CHUNK_BYTES)));
                let address = address(link);
                let rest = if took_sums { ", and took the checksums of the rest" } else { "" };
                term.log().info(format!(
                    "{name}: replica {address} is current; compared {hashed}, replaced {copied}{rest}"
                ));
            }
        }
        Notice::Mismatch(mismatch) => {
            let replicas: Vec<_> = mismatch.links.iter().map(address).collect();
            if mismatch.is_news {
                integrity::note_mismatch(term, mismatch, &replicas);
            }
            if let Some(findings) =
                term.findings.borrow_mut().as_mut().filter(|_| mismatch.is_verified)
            {
                findings.add(mismatch, replicas);
            }
        }
        Notice::Reserved(change) => term.record_reservation(&change),
        Notice::Verified { partly } => term.pass_result.set(Some(partly)),
        Notice::WentBack { link, rank, reached } => {
            if let Some(link) = term.link_in(link) {
                integrity::note_rollback(term, &link, rank, reached);
            }
        }
        Notice::HungUp { link, cause: cause @ Cause::Fork(_) } => {
            if let Some(link) = term.link_in(link) {
                integrity::note_fork(term, &link, &cause);
            }
        }
        Notice::HungUp { cause: Cause::DuplicateReplica { other, .. }, .. } => {
            term.link_in(other).into_iter().for_each(|link| link.doubt_address());
        }
        Notice::Recovered { .. } | Notice::HungUp { .. } => {}
    }
}

fn update(term: &Term, status: RelayStatus) {
    let name = term.name();
    let before = term.status.replace(Some(status.clone()));
    term.has_served.set(term.has_served.get() || status.state == VolumeState::Serving);
    if term.has_served() {
        term.writers.note_served();
    }
    if term.life.get() == Life::Retiring {
        return;
    }
    for link in term.links() {
        link.note_state(term);
        integrity::note_condition(term, &link);
    }
    snapshots::note_report(term, before.as_ref(), &status);
    if before.as_ref().is_some_and(|before| before.size_bytes < status.size_bytes) {
        info!("{name}: grown to {}", Size(status.size_bytes));
        term.record_event(None, "grown", Some(format!("to {}", Size(status.size_bytes))));
    }
    let before = before.map(|before| before.state);
    // Every start passes through the other states, which is no news.
    let is_news = term.has_served.get() || status.state == VolumeState::Fenced;
    let is_waiting = |state| matches!(state, VolumeState::NoQuorum | VolumeState::Recovering);
    if before != Some(status.state) {
        // An outage may pass between those two many times.
        if !(before.is_some_and(is_waiting) && is_waiting(status.state)) {
            term.since.set(SystemTime::now());
        }
        if is_news {
            term.log().record_state(term.entry(None, &word(status.state), status.reason.clone()));
        }
    }
    let reason = status.reason.unwrap_or_default();
    let outage = match (before, status.state) {
        (Some(before), now) if before == now => return,
        // Never throttled by itself, or the log could end in an outage that is over.
        (_, VolumeState::Serving) if term.is_logged_as_out.take() => {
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
    if term.log().admits(&outage) {
        term.is_logged_as_out.set(true);
        if status.state == VolumeState::NoQuorum { warn!("{outage}") } else { info!("{outage}") }
    }
}
