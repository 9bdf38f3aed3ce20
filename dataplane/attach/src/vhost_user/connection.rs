//! One front end's socket, which the core reads between requests.
//!
//! A message is rare, and can hold up only the sender's own disk. So the core handles it itself, and
//! shares the queues with no other thread.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, recv, recvmsg, send,
};
use tercet_fabric::{Poller, Watch};
use vhost::vhost_user::message::{BackendReq, FrontendReq};
use vhost::vhost_user::{BackendReqHandler, Error};

use super::command::{QUEUES_MAX, Status};
use super::disk::{Disk, OPEN_MAX};
use super::messages::Handler;
use crate::Volume;
use crate::core::Device;
use crate::requests::{Failure, Requests, Tag};

/// A busy core asks the kernel for a message only this often.
const LOOK_EVERY: Duration = Duration::from_millis(1);
/// For the rest of a message that has begun, and for room for its reply.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// QEMU changes a memory region by removing it and then adding its parts. The guest's memory is not
/// touched until it has been silent for this long.
const REMAPPING_PAUSE: Duration = Duration::from_millis(100);
/// In a message's flags.
const VERSION: u32 = 1;

pub(super) struct Connection {
    socket: UnixStream,
    /// `None` only while the handler has it.
    disk: Option<Box<Disk>>,
    handler: Arc<Mutex<Handler>>,
    reader: BackendReqHandler<Mutex<Handler>>,
    /// Where the back end's own messages go.
    backend_channel: Option<OwnedFd>,
    /// The size that the front end has been told to read while it ran a queue.
    announced_bytes: Option<u64>,
    /// The next message stops a queue, and so waits until no request is open.
    is_draining: bool,
    next_look: Option<Instant>,
    outcome: Option<Result<()>>,
    kicks: Box<[Option<Watch>]>,
    _watch: Watch,
}

impl Connection {
    pub(super) fn new(socket: UnixStream, volume: Volume, poller: &Poller) -> Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_read_timeout(Some(MESSAGE_TIMEOUT))?;
        socket.set_write_timeout(Some(MESSAGE_TIMEOUT))?;
        let handler = Arc::<Mutex<Handler>>::default();
        Ok(Self {
            reader: BackendReqHandler::from_stream(socket.try_clone()?, handler.clone()),
            _watch: poller.watch(socket.as_fd())?,
            socket,
            disk: Some(Disk::new(volume).into()),
            handler,
            backend_channel: None,
            announced_bytes: None,
            is_draining: false,
            next_look: None,
            outcome: None,
            kicks: (0..QUEUES_MAX).map(|_| None).collect(),
        })
    }

    #[inline]
    fn disk(&mut self) -> &mut Disk {
        self.disk.as_mut().expect("no message is being handled")
    }

    /// Returns whether it handled a message, or found the connection's end.
    #[cold]
    fn take_messages(&mut self, poller: &Poller) -> Result<bool> {
        let (mut patience, mut worked) = (Duration::ZERO, false);
        loop {
            let mut watched = [PollFd::new(&self.socket, PollFlags::IN | PollFlags::RDHUP)];
            let timeout = Timespec::try_from(patience)?;
            if retry_on_intr(|| poll(&mut watched, Some(&timeout)))? == 0 {
                return Ok(worked);
            } else if watched[0].revents() != PollFlags::IN {
                self.outcome = Some(Ok(()));
                return Ok(true);
            }
            let mut code = [0; 4];
            recv(&self.socket, &mut code, RecvFlags::PEEK)?;
            let code = u32::from_ne_bytes(code);
            match FrontendReq::try_from(code) {
                Ok(FrontendReq::GET_VRING_BASE | FrontendReq::RESET_OWNER) => {
                    self.is_draining = !self.disk().is_idle();
                    if self.is_draining {
                        return Ok(worked);
                    }
                    self.send_replies();
                }
                Ok(FrontendReq::SET_BACKEND_REQ_FD) => self.backend_channel = self.peek_fd()?,
                Ok(FrontendReq::REM_MEM_REG) => patience = REMAPPING_PAUSE,
                _ => {}
            }
            self.handle_message(poller).with_context(|| match FrontendReq::try_from(code) {
                Ok(request) => format!("its message {request:?}"),
                Err(_) => format!("its message {code}"),
            })?;
            worked = true;
        }
    }

    /// The vhost crate cannot announce a new size, and hides the descriptor for that. A peek gets a copy.
    fn peek_fd(&self) -> Result<Option<OwnedFd>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        recvmsg(&self.socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
        Ok(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        }))
    }

    fn handle_message(&mut self, poller: &Poller) -> Result<()> {
        let handler = || self.handler.lock().expect("a panic ends the process");
        handler().disk = self.disk.take();
        let handled = self.reader.handle_request();
        let Handler { disk, kick } = std::mem::take(&mut *handler());
        self.disk = disk;
        match handled {
            Err(Error::ReqHandlerError(cause)) => return Err(cause.into()),
            handled => handled?,
        }
        if let Some((queue, kick)) = kick {
            self.kicks[queue] = Some(poller.watch(kick.as_fd())?);
        }
        self.announce_size();
        Ok(())
    }

    /// QEMU ignores this while the disk is stopped, and does not ask again when it reconnects. So it is
    /// sent at each start too.
    fn announce_size(&mut self) {
        let disk = self.disk();
        let size_bytes = (!disk.running.is_empty()).then_some(disk.volume.size_bytes);
        if std::mem::replace(&mut self.announced_bytes, size_bytes) != size_bytes
            && size_bytes.is_some()
            && let Some(channel) = &self.backend_channel
        {
            let header = [BackendReq::CONFIG_CHANGE_MSG.into(), VERSION, 0].map(u32::to_ne_bytes);
            // A channel that is full has such a message waiting already.
            _ = send(channel, header.as_flattened(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

impl Device for Connection {
    const TAGS: usize = OPEN_MAX;

    #[inline]
    fn take_requests(&mut self, requests: &mut Requests, poller: &Poller, now: Instant) -> bool {
        let takes_new = !self.is_draining;
        let mut worked = self.disk().take_requests(requests, takes_new);
        if self.outcome.is_none() && self.next_look.is_none_or(|next| next <= now) {
            self.next_look = Some(now + LOOK_EVERY);
            worked |= self.take_messages(poller).unwrap_or_else(|cause| {
                self.outcome = Some(Err(cause));
                true
            });
        }
        worked
    }

    #[inline]
    fn copy_from(&mut self, tag: Tag, position: u64, data: &mut [u8]) -> Result<(), Failure> {
        self.disk().copy_from(tag, position, data)
    }

    #[inline]
    fn copy_to(&mut self, tag: Tag, position: u64, data: &[u8]) -> Result<(), Failure> {
        self.disk().copy_to(tag, position, data)
    }

    #[inline]
    fn complete(&mut self, tag: Tag, result: Result<(), Failure>) {
        self.disk().answer(tag, result.map_or_else(Status::from, |()| Status::Ok));
    }

    #[inline]
    fn send_replies(&mut self) -> bool {
        self.disk().for_each_running(|queue, memory| queue.notify(&memory.map));
        false
    }

    fn set_armed(&mut self, is_armed: bool) {
        if is_armed {
            self.next_look = None;
        }
        self.disk().for_each_running(|queue, memory| queue.set_armed(&memory.map, is_armed));
    }

    fn grow(&mut self, size_bytes: u64) {
        self.disk().volume.size_bytes = size_bytes;
        self.announce_size();
    }

    #[inline]
    fn take_outcome(&mut self) -> Option<Result<()>> {
        self.outcome.take()
    }
}
