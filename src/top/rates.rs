//! What happened between two samples.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tercet_control::status::{CoreStatus, ReplicaStatus, Status, VolumeStatus};

pub(super) struct Sample {
    pub status: Status,
    pub taken: Instant,
}

/// A rate is `None` for what was not there before, or has begun to count anew.
#[derive(Default)]
pub(super) struct Rates {
    seconds: f64,
    cores: Vec<CoreStatus>,
    replicas: HashMap<String, Vec<ReplicaStatus>>,
}

impl Rates {
    pub(super) fn between(before: Sample, now: &Sample) -> Self {
        let Status { cores, volumes, .. } = before.status;
        let uptime = |core: &CoreStatus| core.busy_ns + core.idle_ns + core.sleeping_ns;
        if now.status.cores.first().map(uptime) < cores.first().map(uptime) {
            return Self::default();
        }
        Self {
            seconds: (now.taken - before.taken).as_secs_f64(),
            cores,
            replicas: volumes.into_iter().map(|volume| (volume.name, volume.replicas)).collect(),
        }
    }

    pub(super) fn of_core(&self, core: &CoreStatus, count: fn(&CoreStatus) -> u64) -> Option<f64> {
        Some(count(core).checked_sub(count(self.cores.get(core.core)?))? as f64 / self.seconds)
    }

    pub(super) fn of_replica(
        &self,
        volume: &VolumeStatus,
        replica: &ReplicaStatus,
        count: fn(&ReplicaStatus) -> u64,
    ) -> Option<f64> {
        let before = self.before(volume, replica)?;
        Some(count(replica).checked_sub(count(before))? as f64 / self.seconds)
    }

    /// Of the writes that it has confirmed in between, if there are any.
    pub(super) fn p99(&self, volume: &VolumeStatus, replica: &ReplicaStatus) -> Option<Duration> {
        let (before, now) = (&self.before(volume, replica)?.latency_ns, &replica.latency_ns);
        let total = now.count.checked_sub(before.count).filter(|&total| total > 0)?;
        let earlier: HashMap<_, _> = before.buckets.iter().copied().collect();
        let mut below = 0;
        let (highest, _) = now.buckets.iter().find(|(highest, count)| {
            below += count.saturating_sub(earlier.get(highest).copied().unwrap_or(0));
            below >= total - total / 100
        })?;
        Some(Duration::from_nanos(now.max.min(*highest)))
    }

    fn before(&self, volume: &VolumeStatus, replica: &ReplicaStatus) -> Option<&ReplicaStatus> {
        self.replicas.get(&volume.name)?.iter().find(|before| before.address == replica.address)
    }
}
