//! NVMe's controllers. Their queues are on the cores, which pass on all that is not I/O.

mod admin;
mod connect;
mod listener;
#[cfg(feature = "verbs")]
mod rdma;
mod review;
mod state;

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_engine::{Command, VolumeCommand};
use tercet_fabric::EndpointContext;
use tercet_frontend::nvme::{Arrival, QueueId, Report};
use tercet_memory::Arena;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, sleep, sleep_until};

use crate::config::VolumeName;
use crate::doors::HANDSHAKES_MAX;
use crate::node::Node;
use crate::status::NvmeController;
pub(crate) use listener::Listener;
use state::{ControllerKey, Queue, State};

/// How often timers are looked at, and a flush is tried again.
const TICK: Duration = Duration::from_millis(250);

pub(crate) struct Target {
    state: RefCell<State>,
    /// There is something for [`run`] to do.
    wake: Notify,
    /// One for each core.
    lobbies: OnceCell<Vec<EndpointContext>>,
    /// For connections that have not sent Connect.
    places: Arc<Semaphore>,
}

impl Target {
    pub(crate) fn new() -> Self {
        Self {
            state: RefCell::default(),
            wake: Notify::new(),
            lobbies: OnceCell::new(),
            places: Arc::new(Semaphore::new(HANDSHAKES_MAX)),
        }
    }

    /// The oldest first.
    pub(crate) fn controllers_of(&self, volume: &VolumeName) -> Vec<NvmeController> {
        let state = self.state.borrow();
        let found = state.subsystems.get(&Some(volume.clone()));
        found.into_iter().flatten().filter_map(state::Association::status).collect()
    }

    fn lobby(&self, core: usize) -> &EndpointContext {
        &self.lobbies.get().expect("listeners start after the lobbies")[core]
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        self.wake.notify_one();
        change(&mut self.state.borrow_mut())
    }

    fn hand_over(&self, node: &Node, queue: Queue, arrival: Arrival) {
        self.change(|state| state.add_queue(QueueId(node.next_number()), queue, arrival));
    }
}

/// Before any listener takes a host.
pub(crate) async fn start(node: &Rc<Node>) -> Result<()> {
    let mut lobbies = Vec::new();
    for core in 0..node.cores.len() {
        let arena = Arena::for_client().context("allocating NVMe's buffers")?;
        lobbies.push(node.pools.owner_of(&node.cores[core], arena.region()));
        node.send(core, Command::OpenUnboundQueues(arena)).await;
    }
    _ = node.nvme.lobbies.set(lobbies);
    node.spawn(run(node.clone()));
    node.spawn(follow_changes(node.clone()));
    Ok(())
}

pub(crate) fn hear(node: &Node, queue: QueueId, report: Report) {
    node.nvme.change(|state| state.hear(node, queue, report));
}

async fn follow_changes(node: Rc<Node>) -> Result<()> {
    let review_all = || {
        node.nvme.change(|state| state.review_all(&node));
        false
    };
    node.until(review_all).await;
    Ok(())
}

/// The one sender of commands for queues, since a queue must close before its successor writes.
async fn run(node: Rc<Node>) -> Result<()> {
    let (state, mut next_tick) = (&node.nvme.state, Instant::now());
    loop {
        if next_tick <= Instant::now() {
            next_tick = Instant::now() + TICK;
            state.borrow_mut().pass_time(&node);
        }
        let next = state.borrow_mut().outbox.pop_front();
        if let Some((core, command)) = next {
            node.send(core, command).await;
            continue;
        }
        for key in std::mem::take(&mut state.borrow_mut().shutdowns) {
            node.spawn(flush(node.clone(), key));
        }
        let has_timers = !state.borrow().queues.is_empty();
        tokio::select! {
            () = node.nvme.wake.notified() => {}
            () = sleep_until(next_tick), if has_timers => {}
        }
    }
}

/// For a shutdown. A relay that does not serve the volume has nothing of it to flush.
async fn flush(node: Rc<Node>, key: ControllerKey) -> Result<()> {
    let is_wanted = || node.nvme.state.borrow_mut().association(&key).is_some();
    while let Some(volume) = key.volume.as_ref().and_then(|name| review::term_of(&node, name))
        && is_wanted()
        && !matches!(volume.order(&node, VolumeCommand::Flush).await, Ok(Ok(())))
    {
        sleep(TICK).await;
    }
    node.nvme.change(|state| state.note_flushed(&key));
    Ok(())
}
