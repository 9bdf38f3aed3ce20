//! `tercet status`.

pub(crate) mod concerns;
#[cfg(test)]
pub(crate) mod examples;
pub(crate) mod health;
mod text;
pub(crate) mod words;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use tercet_control::config::VolumeName;
use tercet_control::query_status;
use tercet_control::status::Status;

use crate::arguments::DEFAULT_DIR;
use crate::print;
use health::Health;

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 if it is healthy, 1 if it is degraded, and 2 if it is down.")]
pub(crate) struct Flags {
    /// The process's directory
    #[arg(long, default_value = DEFAULT_DIR)]
    dir: PathBuf,
    /// Show and judge only this volume
    #[arg(long, value_name = "NAME")]
    volume: Option<VolumeName>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Flags { dir, volume, json }: Flags) -> Result<ExitCode> {
    let status = match query_status(&dir).and_then(|status| narrow(status, volume.as_ref())) {
        Ok(status) => status,
        Err(error) => {
            _ = writeln!(io::stderr(), "down: {error:#}");
            return Ok(ExitCode::from(Health::Down as u8));
        }
    };
    print(&if json { serde_json::to_string(&status)? + "\n" } else { text::text(&status) });
    Ok(ExitCode::from(Health::of(&status) as u8))
}

fn narrow(mut status: Status, volume: Option<&VolumeName>) -> Result<Status> {
    let Some(name) = volume.map(VolumeName::as_str) else { return Ok(status) };
    status.volumes.retain(|volume| volume.name == name);
    status.images.retain(|image| image.volume == name);
    status.closed_copies.retain(|copy| copy.volume == name);
    status.pending_deletions.retain(|deletion| deletion.name == name);
    let count = status.volumes.len()
        + status.images.len()
        + status.closed_copies.len()
        + status.pending_deletions.len();
    ensure!(count > 0, "this process has no volume named {name}");
    Ok(status)
}
