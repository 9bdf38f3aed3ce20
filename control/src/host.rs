//! The replica role: a directory of images, and what relays may ask of it.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tercet_engine::{Command, ReplicaKey};
use tercet_fabric::{ConnectRequest, Listener, Owner};
use tercet_protocol::{Geometry, Members, Record, ReplicaId, RunId};
use tercet_store::{Directory, DirtyLimits, Holding, OpenSettings, StoreKind};
use tokio::sync::Mutex;
use tracing::info;

use crate::config::{Size, VOLUMES_MAX, VolumeName, check_volume_size};
use crate::greeting::{Greeting, Identity, Opened, Survey, Wish};
use crate::node::{Node, off_thread, random_id};
use crate::peers;

/// Shorter would cost a region that is written now and then a metadata sync each time.
const QUIET_BEFORE_CLEAN: Duration = Duration::from_secs(10);

/// A replica that is open on a core.
pub(crate) struct Image {
    pub key: ReplicaKey,
    pub volume: VolumeName,
    pub path: String,
    pub core: usize,
    pub store: StoreKind,
    identity: Identity,
    replica: ReplicaId,
    owner: Owner,
}

pub(crate) struct Host {
    pub directory: Arc<Directory>,
    id: RunId,
    /// Held throughout any look at the directory, so that two relays cannot race to create.
    pub open: Mutex<HashMap<VolumeName, Rc<Image>>>,
}

impl Host {
    pub(crate) fn new(directory: Arc<Directory>) -> Result<Self> {
        Ok(Self { directory, id: RunId(random_id()?), open: Mutex::default() })
    }

    async fn inspect(&self, volume: &VolumeName) -> Result<Holding> {
        let (directory, volume) = (self.directory.clone(), volume.clone());
        Ok(off_thread(move || directory.inspect(volume.as_str())).await?)
    }

    pub(crate) async fn survey(&self, volume: &VolumeName, takeover: bool) -> Result<Survey> {
        let open = self.open.lock().await;
        let holds = match (open.get(volume), self.inspect(volume).await?) {
            (Some(image), _) => Some(image.identity),
            (None, Holding::Volume(record)) => Some(Identity::of(&record)),
            (None, Holding::Nothing | Holding::Unused(_)) => None,
        };
        if let Some(Identity { id, .. }) = holds.filter(|_| !takeover) {
            bail!(
                "wrong volume: the replica already holds a volume named {volume} ({id}), which the \
                 relay's directory does not know; --takeover serves it, and fences its old relay"
            );
        }
        Ok(Survey { host: self.id, holds })
    }

    pub(crate) async fn create(
        &self,
        volume: &VolumeName,
        identity: Identity,
        replica: ReplicaId,
        members: &[ReplicaId],
    ) -> Result<()> {
        check_volume_size(identity.size_bytes)?;
        let members = Members::try_from(members).ok().filter(|members| members.contains(&replica));
        let record = Record::new(
            identity.id,
            replica,
            Geometry::standard(identity.size_bytes),
            members.context("a bad member list")?,
        );
        let open = self.open.lock().await;
        ensure!(!open.contains_key(volume), "the replica already holds a volume named {volume}");
        let (directory, name) = (self.directory.clone(), volume.clone());
        off_thread(move || directory.create(name.as_str(), record)).await?;
        info!(
            "{}: created volume {volume} of {}",
            self.directory.path().display(),
            Size(identity.size_bytes)
        );
        Ok(())
    }
}

/// Opens the image on its core, unless it is open. This is never cancelled halfway, which would
/// leave a replica marked as in use and not stopped cleanly.
pub(crate) async fn open_image(
    node: &Rc<Node>,
    host: usize,
    volume: &VolumeName,
    wanted: Identity,
) -> Result<Rc<Image>> {
    let (node, volume) = (node.clone(), volume.clone());
    let opening = tokio::task::spawn_local(async move {
        let host = &node.hosts[host];
        let mut open = host.open.lock().await;
        if let Some(image) = open.get(&volume) {
            return check_identity(&volume, image.identity, wanted).map(|()| image.clone());
        }
        let image = attach(&node, host, &volume, wanted).await?;
        open.insert(volume, image.clone());
        Ok(image)
    });
    opening.await?
}

fn check_identity(volume: &VolumeName, held: Identity, wanted: Identity) -> Result<()> {
    ensure!(
        (held.id, held.size_bytes) == (wanted.id, wanted.size_bytes),
        "wrong volume: the replica's {volume} is {} ({}), but the relay's is {} ({}); it is left as \
         it is, so correct the replica's address or directory",
        held.id,
        Size(held.size_bytes),
        wanted.id,
        Size(wanted.size_bytes)
    );
    Ok(())
}

async fn attach(
    node: &Node,
    host: &Host,
    volume: &VolumeName,
    identity: Identity,
) -> Result<Rc<Image>> {
    let dir = host.directory.path();
    let (Holding::Volume(record) | Holding::Unused(record)) = host.inspect(volume).await? else {
        bail!(
            "wrong volume: {} holds none named {volume}, though the relay knows it as {}; is the \
             disk mounted? A blank directory never stands in for a member",
            dir.display(),
            identity.id
        );
    };
    check_identity(volume, Identity::of(&record), identity)?;
    ensure!(
        node.images.borrow().len() < VOLUMES_MAX,
        "the process keeps {VOLUMES_MAX} images already"
    );

    let core = node.core_of(volume);
    let (arena, owner) = node.new_pool(core)?;
    let relayed = node.volumes.iter().filter(|relayed| relayed.config.name == *volume);
    let memory =
        relayed.map(|relayed| relayed.memory.clone()).chain([arena.region().clone()]).collect();
    let settings = OpenSettings {
        kind: node.config.store.0,
        limits: DirtyLimits { max_bytes: node.config.max_dirty.0, quiet: QUIET_BEFORE_CLEAN },
        memory,
        waker: node.cores[core].poller().waker().clone(),
    };
    let (directory, name) = (host.directory.clone(), volume.clone());
    let opened = off_thread(move || directory.open(name.as_str(), settings)).await?;

    let key = ReplicaKey(node.images.borrow().len());
    let path = dir.join(format!("{volume}.img")).display().to_string();
    let image = Rc::new(Image {
        key,
        volume: volume.clone(),
        path,
        core,
        store: opened.kind(),
        identity,
        replica: record.replica,
        owner,
    });
    node.images.borrow_mut().push(image.clone());
    node.send(core, Command::AddReplica { key, volume: Box::new(opened), arena }).await;
    Ok(image)
}

pub(crate) async fn listen(node: Rc<Node>, host: usize, listener: Listener) -> Result<()> {
    peers::listen(node, listener, async move |node, request| welcome(node, host, request).await)
        .await
}

async fn welcome(node: &Rc<Node>, host: usize, request: ConnectRequest) -> Result<()> {
    match grant(node, host, &request).await {
        Ok(Grant::Reply(reply)) => Ok(request.answer(&reply).await?),
        Ok(Grant::Session(image)) => {
            let reply = serde_json::to_vec(&Opened {
                replica: image.replica,
                store: image.store.name().into(),
            })?;
            let connection = request.accept(&reply, &image.owner).await?;
            node.send(image.core, Command::AddSession { replica: image.key, connection }).await;
            Ok(())
        }
        Err(error) => peers::refuse(request, error).await,
    }
}

enum Grant {
    Reply(Vec<u8>),
    Session(Rc<Image>),
}

async fn grant(node: &Rc<Node>, host: usize, request: &ConnectRequest) -> Result<Grant> {
    let Greeting { volume, wish, .. } = Greeting::decode(request.body())?;
    match wish {
        Wish::Inquire { takeover, may_create } => {
            let survey = node.hosts[host].survey(&volume, takeover).await?;
            if survey.holds.is_none() && !may_create {
                node.throttle
                    .warn(format!("wrong volume: a relay asked for {volume}, which is not here"));
            }
            Ok(Grant::Reply(serde_json::to_vec(&survey)?))
        }
        Wish::Create { identity, replica, members } => {
            node.hosts[host].create(&volume, identity, replica, &members).await?;
            Ok(Grant::Reply(Vec::new()))
        }
        Wish::Open { identity } => {
            open_image(node, host, &volume, identity).await.map(Grant::Session)
        }
    }
}
