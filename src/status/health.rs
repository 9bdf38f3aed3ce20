//! The verdict on a process and its volumes.

use std::cmp::Reverse;

use tercet_control::status::{
    ImageStatus, ReplicaState, ReplicaStatus, Status, VolumeState, VolumeStatus,
};

use super::concerns;
use super::words::{counted, printable, word};

/// The numbers are the exit codes of `status`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Health {
    Healthy = 0,
    Degraded = 1,
    Down = 2,
}

impl Health {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Down => "down",
        }
    }

    pub(crate) fn of(status: &Status) -> Self {
        let own = if lacks_etcd(status) { Self::Degraded } else { Self::Healthy };
        let images = status.images.iter().map(Self::of_image);
        status.volumes.iter().map(Self::of_volume).chain(images).fold(own, Self::max)
    }

    pub(crate) fn of_image(image: &ImageStatus) -> Self {
        if concerns::of_image(image).is_some() { Self::Degraded } else { Self::Healthy }
    }

    pub(crate) fn of_volume(volume: &VolumeStatus) -> Self {
        match volume.state {
            VolumeState::Standby if volume.served_by.is_some() => match &volume.cluster {
                Some(view) if view.degraded => Self::Degraded,
                _ => Self::Healthy,
            },
            VolumeState::Serving
                if sound_members(volume) >= volume.members
                    && concerns::of_volume(volume).is_empty() =>
            {
                Self::Healthy
            }
            VolumeState::Serving => Self::Degraded,
            _ => Self::Down,
        }
    }

    pub(crate) fn of_replica(replica: &ReplicaStatus) -> Self {
        match replica.state {
            _ if keeps_up(replica) && concerns::of_replica(replica).is_empty() => Self::Healthy,
            ReplicaState::Down => Self::Down,
            _ => Self::Degraded,
        }
    }
}

fn lacks_etcd(status: &Status) -> bool {
    status.etcd.as_ref().is_some_and(|etcd| !etcd.connected)
}

fn keeps_up(replica: &ReplicaStatus) -> bool {
    replica.state == ReplicaState::Current && replica.oldest_write_ms.is_none()
}

/// The members that are current, and not stalled.
pub(crate) fn sound_members(volume: &VolumeStatus) -> usize {
    volume.replicas.iter().filter(|replica| replica.member && keeps_up(replica)).count()
}

pub(crate) fn worst_first(status: &Status) -> Vec<&VolumeStatus> {
    let mut volumes: Vec<_> = status.volumes.iter().collect();
    volumes.sort_by_key(|volume| Reverse(Health::of_volume(volume)));
    volumes
}

/// One line, which starts with the verdict.
pub(crate) fn headline(status: &Status) -> String {
    let verdict = Health::of(status).word();
    let count =
        |holds: fn(&VolumeStatus) -> bool| status.volumes.iter().filter(|one| holds(one)).count();
    let serving = count(|volume| volume.state == VolumeState::Serving);
    let others = [
        (count(|volume| Health::of_volume(volume) == Health::Degraded), "degraded"),
        (count(|one| one.state == VolumeState::Standby && one.served_by.is_some()), "on standby"),
        (count(|volume| Health::of_volume(volume) == Health::Down), "down"),
        (status.images.iter().filter(|image| image.fault.is_some()).count(), "with a disk fault"),
        (status.images.iter().filter(|image| image.full).count(), "on a full disk"),
    ];
    let mut line = match status.volumes.len() as u64 {
        0 => format!("{verdict}: no volume, {} open", counted(status.images.len() as u64, "image")),
        total => format!("{verdict}: {serving} of {} serving", counted(total, "volume")),
    };
    for (count, what) in others.into_iter().filter(|&(count, _)| count > 0) {
        line += &format!(", {count} {what}");
    }
    if lacks_etcd(status) { line + "; etcd is not connected" } else { line }
}

/// Whether it serves, and then how much more it can take, or else why not.
pub(crate) fn outlook(volume: &VolumeStatus) -> String {
    let line = match (volume.state, &volume.served_by, &volume.reason) {
        (VolumeState::Serving, ..) => {
            let margin = match volume.failures_tolerated as u64 {
                0 => "no failure".into(),
                count => counted(count, "more failure"),
            };
            let (sound, members) = (sound_members(volume), volume.members);
            format!("serving, can take {margin}; {sound} of {members} members keep up")
        }
        (VolumeState::Standby, Some(relay), _) => match &volume.cluster {
            Some(view) if view.degraded => format!(
                "standby, served by {relay}, where it is degraded; {} of {} members keep up",
                view.current_members, view.members
            ),
            _ => format!("standby, served by {relay}"),
        },
        (VolumeState::Standby, None, Some(reason))
            if volume.cluster.as_ref().is_some_and(|view| view.reason.is_some()) =>
        {
            let theirs = volume.cluster.iter().flat_map(|view| &view.reason);
            format!("NOT SERVING, standby: {reason}: {}", theirs.cloned().collect::<String>())
        }
        (state, _, Some(reason)) => format!("NOT SERVING, {}: {reason}", word(state)),
        (VolumeState::Standby, ..) => "NOT SERVING, standby: no relay is elected".into(),
        (state, ..) => format!("NOT SERVING, {}", word(state)),
    };
    printable(&line)
}
