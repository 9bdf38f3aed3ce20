//! The `tercet` command: parses arguments, and prints.

#![forbid(unsafe_code)]

mod access;
mod admin;
mod arguments;
mod attach;
mod banner;
mod client;
mod doctor;
mod events;
mod host;
mod import;
mod inspect;
mod manual;
mod member;
mod mirror;
mod rebalance;
mod recover;
mod replay;
mod reservation;
mod roles;
mod snapshot;
mod status;
mod tls_flags;
mod token;
mod top;
mod verify;
mod volume;

use std::io::{self, Write};
use std::panic;
use std::process::{self, ExitCode};

use clap::Parser;
use tercet_control::log::LogWriter;

use arguments::Arguments;

fn main() -> ExitCode {
    abort_on_panic();
    let arguments = Arguments::parse();
    let mut log = match LogWriter::spawn(io::stderr()) {
        Ok(log) => log,
        Err(cause) => {
            _ = writeln!(io::stderr(), "tercet: starting the log's thread: {cause}");
            return ExitCode::FAILURE;
        }
    };
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_writer(move || writer.clone())
        .with_max_level(arguments.log_level())
        .with_target(false)
        .with_ansi(false)
        .finish();
    // `init` would also take what libraries give to the `log` crate, where any peer can make rustls warn.
    tracing::subscriber::set_global_default(subscriber).expect("none is set yet");
    let code = arguments.run().unwrap_or_else(|error| {
        _ = log.write_all(format!("tercet: {error:#}\n").as_bytes());
        ExitCode::FAILURE
    });
    _ = log.flush();
    code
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

/// A reader that has gone, such as `head`, is no error.
fn print(text: &str) {
    _ = io::stdout().write_all(text.as_bytes());
}
