//! What the commands that are sent to a running relay have in common.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::json;
use tercet_control::admin::{self, Refusal, Request, VolumeChange};
use tercet_control::config::VolumeName;
use tercet_control::status::Status;

use crate::arguments::DEFAULT_DIR;
use crate::print;

/// Where progress goes to a log and not a terminal.
const LOG_EVERY: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Relay {
    /// The relay's directory
    #[arg(long, default_value = DEFAULT_DIR)]
    pub dir: PathBuf,
    /// Print one JSON object; that of a failure has a code for its cause
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub(crate) struct Target {
    #[command(flatten)]
    pub relay: Relay,
    /// Needed if the relay has several
    #[arg(long, value_name = "NAME")]
    pub volume: Option<VolumeName>,
}

impl Relay {
    /// Shows progress on stderr meanwhile.
    pub(crate) fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let (is_terminal, mut last) = (io::stderr().is_terminal(), None::<(Instant, String)>);
        let answer = admin::ask(&self.dir, request, |text| {
            let is_due = last.as_ref().is_none_or(|(at, shown)| {
                shown != text && (is_terminal || at.elapsed() >= LOG_EVERY)
            });
            if is_due && !text.is_empty() {
                // Without wrapping, so that the next line can take its place.
                _ = if is_terminal {
                    write!(io::stderr(), "\r\x1b[K\x1b[?7l{text}\x1b[?7h")
                } else {
                    writeln!(io::stderr(), "{text}")
                };
                last = Some((Instant::now(), text.into()));
            }
        });
        if is_terminal && last.is_some() {
            _ = write!(io::stderr(), "\r\x1b[K");
        }
        answer
    }

    pub(crate) fn status(&self) -> Result<Status> {
        self.ask(&Request::Status)
    }

    /// Runs a command. With `--json`, its failure is printed as that too.
    pub(crate) fn report(&self, command: impl FnOnce() -> Result<ExitCode>) -> Result<ExitCode> {
        command().inspect_err(|error| {
            if self.json {
                print(&format!("{}\n", json!({ "ok": false, "error": Refusal::of(error) })));
            }
        })
    }

    /// Runs a request whose answer is a sentence.
    pub(crate) fn order(&self, request: &Request) -> Result<ExitCode> {
        self.report(|| {
            let message: String = self.ask(request)?;
            let text = if self.json {
                json!({ "ok": true, "message": message }).to_string()
            } else {
                message
            };
            print(&(text + "\n"));
            Ok(ExitCode::SUCCESS)
        })
    }
}

impl Target {
    pub(crate) fn change(self, change: VolumeChange) -> Result<ExitCode> {
        self.relay.order(&Request::Change { volume: self.volume, change })
    }
}
