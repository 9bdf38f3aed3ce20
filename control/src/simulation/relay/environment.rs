//! Gives the catalogue's procedures the models of etcd and the replicas.

use std::cell::Ref;

use anyhow::{Context, Result};
use tercet_protocol::{ClusterId, RunId, VolumeId};

use super::Relay;
use crate::catalog::{Catalog, Environment, VolumeRecord};
use crate::config::{ReplicaAddress, VolumeName};
use crate::rpc::ReplicaRequest;
use crate::support::refusal::require;

impl Environment for Relay {
    fn catalog(&self) -> Ref<'_, Catalog> {
        self.catalog.borrow()
    }

    fn run(&self) -> RunId {
        self.run
    }

    fn is_running(&self, run: RunId) -> bool {
        self.snapshot.borrow().relay(run).is_some()
    }

    fn random_id(&self) -> Result<[u8; 16]> {
        Ok(self.world.id())
    }

    fn unix_ms(&self) -> u64 {
        self.world.now().as_millis() as u64
    }

    async fn swap(&self, old: Option<&VolumeRecord>, new: Option<VolumeRecord>) -> Result<bool> {
        if old.is_none() {
            self.until_settled().await?;
        }
        let removed = old.filter(|_| new.is_none()).map(|old| old.id);
        let is_done = if removed.is_some_and(|id| self.snapshot.borrow().volume(id).is_none()) {
            self.connection.get().context("etcd is away")?;
            true
        } else {
            let swap = self.snapshot.borrow().swap(&self.catalog(), old, new);
            self.commit(swap).await?
        };
        // The record may be back by now.
        if let Some(id) =
            removed.filter(|&id| is_done && self.snapshot.borrow().volume(id).is_none())
        {
            self.catalog.borrow_mut().forget(id);
            self.note_change(id);
        }
        Ok(is_done)
    }

    fn forget(&self, id: VolumeId) {
        self.world.reach("stale record forgotten");
        self.catalog.borrow_mut().forget(id);
        self.note_change(id);
    }

    async fn adopt_cluster(&self, cluster: ClusterId) -> Result<ClusterId> {
        loop {
            self.until_settled().await?;
            if let Some(id) = self.snapshot.borrow().cluster().and_then(|cluster| cluster.id) {
                return Ok(id);
            }
            let id = self.catalog().cluster.unwrap_or(cluster);
            let adoption = self.snapshot.borrow().set_cluster(id);
            self.commit(adoption).await?;
        }
    }

    async fn ask(
        &self,
        address: &ReplicaAddress,
        volume: &VolumeName,
        request: ReplicaRequest,
    ) -> Result<Vec<u8>> {
        let host = self.world.host_at(address);
        let has_arrived = self.world.travel().await && self.reaches(host);
        require!(has_arrived, ReplicaUnreachable, "the request is lost");
        let reply = self.world.answer(host, volume, request);
        require!(self.world.travel().await, ReplicaUnreachable, "the reply is lost");
        reply
    }
}
