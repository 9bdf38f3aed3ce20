//! What the relay knows about one replica.

use std::collections::VecDeque;

use super::damage::Tally;
use super::health::Health;
use super::pace::Pace;
use super::repair::Repair;
use super::verdict::Age;
use super::{Cause, Links, READS_MAX};
use crate::wire::Report;
use crate::{Epoch, Instant, ReplicaCondition, ReplicaId, Seq};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum LinkState {
    Down,
    PromiseDue,
    PromiseSent,
    /// Has promised, and waits for a source.
    Reported(Box<Report>),
    /// The epoch's source, while what a crash has left in doubt is being settled.
    Reconciling,
    /// Answers questions about its image meanwhile, and is repaired afterwards.
    Consulted,
    /// Gets the stream, but neither votes nor serves reads.
    Repairing,
    /// Holds everything, and is to make that durable.
    JoinDue {
        is_source: bool,
    },
    JoinSent,
    Current,
}

#[derive(Debug)]
pub(super) struct Link<P> {
    pub state: LinkState,
    /// Who answered there last. No two connected links have the same.
    pub replica: Option<ReplicaId>,
    /// Whether that is one of the members, and so counts.
    pub is_member: bool,
    /// To be repaired though it is no member, so that it can become one.
    pub is_candidate: bool,
    /// What it has promised another relay, if that made it refuse this one.
    pub claimed_in: Option<Epoch>,
    /// Why the relay hung up, until the replica follows the stream again.
    pub dismissal: Option<Cause>,
    pub health: Health,
    pub repair: Option<Box<Repair<P>>>,
    pub repair_bytes: u64,
    pub tally: Tally,
    pub condition: ReplicaCondition,
    /// The replica has reported less than it once voted for, and has not been current since.
    pub went_back: bool,
    /// When it last reported: whether it had anything of snapshots, and whether it had lost them.
    pub has_snapshots: bool,
    pub has_lost_snapshots: bool,
    /// How far its image could be believed when it last reported.
    pub age: Age,
    /// It may have begun a write that the source of the last reconciliation lacked.
    pub may_be_ahead: bool,
    /// How many of this run's writes it had when it was last current.
    pub writes_held: u64,

    pub is_begin_due: bool,
    pub began_at: Seq,
    pub sent: Seq,
    pub applied: Seq,
    /// When that last rose.
    pub applied_at: Instant,
    pub durable: Seq,
    pub flush_sent: Seq,
    /// What it has been told that a majority has made durable.
    pub committed: Option<Seq>,
    /// A verification that it is to be told of, by its count of changes.
    pub verified_due: Option<u32>,
    /// The links that have joined the epoch since its terms were sent.
    pub joins_due: Links,
    /// Any of those three is to be sent.
    pub has_news: bool,
    /// The replica gets a probe if no other message carries this round.
    pub round_wanted: u64,
    pub round_sent: u64,
    pub round_answered: u64,

    pub reads_queued: VecDeque<u64>,
    pub reads_unanswered: usize,
    pub pace: Pace,
    /// Another replica has overtaken it with a read or a probe. Until then it gets none that others can take.
    pub shunned_until: Instant,
}

impl<P> Link<P> {
    pub(super) fn new() -> Self {
        Self {
            state: LinkState::Down,
            replica: None,
            is_member: false,
            is_candidate: false,
            claimed_in: None,
            dismissal: None,
            health: Health::default(),
            repair: None,
            repair_bytes: 0,
            tally: Tally::default(),
            condition: ReplicaCondition::default(),
            went_back: false,
            has_snapshots: false,
            has_lost_snapshots: false,
            may_be_ahead: true,
            age: Age::Old,
            writes_held: 0,
            is_begin_due: false,
            began_at: Seq(0),
            sent: Seq(0),
            applied: Seq(0),
            applied_at: Instant(0),
            durable: Seq(0),
            flush_sent: Seq(0),
            committed: None,
            joins_due: Links::default(),
            verified_due: None,
            has_news: false,
            round_wanted: 0,
            round_sent: 0,
            round_answered: 0,
            reads_queued: VecDeque::with_capacity(READS_MAX),
            reads_unanswered: 0,
            pace: Pace::default(),
            shunned_until: Instant(0),
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        !matches!(self.state, LinkState::Down)
    }

    pub(super) fn report(&self) -> Option<&Report> {
        if let LinkState::Reported(report) = &self.state { Some(report) } else { None }
    }

    /// The window keeps what such a link has not applied.
    pub(super) fn is_following(&self) -> bool {
        matches!(self.state, LinkState::Consulted | LinkState::Repairing) || self.is_whole()
    }

    /// Has the epoch's whole history, or will have from the window alone.
    pub(super) fn is_whole(&self) -> bool {
        matches!(
            self.state,
            LinkState::Reconciling
                | LinkState::JoinDue { .. }
                | LinkState::JoinSent
                | LinkState::Current
        )
    }

    pub(super) fn is_current(&self) -> bool {
        matches!(self.state, LinkState::Current)
    }

    pub(super) fn votes(&self) -> bool {
        self.is_member && self.is_current()
    }

    /// Prepares to stream everything after `position`.
    pub(super) fn follow(&mut self, state: LinkState, position: Seq) {
        self.state = state;
        self.dismissal = None;
        self.is_begin_due = true;
        self.condition = ReplicaCondition::default();
        self.began_at = position;
        self.sent = position;
        self.applied = position;
        self.durable = Seq(0);
        self.flush_sent = Seq(0);
        self.round_answered = 0;
    }

    /// From here on the link, which has this number, needs no source.
    pub(super) fn end_repair(&mut self, number: usize) {
        self.state = LinkState::JoinDue { is_source: false };
        self.repair.iter_mut().for_each(|repair| repair.source = number);
    }

    /// Forgets the stream, and all that was asked in it.
    pub(super) fn leave(&mut self, state: LinkState) {
        self.state = state;
        self.repair = None;
        (self.committed, self.verified_due, self.has_news) = (None, None, false);
        self.joins_due = Links::default();
        self.health.restart();
        self.reads_queued.clear();
        self.reads_unanswered = 0;
    }
}
