//! What the two benchmarks' results have in common.

use anyhow::{Context, Result};
use serde::Serialize;

use crate::flags::Output;
use crate::latency::{Latencies, Summary};
use crate::plot::{self, Curve};

const TERMINAL_COLUMNS: usize = 80;

/// A run's figures. The field names are the JSON's, and so a promise to users.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Figures {
    pub ops: u64,
    pub seconds: f64,
    pub iops: f64,
    pub bytes_per_second: f64,
    pub latency_ns: Summary,
}

impl Figures {
    pub(crate) fn new(latencies: &Latencies, bytes: f64, seconds: f64) -> Self {
        let ops = latencies.count();
        let [iops, bytes_per_second] = [ops as f64, bytes].map(|amount| amount / seconds);
        Self { ops, seconds, iops, bytes_per_second, latency_ns: latencies.summary() }
    }
}

pub(crate) trait Report: Serialize {
    /// Lines that say what was measured.
    fn setup(&self) -> Vec<String>;
    /// The headings first.
    fn rows(&self) -> Vec<Vec<String>>;
    fn remarks(&self) -> Vec<String>;
    fn curves(&self) -> Vec<Curve<'_>>;
}

pub(crate) fn present(
    report: &impl Report,
    flags: &Output,
    print: impl FnOnce(&str),
) -> Result<()> {
    let lines = if flags.json {
        vec![serde_json::to_string(report)?]
    } else {
        [report.setup(), vec![String::new()], aligned(&report.rows()), report.remarks()].concat()
    };
    print(&(lines.join("\n") + "\n"));
    let Some(path) = &flags.plot else { return Ok(()) };
    std::fs::write(path, plot::draw(&report.setup(), &report.curves())?)
        .with_context(|| format!("writing {}", path.display()))
}

fn aligned(rows: &[Vec<String>]) -> Vec<String> {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let full_width = |gap: usize| widths.iter().sum::<usize>() + gap * (widths.len() - 1);
    let fits_only_narrow = full_width(1) <= TERMINAL_COLUMNS && full_width(2) > TERMINAL_COLUMNS;
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:>width$}"));
        cells.collect::<Vec<_>>().join(if fits_only_narrow { " " } else { "  " })
    };
    rows.iter().map(line).collect()
}

/// A histogram keeps three digits, so no more decimals are shown.
pub(crate) fn microseconds(nanoseconds: u64) -> String {
    let decimals = usize::from(nanoseconds < 10_000) + usize::from(nanoseconds < 100_000);
    format!("{:.decimals$}", nanoseconds as f64 / 1e3)
}

pub(crate) fn mebibytes(bytes: f64) -> String {
    format!("{:.1}", bytes / f64::from(1 << 20))
}

/// Exact, and as a flag would take it.
pub(crate) fn size_name(bytes: usize) -> String {
    let (shift, unit) = [(20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|&(shift, _)| bytes > 0 && bytes.trailing_zeros() >= shift)
        .unwrap_or((0, "B"));
    format!("{}{unit}", bytes >> shift)
}

pub(crate) fn cpu_name(cpu: Option<usize>) -> String {
    cpu.map_or_else(|| "any CPU".into(), |cpu| format!("CPU {cpu}"))
}
