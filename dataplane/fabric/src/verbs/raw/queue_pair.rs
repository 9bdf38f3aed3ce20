//! Reliable queue pairs, and the chains of work requests that are posted to them.

use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use ibverbs_sys::{self as sys, ibv_send_flags as Flags, ibv_wr_opcode as Opcode};

use super::thread_domain::{ParentDomain, ThreadDomain};
use super::{
    CompletionQueue, ConnectionId, Registration, Span, check_code, check_errno, created, rdma_cm,
};
use crate::Error;

/// No attribute gives the inline limit, so we ask for these in turn: mlx5's fast doorbell, then
/// the limits of irdma, bnxt and siw.
const INLINE_STEPS: [u32; 6] = [236, 216, 96, 80, 48, 0];
const SPANS_MAX: usize = 2;

/// When a device is removed, Linux first fails every call with EIO, and only then destroys what was
/// on the device. No call tells when it has finished, so it gets this long.
const REMOVAL_GRACE: Duration = Duration::from_secs(5);

/// From when the card can touch none of the memory that was posted to a queue pair. That time may
/// never come.
#[derive(Debug, Default)]
pub(crate) struct DestroyedFlag(OnceLock<Instant>);

impl DestroyedFlag {
    pub(crate) fn is_set(&self) -> bool {
        self.0.get().is_some_and(|&from| from <= Instant::now())
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Depths {
    pub send: usize,
    pub receive: usize,
}

#[derive(Debug)]
pub(crate) struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    inline_bytes: usize,
    is_destroyed: Arc<DestroyedFlag>,
    /// No core takes this lock.
    id: Mutex<ConnectionId>,
    _queue: Arc<CompletionQueue>,
    _parent_domain: Option<ParentDomain>,
    _memory: Vec<Arc<Registration>>,
}

// SAFETY: providers lock a queue pair that is in no thread domain. Of one that is, `post_sends` asks
// what takes the locks' place, and its state changes only before its first send and in `drop`.
unsafe impl Send for QueuePair {}
// SAFETY: as for Send.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// `memory` is all that its requests will name, and all of one domain on the id's device.
    pub(crate) fn new(
        id: ConnectionId,
        queue: &Arc<CompletionQueue>,
        thread_domain: Option<&Arc<ThreadDomain>>,
        memory: Vec<Arc<Registration>>,
        depths: Depths,
    ) -> Result<Self, Error> {
        let domain = memory[0].domain();
        let parent_domain = thread_domain.and_then(|thread| ParentDomain::new(domain, thread));
        let domain = parent_domain.as_ref().map_or(domain.raw(), ParentDomain::raw);
        let create = |max_inline_data| {
            let mut attributes = sys::ibv_qp_init_attr {
                send_cq: queue.raw(),
                recv_cq: queue.raw(),
                qp_type: sys::ibv_qp_type::IBV_QPT_RC,
                cap: sys::ibv_qp_cap {
                    max_send_wr: depths.send as u32,
                    max_recv_wr: depths.receive as u32,
                    max_send_sge: SPANS_MAX as u32,
                    max_recv_sge: SPANS_MAX as u32,
                    max_inline_data,
                },
                ..Default::default()
            };
            // SAFETY: the id, domain and queue are alive, and the queue pair keeps all three.
            let result = unsafe { rdma_cm::rdma_create_qp(id.raw(), domain, &mut attributes) };
            check_errno(result, "making a queue pair")?;
            Ok(attributes.cap.max_inline_data.min(max_inline_data) as usize)
        };
        let [first, rest @ ..] = INLINE_STEPS;
        let inline_bytes = (rest.into_iter())
            .fold(create(first), |result: Result<_, Error>, step| {
                result.or_else(|_| create(step))
            })?;
        // SAFETY: the id is alive, and the library has just stored the queue pair in it.
        let raw = created(unsafe { (*id.raw()).qp }, "making a queue pair")?;
        Ok(Self {
            raw,
            inline_bytes,
            is_destroyed: Arc::default(),
            id: Mutex::new(id),
            _queue: queue.clone(),
            _parent_domain: parent_domain,
            _memory: memory,
        })
    }

    pub(crate) fn id(&self) -> MutexGuard<'_, ConnectionId> {
        self.id.lock().expect("no holder panics")
    }

    pub(crate) fn identity(&self) -> usize {
        self.raw.addr().get()
    }

    pub(crate) fn inline_bytes(&self) -> usize {
        self.inline_bytes
    }

    pub(crate) fn destroyed_flag(&self) -> Arc<DestroyedFlag> {
        self.is_destroyed.clone()
    }

    /// Posts the chain with one doorbell, and empties it. After an error some of it may be posted.
    ///
    /// # Safety
    /// Until a request is known to be complete, or the destroyed flag is set, nothing may change
    /// the memory that it sends, nor use the memory that it reads into. One thread at a time sends
    /// on the queue pairs of a thread domain, and no other then posts to this one.
    pub(crate) unsafe fn post_sends(&self, chain: &mut SendChain) -> Result<(), Error> {
        let first =
            chain.0.link(|request, next, spans| (request.next, request.sg_list) = (next, spans));
        // SAFETY: the header's inline function makes this same call. The chain's pointers lead
        // into the chain, which is borrowed; the caller answers for the memory that it names.
        let result = first.map_or(0, |first| unsafe {
            let post = (*(*self.raw.as_ptr()).context).ops.post_send.expect("every provider sends");
            post(self.raw.as_ptr(), first, &mut null_mut())
        });
        chain.0.clear();
        check_code(result, "posting a send")
    }

    /// # Safety
    /// Until a request completes, or the destroyed flag is set, nothing may use its memory.
    pub(crate) unsafe fn post_receives(&self, chain: &mut ReceiveChain) -> Result<(), Error> {
        let first =
            chain.0.link(|request, next, spans| (request.next, request.sg_list) = (next, spans));
        // SAFETY: as in `post_sends`.
        let result = first.map_or(0, |first| unsafe {
            let post =
                (*(*self.raw.as_ptr()).context).ops.post_recv.expect("every provider receives");
            post(self.raw.as_ptr(), first, &mut null_mut())
        });
        chain.0.clear();
        check_code(result, "posting a receive")
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        let id = self.id();
        id.disconnect();
        // SAFETY: nobody else has the queue pair or the id. This is what `rdma_destroy_qp` does for
        // a queue pair with our own queues, except that it keeps the result.
        let result = unsafe {
            (*id.raw()).qp = null_mut();
            sys::ibv_destroy_qp(self.raw.as_ptr())
        };
        let delay = match result.abs() {
            0 => Duration::ZERO,
            // Keeping a removed device's buffers for good could starve the volume.
            libc::EIO => REMOVAL_GRACE,
            _ => return,
        };
        _ = self.is_destroyed.0.set(Instant::now() + delay);
    }
}

/// Work requests and their spans, in memory that is allocated once.
struct Chain<R> {
    requests: Vec<R>,
    spans: Vec<[sys::ibv_sge; SPANS_MAX]>,
}

impl<R> Chain<R> {
    fn new(capacity: usize) -> Self {
        Self { requests: Vec::with_capacity(capacity), spans: Vec::with_capacity(capacity) }
    }

    fn push(&mut self, request: R, first: Span, second: Option<Span>) {
        let raw =
            |span: Span| sys::ibv_sge { addr: span.address, length: span.length, lkey: span.key };
        self.requests.push(request);
        self.spans.push([raw(first), second.map(raw).unwrap_or_default()]);
    }

    /// Points each request at the next and at its spans. Returns the first.
    fn link(&mut self, set: impl Fn(&mut R, *mut R, *mut sys::ibv_sge)) -> Option<*mut R> {
        let (requests, spans, count) =
            (self.requests.as_mut_ptr(), self.spans.as_mut_ptr(), self.requests.len());
        for index in 0..count {
            let next =
                if index + 1 < count { requests.wrapping_add(index + 1) } else { null_mut() };
            // SAFETY: the index is in range, and no other reference into the vector exists.
            set(unsafe { &mut *requests.add(index) }, next, spans.wrapping_add(index).cast());
        }
        (count > 0).then_some(requests)
    }

    fn clear(&mut self) {
        self.requests.clear();
        self.spans.clear();
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Verb {
    /// Copied into the request by the post call. Exactly one span, as some cards drop the others.
    SendInline(Span),
    Send(Span, Option<Span>),
    Read {
        into: Span,
        remote_address: u64,
        remote_key: u32,
    },
    Write {
        from: Span,
        remote_address: u64,
        remote_key: u32,
    },
    /// A send that also makes a key of the peer's invalid.
    Invalidate {
        from: Span,
        is_inline: bool,
        remote_key: u32,
    },
}

pub(crate) struct SendChain(Chain<sys::ibv_send_wr>);

impl SendChain {
    pub(crate) fn new(capacity: usize) -> Self {
        Self(Chain::new(capacity))
    }

    pub(crate) fn push(&mut self, id: u64, verb: Verb, signalled: bool) {
        let mut request =
            sys::ibv_send_wr { wr_id: id, opcode: Opcode::IBV_WR_SEND, ..Default::default() };
        if signalled {
            request.send_flags |= Flags::IBV_SEND_SIGNALED.0;
        }
        let (first, second) = match verb {
            Verb::SendInline(span) => {
                request.send_flags |= Flags::IBV_SEND_INLINE.0;
                (span, None)
            }
            Verb::Send(first, second) => (first, second),
            Verb::Read { into, remote_address, remote_key } => {
                request.opcode = Opcode::IBV_WR_RDMA_READ;
                request.wr.rdma.remote_addr = remote_address;
                request.wr.rdma.rkey = remote_key;
                (into, None)
            }
            Verb::Write { from, remote_address, remote_key } => {
                request.opcode = Opcode::IBV_WR_RDMA_WRITE;
                request.wr.rdma.remote_addr = remote_address;
                request.wr.rdma.rkey = remote_key;
                (from, None)
            }
            Verb::Invalidate { from, is_inline, remote_key } => {
                request.opcode = Opcode::IBV_WR_SEND_WITH_INV;
                request.__bindgen_anon_1.invalidate_rkey = remote_key;
                request.send_flags |= if is_inline { Flags::IBV_SEND_INLINE.0 } else { 0 };
                (from, None)
            }
        };
        // To some cards a span of length 0 means 2 GiB.
        request.num_sge = i32::from(first.length > 0) + i32::from(second.is_some());
        self.0.push(request, first, second);
    }
}

pub(crate) struct ReceiveChain(Chain<sys::ibv_recv_wr>);

impl ReceiveChain {
    pub(crate) fn new(capacity: usize) -> Self {
        Self(Chain::new(capacity))
    }

    pub(crate) fn push(&mut self, id: u64, first: Span, second: Option<Span>) {
        let num_sge = 1 + i32::from(second.is_some());
        self.0.push(sys::ibv_recv_wr { wr_id: id, num_sge, ..Default::default() }, first, second);
    }
}
