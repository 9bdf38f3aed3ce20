//! The relay's side: number the writes, stream them to every replica, answer at the majority.

mod admission;
mod link;
mod reads;
mod status;
mod stream;
mod window;

use std::collections::VecDeque;
use std::time::Duration;

use arrayvec::ArrayVec;

use crate::wire::checksum;
use crate::{
    CHUNK_BYTES, Completion, Durability, Epoch, Instant, MEMBERS_MAX, REGION_BYTES, Rank,
    RelayName, Request, RequestError, RunId, Seq, Ticket, VolumeId, is_valid_range,
};
use link::{Link, LinkState};
pub use reads::READS_MAX;
use reads::Reads;
pub use status::{RelayStatus, ReplicaState, ReplicaStatus, VolumeState};
use window::{Change, Entry, Window};

#[derive(Clone, Debug)]
pub struct RelayConfig {
    pub volume: VolumeId,
    pub size_bytes: u64,
    /// One link for each, numbered from 0.
    pub member_count: usize,
    pub name: RelayName,
    pub run: RunId,
    pub last_served: Epoch,
    pub takeover: bool,
    pub durability: Durability,
    pub no_quorum_timeout: Option<Duration>,
    /// The most writes that are kept for replicas that have not applied them yet.
    pub window_writes: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Phase {
    /// Collecting a promise from every member.
    Starting,
    /// The members were equal, at this write.
    Serving {
        base: Rank,
    },
    /// The members cannot be served as they are, for this reason.
    Refused(String),
    Fenced,
}

#[derive(Debug)]
pub struct Relay<P> {
    config: RelayConfig,
    phase: Phase,
    epoch: Epoch,
    links: ArrayVec<Link, MEMBERS_MAX>,
    window: Window<P>,
    reads: Reads<P>,
    /// A majority has applied the stream up to here.
    acknowledged: Seq,
    /// A majority has made the stream durable up to here.
    durable: Seq,
    /// The last write that somebody wants durable.
    flush_to: Seq,
    flush_waiters: VecDeque<(Seq, Ticket)>,
    completions: VecDeque<Completion<P>>,
    /// Submitted and not yet handed back. Bounding it bounds both queues above.
    tickets_out: usize,
    now: Instant,
    without_majority_since: Option<Instant>,
    has_served: bool,
    failing: Option<RequestError>,
    status_changed: bool,
}

impl<P: AsRef<[u8]>> Relay<P> {
    pub fn new(config: RelayConfig, now: Instant) -> Self {
        assert!((1..=MEMBERS_MAX).contains(&config.member_count));
        let tickets_max = config.window_writes + READS_MAX;
        Self {
            phase: Phase::Starting,
            epoch: Epoch(config.last_served.0.saturating_add(1)),
            links: (0..config.member_count).map(|_| Link::new()).collect(),
            window: Window::new(config.window_writes),
            reads: Reads::new(),
            acknowledged: Seq(0),
            durable: Seq(0),
            flush_to: Seq(0),
            flush_waiters: VecDeque::with_capacity(tickets_max),
            completions: VecDeque::with_capacity(tickets_max),
            tickets_out: 0,
            now,
            without_majority_since: Some(now),
            has_served: false,
            failing: None,
            status_changed: true,
            config,
        }
    }

    pub fn size_bytes(&self) -> u64 {
        self.config.size_bytes
    }

    /// The error that every request gets at present. The caller answers with it and submits none.
    pub fn failure(&self) -> Option<RequestError> {
        self.failing
    }

    pub fn has_room_for_flush(&self) -> bool {
        self.tickets_out < self.config.window_writes + READS_MAX
    }

    /// For a write or a zeroing.
    pub fn has_room_for_write(&self) -> bool {
        self.has_room_for_flush() && self.window.has_room()
    }

    pub fn has_room_for_read(&self) -> bool {
        self.has_room_for_flush() && self.reads.has_room()
    }

    /// # Panics
    /// If there is no room, there is a [`failure`](Self::failure), or the range is invalid.
    pub fn submit(&mut self, ticket: Ticket, request: Request<P>) {
        assert!(self.has_room_for_flush() && self.failing.is_none());
        self.tickets_out += 1;
        let size_bytes = self.config.size_bytes;
        match request {
            Request::Write { offset, payload, fua } => {
                let length = payload.as_ref().len().try_into().unwrap_or(u32::MAX);
                assert!(is_valid_range(offset, length, CHUNK_BYTES, size_bytes));
                let change = Change::Write { checksum: checksum(payload.as_ref()), payload };
                self.append(ticket, offset, length, change, fua);
            }
            Request::Zero { offset, length, punch, fua } => {
                assert!(is_valid_range(offset, length, REGION_BYTES, size_bytes));
                self.append(ticket, offset, length, Change::Zero { punch }, fua);
            }
            Request::Read { offset, length, reservation } => {
                assert!(is_valid_range(offset, length, CHUNK_BYTES, size_bytes));
                self.start_read(ticket, offset, length, reservation);
            }
            Request::Flush => self.answer_when_durable(ticket),
        }
    }

    fn append(&mut self, ticket: Ticket, offset: u64, length: u32, change: Change<P>, fua: bool) {
        let fua = fua || self.config.durability == Durability::Always;
        let waiter = (!fua).then_some(ticket);
        self.window.push(Entry { offset, length, change, flush: false, waiter });
        if fua {
            self.answer_when_durable(ticket);
        }
    }

    fn answer_when_durable(&mut self, ticket: Ticket) {
        if self.window.head() <= self.durable {
            self.completions.push_back(Completion { ticket, result: Ok(None) });
        } else {
            self.flush_everything();
            self.flush_waiters.push_back((self.flush_to, ticket));
        }
    }

    /// Asks every replica to make all that was submitted durable.
    pub fn flush_everything(&mut self) {
        self.flush_to = self.window.head();
        if let Some(entry) = self.window.get_mut(self.flush_to) {
            entry.flush = true;
        }
    }

    pub fn poll_completion(&mut self) -> Option<Completion<P>> {
        self.completions.pop_front().inspect(|_| self.tickets_out -= 1)
    }

    /// How many writes the streaming replicas have yet to apply, plus how many to make durable.
    pub fn backlog(&self) -> u64 {
        let head = self.window.head().0;
        let behind = |link: &Link| (head - link.applied.0) + (head - link.durable.0);
        self.links.iter().filter(|link| link.is_streaming()).map(behind).sum()
    }

    /// How many acknowledged writes are not known to be durable on a majority.
    pub fn unflushed_writes(&self) -> u64 {
        self.acknowledged.0.saturating_sub(self.durable.0)
    }

    /// Writes are kept for a disconnected replica, so that it can resume, only until clients need
    /// the room. Call this when they do. Returns whether anything was freed.
    pub fn release_absent(&mut self) -> bool {
        // Without a majority, the absent ones are the only way forward.
        if !self.has_majority() {
            return false;
        }
        for link in self.links.iter_mut().filter(|link| !link.is_in_stream()) {
            link.holds_window = false;
        }
        let before = self.window.retired();
        self.retire();
        self.window.retired() > before
    }

    /// Call before anything else in a turn, and no later than [`deadline`](Self::deadline).
    pub fn handle_time(&mut self, now: Instant) {
        self.now = now;
        if self.reads.next_hedge().is_some_and(|due| due <= now) {
            self.hedge_late_reads();
        }
        if self.quorum_deadline().is_some_and(|due| due <= now) {
            self.review();
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.reads.next_hedge().into_iter().chain(self.quorum_deadline()).min()
    }

    fn quorum_deadline(&self) -> Option<Instant> {
        let since = self.without_majority_since.filter(|_| self.failing.is_none())?;
        Some(since + self.config.no_quorum_timeout?)
    }

    fn majority(&self) -> usize {
        self.links.len() / 2 + 1
    }

    fn count(&self, matches: impl Fn(&Link) -> bool) -> usize {
        self.links.iter().filter(|link| matches(link)).count()
    }

    fn has_majority(&self) -> bool {
        self.count(Link::is_streaming) >= self.majority()
    }

    fn denies_majority(&self, matches: impl Fn(&Link) -> bool) -> bool {
        self.links.len() - self.count(matches) < self.majority()
    }

    /// Draws the consequences of a change in any link's state.
    fn review(&mut self) {
        self.status_changed = true;
        if self.denies_majority(|link| link.refuses) {
            self.phase = Phase::Fenced;
            for link in self.links.iter_mut().filter(|link| link.state != LinkState::Down) {
                link.exclude("this relay is fenced".into());
            }
        }
        if self.has_majority() {
            self.has_served = true;
            self.without_majority_since = None;
        } else {
            self.without_majority_since.get_or_insert(self.now);
        }
        let timed_out = self.without_majority_since.zip(self.config.no_quorum_timeout);
        self.failing = if matches!(self.phase, Phase::Fenced | Phase::Refused(_)) {
            Some(RequestError::Fenced)
        } else if self.denies_majority(|link| link.is_full) {
            Some(RequestError::NoSpace)
        } else if timed_out.is_some_and(|(since, timeout)| since + timeout <= self.now) {
            Some(RequestError::NoQuorum)
        } else {
            None
        };
        if let Some(error) = self.failing {
            self.fail_waiting(error);
        }
    }

    /// The writes stay in the stream: some replicas may have them, so all must get them.
    fn fail_waiting(&mut self, error: RequestError) {
        let tickets = (self.window.take_waiters())
            .chain(self.flush_waiters.drain(..).map(|(_, ticket)| ticket))
            .chain(self.reads.abandon_all());
        self.completions.extend(tickets.map(|ticket| Completion { ticket, result: Err(error) }));
    }

    /// The highest value that a majority of the members has reached, among streaming ones.
    fn reached_by_majority<T: Ord + Copy>(&self, value: impl Fn(&Link) -> T) -> Option<T> {
        let streaming = self.links.iter().filter(|link| link.is_streaming());
        let mut values: ArrayVec<T, MEMBERS_MAX> = streaming.map(value).collect();
        values.sort_unstable();
        values.len().checked_sub(self.majority()).map(|index| values[index])
    }

    /// Answers everything that the votes so far allow.
    fn tally(&mut self) {
        let applied = self.reached_by_majority(|link| link.applied).unwrap_or_default();
        while self.acknowledged < applied {
            self.acknowledged = self.acknowledged.next();
            let entry = self.window.get_mut(self.acknowledged).expect("kept until acknowledged");
            if let Some(ticket) = entry.waiter.take() {
                self.completions.push_back(Completion { ticket, result: Ok(None) });
            }
        }
        if self.durable < self.flush_to {
            let durable = self.reached_by_majority(|link| link.durable).unwrap_or_default();
            self.durable = self.durable.max(durable);
            while let Some(&(seq, ticket)) = self.flush_waiters.front()
                && seq <= self.durable
            {
                self.flush_waiters.pop_front();
                self.completions.push_back(Completion { ticket, result: Ok(None) });
            }
        }
        self.answer_reads();
        self.retire();
    }

    fn retire(&mut self) {
        let holders = self.links.iter().filter(|link| link.holds_window);
        self.window.retire(holders.map(|link| link.applied).fold(self.acknowledged, Seq::min));
    }
}
