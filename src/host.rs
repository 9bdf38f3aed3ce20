//! `tercet host`.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;
use tercet_control::admin::{HostChange, Request};
use tercet_control::config::{ReplicaAddress, Size};
use tercet_control::status::{HostStatus, word};

use crate::admin::Relay;
use crate::print;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show each host on a line, with its zone, state and space
    List(Relay),
    /// Move its copies to other hosts, and give it no new ones; also for a host that is away
    Drain(Host),
    /// End a drain, and let it take copies again
    Resume(Host),
    /// Give its new, empty disk a copy of each volume that the old one had
    Refill(Host),
    /// Forget a host that has no copies
    Remove {
        #[command(flatten)]
        host: Host,
        /// Even if it has copies; the cluster rebuilds those that it has placed
        #[arg(long)]
        force: bool,
    },
}

#[derive(Args)]
pub(crate) struct Host {
    /// The host's name or address
    #[arg(value_name = "NAME|ADDR")]
    host: String,
    #[command(flatten)]
    relay: Relay,
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    let (Host { host, relay }, change) = match command {
        Command::List(relay) => return relay.report(|| list(&relay)),
        Command::Drain(host) => (host, HostChange::Drain),
        Command::Resume(host) => (host, HostChange::Resume),
        Command::Refill(host) => (host, HostChange::Refill),
        Command::Remove { host, force } => (host, HostChange::Remove { force }),
    };
    let host = host.parse::<ReplicaAddress>().map_or(host, |it| it.absolute().to_string());
    relay.order(&Request::Host { host, change })
}

fn list(relay: &Relay) -> Result<ExitCode> {
    let hosts: Vec<HostStatus> = relay.ask(&Request::ListHosts)?;
    print(&match () {
        () if relay.json => json!({ "hosts": hosts }).to_string() + "\n",
        () if hosts.is_empty() => "no host has registered; see `tercet replica --etcd`\n".into(),
        () => table(&hosts),
    });
    Ok(ExitCode::SUCCESS)
}

fn table(hosts: &[HostStatus]) -> String {
    let heading =
        ["NAME", "ZONE", "STATE", "COPIES", "FREE", "CAPACITY", "PROMISED", "LIMIT", "ADDRESS"];
    let row = |host: &HostStatus| {
        let of_disk = |bytes: u64| {
            let percent = bytes as f64 * 100.0 / host.capacity_bytes.max(1) as f64;
            format!("{} ({percent:.0}%)", Size(bytes))
        };
        [
            host.name.clone(),
            host.zone.clone().unwrap_or_else(|| "-".into()),
            word(host.state),
            host.copies.to_string(),
            Size(host.free_bytes).to_string(),
            Size(host.capacity_bytes).to_string(),
            of_disk(host.promised_bytes),
            of_disk(host.promised_limit_bytes),
            host.address.clone(),
        ]
    };
    let rows: Vec<_> =
        std::iter::once(heading.map(String::from)).chain(hosts.iter().map(row)).collect();
    let widths: [_; 9] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}"));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    });
    let reasons =
        hosts.iter().filter_map(|host| Some(format!("{}: {}\n", host.name, host.reason.as_ref()?)));
    lines.chain(reasons).collect()
}
