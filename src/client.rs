//! `tercet client`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use serde_json::json;
use tercet_control::admin::{Request, VolumeChange};
use tercet_control::config::VolumeName;
use tercet_control::status::ClientStatus;

use crate::admin::Target;
use crate::print;
use crate::status::words::{age, printable};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show each client on a line: those of this relay, or with --volume those of the volume's relay
    List(Target),
    /// Close a client's connection
    Evict {
        /// Its id, or an address for every client there, as `client list` shows them
        #[arg(value_name = "ID|ADDRESS")]
        client: String,
        #[command(flatten)]
        target: Target,
    },
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::List(target) => target.relay.report(|| {
            let clients = list(&target)?;
            if target.relay.json {
                let with_volume = |(volume, client): &(String, ClientStatus)| {
                    let mut client = json!(client);
                    client["volume"] = json!(volume);
                    client
                };
                print(&format!(
                    "{}\n",
                    json!({ "clients": Vec::from_iter(clients.iter().map(with_volume)) })
                ));
            } else {
                print(&table(&clients));
            }
            Ok(ExitCode::SUCCESS)
        }),
        Command::Evict { client, target } => {
            // The client tells which volume is meant, unless several have it.
            let clients = if target.volume.is_none() {
                list(&target).unwrap_or_default()
            } else {
                Vec::new()
            };
            let meant =
                clients.iter().filter(|(_, other)| other.id == client || other.address == client);
            let mut volumes: Vec<VolumeName> =
                meant.flat_map(|(volume, _)| volume.parse()).collect();
            volumes.dedup();
            let volume = target.volume.or(volumes.pop().filter(|_| volumes.is_empty()));
            Target { volume, ..target }.change(VolumeChange::Evict(client))
        }
    }
}

/// Each client, with its volume's name.
fn list(Target { relay, volume }: &Target) -> Result<Vec<(String, ClientStatus)>> {
    let by_volume: Vec<(String, Vec<ClientStatus>)> = match volume {
        Some(name) => vec![(
            name.to_string(),
            relay.ask(&Request::Change {
                volume: volume.clone(),
                change: VolumeChange::ListClients,
            })?,
        )],
        None => relay
            .status()?
            .volumes
            .into_iter()
            .map(|volume| (volume.name, volume.clients))
            .collect(),
    };
    let pairs = |(volume, clients): (String, Vec<_>)| {
        clients.into_iter().map(move |client| (volume.clone(), client))
    };
    Ok(by_volume.into_iter().flat_map(pairs).collect())
}

/// The volume comes last, since its name may hold spaces.
fn table(clients: &[(String, ClientStatus)]) -> String {
    let line = |[id, address, since, volume]: [&str; 4]| {
        printable(&format!("{id:<14} {address:<24} {since:>7}  {volume}")) + "\n"
    };
    let rows = clients.iter().map(|(volume, client)| {
        line([&client.id, &client.address, &age(client.since_unix_ms), volume])
    });
    line(["ID", "ADDRESS", "FOR", "VOLUME"]) + &rows.collect::<String>()
}
