//! Descriptors on a polling core. One epoll call a turn says which are worth a system call.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendFlags,
    recv, recvmsg, sendmsg, sockopt,
};
use tercet_scheduler::WakeFlag;

const INPUT: EventFlags =
    EventFlags::IN.union(EventFlags::PRI).union(EventFlags::RDHUP).union(EventFlags::ET);
const HANGUP: EventFlags = EventFlags::RDHUP.union(EventFlags::HUP).union(EventFlags::ERR);

/// One core's epoll set.
#[derive(Debug)]
pub(crate) struct Sources {
    epoll: OwnedFd,
    /// What has been seen on each descriptor and not yet used up, and whom to tell of more.
    seen: RefCell<Vec<Option<(EventFlags, WakeFlag)>>>,
    /// Sockets that carry data. The others matter only to a core that sleeps.
    data_sockets: Cell<usize>,
    pub events: Cell<u64>,
}

impl Sources {
    pub(crate) fn new() -> io::Result<Rc<Self>> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Rc::new(Self {
            epoll,
            seen: RefCell::default(),
            data_sockets: Cell::new(0),
            events: Cell::new(0),
        }))
    }

    pub(crate) fn has_data_sockets(&self) -> bool {
        self.data_sockets.get() > 0
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Notes what is ready, waiting up to `timeout` for it. Returns whether anything was.
    #[inline(never)]
    pub(crate) fn gather(&self, timeout: Option<Duration>) -> bool {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut events = [const { MaybeUninit::<Event>::uninit() }; 64];
        let events = match epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
            Ok((events, _)) => events,
            Err(Errno::INTR) => return true,
            Err(error) => unreachable!("epoll_wait on our own set failed: {error}"),
        };
        self.events.set(self.events.get() + events.len() as u64);
        let mut seen = self.seen.borrow_mut();
        for &Event { flags, data, .. } in &*events {
            if let Some((seen, wake_flag)) = &mut seen[data.u64() as usize] {
                *seen |= flags;
                wake_flag.raise();
            }
        }
        !events.is_empty()
    }

    pub(crate) fn raise_all(&self) {
        self.seen.borrow().iter().flatten().for_each(|(_, wake_flag)| wake_flag.raise());
    }
}

/// A descriptor that ends the core's sleep when it becomes readable.
#[derive(Debug)]
pub struct Watch {
    sources: Rc<Sources>,
    fd: OwnedFd,
    slot: usize,
}

impl Watch {
    pub(crate) fn new(sources: &Rc<Sources>, fd: OwnedFd) -> io::Result<Self> {
        let mut seen = sources.seen.borrow_mut();
        let slot = seen.iter().position(Option::is_none).unwrap_or(seen.len());
        epoll::add(&sources.epoll, &fd, EventData::new_u64(slot as u64), INPUT)?;
        if slot == seen.len() {
            seen.push(None);
        }
        seen[slot] = Some((EventFlags::IN | EventFlags::OUT, WakeFlag::default()));
        Ok(Self { sources: sources.clone(), fd, slot })
    }

    pub(crate) fn wake_on_input(&self, wake_flag: &WakeFlag) {
        if let Some((_, own)) = &mut self.sources.seen.borrow_mut()[self.slot] {
            *own = wake_flag.clone();
        }
    }

    fn has_seen(&self, flags: EventFlags) -> bool {
        let seen = self.sources.seen.borrow();
        seen[self.slot].as_ref().is_some_and(|(seen, _)| seen.intersects(flags))
    }

    fn forget(&self, flags: EventFlags) {
        if let Some((seen, _)) = &mut self.sources.seen.borrow_mut()[self.slot] {
            seen.remove(flags);
        }
    }

    /// Whether it has become readable since the last call. If so, the caller drains it.
    pub(crate) fn take_readable(&self) -> bool {
        let is_readable = self.has_seen(EventFlags::IN);
        self.forget(EventFlags::IN);
        is_readable
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // Closing is not enough while a duplicate of the descriptor is open.
        _ = epoll::delete(&self.sources.epoll, &self.fd);
        self.sources.seen.borrow_mut()[self.slot] = None;
    }
}

/// A stream socket that never blocks, and calls the kernel only when that can achieve something.
#[derive(Debug)]
pub struct Socket {
    watch: Watch,
    /// Room to write is watched only while it is missing, since each report wakes the core.
    watches_output: bool,
    /// The events that show that the peer has closed it.
    closure: EventFlags,
}

impl Socket {
    pub(crate) fn new(sources: &Rc<Sources>, fd: OwnedFd) -> io::Result<Self> {
        let is_unix = sockopt::socket_domain(&fd)? == AddressFamily::UNIX;
        let closure = if is_unix { HANGUP.difference(EventFlags::RDHUP) } else { HANGUP };
        let watch = Watch::new(sources, fd)?;
        sources.data_sockets.set(sources.data_sockets.get() + 1);
        Ok(Self { watch, watches_output: false, closure })
    }

    /// Also when there is room again, or the stream has ended.
    pub fn wake_on_input(&self, wake_flag: &WakeFlag) {
        self.watch.wake_on_input(wake_flag);
    }

    pub fn may_have_input(&self) -> bool {
        self.watch.has_seen(EventFlags::IN | HANGUP)
    }

    /// Whether the peer has closed it, though bytes from before that may be unread. Over TCP a peer
    /// that has only stopped sending looks the same.
    pub fn is_closed(&self) -> bool {
        self.watch.has_seen(self.closure)
    }

    /// Appends all that is unread of a stream that has ended or failed. It allocates, and fails if
    /// that makes more than `bytes_max`.
    #[cold]
    pub fn receive_remainder(&mut self, bytes: &mut Vec<u8>, bytes_max: usize) -> io::Result<()> {
        let mut piece = [0; 64 << 10];
        // Linux reports a reset only after the bytes that came before it.
        while let Ok((count @ 1.., _)) = recv(&self.watch.fd, &mut piece, RecvFlags::DONTWAIT) {
            if bytes.len() + count > bytes_max {
                let mebibytes = bytes_max >> 20;
                return Err(io::Error::other(format!("it left over {mebibytes} MiB unread")));
            }
            bytes.extend_from_slice(&piece[..count]);
        }
        Ok(())
    }

    /// The bytes read, 0 if there are none yet. The end of the stream is `UnexpectedEof`.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.receive_into(&mut [IoSliceMut::new(buffer)])
    }

    /// Receives bytes, filling one piece after the other.
    pub fn receive_into(&mut self, pieces: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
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

    pub fn may_have_room(&self) -> bool {
        self.watch.has_seen(EventFlags::OUT | EventFlags::HUP | EventFlags::ERR)
    }

    /// The bytes written, 0 if there is no room yet.
    pub fn send(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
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
        // Modifying also makes epoll look at the socket again, so no edge is missed.
        if is_full || self.watches_output {
            let Watch { sources, fd, slot } = &self.watch;
            let interest = if is_full { INPUT | EventFlags::OUT } else { INPUT };
            epoll::modify(&sources.epoll, fd, EventData::new_u64(*slot as u64), interest)?;
            self.watches_output = is_full;
        }
        Ok(count)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let count = &self.watch.sources.data_sockets;
        count.set(count.get() - 1);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::net::UnixStream;

    use rustix::net::{SendAncillaryMessage, send};

    use super::*;

    /// All that a socket gives after one report of readiness.
    fn receive_all(fd: OwnedFd) -> Vec<u8> {
        let sources = Sources::new().unwrap();
        let mut socket = Socket::new(&sources, fd).unwrap();
        assert!(sources.gather(None));
        let (mut all, mut buffer) = (Vec::new(), [0; 64]);
        while let count @ 1.. = socket.receive(&mut buffer).unwrap() {
            all.extend(&buffer[..count]);
        }
        all
    }

    #[test]
    fn a_passed_descriptor_hides_no_bytes() {
        let (mut near, far) = UnixStream::pair().unwrap();
        let passed = std::fs::File::open("/dev/null").unwrap();
        let descriptors = [passed.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
        sendmsg(&near, &[IoSlice::new(b"one")], &mut control, SendFlags::empty()).unwrap();
        near.write_all(b"two").unwrap();
        assert_eq!(receive_all(far.into()), b"onetwo");
    }

    #[test]
    fn an_urgent_byte_hides_no_bytes() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (far, _) = listener.accept().unwrap();
        send(&near, b"one!", SendFlags::OOB).unwrap();
        near.write_all(b"two").unwrap();
        // Only with the urgent byte inline does the count go past it.
        rustix::net::sockopt::set_socket_oobinline(&far, true).unwrap();
        while rustix::io::ioctl_fionread(&far).unwrap() < 7 {
            std::thread::yield_now();
        }
        rustix::net::sockopt::set_socket_oobinline(&far, false).unwrap();
        assert_eq!(receive_all(far.into()), b"onetwo");
    }
}
