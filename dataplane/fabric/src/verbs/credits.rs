//! Flow control: a message is sent only into a receive that the peer is known to have posted.
//!
//! Grants ride on every message. When there is none to ride on they go in a credit message, which
//! has credits of its own kind, so that a receiver that is behind can still be told things.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Error;

pub(super) const DATA_CREDITS: u8 = 64;
pub(super) const CONTROL_CREDITS: u8 = 4;

/// Running totals modulo 256, so a later message makes every earlier one redundant.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(super) struct Grants {
    data_limit: u8,
    control_limit: u8,
    /// Rendezvous payloads fetched.
    pulled: u8,
}

/// Each side starts with one receive posted, for the first credit message.
const INITIAL: Grants = Grants { data_limit: 0, control_limit: 1, pulled: 0 };

#[derive(Debug)]
pub(super) struct Credits {
    from_peer: Grants,
    data_sent: u8,
    control_sent: u8,
    data_received: u8,
    control_received: u8,
    /// What we could grant, and what we last did.
    available: Grants,
    announced: Grants,
    /// The peer's first receive has no room for a payload, so a credit message must take it.
    has_spoken: bool,
}

impl Credits {
    pub(super) fn new() -> Self {
        Self {
            from_peer: INITIAL,
            data_sent: 0,
            control_sent: 0,
            data_received: 0,
            control_received: 0,
            available: INITIAL,
            announced: INITIAL,
            has_spoken: false,
        }
    }

    pub(super) fn take_for_data(&mut self) -> bool {
        let has_credit = self.has_spoken && self.from_peer.data_limit != self.data_sent;
        self.data_sent = self.data_sent.wrapping_add(has_credit.into());
        has_credit
    }

    /// Whether a credit message is both due and allowed. If so, it must be sent.
    pub(super) fn take_for_control(&mut self) -> bool {
        let (now, told) = (self.available, self.announced);
        let data_owed = now.data_limit.wrapping_sub(told.data_limit);
        let control_owed = now.control_limit.wrapping_sub(told.control_limit);
        let peer_is_blocked = told.data_limit == self.data_received;
        // Answering each credit message with another would never end, so it takes two.
        let is_due = now.pulled != told.pulled
            || control_owed >= 2
            || data_owed >= DATA_CREDITS / 2
            || (data_owed > 0 && peer_is_blocked);
        // The last credit must give one back, or both sides could end up with none.
        let credits = self.from_peer.control_limit.wrapping_sub(self.control_sent);
        let goes = is_due && credits > u8::from(control_owed == 0);
        self.control_sent = self.control_sent.wrapping_add(goes.into());
        goes
    }

    /// Stamps an outgoing message.
    pub(super) fn announce(&mut self) -> Grants {
        self.has_spoken = true;
        self.announced = self.available;
        self.announced
    }

    /// Takes in a message's grants. Returns how many more of our payloads the peer has fetched.
    pub(super) fn receive(&mut self, grants: Grants, is_control: bool) -> Result<u8, Error> {
        let (count, limit) = if is_control {
            (&mut self.control_received, self.announced.control_limit)
        } else {
            (&mut self.data_received, self.announced.data_limit)
        };
        if *count == limit {
            return Err(Error::Malformed("a message without a credit"));
        }
        *count = count.wrapping_add(1);
        if grants.data_limit.wrapping_sub(self.data_sent) > DATA_CREDITS
            || grants.control_limit.wrapping_sub(self.control_sent) > CONTROL_CREDITS
        {
            return Err(Error::Malformed("more credits than exist"));
        }
        Ok(grants.pulled.wrapping_sub(std::mem::replace(&mut self.from_peer, grants).pulled))
    }

    pub(super) fn note_pulled(&mut self) {
        self.available.pulled = self.available.pulled.wrapping_add(1);
    }

    /// `posted` receives with a payload buffer now wait for the peer.
    pub(super) fn note_posted(&mut self, posted: usize) {
        if let Some(for_data) = posted.checked_sub(CONTROL_CREDITS.into()) {
            self.available.data_limit = self.data_received.wrapping_add(for_data as u8);
            self.available.control_limit = self.control_received.wrapping_add(CONTROL_CREDITS);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    struct Side {
        credits: Credits,
        inbox: VecDeque<(Grants, bool)>,
        undelivered: usize,
        has_received: bool,
        to_send: usize,
        delivered: usize,
    }

    /// One step of one side. Returns whether it did anything.
    fn step(side: &mut Side, peer: &mut Side, action: u8) -> bool {
        let posted = |side: &Side| usize::from(DATA_CREDITS + CONTROL_CREDITS) - side.undelivered;
        side.credits.note_posted(posted(side));
        match action {
            0 => {
                let Some((grants, is_control)) = side.inbox.pop_front() else { return false };
                assert!(is_control || side.has_received, "data went into the first receive");
                side.has_received = true;
                side.credits.receive(grants, is_control).unwrap();
                side.undelivered += usize::from(!is_control);
            }
            1 if side.undelivered > 0 => {
                side.undelivered -= 1;
                side.delivered += 1;
                if side.delivered.is_multiple_of(3) {
                    side.credits.note_pulled();
                }
            }
            2 if side.to_send > 0 && side.credits.take_for_data() => {
                side.to_send -= 1;
                peer.inbox.push_back((side.credits.announce(), false));
            }
            3 if side.credits.take_for_control() => {
                peer.inbox.push_back((side.credits.announce(), true))
            }
            _ => return false,
        }
        assert!(peer.inbox.len() <= posted(peer), "a message found no receive");
        true
    }

    /// However the two sides interleave, no receive is overrun, all arrives, and they fall silent.
    #[test]
    fn any_schedule_delivers_everything_and_ends() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let totals = [random.usize(..1000), random.usize(..1000)];
            let [mut left, mut right] = totals.map(|to_send| Side {
                credits: Credits::new(),
                inbox: VecDeque::new(),
                undelivered: 0,
                has_received: false,
                to_send,
                delivered: 0,
            });
            let mut act = |choice: u8| match choice / 4 {
                0 => step(&mut left, &mut right, choice % 4),
                _ => step(&mut right, &mut left, choice % 4),
            };
            for _ in 0..500 {
                let choice = random.u8(..8);
                (0..random.usize(..80)).for_each(|_| _ = act(choice));
            }
            let is_silent = (0..10_000).any(|_| (0..8).filter(|&choice| act(choice)).count() == 0);
            assert!(is_silent, "seed {seed}");
            assert_eq!([right.delivered, left.delivered], totals, "seed {seed}");
            assert_eq!(
                left.credits.from_peer.pulled, right.credits.available.pulled,
                "seed {seed}"
            );
        }
    }
}
