//! One run of a relay. It drives the real catalogue and election as `crate::relay` does.

mod environment;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::{join_all, select, try_join_all};
use tercet_protocol::{RunId, VolumeId};

use super::{SIZE, TICK, World};
use crate::catalog::{self, Catalog, Entry, Environment, Origin, Seeded};
use crate::config::{VolumeConfig, VolumeName};
use crate::election::{
    self, Action, Key, Lease, Memory, RunningRelay, SETTLING_TIME, Situation, Snapshot, TermState,
    Transaction, Value,
};
use crate::support::refusal::require;

const TIMEOUT: Duration = Duration::from_secs(5);
const FRESH_FOR: Duration = Duration::from_secs(5);

/// What outlives a run.
#[derive(Clone, Default)]
pub(super) struct Directory {
    catalog: Catalog,
    has_applied_config: bool,
}

#[derive(Default)]
pub(super) struct Relay {
    pub world: Rc<World>,
    pub run: RunId,
    name: String,
    pub catalog: RefCell<Catalog>,
    pub terms: RefCell<BTreeMap<VolumeId, TermState>>,
    pub stalled_until: Cell<Duration>,
    /// Until this time, the hosts in this bit set do not answer.
    pub partition: Cell<(Duration, u8)>,
    epochs: RefCell<BTreeMap<VolumeId, u64>>,
    has_applied_config: Cell<bool>,
    snapshot: RefCell<Snapshot>,
    memory: RefCell<Memory>,
    /// The incarnation of etcd that the relay has joined.
    connection: Cell<Option<u32>>,
    creating: RefCell<BTreeMap<VolumeName, Option<VolumeId>>>,
    probes_due: RefCell<BTreeSet<VolumeId>>,
    /// The volumes that are due for a decision, and whether all are.
    changed: RefCell<BTreeSet<VolumeId>>,
    has_all_changed: Cell<bool>,
    /// Until then, its snapshot is fresh enough to take over by.
    fresh_until: Cell<Duration>,
}

impl Relay {
    pub(super) fn new(world: Rc<World>, name: String, directory: Directory) -> Self {
        let mut catalog = Catalog::default();
        catalog.cluster = directory.catalog.cluster;
        for entry in directory.catalog.entries() {
            catalog.set(Entry { absence: None, ..entry.clone() });
        }
        let (run, has_applied_config) = (RunId(world.id()), directory.has_applied_config.into());
        Self { world, run, name, catalog: catalog.into(), has_applied_config, ..Self::default() }
    }

    pub(super) fn directory(&self) -> Directory {
        let catalog = self.catalog().clone();
        Directory { catalog, has_applied_config: self.has_applied_config.get() }
    }

    fn reaches(&self, host: usize) -> bool {
        let (until, hosts) = self.partition.get();
        until <= self.world.now() || hosts & (1 << host) == 0
    }

    fn is_settled(&self) -> bool {
        self.connection.get().is_some() && !self.snapshot.borrow().is_settling()
    }

    async fn until_settled(&self) -> Result<()> {
        self.world.until(SETTLING_TIME + TIMEOUT, || self.is_settled()).await;
        require!(self.is_settled(), EtcdUnavailable, "etcd is away or settling");
        Ok(())
    }

    async fn send(&self, incarnation: u32, change: Transaction) -> Result<Option<i64>> {
        let world = &self.world;
        ensure!(world.travel().await, "the request is lost");
        ensure!(world.etcd.borrow().incarnation == incarnation, "the connection is broken");
        let outcome = world.etcd.borrow_mut().commit(change.clone(), world.now());
        let revision = outcome.map_err(|()| anyhow!("the lease has ended"))?;
        match revision {
            Some(_) => world.note_commit(self.run, &change),
            None => world.reach("conflict"),
        }
        ensure!(world.travel().await, "the reply is lost");
        Ok(revision)
    }

    async fn commit(&self, change: Option<Transaction>) -> Result<bool> {
        let incarnation = self.connection.get().context("etcd is away")?;
        let (Some(change), seen) = (change, self.snapshot.borrow().revision) else {
            return Ok(false);
        };
        let revision = self.send(incarnation, change).await?;
        let is_shown = || self.snapshot.borrow().revision >= revision.unwrap_or(seen + 1);
        self.world.until(if revision.is_some() { TIMEOUT } else { TICK }, is_shown).await;
        ensure!(revision.is_none() || is_shown(), "the watch is behind");
        Ok(revision.is_some())
    }

    fn next_setup(&self, snapshot: &Snapshot) -> Option<Transaction> {
        snapshot.next_setup(&self.catalog(), self.world.id(), self.unix_ms())
    }

    pub(super) async fn keep_session(self: Rc<Self>) {
        let (world, mut lease) = (&self.world, None);
        loop {
            let granted = world.etcd.borrow_mut().renew_or_grant(lease, world.now());
            if lease.replace(granted).is_some_and(|old| old != granted) {
                world.reach("lease lost");
                self.memory.borrow_mut().delay_claims(world.now() + SETTLING_TIME / 2);
            }
            let incarnation = world.etcd.borrow().incarnation;
            let renew = async {
                while world.etcd.borrow().incarnation == incarnation
                    && world.etcd.borrow_mut().renew(granted, world.now())
                {
                    world.sleep(TICK).await;
                }
            };
            select(pin!(renew), pin!(self.attend(incarnation, granted))).await;
            self.connection.set(None);
            world.sleep(TICK).await;
        }
    }

    async fn attend(&self, incarnation: u32, lease: i64) -> Result<Infallible> {
        let world = &self.world;
        let check = |snapshot: &Snapshot| {
            snapshot.check_cluster(&self.catalog()).inspect_err(|_| world.reach("wrong cluster"))
        };
        let mut snapshot = world.etcd.borrow().list();
        let mut has_joined = false;
        while !has_joined {
            check(&snapshot)?;
            let change = self.next_setup(&snapshot).unwrap_or_else(|| {
                has_joined = true;
                let own = Value::Relay(RunningRelay {
                    name: self.name.clone(),
                    lease,
                    nvme: Default::default(),
                });
                let writes = vec![(Key::Relay(self.run), Some(own), Lease::OfRelay(lease))];
                Transaction { writes, ..Transaction::default() }
            });
            self.send(incarnation, change).await?;
            world.etcd.borrow().watch(&mut snapshot);
        }
        check(&snapshot)?;
        snapshot.update(&mut self.catalog.borrow_mut(), None);
        self.snapshot.replace(snapshot);
        self.connection.set(Some(incarnation));
        self.has_all_changed.set(true);

        let follow = async {
            loop {
                world.sleep(TICK + world.delay()).await;
                let mut snapshot = self.snapshot.borrow_mut();
                let keys = world.etcd.borrow().watch(&mut snapshot);
                if !keys.is_empty() {
                    check(&snapshot)?;
                    ensure!(snapshot.relay(self.run).is_some(), "this relay's key has gone");
                    snapshot.update(&mut self.catalog.borrow_mut(), Some(&keys));
                    self.note_keys(&keys);
                }
            }
        };
        select(pin!(follow), pin!(self.elect(incarnation))).await.factor_first().0
    }

    fn note_keys(&self, keys: &[Key]) {
        for key in keys {
            match key {
                Key::Owner(id) | Key::Volume(id) => self.note_change(*id),
                Key::Cluster | Key::Settling | Key::Relay(_) => self.has_all_changed.set(true),
                _ => {}
            }
        }
    }

    fn note_change(&self, id: VolumeId) {
        self.changed.borrow_mut().insert(id);
    }

    /// The hosts in this bit set say that they have lost a run of a relay, or hear it again.
    pub(super) fn hear_reports(&self, hosts: u8, run: RunId, is_lost: bool) {
        for (host, address) in self.world.addresses.iter().enumerate() {
            if hosts & (1 << host) != 0 && self.reaches(host) && run != self.run {
                let now = self.world.now();
                self.memory.borrow_mut().note_report(address.clone(), run, is_lost, now);
            }
        }
    }

    /// It waits for no commit, as the real one does not.
    pub(super) fn take_over(&self) {
        let (snapshot, now) = (self.snapshot.borrow(), self.world.now());
        if self.connection.get().is_none() && self.fresh_until.get() <= now {
            return;
        }
        let memory = &mut self.memory.borrow_mut();
        for id in election::take_over(self.run, &snapshot, &self.catalog(), memory, now) {
            self.world.log(format_args!("{} takes {id} over", self.run));
            self.world.reach("takeover");
            self.terms.borrow_mut().entry(id).or_default();
            self.note_change(id);
        }
    }

    async fn elect(&self, incarnation: u32) -> Result<Infallible> {
        loop {
            let setup = self.next_setup(&self.snapshot.borrow());
            self.commit(setup).await?;
            self.fresh_until.set(self.world.now() + FRESH_FOR);
            let mut ids = self.changed.take();
            ids.extend(self.memory.borrow().unsettled());
            if self.has_all_changed.take() {
                let (snapshot, terms) = (self.snapshot.borrow(), self.terms.borrow());
                ids.extend(election::all_volumes(
                    &snapshot,
                    &self.catalog(),
                    terms.keys().copied(),
                ));
            }
            let actions = election::decide_on(
                &ids,
                &Situation {
                    me: self.run,
                    snapshot: &self.snapshot.borrow(),
                    catalog: &self.catalog(),
                    terms: &self.terms.borrow(),
                },
                &mut self.memory.borrow_mut(),
                self.world.now(),
            );
            try_join_all(actions.into_iter().map(|(id, action)| self.act(incarnation, id, action)))
                .await?;
            self.world.sleep(TICK).await;
        }
    }

    async fn act(&self, incarnation: u32, id: VolumeId, action: Action) -> Result<()> {
        match action {
            Action::Commit(change) => _ = self.commit(Some(change)).await?,
            Action::End => {
                self.terms.borrow_mut().entry(id).and_modify(|term| term.is_ending = true);
            }
            Action::Probe => _ = self.probes_due.borrow_mut().insert(id),
            Action::Begin { revision } => {
                let unchanged = vec![(Key::Owner(id), revision)];
                let check = Transaction { unchanged, ..Transaction::default() };
                if self.send(incarnation, check).await?.is_some() {
                    self.terms.borrow_mut().entry(id).or_default();
                    self.note_change(id);
                }
            }
        }
        Ok(())
    }

    /// Stands in for the data path: a term takes a majority with a new epoch, and ends when fenced.
    pub(super) fn step_terms(&self) {
        let (world, reaches) = (&self.world, |host| self.reaches(host));
        let mut own_epochs = self.epochs.borrow_mut();
        self.terms.borrow_mut().retain(|&id, term| {
            let Some(record) = self.catalog().get(id).filter(|_| !term.is_ending) else {
                self.note_change(id);
                return false;
            };
            let epochs = world.epochs(id, reaches);
            let newest = epochs.iter().copied().max().unwrap_or(0);
            if own_epochs.get(&id).is_some_and(|&own| own < newest) {
                world.reach("term fenced");
                self.memory.borrow_mut().note_deposed(id, world.now());
                self.note_change(id);
                return false;
            }
            if term.is_serving == term.is_cut_off || term.is_serving != (epochs.len() >= 2) {
                self.note_change(id);
            }
            term.is_serving = epochs.len() >= 2;
            term.is_cut_off = !term.is_serving;
            if term.is_serving {
                let epoch = *own_epochs.entry(id).or_insert_with(|| {
                    world.check_service(self.run, &record);
                    newest + 1
                });
                world.promise(&record, epoch, reaches);
            }
            true
        });
        own_epochs.retain(|id, _| self.terms.borrow().contains_key(id));
        for id in self.probes_due.take() {
            let holders = world.epochs(id, reaches).into_iter().filter(|&epoch| epoch > 0);
            self.memory.borrow_mut().note_probe(id, holders.count() >= 2);
            world.reach("stranded owner probed");
        }
    }

    pub(super) async fn keep_up(self: Rc<Self>) {
        loop {
            self.world.sleep(TICK + self.world.delay()).await;
            let mut due = self.catalog().due_for_upkeep();
            due.retain(|_| self.connection.get().is_some());
            let failed = Default::default();
            join_all(due.iter().map(|record| {
                let is_creating =
                    self.creating.borrow().get(&record.name) == Some(&Some(record.id));
                catalog::upkeep(&*self, record.id, is_creating, &failed)
            }))
            .await;
        }
    }

    pub(super) async fn create(&self, config: &VolumeConfig, origin: Origin) -> Result<()> {
        let name = &config.name;
        ensure!(!self.creating.borrow().contains_key(name), "it is being created");
        self.creating.borrow_mut().insert(name.clone(), None);
        let note_id = |record: &mut catalog::VolumeRecord| {
            _ = self.creating.borrow_mut().insert(name.clone(), Some(record.id))
        };
        let created = catalog::create(self, config, (SIZE, false), origin, note_id).await;
        self.creating.borrow_mut().remove(name);
        created.map(|id| self.world.note_acknowledgement(id))
    }

    /// As with `--force`, so it need not be the volume's owner.
    pub(super) async fn delete(&self, label: &VolumeName) -> Result<()> {
        let id = self.catalog().find(label)?.id;
        self.world.note_deletion_request(id);
        catalog::delete(self, id).await?;
        catalog::remove_copies(self, id, &Default::default()).await.map(drop)
    }

    pub(super) async fn apply_config(self: Rc<Self>, config: VolumeConfig) {
        while !self.has_applied_config.get() {
            self.world.sleep(TICK + self.world.delay()).await;
            if !self.is_settled() {
                continue;
            }
            let named = self.catalog().named(&config.name);
            let is_done = if self.catalog().knows_name(&config.name) {
                named.iter().any(|record| record.is_active())
            } else {
                match catalog::seed(&*self, &config, (true, false), |_, _| {}).await {
                    Ok(Seeded::Absent(_)) => self.create(&config, Origin::Config).await.is_ok(),
                    Ok(Seeded::Adopted) => {
                        self.world.reach("adopted");
                        true
                    }
                    Ok(Seeded::Undecided) | Err(_) => false,
                }
            };
            self.has_applied_config.set(is_done);
        }
    }

    pub(super) fn is_creating(&self) -> bool {
        !self.creating.borrow().is_empty()
    }
}
