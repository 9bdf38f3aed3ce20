//! Stream sockets on a polling core, plain or encrypted.

mod descriptor;
mod sources;

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use tercet_scheduler::WakeFlag;

use crate::tls::Session;
use descriptor::Descriptor;
pub(crate) use sources::Sources;
pub use sources::Watch;

/// For one call on an encrypted socket. Records that are all padding could otherwise keep the core.
const READS_MAX: usize = 3;

/// A connected socket on its way from the control thread to its core.
#[derive(Debug)]
pub struct DataSocket {
    pub fd: OwnedFd,
    /// `None` if it carries plain bytes.
    pub session: Option<Session>,
}

impl From<OwnedFd> for DataSocket {
    fn from(fd: OwnedFd) -> Self {
        Self { fd, session: None }
    }
}

/// A stream socket that never blocks, and calls the kernel only when that can achieve something.
#[derive(Debug)]
pub struct Socket {
    descriptor: Descriptor,
    session: Option<Session>,
}

impl Socket {
    pub(crate) fn new(sources: &Rc<Sources>, socket: DataSocket) -> io::Result<Self> {
        Ok(Self { descriptor: Descriptor::new(sources, socket.fd)?, session: socket.session })
    }

    pub(crate) fn is_encrypted(&self) -> bool {
        self.session.is_some()
    }

    /// Also when there is room again, or the stream has ended.
    pub fn wake_on_input(&self, wake_flag: &WakeFlag) {
        self.descriptor.wake_on_input(wake_flag);
    }

    pub fn may_have_input(&self) -> bool {
        self.descriptor.may_have_input() || self.session.as_ref().is_some_and(Session::has_input)
    }

    /// Whether the peer has closed it, though bytes from before that may be unread. Over TCP a peer
    /// that has only stopped sending looks the same.
    pub fn is_closed(&self) -> bool {
        self.descriptor.is_closed()
    }

    /// Appends all that is unread of a stream that has ended or failed. It allocates, and fails if
    /// that makes more than `bytes_max`, or if a record is not authentic.
    #[cold]
    pub fn receive_remainder(&mut self, bytes: &mut Vec<u8>, bytes_max: usize) -> io::Result<()> {
        let too_much = || io::Error::other(format!("it left over {} MiB unread", bytes_max >> 20));
        let (mut piece, mut read_bytes) = ([0; 64 << 10], 0);
        loop {
            // A peer that still sends could otherwise feed this loop with padding for ever.
            let mut read = |vacant: &mut [u8]| {
                let is_within_limit = read_bytes <= 2 * bytes_max;
                let count =
                    if is_within_limit { self.descriptor.receive_leftover(vacant) } else { 0 };
                read_bytes += count;
                Ok(count)
            };
            let count = match &mut self.session {
                None => read(&mut piece),
                Some(session) => session.receive(&mut [IoSliceMut::new(&mut piece)], read),
            };
            match count {
                Err(cause) if cause.kind() == io::ErrorKind::InvalidData => return Err(cause),
                Ok(0) | Err(_) => return Ok(()),
                Ok(count) if bytes.len() + count > bytes_max => return Err(too_much()),
                Ok(count) => bytes.extend_from_slice(&piece[..count]),
            }
        }
    }

    /// The bytes read, 0 if there are none yet. The end of the stream is `UnexpectedEof`.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.receive_into(&mut [IoSliceMut::new(buffer)])
    }

    /// Receives bytes, filling one piece after the other.
    pub fn receive_into(&mut self, pieces: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let Self { descriptor, session } = self;
        let Some(session) = session else { return descriptor.receive_into(pieces) };
        let mut reads = 0;
        session.receive(pieces, |vacant| {
            reads += 1;
            if reads > READS_MAX && descriptor.may_have_input() {
                // The caller takes a short count for a drained socket, and may sleep.
                return descriptor.rearm().map(|()| 0);
            }
            descriptor.receive_into(&mut [IoSliceMut::new(vacant)])
        })
    }

    pub fn may_have_room(&self) -> bool {
        self.descriptor.may_have_room()
    }

    /// The bytes written, 0 if there is no room yet. The next call must start with the bytes that
    /// this one has not counted, since they may be encrypted and partly written already.
    pub fn send(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        let Self { descriptor, session } = self;
        match session {
            None => descriptor.send(pieces),
            Some(_) if !descriptor.may_have_room() => Ok(0),
            Some(session) => {
                session.send(pieces, |records| descriptor.send(&[IoSlice::new(records)]))
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some(session) = &mut self.session {
            _ = session.close(|records| self.descriptor.send(&[IoSlice::new(records)]));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::MaybeUninit;
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, send, sendmsg};

    use super::*;

    /// All that a socket gives after one report of readiness.
    fn receive_all(fd: OwnedFd) -> Vec<u8> {
        let sources = Sources::new().unwrap();
        let mut socket = Socket::new(&sources, fd.into()).unwrap();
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
