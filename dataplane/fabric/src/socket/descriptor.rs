//! The system calls on a stream socket, each made only when it can achieve something.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendFlags,
    recv, recvmsg, sendmsg, sockopt,
};
use tercet_scheduler::WakeFlag;

use super::sources::{HANGUP, INPUT, Sources, Watch};

#[derive(Debug)]
pub(super) struct Descriptor {
    watch: Watch,
    /// Room to write is watched only while it is missing, since each report wakes the core.
    watches_output: bool,
    /// The events that show that the peer has closed it.
    closure: EventFlags,
}

impl Descriptor {
    pub(super) fn new(sources: &Rc<Sources>, fd: OwnedFd) -> io::Result<Self> {
        let is_unix = sockopt::socket_domain(&fd)? == AddressFamily::UNIX;
        let closure = if is_unix { HANGUP.difference(EventFlags::RDHUP) } else { HANGUP };
        let watch = Watch::new(sources, fd)?;
        sources.data_sockets.set(sources.data_sockets.get() + 1);
        Ok(Self { watch, watches_output: false, closure })
    }

    pub(super) fn wake_on_input(&self, wake_flag: &WakeFlag) {
        self.watch.wake_on_input(wake_flag);
    }

    pub(super) fn may_have_input(&self) -> bool {
        self.watch.has_seen(EventFlags::IN | HANGUP)
    }

    pub(super) fn is_closed(&self) -> bool {
        self.watch.has_seen(self.closure)
    }

    /// Reads whatever epoll has reported. Gives 0 once nothing is left, for any reason.
    pub(super) fn receive_leftover(&self, buffer: &mut [u8]) -> usize {
        // Linux reports a reset only after the bytes that came before it.
        recv(&self.watch.fd, buffer, RecvFlags::DONTWAIT).map_or(0, |(count, _)| count)
    }

    pub(super) fn receive_into(&mut self, pieces: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let room: usize = pieces.iter().map(|piece| piece.len()).sum();
        if room == 0 || !self.may_have_input() {
            return Ok(0);
        }
        let control = &mut RecvAncillaryBuffer::default();
        let (count, may_be_cut) =
            match recvmsg(&self.watch.fd, pieces, control, RecvFlags::DONTWAIT) {
                Ok(read) if read.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                // A read also stops at a passed descriptor, and at an urgent byte.
                Ok(read) => (
                    read.bytes,
                    read.flags.contains(ReturnFlags::CTRUNC)
                        || self.watch.has_seen(EventFlags::PRI),
                ),
                Err(Errno::AGAIN) => (0, false),
                Err(error) => return Err(error.into()),
            };
        // Any other short read means that the stream is drained (epoll(7)), which saves a call.
        if count < room && !may_be_cut {
            self.watch.forget(EventFlags::IN);
        }
        Ok(count)
    }

    pub(super) fn may_have_room(&self) -> bool {
        self.watch.has_seen(EventFlags::OUT | EventFlags::HUP | EventFlags::ERR)
    }

    pub(super) fn send(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        if !self.may_have_room() {
            return Ok(0);
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let count =
            match sendmsg(&self.watch.fd, pieces, &mut SendAncillaryBuffer::default(), flags) {
                Err(Errno::AGAIN) => 0,
                result => result?,
            };
        let is_full = count < pieces.iter().map(|piece| piece.len()).sum();
        if is_full {
            self.watch.forget(EventFlags::OUT);
        }
        if is_full || self.watches_output {
            self.watches_output = is_full;
            self.rearm()?;
        }
        Ok(count)
    }

    /// Also makes epoll look at the socket again, so no edge is missed.
    pub(super) fn rearm(&self) -> io::Result<()> {
        let Watch { sources, fd, slot } = &self.watch;
        let interest = if self.watches_output { INPUT | EventFlags::OUT } else { INPUT };
        Ok(epoll::modify(&sources.epoll, fd, EventData::new_u64(*slot as u64), interest)?)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let count = &self.watch.sources.data_sockets;
        count.set(count.get() - 1);
    }
}
