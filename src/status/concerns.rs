//! What keeps data from being healthy though it is served, each as a sentence with its remedy.

use tercet_control::config::Size;
use tercet_control::status::{ByteRange, CheckReason, ImageStatus, ReplicaStatus, VolumeStatus};

use super::words::{counted, printable};
use super::{snapshots, transfers};

const RANGES_SHOWN_MAX: usize = 4;
const MAKE_ROOM: &str = "trim, delete a volume or a snapshot, or enlarge the disk";

/// Returns the concerns about a volume and its replicas.
pub(crate) fn of_volume(volume: &VolumeStatus) -> Vec<String> {
    let is_explained =
        volume.lost_bytes > 0 || volume.replicas.iter().any(|replica| replica.damaged_blocks > 0);
    let own = [
        (volume.lost_bytes > 0).then(|| lost(volume)),
        volume.has_more_damage.then(|| {
            "it has more bad blocks than are listed; `tercet verify --repair` finds them all".into()
        }),
        (volume.damaged_chunks > 0 && !is_explained).then(|| {
            let chunks = counted(volume.damaged_chunks as u64, "chunk");
            format!("{chunks} may have bad blocks; the relay inspects them once it serves")
        }),
        volume.access_problem.as_deref().map(printable),
        volume.full.then(|| format!("writes that need space are held back; {MAKE_ROOM}")),
    ];
    own.into_iter()
        .chain(snapshots::concerns_of_volume(volume))
        .chain(transfers::concerns(volume))
        .flatten()
        .chain(volume.replicas.iter().flat_map(of_replica))
        .collect()
}

fn lost(volume: &VolumeStatus) -> String {
    let range = |ByteRange { offset, length }: &ByteRange| format!("{length} bytes at {offset}");
    let mut ranges: Vec<_> = volume.lost_ranges.iter().take(RANGES_SHOWN_MAX).map(range).collect();
    if volume.lost_ranges.len() > RANGES_SHOWN_MAX {
        ranges.push("and more that --json lists".into());
    }
    format!(
        "{} are lost, and reads of them fail ({}); bring back any absent member, or write them \
         again from a backup",
        Size(volume.lost_bytes),
        ranges.join(", ")
    )
}

pub(crate) fn of_replica(replica: &ReplicaStatus) -> Vec<String> {
    let check = replica.needs_check.and_then(|reason| match reason {
        CheckReason::Damaged => Some(
            "has many bad blocks; the relay checks and mends all its data, but its disk may need \
             replacing",
        ),
        CheckReason::Changed => Some(
            "may have been changed by another program; stop that one, and the relay checks and \
             mends all its data",
        ),
        CheckReason::Unread | CheckReason::Unsummed => None,
    });
    let concerns = [
        (replica.damaged_blocks > 0).then(|| {
            let blocks = counted(replica.damaged_blocks, "damaged block");
            format!(
                "has {blocks}; run `tercet verify --repair`, and replace it if only its own stay"
            )
        }),
        check.map(Into::into),
        replica.went_back.then(|| {
            "went back in time, as after a restored snapshot; it counts again once the other \
             members have repaired it"
                .into()
        }),
        replica.forked.then(|| {
            "has forked from the volume's history; save its image, and then replace it".into()
        }),
        replica.full.then(|| format!("has a full disk; {MAKE_ROOM}")),
    ];
    let sentence = |concern: String| printable(&format!("replica {} {concern}", replica.address));
    concerns
        .into_iter()
        .chain(snapshots::concerns_of_replica(replica))
        .flatten()
        .map(sentence)
        .collect()
}

pub(crate) fn of_image(image: &ImageStatus) -> Option<String> {
    let full = || image.full.then(|| format!("its disk is full; {MAKE_ROOM}"));
    image.fault.as_deref().map(printable).or_else(full)
}
