//! A local block device. The kernel keeps the device and its open requests when this process ends, and
//! gives them to the next one that attaches the same volume.

mod control;
mod queue;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, anyhow, bail};
use libublk::ctrl::UblkCtrl;
use libublk::io::UblkDev;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tracing::{info, warn};

use crate::core::{self, Core, probe};
use crate::signals::{self, Stop};
use crate::state_file::StateFile;
use crate::{Settings, Volume};
use control::BlockDevice;
pub use control::detach;
use queue::Queue;

const STATE_DIR: &str = "/run/tercet-attach";

/// From the core.
enum Event {
    Connected(Volume),
    /// The kernel has the queue's buffers, so the device can start.
    Fetching,
    Grown(u64),
    Ended(Result<()>),
}

/// Serves until a signal comes, or the device is removed. `ready` gets the device's path.
pub fn run(settings: &Settings, ready: impl FnOnce(&Volume, &str)) -> Result<()> {
    control::check_driver()?;
    // Reclaiming memory must not make any thread wait for this very device. New threads inherit that.
    UblkCtrl::init_queue_thread();
    // Only a relay can say whether a device that waits is this volume's.
    let mark = control::mark_of(&probe(&settings.options, None, control::is_any_left)?);
    DirBuilder::new().recursive(true).mode(0o755).create(STATE_DIR).context(STATE_DIR)?;
    let state = Arc::new(StateFile::lock(Path::new(STATE_DIR).join(format!("ublk-{mark:016x}")))?);
    let left = control::find(mark)?;
    if left.is_none() {
        state.store(state.load()?.map(|identity| identity.without_history()))?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(settings, state.clone(), mark, left, ready));
    state.remove_if_unused();
    outcome
}

async fn serve(
    settings: &Settings,
    state: Arc<StateFile>,
    mark: u64,
    left: Option<u32>,
    ready: impl FnOnce(&Volume, &str),
) -> Result<()> {
    let ((events, mut news), (devices, inbox)) = (unbounded_channel(), mpsc::channel());
    core::spawn(settings, state, move |core| {
        _ = events.send(Event::Ended(serve_queue(core, left.is_some(), &events, &inbox)));
    })?;
    let mut next =
        async || news.recv().await.unwrap_or(Event::Ended(Err(anyhow!("the core has ended"))));
    let volume = match (next().await, left) {
        (Event::Connected(volume), _) => volume,
        (Event::Ended(Err(cause)), Some(number)) => {
            bail!("{cause:#}. First remove the device, with `tercet detach /dev/ublkb{number}`")
        }
        (Event::Ended(outcome), _) => return outcome,
        _ => unreachable!("the core connects first"),
    };
    let mut stop = std::pin::pin!(signals::stop()?);
    let device = BlockDevice::open(&volume, mark, left)?;
    devices.send(device.for_queue()).context("the core has ended")?;
    let (path, mut ready, mut is_stopping) = (device.path(), Some(ready), false);
    loop {
        let event = tokio::select! {
            event = next() => event,
            // The kernel cannot always recover from a recovery that was cut short.
            stop = &mut stop, if ready.is_none() && !is_stopping => {
                if stop == Stop::Terminate || device.is_in_use() {
                    warn!("{path} stays, and waits for the next `tercet attach`; `tercet detach {path}` removes it");
                    return Ok(());
                }
                is_stopping = true;
                device.stop()?;
                continue;
            }
        };
        match event {
            Event::Fetching => {
                device.start()?;
                if left.is_none() {
                    device.spare_a_tag();
                }
                device.grow(volume.size_bytes);
                ready.take().into_iter().for_each(|ready| ready(&volume, &path));
            }
            Event::Grown(size_bytes) => device.grow(size_bytes),
            Event::Ended(outcome) => {
                outcome?;
                info!("{path} is removed");
                return device.remove();
            }
            Event::Connected(_) => unreachable!("the core connects once"),
        }
    }
}

fn serve_queue(
    mut core: Core,
    is_recovery: bool,
    events: &UnboundedSender<Event>,
    inbox: &mpsc::Receiver<Arc<UblkDev>>,
) -> Result<()> {
    let client = core.connect(is_recovery)?;
    _ = events.send(Event::Connected((&client).into()));
    let device = inbox.recv()?;
    let mut queue = Queue::new(&device, &core.poller, events.clone())?;
    _ = events.send(Event::Fetching);
    core.serve(client, &mut queue)
}
