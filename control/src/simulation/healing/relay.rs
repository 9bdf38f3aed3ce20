//! One run of a relay. It drives the real placement as `crate::relay::placement` does.

use std::cell::{Cell, Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::FutureExt;
use tercet_protocol::{ClusterId, ReplicaId, RunId, VolumeId};

use super::Ground;
use crate::catalog::{self, Catalog, Environment, Move, Stage, VolumeRecord};
use crate::config::{ReplicaAddress, VolumeName};
use crate::election::{Key, Lease, RunningRelay, Snapshot, Transaction, Value};
use crate::placement::{self, Cleaned, Fleet, Memory, Site, Situation, Standing};
use crate::rpc::ReplicaRequest;
use crate::simulation::TICK;
use crate::support::refusal::require;

const TIMEOUT: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(10);

/// Unlike the usual `join_all`, it polls each future at each tick, however many there are.
async fn join_all<T>(futures: impl Iterator<Item: Future<Output = T>>) -> Vec<T> {
    let (mut open, mut outputs) = (Vec::from_iter(futures.map(Box::pin)), Vec::new());
    poll_fn(|context| {
        open.retain_mut(|it| {
            it.poll_unpin(context).map(|output| outputs.push(output)).is_pending()
        });
        if open.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    outputs
}

pub(super) struct Relay {
    ground: Rc<Ground>,
    pub run: RunId,
    catalog: RefCell<Catalog>,
    pub snapshot: RefCell<Snapshot>,
    /// etcd's incarnation, and the lease.
    pub connection: Cell<Option<(u32, i64)>>,
    pub stalled_until: Cell<Duration>,
    /// What its terms last reported. A relay that has been deposed goes on believing that.
    pub standings: RefCell<BTreeMap<VolumeId, Option<Standing>>>,
    /// The volumes whose moves it is carrying out.
    pub moving: RefCell<BTreeSet<VolumeId>>,
    memory: RefCell<Memory>,
}

impl Relay {
    pub(super) fn new(ground: Rc<Ground>, catalog: Catalog) -> Self {
        let (snapshot, connection, stalled_until, standings, moving, memory) = Default::default();
        let (run, catalog) = (RunId(ground.world.id()), catalog.into());
        Self {
            ground,
            run,
            catalog,
            snapshot,
            connection,
            stalled_until,
            standings,
            moving,
            memory,
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.stalled_until.get() <= self.ground.world.now()
    }

    fn standing(&self, id: VolumeId) -> Option<Standing> {
        self.standings.borrow().get(&id)?.clone()
    }

    fn follow(&self, keys: Option<&[Key]>) {
        let ids = self.snapshot.borrow().update(&mut self.catalog.borrow_mut(), keys);
        self.ground.awake.borrow_mut().extend(ids);
    }

    /// The other simulation covers how relays join and refill etcd, so this does both at once.
    fn join(&self, lease: i64) {
        let (world, mut snapshot) = (&self.ground.world, self.ground.world.etcd.borrow().list());
        let commit = |change| _ = world.etcd.borrow_mut().commit(change, world.now());
        snapshot.next_setup(&self.catalog(), world.id(), 0).into_iter().for_each(commit);
        let own = Some(Value::Relay(RunningRelay {
            name: self.run.to_string(),
            lease,
            nvme: Default::default(),
        }));
        let mut writes = vec![(Key::Relay(self.run), own, Lease::OfRelay(lease))];
        for record in self.catalog().volumes() {
            if snapshot.volume(record.id).is_none_or(|listed| record.is_newer_than(listed)) {
                writes.push((Key::Volume(record.id), Some(Value::Volume(record)), Lease::None));
            }
        }
        commit(Transaction { writes, ..Transaction::default() });
        world.etcd.borrow().watch(&mut snapshot);
        self.snapshot.replace(snapshot);
        self.follow(None);
        self.memory.borrow_mut().restart_clocks(world.now());
        self.ground.wake_all();
    }

    pub(super) async fn keep_session(self: Rc<Self>) {
        let world = &self.ground.world;
        loop {
            let kept = self.connection.get().map(|(_, lease)| lease);
            let lease = world.etcd.borrow_mut().renew_or_grant(kept, world.now());
            let connection = Some((world.etcd.borrow().incarnation, lease));
            if self.connection.replace(connection) != connection {
                self.join(lease);
            } else if world.delay().is_zero() {
                let keys = world.etcd.borrow().watch(&mut self.snapshot.borrow_mut());
                self.follow(Some(&keys));
            }
            world.sleep(TICK).await;
        }
    }

    async fn commit(&self, change: Option<Transaction>) -> Result<bool> {
        let (world, connection) =
            (&self.ground.world, self.connection.get().context("etcd is away")?);
        let (Some(change), seen) = (change, self.snapshot.borrow().revision) else {
            return Ok(false);
        };
        ensure!(world.travel().await, "the request is lost");
        ensure!(world.etcd.borrow().incarnation == connection.0, "the connection is broken");
        let outcome = world.etcd.borrow_mut().commit(change.clone(), world.now());
        let revision = outcome.map_err(|()| anyhow!("the lease has ended"))?;
        world.log(format_args!("{} writes {:?}: {revision:?}", self.run, change.writes));
        ensure!(world.travel().await, "the reply is lost");
        let is_shown = || self.snapshot.borrow().revision >= revision.unwrap_or(seen + 1);
        world.until(if revision.is_some() { TIMEOUT } else { TICK }, is_shown).await;
        ensure!(revision.is_none() || is_shown(), "the watch is behind");
        Ok(revision.is_some())
    }

    pub(super) async fn keep_planning(self: Rc<Self>) {
        let (world, mut seen) = (&self.ground.world, None);
        loop {
            world.sleep(TICK).await;
            let state = Some((self.connection.get(), self.snapshot.borrow().revision));
            let is_due = self.memory.borrow().wake_at.is_some_and(|at| at <= world.now());
            if std::mem::replace(&mut seen, state) == state && !is_due {
                continue;
            }
            let orders = placement::plan(
                Situation {
                    me: self.run,
                    snapshot: &self.snapshot.borrow(),
                    catalog: &self.catalog(),
                    rebuild_after: self.ground.assumed.rebuild_after,
                    unix_ms: self.unix_ms(),
                },
                &mut self.memory.borrow_mut(),
                world.now(),
            );
            orders.iter().flat_map(|order| &order.event).for_each(|event| world.reach(event.name));
            let outcomes = join_all(orders.into_iter().map(|it| self.commit(it.transaction))).await;
            seen.take_if(|_| outcomes.iter().any(Result::is_err));
        }
    }

    pub(super) async fn keep_cleaning(self: Rc<Self>) {
        loop {
            self.ground.world.sleep(TICK * 8).await;
            if self.catalog().index().by_host.values().all(|usage| usage.leftovers.is_empty()) {
                continue;
            }
            let due = placement::leftovers(&self.fleet(), &self.catalog());
            let clean = async |(id, place): &(_, _)| {
                let cleaned = placement::clean(&*self, *id, place, || self.standing(*id)).await;
                if cleaned.is_ok_and(|cleaned| cleaned == Cleaned::Forgotten) {
                    self.ground.world.reach("blank copy forgotten");
                }
            };
            join_all(due.iter().map(clean)).await;
        }
    }

    /// Stands in for `crate::relay::members`.
    pub(super) async fn carry(self: Rc<Self>, id: VolumeId) {
        let (world, mut hopeful_at) = (&self.ground.world, self.ground.world.now());
        _ = self.drop_stray(id).await;
        loop {
            let (record, standing) =
                (self.catalog().get(id).expect("it exists"), self.standing(id));
            let (Some(order), Some(standing)) = (record.open_move(), standing) else { break };
            let is_overdue = hopeful_at + PATIENCE < world.now();
            let is_there = |at: &ReplicaAddress| {
                let (host, port) = super::hosts::place_of(at);
                let host = &self.ground.hosts.borrow()[host];
                host.serves(port) && host.copies.contains_key(&id)
            };
            let stepped = match (&order.stage, &record.joining) {
                (Stage::Ordered, _) if is_overdue => self.fail(&record, &standing).await,
                (Stage::Ordered, _) => self.begin(&record, order, &standing).await,
                (_, Some(at)) if is_overdue && !is_there(at) => self.fail(&record, &standing).await,
                _ => self.step(&record).await,
            };
            let has_begun = order.stage == Stage::Ordered && stepped.is_ok();
            if has_begun || record.joining.as_ref().is_some_and(is_there) {
                hopeful_at = world.now();
            }
            world.sleep(TICK).await;
        }
        self.moving.borrow_mut().remove(&id);
    }

    async fn drop_stray(&self, id: VolumeId) -> Result<()> {
        let seen = self.catalog().get(id).expect("it exists");
        let Some(stray) = self.ground.volumes.borrow()[&id].stray(&seen) else { return Ok(()) };
        catalog::update(self, id, |record| {
            ensure!(*record == *seen, "another relay has got further");
            record.begin_removing_stray(stray);
            Ok(())
        })
        .await
    }

    async fn edit(&self, seen: &VolumeRecord, change: impl Fn(&mut VolumeRecord)) -> Result<()> {
        let if_same = |record: &mut VolumeRecord| {
            let state = |it: &VolumeRecord| (it.last_move.clone(), it.joining.clone(), it.leaving);
            ensure!(state(record) == state(seen), "another relay has got further");
            change(record);
            Ok(())
        };
        catalog::update(self, seen.id, if_same).await
    }

    async fn begin(&self, record: &VolumeRecord, order: &Move, standing: &Standing) -> Result<()> {
        let (name, history) = (&record.name, placement::history_of(self, record, standing).await?);
        let mut joiner = None;
        if let Some(to) = &order.to {
            placement::check_disk(self, name, to, 0).await?;
            placement::check_reusable(self, record, to, (standing, &history)).await?;
            let found = self.probe(&to.address, name).await?.copy.map(|copy| copy.replica);
            let replica = *joiner.insert(found.unwrap_or(ReplicaId(self.random_id()?)));
            if found.is_some() {
                self.ground.world.reach("former member rejoins");
            } else {
                self.edit(record, |record| record.note_spare_copy(&to.address, false)).await?;
                let (identity, members) = (record.identity(), Vec::new());
                let create = ReplicaRequest::Create { identity, replica, members, is_thick: false };
                self.ask(&to.address, name, create).await?;
            }
        }
        let leaver = order.from.as_ref().and_then(|from| record.id_at(from));
        catalog::update(self, record.id, |newest| {
            newest.check_change(Some(order), joiner)?;
            newest.begin_move(joiner, Some(history.clone()));
            newest.begin_change(order.to.as_ref().map(|to| &to.address), leaver);
            Ok(())
        })
        .await
    }

    /// What the core does with a change of members. Only the relay that truly serves gets it through.
    fn change_members(&self, id: VolumeId, change: impl Fn(&mut Vec<ReplicaId>)) -> Result<()> {
        let mut volumes = self.ground.volumes.borrow_mut();
        let volume = volumes.get_mut(&id).expect("it exists");
        ensure!(volume.is_serving && volume.server == Some((self.run, true)), "it does not serve");
        let mut members = volume.members.to_vec();
        change(&mut members);
        let current = volume.current.iter().filter(|(_, id)| members.contains(id)).count();
        ensure!(current > members.len() / 2, "too few current members would remain");
        if members != *volume.members {
            volume.append(id, &mut self.ground.hosts.borrow_mut(), Some(members.clone()));
            volume.current.retain(|(_, id)| members.contains(id));
            // The core reports before it answers.
            self.standings.borrow_mut().insert(id, None);
        }
        Ok(())
    }

    async fn step(&self, record: &VolumeRecord) -> Result<()> {
        let Some(address) = &record.joining else {
            self.change_members(record.id, |all| all.retain(|&id| Some(id) != record.leaving))?;
            self.ground.world.reach("member replaced");
            let standing = self.standing(record.id).context("the core has yet to report")?;
            let history = placement::history_of(self, record, &standing).await.ok();
            let finish = |record: &mut VolumeRecord| {
                record.note_history(history.clone());
                record.finish_leave();
            };
            return self.edit(record, finish).await;
        };
        let current = self.ground.volumes.borrow()[&record.id].current.clone();
        let (_, id) = *current.iter().find(|(at, _)| at == address).context("it is not current")?;
        self.change_members(record.id, |all| all.extend(Some(id).filter(|id| !all.contains(id))))?;
        self.edit(record, |record| record.finish_join(Some(id))).await
    }

    async fn fail(&self, record: &VolumeRecord, standing: &Standing) -> Result<()> {
        self.ground.world.reach("move given up");
        self.edit(record, |record| _ = record.end_move(&standing.members, "no answer")).await
    }
}

impl Site for Relay {
    fn fleet(&self) -> Fleet {
        Fleet::new(&self.snapshot.borrow(), &self.catalog())
    }

    async fn pause(&self, time: Duration) {
        self.ground.world.sleep(time).await;
    }
}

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
        Ok(self.ground.world.id())
    }

    fn unix_ms(&self) -> u64 {
        self.ground.world.now().as_millis() as u64
    }

    async fn swap(&self, old: Option<&VolumeRecord>, new: Option<VolumeRecord>) -> Result<bool> {
        placement::admit(&self.snapshot.borrow(), &self.catalog(), old, new.as_ref())?;
        let swap = self.snapshot.borrow().swap(&self.catalog(), old, new);
        self.commit(swap).await
    }

    fn forget(&self, _: VolumeId) {
        unreachable!("no volume is deleted");
    }

    async fn adopt_cluster(&self, cluster: ClusterId) -> Result<ClusterId> {
        Ok(cluster)
    }

    async fn ask(
        &self,
        address: &ReplicaAddress,
        volume: &VolumeName,
        request: ReplicaRequest,
    ) -> Result<Vec<u8>> {
        let world = &self.ground.world;
        require!(world.travel().await, ReplicaUnreachable, "the request is lost");
        // An order may be on its way for long, while the volume moves on.
        if matches!(request, ReplicaRequest::Discard(_))
            && world.below(100) < world.loss_percent.get()
        {
            world.sleep(TICK * world.below(120)).await;
        }
        let reply = self.ground.answer(address, volume, request);
        require!(world.travel().await, ReplicaUnreachable, "the reply is lost");
        reply
    }
}
