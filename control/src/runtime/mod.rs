//! What every part of a running process shares: its config, its cores, its log and its tasks.

mod caller;
mod pools;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_engine::{Command, CoreHandle, CoreSettings};
use tercet_fabric::{ConnectRequest, Listener, Secret};
use tercet_protocol::RunId;
use tercet_store::Directory;

use crate::config::{Config, VolumeName};
use crate::log::Log;
use crate::support::accept::accept_loop;
use crate::support::random_id;
use crate::support::waiting::Waiters;
pub(crate) use caller::Caller;
pub(crate) use pools::{Allotment, Pools};

/// How soon control looks again at a core's full queue.
const COMMAND_RETRY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Starting,
    Listening,
    Stopping,
}

/// The public fields never change, or guard their own state.
pub(crate) struct Runtime {
    /// Tells this process from others, whatever their addresses.
    pub id: RunId,
    pub config: Config,
    pub secret: Secret,
    pub cores: Vec<CoreHandle>,
    pub pools: Pools,
    pub log: Log,
    stage: Cell<Stage>,
    /// The first error that must end the process.
    failure: RefCell<Option<anyhow::Error>>,
    /// One name has one core, so that a relay and its local replicas can share buffers.
    placement: RefCell<HashMap<VolumeName, Rc<usize>>>,
    numbers: Cell<usize>,
    waiters: Waiters,
    /// Every task waits for the stop. They are kept apart, so that other changes do not wake them all.
    stop_waiters: Waiters,
    pub directory: Arc<Directory>,
}

impl Runtime {
    /// Starts the cores.
    pub(crate) fn new(
        config: Config,
        directory: Arc<Directory>,
        secret: Secret,
        cores: Vec<CoreSettings>,
    ) -> Result<Self> {
        let chosen = config
            .volumes
            .iter()
            .filter_map(|volume| Some((volume.name.clone(), Rc::new(volume.core?))));
        let pools = Pools::new(&config, cores.len());
        let cores = cores.into_iter().map(CoreHandle::spawn).collect::<Result<_, _>>();
        Ok(Self {
            id: RunId(random_id()?),
            secret,
            cores: cores.context("starting a core")?,
            pools,
            log: Log::open(&config.dir)?,
            stage: Cell::new(Stage::Starting),
            failure: RefCell::default(),
            placement: RefCell::new(chosen.collect()),
            numbers: Cell::new(0),
            waiters: Waiters::default(),
            stop_waiters: Waiters::default(),
            directory,
            config,
        })
    }

    /// A number that no other call has returned.
    pub(crate) fn next_number(&self) -> usize {
        self.numbers.replace(self.numbers.get() + 1)
    }

    /// The core for this name. The name keeps it for as long as the result is held.
    pub(crate) fn hold_core(&self, volume: &VolumeName) -> Rc<usize> {
        let mut placement = self.placement.borrow_mut();
        if let Some(core) = placement.get(volume) {
            return core.clone();
        }
        let load = |core: &usize| placement.values().filter(|placed| ***placed == *core).count();
        let idlest = Rc::new((0..self.cores.len()).min_by_key(load).expect("at least one core"));
        placement.insert(volume.clone(), idlest.clone());
        idlest
    }

    /// Forgets the core of each name that nobody holds, unless `is_wanted` keeps it.
    pub(crate) fn release_cores(&self, is_wanted: impl Fn(&VolumeName) -> bool) {
        self.placement
            .borrow_mut()
            .retain(|name, core| Rc::strong_count(core) > 1 || is_wanted(name));
    }

    pub(crate) async fn send(&self, core: usize, mut command: Command) {
        while let Some(refused) = self.cores[core].try_send(command) {
            command = refused;
            tokio::time::sleep(COMMAND_RETRY).await;
        }
    }

    /// Wakes the tasks in [`until`](Self::until). The owner of a piece of state calls it after a change.
    pub(crate) fn announce_change(&self) {
        self.waiters.announce();
    }

    pub(crate) async fn until(&self, holds: impl FnMut() -> bool) {
        self.waiters.until(holds).await;
    }

    /// Ends with the first change after this call.
    pub(crate) fn next_change(&self) -> impl Future<Output = ()> + use<> {
        self.waiters.next()
    }

    pub(crate) fn is_listening(&self) -> bool {
        self.stage.get() == Stage::Listening
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.stage.get() == Stage::Stopping
    }

    pub(crate) fn begin_to_listen(&self) {
        self.stage.set(Stage::Listening);
        self.announce_change();
    }

    pub(crate) fn begin_to_stop(&self) {
        self.stage.set(Stage::Stopping);
        self.stop_waiters.announce();
        self.announce_change();
    }

    /// Ends the process with this error, unless an earlier one does.
    pub(crate) fn fail(&self, error: anyhow::Error) {
        self.failure.borrow_mut().get_or_insert(error);
        self.announce_change();
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.borrow().is_some()
    }

    pub(crate) fn take_outcome(&self) -> Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Runs a task until the process begins to stop. Its error stops the process.
    pub(crate) fn spawn(self: &Rc<Self>, task: impl Future<Output = Result<()>> + 'static) {
        let runtime = self.clone();
        tokio::task::spawn_local(async move {
            tokio::select! {
                biased;
                () = runtime.stop_waiters.until(|| runtime.is_stopping()) => {}
                result = task => result.unwrap_or_else(|error| runtime.fail(error)),
            }
        });
    }

    /// Takes the peers of a fabric listener. Each proves the secret, and then `welcome` gets its
    /// request and its address.
    pub(crate) async fn take_peers(
        self: &Rc<Self>,
        mut listener: Listener,
        welcome: impl AsyncFn(ConnectRequest, &str) -> Result<()> + Clone + 'static,
    ) -> Result<()> {
        let address = listener.address().clone();
        let start = |incoming: tercet_fabric::Incoming, permit| {
            let (runtime, welcome) = (self.clone(), welcome.clone());
            self.spawn(async move {
                let peer = incoming.peer().to_owned();
                if let Err(error) =
                    async { welcome(incoming.authenticate().await?, &peer).await }.await
                {
                    runtime.log.warn(format!("turned away {peer}: {error:#}"));
                }
                drop(permit);
                Ok(())
            });
        };
        let report = |error| self.log.warn(format!("{address}: {error}"));
        accept_loop(async || Ok(listener.accept().await?), start, report).await
    }
}

/// Tells the peer why it is refused, and gives the same reason back for the log.
pub(crate) async fn refuse_peer(request: ConnectRequest, error: anyhow::Error) -> Result<()> {
    request.reject(&format!("{error:#}")).await;
    Err(error)
}
