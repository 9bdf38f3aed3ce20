//! One directory of copies, and the requests that look at it or change it.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tercet_protocol::{Geometry, Members, Record, ReplicaId, RunId, VolumeId};
use tercet_store::{Directory, Holding, examine, volumes_in};
use tokio::sync::{Mutex, Notify};
use tokio::task::{JoinHandle, spawn_local};
use tracing::info;

use super::Replicas;
use crate::catalog::HostSpace;
use crate::config::{Size, VolumeName, check_volume_size};
use crate::log::events::Entry;
use crate::placement::judge;
use crate::rpc::{
    Discard, DiskReply, FoundCopy, History, Identity, ProbeReply, ReplicaRequest, Verdict,
};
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
    /// The id in the directory, if this is a registered host.
    disk: Cell<Option<RunId>>,
    /// A copy has come, gone or grown.
    pub(super) changed: Notify,
}

impl Host {
    pub(super) fn new(directory: Arc<Directory>, real_path: Option<PathBuf>) -> Result<Self> {
        let (lock, listing, is_being_listed, disk, changed) = Default::default();
        Ok(Self {
            id: RunId(random_id()?),
            directory: directory.into(),
            real_path,
            lock,
            listing,
            is_being_listed,
            disk,
            changed,
        })
    }

    pub(crate) fn directory(&self) -> Arc<Directory> {
        Arc::clone(&self.directory)
    }

    pub(crate) fn set_disk(&self, disk: RunId) {
        self.disk.set(Some(disk));
    }

    /// Ends once a copy has come, gone or grown since it last ended.
    pub(crate) async fn until_changed(&self) {
        self.changed.notified().await;
    }

    fn disk_id(&self) -> RunId {
        self.disk.get().unwrap_or(self.id)
    }

    async fn describe_disk(&self) -> Result<DiskReply> {
        let path = self.directory.path().to_owned();
        let found = off_thread(move || rustix::fs::statvfs(&path)).await.context("its disk")?;
        let space = HostSpace {
            free_bytes: found.f_bavail.saturating_mul(found.f_frsize),
            capacity_bytes: found.f_blocks.saturating_mul(found.f_frsize),
            ..HostSpace::default()
        };
        Ok(DiskReply { disk: self.disk_id(), usable_bytes: space.usable_bytes() })
    }

    async fn history(&self, volume: &VolumeName, id: VolumeId) -> Result<History> {
        let look = |directory: &Directory, name: &str| {
            (directory.inspect(name), examine(directory.path(), name).ok().flatten())
        };
        let (holding, examined) = self.call(volume, look).await;
        let mut record = match holding? {
            Holding::Volume(record) if record.volume == id => record,
            _ => bail!("it holds no copy of {volume}"),
        };
        // The superblock lags behind what an open copy has applied.
        let applied =
            examined.map(|it| it.standing.rank).filter(|it| it.epoch == record.rank.epoch);
        record.rank = record.rank.max(applied.unwrap_or_default());
        Ok(History::of(&record))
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
            ReplicaRequest::Create { identity, replica, members, is_thick } => {
                self.create(host, volume, (identity, is_thick), replica, &members).await?
            }
            ReplicaRequest::CheckSize { size_bytes } => {
                check_volume_size(size_bytes)?;
                host.call(volume, move |directory, name| directory.check_growth(name, size_bytes))
                    .await?;
            }
            ReplicaRequest::Open { identity, .. } | ReplicaRequest::MakeRoom { identity } => {
                self.open(host, volume, identity, None).await?;
                host.changed.notify_one();
            }
            ReplicaRequest::Close { id } => self.close(host, volume, id).await,
            ReplicaRequest::Delete { id, if_unused } => {
                self.delete(host, volume, id, if_unused).await?
            }
            ReplicaRequest::Import(file, step) => self.import(host, volume, *file, step).await?,
            ReplicaRequest::Disk => return Ok(serde_json::to_vec(&host.describe_disk().await?)?),
            ReplicaRequest::History { id } => {
                return Ok(serde_json::to_vec(&host.history(volume, id).await?)?);
            }
            ReplicaRequest::Discard(order) => {
                return Ok(serde_json::to_vec(&self.discard(host, volume, &order).await?)?);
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
        Ok(ProbeReply { host: host.id, disk: host.disk_id(), copy: record.map(copy) })
    }

    async fn create(
        &self,
        host: &Host,
        volume: &VolumeName,
        (Identity { id, size_bytes }, is_thick): (Identity, bool),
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
        let create = move |directory: &Directory, name: &str| {
            directory.create(name, record)?;
            let reserved = if is_thick { directory.make_thick(name) } else { Ok(()) };
            reserved.inspect_err(|_| _ = directory.delete(name, id))
        };
        host.call(volume, create).await?;
        host.changed.notify_one();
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
            if if_unused && !directory.is_unused(name) {
                return Ok(false);
            }
            directory.delete(name, id)
        };
        if host.call(volume, delete).await? {
            self.note_deletion(host, volume, None);
        }
        Ok(())
    }

    /// The copy is judged before it is closed, so that a stale order disturbs no member. It is judged
    /// again once it is closed, and so has stored all that it has.
    async fn discard(&self, host: &Host, volume: &VolumeName, order: &Discard) -> Result<Verdict> {
        let _lock = loop {
            let lock = host.lock.lock().await;
            let copy = host.call(volume, |directory, name| examine(directory.path(), name)).await?;
            let verdict = judge(order, copy.as_ref().map(|copy| &copy.record))?;
            if verdict != Verdict::Expendable || order.is_question {
                return Ok(verdict);
            } else if self.image(host, volume).is_none() {
                break lock;
            }
            ensure!(self.image(host, volume).is_some_and(|it| it.id == order.id), "it is in use");
            drop(lock);
            self.close(host, volume, order.id).await;
        };
        let id = order.id;
        if host.call(volume, move |directory, name| directory.delete(name, id)).await? {
            let (replica, epoch) = (order.replica, order.history.rank().epoch.0);
            let cause = format!("former member {replica}, by order of the relay of epoch {epoch}");
            self.note_deletion(host, volume, Some(cause));
        }
        Ok(Verdict::Expendable)
    }

    fn note_deletion(&self, host: &Host, volume: &VolumeName, cause: Option<String>) {
        let dir = host.directory.path().display().to_string();
        match &cause {
            Some(cause) => info!("{dir}: deleted its copy of {volume}: {cause}"),
            None => info!("{dir}: deleted volume {volume}"),
        }
        let (volume, replica) = (Some(volume.to_string()), Some(dir));
        self.runtime.log.record(Entry {
            by: None,
            volume,
            replica,
            event: "deleted".into(),
            cause,
            epoch: None,
        });
        host.changed.notify_one();
    }
}
