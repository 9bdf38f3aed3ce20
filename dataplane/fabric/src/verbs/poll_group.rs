//! A core's completion queues: routes each completion to its link, and buries closed links.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use arrayvec::ArrayVec;
use tercet_scheduler::Waker;

use super::frame::WorkId;
use super::qp_handle::{QpHealth, QueuePairHandle};
use super::raw::DestroyedFlag;
use super::resources::CoreQueue;
use crate::error::During;
use crate::{Counters, DeferredDrop, Error, Poller, Watch};

const POLL_BATCH: usize = 32;

/// A queue pair on its core.
pub(super) trait CompletionHandler: 'static {
    fn qp_handle(&self) -> &QueuePairHandle;

    fn qp_health(&mut self) -> &mut QpHealth;

    fn complete_receive(&mut self, number: u16, bytes: usize) -> Result<(), Error>;

    /// A signalled completion also retires the unsignalled requests before it.
    fn complete_sends(&mut self, number: u16) -> Result<(), Error>;

    /// Returns the handler's connection, and the buffers that the card may touch until that is
    /// dropped.
    fn into_parts(self) -> (DeferredDrop, Box<dyn Any>)
    where
        Self: Sized;
}

/// After an error a handler is given no more completions, and so releases no more buffers.
fn complete(handler: &mut dyn CompletionHandler, id: WorkId, outcome: Result<usize, Error>) {
    handler.qp_health().wake_flag.raise();
    let result = match outcome {
        _ if handler.qp_health().has_failed => return,
        Ok(bytes) if id.is_receive => handler.complete_receive(id.number, bytes),
        Ok(_) => handler.complete_sends(id.number),
        Err(error) => Err(error),
    };
    result.unwrap_or_else(|error| handler.qp_health().fail(error));
}

trait Occupancy {
    /// `None` once its handle is dropped.
    fn handler(&mut self) -> Option<&mut dyn CompletionHandler>;
}

impl<T: CompletionHandler> Occupancy for Option<T> {
    fn handler(&mut self) -> Option<&mut dyn CompletionHandler> {
        Some(self.as_mut()?)
    }
}

#[derive(Default)]
struct CqSlotState {
    link: Option<Rc<RefCell<dyn Occupancy>>>,
    /// The peer's first message can complete before the connection has reached the core.
    early: Option<(WorkId, Result<usize, Error>)>,
}

struct Queue {
    shared: Arc<CoreQueue>,
    watch: Watch,
    cq_slots: Vec<CqSlotState>,
}

impl Queue {
    fn poll(&mut self, counters: &Counters) -> Result<bool, Error> {
        if self.shared.death.has_happened() {
            return Err(self.shared.death.error());
        }
        // An event has disarmed the queue, even if its completion was polled long ago. So it counts
        // as work, or the core would sleep with nobody left to wake it.
        let had_event = self.watch.take_readable() && self.shared.raw.drain_events()?;
        let mut batch = ArrayVec::<_, POLL_BATCH>::new();
        self.shared.raw.poll(&mut batch)?;
        counters.completions.add(batch.len() as u64);
        for completion in &batch {
            let id = WorkId::decode(completion.id());
            let Some(cq_slot) = self.cq_slots.get_mut(usize::from(id.cq_slot)) else { continue };
            let mut link = cq_slot.link.as_ref().map(|link| link.borrow_mut());
            match link.as_mut().and_then(|link| link.handler()) {
                Some(link) if link.qp_handle().cq_slot.generation == id.generation => {
                    complete(link, id, completion.outcome());
                }
                // A late completion of the CQ slot's last holder comes before any of the next one's.
                _ if id.is_receive && id.number == 0 => {
                    cq_slot.early = Some((id, completion.outcome()))
                }
                _ => {}
            }
        }
        Ok(had_event || !batch.is_empty())
    }

    fn fail(&self, error: &Error) {
        self.shared.death.announce(Some(error.to_string()));
        for link in self.cq_slots.iter().filter_map(|cq_slot| cq_slot.link.as_ref()) {
            if let Some(link) = link.borrow_mut().handler() {
                link.qp_health().fail(Error::Refused(error.to_string()));
            }
        }
    }
}

/// A closed link's buffers, which the card may still touch.
struct Quarantine {
    posted_buffers: Option<Box<dyn Any>>,
    is_over: Arc<DestroyedFlag>,
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        if !self.is_over.is_set() {
            std::mem::forget(self.posted_buffers.take());
        }
    }
}

/// DeferredDrop come first, so that at the very end queue pairs go before their buffers.
#[derive(Default)]
struct PendingDestroy {
    deferred_drop: Vec<DeferredDrop>,
    quarantines: Vec<Quarantine>,
}

struct WakeOnDrop(Arc<Waker>);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.wake();
    }
}

#[derive(Default)]
pub(crate) struct PollGroup {
    queues: Vec<Queue>,
    pending_destroy: Rc<RefCell<PendingDestroy>>,
}

impl PollGroup {
    pub(crate) fn poll(&mut self, counters: &Counters) -> bool {
        if self.queues.is_empty() && self.pending_destroy.borrow().quarantines.is_empty() {
            return false;
        }
        self.poll_queues(counters)
    }

    #[inline(never)]
    fn poll_queues(&mut self, counters: &Counters) -> bool {
        let PendingDestroy { deferred_drop, quarantines } = &mut *self.pending_destroy.borrow_mut();
        let before = quarantines.len();
        quarantines.retain(|quarantine| !quarantine.is_over.is_set());
        let mut worked = quarantines.len() < before;
        self.queues.retain_mut(|queue| {
            let result = queue.poll(counters).inspect_err(|error| {
                queue.fail(error);
                deferred_drop.push(Box::new(queue.shared.clone()));
            });
            worked |= !matches!(result, Ok(false));
            result.is_ok()
        });
        worked
    }

    pub(crate) fn raise_all(&self) {
        let cq_slots = self.queues.iter().flat_map(|queue| &queue.cq_slots);
        for link in cq_slots.filter_map(|cq_slot| cq_slot.link.as_ref()) {
            if let Some(link) = link.borrow_mut().handler() {
                link.qp_health().wake_flag.raise();
            }
        }
    }

    pub(crate) fn arm(&mut self) {
        for queue in &self.queues {
            if let Err(error) = queue.shared.raw.arm() {
                queue.fail(&error);
            }
        }
    }

    pub(crate) fn take_deferred_drop(&mut self) -> Option<DeferredDrop> {
        self.pending_destroy.borrow_mut().deferred_drop.pop()
    }
}

/// The owner's handle to a handler, which the poll group reaches too.
pub(super) struct Attached<T: CompletionHandler> {
    link: Rc<RefCell<Option<T>>>,
    pending_destroy: Rc<RefCell<PendingDestroy>>,
    waker: Arc<Waker>,
}

impl<T: CompletionHandler> Attached<T> {
    pub(super) fn new(handler: T, poller: &mut Poller) -> Result<Self, Error> {
        let QueuePairHandle { cq_slot, disconnect_signal, .. } = handler.qp_handle();
        assert!(disconnect_signal.wakes(&poller.waker));
        let (shared, generation, cq_slot_index) =
            (cq_slot.queue.clone(), cq_slot.generation, cq_slot.index);
        let poll_group = &mut poller.verbs;
        let attached = Self {
            link: Rc::new(RefCell::new(Some(handler))),
            pending_destroy: poll_group.pending_destroy.clone(),
            waker: poller.waker.clone(),
        };
        let known = poll_group.queues.iter().position(|queue| Arc::ptr_eq(&queue.shared, &shared));
        let index = known.unwrap_or(poll_group.queues.len());
        if known.is_none() {
            let watch = || Watch::new(&poller.sources, shared.raw.event_fd().try_clone_to_owned()?);
            let watch = watch().during("watching a completion queue")?;
            let cq_slots = (0..shared.cq_slot_count).map(|_| CqSlotState::default()).collect();
            poll_group.queues.push(Queue { shared, watch, cq_slots });
        }
        let cq_slot = &mut poll_group.queues[index].cq_slots[usize::from(cq_slot_index)];
        if let Some((id, outcome)) =
            cq_slot.early.take().filter(|(id, _)| id.generation == generation)
        {
            attached.with(|link| complete(link, id, outcome));
        }
        cq_slot.link = Some(attached.link.clone());
        Ok(attached)
    }

    pub(super) fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        action(self.link.borrow_mut().as_mut().expect("taken only on drop"))
    }
}

impl<T: CompletionHandler> Drop for Attached<T> {
    fn drop(&mut self) {
        let handler = self.link.take().expect("taken only here");
        let is_over = handler.qp_handle().pair.destroyed_flag();
        let (connection, posted_buffers) = handler.into_parts();
        let mut pending_destroy = self.pending_destroy.borrow_mut();
        pending_destroy
            .quarantines
            .push(Quarantine { posted_buffers: Some(posted_buffers), is_over });
        // The core wakes once the queue pair is gone, since someone may be waiting for a buffer.
        pending_destroy.deferred_drop.push(Box::new((connection, WakeOnDrop(self.waker.clone()))));
    }
}

impl fmt::Debug for PollGroup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("PollGroup")
            .field("queues", &self.queues.len())
            .finish_non_exhaustive()
    }
}

impl<T: CompletionHandler> fmt::Debug for Attached<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Attached").finish_non_exhaustive()
    }
}
