//! Failover without a lease: a standby takes a volume as soon as a majority of its replicas have lost
//! its relay. Epochs make a false alarm safe, so etcd is told only afterwards.

use std::collections::BTreeMap;
use std::time::Duration;

use tercet_protocol::{RunId, VolumeId, checksum};

use super::{Memory, Snapshot};
use crate::catalog::{Catalog, VolumeRecord};
use crate::config::ReplicaAddress;

/// A report counts for this long. By then a successor has acted on it, or the rest is left to the lease.
pub(super) const REPORT_LIFE: Duration = Duration::from_secs(5);

/// For each relay, the replicas that have lost it, and when they said so.
#[derive(Debug, Default)]
pub(super) struct Reports(BTreeMap<RunId, Vec<(ReplicaAddress, Duration)>>);

impl Reports {
    pub(super) fn expire(&mut self, now: Duration) {
        self.0.retain(|_, reports| {
            reports.retain(|&(_, at)| now < at + REPORT_LIFE);
            !reports.is_empty()
        });
    }

    /// Whether a majority of the volume's members have lost this relay.
    pub(super) fn is_lost(&self, run: RunId, record: &VolumeRecord) -> bool {
        self.is_lost_since(Duration::ZERO, run, record)
    }

    fn is_lost_since(&self, since: Duration, run: RunId, record: &VolumeRecord) -> bool {
        let Some(reports) = self.0.get(&run) else { return false };
        let members =
            record.addresses().filter(|&address| Some(address) != record.joining.as_ref());
        let witnesses = members
            .filter(|&address| reports.iter().any(|(from, at)| from == address && *at >= since));
        witnesses.count() >= record.majority()
    }
}

impl Memory {
    /// A takeover has not taken place, and the same reports may cause another.
    pub(crate) fn forget_takeover(&mut self, id: VolumeId) {
        self.volumes.entry(id).or_default().took_from = None;
    }

    /// The replicas' process at this address has lost a relay, or hears it again.
    pub(crate) fn note_report(
        &mut self,
        from: ReplicaAddress,
        run: RunId,
        is_lost: bool,
        now: Duration,
    ) {
        let reports = self.reports.0.entry(run).or_default();
        reports.retain(|(other, _)| *other != from);
        reports.extend(is_lost.then_some((from, now)));
        self.reports.expire(now);
    }
}

/// The volumes that this relay is to take over now. [`decide`](super::decide) then claims each that
/// has a term. It takes a volume from one relay only once for the same reports.
pub(crate) fn take_over(
    me: RunId,
    snapshot: &Snapshot,
    catalog: &Catalog,
    memory: &mut Memory,
    now: Duration,
) -> Vec<VolumeId> {
    let Memory { reports, volumes, .. } = memory;
    reports.expire(now);
    if reports.0.is_empty() {
        return Vec::new();
    }
    let mut taken = Vec::new();
    for (id, owner) in
        snapshot.owners().filter(|(id, owner)| owner.relay != me && snapshot.can_read(*id))
    {
        let Some(record) = catalog.get(id).filter(|record| record.is_active()) else { continue };
        if !reports.is_lost(owner.relay, &record)
            || successor(snapshot, reports, &record) != Some(me)
        {
            continue;
        }
        let took_from = &mut volumes.entry(id).or_default().took_from;
        let is_news = |(relay, at): (RunId, Duration)| {
            relay != owner.relay
                || at + REPORT_LIFE <= now
                || reports.is_lost_since(at + Duration::from_nanos(1), relay, &record)
        };
        if took_from.is_none_or(is_news) {
            *took_from = Some((owner.relay, now));
            taken.push(id);
        }
    }
    taken
}

/// The preferred relay, or else the one that ranks highest for this volume. Standbys agree on that
/// without a word, whatever claims each has seen, and a lost relay's volumes spread over them all.
fn successor(snapshot: &Snapshot, reports: &Reports, record: &VolumeRecord) -> Option<RunId> {
    let living = snapshot.relays().filter(|&(run, _)| !reports.is_lost(run, record));
    let rank = |run: RunId| {
        // A CRC is linear, so its results for two relays would differ alike for every volume.
        let sum = checksum(&[record.id.0, run.0].concat());
        (sum ^ (sum >> 15)).wrapping_mul(0x9e37_79b1)
    };
    let is_preferred = |name: &String| record.settings.prefer.as_ref() == Some(name);
    living.max_by_key(|&(run, relay)| (is_preferred(&relay.name), rank(run))).map(|(run, _)| run)
}
