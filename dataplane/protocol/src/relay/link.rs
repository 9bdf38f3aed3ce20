//! What the relay knows about one replica.

use std::collections::VecDeque;

use super::READS_MAX;
use crate::wire::Report;
use crate::{ReplicaId, Seq};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum LinkState {
    Down,
    PromiseDue,
    PromiseSent,
    /// Has promised, and waits for the other members to.
    Reported(Box<Report>),
    BeginDue,
    BeginSent,
    Streaming,
    /// Connected, but takes no part, for this reason.
    Excluded(String),
}

#[derive(Debug)]
pub(super) struct Link {
    pub state: LinkState,
    /// Fixed when the epoch begins, so that no other replica can vote in this one's place.
    pub replica: Option<ReplicaId>,
    /// The window keeps what this replica has not applied.
    pub holds_window: bool,
    /// Has promised itself to a newer relay.
    pub refuses: bool,
    /// Ran out of space, and has not applied a write since.
    pub is_full: bool,

    pub sent: Seq,
    pub applied: Seq,
    pub durable: Seq,
    pub flush_sent: Seq,
    /// The head of the stream when it joined. Before that its image may hold half a write.
    pub joined_at: Seq,
    pub repair_bytes: u64,
    pub round_sent: u64,
    pub round_heard: u64,

    pub reads_queued: VecDeque<u64>,
    pub reads_unanswered: usize,
    /// Let a read wait too long, and has not caught up since.
    pub is_late: bool,
}

impl Link {
    pub(super) fn new() -> Self {
        Self {
            state: LinkState::Down,
            replica: None,
            holds_window: false,
            refuses: false,
            is_full: false,
            sent: Seq(0),
            applied: Seq(0),
            durable: Seq(0),
            flush_sent: Seq(0),
            joined_at: Seq(0),
            repair_bytes: 0,
            round_sent: 0,
            round_heard: 0,
            reads_queued: VecDeque::with_capacity(READS_MAX),
            reads_unanswered: 0,
            is_late: false,
        }
    }

    pub(super) fn is_streaming(&self) -> bool {
        matches!(self.state, LinkState::Streaming)
    }

    /// Streaming, or told to begin.
    pub(super) fn is_in_stream(&self) -> bool {
        matches!(self.state, LinkState::BeginDue | LinkState::BeginSent | LinkState::Streaming)
    }

    /// Prepares to stream everything after `position`.
    pub(super) fn join(&mut self, position: Seq, head: Seq) {
        self.state = LinkState::BeginDue;
        self.holds_window = true;
        self.sent = position;
        self.applied = position;
        self.durable = Seq(0);
        self.flush_sent = Seq(0);
        self.joined_at = head;
        self.round_heard = 0;
        self.reads_queued.clear();
        self.reads_unanswered = 0;
        self.is_late = false;
    }

    pub(super) fn exclude(&mut self, reason: String) {
        self.state = LinkState::Excluded(reason);
        self.holds_window = false;
        self.is_full = false;
    }
}
