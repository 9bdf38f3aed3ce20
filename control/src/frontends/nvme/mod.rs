//! NVMe's controllers. Their queues are on the cores, which pass on all that is not I/O.

mod access;
mod admin;
mod authentication;
mod connect;
mod host;
mod listener;
mod queues;
#[cfg(feature = "verbs")]
mod rdma;
mod reservations;
mod review;
mod state;

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_engine::{Command, VolumeCommand};
use tercet_fabric::EndpointContext;
use tercet_frontend::nvme::{Arrival, QueueId, Report, nqn_of};
use tercet_memory::Arena;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use crate::config::VolumeName;
use crate::relay::Relay;
use crate::status::{ClientStatus, VolumeStatus};
use crate::support::off_thread;
pub(crate) use listener::{Listener, address_of};
use state::{Association, ControllerKey, Queue, State};

/// How often timers are looked at, and a flush is tried again.
const TICK: Duration = Duration::from_millis(250);

pub(crate) struct Target {
    relay: Rc<Relay>,
    state: RefCell<State>,
    /// There is something for [`run`](Self::run) to do.
    wake: Notify,
    /// There may be a step for [`authenticate`](Self::authenticate).
    has_steps: Notify,
    /// For each core, where its queues live until they are bound to a volume.
    contexts: OnceCell<Vec<EndpointContext>>,
}

impl Target {
    pub(crate) fn new(relay: Rc<Relay>) -> Self {
        let (wake, has_steps) = (Notify::new(), Notify::new());
        Self { relay, state: RefCell::default(), wake, has_steps, contexts: OnceCell::new() }
    }

    /// Call before any listener takes a host.
    pub(crate) async fn start(self: &Rc<Self>) -> Result<()> {
        let (runtime, mut contexts) = (&self.relay.runtime, Vec::new());
        for (number, core) in runtime.cores.iter().enumerate() {
            let arena = Arena::for_client().context("allocating NVMe's buffers")?;
            contexts.push(runtime.pools.context_of(core, arena.region()));
            runtime.send(number, Command::OpenUnboundQueues(arena)).await;
        }
        _ = self.contexts.set(contexts);
        runtime.spawn(self.clone().run());
        runtime.spawn(self.clone().follow_changes());
        runtime.spawn(self.clone().authenticate());
        Ok(())
    }

    /// Describes each of a volume's controllers, the oldest first.
    fn describe<T>(
        &self,
        volume: &VolumeName,
        describe: impl Fn(&Association) -> Option<T>,
    ) -> Vec<T> {
        let state = self.state.borrow();
        state
            .subsystems
            .get(&Some(volume.clone()))
            .into_iter()
            .flatten()
            .filter_map(describe)
            .collect()
    }

    pub(crate) fn clients_of(&self, volume: &VolumeName) -> Vec<ClientStatus> {
        self.describe(volume, |association| Some(association.as_client()))
    }

    pub(crate) fn fill_status(&self, volume: &VolumeName, status: &mut VolumeStatus) {
        status.nqn = (!self.relay.runtime.config.nvme.is_empty()).then(|| nqn_of(volume.as_str()));
        status.nvme_controllers = self.describe(volume, Association::status);
        status.clients.extend(self.clients_of(volume));
    }

    /// Ends the controllers that `is_meant` picks, and returns them.
    pub(crate) fn evict(
        &self,
        volume: &VolumeName,
        is_meant: impl Fn(&ClientStatus) -> bool,
    ) -> Vec<ClientStatus> {
        let evicted =
            self.describe(volume, |association| Some(association.as_client()).filter(&is_meant));
        let ends = |association: &Association| is_meant(&association.as_client());
        self.change(|state| state.end_where(&self.relay, &Some(volume.clone()), ends, None));
        evicted
    }

    pub(crate) fn forget_deleted_volumes(&self) {
        let State { usage, unflushed, .. } = &mut *self.state.borrow_mut();
        usage.retain(|&id, _| self.relay.label_of(id).is_some());
        unflushed.retain(|id| usage.contains_key(id));
    }

    pub(crate) fn on_report(&self, queue: QueueId, report: Report) {
        self.change(|state| state.on_report(&self.relay, queue, report));
        if !self.state.borrow().steps.is_empty() {
            self.has_steps.notify_one();
        }
    }

    fn context_of(&self, core: usize) -> &EndpointContext {
        &self.contexts.get().expect("listeners start after the target")[core]
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        self.wake.notify_one();
        change(&mut self.state.borrow_mut())
    }

    fn hand_over(&self, queue: Queue, arrival: Arrival) {
        self.change(|state| {
            state.add_queue(QueueId(self.relay.runtime.next_number()), queue, arrival)
        });
    }

    async fn follow_changes(self: Rc<Self>) -> Result<()> {
        loop {
            // A review may announce a change, which the condition of a wait must not.
            self.change(|state| state.review_all(&self.relay));
            let mut has_waited = false;
            self.relay.runtime.until(|| std::mem::replace(&mut has_waited, true)).await;
        }
    }

    /// One step at a time and on another thread, since anyone can ask for an exponentiation.
    async fn authenticate(self: Rc<Self>) -> Result<()> {
        loop {
            let next = self.state.borrow_mut().next_step();
            let Some(mut step) = next else {
                self.has_steps.notified().await;
                continue;
            };
            let (outcome, step) = off_thread(move || (step.work_out(), step)).await;
            self.change(|state| state.finish_step(&self.relay, step, outcome));
        }
    }

    /// The one sender of commands for queues, since a queue must close before its successor writes.
    async fn run(self: Rc<Self>) -> Result<()> {
        let (runtime, mut next_tick) = (&self.relay.runtime, Instant::now());
        loop {
            if next_tick <= Instant::now() {
                next_tick = Instant::now() + TICK;
                self.state.borrow_mut().pass_time(&self.relay);
            }
            let next = self.state.borrow_mut().outbox.pop_front();
            if let Some((core, command)) = next {
                runtime.send(core, command).await;
                continue;
            }
            for key in std::mem::take(&mut self.state.borrow_mut().shutdowns) {
                runtime.spawn(self.clone().flush(key));
            }
            for command in std::mem::take(&mut self.state.borrow_mut().persistence_commands) {
                runtime.spawn(self.clone().answer_persistence(command));
            }
            let has_timers = !self.state.borrow().queues.is_empty();
            tokio::select! {
                () = self.wake.notified() => {}
                () = sleep_until(next_tick), if has_timers => {}
            }
        }
    }

    /// Flushes for a shutdown. A relay that does not serve the volume has nothing of it to flush.
    async fn flush(self: Rc<Self>, key: ControllerKey) -> Result<()> {
        let is_wanted = || self.state.borrow_mut().association(&key).is_some();
        while let Some(term) =
            key.volume.as_ref().and_then(|name| review::term_of(&self.relay, name))
            && is_wanted()
            && !matches!(term.try_execute(VolumeCommand::Flush).await, Ok(Ok(())))
        {
            sleep(TICK).await;
        }
        self.change(|state| state.note_flushed(&key));
        Ok(())
    }
}
