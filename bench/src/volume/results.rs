//! What `bench volume` found. Field names are the JSON's, and so a promise to users.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::Serialize;
use tercet_control::config::{Durability, Size};
use tercet_native::Description;

use super::flags::Load;
use super::generator::Tally;
use crate::latency::Latencies;
use crate::plot::Curve;
use crate::report::{Figures, Report, cpu_name, mebibytes, microseconds, size_name};

#[derive(Serialize)]
pub(super) struct Setup {
    pub volume: String,
    pub size_bytes: u64,
    pub span_bytes: u64,
    pub provider: &'static str,
    pub client_cpu: Option<usize>,
    pub client_poll: &'static str,
    pub relay_cpu: Option<usize>,
    /// These two are `None`, and the replicas are empty, unless a relay's native front end has told
    /// them.
    pub poll: Option<String>,
    pub durability: Option<Durability>,
    pub fua: bool,
    pub flush_every: Option<u64>,
    pub replicas: Vec<Replica>,
    pub verified: bool,
}

#[derive(Clone, PartialEq, Serialize)]
pub(super) struct Replica {
    provider: String,
    store: Option<String>,
}

impl Replica {
    pub(super) fn all_of(description: &Description) -> Vec<Self> {
        let replicas = description.replicas.iter().cloned();
        replicas.map(|replica| Self { provider: replica.provider, store: replica.store }).collect()
    }
}

#[derive(Serialize)]
pub(super) struct Run {
    #[serde(flatten)]
    pub load: Load,
    /// Of reads and writes together.
    #[serde(flatten)]
    pub figures: Figures,
    read: Option<Figures>,
    write: Option<Figures>,
    flush: Option<Figures>,
    unsent: u64,
    empty_reads: u64,
    all_current: bool,
    pub histogram: Latencies,
    #[serde(skip)]
    pub began: SystemTime,
}

impl Run {
    pub(super) fn new(load: Load, tally: &Tally, all_current: bool) -> Self {
        let figures = |latencies: &Latencies, bytes: usize| {
            Figures::new(latencies, latencies.count() as f64 * bytes as f64, tally.seconds)
        };
        let [read, write, flush] =
            [(&tally.reads, load.bs), (&tally.writes, load.bs), (&tally.flushes, 0)].map(
                |(latencies, bytes)| {
                    Some(figures(latencies, bytes)).filter(|figures| figures.ops > 0)
                },
            );
        let latencies = Latencies::merged([&tally.reads, &tally.writes]);
        let Tally { unsent, empty_reads, .. } = *tally;
        Self {
            load,
            figures: figures(&latencies, load.bs),
            read,
            write,
            flush,
            unsent,
            empty_reads,
            all_current,
            histogram: latencies,
            began: SystemTime::now() - Duration::from_secs_f64(tally.seconds),
        }
    }

    fn rows(&self) -> impl Iterator<Item = Vec<String>> {
        let is_mixed = self.read.is_some() && self.write.is_some();
        let parts = [
            ("reads", self.read.filter(|_| is_mixed)),
            ("writes", self.write.filter(|_| is_mixed)),
            ("flushes", self.flush),
        ];
        let Load { bs, depth, rate, .. } = self.load;
        let rate = rate.map_or_else(|| "-".into(), |rate| rate.to_string());
        let whole =
            ([self.load.pattern_name(), size_name(bs), depth.to_string(), rate], self.figures);
        let parts = parts
            .into_iter()
            .filter_map(|(name, figures)| Some(([name, "", "", ""].map(String::from), figures?)));
        [whole].into_iter().chain(parts).map(
            |(names, Figures { iops, bytes_per_second, latency_ns: at, .. })| {
                let latencies =
                    [at.min, at.p50, at.p99, at.p999, at.p9999, at.max].map(microseconds);
                [&names[..], &[format!("{iops:.0}"), mebibytes(bytes_per_second)], &latencies]
                    .concat()
            },
        )
    }

    fn remarks(&self) -> impl Iterator<Item = String> {
        let is_mostly_empty = self.read.is_some_and(|read| self.empty_reads > read.ops / 2);
        let remarks = [
            (!self.all_current)
                .then(|| "not every replica was current throughout; see `tercet status`".into()),
            (self.unsent > 0).then(|| {
                format!("the rate was out of reach, and {} requests were never sent", self.unsent)
            }),
            is_mostly_empty.then(|| {
                "most reads found zeros, which may cost no I/O; --fill writes the volume first"
                    .into()
            }),
        ];
        remarks
            .into_iter()
            .flatten()
            .map(|remark: String| format!("{}: {remark}", self.load.label()))
    }
}

#[derive(Serialize)]
pub(super) struct Results {
    /// Of all runs together.
    #[serde(flatten)]
    figures: Figures,
    all_current: bool,
    histogram: Latencies,
    version: &'static str,
    host: String,
    /// When the first run began.
    unix_ms: u64,
    setup: Setup,
    pub runs: Vec<Run>,
}

impl Results {
    pub(super) fn new(setup: Setup, runs: Vec<Run>) -> Self {
        let latencies = Latencies::merged(runs.iter().map(|run| &run.histogram));
        let bytes = runs.iter().map(|run| run.figures.ops as f64 * run.load.bs as f64).sum();
        let figures =
            Figures::new(&latencies, bytes, runs.iter().map(|run| run.figures.seconds).sum());
        Self {
            figures,
            all_current: runs.iter().all(|run| run.all_current),
            histogram: latencies,
            version: env!("CARGO_PKG_VERSION"),
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            unix_ms: runs[0].began.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis()
                as u64,
            setup,
            runs,
        }
    }
}

impl Report for Results {
    fn setup(&self) -> Vec<String> {
        let Setup { volume, provider, client_poll, poll, .. } = &self.setup;
        let setup = &self.setup;
        let replicas = setup.replicas.chunk_by(|one, next| one == next).map(|same| {
            format!(
                "{} {}, store {}",
                same.len(),
                same[0].provider,
                same[0].store.as_deref().unwrap_or("unknown")
            )
        });
        let replicas: Vec<_> = replicas.collect();
        let syncs = [
            setup.fua.then(|| ", FUA on each write".into()),
            setup.flush_every.map(|count| format!(", a flush every {count} writes")),
        ];
        let syncs: String = syncs.into_iter().flatten().collect();
        let durability =
            setup.durability.map(|mode| format!(", durability {mode:?}").to_lowercase());
        let durability = durability.unwrap_or_default();
        let relay = poll.iter().map(|poll| {
            format!(
                "relay: {}, poll {poll}; replicas: {}",
                cpu_name(setup.relay_cpu),
                replicas.join("; ")
            )
        });
        [
            format!(
                "volume {volume}: {} of {}{durability}{syncs}",
                Size(setup.span_bytes),
                Size(setup.size_bytes)
            ),
            format!(
                "client: provider {provider}, {}, poll {client_poll}",
                cpu_name(setup.client_cpu)
            ),
        ]
        .into_iter()
        .chain(relay)
        .collect()
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let headings = [
            "rw", "bs", "depth", "rate", "IOPS", "MiB/s", "min us", "p50", "p99", "p99.9",
            "p99.99", "max",
        ];
        [headings.map(String::from).into()]
            .into_iter()
            .chain(self.runs.iter().flat_map(Run::rows))
            .collect()
    }

    fn remarks(&self) -> Vec<String> {
        let verified =
            self.setup.verified.then(|| "verified: every read, and all that was written".into());
        self.runs.iter().flat_map(Run::remarks).chain(verified).collect()
    }

    fn curves(&self) -> Vec<Curve<'_>> {
        let runs = self.runs.iter();
        runs.map(|Run { load, figures, histogram, .. }| Curve {
            label: load.label(),
            family: load.family(),
            iops: figures.iops,
            latencies: histogram,
        })
        .collect()
    }
}
