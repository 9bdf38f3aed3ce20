//! The control thread's watch over devices and connections.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Weak};

use tokio::task::AbortHandle;
use tracing::{error, info, warn};

use super::raw::{AsyncEvent, CmEvent, ConnectionId, Context};
use crate::error::During;
use crate::waker::Severance;
use crate::{Error, Readiness};

/// A task that ends with its owner.
#[derive(Debug)]
pub(super) struct Task(AbortHandle);

impl Task {
    pub(super) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(super) fn watch_fd(fd: BorrowedFd<'_>) -> Result<Readiness, Error> {
    Readiness::new(fd).during("watching for RDMA events")
}

impl Readiness {
    /// Calls `fetch`, and again whenever the descriptor turns readable, until it has something.
    pub(super) async fn until<T>(
        &self,
        mut fetch: impl FnMut() -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        loop {
            if let Some(found) = fetch()? {
                return Ok(found);
            }
            self.changed().await.during("waiting for an RDMA event")?;
        }
    }

    /// Waits for the step of set-up that `is_awaited` picks. `next` reads the id's events.
    pub(super) async fn step(
        &self,
        mut next: impl FnMut() -> Result<Option<CmEvent>, Error>,
        is_awaited: fn(&CmEvent) -> bool,
    ) -> Result<(), Error> {
        loop {
            match self.until(&mut next).await? {
                CmEvent::Ended(error) => return Err(error),
                event if is_awaited(&event) => return Ok(()),
                _ => {}
            }
        }
    }
}

/// Every device in use, once. Each entry has the only task that reads its async events.
static DEVICES: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(super) struct Device {
    pub context: Arc<Context>,
    /// The cores' completion queues, by identity, and how to tell each core of their death.
    queues: Mutex<Vec<(usize, Weak<Severance>)>>,
    _watcher: Task,
}

impl Device {
    pub(super) fn of(id: &ConnectionId) -> Result<Arc<Self>, Error> {
        let identity = id.device_identity()?;
        let mut devices = DEVICES.lock().expect("no holder panics");
        devices.retain(|device| device.strong_count() > 0);
        let mut known = devices.iter().filter_map(Weak::upgrade);
        if let Some(device) = known.find(|device| device.context.identity() == identity) {
            return Ok(device);
        }
        let context = Arc::new(id.pin_device()?);
        let readiness = watch_fd(context.event_fd())?;
        let device = Arc::new_cyclic(|device| Self {
            context,
            queues: Mutex::default(),
            _watcher: Task::spawn(watch(device.clone(), readiness)),
        });
        devices.push(Arc::downgrade(&device));
        Ok(device)
    }

    pub(super) fn report_death_of(&self, queue_identity: usize, to: &Arc<Severance>) {
        let mut queues = self.queues.lock().expect("no holder panics");
        queues.retain(|(_, death)| death.strong_count() > 0);
        queues.push((queue_identity, Arc::downgrade(to)));
    }

    fn fail_queues(&self, is_dead: impl Fn(usize) -> bool) {
        let queues = self.queues.lock().expect("no holder panics");
        let dead = queues.iter().filter(|(identity, _)| is_dead(*identity));
        dead.filter_map(|(_, death)| death.upgrade()).for_each(|death| death.announce());
    }

    fn handle(&self, event: AsyncEvent) {
        let name = || self.context.name();
        match event {
            AsyncEvent::DeviceFailed => {
                error!("RDMA device {} failed", name());
                self.fail_queues(|_| true);
            }
            AsyncEvent::QueueFailed(identity) => {
                error!("a completion queue of RDMA device {} failed", name());
                self.fail_queues(|queue| queue == identity);
            }
            AsyncEvent::QueuePairFailed(cause) => warn!("RDMA device {}: {cause}", name()),
            AsyncEvent::PortChanged(change) => info!("RDMA device {}: {change}", name()),
            AsyncEvent::Harmless => {}
        }
    }
}

async fn watch(device: Weak<Device>, readiness: Readiness) {
    loop {
        let next = || device.upgrade().map_or(Ok(None), |device| device.context.next_event());
        let event = readiness.until(next).await;
        let Some(device) = device.upgrade() else { return };
        match event {
            Ok(event) => device.handle(event),
            // The descriptor itself fails once the device is unplugged.
            Err(_) => return device.handle(AsyncEvent::DeviceFailed),
        }
        drop(device);
        tokio::task::yield_now().await;
    }
}
