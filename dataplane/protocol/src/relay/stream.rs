//! One link's traffic: what to send next, and what each answer means.

use super::{Change, LinkState, Phase, Relay};
use crate::wire::{Envelope, Message};
use crate::{Body, Fault, FaultKind, Header, Promise, Seq, Violation};

impl<P: AsRef<[u8]>> Relay<P> {
    /// Offers the link's outgoing messages to `send`, until it returns false.
    pub fn transmit(&mut self, link: usize, mut send: impl FnMut(&Header, Body<'_, P>) -> bool) {
        let envelope = Envelope::new(self.epoch, self.reads.round());
        match self.links[link].state {
            LinkState::Streaming => self.stream(link, envelope, &mut send),
            LinkState::PromiseDue => {
                let is_starting = self.phase == Phase::Starting;
                let (name, run) = (self.config.name, self.config.run);
                let message = Message::Promise {
                    promise: Promise { epoch: self.epoch, name, run },
                    last_served: if is_starting { self.config.last_served } else { self.epoch },
                    // A takeover is one act, not a standing right.
                    takeover: is_starting && self.config.takeover,
                };
                if message.send(envelope, &mut send) {
                    self.links[link].state = LinkState::PromiseSent;
                }
            }
            LinkState::BeginDue => {
                let (position, durability) = (self.links[link].sent, self.config.durability);
                if (Message::Begin { position, durability }).send(envelope, &mut send) {
                    self.links[link].state = LinkState::BeginSent;
                    self.note_sent(link);
                }
            }
            _ => {}
        }
    }

    pub(super) fn note_sent(&mut self, link: usize) {
        self.links[link].round_sent = self.reads.spend_round();
    }

    fn stream(
        &mut self,
        link: usize,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) {
        loop {
            if !self.send_due_reads(link, envelope, send) {
                return;
            }
            // A flush that came after its write had left needs a message of its own.
            let state = &mut self.links[link];
            if state.flush_sent < self.flush_to && self.flush_to <= state.sent {
                if !(Message::Flush { seq: self.flush_to }).send(envelope, send) {
                    return;
                }
                state.flush_sent = self.flush_to;
                self.note_sent(link);
            }
            let seq = self.links[link].sent.next();
            if seq > self.window.head() {
                break;
            }
            if !self.send_entry(link, seq, envelope, send) {
                return;
            }
        }
        if self.links[link].round_sent < self.reads.round() && Message::Probe.send(envelope, send) {
            self.note_sent(link);
        }
    }

    fn send_entry(
        &mut self,
        link: usize,
        seq: Seq,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        let entry = self.window.get(seq).expect("the window holds what a streaming replica lacks");
        let (offset, length, flush) = (entry.offset, entry.length, entry.flush);
        let taken = match entry.change {
            Change::Write { ref payload, checksum } => {
                let header = Message::Write { seq, offset, flush }.header(envelope, checksum);
                send(&header, Body::Shared(payload))
            }
            Change::Zero { punch } => {
                Message::Zero { seq, offset, length, punch, flush }.send(envelope, send)
            }
        };
        if taken {
            let state = &mut self.links[link];
            state.sent = seq;
            if flush {
                state.flush_sent = seq;
            }
            if seq <= state.joined_at && matches!(entry.change, Change::Write { .. }) {
                state.repair_bytes += u64::from(length);
            }
            self.note_sent(link);
        }
        taken
    }

    /// After an error, close the connection and call `handle_disconnect`.
    pub fn handle_message(
        &mut self,
        link: usize,
        header: &Header,
        payload: Option<P>,
    ) -> Result<(), Fault> {
        match self.dispatch(link, header, payload) {
            Ok(None) => Ok(()),
            Ok(Some(fault)) => {
                self.links[link].is_full = fault.kind == FaultKind::Full;
                Err(fault)
            }
            Err(violation) => Err(Fault { kind: FaultKind::Protocol, text: violation.to_string() }),
        }
    }

    fn dispatch(
        &mut self,
        link: usize,
        header: &Header,
        payload: Option<P>,
    ) -> Result<Option<Fault>, Violation> {
        use LinkState::{BeginSent, Excluded, PromiseDue, PromiseSent, Streaming};

        let (envelope, message) = Message::decode(header, payload.as_ref().map_or(&[], P::as_ref))?;
        let is_current = envelope.is_of(self.epoch);
        match (&self.links[link].state, message, payload) {
            (_, Message::Fault(fault), _) => return Ok(Some(fault)),
            (Streaming | BeginSent, Message::Ack { applied, durable }, _) if is_current => {
                self.hear_round(link, envelope)?;
                self.handle_vote(link, applied, durable)?;
                self.tally();
            }
            (Streaming, Message::Data { id }, Some(data)) if is_current => {
                self.hear_round(link, envelope)?;
                self.handle_data(link, id, data)?;
                self.answer_reads();
            }
            (PromiseSent, Message::Report(report), _)
                if report.record.promise.epoch == self.epoch =>
            {
                self.handle_report(link, report);
            }
            (PromiseSent, Message::Refusal(refusal), _) if is_current => {
                self.handle_refusal(link, refusal);
            }
            // Answers to a promise that this relay has since outbid.
            (PromiseDue | PromiseSent, Message::Report(_) | Message::Refusal(_), _) => {}
            (Excluded(_), _, _) => {}
            (_, message, _) => return Err(message.unexpected()),
        }
        Ok(None)
    }

    fn hear_round(&mut self, link: usize, envelope: Envelope) -> Result<(), Violation> {
        let link = &mut self.links[link];
        let behind = (link.round_sent as u32).wrapping_sub(envelope.round);
        link.round_heard =
            link.round_sent.checked_sub(behind.into()).ok_or(Violation::NeverSent)?;
        Ok(())
    }

    fn handle_vote(&mut self, index: usize, applied: Seq, durable: Seq) -> Result<(), Violation> {
        let link = &mut self.links[index];
        if !(link.applied..=link.sent).contains(&applied) || durable > applied {
            return Err(Violation::NeverSent);
        }
        let has_joined = !link.is_streaming();
        let has_caught_up = link.applied < link.joined_at && link.joined_at <= applied;
        let has_found_space = link.is_full && applied > link.applied;
        link.applied = applied;
        link.durable = durable;
        if has_joined || has_caught_up || has_found_space {
            link.state = LinkState::Streaming;
            link.is_full &= !has_found_space;
            self.reroute_reads_without_replica();
            self.review();
        }
        Ok(())
    }
}
