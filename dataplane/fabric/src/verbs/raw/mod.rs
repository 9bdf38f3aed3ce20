//! The thin layer over libibverbs and librdmacm. Each object keeps alive what it was made from, so
//! that they are destroyed in a legal order. Only posting is left unsafe.

mod cm;
mod completion;
mod device;
mod memory;
mod queue_pair;
mod thread_domain;

pub(super) use cm::{CmEvent, ConnectionId, Parameters};
pub(super) use completion::CompletionQueue;
pub(super) use device::{AsyncEvent, Context, check_for_devices};
pub(super) use memory::{Domain, Exposure, Registration, Span};
pub(super) use queue_pair::{Depths, DestroyedFlag, QueuePair, ReceiveChain, SendChain, Verb};
pub(super) use thread_domain::ThreadDomain;

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use rustix::process::{Resource, getrlimit};

use crate::Error;

#[allow(warnings, clippy::all, unreachable_pub, reason = "generated")]
mod rdma_cm {
    use ibverbs_sys::*;
    use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, socklen_t};

    include!(concat!(env!("OUT_DIR"), "/rdma_cm.rs"));
}

#[allow(warnings, clippy::all, unreachable_pub, reason = "generated")]
mod extension {
    use ibverbs_sys::{ibv_context, ibv_parent_domain_init_attr, ibv_pd, ibv_td, ibv_td_init_attr};

    include!(concat!(env!("OUT_DIR"), "/extension.rs"));
}

const RAISE_MEMLOCK: &str = "raise it with `ulimit -l unlimited` or LimitMEMLOCK=infinity";

fn memlock_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

fn failure(action: &str, cause: io::Error) -> Error {
    // A card's queues count as locked memory too.
    let is_capped = cause.raw_os_error() == Some(libc::ENOMEM) && memlock_limit().is_some();
    let advice = if is_capped {
        format!("; if the memlock limit is the cause, {RAISE_MEMLOCK}")
    } else {
        String::new()
    };
    Error::Rdma(format!("{action}: {cause}{advice}"))
}

/// For calls that return null and set errno.
fn created<T>(pointer: *mut T, action: &str) -> Result<NonNull<T>, Error> {
    NonNull::new(pointer).ok_or_else(|| failure(action, io::Error::last_os_error()))
}

/// For calls that return -1 and set errno.
fn check_errno(result: i32, action: &str) -> Result<(), Error> {
    if result == 0 { Ok(()) } else { Err(failure(action, io::Error::last_os_error())) }
}

/// For calls that return the error number, which some providers negate.
fn check_code(result: i32, action: &str) -> Result<(), Error> {
    if result == 0 {
        Ok(())
    } else {
        Err(failure(action, io::Error::from_raw_os_error(result.abs())))
    }
}

/// For calls that fetch an event from a nonblocking descriptor. Having none is no error.
fn check_event(result: i32, action: &str) -> Result<bool, Error> {
    match io::Error::last_os_error() {
        _ if result == 0 => Ok(true),
        cause if cause.kind() == io::ErrorKind::WouldBlock => Ok(false),
        cause => Err(failure(action, cause)),
    }
}

fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<(), Error> {
    rustix::io::ioctl_fionbio(fd, true).map_err(|cause| failure("setting O_NONBLOCK", cause.into()))
}

/// For the libraries' name lookups.
///
/// # Safety
/// `name` points to a C string that is never freed.
unsafe fn static_name(name: *const libc::c_char) -> &'static str {
    // SAFETY: the caller's promise.
    unsafe { std::ffi::CStr::from_ptr(name) }.to_str().unwrap_or("unknown")
}
