//! `tercet token`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tercet_control::api::{Scope, token};
use tercet_control::config::Config;

use crate::print;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The cluster's secret
    #[arg(long, value_name = "FILE")]
    secret_file: PathBuf,
    /// Print the token for a proxy, which opens only the paths that end in /ready
    #[arg(long)]
    readiness: bool,
}

pub(crate) fn run(Flags { secret_file, readiness }: Flags) -> Result<ExitCode> {
    let secret = Config { secret_file: Some(secret_file), ..Config::default() }.read_secret()?;
    let scope = if readiness { Scope::Readiness } else { Scope::Everything };
    print(&(token(&secret, scope) + "\n"));
    Ok(ExitCode::SUCCESS)
}
