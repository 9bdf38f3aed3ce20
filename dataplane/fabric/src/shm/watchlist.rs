//! A poller's rings. No event tells of a message in one, so those that are parked are looked at in turn.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use tercet_scheduler::WakeFlag;

use super::rings::{Consumer, Rings};

/// The part of an endpoint that its poller sees.
#[derive(Debug)]
pub(super) struct Watched {
    pub rings: Rings,
    pub consumer: Cell<Consumer>,
    pub wake_flag: RefCell<WakeFlag>,
    /// The ring is parked, and is left armed, so that a sleep costs nothing for it.
    is_left_armed: Cell<bool>,
}

impl Watched {
    fn ring_if_due(&self) {
        let wake_flag = self.wake_flag.borrow();
        if wake_flag.is_lowered() && !matches!(self.consumer.get().peek(&self.rings), Ok(None)) {
            wake_flag.raise();
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Watchlist {
    all: RefCell<Vec<Weak<Watched>>>,
    next_swept: Cell<usize>,
    /// The watched rings that are not parked, and so must be armed before a sleep.
    to_arm: RefCell<Vec<Weak<Watched>>>,
    has_unarmed: Cell<bool>,
}

impl Watchlist {
    pub(super) fn add(&self, rings: Rings) -> Rc<Watched> {
        let (consumer, wake_flag) = Default::default();
        let watched =
            Rc::new(Watched { rings, consumer, wake_flag, is_left_armed: Cell::new(false) });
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
        if watched.is_left_armed.take() {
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
    pub(crate) fn arm_parked(&self) {
        self.to_arm.borrow_mut().retain(|watched| {
            let Some(watched) = watched.upgrade() else { return false };
            watched.ring_if_due();
            watched.is_left_armed.set(watched.wake_flag.borrow().is_lowered());
            !watched.is_left_armed.get()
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
