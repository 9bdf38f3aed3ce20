//! The poll loop.

use std::sync::Arc;
use std::time::Duration;

use quanta::Clock;
use tercet_fabric::{Endpoint, Poller, Wait};
use tercet_protocol::Instant;

use crate::mail::{Outbox, Shared};
use crate::relay::RelayVolume;
use crate::replica::ReplicaVolume;
use crate::{Command, CoreCounts, Event, PollMode, RelayKey, ReplicaKey};

/// How soon a core looks again at a full event queue.
const OUTBOX_RETRY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Life {
    Running,
    StoppingRelays,
    StoppingReplicas,
    Over,
}

pub(crate) struct Core {
    shared: Arc<Shared>,
    outbox: Outbox,
    relays: Vec<RelayVolume>,
    replicas: Vec<ReplicaVolume>,
    counts: CoreCounts,
    life: Life,
    clock: Clock,
    clock_start: u64,
    now: Instant,
}

impl Core {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        let clock = Clock::new();
        Self {
            shared,
            outbox: Outbox::new(),
            relays: Vec::new(),
            replicas: Vec::new(),
            counts: CoreCounts::default(),
            life: Life::Running,
            clock_start: clock.raw(),
            clock,
            now: Instant(0),
        }
    }

    pub(crate) fn run(mut self, mut poller: Poller, mode: PollMode) {
        let mut last_work = self.now;
        while self.life != Life::Over || !self.outbox.is_empty() {
            if self.turn(&mut poller) {
                last_work = self.now;
            } else if let PollMode::Adaptive { spin } = mode
                && self.now.since(last_work) >= spin
            {
                if let Wait::BlockOn(_) = poller.try_wait(|poller| self.turn(poller)) {
                    self.counts.sleeps += 1;
                    self.shared.counters.publish(&self.counts);
                    poller.sleep(self.longest_sleep());
                } else {
                    last_work = self.now;
                }
            } else {
                std::hint::spin_loop();
            }
        }
    }

    /// Returns whether anything happened. If nothing did, nothing will until a source signals or a
    /// deadline passes. A write to replicas on this core is answered within one turn.
    fn turn(&mut self, poller: &mut Poller) -> bool {
        self.now = Instant(self.clock.delta_as_nanos(self.clock_start, self.clock.raw()));
        let mut worked = poller.poll();
        for relay in &mut self.relays {
            worked |= relay.forward_requests(self.now, &mut self.counts.traffic, &mut self.outbox);
        }
        for replica in &mut self.replicas {
            worked |= replica.turn(self.now, &mut self.outbox);
        }
        for relay in &mut self.relays {
            worked |= relay.answer_requests(&mut self.outbox);
        }
        if let Some(command) = self.shared.commands.pop() {
            self.obey(command, poller);
            worked = true;
        }
        if self.life != Life::Running {
            worked |= self.wind_down();
        }
        if worked {
            self.shared.counters.publish(&self.counts);
        }
        while let Some(remains) = poller.take_remains() {
            self.outbox.push(Event::Dispose(remains));
        }
        self.outbox.deliver(&self.shared);
        worked
    }

    fn longest_sleep(&self) -> Option<Duration> {
        let relays = self.relays.iter().map(RelayVolume::deadline);
        let deadlines = relays.chain(self.replicas.iter().filter_map(ReplicaVolume::deadline));
        let retry = (!self.outbox.is_empty()).then_some(OUTBOX_RETRY);
        deadlines.map(|deadline| deadline.since(self.now)).chain(retry).min()
    }

    /// A command for a volume that has stopped is dropped, which closes its connection.
    fn obey(&mut self, command: Command, poller: &mut Poller) {
        let Self { relays, replicas, outbox, .. } = self;
        let relay_index = |key: RelayKey| relays.iter().position(|relay| relay.key == key);
        let replica_index =
            |key: ReplicaKey| replicas.iter().position(|replica| replica.key == key);
        match command {
            Command::AddRelay { key, config, arena } => {
                relays.push(RelayVolume::new(key, config, arena, self.now))
            }
            Command::AddReplica { key, volume, arena } => {
                replicas.push(ReplicaVolume::new(key, *volume, arena, poller));
            }
            Command::ConnectLink { relay, link, replica, connection } => {
                let Some(index) = relay_index(relay) else { return };
                match connection.attach(poller, relays[index].pool_for_links()) {
                    Ok(endpoint) => relays[index].connect(link, replica, endpoint),
                    Err(error) => outbox.push(Event::LinkClosed {
                        relay,
                        link,
                        reason: error.to_string(),
                        was_dismissed: false,
                    }),
                }
            }
            Command::ConnectLoopback { relay, link, replica } => {
                let Some((relay, replica)) = relay_index(relay).zip(replica_index(replica)) else {
                    return;
                };
                let (near, far) = Endpoint::loopback();
                relays[relay].connect(link, replicas[replica].id(), near);
                replicas[replica].add_session(far);
            }
            Command::AddSession { replica, connection } => {
                let Some(index) = replica_index(replica) else { return };
                match connection.attach(poller, replicas[index].pool_for_sessions()) {
                    Ok(endpoint) => replicas[index].add_session(endpoint),
                    Err(error) => outbox.push(Event::ReplicaNotice {
                        replica,
                        text: error.to_string(),
                        is_routine: false,
                    }),
                }
            }
            Command::AddClient { relay, client } => {
                let Some(index) = relay_index(relay) else { return };
                if let Err(cause) = relays[index].add_client(client, poller) {
                    outbox.push(Event::ClientClosed { relay, cause: Some(cause) });
                }
            }
            Command::AddNativeClient { relay, caller, connection, arena } => {
                let Some(index) = relay_index(relay) else { return };
                relays[index].add_native_client(caller, connection, arena, poller, outbox);
            }
            Command::SetRepairRate { relay, bytes_per_second } => {
                let Some(index) = relay_index(relay) else { return };
                relays[index].set_repair_rate(bytes_per_second);
            }
            Command::AcceptLoss { relay } => {
                let Some(index) = relay_index(relay) else { return };
                relays[index].accept_loss();
            }
            Command::StopRelays => self.life = Life::StoppingRelays,
            Command::StopReplicas => self.life = Life::StoppingReplicas,
        }
    }

    fn wind_down(&mut self) -> bool {
        let mut worked = false;
        let mut keeps = |progress: Stop| {
            worked |= progress != Stop::Waiting;
            progress != Stop::Done
        };
        match self.life {
            Life::StoppingRelays => {
                self.relays.retain_mut(|relay| keeps(relay.stop(self.now, &mut self.outbox)));
                if self.relays.is_empty() {
                    self.life = Life::Running;
                    self.outbox.push(Event::RelaysStopped);
                }
            }
            Life::StoppingReplicas => {
                self.replicas.retain_mut(|replica| keeps(replica.stop(self.now, &mut self.outbox)));
                if self.replicas.is_empty() {
                    self.life = Life::Over;
                    self.outbox.push(Event::Stopped);
                    return true;
                }
            }
            Life::Running | Life::Over => {}
        }
        worked
    }
}

/// How a volume's stopping went in this turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    Waiting,
    Advanced,
    Done,
}
