//! `tercet events`.

use std::process::ExitCode;

use anyhow::{Result, bail};

#[derive(clap::Args)]
pub(crate) struct Flags {}

pub(crate) fn run(_: Flags) -> Result<ExitCode> {
    bail!("this command is not built yet")
}
