//! The flags of `bench volume`, and the runs that they stand for.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};
use tercet_client::SECTOR_BYTES;
use tercet_control::config::{MEMBERS_MAX, Size, Store, VolumeName};

use super::target::Access;
use crate::flags::{Common, RUNS_MAX};
use crate::report::size_name;

const BLOCK_BYTES_MAX: u64 = 32 << 20;
const IN_FLIGHT_BYTES_MAX: usize = 1 << 30;

/// Named as in fio.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Pattern {
    Read,
    Write,
    #[value(alias = "readwrite")]
    Rw,
    Randread,
    Randwrite,
    Randrw,
}

#[derive(Args, Debug)]
pub struct Flags {
    /// A relay's --native address, an NBD URI, vhost-user:SOCKET, or the path of a file or a block
    /// device [default: a throwaway relay in this process]
    #[arg(long, value_name = "ADDR|URI|PATH")]
    pub(super) connect: Option<Access>,
    /// The volume's name [default: the relay's first]
    #[arg(long, value_name = "NAME", requires = "connect")]
    pub(super) volume: Option<VolumeName>,
    /// The load; a list sweeps, as for --bs, --depth and --rate
    #[arg(long, value_delimiter = ',', default_value = "randwrite")]
    rw: Vec<Pattern>,
    /// The size of each read or write
    #[arg(long, value_name = "SIZE", value_delimiter = ',', default_value = "4KiB")]
    bs: Vec<Size>,
    /// The most requests in flight, up to 4096
    #[arg(long, value_name = "N", value_delimiter = ',', default_value = "1", value_parser = value_parser!(u16).range(1..=4096))]
    depth: Vec<u16>,
    /// Send so many a second, and count each one's latency from when it was due
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    rate: Vec<u64>,
    /// The share of reads in `rw` and `randrw`
    #[arg(long, value_name = "PERCENT", default_value = "50", value_parser = value_parser!(u8).range(..=100))]
    reads: u8,
    /// Send a flush after so many writes
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub(super) flush_every: Option<u64>,
    /// Make each write durable before it completes
    #[arg(long)]
    pub(super) fua: bool,
    /// Use only so much of the volume, from its start
    #[arg(long, value_name = "SIZE")]
    pub(super) span: Option<Size>,
    /// Write the whole span first, so that reads find data and writes find space
    #[arg(long)]
    pub(super) fill: bool,
    /// Check each read, and at the end all that was written; with reads it implies --fill
    #[arg(long)]
    pub(super) verify: bool,
    /// Destroy whatever the volume holds, without looking
    #[arg(long, alias = "force")]
    pub(super) overwrite: bool,
    /// Write each run's latencies as an HdrHistogram log
    #[arg(long, value_name = "FILE")]
    pub(super) hdr_log: Option<PathBuf>,
    #[command(flatten)]
    pub(super) common: Common,
    #[command(flatten, next_help_heading = "The throwaway relay")]
    pub(super) throwaway: ThrowawayFlags,
}

#[derive(Args, Debug)]
#[group(conflicts_with = "connect")]
pub(super) struct ThrowawayFlags {
    /// Where to make its directory
    #[arg(long, default_value = "/dev/shm")]
    pub dir: PathBuf,
    /// The size of its volume
    #[arg(long, default_value = "256MiB")]
    pub size: Size,
    /// From 1 to 7
    #[arg(long, value_name = "N", default_value = "3", value_parser = value_parser!(u8).range(1..=MEMBERS_MAX as i64))]
    pub replicas: u8,
    /// How its images are read and written
    #[arg(long, value_name = "auto|uring|mmap|threads", default_value = "auto")]
    pub store: Store,
}

/// One run of a sweep. Its field names are the JSON's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Load {
    pub rw: Pattern,
    pub bs: usize,
    pub depth: usize,
    pub rate: Option<u64>,
    pub read_percent: u8,
}

impl Load {
    pub(super) fn is_random(self) -> bool {
        matches!(self.rw, Pattern::Randread | Pattern::Randwrite | Pattern::Randrw)
    }

    pub(super) fn pattern_name(self) -> String {
        format!("{:?}", self.rw).to_lowercase()
    }

    /// Without what only varies the pressure.
    pub(crate) fn family(self) -> String {
        let depth = self.rate.map_or_else(String::new, |_| format!(", depth {}", self.depth));
        format!("{} {}{depth}", self.pattern_name(), size_name(self.bs))
    }

    pub(crate) fn label(self) -> String {
        let pressure =
            self.rate.map_or(format!("depth {}", self.depth), |rate| format!("{rate}/s"));
        format!("{}, {pressure}", self.family())
    }
}

impl Flags {
    pub(super) fn loads(&self) -> Result<Vec<Load>> {
        let rates: Vec<_> = if self.rate.is_empty() {
            vec![None]
        } else {
            self.rate.iter().copied().map(Some).collect()
        };
        let lengths = [self.rw.len(), self.bs.len(), self.depth.len(), rates.len()];
        let count = lengths.into_iter().fold(1, usize::saturating_mul);
        ensure!(count <= RUNS_MAX, "a sweep has at most {RUNS_MAX} runs, not {count}");
        let mut loads = Vec::new();
        for (&rw, &Size(bs)) in pairs(&self.rw, &self.bs) {
            ensure!(
                (1..=BLOCK_BYTES_MAX).contains(&bs) && bs.is_multiple_of(SECTOR_BYTES as u64),
                "--bs is a multiple of {SECTOR_BYTES} bytes up to 32MiB, which {bs} is not; KiB and MiB always are"
            );
            let read_percent = match rw {
                Pattern::Read | Pattern::Randread => 100,
                Pattern::Write | Pattern::Randwrite => 0,
                Pattern::Rw | Pattern::Randrw => self.reads,
            };
            for (&depth, &rate) in pairs(&self.depth, &rates) {
                let (bs, depth) = (bs as usize, usize::from(depth));
                ensure!(bs * depth <= IN_FLIGHT_BYTES_MAX, "--bs times --depth is at most 1GiB");
                loads.push(Load { rw, bs, depth, rate, read_percent });
            }
        }
        Ok(loads)
    }
}

fn pairs<'a, A, B>(outer: &'a [A], inner: &'a [B]) -> impl Iterator<Item = (&'a A, &'a B)> {
    outer.iter().flat_map(move |first| inner.iter().map(move |second| (first, second)))
}
