//! What `status` says of mirrors, and of clones that are being filled.

use std::time::Duration;

use tercet_protocol::{Maker, Mode};

use super::Transfers;
use crate::catalog::{UpstreamKind, VolumeRecord};
use crate::relay::Relay;
use crate::relay::snapshots::now_ns;
use crate::status::{FillingStatus, MirrorRole, MirrorStatus};

fn error_of(transfers: &Transfers) -> Option<String> {
    transfers.error.borrow().as_ref().map(ToString::to_string)
}

fn age_ms(time_ns: u64) -> u64 {
    Duration::from_nanos(now_ns().saturating_sub(time_ns)).as_millis() as u64
}

impl Relay {
    pub(in crate::relay) fn filling_status(&self, record: &VolumeRecord) -> Option<FillingStatus> {
        let upstream = record.clone_source().and(record.upstream.as_ref())?;
        Some(FillingStatus {
            from: record.cloned_from.clone().unwrap_or_default(),
            bytes_done: upstream.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.offset),
            error: self.term(record.id).and_then(|term| error_of(&term.transfers)),
        })
    }

    pub(crate) fn mirror_status(&self, record: &VolumeRecord) -> Option<MirrorStatus> {
        let term = self.term(record.id);
        let transfers = term.as_ref().map(|term| &term.transfers);
        let (role, peer, max_lag, moment_ns, since_ns) = match (&record.mirror, &record.upstream) {
            (Some(mirror), _) => {
                let arrived_ns =
                    transfers.and_then(|it| Some(it.arrived.get()?.1)).or(mirror.arrived_ns);
                let since_ns = arrived_ns.or(Some(mirror.added_ns));
                (MirrorRole::Source, &mirror.target_name, mirror.max_lag, arrived_ns, since_ns)
            }
            (None, Some(upstream)) => {
                let UpstreamKind::Mirror { max_lag, .. } = upstream.kind else { return None };
                let table = term.as_ref().and_then(|term| term.snapshots()).unwrap_or_default();
                let shown_ns = match table.mode {
                    Mode::Receiving { shown } => {
                        // Until the first transfer ends, it may show what it held before the mirror.
                        let shown = shown.and_then(|id| table.get(id));
                        shown.filter(|it| it.maker == Maker::Mirror).map(|it| it.created_ns)
                    }
                    _ if table.is_unused() => None,
                    // It has been promoted while the catalogue could not be changed.
                    _ => return None,
                };
                (MirrorRole::Target, &upstream.name, max_lag, shown_ns, shown_ns)
            }
            (None, None) => return None,
        };
        let (lag_ms, max_lag_ms) = (since_ns.map(age_ms), max_lag.0.as_millis() as u64);
        let last_bytes = transfers.and_then(|transfers| transfers.last_bytes.get());
        Some(MirrorStatus {
            role,
            peer: peer.to_string(),
            addresses: record
                .mirror
                .iter()
                .flat_map(|it| &it.to)
                .map(|it| it.to_string())
                .collect(),
            max_lag_ms,
            rate_bytes: record.mirror.as_ref().map(|mirror| mirror.rate.bytes_per_second()),
            moment_unix_ms: moment_ns.map(|time_ns| time_ns / 1_000_000),
            lag_ms,
            late: lag_ms > Some(max_lag_ms),
            bytes_done: transfers.and_then(|it| it.position.get()).map(|(offset, _)| offset),
            link_bytes: transfers.map_or(0, |transfers| transfers.link_bytes.get()),
            last_changed_bytes: last_bytes.map(|(changed, _)| changed),
            last_link_bytes: last_bytes.map(|(_, sent)| sent),
            error: transfers.and_then(error_of),
        })
    }
}
