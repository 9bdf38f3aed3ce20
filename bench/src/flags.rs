//! The flags that both benchmarks take.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use core_affinity::CoreId;
use tercet_control::config::{Config, Cores, Poll, Span};
use tercet_fabric::{Encryption, Secret, Settings};

const TIME_MIN: Duration = Duration::from_millis(1);
pub(crate) const TIME_MAX: Duration = Duration::from_secs(7 * 24 * 3600);

/// The most combinations that one command sweeps.
pub(crate) const RUNS_MAX: usize = 256;

#[derive(Args, Clone, Debug)]
pub(crate) struct Common {
    /// How long each run is measured
    #[arg(long, default_value = "5s")]
    pub time: Span,
    /// How long each run goes unmeasured first [default: a fifth of --time, at most 1s]
    #[arg(long, value_name = "TIME")]
    warmup: Option<Span>,
    /// The CPUs for the benchmark's threads, such as 2,4-7; or `any`, to leave them unpinned
    #[arg(long, value_name = "LIST|any")]
    pub cores: Option<Cores>,
    /// `busy` never sleeps; `adaptive` sleeps after --spin without work
    #[arg(long, value_name = "busy|adaptive", default_value = "adaptive")]
    pub poll: Poll,
    /// How long an adaptive thread polls after its last work
    #[arg(long, value_name = "TIME", default_value = "200us")]
    pub spin: Span,
    /// The secret of the other side, or a volume's key
    #[arg(long, value_name = "FILE")]
    pub secret_file: Option<PathBuf>,
    /// When to ask that TCP be encrypted; `auto` does off loopback
    #[arg(long, value_name = "auto|always|off", default_value = "auto")]
    pub encryption: Encryption,
    /// The IP traffic class byte of RDMA and TCP connections, from 0 to 255
    #[arg(long, value_name = "N")]
    pub traffic_class: Option<u8>,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args, Clone, Debug)]
pub(crate) struct Output {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// Draw latency by percentile, and against load
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}

impl Output {
    pub(crate) fn check(&self) -> Result<()> {
        let Some(plot) = &self.plot else { return Ok(()) };
        let is_svg = plot.extension().is_some_and(|end| end.eq_ignore_ascii_case("svg"));
        ensure!(is_svg, "a plot is SVG, so its name must end in .svg, which {plot:?} does not");
        check_writable(plot)
    }
}

pub(crate) fn check_writable(path: &Path) -> Result<()> {
    ensure!(!path.is_dir(), "cannot write {}: it is a directory", path.display());
    let folder = Path::new(".").join(path.parent().unwrap_or(path));
    rustix::fs::access(&folder, rustix::fs::Access::WRITE_OK)
        .with_context(|| format!("cannot write {}", path.display()))
}

impl Common {
    /// Finds now what would otherwise fail after the measuring.
    pub(crate) fn check(&self) -> Result<()> {
        ensure!((TIME_MIN..=TIME_MAX).contains(&self.time.0), "--time is from 1ms to 7 days");
        ensure!(self.warmup() <= TIME_MAX, "--warmup is at most 7 days");
        if let Some(Cores::Cpus(cpus)) = &self.cores {
            let allowed = allowed_cpus()?;
            if let Some(cpu) = cpus.iter().find(|cpu| !allowed.contains(cpu)) {
                anyhow::bail!("CPU {cpu} is not among this process's, {allowed:?}");
            }
        }
        self.output.check()
    }

    pub(crate) fn warmup(&self) -> Duration {
        self.warmup.map_or((self.time.0 / 5).min(Duration::from_secs(1)), |span| span.0)
    }

    /// `None` for ever.
    pub(crate) fn spin(&self) -> Option<Duration> {
        (self.poll == Poll::Adaptive).then_some(self.spin.0)
    }

    pub(crate) fn poll_name(&self) -> &'static str {
        if self.poll == Poll::Busy { "busy" } else { "adaptive" }
    }

    pub(crate) fn secret(&self) -> Result<Secret> {
        Config { secret_file: self.secret_file.clone(), ..Config::default() }.read_secret()
    }

    pub(crate) fn settings(&self) -> Settings {
        Settings { traffic_class: self.traffic_class, ..Settings::default() }
    }

    /// Empty if threads are to stay unpinned.
    pub(crate) fn cpus(&self) -> Result<Vec<usize>> {
        match &self.cores {
            None => allowed_cpus(),
            Some(Cores::Any) => Ok(Vec::new()),
            Some(Cores::Cpus(cpus)) => Ok(cpus.clone()),
        }
    }
}

pub(crate) fn allowed_cpus() -> Result<Vec<usize>> {
    let cores = core_affinity::get_core_ids().context("cannot read this process's CPUs")?;
    Ok(cores.iter().map(|core| core.id).collect())
}

/// Threads inherit this, so start the others first.
pub(crate) fn pin(cpu: Option<usize>) -> Result<()> {
    let Some(id) = cpu else { return Ok(()) };
    ensure!(core_affinity::set_for_current(CoreId { id }), "cannot pin a thread to CPU {id}");
    Ok(())
}
