//! What `status` and `host list` say of each host.

use std::time::SystemTime;

use super::copies;
use crate::election::Snapshot;
use crate::placement::{Fleet, Host, Obstacle, next_move};
use crate::relay::Relay;
use crate::status::{HostState, HostStatus};
use crate::support::{list, unix_ms};

/// How many of a host's volumes are looked at for something to say.
const SAMPLES_MAX: usize = 16;

impl Relay {
    /// A relay that has not heard from etcd cannot tell that there are none.
    pub(crate) fn list_hosts(&self) -> anyhow::Result<Vec<HostStatus>> {
        let hosts = self.host_statuses();
        if let Some(etcd) = self.etcd.as_ref().filter(|_| hosts.is_empty()) {
            etcd.check_connected()?;
        }
        Ok(hosts)
    }

    pub(crate) fn host_statuses(&self) -> Vec<HostStatus> {
        let Some(etcd) = &self.etcd else { return Vec::new() };
        let (fleet, snapshot) = (self.fleet(), etcd.snapshot());
        let hold = fleet.hold();
        let status = |host: &Host| {
            let (state, record) = (host.state(), &host.record);
            let since = match state {
                HostState::Draining | HostState::Drained => record.draining_since_unix_ms,
                HostState::Up => host.presence.as_ref().map(|it| it.since_unix_ms),
                HostState::Away | HostState::Lost => record.away_since_unix_ms,
            };
            let mut reasons = self.reasons_of(&fleet, &snapshot, host, hold.as_deref());
            if !etcd.is_connected() {
                reasons.push("this relay has lost etcd, so this may be out of date".into());
            }
            let is_emptied = matches!(state, HostState::Lost | HostState::Draining);
            HostStatus {
                name: host.name.clone(),
                zone: host.registration().zone.clone(),
                address: host.registration().address.to_string(),
                state,
                reason: (!reasons.is_empty()).then(|| reasons.join("; ")),
                since_unix_ms: since.unwrap_or_else(|| unix_ms(SystemTime::now())),
                copies: host.placed + host.pinned,
                copies_to_move: if is_emptied { host.placed } else { 0 },
                promised_bytes: host.space.promised_bytes,
                free_bytes: host.space.free_bytes,
                capacity_bytes: host.space.capacity_bytes,
                promised_limit_bytes: host.space.limit_bytes,
            }
        };
        // A removed host stays in the list for as long as volumes depend on it.
        fleet.hosts.iter().filter(|it| !it.record.is_removed || it.placed > 0).map(status).collect()
    }

    fn reasons_of(
        &self,
        fleet: &Fleet,
        snapshot: &Snapshot,
        host: &Host,
        hold: Option<&str>,
    ) -> Vec<String> {
        let (catalog, mut reasons) = (self.catalog.borrow(), Vec::from_iter(host.trouble.clone()));
        let usage = catalog.index().by_host.get(&host.name);
        match (host.state(), hold) {
            (HostState::Away | HostState::Lost, Some(hold)) => reasons.push(hold.into()),
            (HostState::Away, None) if host.placed > 0 => reasons.push(format!(
                "its copies are rebuilt elsewhere once it has been away for {}",
                humantime::format_duration(self.runtime.config.rebuild_after.0)
            )),
            (HostState::Lost | HostState::Draining, _) => {
                let ids = usage.into_iter().flat_map(|usage| &usage.members).take(SAMPLES_MAX);
                reasons.extend(ids.filter_map(|&id| catalog.get(id)).find_map(|record| {
                    let obstacle = next_move(fleet, snapshot, &record, false).err()?;
                    let passes = matches!(obstacle, Obstacle::Changing | Obstacle::Busy);
                    (!passes).then(|| format!("{} {obstacle}", record.name))
                }));
            }
            (HostState::Up, _) if host.space.usable_bytes() == 0 => {
                reasons.push("its disk is nearly full, so it gets no new copy".into());
            }
            _ => {}
        }
        if host.record.is_removed {
            reasons.push("it is removed, and leaves this list with its last copy".into());
        } else if host.is_leaving() && host.presence.is_none() {
            reasons.push("it is not running".into());
        }
        if host.pinned > 0 && !host.takes_copies() {
            let pinned = copies(host.pinned);
            reasons.push(format!("{pinned} placed by address will move only by `tercet member`"));
        }
        if let Some(kept) = usage.map(|usage| &usage.kept).filter(|kept| !kept.is_empty()) {
            let names = kept.iter().take(SAMPLES_MAX).filter_map(|&id| catalog.get(id));
            reasons.push(format!(
                "it keeps {} that may be evidence of a fork: {}",
                copies(kept.len()),
                list(names.map(|record| record.name.clone()))
            ));
        }
        reasons
    }
}
