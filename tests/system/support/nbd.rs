//! An NBD client that sends whatever it is told to, written from the protocol's specification.

use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use rustix::net::{RecvFlags, recv};

use super::WAIT_TIMEOUT;

pub(crate) const INVALID: u32 = 1 << 31 | 3;
pub(crate) const UNKNOWN: u32 = 1 << 31 | 6;
pub(crate) const TOO_BIG: u32 = 1 << 31 | 9;

pub(crate) const READ: u16 = 0;
pub(crate) const WRITE: u16 = 1;
pub(crate) const DISCONNECT: u16 = 2;
pub(crate) const FLUSH: u16 = 3;
pub(crate) const TRIM: u16 = 4;
pub(crate) const WRITE_ZEROES: u16 = 6;

pub(crate) const FUA: u16 = 1;
pub(crate) const NO_HOLE: u16 = 2;

pub(crate) const EPERM: u32 = 1;
pub(crate) const EIO: u32 = 5;
pub(crate) const EINVAL: u32 = 22;
pub(crate) const ENOSPC: u32 = 28;

pub(crate) const OPTION_GO: u32 = 7;
pub(crate) const REPLY_ACK: u32 = 1;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Request {
    pub kind: u16,
    pub flags: u16,
    pub cookie: u64,
    pub offset: u64,
    pub length: u32,
}

impl Request {
    pub(crate) fn new(kind: u16, offset: usize, length: usize) -> Self {
        Self { kind, offset: offset as u64, length: length as u32, ..Self::default() }
    }

    pub(crate) fn encode(self) -> Vec<u8> {
        let Self { kind, flags, cookie, offset, length } = self;
        let mut bytes = 0x2560_9513_u32.to_be_bytes().to_vec();
        bytes.extend([flags, kind].map(u16::to_be_bytes).as_flattened());
        bytes.extend([cookie, offset].map(u64::to_be_bytes).as_flattened());
        bytes.extend(length.to_be_bytes());
        bytes
    }
}

/// The data of an INFO or GO option.
pub(crate) fn export_request(name: &str) -> Vec<u8> {
    [&(name.len() as u32).to_be_bytes(), name.as_bytes(), &[0, 0]].concat()
}

pub(crate) struct Client(pub UnixStream);

impl Client {
    /// Stops before the first option.
    pub(crate) fn greet(socket: &str, client_flags: u32) -> io::Result<Self> {
        Self::greet_over(UnixStream::connect(socket)?, client_flags)
    }

    fn greet_over(stream: UnixStream, client_flags: u32) -> io::Result<Self> {
        stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        stream.set_write_timeout(Some(WAIT_TIMEOUT))?;
        let mut client = Self(stream);
        assert_eq!(client.take(18)?, b"NBDMAGICIHAVEOPT\x00\x03");
        client.0.write_all(&client_flags.to_be_bytes())?;
        Ok(client)
    }

    /// An error has the server's reason.
    pub(crate) fn open(socket: &str, export: &str) -> io::Result<Self> {
        Self::over(UnixStream::connect(socket)?, export)
    }

    /// As `open`. Any stream socket's descriptor will do.
    pub(crate) fn over(stream: UnixStream, export: &str) -> io::Result<Self> {
        let mut client = Self::greet_over(stream, 3)?;
        match client.option(OPTION_GO, &export_request(export))?.pop().unwrap() {
            (REPLY_ACK, _) => Ok(client),
            (_, reason) => Err(io::Error::other(String::from_utf8(reason).unwrap())),
        }
    }

    #[track_caller]
    pub(crate) fn connect(socket: &str) -> Self {
        Self::open(socket, "").unwrap()
    }

    pub(crate) fn take(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).map(|()| bytes)
    }

    fn number(&mut self, length: usize) -> io::Result<u64> {
        Ok(self.take(length)?.into_iter().fold(0, |number, byte| number << 8 | u64::from(byte)))
    }

    pub(crate) fn send_option(&mut self, option: u32, data: &[u8]) -> io::Result<()> {
        let numbers = [option, data.len() as u32].map(u32::to_be_bytes);
        self.0.write_all(&[b"IHAVEOPT", numbers.as_flattened(), data].concat())
    }

    /// The kind and data of each reply, up to the final one.
    pub(crate) fn option(&mut self, option: u32, data: &[u8]) -> io::Result<Vec<(u32, Vec<u8>)>> {
        self.send_option(option, data)?;
        let mut replies = Vec::new();
        loop {
            assert_eq!((self.number(8)?, self.number(4)?), (0x0003_e889_0455_65a9, option.into()));
            let (kind, length) = (self.number(4)? as u32, self.number(4)?);
            replies.push((kind, self.take(length as usize)?));
            if kind == REPLY_ACK || kind >> 31 == 1 {
                return Ok(replies);
            }
        }
    }

    pub(crate) fn send(&mut self, request: Request, payload: &[u8]) -> io::Result<()> {
        self.0.write_all(&[&request.encode(), payload].concat())
    }

    /// The cookie and the error.
    pub(crate) fn reply(&mut self) -> io::Result<(u64, u32)> {
        let header = self.take(16)?;
        assert_eq!(header[..4], 0x6744_6698_u32.to_be_bytes());
        let error = u32::from_be_bytes(header[4..8].try_into().unwrap());
        Ok((u64::from_be_bytes(header[8..].try_into().unwrap()), error))
    }

    /// The error of one request.
    #[track_caller]
    pub(crate) fn call(&mut self, request: Request, payload: &[u8]) -> u32 {
        self.send(request, payload).unwrap();
        let (cookie, error) = self.reply().unwrap();
        assert_eq!(cookie, request.cookie);
        error
    }

    #[track_caller]
    pub(crate) fn write(&mut self, offset: usize, data: &[u8]) {
        assert_eq!(self.call(Request::new(WRITE, offset, data.len()), data), 0);
    }

    #[track_caller]
    pub(crate) fn read(&mut self, offset: usize, length: usize) -> Vec<u8> {
        assert_eq!(self.call(Request::new(READ, offset, length), &[]), 0);
        self.take(length).unwrap()
    }

    #[track_caller]
    pub(crate) fn flush(&mut self) {
        assert_eq!(self.call(Request::new(FLUSH, 0, 0), &[]), 0);
    }

    pub(crate) fn has_input(&self) -> bool {
        recv(&self.0, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT).is_ok()
    }

    #[track_caller]
    pub(crate) fn assert_closed(&mut self) {
        let kind = self.take(1).unwrap_err().kind();
        assert!(matches!(kind, ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset), "{kind}");
    }
}
