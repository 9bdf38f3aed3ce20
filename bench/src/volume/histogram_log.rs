//! The runs as an HdrHistogram interval log, which that project's tools read.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::results::Run;

/// Values are nanoseconds, and by the format's convention each line's maximum is in milliseconds.
const MAXIMUM_DIVISOR: f64 = 1e6;

/// Each run is one interval. They are tagged only in a sweep, since the tools skip tagged ones unless asked.
pub(super) fn write(path: &Path, began: SystemTime, runs: &[Run]) -> Result<()> {
    let (mut text, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let mut log = IntervalLogWriterBuilder::new()
        .with_start_time(began)
        .with_base_time(began)
        .with_max_value_divisor(MAXIMUM_DIVISOR)
        .begin_log_with(&mut text, &mut serializer)?;
    for run in runs {
        let name = run.load.label().replace(", ", "-").replace(' ', "-");
        let tag = Tag::new(&name).filter(|_| runs.len() > 1);
        let start = run.began.duration_since(began).unwrap_or_default();
        let length = Duration::from_secs_f64(run.figures.seconds);
        log.write_histogram(run.histogram.inner(), start, length, tag)?;
    }
    std::fs::write(path, text).with_context(|| format!("writing {}", path.display()))
}
