//! The verdict on a process and its volumes, in words.

use std::cmp::Reverse;

pub(crate) use tercet_control::status::Health;
use tercet_control::status::{HostState, Status, VolumeState, VolumeStatus};

use super::snapshots;
use super::words::{counted, printable, word};

pub(crate) fn worst_first(status: &Status) -> Vec<&VolumeStatus> {
    let mut volumes: Vec<_> = status.volumes.iter().collect();
    volumes.sort_by_cached_key(|volume| Reverse(volume.severity()));
    volumes
}

/// One line, which starts with the verdict.
pub(crate) fn headline(status: &Status) -> String {
    let (verdict, summary) = (Health::of(status).word(), status.summary());
    let others = [
        (summary.all.degraded, "degraded"),
        (summary.standby, "on standby"),
        (summary.all.down, "down"),
        (status.images.iter().filter(|image| image.fault.is_some()).count(), "with a disk fault"),
        (status.images.iter().filter(|image| image.full).count(), "on a full disk"),
    ];
    let mut line = match summary.all.total() as u64 {
        0 => format!("{verdict}: no volume, {} open", counted(status.images.len() as u64, "image")),
        total => format!("{verdict}: {} of {} serving", summary.serving, counted(total, "volume")),
    };
    for (count, what) in others.into_iter().filter(|&(count, _)| count > 0) {
        line += &format!(", {count} {what}");
    }
    for state in [HostState::Away, HostState::Lost] {
        if let count @ 1.. = status.hosts.iter().filter(|host| host.state == state).count() {
            line += &format!("; {} {}", counted(count as u64, "host"), word(state));
        }
    }
    if status.is_unregistered() {
        line += "; this host is not registered";
    }
    if status.lacks_etcd() { line + "; etcd is not connected" } else { line }
}

/// Whether it serves, and then how much more it can take, or else why not.
pub(crate) fn outlook(volume: &VolumeStatus) -> String {
    let line = match (volume.state, &volume.served_by, &volume.reason) {
        (VolumeState::Serving, ..) => {
            let margin = match volume.failures_tolerated as u64 {
                0 => "no failure".into(),
                count => counted(count, "more failure"),
            };
            let (sound, members) = (volume.sound_members(), volume.members);
            format!(
                "serving, can take {margin}; {sound} of {members} members keep up{}",
                snapshots::mode(volume)
            )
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
