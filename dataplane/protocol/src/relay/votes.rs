//! Counts the votes, and answers what they allow.

use super::window::Entry;
use super::{Link, PerLink, Relay};
use crate::{Durability, Rank, RequestError, Seq};

impl<P: AsRef<[u8]>> Relay<P> {
    pub fn majority(&self) -> usize {
        self.members.len() / 2 + 1
    }

    pub(super) fn count(&self, matches: impl Fn(&Link<P>) -> bool) -> usize {
        self.links.iter().filter(|link| matches(link)).count()
    }

    pub(super) fn has_majority(&self) -> bool {
        self.count(Link::votes) >= self.majority()
    }

    pub(super) fn has_working_majority(&self) -> bool {
        self.count(|link| link.votes() && !link.health.is_stuck()) >= self.majority()
    }

    /// The highest value that a majority of the members has reached, among current ones.
    pub(super) fn reached_by_majority<T: Ord + Copy>(
        &self,
        value: impl Fn(&Link<P>) -> T,
    ) -> Option<T> {
        let mut values: PerLink<T> = PerLink::new();
        for link in self.links.iter().filter(|link| link.votes()) {
            // An insertion sort, since there are so few.
            let mut place = values.len();
            values.push(value(link));
            while place > 0 && values[place - 1] > values[place] {
                values.swap(place - 1, place);
                place -= 1;
            }
        }
        values.len().checked_sub(self.majority()).map(|index| values[index])
    }

    /// No recovery takes back a write up to here, unless a majority has lost power.
    pub(super) fn settled(&self) -> Seq {
        match self.config.durability {
            Durability::Flush => self.acknowledged,
            Durability::Always => self.durable.unwrap_or_default(),
        }
    }

    pub(super) fn tally(&mut self) {
        if let Some(applied) = self.reached_by_majority(|link| link.applied) {
            while self.acknowledged < applied {
                self.acknowledged = self.acknowledged.next();
                let entry =
                    self.window.get_mut(self.acknowledged).expect("kept until acknowledged");
                self.zeroing_bytes -= entry.zeroing_bytes();

                if let Some(waiter) = entry.waiter.take() {
                    self.history.answered = Rank { epoch: self.epoch, seq: self.acknowledged };
                    self.completions.push_back(waiter.completion(Ok(None), self.decider));
                }
            }
            self.tally_durable();
            self.answer_reads();
        }
        let followers = self.links.iter().filter(|link| link.is_following());
        let applied = followers.map(|link| link.applied).fold(self.acknowledged, Seq::min);
        self.window.retire(applied, self.durable.unwrap_or_default());
    }

    fn tally_durable(&mut self) {
        if self.links.iter().any(|link| Some(link.durable) > self.durable) {
            self.durable = self.durable.max(self.reached_by_majority(|link| link.durable));
        }
        if self.next_table.is_some() {
            self.settle_table();
        }
        while let Some(&(seq, waiter)) = self.flush_waiters.front()
            && Some(seq) <= self.durable
        {
            self.flush_waiters.pop_front();
            self.completions.push_back(waiter.completion(Ok(None), self.decider));
        }
    }

    /// The writes stay in the stream until its epoch ends: some replicas may have them.
    pub(super) fn fail_waiting(&mut self, error: RequestError) {
        self.long_zeroing.iter_mut().for_each(|zeroing| zeroing.error = Some(error));
        self.fail_swaps(error);
        self.fail_flushes(error);
        let waiters = self.window.take_waiters().chain(self.reads.abandon_all());
        let waiters = waiters.chain(self.confirmations.drain(..).map(|it| it.waiter));
        self.completions.extend(waiters.map(|waiter| waiter.failure(error)));
    }

    /// Fails a write that no majority can take, so that no later epoch meets it again.
    pub(super) fn give_up_write(&mut self, seq: Seq) {
        let is_open = |entry: &&mut Entry<P>| entry.length > 0 && !entry.is_given_up;
        let Some(entry) = self.window.get_mut(seq).filter(is_open) else { return };
        if seq <= self.acknowledged {
            return;
        }
        entry.is_given_up = true;
        // A FUA write waits among the flushes, before any that came after it.
        let index = self.flush_waiters.iter().position(|&(other, _)| other == seq && entry.fua);
        let waiter = entry.waiter.take().or_else(|| Some(self.flush_waiters.remove(index?)?.1));
        self.completions.extend(waiter.map(|waiter| waiter.failure(RequestError::Unwritable)));
    }

    /// FUA writes too.
    pub(super) fn fail_flushes(&mut self, error: RequestError) {
        let waiters = self.flush_waiters.drain(..);
        self.completions.extend(waiters.map(|(_, waiter)| waiter.failure(error)));
    }
}
