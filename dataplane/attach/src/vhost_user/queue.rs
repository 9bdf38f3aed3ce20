//! One of the guest's split virtqueues.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use anyhow::{Result, ensure};
use tracing::warn;
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::chain::Chain;
use super::inflight::{Inflight, Marks};

/// The most that QEMU allows.
pub(super) const QUEUE_SIZE_MAX: u16 = 1024;

pub(super) struct Virtqueue {
    pub ring: Queue,
    pub call: Option<File>,
    /// The guest is interrupted next, whatever it has asked for, since it may have missed that.
    pub owes_call: bool,
    pub is_enabled: bool,
    has_answered: bool,
    /// The guest has broken the ring's rules, so nothing more is taken until it resets the disk.
    is_broken: bool,
    marks: Option<Marks>,
    /// The requests that an earlier process has left open.
    recovered: Vec<u16>,
}

impl Virtqueue {
    pub(super) fn new() -> Self {
        Self {
            ring: Queue::new(QUEUE_SIZE_MAX).expect("it is a power of two"),
            call: None,
            owes_call: false,
            // QEMU before 7.2 never enables a disk's queues.
            is_enabled: true,
            has_answered: false,
            is_broken: false,
            marks: None,
            recovered: Vec::new(),
        }
    }

    pub(super) fn start(
        &mut self,
        memory: &GuestMemoryMmap,
        index: usize,
        inflight: Option<&Inflight>,
    ) -> Result<()> {
        self.ring.set_ready(true);
        ensure!(self.ring.is_valid(memory), "queue {index} lies outside the guest's memory");
        let used = self.ring.used_idx(memory, Acquire)?.0;
        self.ring.set_next_used(used);
        self.marks = inflight.map(|all| all.marks_of(index, self.ring.size())).transpose()?;
        if let Some(marks) = &self.marks {
            self.recovered = marks.recover(used);
            let unanswered = self.ring.avail_idx(memory, Acquire)?.0.wrapping_sub(used);
            if self.recovered.len() > unanswered.into() {
                // The guest has reset the disk while no process served it.
                self.recovered.drain(..).for_each(|head| marks.clear(head));
            }
            // A front end that has lost its back end cannot know the index that it gives.
            self.ring.set_next_avail(used.wrapping_add(self.recovered.len() as u16));
        }
        self.owes_call = true;
        Ok(self.ring.disable_notification(memory)?)
    }

    /// Only with no request open. Returns the index of the next one in the available ring.
    pub(super) fn stop(&mut self, memory: &GuestMemoryMmap) -> u16 {
        self.set_armed(memory, true);
        let next = self.ring.next_avail();
        *self = Self { call: self.call.take(), ..Self::new() };
        next
    }

    pub(super) fn has_recovered(&self) -> bool {
        !self.recovered.is_empty()
    }

    /// Fills `chain` with the next request, and returns its head.
    #[inline]
    pub(super) fn take(
        &mut self,
        memory: &GuestMemoryMmap,
        chain: &mut Chain,
        takes_new: bool,
    ) -> Option<u16> {
        let head = match self.recovered.pop() {
            Some(head) => head,
            None if self.is_broken || !(takes_new && self.is_enabled) => return None,
            None => match self.ring.iter(memory) {
                Ok(mut available) => available.next()?.head_index(),
                Err(_) => return self.give_up("a wrong index in its available ring"),
            },
        };
        if let Err(cause) = chain.follow(memory, &self.ring, head) {
            return self.give_up(cause);
        } else if chain.writable_bytes == 0 {
            return self.give_up("a request with no room for its status");
        }
        if let Some(marks) = &self.marks {
            marks.mark_open(head);
        }
        Some(head)
    }

    #[cold]
    fn give_up(&mut self, cause: &str) -> Option<u16> {
        if !std::mem::replace(&mut self.is_broken, true) {
            warn!("the guest has given {cause}, so that queue stops until the disk is reset");
        }
        self.recovered.clear();
        None
    }

    #[inline]
    pub(super) fn answer(&mut self, memory: &GuestMemoryMmap, head: u16, written_bytes: u32) {
        if let Some(marks) = &self.marks {
            marks.mark_answering(head, self.ring.next_used());
        }
        if self.ring.add_used(memory, head, written_bytes).is_err() {
            self.give_up("a used ring outside its memory");
        } else if let Some(marks) = &self.marks {
            marks.clear(head);
        }
        self.has_answered = true;
    }

    /// Interrupts the guest for the answers so far, if it wants that.
    #[inline]
    pub(super) fn notify(&mut self, memory: &GuestMemoryMmap) {
        let is_wanted = std::mem::take(&mut self.has_answered) && self.wants_call(memory);
        if (is_wanted | std::mem::take(&mut self.owes_call))
            && let Some(call) = &mut self.call
        {
            // It fails only if the count is full, and then the guest has an interrupt coming.
            _ = call.write(&1_u64.to_ne_bytes());
        }
    }

    fn wants_call(&mut self, memory: &GuestMemoryMmap) -> bool {
        let (ring, flags) =
            (GuestAddress(self.ring.avail_ring()), VRING_AVAIL_F_NO_INTERRUPT as u16);
        let is_suppressed =
            || memory.load(ring, Relaxed).is_ok_and(|set| u16::from_le(set) & flags != 0);
        self.ring.needs_notification(memory).unwrap_or(true)
            && (self.ring.event_idx_enabled() || !is_suppressed())
    }

    /// A guest kicks only while the queue is armed. A ring that cannot be reached fails in `take` too.
    pub(super) fn set_armed(&mut self, memory: &GuestMemoryMmap, is_armed: bool) {
        match (self.ring.ready(), is_armed) {
            (true, true) => _ = self.ring.enable_notification(memory),
            (true, false) => _ = self.ring.disable_notification(memory),
            (false, _) => {}
        }
    }
}
