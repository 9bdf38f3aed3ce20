//! The signals that stop the process.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Interrupt,
    Terminate,
}

/// Takes SIGINT, SIGTERM and SIGHUP from now on, and ends with the first. It needs a runtime.
pub(crate) fn stop() -> io::Result<impl Future<Output = Stop>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        let (stop, name) = tokio::select! {
            _ = interrupt.recv() => (Stop::Interrupt, "SIGINT"),
            _ = terminate.recv() => (Stop::Terminate, "SIGTERM"),
            _ = hangup.recv() => (Stop::Terminate, "SIGHUP"),
        };
        info!("stopping, on {name}");
        stop
    })
}
