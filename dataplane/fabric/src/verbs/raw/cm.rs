//! rdma_cm ids. Each has an event channel of its own, so connections never wait on each other.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null, null_mut};
use std::{io, slice};

use rustix::net::SocketAddrAny;
use rustix::net::addr::{SocketAddrArg, SocketAddrStorage};

use super::{
    Context, check_errno, check_event, created, rdma_cm as cm, set_nonblocking, static_name,
};
use crate::Error;

const RESOLVE_TIMEOUT_MS: i32 = 2000;
/// 4.096 us times two to this power is 67 ms, and eight tries make about half a second.
const ACK_TIMEOUT_EXPONENT: u8 = 14;
const RETRIES: u8 = 7;
const RETRY_FOR_EVER: u8 = 7;
/// The InfiniBand reason for a rejection by the kernel because nobody listens.
const REJECTED_NO_LISTENER: i32 = 8;

#[derive(Debug)]
pub(crate) enum CmEvent {
    AddressResolved,
    RouteResolved,
    Established,
    Request {
        id: ConnectionId,
        asked: Parameters,
    },
    /// The id is of no more use.
    Ended(Error),
    Harmless,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Parameters {
    /// Arrives padded with zeros.
    pub private_data: Vec<u8>,
    pub reads_outgoing: u8,
    pub reads_incoming: u8,
    /// Lets the peer's card send again and again to a queue that has no receive posted. Where credits
    /// guarantee one, "not ready" is a bug to show.
    pub peer_may_wait: bool,
}

#[derive(Debug)]
struct Channel(NonNull<cm::rdma_event_channel>);

impl Channel {
    fn new() -> Result<Self, Error> {
        // SAFETY: the call takes no argument, and we own what it returns.
        let channel = Self(created(unsafe { cm::rdma_create_event_channel() }, "opening rdma_cm")?);
        set_nonblocking(channel.fd())?;
        Ok(channel)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.0.as_ptr()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its id was destroyed first, and every event was acknowledged when it was read.
        unsafe { cm::rdma_destroy_event_channel(self.0.as_ptr()) }
    }
}

#[derive(Debug)]
pub(crate) struct ConnectionId {
    raw: NonNull<cm::rdma_cm_id>,
    channel: Channel,
}

// SAFETY: librdmacm locks its own state, and an id belongs to no thread. It is not Sync, so
// reading an event, which may move the queue pair, never races with another call.
unsafe impl Send for ConnectionId {}

impl ConnectionId {
    pub(crate) fn new() -> Result<Self, Error> {
        let channel = Channel::new()?;
        let mut raw = null_mut();
        // SAFETY: the channel is open, and the id keeps it.
        let result = unsafe {
            cm::rdma_create_id(channel.0.as_ptr(), &mut raw, null_mut(), cm::RDMA_PS_TCP)
        };
        check_errno(result, "making an id")?;
        Ok(Self { raw: created(raw, "making an id")?, channel })
    }

    pub(super) fn raw(&self) -> *mut cm::rdma_cm_id {
        self.raw.as_ptr()
    }

    pub(crate) fn event_fd(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }

    fn device(&self) -> Result<NonNull<ibverbs_sys::ibv_context>, Error> {
        // SAFETY: the id is alive, and only calls through `self` change it.
        NonNull::new(unsafe { (*self.raw()).verbs })
            .ok_or_else(|| Error::Rdma("the address is on no RDMA device".into()))
    }

    pub(crate) fn device_identity(&self) -> Result<usize, Error> {
        Ok(self.device()?.addr().get())
    }

    pub(crate) fn pin_device(&self) -> Result<Context, Error> {
        // SAFETY: the device is this id's, and the id is borrowed throughout.
        unsafe { Context::pin(self.device()?) }
    }

    pub(crate) fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: the id is alive, and the union's widest member is a whole socket address.
        unsafe { read_address(&(*self.raw()).route.addr.__bindgen_anon_1.src_storage) }
    }

    pub(crate) fn peer_address(&self) -> Option<SocketAddr> {
        // SAFETY: as in `local_address`.
        unsafe { read_address(&(*self.raw()).route.addr.__bindgen_anon_2.dst_storage) }
    }

    pub(crate) fn listen(&self, address: SocketAddr, backlog: i32) -> Result<(), Error> {
        let address = address.as_any();
        // SAFETY: the id is alive, and the library only copies the address.
        unsafe {
            check_errno(
                cm::rdma_bind_addr(self.raw(), address.as_ptr().cast_mut().cast()),
                "binding",
            )?;
            check_errno(cm::rdma_listen(self.raw(), backlog), "listening")
        }
    }

    pub(crate) fn resolve_address(&self, peer: SocketAddr) -> Result<(), Error> {
        let peer = peer.as_any();
        let peer = peer.as_ptr().cast_mut().cast();
        // SAFETY: the id is alive, and the library only copies the address.
        let result =
            unsafe { cm::rdma_resolve_addr(self.raw(), null_mut(), peer, RESOLVE_TIMEOUT_MS) };
        check_errno(result, "resolving the address")
    }

    pub(crate) fn resolve_route(&self) -> Result<(), Error> {
        // SAFETY: the id is alive.
        let result = unsafe { cm::rdma_resolve_route(self.raw(), RESOLVE_TIMEOUT_MS) };
        check_errno(result, "resolving the route")
    }

    /// Call before resolving the route or accepting. Only a dialer has a say in the class: the kernel
    /// takes an acceptor's path from the request.
    pub(crate) fn tune(&self, traffic_class: Option<u8>) -> Result<(), Error> {
        let set = |name: u32, mut value: u8| {
            let level = cm::RDMA_OPTION_ID as i32;
            // SAFETY: the id is alive, and both options are one byte.
            unsafe {
                cm::rdma_set_option(self.raw(), level, name as i32, (&raw mut value).cast(), 1)
            }
        };
        // A kernel without this option keeps its 15 s, and then only heartbeats notice in time.
        set(cm::RDMA_OPTION_ID_ACK_TIMEOUT, ACK_TIMEOUT_EXPONENT);
        let result = traffic_class.map_or(0, |class| set(cm::RDMA_OPTION_ID_TOS, class));
        check_errno(result, "setting the traffic class")
    }

    pub(crate) fn port(&self) -> u8 {
        // SAFETY: the id is alive, and only calls through `self` change it.
        unsafe { (*self.raw()).port_num }
    }

    /// Data has come, so the last message of the connection's set-up need not be waited for.
    pub(crate) fn notify_established(&self) {
        // SAFETY: the id is alive. It fails if it is established already, which is as good.
        unsafe { cm::rdma_notify(self.raw(), ibverbs_sys::IBV_EVENT_COMM_EST) };
    }

    pub(crate) fn connect(&self, parameters: &Parameters) -> Result<(), Error> {
        // SAFETY: the id is alive, and the private data outlives the call, which copies it.
        check_errno(unsafe { cm::rdma_connect(self.raw(), &mut parameters.raw()) }, "connecting")
    }

    pub(crate) fn accept(&self, parameters: &Parameters) -> Result<(), Error> {
        // SAFETY: as in `connect`.
        check_errno(unsafe { cm::rdma_accept(self.raw(), &mut parameters.raw()) }, "accepting")
    }

    pub(crate) fn reject(self, private_data: &[u8]) {
        let refusal = Parameters { private_data: private_data.into(), ..Parameters::default() };
        let raw = refusal.raw();
        // SAFETY: the id is alive, and the private data outlives the call, which copies it.
        unsafe { cm::rdma_reject(self.raw(), raw.private_data, raw.private_data_len) };
    }

    /// Moves the queue pair to the error state and tells the peer. Repeating it is harmless.
    pub(crate) fn disconnect(&self) {
        // SAFETY: the id is alive. The library reads its device, so it must have one.
        _ = self.device().map(|_| unsafe { cm::rdma_disconnect(self.raw()) });
    }

    /// Acknowledges each event before returning it, since destroying an id waits for that.
    pub(crate) fn next_event(&self) -> Result<Option<CmEvent>, Error> {
        let mut event = null_mut();
        // SAFETY: the channel is open.
        let result = unsafe { cm::rdma_get_cm_event(self.channel.0.as_ptr(), &mut event) };
        if !check_event(result, "reading an rdma_cm event")? {
            return Ok(None);
        }
        // SAFETY: the event and its private data are valid until the acknowledgement, which comes
        // last. In this port space the union holds `conn`. The name is a literal.
        let (kind, status, id, asked, name) = unsafe {
            let cm::rdma_cm_event { event: kind, status, id, ref param, .. } = *event;
            let conn = &param.conn;
            let data = NonNull::new(conn.private_data.cast_mut()).map_or(&[][..], |data| {
                slice::from_raw_parts(data.as_ptr().cast(), conn.private_data_len.into())
            });
            let asked = Parameters {
                private_data: data.to_vec(),
                reads_outgoing: conn.initiator_depth,
                reads_incoming: conn.responder_resources,
                peer_may_wait: conn.rnr_retry_count > 0,
            };
            cm::rdma_ack_cm_event(event);
            (kind, status, id, asked, static_name(cm::rdma_event_str(kind)))
        };
        Ok(Some(match kind {
            cm::RDMA_CM_EVENT_ADDR_RESOLVED => CmEvent::AddressResolved,
            cm::RDMA_CM_EVENT_ROUTE_RESOLVED => CmEvent::RouteResolved,
            cm::RDMA_CM_EVENT_ESTABLISHED => CmEvent::Established,
            cm::RDMA_CM_EVENT_CONNECT_REQUEST => {
                // SAFETY: a request brings a new id, which nobody else owns.
                let id = unsafe { Self::adopt(id)? };
                CmEvent::Request { id, asked }
            }
            cm::RDMA_CM_EVENT_TIMEWAIT_EXIT => CmEvent::Harmless,
            cm::RDMA_CM_EVENT_DEVICE_REMOVAL => CmEvent::Ended(Error::DeviceRemoved),
            cm::RDMA_CM_EVENT_ADDR_CHANGE => CmEvent::Ended(Error::Rdma(
                "the interface's hardware address has changed, as when a bond fails over".into(),
            )),
            cm::RDMA_CM_EVENT_DISCONNECTED => CmEvent::Ended(Error::Closed),
            cm::RDMA_CM_EVENT_REJECTED if status == REJECTED_NO_LISTENER => {
                CmEvent::Ended(Error::Rdma("nobody listens there".into()))
            }
            _ if status < 0 => {
                CmEvent::Ended(super::failure(name, io::Error::from_raw_os_error(-status)))
            }
            _ => CmEvent::Ended(Error::Rdma(format!("{name}, status {status}"))),
        }))
    }

    /// # Safety
    /// `raw` is a live id that the caller owns, with no unacknowledged event.
    unsafe fn adopt(raw: *mut cm::rdma_cm_id) -> Result<Self, Error> {
        let migrated = Channel::new().and_then(|channel| {
            // SAFETY: the caller's promise, and the id keeps the channel.
            check_errno(unsafe { cm::rdma_migrate_id(raw, channel.0.as_ptr()) }, "moving an id")?;
            Ok(Self { raw: created(raw, "taking a request")?, channel })
        });
        // SAFETY: nothing else refers to the id if it was not adopted.
        migrated.inspect_err(|_| _ = unsafe { cm::rdma_destroy_id(raw) })
    }
}

impl Drop for ConnectionId {
    fn drop(&mut self) {
        // SAFETY: a queue pair owns its id, so it went first; all events were acknowledged.
        unsafe { cm::rdma_destroy_id(self.raw()) };
    }
}

impl Parameters {
    fn raw(&self) -> cm::rdma_conn_param {
        cm::rdma_conn_param {
            private_data: if self.private_data.is_empty() {
                null()
            } else {
                self.private_data.as_ptr().cast()
            },
            private_data_len: self.private_data.len().try_into().expect("at most 56 bytes"),
            responder_resources: self.reads_incoming,
            initiator_depth: self.reads_outgoing,
            flow_control: 1,
            retry_count: RETRIES,
            rnr_retry_count: if self.peer_may_wait { RETRY_FOR_EVER } else { 0 },
            srq: 0,
            qp_num: 0,
        }
    }
}

fn read_address(storage: &libc::sockaddr_storage) -> Option<SocketAddr> {
    let length = size_of::<libc::sockaddr_storage>() as u32;
    // SAFETY: the two types have one layout, and librdmacm zeroes an id before it fills it.
    unsafe { SocketAddrAny::read((&raw const *storage).cast::<SocketAddrStorage>(), length) }
        .try_into()
        .ok()
}
