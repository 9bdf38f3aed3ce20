//! The command line.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tercet_control::admin::Request;
use tercet_control::config::VolumeName;
use tracing::Level;

use crate::admin::Relay;
use crate::{
    access, attach, client, doctor, events, host, inspect, manual, member, mirror, print,
    rebalance, recover, replay, reservation, roles, snapshot, status, token, top, verify, volume,
};

pub(crate) const DEFAULT_DIR: &str = "tercet-data";

#[derive(Parser)]
#[command(version, about)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Role(Box<roles::Role>),
    /// Give a volume to this host: as a block device, a virtual machine's disk or an NBD socket
    Attach(attach::Flags),
    /// Remove a block device that `attach` has left for its successor
    Detach {
        /// Such as /dev/ublkb0
        device: PathBuf,
    },
    /// Examine this host, and reach each peer of a config
    Doctor(doctor::Flags),
    /// Show whether a running process is healthy, and its volumes, replicas and cores
    Status(status::Flags),
    /// Watch a running process
    Top(top::Flags),
    /// List the changes of state that a process has seen
    Events(events::Flags),
    /// Create, import, list, change and delete the volumes of a running relay
    #[command(subcommand)]
    Volume(volume::Command),
    /// Take, list and delete the snapshots of a volume, and roll it back to one
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Keep a copy of a volume in another cluster, and make that writable
    #[command(subcommand)]
    Mirror(mirror::Command),
    /// Add, remove and replace the replicas of a volume that is being served
    #[command(subcommand)]
    Member(member::Command),
    /// List, drain, refill and remove the hosts that keep copies
    #[command(subcommand)]
    Host(host::Command),
    /// Even out the copies among the hosts, and the volumes among the relays
    Rebalance(rebalance::Flags),
    /// Grant, list and revoke the keys of a volume
    #[command(subcommand)]
    Access(access::Command),
    /// Clear the NVMe reservation of a cluster that is gone
    #[command(subcommand)]
    Reservation(reservation::Command),
    /// List and evict the clients of volumes
    #[command(subcommand)]
    Client(client::Command),
    /// Check all data on every replica under load; exit 0 when it is sound, or was mended
    Verify(verify::Flags),
    /// Move volumes to another relay of the same etcd
    Handover {
        #[command(flatten)]
        relay: Relay,
        /// [default: each that this relay serves]
        #[arg(long, value_name = "NAME")]
        volume: Option<VolumeName>,
        /// That relay's name [default: the one with the fewest volumes]
        #[arg(long, value_name = "RELAY")]
        to: Option<String>,
    },
    /// Make a running process read its secrets and certificates again
    Reload(Relay),
    /// Print the bearer token of the HTTP API
    Token(token::Flags),
    /// Read the metadata of stopped replicas, and say which is newest
    Inspect(inspect::Flags),
    /// Give stopped replicas' images the writes that a power loss has left only in their logs
    Replay(replay::Flags),
    /// Make a new volume of a stopped replica, when a majority is lost for good
    Recover(recover::Flags),
    /// Measure latency and throughput
    #[command(subcommand)]
    Bench(Box<Benchmark>),
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manual(manual::Flags),
}

#[derive(Subcommand)]
enum Benchmark {
    /// Load a volume, an NBD export, a vhost-user disk, a file or a block device; a load with writes overwrites it
    Volume(tercet_bench::volume::Flags),
    /// Time bare messages between clients and servers
    Fabric(tercet_bench::fabric::Flags),
    /// Give the ratios between two results of `bench volume --json`
    Compare(tercet_bench::compare::Flags),
}

impl Arguments {
    /// A benchmark's own relay has nothing to say but warnings.
    pub(crate) fn log_level(&self) -> Level {
        if matches!(self.command, Command::Bench(_)) { Level::WARN } else { Level::INFO }
    }

    pub(crate) fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Role(role) => roles::run(*role),
            Command::Attach(flags) => attach::run(&flags),
            Command::Detach { device } => attach::detach(&device),
            Command::Doctor(flags) => doctor::run(flags),
            Command::Status(flags) => status::run(flags),
            Command::Top(flags) => top::run(flags),
            Command::Events(flags) => events::run(flags),
            Command::Volume(command) => volume::run(command),
            Command::Snapshot(command) => snapshot::run(command),
            Command::Mirror(command) => mirror::run(command),
            Command::Member(command) => member::run(command),
            Command::Host(command) => host::run(command),
            Command::Rebalance(flags) => rebalance::run(flags),
            Command::Client(command) => client::run(command),
            Command::Reservation(command) => reservation::run(command),
            Command::Verify(flags) => verify::run(flags),
            Command::Handover { relay, volume, to } => {
                relay.order(&Request::Handover { volume, to })
            }
            Command::Access(command) => access::run(command),
            Command::Reload(process) => process.order(&Request::Reload),
            Command::Token(flags) => token::run(flags),
            Command::Inspect(flags) => inspect::run(flags),
            Command::Replay(flags) => replay::run(flags),
            Command::Recover(flags) => recover::run(flags),
            Command::Manual(flags) => manual::run(flags),
            Command::Bench(benchmark) => match &*benchmark {
                Benchmark::Volume(flags) => tercet_bench::volume::run(flags, print),
                Benchmark::Compare(flags) => tercet_bench::compare::run(flags, print),
                Benchmark::Fabric(flags) => tercet_bench::fabric::run(flags, print),
            }
            .map(|()| ExitCode::SUCCESS),
        }
    }
}
