//! What goes into a [`Client`](crate::Client), and what comes out.

use std::fmt;
use std::ops::{Deref, DerefMut};

use tercet_memory::BufferMut;

use crate::Error;

/// Bytes that a card can reach: from [`Client::buffer`](crate::Client::buffer) or
/// [`Client::register`](crate::Client::register). A request takes it, and its completion gives it back.
pub struct Buffer {
    pub(crate) whole: BufferMut,
    length: usize,
}

impl Buffer {
    pub(crate) fn new(whole: BufferMut, length: usize) -> Self {
        Self { whole, length }
    }

    /// The length that it had at first.
    pub fn capacity(&self) -> usize {
        self.whole.len()
    }

    /// Changes how much of it a request uses.
    ///
    /// # Panics
    /// Beyond its [`capacity`](Self::capacity).
    pub fn set_len(&mut self, length: usize) {
        assert!(length <= self.capacity(), "the buffer holds only {} bytes", self.capacity());
        self.length = length;
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.whole[..self.length]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.whole[..self.length]
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Buffer").field("length", &self.length).finish_non_exhaustive()
    }
}

/// One operation on the volume. Those that are in flight together take effect in any order.
#[derive(Debug)]
#[must_use]
pub struct Request {
    pub(crate) kind: Kind,
    pub(crate) offset: u64,
    pub(crate) length: u64,
    pub(crate) buffer: Option<Buffer>,
    pub(crate) fua: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Read,
    Write,
    Zero { punch: bool },
    Flush,
}

impl Request {
    fn transfer(kind: Kind, offset: u64, buffer: Buffer) -> Self {
        Self { kind, offset, length: buffer.len() as u64, buffer: Some(buffer), fua: false }
    }

    /// Fills the whole buffer. One from the pool may come back at another address.
    pub fn read(offset: u64, buffer: Buffer) -> Self {
        Self::transfer(Kind::Read, offset, buffer)
    }

    /// Completes once a majority of the replicas has the data. It is atomic only for each sector.
    /// See also [`Options::resend_writes`](crate::Options::resend_writes).
    pub fn write(offset: u64, buffer: Buffer) -> Self {
        Self::transfer(Kind::Write, offset, buffer)
    }

    /// Makes a range read as zeros, and lets the replicas free its space.
    pub fn zero(offset: u64, length: u64) -> Self {
        Self { kind: Kind::Zero { punch: true }, offset, length, buffer: None, fua: false }
    }

    /// Makes a range read as zeros, and has the replicas keep space for it.
    pub fn zero_in_place(offset: u64, length: u64) -> Self {
        Self { kind: Kind::Zero { punch: false }, ..Self::zero(offset, length) }
    }

    /// Makes every write that has completed, on any client, survive a power loss.
    ///
    /// It fails with [`Error::WritesLost`] if one has come since this client connected or last
    /// flushed. It cannot tell if the relay that recovered from that has itself been replaced.
    pub fn flush() -> Self {
        Self { kind: Kind::Flush, ..Self::zero(0, 0) }
    }

    /// Makes this write or zeroing complete only once it would survive a power loss.
    pub fn fua(self) -> Self {
        Self { fua: true, ..self }
    }
}

/// Names a request. A client numbers them from 0, in the order of submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub u64);

/// The end of a request. Each has exactly one.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub struct Completion {
    /// What [`Client::submit`](crate::Client::submit) returned.
    pub ticket: Ticket,
    /// Whether it succeeded.
    pub result: Result<(), Error>,
    /// That of a read or a write, whatever the result.
    pub buffer: Option<Buffer>,
}
