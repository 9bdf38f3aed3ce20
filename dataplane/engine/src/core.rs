//! The poll loop.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use tercet_fabric::{Endpoint, Poller, Wait, Watch};
use tercet_frontend::nvme::{Instruction, UnboundQueues};
use tercet_memory::{Backlog, CorePool, Pool};
use tercet_protocol::Instant;
use tercet_scheduler::{RunQueue, WakeFlag};
use tercet_store::Ring;

use crate::channel::{Outbox, Shared};
use crate::clock::Clock;
use crate::relay::RelayVolume;
use crate::replica::ReplicaVolume;
use crate::socket_pace::SocketPace;
use crate::{Command, Event, PollMode, RelayKey, ReplicaKey};

/// How soon a core looks again at a full event queue.
const OUTBOX_RETRY: Duration = Duration::from_millis(1);
/// So that the count of sleeping time is never far behind.
const SLEEP_MAX: Duration = Duration::from_secs(1);
/// A volume or a connection is parked once it has been idle for a whole period of this length.
const PARK_PERIOD: Duration = Duration::from_micros(100);
/// The first pass after a member's work only notes that work, and the second parks the member.
const PASSES_TO_PARK: u8 = 2;
/// One shared-memory ring is looked at in this time, so parked ones take a fixed small share of it.
const SWEEP_PERIOD_NS: u64 = 512;
const RECENT_PERIOD_NS: u64 = 10_000_000_000;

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
    relays: RunQueue<RelayVolume>,
    replicas: RunQueue<ReplicaVolume>,
    pool: CorePool,
    backlog: Backlog,
    /// From the first image that uses io_uring.
    ring: Option<Ring>,
    /// Without it the kernel's results cannot end a sleep, so the core stays awake for them.
    ring_watch: Option<Watch>,
    /// Only with an NVMe listener.
    unbound: Option<UnboundQueues>,
    life: Life,
    /// Relays and replicas that are being removed.
    leavers: usize,
    clock: Clock,
    now: Instant,
    last_work: Instant,
    next_park: Instant,
    /// The calls of `park_idle` that the last work still needs. A sleep must not put them off.
    passes_owed: u8,
    socket_pace: SocketPace,
    /// What the time since `now` is spent on.
    activity: Activity,
    completions: u64,
}

#[derive(Clone, Copy)]
enum Activity {
    Busy,
    Idle,
    Sleeping,
}

impl Core {
    pub(crate) fn new(shared: Arc<Shared>, backlog: Backlog) -> Self {
        Self {
            shared,
            outbox: Outbox::new(),
            relays: RunQueue::new(&WakeFlag::default()),
            replicas: RunQueue::new(&WakeFlag::default()),
            pool: CorePool::default(),
            backlog,
            ring: None,
            ring_watch: None,
            unbound: None,
            life: Life::Running,
            leavers: 0,
            clock: Clock::new(),
            now: Instant(0),
            last_work: Instant(0),
            next_park: Instant(0),
            passes_owed: 0,
            socket_pace: SocketPace::default(),
            activity: Activity::Idle,
            completions: 0,
        }
    }

    pub(crate) fn run(mut self, mut poller: Poller, mode: PollMode) {
        while self.life != Life::Over || !self.outbox.is_empty() {
            if self.turn(&mut poller) {
                self.last_work = self.now;
            } else if let PollMode::Adaptive { spin } = mode
                && self.now.since(self.last_work) >= spin
                && (self.ring_watch.is_some() || !self.awaits_kernel())
            {
                if let Wait::BlockOn(_) = poller.try_wait(|poller| self.turn(poller)) {
                    self.shared.counters.sleeps.add(1);
                    self.activity = Activity::Sleeping;
                    poller.sleep(Some(self.longest_sleep()));
                } else {
                    self.last_work = self.now;
                }
            } else if self.awaits_kernel() {
                // The kernel ends a durable or a first write on a worker that is bound to the CPU of
                // the interrupt. If that is this one, it would wait for the time slice to end.
                std::thread::yield_now();
            } else {
                std::hint::spin_loop();
            }
        }
    }

    fn awaits_kernel(&self) -> bool {
        self.ring.as_ref().is_some_and(Ring::is_busy)
    }

    /// Returns whether anything happened. If nothing did, nothing will until a source signals or a
    /// deadline passes. A write to replicas in memory on this core is answered within one turn.
    fn turn(&mut self, poller: &mut Poller) -> bool {
        self.pass_time(poller);
        let with_sockets =
            self.socket_pace.is_due(self.now, self.last_work, poller.descriptor_events());
        let Self { shared, outbox, relays, replicas, unbound, clock, .. } = self;
        let (now, traffic) = (self.now, &shared.counters.traffic);
        let mut worked = poller.poll_sources(with_sockets);
        worked |= relays.take_turns(|relay| relay.forward_requests(now, traffic, outbox));
        self.ring.iter().for_each(Ring::collect);
        worked |= replicas.take_turns(|replica| replica.turn(now, outbox));
        self.ring.iter().for_each(Ring::submit);
        worked |= relays.take_turns(|relay| relay.answer_requests(now, clock, traffic, outbox));
        worked |=
            unbound.as_mut().is_some_and(|unbound| unbound.take_turns(traffic, &mut outbox.nvme()));
        if self.next_park <= now {
            self.park_idle();
        }
        // An empty queue's `pop` has a fence.
        if !self.shared.commands.is_empty()
            && let Some(command) = self.shared.commands.pop()
        {
            self.execute(command, poller);
            worked = true;
        }
        if self.life != Life::Running || self.leavers > 0 {
            worked |= self.wind_down();
        }
        while let Some(deferred_drop) = poller.take_deferred_drop() {
            self.outbox.push(Event::Dispose(deferred_drop));
        }
        if !self.outbox.is_empty() {
            self.outbox.deliver(&self.shared);
        }
        self.activity = if worked { Activity::Busy } else { Activity::Idle };
        if worked {
            self.passes_owed = PASSES_TO_PARK;
        }
        worked
    }

    /// Counts the last turn, and wakes whatever is due.
    fn pass_time(&mut self, poller: &Poller) {
        let (before, counters) = (self.now, &self.shared.counters);
        self.now = self.clock.read().max(before);
        let elapsed = self.now.0 - before.0;
        let period = self.now.0 / RECENT_PERIOD_NS;
        let recent = &counters.recent_longest_turn_ns[period as usize % 2];
        if period != before.0 / RECENT_PERIOD_NS {
            recent.set(0);
        }
        match self.activity {
            Activity::Busy => {
                recent.raise_to(elapsed);
                counters.busy_ns.add(elapsed);
                counters.longest_turn_ns.raise_to(elapsed);
                let completions =
                    poller.counters().completions.get() + counters.traffic.nbd_requests.get();
                counters.polls.add((completions != self.completions).into());
                self.completions = completions;
            }
            Activity::Idle => counters.idle_ns.add(elapsed),
            Activity::Sleeping => counters.sleeping_ns.add(elapsed),
        }
        // In a sleep every ring is armed, and has a doorbell.
        if !matches!(self.activity, Activity::Sleeping) {
            poller.sweep((self.now.0 / SWEEP_PERIOD_NS - before.0 / SWEEP_PERIOD_NS) as usize);
        }
        self.relays.wake_due(self.now.0);
        self.replicas.wake_due(self.now.0);
    }

    #[inline(never)]
    fn park_idle(&mut self) {
        self.next_park = self.now + PARK_PERIOD;
        self.passes_owed = self.passes_owed.saturating_sub(1);
        let mut clients = self.unbound.as_mut().map_or(0, |unbound| {
            unbound.park_idle();
            unbound.awake_count()
        });
        self.relays.park_idle(|relay| {
            let until = relay.settle();
            clients += relay.awake_clients();
            until.map(|until| until.0)
        });
        self.replicas.park_idle(|replica| replica.settle().map(|until| until.0));
        self.backlog.release_if_empty();
        let awake = clients + self.relays.awake_count() + self.replicas.awake_count();
        self.shared.counters.awake.set(awake as u64);
    }

    fn longest_sleep(&self) -> Duration {
        let relays = self.relays.deadline(|relay| relay.deadline().0);
        let replicas = self.replicas.deadline(|replica| replica.deadline().0);
        let longest = if self.outbox.is_empty() { SLEEP_MAX } else { OUTBOX_RETRY };
        let rest = if self.passes_owed > 0 { self.next_park.0 } else { u64::MAX };
        Instant(relays.min(replicas).min(rest)).since(self.now).min(longest)
    }

    /// A command for a volume that has stopped is dropped, which closes its connection.
    #[cold]
    #[inline(never)]
    fn execute(&mut self, command: Command, poller: &mut Poller) {
        let Self { shared, relays, replicas, unbound, outbox, .. } = self;
        let traffic = &shared.counters.traffic;
        match command {
            Command::AddRelay { key, config, share, counters } => {
                let (pool, backlog) = (self.pool.open(share), self.backlog.clone());
                relays.add(|wake_flag| {
                    RelayVolume::new(key, config, pool, backlog, counters, wake_flag, self.now)
                });
            }
            Command::AddReplica { key, volume, share, counters } => {
                let pool = self.pool.open(share);
                let store = volume.attach(pool.clone(), &mut self.ring);
                if let (Some(ring), None) = (&self.ring, &self.ring_watch) {
                    self.ring_watch = ring.event_fd().and_then(|fd| poller.watch(fd.as_fd())).ok();
                }
                replicas.add(|wake_flag| ReplicaVolume::new(key, store, pool, counters, wake_flag));
            }
            Command::ConnectLink { relay, link, replica, connection } => {
                let Some(volume) = relay_of(relays, relay) else { return };
                match connection.attach(poller, volume.pool_for_links()) {
                    Ok(endpoint) => volume.connect(link, replica, endpoint),
                    Err(error) => outbox.push(Event::LinkClosed {
                        relay,
                        link,
                        reason: error.to_string(),
                        was_dismissed: false,
                    }),
                }
            }
            Command::ConnectLoopback { relay, link, replica } => {
                let Some((relay, replica)) =
                    relay_of(relays, relay).zip(replica_of(replicas, replica))
                else {
                    return;
                };
                let (near, far) = Endpoint::loopback();
                relay.connect(link, replica.id(), near);
                replica.add_session(far);
            }
            Command::AddSession { replica, connection } => {
                let Some(volume) = replica_of(replicas, replica) else { return };
                match connection.attach(poller, volume.pool_for_sessions()) {
                    Ok(endpoint) => volume.add_session(endpoint),
                    Err(error) => outbox.push(Event::ReplicaNotice {
                        replica,
                        text: error.to_string(),
                        is_routine: false,
                    }),
                }
            }
            Command::AddNbdClient { relay, client, socket, dialect } => {
                let Some(volume) = relay_of(relays, relay) else { return };
                if let Err(cause) = volume.add_nbd_client(client, socket, dialect, poller) {
                    outbox.push(Event::ClientClosed { relay, client, cause: Some(cause) });
                }
            }
            Command::AddNativeClient { relay, client, caller, connection, arena } => {
                let Some(volume) = relay_of(relays, relay) else { return };
                volume.add_native_client(client, caller, connection, arena, poller, outbox);
            }
            Command::OpenUnboundQueues(arena) => {
                *unbound = Some(UnboundQueues::new(Pool::new(arena)))
            }
            Command::AddQueue { queue, arrival } => {
                let Some(unbound) = unbound else { return };
                unbound.add(queue, arrival, poller, &mut outbox.nvme());
            }
            Command::BindQueue { queue, relay, binding } => {
                let Some(unbound) = unbound else { return };
                match relay_of(relays, relay).filter(|volume| volume.takes_clients()) {
                    Some(volume) => volume.nvme().admit(unbound, queue, binding),
                    None => unbound.execute(queue, Instruction::Close, traffic, &mut outbox.nvme()),
                }
            }
            Command::InstructQueue { queue, relay: None, instruction } => {
                let Some(unbound) = unbound else { return };
                unbound.execute(queue, instruction, traffic, &mut outbox.nvme());
            }
            Command::InstructQueue { queue, relay: Some(relay), instruction } => {
                let Some(volume) = relay_of(relays, relay) else { return };
                volume.nvme().execute(queue, instruction, traffic, &mut outbox.nvme());
            }
            Command::ForVolume { relay, number, command } => {
                let Some(volume) = relay_of(relays, relay) else { return };
                volume.execute(number, command, outbox);
            }
            Command::RemoveRelay(relay) => {
                let Some(volume) = relay_of(relays, relay) else { return };
                self.leavers += usize::from(!std::mem::replace(&mut volume.is_leaving, true));
            }
            Command::RemoveReplica(replica) => {
                let Some(volume) = replica_of(replicas, replica) else { return };
                self.leavers += usize::from(!std::mem::replace(&mut volume.is_leaving, true));
            }
            Command::StopRelays => self.life = Life::StoppingRelays,
            Command::StopReplicas => self.life = Life::StoppingReplicas,
        }
    }

    #[cold]
    #[inline(never)]
    fn wind_down(&mut self) -> bool {
        let Self { relays, replicas, outbox, leavers, .. } = self;
        let (life, now, mut worked) = (self.life, self.now, false);
        let mut keeps = |progress: Stop, removed: Option<Event>, outbox: &mut Outbox| {
            worked |= progress != Stop::Waiting;
            if let Some(event) = removed.filter(|_| progress == Stop::Done) {
                *leavers -= 1;
                outbox.push(event);
            }
            progress != Stop::Done
        };
        relays.retain(|relay| {
            let removed = relay.is_leaving.then_some(Event::RelayRemoved(relay.key));
            (removed.is_none() && life != Life::StoppingRelays)
                || keeps(relay.stop(now, outbox), removed, outbox)
        });
        replicas.retain(|replica| {
            let removed = replica.is_leaving.then_some(Event::ReplicaRemoved(replica.key));
            (removed.is_none() && life != Life::StoppingReplicas)
                || keeps(replica.stop(now, outbox), removed, outbox)
        });
        if life == Life::StoppingRelays && relays.is_empty() {
            self.life = Life::Running;
            self.unbound.iter_mut().for_each(|unbound| unbound.close_all(&mut outbox.nvme()));
            outbox.push(Event::RelaysStopped);
        } else if life == Life::StoppingReplicas && replicas.is_empty() {
            self.life = Life::Over;
            outbox.push(Event::Stopped);
            return true;
        }
        worked
    }
}

fn relay_of(relays: &mut RunQueue<RelayVolume>, key: RelayKey) -> Option<&mut RelayVolume> {
    relays.find(|relay| relay.key == key)
}

fn replica_of(
    replicas: &mut RunQueue<ReplicaVolume>,
    key: ReplicaKey,
) -> Option<&mut ReplicaVolume> {
    replicas.find(|replica| replica.key == key)
}

/// How a volume's stopping went in this turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    Waiting,
    Advanced,
    Done,
}
