//! One queue of an NVMe host, on the card's C interface.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each pointer is valid by the C interface")]

use std::net::SocketAddrV4;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use ibverbs_sys::{self as sys, ibv_access_flags as Access};
use rustix::net::addr::SocketAddrArg;

use crate::card::{Card, rdma_cm as cm};
use crate::conformance::rig::spin_until;

pub(super) const COMMAND_BYTES: usize = 64;
const RESPONSE_BYTES: usize = 16;
const IS_SEND: u64 = 1 << 32;

pub(super) type Command = [u8; COMMAND_BYTES];

pub(super) enum Data {
    None,
    InCapsule(Vec<u8>),
    /// To be read or written. The relay is asked to invalidate its key.
    Keyed(Vec<u8>),
    /// A key that opens nothing, for this many bytes.
    Forged(u32),
}

#[derive(Debug)]
pub(super) struct Reply {
    pub id: usize,
    pub status: u16,
    pub result: u32,
    /// What the keyed memory holds now.
    pub data: Vec<u8>,
    pub was_invalidated: bool,
}

struct Memory {
    bytes: Vec<u8>,
    raw: *mut sys::ibv_mr,
}

impl Memory {
    fn new(domain: *mut sys::ibv_pd, mut bytes: Vec<u8>) -> Self {
        let access = Access::IBV_ACCESS_LOCAL_WRITE
            | Access::IBV_ACCESS_REMOTE_READ
            | Access::IBV_ACCESS_REMOTE_WRITE;
        let (start, length) = (bytes.as_mut_ptr(), bytes.len());
        let raw = unsafe {
            sys::ibv_reg_mr_iova2(domain, start.cast(), length, start.addr() as u64, access.0)
        };
        Self { bytes, raw }
    }

    fn span(&self) -> sys::ibv_sge {
        let (addr, length) = (self.bytes.as_ptr().addr() as u64, self.bytes.len() as u32);
        sys::ibv_sge { addr, length, lkey: unsafe { (*self.raw).lkey } }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        unsafe { sys::ibv_dereg_mr(self.raw) };
    }
}

struct Open {
    _capsule: Memory,
    data: Option<Memory>,
}

pub(super) struct Queue {
    channel: *mut cm::rdma_event_channel,
    id: *mut cm::rdma_cm_id,
    domain: *mut sys::ibv_pd,
    completions: *mut sys::ibv_cq,
    responses: Vec<Memory>,
    /// By command id.
    open: Vec<Option<Open>>,
    has_ended: bool,
}

impl Queue {
    /// Connects a queue that has no receive posted. A refusal comes with its private data.
    pub(super) fn dial(
        card: &Card,
        address: SocketAddrV4,
        depth: usize,
        greeting: &[u8],
    ) -> Result<Self, Vec<u8>> {
        let (channel, mut id) = (unsafe { cm::rdma_create_event_channel() }, null_mut());
        let (domain, completions) = unsafe {
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw((*channel).fd), true).unwrap();
            cm::rdma_create_id(channel, &mut id, null_mut(), cm::RDMA_PS_TCP);
            cm::rdma_resolve_addr(id, null_mut(), address.as_any().as_ptr().cast_mut().cast(), 0);
            let (context, entries) = ((*id).verbs, 2 * depth as i32);
            let events = sys::ibv_create_comp_channel(context);
            (
                sys::ibv_alloc_pd(context),
                sys::ibv_create_cq(context, entries, null_mut(), events, 0),
            )
        };
        card.with(|card| card.host_domains.push(domain.addr()));
        let mut wanted = sys::ibv_qp_init_attr {
            send_cq: completions,
            recv_cq: completions,
            cap: sys::ibv_qp_cap {
                max_send_wr: depth as u32,
                max_recv_wr: depth as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            ..Default::default()
        };
        let mut parameters = cm::rdma_conn_param {
            private_data: greeting.as_ptr().cast(),
            private_data_len: greeting.len() as u8,
            responder_resources: 1,
            rnr_retry_count: 7,
            ..unsafe { std::mem::zeroed() }
        };
        assert_eq!(unsafe { cm::rdma_create_qp(id, domain, &mut wanted) }, 0);
        assert_eq!(unsafe { cm::rdma_connect(id, &mut parameters) }, 0);
        let responses = (0..depth).map(|_| Memory::new(domain, vec![0; RESPONSE_BYTES])).collect();
        let open = (0..depth).map(|_| None).collect();
        let queue = Self { channel, id, domain, completions, responses, open, has_ended: false };
        let is_answer = |(kind, _): &(u32, _)| *kind != cm::RDMA_CM_EVENT_ADDR_RESOLVED;
        let (kind, reply) = spin_until("the relay's answer", || queue.event().filter(is_answer));
        if kind != cm::RDMA_CM_EVENT_ESTABLISHED {
            return Err(reply);
        }
        assert_eq!(reply[..4], [0, 0, depth as u8, 0]);
        Ok(queue)
    }

    /// With its private data.
    fn event(&self) -> Option<(u32, Vec<u8>)> {
        let mut event = null_mut();
        (unsafe { cm::rdma_get_cm_event(self.channel, &mut event) } == 0).then(|| unsafe {
            let (kind, parameters) = ((*event).event, &(*event).param.conn);
            let bytes = 0..usize::from(parameters.private_data_len);
            let data = bytes.map(|at| *parameters.private_data.cast::<u8>().add(at)).collect();
            cm::rdma_ack_cm_event(event);
            (kind, data)
        })
    }

    pub(super) fn has_ended(&mut self) -> bool {
        self.has_ended |= self.event().is_some();
        self.has_ended
    }

    fn post_receive(&self, index: usize) {
        let mut span = self.responses[index].span();
        let mut request = sys::ibv_recv_wr {
            wr_id: index as u64,
            next: null_mut(),
            sg_list: &mut span,
            num_sge: 1,
        };
        let result = unsafe {
            (*(*self.id).verbs).ops.post_recv.unwrap()((*self.id).qp, &mut request, &mut null_mut())
        };
        assert_eq!(result, 0);
    }

    pub(super) fn post_receives(&self, indices: std::ops::Range<usize>) {
        indices.for_each(|index| self.post_receive(index));
    }

    pub(super) fn in_flight(&self) -> usize {
        self.open.iter().flatten().count()
    }

    /// Returns the command's id.
    pub(super) fn submit(&mut self, mut command: Command, data: Data) -> usize {
        let keyed = |address: u64, length: u32, key: u32| {
            let length = &length.to_le_bytes()[..3];
            [&address.to_le_bytes(), length, &key.to_le_bytes(), &[0x4f]].concat()
        };
        let (sgl, tail, memory) = match data {
            Data::None => ([&[0; 15][..], &[0x40]].concat(), Vec::new(), None),
            Data::InCapsule(bytes) => {
                let length = (bytes.len() as u32).to_le_bytes();
                ([&[0; 8][..], &length, &[0, 0, 0, 1]].concat(), bytes, None)
            }
            Data::Keyed(bytes) => {
                let memory = Memory::new(self.domain, bytes);
                let sys::ibv_sge { addr, length, lkey } = memory.span();
                (keyed(addr, length, lkey), Vec::new(), Some(memory))
            }
            Data::Forged(length) => (keyed(4096, length, u32::MAX), Vec::new(), None),
        };
        command[24..40].copy_from_slice(&sgl);
        self.send([&command[..], &tail].concat(), memory)
    }

    pub(super) fn send_short_capsule(&mut self) {
        self.send(vec![0; COMMAND_BYTES - 1], None);
    }

    fn send(&mut self, mut capsule: Vec<u8>, data: Option<Memory>) -> usize {
        let id = self.open.iter().position(Option::is_none).expect("the queue has room");
        capsule[2] = id as u8;
        let capsule = Memory::new(self.domain, capsule);
        let mut span = capsule.span();
        let mut request = sys::ibv_send_wr {
            wr_id: IS_SEND,
            sg_list: &mut span,
            num_sge: 1,
            opcode: sys::ibv_wr_opcode::IBV_WR_SEND,
            send_flags: sys::ibv_send_flags::IBV_SEND_SIGNALED.0,
            ..Default::default()
        };
        let result = unsafe {
            (*(*self.id).verbs).ops.post_send.unwrap()((*self.id).qp, &mut request, &mut null_mut())
        };
        assert_eq!(result, 0);
        self.open[id] = Some(Open { _capsule: capsule, data });
        id
    }

    pub(super) fn poll(&mut self) -> Option<Reply> {
        let mut found = sys::ibv_wc::default();
        let poll = unsafe { (*(*self.id).verbs).ops.poll_cq.unwrap() };
        while unsafe { poll(self.completions, 1, &mut found) } == 1 {
            assert_eq!(found.error(), None);
            if found.wr_id() == IS_SEND {
                continue;
            }
            assert_eq!(found.len(), RESPONSE_BYTES);
            let response = self.responses[found.wr_id() as usize].bytes.clone();
            self.post_receive(found.wr_id() as usize);
            let field = |at: usize| u16::from_le_bytes([response[at], response[at + 1]]);
            let id = usize::from(field(12));
            let Open { data, .. } = self.open[id].take().expect("one response for each command");
            let was_invalidated = found.imm_data != 0;
            assert!(!was_invalidated || found.imm_data == data.as_ref().unwrap().span().lkey);
            return Some(Reply {
                id,
                status: field(14) >> 1,
                result: u32::from_le_bytes(response.as_chunks().0[0]),
                data: data.map_or(Vec::new(), |memory| memory.bytes.clone()),
                was_invalidated,
            });
        }
        None
    }

    /// The next reply, which must be a success.
    #[track_caller]
    pub(super) fn wait(&mut self) -> Reply {
        let reply = spin_until("a response", || {
            assert!(!self.has_ended(), "the relay has closed the queue");
            self.poll()
        });
        assert_eq!(reply.status, 0, "{:#x}", reply.status);
        reply
    }

    #[track_caller]
    pub(super) fn call(&mut self, command: Command, data: Data) -> Reply {
        let (id, reply) = (self.submit(command, data), self.wait());
        assert_eq!(reply.id, id);
        reply
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        unsafe {
            cm::rdma_disconnect(self.id);
            sys::ibv_destroy_qp((*self.id).qp);
            self.open.clear();
            self.responses.clear();
            sys::ibv_dealloc_pd(self.domain);
            sys::ibv_destroy_cq(self.completions);
            sys::ibv_destroy_comp_channel((*self.completions).channel);
            cm::rdma_destroy_id(self.id);
            cm::rdma_destroy_event_channel(self.channel);
        }
    }
}
