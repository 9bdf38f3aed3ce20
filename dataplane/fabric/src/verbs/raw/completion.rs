//! Completion queues, each with the channel that ends a sleep.

use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use arrayvec::ArrayVec;
use ibverbs_sys::{self as sys, ibv_wc_status};

use super::{Context, check_code, check_event, created, set_nonblocking, static_name};
use crate::Error;

/// Shows only the fields that are valid whether or not the request failed.
#[repr(transparent)]
pub(crate) struct WorkCompletion(sys::ibv_wc);

impl WorkCompletion {
    pub(crate) fn id(&self) -> u64 {
        self.0.wr_id()
    }

    /// The bytes received, which means something only for a receive.
    pub(crate) fn outcome(&self) -> Result<usize, Error> {
        match self.0.error() {
            None => Ok(self.0.len()),
            // A flush follows from a disconnect, or from an error that was already reported.
            Some((ibv_wc_status::IBV_WC_WR_FLUSH_ERR, _)) => Err(Error::Closed),
            Some((ibv_wc_status::IBV_WC_RETRY_EXC_ERR, _)) => Err(Error::Rdma(
                "retries exceeded: the peer is gone, or look for packet loss, PFC or a wrong MTU"
                    .into(),
            )),
            Some((status, vendor)) => {
                // SAFETY: the function returns a literal for any number.
                let name = unsafe { static_name(sys::ibv_wc_status_str(status)) };
                Err(Error::Rdma(format!("{name} (vendor code {vendor:#x})")))
            }
        }
    }
}

#[derive(Debug)]
struct Channel {
    raw: NonNull<sys::ibv_comp_channel>,
    context: Arc<Context>,
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its one queue was destroyed first, or never made.
        unsafe { sys::ibv_destroy_comp_channel(self.raw.as_ptr()) };
    }
}

#[derive(Debug)]
pub(crate) struct CompletionQueue {
    raw: NonNull<sys::ibv_cq>,
    /// Acknowledging takes a lock, so it waits until the queue is destroyed.
    events_taken: AtomicU32,
    channel: Channel,
}

// SAFETY: providers lock a queue that was not created single-threaded.
unsafe impl Send for CompletionQueue {}
// SAFETY: as for Send.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// Queues of different cores get different interrupts, as far as the card has them.
    pub(crate) fn new(context: &Arc<Context>, entries: u32, core: u32) -> Result<Arc<Self>, Error> {
        // SAFETY: the device is open.
        let channel = unsafe { sys::ibv_create_comp_channel(context.raw()) };
        let channel =
            Channel { raw: created(channel, "making a channel")?, context: context.clone() };
        // SAFETY: the channel is of this device, and the queue keeps it. The vector is one that it has.
        let raw = unsafe {
            let vector = (core % (*context.raw()).num_comp_vectors.max(1) as u32) as i32;
            sys::ibv_create_cq(
                context.raw(),
                entries as i32,
                null_mut(),
                channel.raw.as_ptr(),
                vector,
            )
        };
        let raw = created(raw, "making a completion queue")?;
        let queue = Self { raw, events_taken: AtomicU32::new(0), channel };
        set_nonblocking(queue.event_fd())?;
        Ok(Arc::new(queue))
    }

    pub(super) fn raw(&self) -> *mut sys::ibv_cq {
        self.raw.as_ptr()
    }

    pub(crate) fn identity(&self) -> usize {
        self.raw.addr().get()
    }

    pub(crate) fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw.as_ptr()).fd) }
    }

    /// Replaces the batch's content with the next completions.
    pub(crate) fn poll<const N: usize>(
        &self,
        batch: &mut ArrayVec<WorkCompletion, N>,
    ) -> Result<(), Error> {
        batch.clear();
        // SAFETY: the header's inline function makes this same call. The batch has room for N
        // completions, which are plain integers, and the provider fills as many as it reports. It
        // may leave fields of a failed one untouched; `outcome` reads none of those.
        unsafe {
            let poll = (*self.channel.context.raw()).ops.poll_cq.expect("every provider polls");
            let count = poll(self.raw(), N as i32, batch.as_mut_ptr().cast());
            batch
                .set_len(usize::try_from(count).map_err(|_| Error::Rdma("polling failed".into()))?);
        }
        Ok(())
    }

    /// Asks for one event at the next completion. Earlier ones give none, so poll again after it.
    pub(crate) fn arm(&self) -> Result<(), Error> {
        // SAFETY: the header's inline function makes this same call.
        let result = unsafe {
            let arm = (*self.channel.context.raw()).ops.req_notify_cq.expect("every provider arms");
            arm(self.raw(), 0)
        };
        check_code(result, "arming a completion queue")
    }

    /// Returns whether there were any.
    pub(crate) fn drain_events(&self) -> Result<bool, Error> {
        let mut has_taken = false;
        let (mut queue, mut user) = (null_mut(), null_mut());
        // SAFETY: the channel is open, and serves this queue alone.
        let mut next =
            || unsafe { sys::ibv_get_cq_event(self.channel.raw.as_ptr(), &mut queue, &mut user) };
        while check_event(next(), "reading a completion event")? {
            self.events_taken.fetch_add(1, Ordering::Relaxed);
            has_taken = true;
        }
        Ok(has_taken)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs held an `Arc` of it, so they are gone, and each event that was
        // taken is acknowledged here once.
        unsafe {
            sys::ibv_ack_cq_events(self.raw(), *self.events_taken.get_mut());
            sys::ibv_destroy_cq(self.raw());
        }
    }
}
