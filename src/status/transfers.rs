//! What `status` and `mirror status` say of mirrors, and of clones that are being filled.

use tercet_control::config::Size;
use tercet_control::status::{MirrorRole, MirrorStatus, VolumeStatus};

use super::words::{printable, span};

/// The other volume, the lag and the traffic, on one line.
pub(crate) fn summary(mirror: &MirrorStatus) -> String {
    let peer = match mirror.role {
        MirrorRole::Source => format!("to {} at {}", mirror.peer, mirror.addresses.join(", ")),
        MirrorRole::Target => format!("from {}", mirror.peer),
    };
    let lag = match mirror.moment_unix_ms.and(mirror.lag_ms) {
        Some(ms) => {
            format!("{} behind, of {} allowed", span(ms / 1000), span(mirror.max_lag_ms / 1000))
        }
        None => "nothing is known to have arrived".into(),
    };
    let verb = if mirror.role == MirrorRole::Source { "sent" } else { "received" };
    printable(&format!("{peer}; {lag}; {} {verb}", Size(mirror.link_bytes)))
}

/// The lines of `mirror status` for one volume.
pub(crate) fn report(volume: &str, mirror: &MirrorStatus) -> String {
    let last = mirror.last_changed_bytes.zip(mirror.last_link_bytes).map(|(changed, sent)| {
        format!("the last transfer took {} for {} of changes", Size(sent), Size(changed))
    });
    let details = [
        mirror.bytes_done.map(|done| format!("a transfer is at {}", Size(done))),
        last,
        mirror.rate_bytes.map(|rate| format!("it sends at most {}/s", Size(rate))),
        concern(mirror),
    ];
    let details = details.into_iter().flatten().map(|line| format!("  {line}\n"));
    format!("{}: {}\n{}", printable(volume), summary(mirror), details.collect::<String>())
}

fn concern(mirror: &MirrorStatus) -> Option<String> {
    let late = if mirror.late {
        "is late, and its last transfer"
    } else {
        "tries again, as its last transfer"
    };
    match (&mirror.error, mirror.role) {
        (Some(error), _) => Some(printable(&format!("its mirror {late} has failed: {error}"))),
        (None, _) if !mirror.late => None,
        (None, MirrorRole::Source) => {
            Some("its mirror is late; if that lasts, raise its --rate or its --max-lag".into())
        }
        (None, MirrorRole::Target) => {
            Some("its mirror is late; see `tercet mirror status` at the source".into())
        }
    }
}

pub(super) fn concerns(volume: &VolumeStatus) -> [Option<String>; 2] {
    let filling = volume.filling.as_ref().map(|filling| {
        let error = filling.error.as_ref().map(|error| format!("; {error}")).unwrap_or_default();
        printable(&format!(
            "it takes no clients until it is filled from {}, which is at {}{error}",
            filling.from,
            Size(filling.bytes_done)
        ))
    });
    [filling, volume.mirror.as_ref().and_then(concern)]
}
