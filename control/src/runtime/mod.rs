//! What every part of a running process shares: its config, its cores, its log and its tasks.

mod caller;
mod credentials;
mod pools;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_engine::{Command, CoreHandle, CoreSettings};
use tercet_fabric::{ConnectRequest, Keyring, Listener};
use tercet_protocol::RunId;
use tercet_store::Directory;
use tokio::sync::{Mutex, watch};

use crate::config::{Config, EtcdCredentials, VolumeName};
use crate::log::Log;
use crate::support::accept::{Place, accept_loop};
use crate::support::random_id;
use crate::support::waiting::Waiters;
pub(crate) use caller::Caller;
pub(crate) use credentials::Credentials;
pub(crate) use pools::{Allotment, Pools};

/// How soon control looks again at a core's full queue.
const COMMAND_RETRY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Starting,
    Listening,
    /// The `ready` line has been printed.
    Ready,
    Stopping,
}

/// The public fields never change, or guard their own state.
pub(crate) struct Runtime {
    /// Tells this process from others, whatever their addresses.
    pub id: RunId,
    pub config: Config,
    credentials: watch::Sender<Arc<Credentials>>,
    /// A part of those, for the client of etcd, which is a layer below.
    etcd_credentials: watch::Sender<EtcdCredentials>,
    /// Held for each reload of those.
    pub reloading: Mutex<()>,
    pub cores: Vec<CoreHandle>,
    pub pools: Pools,
    pub log: Log,
    stage: Cell<Stage>,
    /// The first error that must end the process.
    failure: RefCell<Option<anyhow::Error>>,
    /// One name has one core, so that a relay and its local replicas can share buffers.
    placement: RefCell<HashMap<VolumeName, Rc<usize>>>,
    /// How many of those names each core has.
    loads: RefCell<Vec<usize>>,
    /// For each core, held while a command waits for room, so that commands keep their order.
    senders: Vec<Mutex<()>>,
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
        credentials: Credentials,
        cores: Vec<CoreSettings>,
    ) -> Result<Self> {
        let chosen = config
            .volumes
            .iter()
            .filter_map(|volume| Some((volume.name.clone(), Rc::new(volume.core?))));
        let mut loads = vec![0; cores.len()];
        chosen.clone().for_each(|(_, core)| loads[*core] += 1);
        let senders = cores.iter().map(|_| Mutex::default()).collect();
        let pools = Pools::new(&config, cores.len());
        let cores = cores.into_iter().map(CoreHandle::spawn).collect::<Result<_, _>>();
        Ok(Self {
            id: RunId(random_id()?),
            etcd_credentials: watch::Sender::new(credentials.certificates.etcd.clone()),
            credentials: watch::Sender::new(credentials.into()),
            reloading: Mutex::default(),
            cores: cores.context("starting a core")?,
            pools,
            log: Log::open(&config.dir)?,
            stage: Cell::new(Stage::Starting),
            failure: RefCell::default(),
            placement: RefCell::new(chosen.collect()),
            loads: loads.into(),
            senders,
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
        let mut loads = self.loads.borrow_mut();
        let idlest =
            Rc::new((0..loads.len()).min_by_key(|&core| loads[core]).expect("it has a core"));
        loads[*idlest] += 1;
        placement.insert(volume.clone(), idlest.clone());
        idlest
    }

    /// Forgets the core of each name that nobody holds, unless `is_wanted` keeps it.
    pub(crate) fn release_cores(&self, is_wanted: impl Fn(&VolumeName) -> bool) {
        self.placement.borrow_mut().retain(|name, core| {
            let stays = Rc::strong_count(core) > 1 || is_wanted(name);
            self.loads.borrow_mut()[**core] -= usize::from(!stays);
            stays
        });
    }

    pub(crate) async fn send(&self, core: usize, mut command: Command) {
        let _turn = self.senders[core].lock().await;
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

    pub(crate) async fn until_stopping(&self) {
        self.stop_waiters.until(|| self.is_stopping()).await;
    }

    pub(crate) fn is_listening(&self) -> bool {
        matches!(self.stage.get(), Stage::Listening | Stage::Ready)
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.stage.get() == Stage::Ready
    }

    pub(crate) fn note_ready(&self) {
        self.stage.set(Stage::Ready);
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
                () = runtime.until_stopping() => {}
                result = task => result.unwrap_or_else(|error| runtime.fail(error)),
            }
        });
    }

    /// Takes the peers of a fabric listener. Each proves something on the keyring, and then
    /// `welcome` gets its request and its address.
    pub(crate) async fn take_peers(
        self: &Rc<Self>,
        mut listener: Listener,
        keyring: impl Keyring + Clone + 'static,
        welcome: impl AsyncFn(ConnectRequest, &str) -> Result<()> + Clone + 'static,
    ) -> Result<()> {
        let address = listener.address().clone();
        let start = |incoming: tercet_fabric::Incoming, place: Place| {
            let (runtime, keyring, welcome) = (self.clone(), keyring.clone(), welcome.clone());
            self.spawn(async move {
                let peer = incoming.peer().to_owned();
                let proof = place.hold(incoming.authenticate(&keyring));
                let welcomed = match proof.await {
                    Ok(Err(tercet_fabric::Error::Refused(cause))) => {
                        runtime.log.record_refusal(None, &peer, &peer, &cause);
                        return Ok(());
                    }
                    proof => async { welcome(proof??, &peer).await }.await,
                };
                if let Err(error) = welcomed {
                    runtime.log.warn(format!("turned away {peer}: {error:#}"));
                }
                Ok(())
            });
        };
        let report = |error| self.log.warn(format!("{address}: {error}"));
        let address_of = tercet_fabric::Incoming::address;
        accept_loop(async || Ok(listener.accept().await?), address_of, start, report).await
    }
}

/// Tells the peer why it is refused, and gives the same reason back for the log.
pub(crate) async fn refuse_peer(request: ConnectRequest, error: anyhow::Error) -> Result<()> {
    request.reject(&format!("{error:#}")).await;
    Err(error)
}
