//! `tercet member`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use tercet_control::admin::{ErrorCode, Member, VolumeChange};
use tercet_control::config::ReplicaAddress;

use crate::admin::Target;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Copy the volume to a new replica, and then make that a member
    Add {
        #[arg(value_name = "ADDR")]
        address: ReplicaAddress,
        #[command(flatten)]
        target: Target,
    },
    /// Take a member out; its files stay until the volume is deleted
    Remove {
        #[arg(value_name = "ADDR|ID", value_parser = member)]
        member: Member,
        #[command(flatten)]
        target: Target,
    },
    /// Add a new member, and then remove an old one
    Replace {
        #[arg(value_name = "ADDR|ID", value_parser = member)]
        old: Member,
        /// [default: the old address, which has a new disk]
        #[arg(value_name = "NEW_ADDR")]
        new: Option<ReplicaAddress>,
        #[command(flatten)]
        target: Target,
    },
}

fn member(text: &str) -> Result<Member, String> {
    Ok(if text.contains(':') {
        Member::At(text.parse::<ReplicaAddress>()?.absolute())
    } else {
        Member::Id(text.into())
    })
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    let (target, add, remove) = match command {
        Command::Add { address, target } => (target, Some(address), None),
        Command::Remove { member, target } => (target, None, Some(member)),
        Command::Replace { old: Member::At(old), new, target } => {
            (target, new.or_else(|| Some(old.clone())), Some(Member::At(old)))
        }
        Command::Replace { new: None, target, .. } => {
            return target.relay.report(|| {
                Err(ErrorCode::InvalidArgument
                    .with("after an id, give the new member's address too"))
            });
        }
        Command::Replace { old, new, target } => (target, new, Some(old)),
    };
    target.change(VolumeChange::Members { add: add.as_ref().map(ReplicaAddress::absolute), remove })
}
