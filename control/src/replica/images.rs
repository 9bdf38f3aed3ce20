//! Puts a copy's files on a core, hears what the core says of them, and takes them off again.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tercet_engine::{Command, Event, ImageCounters, ReplicaKey};
use tercet_protocol::{ClusterId, ReplicaId, VolumeId};
use tercet_store::{DirtyLimits, Holding, OpenSettings, Room, StoreKind};
use tracing::warn;

use super::image_limit;
use super::{Host, Replicas};
use crate::config::{Size, VolumeName, check_volume_size};
use crate::log::events::Entry;
use crate::rpc::Identity;
use crate::runtime::Allotment;
use crate::status::{ImageStatus, SpaceStatus};
use crate::support::{DroppedOffThread, off_thread};

/// Shorter would cost a region that is written now and then a metadata sync each time.
const QUIET_BEFORE_CLEAN: Duration = Duration::from_secs(10);
/// A relay tries a failed disk again every 5 s at the least.
const FAULT_SHOWN_FOR: Duration = Duration::from_secs(15);
const MISSING: &str = "its image or its metadata has been removed or replaced; put the same \
                       file back, or restart this replica and replace the member";

/// A copy that is open on a core.
pub(crate) struct Image {
    pub key: ReplicaKey,
    pub store: StoreKind,
    pub replica: ReplicaId,
    pub(super) core: usize,
    _core_in_use: Rc<usize>,
    pub(super) id: VolumeId,
    volume: VolumeName,
    path: String,
    /// The cluster that its files are known to name.
    cluster: Cell<Option<ClusterId>>,
    is_closing: Cell<bool>,
    /// The last fault of its disk.
    fault: RefCell<Option<(Instant, String)>>,
    /// The image's room on its disk, which also tells the free space and whether its files are in place.
    room: DroppedOffThread<Room>,
    counters: Arc<ImageCounters>,
    host: Rc<Host>,
}

impl Replicas {
    pub(super) fn image(&self, host: &Host, volume: &VolumeName) -> Option<Rc<Image>> {
        let key = *self.keys.borrow().get(&(host.id, volume.clone()))?;
        self.image_with(ReplicaKey(key))
    }

    fn image_with(&self, key: ReplicaKey) -> Option<Rc<Image>> {
        self.images.borrow().get(&key.0).cloned()
    }

    /// Opens the image on its core, unless it is open, and makes room for the wanted size. This is
    /// never cancelled halfway, which would leave a copy marked as in use and not stopped cleanly.
    pub(crate) async fn open(
        self: &Rc<Self>,
        host: &Rc<Host>,
        volume: &VolumeName,
        wanted: Identity,
        cluster: Option<ClusterId>,
    ) -> Result<Rc<Image>> {
        check_volume_size(wanted.size_bytes)?;
        let (replicas, host, volume) = (self.clone(), host.clone(), volume.clone());
        let opening = tokio::task::spawn_local(async move {
            let _lock = host.lock.lock().await;
            let image = match replicas.image(&host, &volume) {
                Some(image) => image,
                None => replicas.attach(&host, &volume, wanted.id).await?,
            };
            check_id(&volume, image.id, wanted.id)?;
            ensure!(!image.is_closing.get(), "{} is being closed", image.path);
            if image.room.bytes() < wanted.size_bytes {
                let room = image.room.clone();
                let made = off_thread(move || room.make(wanted.size_bytes)).await;
                made.with_context(|| {
                    format!("{} cannot grow to {}", image.path, Size(wanted.size_bytes))
                })?;
            }
            if let Some(cluster) = cluster.filter(|_| image.cluster.replace(cluster) != cluster) {
                // The name only guards against a wrong config, so the copy serves without it too.
                let named = host
                    .call(&volume, move |directory, name| directory.set_cluster(name, cluster))
                    .await;
                named.unwrap_or_else(|error| replicas.runtime.log.warn(error.to_string()));
            }
            Ok(image)
        });
        opening.await?
    }

    /// Stops this volume's image cleanly, if it is open. If this is cancelled, the image still closes.
    pub(super) async fn close(&self, host: &Host, volume: &VolumeName, id: VolumeId) {
        let lock = host.lock.lock().await;
        let Some(image) = self.image(host, volume).filter(|image| image.id == id) else { return };
        let (key, core) = (image.key, image.core);
        image.is_closing.set(true);
        drop((lock, image));
        self.runtime.send(core, Command::RemoveReplica(key)).await;
        self.runtime.until(|| self.image_with(key).is_none()).await;
    }

    async fn attach(
        &self,
        host: &Rc<Host>,
        volume: &VolumeName,
        id: VolumeId,
    ) -> Result<Rc<Image>> {
        let holding = host.call(volume, |directory, name| directory.inspect(name)).await?;
        let (Holding::Volume(record) | Holding::Unused(record)) = holding else {
            bail!(
                "wrong volume: {} holds none named {volume}, though the relay knows it as {id}; is the \
                 disk mounted? A blank directory never stands in for a member, until `tercet member \
                 replace` makes it one",
                host.directory.path().display()
            );
        };
        check_id(volume, record.volume, id)?;
        image_limit::check(self.images.borrow().len())?;

        let runtime = &self.runtime;
        let core = runtime.hold_core(volume);
        let Allotment { share, io, .. } = runtime.pools.allot(&runtime.cores[*core])?;
        let settings = OpenSettings {
            kind: runtime.config.store.0,
            limits: DirtyLimits {
                max_bytes: runtime.config.max_dirty.0,
                quiet: QUIET_BEFORE_CLEAN,
            },
            pool_bytes: runtime.config.pool.0,
            core: io,
        };
        let opened =
            host.call(volume, move |directory, name| directory.open(name, settings)).await?;

        let key = ReplicaKey(runtime.next_number());
        let image = Rc::new(Image {
            key,
            volume: volume.clone(),
            path: host.image_path(volume),
            core: *core,
            _core_in_use: core,
            store: opened.kind(),
            id,
            replica: record.replica,
            cluster: Cell::new(None),
            is_closing: Cell::new(false),
            fault: RefCell::default(),
            room: opened.room().into(),
            counters: Arc::default(),
            host: host.clone(),
        });
        self.images.borrow_mut().insert(key.0, image.clone());
        self.keys.borrow_mut().insert((host.id, volume.clone()), key.0);
        let (volume, counters) = (Box::new(opened), image.counters.clone());
        runtime.send(image.core, Command::AddReplica { key, volume, share, counters }).await;
        Ok(image)
    }

    /// Takes in what a core says of the image with this key.
    pub(crate) fn on_event(&self, key: ReplicaKey, event: Event) {
        let Some(image) = self.image_with(key) else { return };
        let (log, path) = (&self.runtime.log, &image.path);
        match event {
            Event::DiskFault { replica, text } => {
                image.fault.replace(Some((Instant::now(), text.clone())));
                self.on_event(key, Event::ReplicaNotice { replica, text, is_routine: false });
            }
            // When the process stops, its own relay's leaving is no news.
            Event::ReplicaNotice { .. } if self.runtime.is_stopping() => {}
            Event::ReplicaNotice { text, is_routine: true, .. } => {
                log.info(format!("{path}: {text}"))
            }
            Event::ReplicaNotice { text, .. } => {
                let line = format!("{path}: {text}");
                if log.admits(&line) {
                    warn!("{line}");
                    let (volume, replica) = (Some(image.volume.to_string()), Some(path.clone()));
                    log.record(Entry {
                        by: None,
                        volume,
                        replica,
                        event: "trouble".into(),
                        cause: Some(text),
                        epoch: None,
                    });
                }
            }
            Event::ReplicaSlowToStop { .. } => {
                warn!("{path}: still waiting for its disk, which may be hung")
            }
            Event::ReplicaFailedToStop { reason, .. } => {
                let error = anyhow!("{path} did not stop cleanly: {reason}");
                if image.is_closing.get() { warn!("{error}") } else { self.runtime.fail(error) }
            }
            Event::ReplicaRemoved(_) => {
                self.images.borrow_mut().remove(&key.0);
                self.keys.borrow_mut().remove(&(image.host.id, image.volume.clone()));
                self.runtime.announce_change();
            }
            _ => unreachable!("it is not about an image"),
        }
    }

    pub(crate) fn statuses(&self) -> Vec<ImageStatus> {
        self.images.borrow().values().map(|image| image.status()).collect()
    }
}

impl Image {
    fn status(&self) -> ImageStatus {
        let (condition, load) = (self.room.condition(), self.counters.load());
        let recent = self.fault.borrow().clone().filter(|(at, _)| at.elapsed() < FAULT_SHOWN_FOR);
        ImageStatus {
            volume: self.volume.to_string(),
            path: self.path.clone(),
            store: self.store.name().into(),
            fault: condition.is_missing.then(|| MISSING.into()).or(recent.map(|(_, text)| text)),
            full: self.room.is_full(),
            space: SpaceStatus::of(condition.space),
            core: self.core,
            reads: load.reads,
            writes: load.writes,
            bytes_read: load.bytes_read,
            bytes_written: load.bytes_written,
            log_records: self.counters.log_records.get(),
            syncs: self.counters.syncs.get(),
        }
    }
}

fn check_id(volume: &VolumeName, held: VolumeId, wanted: VolumeId) -> Result<()> {
    ensure!(
        held == wanted,
        "wrong volume: the replica's {volume} is {held}, but the relay's is {wanted}; it is left as \
         it is, so correct the replica's address or directory"
    );
    Ok(())
}
