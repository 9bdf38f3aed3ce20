//! The one way in which control changes a volume's table of snapshots.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tercet_engine::{CommandError, VolumeCommand};
use tercet_protocol::{Maker, Mode, SnapshotChange, SnapshotError, Snapshots};
use tokio::time::{Instant, sleep};

use crate::relay::Term;
use crate::support::refusal::{ErrorCode, refusal};
use crate::support::word;

const RETRY_FIRST: Duration = Duration::from_millis(1);
const RETRY_LONGEST: Duration = Duration::from_millis(50);
/// For how long a change is offered to a core that does not take it.
const PATIENCE: Duration = Duration::from_secs(30);

impl Term {
    /// Returns the table once a majority has stored the change, and records the event. After an
    /// error with the code `Interrupted` the change may still take effect, and after any other it
    /// has none.
    pub(crate) async fn change_snapshots(&self, change: SnapshotChange) -> Result<Arc<Snapshots>> {
        self.change_snapshots_with(|_| Ok(Some(change))).await
    }

    /// As [`change_snapshots`](Self::change_snapshots), with the change that `decide` picks, if any.
    /// No other command's change comes between its look at the table and this one.
    pub(crate) async fn change_snapshots_with(
        &self,
        decide: impl FnOnce(&Snapshots) -> Result<Option<SnapshotChange>>,
    ) -> Result<Arc<Snapshots>> {
        self.check_serving()?;
        let _changing = self.snapshot_work.changing.lock().await;
        let before = self.served_snapshots()?;
        let Some(change) = decide(&before)? else { return Ok(before) };
        if matches!(change, SnapshotChange::Create { .. }) {
            // Clients wait while a replica syncs its image for a snapshot, and not for this flush.
            _ = self.ask_core(VolumeCommand::Flush).await;
        }
        let after = self.store_change(&change).await?;
        self.record_change(&before, &change);
        Ok(after)
    }

    /// The table, if the volume is being served.
    pub(in crate::relay) fn served_snapshots(&self) -> Result<Arc<Snapshots>> {
        self.check_serving()?;
        Ok(self.snapshots().expect("a term that serves has a report"))
    }

    async fn store_change(&self, change: &SnapshotChange) -> Result<Arc<Snapshots>> {
        let (began, mut pause, mut is_in_doubt) = (Instant::now(), RETRY_FIRST, false);
        let interrupted = || {
            refusal!(
                Interrupted,
                "{} stopped serving here before a majority had confirmed the change, which may \
                 still take effect; see `tercet snapshot list`",
                self.name
            )
        };
        loop {
            let answer = self.ask_core(VolumeCommand::ChangeSnapshots(change.clone())).await;
            // The core's report comes before its answer.
            let (answer, table) = answer.ok().zip(self.snapshots()).ok_or_else(interrupted)?;
            is_in_doubt |= matches!(answer, Err(CommandError::Unconfirmed));
            match answer {
                Ok(()) => return Ok(table),
                Err(_) if is_in_doubt && shows(&table, change) => return Ok(table),
                Err(CommandError::Snapshots(error)) if error != SnapshotError::NotNow => {
                    return Err(self.refusal_for(error));
                }
                Err(_) if self.is_held() && began.elapsed() < PATIENCE => sleep(pause).await,
                Err(_) if is_in_doubt => return Err(interrupted()),
                Err(_) => {
                    self.check_serving()?;
                    return Err(self.refusal_for(SnapshotError::NotNow));
                }
            }
            pause = (pause * 2).min(RETRY_LONGEST);
        }
    }

    fn refusal_for(&self, error: SnapshotError) -> anyhow::Error {
        let code = match error {
            SnapshotError::NotNow | SnapshotError::RollingBack => ErrorCode::Busy,
            SnapshotError::TooMany => ErrorCode::LimitReached,
            SnapshotError::BadName => ErrorCode::InvalidArgument,
            SnapshotError::NameTaken => ErrorCode::SnapshotExists,
            SnapshotError::Unknown => ErrorCode::NoSuchSnapshot,
            SnapshotError::InUse => ErrorCode::InUse,
            SnapshotError::Reservation(_) => ErrorCode::Conflict,
        };
        code.with(format!("{}: {error}", self.name))
    }

    fn record_change(&self, before: &Snapshots, change: &SnapshotChange) {
        let describe = |name: &str, maker| match maker {
            Maker::User => name.to_owned(),
            _ => format!("{name}, of the {}", word(maker)),
        };
        let known = |id| before.get(id).map(|snapshot| describe(&snapshot.name, snapshot.maker));
        let (event, cause) = match *change {
            SnapshotChange::Create { ref name, maker, .. } => {
                ("snapshot-created", Some(describe(name, maker)))
            }
            SnapshotChange::Delete(id) => ("snapshot-deleted", known(id)),
            // A rollback may end before this, so its events come from the core's reports.
            SnapshotChange::SetMode(Mode::RollingBack(_)) => return,
            // The change of the access list, the login or the reservation has its own event.
            SnapshotChange::SetAccess(_) | SnapshotChange::Reserve(_) => return,
            SnapshotChange::SetMode(mode) if mode == before.mode => return,
            SnapshotChange::SetMode(Mode::Receiving { .. }) => ("receiving", None),
            SnapshotChange::SetMode(Mode::Writable) => ("writable", None),
        };
        self.record_event(None, event, cause);
    }
}

/// Whether the table has the effect of the change.
fn shows(table: &Snapshots, change: &SnapshotChange) -> bool {
    match change {
        SnapshotChange::Create { name, created_ns, .. } => {
            table.named(name).is_some_and(|snapshot| snapshot.created_ns == *created_ns)
        }
        SnapshotChange::Delete(id) => table.get(*id).is_none(),
        SnapshotChange::SetMode(mode) => table.mode == *mode,
        SnapshotChange::SetAccess(access) => table.access == *access,
        // Control only sets their persistence, which it may do twice, or clears them.
        SnapshotChange::Reserve(command) => {
            command.action.is_some() && table.reservations.registrants.is_empty()
        }
    }
}
