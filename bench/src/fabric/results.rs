//! What `bench fabric` found. Field names are the JSON's, and so a promise to users.

use serde::Serialize;

use super::client::Measured;
use super::handshake::Placement;
use crate::latency::Latencies;
use crate::plot::Curve;
use crate::report::{Figures, Report, cpu_name, mebibytes, microseconds, size_name};

#[derive(Serialize)]
pub(super) struct Party {
    pub name: String,
    /// `None` for a thread of this process.
    pub address: Option<String>,
    #[serde(flatten)]
    pub placement: Placement,
}

#[derive(Serialize)]
pub(super) struct Setup {
    pub providers: Vec<&'static str>,
    /// `None` for a ping-pong.
    pub stream_depth: Option<usize>,
    pub clients: Vec<Party>,
    pub servers: Vec<Party>,
}

#[derive(Serialize)]
struct Pair {
    client: String,
    server: String,
    #[serde(flatten)]
    figures: Figures,
    peak_iops: f64,
}

/// One size.
#[derive(Serialize)]
pub(super) struct Run {
    size: usize,
    /// Of all pairs together.
    #[serde(flatten)]
    figures: Figures,
    pairs: Vec<Pair>,
    #[serde(skip)]
    latencies: Latencies,
}

pub(super) fn client_name(index: usize) -> String {
    format!("c{index}")
}

pub(super) fn server_name(index: usize) -> String {
    format!("s{index}")
}

impl Run {
    /// `measured` is by client, and then by server.
    pub(super) fn new(size: usize, measured: &[Vec<Measured>]) -> Self {
        let figures = |latencies: &Latencies, nanoseconds: u64| {
            Figures::new(
                latencies,
                latencies.count() as f64 * size as f64,
                nanoseconds.max(1) as f64 / 1e9,
            )
        };
        let mut pairs = Vec::new();
        for (client, of_client) in measured.iter().enumerate() {
            for (server, Measured { latencies, nanoseconds, peak, .. }) in
                of_client.iter().enumerate()
            {
                let (client, server, figures) =
                    (client_name(client), server_name(server), figures(latencies, *nanoseconds));
                pairs.push(Pair {
                    client,
                    server,
                    figures,
                    peak_iops: figures.iops.max(*peak as f64),
                });
            }
        }
        let all = || measured.iter().flatten();
        let latencies = Latencies::merged(all().map(|measured| &measured.latencies));
        let longest = all().map(|measured| measured.nanoseconds).max().unwrap_or(0);
        Self { size, figures: figures(&latencies, longest), pairs, latencies }
    }
}

#[derive(Serialize)]
pub(super) struct Results {
    /// Of all runs together.
    #[serde(flatten)]
    figures: Figures,
    setup: Setup,
    runs: Vec<Run>,
}

impl Results {
    pub(super) fn new(setup: Setup, runs: Vec<Run>) -> Self {
        let latencies = Latencies::merged(runs.iter().map(|run| &run.latencies));
        let bytes = runs.iter().map(|run| run.figures.ops as f64 * run.size as f64).sum();
        let figures =
            Figures::new(&latencies, bytes, runs.iter().map(|run| run.figures.seconds).sum());
        Self { figures, setup, runs }
    }

    fn cells(&self, size: usize, figures: Figures, peak_iops: Option<f64>) -> Vec<String> {
        let Figures { ops, iops, bytes_per_second, latency_ns: at, .. } = figures;
        let mut cells = vec![size.to_string(), ops.to_string()];
        if self.setup.stream_depth.is_some() {
            let peak = peak_iops.map_or_else(|| "-".into(), |peak| mebibytes(peak * size as f64));
            cells.extend([peak, mebibytes(bytes_per_second), format!("{:.6}", iops / 1e6)]);
            cells.extend([at.p50, at.p99].map(microseconds));
        } else {
            cells.extend(
                [at.min, at.max, at.p50, at.mean, at.stdev, at.p99, at.p999].map(microseconds),
            );
        }
        cells
    }
}

impl Report for Results {
    fn setup(&self) -> Vec<String> {
        let Setup { providers, stream_depth, clients, servers } = &self.setup;
        let mode = stream_depth
            .map_or_else(|| "ping-pong".into(), |depth| format!("stream at depth {depth}"));
        let party = |role: &str, Party { name, address, placement }: &Party| {
            let address = address.as_deref().unwrap_or("here");
            format!(
                "{role} {name}: {address}, {}, poll {}",
                cpu_name(placement.cpu),
                placement.poll
            )
        };
        let mut lines =
            vec![format!("{mode}: provider {}, no store, no durability", providers.join(" and "))];
        lines.extend(clients.iter().map(|client| party("client", client)));
        lines.extend(servers.iter().map(|server| party("server", server)));
        lines
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let headings: &[&str] = if self.setup.stream_depth.is_some() {
            &[
                "BW peak[MiB/sec]",
                "BW average[MiB/sec]",
                "MsgRate[Mpps]",
                "t_typical[usec]",
                "99%[usec]",
            ]
        } else {
            &[
                "t_min[usec]",
                "t_max[usec]",
                "t_typical[usec]",
                "t_avg[usec]",
                "t_stdev[usec]",
                "99%[usec]",
                "99.9%[usec]",
            ]
        };
        let headings =
            [&["#bytes", "#iterations"], headings].concat().into_iter().map(String::from).collect();
        let mut rows: Vec<(String, Vec<String>)> = vec![("pair".into(), headings)];
        let has_pairs = self.setup.clients.len() * self.setup.servers.len() > 1;
        for run in &self.runs {
            for Pair { client, server, figures, peak_iops } in &run.pairs {
                rows.push((
                    format!("{client}>{server}"),
                    self.cells(run.size, *figures, Some(*peak_iops)),
                ));
            }
            rows.extend(has_pairs.then(|| ("all".into(), self.cells(run.size, run.figures, None))));
        }
        rows.into_iter()
            .map(|(name, cells)| has_pairs.then_some(name).into_iter().chain(cells).collect())
            .collect()
    }

    fn remarks(&self) -> Vec<String> {
        vec!["times are full round trips; perftest prints half of one".into()]
    }

    fn curves(&self) -> Vec<Curve<'_>> {
        let runs = self.runs.iter();
        runs.map(|Run { size, figures, latencies, .. }| Curve {
            label: size_name(*size),
            family: size_name(*size),
            iops: figures.iops,
            latencies,
        })
        .collect()
    }
}
