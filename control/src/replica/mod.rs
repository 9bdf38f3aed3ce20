//! The replica role: directories of copies, the images that are open on cores, and what relays may
//! ask of them.

mod devices;
mod host;
mod images;
pub mod offline;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::Result;
use tercet_engine::Command;
use tercet_fabric::{Address, ConnectRequest, Listener};
use tercet_protocol::RunId;
use tercet_store::Directory;
use tokio::sync::Mutex;

use crate::config::VolumeName;
use crate::rpc::{Hello, Opened, ReplicaRequest};
use crate::runtime::{Runtime, refuse_peer};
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
}

impl Replicas {
    /// Locks the directories of the listeners.
    pub(crate) async fn new(runtime: Rc<Runtime>) -> Result<Self> {
        let (hosts, locking, images, keys) = Default::default();
        let mut replicas =
            Self { runtime: runtime.clone(), listening: Vec::new(), hosts, locking, images, keys };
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

    /// Takes the relays that come to the listener of the `[[replica]]` with this index.
    pub(crate) async fn listen(self: Rc<Self>, index: usize, listener: Listener) -> Result<()> {
        let runtime = self.runtime.clone();
        let welcome =
            async move |request, _: &str| self.welcome(&self.listening[index], request).await;
        runtime.take_peers(listener, welcome).await
    }

    async fn welcome(self: &Rc<Self>, host: &Rc<Host>, request: ConnectRequest) -> Result<()> {
        match self.grant(host, request.body()).await {
            Ok((reply, None)) => Ok(request.answer(&reply).await?),
            Ok((reply, Some(image))) => {
                let connection = request.accept(&reply, &image.endpoint_context).await?;
                self.runtime
                    .send(image.core, Command::AddSession { replica: image.key, connection })
                    .await;
                Ok(())
            }
            Err(error) => refuse_peer(request, error).await,
        }
    }

    /// Returns the reply, and the image if the peer is to get a connection to it.
    async fn grant(
        self: &Rc<Self>,
        host: &Rc<Host>,
        body: &[u8],
    ) -> Result<(Vec<u8>, Option<Rc<Image>>)> {
        let Hello { volume, request, .. } = Hello::decode(body)?;
        let ReplicaRequest::Open { identity, cluster, process } = request else {
            return Ok((self.handle(host, &volume, request).await?, None));
        };
        let (image, is_own) =
            (self.open(host, &volume, identity, cluster).await?, process == self.runtime.id);
        let opened = Opened {
            replica: image.replica,
            store: image.store.name().into(),
            local_key: is_own.then_some(image.key.0),
        };
        Ok((serde_json::to_vec(&opened)?, (!is_own).then_some(image)))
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
