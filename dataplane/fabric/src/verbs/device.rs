//! The table of devices in use, and what each async event does to those who depend on one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use tracing::{debug, error, info};

use super::events::{Task, lasting_runtime, watch_fd};
use super::raw::{AsyncEvent, ConnectionId, Context, Domain, QueuePair};
use crate::disconnect::DisconnectSignal;
use crate::{Error, Readiness};

/// Every device in use, once. Each entry has the only task that reads its async events.
static DEVICES: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(super) enum Dependent {
    Queue { identity: usize },
    Pair { identity: usize, port: u8, pair: Weak<QueuePair> },
}

#[derive(Debug)]
pub(super) struct Device {
    pub context: Arc<Context>,
    is_dead: AtomicBool,
    /// With the way to tell each one's core.
    dependents: Mutex<Vec<(Dependent, Weak<DisconnectSignal>)>>,
    closed_domain: Mutex<Option<Arc<Domain>>>,
    watcher: Task,
}

impl Device {
    pub(super) fn of(id: &ConnectionId) -> Result<Arc<Self>, Error> {
        let identity = id.device_identity()?;
        let mut devices = DEVICES.lock().expect("no holder panics");
        devices.retain(|device| device.upgrade().is_some_and(|device| !device.is_dead()));
        let mut known = devices.iter().filter_map(Weak::upgrade);
        if let Some(device) = known.find(|device| device.context.identity() == identity) {
            return Ok(device);
        }
        let context = Arc::new(id.pin_device()?);
        // Each client has a control thread of its own, and others may go on using the device.
        let runtime = lasting_runtime()?;
        let _entered = runtime.enter();
        let readiness = watch_fd(context.event_fd())?;
        // The watcher may run on its thread before the device exists, so it is sent there.
        let (announce, announced) = tokio::sync::oneshot::channel();
        let watcher = Task::spawn(async move {
            if let Ok(device) = announced.await {
                watch(device, readiness).await;
            }
        });
        let device = Arc::new(Self {
            context,
            is_dead: false.into(),
            dependents: Mutex::default(),
            closed_domain: Mutex::default(),
            watcher,
        });
        _ = announce.send(Arc::downgrade(&device));
        devices.push(Arc::downgrade(&device));
        Ok(device)
    }

    /// For queue pairs that are made before their pool is known. No peer can reach any memory in it.
    pub(super) fn closed_domain(&self) -> Result<Arc<Domain>, Error> {
        let mut known = self.closed_domain.lock().expect("no holder panics");
        let domain = known.clone().map_or_else(|| Domain::new(&self.context), Ok)?;
        Ok(known.insert(domain).clone())
    }

    pub(super) fn is_dead(&self) -> bool {
        self.is_dead.load(Ordering::Acquire)
    }

    pub(super) fn add_dependent(
        &self,
        dependent: Dependent,
        disconnect_signal: &Arc<DisconnectSignal>,
    ) {
        let mut dependents = self.dependents.lock().expect("no holder panics");
        dependents.retain(|(_, disconnect_signal)| disconnect_signal.strong_count() > 0);
        dependents.push((dependent, Arc::downgrade(disconnect_signal)));
        if self.is_dead() {
            disconnect_signal.announce(Some("the device has failed".into()));
        }
    }

    fn sever(&self, cause: &str, is_hit: impl Fn(&Dependent) -> bool) {
        let dependents = self.dependents.lock().expect("no holder panics");
        for (_, disconnect_signal) in dependents.iter().filter(|(dependent, _)| is_hit(dependent)) {
            if let Some(disconnect_signal) = disconnect_signal.upgrade() {
                disconnect_signal.announce(Some(format!("{}: {cause}", self.context.name())));
            }
        }
    }

    /// If the device comes back, it is a new entry.
    pub(super) fn fail(&self, cause: &str) {
        self.watcher.abort();
        if !self.is_dead.swap(true, Ordering::AcqRel) {
            error!("RDMA device {}: {cause}", self.context.name());
            self.sever(cause, |_| true);
        }
    }

    fn pair(&self, wanted: usize) -> Option<Arc<QueuePair>> {
        let dependents = self.dependents.lock().expect("no holder panics");
        dependents.iter().find_map(|(dependent, _)| match dependent {
            Dependent::Pair { identity, pair, .. } if *identity == wanted => pair.upgrade(),
            _ => None,
        })
    }

    fn handle(&self, event: AsyncEvent, name: &str) {
        match event {
            AsyncEvent::DeviceFailed => self.fail(name),
            AsyncEvent::QueueFailed(failed) => self.sever(name, |dependent| {
                matches!(*dependent, Dependent::Queue { identity } if identity == failed)
            }),
            // With nothing posted there would be no completion to tell of it.
            AsyncEvent::PairFailed(failed) => self.sever(name, |dependent| {
                matches!(*dependent, Dependent::Pair { identity, .. } if identity == failed)
            }),
            AsyncEvent::DataBeforeEstablished(identity) => {
                self.pair(identity).inspect(|pair| pair.id().notify_established());
            }
            // Its queue pairs would only find out once their retries ran out.
            AsyncEvent::PortDown(down) => self.sever(&format!("port {down} is down"), |dependent| {
                matches!(*dependent, Dependent::Pair { port, .. } if port == down)
            }),
            AsyncEvent::Noteworthy => info!("RDMA device {}: {name}", self.context.name()),
            AsyncEvent::Harmless => debug!("RDMA device {}: {name}", self.context.name()),
        }
    }
}

async fn watch(device: Weak<Device>, readiness: Readiness) {
    loop {
        let next = || device.upgrade().map_or(Ok(None), |device| device.context.next_event());
        let event = readiness.until(next).await;
        let Some(device) = device.upgrade() else { return };
        match event {
            Ok((event, name)) => device.handle(event, name),
            // The descriptor itself fails once the device is unplugged.
            Err(error) => return device.fail(&error.to_string()),
        }
        drop(device);
        // A storm must not keep the thread from the other devices.
        tokio::task::yield_now().await;
    }
}
