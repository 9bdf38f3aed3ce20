//! The metrics that cover everything, however many volumes there are: totals, and the hosts.

use super::series::Labelled;
use crate::status::{Counts, Health, HostState, HostStatus, Summary, word};

const HOST_STATES: [HostState; 5] =
    [HostState::Up, HostState::Away, HostState::Lost, HostState::Draining, HostState::Drained];

/// How many volumes or images there are, and how many of them have series of their own.
pub(super) struct Tally {
    pub all: Counts,
    pub detailed: Counts,
}

pub(super) fn add_counts(process: &mut Labelled, summary: &Summary, tallies: [Tally; 2]) {
    for health in Health::ALL {
        let mut series = process.with(&[("health", health.word())]);
        let names = [("volumes", "volumes_omitted"), ("images", "images_omitted")];
        for ((name, omitted), Tally { all, detailed }) in names.into_iter().zip(&tallies) {
            series.gauge(name, "How many there are.", all.of(health) as f64);
            let count = all.of(health) - detailed.of(health);
            series.gauge(omitted, "How many of them have no series of their own.", count as f64);
        }
    }
    process.gauge("volumes_served", "The volumes that this relay serves.", summary.serving as f64);
    let help = "The sizes of all volumes, added up.";
    process.gauge("volumes_size_bytes", help, summary.size_bytes as f64);
}

pub(super) fn add_host(process: &mut Labelled, host: &HostStatus) {
    let zone = host.zone.as_deref().unwrap_or_default();
    let mut series = process.with(&[("host", &host.name), ("zone", zone)]);
    series.with(&[("replica", &host.address)]).gauge("host_info", "Always 1.", 1.0);
    for state in HOST_STATES {
        let help = "1 for the state that the host is in, and 0 for the others.";
        series.with(&[("state", &word(state))]).gauge("host_state", help, host.state == state);
    }
    for (name, help, value) in [
        ("host_copies", "The copies that the catalogue has on it.", host.copies as u64),
        (
            "host_copies_to_move",
            "Its copies that wait to be moved or rebuilt.",
            host.copies_to_move as u64,
        ),
        ("host_capacity_bytes", "The size of its file system.", host.capacity_bytes),
        ("host_free_bytes", "What it could still allocate.", host.free_bytes),
        ("host_promised_bytes", "The sizes of all its copies.", host.promised_bytes),
        (
            "host_promised_limit_bytes",
            "The most that placement promises on it.",
            host.promised_limit_bytes,
        ),
    ] {
        series.gauge(name, help, value as f64);
    }
}
