//! Which requests have been taken and not yet answered. The front end keeps this memory, and gives it
//! to the next process, which carries those out again.
//!
//! Each queue has a word for each descriptor. A request's first descriptor is marked before the next is
//! taken, so the marks and the used ring together say how much of the available ring has been taken.
//! virtio-blk promises no order among open requests, so none is kept.

use std::fs::File;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Result, ensure};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use tercet_memory::SharedMap;
use vhost::vhost_user::message::VhostUserInflight;

use super::command::QUEUES_MAX;
use super::queue::QUEUE_SIZE_MAX;

const IDLE: u64 = 0;
const OPEN: u64 = 1;
/// With the used ring's index above the low 16 bits. The answer has been given once that has moved on.
const ANSWERING: u64 = 2;

pub(super) struct Inflight {
    map: SharedMap,
    queues: usize,
    queue_size: u16,
}

/// One queue's part.
pub(super) struct Marks {
    map: SharedMap,
    first: usize,
    count: u16,
}

fn size_of_region(wanted: &VhostUserInflight) -> Result<u64> {
    let VhostUserInflight { num_queues, queue_size, .. } = *wanted;
    ensure!(
        usize::from(num_queues) <= QUEUES_MAX && queue_size <= QUEUE_SIZE_MAX,
        "a disk has at most {QUEUES_MAX} queues, of {QUEUE_SIZE_MAX} descriptors"
    );
    Ok(u64::from(num_queues) * u64::from(queue_size) * size_of::<u64>() as u64)
}

impl Inflight {
    pub(super) fn create(wanted: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        let mmap_size = size_of_region(wanted)?;
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(memfd_create("tercet-inflight", flags)?);
        file.set_len(mmap_size)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((VhostUserInflight { mmap_size, mmap_offset: 0, ..*wanted }, file))
    }

    pub(super) fn open(region: &VhostUserInflight, file: &File) -> Result<Self> {
        let bytes = size_of_region(region)?;
        ensure!(
            region.mmap_size == bytes && region.mmap_offset == 0 && file.metadata()?.len() >= bytes,
            "its record of open requests was made by another program; restart the guest"
        );
        let (queues, queue_size) = (region.num_queues.into(), region.queue_size);
        Ok(Self { map: SharedMap::new(file, bytes as usize)?, queues, queue_size })
    }

    pub(super) fn marks_of(&self, queue: usize, count: u16) -> Result<Marks> {
        ensure!(
            queue < self.queues && count <= self.queue_size,
            "queue {queue} does not fit the record of open requests"
        );
        Ok(Marks { map: self.map.clone(), first: queue * usize::from(self.queue_size), count })
    }
}

impl Marks {
    #[inline]
    fn offset(&self, head: u16) -> usize {
        (self.first + usize::from(head)) * size_of::<u64>()
    }

    #[inline]
    pub(super) fn mark_open(&self, head: u16) {
        self.map.store(self.offset(head), OPEN, Release);
    }

    #[inline]
    pub(super) fn mark_answering(&self, head: u16, used_index: u16) {
        self.map.store(self.offset(head), u64::from(used_index) << 16 | ANSWERING, Release);
    }

    #[inline]
    pub(super) fn clear(&self, head: u16) {
        self.map.store(self.offset(head), IDLE, Release);
    }

    /// The requests that an earlier process has left open.
    pub(super) fn recover(&self, used_index: u16) -> Vec<u16> {
        let unanswered = u64::from(used_index) << 16 | ANSWERING;
        let is_open = |&head: &u16| {
            let is_open = [OPEN, unanswered].contains(&self.map.load(self.offset(head), Acquire));
            if is_open {
                self.mark_open(head)
            } else {
                self.clear(head)
            }
            is_open
        };
        (0..self.count).filter(is_open).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_open_until_the_used_ring_has_it_wherever_the_process_ended() {
        let (region, file) = Inflight::create(&VhostUserInflight::new(0, 0, 2, 8)).unwrap();
        let marks = |queue| Inflight::open(&region, &file).unwrap().marks_of(queue, 8).unwrap();
        [3, 5].into_iter().for_each(|head| marks(1).mark_open(head));
        marks(1).mark_answering(5, u16::MAX);
        assert_eq!(marks(1).recover(u16::MAX), [3, 5]);
        // It stays open while others are answered first.
        assert_eq!(marks(1).recover(7), [3, 5]);
        marks(1).mark_answering(5, u16::MAX);
        assert_eq!(marks(1).recover(0), [3]);
        // It stays answered when the index comes round again.
        assert_eq!(marks(1).recover(u16::MAX), [3]);
        assert_eq!(marks(0).recover(0), [0; 0]);
    }
}
