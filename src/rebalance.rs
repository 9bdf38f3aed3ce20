//! `tercet rebalance`.

use std::process::ExitCode;

use anyhow::Result;
use tercet_control::admin::Request;

use crate::admin::Relay;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// Only move copies between hosts
    #[arg(long)]
    copies: bool,
    /// Only hand volumes over between relays
    #[arg(long)]
    relays: bool,
    /// Only say what would move
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    relay: Relay,
}

pub(crate) fn run(Flags { copies, relays, dry_run, relay }: Flags) -> Result<ExitCode> {
    relay.order(&Request::Rebalance { copies, relays, dry_run })
}
