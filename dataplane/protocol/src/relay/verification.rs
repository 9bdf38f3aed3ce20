//! Compares the members' bytes while they follow the stream, and mends from a majority.
//!
//! Every member hashes a chunk at one position of its stream, so no write can cause a mismatch. A
//! mend is an ordinary write of bytes that have the majority's hash, and is as safe as any other.

use std::time::Duration;

use super::repair::{BURST, BUSY_FOR, STEPS_BUSY, STEPS_IDLE};
use super::window::{Change, Entry};
use super::{LINKS_MAX, Notice, Relay};
use crate::wire::{Envelope, Message, checksum};
use crate::{
    Body, CHUNK_BYTES, ChunkHash, Header, Instant, Level, Seq, Step, Violation, hash_chunk,
};

/// How long writes may wait for a mend after one has spoiled it. That doubles if it was too short.
const HOLD_MIN: Duration = Duration::from_millis(25);
const HOLD_MAX: Duration = Duration::from_millis(400);
/// A disk that does not keep what it is given, or reads differently each time, is not tried for ever.
const ATTEMPTS_MAX: u8 = 2;

static ZEROS: [u8; CHUNK_BYTES as usize] = [0; _];

/// A set of links.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Links(u8);

impl Links {
    pub fn contains(self, link: usize) -> bool {
        self.0 >> link & 1 == 1
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..LINKS_MAX).filter(move |&link| self.contains(link))
    }

    fn remove(&mut self, link: usize) {
        self.0 &= !(1 << link);
    }

    fn len(self) -> usize {
        self.0.count_ones() as usize
    }
}

impl FromIterator<usize> for Links {
    fn from_iter<I: IntoIterator<Item = usize>>(links: I) -> Self {
        Self(links.into_iter().fold(0, |bits, link| bits | 1 << link))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mismatch {
    pub offset: u64,
    pub length: u32,
    /// Those that differed from the majority, or all that were compared if there is none.
    pub links: Links,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// No mend was asked for, or it did not hold.
    Differs,
    /// And then compared again.
    Mended,
    NoMajority,
}

#[derive(Debug)]
enum Stage<P> {
    HashDue,
    Hashing([Option<ChunkHash>; LINKS_MAX]),
    FetchDue {
        source: usize,
    },
    /// The buffer is held so that the bytes find one, as for a read.
    Fetching {
        _reservation: P,
    },
    /// `None` stands for zeros.
    Fetched(Option<P>),
}

#[derive(Debug)]
struct Flight<P> {
    step: Step,
    stage: Stage<P>,
    position: Seq,
    /// Those whose hashes it rests on.
    voters: Links,
    unasked: Links,
    unanswered: Links,
    outvoted: Links,
    /// The majority's.
    hash: Option<ChunkHash>,
    attempts: u8,
    is_written: bool,
    /// A write has touched the chunk since the hashes were taken.
    is_overwritten: bool,
    hold: Duration,
    holds_until: Instant,
}

#[derive(Debug)]
pub(super) struct Verification<P> {
    mends: bool,
    chunk_cost: Duration,
    next_chunk: u64,
    next_chunk_at: Instant,
    partly: u64,
    flights: Vec<Flight<P>>,
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// Starts from the first chunk, in place of any verification that is under way.
    pub fn verify(&mut self, mends: bool, bytes_per_second: u64) {
        let nanoseconds =
            self.config.geometry.chunk_bytes() * 1_000_000_000 / bytes_per_second.max(1);
        self.verification = Some(Box::new(Verification {
            mends,
            chunk_cost: Duration::from_nanos(nanoseconds),
            next_chunk: 0,
            next_chunk_at: self.now,
            partly: 0,
            flights: Vec::with_capacity(STEPS_IDLE),
        }));
        self.review();
    }

    pub fn end_verification(&mut self) {
        (self.verification, self.is_holding_writes) = (None, false);
        self.review();
    }

    pub(super) fn verified_bytes(&self) -> Option<u64> {
        let verification = self.verification.as_ref()?;
        let chunks = verification.next_chunk - verification.flights.len() as u64;
        Some(self.size_bytes().min(chunks * self.config.geometry.chunk_bytes()))
    }

    fn flights(&self) -> impl Iterator<Item = &Flight<P>> {
        self.verification.iter().flat_map(|verification| &verification.flights)
    }

    fn flights_mut(&mut self) -> impl Iterator<Item = &mut Flight<P>> {
        self.verification.iter_mut().flat_map(|verification| &mut verification.flights)
    }

    pub(super) fn verification_deadline(&self) -> Option<Instant> {
        let next_chunk_at = self.verification.as_ref()?.next_chunk_at;
        let dues = self.flights().map(|flight| flight.holds_until).chain([next_chunk_at]);
        dues.filter(|&due| due > self.now).min()
    }

    #[cold]
    #[inline(never)]
    pub(super) fn drive_verification(
        &mut self,
        reserve: &mut impl FnMut(usize) -> Option<P>,
    ) -> bool {
        let Some(mut verification) = self.verification.take() else { return false };
        let mut worked = false;
        if self.has_majority() {
            self.start_flights(&mut verification);
            for flight in &mut verification.flights {
                worked |= self.advance_flight(flight, reserve);
            }
        }
        let is_holding = verification.flights.iter().any(|flight| flight.holds_until > self.now);
        worked |= std::mem::replace(&mut self.is_holding_writes, is_holding) != is_holding;
        if verification.flights.is_empty()
            && verification.next_chunk == self.config.geometry.chunks()
        {
            self.notices.push_back(Notice::Verified { partly: verification.partly });
            self.end_verification();
            return true;
        }
        self.verification = Some(verification);
        worked
    }

    fn start_flights(&self, verification: &mut Verification<P>) {
        let flights_max =
            if self.last_submitted + BUSY_FOR < self.now { STEPS_IDLE } else { STEPS_BUSY };
        while verification.flights.len() < flights_max
            && verification.next_chunk < self.config.geometry.chunks()
            && verification.next_chunk_at <= self.now
        {
            verification.flights.push(Flight {
                step: Step { id: 0, level: Level::Hash, index: verification.next_chunk },
                stage: Stage::HashDue,
                position: Seq(0),
                voters: Links::default(),
                unasked: Links::default(),
                unanswered: Links::default(),
                outvoted: Links::default(),
                hash: None,
                attempts: 0,
                is_written: false,
                hold: Duration::ZERO,
                is_overwritten: false,
                holds_until: Instant(0),
            });
            verification.next_chunk += 1;
            verification.next_chunk_at =
                verification.next_chunk_at.max(self.now - BURST) + verification.chunk_cost;
        }
    }

    fn advance_flight(
        &mut self,
        flight: &mut Flight<P>,
        reserve: &mut impl FnMut(usize) -> Option<P>,
    ) -> bool {
        let chunk = self.config.geometry.bytes_of(flight.step.index);
        let length = (chunk.end - chunk.start) as u32;
        match &mut flight.stage {
            Stage::HashDue => {
                flight.voters =
                    (0..self.links.len()).filter(|&link| self.links[link].votes()).collect();
                (flight.stage, flight.is_overwritten) = (Stage::Hashing([None; _]), false);
                self.ask(flight, Level::Hash, flight.voters);
            }
            Stage::FetchDue { .. } | Stage::Fetched(_) if flight.is_overwritten => {
                flight.hold = (flight.hold * 2).clamp(HOLD_MIN, HOLD_MAX);
                (flight.stage, flight.holds_until) = (Stage::HashDue, self.now + flight.hold);
            }
            &mut Stage::FetchDue { source } => {
                let Some(reservation) = reserve(length as usize) else { return false };
                flight.stage = Stage::Fetching { _reservation: reservation };
                self.ask(flight, Level::Bytes, Links::from_iter([source]));
            }
            Stage::Fetched(bytes) if self.window.has_room() => {
                let bytes = bytes.take();
                (flight.stage, flight.holds_until) = (Stage::HashDue, Instant(0));
                flight.attempts += 1;
                // They come from a second read, and are about to replace every copy.
                let fetched = bytes.as_ref().map_or(&ZEROS[..length as usize], P::as_ref);
                if Some(hash_chunk(self.config.run, fetched)) != flight.hash {
                    return true;
                }
                let change = match bytes {
                    Some(payload) => {
                        Change::Write { checksum: checksum(payload.as_ref()), payload }
                    }
                    None => Change::Zero { punch: false },
                };
                let (offset, submitted) = (chunk.start, self.now);
                self.window.push(Entry {
                    offset,
                    length,
                    change,
                    fua: false,
                    flush: false,
                    waiter: None,
                    submitted,
                });
                self.flush_everything();
                flight.is_written = true;
            }
            _ => return false,
        }
        true
    }

    fn ask(&mut self, flight: &mut Flight<P>, level: Level, links: Links) {
        self.next_step_id = self.next_step_id.wrapping_add(1);
        flight.step = Step { id: self.next_step_id, level, ..flight.step };
        flight.position = self.window.head();
        (flight.unasked, flight.unanswered) = (links, links);
    }

    /// Bytes that were fetched before this write must not be written after it.
    #[cold]
    #[inline(never)]
    pub(super) fn note_overwrite(&mut self, offset: u64, length: u32) {
        let geometry = self.config.geometry;
        for flight in self.flights_mut() {
            let chunk = geometry.bytes_of(flight.step.index);
            flight.is_overwritten |= offset < chunk.end && chunk.start < offset + u64::from(length);
        }
    }

    /// What it said counts only within one stream.
    pub(super) fn restart_checks_of(&mut self, link: usize) {
        for flight in self.flights_mut().filter(|flight| flight.voters.contains(link)) {
            (flight.stage, flight.holds_until) = (Stage::HashDue, Instant(0));
            [flight.voters, flight.unasked, flight.unanswered] = [Links::default(); _];
        }
    }

    /// Sends the questions whose place in the link's stream has come. False if there is no room.
    #[cold]
    #[inline(never)]
    pub(super) fn send_due_checks(
        &mut self,
        link: usize,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        let sent = self.links[link].sent;
        for flight in self.flights_mut() {
            if flight.unasked.contains(link) && flight.position <= sent {
                if !Message::Describe(flight.step).send(envelope, send) {
                    return false;
                }
                flight.unasked.remove(link);
            }
        }
        true
    }

    pub(super) fn owes_a_finding(&self, link: usize) -> bool {
        self.flights().any(|flight| flight.unanswered.contains(link))
    }

    pub(super) fn flight_with(&self, id: u32) -> Option<usize> {
        self.flights().position(|flight| flight.step.id == id && flight.unanswered.len() > 0)
    }

    #[cold]
    #[inline(never)]
    pub(super) fn handle_finding(
        &mut self,
        link: usize,
        index: usize,
        finding: Option<P>,
    ) -> Result<(), Violation> {
        let geometry = self.config.geometry;
        let flight = self.flights_mut().nth(index).expect("the caller found it");
        let bytes = finding.as_ref().map_or(&[][..], P::as_ref);
        let was_asked = flight.unanswered.contains(link) && !flight.unasked.contains(link);
        if !was_asked || !flight.step.fits(geometry, bytes) {
            return Err(Violation::NeverSent);
        }
        flight.unanswered.remove(link);
        match &mut flight.stage {
            Stage::Hashing(hashes) => {
                hashes[link] = bytes.try_into().ok();
                let hashes = *hashes;
                if flight.unanswered.len() == 0 {
                    self.compare(index, &hashes);
                }
            }
            Stage::Fetching { .. } => flight.stage = Stage::Fetched(finding),
            _ => unreachable!("no other stage waits for an answer"),
        }
        Ok(())
    }

    fn compare(&mut self, index: usize, hashes: &[Option<ChunkHash>; LINKS_MAX]) {
        let (majority, members) = (self.majority(), self.members.len());
        let verification = self.verification.as_mut().expect("it has a flight");
        let flight = &mut verification.flights[index];
        let voters = flight.voters;
        let unlike = |link: usize| {
            voters.iter().filter(|&other| hashes[other] != hashes[link]).collect::<Links>()
        };
        let source =
            voters.iter().min_by_key(|&link| unlike(link).len()).expect("a majority was asked");
        let outvoted = unlike(source);
        let found = if outvoted.len() == 0 {
            flight.is_written.then_some((flight.outvoted, Outcome::Mended))
        } else if voters.len() - outvoted.len() < majority {
            Some((voters, Outcome::NoMajority))
        } else if verification.mends && flight.attempts < ATTEMPTS_MAX {
            flight.hash = hashes[source];
            (flight.outvoted, flight.stage) = (outvoted, Stage::FetchDue { source });
            return;
        } else {
            Some((outvoted, Outcome::Differs))
        };
        let chunk = self.config.geometry.bytes_of(flight.step.index);
        let (offset, length) = (chunk.start, (chunk.end - chunk.start) as u32);
        self.notices.extend(
            found.map(|(links, outcome)| {
                Notice::Mismatch(Mismatch { offset, length, links, outcome })
            }),
        );
        verification.partly += u64::from(voters.len() < members);
        verification.flights.remove(index);
    }
}
