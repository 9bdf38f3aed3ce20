//! Puts a replica's files on a core, and takes them off again.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tercet_engine::{Command, ImageCounters, ReplicaKey};
use tercet_fabric::EndpointContext;
use tercet_protocol::{ReplicaId, VolumeId};
use tercet_store::{DirtyLimits, Holding, IMAGES_MAX, OpenSettings, Room, StoreKind};

use crate::config::{Size, VolumeName, check_volume_size};
use crate::greeting::Identity;
use crate::host::Host;
use crate::node::{Node, off_thread};
use crate::pools::Allotment;

/// Shorter would cost a region that is written now and then a metadata sync each time.
const QUIET_BEFORE_CLEAN: Duration = Duration::from_secs(10);

/// A replica that is open on a core.
pub(crate) struct Image {
    pub key: ReplicaKey,
    pub volume: VolumeName,
    pub path: String,
    pub core: usize,
    pub store: StoreKind,
    pub id: VolumeId,
    pub replica: ReplicaId,
    pub owner: Rc<EndpointContext>,
    pub is_closing: Cell<bool>,
    /// Its disk's last.
    pub fault: RefCell<Option<(Instant, String)>>,
    /// Also tells of its disk's space, and whether its files are still in place.
    pub room: Room,
    pub counters: Arc<ImageCounters>,
}

/// Opens the image on its core, unless it is open, and makes room for the wanted size. This is never
/// cancelled halfway, which would leave a replica marked as in use and not stopped cleanly.
pub(crate) async fn open_image(
    node: &Rc<Node>,
    host: &Rc<Host>,
    volume: &VolumeName,
    wanted: Identity,
) -> Result<Rc<Image>> {
    check_volume_size(wanted.size_bytes)?;
    let (node, host, volume) = (node.clone(), host.clone(), volume.clone());
    let opening = tokio::task::spawn_local(async move {
        let mut open = host.open.lock().await;
        open.retain(|_, image| node.images.borrow().contains_key(&image.key.0));
        let image = match open.get(&volume) {
            Some(image) => image.clone(),
            None => attach(&node, &host, &volume, wanted.id).await?,
        };
        open.insert(volume.clone(), image.clone());
        check_id(&volume, image.id, wanted.id)?;
        ensure!(!image.is_closing.get(), "{} is being closed", image.path);
        if image.room.bytes() < wanted.size_bytes {
            let room = image.room.clone();
            let made = off_thread(move || room.make(wanted.size_bytes)).await;
            made.with_context(|| {
                format!("{} cannot grow to {}", image.path, Size(wanted.size_bytes))
            })?;
        }
        Ok(image)
    });
    opening.await?
}

/// Stops it cleanly, if it is open. If this is cancelled, the image still closes.
pub(crate) async fn close_image(node: &Node, host: &Host, volume: &VolumeName) {
    let Some(image) = host.open.lock().await.get(volume).cloned() else { return };
    image.is_closing.set(true);
    node.send(image.core, Command::RemoveReplica(image.key)).await;
    node.until(|| !node.images.borrow().contains_key(&image.key.0)).await;
    host.open.lock().await.retain(|_, other| other.key != image.key);
}

fn check_id(volume: &VolumeName, held: VolumeId, wanted: VolumeId) -> Result<()> {
    ensure!(
        held == wanted,
        "wrong volume: the replica's {volume} is {held}, but the relay's is {wanted}; it is left as \
         it is, so correct the replica's address or directory"
    );
    Ok(())
}

async fn attach(node: &Node, host: &Host, volume: &VolumeName, id: VolumeId) -> Result<Rc<Image>> {
    let dir = host.directory.path();
    let (Holding::Volume(record) | Holding::Unused(record)) = host.inspect(volume).await? else {
        bail!(
            "wrong volume: {} holds none named {volume}, though the relay knows it as {id}; is the \
             disk mounted? A blank directory never stands in for a member, until `tercet member \
             replace` makes it one",
            dir.display()
        );
    };
    check_id(volume, record.volume, id)?;
    ensure!(
        node.images.borrow().len() < IMAGES_MAX,
        "the process keeps {IMAGES_MAX} images already"
    );

    let core = node.core_of(volume);
    let Allotment { share, owner, io } = node.pools.allot(&node.cores[core])?;
    let settings = OpenSettings {
        kind: node.config.store.0,
        limits: DirtyLimits { max_bytes: node.config.max_dirty.0, quiet: QUIET_BEFORE_CLEAN },
        pool_bytes: node.config.pool.0,
        core: io,
    };
    let (directory, name) = (host.directory.clone(), volume.clone());
    let opened = off_thread(move || directory.open(name.as_str(), settings)).await?;

    let key = ReplicaKey(node.next_number());
    let path = dir.join(format!("{volume}.img")).display().to_string();
    let image = Rc::new(Image {
        key,
        volume: volume.clone(),
        path,
        core,
        store: opened.kind(),
        id,
        replica: record.replica,
        owner,
        is_closing: Cell::new(false),
        fault: RefCell::default(),
        room: opened.room(),
        counters: Arc::default(),
    });
    node.images.borrow_mut().insert(key.0, image.clone());
    let (volume, counters) = (Box::new(opened), image.counters.clone());
    node.send(core, Command::AddReplica { key, volume, share, counters }).await;
    Ok(image)
}
