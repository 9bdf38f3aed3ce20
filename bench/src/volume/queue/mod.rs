//! What a load is sent through: tercet's own client, an NBD connection, a vhost-user disk, or a file.

mod file;
mod native;
mod nbd;
mod ring;
mod vhost_user;

use std::time::Duration;

use anyhow::Result;

pub(super) use file::FileQueue;
pub(super) use native::NativeQueue;
pub(super) use nbd::{NbdQueue, NbdUri};
pub(super) use vhost_user::VhostUserQueue;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Read { offset: u64 },
    Write { offset: u64, fua: bool },
    Flush,
}

/// A queue has this many slots, each with a buffer of one size and at most one request in flight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slots {
    pub count: usize,
    pub bytes: usize,
}

pub(super) trait Queue {
    /// Only while nothing is in flight in that slot.
    fn buffer(&mut self, slot: usize) -> &mut [u8];
    /// Submits an operation, which is sent by the next poll at the latest. A read or a write is of
    /// the whole buffer.
    fn submit(&mut self, slot: usize, operation: Operation);
    /// The slot of a request that has ended, and how. It waits at most this long for one.
    fn poll(&mut self, timeout: Duration) -> Result<Option<(usize, Result<()>)>>;
}
