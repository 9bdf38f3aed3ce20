//! Makes a target equal to a current replica while both follow the stream.
//!
//! Each step has one position in the stream. The source describes its image there, and the target's
//! stream waits there until the description has come. So the two always compare the same moment,
//! and no client waits.
//!
//! A source sends only what has the right checksums. If a chunk has not, it is inspected, which
//! mends it from the other members, and is then sent with markers for whatever is still bad.
//!
//! A target that has crashed rereads its dirty regions, unless clients wait for it. Then it takes a
//! [`Shortcut`].

use std::collections::VecDeque;
use std::time::Duration;

use zerocopy::FromBytes;

use super::transfer::Aim;
use super::{LinkState, Relay};
use crate::wire::{Envelope, Message, Report};
use crate::{
    Bitmap, Body, Differences, Epoch, Geometry, HEARTBEAT, Header, Level, ListedSums, Seq, Step,
    Violation, checksum,
};

/// Steps in flight for each target: with no client to yield to, with one, and when the target has
/// half a window to catch up. There is always one, so a repair ends under any load.
pub(super) const STEPS_IDLE: usize = 8;
pub(super) const STEPS_BUSY: usize = 2;
pub(super) const STEPS_BEHIND: usize = 1;
/// Each step waits behind the clients' writes. So a repair may have as many bytes in flight as those
/// have, or a step for every two of them. Otherwise a heavy load would leave it almost nothing. This many
/// leave clients most large buffers.
pub(super) const STEPS_MAX: usize = 16;
pub(super) const BUSY_FOR: Duration = Duration::from_millis(100);

/// How much unused time the rate cap gives back.
pub(super) const BURST: Duration = Duration::from_millis(10);

#[derive(Debug)]
enum Stage<P> {
    /// The buffer is held so that the description finds one, as for a read.
    Due(Option<P>),
    Asked(Option<P>),
    Described {
        stamp: u64,
        description: Option<P>,
    },
    Delivered {
        stamp: u64,
    },
}

#[derive(Debug)]
struct Flight<P> {
    step: Step,
    position: Seq,
    stage: Stage<P>,
}

/// Lets a target take the source's checksums for the chunks that have not been written since its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shortcut {
    Barred,
    Open,
    Taken,
}

impl Shortcut {
    /// Only in the epoch of its rank does the source have all that the target may have been sent.
    pub(super) fn for_target(report: &Report, epoch: Epoch) -> Self {
        let is_open =
            report.unknown_chunks > 0 && report.standing.rank.epoch == epoch && !report.is_changed;
        if is_open { Self::Open } else { Self::Barred }
    }
}

#[derive(Debug)]
pub(super) struct Repair<P> {
    pub source: usize,
    shortcut: Shortcut,
    /// In the order of their positions.
    flights: VecDeque<Flight<P>>,
    next_overview: u64,
    regions: VecDeque<u64>,
    /// Each list has the number that its first bit stands for. These are zeros on the source.
    holes: VecDeque<(u64, Bitmap)>,
    chunks: VecDeque<(u64, Differences)>,
    /// Chunks that are damaged on the source, each with the number of its inspection's demand.
    damaged: VecDeque<(u64, u64)>,
    /// Chunks whose hashes differed.
    copies: VecDeque<u64>,
    pub found: u64,
    pub done: u64,
    pub hashed: u64,
    pub copied: u64,
    done_at_check: u64,
    pub chunks_per_second: f64,
}

impl<P> Repair<P> {
    pub(super) fn new(source: usize, shortcut: Shortcut) -> Self {
        Self {
            source,
            shortcut,
            flights: VecDeque::with_capacity(STEPS_MAX),
            next_overview: 0,
            regions: VecDeque::new(),
            holes: VecDeque::new(),
            chunks: VecDeque::new(),
            damaged: VecDeque::new(),
            copies: VecDeque::with_capacity(STEPS_MAX),
            found: 0,
            done: 0,
            hashed: 0,
            copied: 0,
            done_at_check: 0,
            chunks_per_second: 0.0,
        }
    }

    /// All stamps are compared before any chunk, since until then each live write makes more work.
    pub(super) fn is_comparing(&self, geometry: Geometry) -> bool {
        self.next_overview < geometry.overviews()
            || !self.regions.is_empty()
            || self.flights.iter().any(|flight| flight.step.level.is_comparison())
    }

    fn has_chunks_waiting(&self) -> bool {
        self.found - self.done > self.flights.len() as u64
    }

    fn next_comparison(&mut self, geometry: Geometry) -> Option<(Level, u64)> {
        if self.next_overview < geometry.overviews() {
            self.next_overview += 1;
            return Some((Level::Digests, self.next_overview - 1));
        }
        let level = if self.takes_sums() { Level::StampsAndSums } else { Level::Stamps };
        self.regions.pop_front().map(|region| (level, region))
    }

    pub(super) fn takes_sums(&self) -> bool {
        self.shortcut == Shortcut::Taken
    }

    /// `can_salvage` says that the first damaged chunk has been inspected.
    fn next_chunk(&mut self, can_salvage: bool) -> Option<(Level, u64)> {
        if can_salvage {
            return self.damaged.pop_front().map(|(chunk, _)| (Level::Salvage, chunk));
        } else if self.damaged.len() >= STEPS_IDLE {
            return None;
        } else if let Some(chunk) = self.copies.pop_front() {
            return Some((Level::Bytes, chunk));
        }
        // Holes go first, since a target with a full disk needs the space that they free.
        while let Some((first, holes)) = self.holes.front_mut() {
            match holes.take_first() {
                Some(index) => return Some((Level::Bytes, *first + index)),
                None => self.holes.pop_front(),
            };
        }
        loop {
            let (first, Differences { suspect, unsure, zeros }) = self.chunks.front_mut()?;
            match suspect.take_first() {
                Some(index) if zeros.contains(index) => {}
                Some(index) if unsure.contains(index) => {
                    return Some((Level::Hash, *first + index));
                }
                Some(index) => return Some((Level::Bytes, *first + index)),
                None => _ = self.chunks.pop_front(),
            }
        }
    }

    /// Takes in the target's answer.
    fn finish(
        &mut self,
        geometry: Geometry,
        step: Step,
        is_equal: bool,
        answer: &[u8],
    ) -> Option<()> {
        let listed = |range: std::ops::Range<u64>| {
            let differences = Differences::read_from_bytes(answer).ok()?;
            let is_inside =
                differences.suspect.iter().all(|index| range.contains(&(range.start + index)));
            is_inside.then_some((range.start, differences))
        };
        match step.level {
            Level::Digests => {
                let (first, differences) = listed(geometry.regions_of(step.index))?;
                self.regions.extend(differences.suspect.iter().map(|index| first + index));
            }
            Level::Stamps | Level::StampsAndSums => {
                let (first, differences) = listed(geometry.chunks_of(step.index))?;
                self.found += differences.suspect.iter().count() as u64;
                self.holes.push_back((first, differences.suspect & differences.zeros));
                self.chunks.push_back((first, differences));
            }
            Level::Hash if !is_equal => self.copies.push_back(step.index),
            _ => self.done += 1,
        }
        self.hashed += u64::from(step.level == Level::Hash);
        self.copied += u64::from(step.level.is_copy());
        Some(())
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    /// The most bytes a second that repairs hash or copy. It holds only while there is a majority.
    pub fn set_repair_rate(&mut self, bytes_per_second: u64) {
        self.config.repair_rate = bytes_per_second;
        self.next_chunk_at = self.now;
        self.status_changed = true;
    }

    fn chunk_cost(&self) -> Duration {
        Duration::from_nanos(
            self.config.geometry.chunk_bytes() * 1_000_000_000 / self.config.repair_rate.max(1),
        )
    }

    /// Starts the steps that are due.
    pub(super) fn drive_repairs(&mut self, reserve: &mut impl FnMut(usize) -> Option<P>) -> bool {
        let mut worked = false;
        loop {
            let count = self.links.len();
            // The last target to get a step goes to the back of the line.
            let targets = (1..=count).map(|turn| (self.last_repaired + turn) % count);
            let Some(target) = targets
                .collect::<super::PerLink<_>>()
                .into_iter()
                .find(|&target| self.start_step(target, reserve))
            else {
                break;
            };
            (self.last_repaired, worked) = (target, true);
        }
        worked
    }

    #[cold]
    #[inline(never)]
    fn start_step(&mut self, target: usize, reserve: &mut impl FnMut(usize) -> Option<P>) -> bool {
        let (geometry, head, cost) = (self.config.geometry, self.stream_end(), self.chunk_cost());
        let is_serving = self.has_majority();
        let damaged = self.links[target].repair.as_ref().and_then(|repair| repair.damaged.front());
        let can_salvage = damaged.is_some_and(|&(_, demand)| self.is_inspected(demand));
        let needs_snapshots = self.needs_snapshots(target);
        let link = &mut self.links[target];
        let Some(repair) = link.repair.as_mut().filter(|_| link.state == LinkState::Repairing)
        else {
            return false;
        };
        if !repair.is_comparing(geometry) && repair.done == repair.found {
            let source = repair.source;
            if self.transfers.iter().any(|transfer| transfer.target == target) {
                return false;
            } else if needs_snapshots {
                self.start_transfer(Aim::Repair, source, target);
            } else {
                link.end_repair(target);
            }
            return true;
        }
        // The majority may be lost in the middle of the rereading, and then the comparison starts again.
        if repair.shortcut == Shortcut::Open && !is_serving {
            if !repair.flights.is_empty() {
                return false;
            }
            let fresh = Repair::new(repair.source, Shortcut::Taken);
            **repair = Repair { hashed: repair.hashed, copied: repair.copied, ..fresh };
        }
        let is_comparing = repair.is_comparing(geometry);
        let steps_max = if is_comparing || !is_serving || self.last_submitted + BUSY_FOR < self.now
        {
            STEPS_IDLE
        } else if (head.0 - link.applied.0) * 2 > self.config.window_writes as u64 {
            STEPS_BEHIND
        } else {
            let chunks = (self.window.disk_bytes / geometry.chunk_bytes()) as usize;
            chunks.max(self.window.len() / 2).clamp(STEPS_BUSY, STEPS_MAX)
        };
        let is_capped = !is_comparing && is_serving;
        if repair.flights.len() >= steps_max || (is_capped && self.now < self.next_chunk_at) {
            return false;
        }
        let reservation = reserve(match (is_comparing, repair.takes_sums()) {
            (true, true) => geometry.fanout() as usize * (8 + size_of::<ListedSums>()),
            (true, false) => geometry.fanout() as usize * 8,
            (false, _) => geometry.chunk_bytes() as usize,
        });
        // Clients that wait for this very repair may hold every buffer but the pool's headroom.
        if reservation.is_none() && !repair.flights.is_empty() {
            return false;
        }
        let next = if is_comparing {
            repair.next_comparison(geometry)
        } else {
            repair.next_chunk(can_salvage)
        };
        let Some((level, index)) = next else { return false };
        if is_capped {
            self.next_chunk_at = self.next_chunk_at.max(self.now - BURST) + cost;
        }
        self.next_step_id = self.next_step_id.wrapping_add(1);
        let stage = Stage::Due(reservation.filter(|_| level != Level::Hash));
        repair.flights.push_back(Flight {
            step: Step { id: self.next_step_id, level, index },
            position: head,
            stage,
        });
        true
    }

    pub(super) fn repair_deadline(&self) -> Option<crate::Instant> {
        let waits = |link: &super::Link<P>| {
            link.repair.as_ref().is_some_and(|repair| repair.has_chunks_waiting())
        };
        (self.links.iter().any(waits) || !self.transfers.is_empty()).then_some(self.next_chunk_at)
    }

    /// Sends the steps whose place in the link's stream has come. False if the stream must wait.
    #[cold]
    #[inline(never)]
    pub(super) fn send_due_steps(
        &mut self,
        index: usize,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        let position = self.links[index].sent;
        for (target, link) in self.links.iter_mut().enumerate() {
            let Some(repair) = &mut link.repair else { continue };
            let (is_source, is_target) = (repair.source == index, target == index);
            for flight in repair.flights.iter_mut().filter(|flight| flight.position <= position) {
                flight.stage = match &mut flight.stage {
                    Stage::Due(reservation) if is_source => {
                        if !Message::Describe(flight.step).send(envelope, send) {
                            return false;
                        }
                        Stage::Asked(reservation.take())
                    }
                    Stage::Due(_) | Stage::Asked(_) if is_target => return false,
                    &mut Stage::Described { stamp, ref description } if is_target => {
                        let bytes = description.as_ref().map_or(&[][..], P::as_ref);
                        let header = Message::Match { step: flight.step, stamp }
                            .header(envelope, checksum(bytes));
                        if !send(&header, description.as_ref().map_or(Body::Empty, Body::Shared)) {
                            return false;
                        }
                        if flight.step.level.is_copy() {
                            link.repair_bytes += bytes.len() as u64;
                        }
                        Stage::Delivered { stamp }
                    }
                    _ => continue,
                };
            }
        }
        true
    }

    #[cold]
    #[inline(never)]
    pub(super) fn handle_step(
        &mut self,
        from: usize,
        id: u32,
        stamp: u64,
        is_damaged: bool,
        payload: Option<P>,
    ) -> Result<(), Violation> {
        let (geometry, cost) = (self.config.geometry, self.chunk_cost());
        let found = self.links.iter_mut().enumerate().find_map(|(target, link)| {
            let repair = link.repair.as_mut()?;
            let index = repair.flights.iter().position(|flight| flight.step.id == id)?;
            Some((target, repair, index))
        });
        let Some((target, repair, index)) = found else { return Ok(()) };
        let (flight, bytes) =
            (&mut repair.flights[index], payload.as_ref().map_or(&[][..], P::as_ref));
        match flight.stage {
            Stage::Asked(_)
                if from == repair.source
                    && is_damaged
                    && matches!(flight.step.level, Level::Hash | Level::Bytes) =>
            {
                let chunk = flight.step.index;
                repair.flights.remove(index);
                let demand = self.demand_inspection(&geometry.bytes_of(chunk));
                self.links[target]
                    .repair
                    .iter_mut()
                    .for_each(|repair| repair.damaged.push_back((chunk, demand)));
                Ok(())
            }
            Stage::Asked(_) if from == repair.source && flight.step.fits(geometry, bytes) => {
                // Zeros are neither read nor sent.
                if bytes.is_empty() {
                    self.next_chunk_at = self.next_chunk_at - cost;
                }
                flight.stage = Stage::Described { stamp, description: payload };
                Ok(())
            }
            Stage::Delivered { stamp: given } if from == target => {
                let step = flight.step;
                repair.flights.remove(index);
                repair.finish(geometry, step, stamp == given, bytes).ok_or(Violation::NeverSent)
            }
            _ => Err(Violation::NeverSent),
        }
    }

    pub(super) fn owes_a_step(&self, index: usize) -> bool {
        let mut repairs = (0..)
            .zip(&self.links)
            .filter_map(|(target, link)| Some((target, link.repair.as_ref()?)));
        repairs.any(|(target, repair)| {
            repair.flights.iter().any(|flight| match flight.stage {
                Stage::Due(_) | Stage::Asked(_) => repair.source == index,
                Stage::Delivered { .. } => target == index,
                Stage::Described { .. } => false,
            })
        })
    }

    /// A moving average, so that the estimate follows a change of load or of the cap.
    pub(super) fn measure_repairs(&mut self) {
        for repair in self.links.iter_mut().filter_map(|link| link.repair.as_mut()) {
            let done = repair.done - std::mem::replace(&mut repair.done_at_check, repair.done);
            let (latest, before) =
                (done as f64 / HEARTBEAT.as_secs_f64(), repair.chunks_per_second);
            repair.chunks_per_second =
                if before == 0.0 { latest } else { 0.75 * before + 0.25 * latest };
        }
    }
}
