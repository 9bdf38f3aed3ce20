//! The disk that a front end sets up: the guest's memory and queues, and the requests that are open.

use super::chain::Chain;
use super::command::{self, HEADER_BYTES, QUEUES_MAX, Status};
use super::inflight::Inflight;
use super::memory::Memory;
use super::queue::Virtqueue;
use crate::Volume;
use crate::requests::{Failure, Requests, Tag};

/// Of all queues together. Further requests wait in their rings.
pub(super) const OPEN_MAX: usize = 1024;

/// What one queue gives in a turn, so that the others get theirs and the first requests leave soon.
const BATCH_MAX: usize = 16;

struct Open {
    queue: usize,
    head: u16,
    chain: Chain,
}

pub(super) struct Disk {
    pub volume: Volume,
    /// Those that the guest has accepted.
    pub features: u64,
    pub memory: Memory,
    pub queues: Box<[Virtqueue]>,
    /// The indexes of the queues that have been started.
    pub running: Vec<usize>,
    pub inflight: Option<Inflight>,
    open: Box<[Open]>,
    vacant: Vec<Tag>,
}

impl Disk {
    pub(super) fn new(volume: Volume) -> Self {
        Self {
            volume,
            features: 0,
            memory: Memory::default(),
            queues: (0..QUEUES_MAX).map(|_| Virtqueue::new()).collect(),
            running: Vec::new(),
            inflight: None,
            open: (0..OPEN_MAX).map(|_| Open { queue: 0, head: 0, chain: Chain::new() }).collect(),
            vacant: (0..OPEN_MAX).rev().collect(),
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.vacant.len() == OPEN_MAX
            && !self.running.iter().any(|&queue| self.queues[queue].has_recovered())
    }

    #[inline]
    pub(super) fn take_requests(&mut self, requests: &mut Requests, takes_new: bool) -> bool {
        let mut worked = false;
        for place in 0..self.running.len() {
            for _ in 0..BATCH_MAX {
                let Some(&tag) = self.vacant.last() else {
                    // The queues that got nothing come first when there is room again.
                    self.running.rotate_left(if worked { place + 1 } else { place });
                    return worked;
                };
                let (queue, open) = (self.running[place], &mut self.open[tag]);
                let memory = &self.memory.map;
                let Some(head) = self.queues[queue].take(memory, &mut open.chain, takes_new) else {
                    break;
                };
                (open.queue, open.head, worked) = (queue, head, true);
                self.vacant.pop();
                let submitted = command::parse(&open.chain, memory, &self.volume, self.features)
                    .and_then(|(operation, offset, length)| {
                        Ok(requests.submit(tag, operation, offset, length)?)
                    });
                if let Err(status) = submitted {
                    self.answer(tag, status);
                }
            }
        }
        worked
    }

    #[inline]
    pub(super) fn copy_from(
        &self,
        tag: Tag,
        position: u64,
        data: &mut [u8],
    ) -> Result<(), Failure> {
        self.open[tag].chain.read(&self.memory.map, HEADER_BYTES + position, data)
    }

    #[inline]
    pub(super) fn copy_to(&self, tag: Tag, position: u64, data: &[u8]) -> Result<(), Failure> {
        self.open[tag].chain.write(&self.memory.map, position, data)
    }

    #[inline]
    pub(super) fn answer(&mut self, tag: Tag, status: Status) {
        let (Open { queue, head, chain }, memory) = (&self.open[tag], &self.memory.map);
        // A guest whose status lies outside its memory has nowhere to read one from.
        _ = chain.write(memory, chain.writable_bytes - 1, &[status as u8]);
        let written_bytes = chain.writable_bytes.try_into().unwrap_or(u32::MAX);
        self.queues[*queue].answer(memory, *head, written_bytes);
        self.vacant.push(tag);
    }

    #[inline]
    pub(super) fn for_each_running(&mut self, call: impl Fn(&mut Virtqueue, &Memory)) {
        self.running.iter().for_each(|&queue| call(&mut self.queues[queue], &self.memory));
    }
}
