//! The guest's buffers for one request.
//!
//! virtio-queue follows a chain only as it leaves the available ring. After a restart there is just
//! its head, so this follows it from there.

use std::ops::Range;

use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryError, GuestMemoryMmap};

use crate::requests::Failure;

/// Above what the disk's configuration asks for, since not every driver reads that.
const SEGMENTS_MAX: usize = 512;
const DESCRIPTOR_BYTES: u64 = size_of::<Descriptor>() as u64;

#[derive(Clone, Copy, Debug)]
struct Segment {
    start: u64,
    length: u32,
}

/// Two streams of bytes, which may be cut into segments anywhere.
#[derive(Debug)]
pub(super) struct Chain {
    segments: Vec<Segment>,
    /// The device reads so many of them, and writes the rest.
    readable: usize,
    pub readable_bytes: u64,
    pub writable_bytes: u64,
}

impl Chain {
    pub(super) fn new() -> Self {
        let segments = Vec::with_capacity(SEGMENTS_MAX);
        Self { segments, readable: 0, readable_bytes: 0, writable_bytes: 0 }
    }

    /// Copies the descriptors, so the guest cannot change them later. The error is what it did wrong.
    pub(super) fn follow(
        &mut self,
        memory: &GuestMemoryMmap,
        ring: &Queue,
        head: u16,
    ) -> Result<(), &'static str> {
        self.segments.clear();
        (self.readable, self.readable_bytes, self.writable_bytes) = (0, 0, 0);
        let (mut table, mut count) = (ring.desc_table(), u64::from(ring.size()));
        let (mut index, mut is_indirect) = (u64::from(head), false);
        loop {
            let address = table.checked_add(index * DESCRIPTOR_BYTES).filter(|_| index < count);
            let descriptor: Descriptor = address
                .and_then(|address| memory.read_obj(GuestAddress(address)).ok())
                .ok_or("a descriptor outside its table or its memory")?;
            let (start, length) = (descriptor.addr().0, descriptor.len());
            if descriptor.refers_to_indirect_table() {
                if std::mem::replace(&mut is_indirect, true) {
                    return Err("an indirect table inside another");
                }
                (table, count, index) = (start, u64::from(length) / DESCRIPTOR_BYTES, 0);
                continue;
            }
            if self.segments.len() == SEGMENTS_MAX {
                return Err("a chain that loops, or has over 512 descriptors");
            }
            if descriptor.is_write_only() {
                self.writable_bytes += u64::from(length);
            } else if self.readable == self.segments.len() {
                self.readable += 1;
                self.readable_bytes += u64::from(length);
            } else {
                return Err("a readable descriptor after a writable one");
            }
            self.segments.push(Segment { start, length });
            if !descriptor.has_next() {
                return Ok(());
            }
            index = descriptor.next().into();
        }
    }

    pub(super) fn read(
        &self,
        memory: &GuestMemoryMmap,
        position: u64,
        data: &mut [u8],
    ) -> Result<(), Failure> {
        copy(&self.segments[..self.readable], position, data.len(), |address, part| {
            memory.read_slice(&mut data[part], address)
        })
    }

    pub(super) fn write(
        &self,
        memory: &GuestMemoryMmap,
        position: u64,
        data: &[u8],
    ) -> Result<(), Failure> {
        copy(&self.segments[self.readable..], position, data.len(), |address, part| {
            memory.write_slice(&data[part], address)
        })
    }
}

#[inline]
fn copy(
    segments: &[Segment],
    mut skip: u64,
    length: usize,
    mut copy_part: impl FnMut(GuestAddress, Range<usize>) -> Result<(), GuestMemoryError>,
) -> Result<(), Failure> {
    let mut done = 0;
    for segment in segments {
        let skipped = skip.min(segment.length.into());
        let count = ((u64::from(segment.length) - skipped) as usize).min(length - done);
        skip -= skipped;
        if count > 0 {
            let address = segment.start.checked_add(skipped).ok_or(Failure::Invalid)?;
            copy_part(GuestAddress(address), done..done + count).map_err(|_| Failure::Invalid)?;
            done += count;
        }
        if done == length {
            return Ok(());
        }
    }
    Err(Failure::Invalid)
}
