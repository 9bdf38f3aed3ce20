//! The metrics of mirrors.

use super::series::Labelled;
use crate::status::{VolumeStatus, word};

pub(super) fn add_volume(series: &mut Labelled, volume: &VolumeStatus) {
    let Some(mirror) = &volume.mirror else { return };
    let series = &mut series.with(&[("side", &word(mirror.role))]);
    if let Some(lag_ms) = mirror.lag_ms {
        let help = "The age of the moment that the far volume holds.";
        series.gauge("mirror_lag_seconds", help, lag_ms as f64 / 1e3);
    }
    let help = "The lag that the mirror is to stay within.";
    series.gauge("mirror_max_lag_seconds", help, mirror.max_lag_ms as f64 / 1e3);
    series.gauge("mirror_failing", "Whether its last transfer has failed.", mirror.error.is_some());
    let help = "What has crossed the link between the clusters.";
    series.counter("mirror_link_bytes_total", help, mirror.link_bytes as f64);
}
