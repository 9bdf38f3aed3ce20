//! Gives placement what it needs to know, and carries out what it decides.

mod cleaning;
mod create;
mod hosts;
mod rebalance;
mod refill;
mod status;

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use tercet_protocol::VolumeId;
use tokio::sync::{Mutex, Notify, Semaphore};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use super::Relay;
use super::etcd::Etcd;
use crate::election::Key;
use crate::log::events::Entry;
use crate::placement::{self, Event, Fleet, MOVES_PER_HOST, Memory, Order, Situation};
use crate::runtime::Caller;
use crate::support::refusal::refusal;
use crate::support::unix_ms;

/// The least pause between two plans. It is also this many times as long as the last one took.
const PLAN_SPACING: (Duration, u32) = (Duration::from_millis(100), 10);
const PLAN_PAUSE_MAX: Duration = Duration::from_secs(2);
const RETRY_AFTER_ERROR: Duration = Duration::from_secs(1);
const ORDERS_AT_ONCE: usize = 32;
/// How often a command looks whether its work is done.
const LOOK_EVERY: Duration = Duration::from_millis(100);

pub(super) struct State {
    plan_due: Notify,
    cleaning_due: Notify,
    /// The relay has connected to etcd again since the last plan.
    was_out_of_touch: Cell<bool>,
    /// Held while a volume is placed, so that each creation counts the one before it.
    placing: Mutex<()>,
    /// A refill is ordered for all volumes at once, and these let them take turns.
    pub refills: Semaphore,
}

impl Default for State {
    fn default() -> Self {
        let (plan_due, cleaning_due, was_out_of_touch, placing) = Default::default();
        let refills = Semaphore::new(MOVES_PER_HOST);
        Self { plan_due, cleaning_due, was_out_of_touch, placing, refills }
    }
}

impl State {
    /// The catalogue has changed this volume's record.
    pub(super) fn note_change(&self, _: VolumeId) {
        self.plan_due.notify_one();
        self.cleaning_due.notify_one();
    }

    /// Call after the snapshot has taken in these keys, or all if `None`.
    pub(super) fn note_keys(&self, keys: Option<&[Key]>) {
        self.was_out_of_touch.update(|was| was || keys.is_none());
        let matters = |key: &Key| !matches!(key, Key::Command(_) | Key::Answer(_));
        if keys.is_none_or(|keys| keys.iter().any(matters)) {
            self.plan_due.notify_one();
            self.cleaning_due.notify_one();
        }
    }
}

/// Runs on each relay that has etcd. It sleeps until something changes.
pub(super) async fn run(relay: Rc<Relay>) -> Result<()> {
    let Some(etcd) = &relay.etcd else { return Ok(()) };
    relay.runtime.spawn(cleaning::run(relay.clone()));
    let (state, start, mut memory) = (&relay.placement, Instant::now(), Memory::default());
    loop {
        match memory.wake_at.take().and_then(|at| start.checked_add(at)) {
            Some(at) => _ = timeout_at(at, state.plan_due.notified()).await,
            None => state.plan_due.notified().await,
        }
        if etcd.check_connected().is_err() || relay.runtime.is_stopping() {
            continue;
        }
        let began = Instant::now();
        if state.was_out_of_touch.take() {
            memory.restart_clocks(began - start);
        }
        let orders = placement::plan(
            Situation {
                me: etcd.run,
                snapshot: &etcd.snapshot(),
                catalog: &relay.catalog.borrow(),
                rebuild_after: relay.runtime.config.rebuild_after.0,
                unix_ms: unix_ms(SystemTime::now()),
            },
            &mut memory,
            began - start,
        );
        let pause = (began.elapsed() * PLAN_SPACING.1).clamp(PLAN_SPACING.0, PLAN_PAUSE_MAX);
        let outcomes = stream::iter(orders).map(|order| carry_out(&relay, etcd, order));
        let outcomes: Vec<_> = outcomes.buffer_unordered(ORDERS_AT_ONCE).collect().await;
        if let Some(Err(error)) = outcomes.into_iter().find(Result::is_err) {
            relay.runtime.log.warn(format!("healing: {error:#}"));
            state.plan_due.notify_one();
            sleep(RETRY_AFTER_ERROR).await;
        }
        sleep(pause).await;
    }
}

async fn carry_out(relay: &Relay, etcd: &Etcd, Order { transaction, event }: Order) -> Result<()> {
    let is_done = transaction.is_none() || etcd.commit(relay, transaction).await?;
    if let Some(Event { replica, name, cause, is_bad }) = event.filter(|_| is_done) {
        let line = format!("{name}: {cause}");
        if relay.runtime.log.admits(&line) {
            if is_bad { warn!("{line}") } else { info!("{line}") }
        }
        let replica = replica.map(|address| address.to_string());
        let entry = Entry { replica, event: name.into(), cause: Some(cause), ..Entry::default() };
        relay.runtime.log.record(entry);
    }
    Ok(())
}

impl Relay {
    /// Fails without a connection to etcd.
    fn cluster(&self) -> Result<&Etcd> {
        let etcd = self.etcd.as_ref().ok_or_else(|| {
            refusal!(
                EtcdUnavailable,
                "this needs hosts, which register in etcd; this relay has no --etcd"
            )
        })?;
        etcd.check_connected().map(|()| etcd)
    }

    fn fleet(&self) -> Fleet {
        match &self.etcd {
            Some(etcd) => Fleet::new(&etcd.snapshot(), &self.catalog.borrow()),
            None => Fleet::new(&Default::default(), &self.catalog.borrow()),
        }
    }

    /// Shows the caller what it waits for, and returns when it is time to look again. A look may cover
    /// many volumes, so it does not follow every change.
    async fn pause(&self, caller: &Caller, progress: String) -> Result<()> {
        let waiting = caller.wait(&self.runtime, || Some(progress.clone()));
        timeout(LOOK_EVERY, waiting).await.unwrap_or(Ok(()))
    }
}

/// `1 copy` or `2 copies`.
fn copies(count: usize) -> String {
    format!("{count} {}", if count == 1 { "copy" } else { "copies" })
}
