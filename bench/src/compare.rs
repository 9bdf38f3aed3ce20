//! `bench compare`: two results of `bench volume`, side by side.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};

use crate::flags::Output;
use crate::latency::Latencies;
use crate::plot::Curve;
use crate::report::{self, Report, microseconds};
use crate::volume::Load;

/// Above the longest sweep with the fullest histograms.
const RESULT_BYTES_MAX: u64 = 256 << 20;

#[derive(Args, Debug)]
pub struct Flags {
    /// What `bench volume --json` has printed
    #[arg(value_name = "A.json")]
    first: PathBuf,
    /// The same, for what A is to be compared with. Each ratio is A over B
    #[arg(value_name = "B.json")]
    second: PathBuf,
    #[command(flatten)]
    output: Output,
}

#[derive(Deserialize)]
struct Saved {
    runs: Vec<SavedRun>,
}

#[derive(Clone, Deserialize)]
struct SavedRun {
    #[serde(flatten)]
    load: Load,
    iops: f64,
    all_current: bool,
    histogram: Latencies,
}

/// One side of a comparison. The field names are the JSON's, as are those below.
#[derive(Clone, Copy, Serialize)]
struct Side {
    iops: f64,
    p50: f64,
    p99: f64,
    p999: f64,
}

#[derive(Serialize)]
struct Pair {
    #[serde(flatten)]
    load: Load,
    a: Side,
    b: Side,
    ratio: Side,
    #[serde(skip)]
    runs: [SavedRun; 2],
}

#[derive(Serialize)]
struct Comparison {
    a: String,
    b: String,
    runs: Vec<Pair>,
    /// The loads that only one of the two has.
    unmatched: Vec<String>,
}

fn read(path: &Path) -> Result<Vec<SavedRun>> {
    let mut text = String::new();
    let read =
        File::open(path).and_then(|file| file.take(RESULT_BYTES_MAX).read_to_string(&mut text));
    read.with_context(|| format!("reading {}", path.display()))?;
    let saved = serde_json::from_str::<Saved>(text.trim_start_matches('\u{feff}'));
    Ok(saved
        .with_context(|| format!("{} is no result of `bench volume --json`", path.display()))?
        .runs)
}

impl Pair {
    fn of(runs: [SavedRun; 2]) -> Self {
        let [a, b] = runs.each_ref().map(|SavedRun { iops, histogram, .. }| {
            let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|share| histogram.at(share) as f64);
            Side { iops: *iops, p50, p99, p999 }
        });
        let ratio = Side {
            iops: a.iops / b.iops,
            p50: a.p50 / b.p50,
            p99: a.p99 / b.p99,
            p999: a.p999 / b.p999,
        };
        Self { load: runs[0].load, a, b, ratio, runs }
    }
}

pub fn run(flags: &Flags, print: impl FnOnce(&str)) -> Result<()> {
    flags.output.check()?;
    let (first, mut second) = (read(&flags.first)?, read(&flags.second)?);
    let (mut runs, mut unmatched) = (Vec::new(), Vec::new());
    for run in first {
        match second.iter().position(|other| other.load == run.load) {
            Some(index) => runs.push(Pair::of([run, second.remove(index)])),
            None => unmatched.push(format!("{}, only in A", run.load.label())),
        }
    }
    unmatched.extend(second.iter().map(|run| format!("{}, only in B", run.load.label())));
    ensure!(!runs.is_empty(), "the two have no load in common: {}", unmatched.join("; "));
    let [a, b] = [&flags.first, &flags.second].map(|path| path.display().to_string());
    report::present(&Comparison { a, b, runs, unmatched }, &flags.output, print)
}

impl Report for Comparison {
    fn setup(&self) -> Vec<String> {
        vec![format!("A: {}", self.a.escape_debug()), format!("B: {}", self.b.escape_debug())]
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let row = |name: String, side: Side| {
            let latencies = [side.p50, side.p99, side.p999].map(|time| microseconds(time as u64));
            [&[name, format!("{:.0}", side.iops)][..], &latencies].concat()
        };
        let rows = self.runs.iter().flat_map(|&Pair { load, a, b, ratio, .. }| {
            let ratios =
                [ratio.iops, ratio.p50, ratio.p99, ratio.p999].map(|it| format!("{it:.2}"));
            [
                row(format!("{}: A", load.label()), a),
                row("B".into(), b),
                [&["A/B".into()][..], &ratios].concat(),
            ]
        });
        [["load", "IOPS", "p50 us", "p99", "p99.9"].map(String::from).into()]
            .into_iter()
            .chain(rows)
            .collect()
    }

    fn remarks(&self) -> Vec<String> {
        let sides = self.runs.iter().flat_map(|pair| pair.runs.iter().zip(["A", "B"]));
        let degraded = sides.filter(|(run, _)| !run.all_current).map(|(run, name)| {
            format!("{}: not every replica of {name} was current throughout", run.load.label())
        });
        degraded.chain(self.unmatched.iter().map(|load| format!("left out: {load}"))).collect()
    }

    fn curves(&self) -> Vec<Curve<'_>> {
        let side = |(index, name)| {
            self.runs.iter().map(move |pair| {
                let SavedRun { load, iops, histogram, .. } = &pair.runs[index];
                let (label, family) =
                    (format!("{name}: {}", load.label()), format!("{name}: {}", load.family()));
                Curve { label, family, iops: *iops, latencies: histogram }
            })
        };
        [(0_usize, "A"), (1, "B")].into_iter().flat_map(side).collect()
    }
}
