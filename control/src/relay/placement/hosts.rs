//! `tercet host drain`, `resume` and `remove`. Each changes the host's record, and the placer does the
//! rest, so the work goes on whatever becomes of the command.

use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

use super::copies;
use crate::admin::HostChange;
use crate::catalog::HostRecord;
use crate::config::ReplicaAddress;
use crate::log::events::Entry;
use crate::placement::{Fleet, Host, Obstacle, next_move};
use crate::relay::Relay;
use crate::runtime::Caller;
use crate::support::refusal::{refusal, require};
use crate::support::{list, unix_ms};

const ATTEMPTS_MAX: usize = 20;
const NAMES_SHOWN_MAX: usize = 16;
/// How long a drain waits for the next of the old copies to be deleted.
const CLEANING_TIMEOUT: Duration = Duration::from_secs(15);

/// The host with this name or address.
pub(super) fn find<'a>(fleet: &'a Fleet, text: &str) -> Result<&'a Host> {
    let at = || fleet.number_at(&text.parse::<ReplicaAddress>().ok()?.absolute().to_string());
    let is_listed = |host: &&Host| !host.record.is_removed || host.placed > 0;
    let found = fleet.number_of(text).or_else(at).map(|number| &fleet.hosts[number]);
    found.filter(is_listed).ok_or_else(|| {
        let names = fleet.hosts.iter().filter(is_listed).take(NAMES_SHOWN_MAX).map(|it| &it.name);
        match list(names) {
            names if names.is_empty() => refusal!(NoSuchHost, "no host has registered"),
            names => {
                refusal!(NoSuchHost, "no host has the name or address {text:?}; there are {names}")
            }
        }
    })
}

impl Relay {
    pub(crate) async fn change_host(
        self: &Rc<Self>,
        caller: &Caller,
        host: &str,
        change: HostChange,
    ) -> Result<String> {
        match change {
            HostChange::Drain => self.drain(caller, host).await,
            HostChange::Refill => self.refill(caller, host).await,
            HostChange::Remove { force } => self.remove_host(host, force).await,
            HostChange::Resume => {
                let resume = |_: &Host, record: &mut HostRecord| {
                    (record.draining_since_unix_ms, record.is_removed) = (None, false);
                    Ok(())
                };
                let name = self.edit_host(host, "host-resumed", resume).await?;
                Ok(format!("{name} takes copies again; `tercet rebalance` gives it its share"))
            }
        }
    }

    /// Changes a host's record by compare-and-swap, and returns the host's name.
    pub(super) async fn edit_host(
        &self,
        text: &str,
        event: &str,
        change: impl Fn(&Host, &mut HostRecord) -> Result<()>,
    ) -> Result<String> {
        for _ in 0..ATTEMPTS_MAX {
            let (etcd, fleet) = (self.cluster()?, self.fleet());
            let host = find(&fleet, text)?;
            let mut record = (*host.record).clone();
            change(host, &mut record)?;
            if record == *host.record {
                return Ok(host.name.clone());
            }
            let swap = etcd.snapshot().set_host(&host.name, Some(record));
            if etcd.commit(self, Some(swap)).await? {
                self.runtime.log.record(Entry {
                    replica: Some(host.registration().address.to_string()),
                    event: event.into(),
                    cause: Some(host.name.clone()),
                    ..Entry::default()
                });
                return Ok(host.name.clone());
            }
        }
        Err(refusal!(Conflict, "the host's record keeps changing; try again"))
    }

    async fn remove_host(&self, text: &str, force: bool) -> Result<String> {
        let remove = |host: &Host, record: &mut HostRecord| {
            let (name, count) = (&host.name, host.placed + host.pinned);
            require!(
                force || count == 0,
                InUse,
                "{name} has {}; run `tercet host drain {name}` first, and `tercet member replace` for \
                 any that were placed by address; or add --force",
                copies(count)
            );
            record.is_removed = true;
            record.draining_since_unix_ms.get_or_insert(unix_ms(SystemTime::now()));
            Ok(())
        };
        let name = self.edit_host(text, "host-removed", remove).await?;
        Ok(match find(&self.fleet(), &name).map_or(0, |host| host.placed) {
            0 => format!("removed {name}"),
            count => {
                format!("removed {name}; the cluster rebuilds its {} elsewhere", copies(count))
            }
        })
    }

    async fn drain(&self, caller: &Caller, text: &str) -> Result<String> {
        let mark = |_: &Host, record: &mut HostRecord| {
            record.draining_since_unix_ms.get_or_insert(unix_ms(SystemTime::now()));
            Ok(())
        };
        let name = self.edit_host(text, "host-draining", mark).await?;
        let mut cleaning = (usize::MAX, Instant::now());
        loop {
            let fleet = self.fleet();
            let Ok(host) = find(&fleet, &name) else { return Ok(format!("{name} is removed")) };
            require!(host.is_leaving(), Interrupted, "{name} has been resumed in the meantime");
            if let Some(progress) = self.drain_progress(&fleet, host)? {
                self.pause(caller, progress).await?;
                continue;
            }
            let left = self.leftovers_on(&name);
            if left < cleaning.0 {
                cleaning = (left, Instant::now());
            }
            if left > 0 && host.is_up() && cleaning.1.elapsed() < CLEANING_TIMEOUT {
                self.pause(caller, format!("deleting {} on {name}", copies(left))).await?;
                continue;
            }
            let mut answer = format!("{name} is drained");
            if left > 0 {
                answer += &format!("; the files of {} there are deleted later", copies(left));
            }
            if host.pinned > 0 {
                let pinned = copies(host.pinned);
                answer +=
                    &format!("; {pinned} placed by address will move only by `tercet member`");
            }
            return Ok(answer);
        }
    }

    /// The old copies on the host that the cluster is still to delete.
    fn leftovers_on(&self, host: &str) -> usize {
        let catalog = self.catalog.borrow();
        catalog.index().by_host.get(host).map_or(0, |it| it.leftovers.len() - it.kept.len())
    }

    /// `None` once no copy is left to move. Fails once all that are left have nowhere to go.
    fn drain_progress(&self, fleet: &Fleet, host: &Host) -> Result<Option<String>> {
        let (snapshot, catalog) = (self.cluster()?.snapshot(), self.catalog.borrow());
        let (name, left, mut stuck) = (&host.name, copies(host.placed), None);
        let ids = catalog.index().by_host.get(name).into_iter().flat_map(|usage| &usage.members);
        for record in ids.filter_map(|&id| catalog.get(id)) {
            let obstacle =
                next_move(fleet, &snapshot, &record, true).err().unwrap_or(Obstacle::Busy);
            let text = format!("{name} still has {left}; {} {obstacle}", record.name);
            match obstacle.code() {
                Some(code) => stuck = Some((code, text)),
                None => return Ok(Some(text)),
            }
        }
        stuck.map_or(Ok(None), |(code, text)| {
            Err(code.with(format!(
                "{text}. The drain goes on as soon as it can; `tercet host resume {name}` ends it"
            )))
        })
    }
}
