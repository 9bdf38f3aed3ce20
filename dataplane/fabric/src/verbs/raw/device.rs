//! Open devices, their limits and their async events.

use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};

use ibverbs_sys as sys;

use super::{check_code, check_event, created, rdma_cm, set_nonblocking, static_name};
use crate::Error;

/// Broadcom's vendor id. Broadcom's kernel driver claims the extensions, but rdma-core's provider
/// refuses SEND_WITH_INV.
const BROADCOM: u32 = 0x14e4;

/// Gives a better message than rdma_cm does on a machine without RDMA, and refuses a setting that is not safe.
pub(crate) fn check_for_devices() -> Result<(), Error> {
    // mlx5 then aborts the process when a core polls a queue while a queue pair on it is destroyed.
    if std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|value| value == "1") {
        let problem =
            "MLX5_SINGLE_THREADED=1 is not safe, since several threads use the card; unset it";
        return Err(Error::Rdma(problem.into()));
    }
    match ibverbs::devices() {
        Ok(devices) if !devices.is_empty() => Ok(()),
        // A kernel without RDMA fails the call instead of listing nothing.
        _ => Err(Error::Rdma(
            "no device found; `rdma link` should list one and ibverbs-providers be installed, \
             or use a tcp: address"
                .into(),
        )),
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Limits {
    pub completions: u32,
    pub reads_outgoing: u8,
    pub reads_incoming: u8,
    pub can_invalidate: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum AsyncEvent {
    DeviceFailed,
    /// The queue with this [`identity`](super::CompletionQueue::identity) is dead.
    QueueFailed(usize),
    /// A queue pair has failed.
    PairFailed(usize),
    DataBeforeEstablished(usize),
    PortDown(u8),
    /// The event needs no action. If an address that is in use has changed, its connections will
    /// fail.
    Noteworthy,
    /// The event may come in storms.
    Harmless,
}

/// A device that librdmacm has opened.
#[derive(Debug)]
pub(crate) struct Context {
    raw: NonNull<sys::ibv_context>,
    /// librdmacm closes a removed device once nothing counts as using it. A device list counts.
    pin: NonNull<*mut sys::ibv_context>,
    limits: Limits,
}

// SAFETY: libibverbs and librdmacm lock their own state, so any thread may call them.
unsafe impl Send for Context {}
// SAFETY: as for Send.
unsafe impl Sync for Context {}

impl Context {
    /// # Safety
    /// `raw` is the device of an rdma_cm id that lives throughout this call.
    pub(super) unsafe fn pin(raw: NonNull<sys::ibv_context>) -> Result<Self, Error> {
        // SAFETY: the count is optional, as the list ends with null.
        let pin = created(unsafe { rdma_cm::rdma_get_devices(null_mut()) }, "listing devices")?;
        let mut context = Self { raw, pin, limits: Limits::default() };
        // SAFETY: every index up to the first null is inside the list.
        let listed = (0..).map(|index| unsafe { pin.add(index).read() });
        if !listed.take_while(|device| !device.is_null()).any(|device| device == raw.as_ptr()) {
            return Err(Error::Rdma("the device was removed".into()));
        }
        // There, the target of a READ would have to be open to the peer's writes.
        // SAFETY: an open context keeps its device.
        if unsafe { (*(*raw.as_ptr()).device).transport_type } == sys::IBV_TRANSPORT_IWARP {
            let name = context.name();
            return Err(Error::Rdma(format!(
                "{name} speaks iWARP; switch it to RoCE, or use a tcp: address"
            )));
        }
        let mut attributes = sys::ibv_device_attr::default();
        // SAFETY: the device is open, and the structure is ours to fill.
        let result = unsafe { sys::ibv_query_device(raw.as_ptr(), &mut attributes) };
        check_code(result, "reading limits")?;
        let depth = |limit: i32| limit.clamp(0, u8::MAX.into()) as u8;
        context.limits = Limits {
            completions: attributes.max_cqe.max(0) as u32,
            reads_outgoing: depth(attributes.max_qp_init_rd_atom),
            reads_incoming: depth(attributes.max_qp_rd_atom),
            can_invalidate: attributes.device_cap_flags & sys::IBV_DEVICE_MEM_MGT_EXTENSIONS != 0
                && attributes.vendor_id != BROADCOM,
        };
        set_nonblocking(context.event_fd())?;
        // The library opened it long ago, and a port that was down since must not end what is new.
        while context.next_event()?.is_some() {}
        Ok(context)
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_context {
        self.raw.as_ptr()
    }

    pub(crate) fn identity(&self) -> usize {
        self.raw.addr().get()
    }

    pub(crate) fn limits(&self) -> Limits {
        self.limits
    }

    pub(crate) fn name(&self) -> String {
        // SAFETY: an open context keeps its device, whose name is a C string inside it.
        let name =
            unsafe { std::ffi::CStr::from_ptr(sys::ibv_get_device_name((*self.raw()).device)) };
        name.to_string_lossy().into_owned()
    }

    pub(crate) fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the context, which `pin` holds.
        unsafe { BorrowedFd::borrow_raw((*self.raw()).async_fd) }
    }

    /// Acknowledges each event before returning it, since destroy calls wait for that. Also
    /// returns its name.
    pub(crate) fn next_event(&self) -> Result<Option<(AsyncEvent, &'static str)>, Error> {
        let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
        // SAFETY: the device is open, and the structure is ours to fill.
        let result = unsafe { sys::ibv_get_async_event(self.raw(), event.as_mut_ptr()) };
        if !check_event(result, "reading an async event")? {
            return Ok(None);
        }
        // SAFETY: the call above filled the event, and it is acknowledged this once. The element
        // is only read as a number, from a union that was zeroed. The name is a literal.
        let (kind, element, port, name) = unsafe {
            let sys::ibv_async_event { event_type, element } = event.assume_init_read();
            sys::ibv_ack_async_event(event.as_mut_ptr());
            (
                event_type,
                element.cq.addr(),
                element.port_num,
                static_name(sys::ibv_event_type_str(event_type)),
            )
        };
        let event = match kind {
            sys::IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFailed,
            sys::IBV_EVENT_CQ_ERR => AsyncEvent::QueueFailed(element),
            sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR => {
                AsyncEvent::PairFailed(element)
            }
            sys::IBV_EVENT_COMM_EST => AsyncEvent::DataBeforeEstablished(element),
            sys::IBV_EVENT_PORT_ERR => AsyncEvent::PortDown(port as u8),
            sys::IBV_EVENT_SM_CHANGE | sys::IBV_EVENT_CLIENT_REREGISTER => AsyncEvent::Harmless,
            // Those of shared receive queues and work queues too: there are none here.
            _ => AsyncEvent::Noteworthy,
        };
        Ok(Some((event, name)))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the list is ours, and everything made on the device held an `Arc` of this.
        unsafe { rdma_cm::rdma_free_devices(self.pin.as_ptr()) }
    }
}
