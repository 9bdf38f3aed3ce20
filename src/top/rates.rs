//! What happened between two samples.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tercet_control::status::{
    CoreStatus, ImageStatus, Latency, ReplicaStatus, Status, VolumeStatus,
};

pub(super) struct Sample {
    pub status: Status,
    pub taken: Instant,
}

/// A rate is `None` for what was not there before, or has begun to count anew.
#[derive(Default)]
pub(super) struct Rates {
    seconds: f64,
    cores: Vec<CoreStatus>,
    volumes: HashMap<String, VolumeStatus>,
    images: HashMap<String, ImageStatus>,
}

/// One thing in both samples.
pub(super) struct Change<'a, T> {
    before: Option<&'a T>,
    now: &'a T,
    seconds: f64,
}

impl Rates {
    pub(super) fn between(before: Sample, now: &Sample) -> Self {
        let Status { cores, volumes, images, .. } = before.status;
        let uptime = |core: &CoreStatus| core.busy_ns + core.idle_ns + core.sleeping_ns;
        if now.status.cores.first().map(uptime) < cores.first().map(uptime) {
            return Self::default();
        }
        Self {
            seconds: (now.taken - before.taken).as_secs_f64(),
            cores,
            volumes: volumes.into_iter().map(|volume| (volume.name.clone(), volume)).collect(),
            images: images.into_iter().map(|image| (image.path.clone(), image)).collect(),
        }
    }

    pub(super) fn of_core<'a>(&'a self, now: &'a CoreStatus) -> Change<'a, CoreStatus> {
        Change { before: self.cores.get(now.core), now, seconds: self.seconds }
    }

    pub(super) fn of_volume<'a>(&'a self, now: &'a VolumeStatus) -> Change<'a, VolumeStatus> {
        Change { before: self.volumes.get(&now.name), now, seconds: self.seconds }
    }

    pub(super) fn of_image<'a>(&'a self, now: &'a ImageStatus) -> Change<'a, ImageStatus> {
        Change { before: self.images.get(&now.path), now, seconds: self.seconds }
    }

    pub(super) fn of_replica<'a>(
        &'a self,
        volume: &VolumeStatus,
        now: &'a ReplicaStatus,
    ) -> Change<'a, ReplicaStatus> {
        let mut replicas = self.volumes.get(&volume.name).into_iter().flat_map(|it| &it.replicas);
        let before = replicas.find(|before| before.address == now.address);
        Change { before, now, seconds: self.seconds }
    }
}

impl<'a, T> Change<'a, T> {
    pub(super) fn rate(&self, count: impl Fn(&T) -> u64) -> Option<f64> {
        Some(count(self.now).checked_sub(count(self.before?))? as f64 / self.seconds)
    }

    pub(super) fn of(&self, part: impl Fn(&T) -> &Latency) -> Change<'a, Latency> {
        Change { before: self.before.map(&part), now: part(self.now), seconds: self.seconds }
    }
}

impl Change<'_, Latency> {
    /// Of the samples in between, if there are any.
    pub(super) fn percentile(&self, percent: u64) -> Option<Duration> {
        let (before, now) = (self.before?, self.now);
        let total = now.count.checked_sub(before.count).filter(|&total| total > 0)?;
        let earlier: HashMap<_, _> = before.buckets.iter().copied().collect();
        let mut below = 0;
        let (highest, _) = now.buckets.iter().find(|(highest, count)| {
            below += count.saturating_sub(earlier.get(highest).copied().unwrap_or(0));
            below >= (total * percent).div_ceil(100)
        })?;
        Some(Duration::from_nanos(now.max.min(*highest)))
    }
}
