//! All that passes between a core and the control thread.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use rustix::event::{EventfdFlags, eventfd};
use tercet_fabric::{Connection, DataSocket, DeferredDrop};
use tercet_frontend::nbd::Dialect;
use tercet_frontend::nvme::{self, QueueId};
use tercet_frontend::{Caps, ClientId, FrontendEvent, View};
use tercet_memory::{Arena, Share};
use tercet_native::Caller;
use tercet_protocol::{
    MemberChange, MemberError, Notice, Pass, RelayConfig, RelayStatus, ReplicaId, SnapshotChange,
    SnapshotError,
};
use tercet_store::OpenVolume;

use crate::{Counters, ImageCounters, Liveness, Role, VolumeCounters};

const QUEUE_DEPTH: usize = 512;

/// Control's name for a volume that this process relays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RelayKey(pub usize);

/// Control's name for an image that this process keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaKey(pub usize);

/// Control's name for a core's connection to another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerKey(pub usize);

/// One volume's channel on such a connection. The relay picks the number.
#[derive(Clone, Copy, Debug)]
pub struct ChannelId {
    pub peer: PeerKey,
    pub number: u32,
}

#[derive(Debug)]
pub enum Command {
    /// Answered in the end by [`Event::PeerClosed`].
    AddPeer {
        key: PeerKey,
        connection: Connection,
        share: Share,
        role: Role,
    },
    /// For the peer's control thread, as an [`Event::PeerNote`].
    SendNote {
        peer: PeerKey,
        note: Vec<u8>,
    },
    ClosePeer(PeerKey),
    AddRelay {
        key: RelayKey,
        config: RelayConfig,
        share: Share,
        counters: Arc<VolumeCounters>,
    },
    AddReplica {
        key: ReplicaKey,
        volume: Box<OpenVolume>,
        share: Share,
        counters: Arc<ImageCounters>,
    },
    /// Only for a link that is down. Answered in the end by [`Event::LinkClosed`].
    ConnectLink {
        relay: RelayKey,
        link: usize,
        replica: ReplicaId,
        channel: ChannelId,
    },
    /// Connects a link that is down to a replica on this core.
    ConnectLoopback {
        relay: RelayKey,
        link: usize,
        replica: ReplicaKey,
    },
    AddSession {
        replica: ReplicaKey,
        channel: ChannelId,
    },
    /// Answered in the end by [`Event::ClientClosed`].
    AddNbdClient {
        relay: RelayKey,
        client: ClientId,
        socket: DataSocket,
        dialect: Dialect,
    },
    /// Answered in the end by [`Event::ClientClosed`]. `arena` is the connection's own.
    AddNativeClient {
        relay: RelayKey,
        client: ClientId,
        caller: Caller,
        view: View,
        connection: Connection,
        arena: Arena,
    },
    /// Once, before any other for NVMe. The arena is for admin data.
    OpenUnboundQueues(Arena),
    /// Answered in the end by a [`Report::Closed`](nvme::Report::Closed).
    AddQueue {
        queue: QueueId,
        arrival: nvme::Arrival,
    },
    /// Moves it from the core's unbound queues to a volume, or closes it if that takes no more clients.
    BindQueue {
        queue: QueueId,
        relay: RelayKey,
        binding: nvme::QueueBinding,
    },
    InstructQueue {
        queue: QueueId,
        /// The queue's volume; `None` while the queue is unbound.
        relay: Option<RelayKey>,
        instruction: nvme::Instruction,
    },
    /// Answered by [`Event::CommandDone`] with this number, which is below 2^62, unless the relay goes first.
    ForVolume {
        relay: RelayKey,
        number: u64,
        command: VolumeCommand,
    },
    /// Stops one as [`StopRelays`](Self::StopRelays) does. Answered by [`Event::RelayRemoved`].
    RemoveRelay(RelayKey),
    /// Answered by [`Event::ReplicaRemoved`].
    RemoveReplica(ReplicaKey),
    /// Answered by [`Event::RelaysStopped`].
    StopRelays,
    /// Answered by [`Event::Stopped`], after which the thread ends.
    StopReplicas,
}

/// Each command but `SetCaps`, `Evict` and `Flush` is the method of [`Relay`](tercet_protocol::Relay)
/// with that name.
#[derive(Clone, Debug)]
pub enum VolumeCommand {
    SetRepairRate(u64),
    SetCaps(Caps),
    AcceptLoss,
    /// No event of the link's old connection follows the answer.
    ResetLink(usize),
    Nominate(usize),
    /// This command is answered once the change is durable.
    ChangeMembers(MemberChange),
    /// This command is answered once a majority has stored the change.
    ChangeSnapshots(SnapshotChange),
    Grow(u64),
    Verify(Pass),
    Inspect(u64),
    EndVerification,
    /// Closes one NBD or native connection.
    Evict(ClientId),
    /// As a client's. It is answered once it is done.
    Flush,
    /// It is answered once it is certain that no other relay had changed the reservations.
    ConfirmReservations,
}

/// Why a core has not carried out a [`VolumeCommand`].
#[derive(Clone, Copy, Debug)]
pub enum CommandError {
    Members(MemberError),
    Snapshots(SnapshotError),
    /// The command had entered the stream when it failed, so it may still take effect.
    Unconfirmed,
}

pub enum Event {
    PeerNote {
        peer: PeerKey,
        note: Vec<u8>,
    },
    PeerLiveness {
        peer: PeerKey,
        liveness: Liveness,
    },
    /// The core has had no turn for so long that its peers may have given it up.
    CoreWasAbsent,
    PeerClosed {
        peer: PeerKey,
        reason: String,
    },
    CommandDone {
        relay: RelayKey,
        number: u64,
        result: Result<(), CommandError>,
    },
    RelayRemoved(RelayKey),
    ReplicaRemoved(ReplicaKey),
    RelayChanged {
        relay: RelayKey,
        status: RelayStatus,
    },
    LinkClosed {
        relay: RelayKey,
        link: usize,
        reason: String,
        /// The relay hung up, and not the replica or the network.
        was_dismissed: bool,
    },
    /// For the log.
    RelayNotice {
        relay: RelayKey,
        notice: Notice,
    },
    /// With a cause, unless the client simply left.
    ClientClosed {
        relay: RelayKey,
        client: ClientId,
        cause: Option<io::Error>,
    },
    Nvme(QueueId, nvme::Report),
    /// A relay stopped before its replicas had everything.
    DrainIncomplete {
        relay: RelayKey,
        unflushed_writes: u64,
    },
    /// For the log.
    ReplicaNotice {
        replica: ReplicaKey,
        text: String,
        /// As when a relay stops.
        is_routine: bool,
    },
    /// This event comes again each time that a relay tries the disk.
    DiskFault {
        replica: ReplicaKey,
        text: String,
    },
    ReplicaSlowToStop {
        replica: ReplicaKey,
    },
    /// A replica stopped, and could not make its image durable.
    ReplicaFailedToStop {
        replica: ReplicaKey,
        reason: String,
    },
    /// Drop it.
    Dispose(DeferredDrop),
    RelaysStopped,
    Stopped,
}

pub(crate) struct Shared {
    pub commands: ArrayQueue<Command>,
    pub events: ArrayQueue<Event>,
    /// Signalled after events are queued.
    pub eventfd: OwnedFd,
    pub counters: Counters,
}

impl Shared {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            commands: ArrayQueue::new(QUEUE_DEPTH),
            events: ArrayQueue::new(QUEUE_DEPTH),
            eventfd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            counters: Counters::default(),
        }))
    }
}

/// Events wait here while the queue is full. Nearly each one ends something that control began, so
/// a stalled control thread cannot make this grow for long.
pub(crate) struct Outbox(VecDeque<Event>);

impl Outbox {
    pub(crate) fn new() -> Self {
        Self(VecDeque::with_capacity(QUEUE_DEPTH))
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn push(&mut self, event: Event) {
        self.0.push_back(event);
    }

    /// Passes on what a front end of this volume reports.
    pub(crate) fn for_frontend(&mut self, relay: RelayKey) -> impl FnMut(FrontendEvent) {
        move |event| {
            self.push(match event {
                FrontendEvent::ClientClosed(client, cause) => {
                    Event::ClientClosed { relay, client, cause }
                }
                FrontendEvent::Nvme(queue, report) => Event::Nvme(queue, report),
            });
        }
    }

    pub(crate) fn nvme(&mut self) -> impl FnMut(QueueId, nvme::Report) {
        move |queue, report| self.push(Event::Nvme(queue, report))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn deliver(&mut self, shared: &Shared) {
        let before = self.0.len();
        while let Some(event) = self.0.pop_front() {
            if let Err(event) = shared.events.push(event) {
                self.0.push_front(event);
                break;
            }
        }
        if self.0.len() < before {
            rustix::io::write(&shared.eventfd, &1u64.to_ne_bytes()).expect("under 2^64 signals");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_loses_no_event_and_keeps_the_order() {
        let (shared, mut outbox) = (Shared::new().unwrap(), Outbox::new());
        for key in 0..3 * QUEUE_DEPTH {
            outbox.push(Event::ClientClosed {
                relay: RelayKey(key),
                client: ClientId(0),
                cause: None,
            });
        }
        let mut keys = Vec::new();
        while !outbox.is_empty() {
            outbox.deliver(&shared);
            while let Some(Event::ClientClosed { relay, .. }) = shared.events.pop() {
                keys.push(relay.0);
            }
        }
        assert_eq!(keys, Vec::from_iter(0..3 * QUEUE_DEPTH));
    }
}
