//! What the commands that are sent to a running relay have in common.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tercet_control::admin::{self, ErrorCode, Refusal, Request, VolumeChange};
use tercet_control::api::Client;
use tercet_control::config::{Config, ServerAddress, VolumeName};
use tercet_control::log::events::{self, History};
use tercet_control::status::{Query, Status, StatusRequest};

use crate::arguments::DEFAULT_DIR;
use crate::print;

/// Where progress goes to a log and not a terminal.
const LOG_EVERY: Duration = Duration::from_secs(5);

/// The way to a process: through its directory, or through its API.
#[derive(clap::Args)]
pub(crate) struct Endpoint {
    /// The process's directory
    #[arg(long, default_value = DEFAULT_DIR)]
    dir: PathBuf,
    /// Ask the relay whose HTTP API is here, in place of --dir
    #[arg(
        long,
        value_name = "[https://]HOST:PORT",
        conflicts_with = "dir",
        requires = "secret_file"
    )]
    api: Option<ServerAddress>,
    /// The cluster's secret, for --api; only a token that is derived from it is sent
    #[arg(long, value_name = "FILE", requires = "api")]
    secret_file: Option<PathBuf>,
    /// Speak TLS to --api, and trust the authorities in this PEM file
    #[arg(long, value_name = "FILE", requires = "api")]
    tls_ca: Option<PathBuf>,
    #[arg(skip)]
    client: OnceLock<Client>,
}

#[derive(clap::Args)]
pub(crate) struct Relay {
    #[command(flatten)]
    pub endpoint: Endpoint,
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

impl Endpoint {
    /// `None` without `--api`. The first call reads the secret.
    pub(crate) fn client(&self) -> Result<Option<&Client>> {
        let Some(address) = &self.api else { return Ok(None) };
        if self.client.get().is_none() {
            let config = Config { secret_file: self.secret_file.clone(), ..Config::default() };
            let client = config
                .read_secrets()
                .and_then(|secrets| Client::new(address, self.tls_ca.as_deref(), &secrets));
            _ = self.client.set(client.map_err(ErrorCode::InvalidArgument.wrap())?);
        }
        Ok(self.client.get())
    }

    fn ask<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
        progress: impl FnMut(&str),
    ) -> Result<T> {
        match self.client()? {
            Some(client) => client.ask(request, progress),
            None => admin::ask(&self.dir, request, progress),
        }
    }

    pub(crate) fn status(&self, query: Query) -> Result<Status> {
        self.ask(&StatusRequest { status: query }, |_| {})
    }

    pub(crate) fn events(&self) -> Result<History> {
        self.client()?.map_or_else(|| events::read(&self.dir), Client::events)
    }

    pub(crate) fn name(&self) -> String {
        self.api.as_ref().map_or_else(|| self.dir.display().to_string(), ToString::to_string)
    }
}

impl Relay {
    /// Shows progress on stderr meanwhile.
    pub(crate) fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let (is_terminal, mut last) = (io::stderr().is_terminal(), None::<(Instant, String)>);
        let answer = self.endpoint.ask(request, |text| {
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
        self.endpoint.status(Query::default())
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
        self.announce(|| self.ask(request))
    }

    /// Runs a command that ends in a sentence.
    pub(crate) fn announce(&self, command: impl FnOnce() -> Result<String>) -> Result<ExitCode> {
        self.report(|| {
            let message = command()?;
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
