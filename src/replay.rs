//! `tercet replay`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tercet_control::config::VolumeName;
use tercet_control::offline::{ReplayOutcome, replay};

use crate::inspect::print_lines;
use crate::status::words::counted;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// A stopped replica's directory, or that of `up`; may be repeated
    #[arg(long, required = true, num_args = 1..)]
    dir: Vec<PathBuf>,
    /// Only this volume
    #[arg(long, value_name = "NAME")]
    volume: Option<VolumeName>,
}

pub(crate) fn run(flags: Flags) -> Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    replay(
        &flags.dir,
        flags.volume.as_ref(),
        |dir, name, ReplayOutcome { writes, lost_votes }| {
            let outcome = match (writes, lost_votes) {
                (0, 0) => "its image lacks nothing that its log has".into(),
                (_, 0) => format!("replayed {}", counted(writes, "write")),
                _ => {
                    code = ExitCode::FAILURE;
                    format!(
                        "its image may lack {} that it had confirmed, because its log is damaged or its \
                     disk refused one; prefer another replica's image",
                        counted(lost_votes.into(), "write")
                    )
                }
            };
            print_lines(&[format!("{name} in {dir}: {outcome}")]);
        },
    )?;
    Ok(code)
}
