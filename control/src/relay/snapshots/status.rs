//! What `status` and the events say of a term's snapshots.

use tercet_protocol::{Mode, RelayStatus, VolumeState};

use crate::catalog::Settings;
use crate::relay::Term;
use crate::status::{RollbackStatus, SnapshotsStatus};

/// What every relay knows, be the volume its own or not.
pub(in crate::relay) fn idle_status(settings: &Settings) -> SnapshotsStatus {
    SnapshotsStatus {
        every_ms: settings.snapshot_every.get().map(|period| period.as_millis() as u64),
        keep: settings.snapshot_keep.get(),
        ..SnapshotsStatus::default()
    }
}

/// The name of the snapshot that the volume is being rolled back to.
fn rollback_target(report: &RelayStatus) -> Option<&String> {
    let Mode::RollingBack(id) = report.snapshots.mode else { return None };
    Some(&report.snapshots.get(id)?.name)
}

impl Term {
    pub(in crate::relay) fn snapshots_status(&self) -> SnapshotsStatus {
        let idle = idle_status(&self.record().settings);
        let Some(table) = self.snapshots() else { return idle };
        let rollback = |report: &RelayStatus| {
            Some(RollbackStatus {
                snapshot: rollback_target(report)?.clone(),
                bytes_done: report.rolled_back_bytes.unwrap_or(0),
                bytes_total: report.size_bytes,
            })
        };
        SnapshotsStatus {
            count: Some(table.list.len()),
            newest_unix_ms: table.newest().map(|snapshot| snapshot.created_ns / 1_000_000),
            mode: Some(table.mode.into()),
            rollback: self.reported(rollback).flatten(),
            schedule_failure: self.snapshot_work.schedule_failure.borrow().clone(),
            ..idle
        }
    }
}

/// Records the changes that no command waits for, since any relay may come to finish a rollback.
pub(in crate::relay) fn note_report(term: &Term, before: Option<&RelayStatus>, now: &RelayStatus) {
    let (was, is) = (before.and_then(rollback_target), rollback_target(now));
    if was == is {
        return;
    }
    let is_done = now.state == VolumeState::Serving && now.snapshots.mode == Mode::Writable;
    if was.is_some() && is_done {
        term.record_event(None, "rolled-back", was.cloned());
    }
    if is.is_some() {
        term.record_event(None, "rolling-back", is.cloned());
    }
}
