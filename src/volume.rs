//! `tercet volume`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use tercet_control::config::{Rate, VolumeName};
use tercet_control::{VolumeChange, change_volume};

use crate::arguments::DEFAULT_DIR;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Change a setting, until the process stops
    Set {
        #[command(flatten)]
        target: VolumeTarget,
        /// The most that repairs compare or copy in a second
        #[arg(long, value_name = "SIZE")]
        repair_rate: Rate,
    },
    /// Stop waiting for absent members; writes that were not flushed may be lost
    AcceptLoss(VolumeTarget),
}

#[derive(Args)]
pub(crate) struct VolumeTarget {
    /// The process's directory
    #[arg(long, default_value = DEFAULT_DIR)]
    pub dir: PathBuf,
    /// Needed if the process relays several
    #[arg(long, value_name = "NAME")]
    pub volume: Option<VolumeName>,
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    let (target, change) = match command {
        Command::Set { target, repair_rate } => (target, VolumeChange::RepairRate(repair_rate)),
        Command::AcceptLoss(target) => (target, VolumeChange::AcceptLoss),
    };
    change_volume(&target.dir, target.volume, change).map(|()| ExitCode::SUCCESS)
}
