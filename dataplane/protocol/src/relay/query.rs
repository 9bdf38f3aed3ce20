//! One question, asked of several links at the same position of the stream.

use super::{LINKS_MAX, Link, Relay};
use crate::wire::{Envelope, Message};
use crate::{Body, Geometry, Header, Level, Seq, Step, Violation};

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

    pub(super) fn insert(&mut self, link: usize) {
        self.0 |= 1 << link;
    }

    pub(super) fn remove(&mut self, link: usize) {
        self.0 &= !(1 << link);
    }

    pub(super) fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl FromIterator<usize> for Links {
    fn from_iter<I: IntoIterator<Item = usize>>(links: I) -> Self {
        Self(links.into_iter().fold(0, |bits, link| bits | 1 << link))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Query {
    pub step: Step,
    pub position: Seq,
    pub links: Links,
    unasked: Links,
    unanswered: Links,
}

impl Query {
    /// Asks the link if its stream has come to the position. False if there was no room.
    pub(super) fn send<P>(
        &mut self,
        link: usize,
        sent: Seq,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        if self.unasked.contains(link) && self.position <= sent {
            if !Message::Describe(self.step).send(envelope, send) {
                return false;
            }
            self.unasked.remove(link);
        }
        true
    }

    pub(super) fn awaits(&self, link: usize) -> bool {
        self.unanswered.contains(link)
    }

    pub(super) fn is_answered(&self) -> bool {
        self.unanswered.is_empty()
    }

    pub(super) fn handle_answer(
        &mut self,
        link: usize,
        geometry: Geometry,
        answer: &[u8],
    ) -> Result<(), Violation> {
        let is_valid =
            self.awaits(link) && !self.unasked.contains(link) && self.step.fits(geometry, answer);
        is_valid.then(|| self.unanswered.remove(link)).ok_or(Violation::NeverSent)
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    pub(super) fn links_where(&self, matches: impl Fn(&Link<P>) -> bool) -> Links {
        (0..self.links.len()).filter(|&link| matches(&self.links[link])).collect()
    }

    pub(super) fn new_query(&mut self, level: Level, index: u64, links: Links) -> Query {
        self.next_step_id = self.next_step_id.wrapping_add(1);
        let (step, position) = (Step { id: self.next_step_id, level, index }, self.stream_end());
        Query { step, position, links, unasked: links, unanswered: links }
    }
}
