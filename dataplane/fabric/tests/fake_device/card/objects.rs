//! libibverbs: devices, domains, memory and completion queues.

use std::ffi::{c_char, c_int, c_void};
use std::net::Ipv4Addr;
use std::ops::Range;
use std::ptr::null_mut;

use ibverbs_sys::{self as sys, ibv_access_flags as Access};

use super::events::Events;
use super::{Device, Handle, Health, World, failing, leak, pointer, thread_domains, wire, world};

const VECTORS: i32 = 4;
const COMPLETIONS_MAX: i32 = 4096;
pub(super) const READS_MAX: u8 = 1;

pub(super) struct Memory {
    pub domain: Handle,
    pub range: Range<u64>,
    pub key: u32,
    pub access: u32,
    pub is_invalidated: bool,
}

pub(super) fn open_device(address: Ipv4Addr) -> Handle {
    let events = Events::new();
    let mut context =
        sys::ibv_context { async_fd: events.fd(), num_comp_vectors: VECTORS, ..Default::default() };
    context.device = pointer(leak(sys::ibv_device::default()));
    context.ops.post_send = Some(wire::post_send);
    context.ops.post_recv = Some(wire::post_recv);
    context.ops.poll_cq = Some(wire::poll_cq);
    context.ops.req_notify_cq = Some(wire::req_notify_cq);
    let (handle, health) = (thread_domains::extend(context), Health::Sound);
    world().devices.insert(handle, Device { address, health, events, unacknowledged: Vec::new() });
    handle
}

impl World {
    pub(super) fn create<T>(&mut self, device: Handle, object: T) -> Option<Handle> {
        let handle =
            self.is_sound(device).then(|| leak(object)).or_else(|| failing(libc::EIO, None))?;
        self.objects.insert(handle, device);
        self.note_command(device);
        Some(handle)
    }

    /// A real destroy call would fail for an object in use, and hang on an event.
    pub(super) fn destroy(&mut self, handle: Handle, is_in_use: bool) -> c_int {
        let device = self.objects.remove(&handle).expect("an object is destroyed once");
        self.note_command(device);
        let state = self.devices.get_mut(&device).unwrap();
        state.events.queue.retain(|(_, element)| *element != handle);
        let (is_acknowledged, health) = (!state.unacknowledged.contains(&handle), state.health);
        self.require(device, is_acknowledged, "destroyed with an unacknowledged async event");
        self.require(device, !is_in_use, "destroyed while in use");
        if health == Health::Unplugged { libc::EIO } else { 0 }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut sys::ibv_device {
    static LIST: [usize; 2] = [8, 0];
    unsafe { *count = 1 };
    LIST.as_ptr().cast_mut().cast()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_free_device_list(_: *mut *mut sys::ibv_device) {}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_device_name(_: *mut sys::ibv_device) -> *const c_char {
    c"strict0".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_query_device(
    context: *mut sys::ibv_context,
    found: *mut sys::ibv_device_attr,
) -> c_int {
    let (max_qp_rd_atom, max_qp_init_rd_atom) = (READS_MAX.into(), READS_MAX.into());
    let is_broadcom = world().behaviour(context.addr()).is_broadcom;
    unsafe {
        *found = sys::ibv_device_attr {
            vendor_id: if is_broadcom { 0x14e4 } else { 0 },
            device_cap_flags: sys::IBV_DEVICE_MEM_MGT_EXTENSIONS,
            max_cqe: COMPLETIONS_MAX,
            max_qp_rd_atom,
            max_qp_init_rd_atom,
            ..Default::default()
        };
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_async_event(
    context: *mut sys::ibv_context,
    event: *mut sys::ibv_async_event,
) -> c_int {
    let world = &mut *world();
    let device = world.devices.get_mut(&context.addr()).unwrap();
    let Some((kind, element)) = device.events.pop() else {
        return failing(
            if device.health == Health::Unplugged { libc::EIO } else { libc::EAGAIN },
            -1,
        );
    };
    device.unacknowledged.push(element);
    unsafe {
        ((*event).event_type, (*event).element.cq) = (kind, pointer(element));
    }
    EVENT_SOURCE.set(context.addr());
    0
}

thread_local! {
    /// An event does not name its device, and the provider acknowledges it on the spot.
    static EVENT_SOURCE: std::cell::Cell<Handle> = const { std::cell::Cell::new(0) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_ack_async_event(event: *mut sys::ibv_async_event) {
    let (world, device, element) =
        (&mut *world(), EVENT_SOURCE.get(), unsafe { (*event).element.cq.addr() });
    let waiting = &mut world.devices.get_mut(&device).unwrap().unacknowledged;
    let found =
        waiting.iter().position(|&other| other == element).map(|index| waiting.remove(index));
    world.require(device, found.is_some(), "an async event was acknowledged twice");
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: *mut sys::ibv_context) -> *mut sys::ibv_pd {
    world().create(context.addr(), sys::ibv_pd { context, handle: 0 }).map_or(null_mut(), pointer)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(domain: *mut sys::ibv_pd) -> c_int {
    let (world, domain) = (&mut *world(), domain.addr());
    let was_parent = world.parent_domains.remove(&domain).is_some();
    let is_in_use = was_parent && world.pairs.values().any(|pair| pair.parent_domain == domain)
        || world.parent_domains.values().any(|parent| parent.domain == domain)
        || world.memory.values().any(|memory| memory.domain == domain)
        || world.pairs.values().any(|pair| pair.domain == domain);
    world.destroy(domain, is_in_use)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(
    domain: *mut sys::ibv_pd,
    start: *mut c_void,
    length: usize,
    iova: u64,
    access: u32,
) -> *mut sys::ibv_mr {
    let (world, domain) = (&mut *world(), domain.addr());
    let (device, has) = (world.objects[&domain], |flag: Access| access & flag.0 != 0);
    world.require(
        device,
        iova == start.expose_provenance() as u64,
        "an address other than the memory's",
    );
    let is_hosts = world.behaviour(device).host_domains.contains(&domain);
    world.require(
        device,
        is_hosts || !has(Access::IBV_ACCESS_REMOTE_WRITE),
        "a peer was given the right to write",
    );
    let card = world.behaviour(device);
    card.registrations.push((length, access));
    let key = card.registrations.len() as u32;
    let refusal =
        card.refuses_relaxed_ordering.filter(|_| has(Access::IBV_ACCESS_RELAXED_ORDERING));
    if let Some(errno) = refusal.or(card.refuses_memory.filter(|_| length > 1 << 20)) {
        return failing(errno, null_mut());
    }
    let Some(handle) =
        world.create(device, sys::ibv_mr { lkey: key, rkey: key, ..Default::default() })
    else {
        return null_mut();
    };
    let range = iova..iova + length as u64;
    world.memory.insert(handle, Memory { domain, range, key, access, is_invalidated: false });
    // Success leaves errno as it may.
    failing(libc::EINVAL, pointer(handle))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(memory: *mut sys::ibv_mr) -> c_int {
    let world = &mut *world();
    let Memory { domain, key, .. } = world.memory.remove(&memory.addr()).unwrap();
    let is_in_use = world.pairs.values().any(|pair| pair.domain == domain && pair.uses(key));
    world.destroy(memory.addr(), is_in_use)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(
    context: *mut sys::ibv_context,
) -> *mut sys::ibv_comp_channel {
    let (world, events) = (&mut *world(), Events::new());
    let handle =
        world.create(context.addr(), sys::ibv_comp_channel { context, fd: events.fd(), refcnt: 0 });
    handle.inspect(|&handle| _ = world.channels.insert(handle, events)).map_or(null_mut(), pointer)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: *mut sys::ibv_comp_channel) -> c_int {
    let (world, channel) = (&mut *world(), channel.addr());
    world.channels.remove(&channel);
    let is_in_use = world.queues.values().any(|queue| queue.channel == channel);
    world.destroy(channel, is_in_use)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: *mut sys::ibv_context,
    entries: c_int,
    _: *mut c_void,
    channel: *mut sys::ibv_comp_channel,
    vector: c_int,
) -> *mut sys::ibv_cq {
    if entries > COMPLETIONS_MAX || !(0..VECTORS).contains(&vector) {
        return failing(libc::EINVAL, null_mut());
    }
    world().behaviour(context.addr()).vectors.insert(vector);
    let (world, queue) = (&mut *world(), wire::Queue::new(channel.addr(), entries as usize));
    let handle =
        world.create(context.addr(), sys::ibv_cq { context, channel, ..Default::default() });
    handle.inspect(|&handle| _ = world.queues.insert(handle, queue)).map_or(null_mut(), pointer)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(queue: *mut sys::ibv_cq) -> c_int {
    let (world, queue) = (&mut *world(), queue.addr());
    let is_acknowledged = world.queues.remove(&queue).unwrap().unacknowledged == 0;
    world.require(
        world.objects[&queue],
        is_acknowledged,
        "destroyed with an unacknowledged completion event",
    );
    let is_in_use = world.pairs.values().any(|pair| pair.queue == queue);
    world.destroy(queue, is_in_use)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut sys::ibv_comp_channel,
    queue: *mut *mut sys::ibv_cq,
    _: *mut *mut c_void,
) -> c_int {
    let world = &mut *world();
    let Some(handle) = world.channels.get_mut(&channel.addr()).unwrap().pop() else {
        return failing(libc::EAGAIN, -1);
    };
    world.queues.get_mut(&handle).unwrap().unacknowledged += 1;
    unsafe { *queue = pointer(handle) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(queue: *mut sys::ibv_cq, count: u32) {
    world().queues.get_mut(&queue.addr()).unwrap().unacknowledged -= i64::from(count);
}
