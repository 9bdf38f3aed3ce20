//! The replica role: directories of copies, the images that are open on cores, and what relays may
//! ask of them.

mod devices;
mod host;
mod image_limit;
mod images;
mod import;
pub mod offline;
mod relays;
mod witness;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_engine::PeerKey;
use tercet_fabric::Address;
use tercet_protocol::RunId;
use tercet_store::Directory;
use tokio::sync::{Mutex, broadcast};

use crate::config::VolumeName;
use crate::runtime::Runtime;
use crate::status::ClosedCopy;
use crate::support::off_thread;
pub(crate) use host::Host;
use images::Image;

/// `status` waits this long for the directories to be listed, and otherwise shows the last list.
const LISTING_TIMEOUT: Duration = Duration::from_millis(200);

/// All the copies that this process keeps.
pub(crate) struct Replicas {
    runtime: Rc<Runtime>,
    /// The host of each `[[replica]]`.
    listening: Vec<Rc<Host>>,
    /// A directory is unlocked when nothing uses it any more.
    hosts: RefCell<Vec<Weak<Host>>>,
    /// Held while a directory is locked, so that two tasks do not both try.
    locking: Mutex<()>,
    /// The images that are on a core, by their keys.
    images: RefCell<BTreeMap<usize, Rc<Image>>>,
    /// The key of each of those, by its host and name.
    keys: RefCell<BTreeMap<(RunId, VolumeName), usize>>,
    connections: RefCell<BTreeMap<PeerKey, Rc<relays::Connection>>>,
    witness: RefCell<witness::Witness>,
    own_notices: broadcast::Sender<(RunId, bool)>,
}

impl Replicas {
    /// Locks the directories of the listeners.
    pub(crate) async fn new(runtime: Rc<Runtime>) -> Result<Self> {
        let (hosts, locking, images, keys, connections, witness) = Default::default();
        let mut replicas = Self {
            runtime: runtime.clone(),
            listening: Vec::new(),
            hosts,
            locking,
            images,
            keys,
            connections,
            witness,
            own_notices: broadcast::Sender::new(64),
        };
        for replica in &runtime.config.replicas {
            let host =
                replicas.host_of(replica.dir.as_ref().unwrap_or(&runtime.config.dir)).await?;
            replicas.listening.push(host);
        }
        Ok(replicas)
    }

    fn hosts(&self) -> Vec<Rc<Host>> {
        self.hosts.borrow_mut().retain(|host| host.strong_count() > 0);
        self.hosts.borrow().iter().filter_map(Weak::upgrade).collect()
    }

    /// The host behind one of this process's own listeners.
    pub(crate) fn host_at(&self, address: &Address) -> Option<Rc<Host>> {
        let mut listeners = self.runtime.config.replicas.iter().zip(&self.listening);
        listeners.find(|(replica, _)| replica.listen.0 == *address).map(|(_, host)| host.clone())
    }

    /// The host of the `[[replica]]` with this index.
    pub(crate) fn listening_host(&self, index: usize) -> Result<Rc<Host>> {
        self.listening.get(index).cloned().context("a malformed reply")
    }

    /// The host of this directory, which is locked if it is new.
    pub(crate) async fn host_of(&self, dir: &Path) -> Result<Rc<Host>> {
        if let Some(host) = self.hosts().into_iter().find(|host| host.directory.path() == dir) {
            return Ok(host);
        }
        let resolve = async |path: &Path| {
            let path = path.to_owned();
            off_thread(move || path.canonicalize().ok()).await
        };
        // A disk that hangs must do so outside the lock.
        resolve(dir).await;
        let _locking = self.locking.lock().await;
        let real = resolve(dir).await;
        if let Some(host) =
            self.hosts().into_iter().find(|host| real.is_some() && host.real_path == real)
        {
            return Ok(host);
        }
        let own = &self.runtime.directory;
        let directory = if real.is_some() && real == resolve(own.path()).await {
            own.clone()
        } else {
            let dir = dir.to_owned();
            off_thread(move || Directory::lock(&dir)).await?.into()
        };
        let host = Rc::new(Host::new(directory, resolve(dir).await)?);
        self.hosts.borrow_mut().push(Rc::downgrade(&host));
        Ok(host)
    }

    /// Looks at which copies the directories hold, for [`closed_copies`](Self::closed_copies).
    pub(crate) async fn list_copies(&self) {
        let listings: Vec<_> = self.hosts().iter().filter_map(Host::start_listing).collect();
        _ = tokio::time::timeout(LISTING_TIMEOUT, futures_util::future::join_all(listings)).await;
    }

    pub(crate) fn closed_copies(&self) -> Vec<ClosedCopy> {
        let of_host = |host: &Rc<Host>| {
            let closed = host.listing().into_iter().filter(|name| self.image(host, name).is_none());
            closed
                .map(|name| ClosedCopy { path: host.image_path(&name), volume: name.to_string() })
                .collect::<Vec<_>>()
        };
        self.hosts().iter().flat_map(of_host).collect()
    }

    /// Hears of each relay that this process loses, or hears again.
    pub(crate) fn subscribe(&self) -> broadcast::Receiver<(RunId, bool)> {
        self.own_notices.subscribe()
    }

    /// Runs `stop` while no image is being opened: one that is must reach its core, and none may follow.
    pub(crate) async fn with_all_locked(&self, stop: impl Future<Output = ()>) {
        let (hosts, mut locks) = (self.hosts(), Vec::new());
        for host in &hosts {
            locks.push(host.lock.lock().await);
        }
        stop.await;
    }
}
