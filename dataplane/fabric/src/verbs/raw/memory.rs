//! Protection domains and registered memory.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use ibverbs_sys::{self as sys, ibv_access_flags as Access};
use tercet_memory::Region;

use super::{Context, RAISE_MEMLOCK, created, failure, memlock_limit};
use crate::Error;

/// A key opens memory only to queue pairs of the same domain.
#[derive(Debug)]
pub(crate) struct Domain {
    raw: NonNull<sys::ibv_pd>,
    _context: Arc<Context>,
}

// SAFETY: libibverbs locks its own state, so any thread may use or free a domain.
unsafe impl Send for Domain {}
// SAFETY: as for Send.
unsafe impl Sync for Domain {}

impl Domain {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Arc<Self>, Error> {
        // SAFETY: the device is open.
        let raw =
            created(unsafe { sys::ibv_alloc_pd(context.raw()) }, "making a protection domain")?;
        Ok(Arc::new(Self { raw, _context: context.clone() }))
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: its registrations and queue pairs held an `Arc` of it, so they are gone.
        unsafe { sys::ibv_dealloc_pd(self.raw()) };
    }
}

/// No peer is ever given the right to write, so one that was cut off can change nothing.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Exposure {
    Private { relaxed_ordering: bool },
    Readable { relaxed_ordering: bool },
}

impl Exposure {
    /// For frames and handshakes, which are too small to gain from relaxed ordering.
    pub(crate) const STAGING: Self = Self::Private { relaxed_ordering: false };
}

/// A piece of registered memory, as a work request names it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub address: u64,
    pub length: u32,
    pub key: u32,
}

#[derive(Debug)]
pub(crate) struct Registration {
    raw: NonNull<sys::ibv_mr>,
    local_key: u32,
    remote_key: u32,
    region: Arc<Region>,
    domain: Arc<Domain>,
}

// SAFETY: as for `Domain`.
unsafe impl Send for Registration {}
// SAFETY: as for `Domain`.
unsafe impl Sync for Registration {}

impl Registration {
    pub(crate) fn new(
        domain: &Arc<Domain>,
        region: Arc<Region>,
        exposure: Exposure,
    ) -> Result<Arc<Self>, Error> {
        region.pin();
        let (start, bytes) = (region.start().as_ptr(), region.size_bytes());
        let register = |access: Access| {
            // SAFETY: the range is mapped, and stays so because the registration keeps the region.
            let raw = unsafe {
                sys::ibv_reg_mr_iova2(
                    domain.raw(),
                    start.cast(),
                    bytes,
                    start.addr() as u64,
                    access.0,
                )
            };
            NonNull::new(raw).ok_or_else(io::Error::last_os_error)
        };
        let (access, relaxed_ordering) = match exposure {
            Exposure::Private { relaxed_ordering } => {
                (Access::IBV_ACCESS_LOCAL_WRITE, relaxed_ordering)
            }
            Exposure::Readable { relaxed_ordering } => {
                (Access::IBV_ACCESS_LOCAL_WRITE | Access::IBV_ACCESS_REMOTE_READ, relaxed_ordering)
            }
        };
        let result = if relaxed_ordering {
            register(access | Access::IBV_ACCESS_RELAXED_ORDERING).or_else(|cause| {
                match cause.raw_os_error() {
                    Some(libc::EINVAL | libc::EOPNOTSUPP) => register(access),
                    _ => Err(cause),
                }
            })
        } else {
            register(access)
        };
        let raw = result.map_err(|cause| explain(cause, bytes))?;
        // SAFETY: the library has just filled this structure, and nobody else has it.
        let (local_key, remote_key) = unsafe { (raw.as_ref().lkey, raw.as_ref().rkey) };
        Ok(Arc::new(Self { raw, local_key, remote_key, region, domain: domain.clone() }))
    }

    pub(crate) fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }

    pub(crate) fn region(&self) -> &Arc<Region> {
        &self.region
    }

    pub(crate) fn remote_key(&self) -> u32 {
        self.remote_key
    }

    /// # Panics
    /// If the bytes lie outside the region.
    pub(crate) fn span_of(&self, bytes: NonNull<[u8]>) -> Span {
        self.span(bytes.addr().get().wrapping_sub(self.region.start().addr().get()), bytes.len())
    }

    pub(crate) fn span(&self, offset: usize, length: usize) -> Span {
        let address = self.address_of(offset, length).expose_provenance() as u64;
        Span { address, length: length as u32, key: self.local_key }
    }

    fn address_of(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.region.size_bytes() && length <= self.region.size_bytes() - offset);
        self.region.start().as_ptr().wrapping_add(offset)
    }

    /// # Safety
    /// Neither the card nor any code may be using this range.
    pub(crate) unsafe fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.address_of(offset, bytes.len());
        // SAFETY: the range is mapped, and by the caller's promise it is ours alone.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// # Safety
    /// Neither the card nor any code may be writing this range.
    pub(crate) unsafe fn read(&self, offset: usize, bytes: &mut [u8]) {
        let source = self.address_of(offset, bytes.len());
        // SAFETY: the range is mapped, and by the caller's promise it holds still.
        unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }
}

fn explain(cause: io::Error, bytes: usize) -> Error {
    match (cause.raw_os_error(), memlock_limit()) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => Error::Rdma(format!(
            "registering needs {} KiB more locked memory, and the memlock limit is {} KiB; \
             {RAISE_MEMLOCK}",
            bytes >> 10,
            limit >> 10
        )),
        _ => failure("registering memory", cause),
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: the queue pairs that used it held an `Arc` of it, so they are gone. If the call
        // fails the kernel keeps the pages pinned, so unmapping them is still harmless.
        unsafe { sys::ibv_dereg_mr(self.raw.as_ptr()) };
    }
}
