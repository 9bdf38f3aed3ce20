//! The commands that serve, and the config that their flags are shorthand for.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use tercet_control::config::{
    Config, Cores, Durability, Encryption, HostConfig, HostNqn, HttpAddress, ListenAddress,
    MEMBERS_MAX, MirrorAddress, NbdAddress, Network, NvmeAddress, Poll, Rate, ReplicaAddress,
    ReplicaConfig, ScrubPeriod, ServerAddress, Size, SnapshotCount, SnapshotPeriod, Span, Store,
    VolumeConfig, VolumeName,
};
use tercet_control::known_replica_count;
use tercet_control::log::LogWriter;

use crate::arguments::DEFAULT_DIR;
use crate::tls_flags::{EtcdFlags, ListenerFlags};
use crate::{banner, print};

const DEFAULT_VOLUME: &str = "vol0";
const DEFAULT_SIZE: Size = Size(1 << 30);
const DEFAULT_REPLICAS: usize = 3;

#[derive(Subcommand)]
pub(crate) enum Role {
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
        /// Keep a volume on this block device, with its metadata in --dir; may be repeated
        /// [default volume: vol0]
        #[arg(long, value_name = "[VOLUME=]PATH", value_parser = device)]
        device: Vec<(VolumeName, PathBuf)>,
        /// Erase a new device even if it holds data
        #[arg(long, requires = "device")]
        overwrite_devices: bool,
        #[command(flatten)]
        host: HostFlags,
        #[command(flatten)]
        process: ProcessFlags,
    },
    /// Serve a volume from replicas elsewhere; or with only --etcd, what the catalogue has
    Relay {
        /// Where the relay keeps its identity and sockets
        #[arg(long)]
        dir: PathBuf,
        /// rdma:HOST:PORT, shm:PATH, tcp:HOST:PORT or local:DIR; once for each replica
        #[arg(long, value_name = "ADDR", required_unless_present = "etcd", num_args = 1..)]
        replica: Vec<ReplicaAddress>,
        /// The volume's name
        #[arg(long, value_name = "NAME", default_value = DEFAULT_VOLUME, requires = "replica")]
        volume: VolumeName,
        /// Create the volume with this size, if it does not exist
        #[arg(long, requires = "replica")]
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
        /// Only say whether the config is valid
        #[arg(long)]
        check: bool,
        /// Erase a new block device even if it holds data
        #[arg(long)]
        overwrite_devices: bool,
        #[command(flatten)]
        relay: RelayFlags,
        #[command(flatten)]
        process: ProcessFlags,
    },
}

#[derive(Args)]
pub(crate) struct ProcessFlags {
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
    /// When to encrypt TCP between tercet's processes; `auto` does off loopback, and `off` only holds if both sides say it [default: auto]
    #[arg(long, value_name = "auto|always|off")]
    encryption: Option<Encryption>,
    /// The IP traffic class byte of RDMA and TCP connections, from 0 to 255
    #[arg(long, value_name = "N")]
    traffic_class: Option<u8>,
    /// Serve Prometheus metrics here, at /metrics
    #[arg(long, value_name = "HOST:PORT")]
    metrics: Option<HttpAddress>,
    #[command(flatten)]
    tls: ListenerFlags,
    #[command(flatten)]
    etcd_access: EtcdFlags,
}

#[derive(Args)]
pub(crate) struct HostFlags {
    /// Register in this etcd, so that the cluster places copies here; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    etcd: Vec<ServerAddress>,
    /// What the cluster calls this host [default: the machine's name]
    #[arg(long, requires = "etcd")]
    name: Option<String>,
    /// Hosts that may fail together share a zone [default: a zone to itself]
    #[arg(long, requires = "etcd")]
    zone: Option<String>,
    /// Where relays reach this host [default: the first --listen]
    #[arg(long, value_name = "ADDR", requires = "etcd")]
    advertise: Option<ListenAddress>,
    /// Let the cluster promise this many times the disk's size [default: 2]
    #[arg(long, value_name = "FACTOR", requires = "etcd")]
    overcommit: Option<f64>,
}

#[derive(Args, Default)]
pub(crate) struct RelayFlags {
    /// unix:PATH or tcp:HOST:PORT; may be repeated [default: nbd.sock in the directory]
    #[arg(long, value_name = "ADDR")]
    nbd: Vec<NbdAddress>,
    /// For `tercet attach` and the client libraries: rdma:HOST:PORT, shm:PATH or tcp:HOST:PORT; may be repeated [default:
    /// native.sock in the directory]
    #[arg(long, value_name = "ADDR")]
    native: Vec<ListenAddress>,
    /// Be an NVMe target at rdma:HOST:PORT or tcp:HOST:PORT; may be repeated
    #[arg(long, value_name = "ADDR")]
    nvme: Vec<NvmeAddress>,
    /// Let only this NVMe host have the volumes of the flags or the file; may be repeated
    #[arg(long, value_name = "NQN")]
    nvme_host: Vec<HostNqn>,
    /// The networks that may use NVMe, and NBD over TCP; needed off loopback; may be repeated
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    allow: Vec<Network>,
    /// Serve a volume that another relay served, and fence that relay
    #[arg(long)]
    takeover: bool,
    /// When a write is durable: once it is answered, or once it is flushed [default: always]
    #[arg(long, value_name = "always|flush", value_parser = crate::volume::durability)]
    durability: Option<Durability>,
    /// The most that a volume's repairs compare or copy in a second [default: 512MiB]
    #[arg(long, value_name = "SIZE")]
    repair_rate: Option<Rate>,
    /// How long after a scrub the next one starts, from 1s to 366d [default: 7d]
    #[arg(long, value_name = "TIME|never")]
    scrub_every: Option<ScrubPeriod>,
    /// The most that a scrub reads in a second, on each replica [default: 32MiB, or what ends it
    /// within half of --scrub-every]
    #[arg(long, value_name = "SIZE")]
    scrub_rate: Option<Rate>,
    /// Take a snapshot this often, from 1s to 366d [default: never]
    #[arg(long, value_name = "TIME|never")]
    snapshot_every: Option<SnapshotPeriod>,
    /// How many of those snapshots are kept, from 1 to 500 [default: 24]
    #[arg(long, value_name = "N")]
    snapshot_keep: Option<SnapshotCount>,
    /// Share volumes with the other relays of this etcd, and fail over; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    etcd: Vec<ServerAddress>,
    /// What the other relays call this one [default: the host's name]
    #[arg(long)]
    name: Option<String>,
    /// How long this relay may be silent before a standby takes its volumes [default: 300ms]
    #[arg(long, value_name = "TIME")]
    failover_after: Option<Span>,
    /// How long a host may be away before its copies are rebuilt elsewhere [default: 10m]
    #[arg(long, value_name = "TIME")]
    rebuild_after: Option<Span>,
    /// Serve the HTTP API here; it needs --secret-file
    #[arg(long, value_name = "HOST:PORT")]
    api: Option<HttpAddress>,
    /// Take the mirrors of other clusters here
    #[arg(long, value_name = "tcp:HOST:PORT")]
    mirror_listen: Option<MirrorAddress>,
    /// The secret that the two ends of a mirror prove to each other [default: --secret-file]
    #[arg(long, value_name = "FILE")]
    mirror_secret_file: Option<PathBuf>,
}

fn device(text: &str) -> Result<(VolumeName, PathBuf), String> {
    // A name has no slash, and a path may have anything.
    let named = text.split_once("=/").filter(|(name, _)| !name.contains('/'));
    let (name, path) =
        named.map_or((DEFAULT_VOLUME, text), |(name, _)| (name, &text[name.len() + 1..]));
    Ok((name.parse()?, path.into()))
}

pub(crate) fn run(role: Role) -> Result<ExitCode> {
    let with_examples = matches!(role, Role::Up { .. });
    if let Role::Serve { config: file, check: true, .. } = &role {
        let file = file.display().to_string();
        role.into_config()?.validate().context(file.clone())?;
        print(&format!("{file} is valid\n"));
    } else {
        // Nobody may be reading this either.
        let mut output = LogWriter::spawn(io::stdout())?;
        let announce = |ready| _ = output.write_all(banner::text(&ready, with_examples).as_bytes());
        let served = tercet_control::run(role.into_config()?, announce);
        _ = output.flush();
        served?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Role {
    fn into_config(self) -> Result<Config> {
        let (mut config, relay, process) = match self {
            Self::Up { dir, size, replicas, relay, process } => {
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
            Self::Replica { dir, listen, device, overwrite_devices, host, process } => {
                let devices: BTreeMap<_, _> = device.iter().cloned().collect();
                ensure!(devices.len() == device.len(), "--device is given twice for one volume");
                let replica =
                    |listen| ReplicaConfig { dir: None, listen, devices: devices.clone() };
                let replicas = listen.into_iter().map(replica).collect();
                let HostFlags { etcd, name, zone, advertise, overcommit } = host;
                let overcommit = overcommit.unwrap_or(HostConfig::default().overcommit);
                let host = (!etcd.is_empty()).then_some(HostConfig {
                    zone,
                    advertise,
                    overcommit,
                    relay: false,
                });
                let config = Config {
                    dir,
                    replicas,
                    overwrite_devices,
                    etcd,
                    name,
                    host,
                    ..Config::default()
                };
                (config, RelayFlags::default(), process)
            }
            Self::Relay { dir, replica, relay, process, .. } if replica.is_empty() => {
                let has_setting = relay.durability.is_some()
                    || relay.repair_rate.or(relay.scrub_rate).is_some()
                    || relay.scrub_every.is_some()
                    || relay.snapshot_every.is_some()
                    || relay.snapshot_keep.is_some()
                    || !relay.nvme_host.is_empty();
                ensure!(
                    !has_setting,
                    "--durability, --repair-rate, --scrub-every, --scrub-rate, --snapshot-every, \
                     --snapshot-keep and --nvme-host are for the volume of --replica; for the \
                     catalogue's volumes, use `tercet volume set`"
                );
                (Config { dir, ..Config::default() }, relay, process)
            }
            Self::Relay { dir, replica, volume, size, relay, process } => {
                let volumes = vec![VolumeConfig::new(volume, size, replica)];
                (Config { dir, volumes, ..Config::default() }, relay, process)
            }
            Self::Serve { config, dir, overwrite_devices, relay, process, check: _ } => {
                (Config { overwrite_devices, ..Config::load(&config, dir)? }, relay, process)
            }
        };
        process.tls.apply(&mut config);
        process.etcd_access.apply(&mut config);
        config.cores = process.cores.or(config.cores);
        config.poll = process.poll.unwrap_or(config.poll);
        config.spin = process.spin.unwrap_or(config.spin);
        config.store = process.store.unwrap_or(config.store);
        config.secret_file = process.secret_file.or(config.secret_file);
        config.encryption = process.encryption.unwrap_or(config.encryption);
        config.traffic_class = process.traffic_class.or(config.traffic_class);
        config.metrics = process.metrics.or(config.metrics);
        config.name = relay.name.or(config.name);
        config.failover_after = relay.failover_after.unwrap_or(config.failover_after);
        config.rebuild_after = relay.rebuild_after.unwrap_or(config.rebuild_after);
        config.api = relay.api.or(config.api);
        config.mirror_listen = relay.mirror_listen.or(config.mirror_listen);
        config.mirror_secret_file = relay.mirror_secret_file.or(config.mirror_secret_file);
        config.takeover = relay.takeover;
        ensure!(
            relay.nvme_host.is_empty() || !config.volumes.is_empty(),
            "--nvme-host is for the file's volumes, and it has none; give it to `tercet volume create`"
        );
        for volume in &mut config.volumes {
            volume.durability = relay.durability.or(volume.durability);
            volume.repair_rate = relay.repair_rate.unwrap_or(volume.repair_rate);
            volume.scrub_every = relay.scrub_every.unwrap_or(volume.scrub_every);
            volume.scrub_rate = relay.scrub_rate.or(volume.scrub_rate);
            volume.snapshot_every = relay.snapshot_every.unwrap_or(volume.snapshot_every);
            volume.snapshot_keep = relay.snapshot_keep.unwrap_or(volume.snapshot_keep);
            if !relay.nvme_host.is_empty() {
                volume.nvme_hosts.clone_from(&relay.nvme_host);
            }
        }
        if !relay.nbd.is_empty() {
            config.nbd = Some(relay.nbd);
        }
        if !relay.native.is_empty() {
            config.native = Some(relay.native);
        }
        if !relay.nvme.is_empty() {
            config.nvme = relay.nvme;
        }
        ensure!(
            relay.nvme_host.is_empty() || !config.nvme.is_empty(),
            "--nvme-host holds only for NVMe, and there is no such listener; add --nvme"
        );
        if !relay.allow.is_empty() {
            config.allow = relay.allow;
        }
        if !relay.etcd.is_empty() {
            config.etcd = relay.etcd;
        }
        Ok(config)
    }
}
