//! A poller's rings. No event tells of a message in one, so those that rest are looked at in turn.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use super::rings::{Consumer, Rings};
use crate::Bell;

/// The part of an endpoint that its poller sees.
#[derive(Debug)]
pub(super) struct Watched {
    pub rings: Rings,
    pub consumer: Cell<Consumer>,
    pub bell: RefCell<Bell>,
    /// It rests, and is left armed, so that a sleep costs nothing for it.
    is_dozing: Cell<bool>,
}

impl Watched {
    fn ring_if_due(&self) {
        let bell = self.bell.borrow();
        if bell.is_silent() && !matches!(self.consumer.get().peek(&self.rings), Ok(None)) {
            bell.ring();
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Watchlist {
    all: RefCell<Vec<Weak<Watched>>>,
    next_swept: Cell<usize>,
    /// Those that do not doze.
    to_arm: RefCell<Vec<Weak<Watched>>>,
    has_unarmed: Cell<bool>,
}

impl Watchlist {
    pub(super) fn add(&self, rings: Rings) -> Rc<Watched> {
        let (consumer, bell) = Default::default();
        let watched = Rc::new(Watched { rings, consumer, bell, is_dozing: Cell::new(false) });
        for list in [&self.all, &self.to_arm] {
            list.borrow_mut().retain(|other| other.strong_count() > 0);
            list.borrow_mut().push(Rc::downgrade(&watched));
        }
        self.to_arm.borrow_mut().reserve(self.all.borrow().len());
        self.has_unarmed.set(true);
        watched
    }

    /// Call in each turn of an endpoint, since its peer may have disarmed it.
    #[inline]
    pub(super) fn rouse(&self, watched: &Rc<Watched>) {
        if watched.is_dozing.take() {
            watched.rings.set_asleep(false);
            self.to_arm.borrow_mut().push(Rc::downgrade(watched));
            self.has_unarmed.set(true);
        }
    }

    pub(crate) fn set_armed(&self, armed: bool) {
        self.has_unarmed.set(!armed);
        self.to_arm.borrow_mut().retain(|watched| {
            watched.upgrade().inspect(|watched| watched.rings.set_asleep(armed)).is_some()
        });
    }

    /// Whether a ring has come or woken since the arming.
    pub(crate) fn has_unarmed(&self) -> bool {
        self.has_unarmed.get()
    }

    /// After the arming and its fence: the second look, for the rings that no turn will look at.
    pub(crate) fn let_resting_doze(&self) {
        self.to_arm.borrow_mut().retain(|watched| {
            let Some(watched) = watched.upgrade() else { return false };
            watched.ring_if_due();
            watched.is_dozing.set(watched.bell.borrow().is_silent());
            !watched.is_dozing.get()
        });
    }

    pub(crate) fn sweep(&self, count: usize) {
        let all = self.all.borrow();
        let mut next = self.next_swept.get();
        for _ in 0..count.min(all.len()) {
            next = if next + 1 < all.len() { next + 1 } else { 0 };
            all[next].upgrade().inspect(|watched| watched.ring_if_due());
        }
        self.next_swept.set(next);
    }
}
