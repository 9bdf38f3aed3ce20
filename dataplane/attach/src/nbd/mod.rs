//! An NBD socket. The handshake runs on the calling thread, and then the connection moves to the core.

mod connection;
mod connections;
mod staging;

use std::path::Path;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_fabric::PollerHandle;
use tercet_frontend::nbd::{Choice, Export, Exports, HandshakeError, greet, negotiate};
use tokio::net::UnixStream;
use tokio::sync::{Mutex, Semaphore, oneshot};
use tokio::time::timeout;
use tracing::warn;

use crate::core::{self, Core};
use crate::{Settings, Volume, listener};
use connections::{CONNECTIONS_MAX, Connections, Order};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves until a signal comes.
pub fn run(settings: &Settings, path: &Path, ready: impl FnOnce(&Volume)) -> Result<()> {
    listener::run(settings, path, ready, async |listener, state| {
        let (orders, inbox) = mpsc::channel();
        let handle = core::spawn(settings, state, move |core| serve(core, &inbox))?;
        let core = Rc::new(CoreHandle { orders, handle, lease: Mutex::default() });
        let places = Arc::new(Semaphore::new(CONNECTIONS_MAX));
        loop {
            let stream = listener.accept().await.context("accepting an NBD client")?;
            let Ok(place) = places.clone().try_acquire_owned() else {
                warn!("refusing an NBD client, since there are {CONNECTIONS_MAX} already");
                continue;
            };
            let core = core.clone();
            tokio::task::spawn_local(async move {
                match welcome(&core, stream).await {
                    Ok(()) | Err(HandshakeError::Io(_)) => drop(place),
                    Err(cause) => warn!("an NBD handshake failed: {cause}"),
                }
            });
        }
    })
}

/// The core has a native client only while NBD clients are there.
fn serve(mut core: Core, inbox: &mpsc::Receiver<Order>) {
    while let Ok(order) = inbox.recv() {
        let Order::Connect(reply) = order else { continue };
        let client = match core.connect(false) {
            Ok(client) => client,
            Err(cause) => {
                warn!("refusing an NBD client: {cause:#}");
                _ = reply.send(Err(format!("{cause:#}")));
                continue;
            }
        };
        let size_bytes = Arc::new(AtomicU64::new(client.size_bytes()));
        _ = reply.send(Ok(((&client).into(), size_bytes.clone())));
        if let Err(cause) = core.serve(client, &mut Connections::new(inbox, size_bytes)) {
            warn!("{cause:#}");
        }
    }
}

struct CoreHandle {
    orders: mpsc::Sender<Order>,
    handle: PollerHandle,
    lease: Mutex<Weak<Lease>>,
}

impl CoreHandle {
    fn order(&self, order: Order) {
        // If the core has ended, whoever waits for the order's reply learns of that.
        _ = self.orders.send(order);
        self.handle.waker().wake();
    }

    async fn lease(self: &Rc<Self>) -> Rc<Lease> {
        let mut current = self.lease.lock().await;
        if let Some(lease) = current.upgrade().filter(|lease| lease.volume.is_ok()) {
            return lease;
        }
        let (reply, replied) = oneshot::channel();
        self.order(Order::Connect(reply));
        let volume = replied.await.unwrap_or_else(|_| Err("the core has ended".into()));
        let lease = Rc::new(Lease { core: self.clone(), volume });
        *current = Rc::downgrade(&lease);
        lease
    }
}

/// Keeps the core's native client for as long as any NBD client holds it.
struct Lease {
    core: Rc<CoreHandle>,
    /// With its present size; or why there is no client.
    volume: Result<(Volume, Arc<AtomicU64>), String>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.volume.is_ok() {
            self.core.order(Order::Disconnect);
        }
    }
}

impl Exports for Lease {
    type Reservation = ();

    fn list(&self) -> Vec<Export> {
        self.volume.iter().filter_map(|_| self.find(None)).collect()
    }

    fn find(&self, name: Option<&str>) -> Option<Export> {
        let volume = self.volume.as_ref().map(|(volume, _)| volume).ok();
        // With a slash, the handshake would look for a snapshot of this export.
        let own_name = volume.map(|volume| volume.name.replace('/', "@"));
        if name.zip(own_name.as_ref()).is_some_and(|(name, own)| name != own) {
            return None;
        }
        Some(Export {
            name: own_name.unwrap_or_default(),
            is_read_only: volume.is_some_and(|volume| volume.is_read_only),
            has_one_writer: false,
            size_bytes: self
                .volume
                .as_ref()
                .map(|(_, size)| size.load(Relaxed))
                .map_err(Into::into),
            snapshots: Arc::default(),
            live_refusal: None,
        })
    }

    async fn admit(&self, _: &Choice) -> Result<(), String> {
        Ok(())
    }
}

/// Ends when the connection has.
async fn welcome(core: &Rc<CoreHandle>, mut stream: UnixStream) -> Result<(), HandshakeError> {
    let too_long = |_| HandshakeError::Refused("it took too long".into());
    let greeted = timeout(HANDSHAKE_TIMEOUT, greet(&mut stream)).await.map_err(too_long)??;
    let lease = core.lease().await;
    let chosen = timeout(HANDSHAKE_TIMEOUT, negotiate(&mut stream, greeted, &*lease)).await;
    if let Some((Choice { dialect, .. }, ())) = chosen.map_err(too_long)?? {
        let (presence, ended) = oneshot::channel();
        core.order(Order::Add { socket: stream.into_std()?.into(), dialect, presence });
        _ = ended.await;
    }
    Ok(())
}
