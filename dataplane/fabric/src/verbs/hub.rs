//! A core's completion queues: routes each completion to its link, and buries closed links.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use arrayvec::ArrayVec;

use super::berth::{Berth, Vitals};
use super::frame::WorkId;
use super::raw::DestroyedFlag;
use super::resources::CoreQueue;
use crate::error::During;
use crate::{Counters, Error, Poller, Remains, Waker, Watch};

const POLL_BATCH: usize = 32;

/// A queue pair on its core.
pub(super) trait Tenant: 'static {
    fn berth(&self) -> &Berth;

    fn vitals(&mut self) -> &mut Vitals;

    fn complete_receive(&mut self, number: u16, bytes: usize) -> Result<(), Error>;

    /// A signalled completion also retires the unsignalled requests before it.
    fn complete_sends(&mut self, number: u16) -> Result<(), Error>;

    /// Its connection, and the buffers that the card may touch until that is dropped.
    fn into_parts(self) -> (Remains, Box<dyn Any>)
    where
        Self: Sized;
}

/// After an error a tenant hears of no more completions, and so releases no more buffers.
fn complete(tenant: &mut dyn Tenant, id: WorkId, outcome: Result<usize, Error>) {
    tenant.vitals().bell.ring();
    let result = match outcome {
        _ if tenant.vitals().has_failed => return,
        Ok(bytes) if id.is_receive => tenant.complete_receive(id.number, bytes),
        Ok(_) => tenant.complete_sends(id.number),
        Err(error) => Err(error),
    };
    result.unwrap_or_else(|error| tenant.vitals().fail(error));
}

trait Occupancy {
    /// `None` once its handle is dropped.
    fn tenant(&mut self) -> Option<&mut dyn Tenant>;
}

impl<T: Tenant> Occupancy for Option<T> {
    fn tenant(&mut self) -> Option<&mut dyn Tenant> {
        Some(self.as_mut()?)
    }
}

#[derive(Default)]
struct SeatState {
    link: Option<Rc<RefCell<dyn Occupancy>>>,
    /// The peer's first message can complete before the connection has reached the core.
    early: Option<(WorkId, Result<usize, Error>)>,
}

struct Queue {
    shared: Arc<CoreQueue>,
    watch: Watch,
    seats: Vec<SeatState>,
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
            let Some(seat) = self.seats.get_mut(usize::from(id.seat)) else { continue };
            let mut link = seat.link.as_ref().map(|link| link.borrow_mut());
            match link.as_mut().and_then(|link| link.tenant()) {
                Some(link) if link.berth().seat.generation == id.generation => {
                    complete(link, id, completion.outcome());
                }
                // A late completion of the seat's last holder comes before any of the next one's.
                _ if id.is_receive && id.number == 0 => {
                    seat.early = Some((id, completion.outcome()))
                }
                _ => {}
            }
        }
        Ok(had_event || !batch.is_empty())
    }

    fn fail(&self, error: &Error) {
        self.shared.death.announce(Some(error.to_string()));
        for link in self.seats.iter().filter_map(|seat| seat.link.as_ref()) {
            if let Some(link) = link.borrow_mut().tenant() {
                link.vitals().fail(Error::Refused(error.to_string()));
            }
        }
    }
}

/// A closed link's buffers, which the card may still touch.
struct Quarantine {
    holdings: Option<Box<dyn Any>>,
    is_over: Arc<DestroyedFlag>,
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        if !self.is_over.is_set() {
            std::mem::forget(self.holdings.take());
        }
    }
}

/// Remains come first, so that at the very end queue pairs go before their buffers.
#[derive(Default)]
struct Graveyard {
    remains: Vec<Remains>,
    quarantines: Vec<Quarantine>,
}

struct WakeOnDrop(Arc<Waker>);

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.wake();
    }
}

#[derive(Default)]
pub(crate) struct Hub {
    queues: Vec<Queue>,
    graveyard: Rc<RefCell<Graveyard>>,
}

impl Hub {
    pub(crate) fn poll(&mut self, counters: &Counters) -> bool {
        if self.queues.is_empty() && self.graveyard.borrow().quarantines.is_empty() {
            return false;
        }
        self.poll_queues(counters)
    }

    #[inline(never)]
    fn poll_queues(&mut self, counters: &Counters) -> bool {
        let Graveyard { remains, quarantines } = &mut *self.graveyard.borrow_mut();
        let before = quarantines.len();
        quarantines.retain(|quarantine| !quarantine.is_over.is_set());
        let mut worked = quarantines.len() < before;
        self.queues.retain_mut(|queue| {
            let result = queue.poll(counters).inspect_err(|error| {
                queue.fail(error);
                remains.push(Box::new(queue.shared.clone()));
            });
            worked |= !matches!(result, Ok(false));
            result.is_ok()
        });
        worked
    }

    pub(crate) fn ring_all(&self) {
        let seats = self.queues.iter().flat_map(|queue| &queue.seats);
        for link in seats.filter_map(|seat| seat.link.as_ref()) {
            if let Some(link) = link.borrow_mut().tenant() {
                link.vitals().bell.ring();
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

    pub(crate) fn take_remains(&mut self) -> Option<Remains> {
        self.graveyard.borrow_mut().remains.pop()
    }
}

/// The owner's handle to a tenant, which the hub reaches too.
pub(super) struct Seated<T: Tenant> {
    link: Rc<RefCell<Option<T>>>,
    graveyard: Rc<RefCell<Graveyard>>,
    waker: Arc<Waker>,
}

impl<T: Tenant> Seated<T> {
    pub(super) fn new(tenant: T, poller: &mut Poller) -> Result<Self, Error> {
        let Berth { seat, severance, .. } = tenant.berth();
        assert!(severance.wakes(&poller.waker));
        let (shared, generation, seat_index) = (seat.queue.clone(), seat.generation, seat.index);
        let hub = &mut poller.verbs;
        let seated = Self {
            link: Rc::new(RefCell::new(Some(tenant))),
            graveyard: hub.graveyard.clone(),
            waker: poller.waker.clone(),
        };
        let known = hub.queues.iter().position(|queue| Arc::ptr_eq(&queue.shared, &shared));
        let index = known.unwrap_or(hub.queues.len());
        if known.is_none() {
            let watch = || Watch::new(&poller.sources, shared.raw.event_fd().try_clone_to_owned()?);
            let watch = watch().during("watching a completion queue")?;
            let seats = (0..shared.seat_count).map(|_| SeatState::default()).collect();
            hub.queues.push(Queue { shared, watch, seats });
        }
        let seat = &mut hub.queues[index].seats[usize::from(seat_index)];
        if let Some((id, outcome)) = seat.early.take().filter(|(id, _)| id.generation == generation)
        {
            seated.with(|link| complete(link, id, outcome));
        }
        seat.link = Some(seated.link.clone());
        Ok(seated)
    }

    pub(super) fn with<R>(&self, action: impl FnOnce(&mut T) -> R) -> R {
        action(self.link.borrow_mut().as_mut().expect("taken only on drop"))
    }
}

impl<T: Tenant> Drop for Seated<T> {
    fn drop(&mut self) {
        let tenant = self.link.take().expect("taken only here");
        let is_over = tenant.berth().pair.destroyed_flag();
        let (connection, holdings) = tenant.into_parts();
        let mut graveyard = self.graveyard.borrow_mut();
        graveyard.quarantines.push(Quarantine { holdings: Some(holdings), is_over });
        // The core wakes once the queue pair is gone, since someone may be waiting for a buffer.
        graveyard.remains.push(Box::new((connection, WakeOnDrop(self.waker.clone()))));
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Hub").field("queues", &self.queues.len()).finish_non_exhaustive()
    }
}

impl<T: Tenant> fmt::Debug for Seated<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Seated").finish_non_exhaustive()
    }
}
