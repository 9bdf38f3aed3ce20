//! The I/O queues that controllers have yet to open: how many they may, and which core each goes to.

use std::rc::Rc;
use std::time::Duration;

use tercet_frontend::nvme::{IO_QUEUES_ASSURED, TransportKind};

use super::state::{Association, ControllerKey, Path, State};
use crate::support::accept::Place;

/// How long a controller that has asked for queues keeps others from asking.
const TURN: Duration = Duration::from_secs(10);
/// With this many queues open, a host that asks gets only the assured ones.
const QUEUES_PLENTY: usize = 4096;
/// With this many open, only assured ones may connect. Hosts open what they were granted when they like.
pub(super) const QUEUES_MAX: usize = 8192;
/// The most connections that controllers wait for and that need no place at their listener.
const AWAITED_MAX: usize = 4096;

impl State {
    pub(super) fn are_queues_scarce(&self) -> bool {
        self.queues.len() >= QUEUES_PLENTY
    }

    /// The queue that asks is among those that are open.
    pub(super) fn has_room_for_queue(&self, number: u16) -> bool {
        number <= IO_QUEUES_ASSURED || self.queues.len() <= QUEUES_MAX
    }

    /// The controllers on this path that may open more I/O queues.
    fn expecting(&self, path: Path) -> impl Iterator<Item = &Association> {
        let all = self.subsystems.values().flatten();
        all.filter(move |own| own.path == path && own.missing_queues() > 0)
    }

    /// Frees the listener's place of a connection that a controller waits for. Linux opens all its
    /// queues before it sends Connect on any, so a few large hosts would else fill the places, and none
    /// could finish.
    pub(super) fn place_for(&mut self, path: Path, at_listener: Place) -> Place {
        let count = |token: &Rc<()>| Rc::strong_count(token) - 1;
        self.awaited.retain(|(_, token)| count(token) > 0);
        let own = self.awaited.iter().find(|(other, _)| *other == path).map(|(_, token)| token);
        let missing: usize = self.expecting(path).map(Association::missing_queues).sum();
        let total: usize = self.awaited.iter().map(|(_, token)| count(token)).sum();
        if own.map_or(0, count) >= missing || total >= AWAITED_MAX {
            return at_listener;
        }
        Place::apart(own.cloned().unwrap_or_else(|| {
            let token = Rc::new(());
            self.awaited.push((path, token.clone()));
            token
        }))
    }

    /// Guesses the core for an I/O queue that must have one before it names its volume. `named` is the
    /// controller in its connection request.
    pub(super) fn likely_core(&mut self, path: Path, named: Option<u16>) -> Option<usize> {
        let is_named = |own: &Association| Some(own.controller.id()) == named;
        let rank =
            |own: &&Association| (is_named(own), !own.is_named_in_requests, own.asked_for_queues);
        let own = self.expecting(path).max_by_key(rank)?;
        let (core, host) = (own.core, own.host.clone());
        if is_named(own) && !own.is_named_in_requests {
            let all = self.subsystems.values_mut().flatten();
            all.filter(|other| other.path == path && other.host == host)
                .for_each(|other| other.is_named_in_requests = true);
        }
        Some(core)
    }

    /// A queue pair that names no controller goes to the last that asked, so those must not mingle.
    pub(super) fn has_turn(&mut self, key: &ControllerKey) -> bool {
        let Some(&mut Association { path, core, is_named_in_requests, .. }) = self.association(key)
        else {
            return true;
        };
        let is_busy = |other: &Association| {
            other.core != core
                && !other.is_named_in_requests
                && other.asked_for_queues.is_some_and(|at| at.elapsed() < TURN)
        };
        path.port.transport == TransportKind::Tcp
            || is_named_in_requests
            || !self.expecting(path).any(is_busy)
    }
}

impl Association {
    fn missing_queues(&self) -> usize {
        usize::from(self.controller.io_queues()).saturating_sub(self.io.len())
    }
}
