//! The command line, and the config that it is shorthand for.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use tercet_control::config::{
    Config, Cores, ListenAddress, MEMBERS_MAX, NbdAddress, Network, Poll, Rate, ReplicaAddress,
    ReplicaConfig, Size, Span, Store, VolumeConfig, VolumeName,
};
use tercet_control::{VolumeChange, known_replica_count};
use tracing::Level;

const DEFAULT_DIR: &str = "tercet-data";
const DEFAULT_VOLUME: &str = "vol0";
const DEFAULT_SIZE: Size = Size(1 << 30);
const DEFAULT_REPLICAS: usize = 3;

#[derive(Parser)]
#[command(version, about)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a relay and its replicas in one process
    Up {
        /// Where the images and sockets go
        #[arg(long, default_value = DEFAULT_DIR)]
        dir: PathBuf,
        /// The size of a new volume [default: 1GiB]
        #[arg(long)]
        size: Option<Size>,
        /// How many replicas a new volume gets, from 1 to 7 [default: 3]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=MEMBERS_MAX as i64))]
        replicas: Option<u8>,
        #[command(flatten)]
        relay: RelayFlags,
        #[command(flatten)]
        process: ProcessFlags,
    },
    /// Keep images for relays elsewhere
    Replica {
        /// Where the images go
        #[arg(long)]
        dir: PathBuf,
        /// rdma:HOST:PORT, shm:PATH or tcp:HOST:PORT; may be repeated
        #[arg(long, value_name = "ADDR", required = true)]
        listen: Vec<ListenAddress>,
        #[command(flatten)]
        process: ProcessFlags,
    },
    /// Serve a volume from replicas elsewhere
    Relay {
        /// Where the relay keeps its identity and sockets
        #[arg(long)]
        dir: PathBuf,
        /// rdma:HOST:PORT, shm:PATH, tcp:HOST:PORT or local:DIR; once for each replica
        #[arg(long, value_name = "ADDR", required = true, num_args = 1..)]
        replica: Vec<ReplicaAddress>,
        /// The volume's name
        #[arg(long, value_name = "NAME", default_value = DEFAULT_VOLUME)]
        volume: VolumeName,
        /// Create the volume with this size, if it does not exist
        #[arg(long)]
        size: Option<Size>,
        #[command(flatten)]
        relay: RelayFlags,
        #[command(flatten)]
        process: ProcessFlags,
    },
    /// Run any mix of roles, volumes and cores; flags override the file
    Serve {
        /// A TOML file
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        /// Where the process keeps its identity and sockets
        #[arg(long)]
        dir: Option<PathBuf>,
        #[command(flatten)]
        relay: RelayFlags,
        #[command(flatten)]
        process: ProcessFlags,
    },
    /// Show the volumes, replicas and cores of a running process
    Status {
        /// The process's directory
        #[arg(long, default_value = DEFAULT_DIR)]
        dir: PathBuf,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Change a volume that a running process relays
    #[command(subcommand)]
    Volume(VolumeCommand),
    /// Measure latency and throughput
    #[command(subcommand)]
    Bench(Box<Benchmark>),
}

#[derive(Subcommand)]
pub(crate) enum Benchmark {
    /// Load a volume through the native client; a load with writes overwrites it
    Volume(tercet_bench::volume::Flags),
    /// Time bare messages between clients and servers
    Fabric(tercet_bench::fabric::Flags),
}

#[derive(Subcommand)]
enum VolumeCommand {
    /// Change a setting, until the process stops
    Set {
        #[command(flatten)]
        target: VolumeTarget,
        /// The most that repairs compare or copy in a second
        #[arg(long, value_name = "SIZE")]
        repair_rate: Rate,
    },
    /// Stop waiting for absent members; writes that were not flushed may be lost
    AcceptLoss(VolumeTarget),
}

#[derive(Args)]
pub(crate) struct VolumeTarget {
    /// The process's directory
    #[arg(long, default_value = DEFAULT_DIR)]
    pub dir: PathBuf,
    /// Needed if the process relays several
    #[arg(long, value_name = "NAME")]
    pub volume: Option<VolumeName>,
}

#[derive(Args)]
struct ProcessFlags {
    /// The CPUs to poll on, such as 2,4-7; or `any`, for one unpinned core [default: the last]
    #[arg(long, value_name = "LIST|any")]
    cores: Option<Cores>,
    /// `busy` never sleeps; `adaptive` sleeps after --spin without work [default: adaptive]
    #[arg(long, value_name = "busy|adaptive")]
    poll: Option<Poll>,
    /// How long an adaptive core polls after its last work [default: 200us]
    #[arg(long, value_name = "TIME")]
    spin: Option<Span>,
    /// How images are read and written [default: auto]
    #[arg(long, value_name = "auto|uring|mmap|threads")]
    store: Option<Store>,
    /// The secret that relays, replicas and native clients prove to each other; needed off loopback
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// The IP traffic class byte of RDMA and TCP connections, from 0 to 255
    #[arg(long, value_name = "N")]
    traffic_class: Option<u8>,
}

#[derive(Args, Default)]
struct RelayFlags {
    /// unix:PATH or tcp:HOST:PORT; may be repeated [default: nbd.sock in the directory]
    #[arg(long, value_name = "ADDR")]
    nbd: Vec<NbdAddress>,
    /// For tercet-client: rdma:HOST:PORT, shm:PATH or tcp:HOST:PORT; may be repeated [default:
    /// native.sock in the directory]
    #[arg(long, value_name = "ADDR")]
    native: Vec<ListenAddress>,
    /// The networks that may use NBD over TCP; needed off loopback; may be repeated
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    allow: Vec<Network>,
    /// Serve a volume that another relay served, and fence that relay
    #[arg(long)]
    takeover: bool,
    /// The most that a volume's repairs compare or copy in a second [default: 512MiB]
    #[arg(long, value_name = "SIZE")]
    repair_rate: Option<Rate>,
}

pub(crate) enum Action {
    Serve { config: Box<Config>, with_examples: bool },
    Status { dir: PathBuf, json: bool },
    Change(VolumeTarget, VolumeChange),
    Bench(Box<Benchmark>),
}

impl Arguments {
    /// A benchmark's own relay has nothing to say but warnings.
    pub(crate) fn log_level(&self) -> Level {
        if matches!(self.command, Command::Bench(_)) { Level::WARN } else { Level::INFO }
    }

    pub(crate) fn into_action(self) -> Result<Action> {
        let with_examples = matches!(self.command, Command::Up { .. });
        let (mut config, relay, process) = match self.command {
            Command::Status { dir, json } => return Ok(Action::Status { dir, json }),
            Command::Bench(benchmark) => return Ok(Action::Bench(benchmark)),
            Command::Volume(VolumeCommand::Set { target, repair_rate }) => {
                return Ok(Action::Change(target, VolumeChange::RepairRate(repair_rate)));
            }
            Command::Volume(VolumeCommand::AcceptLoss(target)) => {
                return Ok(Action::Change(target, VolumeChange::AcceptLoss));
            }
            Command::Up { dir, size, replicas, relay, process } => {
                let name = DEFAULT_VOLUME.parse().expect("a valid name");
                // The defaults are for a new volume. One that exists is served as it is.
                let known = known_replica_count(&dir, &name);
                let count = replicas
                    .map(usize::from)
                    .or(known)
                    .unwrap_or(DEFAULT_REPLICAS)
                    .min(MEMBERS_MAX);
                let size = size.or_else(|| known.is_none().then_some(DEFAULT_SIZE));
                let replicas = (0..count)
                    .map(|index| ReplicaAddress::Local(dir.join(format!("replica-{index}"))));
                let volumes = vec![VolumeConfig::new(name, size, replicas.collect())];
                (Config { dir, volumes, ..Config::default() }, relay, process)
            }
            Command::Replica { dir, listen, process } => {
                let replicas =
                    listen.into_iter().map(|listen| ReplicaConfig { dir: None, listen }).collect();
                (Config { dir, replicas, ..Config::default() }, RelayFlags::default(), process)
            }
            Command::Relay { dir, replica, volume, size, relay, process } => {
                let volumes = vec![VolumeConfig::new(volume, size, replica)];
                (Config { dir, volumes, ..Config::default() }, relay, process)
            }
            Command::Serve { config, dir, relay, process } => {
                (Config::load(&config, dir)?, relay, process)
            }
        };
        config.cores = process.cores.or(config.cores);
        config.poll = process.poll.unwrap_or(config.poll);
        config.spin = process.spin.unwrap_or(config.spin);
        config.store = process.store.unwrap_or(config.store);
        config.secret_file = process.secret_file.or(config.secret_file);
        config.traffic_class = process.traffic_class.or(config.traffic_class);
        config.takeover = relay.takeover;
        for volume in &mut config.volumes {
            volume.repair_rate = relay.repair_rate.unwrap_or(volume.repair_rate);
        }
        if !relay.nbd.is_empty() {
            config.nbd = Some(relay.nbd);
        }
        if !relay.native.is_empty() {
            config.native = Some(relay.native);
        }
        if !relay.allow.is_empty() {
            config.allow = relay.allow;
        }
        Ok(Action::Serve { config: Box::new(config), with_examples })
    }
}
