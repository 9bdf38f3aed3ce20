//! A queue pair with its place on a core's completion queue, and the watch for its end.

use std::sync::Arc;

use super::device::{Dependent, Device};
use super::events::{Task, watch_fd};
use super::raw::{CmEvent, ConnectionId, Depths, QueuePair, Registration};
use super::resources::{Seat, take_seat};
use crate::waker::Severance;
use crate::{Bell, Error, Owner};

/// Common cards allow this many RDMA READs at a time, and a fast link needs no more.
pub(super) const READS_MAX: u8 = 16;

#[derive(Debug)]
pub(super) struct Berth {
    watcher: Option<Task>,
    pub pair: Arc<QueuePair>,
    /// Declared after the queue pair, so that it is vacated only once that is destroyed.
    pub seat: Seat,
    pub severance: Arc<Severance>,
}

impl Berth {
    /// `memory` is as for [`QueuePair::new`].
    pub(super) fn new(
        id: ConnectionId,
        device: &Arc<Device>,
        owner: &Owner,
        memory: Vec<Arc<Registration>>,
        depths: Depths,
    ) -> Result<Self, Error> {
        let (seat, port) = (take_seat(owner, device)?, id.port());
        let pair = Arc::new(QueuePair::new(id, &seat.queue.raw, memory, depths)?);
        let severance = Severance::new(owner.poller.waker());
        device.add_dependent(
            Dependent::Pair { identity: pair.identity(), port, pair: Arc::downgrade(&pair) },
            &severance,
        );
        Ok(Self { watcher: None, pair, seat, severance })
    }

    /// Waits until it is established, and from then on watches for its end. rdma_cm does not flush
    /// a queue pair whose peer left, and a removed device flushes nothing, so the core is told.
    pub(super) async fn establish(&mut self) -> Result<(), Error> {
        let events = watch_fd(self.pair.id().event_fd())?;
        let pair = Arc::downgrade(&self.pair);
        let next = move || pair.upgrade().map_or(Ok(None), |pair| pair.id().next_event());
        events.step(&next, |event| matches!(event, CmEvent::Established)).await?;
        let (severance, device) = (self.severance.clone(), self.seat.queue.device.clone());
        self.watcher = Some(Task::spawn(async move {
            match events.step(next, |_| false).await {
                // Soft-RoCE, for one, raises no async event for this.
                Err(Error::DeviceRemoved) => device.fail("the device was removed"),
                Err(Error::Rdma(cause)) => severance.announce(Some(cause)),
                _ => severance.announce(None),
            }
        }));
        Ok(())
    }
}

/// Whether a queue pair on its core still works, and whom to tell of its completions.
#[derive(Debug, Default)]
pub(super) struct Vitals {
    pub bell: Bell,
    pub has_failed: bool,
    cause: Option<Error>,
}

impl Vitals {
    /// The first error is the cause; the flushes that follow say nothing new.
    pub(super) fn fail(&mut self, error: Error) {
        self.bell.ring();
        if !std::mem::replace(&mut self.has_failed, true) {
            self.cause = Some(error);
        }
    }

    pub(super) fn is_severed(&self, berth: &Berth) -> bool {
        self.has_failed || berth.severance.has_happened()
    }

    pub(super) fn check(&mut self, berth: &Berth) -> Result<(), Error> {
        if !self.is_severed(berth) {
            return Ok(());
        }
        self.has_failed = true;
        Err(self.cause.take().unwrap_or_else(|| berth.severance.error()))
    }
}
