//! `tercet verify`.

use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;
use tercet_control::admin::{ErrorCode, Request, VolumeChange};
use tercet_control::config::{Rate, Size, VolumeName};
use tercet_control::status::VolumeState;
use tercet_control::status::verification::{Outcome, Range, Report};

use crate::admin::Relay;
use crate::print;
use crate::status::words::counted;

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[command(flatten)]
    relay: Relay,
    /// [default: each that this relay serves, or all if it serves none]
    #[arg(long, value_name = "NAME")]
    volume: Option<VolumeName>,
    /// Rewrite each bad block from a good copy
    #[arg(long)]
    repair: bool,
    /// The most data to read in a second, on each replica [default: the volume's repair rate]
    #[arg(long, value_name = "SIZE")]
    rate: Option<Rate>,
}

pub(crate) fn run(Flags { relay, volume, repair, rate }: Flags) -> Result<ExitCode> {
    relay.report(|| verify(&relay, volume, repair, rate))
}

fn verify(
    relay: &Relay,
    volume: Option<VolumeName>,
    repair: bool,
    rate: Option<Rate>,
) -> Result<ExitCode> {
    let names = match volume {
        Some(name) => vec![name],
        None => {
            let volumes = relay.status()?.volumes.into_iter();
            let (mut others, mut own): (Vec<_>, Vec<_>) =
                volumes.partition(|volume| volume.state == VolumeState::Standby);
            if own.is_empty() {
                own = std::mem::take(&mut others);
            }
            for volume in others {
                tracing::warn!(
                    "{}: not verified, since this relay only stands by for it",
                    volume.name
                );
            }
            let own = own.into_iter();
            own.map(|volume| volume.name.parse())
                .collect::<Result<_, _>>()
                .map_err(anyhow::Error::msg)?
        }
    };
    if names.is_empty() {
        return Err(ErrorCode::NoSuchVolume
            .with("this process serves no volume; give the serving relay's --dir"));
    }
    let mut reports = Vec::new();
    for name in names {
        let change = VolumeChange::Verify { repair, rate };
        let report = relay.ask(&Request::Change { volume: Some(name), change })?;
        if !relay.json {
            print(&text(&report, repair));
        }
        reports.push(report);
    }
    if relay.json {
        print(&(json!({ "volumes": reports }).to_string() + "\n"));
    }
    let agrees = |report: &Report| {
        report.differing_bytes + report.partly_compared_bytes + report.lost_snapshot_blocks == 0
    };
    Ok(if reports.iter().all(agrees) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn text(report: &Report, was_repairing: bool) -> String {
    let Report { volume, ranges, .. } = report;
    let line = |Range { offset, length, replicas, outcome }: &Range| {
        let (end, replicas) = (offset + length - 1, replicas.join(", "));
        let verdict = match outcome {
            Outcome::Mended => format!("were bad on {replicas}, and are mended"),
            Outcome::Differs if was_repairing => format!(
                "are still bad on {replicas}, which does not keep what it is given; replace it"
            ),
            Outcome::Differs => format!("are bad on {replicas}"),
            Outcome::NoMajority => {
                format!(
                    "are bad on {replicas}, and reads of them fail, since no reachable copy is good; \
                     bring back any absent member, or write them again from a backup"
                )
            }
        };
        format!("{volume}: bytes {offset} to {end} {verdict}\n")
    };
    let mut text: String = ranges.iter().map(line).collect();
    let [size, mended, differing, partly] = [
        report.size_bytes,
        report.mended_bytes,
        report.differing_bytes,
        report.partly_compared_bytes,
    ]
    .map(Size);
    if ranges.iter().map(|range| range.length).sum::<u64>() < mended.0 + differing.0 {
        text += &format!("{volume}: there are more ranges than these\n");
    }
    let can_mend = !was_repairing && ranges.iter().any(|range| range.outcome == Outcome::Differs);
    text += &match (differing.0, mended.0) {
        (0, 0) => format!("{volume}: compared {size}; the replicas agree"),
        (0, _) => format!("{volume}: compared {size}, and mended {mended}; the replicas agree"),
        _ if can_mend => format!(
            "{volume}: compared {size}, and {differing} differ; --repair mends them from a good copy"
        ),
        _ => format!("{volume}: compared {size}, mended {mended}, and {differing} differ"),
    };
    if partly.0 > 0 {
        text += &format!(
            "\n{volume}: but {partly} were compared without some member; see `tercet status`, and verify again"
        );
    }
    if report.lost_snapshot_blocks > 0 {
        text += &format!(
            "\n{volume}: but no reachable member can mend {} of its snapshots; bring back any absent \
             member, or delete the snapshots that cannot be read",
            counted(report.lost_snapshot_blocks, "bad block")
        );
    }
    text + "\n"
}
