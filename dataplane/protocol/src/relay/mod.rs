//! The relay's side: number the writes, stream them to every replica, answer at the majority.

mod admission;
mod background;
mod backlog;
mod damage;
mod growth;
mod healing;
mod health;
mod inspection;
mod invariants;
mod link;
mod membership;
mod notice;
mod pace;
mod query;
mod reads;
mod reconciliation;
mod recovery;
mod repair;
mod reservations;
mod restore;
mod rollback;
mod snapshots;
mod space;
mod status;
mod stream;
mod swaps;
mod transfer;
mod verdict;
mod verification;
mod votes;
mod walk;
mod window;
mod zeroing;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use arrayvec::ArrayVec;

use crate::request::Waiter;
use crate::timing::Arrivals;
use crate::{
    CHUNK_BYTES, Completion, Decider, Durability, Epoch, Geometry, HEARTBEAT, HostId, Instant,
    Lineage, MEMBERS_MAX, Members, REGION_BYTES, RelayName, Request, RequestError, RequestKind,
    RunId, Seq, SnapshotQuery, Snapshots, Submission, Tag, VolumeId, checksum, is_valid_range,
};
use damage::Damage;
pub use damage::{DamageStatus, Mismatch, Outcome};
use healing::Healing;
use inspection::Inspection;
use link::{Link, LinkState};
pub use membership::{MemberChange, MemberError};
pub use notice::{Basis, Cause, Notice};
pub use query::Links;
pub use reads::READS_MAX;
use reads::{Asked, Held, Reads};
use reconciliation::Reconciliation;
use recovery::History;
use reservations::Confirmation;
use restore::Restore;
pub use rollback::Floor;
use snapshots::NextTable;
use space::Shortage;
pub use status::{RelayStatus, RepairStatus, ReplicaState, ReplicaStatus, VolumeState};
pub use swaps::CompareAndWrite;
use swaps::{SWAPS_MAX, Swap};
use transfer::Transfer;
pub use verification::Pass;
use verification::Verification;
use window::{Change, Entry, Window};
use zeroing::LongZeroing;

/// One more than the members, for a replica that is to replace one.
pub const LINKS_MAX: usize = MEMBERS_MAX + 1;

/// The most that waits to be zeroed by the majority. On a disk that has to write the zeros, later
/// writes wait behind it.
const ZEROING_BYTES_MAX: u64 = 256 << 20;

type PerLink<T> = ArrayVec<T, LINKS_MAX>;

#[derive(Clone, Debug)]
pub struct RelayConfig {
    pub volume: VolumeId,
    /// The volume's geometry. The size may be out of date. The relay takes a larger one from any
    /// replica.
    pub geometry: Geometry,
    /// Links are numbered from 0. Which of them lead to members, the replicas say.
    pub link_count: usize,
    pub name: RelayName,
    pub run: RunId,
    pub last_served: Epoch,
    /// What the members had reached when this relay last had their reports.
    pub floors: Vec<Floor>,
    pub takeover: bool,
    pub durability: Durability,
    pub no_quorum_timeout: Option<Duration>,
    /// How long a majority that lost power waits for the other members.
    pub recovery_grace: Duration,
    /// Bytes a second.
    pub repair_rate: u64,
    /// The most writes that are kept for replicas that have not applied them yet.
    pub window_writes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Collecting promises, until they are enough to choose a source.
    Gathering {
        grace_ends: Option<Instant>,
    },
    /// Some link has the epoch's whole history. The relay serves while a majority is current.
    Leading,
    Fenced,
}

#[derive(Debug)]
pub struct Relay<P> {
    config: RelayConfig,
    phase: Phase,
    links: PerLink<Link<P>>,
    now: Instant,

    epoch: Epoch,
    highest_seen: Epoch,
    last_served: Epoch,
    has_served: bool,
    /// The size in the last epoch that it served, which a majority has therefore stored.
    served_bytes: u64,
    renew_at: Option<Instant>,
    /// A minority has promised more to a run of this name, which is likely dead. So the renewal need
    /// not wait for a majority.
    may_renew_alone: bool,
    /// When a source first failed since the relay last served. The grace runs from then, or one
    /// that keeps coming back with the highest rank would be chosen for ever.
    source_failed_at: Option<Instant>,
    accepts_loss: bool,
    history: History,
    lineage: Lineage,
    /// When it last chose a source.
    led_at: Instant,

    members: Members,
    members_changed_at: Seq,
    member_ticket: Option<Tag>,
    snapshots: Arc<Snapshots>,
    next_table: Option<NextTable>,
    /// The image is not writable by either of those, or is reserved.
    is_restricted: bool,
    /// Those two differ in their reservations.
    is_reserving: bool,
    restore: Option<Box<Restore<P>>>,
    transfers: Vec<Transfer<P>>,
    healing: Healing,

    window: Window<P>,
    /// The epoch that the window's numbers count in.
    window_epoch: Epoch,
    /// The writes of this run that came before those.
    earlier_writes: u64,
    /// The last of the writes that the epoch began with.
    carried_over: Seq,
    /// A majority has applied the stream up to here.
    acknowledged: Seq,
    /// A majority has made the stream durable up to here. `None` until one holds the epoch.
    durable: Option<Seq>,
    /// In the zeroings beyond `acknowledged`.
    zeroing_bytes: u64,
    long_zeroing: Option<LongZeroing>,
    /// What a majority of the replicas allows to be in flight.
    allowance: u64,
    /// The last write that somebody wants durable.
    flush_to: Seq,
    flush_waiters: VecDeque<(Seq, Waiter)>,
    reads: Reads<P>,
    confirmations: VecDeque<Confirmation>,
    swaps: Vec<Swap<P>>,
    completions: VecDeque<Completion<P>>,
    /// Submitted and not yet handed back. Bounding it bounds the queues above.
    tickets_out: usize,
    last_submitted: Instant,
    /// For longer than the window keeps a write, since a replica may make it durable later.
    arrivals: Arrivals,
    /// The answer that is being handled.
    decider: Option<Decider>,

    /// There is work in the background: a repair, a walk, an inspection or a question about space.
    has_steps: bool,
    verification: Option<Box<Verification>>,
    reconciliation: Option<Box<Reconciliation>>,
    inspections: VecDeque<Inspection<P>>,
    /// An inspection has a chunk's buffer, or is about to take one.
    is_fetching: bool,
    damage: Damage,
    /// The status is to show them at the next heartbeat.
    has_findings: bool,
    shortage: Option<Box<Shortage>>,
    /// For a moment, so that a chunk that is written without pause can be mended.
    is_holding_writes: bool,
    last_repaired: usize,
    next_step_id: u32,
    next_chunk_at: Instant,

    is_full: bool,
    is_contended: bool,
    next_check: Instant,
    without_majority_since: Option<Instant>,
    failing: Option<RequestError>,
    notices: VecDeque<Notice>,
    status_changed: bool,
}

/// See [`Relay::visit_queues`].
pub trait QueueVisitor {
    fn visit<T>(queue: &mut VecDeque<T>);
}

impl<P: AsRef<[u8]>> Relay<P> {
    pub fn new(config: RelayConfig, now: Instant) -> Self {
        assert!((1..=LINKS_MAX).contains(&config.link_count));
        let tickets_max = config.window_writes + READS_MAX;
        Self {
            phase: Phase::Gathering { grace_ends: None },
            links: (0..config.link_count).map(|_| Link::new()).collect(),
            now,
            epoch: Epoch(config.last_served.0.saturating_add(1)),
            highest_seen: Epoch(0),
            last_served: config.last_served,
            has_served: false,
            served_bytes: config.geometry.size_bytes,
            renew_at: None,
            may_renew_alone: false,
            source_failed_at: None,
            accepts_loss: false,
            history: History::default(),
            lineage: Lineage::default(),
            led_at: now,
            members: Members::new(),
            members_changed_at: Seq(0),
            member_ticket: None,
            snapshots: Arc::default(),
            next_table: None,
            is_restricted: false,
            is_reserving: false,
            restore: None,
            transfers: Vec::new(),
            healing: Healing::default(),
            window: Window::new(config.window_writes),
            window_epoch: Epoch(0),
            earlier_writes: 0,
            carried_over: Seq(0),
            acknowledged: Seq(0),
            durable: None,
            zeroing_bytes: 0,
            long_zeroing: None,
            allowance: u64::MAX,
            flush_to: Seq(0),
            flush_waiters: VecDeque::with_capacity(tickets_max),
            reads: Reads::new(),
            confirmations: VecDeque::with_capacity(tickets_max),
            swaps: Vec::with_capacity(SWAPS_MAX),
            completions: VecDeque::with_capacity(tickets_max),
            tickets_out: 0,
            last_submitted: Instant(0),
            arrivals: Arrivals::new(),
            decider: None,
            has_steps: false,
            verification: None,
            reconciliation: None,
            inspections: VecDeque::new(),
            is_fetching: false,
            damage: Damage::default(),
            has_findings: false,
            shortage: None,
            is_holding_writes: false,
            last_repaired: 0,
            next_step_id: 0,
            next_chunk_at: now,
            is_full: false,
            is_contended: false,
            next_check: now.next_multiple_of(HEARTBEAT),
            without_majority_since: None,
            failing: Some(RequestError::NoQuorum),
            notices: VecDeque::new(),
            status_changed: true,
            config,
        }
    }

    pub fn size_bytes(&self) -> u64 {
        self.config.geometry.size_bytes
    }

    /// The error that every request gets at present. The caller answers with it and submits none.
    /// There is one until the relay first serves: a request that waited for a takeover may have
    /// been sent to the old relay too.
    pub fn failure(&self) -> Option<RequestError> {
        self.failing
    }

    pub fn has_room_for_flush(&self) -> bool {
        self.tickets_out < self.config.window_writes + READS_MAX
    }

    /// For a write or a zeroing.
    pub fn has_room_for_write(&self) -> bool {
        self.has_room_for_flush()
            && self.window.has_room()
            && !self.is_at_allowance()
            && !self.is_holding_writes
            && !self.is_reserving
            && self.zeroing_bytes < ZEROING_BYTES_MAX
            && self.long_zeroing.is_none()
    }

    pub fn has_room_for_read(&self) -> bool {
        self.has_room_for_flush() && self.reads.has_room() && !self.is_reserving
    }

    /// For a client that cannot register for a reservation.
    ///
    /// # Panics
    /// If there is no room, there is a [`failure`](Self::failure), or the range is invalid.
    #[inline]
    pub fn submit(&mut self, tag: Tag, request: Request<P>) {
        self.submit_as(None, tag, request)
    }

    /// As [`submit`](Self::submit), for an NVMe host too.
    #[inline]
    pub fn submit_as(&mut self, host: Option<HostId>, tag: Tag, request: Request<P>) {
        if self.is_restricted {
            self.submit_restricted(host, tag, request)
        } else {
            self.submit_in_any_mode(host, tag, request)
        }
    }

    fn submit_in_any_mode(&mut self, host: Option<HostId>, tag: Tag, request: Request<P>) {
        assert!(self.has_room_for_flush() && self.failing.is_none());
        self.tickets_out += 1;
        self.last_submitted = self.now;
        let size_bytes = self.size_bytes();
        match request {
            Request::Write { offset, payload, fua } => {
                let length = payload.as_ref().len().try_into().unwrap_or(u32::MAX);
                assert!(is_valid_range(offset, length, CHUNK_BYTES, size_bytes));
                let change = Change::Write { checksum: checksum(payload.as_ref()), payload };
                self.append(tag, offset, length, change, fua);
            }
            Request::Zero { offset, length, punch, fua } => {
                assert!(is_valid_range(offset, length, REGION_BYTES, size_bytes));
                if self.is_long_zeroing(length) {
                    return self.start_long_zeroing(host, tag, offset, length, punch, fua);
                }
                if punch && self.shortage.is_some() {
                    self.note_punch(offset, length);
                }
                self.zeroing_bytes += u64::from(length);
                self.append(tag, offset, length, Change::Zero { punch }, fua);
            }
            Request::Read { offset, length, reservation } => {
                assert!(is_valid_range(offset, length, CHUNK_BYTES, size_bytes));
                self.start_read(tag, offset, length, Asked::Data, Held::Buffer(reservation));
            }
            Request::Map { offset, length, reservation } => {
                assert!(is_valid_range(offset, length, REGION_BYTES, size_bytes));
                self.start_read(tag, offset, length, Asked::Map, Held::Buffer(reservation));
            }
            Request::Snapshot { query, offset, length, reservation } => {
                self.start_query(tag, query, offset, length, Held::Buffer(reservation));
            }
            Request::Compare { snapshot, offset, expected } => {
                let length = expected.as_ref().len().try_into().unwrap_or(u32::MAX);
                assert!(is_valid_range(offset, length, CHUNK_BYTES, size_bytes));
                let held = Held::Expected { bytes: expected, is_equal: false };
                match snapshot {
                    Some(id) => {
                        self.start_query(tag, SnapshotQuery::Data(id), offset, length, held)
                    }
                    None => self.start_read(tag, offset, length, Asked::Data, held),
                }
            }
            // It covers only the writes that have been answered.
            Request::Flush if self.config.durability == Durability::Always => {
                let waiter = self.waiter(tag, RequestKind::Flush, 0, 0);
                self.completions.push_back(waiter.completion(Ok(None), None));
            }
            Request::Flush => self.answer_when_durable(self.waiter(tag, RequestKind::Flush, 0, 0)),
        }
    }

    fn waiter(&self, tag: Tag, kind: RequestKind, offset: u64, length: u32) -> Waiter {
        Waiter { tag, submission: Submission { kind, offset, length, at: self.now } }
    }

    fn append(&mut self, tag: Tag, offset: u64, length: u32, change: Change<P>, fua: bool) {
        let fua = fua || self.config.durability == Durability::Always;
        if self.has_steps || !self.damage.is_empty() {
            self.note_overwrite(offset, length);
        }
        let waiter = self.waiter(tag, RequestKind::Write, offset, length);
        self.window.push(Entry {
            offset,
            length,
            change,
            fua,
            flush: false,
            is_given_up: false,
            keeps_blocks: self.snapshots.newest().is_some() || self.next_table.is_some(),
            waiter: (!fua).then_some(waiter),
            submitted: self.now,
        });
        self.arrivals.note(self.window.head(), self.now);
        if fua {
            self.answer_when_durable(waiter);
        }
    }

    fn answer_when_durable(&mut self, waiter: Waiter) {
        if Some(self.window.head()) <= self.durable {
            self.completions.push_back(waiter.completion(Ok(None), None));
        } else {
            self.flush_everything();
            self.flush_waiters.push_back((self.flush_to, waiter));
        }
    }

    /// Asks every replica to make all that was submitted durable.
    pub fn flush_everything(&mut self) {
        self.flush_to = self.window.head();
        if let Some(entry) = self.window.get_mut(self.flush_to) {
            entry.flush = true;
        }
    }

    /// Act on these before the completions.
    pub fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    pub fn poll_completion(&mut self) -> Option<Completion<P>> {
        loop {
            let completion = self.completions.pop_front()?;
            self.tickets_out -= 1;
            if !completion.tag.is_reserved() {
                return Some(completion);
            }
            self.handle_own_completion(completion);
        }
    }

    /// How many writes the whole replicas have yet to apply, plus how many to make durable, plus
    /// how many of them have yet to learn what is durable.
    pub fn backlog(&self) -> u64 {
        let head = self.window.head().0;
        let behind = |link: &Link<P>| {
            (head - link.applied.0) + (head - link.durable.0) + u64::from(link.has_news)
        };
        self.links.iter().filter(|link| link.is_whole()).map(behind).sum()
    }

    /// For each link, how many of this run's writes it is not known to have.
    pub fn lags(&self) -> impl Iterator<Item = u64> {
        self.links
            .iter()
            .map(|link| self.earlier_writes + self.window.head().0 - self.writes_held_by(link))
    }

    fn writes_held_by(&self, link: &Link<P>) -> u64 {
        if link.is_current() { self.earlier_writes + link.applied.0 } else { link.writes_held }
    }

    /// Whether it will have nothing to do until a message, a request or its deadline comes.
    pub fn is_quiet(&self) -> bool {
        self.tickets_out == 0
            && self.window.len() == 0
            && !self.has_steps
            && !self.status_changed
            && self.links.iter().all(|link| link.is_current() || !link.is_connected())
    }

    /// Lends out the large queues, which in time touch all their room. Their values must stay.
    pub fn visit_queues<V: QueueVisitor>(&mut self) {
        self.window.queues().into_iter().for_each(V::visit);
        V::visit(&mut self.flush_waiters);
        V::visit(&mut self.confirmations);
        V::visit(&mut self.completions);
    }

    /// How many acknowledged writes are not known to be durable on a majority.
    pub fn unflushed_writes(&self) -> u64 {
        self.acknowledged.0.saturating_sub(self.durable.unwrap_or_default().0)
    }

    /// Call before anything else in a turn, and no later than [`deadline`](Self::deadline).
    pub fn handle_time(&mut self, now: Instant) {
        let before = std::mem::replace(&mut self.now, now);
        if self.has_pauses() {
            self.weigh_pause(now.since(before));
        }
        if self.reads.next_hedge().is_some_and(|due| due <= now) {
            self.hedge_late_reads();
        }
        if self.next_check <= now {
            self.check_links();
        }
        if self.review_deadline(before).is_some_and(|due| due <= now) {
            let may_renew =
                self.has_majority() || (self.may_renew_alone && self.phase != Phase::Fenced);
            if self.renew_at.take_if(|due| *due <= now).is_some() && may_renew {
                self.gather();
            }
            self.review();
        }
    }

    pub fn deadline(&self) -> Instant {
        let others = [
            self.needs_check().then_some(self.next_check),
            self.reads.next_hedge(),
            self.review_deadline(self.now),
            self.pause_deadline(),
            self.has_steps.then(|| self.background_deadline()).flatten(),
        ];
        others.into_iter().flatten().min().unwrap_or(Instant(u64::MAX))
    }

    /// A grace that had ended by `reviewed` is no deadline, though the relay may still be waiting.
    fn review_deadline(&self, reviewed: Instant) -> Option<Instant> {
        let grace_ends =
            if let Phase::Gathering { grace_ends } = self.phase { grace_ends } else { None };
        let grace_ends = grace_ends.filter(|&end| end > reviewed);
        let gives_up = self.gives_up_at().filter(|_| self.failing.is_none());
        [grace_ends, gives_up, self.renew_at].into_iter().flatten().min()
    }

    fn gives_up_at(&self) -> Option<Instant> {
        Some(self.without_majority_since? + self.config.no_quorum_timeout?)
    }

    /// Draws the consequences of a change in any link's state.
    #[cold]
    #[inline(never)]
    fn review(&mut self) {
        if self.phase == Phase::Leading && self.count(Link::is_whole) == 0 {
            // A live run of its own name may be what has taken the links, and is not outbid unasked.
            if self.may_renew_alone { self.gather_above(self.epoch) } else { self.gather() }
        }
        if matches!(self.phase, Phase::Gathering { .. }) {
            self.lead_if_safe();
        }
        if self.has_majority() && self.last_served < self.epoch {
            (self.last_served, self.has_served) = (self.epoch, true);
            self.served_bytes = self.size_bytes();
            self.history.note_served(self.epoch);
            self.source_failed_at = None;
        }
        self.tally();
        if self.phase == Phase::Leading {
            self.place_links();
        }
        self.review_space();
        self.note_steps();

        // A majority that fails the same write in every epoch is not back.
        if !self.has_working_majority() {
            self.without_majority_since.get_or_insert(self.now);
        } else if self.acknowledged >= self.carried_over {
            self.without_majority_since = None;
        }
        self.failing = if self.phase == Phase::Fenced {
            Some(RequestError::Fenced)
        } else if !self.has_served || self.gives_up_at().is_some_and(|due| due <= self.now) {
            Some(RequestError::NoQuorum)
        } else {
            None
        };
        if let Some(error) = self.failing {
            self.fail_waiting(error);
        }
        self.status_changed = true;
    }
}
