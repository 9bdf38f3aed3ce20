//! A connection's first exchange.

use std::io::{self, ErrorKind};

use rustix::net::{RecvFlags, recv};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::super::controller::CONNECT_DATA_BYTES;
use super::super::{Connect, PART_BYTES};
use super::pdu::{Common, Digests, Fault, GREETING, Header, WELCOME};

/// ICReq and ICResp.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Opening {
    common: Common,
    version: U16,
    alignment: u8,
    digests: u8,
    /// From the controller, the most data in one PDU.
    limit: U32,
    _reserved: [u8; 112],
}

const OPENING_BYTES: usize = size_of::<Opening>();

pub async fn greet(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<Digests> {
    let mut opening = Opening::new_zeroed();
    stream.read_exact(opening.common.as_mut_bytes()).await?;
    let Common { kind, header_bytes, total_bytes, .. } = opening.common;
    let fault = if kind != GREETING {
        Fault::field(0, "something that is not NVMe/TCP")
    } else if [header_bytes.into(), total_bytes.get() as usize] != [OPENING_BYTES; 2] {
        Fault::field(2, "a first PDU of the wrong length")
    } else {
        stream.read_exact(&mut opening.as_mut_bytes()[size_of::<Common>()..]).await?;
        match (opening.version.get(), opening.alignment) {
            (0, 0) => return welcome(stream, &opening).await,
            (0, _) => {
                Fault::unsupported(10, "a request for aligned data, which tercet does not grant")
            }
            _ => Fault::unsupported(8, "an unknown version of NVMe/TCP"),
        }
    };
    _ = stream.write_all(&fault.head()).await;
    Err(io::Error::other(fault))
}

async fn welcome(stream: &mut (impl AsyncWrite + Unpin), asked: &Opening) -> io::Result<Digests> {
    let welcome = Opening {
        common: Common { kind: WELCOME, flags: 0, data_offset: 0, ..asked.common },
        digests: asked.digests & 0b11,
        limit: (PART_BYTES as u32).into(),
        ..Opening::new_zeroed()
    };
    // Linux reads it with one call.
    stream.write_all(welcome.as_bytes()).await?;
    Ok(Digests { header: asked.digests & 1 != 0, data: asked.digests & 2 != 0 })
}

/// Waits for the next PDU, and leaves it unread. If it is a Connect, returns the subsystem that it
/// names, and so says which core is to have the connection.
pub async fn peek_subsystem(stream: &TcpStream, digests: Digests) -> io::Result<Option<String>> {
    let mut bytes = [0; 256 + CONNECT_DATA_BYTES];
    loop {
        let has_ended = stream.ready(Interest::READABLE).await?.is_read_closed();
        let look = || {
            let (count, _) = recv(stream, &mut bytes, RecvFlags::PEEK)?;
            let (command, start) = match digests.parse(&bytes[..count]) {
                Ok(Some((Header::Capsule { command, data_bytes: CONNECT_DATA_BYTES }, start))) => {
                    (command, start)
                }
                Ok(None) => return Err(ErrorKind::WouldBlock.into()),
                _ => return Ok(None),
            };
            let data = bytes[..count].get(start..start + CONNECT_DATA_BYTES);
            let connect = Connect::parse(&command, data.ok_or(ErrorKind::WouldBlock)?);
            Ok(connect.ok().map(|connect| connect.subsystem))
        };
        match stream.try_io(Interest::READABLE, look) {
            Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
            Err(_) if has_ended => return Err(ErrorKind::UnexpectedEof.into()),
            Err(_) => {}
            found => return found,
        }
    }
}
