//! Keeps each controller in step with its volume: the size, the ANA state, and where its queues are.

use std::hash::BuildHasher;
use std::rc::Rc;

use tercet_engine::Command;
use tercet_frontend::nvme::{AnaState, Instruction, Namespace, QueueBinding, Subject, nqn_of};
use tercet_protocol::VolumeState;

use super::state::{Association, ControllerKey, State};
use crate::config::{Durability, VolumeName};
use crate::node::Node;
use crate::volume::{Life, Volume};

/// The term in which this relay serves it, be that with a majority or waiting for one.
pub(super) fn term_of(node: &Node, name: &VolumeName) -> Option<Rc<Volume>> {
    node.volume(name).filter(|volume| {
        volume.life.get() == Life::OnCore
            && volume.has_served.get()
            && !volume.is_in(VolumeState::Fenced)
    })
}

pub(super) fn may_connect(node: &Node, name: &VolumeName, host: &str) -> bool {
    node.known(name).config(node.configured(name)).is_some_and(|config| {
        config.nvme_hosts.is_empty() || config.nvme_hosts.iter().any(|listed| listed.0 == host)
    })
}

pub(super) fn discoverable(node: &Node, host: &str) -> Vec<String> {
    let names = node.names().into_iter().filter(|name| may_connect(node, name, host));
    names.map(|name| nqn_of(name.as_str())).collect()
}

pub(super) fn has_volatile_cache(node: &Node, name: &VolumeName) -> bool {
    let known = || node.known(name).config(node.configured(name))?.durability;
    term_of(node, name).map_or_else(known, |term| term.config.durability) == Some(Durability::Flush)
}

impl State {
    pub(super) fn review_all(&mut self, node: &Node) {
        for volume in self.subsystems.keys().cloned().collect::<Vec<_>>() {
            self.review(node, &volume);
        }
    }

    pub(super) fn review(&mut self, node: &Node, volume: &Option<VolumeName>) {
        match volume {
            Some(name) => self.review_volume(node, name),
            None => {
                for own in self.subsystems.get_mut(&None).into_iter().flatten() {
                    own.controller.update(Subject::Discovery(discoverable(node, &own.host_nqn)));
                }
            }
        }
        for key in self.keys_of(volume) {
            self.announce_events(&key);
        }
    }

    fn keys_of(&self, volume: &Option<VolumeName>) -> Vec<ControllerKey> {
        let all = self.subsystems.get(volume).into_iter().flatten();
        all.map(|own| ControllerKey { volume: volume.clone(), id: own.controller.id() }).collect()
    }

    fn review_volume(&mut self, node: &Node, name: &VolumeName) {
        let (volume, known, term) = (Some(name.clone()), node.known(name), term_of(node, name));
        let identity = known.identity.filter(|_| known.deleted.is_none());
        let is_orphan = |own: &Association| match own.controller.subject() {
            Subject::Volume(held) => identity.is_none_or(|identity| identity.id.0 != held.id),
            Subject::Discovery(_) => false,
        };
        self.end_where(node, &volume, is_orphan, Some("its volume has been deleted"));
        let skips_flushes = |own: &Association| matches!(own.controller.subject(), Subject::Volume(held) if !held.has_volatile_cache);
        if has_volatile_cache(node, name) {
            self.end_where(node, &volume, skips_flushes, Some("its volume now needs flushes"));
        }
        let served = term.as_ref().and_then(|term| term.reported(|status| status.size_bytes));
        let size_bytes = served.or(identity.map(|identity| identity.size_bytes)).unwrap_or(0);
        let all = self.subsystems.get_mut(&volume).map_or(&mut [][..], Vec::as_mut_slice);
        let mut promoted = Vec::new();
        for index in 0..all.len() {
            let is_sibling = |other: &Association| {
                other.host_nqn == all[index].host_nqn && other.superseded.is_none()
            };
            let has_older = all[..index].iter().any(is_sibling);
            let is_alone = !has_older && !all[index + 1..].iter().any(is_sibling);
            let own = &mut all[index];
            // While the states of its paths change, a host may pick any. So it is safe from the
            // others only on a path that has been optimized since before they came.
            let is_spare = !is_alone && (own.is_spare || term.is_none());
            if std::mem::replace(&mut own.is_spare, is_spare) && !is_spare {
                promoted.extend(own.io.values().copied());
            }
            let state = match (term.as_ref().filter(|_| own.superseded.is_none()), has_older) {
                (None, _) => AnaState::Inaccessible,
                (Some(_), false) => AnaState::Optimized,
                (Some(_), true) => AnaState::NonOptimized,
            };
            if let Subject::Volume(old) = own.controller.subject() {
                let size_bytes = size_bytes.max(old.size_bytes);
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
                let is_it = |own: &Association| own.controller.id() == key.id;
                self.end_where(node, &volume, is_it, Some(&cause.to_string()));
            }
        }
    }

    /// A queue joins one term in its life, and is closed when that ends.
    fn bind_queues(&mut self, key: &ControllerKey, term: &Volume) -> anyhow::Result<()> {
        let all = self.subsystems.get(&key.volume).into_iter().flatten();
        for own in all.filter(|own| own.controller.id() == key.id && own.superseded.is_none()) {
            for &id in own.io.values() {
                let Some(queue) = self.queues.get_mut(&id).filter(|queue| queue.relay.is_none())
                else {
                    continue;
                };
                let binding = QueueBinding {
                    host: self.hasher.hash_one(&own.host_nqn),
                    controller: key.id,
                    is_spare: own.is_spare,
                    usage: self.usage.entry(term.name().clone()).or_default().clone(),
                    #[cfg(feature = "verbs")]
                    pool: queue.card.as_ref().map(|card| card.register(&term.owner)).transpose()?,
                };
                queue.relay = Some(term.key);
                let command = Command::BindQueue { queue: id, relay: term.key, binding };
                self.outbox.push_back((queue.core, command));
            }
        }
        Ok(())
    }
}
