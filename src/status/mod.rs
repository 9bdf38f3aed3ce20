//! `tercet status`.

mod text;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use crate::arguments::DEFAULT_DIR;
use crate::print;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The process's directory
    #[arg(long, default_value = DEFAULT_DIR)]
    dir: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Flags { dir, json }: Flags) -> Result<ExitCode> {
    let status = tercet_control::query_status(&dir)?;
    print(&if json { serde_json::to_string(&status)? + "\n" } else { text::text(&status) });
    Ok(ExitCode::SUCCESS)
}
