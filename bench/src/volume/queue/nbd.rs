//! To any NBD server, with the fixed newstyle handshake and simple replies.

use std::collections::VecDeque;
use std::fmt;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::{Operation, Queue, Slots};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const GREETING: &[u8; 16] = b"NBDMAGICIHAVEOPT";
const FIXED_NEWSTYLE: u16 = 1;
const OPTION_GO: u32 = 7;
const REPLY_ACK: u32 = 1;
const REPLY_INFO: u32 = 3;
const REPLY_IS_ERROR: u32 = 1 << 31;
const OPTION_REPLY_BYTES_MAX: usize = 64 << 10;
const CAN_FLUSH: u16 = 1 << 2;
const CAN_FUA: u16 = 1 << 3;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;
const READ: u16 = 0;
const WRITE: u16 = 1;
const DISCONNECT: u16 = 2;
const FLUSH: u16 = 3;
const REQUEST_BYTES: usize = 28;

/// `nbd://HOST[:PORT][/EXPORT]` or `nbd+unix:///[EXPORT]?socket=PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in super::super) struct NbdUri {
    text: String,
    server: Server,
    export: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Server {
    Tcp(String),
    Unix(String),
}

impl FromStr for NbdUri {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const FORMS: &str =
            "an NBD URI is nbd://HOST[:PORT]/[EXPORT] or nbd+unix:///[EXPORT]?socket=PATH";
        let decode = |part| anyhow::Ok(percent_decode_str(part).decode_utf8()?.into_owned());
        let (scheme, rest) = text.split_once("://").context(FORMS)?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (host, export) = rest.split_once('/').unwrap_or((rest, ""));
        let socket = query.split('&').find_map(|pair| pair.strip_prefix("socket="));
        let server = match (scheme, socket) {
            ("nbd+unix", Some(path)) if host.is_empty() => Server::Unix(decode(path)?),
            ("nbd", None) if !host.is_empty() => {
                let has_port = host.contains(':') && !host.ends_with(']');
                Server::Tcp(if has_port { host.into() } else { format!("{host}:10809") })
            }
            _ => bail!(FORMS),
        };
        Ok(Self { text: text.into(), server, export: decode(export)? })
    }
}

impl fmt::Display for NbdUri {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

pub(in super::super) struct NbdQueue {
    socket: File,
    pub size_bytes: u64,
    flags: u16,
    buffers: Vec<Vec<u8>>,
    in_flight: Vec<Option<Operation>>,
    /// Slots whose requests have yet to be sent, and how much of the first has been.
    outgoing: VecDeque<usize>,
    sent: usize,
    /// The reply that is arriving, and how much of it has, with its data.
    reply: [u8; 16],
    received: usize,
}

fn take<const N: usize>(socket: &mut File) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).map(|()| bytes)
}

/// Returns the export's size and flags.
fn choose_export(socket: &mut File, export: &str) -> Result<(u64, u16)> {
    ensure!(take(socket)? == *GREETING, "it does not speak newstyle NBD");
    ensure!(u16::from_be_bytes(take(socket)?) & FIXED_NEWSTYLE != 0, "its handshake is too old");
    let length = u32::try_from(export.len())?;
    let numbers = [OPTION_GO, length + 6, length].map(u32::to_be_bytes);
    let flags = u32::from(FIXED_NEWSTYLE).to_be_bytes();
    socket.write_all(
        &[&flags, &GREETING[8..], numbers.as_flattened(), export.as_bytes(), &[0; 2]].concat(),
    )?;
    let mut found = None;
    loop {
        take::<12>(socket)?;
        let [kind, length] = [take(socket)?, take(socket)?].map(u32::from_be_bytes);
        ensure!(length as usize <= OPTION_REPLY_BYTES_MAX, "it sent a reply of {length} bytes");
        let mut data = vec![0; length as usize];
        socket.read_exact(&mut data)?;
        match (kind, &data[..]) {
            (REPLY_ACK, _) => return found.context("it did not tell the export's size"),
            (REPLY_INFO, &[0, 0, ref size @ .., high, low]) => {
                found =
                    Some((u64::from_be_bytes(size.try_into()?), u16::from_be_bytes([high, low])));
            }
            _ if kind & REPLY_IS_ERROR != 0 => {
                bail!("it refused: {:?}", String::from_utf8_lossy(&data))
            }
            _ => {}
        }
    }
}

fn request(
    command: u16,
    fua: bool,
    slot: usize,
    offset: u64,
    length: usize,
) -> [u8; REQUEST_BYTES] {
    let mut bytes = [0; REQUEST_BYTES];
    bytes[..4].copy_from_slice(&REQUEST_MAGIC.to_be_bytes());
    bytes[4..8].copy_from_slice([u16::from(fua), command].map(u16::to_be_bytes).as_flattened());
    bytes[8..24].copy_from_slice([slot as u64, offset].map(u64::to_be_bytes).as_flattened());
    bytes[24..].copy_from_slice(&(length as u32).to_be_bytes());
    bytes
}

/// `None` if the socket is not ready.
fn unless_blocked(result: io::Result<usize>) -> Result<Option<usize>> {
    match result {
        Ok(0) => bail!("the server closed the connection"),
        Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        result => Ok(Some(result?)),
    }
}

impl NbdQueue {
    pub(in super::super) fn open(uri: &NbdUri, Slots { count, bytes }: Slots) -> Result<Self> {
        let connect = || {
            let socket: OwnedFd = match &uri.server {
                Server::Unix(path) => UnixStream::connect(path)?.into(),
                Server::Tcp(address) => {
                    let stream = TcpStream::connect(address)?;
                    stream.set_nodelay(true)?;
                    stream.into()
                }
            };
            set_socket_timeout(&socket, Timeout::Recv, Some(HANDSHAKE_TIMEOUT))?;
            let mut socket = File::from(socket);
            let export = choose_export(&mut socket, &uri.export)?;
            rustix::io::ioctl_fionbio(&socket, true)?;
            anyhow::Ok((socket, export))
        };
        let (socket, (size_bytes, flags)) =
            connect().with_context(|| format!("connecting to {uri}"))?;
        Ok(Self {
            socket,
            size_bytes,
            flags,
            buffers: vec![vec![0; bytes]; count],
            in_flight: vec![None; count],
            outgoing: VecDeque::with_capacity(count),
            sent: 0,
            reply: [0; _],
            received: 0,
        })
    }

    /// The protocol forbids sending either to a server that has not offered it.
    pub(in super::super) fn can_flush(&self) -> bool {
        self.flags & CAN_FLUSH != 0
    }

    pub(in super::super) fn can_fua(&self) -> bool {
        self.flags & CAN_FUA != 0
    }

    fn send(&mut self) -> Result<()> {
        while let Some(&slot) = self.outgoing.front() {
            let buffer = &self.buffers[slot][..];
            let (header, data) = match self.in_flight[slot].expect("it was submitted") {
                Operation::Read { offset } => {
                    (request(READ, false, slot, offset, buffer.len()), &[][..])
                }
                Operation::Write { offset, fua } => {
                    (request(WRITE, fua, slot, offset, buffer.len()), buffer)
                }
                Operation::Flush => (request(FLUSH, false, slot, 0, 0), &[][..]),
            };
            let mut parts = &mut [IoSlice::new(&header), IoSlice::new(data)][..];
            IoSlice::advance_slices(&mut parts, self.sent);
            let Some(count) = unless_blocked(self.socket.write_vectored(parts))? else { break };
            self.sent += count;
            if self.sent == REQUEST_BYTES + data.len() {
                self.outgoing.pop_front();
                self.sent = 0;
            }
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<(usize, Result<()>)>> {
        loop {
            let wanted = match self.received.checked_sub(self.reply.len()) {
                None => &mut self.reply[self.received..],
                Some(data_received) => {
                    let [head, cookie] =
                        [0, 1].map(|half| u64::from_be_bytes(self.reply.as_chunks().0[half]));
                    let (slot, error) = (cookie as usize, head as u32);
                    let is_awaited = self.in_flight.get(slot).is_some_and(Option::is_some)
                        && !self.outgoing.contains(&slot);
                    ensure!(
                        head >> 32 == u64::from(REPLY_MAGIC) && is_awaited,
                        "the server sent a reply to no request"
                    );
                    let has_data =
                        error == 0 && matches!(self.in_flight[slot], Some(Operation::Read { .. }));
                    if !has_data || data_received == self.buffers[slot].len() {
                        (self.in_flight[slot], self.received) = (None, 0);
                        // NBD's numbers are Linux's.
                        let failure = || anyhow!(io::Error::from_raw_os_error(error as i32));
                        return Ok(Some((slot, (error == 0).then_some(()).ok_or_else(failure))));
                    }
                    &mut self.buffers[slot][data_received..]
                }
            };
            let Some(count) = unless_blocked(self.socket.read(wanted))? else { return Ok(None) };
            self.received += count;
        }
    }
}

impl Queue for NbdQueue {
    fn buffer(&mut self, slot: usize) -> &mut [u8] {
        &mut self.buffers[slot]
    }

    fn submit(&mut self, slot: usize, operation: Operation) {
        self.in_flight[slot] = Some(operation);
        self.outgoing.push_back(slot);
    }

    fn poll(&mut self, timeout: Duration) -> Result<Option<(usize, Result<()>)>> {
        self.send()?;
        let ended = self.receive()?;
        if ended.is_none() && !timeout.is_zero() {
            let room = if self.outgoing.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
            let watched = &mut [PollFd::new(&self.socket, PollFlags::IN | room)];
            let timeout = Timespec::try_from(timeout)?;
            rustix::io::retry_on_intr(|| poll(watched, Some(&timeout)))?;
            return self.receive();
        }
        Ok(ended)
    }
}

impl Drop for NbdQueue {
    fn drop(&mut self) {
        if self.outgoing.is_empty() {
            _ = self.socket.write(&request(DISCONNECT, false, 0, 0, 0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uri_names_its_server_and_export() {
        let parts = |text: &str| text.parse().map(|uri: NbdUri| (uri.server, uri.export)).ok();
        let tcp = |address: &str, export: &str| Some((Server::Tcp(address.into()), export.into()));
        assert_eq!(parts("nbd://a"), tcp("a:10809", ""));
        assert_eq!(parts("nbd://[::1]/x%20y"), tcp("[::1]:10809", "x y"));
        assert_eq!(parts("nbd://[::1]:5/"), tcp("[::1]:5", ""));
        assert_eq!(
            parts("nbd+unix:///v?socket=/a%3Fb"),
            Some((Server::Unix("/a?b".into()), "v".into()))
        );
        for bad in ["nbd://", "nbds://a", "nbd+unix:///v", "nbd://a/%ff", "nbd:a"] {
            assert_eq!(parts(bad), None, "{bad}");
        }
    }
}
