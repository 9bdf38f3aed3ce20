//! The replica's side: give promises, follow one relay's stream, and vote.

use crate::wire::{Envelope, Message, Refusal, Report, checksum};
use crate::{
    Body, CHUNK_BYTES, Durability, Epoch, Fault, FaultKind, Header, Operation, Promise,
    REGION_BYTES, Seq, Storage, Violation, is_valid_range,
};

/// Connections that one replica keeps at a time. One owns it; the others are asking to.
pub const SESSIONS_MAX: usize = 4;

#[derive(Debug, Default)]
enum Session {
    #[default]
    Open,
    /// Owes its relay this answer.
    Refusing(Envelope, Message),
    /// Has been told of a fault. Its input is ignored until its relay hangs up.
    Muted,
    /// Lost the replica to a newer session, and must be closed.
    Deposed,
}

/// Where the owning session stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    FinishingOldStream,
    StoringPromise,
    Reported,
    Beginning,
    Streaming,
}

/// The three things that an acknowledgement tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Vote {
    applied: Seq,
    durable: Seq,
    round: u32,
}

#[derive(Debug)]
pub struct Replica<S> {
    storage: S,
    /// The highest promise accepted. It reaches the disk before its relay hears of it.
    promise: Promise,
    sessions: [Session; SESSIONS_MAX],
    owner: Option<(usize, Stage)>,
    received: Seq,
    round: u32,
    last_vote: Option<Vote>,
}

impl<S: Storage> Replica<S> {
    pub fn new(storage: S) -> Self {
        Self {
            promise: storage.record().promise,
            storage,
            sessions: Default::default(),
            owner: None,
            received: Seq(0),
            round: 0,
            last_vote: None,
        }
    }

    pub fn storage(&self) -> &S {
        &self.storage
    }

    pub fn storage_mut(&mut self) -> &mut S {
        &mut self.storage
    }

    pub fn owner(&self) -> Option<usize> {
        self.owner.map(|(session, _)| session)
    }

    /// Whether the session's connection must be closed, because another has taken its place.
    pub fn is_deposed(&self, session: usize) -> bool {
        matches!(self.sessions[session], Session::Deposed)
    }

    /// Whether `handle_message` may be called. If not, messages wait in the connection.
    pub fn wants_input(&self, session: usize) -> bool {
        self.owner != Some((session, Stage::Streaming)) || self.storage.has_room()
    }

    /// Frees the session for a new connection. What it delivered is still carried out.
    pub fn handle_disconnect(&mut self, session: usize) {
        self.sessions[session] = Session::Open;
        self.owner.take_if(|(owner, _)| *owner == session);
    }

    /// An error is for the log. The relay gets it too, from `transmit`.
    pub fn handle_message(
        &mut self,
        session: usize,
        header: &Header,
        payload: Option<S::Payload>,
    ) -> Result<(), Violation> {
        if matches!(self.sessions[session], Session::Open) {
            self.dispatch(session, header, payload).inspect_err(|violation| {
                let fault = Fault { kind: FaultKind::Protocol, text: violation.to_string() };
                self.give_up(session, fault);
            })?;
        }
        Ok(())
    }

    fn give_up(&mut self, session: usize, fault: Fault) {
        self.handle_disconnect(session);
        self.sessions[session] = Session::Refusing(self.envelope(), Message::Fault(fault));
    }

    fn envelope(&self) -> Envelope {
        Envelope::new(self.promise.epoch, self.round.into())
    }

    fn dispatch(
        &mut self,
        session: usize,
        header: &Header,
        payload: Option<S::Payload>,
    ) -> Result<(), Violation> {
        let (envelope, message) =
            Message::decode(header, payload.as_ref().map_or(&[], AsRef::as_ref))?;
        let stage = self.owner.filter(|&(owner, _)| owner == session).map(|(_, stage)| stage);
        let is_current = envelope.is_of(self.promise.epoch);
        match (stage, message) {
            (_, Message::Promise { promise, last_served, takeover }) => {
                self.consider(session, promise, last_served, takeover);
            }
            (Some(Stage::Reported), Message::Begin { position, durability }) if is_current => {
                self.begin(session, position, durability)?;
                self.round = envelope.round;
            }
            (Some(Stage::Streaming), message) if is_current => {
                self.follow(message, payload)?;
                self.round = envelope.round;
            }
            (_, message) => return Err(message.unexpected()),
        }
        Ok(())
    }

    fn consider(&mut self, session: usize, asked: Promise, last_served: Epoch, takeover: bool) {
        let held = self.promise;
        // Without this, a relay that was cut off could outbid its successor by retrying.
        let claimed = !takeover && held.name != asked.name && held.epoch > last_served;
        if claimed || (asked.epoch <= held.epoch && asked != held) || asked.epoch == Epoch(0) {
            self.handle_disconnect(session);
            let refusal = Message::Refusal(Refusal { promised: held.epoch, claimed });
            self.sessions[session] = Session::Refusing(Envelope::new(asked.epoch, 0), refusal);
            return;
        }
        if let Some(old) = self.owner().filter(|&old| old != session) {
            self.sessions[old] = Session::Deposed;
        }
        self.promise = asked;
        self.owner = Some((session, Stage::FinishingOldStream));
    }

    fn begin(&mut self, session: usize, position: Seq, mode: Durability) -> Result<(), Violation> {
        let resumes = self.storage.record().rank.epoch == self.promise.epoch;
        let expected = if resumes { self.storage.standing().applied } else { Seq(0) };
        if position != expected {
            return Err(Violation::OutOfOrder { expected: expected.0, got: position.0 });
        }
        if !resumes {
            self.storage.begin_epoch(mode);
        }
        self.received = position;
        self.last_vote = None;
        self.owner = Some((session, Stage::Beginning));
        Ok(())
    }

    fn follow(&mut self, message: Message, payload: Option<S::Payload>) -> Result<(), Violation> {
        let flush = match (message, payload) {
            (Message::Write { seq, offset, flush }, Some(payload)) => {
                let length = payload.as_ref().len().try_into().unwrap_or(u32::MAX);
                self.check_range(offset, length, CHUNK_BYTES)?;
                self.advance_to(seq)?;
                self.storage.push(Operation::Write { seq, offset, payload });
                flush.then_some(seq)
            }
            (Message::Zero { seq, offset, length, punch, flush }, _) => {
                self.check_range(offset, length, REGION_BYTES)?;
                self.advance_to(seq)?;
                self.storage.push(Operation::Zero { seq, offset, length, punch });
                flush.then_some(seq)
            }
            (Message::Read { id, offset, length }, _) => {
                self.check_range(offset, length, CHUNK_BYTES)?;
                self.storage.push(Operation::Read { id, offset, length });
                None
            }
            (Message::Flush { seq }, _) if seq <= self.received => Some(seq),
            (Message::Probe, _) => None,
            (message, _) => return Err(message.unexpected()),
        };
        if let Some(seq) = flush {
            self.storage.flush(seq);
        }
        Ok(())
    }

    fn check_range(&self, offset: u64, length: u32, length_max: u32) -> Result<(), Violation> {
        is_valid_range(offset, length, length_max, self.storage.record().size_bytes)
            .then_some(())
            .ok_or(Violation::Range { offset, length })
    }

    fn advance_to(&mut self, seq: Seq) -> Result<(), Violation> {
        let expected = self.received.next();
        if seq != expected {
            return Err(Violation::OutOfOrder { expected: expected.0, got: seq.0 });
        }
        self.received = seq;
        Ok(())
    }

    /// Acts on what the storage has finished. Returns whether anything changed.
    pub fn handle_storage(&mut self) -> bool {
        let mut changed = false;
        if !matches!(self.owner, Some((_, Stage::Streaming))) {
            while self.storage.finished_read().is_some() {
                self.storage.discard_finished_read();
                changed = true;
            }
        }
        let Some((session, stage)) = self.owner else { return changed };
        if stage == Stage::FinishingOldStream {
            if !self.storage.is_idle() {
                return changed;
            }
            self.storage.retry();
        }
        if let Some(fault) = self.storage.fault() {
            self.give_up(session, fault.clone());
            return true;
        }
        let next = match stage {
            Stage::FinishingOldStream => {
                if self.storage.record().promise != self.promise {
                    self.storage.store_promise(self.promise);
                }
                Stage::StoringPromise
            }
            Stage::Beginning if self.storage.is_idle() => Stage::Streaming,
            _ => return changed,
        };
        self.owner = Some((session, next));
        true
    }

    /// Offers the session's outgoing messages to `send`, until it returns false.
    pub fn transmit(
        &mut self,
        session: usize,
        mut send: impl FnMut(&Header, Body<'_, S::Payload>) -> bool,
    ) {
        if let Session::Refusing(envelope, answer) = &self.sessions[session] {
            if answer.send(*envelope, &mut send) {
                // After a refusal the relay may ask again, with a higher epoch.
                let is_fault = matches!(answer, Message::Fault(_));
                self.sessions[session] = if is_fault { Session::Muted } else { Session::Open };
            }
        } else if self.storage.fault().is_none() {
            if self.owner == Some((session, Stage::Streaming)) {
                self.answer(&mut send);
            } else if self.owner == Some((session, Stage::StoringPromise)) && self.storage.is_idle()
            {
                let record = self.storage.record().clone();
                let report = Box::new(Report { record, standing: self.storage.standing() });
                if Message::Report(report).send(self.envelope(), &mut send) {
                    self.owner = Some((session, Stage::Reported));
                }
            }
        }
    }

    fn answer(&mut self, send: &mut impl FnMut(&Header, Body<'_, S::Payload>) -> bool) {
        let envelope = self.envelope();
        let (applied, durable) = (self.storage.standing().applied, self.storage.record().rank.seq);
        let vote = Some(Vote { applied, durable, round: self.round });
        // Data echoes the round too, so a read alone needs no acknowledgement.
        let only_round_is_new =
            self.last_vote.is_some_and(|last| (last.applied, last.durable) == (applied, durable));
        let data_will_do = only_round_is_new && self.storage.finished_read().is_some();
        if self.last_vote != vote && !data_will_do {
            if !(Message::Ack { applied, durable }).send(envelope, send) {
                return;
            }
            self.last_vote = vote;
        }
        while let Some((id, data)) = self.storage.finished_read() {
            let header = Message::Data { id }.header(envelope, checksum(data.as_ref()));
            if !send(&header, Body::Shared(data)) {
                return;
            }
            self.storage.discard_finished_read();
            self.last_vote = vote;
        }
    }
}
