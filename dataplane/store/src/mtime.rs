//! Tells from an image's modification time whether another process has written to it.
//!
//! The replica notes when its own last change ended, so a later time is another's. That note is
//! in the [`LivePage`] too, for the start after a kill. While the replica keeps writing, nothing can
//! be told.

use std::fs::{File, Metadata};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::live::{LivePage, Time};

/// Stands for the end of a change that is under way.
pub(crate) const BUSY: u64 = u64::MAX;
/// How long after its last look a killed process may have gone on writing, in nanoseconds.
const LOOK_AGE_MAX: u64 = 10_000_000_000;

fn nanoseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |time| time.as_nanos() as u64)
}

pub(crate) fn now() -> u64 {
    nanoseconds(SystemTime::now())
}

pub(crate) fn of(image: &File) -> io::Result<u64> {
    image.metadata()?.modified().map(nanoseconds)
}

/// Whether the image has been written since the death of the process that left this page.
pub(crate) fn has_changed_since_kill(page: &LivePage, found: u64) -> bool {
    let own_end = match page.time(Time::Written).max(page.time(Time::Grown)) {
        BUSY => page.time(Time::Looked).saturating_add(LOOK_AGE_MAX),
        end => end,
    };
    let seen = page.time(Time::Seen);
    page.time(Time::Looked) != 0 && found != seen && !(seen..=own_end).contains(&found)
}

#[derive(Debug, Default)]
pub(crate) struct Watch {
    /// When the core's last change ended, or [`BUSY`].
    written: AtomicU64,
    /// `None` where the time tells nothing.
    state: Mutex<Option<State>>,
}

#[derive(Debug)]
struct State {
    page: Option<LivePage>,
    /// When the last growth ended, or [`BUSY`].
    grown: u64,
    /// The modification time that has been accounted for.
    seen: u64,
    /// When its own last change had ended then.
    own_end: u64,
    is_suspect: bool,
}

impl State {
    fn publish(&self, time: Time, value: u64) {
        self.page.iter().for_each(|page| page.set_time(time, value));
    }

    fn is_foreign(&self, found: u64, own_end: u64) -> bool {
        // Its own change takes the time back if the clock has been set back.
        let has_rested = own_end != BUSY && own_end == self.own_end;
        found != self.seen && (found > own_end || (has_rested && found < self.seen))
    }

    fn account_for(&mut self, found: u64) {
        (self.seen, self.is_suspect) = (found, false);
        self.publish(Time::Seen, found);
    }
}

impl Watch {
    fn state(&self) -> MutexGuard<'_, Option<State>> {
        self.state.lock().expect("a panic aborts the process")
    }

    /// Before the core's first change.
    pub(crate) fn start(&self, image: &File, page: Option<LivePage>) -> io::Result<()> {
        let seen = of(image)?;
        let state = State { page, grown: 0, seen, own_end: 0, is_suspect: false };
        for (time, value) in
            [(Time::Written, 0), (Time::Grown, 0), (Time::Seen, seen), (Time::Looked, now())]
        {
            state.publish(time, value);
        }
        *self.state() = Some(state);
        Ok(())
    }

    pub(crate) fn note_written(&self, end: u64) {
        self.written.store(end, Ordering::Release);
    }

    /// Whether the core has changed the image after this time.
    pub(crate) fn is_written_since(&self, time: u64) -> bool {
        self.written.load(Ordering::Acquire) > time
    }

    /// Runs a change that a helper thread makes to the image's length.
    pub(crate) fn while_growing<T>(&self, grow: impl FnOnce() -> T) -> T {
        let note = |end| {
            if let Some(state) = &mut *self.state() {
                state.grown = end;
                state.publish(Time::Grown, end);
            }
        };
        note(BUSY);
        let result = grow();
        note(now());
        result
    }

    /// After another process's change has been counted in some other way.
    pub(crate) fn accept(&self, image: &File) {
        if let (Some(state), Ok(found)) = (&mut *self.state(), of(image)) {
            state.account_for(found);
        }
    }

    /// Stands in for a look at an image that is closed, so that a write which a kill cuts short is
    /// known to have ended soon after `now`.
    pub(crate) fn note_alive(&self, now: u64) {
        self.state().iter().for_each(|state| state.publish(Time::Looked, now));
    }

    /// Accounts for the image's time as its files are closed. False if a look must come first.
    pub(crate) fn settle(&self, image: &File) -> bool {
        let Some(state) = &mut *self.state() else { return true };
        let Ok(found) = of(image) else { return false };
        let own_end = self.written.load(Ordering::Acquire).max(state.grown);
        let is_settled = !state.is_suspect && !state.is_foreign(found, own_end);
        if is_settled {
            state.own_end = own_end;
            state.account_for(found);
        }
        is_settled
    }

    /// Whether the next look may find another process's change, which one of its own would hide.
    pub(crate) fn is_suspect(&self) -> bool {
        self.state().as_ref().is_some_and(|state| state.is_suspect)
    }

    /// Whether an image that is closed has another time than it had then.
    pub(crate) fn differs_from(&self, status: &Metadata) -> bool {
        let Some(state) = &*self.state() else { return false };
        state.publish(Time::Looked, now());
        status.modified().is_ok_and(|found| nanoseconds(found) != state.seen)
    }

    /// As the files are opened again, and before any change.
    pub(crate) fn has_changed_since_close(&self, image: &File) -> bool {
        image.metadata().is_ok_and(|status| self.differs_from(&status))
    }

    /// Whether another process has written to the image. It takes two looks, so that a writer which
    /// is about to close the file is not counted twice.
    pub(crate) fn look(&self, image: &File) -> bool {
        let Some(state) = &mut *self.state() else { return false };
        state.publish(Time::Looked, now());
        let Ok(found) = of(image) else { return false };
        // Read after the time, so that it covers every change of its own which that shows.
        let own_end = self.written.load(Ordering::Acquire).max(state.grown);
        let is_foreign = state.is_foreign(found, own_end);
        if is_foreign && !std::mem::replace(&mut state.is_suspect, true) {
            return false;
        }
        state.own_end = own_end;
        state.account_for(found);
        is_foreign
    }
}
