//! The metrics of snapshots.

use super::series::Labelled;
use crate::status::{ImageMode, ReplicaStatus, VolumeStatus, word};

pub(super) fn add_volume(series: &mut Labelled, VolumeStatus { snapshots, .. }: &VolumeStatus) {
    let seconds = |milliseconds: Option<u64>| milliseconds.unwrap_or(0) as f64 / 1e3;
    let help = "The time between two scheduled snapshots; 0 without a schedule.";
    series.gauge("volume_snapshot_period_seconds", help, seconds(snapshots.every_ms));
    let Some(count) = snapshots.count else { return };
    series.gauge("volume_snapshots", "How many snapshots it has.", count as f64);
    series.gauge(
        "volume_newest_snapshot_timestamp_seconds",
        "When its newest snapshot was taken; 0 without any.",
        seconds(snapshots.newest_unix_ms),
    );
    for mode in ImageMode::ALL {
        let (name, help) = ("volume_mode", "1 for its image's mode, and 0 for the others.");
        series.with(&[("mode", &word(mode))]).gauge(name, help, snapshots.mode == Some(mode));
    }
    let rollback = snapshots.rollback.as_ref();
    series.gauge(
        "volume_rollback_remaining_bytes",
        "What a rollback has yet to go through.",
        rollback.map_or(0, |it| it.bytes_total.saturating_sub(it.bytes_done)) as f64,
    );
    series.gauge(
        "volume_snapshot_schedule_failing",
        "Whether the schedule's last attempt has failed.",
        snapshots.schedule_failure.is_some(),
    );
}

pub(super) fn add_replica(series: &mut Labelled, replica: &ReplicaStatus) {
    series.gauge(
        "replica_lost_snapshot_blocks",
        "The blocks of snapshots that it has no good copy of.",
        replica.lost_snapshot_blocks as f64,
    );
    series.gauge(
        "replica_lost_snapshots",
        "Whether its map of the snapshots' blocks was damaged, and is not repaired yet.",
        replica.has_lost_snapshots,
    );
}
