//! `tercet reservation`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use tercet_control::admin::VolumeChange;

use crate::admin::Target;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Remove the reservation and all registrants, so that hosts that were shut out can write again
    Clear(Target),
}

pub(crate) fn run(Command::Clear(target): Command) -> Result<ExitCode> {
    target.change(VolumeChange::ClearReservation { generation: None })
}
