//! What a process tells people: lines for its log, and events that it keeps.

pub mod events;
mod flapping;
mod throttle;
mod writer;

use std::cell::RefCell;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use events::{Entry, EventLog};
use flapping::{Flapping, PERIOD};
use throttle::Throttle;
pub use writer::LogWriter;

pub(crate) struct Log {
    throttle: Throttle,
    events: EventLog,
    flapping: RefCell<Flapping>,
}

impl Log {
    /// The directory is locked.
    pub(crate) fn open(dir: &Path) -> Result<Self> {
        let events = EventLog::open(dir)?;
        Ok(Self { throttle: Throttle::new(), events, flapping: RefCell::default() })
    }

    /// Logs a warning, unless the throttle holds it back.
    pub(crate) fn warn(&self, line: String) {
        if self.admits(&line) {
            tracing::warn!("{line}");
        }
    }

    pub(crate) fn info(&self, line: String) {
        if self.admits(&line) {
            tracing::info!("{line}");
        }
    }

    /// Asks the throttle, for a caller that logs the line itself.
    pub(crate) fn admits(&self, line: &str) -> bool {
        self.throttle.admits(line)
    }

    pub(crate) fn record(&self, entry: Entry) {
        self.events.record(entry);
    }

    /// Records a new state, unless its subject is flapping.
    pub(crate) fn record_state(&self, entry: Entry) {
        self.record_change("state", entry);
    }

    /// Records a change, unless its subject is flapping. Each topic has its own allowance.
    pub(crate) fn record_change(&self, topic: &'static str, entry: Entry) {
        if let Some(entry) = self.flapping.borrow_mut().admit(topic, entry, Instant::now()) {
            self.record(entry);
        }
    }

    /// Records the last state of each subject that flaps, once a period.
    pub(crate) async fn release_periodically(&self) {
        loop {
            tokio::time::sleep(PERIOD / 10).await;
            self.release(Instant::now());
        }
    }

    fn release(&self, now: Instant) {
        self.flapping.borrow_mut().release(now).into_iter().for_each(|entry| self.record(entry));
    }

    /// Writes all that is held back or waiting, as the process stops.
    pub(crate) async fn finish(&self) {
        self.release(Instant::now() + PERIOD);
        self.events.finish().await;
    }
}
