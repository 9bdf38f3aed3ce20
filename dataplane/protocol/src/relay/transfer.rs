//! Passes the blocks that one replica keeps for snapshots on to another.
//!
//! The two compare digests of overviews and then of regions, and then list the chunks that differ. So
//! the work is in proportion to the difference. What the target does with it depends on its own state:
//! in a repair it becomes equal, as an epoch's source it adds what it lacks, and when current it only
//! replaces the blocks that it has lost.

use std::collections::VecDeque;

use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

use super::repair::{BURST, STEPS_BEHIND, STEPS_IDLE};
use super::{LinkState, Relay};
use crate::wire::{Envelope, Message};
use crate::{
    Body, Differences, Geometry, Header, LayerIndex, Level, Seq, SnapshotId, Step, Violation,
    checksum,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Aim {
    /// As a repair begins, the target drops the snapshots that are gone, which frees their space.
    Deletions,
    /// As it ends, and the images are equal, the target gets the rest.
    Repair,
    /// Before a crash is settled, the source gets what a witness has kept. It may then take that one's
    /// later bytes, and its own disk may have lost a block that it had kept.
    Reconciliation,
    Healing,
}

#[derive(Debug)]
enum Stage<P> {
    /// The buffer is held so that the description finds one, as for a read.
    Due(Option<P>),
    Asked {
        _reservation: Option<P>,
    },
    Described {
        stamp: u64,
        description: Option<P>,
    },
    Delivered,
}

#[derive(Debug)]
struct Flight<P> {
    step: Step,
    position: Seq,
    stage: Stage<P>,
}

#[derive(Debug)]
pub(super) struct Transfer<P> {
    pub aim: Aim,
    pub source: usize,
    pub target: usize,
    /// Each step's findings go in front, which keeps this short.
    steps: VecDeque<(Level, u64)>,
    overviews: std::ops::Range<u64>,
    /// In the order of their positions, which is also that of their delivery.
    flights: VecDeque<Flight<P>>,
}

impl<P> Transfer<P> {
    fn next_step(&self) -> Option<(Level, u64)> {
        let overview = self.overviews.clone().next().map(|index| (Level::KeptRegions, index));
        self.steps.front().copied().or(overview)
    }

    pub(super) fn awaits(&self, link: usize) -> bool {
        self.flights.iter().any(|flight| match flight.stage {
            Stage::Due(_) | Stage::Asked { .. } => self.source == link,
            Stage::Delivered => self.target == link,
            Stage::Described { .. } => false,
        })
    }

    /// Takes in the target's answer.
    fn finish(&mut self, geometry: Geometry, step: Step, answer: &[u8]) -> Option<()> {
        let (level, units) = match step.level {
            Level::KeptRegions => (Level::KeptChunks, geometry.regions_of(step.index)),
            Level::KeptChunks => (Level::KeptList, geometry.chunks_of(step.index)),
            Level::KeptList => {
                let lacking = <[U32]>::ref_from_bytes(answer).ok()?;
                // Only a list that finds nothing lacking lets the target drop what it has too much.
                if self.aim == Aim::Repair && !lacking.is_empty() {
                    self.steps.push_front((Level::KeptList, step.index));
                }
                // Oldest first, since a block also serves the older snapshots that lack their own.
                for id in lacking.iter().rev() {
                    let index = LayerIndex { chunk: step.index, snapshot: SnapshotId(id.get()) };
                    self.steps.push_front((Level::KeptBlocks, index.into()));
                }
                return Some(());
            }
            _ => return Some(()),
        };
        for index in Differences::read_from_bytes(answer).ok()?.suspect.iter() {
            let unit = Some(units.start + index).filter(|unit| units.contains(unit))?;
            self.steps.push_front((level, unit));
        }
        Some(())
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    pub(super) fn start_transfer(&mut self, aim: Aim, source: usize, target: usize) {
        let (first, overviews) = match aim {
            Aim::Deletions => (Some(Level::Deletions), 0),
            Aim::Repair => (Some(Level::Table), self.config.geometry.overviews()),
            Aim::Reconciliation | Aim::Healing => (None, self.config.geometry.overviews()),
        };
        self.transfers.push(Transfer {
            aim,
            source,
            target,
            steps: first.map(|level| (level, 0)).into_iter().collect(),
            overviews: 0..overviews,
            flights: VecDeque::with_capacity(STEPS_IDLE),
        });
        self.has_steps = true;
    }

    pub(super) fn has_transfer(&self, aim: Aim) -> bool {
        self.transfers.iter().any(|transfer| transfer.aim == aim)
    }

    /// Whether a repair's target is between its transfer and its join.
    pub(super) fn is_repair_ending(&self) -> bool {
        self.has_transfer(Aim::Repair)
            || self.count(|link| link.is_whole() && !link.is_current()) > 0
    }

    /// Whether the link's repair must cover snapshots.
    pub(super) fn needs_snapshots(&self, link: usize) -> bool {
        self.links[link].has_snapshots || !self.latest_snapshots().is_blank()
    }

    pub(super) fn drive_transfers(&mut self, reserve: &mut impl FnMut(usize) -> Option<P>) -> bool {
        let mut worked = false;
        for index in (0..self.transfers.len()).rev() {
            while self.start_transfer_step(index, reserve) {
                worked = true;
            }
            let transfer = &self.transfers[index];
            if transfer.flights.is_empty() && transfer.next_step().is_none() {
                let Transfer { aim, target, .. } = self.transfers.swap_remove(index);
                if aim == Aim::Repair {
                    self.links[target].end_repair(target);
                }
                worked = true;
            }
        }
        worked
    }

    fn start_transfer_step(
        &mut self,
        index: usize,
        reserve: &mut impl FnMut(usize) -> Option<P>,
    ) -> bool {
        let (geometry, position) = (self.config.geometry, self.stream_end());
        let is_capped = self.has_majority() && self.now < self.next_chunk_at;
        let snapshots = self.latest_snapshots().list.len();
        let transfer = &mut self.transfers[index];
        let Some((level, unit)) = transfer.next_step() else { return false };
        let lag = position.0 - self.links[transfer.target].applied.0;
        let steps_max =
            if lag * 2 > self.config.window_writes as u64 { STEPS_BEHIND } else { STEPS_IDLE };
        if transfer.flights.len() >= steps_max || (is_capped && level == Level::KeptBlocks) {
            return false;
        }
        let step = Step { id: self.next_step_id.wrapping_add(1), level, index: unit };
        let reservation = reserve(step.snapshot_bytes(geometry, snapshots));
        // Clients that wait for this very transfer may hold every buffer but the pool's headroom.
        if reservation.is_none() && !transfer.flights.is_empty() {
            return false;
        }
        if transfer.steps.pop_front().is_none() {
            transfer.overviews.next();
        }
        self.next_step_id = step.id;
        transfer.flights.push_back(Flight { step, position, stage: Stage::Due(reservation) });
        true
    }

    /// Sends the steps whose place in the link's stream has come. False if the stream must wait.
    #[cold]
    #[inline(never)]
    pub(super) fn send_due_transfers(
        &mut self,
        link: usize,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        let (position, mut may_go_on) = (self.links[link].sent, true);
        for transfer in &mut self.transfers {
            let (is_source, is_target) = (transfer.source == link, transfer.target == link);
            for flight in transfer.flights.iter_mut().filter(|flight| flight.position <= position) {
                flight.stage = match &mut flight.stage {
                    Stage::Due(reservation) if is_source => {
                        if !Message::Describe(flight.step).send(envelope, send) {
                            return false;
                        }
                        Stage::Asked { _reservation: reservation.take() }
                    }
                    // A block that is kept never changes, so healing need hold up no voter.
                    Stage::Due(_) | Stage::Asked { .. } if is_target => {
                        may_go_on &= transfer.aim == Aim::Healing;
                        break;
                    }
                    &mut Stage::Described { stamp, ref description } if is_target => {
                        let body = description.as_ref().map_or(Body::Empty, Body::Shared);
                        let length = body.bytes().len() as u64;
                        let message = Message::Match { step: flight.step, stamp };
                        if !send(&message.header(envelope, checksum(body.bytes())), body) {
                            return false;
                        }
                        if flight.step.level == Level::KeptBlocks {
                            self.links[link].repair_bytes += length;
                        }
                        Stage::Delivered
                    }
                    _ => continue,
                };
            }
        }
        may_go_on
    }

    /// `None` if no transfer has asked this. A target that was sent blocks has in `stamp` how many lost
    /// ones they have replaced.
    pub(super) fn handle_transfer_answer(
        &mut self,
        from: usize,
        id: u32,
        stamp: u64,
        payload: &mut Option<P>,
    ) -> Option<Result<(), Violation>> {
        let (transfer, index) = self.transfers.iter_mut().find_map(|transfer| {
            let index = transfer.flights.iter().position(|flight| flight.step.id == id)?;
            Some((transfer, index))
        })?;
        let (geometry, flight) = (self.config.geometry, &mut transfer.flights[index]);
        let (step, bytes) = (flight.step, payload.as_ref().map_or(&[][..], P::as_ref));
        let outcome = match flight.stage {
            Stage::Asked { .. } if from == transfer.source && step.fits(geometry, bytes) => {
                if step.level == Level::KeptBlocks {
                    let nanos = bytes.len() as u64 * 1_000_000_000 / self.config.repair_rate.max(1);
                    let cost = std::time::Duration::from_nanos(nanos);
                    self.next_chunk_at = self.next_chunk_at.max(self.now - BURST) + cost;
                }
                flight.stage = Stage::Described { stamp, description: payload.take() };
                Some(())
            }
            Stage::Delivered if from == transfer.target => {
                transfer.flights.remove(index);
                if step.level == Level::KeptBlocks && self.links[from].state == LinkState::Current {
                    let mended = u64::from(stamp.count_ones());
                    self.links[from].tally.mended_blocks += mended;
                    self.damage.mended_blocks += mended;
                }
                transfer.finish(geometry, step, bytes)
            }
            _ => None,
        };
        Some(outcome.ok_or(Violation::NeverSent))
    }
}
