//! The replica's side: give promises, follow one relay's stream, and vote.

use zerocopy::IntoBytes;

use crate::timing::Arrivals;
use crate::wire::{Envelope, Message, Refusal, Report, payload_checksum};
use crate::{
    Answer, BlockSums, Blocks, Body, CHUNK_BYTES, Epoch, Fault, FaultKind, Finding, Geometry,
    HEARTBEAT, Header, Instant, Level, Load, Operation, Path, Progress, Promise, READS_MAX,
    REGION_BYTES, ReplicaCondition, Seq, Spent, Step, Storage, Violation, checksum, is_valid_range,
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
    Streaming,
}

#[derive(Debug)]
pub struct Replica<S> {
    storage: S,
    /// The highest promise accepted. It reaches the disk before its relay learns of it.
    promise: Promise,
    /// The volume's size, as that relay gave it.
    promised_bytes: u64,
    sessions: [Session; SESSIONS_MAX],
    owner: Option<(usize, Stage)>,
    received: Seq,
    round: u32,
    /// With the round that it echoed.
    last_told: Option<(Progress, u32)>,
    /// As the relay last received it.
    condition: ReplicaCondition,
    is_condition_due: bool,
    next_condition: Instant,
    now: Instant,
    write_arrivals: Arrivals,
    /// By the remainder of a read's id, which no two open reads share.
    read_arrivals: Box<[Instant; READS_MAX]>,
    load: Load,
}

impl<S: Storage> Replica<S> {
    pub fn new(storage: S) -> Self {
        Self {
            promise: storage.record().promise,
            promised_bytes: 0,
            storage,
            sessions: Default::default(),
            owner: None,
            received: Seq(0),
            round: 0,
            last_told: None,
            condition: ReplicaCondition::default(),
            is_condition_due: false,
            next_condition: Instant(0),
            now: Instant(0),
            write_arrivals: Arrivals::new(),
            read_arrivals: Box::new([Instant(0); _]),
            load: Load::default(),
        }
    }

    pub fn storage(&self) -> &S {
        &self.storage
    }

    pub fn storage_mut(&mut self) -> &mut S {
        &mut self.storage
    }

    pub fn load(&self) -> Load {
        self.load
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
        // A relay that has received another's refusal may ask again before it receives this one's.
        !matches!(self.sessions[session], Session::Refusing(..))
            && (self.owner != Some((session, Stage::Streaming)) || self.storage.has_room())
    }

    /// Call in each turn. An idle replica needs a turn now and then, to tell of its disk's condition.
    pub fn handle_time(&mut self, now: Instant) {
        self.now = now;
        if self.next_condition <= now {
            (self.next_condition, self.is_condition_due) = (now.next_multiple_of(HEARTBEAT), true);
        }
    }

    /// Whether it has said all that it has to say, apart from the storage's answers.
    pub fn is_quiet(&self) -> bool {
        let has_told_all = |(_, stage)| {
            stage == Stage::Streaming
                && !self.is_condition_due
                && self.last_told == Some((self.storage.progress(), self.round))
        };
        self.owner.is_none_or(has_told_all)
            && !self.sessions.iter().any(|session| matches!(session, Session::Refusing(..)))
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
        path: Path,
    ) -> Result<(), Violation> {
        if matches!(self.sessions[session], Session::Open) {
            self.dispatch(session, header, payload, path).inspect_err(|violation| {
                let fault = Fault { kind: FaultKind::Protocol, text: violation.to_string() };
                self.give_up(session, fault);
            })?;
        }
        Ok(())
    }

    /// # Panics
    /// If the replica's state contradicts itself. The simulator checks that after each event.
    pub fn check_invariants(&self) {
        let (record, standing) = (self.storage.record(), self.storage.standing());
        assert!(
            record.rank.epoch <= record.promise.epoch && record.promise.epoch <= self.promise.epoch
        );
        assert!(record.rank <= standing.rank && standing.rank.epoch == record.rank.epoch);
        let joined = record.lineage.origins.last();
        assert!(joined.is_none_or(|origin| origin.epoch == record.rank.epoch));
        let Some((session, stage)) = self.owner else { return };
        assert!(matches!(self.sessions[session], Session::Open));
        if matches!(stage, Stage::Reported | Stage::Streaming) {
            assert_eq!(record.promise, self.promise, "a promise is stored before it is given");
        }
        if stage == Stage::Streaming {
            let Progress { applied, durable } = self.storage.progress();
            assert!(durable <= Some(applied) && applied <= self.received);
            let may_vote = record.rank.epoch == self.promise.epoch && record.mixed.is_none();
            assert!(durable.is_none() || may_vote);
        }
    }

    #[cold]
    #[inline(never)]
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
        path: Path,
    ) -> Result<(), Violation> {
        let (envelope, message) =
            Message::decode(header, payload.as_ref().map_or(&[], AsRef::as_ref), path)?;
        let stage = self.owner.filter(|&(owner, _)| owner == session).map(|(_, stage)| stage);
        let is_current = envelope.is_of(self.promise.epoch);
        match (stage, message) {
            (_, Message::Promise { promise, last_served, takeover, size_bytes }) => {
                self.consider(session, promise, last_served, takeover, size_bytes);
            }
            (Some(Stage::Reported), Message::Begin { position }) if is_current => {
                self.storage.begin(position);
                (self.received, self.last_told) = (position, None);
                (self.condition, self.is_condition_due) = (ReplicaCondition::default(), true);
                self.owner = Some((session, Stage::Streaming));
                self.round = envelope.round;
            }
            (Some(Stage::Streaming), message) if is_current => {
                self.follow(message, payload, payload_checksum(header))?;
                self.round = envelope.round;
            }
            (_, message) => return Err(message.unexpected()),
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn consider(
        &mut self,
        session: usize,
        asked: Promise,
        last_served: Epoch,
        takeover: bool,
        size_bytes: u64,
    ) {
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
        (self.promise, self.promised_bytes) = (asked, size_bytes);
        self.owner = Some((session, Stage::FinishingOldStream));
    }

    fn follow(
        &mut self,
        message: Message,
        payload: Option<S::Payload>,
        checksum: u32,
    ) -> Result<(), Violation> {
        let geometry = self.storage.record().geometry;
        // Only a current replica may be believed, and it must not be repaired.
        let is_current = self.storage.progress().durable.is_some();
        let flush = match (message, payload) {
            (Message::Write { seq, offset, flush }, Some(payload)) => {
                let length = payload.as_ref().len().try_into().unwrap_or(u32::MAX);
                self.check_range(offset, length, CHUNK_BYTES)?;
                self.advance_to(seq)?;
                self.load.writes += 1;
                self.load.bytes_written += u64::from(length);
                self.storage.push(Operation::Write { seq, offset, payload, checksum });
                flush.then_some(seq)
            }
            (Message::Zero { seq, offset, length, punch, flush }, _) => {
                self.check_range(offset, length, REGION_BYTES)?;
                self.advance_to(seq)?;
                self.load.writes += 1;
                self.storage.push(Operation::Zero { seq, offset, length, punch });
                flush.then_some(seq)
            }
            (Message::Read { id, offset, length }, _) if is_current => {
                self.check_range(offset, length, CHUNK_BYTES)?;
                self.note_read(id, length);
                self.storage.push(Operation::Read { id, offset, length });
                None
            }
            (Message::Map { id, offset, length }, _) if is_current => {
                self.check_range(offset, length, REGION_BYTES)?;
                self.note_read(id, 0);
                self.storage.push(Operation::Map { id, offset, length });
                None
            }
            (Message::Query { id, query, offset, length }, _) if is_current => {
                self.check_range(offset, length, query.length_max())?;
                self.note_read(id, if query.length_max() == CHUNK_BYTES { length } else { 0 });
                self.storage.push(Operation::Query { id, query, offset, length });
                None
            }
            (Message::Snapshots { seq, table }, _) => {
                self.advance_to(seq)?;
                self.storage.push(Operation::Snapshots { seq, table });
                Some(seq)
            }
            (Message::Flush { seq }, _) if seq <= self.received => Some(seq),
            (Message::Probe, _) => None,
            (Message::Members { seq, members }, _) => {
                self.advance_to(seq)?;
                self.storage.push(Operation::Members { seq, members });
                None
            }
            (Message::Describe(step), _)
                if (is_current || !step.level.is_of_repair())
                    && step.description_bytes(geometry).is_some() =>
            {
                self.storage.push(Operation::Describe(step));
                None
            }
            (Message::Match { step, stamp }, description)
                if ((!is_current && step.level.is_of_repair())
                    || (step.level.is_of_kept() && step.level != Level::KeptCheck))
                    && step.fits(geometry, description.as_ref().map_or(&[], AsRef::as_ref)) =>
            {
                self.storage.push(Operation::Match { step, stamp, description });
                None
            }
            (Message::Join(terms), _) if !is_current => {
                self.storage.push(Operation::Join(terms));
                None
            }
            (Message::Mend { chunk, blocks, newer }, payload)
                if has_blocks(geometry, chunk, blocks)
                    && newer & !blocks == 0
                    && Step { id: 0, level: Level::Raw, index: chunk }
                        .fits(geometry, payload.as_ref().map_or(&[], AsRef::as_ref)) =>
            {
                self.storage.push(Operation::Mend { chunk, blocks, newer, payload });
                None
            }
            (Message::SetSums { chunk, blocks, adoption }, Some(sums))
                if has_blocks(geometry, chunk, blocks)
                    && sums.as_ref().len() == size_of::<BlockSums>() =>
            {
                self.storage.push(Operation::SetSums { chunk, blocks, sums, adoption });
                None
            }
            (Message::Committed { seq }, _) if is_current => {
                self.storage.note_committed(seq);
                None
            }
            (Message::Joined { member }, _) if is_current => {
                self.storage.note_joined(member);
                None
            }
            (Message::Verified { changes }, _) if is_current => {
                self.storage.note_verified(changes);
                None
            }
            (message, _) => return Err(message.unexpected()),
        };
        if let Some(seq) = flush {
            self.storage.flush(seq);
        }
        Ok(())
    }

    fn note_read(&mut self, id: u64, length: u32) {
        self.read_arrivals[id as usize % READS_MAX] = self.now;
        self.load.reads += 1;
        self.load.bytes_read += u64::from(length);
    }

    fn check_range(&self, offset: u64, length: u32, length_max: u32) -> Result<(), Violation> {
        is_valid_range(offset, length, length_max, self.storage.record().geometry.size_bytes)
            .then_some(())
            .ok_or(Violation::Range { offset, length })
    }

    fn advance_to(&mut self, seq: Seq) -> Result<(), Violation> {
        let expected = Seq(self.received.0.wrapping_add(1));
        if seq != expected {
            return Err(Violation::OutOfOrder { expected: expected.0, got: seq.0 });
        }
        self.received = seq;
        self.write_arrivals.note(seq, self.now);
        Ok(())
    }

    /// Acts on what the storage has finished. Returns whether anything changed.
    pub fn handle_storage(&mut self) -> bool {
        let mut changed = false;
        if !matches!(self.owner, Some((_, Stage::Streaming))) {
            while self.storage.answer().is_some() {
                self.storage.discard_answer();
                changed = true;
            }
        }
        match (self.owner, self.storage.fault()) {
            (Some((session, Stage::FinishingOldStream)), _) => {
                if !self.storage.is_idle() {
                    return changed;
                }
                self.storage.store_promise(self.promise, self.promised_bytes);
                self.owner = Some((session, Stage::StoringPromise));
            }
            (Some((session, _)), Some(fault)) => self.give_up(session, fault.clone()),
            _ => return changed,
        }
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
        } else if let Some((_, stage)) = self.owner.filter(|&(owner, _)| owner == session) {
            match stage {
                _ if self.storage.fault().is_some() => {}
                Stage::Streaming => self.answer(&mut send),
                Stage::StoringPromise if self.storage.is_idle() => {
                    let report = Report {
                        record: self.storage.record().clone(),
                        standing: self.storage.standing(),
                        lost_votes: self.storage.lost_votes(),
                        unknown_chunks: self.storage.unknown_chunks(),
                        has_doubts: self.storage.has_doubts(),
                        is_exact: self.storage.is_exact(),
                        is_changed: self.storage.condition().is_changed,
                        snapshots: self.storage.snapshot_state(),
                    };
                    if Message::Report(Box::new(report)).send(self.envelope(), &mut send) {
                        self.owner = Some((session, Stage::Reported));
                    }
                }
                _ => {}
            }
        }
    }

    fn answer(&mut self, send: &mut impl FnMut(&Header, Body<'_, S::Payload>) -> bool) {
        // Before the vote for a write that has taken from the reserve or for a first snapshot, and the
        // answer that met a loss.
        if (self.is_condition_due
            || self.storage.is_full() != self.condition.is_full
            || self.storage.has_allowance() != (self.condition.allowance > 0)
            || self.storage.lost_snapshot_blocks() != self.condition.lost_snapshot_blocks)
            && !self.tell_condition(send)
        {
            return;
        }
        let (envelope, progress) = (self.envelope(), self.storage.progress());
        let news = Some((progress, self.round));
        // Data echoes the round too, so a read alone needs no acknowledgement.
        let data_will_do = self.last_told.is_some_and(|(told, _)| told == progress)
            && matches!(self.storage.answer(), Some(Answer::Read { .. }));
        if self.last_told != news && !data_will_do {
            let timed = progress.timed_since(self.last_told.map(|(told, _)| told));
            let spent = Spent::between(self.write_arrivals.of(timed, self.received), self.now);
            if !send(&Message::Ack(progress, spent).header(envelope, checksum(&[])), Body::Empty) {
                return;
            }
            self.last_told = news;
        }
        while let Some(answer) = self.storage.answer() {
            let was_taken = match *answer {
                Answer::Read { id, ref data, checksum } => {
                    let spent =
                        Spent::between(self.read_arrivals[id as usize % READS_MAX], self.now);
                    send(
                        &Message::Data { id, spent }.header(envelope, checksum),
                        Body::Shared(data),
                    )
                }
                Answer::Bad { id, offset, length, is_unsummed } => {
                    Message::Bad { id, offset, length, is_unsummed }.send(envelope, send)
                }
                Answer::Step { id, stamp, ref finding } => {
                    let is_damaged = matches!(finding, Finding::Damaged);
                    let (message, body) =
                        (Message::Stepped { id, stamp, is_damaged }, body_of(finding));
                    send(&message.header(envelope, checksum(body.bytes())), body)
                }
            };
            if !was_taken {
                return;
            }
            self.storage.discard_answer();
            self.last_told = news;
        }
    }

    /// False if there was no room.
    #[cold]
    #[inline(never)]
    fn tell_condition(
        &mut self,
        send: &mut impl FnMut(&Header, Body<'_, S::Payload>) -> bool,
    ) -> bool {
        let condition = self.storage.condition();
        let is_told = condition == self.condition
            || Message::Condition(condition).send(self.envelope(), send);
        if is_told {
            (self.condition, self.is_condition_due) = (condition, false);
        }
        is_told
    }
}

fn has_blocks(geometry: Geometry, chunk: u64, blocks: Blocks) -> bool {
    chunk < geometry.chunks() && blocks & !geometry.blocks_of(chunk) == 0
}

fn body_of<P>(finding: &Finding<P>) -> Body<'_, P> {
    match finding {
        Finding::Nothing | Finding::Damaged => Body::Empty,
        Finding::Bytes(bytes) => Body::Shared(bytes),
        Finding::Hash(hash) => Body::Bytes(hash),
        Finding::Differences(differences) => Body::Bytes(differences.as_bytes()),
        Finding::Holes(blocks) => Body::Bytes(blocks),
    }
}
