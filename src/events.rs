//! `tercet events`.

use std::process::ExitCode;

use anyhow::Result;
use tercet_control::log::events::{Entry, History, TimedEntry};
use tracing::warn;

use crate::admin::Endpoint;
use crate::print;
use crate::status::words::{printable, time};

#[derive(clap::Args)]
#[command(after_help = "With --dir, the process need not be running.")]
pub(crate) struct Flags {
    #[command(flatten)]
    endpoint: Endpoint,
    /// Print a line of JSON for each event
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(Flags { endpoint, json }: Flags) -> Result<ExitCode> {
    let History { entries, damaged_lines } = endpoint.events()?;
    let mut text = String::new();
    for entry in &entries {
        text += &if json { serde_json::to_string(entry)? } else { line(entry) };
        text.push('\n');
    }
    print(&text);
    if damaged_lines > 0 {
        warn!("damaged lines that were left out: {damaged_lines}");
    }
    Ok(ExitCode::SUCCESS)
}

fn line(TimedEntry { time_unix_ms, entry }: &TimedEntry) -> String {
    let Entry { volume, replica, event, cause, epoch, by } = entry;
    let parts = [
        Some(format!("{} ", humantime::format_rfc3339_millis(time(*time_unix_ms)))),
        volume.as_ref().map(|volume| format!("{volume}: ")),
        replica.as_ref().map(|replica| format!("replica {replica}: ")),
        Some(event.clone()),
        epoch.map(|epoch| format!(", epoch {epoch}")),
        by.as_ref().map(|by| format!(", by {by}")),
        cause.as_ref().map(|cause| format!(": {cause}")),
    ];
    printable(&parts.into_iter().flatten().collect::<String>())
}
