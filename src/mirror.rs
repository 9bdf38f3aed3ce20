//! `tercet mirror`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use serde_json::json;
use tercet_control::admin::{MirrorAction, NewMirror, Request, VolumeChange};
use tercet_control::config::{MirrorAddress, Rate, Span, VolumeName};
use tercet_control::status::MirrorStatus;

use crate::admin::Target;
use crate::print;
use crate::status::transfers;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Keep a read-only copy of a volume in another cluster; or change that mirror's settings
    Add {
        /// A far relay's --mirror-listen; once for each of them
        #[arg(long, value_name = "tcp:HOST:PORT", required = true, num_args = 1..)]
        to: Vec<MirrorAddress>,
        /// The far volume's name; it is created if there is none [default: the same]
        #[arg(long = "as", value_name = "NAME")]
        target_name: Option<VolumeName>,
        /// How far the copy may fall behind, from 1s to 30d; a transfer starts after half of it [default: 5m]
        #[arg(long, value_name = "TIME")]
        max_lag: Option<Span>,
        /// The most that is sent in a second, after compression [default: 64MiB]
        #[arg(long, value_name = "SIZE")]
        rate: Option<Rate>,
        /// Even if the far volume is unrelated or has writes of its own, which it keeps in a snapshot
        #[arg(long)]
        overwrite: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Show each mirror's lag, traffic and last error; exit 1 if one is late
    Status(Target),
    /// Send now, and wait until the far volume has all that has been written
    Sync(Target),
    /// In the far cluster: make the copy writable, with the last moment that has arrived whole
    Promote(Target),
    /// Stop mirroring a volume; the far volume stays
    Remove(Target),
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    let (target, action) = match command {
        Command::Add { to, target_name, max_lag, rate, overwrite, target } => {
            (target, MirrorAction::Add(NewMirror { to, target_name, max_lag, rate, overwrite }))
        }
        Command::Status(target) => return target.relay.report(|| show(&target)),
        Command::Sync(target) => (target, MirrorAction::Sync),
        Command::Promote(target) => (target, MirrorAction::Promote),
        Command::Remove(target) => (target, MirrorAction::Remove),
    };
    target.change(VolumeChange::Mirror(action))
}

fn show(target: &Target) -> Result<ExitCode> {
    let mirrors = list(target)?;
    let text = if target.relay.json {
        let with_volume = |(volume, mirror): &(String, MirrorStatus)| {
            let mut mirror = json!(mirror);
            mirror["volume"] = json!(volume);
            mirror
        };
        json!({ "mirrors": Vec::from_iter(mirrors.iter().map(with_volume)) }).to_string() + "\n"
    } else if mirrors.is_empty() {
        "there is no mirror\n".into()
    } else {
        mirrors.iter().map(|(volume, mirror)| transfers::report(volume, mirror)).collect()
    };
    print(&text);
    Ok(u8::from(mirrors.iter().any(|(_, mirror)| mirror.late)).into())
}

/// Each mirror, with its volume's name. Only a volume's own relay knows all about it.
fn list(Target { relay, volume }: &Target) -> Result<Vec<(String, MirrorStatus)>> {
    let ask = |volume: &VolumeName| {
        let change = VolumeChange::Mirror(MirrorAction::Status);
        relay.ask::<Option<MirrorStatus>>(&Request::Change { volume: Some(volume.clone()), change })
    };
    if let Some(name) = volume {
        return Ok(Vec::from_iter(ask(name)?.map(|mirror| (name.to_string(), mirror))));
    }
    let mirrors = relay.status()?.volumes.into_iter().filter_map(|volume| {
        let own = volume.mirror?;
        let theirs = volume.served_by.and_then(|_| ask(&volume.name.parse().ok()?).ok()?);
        Some((volume.name, theirs.unwrap_or(own)))
    });
    Ok(mirrors.collect())
}
