//! `tercet snapshot`.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use tercet_protocol::{
    Maker, Mode, SECTOR_BYTES, Snapshot, SnapshotChange, SnapshotId, SnapshotQuery, SnapshotUsage,
    Snapshots,
};
use tokio::time::timeout;

use super::now_ns;
use crate::admin::SnapshotAction;
use crate::config::{Size, SnapshotName};
use crate::relay::Term;
use crate::runtime::Caller;
use crate::status::{ClientStatus, RollbackStatus, SnapshotStatus};
use crate::support::list;
use crate::support::refusal::{refusal, require};

/// A list is of use without the space that each snapshot holds.
const USAGE_TIMEOUT: Duration = Duration::from_secs(5);
const CLIENTS_SHOWN_MAX: usize = 4;

/// Keeps new clients from the live image for as long as it lives.
struct RollbackStart<'a>(&'a Cell<usize>);

impl<'a> RollbackStart<'a> {
    fn new(term: &'a Term) -> Self {
        let count = &term.snapshot_work.rollbacks_starting;
        count.update(|count| count + 1);
        Self(count)
    }
}

impl Drop for RollbackStart<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

impl Term {
    /// `other_clients` lists the clients that the term does not know.
    pub(crate) async fn act_on_snapshot(
        &self,
        caller: &Caller,
        name: &SnapshotName,
        action: SnapshotAction,
        other_clients: impl Fn() -> Vec<ClientStatus>,
    ) -> Result<String> {
        let volume = &self.name;
        match action {
            SnapshotAction::Create => {
                self.change_snapshots_with(|table| self.creation(table, name).map(Some)).await?;
                Ok(format!("created {volume}/{name}"))
            }
            SnapshotAction::Delete { id } => {
                let deletion = |table: &Snapshots| {
                    Ok(Some(SnapshotChange::Delete(self.find_snapshot(table, name, id)?)))
                };
                self.change_snapshots_with(deletion).await?;
                Ok(format!("deleted {volume}/{name}"))
            }
            SnapshotAction::RollBack { id } => {
                self.roll_back(caller, name, id, other_clients).await?;
                Ok(format!("rolled {volume} back to {name}"))
            }
        }
    }

    fn creation(&self, table: &Snapshots, name: &SnapshotName) -> Result<SnapshotChange> {
        require!(
            table.named(name.as_str()).is_none(),
            SnapshotExists,
            "{} has a snapshot named {name} already",
            self.name
        );
        self.check_writable(table)?;
        let (name, created_ns) = (name.to_string(), now_ns());
        Ok(SnapshotChange::Create { name, created_ns, maker: Maker::User })
    }

    fn find_snapshot(
        &self,
        table: &Snapshots,
        name: &SnapshotName,
        id: Option<u32>,
    ) -> Result<SnapshotId> {
        let found = table.named(name.as_str()).map(|snapshot| snapshot.id);
        found.filter(|found| id.is_none_or(|id| id == found.0)).ok_or_else(|| {
            let with_id = id.map_or_else(String::new, |id| format!(" with the id {id}"));
            let volume = &self.name;
            refusal!(
                NoSuchSnapshot,
                "{volume} has no snapshot named {name}{with_id}; see `tercet snapshot list`"
            )
        })
    }

    /// A rollback to the same snapshot that is under way is only waited for.
    async fn roll_back(
        &self,
        caller: &Caller,
        name: &SnapshotName,
        id: Option<u32>,
        other_clients: impl Fn() -> Vec<ClientStatus>,
    ) -> Result<()> {
        let (mut start, mut wanted) = (None, Mode::Writable);
        let decide = |table: &Snapshots| {
            wanted = Mode::RollingBack(self.find_snapshot(table, name, id)?);
            if table.mode == wanted {
                return Ok(None);
            }
            self.check_writable(table)?;
            self.check_no_clients(other_clients())?;
            start = Some(RollbackStart::new(self));
            Ok(Some(SnapshotChange::SetMode(wanted)))
        };
        self.change_snapshots_with(decide).await?;
        drop(start);
        let awaited = || {
            if self.snapshots().is_some_and(|table| table.mode != wanted) {
                return None;
            }
            Some(match (self.check_serving(), self.snapshots_status().rollback) {
                (Ok(()), Some(RollbackStatus { bytes_done, bytes_total, .. })) => {
                    format!("rolling back: {} of {}", Size(bytes_done), Size(bytes_total))
                }
                (Ok(()), None) => "rolling back".into(),
                (Err(error), _) => format!("waiting, since {error}"),
            })
        };
        self.wait(caller, awaited).await
    }

    fn check_no_clients(&self, others: Vec<ClientStatus>) -> Result<()> {
        let clients = [self.live_clients(), others].concat();
        let shown = clients.iter().take(CLIENTS_SHOWN_MAX);
        require!(
            clients.is_empty(),
            InUse,
            "{} has clients connected ({}), whose caches a rollback would make wrong; detach them \
             first, or run `tercet client evict`",
            self.name,
            list(shown.map(|client| format!("{} at {}", client.id, client.address)))
        );
        Ok(())
    }

    /// Oldest first.
    pub(crate) async fn list_snapshots(self: &Rc<Self>) -> Result<Vec<SnapshotStatus>> {
        let table = self.served_snapshots()?;
        let usage = match table.newest() {
            Some(_) => timeout(USAGE_TIMEOUT, self.usage()).await.ok().and_then(Result::ok),
            None => None,
        };
        let status = |snapshot: &Snapshot| SnapshotStatus {
            name: snapshot.name.clone(),
            id: snapshot.id.0,
            created_unix_ms: snapshot.created_ns / 1_000_000,
            size_bytes: snapshot.size_bytes,
            held_bytes: usage.as_ref().and_then(|usage| usage.get(&snapshot.id).copied()),
            maker: snapshot.maker,
        };
        Ok(table.list.iter().map(status).collect())
    }

    async fn usage(self: &Rc<Self>) -> Result<HashMap<SnapshotId, u64>> {
        let answer = self.open_io().await?.query(SnapshotQuery::Usage, 0, SECTOR_BYTES).await?;
        Ok(SnapshotUsage::list(&answer).collect())
    }
}
