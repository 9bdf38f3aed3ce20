//! What the unbound queues and a volume both do with their queues.

use super::queue::{Member, Queue};
use super::{Ending, Instruction, QueueId, Report};
use crate::Traffic;
use crate::connection_table::{ConnectionTable, Ended, Turn};

impl ConnectionTable<Queue> {
    pub(super) fn execute(
        &mut self,
        id: QueueId,
        instruction: Instruction,
        traffic: &Traffic,
        report: &mut impl FnMut(QueueId, Report),
    ) {
        let Some(queue) = self.find(|queue| queue.id == id) else { return };
        match instruction {
            Instruction::Answer(slot, answer) => queue.answer(slot, &answer, traffic),
            Instruction::Abort(slot) => queue.abort(slot),
            Instruction::Unlock => queue.unlock(),
            Instruction::Promote => queue.member.iter_mut().for_each(|own| own.is_spare = false),
            Instruction::Supersede => queue.member.iter_mut().for_each(Member::supersede),
            Instruction::Close => self.dismiss(|queue| queue.id == id, report),
        }
    }

    pub(super) fn dismiss(
        &mut self,
        ends: impl Fn(&Queue) -> bool,
        report: &mut impl FnMut(QueueId, Report),
    ) {
        let ends = |queue: &Queue| {
            ends(queue).then(|| report(queue.id, Report::Closed(Ending::Dismissed))).is_some()
        };
        self.close_where(ends);
    }
}

impl Queue {
    /// Reports its end, if that is the outcome.
    pub(super) fn unless_ended(
        &self,
        outcome: Result<bool, Ending>,
        report: &mut impl FnMut(QueueId, Report),
    ) -> Turn {
        outcome.map_err(|ending| {
            report(self.id, Report::Closed(ending));
            Ended
        })
    }
}
