//! Reads: each goes to one replica, and is answered only when no other relay can have served
//! since it arrived and no write that it may have seen can still be lost. A read that meets a
//! bad block goes to the next replica. It fails only if all refuse it, before and after an inspection.

use std::time::Duration;

use super::pace::Pace;
use super::{LINKS_MAX, Link, Links, Relay};
use crate::request::Waiter;
use crate::wire::{Envelope, Message};
use crate::{
    Body, CHUNK_BYTES, Decider, Geometry, Header, Instant, REGION_BYTES, RequestError, RequestKind,
    Seq, SnapshotQuery, Spent, Submission, Tag, Violation, is_valid_range,
};

/// The most reads that one volume has in flight.
pub const READS_MAX: usize = 256;

/// A read goes to a second replica after this many times the median wait, within these bounds. It
/// goes to each further one after the upper bound.
const HEDGE_MEDIANS: u32 = 8;
const HEDGE_AFTER_MIN: Duration = Duration::from_millis(2);
const HEDGE_AFTER_MAX: Duration = Duration::from_millis(25);
/// A read of a snapshot gives way to writes, so that it is late says little of its replica.
const SNAPSHOT_HEDGE_AFTER: Duration = Duration::from_millis(500);
/// So a replica that stalls again and again delays a few reads in this time, and no more.
const SHUN_FOR: Duration = Duration::from_secs(2);
/// One read in so many goes to each replica in turn, so that all their paces stay known.
const SAMPLE_EVERY: u64 = 1024;
/// A read whose inspection mended something may have met newer damage since, so it gets another, up
/// to this many.
const INSPECTIONS_MAX: u8 = 4;

/// What has been tried for a read that every current replica has refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Salvage {
    Untried,
    /// The read waits for the demand with this number.
    Inspecting(u64),
    Inspected,
    Failed(RequestError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Asked {
    Data,
    Map,
    Snapshot(SnapshotQuery),
}

impl Asked {
    fn patience(self, usual: Duration) -> Duration {
        if let Self::Snapshot(_) = self { SNAPSHOT_HEDGE_AFTER } else { usual }
    }
}

/// What a read holds.
#[derive(Debug)]
pub(super) enum Held<P> {
    /// The reservation, and then the data.
    Buffer(P),
    /// A comparison drops the data as it arrives, so it needs no reservation.
    Expected { bytes: P, is_equal: bool },
}

#[derive(Debug)]
struct Read<P> {
    id: u64,
    waiter: Waiter,
    kind: Asked,
    /// The head of the stream when it arrived. It travels behind that write.
    after: Seq,
    /// No message carried this round before it arrived.
    round: u64,
    hedge_at: Instant,
    first_asked: Option<usize>,
    asked: Links,
    /// The links that were asked and met a bad block.
    refused: Links,
    /// One of those had a wrong checksum or an I/O error, and did not merely lack a checksum.
    has_met_damage: bool,
    salvage: Salvage,
    inspections: u8,
    /// The volume's count of mended blocks when the last of those was demanded.
    mended_before: u64,
    /// For each link that it left on, the last write that it can see there and that was not yet
    /// settled.
    sees: [Option<Seq>; LINKS_MAX],
    held: Held<P>,
    /// Set with the data: what must be settled before the client may have it.
    awaits: Option<Seq>,
    supplier: Option<Decider>,
}

impl<P> Read<P> {
    fn bytes(&self) -> std::ops::Range<u64> {
        let Submission { offset, length, .. } = self.waiter.submission;
        offset..offset + u64::from(length)
    }

    fn fits(&self, geometry: Geometry, answer_bytes: usize) -> bool {
        let length = self.waiter.submission.length;
        let chunks = || geometry.chunks_touching(&self.bytes()).count();
        match self.kind {
            Asked::Data => answer_bytes == length as usize,
            Asked::Map => answer_bytes == chunks(),
            Asked::Snapshot(SnapshotQuery::Usage) => true,
            Asked::Snapshot(query) => answer_bytes == query.answer_bytes(length, chunks()),
        }
    }
}

#[derive(Debug)]
pub(super) struct Reads<P> {
    slots: Vec<Option<Read<P>>>,
    vacant: Vec<usize>,
    /// Slots that have their data, oldest first.
    arrived: Vec<usize>,
    started: u64,
    round: u64,
    round_is_spent: bool,
    next_hedge: Option<Instant>,
    /// An estimate, which each read nudges up or down.
    median_wait: Duration,
}

impl<P> Reads<P> {
    pub(super) fn new() -> Self {
        Self {
            slots: (0..READS_MAX).map(|_| None).collect(),
            vacant: (0..READS_MAX).collect(),
            arrived: Vec::with_capacity(READS_MAX),
            started: 0,
            round: 0,
            round_is_spent: true,
            next_hedge: None,
            median_wait: HEDGE_AFTER_MAX / HEDGE_MEDIANS,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        !self.vacant.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        READS_MAX - self.vacant.len()
    }

    pub(super) fn check_invariants(&self, current: Links) {
        // The last slots are used first, so this ends early.
        for read in self.slots.iter().rev().flatten().take(self.len()) {
            assert!(
                read.refused.without(read.asked).is_empty()
                    && read.asked.without(current).is_empty()
            );
            assert_eq!(read.awaits.is_some(), self.arrived.contains(&slot_of(read.id)));
        }
    }

    pub(super) fn round(&self) -> u64 {
        self.round
    }

    /// One that no message has carried yet.
    pub(super) fn fresh_round(&mut self) -> u64 {
        self.round += u64::from(std::mem::take(&mut self.round_is_spent));
        self.round
    }

    /// Records that a message has carried the round, so that later reads need a new one.
    pub(super) fn spend_round(&mut self) -> u64 {
        self.round_is_spent = true;
        self.round
    }

    pub(super) fn next_hedge(&self) -> Option<Instant> {
        self.next_hedge.filter(|_| self.vacant.len() < READS_MAX)
    }

    pub(super) fn abandon_all(&mut self) -> impl Iterator<Item = Waiter> {
        self.arrived.clear();
        let slots = if self.len() == 0 { 0 } else { READS_MAX };
        self.vacant.clear();
        self.vacant.extend(0..READS_MAX);
        self.slots[..slots].iter_mut().filter_map(|slot| slot.take().map(|read| read.waiter))
    }

    /// At a new epoch: data from the old one may hold writes that have been taken back.
    pub(super) fn restart(&mut self, head: Seq) {
        self.arrived.clear();
        for read in self.slots.iter_mut().flatten() {
            (read.after, read.awaits, read.salvage) = (head, None, Salvage::Untried);
        }
    }

    fn note_wait(&mut self, wait: Duration) {
        let (median, nudge) = (self.median_wait, self.median_wait / 16);
        let median = if wait > median { median + nudge } else { median - nudge };
        self.median_wait =
            median.clamp(HEDGE_AFTER_MIN / HEDGE_MEDIANS, HEDGE_AFTER_MAX / HEDGE_MEDIANS);
    }

    /// The read with this id, unless it has its data or is gone.
    fn waiting(&mut self, id: u64) -> Option<&mut Read<P>> {
        self.slots[slot_of(id)].as_mut().filter(|read| read.id == id && read.awaits.is_none())
    }
}

fn slot_of(id: u64) -> usize {
    (id % READS_MAX as u64) as usize
}

impl<P> Link<P> {
    /// Whether it is shunned, and how long it would take over a question that follows that write.
    fn cost_of_asking(&self, after: Seq, now: Instant, quickest: Pace) -> (bool, u64) {
        let ahead = after.0.saturating_sub(self.applied.0)
            + (self.reads_queued.len() + self.reads_unanswered) as u64;
        (self.shunned_until > now, (ahead + 1) * self.pace.slowness(quickest))
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    #[inline(never)]
    pub(super) fn start_read(
        &mut self,
        tag: Tag,
        offset: u64,
        length: u32,
        kind: Asked,
        held: Held<P>,
    ) {
        let waiter = self.waiter(tag, RequestKind::Read, offset, length);
        let reads = &mut self.reads;
        let hedge_at = self.now + kind.patience(reads.median_wait * HEDGE_MEDIANS);
        reads.next_hedge = Some(reads.next_hedge().map_or(hedge_at, |next| next.min(hedge_at)));
        let slot = reads.vacant.pop().expect("the caller checked for room");
        let round = reads.fresh_round();
        reads.started += 1;
        reads.slots[slot] = Some(Read {
            id: reads.started * READS_MAX as u64 + slot as u64,
            waiter,
            kind,
            after: self.window.head(),
            round,
            hedge_at,
            first_asked: None,
            asked: Links::default(),
            refused: Links::default(),
            has_met_damage: false,
            salvage: Salvage::Untried,
            inspections: 0,
            mended_before: 0,
            sees: [None; LINKS_MAX],
            held,
            awaits: None,
            supplier: None,
        });
        self.ask_one_more(slot);
        self.probe_a_majority();
    }

    /// Makes sure that the present round goes to a majority. The rest get it if a read is late.
    fn probe_a_majority(&mut self) {
        let (round, now, quickest) = (self.reads.round, self.now, self.quickest_pace());
        for _ in self.count(|link| link.votes() && link.round_wanted == round)..self.majority() {
            let others =
                self.links.iter_mut().filter(|link| link.votes() && link.round_wanted < round);
            if let Some(link) =
                others.min_by_key(|link| link.cost_of_asking(self.window.head(), now, quickest))
            {
                link.round_wanted = round;
            }
        }
    }

    pub(super) fn probe_all(&mut self) {
        self.links.iter_mut().for_each(|link| link.round_wanted = self.reads.round);
    }

    fn quickest_pace(&self) -> Pace {
        Pace::quickest(self.links.iter().filter(|link| link.is_current()).map(|link| link.pace))
    }

    /// Queues the read for the current replica that should answer soonest, of those that have not
    /// been asked. False if there is none.
    fn ask_one_more(&mut self, slot: usize) -> bool {
        let (started, quickest) = (self.reads.started, self.quickest_pace());
        let sampled = started
            .is_multiple_of(SAMPLE_EVERY)
            .then(|| (started / SAMPLE_EVERY) as usize % self.links.len());
        let read = self.reads.slots[slot].as_mut().expect("a live read");
        let best = (self.links.iter_mut().enumerate())
            .filter(|(index, link)| link.is_current() && !read.asked.contains(*index))
            .min_by_key(|(index, link)| {
                let (is_shunned, cost) = link.cost_of_asking(read.after, self.now, quickest);
                (is_shunned, if sampled == Some(*index) { 0 } else { cost })
            });
        let Some((index, link)) = best else { return false };
        link.round_wanted = link.round_wanted.max(read.round);
        read.asked.insert(index);
        read.first_asked.get_or_insert(index);
        let id = read.id;
        if link.reads_queued.len() == READS_MAX {
            link.reads_queued.retain(|&id| self.reads.waiting(id).is_some());
        }
        link.reads_queued.push_back(id);
        true
    }

    /// Sends the reads whose place in the link's stream has come. False if `send` ran out of room.
    pub(super) fn send_due_reads(
        &mut self,
        index: usize,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        while let Some(&id) = self.links[index].reads_queued.front() {
            let settled = self.settled();
            let link = &mut self.links[index];
            let Some(read) = self.reads.waiting(id) else {
                link.reads_queued.pop_front();
                continue;
            };
            if link.sent < read.after {
                break;
            }
            let Submission { offset, length, .. } = read.waiter.submission;
            let message = match read.kind {
                Asked::Data => Message::Read { id, offset, length },
                Asked::Map => Message::Map { id, offset, length },
                Asked::Snapshot(query) => Message::Query { id, query, offset, length },
            };
            if !message.send(envelope, send) {
                return false;
            }
            let overlap = self.window.last_overlap(settled, link.sent, offset, length);
            read.sees[index] = Some(overlap.unwrap_or_default());
            link.reads_queued.pop_front();
            link.reads_unanswered += 1;
        }
        true
    }

    #[inline(never)]
    pub(super) fn handle_data(
        &mut self,
        index: usize,
        id: u64,
        data: P,
        spent: Spent,
    ) -> Result<(), Violation> {
        let link = &mut self.links[index];
        link.reads_unanswered = link.reads_unanswered.checked_sub(1).ok_or(Violation::NeverSent)?;
        // Otherwise another replica answered first.
        if let Some(read) = self.reads.waiting(id) {
            let (at, fits) =
                (read.waiter.submission.at, read.fits(self.config.geometry, data.as_ref().len()));
            read.awaits = Some(read.sees[index].filter(|_| fits).ok_or(Violation::NeverSent)?);
            match &mut read.held {
                Held::Buffer(buffer) => *buffer = data,
                Held::Expected { bytes, is_equal } => *is_equal = bytes.as_ref() == data.as_ref(),
            }
            read.supplier = Some(Decider { link: index, spent, submitted: at });
            let (wait, is_live) = (self.now.since(at), !matches!(read.kind, Asked::Snapshot(_)));
            match read.first_asked.filter(|_| is_live) {
                Some(first) if first != index => {
                    self.links[first].shunned_until = self.now + SHUN_FOR
                }
                Some(_) if read.refused.is_empty() => self.links[index].pace.note(wait),
                _ => {}
            }
            if !read.refused.is_empty() && read.bytes().count() <= CHUNK_BYTES as usize {
                let (bytes, damaged) =
                    (read.bytes(), Some(read.refused).filter(|_| read.has_met_damage));
                self.suggest_inspection(&bytes, damaged.unwrap_or_default());
            }
            if is_live {
                self.reads.note_wait(wait);
            }
            self.reads.arrived.push(slot_of(id));
        }
        Ok(())
    }

    /// With no id, it was a write that met the block.
    #[cold]
    #[inline(never)]
    pub(super) fn handle_bad_block(
        &mut self,
        index: usize,
        id: Option<u64>,
        offset: u64,
        length: u32,
        is_unsummed: bool,
    ) -> Result<(), Violation> {
        if !is_valid_range(offset, length, REGION_BYTES, self.size_bytes()) {
            return Err(Violation::Range { offset, length });
        }
        let link = &mut self.links[index];
        if id.is_some() {
            link.reads_unanswered =
                link.reads_unanswered.checked_sub(1).ok_or(Violation::NeverSent)?;
            link.tally.bad_reads += u64::from(!is_unsummed);
            self.has_findings |= !is_unsummed;
        }
        match id.and_then(|id| self.reads.waiting(id)) {
            Some(read) => {
                read.sees[index].take().ok_or(Violation::NeverSent)?;
                read.refused.insert(index);
                // It was not slow, so it is not shunned.
                read.first_asked.take_if(|first| *first == index);
                read.has_met_damage |= !is_unsummed;
                let slot = slot_of(read.id);
                self.pursue_read(slot);
            }
            None if is_unsummed => {}
            None => self.suggest_inspection(
                &(offset..offset + u64::from(length)),
                Links::from_iter([index]),
            ),
        }
        Ok(())
    }

    pub(super) fn answer_reads(&mut self) {
        if !self.confirmations.is_empty() {
            self.answer_confirmations();
        }
        if self.reads.arrived.is_empty() {
            return;
        }
        let Some(confirmed) = self.reached_by_majority(|link| link.round_answered) else { return };
        let settled = self.settled();
        let Reads { slots, vacant, arrived, .. } = &mut self.reads;
        arrived.retain(|&slot| {
            let is_safe =
                |read: &mut Read<P>| read.round <= confirmed && read.awaits <= Some(settled);
            let Some(read) = slots[slot].take_if(is_safe) else { return true };
            let result = match (read.salvage, read.held) {
                (Salvage::Failed(error), _) => Err(error),
                (_, Held::Expected { is_equal: true, .. }) => Ok(None),
                (_, Held::Expected { .. }) => Err(RequestError::Miscompare),
                (_, Held::Buffer(data)) => Ok(Some(data)),
            };
            self.completions.push_back(read.waiter.completion(result, read.supplier));
            vacant.push(slot);
            false
        });
    }

    #[cold]
    #[inline(never)]
    pub(super) fn hedge_late_reads(&mut self) {
        let (mut next_hedge, mut is_any_late) = (self.now + HEDGE_AFTER_MAX, false);
        for slot in 0..READS_MAX {
            let Some(read) = self.reads.slots[slot].as_mut() else { continue };
            if read.hedge_at > self.now {
                next_hedge = next_hedge.min(read.hedge_at);
                continue;
            }
            read.hedge_at = self.now + read.kind.patience(HEDGE_AFTER_MAX);
            if read.awaits.is_none() {
                self.ask_one_more(slot);
            } else {
                let is_silent = |link: &&mut Link<P>| {
                    link.round_answered < read.round && read.round <= link.round_wanted
                };
                for link in self.links.iter_mut().filter(is_silent) {
                    link.shunned_until = self.now + SHUN_FOR;
                }
            }
            is_any_late = true;
        }
        if is_any_late {
            self.probe_all();
        }
        self.reads.next_hedge = Some(next_hedge);
    }

    /// Takes back the reads of a link that is gone.
    pub(super) fn reroute_reads(&mut self, link: usize) {
        for read in self.reads.slots.iter_mut().flatten() {
            read.asked.remove(link);
            read.refused.remove(link);
            read.sees[link] = None;
            read.first_asked.take_if(|first| *first == link);
        }
        self.pursue_reads();
    }

    pub(super) fn pursue_reads(&mut self) {
        self.probe_all();
        (0..READS_MAX).for_each(|slot| self.pursue_read(slot));
    }

    /// Takes the next step for a read that no replica is working on.
    fn pursue_read(&mut self, slot: usize) {
        let is_idle = |read: &&Read<P>| read.awaits.is_none() && read.asked == read.refused;
        let Some(read) = self.reads.slots[slot].as_ref().filter(is_idle) else { return };
        let (bytes, salvage, mended) = (read.bytes(), read.salvage, self.damage.mended_blocks);
        let deserves_another = read.mended_before != mended && read.inspections < INSPECTIONS_MAX;
        let query = if let Asked::Snapshot(query) = read.kind { Some(query) } else { None };
        let is_inspected =
            matches!(salvage, Salvage::Inspecting(demand) if self.is_inspected(demand));
        let salvage = match salvage {
            _ if query.is_some_and(|query| !self.has_subjects(query)) => {
                Salvage::Failed(RequestError::NoSnapshot)
            }
            // Its snapshot may be about to go, or its block about to be replaced.
            _ if query.is_some() && self.next_table.is_some() && !read.refused.is_empty() => return,
            _ if query.is_some() && is_inspected && self.healing.is_pending() => return,
            _ if is_inspected => Salvage::Inspected,
            _ if self.ask_one_more(slot) || !self.has_majority() => return,
            Salvage::Inspected if !deserves_another => Salvage::Failed(RequestError::BadBlock),
            Salvage::Untried | Salvage::Inspected => {
                Salvage::Inspecting(self.demand_inspection(&bytes))
            }
            Salvage::Inspecting(_) | Salvage::Failed(_) => return,
        };
        let read = self.reads.slots[slot].as_mut().expect("a live read");
        read.salvage = salvage;
        if salvage == Salvage::Inspected {
            (read.asked, read.refused, read.first_asked) =
                (Links::default(), Links::default(), None);
            self.ask_one_more(slot);
        } else if let Salvage::Failed(_) = salvage {
            // A deposed relay must not answer with an error either.
            read.awaits = Some(Seq(0));
            self.reads.arrived.push(slot);
        } else {
            (read.inspections, read.mended_before) = (read.inspections.saturating_add(1), mended);
        }
    }
}
