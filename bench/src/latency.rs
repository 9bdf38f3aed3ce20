//! HDR histograms of nanoseconds, to three digits.

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// Longer waits count as this long: about 19 hours.
const LATENCY_MAX: u64 = 1 << 46;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub(crate) struct Latencies(Histogram<u64>);

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Summary {
    pub min: u64,
    pub p50: u64,
    pub p99: u64,
    pub p999: u64,
    pub p9999: u64,
    pub max: u64,
    pub mean: u64,
    pub stdev: u64,
}

impl Default for Latencies {
    fn default() -> Self {
        Self(Histogram::new_with_max(LATENCY_MAX, 3).expect("these bounds are valid"))
    }
}

impl Latencies {
    pub(crate) fn record(&mut self, nanoseconds: u64) {
        self.0.saturating_record(nanoseconds);
    }

    pub(crate) fn inner(&self) -> &Histogram<u64> {
        &self.0
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.len()
    }

    pub(crate) fn at(&self, quantile: f64) -> u64 {
        self.0.value_at_quantile(quantile)
    }

    pub(crate) fn merged<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut all = Self::default();
        parts.into_iter().for_each(|part| all.0.add(&part.0).expect("the bounds are the same"));
        all
    }

    pub(crate) fn summary(&self) -> Summary {
        let [p50, p99, p999, p9999] = [0.5, 0.99, 0.999, 0.9999].map(|quantile| self.at(quantile));
        let (mean, stdev) = (self.0.mean() as u64, self.0.stdev() as u64);
        Summary { min: self.0.min(), p50, p99, p999, p9999, max: self.0.max(), mean, stdev }
    }
}

impl From<Latencies> for Vec<(u64, u64)> {
    fn from(Latencies(histogram): Latencies) -> Self {
        histogram.iter_recorded().map(|at| (at.value_iterated_to(), at.count_at_value())).collect()
    }
}

impl From<Vec<(u64, u64)>> for Latencies {
    fn from(counts: Vec<(u64, u64)>) -> Self {
        // A peer's counts must not overflow any sum of them.
        const COUNT_MAX: u64 = 1 << 44;
        let mut latencies = Self::default();
        for (value, count) in counts {
            latencies.0.saturating_record_n(value, count.min(COUNT_MAX - latencies.count()));
        }
        latencies
    }
}
