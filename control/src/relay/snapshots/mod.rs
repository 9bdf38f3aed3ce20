//! The relay's part in snapshots. Their table lies on the replicas, so a term only asks its core to
//! change it, and reads it in the core's reports.

mod change;
mod commands;
mod schedule;
mod status;

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Result;
use tercet_protocol::{Mode, Snapshots};
use tokio::sync::Mutex;

use super::Term;
use crate::support::refusal::{ErrorCode, refusal, require};
pub(super) use schedule::keep_schedule;
pub(super) use status::{idle_status, note_report};

/// What a term keeps for its snapshots, apart from their table.
#[derive(Default)]
pub(super) struct SnapshotWork {
    /// Held for each change of the table, since the core takes one at a time.
    changing: Mutex<()>,
    /// The rollbacks that have found no client, and may not show in the table yet.
    rollbacks_starting: Cell<usize>,
    schedule_failure: RefCell<Option<String>>,
}

impl SnapshotWork {
    pub(super) fn has_failed_schedule(&self) -> bool {
        self.schedule_failure.borrow().is_some()
    }
}

/// The time for a new snapshot.
pub(super) fn now_ns() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

impl Term {
    /// The table as a majority has stored it. `None` until the term has served.
    pub(crate) fn snapshots(&self) -> Option<Arc<Snapshots>> {
        self.reported(|status| status.snapshots.clone()).filter(|_| self.has_served())
    }

    /// Says why no client may come to the live image now, if none may. Whoever lets a client in must
    /// count it without awaiting anything after this.
    pub(crate) fn check_open_to_clients(&self) -> Result<(), String> {
        let is_rolling_back = self.snapshot_work.rollbacks_starting.get() > 0
            || self.snapshots().is_some_and(|table| matches!(table.mode, Mode::RollingBack(_)));
        if is_rolling_back {
            Err(format!("{} is being rolled back", self.name))
        } else if self.record().import.is_some() {
            Err(format!("the import of {} has not finished", self.name))
        } else {
            self.check_filled()
        }
    }

    /// A volume that is being filled has the size of its source.
    pub(crate) fn check_may_grow(&self) -> Result<()> {
        self.check_writable(&self.snapshots().unwrap_or_default())
    }

    /// Fails unless the live image is a whole moment that belongs to the volume's clients. Only then
    /// may a user or the schedule take a snapshot of it, or roll it back.
    fn check_writable(&self, table: &Snapshots) -> Result<()> {
        let name = &self.name;
        require!(self.record().import.is_none(), ReadOnly, "the import of {name} has not finished");
        self.check_filled().map_err(ErrorCode::ReadOnly.wrap())?;
        match table.mode {
            Mode::Writable => Ok(()),
            Mode::RollingBack(_) => {
                Err(refusal!(Busy, "{name} is being rolled back; wait for that"))
            }
            Mode::Receiving { .. } => Err(refusal!(
                ReadOnly,
                "{name} is being filled from elsewhere, as a mirror or a clone is; see `tercet status`"
            )),
        }
    }
}
