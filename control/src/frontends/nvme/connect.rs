//! Connect: which host may have which volume, and which controller a queue belongs to.

use std::collections::BTreeMap;
use std::time::{Instant, SystemTime};

use tercet_frontend::View;
use tercet_frontend::nvme::{
    AnaState, Answer, CONTROLLER_IDS, Command, Connect, ConnectField, Controller, DISCOVERY_NQN,
    Namespace, QueueId, Status, Subject, nqn_of,
};

use super::review::{discoverable, has_volatile_cache, may_connect, term_of};
use super::state::{Association, ControllerKey, Path, Queue, QueueState, State};
use crate::config::VolumeName;
use crate::relay::Relay;
use crate::support::random_id;

/// The most controllers that one volume may have. Discovery has the same limit.
const SUBSYSTEM_CONTROLLERS_MAX: usize = 64;
const CONTROLLERS_MAX: usize = 4096;

/// The answer that refuses a Connect, and its cause in words.
type Refusal = (Answer, String);

fn refuse<T>(answer: impl Into<Answer>, cause: impl Into<String>) -> Result<T, Refusal> {
    Err((answer.into(), cause.into()))
}

pub(super) fn volume_named(relay: &Relay, nqn: &str) -> Option<VolumeName> {
    relay.labels().into_iter().find(|name| nqn_of(name.as_str()) == nqn)
}

impl State {
    pub(super) fn connect(
        &mut self,
        relay: &Relay,
        id: QueueId,
        command: &Command,
        data: &[u8],
    ) -> Answer {
        let Some(&Queue { path, depth_max, state: QueueState::Unconnected { .. }, .. }) =
            self.queues.get(&id)
        else {
            return Status::SEQUENCE_ERROR.into();
        };
        let connected = match Connect::parse(command, data) {
            Err((answer, cause)) => refuse(answer, cause),
            Ok(connect) if connect.depth > depth_max => {
                refuse(ConnectField::Depth, "its queue is deeper than it has first said")
            }
            Ok(connect) if connect.queue_number == 0 => self.create(relay, id, path, &connect),
            Ok(connect) => self.join(relay, id, &connect),
        };
        match connected {
            Ok(key) => {
                let state = QueueState::Connected(key.clone());
                self.queues.entry(id).and_modify(|queue| queue.state = state);
                // An I/O queue is to be in its volume before its host receives the answer.
                self.review(relay, &key.volume);
                Answer::with(key.id)
            }
            Err((answer, cause)) => {
                relay.runtime.log.warn(format!("turned away the NVMe host {}: {cause}", path.host));
                answer
            }
        }
    }

    fn create(
        &mut self,
        relay: &Relay,
        admin: QueueId,
        path: Path,
        connect: &Connect,
    ) -> Result<ControllerKey, Refusal> {
        let (volume, subject) = if connect.subsystem == DISCOVERY_NQN {
            (None, Subject::Discovery(discoverable(relay, &connect.host)))
        } else {
            let (name, namespace) = self.find_namespace(relay, connect)?;
            (Some(name), Subject::Volume(namespace))
        };
        // A host that connects again has given that one up, though its end may never arrive here.
        let is_replaced = |other: &Association| {
            volume.is_some() && other.host_nqn == connect.host && other.path == path
        };
        self.end_where(relay, &volume, is_replaced, Some("it has connected again"));
        let others = self.subsystems.get(&volume).map_or(&[][..], Vec::as_slice);
        if others.len() >= SUBSYSTEM_CONTROLLERS_MAX {
            let cause =
                format!("{} has {SUBSYSTEM_CONTROLLERS_MAX} controllers", connect.subsystem);
            return refuse(Status::CONNECT_BUSY, cause);
        } else if self.subsystems.values().map(Vec::len).sum::<usize>() >= CONTROLLERS_MAX {
            return refuse(
                Status::CONNECT_BUSY,
                format!("there are {CONTROLLERS_MAX} controllers"),
            );
        }
        // A host refuses one id on two relays, and relays need not know of each other.
        let id = loop {
            let [low, high, ..] =
                random_id().or_else(|error| refuse(Status::CONNECT_BUSY, format!("{error:#}")))?;
            let id = u16::from_le_bytes([low, high]);
            if CONTROLLER_IDS.contains(&id)
                && others.iter().all(|other| other.controller.id() != id)
            {
                break id;
            }
        };
        let association = Association {
            controller: Controller::new(id, connect, path.port, subject, Instant::now()),
            host_nqn: connect.host.clone(),
            path,
            core: volume.as_ref().map_or(0, |name| relay.core_of(name)),
            admin,
            io: BTreeMap::new(),
            is_spare: others.iter().any(|other| other.host_nqn == connect.host),
            superseded: None,
            since: SystemTime::now(),
            asked_for_queues: None,
            is_being_flushed: false,
        };
        self.subsystems.entry(volume.clone()).or_default().push(association);
        Ok(ControllerKey { volume, id })
    }

    /// Finds the namespace that a Connect asks for. The namespace's state is left to the review.
    fn find_namespace(
        &mut self,
        relay: &Relay,
        connect: &Connect,
    ) -> Result<(VolumeName, Namespace), Refusal> {
        let Connect { subsystem: nqn, host, .. } = connect;
        let has_catalogue = relay.is_etcd_connected();
        let Some(name) = volume_named(relay, nqn) else {
            let cause = format!("this relay knows of no volume with the NQN {nqn:?}");
            return if relay.has_etcd() && !has_catalogue {
                refuse(Status::CONNECT_BUSY, cause + ", and cannot ask etcd")
            } else {
                refuse(ConnectField::Subsystem, cause)
            };
        };
        if relay.find(&name).is_ok() && !may_connect(relay, &name, host) {
            return refuse(Status::CONNECT_HOST, format!("{host:?} is not in {name}'s nvme_hosts"));
        }
        // Linux takes a device's size from any of its paths, so an old one would shrink it.
        let identity = relay.find(&name).ok().filter(|record| record.is_active());
        let Some(identity) = identity.filter(|_| has_catalogue || term_of(relay, &name).is_some())
        else {
            return refuse(
                Status::CONNECT_BUSY,
                format!("this relay does not serve {name} at present"),
            );
        };
        // A standby does not know the mode. The review ends the controller if the view proves wrong.
        let view = term_of(relay, &name).map_or(Ok(View::Live), |term| {
            let view = View::choose(&term.snapshot_table(), None);
            let view = view.map_err(|cause| format!("{name}: {cause}"))?;
            term.check_view(view).map(|()| view)
        });
        let view = view.or_else(|cause| refuse(Status::CONNECT_BUSY, cause))?;
        let namespace = Namespace {
            view,
            has_volatile_cache: has_volatile_cache(relay, &name),
            nqn: nqn.clone(),
            id: identity.id.0,
            size_bytes: view.size_bytes(identity.size_bytes),
            state: AnaState::Inaccessible,
            usage: self.usage.entry(identity.id).or_default().clone(),
        };
        Ok((name, namespace))
    }

    fn join(
        &mut self,
        relay: &Relay,
        queue: QueueId,
        connect: &Connect,
    ) -> Result<ControllerKey, Refusal> {
        let key = ControllerKey {
            volume: volume_named(relay, &connect.subsystem),
            id: connect.controller,
        };
        let Queue { core, path, .. } = self.queues[&queue];
        let is_its = |own: &&mut Association| {
            key.volume.is_some() && own.host_nqn == connect.host && own.path.port == path.port
        };
        let Some(own) = self.association(&key).filter(is_its) else {
            return refuse(ConnectField::Controller, "its queue names no controller of its own");
        };
        if own.io.contains_key(&connect.queue_number) {
            return refuse(Status::SEQUENCE_ERROR, "its controller has that queue already");
        } else if own.core != core {
            return refuse(
                Status::CONNECT_BUSY,
                "its queue has come to another core than its volume's",
            );
        }
        let admitted = own.controller.admit_queue(connect, Instant::now());
        admitted.or_else(|answer| refuse(answer, "its controller is not ready for that queue"))?;
        own.io.insert(connect.queue_number, queue);
        Ok(key)
    }
}
