//! The `tercet` command: parses arguments, and prints.

#![forbid(unsafe_code)]

mod arguments;
mod banner;
mod status_text;

use std::io::{self, Write};
use std::panic;
use std::process::{self, ExitCode};

use anyhow::Result;
use clap::Parser;

use arguments::{Action, Arguments, Benchmark};

fn main() -> ExitCode {
    abort_on_panic();
    let arguments = Arguments::parse();
    // A log that cannot be written must not take the volumes down with it.
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(arguments.log_level())
        .with_target(false)
        .log_internal_errors(false)
        .init();
    match arguments.into_action().and_then(perform) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "tercet: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// A broken invariant must stop the whole process: one dead thread would leave clients hanging.
/// Asking the dev profile for that would make `cargo test` build every crate twice.
fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |cause| {
        report(cause);
        process::abort();
    }));
}

fn perform(action: Action) -> Result<()> {
    match action {
        Action::Serve { config, with_examples } => {
            tercet_control::run(*config, |ready| print(&banner::text(&ready, with_examples)))
        }
        Action::Change(target, change) => {
            tercet_control::change_volume(&target.dir, target.volume, change)
        }
        Action::Bench(benchmark) => match &*benchmark {
            Benchmark::Volume(flags) => tercet_bench::volume::run(flags, print),
            Benchmark::Fabric(flags) => tercet_bench::fabric::run(flags, print),
        },
        Action::Status { dir, json } => {
            let status = tercet_control::query_status(&dir)?;
            print(&if json {
                serde_json::to_string(&status)? + "\n"
            } else {
                status_text::text(&status)
            });
            Ok(())
        }
    }
}

/// A reader that has gone, such as `head`, is no error.
fn print(text: &str) {
    _ = io::stdout().write_all(text.as_bytes());
}
