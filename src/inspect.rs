//! `tercet inspect`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tercet_control::config::{Size, VolumeName};
use tercet_control::offline::{Comparison, Found, State, inspect};

use crate::print;
use crate::status::words::counted;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// A replica's directory, or that of `up`; may be repeated
    #[arg(long, required = true, num_args = 1..)]
    dir: Vec<PathBuf>,
    /// Only this volume
    #[arg(long, value_name = "NAME")]
    volume: Option<VolumeName>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(flags: Flags) -> Result<ExitCode> {
    let inspection = inspect(&flags.dir, flags.volume.as_ref())?;
    if flags.json {
        print(&(serde_json::to_string_pretty(&inspection)? + "\n"));
    } else {
        let volumes: Vec<_> = inspection.volumes.iter().map(volume_lines).collect();
        print_lines(&volumes.join(&String::new()));
    }
    let is_sound = inspection.volumes.iter().all(Comparison::is_sound);
    Ok(if is_sound { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A path may have any character, and the terminal must not obey it.
pub(crate) fn print_lines(lines: &[String]) {
    for line in lines {
        print(&(line.replace(char::is_control, "\u{fffd}") + "\n"));
    }
}

fn volume_lines(Comparison { name, newest, warnings, copies }: &Comparison) -> Vec<String> {
    let mut lines = vec![match newest {
        Some(dir) => format!("{name}: the newest copy is {dir}"),
        None => format!("{name}: no copy can be called the newest"),
    }];
    lines.extend(warnings.iter().map(|warning| format!("warning: {warning}")));
    for Found { dir, running, damage, state } in copies {
        lines.extend([String::new(), format!("{dir}{}", if *running { " (running)" } else { "" })]);
        let damage = damage.iter().map(|damage| ("damaged", damage.clone()));
        let rows = damage.chain(state.iter().flat_map(rows));
        lines.extend(rows.map(|(label, value)| format!("  {label:<8} {value}")));
    }
    lines
}

fn rows(state: &State) -> Vec<(&'static str, String)> {
    let State { volume_id, replica_id, rank, durable_rank, promise, .. } = state;
    let mut rows = vec![
        ("volume", format!("{volume_id}, {}", Size(state.size_bytes))),
        ("replica", format!("{replica_id}{}", if state.is_member() { "" } else { ", no member" })),
    ];
    rows.extend(state.device.clone().map(|device| ("device", device)));
    let synced =
        if rank == durable_rank { String::new() } else { format!("; synced to {durable_rank}") };
    let promise = match promise.epoch {
        0 => "none".into(),
        epoch => format!("epoch {epoch}, to relay {}", promise.relay),
    };
    let intact = if state.intact { "yes" } else { "no: it may have lost writes after its rank" };
    let mixed = if state.mixed { "yes: a repair has changed it, and not ended" } else { "no" };
    let sums = if state.unsummed {
        "not yet: it gets them from a comparison of the copies"
    } else {
        "yes"
    };
    let changed =
        if state.changed { "yes: something else may have written to its image" } else { "no" };
    let log = match (state.writes_to_replay, state.lost_votes) {
        (0, 0) => "its image lacks nothing that its log has".into(),
        (writes, 0) => format!(
            "its image may lack {}; a start or `tercet replay` adds them",
            counted(writes, "write")
        ),
        (_, lost) => {
            format!("damaged: it may have lost {} that it confirmed", counted(lost.into(), "write"))
        }
    };
    rows.extend([
        ("rank", format!("{rank}{synced}")),
        ("promise", promise),
        ("intact", intact.into()),
        ("log", log),
        ("mixed", mixed.into()),
        ("summed", sums.into()),
        ("changed", changed.into()),
        ("dirty", Size(state.dirty_bytes).to_string()),
    ]);
    for (index, member) in state.members.iter().enumerate() {
        rows.push((if index == 0 { "members" } else { "" }, member.to_string()));
    }
    rows
}
