//! Which queues and controllers there are, and how each comes to its end.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::hash::RandomState;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tercet_engine::{Command, RelayKey};
use tercet_fabric::KeyLabel;
#[cfg(feature = "verbs")]
use tercet_fabric::capsules::Card;
use tercet_frontend::View;
use tercet_frontend::nvme::{
    self, AnaState, Answer, Arrival, Controller, Ending, Instruction, Port, QueueId, Report, Slot,
    Subject, Usage,
};
use tercet_protocol::{HostId, VolumeId};
use tracing::warn;

use super::access::Standing;
use super::authentication::{Login, Step};
use super::connect::record_refusal;
use super::host::HostIdentity;
use super::listener::address_of;
use super::reservations::PersistenceCommand;
use crate::config::{Durability, Size, VolumeName};
use crate::relay::{Permission, Relay, WriterClaim};
use crate::status::{ClientStatus, NvmeController};
use crate::support::accept::Place;
use crate::support::unix_ms;

/// A file system has flushed before it has written this much.
const UNFLUSHED_BYTES_MAX: u64 = 256 << 20;

/// On RDMA, a host opens all its I/O queues before it sends Connect on any.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// How long a superseded controller stays. Linux moves its I/O away first when it disconnects one,
/// and would then miss a close, and wait for its commands and its shutdown to time out.
const TIME_TO_LEAVE: Duration = Duration::from_secs(10);

/// Who has connected to what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Path {
    pub host: IpAddr,
    pub port: Port,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct ControllerKey {
    /// `None` for discovery.
    pub volume: Option<VolumeName>,
    pub id: u16,
}

pub(super) enum QueueState {
    /// Also while it proves the key that its Connect needs.
    Unconnected {
        since: Instant,
        place: Place,
    },
    Connected(ControllerKey),
    /// The queue's core has been told to close it.
    Closing,
}

pub(super) struct Queue {
    pub core: usize,
    pub path: Path,
    /// What its transport has room for.
    pub depth_max: usize,
    #[cfg(feature = "verbs")]
    pub card: Option<Card>,
    /// The term that the queue is bound to.
    pub relay: Option<RelayKey>,
    /// Keeps other writers out for as long as this queue may write.
    pub claim: Option<Rc<WriterClaim>>,
    /// Once its Connect has been asked for a key.
    pub login: Option<Login>,
    pub state: QueueState,
}

impl Queue {
    pub(super) fn new(core: usize, path: Path, place: Place) -> Self {
        Self {
            core,
            path,
            depth_max: nvme::DEPTH_MAX,
            #[cfg(feature = "verbs")]
            card: None,
            relay: None,
            claim: None,
            login: None,
            state: QueueState::Unconnected { since: Instant::now(), place },
        }
    }
}

/// A controller with its host and its queues.
pub(super) struct Association {
    pub controller: Controller,
    /// It may be empty. `host` says which controllers are one host's.
    pub host_nqn: String,
    pub host: HostIdentity,
    /// What each of its queues has proved.
    pub key: Option<KeyLabel>,
    pub permission: Permission,
    pub standing: Standing,
    pub path: Path,
    /// Where its I/O queues belong.
    pub core: usize,
    pub admin: QueueId,
    pub io: BTreeMap<u16, QueueId>,
    /// Whether this controller's first write will supersede its host's other controllers.
    pub is_spare: bool,
    /// When its host began to write on another path.
    pub superseded: Option<Instant>,
    pub since: SystemTime,
    pub asked_for_queues: Option<Instant>,
    /// Its host names the controller in each RDMA connection request.
    pub is_named_in_requests: bool,
    pub is_being_flushed: bool,
}

impl Association {
    pub(super) fn view(&self) -> View {
        match self.controller.subject() {
            Subject::Volume(namespace) => namespace.view,
            Subject::Discovery(_) => View::Live,
        }
    }

    /// Whether its I/O queues belong in the term that serves its volume.
    pub(super) fn may_bind(&self) -> bool {
        self.standing.is_admitted && self.superseded.is_none()
    }

    pub(super) fn as_client(&self) -> ClientStatus {
        ClientStatus {
            grant: self.permission.grant.clone(),
            read_only: self.view().is_read_only(),
            id: format!("nvme-{}", self.controller.id()),
            protocol: "nvme".into(),
            address: self.path.host.to_string(),
            since_unix_ms: unix_ms(self.since),
        }
    }

    /// `None` for discovery.
    pub(super) fn status(&self) -> Option<NvmeController> {
        let Subject::Volume(namespace) = self.controller.subject() else { return None };
        let Path { host, port } = self.path;
        Some(NvmeController {
            id: self.controller.id(),
            host_nqn: self.host_nqn.clone(),
            host_id: HostId(self.controller.host_id()).to_string(),
            address: host.to_string(),
            listener: address_of(port).to_string(),
            io_queues: self.io.len(),
            ana_state: match namespace.state {
                AnaState::Optimized => "optimized",
                AnaState::NonOptimized => "non-optimized",
                AnaState::Inaccessible => "inaccessible",
            }
            .into(),
        })
    }
}

#[derive(Default)]
pub(super) struct State {
    /// Each stays until its core has reported its end.
    pub queues: HashMap<QueueId, Queue>,
    /// Each subsystem's associations, oldest first. No list is empty.
    pub subsystems: HashMap<Option<VolumeName>, Vec<Association>>,
    pub usage: BTreeMap<VolumeId, Arc<Usage>>,
    /// The volumes whose hosts the log has warned of, for never flushing.
    pub unflushed: BTreeSet<VolumeId>,
    /// Turns a host's identity into a number.
    pub hasher: RandomState,
    /// A count, for each path, of the connections that its controllers wait for and that have yet
    /// to send Connect.
    pub awaited: Vec<(Path, Rc<()>)>,
    /// Authentication commands, in the order in which they are to be worked out.
    pub steps: Vec<Step>,
    /// Admin commands that wait: for their turn to ask for queues, or for their controller's admission.
    pub deferred: Vec<(QueueId, Slot, nvme::Command)>,
    /// Commands to send, each with its core. They must go in this order.
    pub outbox: VecDeque<(usize, Command)>,
    /// The controllers that are shutting down, and whose flush is to begin.
    pub shutdowns: Vec<ControllerKey>,
    /// Those that are yet to be passed to their volumes.
    pub persistence_commands: Vec<PersistenceCommand>,
}

impl State {
    pub(super) fn add_queue(&mut self, id: QueueId, queue: Queue, arrival: Arrival) {
        self.outbox.push_back((queue.core, Command::AddQueue { queue: id, arrival }));
        self.queues.insert(id, queue);
    }

    pub(super) fn association(&mut self, key: &ControllerKey) -> Option<&mut Association> {
        let all = self.subsystems.get_mut(&key.volume)?;
        all.iter_mut().find(|association| association.controller.id() == key.id)
    }

    pub(super) fn owner_of(&self, queue: QueueId) -> Option<ControllerKey> {
        match &self.queues.get(&queue)?.state {
            QueueState::Connected(key) => Some(key.clone()),
            _ => None,
        }
    }

    pub(super) fn instruct(&mut self, id: QueueId, instruction: Instruction) {
        if let Some(&Queue { core, relay, .. }) = self.queues.get(&id) {
            self.outbox.push_back((core, Command::InstructQueue { queue: id, relay, instruction }));
        }
    }

    pub(super) fn answer(&mut self, id: QueueId, slot: Slot, answer: Answer) {
        self.instruct(id, Instruction::Answer(slot, answer));
    }

    pub(super) fn close(&mut self, id: QueueId) {
        self.instruct(id, Instruction::Close);
        self.queues.entry(id).and_modify(|queue| queue.state = QueueState::Closing);
    }

    pub(super) fn on_report(&mut self, relay: &Relay, id: QueueId, report: Report) {
        match report {
            Report::Command(slot, command, data) if command.is_connect() => {
                let answer = self.connect(relay, id, &command, &data);
                self.answer(id, slot, answer);
                self.retry_deferred();
            }
            Report::Command(slot, command, data)
                if command.is_authentication()
                    && self.queues.get(&id).is_some_and(|queue| queue.login.is_some()) =>
            {
                self.begin_step(id, slot, command, data);
            }
            Report::Command(slot, command, _) => self.administer(id, slot, command),
            Report::TookOver => self.take_over(relay, id),
            Report::Closed(ending) => self.note_closed(relay, id, ending),
        }
    }

    fn take_over(&mut self, relay: &Relay, id: QueueId) {
        let Some(key) = self.owner_of(id) else { return };
        let Some(host) = self.association(&key).map(|own| own.host.clone()) else { return };
        let is_rival = |other: &Association| other.host == host && other.controller.id() != key.id;
        let (all, mut queues) =
            (self.subsystems.get_mut(&key.volume).into_iter().flatten(), Vec::new());
        for rival in all.filter(|other| is_rival(other)) {
            rival.superseded.get_or_insert_with(Instant::now);
            queues.extend(rival.io.values().copied());
        }
        // One of them may have joined the volume since.
        queues.into_iter().for_each(|queue| self.instruct(queue, Instruction::Supersede));
        self.review(relay, &key.volume);
    }

    fn note_closed(&mut self, relay: &Relay, id: QueueId, ending: Ending) {
        let key = self.owner_of(id);
        let Some(queue) = self.queues.remove(&id) else { return };
        let cause = if let Ending::Fault(cause) = &ending { Some(cause.to_string()) } else { None };
        let Some((association, key)) = key.and_then(|key| Some((self.association(&key)?, key)))
        else {
            let host = queue.path.host;
            match (queue.state, queue.login, cause) {
                (QueueState::Unconnected { .. }, _, Some(cause)) => {
                    relay.runtime.log.warn(format!("closed the NVMe host {host}: {cause}"));
                }
                (QueueState::Unconnected { .. }, Some(login), None) if !login.is_refused => {
                    let cause = "it has left without proving its key; it needs --dhchap-secret";
                    record_refusal(relay, host, Some(login.connect()), cause);
                }
                _ => {}
            }
            return;
        };
        // A host that leaves in good order closes its I/O queues, and then shuts the controller down.
        if association.admin != id && matches!(ending, Ending::HostLeft) {
            association.io.retain(|_, other| *other != id);
        } else {
            self.end(relay, &key, cause.as_deref());
        }
    }

    pub(super) fn end(&mut self, relay: &Relay, key: &ControllerKey, cause: Option<&str>) {
        self.end_where(relay, &key.volume, |own| own.controller.id() == key.id, cause);
    }

    /// Ends the volume's associations that match. If a cause is given, each is logged.
    pub(super) fn end_where(
        &mut self,
        relay: &Relay,
        volume: &Option<VolumeName>,
        ends: impl Fn(&Association) -> bool,
        cause: Option<&str>,
    ) {
        let Some(all) = self.subsystems.get_mut(volume) else { return };
        let ended: Vec<_> = all.extract_if(.., |association| ends(association)).collect();
        if ended.is_empty() {
            return;
        } else if all.is_empty() {
            self.subsystems.remove(volume);
        }
        for Association { host_nqn, path, admin, io, .. } in ended {
            io.into_values().chain([admin]).for_each(|queue| self.close(queue));
            if let Some(cause) = cause {
                let name = volume.as_ref().map_or("discovery", VolumeName::as_str);
                relay.runtime.log.warn(format!(
                    "{name}: closed a controller of the NVMe host {host_nqn:?} at {}: {cause}",
                    path.host
                ));
            }
        }
        self.review(relay, volume);
    }

    pub(super) fn pass_time(&mut self, relay: &Relay) {
        let now = Instant::now();
        let cause_of = |queue: &Queue| match &queue.state {
            QueueState::Unconnected { place, .. } if place.is_revoked() => Some(Place::REVOKED),
            QueueState::Unconnected { since, .. } if *since + CONNECT_TIMEOUT <= now => {
                Some(match queue.login {
                    Some(_) => "it did not authenticate in time",
                    None => "it did not connect in time",
                })
            }
            _ => None,
        };
        let late = self
            .queues
            .iter()
            .filter_map(|(&id, queue)| Some((id, queue.path.host, cause_of(queue)?)));
        for (id, host, cause) in late.collect::<Vec<_>>() {
            relay.runtime.log.warn(format!("closed the NVMe host {host}: {cause}"));
            self.close(id);
        }
        self.end_failed_logins(relay, now);
        let is_silent = |own: &Association| own.controller.deadline().is_some_and(|due| due <= now);
        self.end_anywhere(relay, is_silent, "its keep-alive has run out");
        let has_stayed =
            |own: &Association| own.superseded.is_some_and(|since| since + TIME_TO_LEAVE <= now);
        let cause = "it has begun to write on another path, or two hosts share that NQN";
        self.end_anywhere(relay, has_stayed, cause);
        self.review_waiting(relay);
        self.retry_deferred();
        self.warn_of_missing_flushes(relay);
    }

    /// SPDK sends no flush by default, and tells its own users that one has succeeded.
    fn warn_of_missing_flushes(&mut self, relay: &Relay) {
        for (&id, usage) in &self.usage {
            if usage.flushes.get() == 0
                && usage.bytes_written.get() >= UNFLUSHED_BYTES_MAX
                && let Some(name) = relay.label_of(id)
                && relay.term_of(&name).is_some_and(|term| term.durability() == Durability::Flush)
                && self.unflushed.insert(id)
            {
                warn!(
                    "{name}: NVMe hosts have written {} and sent no flush, so a power loss may take their \
                     data; use `durability = \"always\"`, or set `enable_flush` in SPDK",
                    Size(usage.bytes_written.get())
                );
            }
        }
    }

    fn end_anywhere(&mut self, relay: &Relay, ends: impl Fn(&Association) -> bool, cause: &str) {
        let affected = self.subsystems.iter().filter(|(_, all)| all.iter().any(&ends));
        for volume in affected.map(|(volume, _)| volume.clone()).collect::<Vec<_>>() {
            self.end_where(relay, &volume, &ends, Some(cause));
        }
    }
}
