//! The calls that block until their request has ended.

use std::ffi::c_void;

use crate::arguments::{Destination, Source};
use crate::handle::{Handle, call};
use crate::queue::Command;
use crate::status::{Failure, Status};

fn run(
    client: Option<&Handle>,
    command: Result<Command, Failure>,
    offset: u64,
    flags: u32,
) -> Status {
    call(client, |queue| queue.run(command?, offset, flags).map(|()| Status::TercetOk))
}

/// Reads `length` bytes at `offset` into `data`, which needs no alignment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tercet_read(
    client: Option<&Handle>,
    offset: u64,
    data: *mut c_void,
    length: usize,
) -> Status {
    // SAFETY: the caller lends the bytes for this call, and the request ends within it.
    run(client, unsafe { Destination::new(data, length) }.map(Command::Read), offset, 0)
}

/// Writes, and returns once a majority of the replicas has the data. It is atomic only for each
/// sector. `flags` is 0 or TERCET_FUA.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tercet_write(
    client: Option<&Handle>,
    offset: u64,
    data: *const c_void,
    length: usize,
    flags: u32,
) -> Status {
    // SAFETY: the caller lends the bytes for this call, and the request ends within it.
    run(client, unsafe { Source::new(data, length) }.map(Command::Write), offset, flags)
}

/// Makes a range read as zeros, and lets the replicas free its space. `flags` is 0 or TERCET_FUA.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_discard(
    client: Option<&Handle>,
    offset: u64,
    length: u64,
    flags: u32,
) -> Status {
    run(client, Ok(Command::Discard { length }), offset, flags)
}

/// Makes a range read as zeros, and has the replicas keep space for it. `flags` is 0 or TERCET_FUA.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_write_zeroes(
    client: Option<&Handle>,
    offset: u64,
    length: u64,
    flags: u32,
) -> Status {
    run(client, Ok(Command::WriteZeroes { length }), offset, flags)
}

/// Makes every write that has completed, on any client, survive a power loss.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_flush(client: Option<&Handle>) -> Status {
    run(client, Ok(Command::Flush), 0, 0)
}
