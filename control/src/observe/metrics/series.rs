//! Builds the series of Prometheus's families.

use std::collections::BTreeMap;

use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

use crate::status::Latency;

/// Buckets end at these powers of two of a nanosecond, where the cores' own buckets end too.
const BUCKET_POWERS: std::ops::RangeInclusive<u32> = 10..=33;

pub(super) type Families = BTreeMap<&'static str, MetricFamily>;

pub(super) fn seconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e9
}

/// Adds series that share these labels.
pub(super) struct Labelled<'a> {
    families: &'a mut Families,
    labels: Vec<LabelPair>,
}

impl<'a> Labelled<'a> {
    pub(super) fn new(families: &'a mut Families) -> Self {
        Self { families, labels: Vec::new() }
    }

    pub(super) fn with(&mut self, more: &[(&str, &str)]) -> Labelled<'_> {
        let more = more.iter().map(|&(name, value)| {
            let mut label = LabelPair::default();
            label.set_name(name.into());
            label.set_value(value.into());
            label
        });
        let labels = self.labels.iter().cloned().chain(more).collect();
        Labelled { families: self.families, labels }
    }

    pub(super) fn gauge(&mut self, name: &'static str, help: &str, value: impl Into<f64>) {
        let mut gauge = Gauge::default();
        gauge.set_value(value.into());
        self.add(name, help, MetricType::GAUGE).set_gauge(gauge);
    }

    pub(super) fn counter(&mut self, name: &'static str, help: &str, value: f64) {
        let mut counter = Counter::default();
        counter.set_value(value);
        self.add(name, help, MetricType::COUNTER).set_counter(counter);
    }

    pub(super) fn histogram(&mut self, name: &'static str, help: &str, latency: &Latency) {
        let bucket = |power: u32| {
            let below = latency.buckets.iter().take_while(|&&(highest, _)| highest < 1 << power);
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(seconds(1 << power));
            bucket.set_cumulative_count(below.map(|(_, count)| count).sum());
            bucket
        };
        let mut histogram = Histogram::default();
        histogram.set_sample_count(latency.count);
        histogram.set_sample_sum(seconds(latency.sum));
        histogram.set_bucket(BUCKET_POWERS.map(bucket).collect());
        self.add(name, help, MetricType::HISTOGRAM).set_histogram(histogram);
    }

    fn add(&mut self, name: &'static str, help: &str, kind: MetricType) -> &mut Metric {
        let family = self.families.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("tercet_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(Metric::from_label(self.labels.clone()));
        family.mut_metric().last_mut().expect("it was just added")
    }
}
