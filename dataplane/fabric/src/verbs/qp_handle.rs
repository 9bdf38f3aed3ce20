//! A queue pair with its place on a core's completion queue, and the watch for its end.

use std::sync::Arc;

use tercet_scheduler::WakeFlag;

use super::device::{Dependent, Device};
use super::events::{Task, watch_fd};
use super::raw::{CmEvent, ConnectionId, Depths, QueuePair, Registration};
use super::resources::{CoreQueue, CqSlot, take_cq_slot};
use crate::disconnect::DisconnectSignal;
use crate::{EndpointContext, Error};

/// Common cards allow this many RDMA READs at a time, and a fast link needs no more.
pub(super) const READS_MAX: u8 = 16;

#[derive(Debug)]
pub(super) struct QueuePairHandle {
    watcher: Option<Task>,
    pub pair: Arc<QueuePair>,
    /// Declared after the queue pair, so that it is vacated only once that is destroyed.
    pub cq_slot: CqSlot,
    pub disconnect_signal: Arc<DisconnectSignal>,
}

impl QueuePairHandle {
    /// `memory` is as for [`QueuePair::new`].
    pub(super) fn new(
        id: ConnectionId,
        device: &Arc<Device>,
        endpoint_context: &EndpointContext,
        memory: Vec<Arc<Registration>>,
        depths: Depths,
    ) -> Result<Self, Error> {
        let (cq_slot, port) = (take_cq_slot(endpoint_context, device)?, id.port());
        let CoreQueue { raw: queue, thread_domain, .. } = &*cq_slot.queue;
        let pair = Arc::new(QueuePair::new(id, queue, thread_domain.as_ref(), memory, depths)?);
        let disconnect_signal = DisconnectSignal::new(endpoint_context.poller.waker());
        device.add_dependent(
            Dependent::Pair { identity: pair.identity(), port, pair: Arc::downgrade(&pair) },
            &disconnect_signal,
        );
        Ok(Self { watcher: None, pair, cq_slot, disconnect_signal })
    }

    /// Waits until it is established, and from then on watches for its end. rdma_cm does not flush
    /// a queue pair whose peer left, and a removed device flushes nothing, so the core is told.
    pub(super) async fn establish(&mut self) -> Result<(), Error> {
        let events = watch_fd(self.pair.id().event_fd())?;
        let pair = Arc::downgrade(&self.pair);
        let next = move || pair.upgrade().map_or(Ok(None), |pair| pair.id().next_event());
        events.step(&next, |event| matches!(event, CmEvent::Established)).await?;
        let (disconnect_signal, device) =
            (self.disconnect_signal.clone(), self.cq_slot.queue.device.clone());
        self.watcher = Some(Task::spawn(async move {
            match events.step(next, |_| false).await {
                // Soft-RoCE, for one, raises no async event for this.
                Err(Error::DeviceRemoved) => device.fail("the device was removed"),
                Err(Error::Rdma(cause)) => disconnect_signal.announce(Some(cause)),
                _ => disconnect_signal.announce(None),
            }
        }));
        Ok(())
    }
}

/// Whether a queue pair on its core still works, and whom to tell of its completions.
#[derive(Debug, Default)]
pub(super) struct QpHealth {
    pub wake_flag: WakeFlag,
    pub has_failed: bool,
    cause: Option<Error>,
}

impl QpHealth {
    /// The first error is the cause; the flushes that follow say nothing new.
    pub(super) fn fail(&mut self, error: Error) {
        self.wake_flag.raise();
        if !std::mem::replace(&mut self.has_failed, true) {
            self.cause = Some(error);
        }
    }

    pub(super) fn is_disconnected(&self, qp_handle: &QueuePairHandle) -> bool {
        self.has_failed || qp_handle.disconnect_signal.has_happened()
    }

    pub(super) fn check(&mut self, qp_handle: &QueuePairHandle) -> Result<(), Error> {
        if !self.is_disconnected(qp_handle) {
            return Ok(());
        }
        self.has_failed = true;
        Err(self.cause.take().unwrap_or_else(|| qp_handle.disconnect_signal.error()))
    }
}
