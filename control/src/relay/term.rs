//! One term of this process as the relay of one volume.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use tercet_engine::{Command, CommandError, RelayKey, VolumeCommand, VolumeCounters};
use tercet_fabric::EndpointContext;
use tercet_memory::Region;
use tercet_protocol::{
    MemberError, RelayStatus, ReplicaState, ReplicaStatus, VolumeId, VolumeState,
};
use tokio::sync::{Mutex, oneshot};

use super::access::Writers;
use super::changes::Changes;
use super::clients::Clients;
use super::integrity::BadBlocks;
use super::links::Link;
use super::scrub::Scrub;
use super::slowest::Samples;
use super::snapshots::SnapshotWork;
use super::transfer::Transfers;
use super::verify::Findings;
use crate::catalog::{Settings, VolumeRecord};
use crate::config::{Durability, Rate, ReplicaAddress, VolumeName};
use crate::log::Log;
use crate::log::events::Entry;
use crate::rpc::Identity;
use crate::runtime::{Caller, Runtime};
use crate::support::refusal::{ErrorCode, refusal, require};
use crate::support::waiting::Waiters;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Life {
    /// The directories of the volume's replicas are being locked.
    Starting,
    OnCore,
    /// The volume's clients finish, and no more are let in.
    Retiring,
    Over,
}

/// The front ends read a term through its methods. Only the relay's own modules change it.
pub(crate) struct Term {
    pub key: RelayKey,
    pub id: VolumeId,
    #[cfg_attr(not(feature = "verbs"), expect(dead_code, reason = "only NVMe over RDMA reads it"))]
    pub endpoint_context: EndpointContext,
    pub(super) runtime: Rc<Runtime>,
    pub(super) name: VolumeName,
    /// The settings that the term began with.
    pub(super) settings: Settings,
    record: RefCell<Rc<VolumeRecord>>,
    core: Rc<usize>,
    pub(super) memory: Arc<Region>,
    pub(super) counters: Arc<VolumeCounters>,
    pub(super) slowest: Samples,
    /// One for each of the record's addresses, in its order.
    pub(super) links: RefCell<Vec<Rc<Link>>>,
    pub(super) life: Cell<Life>,
    /// The core's last report.
    pub(super) status: RefCell<Option<RelayStatus>>,
    /// When the volume entered its present state.
    pub(super) since: Cell<SystemTime>,
    pub(super) has_served: Cell<bool>,
    pub(super) is_logged_as_out: Cell<bool>,
    /// The volume serves, and the replicas that were right behind the majority have joined too.
    pub(super) has_started: Cell<bool>,
    pub(super) repair_rate: Cell<Rate>,
    pub(super) clients: Clients,
    pub(super) writers: Writers,
    /// Held for each pass over the data, since the core runs one at a time.
    pub(super) verifying: Mutex<()>,
    /// A `verify` runs, or waits for a scrub to give way.
    pub(super) is_verify_wanted: Cell<bool>,
    /// What the `verify` that is under way has found.
    pub(super) findings: RefCell<Option<Findings>>,
    /// Set when a pass has reached the end: the chunks that it compared without some member.
    pub(super) pass_result: Cell<Option<u64>>,
    pub(super) scrub: Scrub,
    pub(super) snapshot_work: SnapshotWork,
    pub(super) transfers: Transfers,
    pub(super) bad_blocks: BadBlocks,
    /// The core has been told of the damage that an earlier term found.
    pub(super) has_recalled_damage: Cell<bool>,
    /// Held for each step of a change of members, of size or of existence.
    pub(super) changing: Mutex<()>,
    waiters: Waiters,
    /// With etcd, tells the election that the term has changed.
    changes: Option<Rc<Changes>>,
    /// The commands that the core has yet to answer, by their numbers.
    commands: RefCell<HashMap<u64, oneshot::Sender<Result<(), CommandError>>>>,
}

impl Term {
    pub(super) fn new(
        runtime: Rc<Runtime>,
        record: Rc<VolumeRecord>,
        core: Rc<usize>,
        memory: Arc<Region>,
        endpoint_context: EndpointContext,
        scrub: Scrub,
        changes: Option<Rc<Changes>>,
    ) -> Self {
        Self {
            key: RelayKey(runtime.next_number()),
            id: record.id,
            name: record.name.clone(),
            settings: record.settings.clone(),
            repair_rate: Cell::new(record.settings.repair_rate),
            record: record.into(),
            runtime,
            core,
            memory,
            endpoint_context,
            counters: Arc::default(),
            slowest: Samples::default(),
            links: RefCell::default(),
            life: Cell::new(Life::Starting),
            status: RefCell::default(),
            since: Cell::new(SystemTime::now()),
            has_served: Cell::new(false),
            is_logged_as_out: Cell::new(true),
            has_started: Cell::new(false),
            clients: Clients::default(),
            writers: Writers::default(),
            verifying: Mutex::default(),
            is_verify_wanted: Cell::new(false),
            findings: RefCell::default(),
            pass_result: Cell::new(None),
            scrub,
            snapshot_work: SnapshotWork::default(),
            transfers: Transfers::default(),
            bad_blocks: BadBlocks::default(),
            has_recalled_damage: Cell::new(false),
            changing: Mutex::default(),
            waiters: Waiters::default(),
            changes,
            commands: RefCell::default(),
        }
    }

    pub(crate) fn name(&self) -> &VolumeName {
        &self.name
    }

    pub(crate) fn core(&self) -> usize {
        *self.core
    }

    pub(crate) fn durability(&self) -> Durability {
        self.settings.durability
    }

    pub(crate) fn has_served(&self) -> bool {
        self.has_served.get()
    }

    pub(crate) fn has_started(&self) -> bool {
        self.has_started.get()
    }

    /// Whether the volume is this relay's, be that with a majority or waiting for one.
    pub(crate) fn is_held(&self) -> bool {
        self.life.get() == Life::OnCore && !self.is_in(VolumeState::Fenced)
    }

    pub(super) fn log(&self) -> &Log {
        &self.runtime.log
    }

    /// The volume's record, as the catalogue last had it.
    pub(super) fn record(&self) -> Rc<VolumeRecord> {
        self.record.borrow().clone()
    }

    pub(super) fn set_record(&self, record: Rc<VolumeRecord>) {
        self.record.replace(record);
        self.announce_change();
    }

    pub(super) fn set_life(&self, life: Life) {
        self.life.set(life);
        self.announce_change();
    }

    pub(super) fn links(&self) -> Vec<Rc<Link>> {
        self.links.borrow().clone()
    }

    pub(super) fn link_in(&self, slot: usize) -> Option<Rc<Link>> {
        self.links.borrow().iter().find(|link| link.slot == slot).cloned()
    }

    pub(super) fn link_at(&self, address: &ReplicaAddress) -> Option<Rc<Link>> {
        let address = address.absolute();
        self.links.borrow().iter().find(|link| link.absolute == address).cloned()
    }

    pub(crate) fn is_in(&self, state: VolumeState) -> bool {
        self.status.borrow().as_ref().is_some_and(|status| status.state == state)
    }

    /// Looks at the core's last report, if there is one.
    pub(crate) fn reported<T>(&self, look: impl FnOnce(&RelayStatus) -> T) -> Option<T> {
        self.status.borrow().as_ref().map(look)
    }

    pub(super) fn report_of(&self, link: &Link) -> Option<ReplicaStatus> {
        self.reported(|status| status.replicas.get(link.slot).cloned()).flatten()
    }

    pub(super) fn replica_state(&self, link: &Link) -> ReplicaState {
        let state = self.reported(|status| Some(status.replicas.get(link.slot)?.state)).flatten();
        state.filter(|_| !link.is_unreachable.get()).unwrap_or(ReplicaState::Down)
    }

    pub(super) fn is_current_member(&self, link: &Link) -> bool {
        self.replica_state(link) == ReplicaState::Current
            && self.report_of(link).is_some_and(|replica| replica.is_member)
    }

    /// The volume's id, with the size that replicas need room for.
    pub(super) fn identity(&self) -> Identity {
        let stored = self.record().identity();
        Identity {
            size_bytes: self.reported(|status| status.wanted_bytes).unwrap_or(stored.size_bytes),
            ..stored
        }
    }

    /// Fails unless the volume is being served. A relay that may have been replaced changes nothing.
    pub(super) fn check_serving(&self) -> Result<()> {
        if self.is_serving() {
            return Ok(());
        }
        let reason = self.reported(|status| status.reason.clone()).flatten();
        Err(refusal!(
            NotServing,
            "{} is not serving: {}",
            self.name,
            reason.as_deref().unwrap_or("it is starting or stopping")
        ))
    }

    pub(super) fn is_serving(&self) -> bool {
        self.life.get() == Life::OnCore && self.is_in(VolumeState::Serving)
    }

    /// Has the core carry out a command. The outer error says that the volume has left its core.
    pub(crate) async fn try_execute(
        &self,
        command: VolumeCommand,
    ) -> Result<Result<(), MemberError>> {
        Ok(self.ask_core(command).await?.map_err(|error| match error {
            CommandError::Members(error) => error,
            CommandError::Snapshots(_) | CommandError::Unconfirmed => MemberError::NotNow,
        }))
    }

    /// As [`try_execute`](Self::try_execute), with the core's own reason for a failure.
    pub(super) async fn ask_core(
        &self,
        command: VolumeCommand,
    ) -> Result<Result<(), CommandError>> {
        let (number, (answer, answered)) = (self.runtime.next_number() as u64, oneshot::channel());
        self.commands.borrow_mut().insert(number, answer);
        self.runtime
            .send(self.core(), Command::ForVolume { relay: self.key, number, command })
            .await;
        let result = tokio::select! {
            result = answered => result.ok(),
            () = self.until_or_stop(|| self.life.get() != Life::OnCore) => None,
        };
        result.ok_or_else(|| {
            refusal!(NotServing, "this relay does not serve {} any more, or yet", self.name)
        })
    }

    /// Has the core carry out a command, which it must not refuse.
    pub(super) async fn execute(&self, command: VolumeCommand) -> Result<()> {
        self.try_execute(command).await?.map_err(ErrorCode::Busy.wrap())
    }

    pub(super) fn take_answer(&self, number: u64, result: Result<(), CommandError>) {
        if let Some(answer) = self.commands.borrow_mut().remove(&number) {
            _ = answer.send(result);
        }
    }

    pub(super) fn record_event(
        &self,
        replica: Option<&ReplicaAddress>,
        event: &str,
        cause: Option<String>,
    ) {
        self.log().record(self.entry(replica, event, cause));
    }

    pub(super) fn entry(
        &self,
        replica: Option<&ReplicaAddress>,
        event: &str,
        cause: Option<String>,
    ) -> Entry {
        Entry {
            volume: Some(self.name.to_string()),
            replica: replica.map(ToString::to_string),
            event: event.into(),
            cause,
            epoch: self.reported(|status| status.epoch.0),
            by: None,
        }
    }

    /// Wakes the tasks of this term and of the process, but not those of other terms, which would make
    /// a start quadratic.
    pub(super) fn announce_change(&self) {
        self.waiters.announce();
        self.changes.iter().for_each(|changes| changes.note(self.id));
        self.runtime.announce_change();
    }

    /// Waits for a condition on this term alone.
    pub(super) async fn until(&self, holds: impl FnMut() -> bool) {
        self.waiters.until(holds).await;
    }

    /// Also ends when the process begins to stop.
    pub(super) async fn until_or_stop(&self, holds: impl FnMut() -> bool) {
        tokio::select! {
            () = self.until(holds) => {}
            () = self.runtime.until_stopping() => {}
        }
    }

    /// Lets a command's caller wait, for as long as this relay has the volume.
    pub(super) async fn wait(
        &self,
        caller: &Caller,
        mut awaited: impl FnMut() -> Option<String>,
    ) -> Result<()> {
        caller.wait(&self.runtime, || awaited().filter(|_| self.is_held())).await?;
        require!(
            awaited().is_none(),
            Interrupted,
            "another relay has taken {} over; see `tercet status` there",
            self.name
        );
        Ok(())
    }

    /// Runs a task for as long as this term lasts. Its error stops the process.
    pub(super) fn spawn(self: &Rc<Self>, task: impl Future<Output = Result<()>> + 'static) {
        let term = self.clone();
        self.runtime.spawn(async move {
            tokio::select! {
                biased;
                () = term.until(|| term.life.get() == Life::Over) => Ok(()),
                result = task => result.with_context(|| format!("volume {}", term.name)),
            }
        });
    }
}
