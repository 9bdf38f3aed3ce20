//! `tercet snapshot`.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;
use tercet_control::admin::{Request, SnapshotAction, VolumeChange};
use tercet_control::config::{Size, SnapshotName, VolumeName};
use tercet_control::status::SnapshotStatus;

use crate::admin::{Relay, Target};
use crate::print;
use crate::status::words::{counted, printable, time, word};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Keep the volume's data as it is at this moment
    Create(Named),
    /// Show each snapshot on a line, with its time and the space that it holds
    List(Target),
    /// Destroy a snapshot, and free the space that no other needs
    Delete(Named),
    /// Put a snapshot's data back, in place of all that was written since; the volume must have no
    /// clients
    Rollback(Named),
}

#[derive(Args)]
pub(crate) struct Named {
    /// The snapshot's name
    name: SnapshotName,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    let (Named { name, target }, action) = match command {
        Command::Create(named) => (named, SnapshotAction::Create),
        Command::Delete(named) => (named, SnapshotAction::Delete { id: None }),
        Command::Rollback(named) => (named, SnapshotAction::RollBack { id: None }),
        Command::List(Target { relay, volume }) => {
            return relay.report(|| {
                let snapshots = list(&relay, volume)?;
                print(&if relay.json {
                    json!({ "snapshots": snapshots }).to_string() + "\n"
                } else {
                    table(&snapshots)
                });
                Ok(ExitCode::SUCCESS)
            });
        }
    };
    target.change(VolumeChange::Snapshot(name, action))
}

fn list(relay: &Relay, volume: Option<VolumeName>) -> Result<Vec<SnapshotStatus>> {
    relay.ask(&Request::Change { volume, change: VolumeChange::ListSnapshots })
}

/// The snapshots that would go with a volume, as words to follow its name.
pub(crate) fn lost_with(relay: &Relay, volume: &VolumeName) -> String {
    match list(relay, Some(volume.clone())).map(|snapshots| snapshots.len() as u64) {
        Ok(0) => String::new(),
        Ok(count) => format!(" and its {}", counted(count, "snapshot")),
        Err(_) => " and any snapshots that it has".into(),
    }
}

/// The name comes last, since it may hold spaces.
fn table(snapshots: &[SnapshotStatus]) -> String {
    let line = |[taken, size, held, maker, name]: [&str; 5]| {
        printable(&format!("{taken:<20} {size:>10} {held:>10}  {maker:<8} {name}")) + "\n"
    };
    let rows = snapshots.iter().map(|snapshot| {
        line([
            &humantime::format_rfc3339_seconds(time(snapshot.created_unix_ms)).to_string(),
            &Size(snapshot.size_bytes).to_string(),
            &snapshot.held_bytes.map_or_else(|| "-".into(), |bytes| Size(bytes).to_string()),
            &word(snapshot.maker),
            &snapshot.name,
        ])
    });
    line(["TAKEN", "SIZE", "HOLDS", "BY", "NAME"]) + &rows.collect::<String>()
}
