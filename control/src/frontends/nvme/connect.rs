//! Connect: which host may have which volume, and which controller a queue belongs to.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::{Instant, SystemTime};

use tercet_fabric::{KeyLabel, VolumeKey};
use tercet_frontend::View;
use tercet_frontend::nvme::{
    AUTHENTICATION_REQUIRED, AnaState, Answer, CONTROLLER_IDS, Command, Connect, ConnectField,
    Controller, DISCOVERY_NQN, Namespace, QueueId, Status, Subject, nqn_of, volume_in,
};

use super::access::{Standing, applicant, discoverable, has_any_grant};
use super::authentication::Login;
use super::host::HostIdentity;
use super::queues::QUEUES_MAX;
use super::review::{has_volatile_cache, term_of};
use super::state::{Association, ControllerKey, Queue, QueueState, State};
use crate::config::VolumeName;
use crate::relay::{Applicant, Denial, Permission, Relay};
use crate::support::random_id;

/// The most controllers that one volume may have. Discovery has the same limit.
const SUBSYSTEM_CONTROLLERS_MAX: usize = 64;
const CONTROLLERS_MAX: usize = 4096;

/// The answer that refuses a Connect, and its cause in words.
pub(super) type Refusal = (Answer, String);

fn refuse<T>(answer: impl Into<Answer>, cause: impl Into<String>) -> Result<T, Refusal> {
    Err((answer.into(), cause.into()))
}

fn busy<T>(cause: impl ToString) -> Result<T, Refusal> {
    refuse(Status::CONNECT_BUSY, cause.to_string())
}

pub(super) fn record_refusal(relay: &Relay, host: IpAddr, connect: Option<&Connect>, cause: &str) {
    let volume = connect.and_then(|connect| volume_named(relay, &connect.subsystem));
    let who = match connect {
        Some(connect) => format!("the NVMe host {:?} at {host}", connect.host),
        None => format!("the NVMe host {host}"),
    };
    let volume = volume.as_ref().map(VolumeName::as_str);
    relay.runtime.log.record_refusal(volume, &host.to_string(), &who, cause);
}

pub(super) fn volume_named(relay: &Relay, nqn: &str) -> Option<VolumeName> {
    // A search for every queue would make connecting to all volumes take quadratic time.
    match volume_in(nqn).and_then(|name| name.parse().ok()) {
        Some(name) => relay.has_label(&name).then_some(name),
        None if nqn == DISCOVERY_NQN => None,
        None => relay.labels().into_iter().find(|name| nqn_of(name.as_str()) == nqn),
    }
}

/// A volume that is shut to the host gets the answer of one that does not exist. The host may try
/// again, since the cause may be a wrong config.
fn find_volume(
    relay: &Relay,
    nqn: &str,
    host: &Applicant,
) -> Result<(VolumeName, Permission), Refusal> {
    let unknown = || format!("this relay knows of no volume with the NQN {nqn:?}");
    let found = volume_named(relay, nqn).ok_or_else(unknown);
    match found.and_then(|name| Ok((relay.permission(&name, host)?, name))) {
        Ok((permission, name)) => Ok((name, permission)),
        Err(cause) if relay.has_etcd() && !relay.is_etcd_connected() => {
            busy(cause + ", and cannot ask etcd")
        }
        Err(cause) => refuse(Answer::retryable(ConnectField::Subsystem), cause),
    }
}

impl State {
    pub(super) fn connect(
        &mut self,
        relay: &Relay,
        id: QueueId,
        command: &Command,
        data: &[u8],
    ) -> Answer {
        let Some(&Queue { path, state: QueueState::Unconnected { .. }, login: None, .. }) =
            self.queues.get(&id)
        else {
            return Status::SEQUENCE_ERROR.into();
        };
        let (connect, outcome) = match Connect::parse(command, data) {
            Ok(connect) => (Some(connect.clone()), self.take_connect(relay, id, &connect)),
            Err((answer, cause)) => (None, refuse(answer, cause)),
        };
        outcome.map(Answer::with).unwrap_or_else(|(answer, cause)| {
            record_refusal(relay, path.host, connect.as_ref(), &cause);
            answer
        })
    }

    /// Returns the Connect's result.
    fn take_connect(
        &mut self,
        relay: &Relay,
        id: QueueId,
        connect: &Connect,
    ) -> Result<u32, Refusal> {
        let Queue { path, depth_max, .. } = self.queues[&id];
        if connect.depth > depth_max {
            return refuse(ConnectField::Depth, "its queue is deeper than it has first said");
        }
        let volume = volume_named(relay, &connect.subsystem);
        let controller =
            if connect.queue_number == 0 { self.draw_id(&volume)? } else { connect.controller };
        let key = volume.map_or(Ok(None), |name| relay.nvme_key(&name, &connect.host));
        let login = match key.or_else(busy)? {
            Some(key) => Login::new(&key, connect, controller),
            None => match hidden_from_key_holder(relay, path.host, connect) {
                Some(cause) => {
                    let unknowable = VolumeKey::generate([0; 16]).or_else(busy)?;
                    let mut login = Login::new(&unknowable, connect, controller);
                    login.is_refused = true;
                    record_refusal(relay, path.host, Some(connect), &cause);
                    login
                }
                None => {
                    self.admit(relay, id, connect, controller, None)?;
                    return Ok(controller.into());
                }
            },
        };
        self.queues.entry(id).and_modify(|queue| queue.login = Some(login));
        Ok(u32::from(controller) | AUTHENTICATION_REQUIRED)
    }

    /// Makes the queue its controller's. `key` is what it has proved.
    pub(super) fn admit(
        &mut self,
        relay: &Relay,
        id: QueueId,
        connect: &Connect,
        controller: u16,
        key: Option<KeyLabel>,
    ) -> Result<(), Refusal> {
        let owner = match connect.queue_number {
            0 => self.create(relay, id, connect, controller, key)?,
            _ => self.join(relay, id, connect, key)?,
        };
        let state = QueueState::Connected(owner.clone());
        self.queues.entry(id).and_modify(|queue| queue.state = state);
        // An I/O queue is to be in its volume before its host receives the answer.
        self.review(relay, &owner.volume);
        Ok(())
    }

    /// A host refuses one id on two relays, and relays need not know of each other.
    fn draw_id(&mut self, volume: &Option<VolumeName>) -> Result<u16, Refusal> {
        loop {
            let [low, high, ..] = random_id().or_else(|error| busy(format!("{error:#}")))?;
            let key = ControllerKey { volume: volume.clone(), id: u16::from_le_bytes([low, high]) };
            if CONTROLLER_IDS.contains(&key.id) && self.association(&key).is_none() {
                return Ok(key.id);
            }
        }
    }

    fn create(
        &mut self,
        relay: &Relay,
        admin: QueueId,
        connect: &Connect,
        id: u16,
        key: Option<KeyLabel>,
    ) -> Result<ControllerKey, Refusal> {
        let path = self.queues[&admin].path;
        let (host, mut standing) = (applicant(path.host, &connect.host, key), Standing::default());
        let identity = HostIdentity::of(connect).or_else(|error| busy(format!("{error:#}")))?;
        let (volume, subject, permission) = if connect.subsystem == DISCOVERY_NQN {
            let permission = Permission { is_read_only: true, who: host.describe(), grant: None };
            (None, Subject::Discovery(discoverable(relay, &host, path)), permission)
        } else {
            let (name, permission) = find_volume(relay, &connect.subsystem, &host)?;
            let namespace = self.find_namespace(relay, &name, permission.is_read_only)?;
            let writer = (!namespace.view.is_read_only()).then_some(&identity);
            match standing.advance(term_of(relay, &name).as_ref(), writer, &permission.who) {
                Ok(()) => (Some(name), Subject::Volume(namespace), permission),
                Err(Denial::Later(cause)) => return busy(cause),
                Err(Denial::Never(cause)) => return refuse(Status::CONNECT_HOST, cause),
            }
        };
        // A host that connects again has given that one up, though its end may never arrive here.
        let is_replaced =
            |other: &Association| volume.is_some() && other.host == identity && other.path == path;
        self.end_where(relay, &volume, is_replaced, Some("it has connected again"));
        let others = self.subsystems.get(&volume).map_or(&[][..], Vec::as_slice);
        if others.len() >= SUBSYSTEM_CONTROLLERS_MAX {
            return busy(format!(
                "{} has {SUBSYSTEM_CONTROLLERS_MAX} controllers",
                connect.subsystem
            ));
        } else if self.subsystems.values().map(Vec::len).sum::<usize>() >= CONTROLLERS_MAX {
            return busy(format!("there are {CONTROLLERS_MAX} controllers"));
        } else if others.iter().any(|other| other.controller.id() == id) {
            return busy("another controller has taken its id while it authenticated");
        }
        if let (Some(name), Subject::Volume(Namespace { view, .. })) = (&volume, &subject) {
            let to = if view.is_read_only() { "nvme, to read" } else { "nvme, to read and write" };
            relay.runtime.log.record_login(Some(name.as_str()), &host.peer, &permission.who, to);
        }
        let names_controllers = |other: &Association| {
            other.is_named_in_requests && other.path == path && other.host == identity
        };
        let association = Association {
            controller: Controller::new(id, connect, path.port, subject, Instant::now()),
            host_nqn: connect.host.clone(),
            key,
            permission,
            standing,
            path,
            core: volume.as_ref().map_or(0, |name| relay.core_of(name)),
            admin,
            io: BTreeMap::new(),
            is_spare: others.iter().any(|other| other.host == identity),
            superseded: None,
            since: SystemTime::now(),
            asked_for_queues: None,
            is_named_in_requests: self.subsystems.values().flatten().any(names_controllers),
            is_being_flushed: false,
            host: identity,
        };
        self.subsystems.entry(volume.clone()).or_default().push(association);
        Ok(ControllerKey { volume, id })
    }

    /// The namespace's state is left to the review.
    fn find_namespace(
        &mut self,
        relay: &Relay,
        name: &VolumeName,
        is_read_only: bool,
    ) -> Result<Namespace, Refusal> {
        let term = term_of(relay, name);
        // Linux takes a device's size from any of its paths, so an old one would shrink it.
        let identity = relay.find(name).ok().filter(|record| record.is_active());
        let Some(identity) = identity.filter(|_| relay.is_etcd_connected() || term.is_some())
        else {
            return busy(format!("this relay does not serve {name} at present"));
        };
        // A standby does not know the mode. The review ends the controller if the view proves wrong.
        let view = term.map_or(Ok(View::Live), |term| {
            let view = View::choose(&term.snapshot_table(), None);
            let view = view.map_err(|cause| format!("{name}: {cause}"))?;
            term.check_view(view).map(|()| view)
        });
        let view = view.or_else(busy)?.restricted(is_read_only);
        Ok(Namespace {
            view,
            has_volatile_cache: has_volatile_cache(relay, name),
            nqn: nqn_of(name.as_str()),
            id: identity.id.0,
            size_bytes: view.size_bytes(identity.size_bytes),
            state: AnaState::Inaccessible,
            usage: self.usage.entry(identity.id).or_default().clone(),
        })
    }

    fn join(
        &mut self,
        relay: &Relay,
        queue: QueueId,
        connect: &Connect,
        key: Option<KeyLabel>,
    ) -> Result<ControllerKey, Refusal> {
        let owner = ControllerKey {
            volume: volume_named(relay, &connect.subsystem),
            id: connect.controller,
        };
        let Queue { core, path, .. } = self.queues[&queue];
        let is_permitted = |name: &VolumeName| {
            relay.permission(name, &applicant(path.host, &connect.host, key)).is_ok()
        };
        let is_its = |own: &&mut Association| {
            (&own.host_nqn, own.key, own.path.port) == (&connect.host, key, path.port)
                && (!connect.host.is_empty()
                    || (own.controller.host_id(), own.path) == (connect.host_id, path))
                && owner.volume.as_ref().is_some_and(is_permitted)
        };
        let has_room = self.has_room_for_queue(connect.queue_number);
        // A handover or a failure can end a controller between two of its Connects.
        let Some(own) = self.association(&owner).filter(is_its) else {
            let answer = Answer::retryable(ConnectField::Controller);
            return refuse(answer, "its queue names no controller of its own");
        };
        if own.io.contains_key(&connect.queue_number) {
            let answer = Answer::retryable(Status::SEQUENCE_ERROR);
            return refuse(answer, "its controller has that queue already");
        } else if !has_room {
            return busy(format!("there are {QUEUES_MAX} queues"));
        } else if own.core != core {
            return busy("its queue has come to another core than its volume's");
        }
        let admitted = own.controller.admit_queue(connect, Instant::now());
        admitted.or_else(|answer| refuse(answer, "its controller is not ready for that queue"))?;
        own.io.insert(connect.queue_number, queue);
        Ok(owner)
    }
}

/// Why the volume is missing or shut, if the host's NQN has a key for another. Such a host is
/// challenged anyway, or whoever knows that NQN could find its volumes by trying names.
fn hidden_from_key_holder(relay: &Relay, host: IpAddr, connect: &Connect) -> Option<String> {
    let (answer, cause) =
        find_volume(relay, &connect.subsystem, &applicant(host, &connect.host, None)).err()?;
    let is_final = connect.subsystem != DISCOVERY_NQN && answer.status != Status::CONNECT_BUSY;
    (is_final && has_any_grant(relay, &connect.host)).then_some(cause)
}
