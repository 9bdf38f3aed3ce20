//! Drives all that goes on beside the clients' requests, and hands each answer to whoever asked.

use super::Relay;
use super::healing::Check;
use super::inspection::{Inspection, Purpose, Turn};
use super::swaps::FIRST_SWAP;
use super::transfer::Aim;
use super::walk::Walk;
use super::zeroing::PIECE;
use crate::wire::Envelope;
use crate::{Body, Completion, Header, Instant, Violation};

impl<P: AsRef<[u8]>> Relay<P> {
    /// Starts the repairs' steps and the inspections that are due. Call it each turn, before clients
    /// take the buffers.
    #[inline]
    pub fn drive_background(&mut self, mut reserve: impl FnMut(usize) -> Option<P>) -> bool {
        self.has_steps && self.drive_steps(&mut reserve)
    }

    #[cold]
    #[inline(never)]
    fn drive_steps(&mut self, reserve: &mut impl FnMut(usize) -> Option<P>) -> bool {
        let mut worked =
            self.drive_reconciliation() | self.drive_verification() | self.start_demands();
        worked |=
            self.drive_inspections(reserve) | self.drive_space() | self.drive_repairs(reserve);
        worked |= self.drive_transfers(reserve) | self.drive_healing();
        worked |=
            self.take_own_completions() | self.drive_restore(reserve) | self.drive_long_zeroing();
        worked |= self.drive_swaps();
        self.note_steps();
        worked
    }

    /// Those of the requests that the relay has made itself.
    fn take_own_completions(&mut self) -> bool {
        let count = self.completions.len();
        while let Some(index) = self.completions.iter().position(|it| it.tag.is_reserved()) {
            let completion = self.completions.remove(index).expect("it was found");
            self.tickets_out -= 1;
            self.handle_own_completion(completion);
        }
        self.completions.len() < count
    }

    #[cold]
    #[inline(never)]
    pub(super) fn handle_own_completion(&mut self, completion: Completion<P>) {
        if completion.tag == PIECE {
            self.finish_piece(completion)
        } else if completion.tag.0 >= FIRST_SWAP.0 {
            self.finish_comparison(completion)
        } else {
            self.finish_restore_job(completion)
        }
    }

    pub(super) fn note_steps(&mut self) {
        self.has_steps = self.has_background_work();
    }

    pub(super) fn has_background_work(&self) -> bool {
        self.verification.is_some()
            || self.reconciliation.is_some()
            || !self.inspections.is_empty()
            || self.damage.has_demands()
            || !self.transfers.is_empty()
            || self.healing.is_pending()
            || self.restore.is_some()
            || self.long_zeroing.is_some()
            || !self.swaps.is_empty()
            || self.is_asking_about_space()
            || self.count(|link| link.repair.is_some()) > 0
    }

    pub(super) fn count_inspections(&self, matches: impl Fn(Purpose) -> bool) -> usize {
        self.inspections.iter().filter(|inspection| matches(inspection.purpose)).count()
    }

    /// False if the chunk is being inspected already. During a reconciliation the others stand still.
    pub(super) fn start_inspection(&mut self, chunk: u64, purpose: Purpose) -> bool {
        let is_free = purpose == Purpose::Reconciliation
            || self.inspections.iter().all(|other| other.chunk != chunk);
        if is_free {
            self.inspections.push_back(Inspection::new(chunk, purpose, self.now));
        }
        is_free
    }

    fn drive_inspections(&mut self, reserve: &mut impl FnMut(usize) -> Option<P>) -> bool {
        if self.has_transfer(Aim::Reconciliation) {
            return false;
        }
        let (mut worked, mut has_met_demand) = (false, false);
        self.note_fetches();
        let mut inspections = std::mem::take(&mut self.inspections);
        inspections.retain_mut(|inspection| {
            let mut turn = Turn::Advanced;
            while turn == Turn::Advanced {
                turn = self.advance_inspection(inspection, reserve);
                worked |= turn != Turn::Waits;
            }
            match inspection.purpose {
                _ if turn == Turn::Waits => return true,
                Purpose::Demand(_) => has_met_demand = true,
                Purpose::Verification { .. } => self.note_verified_chunk(inspection),
                // Writes that were under way make copies differ, which is no damage.
                Purpose::Reconciliation => {
                    self.note_reconciled(inspection);
                    return false;
                }
            }
            self.record_inspection(inspection);
            false
        });
        self.inspections = inspections;
        if has_met_demand {
            self.pursue_reads();
            self.answer_reads();
        }
        let is_holding =
            self.inspections.iter().any(|inspection| inspection.is_holding_writes(self.now));
        worked | (std::mem::replace(&mut self.is_holding_writes, is_holding) != is_holding)
    }

    fn note_reconciled(&mut self, inspection: &Inspection<P>) {
        let geometry = self.config.geometry;
        let is_whole =
            |link: usize| inspection.verdict.held[link] == geometry.blocks_of(inspection.chunk);
        if !inspection.patients.iter().all(is_whole) {
            self.inspect(geometry.bytes_of(inspection.chunk).start);
        }
    }

    pub(super) fn background_deadline(&self) -> Option<Instant> {
        let inspections = self.inspections.iter().flat_map(Inspection::deadlines);
        let others = [
            self.repair_deadline(),
            self.verification_deadline(),
            self.reconciliation_deadline(),
            self.restore.as_ref().map(|restore| restore.starts_at),
        ];
        let checks =
            self.verification.iter().flat_map(|pass| &pass.checks).map(|check| check.due_at);
        inspections
            .chain(checks)
            .chain(others.into_iter().flatten())
            .filter(|&due| due > self.now)
            .min()
    }

    /// What was read before this write must not be written after it.
    #[cold]
    #[inline(never)]
    pub(super) fn note_overwrite(&mut self, offset: u64, length: u32) {
        let (geometry, bytes) = (self.config.geometry, offset..offset + u64::from(length));
        for inspection in &mut self.inspections {
            inspection.overwritten |= geometry.blocks_touching(inspection.chunk, &bytes);
        }
        if length > 0 {
            self.damage.outdate(geometry.chunks_touching(&bytes));
        }
    }

    fn walks(&mut self) -> impl Iterator<Item = &mut Walk> {
        let verification = self.verification.iter_mut().map(|verification| &mut verification.walk);
        verification
            .chain(self.reconciliation.iter_mut().map(|reconciliation| &mut reconciliation.walk))
    }

    fn checks(&mut self) -> impl Iterator<Item = &mut Check> {
        self.verification.iter_mut().flat_map(|verification| &mut verification.checks)
    }

    /// What a link has said counts only within one stream.
    pub(super) fn restart_queries_of(&mut self, link: usize) {
        self.inspections.iter_mut().for_each(|inspection| inspection.forget(link));
        self.walks().for_each(|walk| _ = walk.query.take_if(|query| query.links.contains(link)));
        self.verification.iter_mut().for_each(|verification| verification.vouches_for[link] = None);
        self.verification.iter_mut().for_each(|pass| pass.drop_check_of(link));
        self.transfers.retain(|transfer| transfer.source != link && transfer.target != link);
        self.shortage.iter_mut().for_each(|shortage| shortage.forget_answers());
    }

    /// Sends the questions whose place in the link's stream has come. False if there is no room.
    #[cold]
    #[inline(never)]
    pub(super) fn send_due_queries(
        &mut self,
        link: usize,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        let sent = self.links[link].sent;
        self.inspections.iter_mut().all(|inspection| inspection.send(link, sent, envelope, send))
            && self
                .walks()
                .flat_map(|walk| &mut walk.query)
                .all(|query| query.send(link, sent, envelope, send))
            && self
                .checks()
                .flat_map(|check| &mut check.query)
                .all(|query| query.send(link, sent, envelope, send))
            && (self.shortage.iter_mut().flat_map(|shortage| shortage.queries()))
                .all(|query| query.send(link, sent, envelope, send))
    }

    pub(super) fn owes_an_answer(&mut self, link: usize) -> bool {
        self.inspections.iter().any(|inspection| inspection.awaits(link))
            || self.walks().any(|walk| walk.query.is_some_and(|query| query.awaits(link)))
            || self
                .shortage
                .iter_mut()
                .flat_map(|shortage| shortage.queries())
                .any(|query| query.awaits(link))
            || self.checks().any(|check| check.query.is_some_and(|query| query.awaits(link)))
            || self.transfers.iter().any(|transfer| transfer.awaits(link))
            || self.owes_a_step(link)
    }

    /// An answer that fits no question belongs to one that has been given up.
    #[cold]
    #[inline(never)]
    pub(super) fn handle_answer(
        &mut self,
        link: usize,
        id: u32,
        stamp: u64,
        is_damaged: bool,
        mut payload: Option<P>,
    ) -> Result<(), Violation> {
        if let Some(result) = self.handle_transfer_answer(link, id, stamp, &mut payload) {
            return result;
        }
        let geometry = self.config.geometry;
        if let Some(inspection) =
            self.inspections.iter_mut().find(|inspection| inspection.has_asked(id))
        {
            return inspection.handle_answer(link, geometry, stamp, payload);
        }
        let bytes = payload.as_ref().map_or(&[][..], P::as_ref);
        if let Some(walk) =
            self.walks().find(|walk| walk.query.is_some_and(|query| query.step.id == id))
        {
            return walk.handle_answer(link, geometry, bytes);
        }
        if let Some(check) =
            self.checks().find(|check| check.query.is_some_and(|query| query.step.id == id))
        {
            return check.handle_answer(link, geometry, stamp, bytes);
        }
        match self
            .shortage
            .as_mut()
            .and_then(|shortage| shortage.handle_answer(link, id, geometry, bytes))
        {
            Some(result) => result,
            None => self.handle_step(link, id, stamp, is_damaged, payload),
        }
    }
}
