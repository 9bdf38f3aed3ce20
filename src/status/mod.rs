//! `tercet status`.

pub(crate) mod cluster;
pub(crate) mod concerns;
#[cfg(test)]
pub(crate) mod examples;
pub(crate) mod health;
pub(crate) mod snapshots;
mod text;
pub(crate) mod transfers;
pub(crate) mod words;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use tercet_control::config::VolumeName;
use tercet_control::status::Query;

use crate::admin::Relay;
use crate::print;
use health::Health;

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 if it is healthy, 1 if it is degraded, and 2 if it is down.")]
pub(crate) struct Flags {
    #[command(flatten)]
    relay: Relay,
    /// Show and judge only this volume
    #[arg(long, value_name = "NAME")]
    volume: Option<VolumeName>,
    #[command(flatten)]
    filter: Filter,
    /// List every volume and host, and not only the worst
    #[arg(long)]
    all: bool,
}

/// Which volumes `status` and `top` show.
#[derive(clap::Args)]
pub(crate) struct Filter {
    /// Only the volumes whose names contain this text
    #[arg(long, value_name = "TEXT")]
    filter: Option<String>,
    /// Only the volumes that this relay serves
    #[arg(long, value_name = "RELAY")]
    served_by: Option<String>,
    /// Only the volumes that have a copy on this host
    #[arg(long, value_name = "NAME|ADDR")]
    host: Option<String>,
    /// List only the volumes that are not healthy
    #[arg(long)]
    unhealthy: bool,
}

impl From<Filter> for Query {
    fn from(Filter { filter, served_by, host, unhealthy }: Filter) -> Self {
        Self { filter, served_by, host, unhealthy, ..Self::default() }
    }
}

pub(crate) fn run(Flags { relay, volume, filter, all }: Flags) -> Result<ExitCode> {
    let query = Query {
        volume: volume.map(|name| name.to_string()),
        limit: (!all && !relay.json).then_some(text::LISTED_MAX),
        ..filter.into()
    };
    let shown = relay.report(|| {
        let status = relay.endpoint.status(query.clone())?;
        print(&match relay.json {
            true => serde_json::to_string(&status)? + "\n",
            false => text::text(&status, &query),
        });
        Ok(ExitCode::from(Health::of(&status) as u8))
    });
    Ok(shown.unwrap_or_else(|error| {
        _ = writeln!(io::stderr(), "down: {error:#}");
        ExitCode::from(Health::Down as u8)
    }))
}
