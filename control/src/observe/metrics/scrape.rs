//! Decides what a scrape holds. Totals and hosts are always in it, and the number of volumes and
//! images with series of their own is bounded.

use std::cmp::Reverse;
use std::time::SystemTime;

use prometheus::proto::MetricFamily;

use super::series::{Families, Labelled};
use super::totals::Tally;
use super::{families, totals};
use crate::observe::snapshot::keep_most_interesting;
use crate::status::{Counts, Health, ImageStatus, Query, Status};
use crate::support::unix_ms;

/// Up to this many volumes, or images, each has its series.
const ALL_DETAILED_MAX: u16 = 1024;
/// Beyond that, at most this many have.
const SOME_DETAILED_MAX: usize = 128;

/// What to ask of the control thread, for one volume or for the whole process.
pub(super) fn query(volume: Option<String>) -> Query {
    Query { volume, limit: Some(ALL_DETAILED_MAX), ..Query::default() }
}

/// Only the series that have the volume's label, so that they can be scraped beside the rest.
pub(super) fn of_volume(status: &Status) -> Vec<MetricFamily> {
    let mut families = Families::new();
    families::add_details(&mut Labelled::new(&mut families), &status.volumes, &status.images);
    families.into_values().collect()
}

pub(super) fn of_process(mut status: Status) -> Vec<MetricFamily> {
    let summary = status.summary().into_owned();
    let all_images = count(&status.images, Health::of_image);
    if summary.all.total() > ALL_DETAILED_MAX.into() {
        let now = unix_ms(SystemTime::now());
        status.volumes.retain(|volume| {
            Health::of_volume(volume) != Health::Healthy
                || volume.has_warning_signs(now)
                || volume.traffic().is_some()
        });
        keep_most_interesting(&mut status.volumes, SOME_DETAILED_MAX);
    }
    if status.images.len() > ALL_DETAILED_MAX.into() {
        let interest = |image: &ImageStatus| (Health::of_image(image), image.reads + image.writes);
        status.images.retain(|image| interest(image) > (Health::Healthy, 0));
        status.images.sort_by_key(|image| Reverse(interest(image)));
        status.images.truncate(SOME_DETAILED_MAX);
    }
    let tallies = [
        Tally { all: summary.all, detailed: count(&status.volumes, Health::of_volume) },
        Tally { all: all_images, detailed: count(&status.images, Health::of_image) },
    ];
    let mut families = Families::new();
    let process = &mut Labelled::new(&mut families);
    families::add_process(process, &status);
    families::add_details(process, &status.volumes, &status.images);
    totals::add_counts(process, &summary, tallies);
    status.hosts.iter().for_each(|host| totals::add_host(process, host));
    families.into_values().collect()
}

fn count<T>(items: &[T], health: fn(&T) -> Health) -> Counts {
    let mut counts = Counts::default();
    items.iter().for_each(|item| counts.add(health(item)));
    counts
}
