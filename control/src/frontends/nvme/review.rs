//! Keeps each controller in step with its volume: who may stay, the size, the ANA state, and where
//! its queues are.

use std::hash::BuildHasher;
use std::rc::Rc;

use tercet_engine::Command;
use tercet_frontend::View;
use tercet_frontend::nvme::{AnaState, Instruction, Namespace, QueueBinding, Subject};
use tercet_protocol::HostId;

use super::access::discoverable;
use super::state::{Association, ControllerKey, State};
use crate::config::{Durability, VolumeName};
use crate::log::events::Entry;
use crate::relay::{Relay, Term};

/// The term in which this relay serves it, be that with a majority or waiting for one.
pub(super) fn term_of(relay: &Relay, name: &VolumeName) -> Option<Rc<Term>> {
    relay.term_of(name).filter(|term| term.is_held() && term.has_served())
}

pub(super) fn has_volatile_cache(relay: &Relay, name: &VolumeName) -> bool {
    let stored = || Some(relay.find(name).ok()?.settings.durability);
    term_of(relay, name).map(|term| term.durability()).or_else(stored) == Some(Durability::Flush)
}

impl State {
    pub(super) fn review_all(&mut self, relay: &Relay) {
        for volume in self.subsystems.keys().cloned().collect::<Vec<_>>() {
            self.review(relay, &volume);
        }
        self.retry_deferred();
    }

    /// A volume that is kept for its last writer becomes free with no change to announce.
    pub(super) fn review_waiting(&mut self, relay: &Relay) {
        let is_waiting = |own: &Association| own.standing.is_waiting();
        let waiting = self.subsystems.iter().filter(|(_, all)| all.iter().any(is_waiting));
        for volume in waiting.map(|(volume, _)| volume.clone()).collect::<Vec<_>>() {
            self.review(relay, &volume);
        }
    }

    pub(super) fn review(&mut self, relay: &Relay, volume: &Option<VolumeName>) {
        match volume {
            Some(name) => self.review_volume(relay, name),
            None => {
                for own in self.subsystems.get_mut(&None).into_iter().flatten() {
                    let directory = discoverable(relay, &own.applicant(), own.path);
                    own.controller.update(Subject::Discovery(directory));
                }
            }
        }
        for key in self.keys_of(volume) {
            self.announce_events(&key);
        }
    }

    pub(super) fn keys_of(&self, volume: &Option<VolumeName>) -> Vec<ControllerKey> {
        let all = self.subsystems.get(volume).into_iter().flatten();
        all.map(|own| ControllerKey { volume: volume.clone(), id: own.controller.id() }).collect()
    }

    fn review_volume(&mut self, relay: &Relay, name: &VolumeName) {
        let (volume, term) = (Some(name.clone()), term_of(relay, name));
        let identity = relay.find(name).ok().map(|record| record.identity());
        let is_orphan = |own: &Association| match own.controller.subject() {
            Subject::Volume(held) => identity.is_none_or(|identity| identity.id.0 != held.id),
            Subject::Discovery(_) => false,
        };
        self.end_where(relay, &volume, is_orphan, Some("its volume has been deleted"));
        let skips_flushes = |own: &Association| matches!(own.controller.subject(), Subject::Volume(held) if !held.has_volatile_cache);
        if has_volatile_cache(relay, name) {
            self.end_where(relay, &volume, skips_flushes, Some("its volume now needs flushes"));
        }
        if let Some(term) = &term {
            if let Err(cause) = term.check_view(View::Live) {
                self.end_where(relay, &volume, |own| own.view().is_live(), Some(&cause));
            }
            let snapshots = term.snapshot_table();
            let is_gone = |own: &Association| {
                own.view().snapshot().is_some_and(|id| snapshots.get(id).is_none())
            };
            self.end_where(relay, &volume, is_gone, Some("the snapshot that it read is deleted"));
        }
        self.end_unpermitted(relay, name, term.as_ref());
        let served = term.as_ref().and_then(|term| term.reported(|status| status.size_bytes));
        let size_bytes = served.or(identity.map(|identity| identity.size_bytes)).unwrap_or(0);
        let all = self.subsystems.get_mut(&volume).map_or(&mut [][..], Vec::as_mut_slice);
        let mut promoted = Vec::new();
        for index in 0..all.len() {
            let is_sibling =
                |other: &Association| other.host == all[index].host && other.superseded.is_none();
            let has_older = all[..index].iter().any(is_sibling);
            let is_alone = !has_older && !all[index + 1..].iter().any(is_sibling);
            let own = &mut all[index];
            // While the states of its paths change, a host may pick any. So it is safe from the
            // others only on a path that has been optimized since before they came.
            let is_spare = !is_alone && (own.is_spare || !own.standing.is_admitted);
            if std::mem::replace(&mut own.is_spare, is_spare) && !is_spare {
                promoted.extend(own.io.values().copied());
            }
            let state = match (own.may_bind(), has_older) {
                (false, _) => AnaState::Inaccessible,
                (true, false) => AnaState::Optimized,
                (true, true) => AnaState::NonOptimized,
            };
            if let Subject::Volume(old) = own.controller.subject() {
                let size_bytes = old.view.size_bytes(size_bytes).max(old.size_bytes);
                own.controller.update(Subject::Volume(Namespace {
                    size_bytes,
                    state,
                    ..old.clone()
                }));
            }
        }
        promoted.into_iter().for_each(|queue| self.instruct(queue, Instruction::Promote));
        let Some(term) = term else { return };
        for key in self.keys_of(&volume) {
            if let Err(cause) = self.bind_queues(&key, &term) {
                self.end(relay, &key, Some(&cause.to_string()));
            }
        }
    }

    fn end_unpermitted(&mut self, relay: &Relay, name: &VolumeName, term: Option<&Rc<Term>>) {
        let volume = Some(name.clone());
        let mut all = self.subsystems.get_mut(&volume).into_iter().flatten();
        let first = all.find_map(|own| {
            let cause = own.review_access(relay, name, term).err()?;
            relay.runtime.log.record(Entry {
                volume: Some(name.to_string()),
                event: "shut-out".into(),
                cause: Some(format!("{}: {cause}", own.permission.who)),
                ..Entry::default()
            });
            Some((own.controller.id(), cause))
        });
        // Its end leads to another review, which finds the next.
        if let Some((id, cause)) = first {
            self.end(relay, &ControllerKey { volume, id }, Some(&cause));
        }
    }

    /// A queue joins one term in its life, and is closed when that ends.
    fn bind_queues(&mut self, key: &ControllerKey, term: &Term) -> anyhow::Result<()> {
        let all = self.subsystems.get(&key.volume).into_iter().flatten();
        for own in all.filter(|own| own.controller.id() == key.id && own.may_bind()) {
            for &id in own.io.values() {
                let Some(queue) = self.queues.get_mut(&id).filter(|queue| queue.relay.is_none())
                else {
                    continue;
                };
                let binding = QueueBinding {
                    host: self.hasher.hash_one(&own.host),
                    host_id: HostId(own.controller.host_id()),
                    controller: key.id,
                    view: own.view(),
                    is_spare: own.is_spare,
                    usage: self.usage.entry(term.id).or_default().clone(),
                    #[cfg(feature = "verbs")]
                    pool: queue
                        .card
                        .as_ref()
                        .map(|card| card.register(&term.endpoint_context))
                        .transpose()?,
                };
                (queue.relay, queue.claim) = (Some(term.key), own.standing.claim.clone());
                let command = Command::BindQueue { queue: id, relay: term.key, binding };
                self.outbox.push_back((queue.core, command));
            }
        }
        Ok(())
    }
}
