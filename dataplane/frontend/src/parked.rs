//! One connection's writes that wait for space on the replicas' disks.
//!
//! Their data waits here and not in the volume's pool, so that the reads and trims behind them,
//! which may be what frees the space, can go on.

use std::collections::VecDeque;
use std::io::Read;

use tercet_fabric::Buffer;
use tercet_protocol::{Request, RequestError};

use crate::Gate;
use crate::gate::Stall;

pub(crate) const PARKED_BYTES_MAX: usize = 6 << 20;
const PARKED_WRITES_MAX: usize = 256;

/// A write of at most a chunk, or a zeroing that keeps its space.
#[derive(Clone, Copy, Debug)]
struct Write {
    offset: u64,
    length: u32,
    fua: bool,
    has_data: bool,
}

impl Write {
    fn data_bytes(self) -> usize {
        if self.has_data { self.length as usize } else { 0 }
    }
}

/// The writes, oldest first, each with the door's own name `K` for it. Its memory is allocated once
/// when the first write comes, and freed when the last has left.
#[derive(Debug)]
pub(crate) struct Parked<K> {
    writes: VecDeque<(K, Write)>,
    data: VecDeque<u8>,
}

impl<K> Parked<K> {
    pub(crate) fn new() -> Self {
        Self { writes: VecDeque::new(), data: VecDeque::new() }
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

    pub(crate) fn has_room(&self, data_bytes: usize) -> bool {
        self.len() < PARKED_WRITES_MAX && self.data.len() + data_bytes <= PARKED_BYTES_MAX
    }

    /// Fails with [`Stall::Full`] if there is no room here either.
    pub(crate) fn park_write(
        &mut self,
        key: K,
        offset: u64,
        data: &[u8],
        fua: bool,
    ) -> Result<(), Stall> {
        self.park(key, Write { offset, length: data.len() as u32, fua, has_data: true }, data)
    }

    /// Fails with [`Stall::Full`] if there is no room here either.
    pub(crate) fn park_zero(
        &mut self,
        key: K,
        offset: u64,
        length: u32,
        fua: bool,
    ) -> Result<(), Stall> {
        self.park(key, Write { offset, length, fua, has_data: false }, &[])
    }

    #[cold]
    fn park(&mut self, key: K, write: Write, data: &[u8]) -> Result<(), Stall> {
        if !self.has_room(data.len()) {
            return Err(Stall::Full);
        }
        if self.is_empty() {
            self.writes.reserve_exact(PARKED_WRITES_MAX);
            self.data.reserve_exact(PARKED_BYTES_MAX);
        }
        self.writes.push_back((key, write));
        self.data.extend(data);
        Ok(())
    }

    /// The oldest write, once the gate has admitted or refused it. The caller submits it at once.
    #[inline]
    pub(crate) fn resume(
        &mut self,
        gate: &mut Gate<'_>,
    ) -> Option<(K, Result<Request<Buffer>, RequestError>)> {
        let &(_, Write { offset, length, fua, has_data }) = self.writes.front()?;
        let admission = if has_data {
            gate.admit_write(offset, length as usize).map(|mut buffer| {
                self.data.read_exact(&mut buffer).expect("its data was parked with it");
                Request::Write { offset, payload: buffer.freeze(), fua }
            })
        } else {
            let request = Request::Zero { offset, length, punch: false, fua };
            gate.admit_zero(offset, length, false).map(|()| request)
        };
        match admission {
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
            *self = Self::new();
        }
        Some(key)
    }
}
