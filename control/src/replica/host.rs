//! One directory of copies, and the requests that look at it or change it.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tercet_protocol::{Geometry, Members, Record, ReplicaId, RunId, VolumeId};
use tercet_store::{Directory, Holding, volumes_in};
use tokio::sync::Mutex;
use tokio::task::{JoinHandle, spawn_local};
use tracing::info;

use super::Replicas;
use crate::config::{Size, VolumeName, check_volume_size};
use crate::log::events::Entry;
use crate::rpc::{FoundCopy, Identity, ProbeReply, ReplicaRequest};
use crate::support::{DroppedOffThread, off_thread, random_id};

pub(crate) struct Host {
    pub(super) id: RunId,
    pub(super) directory: DroppedOffThread<Arc<Directory>>,
    /// The directory's path without links.
    pub(super) real_path: Option<PathBuf>,
    /// Held throughout any look at the directory, so that two relays cannot race to create.
    pub(super) lock: Mutex<()>,
    /// The volumes that had files here at the last look.
    listing: RefCell<Vec<VolumeName>>,
    is_being_listed: Cell<bool>,
}

impl Host {
    pub(super) fn new(directory: Arc<Directory>, real_path: Option<PathBuf>) -> Result<Self> {
        let (lock, listing, is_being_listed) = Default::default();
        Ok(Self {
            id: RunId(random_id()?),
            directory: directory.into(),
            real_path,
            lock,
            listing,
            is_being_listed,
        })
    }

    pub(super) fn image_path(&self, volume: &VolumeName) -> String {
        self.directory.path().join(format!("{volume}.img")).display().to_string()
    }

    /// Runs a call on the directory, which may wait for its disk, with the volume's name.
    pub(super) async fn call<T: Send + 'static>(
        &self,
        volume: &VolumeName,
        call: impl FnOnce(&Directory, &str) -> T + Send + 'static,
    ) -> T {
        let (directory, volume) = (self.directory.clone(), volume.clone());
        off_thread(move || call(&directory, volume.as_str())).await
    }

    pub(super) fn listing(&self) -> Vec<VolumeName> {
        self.listing.borrow().clone()
    }

    /// `None` if the last listing has not ended, as on a disk that hangs.
    pub(super) fn start_listing(self: &Rc<Self>) -> Option<JoinHandle<()>> {
        let (host, path) = (self.clone(), self.directory.path().to_owned());
        (!self.is_being_listed.replace(true)).then(|| {
            spawn_local(async move {
                let names = off_thread(move || volumes_in(&path)).await.unwrap_or_default();
                host.listing.replace(names.iter().flat_map(|name| name.parse()).collect());
                host.is_being_listed.set(false);
            })
        })
    }
}

impl Replicas {
    /// Carries out a request, and returns its reply. `Open` gets no connection from this.
    pub(crate) async fn handle(
        self: &Rc<Self>,
        host: &Rc<Host>,
        volume: &VolumeName,
        request: ReplicaRequest,
    ) -> Result<Vec<u8>> {
        match request {
            ReplicaRequest::Probe => {
                return Ok(serde_json::to_vec(&self.probe(host, volume).await?)?);
            }
            ReplicaRequest::Echo(text) => return Ok(text.into()),
            ReplicaRequest::Create { identity, replica, members } => {
                self.create(host, volume, identity, replica, &members).await?
            }
            ReplicaRequest::CheckSize { size_bytes } => {
                check_volume_size(size_bytes)?;
                host.call(volume, move |directory, name| directory.check_size(name, size_bytes))
                    .await?;
            }
            ReplicaRequest::Open { identity, .. } | ReplicaRequest::MakeRoom { identity } => {
                self.open(host, volume, identity, None).await?;
            }
            ReplicaRequest::Close { id } => self.close(host, volume, id).await,
            ReplicaRequest::Delete { id, if_unused } => {
                self.delete(host, volume, id, if_unused).await?
            }
        }
        Ok(Vec::new())
    }

    async fn probe(&self, host: &Host, volume: &VolumeName) -> Result<ProbeReply> {
        let _lock = host.lock.lock().await;
        let (holding, cluster) = host
            .call(volume, |directory, name| (directory.inspect(name), directory.cluster_of(name)))
            .await;
        let is_open = self.image(host, volume).is_some();
        let record = match holding? {
            Holding::Volume(record) => Some(record),
            Holding::Unused(record) if is_open => Some(record),
            Holding::Nothing if is_open => {
                bail!(
                    "the files of {volume} were removed while this replica had them open; restart it"
                )
            }
            Holding::Nothing | Holding::Unused(_) => None,
        };
        let copy = |record: Record| FoundCopy {
            identity: Identity { id: record.volume, size_bytes: record.geometry.size_bytes },
            replica: record.replica,
            cluster,
        };
        Ok(ProbeReply { host: host.id, copy: record.map(copy) })
    }

    async fn create(
        &self,
        host: &Host,
        volume: &VolumeName,
        Identity { id, size_bytes }: Identity,
        replica: ReplicaId,
        members: &[ReplicaId],
    ) -> Result<()> {
        check_volume_size(size_bytes)?;
        let members = Members::try_from(members)
            .ok()
            .filter(|members| members.is_empty() || members.contains(&replica));
        let record = Record::new(
            id,
            replica,
            Geometry::standard(size_bytes),
            members.context("a bad member list")?,
        );
        let _lock = host.lock.lock().await;
        ensure!(
            self.image(host, volume).is_none(),
            "the replica already holds a volume named {volume}"
        );
        host.call(volume, move |directory, name| directory.create(name, record)).await?;
        info!(
            "{}: created volume {volume} of {}",
            host.directory.path().display(),
            Size(size_bytes)
        );
        Ok(())
    }

    /// Leaves alone any other volume of that name.
    async fn delete(
        &self,
        host: &Host,
        volume: &VolumeName,
        id: VolumeId,
        if_unused: bool,
    ) -> Result<()> {
        let _lock = loop {
            let lock = host.lock.lock().await;
            match self.image(host, volume).map(|image| image.id) {
                None => break lock,
                Some(held) if held != id || if_unused => return Ok(()),
                Some(_) => drop(lock),
            }
            self.close(host, volume, id).await;
        };
        let delete = move |directory: &Directory, name: &str| {
            let is_unused = |holding| matches!(holding, Holding::Unused(_));
            if if_unused && !directory.inspect(name).is_ok_and(is_unused) {
                return Ok(false);
            }
            directory.delete(name, id)
        };
        if host.call(volume, delete).await? {
            let dir = host.directory.path().display().to_string();
            info!("{dir}: deleted volume {volume}");
            let volume = Some(volume.to_string());
            self.runtime.log.record(Entry {
                volume,
                replica: Some(dir),
                event: "deleted".into(),
                ..Entry::default()
            });
        }
        Ok(())
    }
}
