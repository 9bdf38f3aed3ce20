//! A vhost-user-blk disk. A VMM, which the protocol calls the front end, shares its guest's memory
//! through a socket, and the core polls the guest's queues there.

mod chain;
mod command;
mod connection;
mod disk;
mod inflight;
mod memory;
mod messages;
mod queue;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::core::{self, Core};
use crate::{Settings, Volume, listener};
use connection::Connection;

/// The core may not have noticed yet that the last front end has left.
const LEAVING_TIMEOUT: Duration = Duration::from_secs(1);

/// Serves one front end at a time, until a signal comes.
pub fn run(settings: &Settings, path: &Path, ready: impl FnOnce(&Volume)) -> Result<()> {
    listener::run(settings, path, ready, async |listener, state| {
        let ((front_ends, inbox), place) = (mpsc::channel(), Arc::new(Semaphore::new(1)));
        core::spawn(settings, state, move |mut core| {
            for (socket, _place) in inbox {
                match serve(&mut core, socket) {
                    Ok(()) => info!("the VMM has left"),
                    Err(cause) => warn!("closing the VMM's connection: {cause:#}"),
                }
            }
        })?;
        loop {
            let socket = listener.accept().await.context("accepting a VMM")?.into_std()?;
            match timeout(LEAVING_TIMEOUT, place.clone().acquire_owned()).await {
                Ok(place) => front_ends.send((socket, place?)).context("the core has ended")?,
                Err(_) => warn!("refusing a second VMM, since the disk has one"),
            }
        }
    })
}

fn serve(core: &mut Core, socket: UnixStream) -> Result<()> {
    // QEMU 7.2 never recovers if its reconnection is closed.
    let client = core.connect(core.state.is_in_use()?)?;
    let mut connection = Connection::new(socket, (&client).into(), &core.poller)?;
    info!("a VMM has connected");
    core.serve(client, &mut connection)
}
