//! Many requests in flight: submitting them, and collecting their completions.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::time::Duration;

use tercet_client::Wait;

use crate::arguments::{Destination, Source, required};
use crate::handle::{Handle, call};
use crate::queue::{Command, Ended, Queue};
use crate::status::{Failure, Status};

/// The end of a request. Each request whose submission returned TERCET_OK has exactly one.
#[repr(C)]
#[derive(Debug)]
pub struct Completion {
    /// As it was submitted. The library never looks at it.
    pub user_data: *mut c_void,
    /// If this is a failure, `tercet_last_error` has its cause.
    pub status: Status,
}

fn submit(
    client: Option<&Handle>,
    command: Result<Command, Failure>,
    offset: u64,
    flags: u32,
    user_data: *mut c_void,
) -> Status {
    call(client, |queue| {
        queue.submit(command?, offset, flags, user_data).map(|()| Status::TercetOk)
    })
}

fn collect(
    client: Option<&Handle>,
    completion: Option<&mut MaybeUninit<Completion>>,
    next: impl FnOnce(&mut Queue) -> Option<Ended>,
) -> Status {
    call(client, |queue| {
        let completion = required(completion, "completion")?;
        let Some(Ended { user_data, result }) = next(queue) else { return Ok(Status::TercetAgain) };
        let status = result.map_or_else(Failure::report, |()| Status::TercetOk);
        completion.write(Completion { user_data, status });
        Ok(Status::TercetOk)
    })
}

/// Queues a `tercet_read`, which leaves in the next poll. Leave `data` alone until its completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tercet_submit_read(
    client: Option<&Handle>,
    offset: u64,
    data: *mut c_void,
    length: usize,
    user_data: *mut c_void,
) -> Status {
    // SAFETY: the caller lends the bytes until the completion, or until it closes the client.
    let data = unsafe { Destination::new(data, length) };
    submit(client, data.map(Command::Read), offset, 0, user_data)
}

/// Queues a `tercet_write`. Keep `data` unchanged until its completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tercet_submit_write(
    client: Option<&Handle>,
    offset: u64,
    data: *const c_void,
    length: usize,
    flags: u32,
    user_data: *mut c_void,
) -> Status {
    // SAFETY: the caller lends the bytes until the completion, or until it closes the client.
    let data = unsafe { Source::new(data, length) };
    submit(client, data.map(Command::Write), offset, flags, user_data)
}

/// Queues a `tercet_discard`.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_submit_discard(
    client: Option<&Handle>,
    offset: u64,
    length: u64,
    flags: u32,
    user_data: *mut c_void,
) -> Status {
    submit(client, Ok(Command::Discard { length }), offset, flags, user_data)
}

/// Queues a `tercet_write_zeroes`.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_submit_write_zeroes(
    client: Option<&Handle>,
    offset: u64,
    length: u64,
    flags: u32,
    user_data: *mut c_void,
) -> Status {
    submit(client, Ok(Command::WriteZeroes { length }), offset, flags, user_data)
}

/// Queues a `tercet_flush`. It does not cover the writes that are still in flight.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_submit_flush(client: Option<&Handle>, user_data: *mut c_void) -> Status {
    submit(client, Ok(Command::Flush), 0, 0, user_data)
}

/// Sends what is queued, and gives the next completion, or returns TERCET_AGAIN. It never blocks.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_poll(
    client: Option<&Handle>,
    completion: Option<&mut MaybeUninit<Completion>>,
) -> Status {
    collect(client, completion, Queue::poll)
}

/// Blocks until the next completion. Returns TERCET_AGAIN if nothing is in flight, or after
/// `timeout_ms`, which cancels nothing. A negative timeout never ends.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_wait(
    client: Option<&Handle>,
    completion: Option<&mut MaybeUninit<Completion>>,
    timeout_ms: c_int,
) -> Status {
    let timeout = u64::try_from(timeout_ms).map_or(Duration::MAX, Duration::from_millis);
    collect(client, completion, |queue| queue.wait(timeout))
}

/// For the application's own event loop. After TERCET_OK it may sleep until `*fd` is readable, as long
/// as this was its last call on the client. After TERCET_AGAIN it must call `tercet_poll` until that
/// has nothing more, and ask again.
///
/// The descriptor is the same every time. Do not read or close it.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_try_wait(
    client: Option<&Handle>,
    fd: Option<&mut MaybeUninit<c_int>>,
) -> Status {
    call(client, |queue| {
        let fd = required(fd, "fd")?;
        let Wait::BlockOn(descriptor) = queue.try_wait() else { return Ok(Status::TercetAgain) };
        fd.write(descriptor.as_raw_fd());
        Ok(Status::TercetOk)
    })
}
