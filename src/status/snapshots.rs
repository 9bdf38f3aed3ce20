//! What `status` and `top` say of snapshots, rollbacks and imports.

use tercet_control::config::Size;
use tercet_control::status::{
    ImageMode, ReplicaStatus, RollbackStatus, SnapshotsStatus, VolumeStatus,
};

use super::words::{age, counted, printable, span};

/// `None` for a volume with neither snapshots nor a schedule.
pub(crate) fn summary(volume: &VolumeStatus) -> Option<String> {
    let SnapshotsStatus { count, newest_unix_ms, every_ms, keep, .. } = volume.snapshots;
    let taken = count.zip(newest_unix_ms);
    let taken = taken.map(|(count, newest)| format!("{count}, the newest {} old", age(newest)));
    let schedule = every_ms.map(|ms| format!("one every {}, keeping {keep}", span(ms / 1000)));
    [taken, schedule].into_iter().flatten().reduce(|first, second| format!("{first}; {second}"))
}

/// Words to end a volume's line. There are none if it is writable.
pub(super) fn mode(volume: &VolumeStatus) -> String {
    match (&volume.snapshots.rollback, volume.snapshots.mode) {
        (Some(RollbackStatus { snapshot, bytes_done, bytes_total }), _) => {
            format!(
                "; rolling back to {snapshot}, at {} of {}",
                Size(*bytes_done),
                Size(*bytes_total)
            )
        }
        (None, Some(ImageMode::Receiving)) => "; receiving, so clients cannot write".into(),
        (None, _) => String::new(),
    }
}

pub(super) fn concerns_of_volume(volume: &VolumeStatus) -> [Option<String>; 2] {
    let import = |file| {
        format!(
            "its import of {file} has not finished, so it takes no clients; if that command has \
             ended, repeat it or delete the volume"
        )
    };
    let failure = |cause| format!("its schedule of snapshots has failed, and tries again: {cause}");
    [volume.importing.as_ref().map(import), volume.snapshots.schedule_failure.as_ref().map(failure)]
        .map(|concern| concern.as_deref().map(printable))
}

/// Each is to follow the replica's address.
pub(super) fn concerns_of_replica(replica: &ReplicaStatus) -> [Option<String>; 2] {
    [
        (replica.lost_snapshot_blocks > 0).then(|| {
            format!(
                "has lost {} of snapshots; run `tercet verify --repair`, and delete the snapshots \
                 that still cannot be read",
                counted(replica.lost_snapshot_blocks, "block")
            )
        }),
        replica.has_lost_snapshots.then(|| {
            "has lost its snapshots; it counts again once the other members have repaired it, or \
             after `tercet volume accept-loss`"
                .into()
        }),
    ]
}
