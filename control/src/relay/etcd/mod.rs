//! A relay among others that share an etcd: its copy of the keys, and its changes to them.

mod elections;
mod handover;
mod passing;
mod session;

use std::cell::{Cell, Ref, RefCell};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_frontend::nvme::Port;
use tercet_protocol::{ClusterId, RunId, VolumeId};
use tokio::time::timeout;

use super::Relay;
use crate::catalog::VolumeRecord;
use crate::config::Config;
use crate::election::{Memory, NvmePorts, SETTLING_TIME, Service, Snapshot, Transaction, hash_of};
use crate::etcd::{Connection, TIMEOUT};
use crate::placement::admit;
use crate::status::{ClusterView, EtcdStatus};
use crate::support::random_id;
use crate::support::refusal::{refusal, require};
pub(super) use session::run;

/// After a transaction has failed, how long its cause may take to show in the snapshot.
const CONFLICT_PAUSE: Duration = Duration::from_millis(250);
/// Every change wakes each transaction that is under way, so thousands must wait their turns.
const SWAPS_AT_ONCE: usize = 128;

pub(super) struct Etcd {
    /// This process, to the other relays. To them, a restart is a new relay.
    pub run: RunId,
    pub name: String,
    /// What this relay tells the others of its NVMe listeners.
    nvme_ports: RefCell<NvmePorts>,
    /// What etcd last said.
    snapshot: RefCell<Snapshot>,
    connection: RefCell<Option<Connection>>,
    /// Why there is no connection.
    outage: RefCell<Option<String>>,
    /// The relay has heard from etcd, or has stopped waiting to.
    has_looked: Cell<bool>,
    has_resigned: Cell<bool>,
    memory: RefCell<Memory>,
    elections: elections::State,
    /// Held for each new record, by the hash of its name. Of two that share it, one would start again.
    inserting: [tokio::sync::Mutex<()>; 256],
    swapping: tokio::sync::Semaphore,
}

impl Relay {
    /// Call before the relay starts. The others learn of the listeners when it joins them.
    pub(crate) fn announce_nvme_listeners(&self, listeners: &[Port]) -> Result<()> {
        if let Some(etcd) = &self.etcd {
            let allow = self.runtime.config.allow.iter().map(|network| network.0).collect();
            etcd.nvme_ports.replace(NvmePorts::find(listeners, allow)?);
        }
        Ok(())
    }

    /// The port that `host` has reached, and then one of each other relay that etcd last knew to run.
    pub(crate) fn nvme_ports_for(&self, asked: Port, host: IpAddr) -> Vec<Port> {
        let Some(etcd) = &self.etcd else { return vec![asked] };
        let (snapshot, own) = (etcd.snapshot(), etcd.nvme_ports.borrow());
        let others = snapshot.relays().filter(|&(run, _)| run != etcd.run);
        let ports = others.filter_map(|(_, relay)| relay.nvme.nearest(&own, asked, host));
        let mut ports: Vec<_> = ports.chain([asked]).collect();
        ports.sort_by_key(|port| (*port != asked, port.address));
        // A relay that has restarted is there twice, until its old lease runs out.
        ports.dedup();
        ports
    }
}

impl Etcd {
    pub(super) fn new(config: &Config) -> Result<Self> {
        Ok(Self {
            run: RunId(random_id()?),
            name: config.own_name()?,
            nvme_ports: RefCell::default(),
            snapshot: RefCell::default(),
            connection: RefCell::default(),
            outage: Some("it has not answered yet".into()).into(),
            has_looked: Cell::new(false),
            has_resigned: Cell::new(false),
            memory: RefCell::default(),
            elections: elections::State::default(),
            inserting: std::array::from_fn(|_| tokio::sync::Mutex::default()),
            swapping: tokio::sync::Semaphore::new(SWAPS_AT_ONCE),
        })
    }

    pub(super) fn status(&self) -> EtcdStatus {
        let mut relays: Vec<_> =
            self.snapshot.borrow().relays().map(|(_, relay)| relay.name.clone()).collect();
        relays.sort();
        let reason = self.outage.borrow().clone();
        EtcdStatus { connected: reason.is_none(), reason, relays }
    }

    pub(super) fn snapshot(&self) -> Ref<'_, Snapshot> {
        self.snapshot.borrow()
    }

    pub(super) fn is_connected(&self) -> bool {
        self.outage.borrow().is_none()
    }

    pub(super) fn has_looked(&self) -> bool {
        self.has_looked.get()
    }

    /// Whether a name that the catalogue lacks can be taken for free.
    pub(super) fn is_settled(&self) -> bool {
        self.connection.borrow().is_some() && !self.snapshot.borrow().is_settling()
    }

    pub(super) fn is_running(&self, run: RunId) -> bool {
        self.snapshot.borrow().relay(run).is_some()
    }

    /// The name of the other relay that serves the volume.
    pub(super) fn server_of(&self, id: VolumeId) -> Option<String> {
        let snapshot = self.snapshot.borrow();
        let owner = snapshot.owner(id).filter(|owner| owner.service == Service::Serving)?;
        (owner.relay != self.run).then(|| snapshot.name_of(owner.relay))
    }

    /// What another relay that has the volume last said of it. Nothing is known without etcd.
    pub(super) fn view_of(&self, id: VolumeId) -> Option<ClusterView> {
        self.snapshot
            .borrow()
            .owner(id)
            .filter(|owner| owner.relay != self.run && self.is_connected())?
            .view
            .clone()
    }

    pub(super) fn is_elected(&self, id: VolumeId) -> bool {
        self.snapshot.borrow().owner(id).is_some_and(|owner| owner.next_relay() == self.run)
    }

    pub(super) fn why_standby(&self, id: VolumeId) -> String {
        let snapshot = self.snapshot.borrow();
        match (snapshot.owner(id), &*self.outage.borrow()) {
            (Some(owner), _) if owner.relay != self.run => {
                let has = if owner.service == Service::Serving {
                    "serves it"
                } else {
                    "has it, but does not serve it at present"
                };
                format!("the relay {} {has}", snapshot.name_of(owner.relay))
            }
            (_, Some(outage)) => format!("no relay can be elected without etcd: {outage}"),
            _ if snapshot.volume(id).is_none() => {
                "etcd has lost it, and too few of its replicas have confirmed that it exists".into()
            }
            _ => "a relay is being elected".into(),
        }
    }

    fn connection(&self) -> Result<Connection> {
        self.connection.borrow().clone().ok_or_else(|| {
            let outage = self.outage.borrow();
            refusal!(
                EtcdUnavailable,
                "this needs etcd: {}",
                outage.as_deref().unwrap_or("it is being reconnected; try again")
            )
        })
    }

    pub(super) fn check_connected(&self) -> Result<()> {
        self.connection().map(drop)
    }

    /// Returns whether the transaction was carried out. If it was, the snapshot shows it. `None` stands
    /// for one that the snapshot itself rules out.
    pub(super) async fn commit(
        &self,
        relay: &Relay,
        transaction: Option<Transaction>,
    ) -> Result<bool> {
        let (connection, seen) = (self.connection()?, self.snapshot.borrow().revision);
        let Some(transaction) = transaction else { return Ok(false) };
        let failed = |error| {
            refusal!(
                EtcdUnavailable,
                "etcd has failed, and the change may or may not take effect: {error:#}"
            )
        };
        let revision = connection.commit(transaction).await.map_err(failed)?;
        let shown =
            relay.runtime.until(|| self.snapshot.borrow().revision >= revision.unwrap_or(seen + 1));
        match revision {
            Some(_) => {
                timeout(TIMEOUT, shown).await.context("its watch is behind").map_err(failed)?
            }
            None => _ = timeout(CONFLICT_PAUSE, shown).await,
        }
        Ok(revision.is_some())
    }

    pub(super) async fn until_settled(&self, relay: &Relay) -> Result<()> {
        _ = timeout(
            SETTLING_TIME + TIMEOUT,
            relay.runtime.until(|| self.is_settled() || !self.is_connected()),
        )
        .await;
        self.check_connected()?;
        require!(
            self.is_settled(),
            EtcdUnavailable,
            "etcd was found empty, and is being filled again; try again"
        );
        Ok(())
    }

    pub(super) async fn swap(
        &self,
        relay: &Relay,
        old: Option<&VolumeRecord>,
        new: Option<VolumeRecord>,
    ) -> Result<bool> {
        let _inserting = match old {
            Some(old) => {
                let can_read = self.snapshot.borrow().can_read(old.id);
                require!(
                    can_read,
                    StorageFailed,
                    "one of {}'s keys in etcd cannot be read; the relay's log names it",
                    old.name
                );
                None
            }
            None => {
                self.until_settled(relay).await?;
                let hash = new.as_ref().map_or(0, |new| hash_of(&new.name));
                Some(self.inserting[usize::from(hash)].lock().await)
            }
        };
        let _turn = self.swapping.acquire().await?;
        // etcd reports no change for the deletion of a key that it lacks.
        if let Some(old) =
            old.filter(|old| new.is_none() && self.snapshot.borrow().volume(old.id).is_none())
        {
            self.check_connected()?;
            relay.forget_volume(old.id);
            return Ok(true);
        }
        admit(&self.snapshot(), &relay.catalog.borrow(), old, new.as_ref())?;
        let removed = old.filter(|_| new.is_none()).map(|old| old.id);
        let swap = self.snapshot.borrow().swap(&relay.catalog.borrow(), old, new);
        let is_done = self.commit(relay, swap).await?;
        // Another relay may have written the record back meanwhile.
        let removed = removed.filter(|&id| is_done && self.snapshot.borrow().volume(id).is_none());
        removed.into_iter().for_each(|id| relay.forget_volume(id));
        Ok(is_done)
    }

    pub(super) async fn adopt_cluster(
        &self,
        relay: &Relay,
        cluster: ClusterId,
    ) -> Result<ClusterId> {
        loop {
            self.until_settled(relay).await?;
            if let Some(id) = self.snapshot.borrow().cluster().and_then(|cluster| cluster.id) {
                return Ok(id);
            }
            let adoption = self
                .snapshot
                .borrow()
                .set_cluster(relay.catalog.borrow().cluster.unwrap_or(cluster));
            self.commit(relay, adoption).await?;
        }
    }

    /// Frees this relay's volumes at once, and not when its lease runs out.
    pub(super) async fn resign(&self) {
        self.has_resigned.set(true);
        if let Ok(connection) = self.connection() {
            connection.revoke_lease().await;
        }
    }
}
