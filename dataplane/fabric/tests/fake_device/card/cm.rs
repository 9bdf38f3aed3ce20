//! librdmacm: ids, their events, and the making of connections.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ptr::null_mut;

use ibverbs_sys as sys;

use super::events::Events;
use super::objects::READS_MAX;
use super::{Handle, Health, World, failing, leak, pointer, wire, world};

#[allow(warnings, clippy::all, unreachable_pub, reason = "generated")]
pub(crate) mod bindings {
    use ibverbs_sys::*;
    use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};

    include!(concat!(env!("OUT_DIR"), "/rdma_cm.rs"));
}
use bindings::{self as cm, rdma_cm_event, rdma_cm_id, rdma_conn_param, rdma_event_channel};

const PRIVATE_DATA_BYTES: usize = 56;
const RETRY_FOR_EVER: u8 = 7;
const NOBODY_LISTENS: i32 = 8;
const APPLICATION_REJECTED: i32 = 28;

#[derive(Default)]
struct Event {
    kind: u32,
    status: i32,
    id: Handle,
    /// Whose destruction waits for its acknowledgement.
    counted_against: Handle,
    private_data: Vec<u8>,
    /// Incoming and outgoing.
    reads: (u8, u8),
}

#[derive(Default)]
struct Id {
    channel: Handle,
    port: u16,
    is_listening: bool,
    peer: Option<Handle>,
    pair: Option<Handle>,
    is_established: bool,
    /// The private data of its next event.
    reply: Vec<u8>,
}

#[derive(Default)]
pub(super) struct State {
    channels: BTreeMap<Handle, Events<Event>>,
    ids: BTreeMap<Handle, Id>,
    /// By the address of the C structure.
    unacknowledged: BTreeMap<Handle, Event>,
    ports_used: u16,
}

impl World {
    fn id(&mut self, id: Handle) -> &mut Id {
        self.cm.ids.get_mut(&id).expect("the id is alive")
    }

    fn tell(&mut self, id: Handle, kind: u32, status: i32) {
        let Some(state) = self.cm.ids.get_mut(&id) else { return };
        let private_data = std::mem::take(&mut state.reply);
        let event = Event { kind, status, id, counted_against: id, private_data, reads: (0, 0) };
        self.cm.channels.get_mut(&state.channel).unwrap().push(event);
    }

    fn ids_on(&self, device: Handle) -> Vec<Handle> {
        self.cm.ids.keys().copied().filter(|id| self.objects.get(id) == Some(&device)).collect()
    }

    pub(super) fn announce_removal(&mut self, device: Handle) {
        self.ids_on(device)
            .into_iter()
            .for_each(|id| self.tell(id, cm::RDMA_CM_EVENT_DEVICE_REMOVAL, 0));
    }

    pub(super) fn has_listener(&self, device: Handle) -> bool {
        self.ids_on(device).iter().any(|id| self.cm.ids[id].is_listening)
    }

    pub(super) fn wake_ids(&self, device: Handle) {
        self.ids_on(device)
            .iter()
            .for_each(|id| self.cm.channels[&self.cm.ids[id].channel].signal());
    }

    fn new_id(&mut self, channel: Handle) -> Handle {
        let id = leak(unsafe { std::mem::zeroed::<rdma_cm_id>() });
        self.cm.ids.insert(id, Id { channel, ..Id::default() });
        id
    }

    /// Both ends of every connection are on the device that has the listener's address.
    fn bind(&mut self, id: Handle, address: SocketAddrV4) -> Option<()> {
        let device = self.device_at(*address.ip())?;
        self.objects.insert(id, device);
        self.id(id).port = address.port();
        let raw = libc::sockaddr_in {
            sin_family: libc::AF_INET as u16,
            sin_port: address.port().to_be(),
            sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
            sin_zero: [0; 8],
        };
        let id = unsafe { &mut *pointer::<rdma_cm_id>(id) };
        (id.verbs, id.port_num) = (pointer(device), 1);
        unsafe {
            (&raw mut id.route.addr.__bindgen_anon_1).cast::<libc::sockaddr_in>().write(raw);
            (&raw mut id.route.addr.__bindgen_anon_2).cast::<libc::sockaddr_in>().write(raw);
        }
        Some(())
    }

    fn require_acknowledged(&mut self, id: Handle) {
        let is_acknowledged =
            self.cm.unacknowledged.values().all(|event| event.counted_against != id);
        if let Some(&device) = self.objects.get(&id) {
            self.require(device, is_acknowledged, "an id with an unacknowledged event");
        }
    }

    /// `None` for depths that the card does not have.
    fn take_parameters(
        &mut self,
        id: Handle,
        parameters: *const rdma_conn_param,
    ) -> Option<(Vec<u8>, (u8, u8))> {
        let parameters = unsafe { &*parameters };
        let (incoming, outgoing) = (parameters.responder_resources, parameters.initiator_depth);
        let mut data = match usize::from(parameters.private_data_len) {
            0 => Vec::new(),
            length => unsafe { std::slice::from_raw_parts(parameters.private_data.cast(), length) }
                .to_vec(),
        };
        if incoming.max(outgoing) > READS_MAX
            || data.len() > PRIVATE_DATA_BYTES
            || !self.is_sound(self.objects[&id])
        {
            return None;
        }
        data.resize(PRIVATE_DATA_BYTES, 0);
        let pair = self.id(id).pair.expect("it has a queue pair");
        let pair = self.pairs.get_mut(&pair).unwrap();
        pair.reads_max = outgoing.into();
        pair.lets_peer_wait = parameters.rnr_retry_count == RETRY_FOR_EVER;
        Some((data, (outgoing, incoming)))
    }

    fn establish(&mut self, id: Handle) {
        if !std::mem::replace(&mut self.id(id).is_established, true) {
            self.tell(id, cm::RDMA_CM_EVENT_ESTABLISHED, 0);
        }
    }

    /// A message has come to this id's queue pair.
    pub(super) fn note_arrival(&mut self, id: Handle, pair: Handle) {
        if !self.id(id).is_established {
            self.raise(self.objects[&id], sys::IBV_EVENT_COMM_EST, pair);
        }
    }

    fn part(&mut self, id: Handle) {
        let Some(peer) = self.id(id).peer.take() else { return };
        let Some(state) = self.cm.ids.get_mut(&peer) else { return };
        state.peer = None;
        // A removed device sends nothing.
        match (state.is_established, self.devices[&self.objects[&id]].health) {
            (_, Health::Unplugged) => {}
            (true, _) => self.tell(peer, cm::RDMA_CM_EVENT_DISCONNECTED, 0),
            (false, _) => self.tell(peer, cm::RDMA_CM_EVENT_REJECTED, APPLICATION_REJECTED),
        }
    }
}

fn read_address(address: *const libc::sockaddr_in) -> SocketAddrV4 {
    let address = unsafe { address.read_unaligned() };
    SocketAddrV4::new(
        Ipv4Addr::from_bits(u32::from_be(address.sin_addr.s_addr)),
        u16::from_be(address.sin_port),
    )
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_devices(_: *mut c_int) -> *mut *mut sys::ibv_context {
    let world = world();
    let present = world.devices.iter().filter(|(_, device)| device.health != Health::Unplugged);
    present
        .map(|(handle, _)| pointer(*handle))
        .chain([null_mut()])
        .collect::<Vec<_>>()
        .leak()
        .as_mut_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn rdma_free_devices(_: *mut *mut sys::ibv_context) {}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    let events = Events::new();
    let handle = leak(rdma_event_channel { fd: events.fd() });
    world().cm.channels.insert(handle, events);
    pointer(handle)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    let world = &mut *world();
    // Requests that nobody has seen are refused with their listener.
    for event in world.cm.channels.remove(&channel.addr()).unwrap().queue {
        if event.kind == cm::RDMA_CM_EVENT_CONNECT_REQUEST {
            world.part(event.id);
            world.cm.ids.remove(&event.id);
            world.objects.remove(&event.id);
        }
    }
    assert!(world.cm.ids.values().all(|id| id.channel != channel.addr()), "a channel with an id");
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    id: *mut *mut rdma_cm_id,
    _: *mut c_void,
    _: u32,
) -> c_int {
    unsafe { *id = pointer(world().new_id(channel.addr())) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    let (world, id) = (&mut *world(), id.addr());
    world.require_acknowledged(id);
    world.part(id);
    let has_pair =
        world.cm.ids.remove(&id).unwrap().pair.is_some_and(|pair| world.pairs.contains_key(&pair));
    if world.objects.contains_key(&id) {
        world.destroy(id, has_pair);
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> c_int {
    let (world, id) = (&mut *world(), id.addr());
    world.require_acknowledged(id);
    let old = std::mem::replace(&mut world.id(id).channel, channel.addr());
    let old = &mut world.cm.channels.get_mut(&old).unwrap().queue;
    let (moved, kept): (Vec<_>, Vec<_>) = old.drain(..).partition(|event| event.id == id);
    old.extend(kept);
    moved
        .into_iter()
        .for_each(|event| world.cm.channels.get_mut(&channel.addr()).unwrap().push(event));
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_bind_addr(id: *mut rdma_cm_id, address: *const libc::sockaddr_in) -> c_int {
    let (world, mut address) = (&mut *world(), read_address(address));
    if address.port() == 0 {
        world.cm.ports_used += 1;
        address.set_port(world.cm.ports_used);
    }
    world.bind(id.addr(), address).map_or_else(|| failing(libc::ENODEV, -1), |()| 0)
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: *mut rdma_cm_id, _: c_int) -> c_int {
    world().id(id.addr()).is_listening = true;
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    _: *mut c_void,
    peer: *const libc::sockaddr_in,
    _: c_int,
) -> c_int {
    let world = &mut *world();
    match world.bind(id.addr(), read_address(peer)) {
        Some(()) => world.tell(id.addr(), cm::RDMA_CM_EVENT_ADDR_RESOLVED, 0),
        None => world.tell(id.addr(), cm::RDMA_CM_EVENT_ADDR_ERROR, -libc::ENODEV),
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_resolve_route(id: *mut rdma_cm_id, _: c_int) -> c_int {
    world().tell(id.addr(), cm::RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    _: c_int,
    name: c_int,
    value: *const u8,
    length: usize,
) -> c_int {
    let world = &mut *world();
    if name as u32 == cm::RDMA_OPTION_ID_TOS {
        world.behaviour(world.objects[&id.addr()]).traffic_classes.push(unsafe { *value });
    }
    if length == 1 { 0 } else { failing(libc::EINVAL, -1) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    domain: *mut sys::ibv_pd,
    wanted: *mut sys::ibv_qp_init_attr,
) -> c_int {
    let (world, wanted) = (&mut *world(), unsafe { &*wanted });
    let device = world.objects[&id.addr()];
    let is_on_device = |handle: Handle| world.objects[&handle] == device;
    let fits = is_on_device(domain.addr())
        && is_on_device(wanted.send_cq.addr())
        && wanted.send_cq == wanted.recv_cq;
    let plain = world.parent_domains.get(&domain.addr()).map_or(domain.addr(), |it| it.domain);
    let pair = wire::Pair::new(device, id.addr(), plain, wanted).filter(|_| fits);
    let Some(mut pair) = pair else { return failing(libc::EINVAL, -1) };
    pair.parent_domain = domain.addr();
    let Some(handle) =
        world.create(device, sys::ibv_qp { context: pointer(device), ..Default::default() })
    else {
        return -1;
    };
    world.pairs.insert(handle, pair);
    world.id(id.addr()).pair = Some(handle);
    unsafe { (*id).qp = pointer(handle) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_connect(id: *mut rdma_cm_id, parameters: *const rdma_conn_param) -> c_int {
    let (world, id) = (&mut *world(), id.addr());
    let Some((private_data, reads)) = world.take_parameters(id, parameters) else {
        return failing(libc::EINVAL, -1);
    };
    let (device, port) = (world.objects[&id], world.id(id).port);
    let listens =
        |other: &Handle| world.cm.ids[other].is_listening && world.cm.ids[other].port == port;
    let Some(listener) = world.ids_on(device).into_iter().find(listens) else {
        world.tell(id, cm::RDMA_CM_EVENT_REJECTED, NOBODY_LISTENS);
        return 0;
    };
    let channel = world.id(listener).channel;
    let new = world.new_id(channel);
    world.bind(new, SocketAddrV4::new(world.devices[&device].address, port));
    (world.id(id).peer, world.id(new).peer) = (Some(new), Some(id));
    let kind = cm::RDMA_CM_EVENT_CONNECT_REQUEST;
    let request =
        Event { kind, status: 0, id: new, counted_against: listener, private_data, reads };
    world.cm.channels.get_mut(&channel).unwrap().push(request);
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_accept(id: *mut rdma_cm_id, parameters: *const rdma_conn_param) -> c_int {
    let (world, id) = (&mut *world(), id.addr());
    let Some(((reply, _), peer)) = world.take_parameters(id, parameters).zip(world.id(id).peer)
    else {
        return failing(libc::EINVAL, -1);
    };
    world.id(peer).reply = reply;
    let [near, far] = [id, peer].map(|id| world.id(id).pair.unwrap());
    for (pair, other) in [(near, far), (far, near)] {
        world.pairs.get_mut(&pair).into_iter().for_each(|pair| pair.peer = Some(other));
    }
    world.establish(peer);
    if !(world.pairs[&near].is_for_data() && world.behaviour(world.objects[&id]).loses_ready_to_use)
    {
        world.establish(id);
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: *mut rdma_cm_id, _: u32) -> c_int {
    world().establish(id.addr());
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: *mut rdma_cm_id, data: *const u8, length: u8) -> c_int {
    let world = &mut *world();
    if let Some(peer) = world.id(id.addr()).peer.filter(|_| length > 0) {
        world.id(peer).reply = unsafe { std::slice::from_raw_parts(data, length.into()) }.into();
    }
    world.part(id.addr());
    0
}

/// The peer's queue pair is not flushed by this.
#[unsafe(no_mangle)]
extern "C" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    let (world, id) = (&mut *world(), id.addr());
    world.id(id).pair.into_iter().for_each(|pair| world.break_pair(pair));
    world.part(id);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    found: *mut *mut rdma_cm_event,
) -> c_int {
    let world = &mut *world();
    let Some(event) = world.cm.channels.get_mut(&channel.addr()).unwrap().pop() else {
        return failing(libc::EAGAIN, -1);
    };
    let mut raw: rdma_cm_event = unsafe { std::mem::zeroed() };
    (raw.id, raw.event, raw.status) = (pointer(event.id), event.kind, event.status);
    let parameters = unsafe { &mut *raw.param.conn };
    (parameters.responder_resources, parameters.initiator_depth) = event.reads;
    if !event.private_data.is_empty() {
        parameters.private_data = event.private_data.as_ptr().cast();
        parameters.private_data_len = event.private_data.len() as u8;
    }
    let handle = leak(raw);
    world.cm.unacknowledged.insert(handle, event);
    unsafe { *found = pointer(handle) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    let acknowledged = world().cm.unacknowledged.remove(&event.addr());
    acknowledged.expect("an event is acknowledged once").private_data.fill(0xff);
    unsafe { event.write_bytes(0xff, 1) };
    0
}
