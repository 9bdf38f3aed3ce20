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

use anyhow::Result;

use crate::arguments::DEFAULT_DIR;
use crate::print;
use health::Health;

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 if it is healthy, 1 if it is degraded, and 2 if it is down.")]
pub(crate) struct Flags {
    /// The process's directory
    #[arg(long, default_value = DEFAULT_DIR)]
    dir: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Flags { dir, json }: Flags) -> Result<ExitCode> {
    let status = match tercet_control::query_status(&dir) {
        Ok(status) => status,
        Err(error) => {
            _ = writeln!(io::stderr(), "down: {error:#}");
            return Ok(ExitCode::from(Health::Down as u8));
        }
    };
    print(&if json { serde_json::to_string(&status)? + "\n" } else { text::text(&status) });
    Ok(ExitCode::from(Health::of(&status) as u8))
}
