//! Keeps logins and refusals from pushing all else out of the event log, and each other.

use std::collections::{HashMap, HashSet};

use super::events::Entry;

/// The most different entries in a period, in all and of one peer.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    total: usize,
    per_peer: usize,
}

pub(super) const LOGINS: Allowance = Allowance { total: 1000, per_peer: 200 };
pub(super) const REFUSALS: Allowance = Allowance { total: 100, per_peer: 10 };

/// The entries of one kind in the present period.
#[derive(Default)]
pub(super) struct Tally {
    seen: HashSet<[Option<String>; 3]>,
    per_peer: HashMap<String, usize>,
    left_out: usize,
}

impl Tally {
    /// An entry that the period has had already is only counted.
    pub(super) fn admits(&mut self, allowance: Allowance, peer: &str, entry: &Entry) -> bool {
        let has_room = self.seen.len() < allowance.total
            && self.per_peer.get(peer).is_none_or(|&count| count < allowance.per_peer);
        let is_admitted = has_room
            && self.seen.insert([entry.volume.clone(), entry.by.clone(), entry.cause.clone()]);
        match is_admitted {
            true => *self.per_peer.entry(peer.into()).or_default() += 1,
            false => self.left_out += 1,
        }
        is_admitted
    }

    /// Begins a new period. Returns how many entries the last one has left out.
    pub(super) fn restart(&mut self) -> usize {
        std::mem::take(self).left_out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_peers_flood_leaves_room_for_another_and_is_counted() {
        let mut tally = Tally::default();
        let mut admits = |peer, number: usize| {
            let cause = Some(format!("{peer} {number}"));
            tally.admits(REFUSALS, peer, &Entry { cause, ..Entry::default() })
        };
        assert_eq!((0..1000).filter(|&number| admits("a", number)).count(), 10);
        assert_eq!([admits("b", 0), admits("b", 0)], [true, false]);
        assert_eq!([tally.restart(), tally.restart()], [991, 0]);
    }
}
