//! The life of a process that serves a Unix socket.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use tercet_fabric::PrivateUnixListener;
use tokio::task::LocalSet;

use crate::core::probe;
use crate::state_file::StateFile;
use crate::{Settings, Volume, signals};

/// Runs `accept` until a signal comes. It listens only once the volume can be reached, since QEMU
/// stands still while its handshake waits.
pub(crate) fn run(
    settings: &Settings,
    path: &Path,
    ready: impl FnOnce(&Volume),
    accept: impl AsyncFnOnce(&PrivateUnixListener, Arc<StateFile>) -> Result<()>,
) -> Result<()> {
    let mut state_path = path.as_os_str().to_owned();
    state_path.push(".tercet-state");
    let state = Arc::new(StateFile::lock(state_path.into())?);
    let serve = async {
        let is_in_use = state.is_in_use()?;
        let volume = probe(&settings.options, Some(&state), || is_in_use)?;
        let stop = signals::stop()?;
        let listener = PrivateUnixListener::bind_for(path, settings.socket_owner)
            .with_context(|| path.display().to_string())?;
        ready(&volume);
        tokio::select! {
            outcome = accept(&listener, state.clone()) => outcome,
            _ = stop => Ok(()),
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let tasks = LocalSet::new();
    let outcome = tasks.block_on(&runtime, serve);
    state.remove_if_unused();
    // Dropping the tasks would tell the core that their clients have left for good.
    std::mem::forget(tasks);
    outcome
}
