//! Gives the catalogue's procedures their store and their way to the replicas, and runs its upkeep.

use std::cell::Ref;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use futures_util::{StreamExt, stream};
use tercet_fabric::Address;
use tercet_protocol::{ClusterId, RunId, VolumeId};
use tracing::info;

use super::Relay;
use super::peers::Reached;
use crate::catalog::{self, Catalog, Entry, Environment, Unreachable, VolumeRecord};
use crate::config::{ReplicaAddress, VolumeName};
use crate::replica::Host;
use crate::rpc::ReplicaRequest;
use crate::support::refusal::ErrorCode;
use crate::support::{random_id, unix_ms};

/// How soon upkeep tries again what it could not finish.
const UPKEEP_RETRY: Duration = Duration::from_secs(1);
const UPKEEP_SPACING: Duration = Duration::from_millis(10);
const UPKEEP_AT_ONCE: usize = 16;

/// What a replica's address leads to.
pub(super) enum Peer {
    Local(Rc<Host>),
    Remote(Address),
    /// A directory that a command added, and why it cannot be locked.
    Unusable(String),
}

impl Relay {
    pub(super) async fn peer_at(&self, address: &ReplicaAddress) -> Result<Peer> {
        Ok(match address {
            ReplicaAddress::Local(dir) => Peer::Local(self.replicas.host_of(dir).await?),
            ReplicaAddress::Fabric(address) => self
                .replicas
                .host_at(address)
                .map_or_else(|| Peer::Remote(address.clone()), Peer::Local),
        })
    }

    /// Does what records still ask for: it removes and closes copies, undoes creations that were cut
    /// short, and gives etcd back the volumes that it has lost.
    pub(super) async fn keep_up(self: Rc<Self>) -> Result<()> {
        loop {
            let due = self.catalog.borrow().due_for_upkeep();
            let (relay, unreachable, is_idle) = (&self, &Unreachable::default(), due.is_empty());
            let step = async move |record: Rc<VolumeRecord>| {
                let is_creating =
                    relay.creating.borrow().get(&record.name) == Some(&Some(record.id));
                if let Err(error) =
                    catalog::upkeep(relay, record.id, is_creating, unreachable).await
                {
                    relay.runtime.log.warn(format!("{}: {error:#}", record.name));
                }
            };
            if self.etcd.is_none() || self.is_etcd_connected() {
                stream::iter(due).for_each_concurrent(UPKEEP_AT_ONCE, step).await;
            }
            tokio::select! {
                () = self.upkeep_due.notified() => tokio::time::sleep(UPKEEP_SPACING).await,
                () = tokio::time::sleep(UPKEEP_RETRY), if !is_idle => {}
            }
        }
    }

    pub(super) fn forget_volume(&self, id: VolumeId) {
        self.catalog.borrow_mut().forget(id);
        self.file.follow(&self.catalog.borrow(), &[id]);
        self.note_change(id);
    }

    /// The catalogue shows the change only once the file has it durably.
    async fn swap_in_file(
        self: Rc<Self>,
        old: Option<VolumeRecord>,
        new: Option<VolumeRecord>,
    ) -> Result<bool> {
        let id = old.as_ref().or(new.as_ref()).expect("a swap has a record").id;
        let is_saved = || self.file.entry(id) == self.catalog.borrow().entry(id).cloned();
        let before = self.file.entry(id);
        if before.as_ref().map(|entry| &*entry.record) != old.as_ref() {
            self.runtime.until(|| is_saved() || self.catalog.borrow().entry(id).is_none()).await;
            return Ok(false);
        }
        let generation = before.as_ref().and_then(|entry| entry.generation);
        let entry = new.map(|record| Entry { record: record.into(), generation, absence: None });
        self.file.set_entry(id, entry.clone());
        let saved = self.file.save().await;
        match entry {
            _ if saved.is_err() => self.file.set_entry(id, before),
            Some(entry) => self.catalog.borrow_mut().set(entry),
            None => self.catalog.borrow_mut().forget(id),
        }
        self.note_change(id);
        saved.map(|()| true).map_err(ErrorCode::StorageFailed.wrap())
    }
}

impl Environment for Rc<Relay> {
    fn catalog(&self) -> Ref<'_, Catalog> {
        self.catalog.borrow()
    }

    fn run(&self) -> RunId {
        self.etcd.as_ref().map_or(self.runtime.id, |etcd| etcd.run)
    }

    fn is_running(&self, run: RunId) -> bool {
        self.etcd.as_ref().is_some_and(|etcd| etcd.is_running(run))
    }

    fn random_id(&self) -> Result<[u8; 16]> {
        random_id()
    }

    fn unix_ms(&self) -> u64 {
        unix_ms(SystemTime::now())
    }

    async fn swap(&self, old: Option<&VolumeRecord>, new: Option<VolumeRecord>) -> Result<bool> {
        match &self.etcd {
            Some(etcd) => etcd.swap(self, old, new).await,
            // A caller that is cancelled must not leave the file and the catalogue apart.
            None => tokio::task::spawn_local(self.clone().swap_in_file(old.cloned(), new)).await?,
        }
    }

    fn forget(&self, id: VolumeId) {
        if let Some(record) = self.catalog.borrow().get(id) {
            info!(
                "{}: neither etcd nor its replicas have it, so it counts as deleted",
                record.name
            );
        }
        self.forget_volume(id);
    }

    async fn adopt_cluster(&self, cluster: ClusterId) -> Result<ClusterId> {
        if let Some(etcd) = &self.etcd {
            return etcd.adopt_cluster(self, cluster).await;
        }
        // The record that follows is saved with it.
        let cluster = *self.catalog.borrow_mut().cluster.get_or_insert(cluster);
        self.file.set_cluster(cluster);
        Ok(cluster)
    }

    async fn ask(
        &self,
        address: &ReplicaAddress,
        volume: &VolumeName,
        request: ReplicaRequest,
    ) -> Result<Vec<u8>> {
        let refused = ErrorCode::ReplicaRefused.wrap();
        let host = match self.peer_at(&self.spelling_of(volume, address)).await.map_err(&refused)? {
            Peer::Local(host) => host,
            Peer::Unusable(reason) => return Err(refused(anyhow!(reason))),
            Peer::Remote(address) => match self.any_dialer(&address).fresh_outcome().await? {
                Reached::Own(host) => host,
                Reached::Remote(connection) => {
                    return Ok(connection.ask(&self.runtime, volume, request).await?.0.into());
                }
            },
        };
        self.replicas.handle(&host, volume, request).await.map_err(refused)
    }
}
