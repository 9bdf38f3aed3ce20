//! One relayed volume on its core: clients on one side, links to replicas on the other.

use std::cell::LazyCell;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tercet_fabric::{Connection, DataSocket, Endpoint, Error, Poller};
use tercet_frontend::nbd::Dialect;
use tercet_frontend::{Admission, ClientId, FrontendEvent, Throttle, Traffic, View, nvme};
use tercet_memory::{Arena, Backlog, Buffer, BufferMut, Pool};
use tercet_native::Caller;
use tercet_protocol::{
    Completion, HEARTBEAT, Instant, MemberError, Notice, QueueVisitor, Relay, RelayConfig,
    RelayStatus, ReplicaId, Request, RequestError, Tag, VolumeState,
};
use tercet_scheduler::WakeFlag;

use crate::channel::Outbox;
use crate::clock::Clock;
use crate::core::Stop;
use crate::frontends::Frontends;
use crate::slowest::{Slowest, Stages, network_ns};
use crate::wire::{RECEIVE_BATCH, path_of, sender};
use crate::{CommandError, Event, RelayKey, VolumeCommand, VolumeCounters};

/// At a stop, how long clients get to finish the requests that they have begun.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(3);
/// At a stop, how long replicas may go without progress.
const REPLICA_TIMEOUT: Duration = Duration::from_secs(5);

/// The tags of control's commands, which lie above those of every front end.
const COMMAND_TAGS: u64 = 3 << 62;

/// Less traffic than this touches too few pages of a volume's queues to be worth a system call.
const RELEASE_AFTER_BYTES: u64 = 512 << 10;

struct ReleasePages;

impl QueueVisitor for ReleasePages {
    fn visit<T>(queue: &mut std::collections::VecDeque<T>) {
        tercet_memory::release_queue_pages(queue);
    }
}

#[derive(Clone, Copy)]
enum Stopping {
    Clients { until: Instant },
    Replicas { until: Instant, backlog: u64 },
}

/// A volume's part in what its core has for all.
pub(crate) struct CoreShares {
    pub pool: Pool,
    pub backlog: Backlog,
    pub throttle: Throttle,
}

pub(crate) struct RelayVolume {
    pub key: RelayKey,
    relay: Relay<Buffer>,
    links: Vec<Option<Endpoint>>,
    clients: Frontends,
    pool: Pool,
    pool_for_clients: Pool,
    backlog: Backlog,
    stopping: Option<Stopping>,
    wake_flag: WakeFlag,
    throttle: Throttle,
    turn_began: Instant,
    counters: Arc<VolumeCounters>,
    slowest: Slowest,
    next_sample: Instant,
    /// It has done something since the last sample. An idle volume is not woken for one.
    is_sample_due: bool,
    /// The bytes read and written by the last sample, and by when the queues last gave back their pages.
    sampled_bytes: u64,
    released_bytes: u64,
    /// The last status, while the volume does not serve. It is made at every heartbeat then, and
    /// thousands of volumes that repeated theirs would leave control no time to connect them.
    outage: Option<Box<RelayStatus>>,
    /// This volume is to stop, whatever the others do.
    pub is_leaving: bool,
}

impl RelayVolume {
    pub(crate) fn new(
        key: RelayKey,
        config: RelayConfig,
        CoreShares { pool, backlog, throttle }: CoreShares,
        counters: Arc<VolumeCounters>,
        wake_flag: &WakeFlag,
        now: Instant,
    ) -> Self {
        Self {
            key,
            links: (0..config.link_count).map(|_| None).collect(),
            relay: Relay::new(config, now),
            clients: Frontends::new(key, wake_flag, pool.keeping_headroom()),
            pool_for_clients: pool.keeping_headroom(),
            pool,
            backlog,
            stopping: None,
            wake_flag: wake_flag.clone(),
            throttle,
            turn_began: now,
            counters,
            slowest: Slowest::default(),
            next_sample: now,
            is_sample_due: false,
            sampled_bytes: 0,
            released_bytes: 0,
            outage: None,
            is_leaving: false,
        }
    }

    /// Call before a change from outside its turn, since an idle volume's clock stands still.
    pub(crate) fn at(&mut self, now: Instant) -> &mut Self {
        self.relay.handle_time(now);
        self
    }

    /// May use the headroom: a read's data must get in, since votes are behind it.
    pub(crate) fn pool_for_links(&self) -> Pool {
        self.pool.clone()
    }

    pub(crate) fn connect(&mut self, link: usize, replica: ReplicaId, mut endpoint: Endpoint) {
        endpoint.wake_on_input(&self.wake_flag);
        self.links[link] = Some(endpoint);
        self.relay.handle_connect(link, replica);
    }

    pub(crate) fn execute(
        &mut self,
        number: u64,
        command: VolumeCommand,
        now: Instant,
        outbox: &mut Outbox,
    ) {
        let (mut result, not_now) = (Ok(()), CommandError::Members(MemberError::NotNow));
        match command {
            VolumeCommand::SetRepairRate(bytes_per_second) => {
                self.relay.set_repair_rate(bytes_per_second)
            }
            VolumeCommand::SetCaps(caps) => self.throttle.set_caps(caps, now),
            VolumeCommand::AcceptLoss => self.relay.accept_loss(),
            VolumeCommand::ResetLink(link) => {
                self.links.resize_with(self.links.len().max(link + 1), || None);
                self.links[link] = None;
                self.relay.reset_link(link);
                self.counters.links[link].clear();
            }
            VolumeCommand::Nominate(link) => self.relay.nominate(link),
            VolumeCommand::ChangeMembers(change) => {
                match self.relay.change_members(Tag(COMMAND_TAGS + number), change) {
                    Ok(()) => return,
                    Err(error) => result = Err(CommandError::Members(error)),
                }
            }
            VolumeCommand::ChangeSnapshots(change) => {
                match self.relay.change_snapshots(Tag(COMMAND_TAGS + number), change) {
                    Ok(()) => return,
                    Err(error) => result = Err(CommandError::Snapshots(error)),
                }
            }
            VolumeCommand::Grow(size_bytes) => {
                result = self.relay.grow(size_bytes).then_some(()).ok_or(not_now);
            }
            VolumeCommand::Verify(pass) => self.relay.verify(pass),
            VolumeCommand::Inspect(offset) => self.relay.inspect(offset),
            VolumeCommand::EndVerification => self.relay.end_verification(),
            VolumeCommand::Evict(client) => self.clients.evict(client, outbox),
            VolumeCommand::Flush
                if self.relay.failure().is_none() && self.relay.has_room_for_flush() =>
            {
                return self.relay.submit(Tag(COMMAND_TAGS + number), Request::Flush);
            }
            VolumeCommand::ConfirmReservations
                if self.relay.failure().is_none() && self.relay.has_room_for_flush() =>
            {
                return self.relay.confirm_reservations(Tag(COMMAND_TAGS + number));
            }
            VolumeCommand::Flush | VolumeCommand::ConfirmReservations => result = Err(not_now),
        }
        // Control finds the command's effects when it receives the answer.
        self.tell_news(outbox);
        outbox.push(Event::CommandDone { relay: self.key, number, result });
    }

    /// Returns whether the status has changed.
    #[inline]
    fn tell_news(&mut self, outbox: &mut Outbox) -> bool {
        self.act_on_notices(outbox);
        let Some(status) = self.relay.poll_status() else { return false };
        if self.outage.as_deref() == Some(&status) {
            return false;
        }
        self.outage = (status.state != VolumeState::Serving).then(|| status.clone().into());
        self.clients.follow(&status, outbox);
        outbox.push(Event::RelayChanged { relay: self.key, status });
        true
    }

    #[cold]
    #[inline(never)]
    fn sample_links(&mut self, now: Instant) {
        self.next_sample = now.next_multiple_of(HEARTBEAT);
        self.is_sample_due = self.pool.buffers_in_use() > 0;
        self.release_if_idle();
        self.slowest.publish(&self.counters);
        for (counters, lag) in self.counters.links.iter().zip(self.relay.lags()) {
            counters.lag_writes.set(lag);
        }
        for (counters, (space, floor)) in
            self.counters.links.iter().zip(self.relay.spaces().zip(self.relay.floors()))
        {
            counters.publish(space, floor);
        }
    }

    fn release_if_idle(&mut self) {
        self.pool.release_unused();
        let bytes = self.counters.bytes_read.get() + self.counters.bytes_written.get();
        let is_idle = std::mem::replace(&mut self.sampled_bytes, bytes) == bytes;
        if bytes - self.released_bytes < RELEASE_AFTER_BYTES {
            return;
        }
        if is_idle && !self.is_sample_due {
            self.relay.visit_queues::<ReleasePages>();
            self.released_bytes = bytes;
        } else {
            self.is_sample_due = true;
        }
    }

    pub(crate) fn add_nbd_client(
        &mut self,
        client: ClientId,
        socket: DataSocket,
        dialect: Dialect,
        poller: &Poller,
    ) -> io::Result<()> {
        if !self.takes_clients_of(dialect.view) {
            return Err(io::Error::other("this relay no longer serves that export"));
        }
        self.clients.nbd.add(client, socket, dialect, poller)
    }

    pub(crate) fn add_native_client(
        &mut self,
        client: ClientId,
        (caller, view): (Caller, View),
        connection: Connection,
        arena: Arena,
        poller: &mut Poller,
        outbox: &mut Outbox,
    ) {
        let (own, mut report) = (Pool::new(arena), outbox.for_frontend(self.key));
        // The headroom keeps later writes from taking the buffer that a read before them needs.
        let inbound = if connection.holds_no_buffers() {
            self.pool_for_clients.clone()
        } else {
            own.keeping_headroom()
        };
        match connection.attach(poller, inbound) {
            Ok(_) if !self.is_open_to(view) => report(FrontendEvent::ClientClosed(client, None)),
            Ok(mut endpoint) => {
                endpoint.receive_into(&self.pool_for_clients);
                self.clients.native.add(client, caller, view, endpoint, own, &mut report);
            }
            Err(error) => {
                report(FrontendEvent::ClientClosed(client, Some(io::Error::other(error))))
            }
        }
    }

    pub(crate) fn nvme(&mut self) -> &mut nvme::Clients {
        &mut self.clients.nvme
    }

    pub(crate) fn takes_clients_of(&self, view: View) -> bool {
        self.stopping.is_none() && self.is_open_to(view)
    }

    /// Control has checked this too, but by an older status.
    fn is_open_to(&self, view: View) -> bool {
        self.relay.failure() != Some(RequestError::Fenced)
            && view.is_open_in(self.relay.snapshots().mode)
    }

    #[cold]
    #[inline(never)]
    fn disconnect(&mut self, link: usize, error: &Error, outbox: &mut Outbox) {
        // If the relay had hung up already, that is the reason.
        self.act_on_notices(outbox);
        if matches!(error, Error::Silent) {
            self.relay.handle_silence(link);
            return self.act_on_notices(outbox);
        }
        self.relay.handle_disconnect(link);
        self.close_link(link, error.to_string(), false, outbox);
    }

    fn close_link(
        &mut self,
        link: usize,
        reason: String,
        was_dismissed: bool,
        outbox: &mut Outbox,
    ) {
        if self.links[link].take().is_some() {
            outbox.push(Event::LinkClosed { relay: self.key, link, reason, was_dismissed });
        }
    }

    #[inline]
    fn act_on_notices(&mut self, outbox: &mut Outbox) {
        while let Some(notice) = self.relay.poll_notice() {
            self.act_on(notice, outbox);
        }
    }

    #[cold]
    #[inline(never)]
    fn act_on(&mut self, notice: Notice, outbox: &mut Outbox) {
        if let Notice::HungUp { link, cause } = &notice {
            self.close_link(*link, cause.to_string(), true, outbox);
        }
        self.clients.on_notice(&notice, outbox);
        outbox.push(Event::RelayNotice { relay: self.key, notice });
    }

    /// From the clients to the replicas.
    pub(crate) fn forward_requests(
        &mut self,
        now: Instant,
        traffic: &Traffic,
        outbox: &mut Outbox,
    ) -> bool {
        self.turn_began = now;
        self.relay.handle_time(now);
        if self.next_sample <= now {
            self.sample_links(now);
        }
        self.act_on_notices(outbox);
        let reserve = |length| self.pool_for_clients.allocate(length).map(BufferMut::freeze);
        let mut worked = self.relay.drive_background(reserve);
        // Replicas on this core work one after the other. Those that a majority does not need get
        // each write a turn later, when its answer is already on the way.
        let majority = self.relay.majority();
        let is_late = |link, endpoint: &Endpoint| link >= majority && endpoint.is_loopback();
        worked |= self.transmit(is_late, outbox);
        if let waited_ns @ 1.. = self.throttle.begin_turn(now) {
            self.counters.cap_wait_ns.add(waited_ns);
        }
        let mut admission = Admission {
            relay: &mut self.relay,
            pool: &self.pool_for_clients,
            traffic,
            throttle: &mut self.throttle,
        };
        let (read, written) = (traffic.bytes_read.get(), traffic.bytes_written.get());
        if self.clients.take_requests(now, &mut admission, outbox) {
            self.counters.bytes_read.add(traffic.bytes_read.get() - read);
            self.counters.bytes_written.add(traffic.bytes_written.get() - written);
            worked = true;
        }
        worked |= self.transmit(|link, endpoint| !is_late(link, endpoint), outbox);
        self.is_sample_due |= worked;
        self.relay.drive_backlog(|payload| self.backlog.copy_of(payload)) || worked
    }

    fn transmit(&mut self, is_due: impl Fn(usize, &Endpoint) -> bool, outbox: &mut Outbox) -> bool {
        let mut worked = false;
        for link in 0..self.links.len() {
            let Some(endpoint) =
                self.links[link].as_mut().filter(|endpoint| is_due(link, endpoint))
            else {
                continue;
            };
            self.relay.transmit(link, sender(endpoint, &self.pool, &mut worked));
            worked |= endpoint.flush().unwrap_or_else(|error| {
                self.disconnect(link, &error, outbox);
                true
            });
        }
        worked
    }

    /// From the replicas to the clients.
    pub(crate) fn answer_requests(
        &mut self,
        now: Instant,
        clock: &Clock,
        traffic: &Traffic,
        outbox: &mut Outbox,
    ) -> bool {
        // It was woken in the middle of this turn, and the next begins by telling it the time.
        if self.turn_began != now {
            return true;
        }
        // Replicas on this core answer within the turn, so the turn's own time will not do.
        let (mut worked, received_at) = (false, LazyCell::new(|| clock.read()));
        for link in 0..self.links.len() {
            worked |= self.receive(link, || *received_at).unwrap_or_else(|error| {
                self.disconnect(link, &error, outbox);
                true
            });
        }
        worked |= self.tell_news(outbox);
        while let Some(completion) = self.relay.poll_completion() {
            match completion.tag.0.checked_sub(COMMAND_TAGS) {
                None => {
                    self.count(&completion, *received_at);
                    self.throttle.finish(completion.submission.length, *received_at);
                    self.clients.complete(completion, traffic);
                }
                Some(number) => {
                    let result = completion.result.map(drop).map_err(|_| CommandError::Unconfirmed);
                    outbox.push(Event::CommandDone { relay: self.key, number, result });
                }
            }
            worked = true;
        }
        self.is_sample_due |= worked;
        self.clients.send_replies(traffic, outbox) || worked
    }

    #[inline]
    fn count(&mut self, completion: &Completion<Buffer>, now: Instant) {
        self.slowest.record(&self.counters, completion.submission, now, || {
            let decider = completion.decider?;
            let is_loopback = self.links[decider.link].as_ref().is_some_and(Endpoint::is_loopback);
            Some(Stages { link: decider.link, network_ns: network_ns(decider, now, is_loopback) })
        });
    }

    fn receive(&mut self, link: usize, now: impl Fn() -> Instant) -> Result<bool, Error> {
        let endpoint = self.links[link].as_mut().filter(|endpoint| !endpoint.is_idle_loopback());
        let Some(endpoint) = endpoint else { return Ok(false) };
        let (path, is_loopback) = (path_of(endpoint), endpoint.is_loopback());
        if let Some(with_rests) = endpoint.take_yield_request() {
            self.throttle.yield_for_replica(with_rests);
        }
        let counters = &self.counters.links[link];
        for count in 0..RECEIVE_BATCH {
            let Some(message) = endpoint.receive()? else { return Ok(count > 0) };
            self.relay.handle_message(
                link,
                &message.header,
                message.payload,
                path,
                |submitted, answer| {
                    let received_at = now();
                    let network_ns = network_ns(answer, received_at, is_loopback);
                    counters.record(received_at.0.saturating_sub(submitted.0), network_ns);
                },
            );
        }
        Ok(true)
    }

    /// Parks its idle clients. If nothing else needs it either, returns until when it may be parked.
    pub(crate) fn settle(&mut self) -> Option<Instant> {
        let is_quiet = self.clients.park_idle()
            && self.stopping.is_none()
            && self.relay.is_quiet()
            && self.links.iter().flatten().all(Endpoint::is_quiet);
        is_quiet.then(|| self.deadline())
    }

    pub(crate) fn awake_clients(&mut self) -> usize {
        self.clients.awake_count()
    }

    pub(crate) fn deadline(&self) -> Instant {
        let stopping = self
            .stopping
            .map(|(Stopping::Clients { until } | Stopping::Replicas { until, .. })| until);
        stopping
            .into_iter()
            .chain(self.clients.native.deadline())
            .chain(self.is_sample_due.then_some(self.next_sample))
            .fold(self.relay.deadline().min(self.throttle.deadline()), Instant::min)
    }

    /// Lets clients finish, flushes, and lets the streaming replicas catch up.
    pub(crate) fn stop(&mut self, now: Instant, outbox: &mut Outbox) -> Stop {
        self.relay.announce_durable();
        let backlog = self.relay.backlog();
        let have_left = self.clients.have_no_clients();
        let replicas = Stopping::Replicas { until: now + REPLICA_TIMEOUT, backlog };
        self.stopping = Some(match self.stopping {
            None => {
                self.throttle.lift_caps(now);
                self.clients.drain();
                Stopping::Clients { until: now + CLIENT_TIMEOUT }
            }
            Some(Stopping::Clients { until }) if have_left || until <= now => {
                self.clients.close_all(outbox);
                self.relay.flush_everything();
                replicas
            }
            Some(Stopping::Replicas { until, .. }) if backlog == 0 || until <= now => {
                let unflushed_writes = self.relay.unflushed_writes();
                if backlog > 0 || unflushed_writes > 0 {
                    outbox.push(Event::DrainIncomplete { relay: self.key, unflushed_writes });
                }
                self.sample_links(now);
                return Stop::Done;
            }
            Some(Stopping::Replicas { backlog: before, .. }) if backlog < before => replicas,
            Some(_) => return Stop::Waiting,
        });
        Stop::Advanced
    }
}
