//! One run of a relay, with its client. Its turn is the engine's.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use tercet_protocol::{
    Basis, Cause, Completion, Durability, FaultKind, Geometry, HEARTBEAT, Instant, MemberChange,
    Notice, Path, Relay, RelayConfig, RelayStatus, ReplicaState, Request, RequestError,
    SILENCE_MAX, Tag, VolumeState,
};

use crate::context::{Context, Payload, SECTOR, Value, decode, encode};
use crate::network::{Arrival, End};
use crate::oracle::{Client, Invocation};
use crate::reservations::{HostAction, OWNER};
use crate::snapshot_client::SnapshotAction;
use crate::world::{Judge, expect_only_corruption};

#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// Writes its tag's number.
    Write {
        sectors: Range<usize>,
        fua: bool,
    },
    Zero {
        sectors: Range<usize>,
        fua: bool,
    },
    Read(Range<usize>),
    /// What it calls zeros is judged as a read of zeros.
    Map(Range<usize>),
    Flush,
    ChangeMembers(MemberChange),
    Snapshot(SnapshotAction),
    Host(HostAction),
}

impl Action {
    /// The offset and length of what it may change.
    fn written_bytes(&self) -> Option<(u64, u32)> {
        let sectors = match self {
            Self::Write { sectors, .. } | Self::Zero { sectors, .. } => sectors.clone(),
            Self::Host(action) => action.sector().map(|sector| sector..sector + 1)?,
            _ => return None,
        };
        Some(((sectors.start * SECTOR) as u64, (sectors.len() * SECTOR) as u32))
    }
}

/// The values, for a read.
pub(crate) type Outcome = Result<Vec<Value>, RequestError>;

pub(crate) struct RelayHost {
    context: Rc<Context>,
    index: usize,
    pub relay: Relay<Payload>,
    pub status: RelayStatus,
    pub links: Vec<Option<End>>,
    pub dial_at: Vec<Instant>,
    pub is_frozen: bool,
    durability: Durability,
    geometry: Geometry,
    client: Client,
    /// When it last chose a source.
    recovered: u64,
    planned: VecDeque<(Instant, Tag, Action)>,
    unanswered: BTreeMap<u64, (Action, Invocation)>,
    /// For each link that is current, the first tag that was submitted since.
    current_from: Vec<Option<u64>>,
    /// For each link, the heartbeats that it has missed in a row; and when the next is looked for.
    missed_heartbeats: Vec<u32>,
    next_heartbeat: Instant,
    last_ticket: u64,
    is_full: bool,
    pub wake_at: Option<Instant>,
}

impl RelayHost {
    pub(crate) fn new(context: Rc<Context>, index: usize, config: RelayConfig) -> Self {
        let (now, link_count) = (context.now(), config.link_count);
        let client = Client { run: config.run, connection: 0, epoch: config.last_served };
        let geometry = config.geometry;
        let (durability, relay) = (config.durability, Relay::new(config, now));
        Self {
            status: relay.status(),
            relay,
            links: (0..link_count).map(|_| None).collect(),
            dial_at: (0..link_count).map(|_| now + context.span(50..6400)).collect(),
            context,
            index,
            is_frozen: false,
            durability,
            geometry,
            client,
            recovered: 0,
            planned: VecDeque::new(),
            unanswered: BTreeMap::new(),
            current_from: vec![None; link_count],
            missed_heartbeats: vec![0; link_count],
            next_heartbeat: now,
            last_ticket: 0,
            is_full: false,
            wake_at: None,
        }
    }

    pub(crate) fn is_in(&self, state: VolumeState) -> bool {
        self.status.state == state
    }

    pub(crate) fn requests_open(&self) -> usize {
        self.planned.len() + self.unanswered.len()
    }

    /// It is submitted this long after the one before it, or once there is room.
    pub(crate) fn plan(&mut self, pause: Duration, tag: Tag, action: Action) {
        let last = self.planned.back().map(|(at, ..)| *at).unwrap_or_default();
        self.planned.push_back((last.max(self.context.now()) + pause, tag, action));
    }

    /// Ahead of what waits, as a command on another connection would be.
    pub(crate) fn plan_first(&mut self, tag: Tag, action: Action) {
        self.planned.push_front((self.context.now(), tag, action));
        self.wake_at = Some(self.context.now());
    }

    pub(crate) fn plans_a_change_of_members(&self) -> bool {
        self.planned.iter().any(|(.., action)| matches!(action, Action::ChangeMembers(_)))
    }

    pub(crate) fn next_due(&self) -> Option<Instant> {
        let links = self.links.iter().zip(&self.dial_at).filter_map(|(end, &dial_at)| match end {
            Some(end) if end.has_new_room() => Some(self.context.now()),
            Some(end) => end.next_arrival(),
            None => (!self.is_in(VolumeState::Fenced)).then_some(dial_at),
        });
        let planned = self.planned.front().filter(|_| !self.is_full).map(|(at, ..)| *at);
        let is_silent = self.links.iter().flatten().any(End::is_silent);
        let heartbeat = (is_silent || self.missed_heartbeats.iter().any(|&count| count > 0))
            .then_some(self.next_heartbeat);
        let due = links
            .chain(planned)
            .chain(heartbeat)
            .chain(self.wake_at)
            .fold(self.relay.deadline(), Instant::min);
        (!self.is_frozen).then_some(due)
    }

    pub(crate) fn close(&mut self, link: usize, was_dismissed: bool) {
        let micros = if was_dismissed { 2000..1_024_000 } else { 200..204_800 };
        (self.links[link], self.dial_at[link]) =
            (None, self.context.now() + self.context.span(micros));
    }

    /// Stands in for the connection that an engine shares among volumes.
    fn count_heartbeats(&mut self) {
        let now = self.context.now();
        if now < self.next_heartbeat {
            return;
        }
        self.next_heartbeat = now.next_multiple_of(HEARTBEAT);
        for (link, missed) in self.missed_heartbeats.iter_mut().enumerate() {
            *missed =
                if self.links[link].as_ref().is_some_and(End::is_silent) { *missed + 1 } else { 0 };
            if HEARTBEAT * *missed > SILENCE_MAX {
                self.relay.handle_silence(link);
            }
        }
    }

    /// After `handle_time`.
    pub(crate) fn turn(&mut self, judge: &mut Judge) {
        let context = self.context.clone();
        self.count_heartbeats();
        let mut worked = self.take_news(judge);
        let mut was_short = false;
        worked |= self.relay.drive_background(|_| {
            was_short |= context.chance(0.1);
            (!was_short).then(Payload::default)
        });
        worked |= self.submit(judge) || was_short;
        if self.relay.drive_backlog(|payload| Some(payload.clone())) {
            context.reach("a stalled replica got a backlog");
            worked = true;
        }
        for (link, end) in self.links.iter().enumerate() {
            let Some(end) = end else { continue };
            end.forget_refusal();
            self.relay.transmit(link, |header, body| {
                let was_taken = end.send(header, &body);
                worked |= was_taken;
                was_taken
            });
        }
        for link in 0..self.links.len() {
            while let Some(arrival) = self.links[link].as_ref().and_then(End::receive) {
                match arrival {
                    Arrival::Message(header, payload) => {
                        self.relay.handle_message(link, &header, payload, Path::Wire, |_, _| {})
                    }
                    Arrival::Closed => {
                        context.trace(format_args!("relay {} lost link {link}", self.index));
                        self.relay.handle_disconnect(link);
                        self.close(link, false);
                    }
                }
                // The oracle must learn of each answer under the epoch that gave it.
                self.take_news(judge);
                worked = true;
            }
        }
        worked |= self.take_news(judge);
        self.wake_at = worked.then(|| context.now() + Duration::from_micros(1));
    }

    fn submit(&mut self, judge: &mut Judge) -> bool {
        let mut worked = false;
        self.is_full = false;
        while let Some((_, _, action)) =
            self.planned.front().filter(|(at, ..)| *at <= self.context.now())
        {
            let has_room = match action {
                Action::Read(_) | Action::Map(_) => self.relay.has_room_for_read(),
                Action::Snapshot(action) if action.is_query() => self.relay.has_room_for_read(),
                Action::Host(HostAction::Report) => self.relay.has_room_for_read(),
                Action::Host(HostAction::Swap(_)) if !self.relay.has_room_to_swap() => false,
                Action::Host(HostAction::Reserve(_)) | Action::Flush => {
                    self.relay.has_room_for_flush()
                }
                _ => self.relay.has_room_for_write(),
            };
            let written = action.written_bytes().filter(|_| self.relay.failure().is_none());
            if written.is_some_and(|(offset, length)| self.relay.is_locked(offset, length)) {
                self.is_full = true;
                break;
            }
            let space = written.map_or(Ok(true), |(offset, length)| match action {
                Action::Zero { .. } => self.relay.has_space_for_trim(offset, length),
                _ => self.relay.has_space_for(offset, length),
            });
            if space == Ok(false) {
                self.context.reach("a write waited for space");
                // The relay asks its question in the next turn.
                (self.is_full, worked) = (true, worked | self.relay.drive_background(|_| None));
                break;
            }
            if self.relay.failure().is_none() && !has_room {
                self.relay.note_full(false);
                self.is_full = true;
                break;
            }
            let (_, tag, action) = self.planned.pop_front().unwrap();
            space.err().inspect(|_| self.context.reach("a write found no space"));
            self.last_ticket = tag.0;
            match self.relay.failure().or(space.err()) {
                Some(error) => _ = judge.outcomes.insert(tag.0, Err(error)),
                None => self.submit_one(judge, tag, action),
            }
            worked = true;
        }
        worked
    }

    fn submit_one(&mut self, judge: &mut Judge, tag: Tag, mut action: Action) {
        let bytes = |sectors: &Range<usize>| {
            ((sectors.start * SECTOR) as u64, (sectors.len() * SECTOR) as u32)
        };
        let oracle = &mut judge.oracle;
        let (request, invocation) = match action.clone() {
            Action::Write { sectors, fua } => {
                let (offset, payload) = (bytes(&sectors).0, encode(&vec![tag.0; sectors.len()]));
                (
                    Some(Request::Write { offset, payload, fua }),
                    oracle.invoke_write(self.client, sectors, tag.0),
                )
            }
            Action::Zero { sectors, fua } => {
                let (offset, length) = bytes(&sectors);
                let request = Request::Zero { offset, length, punch: true, fua };
                (Some(request), oracle.invoke_write(self.client, sectors, 0))
            }
            Action::Read(sectors) => {
                let (offset, length) = bytes(&sectors);
                (
                    Some(Request::Read { offset, length, reservation: Payload::default() }),
                    oracle.invoke(sectors),
                )
            }
            Action::Map(sectors) => {
                let ((offset, length), reservation) = (bytes(&sectors), Payload::default());
                (Some(Request::Map { offset, length, reservation }), oracle.invoke(sectors))
            }
            Action::Flush => (Some(Request::Flush), oracle.invoke(0..0)),
            Action::Snapshot(wanted) => {
                let Some(picked) = wanted.submit(&mut self.relay, judge, tag) else {
                    judge.outcomes.insert(tag.0, Err(RequestError::NoQuorum));
                    return;
                };
                action = Action::Snapshot(picked);
                (None, judge.oracle.invoke(0..0))
            }
            Action::Host(wanted) => {
                let Some(taken) = wanted.submit((&mut self.relay, self.client), judge, tag) else {
                    judge.outcomes.insert(tag.0, Err(RequestError::NoQuorum));
                    return;
                };
                action = taken.0;
                (None, taken.1)
            }
            Action::ChangeMembers(change) => {
                let is_too_few = matches!(change, MemberChange::Remove(_))
                    && self.relay.members().len() <= judge.members_min;
                if is_too_few || self.relay.change_members(tag, change).is_err() {
                    judge.outcomes.insert(tag.0, Err(RequestError::NoQuorum));
                    return;
                }
                judge.lists.push(self.relay.members().into());
                (None, oracle.invoke(0..0))
            }
        };
        self.context.trace(format_args!(
            "relay {} takes #{}: {action:?} {invocation:?}",
            self.index, tag.0
        ));
        request.into_iter().for_each(|request| self.relay.submit_as(Some(OWNER), tag, request));
        self.unanswered.insert(tag.0, (action, invocation));
    }

    fn take_news(&mut self, judge: &mut Judge) -> bool {
        self.relay.check_invariants();
        let mut worked = false;
        let mut completions: Vec<_> = std::iter::from_fn(|| self.relay.poll_completion()).collect();
        // Failures first: a recovery drops those writes before it chooses its source.
        for completion in completions.extract_if(.., |completion| completion.result.is_err()) {
            self.complete(judge, completion);
            worked = true;
        }
        while let Some(notice) = self.relay.poll_notice() {
            self.context.trace(format_args!("relay {}: {notice:?}", self.index));
            self.on_notice(judge, &notice);
            worked = true;
        }
        let status = self.relay.poll_status();
        let has_status = status.is_some();
        if let Some(status) = status {
            if status.state != self.status.state {
                self.context.trace(format_args!(
                    "relay {} is {:?}: {:?}",
                    self.index, status.state, status.reason
                ));
            }
            if status.last_served > self.client.epoch {
                self.client.epoch = status.last_served;
                judge.serve(self.client, self.recovered, status.size_bytes);
                if self
                    .unanswered
                    .values()
                    .any(|(action, _)| matches!(action, Action::Write { .. }))
                {
                    self.context.reach("writes were sent again in a new epoch");
                }
            }
            if status.size_bytes > self.status.size_bytes {
                self.context.reach("a relay served a larger size");
            }
            for (from, replica) in self.current_from.iter_mut().zip(&status.replicas) {
                let is_current = replica.state == ReplicaState::Current;
                *from = is_current.then(|| from.unwrap_or(self.last_ticket + 1));
            }
            self.status = status;
        }
        worked |= !completions.is_empty();
        completions.into_iter().for_each(|completion| self.complete(judge, completion));
        let is_latest =
            self.status.last_served == judge.last_served && self.status.epoch == judge.last_served;
        if has_status && is_latest && self.context.are_peers_honest() {
            judge.see_table(&self.status.snapshots, self.client);
        }
        worked
    }

    fn on_notice(&mut self, judge: &mut Judge, notice: &Notice) {
        let is_excused = !self.context.are_peers_honest();
        let path = match *notice {
            Notice::HungUp { link, ref cause } => {
                self.close(link, true);
                match cause {
                    Cause::Silent => "a silent replica was dropped",
                    Cause::Slow => "a slow replica was dropped",
                    Cause::Hung => "a hung disk was dropped",
                    Cause::Fault(fault) if fault.kind == FaultKind::Full => {
                        "a full disk was dropped"
                    }
                    Cause::Fault(fault) if fault.kind == FaultKind::Disk => {
                        "a failed disk was dropped"
                    }
                    Cause::Fault(fault) if matches!(fault.kind, FaultKind::Unwritable(_)) => {
                        "a disk with an unwritable sector was dropped"
                    }
                    Cause::Fault(fault) if fault.kind == FaultKind::Missing => {
                        "a replica without its files was dropped"
                    }
                    Cause::Fault(fault) => {
                        assert!(
                            is_excused || fault.text.contains("CRC32C"),
                            "a replica objects: {fault}"
                        );
                        "a replica refused a message"
                    }
                    Cause::Violation(violation) => {
                        return expect_only_corruption(&self.context, violation);
                    }
                    Cause::Promised(_) => "a replica had promised another run",
                    Cause::NotAMember { .. } => "a non-member was turned away",
                    Cause::DuplicateReplica { .. } => "a duplicate replica was turned away",
                    Cause::WrongVolume { .. } => "another volume was turned away",
                    Cause::Size { .. } => "a replica had no room to grow",
                    Cause::Fork(_) => {
                        assert!(is_excused || judge.has_gone_back, "a false fork");
                        "a fork was left alone"
                    }
                    Cause::Fenced => "a relay was fenced",
                }
            }
            Notice::Recovered { basis, source, .. } => {
                judge.sources.push(source);
                self.recovered = judge.oracle.tick();
                judge.may_lose |= basis == Basis::Accepted;
                judge.snapshots.may_be_gone |= basis == Basis::Accepted;
                match basis {
                    Basis::IntactMajority => "recovery from an intact majority",
                    Basis::AllMembers => "recovery from all members",
                    Basis::AlwaysDurable => "recovery by durability = always",
                    Basis::Witnessed => "recovery by the run that served last",
                    Basis::PowerLoss => "recovery after the grace",
                    Basis::Accepted => "recovery by an operator",
                }
            }
            Notice::WritesLost => {
                assert!(
                    is_excused || judge.may_lose,
                    "writes are reported lost, though no majority was damaged"
                );
                self.client.connection += 1;
                "a loss was reported"
            }
            Notice::Superseded => {
                self.client.connection += 1;
                "clients were closed for another relay's epoch"
            }
            Notice::Repaired { took_sums: true, .. } => "a repair took checksums",
            Notice::Repaired { hashed: 0, copied: 0, .. } => "a repair found equal stamps",
            Notice::Repaired { copied: 0, .. } => "a repair found equal hashes",
            Notice::Repaired { .. } => "a repair copied",
            Notice::Mismatch(mismatch) => {
                judge.mismatches.extend((!is_excused).then_some(mismatch));
                match mismatch.outcome {
                    tercet_protocol::Outcome::Mended => "a bad block was mended",
                    tercet_protocol::Outcome::Differs => "a bad block was left",
                    tercet_protocol::Outcome::NoMajority => "a block had no good copy",
                }
            }
            Notice::WentBack { .. } => {
                let may_have = judge.has_gone_back || judge.has_cut_a_replay_short;
                assert!(is_excused || may_have, "a false {notice:?}");
                "a replica had gone back in time"
            }
            Notice::Verified { .. } => "a verification ended",
            Notice::Reserved(_) => "the reservations were changed",
        };
        self.context.reach(path);
    }

    fn complete(&mut self, judge: &mut Judge, Completion { tag, result, .. }: Completion<Payload>) {
        let (action, invocation) = self.unanswered.remove(&tag.0).expect("one answer each");
        if let (Action::Snapshot(action), true) = (&action, self.context.are_peers_honest()) {
            let bytes = result
                .as_ref()
                .map(|data| data.as_deref().unwrap_or_default())
                .map_err(|&error| error);
            action.clone().judge(
                (&self.context, self.geometry),
                judge,
                (tag, &invocation, self.client),
                bytes,
            );
        }
        if self.context.are_peers_honest() {
            judge.see_host_answer(
                (&self.context, &self.relay, self.client),
                (tag, &action, &invocation),
                result.as_ref().err().copied(),
            );
        }
        let values = |data: Payload| match action {
            Action::Map(_)
            | Action::Snapshot(SnapshotAction::Map(..) | SnapshotAction::Compare(..)) => {
                data.iter().map(|&flag| flag.into()).collect()
            }
            _ => decode(&data),
        };
        let outcome = result.map(|data| data.map(values).unwrap_or_default());
        self.context.trace(format_args!("relay {} answers #{}: {outcome:?}", self.index, tag.0));
        let (oracle, epoch) = (&mut judge.oracle, self.client.epoch);
        let excused = judge.excused;
        let is_judged = |sector: &usize| excused.checked_shr(*sector as u32).unwrap_or(0) & 1 == 0;
        match (action, &outcome) {
            _ if !self.context.are_peers_honest() => {}
            (Action::Write { fua, .. } | Action::Zero { fua, .. }, Ok(_)) => {
                oracle.acknowledge(
                    &invocation,
                    epoch,
                    fua || self.durability == Durability::Always,
                );
            }
            // A zeroing may have begun.
            (Action::Write { .. }, Err(RequestError::ReadOnly)) => {
                self.context.reach("a write was refused during a rollback");
                oracle.refuse(&invocation)
            }
            (Action::Write { .. }, Err(RequestError::Reserved | RequestError::Miscompare)) => {
                oracle.refuse(&invocation)
            }
            (Action::Write { .. } | Action::Zero { .. }, Err(_)) => oracle.fail(&invocation),
            (Action::Read(_), Ok(values)) if excused == 0 => {
                self.context.reach("a read was judged");
                oracle.read(&invocation, epoch, values);
            }
            (Action::Read(sectors), Ok(values)) => {
                for (sector, &value) in sectors.zip(values).filter(|(sector, _)| is_judged(sector))
                {
                    oracle.read(&invocation.of_sector(sector), epoch, &[value]);
                }
            }
            (Action::Read(sectors), Err(RequestError::BadBlock)) => {
                self.context.reach("a read failed for a bad block");
                let was_current =
                    |&link: &usize| self.current_from[link].is_some_and(|from| from <= tag.0);
                judge
                    .failed_reads
                    .push((sectors, (0..self.links.len()).filter(was_current).collect()));
            }
            (Action::Map(sectors), Ok(flags)) => {
                let chunk_of = |sector| sector * SECTOR / self.geometry.chunk_bytes() as usize;
                let first = chunk_of(sectors.start);
                for sector in
                    sectors.filter(is_judged).filter(|&sector| flags[chunk_of(sector) - first] == 0)
                {
                    self.context.reach("a map was judged");
                    oracle.read(&invocation.of_sector(sector), epoch, &[0]);
                }
            }
            (Action::Flush, Ok(_)) => oracle.flush(&invocation, self.client),
            (Action::ChangeMembers(MemberChange::Add(_)), Ok(_)) => {
                self.context.reach("a member was added")
            }
            (Action::ChangeMembers(_), Ok(_)) => self.context.reach("a member was removed"),
            (Action::ChangeMembers(_), Err(_)) => {
                self.context.reach("a change of members was cut short")
            }
            (_, Err(RequestError::NoQuorum)) => self.context.reach("a request timed out"),
            (Action::Snapshot(_) | Action::Host(_), _) | (_, Err(_)) => {}
        }
        judge.outcomes.insert(tag.0, outcome);
    }
}
