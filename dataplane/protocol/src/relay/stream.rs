//! One link's traffic: what to send next, and what each answer means.

use super::{Cause, Change, LinkState, Notice, Relay};
use crate::wire::{Envelope, Message};
use crate::{
    Body, Decider, FaultKind, Header, Instant, Path, Progress, Promise, ReplicaCondition, Seq,
    Spent, Terms, Violation,
};

impl<P: AsRef<[u8]>> Relay<P> {
    /// Offers the link's outgoing messages to `send`, until it returns false.
    #[inline]
    pub fn transmit(&mut self, link: usize, send: impl FnMut(&Header, Body<'_, P>) -> bool) {
        if !self.has_been_sent_all(link) {
            self.send_what_is_due(link, send);
        }
    }

    /// The usual case, which a polling core asks about in every turn.
    #[inline]
    fn has_been_sent_all(&self, link: usize) -> bool {
        let link = &self.links[link];
        link.sent == self.window.head()
            && link.is_current()
            && !self.has_steps
            && !link.has_news
            && link.reads_queued.is_empty()
            && link.flush_sent >= self.flush_to
            && link.round_sent >= link.round_wanted
    }

    #[inline(never)]
    fn send_what_is_due(
        &mut self,
        link: usize,
        mut send: impl FnMut(&Header, Body<'_, P>) -> bool,
    ) {
        let envelope = Envelope::new(self.epoch, self.reads.round());
        if self.links[link].is_following() {
            let mut has_sent = false;
            self.stream(link, envelope, &mut |header: &Header, body: Body<'_, P>| {
                let was_taken = send(header, body);
                has_sent |= was_taken;
                was_taken
            });
            let state = &self.links[link];
            if !has_sent && state.votes() && state.round_sent < state.round_wanted {
                has_sent = Message::Probe.send(envelope, &mut send);
            }
            if has_sent {
                self.links[link].round_sent = self.reads.spend_round();
            }
        } else if self.links[link].state == LinkState::PromiseDue {
            let message = Message::Promise {
                promise: Promise {
                    epoch: self.epoch,
                    name: self.config.name,
                    run: self.config.run,
                },
                last_served: self.last_served,
                // A takeover is one act, not a standing right.
                takeover: self.config.takeover && !self.has_served,
                size_bytes: self.size_bytes(),
            };
            if message.send(envelope, &mut send) {
                self.links[link].state = LinkState::PromiseSent;
            }
        }
    }

    /// The last write that may be sent. None is until a majority holds the epoch, so that a source
    /// with a full disk can still hand on what it has.
    pub(super) fn stream_end(&self) -> Seq {
        if self.durable.is_some() { self.window.head() } else { Seq(0) }
    }

    /// Returns when there is no room, or nothing more to send.
    fn stream(
        &mut self,
        link: usize,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) {
        let state = &mut self.links[link];
        if state.is_begin_due && !(Message::Begin { position: state.sent }).send(envelope, send) {
            return;
        }
        state.is_begin_due = false;
        if state.has_news && !self.send_news(link, envelope, send) {
            return;
        }
        while (!self.has_steps
            || (self.send_due_queries(link, envelope, send)
                && self.send_due_transfers(link, envelope, send)
                && self.send_due_steps(link, envelope, send)))
            && self.send_due_reads(link, envelope, send)
            && self.send_due_sync(link, envelope, send)
            && self.send_entry(link, envelope, send)
        {}
    }

    #[cold]
    #[inline(never)]
    fn send_news(
        &mut self,
        link: usize,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        for other in self.links[link].joins_due.iter() {
            let member = self.links[other].replica.filter(|_| self.links[other].is_current());
            if member.is_some_and(|member| !Message::Joined { member }.send(envelope, send)) {
                return false;
            }
            self.links[link].joins_due.remove(other);
        }
        let link = &mut self.links[link];
        if let Some(seq) = self.durable.filter(|_| link.committed < self.durable) {
            if !(Message::Committed { seq }).send(envelope, send) {
                return false;
            }
            link.committed = Some(seq);
        }
        link.verified_due
            .take_if(|&mut changes| Message::Verified { changes }.send(envelope, send));
        link.has_news = link.verified_due.is_some();
        !link.has_news
    }

    fn send_due_sync(
        &mut self,
        link: usize,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        let link = &mut self.links[link];
        match link.state {
            // A flush that came after its write had left needs a message of its own.
            LinkState::Current if link.flush_sent < self.flush_to && self.flush_to <= link.sent => {
                if !(Message::Flush { seq: self.flush_to }).send(envelope, send) {
                    return false;
                }
                link.flush_sent = self.flush_to;
            }
            // The list must be the one at the rank that it is stored with.
            LinkState::JoinDue { is_source } if link.sent >= self.members_changed_at => {
                let mut terms = Terms {
                    members: self.members.clone(),
                    durability: self.config.durability,
                    lineage: self.lineage.clone(),
                    is_source,
                };
                terms.lineage.note_joined(link.replica.expect("it is connected"));
                if !Message::Join(Box::new(terms)).send(envelope, send) {
                    return false;
                }
                link.state = LinkState::JoinSent;
            }
            _ => {}
        }
        true
    }

    fn send_entry(
        &mut self,
        link: usize,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        let (end, link) = (self.stream_end(), &mut self.links[link]);
        let seq = link.sent.next();
        let Some(entry) = self.window.get(seq).filter(|_| seq <= end) else { return false };
        let (offset, length, flush) =
            (entry.offset, entry.length, entry.flush && link.is_current());
        let was_taken = match entry.change {
            Change::Write { ref payload, checksum } => {
                let header = Message::Write { seq, offset, flush }.header(envelope, checksum);
                send(&header, Body::Shared(payload))
            }
            Change::Zero { punch } => {
                Message::Zero { seq, offset, length, punch, flush }.send(envelope, send)
            }
            Change::Members(ref members) => {
                Message::Members { seq, members: members.clone() }.send(envelope, send)
            }
            Change::Snapshots(ref table) => {
                Message::Snapshots { seq, table: table.clone() }.send(envelope, send)
            }
        };
        if was_taken {
            link.sent = seq;
            if flush {
                link.flush_sent = seq;
            }
        }
        was_taken
    }

    /// `confirmed` is told when each write was submitted that the replica now confirms: as durable
    /// under `always`, and otherwise as applied.
    pub fn handle_message(
        &mut self,
        link: usize,
        header: &Header,
        payload: Option<P>,
        path: Path,
        confirmed: impl FnMut(Instant, Decider),
    ) {
        if !self.links[link].is_connected() {
            return;
        }
        if let Err(violation) = self.dispatch(link, header, payload, path, confirmed) {
            self.hang_up(link, Cause::Violation(violation));
            self.review();
        }
    }

    fn dispatch(
        &mut self,
        link: usize,
        header: &Header,
        payload: Option<P>,
        path: Path,
        confirmed: impl FnMut(Instant, Decider),
    ) -> Result<(), Violation> {
        let (envelope, message) =
            Message::decode(header, payload.as_ref().map_or(&[], P::as_ref), path)?;
        let state = &mut self.links[link];
        let is_of_stream = envelope.is_of(self.epoch) && state.is_following();
        let is_asked = state.state == LinkState::PromiseSent;
        match (message, payload) {
            (Message::Ack(progress, spent), _) if is_of_stream => {
                self.record_round(link, envelope)?;
                let result = self.handle_progress(link, progress, spent, confirmed);
                self.decider = None;
                result?;
            }
            (Message::Data { id, spent }, Some(data)) if is_of_stream => {
                state.health.has_answered = true;
                self.record_round(link, envelope)?;
                self.handle_data(link, id, data, spent)?;
                self.answer_reads();
            }
            (Message::Bad { id, offset, length, is_unsummed }, _) if is_of_stream => {
                state.health.has_answered = true;
                self.handle_bad_block(link, id, offset, length, is_unsummed)?;
                self.answer_reads();
            }
            (Message::Stepped { id, stamp, is_damaged }, payload) if is_of_stream => {
                state.health.has_answered = true;
                self.handle_answer(link, id, stamp, is_damaged, payload)?;
            }
            (Message::Condition(condition), _) if is_of_stream => {
                self.handle_condition(link, condition)
            }
            (Message::Fault(fault), _) => {
                if state.is_whole() && self.last_served < self.epoch {
                    self.source_failed_at.get_or_insert(self.now);
                }
                let (kind, was_voting) = (fault.kind, is_of_stream && self.links[link].votes());
                self.hang_up(link, Cause::Fault(fault));
                if let FaultKind::Unwritable(seq) = kind
                    && was_voting
                    && !self.has_majority()
                {
                    self.give_up_write(seq);
                }
                self.review();
            }
            (Message::Report(report), _)
                if is_asked && report.record.promise.epoch == self.epoch =>
            {
                if Some(report.record.replica) != state.replica {
                    return Err(Violation::NeverSent);
                }
                self.handle_report(link, report);
            }
            (Message::Refusal(refusal), _) if is_asked && envelope.is_of(self.epoch) => {
                self.handle_refusal(link, refusal);
            }
            // What is left of an older stream, or of a promise that this relay has since outbid.
            _ if is_asked || state.state == LinkState::PromiseDue => {}
            (message, _) => return Err(message.unexpected()),
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn handle_condition(&mut self, link: usize, condition: ReplicaCondition) {
        let before = std::mem::replace(&mut self.links[link].condition, condition);
        // Fewer may mean that it can read a block again which the others lack.
        if condition.lost_snapshot_blocks != before.lost_snapshot_blocks {
            if self.links[link].is_current() {
                self.links[link].tally.bad_blocks +=
                    condition.lost_snapshot_blocks.saturating_sub(before.lost_snapshot_blocks);
            }
            self.heal_if_needed();
        }
        // Space changes all the time, and is no part of the status.
        if (ReplicaCondition { space: condition.space, ..before }) != condition {
            self.shortage.iter_mut().for_each(|shortage| shortage.forget_answers());
            self.review();
        }
    }

    fn record_round(&mut self, link: usize, envelope: Envelope) -> Result<(), Violation> {
        let link = &mut self.links[link];
        let behind = (link.round_sent as u32).wrapping_sub(envelope.round);
        link.round_answered =
            link.round_sent.checked_sub(behind.into()).ok_or(Violation::NeverSent)?;
        Ok(())
    }

    fn handle_progress(
        &mut self,
        index: usize,
        progress @ Progress { applied, durable }: Progress,
        spent: Spent,
        mut confirmed: impl FnMut(Instant, Decider),
    ) -> Result<(), Violation> {
        let link = &mut self.links[index];
        let has_joined = link.state == LinkState::JoinSent && durable.is_some();
        if !(link.applied..=link.sent).contains(&applied)
            || durable > Some(applied)
            || durable.is_some() != (has_joined || link.is_current())
        {
            return Err(Violation::NeverSent);
        }
        let before =
            Progress { applied: link.applied, durable: link.is_current().then_some(link.durable) };
        let arrival = |seq| self.arrivals.of(seq, self.window.head());
        let decider =
            Decider { link: index, spent, submitted: arrival(progress.timed_since(Some(before))) };
        let [first, last] = [before, progress].map(|it| it.confirmed(self.config.durability).0);
        (first..last).for_each(|seq| confirmed(arrival(Seq(seq + 1)), decider));
        self.decider = Some(decider);
        if std::mem::replace(&mut link.applied, applied) < applied {
            link.applied_at = self.now;
        }
        link.durable = durable.unwrap_or(Seq(0));
        if has_joined {
            (link.state, link.went_back, link.has_lost_snapshots) =
                (LinkState::Current, false, false);
            if let Some(repair) = link.repair.take() {
                self.notices.push_back(Notice::Repaired {
                    link: index,
                    hashed: repair.hashed,
                    copied: repair.copied,
                    took_sums: repair.takes_sums(),
                });
            }
            self.announce_join(index);
            self.pursue_reads();
            // It may have what the others lack.
            self.damage.outdate(0..u64::MAX);
            self.review_damage();
            self.heal_if_needed();
            self.review();
        } else if self.acknowledged < self.carried_over {
            // The majority counts as back once it has these.
            self.review();
        } else {
            self.tally();
        }
        Ok(())
    }
}
