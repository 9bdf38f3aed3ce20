//! The verdict on a process, its volumes and its hosts, and the totals that sum them up.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    CheckReason, HostState, HostStatus, ImageStatus, ReplicaState, ReplicaStatus, Status,
    VolumeState, VolumeStatus,
};

/// The numbers are the exit codes of `status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Healthy = 0,
    Degraded = 1,
    Down = 2,
}

impl Health {
    pub const ALL: [Self; 3] = [Self::Healthy, Self::Degraded, Self::Down];

    pub fn word(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Down => "down",
        }
    }

    fn degraded_if(is_degraded: bool) -> Self {
        if is_degraded { Self::Degraded } else { Self::Healthy }
    }

    pub fn of(status: &Status) -> Self {
        let images = status.images.iter().map(Self::of_image);
        let hosts = status.hosts.iter().map(Self::of_host);
        let own = Self::degraded_if(status.lacks_etcd() || status.is_unregistered());
        images.chain(hosts).chain([status.summary().all.worst()]).fold(own, Self::max)
    }

    pub fn of_image(image: &ImageStatus) -> Self {
        Self::degraded_if(image.fault.is_some() || image.full)
    }

    /// A host never counts as down, since the volumes show what its absence costs. One that is lost
    /// stops counting once all its copies have been rebuilt.
    pub fn of_host(host: &HostStatus) -> Self {
        Self::degraded_if(
            host.state == HostState::Away || (host.state == HostState::Lost && host.copies > 0),
        )
    }

    pub fn of_volume(volume: &VolumeStatus) -> Self {
        let is_late = volume.mirror.as_ref().is_some_and(|mirror| mirror.late);
        match volume.state {
            VolumeState::Standby if volume.served_by.is_some() => Self::degraded_if(
                is_late
                    || volume.access_problem.is_some()
                    || volume.cluster.as_ref().is_some_and(|view| view.degraded),
            ),
            VolumeState::Serving => Self::degraded_if(
                volume.sound_members() < volume.members
                    || volume.lost_bytes > 0
                    || volume.damaged_chunks > 0
                    || volume.has_more_damage
                    || volume.full
                    || volume.snapshots.schedule_failure.is_some()
                    || volume.access_problem.is_some()
                    || volume.importing.is_some()
                    || volume.filling.is_some()
                    || is_late
                    || volume.replicas.iter().any(ReplicaStatus::has_concern),
            ),
            _ => Self::Down,
        }
    }

    pub fn of_replica(replica: &ReplicaStatus) -> Self {
        match replica.state {
            ReplicaState::Down => Self::Down,
            _ => Self::degraded_if(!replica.keeps_up() || replica.has_concern()),
        }
    }
}

impl ReplicaStatus {
    fn keeps_up(&self) -> bool {
        self.state == ReplicaState::Current && self.oldest_write_ms.is_none()
    }

    fn has_concern(&self) -> bool {
        self.damaged_blocks > 0
            || matches!(self.needs_check, Some(CheckReason::Damaged | CheckReason::Changed))
            || self.lost_snapshot_blocks > 0
            || self.has_lost_snapshots
            || self.went_back
            || self.forked
            || self.full
    }
}

impl VolumeStatus {
    /// The members that are current, and not stalled.
    pub fn sound_members(&self) -> usize {
        self.replicas.iter().filter(|replica| replica.member && replica.keeps_up()).count()
    }

    /// How many more members can fail, as the relay that has the volume sees it.
    pub fn margin(&self) -> usize {
        match &self.cluster {
            Some(view) if self.state == VolumeState::Standby => view.failures_tolerated,
            _ => self.failures_tolerated,
        }
    }

    /// Is greater for a volume that is worse off, and the same for all healthy ones.
    pub fn severity(&self) -> (Health, bool, Reverse<usize>) {
        let health = Health::of_volume(self);
        let margin = if health == Health::Healthy { 0 } else { self.margin() };
        (health, self.lost_bytes > 0, Reverse(margin))
    }

    /// Whether an alert may be about the volume, even if it is healthy now.
    pub(crate) fn has_warning_signs(&self, now_unix_ms: u64) -> bool {
        let scrub = self.scrub.due_unix_ms.zip(self.scrub.every_ms);
        let is_overdue = scrub.is_some_and(|(due, every)| due.saturating_add(every) < now_unix_ms);
        let has_erred = |replica: &ReplicaStatus| {
            replica.bad_blocks + replica.rollbacks + replica.image_changes > 0
        };
        let is_failing = self.mirror.as_ref().is_some_and(|mirror| mirror.error.is_some());
        (is_overdue && self.state == VolumeState::Serving)
            || is_failing
            || self.replicas.iter().any(has_erred)
    }

    /// What its clients have moved in this term, if they have sent a request in the last minute.
    pub(crate) fn traffic(&self) -> Option<u64> {
        (!self.slowest.is_empty()).then(|| self.bytes_read.saturating_add(self.bytes_written))
    }

    /// Is greater for a volume that deserves a place in a short list more.
    pub(crate) fn interest(&self, now_unix_ms: u64) -> impl Ord + use<> {
        (self.severity(), self.has_warning_signs(now_unix_ms), self.traffic())
    }
}

/// A number of volumes, by their health.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    pub healthy: usize,
    pub degraded: usize,
    pub down: usize,
}

impl Counts {
    pub(crate) fn add(&mut self, health: Health) {
        *match health {
            Health::Healthy => &mut self.healthy,
            Health::Degraded => &mut self.degraded,
            Health::Down => &mut self.down,
        } += 1;
    }

    pub fn of(&self, health: Health) -> usize {
        [self.healthy, self.degraded, self.down][health as usize]
    }

    pub fn total(&self) -> usize {
        self.healthy + self.degraded + self.down
    }

    pub fn worst(&self) -> Health {
        Health::ALL.into_iter().rfind(|&health| self.of(health) > 0).unwrap_or(Health::Healthy)
    }
}

/// Totals over volumes.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Summary {
    pub all: Counts,
    /// How many this relay serves, and how many it knows another to serve.
    pub serving: usize,
    pub standby: usize,
    /// Their sizes, added up.
    pub size_bytes: u64,
    /// The volumes that each relay serves, by its name. It is empty without etcd.
    pub relays: BTreeMap<String, Counts>,
}

impl Summary {
    pub(crate) fn add(&mut self, volume: &VolumeStatus) {
        let health = Health::of_volume(volume);
        self.all.add(health);
        self.serving += usize::from(volume.state == VolumeState::Serving);
        self.size_bytes = self.size_bytes.saturating_add(volume.size_bytes.unwrap_or(0));
        if let Some(relay) = &volume.served_by {
            self.standby += usize::from(volume.state == VolumeState::Standby);
            self.relays.entry(relay.clone()).or_default().add(health);
        }
    }
}

impl Status {
    /// The totals over its volumes, with those that it does not list.
    pub fn summary(&self) -> Cow<'_, Summary> {
        let count = || {
            let mut summary = Summary::default();
            self.volumes.iter().for_each(|volume| summary.add(volume));
            Cow::Owned(summary)
        };
        self.summary.as_ref().map_or_else(count, Cow::Borrowed)
    }

    pub fn lacks_etcd(&self) -> bool {
        self.etcd.as_ref().is_some_and(|etcd| !etcd.connected)
    }

    pub fn is_unregistered(&self) -> bool {
        self.registration.as_ref().is_some_and(|own| !own.registered)
    }
}
