//! The poll loop.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use tercet_fabric::{Endpoint, Error, Multiplexer, Poller, Wait, Watch};
use tercet_frontend::Throttle;
use tercet_frontend::nvme::{Instruction, UnboundQueues};
use tercet_memory::{Backlog, CorePool, Pool};
use tercet_protocol::{HEARTBEAT, Instant};
use tercet_scheduler::Ledger;
use tercet_store::Ring;

use crate::channel::{Outbox, Shared};
use crate::clock::Clock;
use crate::members::Members;
use crate::peer::Peer;
use crate::relay::{CoreShares, RelayVolume};
use crate::replica::ReplicaVolume;
use crate::socket_pace::SocketPace;
use crate::{ChannelId, Command, Event, PollMode, RelayKey};

/// How soon a core looks again at a full event queue.
const OUTBOX_RETRY: Duration = Duration::from_millis(1);
/// So that the count of sleeping time is never far behind.
const SLEEP_MAX: Duration = Duration::from_secs(1);
/// A volume or a connection is parked once it has been idle for a whole period of this length.
const PARK_PERIOD: Duration = Duration::from_micros(100);
/// How long a sleeping core puts off a pass. A timer that is due before the kernel's next tick has to be
/// set in hardware and cleared again, which in a virtual machine costs more than the wake-up.
const PARK_PERIOD_ASLEEP: Duration = Duration::from_millis(20);
/// The first pass after a member's work only notes that work, and the second parks the member.
const PASSES_TO_PARK: u8 = 2;
/// One shared-memory ring is looked at in this time, so parked ones take a fixed small share of it.
const SWEEP_PERIOD_NS: u64 = 512;
/// How many idle images look at their disks in each heartbeat, so that thousands cost no more than these.
const IMAGES_LOOKING_MAX: usize = 128;
const COMMANDS_PER_TURN: usize = 16;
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
    relays: Members<RelayVolume>,
    replicas: Members<ReplicaVolume>,
    peers: Members<Peer>,
    /// When the next images look at their disks, and which is the first.
    next_look: (Instant, usize),
    pool: CorePool,
    backlog: Backlog,
    ledger: Ledger,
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
            relays: Members::new(),
            replicas: Members::new(),
            peers: Members::new(),
            next_look: (Instant(0), 0),
            pool: CorePool::default(),
            backlog,
            ledger: Ledger::default(),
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
                continue;
            }
            if let PollMode::Adaptive { spin } = mode
                && self.now.since(self.last_work) >= spin
                && (self.ring_watch.is_some() || !self.awaits_kernel())
            {
                if let Wait::BlockOn(_) = poller.try_wait(|poller| self.turn(poller)) {
                    self.shared.counters.sleeps.add(1);
                    self.activity = Activity::Sleeping;
                    poller.sleep(Some(self.longest_sleep()));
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
        let Self { shared, outbox, relays, replicas, peers, unbound, clock, .. } = self;
        let (now, traffic) = (self.now, &shared.counters.traffic);
        // A heartbeat needs one more turn, but is no reason to spin.
        let mut needs_turn = poller.poll_sources(with_sockets);
        let mut worked = peers.take_turns(|peer| peer.receive(now, outbox));
        worked |= relays.take_turns(|relay| relay.forward_requests(now, traffic, outbox));
        needs_turn |= peers.take_turns(|peer| peer.flush(false, outbox));
        self.ring.iter().for_each(Ring::collect);
        worked |= replicas.take_turns(|replica| replica.turn(now, outbox));
        self.ring.iter().for_each(Ring::submit);
        needs_turn |= peers.take_turns(|peer| peer.flush(true, outbox));
        worked |= relays.take_turns(|relay| relay.answer_requests(now, clock, traffic, outbox));
        worked |=
            unbound.as_mut().is_some_and(|unbound| unbound.take_turns(traffic, &mut outbox.nvme()));
        if self.next_park <= now {
            self.park_idle();
        }
        // An empty queue's `pop` has a fence.
        if !self.shared.commands.is_empty() {
            worked |= self.execute_some(poller);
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
            (self.passes_owed, self.last_work) = (PASSES_TO_PARK, now);
        }
        worked || needs_turn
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
        if self.next_look.0 <= self.now {
            let next = self.replicas.wake_some(self.next_look.1, IMAGES_LOOKING_MAX);
            self.next_look = (self.now.next_multiple_of(HEARTBEAT), next);
        }
        self.peers.wake_due(self.now.0);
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
        if self.peers.iter_awake().any(|peer| peer.has_ended) {
            self.peers.remove_awake(|peer| peer.has_ended.then_some(peer.key.0));
        }
        self.peers.park_idle(|peer| peer.settle().map(|until| until.0));
        self.backlog.release_if_empty();
        let awake = clients + self.relays.awake_count() + self.replicas.awake_count();
        self.shared.counters.awake.set(awake as u64);
    }

    fn longest_sleep(&self) -> Duration {
        let relays = self.relays.deadline(|relay| relay.deadline().0);
        let replicas = self.replicas.deadline(|replica| replica.deadline().0);
        let longest = if self.outbox.is_empty() { SLEEP_MAX } else { OUTBOX_RETRY };
        let pass = if self.passes_owed > 0 { (self.now + PARK_PERIOD_ASLEEP).0 } else { u64::MAX };
        let look = if self.replicas.is_empty() { u64::MAX } else { self.next_look.0.0 };
        let peers = self.peers.deadline(|peer| peer.deadline().0);
        Instant(relays.min(replicas).min(peers).min(look).min(pass)).since(self.now).min(longest)
    }

    #[cold]
    #[inline(never)]
    fn execute_some(&mut self, poller: &mut Poller) -> bool {
        for count in 0..COMMANDS_PER_TURN {
            let Some(command) = self.shared.commands.pop() else { return count > 0 };
            self.execute(command, poller);
        }
        true
    }

    /// A command for a volume that has stopped is dropped, which closes its connection.
    fn execute(&mut self, command: Command, poller: &mut Poller) {
        let Self { shared, relays, replicas, peers, unbound, outbox, .. } = self;
        let (traffic, now) = (&shared.counters.traffic, self.now);
        let mut open =
            |ChannelId { peer, number }, pool| peers.get(peer.0)?.multiplexer.open(number, pool);
        match command {
            Command::AddPeer { key, connection, share, role } => {
                let pool = self.pool.open(share);
                match connection.attach(poller, pool.clone()) {
                    Ok(endpoint) => peers.insert(key.0, |wake_flag| {
                        let counters = poller.counters().clone();
                        Peer::new(
                            key,
                            Multiplexer::new(endpoint, &pool, wake_flag, counters),
                            role,
                            now,
                        )
                    }),
                    Err(error) => {
                        outbox.push(Event::PeerClosed { peer: key, reason: error.to_string() })
                    }
                }
            }
            Command::SendNote { peer, note } => {
                let Some(peer) = peers.get(peer.0) else { return };
                peer.multiplexer.send_note(note);
            }
            Command::ClosePeer(peer) => {
                let Some(peer) = peers.get(peer.0) else { return };
                peer.end(&Error::Closed, outbox);
            }
            Command::AddRelay { key, config, share, counters } => {
                let shares = CoreShares {
                    pool: self.pool.open(share),
                    backlog: self.backlog.clone(),
                    throttle: Throttle::new(&self.ledger),
                };
                relays.insert(key.0, |wake_flag| {
                    RelayVolume::new(key, config, shares, counters, wake_flag, self.now)
                });
            }
            Command::AddReplica { key, volume, share, counters } => {
                let pool = self.pool.open(share);
                let store = volume.attach(pool.clone(), &mut self.ring);
                if let (Some(ring), None) = (&self.ring, &self.ring_watch) {
                    self.ring_watch = ring.event_fd().and_then(|fd| poller.watch(fd.as_fd())).ok();
                }
                replicas.insert(key.0, |wake_flag| {
                    ReplicaVolume::new(key, store, pool, &self.ledger, counters, wake_flag)
                });
            }
            Command::ConnectLink { relay, link, replica, channel } => {
                let Some(volume) = relay_of(relays, relay, now) else { return };
                match open(channel, volume.pool_for_links()) {
                    Some(endpoint) => volume.connect(link, replica, endpoint),
                    None => outbox.push(Event::LinkClosed {
                        relay,
                        link,
                        reason: Error::Closed.to_string(),
                        was_dismissed: false,
                    }),
                }
            }
            Command::ConnectLoopback { relay, link, replica } => {
                let Some((relay, replica)) =
                    relay_of(relays, relay, now).zip(replicas.get(replica.0))
                else {
                    return;
                };
                let (near, far) = Endpoint::loopback();
                relay.connect(link, replica.id(), near);
                replica.add_session(far);
            }
            Command::AddSession { replica, channel } => {
                let Some(volume) = replicas.get(replica.0) else { return };
                if let Some(endpoint) = open(channel, volume.pool_for_sessions()) {
                    volume.add_session(endpoint);
                }
            }
            Command::AddNbdClient { relay, client, socket, dialect } => {
                let Some(volume) = relay_of(relays, relay, now) else { return };
                if let Err(cause) = volume.add_nbd_client(client, socket, dialect, poller) {
                    outbox.push(Event::ClientClosed { relay, client, cause: Some(cause) });
                }
            }
            Command::AddNativeClient { relay, client, caller, view, connection, arena } => {
                let Some(volume) = relay_of(relays, relay, now) else { return };
                volume.add_native_client(client, (caller, view), connection, arena, poller, outbox);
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
                match relay_of(relays, relay, now)
                    .filter(|volume| volume.takes_clients_of(binding.view))
                {
                    Some(volume) => volume.nvme().admit(unbound, queue, binding),
                    None => unbound.execute(queue, Instruction::Close, traffic, &mut outbox.nvme()),
                }
            }
            Command::InstructQueue { queue, relay: None, instruction } => {
                let Some(unbound) = unbound else { return };
                unbound.execute(queue, instruction, traffic, &mut outbox.nvme());
            }
            Command::InstructQueue { queue, relay: Some(relay), instruction } => {
                let Some(volume) = relay_of(relays, relay, now) else { return };
                volume.nvme().execute(queue, instruction, traffic, &mut outbox.nvme());
            }
            Command::ForVolume { relay, number, command } => {
                let Some(volume) = relay_of(relays, relay, now) else { return };
                volume.execute(number, command, now, outbox);
            }
            Command::RemoveRelay(relay) => {
                let Some(volume) = relay_of(relays, relay, now) else { return };
                self.leavers += usize::from(!std::mem::replace(&mut volume.is_leaving, true));
            }
            Command::RemoveReplica(replica) => {
                let Some(volume) = replicas.get(replica.0) else { return };
                self.leavers += usize::from(!std::mem::replace(&mut volume.is_leaving, true));
            }
            Command::StopRelays => {
                self.life = Life::StoppingRelays;
                relays.wake_all();
            }
            Command::StopReplicas => {
                self.life = Life::StoppingReplicas;
                replicas.wake_all();
                peers.iter_mut().for_each(|peer| peer.end(&Error::Closed, outbox));
            }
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
        // Whatever is stopping stays awake.
        relays.remove_awake(|relay| {
            let removed = relay.is_leaving.then_some(Event::RelayRemoved(relay.key));
            let stays = (removed.is_none() && life != Life::StoppingRelays)
                || keeps(relay.at(now).stop(now, outbox), removed, outbox);
            (!stays).then_some(relay.key.0)
        });
        replicas.remove_awake(|replica| {
            let removed = replica.is_leaving.then_some(Event::ReplicaRemoved(replica.key));
            let stays = (removed.is_none() && life != Life::StoppingReplicas)
                || keeps(replica.stop(now, outbox), removed, outbox);
            (!stays).then_some(replica.key.0)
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

fn relay_of(
    relays: &mut Members<RelayVolume>,
    key: RelayKey,
    now: Instant,
) -> Option<&mut RelayVolume> {
    Some(relays.get(key.0)?.at(now))
}

/// How a volume's stopping went in this turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    Waiting,
    Advanced,
    Done,
}
