//! One term of this process as the relay of one volume.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use tercet_engine::{Command, RelayKey, VolumeCommand, VolumeCounters};
use tercet_fabric::{EndpointContext, ZeroCopyPool};
use tercet_memory::Region;
use tercet_protocol::{MemberError, RelayStatus, ReplicaState, ReplicaStatus, VolumeState};
use tokio::sync::{Mutex, oneshot};

use crate::catalogue::Publish;
use crate::config::{Rate, ReplicaAddress, VolumeConfig, VolumeName, ZERO_COPY_CLIENTS};
use crate::greeting::Identity;
use crate::integrity::BadBlocks;
use crate::journal::Entry;
use crate::known::Known;
use crate::links::Link;
use crate::node::Node;
use crate::scrub::Scrub;
use crate::status::Samples;
use crate::verify::Findings;
use crate::waiting::Waiters;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Life {
    /// Being created or looked for.
    Starting,
    OnCore,
    /// Its clients finish, and no more are let in.
    Retiring,
    Over,
}

pub(crate) struct Volume {
    pub key: RelayKey,
    /// With the replicas that it started with.
    pub config: VolumeConfig,
    pub core: usize,
    pub memory: Arc<Region>,
    pub owner: Rc<EndpointContext>,
    pub counters: Arc<VolumeCounters>,
    pub slowest: Samples,
    /// In the order given.
    pub links: RefCell<Vec<Rc<Link>>>,
    pub life: Cell<Life>,
    /// Why it is not on its core yet.
    pub obstacle: RefCell<Option<String>>,
    /// The core's last word.
    pub status: RefCell<Option<RelayStatus>>,
    /// How many it has given.
    pub reports: Cell<u64>,
    pub since: Cell<SystemTime>,
    /// What it has found or created. A retry must not create another, since etcd may know this one.
    pub found: Cell<Option<Identity>>,
    pub has_served: Cell<bool>,
    pub is_logged_as_out: Cell<bool>,
    /// It serves, and the replicas that were right behind the majority have joined too.
    pub has_started: Cell<bool>,
    pub repair_rate: Cell<Rate>,
    pub clients: Cell<usize>,
    /// Held for each pass over its data, since the core runs one at a time.
    pub verifying: Mutex<()>,
    /// A `verify` runs, or waits for a scrub to give way.
    pub is_verify_wanted: Cell<bool>,
    /// Of the `verify` that is under way.
    pub findings: RefCell<Option<Findings>>,
    /// Set when a pass has reached the end: the chunks that it compared without some member.
    pub pass_result: Cell<Option<u64>>,
    pub scrub: Scrub,
    pub bad_blocks: BadBlocks,
    /// The core has been told of the damage that an earlier term found.
    pub has_recalled_damage: Cell<bool>,
    /// Held for each step of a change of members, of size or of existence.
    pub changing: Mutex<()>,
    /// Held while what is known of it is being changed.
    pub amending: Mutex<()>,
    pub waiters: Waiters,
    landings: RefCell<Vec<Weak<ZeroCopyPool>>>,
    orders: RefCell<HashMap<u64, oneshot::Sender<Result<(), MemberError>>>>,
}

impl Volume {
    pub(crate) fn new(
        key: RelayKey,
        config: VolumeConfig,
        core: usize,
        memory: Arc<Region>,
        owner: Rc<EndpointContext>,
        scrub: Scrub,
    ) -> Self {
        Self {
            key,
            repair_rate: Cell::new(config.repair_rate),
            config,
            core,
            memory,
            owner,
            counters: Arc::default(),
            slowest: Samples::default(),
            links: RefCell::default(),
            life: Cell::new(Life::Starting),
            obstacle: RefCell::default(),
            status: RefCell::default(),
            reports: Cell::new(0),
            since: Cell::new(SystemTime::now()),
            found: Cell::new(None),
            has_served: Cell::new(false),
            is_logged_as_out: Cell::new(true),
            has_started: Cell::new(false),
            clients: Cell::new(0),
            verifying: Mutex::default(),
            is_verify_wanted: Cell::new(false),
            findings: RefCell::default(),
            pass_result: Cell::new(None),
            scrub,
            bad_blocks: BadBlocks::default(),
            has_recalled_damage: Cell::new(false),
            changing: Mutex::default(),
            amending: Mutex::default(),
            waiters: Waiters::default(),
            landings: RefCell::default(),
            orders: RefCell::default(),
        }
    }

    pub(crate) fn name(&self) -> &VolumeName {
        &self.config.name
    }

    pub(crate) fn links(&self) -> Vec<Rc<Link>> {
        self.links.borrow().clone()
    }

    pub(crate) fn link_in(&self, slot: usize) -> Option<Rc<Link>> {
        self.links.borrow().iter().find(|link| link.slot == slot).cloned()
    }

    pub(crate) fn link_at(&self, address: &ReplicaAddress) -> Option<Rc<Link>> {
        self.links
            .borrow()
            .iter()
            .find(|link| link.address.absolute() == address.absolute())
            .cloned()
    }

    pub(crate) fn take_zero_copy_pool(&self) -> Option<Arc<ZeroCopyPool>> {
        let mut taken = self.landings.borrow_mut();
        taken.retain(|landing| landing.strong_count() > 0);
        let landing = (taken.len() < ZERO_COPY_CLIENTS)
            .then(|| Arc::new(ZeroCopyPool(self.memory.clone())))?;
        taken.push(Arc::downgrade(&landing));
        Some(landing)
    }

    pub(crate) fn is_in(&self, state: VolumeState) -> bool {
        self.status.borrow().as_ref().is_some_and(|status| status.state == state)
    }

    pub(crate) fn reported<T>(&self, look: impl FnOnce(&RelayStatus) -> T) -> Option<T> {
        self.status.borrow().as_ref().map(look)
    }

    pub(crate) fn report_of(&self, link: &Link) -> Option<ReplicaStatus> {
        self.reported(|status| status.replicas.get(link.slot).cloned()).flatten()
    }

    pub(crate) fn replica_state(&self, link: &Link) -> ReplicaState {
        let state = self.reported(|status| Some(status.replicas.get(link.slot)?.state)).flatten();
        let is_waiting = self.life.get() == Life::Starting && link.is_surveyed.get();
        let state = state.or(is_waiting.then_some(ReplicaState::Stale));
        state.filter(|_| !link.is_unreachable.get()).unwrap_or(ReplicaState::Down)
    }

    pub(crate) fn is_current_member(&self, link: &Link) -> bool {
        self.replica_state(link) == ReplicaState::Current
            && self.report_of(link).is_some_and(|replica| replica.is_member)
    }

    /// With the size that replicas need room for.
    pub(crate) fn identity(&self, node: &Node) -> Option<Identity> {
        let identity = node.ledger.look(self.name(), |known| known?.identity)?;
        let size_bytes = self.reported(|status| status.wanted_bytes).unwrap_or(identity.size_bytes);
        Some(Identity { size_bytes, ..identity })
    }

    /// What this term has last stored, whatever etcd has since been told by others.
    pub(crate) fn known(&self, node: &Node) -> Known {
        node.ledger.look(self.name(), |known| known.cloned().unwrap_or_default())
    }

    pub(crate) async fn amend(
        &self,
        node: &Node,
        publish: Publish,
        change: impl FnOnce(&mut Known),
    ) -> Result<()> {
        let _amending = self.amending.lock().await;
        ensure!(self.life.get() <= Life::OnCore, "this relay no longer serves {}", self.name());
        let mut known = self.known(node);
        change(&mut known);
        node.remember(self.name(), known, publish).await
    }

    /// For commands, which a relay that may have been replaced must not carry out.
    pub(crate) fn check_serving(&self) -> Result<()> {
        if self.life.get() == Life::OnCore && self.is_in(VolumeState::Serving) {
            return Ok(());
        }
        let reason = self.reported(|status| status.reason.clone()).flatten();
        bail!(
            "{} is not serving: {}",
            self.name(),
            reason.as_deref().unwrap_or("it is starting or stopping")
        )
    }

    /// The outer error says that the volume has left its core.
    pub(crate) async fn order(
        &self,
        node: &Node,
        order: VolumeCommand,
    ) -> Result<Result<(), MemberError>> {
        let (number, (answer, answered)) = (node.next_number() as u64, oneshot::channel());
        self.orders.borrow_mut().insert(number, answer);
        node.send(self.core, Command::ForVolume { relay: self.key, number, command: order }).await;
        tokio::select! {
            result = answered => result.ok(),
            () = node.until(|| self.life.get() != Life::OnCore || node.is_stopping.get()) => None,
        }
        .with_context(|| format!("this relay does not serve {} any more, or yet", self.name()))
    }

    pub(crate) fn take_answer(&self, number: u64, result: Result<(), MemberError>) {
        if let Some(answer) = self.orders.borrow_mut().remove(&number) {
            _ = answer.send(result);
        }
    }

    pub(crate) fn record(
        &self,
        node: &Node,
        replica: Option<&ReplicaAddress>,
        event: &str,
        cause: Option<String>,
    ) {
        node.journal.record(self.entry(replica, event, cause));
    }

    pub(crate) fn entry(
        &self,
        replica: Option<&ReplicaAddress>,
        event: &str,
        cause: Option<String>,
    ) -> Entry {
        Entry {
            volume: Some(self.name().to_string()),
            replica: replica.map(ToString::to_string),
            event: event.into(),
            cause,
            epoch: self.reported(|status| status.epoch.0),
        }
    }

    /// For a condition on this term alone. Other volumes' changes do not wake it.
    pub(crate) async fn until(&self, holds: impl FnMut() -> bool) {
        self.waiters.until(holds).await;
    }

    /// Runs a task for as long as this term lasts. Its error stops the process.
    pub(crate) fn spawn(
        self: &Rc<Self>,
        node: &Rc<Node>,
        task: impl Future<Output = Result<()>> + 'static,
    ) {
        let volume = self.clone();
        node.spawn(async move {
            tokio::select! {
                biased;
                () = volume.until(|| volume.life.get() == Life::Over) => Ok(()),
                result = task => result.with_context(|| format!("volume {}", volume.name())),
            }
        });
    }
}
