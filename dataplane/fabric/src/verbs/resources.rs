//! What connections share: a core's completion queues, and a pool's registrations.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use tercet_memory::Region;

use super::connection::DEPTHS;
use super::device::{Dependent, Device};
use super::raw::{CompletionQueue, Domain, Exposure, Registration, ThreadDomain};
use crate::disconnect::DisconnectSignal;
use crate::{EndpointContext, Error};

/// mlx5 adds one, rounds up to a power of two, and locks 64 bytes for each.
const QUEUE_ENTRIES: u32 = (1 << 14) - 1;

/// One core's completion queue on one device.
#[derive(Debug)]
pub(super) struct CoreQueue {
    pub raw: Arc<CompletionQueue>,
    /// For its queue pairs, on which only the thread that polls it sends.
    pub thread_domain: Option<Arc<ThreadDomain>>,
    pub death: Arc<DisconnectSignal>,
    /// A flush completes all requests of a queue pair at once, and a queue that overflows is dead,
    /// so only this many may share it.
    pub cq_slot_count: u8,
    vacant: Mutex<Vec<u8>>,
    generation: AtomicU32,
    pub device: Arc<Device>,
}

/// A queue pair's place on a core's queue.
#[derive(Debug)]
pub(super) struct CqSlot {
    pub queue: Arc<CoreQueue>,
    pub index: u8,
    /// Tells its completions from late ones of an earlier holder.
    pub generation: u32,
}

impl Drop for CqSlot {
    fn drop(&mut self) {
        self.queue.vacant.lock().expect("no holder panics").push(self.index);
    }
}

/// One core's queues.
#[derive(Debug)]
pub(crate) struct QueueCache {
    /// Counts the process's cores, in the order of their starts.
    core: u32,
    queues: Mutex<Vec<Arc<CoreQueue>>>,
}

impl Default for QueueCache {
    fn default() -> Self {
        static CORES: AtomicU32 = AtomicU32::new(0);
        Self { core: CORES.fetch_add(1, Ordering::Relaxed), queues: Mutex::default() }
    }
}

type Registrations = Vec<(Arc<Device>, Arc<Registration>)>;

/// Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct RegistrationCache(Arc<Mutex<Registrations>>);

/// A CQ slot on the owner's core's queue for this device. A second queue is made only when it is full.
pub(super) fn take_cq_slot(
    endpoint_context: &EndpointContext,
    device: &Arc<Device>,
) -> Result<CqSlot, Error> {
    let slot_on = |queue: &Arc<CoreQueue>| {
        let index = queue.vacant.lock().expect("no holder panics").pop()?;
        let generation = queue.generation.fetch_add(1, Ordering::Relaxed);
        Some(CqSlot { queue: queue.clone(), index, generation })
    };
    let QueueCache { core, queues } = &*endpoint_context.poller.queues;
    let mut queues = queues.lock().expect("no holder panics");
    queues.retain(|queue| !queue.death.has_happened());
    if let Some(cq_slot) =
        queues.iter().filter(|queue| Arc::ptr_eq(&queue.device, device)).find_map(slot_on)
    {
        return Ok(cq_slot);
    }
    let entries = QUEUE_ENTRIES.min(device.context.limits().completions);
    // Half, since some cards leave a destroyed queue pair's completions behind.
    let cq_slot_count = (entries as usize / (DEPTHS.send + DEPTHS.receive) / 2) as u8;
    let queue = Arc::new(CoreQueue {
        raw: CompletionQueue::new(&device.context, entries, *core)?,
        thread_domain: ThreadDomain::new(&device.context),
        death: DisconnectSignal::new(endpoint_context.poller.waker()),
        cq_slot_count,
        vacant: Mutex::new((0..cq_slot_count).rev().collect()),
        generation: AtomicU32::new(0),
        device: device.clone(),
    });
    let cq_slot = slot_on(&queue)
        .ok_or_else(|| Error::Rdma(format!("a completion queue holds only {entries} entries")))?;
    device.add_dependent(Dependent::Queue { identity: queue.raw.identity() }, &queue.death);
    queues.push(queue);
    Ok(cq_slot)
}

impl RegistrationCache {
    fn get_or_make(
        &self,
        device: &Arc<Device>,
        make: impl FnOnce() -> Result<Arc<Registration>, Error>,
    ) -> Result<Arc<Registration>, Error> {
        let mut known = self.0.lock().expect("no holder panics");
        known.retain(|(device, _)| !device.is_dead());
        if let Some((_, found)) = known.iter().find(|(other, _)| Arc::ptr_eq(other, device)) {
            return Ok(found.clone());
        }
        make().inspect(|made| known.push((device.clone(), made.clone())))
    }
}

/// The owner's memory, in a domain of its own: its key opens no other owner's.
pub(super) fn pool_registration(
    endpoint_context: &EndpointContext,
    device: &Arc<Device>,
) -> Result<Arc<Registration>, Error> {
    let exposure =
        Exposure::Readable { relaxed_ordering: endpoint_context.settings.relaxed_ordering };
    endpoint_context.registrations.get_or_make(device, || {
        Registration::new(&Domain::new(&device.context)?, endpoint_context.memory.clone(), exposure)
    })
}

/// The owner's pool and its reserve, in the device's closed domain.
pub(super) fn closed_registrations(
    context: &EndpointContext,
    device: &Arc<Device>,
) -> Result<Vec<Arc<Registration>>, Error> {
    let exposure = Exposure::Private { relaxed_ordering: context.settings.relaxed_ordering };
    let reserve = context.reserve.iter().map(|it| (it, &context.closed_reserve_registrations));
    let register = |(region, cache): (&Arc<Region>, &RegistrationCache)| {
        cache.get_or_make(device, || {
            Registration::new(&device.closed_domain()?, region.clone(), exposure)
        })
    };
    [(&context.memory, &context.closed_registrations)]
        .into_iter()
        .chain(reserve)
        .map(register)
        .collect()
}
