//! The signals that stop a process cleanly.

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

/// Takes SIGTERM, SIGINT and SIGHUP from now on, and ends with the first. It needs a runtime.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let hangup = hangup()?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => info!("stopping, on SIGTERM"),
            _ = interrupt.recv() => info!("stopping, on SIGINT"),
            () = hangup => info!("stopping, on SIGHUP"),
        }
    })
}

/// Calls `then`, on another thread, at the first such signal. For a program without a runtime.
pub fn on_stop_signal(then: impl FnOnce() + Send + 'static) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let signal = runtime.block_on(async { stop_signal() })?;
    std::thread::Builder::new().spawn(move || {
        runtime.block_on(signal);
        then();
    })?;
    Ok(())
}

/// Ends when the terminal closes, unless the process was started to ignore that, as by `nohup`.
fn hangup() -> Result<impl Future<Output = ()>> {
    let status = std::fs::read_to_string("/proc/self/status").context("/proc/self/status")?;
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let is_ignored = ignored.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    let is_ignored = is_ignored.is_some_and(|mask| mask & 1 == 1);
    let hangups = (!is_ignored).then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(async move {
        match hangups {
            Some(mut hangups) => _ = hangups.recv().await,
            None => std::future::pending().await,
        }
    })
}
