//! What a process tells people: lines for its log, and events that it keeps.

mod author;
pub mod events;
mod flapping;
mod logins;
mod throttle;
mod writer;

use std::cell::RefCell;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;

pub(crate) use author::on_behalf_of;
use events::{Entry, EventLog};
use flapping::{Flapping, PERIOD};
use logins::{LOGINS, REFUSALS, Tally};
use throttle::Throttle;
pub use writer::LogWriter;

pub(crate) struct Log {
    throttle: Throttle,
    events: EventLog,
    flapping: RefCell<Flapping>,
    logins: RefCell<Tally>,
    refusals: RefCell<Tally>,
}

impl Log {
    /// The directory is locked.
    pub(crate) fn open(dir: &Path) -> Result<Self> {
        let events = EventLog::open(dir)?;
        Ok(Self {
            throttle: Throttle::new(),
            events,
            flapping: RefCell::default(),
            logins: RefCell::default(),
            refusals: RefCell::default(),
        })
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

    /// An event of a command names whoever has given that.
    pub(crate) fn record(&self, entry: Entry) {
        self.events.record(Entry { by: entry.by.or_else(author::take_author), ..entry });
    }

    /// `peer` is an address, `who` says what it has shown too, and `to` is what it has got.
    pub(crate) fn record_login(&self, volume: Option<&str>, peer: &str, who: &str, to: &str) {
        let entry = access_entry("login", volume, who, to);
        if self.logins.borrow_mut().admits(LOGINS, peer, &entry) {
            self.record(entry);
        }
    }

    /// Also logs it.
    pub(crate) fn record_refusal(&self, volume: Option<&str>, peer: &str, who: &str, cause: &str) {
        self.warn(format!("turned away {who}: {cause}"));
        let entry = access_entry("refused", volume, who, cause);
        if self.refusals.borrow_mut().admits(REFUSALS, peer, &entry) {
            self.record(entry);
        }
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
            for _ in 0..10 {
                tokio::time::sleep(PERIOD / 10).await;
                self.release(Instant::now());
            }
            self.restart_tallies();
        }
    }

    fn restart_tallies(&self) {
        for (event, tally) in [("more-logins", &self.logins), ("more-refusals", &self.refusals)] {
            if let count @ 1.. = tally.borrow_mut().restart() {
                let cause =
                    Some(format!("{count} were repeats, or beyond the limit for {PERIOD:?}"));
                self.record(Entry { event: event.into(), cause, ..Entry::default() });
            }
        }
    }

    fn release(&self, now: Instant) {
        self.flapping.borrow_mut().release(now).into_iter().for_each(|entry| self.record(entry));
    }

    /// Writes all that is held back or waiting, as the process stops.
    pub(crate) async fn finish(&self) {
        self.release(Instant::now() + PERIOD);
        self.restart_tallies();
        self.events.finish().await;
    }
}

fn access_entry(event: &str, volume: Option<&str>, who: &str, cause: &str) -> Entry {
    Entry {
        volume: volume.map(Into::into),
        event: event.into(),
        cause: Some(cause.into()),
        by: Some(who.into()),
        ..Entry::default()
    }
}
