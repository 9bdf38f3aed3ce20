//! `tercet volume`.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;
use tercet_control::admin::{ErrorCode, NewVolume, Request, SettingsChange, VolumeChange};
use tercet_control::config::{
    Durability, HostNqn, Iops, Network, Rate, ReplicaAddress, ScrubPeriod, Size, SnapshotCount,
    SnapshotPath, SnapshotPeriod, Span, VolumeName,
};
use tercet_control::status::{VolumeStatus, word};

use crate::admin::{Relay, Target};
use crate::status::health::Health;
use crate::{import, print, snapshot};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Make a new volume of zeros or of a snapshot, and serve it
    Create {
        /// Also its NBD export
        name: VolumeName,
        /// Such as 100GiB
        #[arg(long, required_unless_present = "from")]
        size: Option<Size>,
        /// Give it the size and the bytes of this snapshot, and by default that volume's replicas
        /// or number of copies
        #[arg(long, value_name = "VOLUME/SNAPSHOT", conflicts_with = "size")]
        from: Option<SnapshotPath>,
        #[command(flatten)]
        keeping: Keeping,
        #[command(flatten)]
        relay: Relay,
    },
    /// Make a new volume of a raw image
    Import(import::Flags),
    /// Show each volume on a line
    List(Relay),
    /// Make a volume larger
    Grow {
        /// The same as --volume
        #[arg(conflicts_with = "volume")]
        name: Option<VolumeName>,
        /// The new size
        #[arg(long)]
        size: Size,
        #[command(flatten)]
        target: Target,
    },
    /// Destroy a volume, with its data and its snapshots, on every replica
    Delete {
        /// It must have no clients
        name: VolumeName,
        /// Really do so
        #[arg(long)]
        yes: bool,
        /// Even if it is not being served, so that no relay can know that it has no clients
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        relay: Relay,
    },
    /// Change settings of a volume, for good
    Set {
        /// The same as --volume
        #[arg(conflicts_with = "volume")]
        name: Option<VolumeName>,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        target: Target,
    },
    /// Go on without absent members, or after replicas went back in time; --dry-run says what may be lost
    AcceptLoss {
        #[command(flatten)]
        target: Target,
        /// Only say what may be lost
        #[arg(long)]
        dry_run: bool,
    },
}

/// How a new volume is kept.
#[derive(Args)]
pub(crate) struct Keeping {
    /// How many copies the cluster places on its hosts and keeps, from 1 to 7 [default: 3, if
    /// any host has registered]
    #[arg(long, value_name = "N", conflicts_with = "replica")]
    copies: Option<usize>,
    /// Reserve all its space now, so that a full disk cannot hold up its writes
    #[arg(long)]
    thick: bool,
    /// The relay that serves it whenever that one runs
    #[arg(long, value_name = "RELAY")]
    prefer: Option<String>,
    /// Put a copy here, where it stays; once for each replica [default without hosts: those of
    /// the relay's first volume]
    #[arg(long, value_name = "ADDR", num_args = 1..)]
    replica: Vec<ReplicaAddress>,
    /// When a write is durable: once it is answered, or once it is flushed [default: always]
    #[arg(long, value_name = "always|flush", value_parser = durability)]
    durability: Option<Durability>,
    /// Admit this NVMe host, and shut it to all whom it does not name; may be repeated
    #[arg(long, value_name = "NQN")]
    nvme_host: Vec<HostNqn>,
    /// Admit the clients in this network, and shut it likewise; may be repeated
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    allow: Vec<Network>,
    /// Keep it shut to the network from the start, until `tercet access grant` names somebody
    #[arg(long)]
    private: bool,
    /// Let no client write
    #[arg(long)]
    read_only: bool,
    /// Admit one writer at a time
    #[arg(long)]
    single_writer: bool,
    /// The most requests that its clients get in a second
    #[arg(long, value_name = "N")]
    iops: Option<Iops>,
    /// The most that its clients read and write in a second
    #[arg(long, value_name = "SIZE")]
    bandwidth: Option<Rate>,
    /// Take a snapshot this often, from 1s to 366d [default: never]
    #[arg(long, value_name = "TIME|never")]
    snapshot_every: Option<SnapshotPeriod>,
    /// How many of those snapshots are kept, from 1 to 500 [default: 24]
    #[arg(long, value_name = "N")]
    snapshot_keep: Option<SnapshotCount>,
}

impl Keeping {
    pub(crate) fn of(self, volume: VolumeName) -> NewVolume {
        NewVolume {
            volume,
            replicas: self.replica.iter().map(ReplicaAddress::absolute).collect(),
            copies: self.copies,
            thick: self.thick,
            prefer: self.prefer,
            durability: self.durability,
            nvme_hosts: self.nvme_host,
            allow: self.allow,
            private: self.private,
            read_only: self.read_only,
            single_writer: self.single_writer,
            iops: self.iops,
            bandwidth: self.bandwidth,
            snapshot_every: self.snapshot_every,
            snapshot_keep: self.snapshot_keep,
        }
    }
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub(crate) struct Settings {
    /// How many copies the cluster keeps; it takes charge of a volume that was placed by address
    #[arg(long, value_name = "N")]
    copies: Option<usize>,
    /// The relay that serves it whenever that one runs; '' for none
    #[arg(long, value_name = "RELAY")]
    prefer: Option<String>,
    /// When a write is durable; a change to `always` makes its clients connect again
    #[arg(long, value_name = "always|flush", value_parser = durability)]
    durability: Option<Durability>,
    /// How long I/O waits for a majority before it fails; '' for no limit
    #[arg(long, value_name = "TIME")]
    no_quorum_timeout: Option<String>,
    /// How long a majority that lost power waits for the other members
    #[arg(long, value_name = "TIME")]
    recovery_grace: Option<Span>,
    /// The most that repairs compare or copy in a second
    #[arg(long, value_name = "SIZE")]
    repair_rate: Option<Rate>,
    /// How long after a scrub the next one starts, from 1s to 366d
    #[arg(long, value_name = "TIME|never")]
    scrub_every: Option<ScrubPeriod>,
    /// The most that a scrub reads in a second, on each replica; '' for the default
    #[arg(long, value_name = "SIZE")]
    scrub_rate: Option<String>,
    /// Take a snapshot this often, from 1s to 366d
    #[arg(long, value_name = "TIME|never")]
    snapshot_every: Option<SnapshotPeriod>,
    /// How many of those snapshots are kept, from 1 to 500; the older ones are deleted
    #[arg(long, value_name = "N")]
    snapshot_keep: Option<SnapshotCount>,
    /// Admit this NVMe host, and shut it to all whom it does not name; may be repeated, and
    /// replaces the list
    #[arg(long, value_name = "NQN")]
    nvme_host: Vec<HostNqn>,
    /// Empty that list
    #[arg(long, conflicts_with = "nvme_host")]
    any_nvme_host: bool,
    /// Admit the clients in this network, and shut it likewise; may be repeated, and replaces the list
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    allow: Vec<Network>,
    /// Empty that list
    #[arg(long, conflicts_with = "allow")]
    no_allow: bool,
    /// Keep it shut to the network even while it names nobody; a grant turns this on
    #[arg(long, value_name = "true|false", num_args = 0..=1, default_missing_value = "true")]
    private: Option<bool>,
    /// Let no client write; those that could must connect again
    #[arg(long, value_name = "true|false", num_args = 0..=1, default_missing_value = "true")]
    read_only: Option<bool>,
    /// Admit one writer at a time
    #[arg(long, value_name = "true|false", num_args = 0..=1, default_missing_value = "true")]
    single_writer: Option<bool>,
    /// The most requests that its clients get in a second; '' for no cap
    #[arg(long, value_name = "N")]
    iops: Option<String>,
    /// The most that its clients read and write in a second; '' for no cap
    #[arg(long, value_name = "SIZE")]
    bandwidth: Option<String>,
}

impl From<Settings> for SettingsChange {
    fn from(flags: Settings) -> Self {
        Self {
            durability: flags.durability,
            no_quorum_timeout: flags.no_quorum_timeout,
            recovery_grace: flags.recovery_grace,
            repair_rate: flags.repair_rate,
            scrub_every: flags.scrub_every,
            scrub_rate: flags.scrub_rate,
            snapshot_every: flags.snapshot_every,
            snapshot_keep: flags.snapshot_keep,
            nvme_hosts: Some(flags.nvme_host)
                .filter(|hosts| flags.any_nvme_host || !hosts.is_empty()),
            allow: Some(flags.allow).filter(|networks| flags.no_allow || !networks.is_empty()),
            private: flags.private,
            read_only: flags.read_only,
            single_writer: flags.single_writer,
            iops: flags.iops,
            bandwidth: flags.bandwidth,
            prefer: flags.prefer,
            copies: flags.copies,
        }
    }
}

pub(crate) fn durability(text: &str) -> serde_json::Result<Durability> {
    serde_json::from_value(text.into())
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Create { name, size, from, keeping, relay } => {
            let wanted = keeping.of(name);
            relay.order(&match from {
                Some(from) => Request::Clone { from, size, wanted },
                None => Request::Create { size: size.expect("clap demands either"), wanted },
            })
        }
        Command::Import(flags) => import::run(flags),
        Command::List(relay) => relay.report(|| {
            let volumes = relay.status()?.volumes;
            print(&if relay.json {
                json!({ "volumes": volumes }).to_string() + "\n"
            } else {
                table(&volumes)
            });
            Ok(ExitCode::SUCCESS)
        }),
        Command::Grow { name, size, target } => {
            Target { volume: name.or(target.volume), ..target }.change(VolumeChange::Grow(size))
        }
        Command::Delete { name, yes, force, relay } => {
            if !yes {
                let along = snapshot::lost_with(&relay, &name);
                let advice = format!(
                    "this destroys every copy of {name}{along}, for good; add --yes to do so"
                );
                return relay.report(|| Err(ErrorCode::NeedsConfirmation.with(advice)));
            }
            relay.order(&Request::Delete { volume: name, force, id: None })
        }
        Command::Set { name, settings, target } => {
            Target { volume: name.or(target.volume), ..target }
                .change(VolumeChange::Set(settings.into()))
        }
        Command::AcceptLoss { target, dry_run } => {
            target.change(VolumeChange::AcceptLoss { dry_run })
        }
    }
}

/// The name comes last, since it may hold spaces.
fn table(volumes: &[VolumeStatus]) -> String {
    let line = |[state, health, size, members, relay, name]: [&str; 6]| {
        format!("{state:<10} {health:<8} {size:>10} {members:>7}  {relay:<12} {name}\n")
    };
    let rows = volumes.iter().map(|volume| {
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let size = or_dash(volume.size_bytes.map(|bytes| Size(bytes).to_string()));
        let members = volume.cluster.as_ref().map(|view| view.members).filter(|&count| count > 0);
        let members = or_dash(members.map(|count| count.to_string()));
        line([
            &word(volume.state),
            Health::of_volume(volume).word(),
            &size,
            &members,
            &or_dash(volume.served_by.clone()),
            &volume.name,
        ])
    });
    line(["STATE", "HEALTH", "SIZE", "MEMBERS", "RELAY", "NAME"]) + &rows.collect::<String>()
}
