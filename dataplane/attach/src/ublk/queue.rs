//! The device's one queue of requests, which the kernel passes through an io_uring.

use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::{Context, Result};
use libublk::helpers::IoBuf;
use libublk::io::{BufDesc, BufDescList, UblkDev, UblkIOCtx, UblkQueue, with_task_io_ring};
use libublk::{UblkError, UblkIORes, sys};
use rustix::io::Errno;
use tercet_client::SECTOR_BYTES;
use tercet_fabric::{Poller, Watch};
use tokio::sync::mpsc::UnboundedSender;

use super::Event;
use super::control::explain;
use crate::core::Device;
use crate::requests::{Failure, Operation, Requests, Tag};

pub(super) const DEPTH: u16 = 128;
pub(super) const TRANSFER_BYTES_MAX: u32 = 512 << 10;

pub(super) struct Queue<'a> {
    queue: UblkQueue<'a>,
    /// One for each tag. The kernel copies a request's data to or from there.
    buffers: Vec<IoBuf<u8>>,
    events: UnboundedSender<Event>,
    outcome: Option<Result<()>>,
    _watch: Watch,
}

impl<'a> Queue<'a> {
    pub(super) fn new(
        device: &'a UblkDev,
        poller: &Poller,
        events: UnboundedSender<Event>,
    ) -> Result<Self> {
        let mut buffers = device.alloc_queue_io_bufs();
        // Their pages must exist before memory runs short, when this device may be what frees some.
        buffers.iter_mut().for_each(IoBuf::zero_buf);
        let open = || {
            let queue = UblkQueue::new(0, device)?;
            let queue = queue.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers)))?;
            let watch = with_task_io_ring(|ring| poller.watch(ring.as_fd()))?;
            Ok((queue, watch))
        };
        let (queue, _watch) = open().map_err(explain).context("opening the ublk queue")?;
        Ok(Self { queue, buffers, events, outcome: None, _watch })
    }

    fn submit(&self, tag: u16, requests: &mut Requests) {
        let request = *self.queue.get_iod(tag);
        let has = |flag| request.op_flags & flag != 0;
        let fua = has(sys::UBLK_IO_F_FUA);
        let [offset, length] = [request.start_sector, request.nr_sectors.into()]
            .map(|sectors| sectors.wrapping_mul(SECTOR_BYTES as u64));
        let (operation, offset) = match request.op_flags & 0xff {
            sys::UBLK_IO_OP_READ => (Operation::Read, offset),
            sys::UBLK_IO_OP_WRITE => (Operation::Write { fua }, offset),
            sys::UBLK_IO_OP_DISCARD => (Operation::Zero { punch: true, fua }, offset),
            sys::UBLK_IO_OP_WRITE_ZEROES => {
                (Operation::Zero { punch: !has(sys::UBLK_IO_F_NOUNMAP), fua }, offset)
            }
            // A flush's sector means nothing.
            sys::UBLK_IO_OP_FLUSH => (Operation::Flush, 0),
            _ => return self.answer(tag, Err(Errno::OPNOTSUPP)),
        };
        if requests.submit(tag.into(), operation, offset, length).is_err() {
            self.answer(tag, Err(Errno::IO));
        }
    }

    fn answer(&self, tag: u16, result: Result<(), Errno>) {
        // The kernel takes a shorter count for a partial read. It is at most 1 GiB, for a discard.
        let bytes = self.queue.get_iod(tag).nr_sectors as usize * SECTOR_BYTES;
        let result = result.map_or_else(|errno| -errno.raw_os_error(), |()| bytes as i32);
        let buffer = BufDesc::Slice(&self.buffers[usize::from(tag)]);
        (self.queue.complete_io_cmd_unified(tag, buffer, Ok(UblkIORes::Result(result))))
            .expect("the device was added for plain buffers");
    }
}

impl Device for Queue<'_> {
    const TAGS: usize = DEPTH as usize;

    /// The same system call passes on the answers of the last turn.
    fn take_requests(&mut self, requests: &mut Requests, _: &Poller, _: Instant) -> bool {
        let taken = self.queue.flush_and_wake_io_tasks(
            |data, entry, _| {
                if entry.result() == sys::UBLK_IO_RES_OK as i32 {
                    self.submit(UblkIOCtx::user_data_to_tag(data) as u16, requests);
                }
            },
            0,
        );
        match taken {
            Ok(count) => return count > 0,
            Err(UblkError::QueueIsDown) => self.outcome = Some(Ok(())),
            Err(UblkError::IOError(cause)) if cause.kind() == std::io::ErrorKind::Interrupted => {}
            Err(cause) => self.outcome = Some(Err(explain(cause).context("the ublk queue"))),
        }
        true
    }

    fn copy_from(&mut self, tag: Tag, position: u64, data: &mut [u8]) -> Result<(), Failure> {
        data.copy_from_slice(&self.buffers[tag][position as usize..][..data.len()]);
        Ok(())
    }

    fn copy_to(&mut self, tag: Tag, position: u64, data: &[u8]) -> Result<(), Failure> {
        self.buffers[tag][position as usize..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn complete(&mut self, tag: Tag, result: Result<(), Failure>) {
        let errno = |failure| if failure == Failure::NoSpace { Errno::NOSPC } else { Errno::IO };
        self.answer(tag as u16, result.map_err(errno));
    }

    fn send_replies(&mut self) -> bool {
        false
    }

    fn grow(&mut self, size_bytes: u64) {
        _ = self.events.send(Event::Grown(size_bytes));
    }

    fn take_outcome(&mut self) -> Option<Result<()>> {
        self.outcome.take()
    }
}
