//! Queue pairs: posting, delivering and completing.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};

use ibverbs_sys::{
    self as sys, ibv_access_flags as Access, ibv_send_flags as Flags, ibv_wc_status as Status,
    ibv_wr_opcode as Opcode,
};

use super::{Handle, Health, World, pointer, world};

const INLINE_BYTES_MAX: u32 = 48;
const SPANS_MAX: u32 = 3;
const LOCAL: Access = Access::IBV_ACCESS_LOCAL_WRITE;
const READABLE: Access = Access::IBV_ACCESS_REMOTE_READ;
const WRITABLE: Access = Access::IBV_ACCESS_REMOTE_WRITE;
const JUNK: u8 = 0xa5;

/// The states of a send, as the first byte of its frame tells them; a receive; and NVMe's requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Credit,
    Inject,
    Eager,
    Offer,
    Pull,
    Receive,
    Capsule,
    Fetch,
    Push,
    Response,
}

impl Kind {
    fn is_read(self) -> bool {
        matches!(self, Self::Pull | Self::Fetch)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Step {
    /// The post call stops here, with the earlier part of its chain posted.
    Post,
    /// The request never arrives, and the retries run out.
    Transit,
    /// The request arrives, but the acknowledgement never does.
    Acknowledgement,
    /// The queue pair fails first.
    Flush,
    /// The device dies with it, and completes nothing.
    Silence,
}

#[derive(Clone, Copy)]
struct Span {
    address: u64,
    length: usize,
    key: u32,
}

impl Span {
    fn bytes<'a>(self) -> &'a mut [u8] {
        unsafe { std::slice::from_raw_parts_mut(pointer(self.address as Handle), self.length) }
    }

    /// For the log. Frames are shorter than any block.
    fn tag(self) -> Option<u64> {
        (self.length >= 512).then(|| u64::from_le_bytes(self.bytes().as_chunks().0[0]))
    }

    fn list(first: *const sys::ibv_sge, count: c_int) -> Vec<Self> {
        let raw = unsafe { std::slice::from_raw_parts(first, count as usize) };
        raw.iter()
            .map(|raw| Self { address: raw.addr, length: raw.length as usize, key: raw.lkey })
            .collect()
    }
}

fn gather(spans: &[Span]) -> Vec<u8> {
    spans.iter().map(|span| &*span.bytes()).collect::<Vec<_>>().concat()
}

/// A request, for as long as the card may touch its memory.
struct Request {
    serial: u64,
    id: u64,
    spans: Vec<Span>,
    /// What that memory must hold meanwhile.
    content: Vec<u8>,
    is_read: bool,
    has_completion: bool,
}

/// A request of the send queue that has not been carried out.
struct Departure {
    kind: Kind,
    bytes: Vec<u8>,
    /// The address and key, for a READ or a WRITE.
    remote: (u64, u32),
    invalidates: Option<u32>,
    is_signalled: bool,
    fault: Option<Step>,
}

enum Arrival {
    Nothing,
    /// With the key that they have invalidated.
    Bytes(Vec<u8>, Option<u32>),
    /// Fetched as late as can be, from this queue pair's side.
    Remote(Handle, Span),
}

struct Completion {
    pair: Handle,
    is_receive: bool,
    serial: u64,
    id: u64,
    status: u32,
    arrival: Arrival,
}

pub(super) struct Queue {
    pub channel: Handle,
    pub unacknowledged: i64,
    pub is_dead: bool,
    pub polled_by: Option<std::thread::ThreadId>,
    capacity: usize,
    is_armed: bool,
    entries: VecDeque<Completion>,
}

impl Queue {
    pub(super) fn new(channel: Handle, capacity: usize) -> Self {
        Self {
            channel,
            unacknowledged: 0,
            is_dead: false,
            polled_by: None,
            capacity,
            is_armed: false,
            entries: VecDeque::new(),
        }
    }
}

pub(super) struct Pair {
    pub device: Handle,
    pub domain: Handle,
    /// The domain that it was made with, which may be `domain` itself.
    pub parent_domain: Handle,
    pub queue: Handle,
    pub number: u64,
    pub peer: Option<Handle>,
    pub reads_max: usize,
    pub lets_peer_wait: bool,
    id: Handle,
    limits: sys::ibv_qp_cap,
    is_broken: bool,
    /// Sends and receives. Each keeps its slot until a completion of it, or of a later one, is polled.
    requests: [VecDeque<Request>; 2],
    /// The last of its sends, if the first of those has found the peer not ready.
    departures: VecDeque<Departure>,
}

fn serial() -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    COUNT.fetch_add(1, Ordering::Relaxed)
}

impl Pair {
    pub(super) fn new(
        device: Handle,
        id: Handle,
        domain: Handle,
        wanted: &sys::ibv_qp_init_attr,
    ) -> Option<Self> {
        let (limits, queue) = (wanted.cap, wanted.send_cq.addr());
        let fits = limits.max_inline_data <= INLINE_BYTES_MAX
            && limits.max_send_sge.max(limits.max_recv_sge) <= SPANS_MAX;
        let requests = Default::default();
        fits.then(|| Self {
            device,
            domain,
            parent_domain: domain,
            queue,
            number: serial(),
            peer: None,
            reads_max: 0,
            lets_peer_wait: false,
            id,
            limits,
            is_broken: false,
            requests,
            departures: VecDeque::new(),
        })
    }

    pub(super) fn is_for_data(&self) -> bool {
        self.limits.max_send_wr > 1
    }

    pub(super) fn uses(&self, key: u32) -> bool {
        self.requests
            .iter()
            .flatten()
            .flat_map(|request| &request.spans)
            .any(|span| span.key == key)
    }
}

impl World {
    fn pair(&mut self, pair: Handle) -> &mut Pair {
        self.pairs.get_mut(&pair).expect("the queue pair is alive")
    }

    fn opens(&self, pair: Handle, span: Span, access: Access) -> bool {
        let Some(pair) = self.pairs.get(&pair) else { return false };
        self.memory.values().any(|memory| {
            (memory.domain, memory.key) == (pair.domain, span.key)
                && memory.access & access.0 != 0
                && !memory.is_invalidated
                && memory.range.start <= span.address
                && span.address + span.length as u64 <= memory.range.end
        })
    }

    /// For the request at this index of its queue.
    fn complete(
        &mut self,
        pair: Handle,
        is_receive: bool,
        index: usize,
        status: u32,
        arrival: Arrival,
    ) {
        let state = self.pair(pair);
        let (device, handle, request) =
            (state.device, state.queue, &mut state.requests[usize::from(is_receive)][index]);
        request.has_completion = true;
        let completion = Completion {
            pair,
            is_receive,
            serial: request.serial,
            id: request.id,
            status,
            arrival,
        };
        let (is_sound, queue) = (self.is_sound(device), self.queues.get_mut(&handle).unwrap());
        if is_sound && !queue.is_dead {
            queue.entries.push_back(completion);
            let fits = queue.entries.len() <= queue.capacity;
            if std::mem::take(&mut queue.is_armed) {
                self.channels.get_mut(&queue.channel).unwrap().push(handle);
            }
            self.require(device, fits, "a completion queue overflowed");
        }
    }

    /// Flushes all that no completion covers yet, even sends that were delivered long ago.
    pub(super) fn break_pair(&mut self, pair: Handle) {
        let Some(state) = self.pairs.get_mut(&pair) else { return };
        state.is_broken = true;
        state.departures.clear();
        for is_receive in [false, true] {
            let requests = &self.pairs[&pair].requests[usize::from(is_receive)];
            let first = requests
                .iter()
                .rposition(|request| request.has_completion)
                .map_or(0, |last| last + 1);
            for index in first..requests.len() {
                self.complete(
                    pair,
                    is_receive,
                    index,
                    Status::IBV_WC_WR_FLUSH_ERR,
                    Arrival::Nothing,
                );
            }
        }
    }

    fn due_fault(&mut self, pair: Handle, kind: Kind) -> Option<Step> {
        let Pair { device, .. } =
            *self.pairs.get(&pair).filter(|pair| pair.is_for_data() && !pair.is_broken)?;
        let fault = &mut self.behaviour(device).fault;
        let (_, step, passes) = fault.as_mut().filter(|fault| fault.0 == kind)?;
        let step = *step;
        match passes.checked_sub(1) {
            Some(fewer) => *passes = fewer,
            None => *fault = None,
        }
        fault.is_none().then_some(step)
    }

    /// Takes a request into its queue. Says whether it is to be carried out.
    fn enqueue(
        &mut self,
        pair: Handle,
        kind: Kind,
        id: u64,
        spans: Vec<Span>,
        fault: Option<Step>,
    ) -> Result<bool, c_int> {
        let (is_receive, is_read) = (kind == Kind::Receive, kind.is_read());
        let Pair { device, limits, reads_max, ref requests, .. } = self.pairs[&pair];
        let (requests, depth) = (
            &requests[usize::from(is_receive)],
            if is_receive { limits.max_recv_wr } else { limits.max_send_wr },
        );
        let (index, reads) =
            (requests.len(), requests.iter().filter(|request| request.is_read).count());
        let spans_max = if is_read {
            1
        } else if is_receive {
            limits.max_recv_sge
        } else {
            limits.max_send_sge
        };
        let are_valid = spans.iter().all(|span| span.length > 0 && self.opens(pair, *span, LOCAL));
        let is_allowed = self.require(device, index < depth as usize, "a queue overflowed")
            && self.require(device, spans.len() <= spans_max as usize, "too many spans")
            && self.require(device, are_valid, "a span that is empty or not registered")
            && self.require(device, !is_read || reads < reads_max, "too many READs at a time");
        if !is_allowed || fault == Some(Step::Post) {
            return Err(libc::ENOMEM);
        }
        if is_receive || is_read {
            spans.iter().for_each(|span| span.bytes().fill(JUNK));
        }
        let request = Request {
            serial: serial(),
            id,
            content: gather(&spans),
            spans,
            is_read,
            has_completion: false,
        };
        self.pair(pair).requests[usize::from(is_receive)].push_back(request);
        if fault == Some(Step::Silence) {
            self.devices.get_mut(&device).unwrap().health = Health::Dead;
            self.raise(device, sys::IBV_EVENT_DEVICE_FATAL, 0);
        } else if fault == Some(Step::Flush) || self.pair(pair).is_broken {
            self.break_pair(pair);
            return Ok(false);
        }
        Ok(self.is_sound(device))
    }

    fn live_peer(&self, pair: Handle) -> Option<Handle> {
        self.pairs[&pair]
            .peer
            .filter(|peer| self.pairs.get(peer).is_some_and(|peer| !peer.is_broken))
    }

    fn next_receive(&self, pair: Handle) -> Option<usize> {
        self.pairs[&pair].requests[1].iter().position(|request| !request.has_completion)
    }

    fn deliver(&mut self, peer: Handle, bytes: Vec<u8>, invalidates: Option<u32>) -> u32 {
        let Pair { device, domain, id, ref requests, .. } = self.pairs[&peer];
        let fits = |&index: &usize| bytes.len() <= requests[1][index].content.len();
        let index = self.next_receive(peer).filter(fits);
        self.require(device, index.is_some(), "a message found no receive that fits it");
        let Some(index) = index else { return Status::IBV_WC_RNR_RETRY_EXC_ERR };
        for memory in self.memory.values_mut() {
            memory.is_invalidated |= (memory.domain, Some(memory.key)) == (domain, invalidates);
        }
        self.note_arrival(id, peer);
        let arrival = Arrival::Bytes(bytes, invalidates);
        self.complete(peer, true, index, Status::IBV_WC_SUCCESS, arrival);
        Status::IBV_WC_SUCCESS
    }

    fn send(&mut self, pair: Handle, request: &sys::ibv_send_wr) -> Result<(), c_int> {
        let (spans, has) = (Span::list(request.sg_list, request.num_sge), |flag: Flags| {
            request.send_flags & flag.0 != 0
        });
        let (Pair { device, limits, .. }, is_inline) =
            (&self.pairs[&pair], has(Flags::IBV_SEND_INLINE));
        let (device, bytes) = (*device, gather(&spans));
        let fits_inline = spans.len() == 1 && bytes.len() <= limits.max_inline_data as usize;
        self.require(
            device,
            !is_inline || fits_inline,
            "an inline send that is too long, or in pieces",
        );
        let invalidates = (request.opcode == Opcode::IBV_WR_SEND_WITH_INV)
            .then_some(unsafe { request.__bindgen_anon_1.invalidate_rkey });
        if invalidates.is_some() && self.behaviour(device).is_broadcom {
            return Err(libc::EINVAL);
        }
        let is_to_host = self.pairs[&pair].peer.is_some_and(|peer| self.is_host(peer));
        let kind = match (request.opcode, bytes.first().copied().unwrap_or_default()) {
            (Opcode::IBV_WR_RDMA_WRITE, _) => Kind::Push,
            (Opcode::IBV_WR_RDMA_READ, _) if is_to_host => Kind::Fetch,
            (Opcode::IBV_WR_RDMA_READ, _) => Kind::Pull,
            _ if is_to_host => Kind::Response,
            _ if self.is_host(pair) => Kind::Capsule,
            (_, 1) => Kind::Credit,
            (_, 3) => Kind::Offer,
            _ if is_inline => Kind::Inject,
            _ => Kind::Eager,
        };
        let is_signalled = has(Flags::IBV_SEND_SIGNALED);
        if is_signalled {
            self.log(pair, |log| log.signalled.push(pair));
        }
        spans.iter().filter(|_| !kind.is_read()).for_each(|&span| self.log_source(pair, span));
        let (fault, kept) =
            (self.due_fault(pair, kind), if is_inline { Vec::new() } else { spans });
        if self.enqueue(pair, kind, request.wr_id, kept, fault)? {
            let remote = unsafe { (request.wr.rdma.remote_addr, request.wr.rdma.rkey) };
            let departures = &mut self.pair(pair).departures;
            departures.push_back(Departure {
                kind,
                bytes,
                remote,
                invalidates,
                is_signalled,
                fault,
            });
            if departures.len() == 1 {
                self.depart(pair);
            }
        }
        Ok(())
    }

    /// Carries out its requests in order, up to a send that must wait for a receive.
    fn depart(&mut self, pair: Handle) {
        while let Some(&Departure { kind, fault, .. }) = self.pairs[&pair].departures.front() {
            let peer = self.live_peer(pair).filter(|_| fault != Some(Step::Transit));
            let is_not_ready =
                |peer| self.pairs[&peer].lets_peer_wait && self.next_receive(peer).is_none();
            if !kind.is_read() && kind != Kind::Push && peer.is_some_and(is_not_ready) {
                return self.behaviour(self.pairs[&pair].device).not_ready.push(kind);
            }
            let Pair { requests: [sends, _], departures, .. } = self.pair(pair);
            let index = sends.len() - departures.len();
            let Departure { bytes, remote, invalidates, is_signalled, .. } =
                departures.pop_front().unwrap();
            let (mut status, arrival) = match peer {
                None => (Status::IBV_WC_RETRY_EXC_ERR, Arrival::Nothing),
                Some(peer) if kind.is_read() => self.fetch(peer, remote, bytes.len()),
                Some(peer) if kind == Kind::Push => {
                    (self.put(peer, remote, &bytes), Arrival::Nothing)
                }
                Some(peer) => (self.deliver(peer, bytes, invalidates), Arrival::Nothing),
            };
            if fault == Some(Step::Acknowledgement) {
                status = Status::IBV_WC_RETRY_EXC_ERR;
            }
            if status != Status::IBV_WC_SUCCESS || is_signalled {
                self.complete(pair, false, index, status, arrival);
            }
            if status != Status::IBV_WC_SUCCESS {
                self.break_pair(pair);
            }
        }
    }

    fn log_source(&mut self, pair: Handle, span: Span) {
        let Some(tag) = span.tag() else { return };
        self.log(pair, |log| log.sources.entry(tag).or_default().push((pair, span.address)));
    }

    fn fetch(&mut self, peer: Handle, source: (u64, u32), length: usize) -> (u32, Arrival) {
        let device = self.pairs[&peer].device;
        let card = self.behaviour(device);
        let (address, key) = card.forged_source.take().unwrap_or(source);
        card.last_source = Some((address, key));
        let span = Span { address, length, key };
        if !self.opens(peer, span, READABLE) {
            return (self.deny(peer), Arrival::Nothing);
        }
        self.log_source(peer, span);
        (Status::IBV_WC_SUCCESS, Arrival::Remote(peer, span))
    }

    fn put(&mut self, peer: Handle, (address, key): (u64, u32), bytes: &[u8]) -> u32 {
        let span = Span { address, length: bytes.len(), key };
        if !self.opens(peer, span, WRITABLE) {
            return self.deny(peer);
        }
        span.bytes().copy_from_slice(bytes);
        Status::IBV_WC_SUCCESS
    }

    /// The event is the only sign on that side.
    fn deny(&mut self, peer: Handle) -> u32 {
        self.pair(peer).is_broken = true;
        self.raise(self.pairs[&peer].device, sys::IBV_EVENT_QP_ACCESS_ERR, peer);
        Status::IBV_WC_REM_ACCESS_ERR
    }

    /// The card's last look at a request's memory.
    fn retire(&mut self, device: Handle, request: &Request) {
        self.require(
            device,
            gather(&request.spans) == request.content,
            "memory was reused while the card had it",
        );
    }

    /// Returns the status and the length, with the data in place only now.
    fn publish(&mut self, completion: Completion) -> (u32, usize) {
        let Completion { pair, is_receive, serial, mut status, arrival, .. } = completion;
        let bytes = match arrival {
            Arrival::Remote(peer, span) if self.opens(peer, span, READABLE) => {
                span.bytes().to_vec()
            }
            Arrival::Remote(..) => {
                status = Status::IBV_WC_RETRY_EXC_ERR;
                self.break_pair(pair);
                Vec::new()
            }
            Arrival::Bytes(bytes, _) => bytes,
            Arrival::Nothing => Vec::new(),
        };
        while let Some(state) = self.pairs.get_mut(&pair)
            && let requests = &mut state.requests[usize::from(is_receive)]
            && requests.front().is_some_and(|request| request.serial <= serial)
        {
            let (device, request) = (state.device, requests.pop_front().unwrap());
            self.retire(device, &request);
            let mut rest = if request.serial == serial && status == Status::IBV_WC_SUCCESS {
                &bytes[..]
            } else {
                &[]
            };
            for span in request.spans {
                let (part, later) = rest.split_at(rest.len().min(span.length));
                span.bytes()[..part.len()].copy_from_slice(part);
                rest = later;
                if let Some(tag) = span.tag().filter(|_| !part.is_empty()) {
                    self.log(pair, |log| log.targets.entry(tag).or_default().push(span.address));
                }
            }
        }
        (status, bytes.len())
    }
}

pub(super) unsafe extern "C" fn post_send(
    pair: *mut sys::ibv_qp,
    mut request: *mut sys::ibv_send_wr,
    bad: *mut *mut sys::ibv_send_wr,
) -> c_int {
    let world = &mut *world();
    world.check_sender(pair.addr());
    world.log(pair.addr(), |log| log.doorbells.push(pair.addr()));
    while let Some(next) = unsafe { request.as_ref() } {
        if let Err(errno) = world.send(pair.addr(), next) {
            unsafe { *bad = request };
            // As some providers do.
            return -errno;
        }
        request = next.next;
    }
    0
}

pub(super) unsafe extern "C" fn post_recv(
    pair: *mut sys::ibv_qp,
    mut request: *mut sys::ibv_recv_wr,
    bad: *mut *mut sys::ibv_recv_wr,
) -> c_int {
    let (world, pair) = (&mut *world(), pair.addr());
    while let Some(next) = unsafe { request.as_ref() } {
        let (spans, fault) =
            (Span::list(next.sg_list, next.num_sge), world.due_fault(pair, Kind::Receive));
        if let Err(errno) = world.enqueue(pair, Kind::Receive, next.wr_id, spans, fault) {
            unsafe { *bad = request };
            return errno;
        }
        request = next.next;
    }
    world.live_peer(pair).into_iter().for_each(|peer| world.depart(peer));
    0
}

/// The start of `ibv_wc`, whose fields are private.
#[repr(C)]
struct RawCompletion {
    id: u64,
    status: u32,
    opcode: u32,
    vendor_error: u32,
    length: u32,
    invalidated_key: u32,
}

pub(super) unsafe extern "C" fn poll_cq(
    queue: *mut sys::ibv_cq,
    room: c_int,
    found: *mut sys::ibv_wc,
) -> c_int {
    let world = &mut *world();
    if let Some(queue) = world.queues.get_mut(&queue.addr()) {
        queue.polled_by = Some(std::thread::current().id());
    }
    for count in 0..room {
        let is_sound = world.is_sound(world.objects[&queue.addr()]);
        let queue = world.queues.get_mut(&queue.addr()).filter(|queue| is_sound && !queue.is_dead);
        let Some(completion) = queue.and_then(|queue| queue.entries.pop_front()) else {
            return count;
        };
        let (id, is_receive) = (completion.id, completion.is_receive);
        let invalidated = if let Arrival::Bytes(_, key) = completion.arrival { key } else { None };
        let (status, length) = world.publish(completion);
        // Only a receive that succeeded has a length. The rest say the opposite of the truth.
        let is_success = status == Status::IBV_WC_SUCCESS;
        let length = if is_receive && is_success { length as u32 } else { 48 };
        let opcode = if is_receive == is_success {
            sys::ibv_wc_opcode::IBV_WC_RECV
        } else {
            sys::ibv_wc_opcode::IBV_WC_SEND
        };
        unsafe {
            found.add(count as usize).write_bytes(JUNK, 1);
            found.add(count as usize).cast::<RawCompletion>().write(RawCompletion {
                id,
                status,
                opcode,
                vendor_error: 0,
                length,
                invalidated_key: invalidated.unwrap_or(0),
            });
        }
    }
    room
}

pub(super) unsafe extern "C" fn req_notify_cq(queue: *mut sys::ibv_cq, _: c_int) -> c_int {
    let (world, handle) = (&mut *world(), queue.addr());
    let queue = world.queues.get_mut(&handle).unwrap();
    // A completion that was polled the moment it appeared may still use up this arming.
    queue.is_armed = fastrand::u8(..8) > 0;
    if !queue.is_armed {
        world.channels.get_mut(&queue.channel).unwrap().push(handle);
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(pair: *mut sys::ibv_qp) -> c_int {
    let world = &mut *world();
    let Pair { device, requests, .. } = world.pairs.remove(&pair.addr()).unwrap();
    requests.iter().flatten().for_each(|request| world.retire(device, request));
    world.destroy(pair.addr(), false)
}
