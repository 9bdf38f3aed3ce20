//! One connection's writes that wait for space on the replicas' disks.
//!
//! Their data waits here and not in the volume's pool, so that the reads and trims behind them,
//! which may be what frees the space, can go on.

use std::collections::VecDeque;
use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tercet_memory::Buffer;
use tercet_protocol::{Request, RequestError};

use crate::Admission;
use crate::admission::Stall;

/// What every connection can hold.
pub(crate) const PARKED_BYTES_ASSURED: usize = 6 << 20;
/// What a few at a time can, which bounds the memory of all.
const PARKED_BYTES_MAX: usize = 64 << 20;
const LARGE_BUFFERS_MAX: usize = 8;
/// Each of an NBD connection's commands may have a piece beside the whole chunks.
const PARKED_WRITES_MAX: usize = 1024;

static LARGE_BUFFERS: AtomicUsize = AtomicUsize::new(0);

/// The right to one of the process's large buffers.
#[derive(Debug)]
struct Permit;

impl Permit {
    fn take() -> Option<Self> {
        let add_one = |count| (count < LARGE_BUFFERS_MAX).then_some(count + 1);
        LARGE_BUFFERS.fetch_update(Relaxed, Relaxed, add_one).ok().map(|_| Self)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        LARGE_BUFFERS.fetch_sub(1, Relaxed);
    }
}

/// A write of at most a chunk, or a zeroing.
#[derive(Clone, Copy, Debug)]
struct Write {
    offset: u64,
    length: u32,
    fua: bool,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Data,
    Zero { punch: bool },
}

impl Write {
    fn data_bytes(self) -> usize {
        if self.kind == Kind::Data { self.length as usize } else { 0 }
    }
}

/// The writes, oldest first, each with the front end's own name `K` for it. Its memory is allocated
/// when the first write comes, and kept until the disks have room again.
#[derive(Debug)]
pub(crate) struct HeldWrites<K> {
    writes: VecDeque<(K, Write)>,
    data: VecDeque<u8>,
    permit: Option<Permit>,
}

impl<K> HeldWrites<K> {
    pub(crate) fn new() -> Self {
        Self { writes: VecDeque::new(), data: VecDeque::new(), permit: None }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    pub(crate) fn len(&self) -> usize {
        self.writes.len()
    }

    pub(crate) fn data_bytes(&self) -> usize {
        self.data.len()
    }

    /// Whether one more write with this much data can be held.
    #[inline]
    pub(crate) fn make_room(&mut self, data_bytes: usize) -> bool {
        let bytes = self.data.len() + data_bytes;
        self.len() < PARKED_WRITES_MAX
            && (bytes <= PARKED_BYTES_ASSURED || (bytes <= PARKED_BYTES_MAX && self.enlarge()))
    }

    #[cold]
    fn enlarge(&mut self) -> bool {
        self.permit = self.permit.take().or_else(Permit::take);
        self.permit.is_some()
            && self.data.try_reserve_exact(PARKED_BYTES_MAX - self.data.len()).is_ok()
    }

    /// Fails with [`Stall::Full`] if there is no room here either.
    pub(crate) fn hold_write(
        &mut self,
        key: K,
        offset: u64,
        data: &[u8],
        fua: bool,
    ) -> Result<(), Stall> {
        self.hold(key, Write { offset, length: data.len() as u32, fua, kind: Kind::Data }, data)
    }

    /// Fails with [`Stall::Full`] if there is no room here either.
    pub(crate) fn hold_zero(
        &mut self,
        key: K,
        offset: u64,
        length: u32,
        punch: bool,
        fua: bool,
    ) -> Result<(), Stall> {
        self.hold(key, Write { offset, length, fua, kind: Kind::Zero { punch } }, &[])
    }

    #[cold]
    fn hold(&mut self, key: K, write: Write, data: &[u8]) -> Result<(), Stall> {
        if !self.make_room(data.len()) {
            return Err(Stall::Full);
        }
        if self.is_empty() {
            self.writes.reserve_exact(PARKED_WRITES_MAX);
            self.data.reserve_exact(PARKED_BYTES_ASSURED);
        }
        self.writes.push_back((key, write));
        self.data.extend(data);
        Ok(())
    }

    #[inline]
    pub(crate) fn free_if_needless(&mut self, admission: &Admission<'_>) {
        let is_unused = self.is_empty() && self.writes.capacity() > 0;
        // Others may be waiting for a large buffer.
        if is_unused && (self.permit.is_some() || !admission.relay.lacks_space()) {
            *self = Self::new();
        }
    }

    /// The oldest write, once the admission has admitted or refused it. The caller submits it at once.
    #[inline]
    pub(crate) fn resume(
        &mut self,
        admission: &mut Admission<'_>,
    ) -> Option<(K, Result<Request<Buffer>, RequestError>)> {
        self.free_if_needless(admission);
        let &(_, Write { offset, length, fua, kind }) = self.writes.front()?;
        let admitted = match kind {
            Kind::Data => admission.admit_write(offset, length as usize).map(|mut buffer| {
                self.data.read_exact(&mut buffer).expect("its data was held with it");
                Request::Write { offset, payload: buffer.freeze(), fua }
            }),
            Kind::Zero { punch } => (admission.admit_zero(offset, length, punch))
                .map(|()| Request::Zero { offset, length, punch, fua }),
        };
        match admitted {
            Ok(request) => Some((self.pop()?, Ok(request))),
            Err(Stall::Failed(error)) => Some((self.discard()?, Err(error))),
            Err(Stall::Full | Stall::Space) => None,
        }
    }

    /// Drops the oldest write.
    pub(crate) fn discard(&mut self) -> Option<K> {
        self.data.drain(..self.writes.front()?.1.data_bytes());
        self.pop()
    }

    fn pop(&mut self) -> Option<K> {
        let (key, _) = self.writes.pop_front()?;
        if self.is_empty() {
            // That starts the ring anew, so that small writes keep to a few of its pages.
            self.data.clear();
        }
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use tercet_protocol::CHUNK_BYTES;

    use super::*;

    fn fill(held_writes: &mut HeldWrites<()>) -> usize {
        while held_writes.hold_write((), 0, &[1; CHUNK_BYTES as usize], false).is_ok() {}
        held_writes.data_bytes()
    }

    #[test]
    fn memory_is_bounded_and_is_not_allocated_for_each_write() {
        let mut large: Vec<HeldWrites<()>> =
            (0..LARGE_BUFFERS_MAX).map(|_| HeldWrites::new()).collect();
        assert!(large.iter_mut().all(|held_writes| held_writes.make_room(PARKED_BYTES_MAX)));
        let mut last = HeldWrites::new();
        assert_eq!(fill(&mut last), PARKED_BYTES_ASSURED);
        while last.discard().is_some() {}
        assert_eq!(last.data.capacity(), PARKED_BYTES_ASSURED);
        large.pop();
        assert_eq!(fill(&mut last), PARKED_BYTES_MAX);
    }
}
