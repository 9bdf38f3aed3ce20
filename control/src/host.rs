//! The replica role: a directory of images, and what relays may ask of it.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tercet_engine::Command;
use tercet_fabric::{ConnectRequest, Listener};
use tercet_protocol::{Geometry, Members, Record, ReplicaId, RunId, VolumeId};
use tercet_store::{Directory, Holding};
use tokio::sync::Mutex;
use tracing::info;

use crate::config::{Size, VolumeName, check_volume_size};
use crate::greeting::{Greeting, Identity, Opened, Survey, Wish};
use crate::images::{Image, close_image, open_image};
use crate::journal::Entry;
use crate::node::{Node, off_thread, random_id};
use crate::peers;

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

    pub(crate) async fn inspect(&self, volume: &VolumeName) -> Result<Holding> {
        let (directory, volume) = (self.directory.clone(), volume.clone());
        Ok(off_thread(move || directory.inspect(volume.as_str())).await?)
    }

    async fn survey(&self, volume: &VolumeName, takeover: bool) -> Result<Survey> {
        let open = self.open.lock().await;
        let record = match self.inspect(volume).await? {
            Holding::Volume(record) => Some(record),
            Holding::Unused(record) if open.contains_key(volume) => Some(record),
            Holding::Nothing if open.contains_key(volume) => {
                bail!(
                    "the files of {volume} were removed while this replica had them open; restart it"
                )
            }
            Holding::Nothing | Holding::Unused(_) => None,
        };
        let holds = record.as_ref().map(Identity::of);
        if let Some(Identity { id, .. }) = holds.filter(|_| !takeover) {
            bail!(
                "wrong volume: the replica already holds a volume named {volume} ({id}), which the \
                 relay's directory does not know; --takeover serves it, and fences its old relay"
            );
        }
        Ok(Survey { host: self.id, holds, replica: record.map(|record| record.replica) })
    }

    async fn create(
        &self,
        volume: &VolumeName,
        identity: Identity,
        replica: ReplicaId,
        members: &[ReplicaId],
    ) -> Result<()> {
        check_volume_size(identity.size_bytes)?;
        let members = Members::try_from(members)
            .ok()
            .filter(|members| members.is_empty() || members.contains(&replica));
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

/// Leaves alone any other volume of that name.
async fn delete(node: &Node, host: &Host, volume: &VolumeName, id: VolumeId) -> Result<()> {
    let open = loop {
        let open = host.open.lock().await;
        match open.get(volume).map(|image| image.id) {
            None => break open,
            Some(held) if held != id => return Ok(()),
            Some(_) => drop(open),
        }
        close_image(node, host, volume).await;
    };
    let (directory, name) = (host.directory.clone(), volume.clone());
    off_thread(move || directory.delete(name.as_str(), id)).await?;
    drop(open);
    let dir = host.directory.path().display().to_string();
    info!("{dir}: deleted volume {volume}");
    let volume = Some(volume.to_string());
    node.journal.record(Entry {
        volume,
        replica: Some(dir),
        event: "deleted".into(),
        ..Entry::default()
    });
    Ok(())
}

/// Returns the reply. `Open` gets no connection from this.
pub(crate) async fn fulfil(
    node: &Rc<Node>,
    host: &Rc<Host>,
    volume: &VolumeName,
    wish: Wish,
) -> Result<Vec<u8>> {
    match wish {
        Wish::Inquire { takeover, may_create } => {
            let survey = host.survey(volume, takeover).await?;
            if survey.holds.is_none() && !may_create {
                node.throttle
                    .warn(format!("wrong volume: a relay asked for {volume}, which is not here"));
            }
            return Ok(serde_json::to_vec(&survey)?);
        }
        Wish::Create { identity, replica, members } => {
            host.create(volume, identity, replica, &members).await?
        }
        Wish::Open { identity, .. } | Wish::MakeRoom { identity } => {
            _ = open_image(node, host, volume, identity).await?
        }
        Wish::Delete { id } => delete(node, host, volume, id).await?,
    }
    Ok(Vec::new())
}

pub(crate) async fn listen(node: Rc<Node>, index: usize, listener: Listener) -> Result<()> {
    peers::listen(node, listener, async move |node, request| {
        welcome(node, &node.listening_hosts[index], request).await
    })
    .await
}

async fn welcome(node: &Rc<Node>, host: &Rc<Host>, request: ConnectRequest) -> Result<()> {
    match grant(node, host, &request).await {
        Ok(Grant::Reply(reply)) => Ok(request.answer(&reply).await?),
        Ok(Grant::Session(image)) => {
            let connection = request.accept(&opened(&image, None)?, &image.owner).await?;
            node.send(image.core, Command::AddSession { replica: image.key, connection }).await;
            Ok(())
        }
        Err(error) => peers::refuse(request, error).await,
    }
}

fn opened(image: &Image, local_key: Option<usize>) -> Result<Vec<u8>> {
    let (replica, store) = (image.replica, image.store.name().into());
    Ok(serde_json::to_vec(&Opened { replica, store, local_key })?)
}

enum Grant {
    Reply(Vec<u8>),
    Session(Rc<Image>),
}

async fn grant(node: &Rc<Node>, host: &Rc<Host>, request: &ConnectRequest) -> Result<Grant> {
    let Greeting { volume, wish, .. } = Greeting::decode(request.body())?;
    match wish {
        Wish::Open { identity, process } => {
            let image = open_image(node, host, &volume, identity).await?;
            Ok(if process == node.id {
                Grant::Reply(opened(&image, Some(image.key.0))?)
            } else {
                Grant::Session(image)
            })
        }
        wish => fulfil(node, host, &volume, wish).await.map(Grant::Reply),
    }
}
